"""The flag and the Python keyword of each load option. Messages and run files name an option by its flag."""

import csv
import io
import os
from operator import attrgetter
from typing import Any, NamedTuple

from longdraft.gguf_loader.progress import note
from longdraft.runtime.config.options import Frontend, LoadOptions, ModelSource


class Names(NamedTuple):
    flag: str
    keyword: str | None = None  # of `LLM`, if it has one
    is_recorded: bool = True  # in run files and kept chats


_PLACING = {
    "devices": Names("-dev", "devices"),
    "layers": Names("-ngl", "gpu_layers"),
    "all_experts_on_cpu": Names("-cmoe", "cpu_moe"),
    "first_experts_on_cpu": Names("-ncmoe", "n_cpu_moe"),
    "tensors_on_cpu": Names("-ot", "tensors_on_cpu"),
    "key_type": Names("-ctk", "cache_type_k"),
    "value_type": Names("-ctv", "cache_type_v"),
}
# By the option's path in `LoadOptions`.
NAMES = {
    "source.path": Names("-m", "model"),
    "source.shards": Names("--shard", "shards"),
    "source.repo": Names("-hf", "hf", is_recorded=False),
    "source.repo_file": Names("-hff", "hf_file", is_recorded=False),
    "source.token": Names("-hft", "hf_token", is_recorded=False),
    "source.models_dirs": Names("--models-dir", "models_dir", is_recorded=False),
    "source.offline": Names("--offline", "offline"),
    "source.overrides": Names("--override-kv", "override_kv"),
    "source.adapters": Names("--lora-scaled", "lora"),
    "source.rope.scaling": Names("--rope-scaling", "rope_scaling"),
    "source.rope.factor": Names("--rope-scale", "rope_scale"),
    "source.rope.base": Names("--rope-freq-base", "rope_freq_base"),
    "source.rope.original_context": Names("--yarn-orig-ctx", "yarn_orig_ctx"),
    "source.rope.extrapolates": Names("--yarn-ext-factor"),
    "source.rope.attention_factor": Names("--yarn-attn-factor", "yarn_attn_factor"),
    "source.rope.beta_fast": Names("--yarn-beta-fast", "yarn_beta_fast"),
    "source.rope.beta_slow": Names("--yarn-beta-slow", "yarn_beta_slow"),
    "draft.kinds": Names("--spec-type", "spec_type"),
    "draft.path": Names("-md", "draft"),
    "draft.repo": Names("-hfd", "draft_hf", is_recorded=False),
    "draft.longest": Names("--spec-draft-n-max", "draft_max"),
    "draft.shortest": Names("--spec-draft-n-min", "draft_min"),
    "draft.min_probability": Names("--spec-draft-p-min", "draft_p_min"),
    "draft.ngram_size": Names("--spec-ngram-simple-size-n"),
    "draft.ngram_min": Names("--spec-ngram-min"),
    **{f"draft.placing.{name}": Names(f"{names.flag}d") for name, names in _PLACING.items()},
    "draft.placing.devices": Names("-devd", "draft_devices"),
    **{f"placing.{name}": names for name, names in _PLACING.items()},
    "placing.exact_tail": Names("--kv-tail-tokens", "kv_tail_tokens"),
    "backend": Names("--backend", "backend"),
    "main_device": Names("-mg"),
    "shares": Names("-ts", "tensor_split"),
    "threads": Names("-t", "threads"),
    "graphs": Names("--disable-graphs", "graphs", is_recorded=False),
    "context": Names("-c", "context"),
    "chunk": Names("-ub", "ubatch"),
    "chunk_limit": Names("-b"),
    "streams_experts": Names("--no-op-offload", "op_offload"),
    "expert_cache": Names("--moe-cache-mib", "moe_cache_mib"),
    "fit": Names("-fit"),
    "margin": Names("-fitt", "fit_target"),
    "fit_context": Names("-fitc"),
    "map_limit": Names("--mmap-limit", "mmap_limit", is_recorded=False),
    "disk_cache": Names("--no-disk-cache", "disk_cache", is_recorded=False),
    "disk_cache_limit": Names("--disk-cache-limit", "disk_cache_limit", is_recorded=False),
}
_SHOWN = {path.removeprefix("source.") if "rope" in path else path: names.flag for path, names in NAMES.items()}
COMMAND_LINE = Frontend(note, (_SHOWN | {"shares": "--tensor-split", "slots": "-np"}).__getitem__)


def recorded_flags(options: LoadOptions) -> dict[str, Any]:
    """The flags that give these options, with absolute paths. A switch has the value True."""
    flags, defaults = {}, LoadOptions(ModelSource())
    for path, names in NAMES.items():
        value = attrgetter(path)(options)
        if names.is_recorded and value != attrgetter(path)(defaults):
            flags[names.flag] = _flag_value(path.rpartition(".")[2], value)
    return flags if options.main_device is None else flags | {"-sm": "none"}


def _flag_value(option: str, value: Any) -> Any:
    match option:
        case "path":
            return os.path.abspath(value)
        case "shards":
            return ",".join(map(os.path.abspath, value))
        case "adapters":
            items = [f"{os.path.abspath(path)}:{scale}" for path, scale in value]
            csv.writer(listed := io.StringIO(), lineterminator="").writerow(items)
            return listed.getvalue()
        case "overrides":
            return [f"{key}={type(x).__name__}:{str(x).lower() if type(x) is bool else x}" for key, x in value.items()]
        case "kinds":
            return list(value) or ["none"]
        case "tensors_on_cpu":
            return [f"{pattern}=CPU" for pattern in value]
        case "shares":
            return ",".join(f"{share:f}" for share in value)
        case "layers":
            return str(value)
        case "extrapolates":
            return int(value)
        case "fit":
            return "off"
        case "streams_experts":
            return True
        case "margin" | "expert_cache":
            return value >> 20
    return value
