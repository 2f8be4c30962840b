"""The flags, in groups that commands share. Spellings, defaults and environment variables are llama.cpp's."""

import re
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal

import typer

from longdraft.cli.flags.config import default_models_dirs
from longdraft.cli.flags.fields import flag
from longdraft.cli.terminal.messages import note
from longdraft.gguf_loader.errors import BadInput
from longdraft.runtime.backends.cache_types import CACHE_TYPES, MAX_TAIL
from longdraft.runtime.models.shape import MAX_CONTEXT
from longdraft.runtime.options import MAX_LOGPROBS, GenerateOptions
from longdraft.runtime.requests.fields import MAX_SAMPLES
from longdraft.runtime.requests.vote import check_pattern


def _model_names(incomplete: str) -> list[str]:
    """For the shell's completion, which offers files if no name fits."""
    from longdraft.runtime.library.catalog import Catalog  # it imports the hub's library

    with suppress(BadInput):
        return [entry.name for entry in Catalog(default_models_dirs()).models()] if incomplete else []
    return []


MODELS_DIR_FLAG = flag(
    "--models-dir", "A folder of GGUF files that can be named after -m. Repeatable.", "MODELS_DIR", "FOLDER"
)


@dataclass(frozen=True)
class ModelFlags:
    model: Annotated[
        Path | None,
        flag(
            "-m --model",
            "A GGUF file, a name from `longdraft models`, or a safetensors folder.",
            "MODEL",
            "FILE",
            autocompletion=_model_names,
        ),
    ] = None
    shards: Annotated[
        str, flag("--shard --ple", "More files that hold tensors of the model. Repeatable.", "SHARD", "FILE,...")
    ] = ""
    hf_repo: Annotated[
        str | None,
        flag("-hf -hfr --hf-repo", "Download this model from the Hugging Face hub.", "HF_REPO", "REPO[:QUANT]"),
    ] = None
    hf_file: Annotated[
        str | None, flag("-hff --hf-file", "The exact file to take from the repository of -hf.", "HF_FILE", "FILE")
    ] = None
    hf_token: Annotated[str | None, flag("-hft --hf-token", "The hub's token. Default HF_TOKEN.", value="TOKEN")] = None
    offline: Annotated[bool, flag("--offline", "Use only cached models.", "OFFLINE")] = False
    models_dirs: Annotated[list[Path] | None, MODELS_DIR_FLAG] = None
    overrides: Annotated[
        list[str] | None,
        flag("--override-kv", "Replace a metadata value. TYPE is int, float, bool or str.", value="KEY=TYPE:VALUE,..."),
    ] = None
    lora: Annotated[str, flag("--lora", "Apply a GGUF LoRA adapter. Repeatable.", value="FILE,...")] = ""
    lora_scaled: Annotated[
        str, flag("--lora-scaled", "Apply a GGUF LoRA adapter times a scale. Repeatable.", value="FILE:SCALE,...")
    ] = ""
    rope_scaling: Annotated[
        Literal["none", "linear", "yarn"] | None,
        flag("--rope-scaling", "How RoPE is scaled. Default: the model's.", "ROPE_SCALING_TYPE", "none|linear|yarn"),
    ] = None
    rope_scale: Annotated[float | None, flag("--rope-scale", "Stretch the context N times.", "ROPE_SCALE")] = None
    rope_freq_scale: Annotated[
        float, flag("--rope-freq-scale", "Stretch the context 1/N times; 0 is the model's.", "ROPE_FREQ_SCALE")
    ] = 0
    rope_freq_base: Annotated[float, flag("--rope-freq-base", "RoPE's base; 0 is the model's.", "ROPE_FREQ_BASE")] = 0
    yarn_orig_ctx: Annotated[
        int,
        flag("--yarn-orig-ctx", "The context before YaRN; 0 is the model's.", "YARN_ORIG_CTX", min=0, max=MAX_CONTEXT),
    ] = 0
    yarn_ext_factor: Annotated[
        float, flag("--yarn-ext-factor", "1 is YaRN, 0 is linear, and -1 follows --rope-scaling.", "YARN_EXT_FACTOR")
    ] = -1
    yarn_attn_factor: Annotated[
        float, flag("--yarn-attn-factor", "Multiply RoPE's magnitude by N; -1 leaves it.", "YARN_ATTN_FACTOR")
    ] = -1
    yarn_beta_fast: Annotated[
        float, flag("--yarn-beta-fast", "YaRN keeps pairs that turn more often; -1 is the model's.", "YARN_BETA_FAST")
    ] = -1
    yarn_beta_slow: Annotated[
        float, flag("--yarn-beta-slow", "YaRN fully scales pairs that turn less often.", "YARN_BETA_SLOW")
    ] = -1


_CACHE_HELP = f"The KV cache type of the {{}}: {', '.join(CACHE_TYPES)}."


def _largest_margin(value: object) -> int:
    """llama.cpp takes a margin for each device. The plan has one for all of them."""
    if not re.fullmatch(r"[0-9]{1,18}([,/]+[0-9]{1,18})*", str(value)):
        raise typer.BadParameter(f"{value!r} is not a number of MiB, or a list such as 1024,512.")
    margins = set(map(int, re.split("[,/]+", str(value))))
    if len(margins) > 1:
        note(f"-fitt {value} leaves the largest, {max(margins)} MiB, free on every device")
    return max(margins)


@dataclass(frozen=True)
class MemoryFlags:
    context: Annotated[
        int | None,
        flag(
            "-c --ctx-size",
            "The context size in tokens; 0 is the trained one. Default: the most that fits.",
            "CTX_SIZE",
            min=0,
            max=MAX_CONTEXT,
        ),
    ] = None
    chunk: Annotated[
        int | None,
        flag(
            "-ub --ubatch-size",
            "Prompt tokens in one prefill step. Default: 512, or up to 4096 if experts are streamed.",
            "UBATCH",
            min=1,
            max=1 << 15,
        ),
    ] = None
    batch: Annotated[int | None, flag("-b --batch-size", "An upper limit on -ub.", "BATCH", min=1)] = None
    key_type: Annotated[str, flag("-ctk --cache-type-k", _CACHE_HELP.format("keys"), "CACHE_TYPE_K", "TYPE")] = "f16"
    value_type: Annotated[str, flag("-ctv --cache-type-v", _CACHE_HELP.format("values"), "CACHE_TYPE_V", "TYPE")] = (
        "f16"
    )
    cache_dtype: Annotated[
        str, flag("--kv-cache-dtype", "vLLM's name for both types, such as fp8 or turboquant_4bit_nc.", value="TYPE")
    ] = "auto"
    exact_tail: Annotated[
        int | None,
        flag(
            "--kv-tail-tokens",
            "The latest tokens that a quantized cache keeps exact. Default: 128 for turbo3 and turbo4, or else 0.",
            min=0,
            max=MAX_TAIL,
        ),
    ] = None
    fit: Annotated[str, flag("-fit --fit", "Choose an unset -c and -ngl by free memory.", "FIT", "on|off")] = "on"
    margin: Annotated[
        int,
        flag(
            "-fitt --fit-target",
            "MiB that -fit leaves free per device. Of a list, the largest.",
            "FIT_TARGET",
            parser=_largest_margin,
        ),
    ] = 1024
    fit_context: Annotated[
        int, flag("-fitc --fit-ctx", "-fit moves layers to the CPU to keep a context of this size.", "FIT_CTX", min=0)
    ] = 4096
    mmap: Annotated[
        bool, flag("--mmap/--no-mmap", "Keep the CPU's repacked weights in the cache folder, and map them.", "MMAP")
    ] = True
    mmap_limit: Annotated[
        int | None,
        flag("--mmap-limit", "GiB of disk for repacked weights. Default: half of the free disk.", min=0, max=1 << 20),
    ] = None
    disk_cache: Annotated[
        bool,
        flag("--disk-cache/--no-disk-cache", "Keep the KV cache of long prompts in the cache folder, and reuse it."),
    ] = True
    disk_cache_limit: Annotated[
        int, flag("--disk-cache-limit", "GiB that the disk cache may take.", min=0, max=1 << 20)
    ] = 10


@dataclass(frozen=True)
class DeviceFlags:
    backend: Annotated[
        Literal["auto", "cpu", "cuda", "reference"],
        flag("--backend", "The back end: auto, cpu, cuda or reference.", value="NAME"),
    ] = "auto"
    devices: Annotated[
        str | None,
        flag("-dev --device", "The devices, such as CUDA0,CUDA1, or none. Default: all GPUs.", "DEVICE", "NAME,..."),
    ] = None
    list_devices: Annotated[bool, flag("--list-devices", "Print the devices and exit.")] = False
    split_mode: Annotated[
        str,
        flag("-sm --split-mode", "layer splits the model over the devices; none uses one.", "SPLIT_MODE", "layer|none"),
    ] = "layer"
    main_gpu: Annotated[int, flag("-mg --main-gpu", "The device that -sm none uses.", "MAIN_GPU", min=0)] = 0
    shares: Annotated[
        str, flag("-ts --tensor-split", "Each device's share of the layers.", "TENSOR_SPLIT", "N,...")
    ] = ""
    gpu_layers: Annotated[
        str, flag("-ngl --gpu-layers --n-gpu-layers", "How many layers go to the GPUs.", "N_GPU_LAYERS", "N|auto|all")
    ] = "auto"
    cpu_moe: Annotated[bool, flag("-cmoe --cpu-moe", "Keep all experts on the CPU.", "CPU_MOE")] = False
    n_cpu_moe: Annotated[
        int | None, flag("-ncmoe --n-cpu-moe", "Keep the experts of the first N layers on the CPU.", "N_CPU_MOE", min=0)
    ] = None
    tensor_places: Annotated[
        list[str] | None,
        flag(
            "-ot --override-tensor",
            "Keep the experts whose tensor names match REGEX on the CPU.",
            "OVERRIDE_TENSOR",
            "REGEX=CPU,...",
        ),
    ] = None
    op_offload: Annotated[
        bool, flag("--op-offload/--no-op-offload", "In prefill, stream the CPU's experts to the GPU.")
    ] = True
    expert_cache: Annotated[
        int | None,
        flag(
            "--moe-cache-mib",
            "MiB of GPU memory that cache the CPU's experts; 0 is none. Default: what -fitt leaves.",
            "MOE_CACHE_MIB",
            min=0,
            max=1 << 30,
        ),
    ] = None
    threads: Annotated[int, flag("-t --threads", "CPU threads; -1 is one per core.", "THREADS", min=-1, max=1024)] = -1
    disable_graphs: Annotated[bool, flag("--disable-graphs", "Launch each kernel by itself, without graphs.")] = False


@dataclass(frozen=True)
class SlotFlags:
    slots: Annotated[
        int | None,
        flag("-np --parallel", "Sequences that run at once. -1 chooses by the devices and the memory.", "N_PARALLEL"),
    ] = None

    @property
    def wanted(self) -> int | None:
        return self.slots if self.slots and self.slots > 0 else None


@dataclass(frozen=True)
class InputFlags:
    text: Annotated[str | None, typer.Argument(help="The prompt, in quotes.", metavar="PROMPT", show_default=False)] = (
        None
    )
    attach: Annotated[
        list[Path] | None,
        flag("--attach", "Put a text file before the prompt. - is standard input. Repeatable.", value="FILE"),
    ] = None


@dataclass(frozen=True)
class PromptFlags:
    prompt: Annotated[
        str | None, flag("-p --prompt", r"The prompt. Escapes such as \n are expanded.", value="TEXT")
    ] = None
    file: Annotated[Path | None, flag("-f --file", "Read the prompt from a UTF-8 file.", value="FILE")] = None
    system: Annotated[str | None, flag("-sys --system-prompt", "The system message.", value="TEXT")] = None
    system_file: Annotated[
        Path | None, flag("-sysf --system-prompt-file", "Read the system message from a file.", value="FILE")
    ] = None
    raw: Annotated[bool, flag("-no-cnv --no-conversation", "Continue raw text, with no chat template.")] = False
    escape: Annotated[bool, flag("--escape/--no-escape -e", "Expand backslashes in -p and -r.")] = True
    template: Annotated[
        str | None, flag("--chat-template", "A Jinja template, or chatml.", "CHAT_TEMPLATE", "TEXT")
    ] = None
    template_file: Annotated[
        Path | None, flag("--chat-template-file", "Read the chat template from a file.", "CHAT_TEMPLATE_FILE", "FILE")
    ] = None
    template_variables: Annotated[
        str | None, flag("--chat-template-kwargs", "Variables for the template.", "CHAT_TEMPLATE_KWARGS", "JSON")
    ] = None
    messages: Annotated[Path | None, flag("--messages", "A conversation, as OpenAI messages.", value="FILE")] = None
    tools: Annotated[Path | None, flag("--tools", "Tools to offer, as OpenAI's array.", value="FILE")] = None
    reasoning: Annotated[str, flag("-rea --reasoning", "Whether the model thinks.", "REASONING", "on|off|auto")] = (
        "auto"
    )
    effort: Annotated[
        str, flag("--reasoning-effort", "How hard the model thinks, such as low or high.", "REASONING_EFFORT", "LEVEL")
    ] = "default"
    reasoning_format: Annotated[
        Literal["auto", "none", "deepseek", "deepseek-legacy"],
        flag(
            "--reasoning-format",
            "How thoughts are returned. none leaves them in the answer.",
            "THINK",
            "auto|none|deepseek|deepseek-legacy",
        ),
    ] = "auto"
    schema: Annotated[
        str | None, flag("-j --json-schema", "Make the answer follow this JSON Schema.", value="JSON")
    ] = None
    schema_file: Annotated[
        Path | None, flag("-jf --json-schema-file", "Read the JSON Schema from a file.", value="FILE")
    ] = None
    grammar: Annotated[str | None, flag("--grammar", "Make the answer follow this GBNF grammar.", value="TEXT")] = None
    grammar_file: Annotated[Path | None, flag("--grammar-file", "Read the grammar from a file.", value="FILE")] = None
    keeps_thoughts: Annotated[
        bool,
        flag(
            "--reasoning-preserve/--no-reasoning-preserve",
            "Keep the thoughts of earlier turns in the prompt.",
            "REASONING_PRESERVE",
        ),
    ] = True
    date: Annotated[
        str | None,
        flag("--template-date", "The date for a chat template that prints one. Default: today.", value="YYYY-MM-DD"),
    ] = None


@dataclass(frozen=True)
class StopFlags:
    predict: Annotated[
        int, flag("-n --predict --n-predict", "Tokens to generate; -1 has no limit.", "N_PREDICT", min=-2)
    ] = -1
    stops: Annotated[list[str] | None, flag("-r --reverse-prompt", "Stop at this text. Repeatable.", value="TEXT")] = (
        None
    )
    ignore_eos: Annotated[bool, flag("--ignore-eos", "Never pick an end token.")] = False
    stop_on_loop: Annotated[bool, flag("--stop-on-loop", "End a reply that repeats one passage.")] = False
    budget: Annotated[
        int,
        flag("--reasoning-budget", "The most tokens that a thought may have; -1 has no limit.", "THINK_BUDGET", min=-1),
    ] = -1
    budget_message: Annotated[
        str,
        flag(
            "--reasoning-budget-message",
            "Text that ends a thought which the budget cuts off.",
            "THINK_BUDGET_MESSAGE",
            "TEXT",
        ),
    ] = ""
    least_thought: Annotated[
        int, flag("--reasoning-min", "The fewest tokens that the model must think for.", min=0)
    ] = 0
    extension: Annotated[
        str, flag("--reasoning-extend", "Text that replaces an early end of the thought.", value="TEXT")
    ] = GenerateOptions.reasoning_extend
    context_shift: Annotated[
        bool,
        flag(
            "--context-shift/--no-context-shift", "At a full context, drop its older half and go on.", "CONTEXT_SHIFT"
        ),
    ] = False
    keep: Annotated[
        int, flag("--keep", "Tokens of the prompt that a context shift keeps; -1 keeps all.", min=-1, max=MAX_CONTEXT)
    ] = 0


@dataclass(frozen=True)
class SampleFlags:
    samples: Annotated[
        int, flag("--samples", "Replies to each prompt, with consecutive seeds.", min=1, max=MAX_SAMPLES)
    ] = 1
    vote: Annotated[
        str | None, flag("--vote", "Take a majority vote on the last match in each sample's answer.", value="REGEX")
    ] = None

    def fields(self) -> dict[str, Any]:
        """Those of a request. A bad pattern is refused."""
        if self.vote is None:
            return {"n": self.samples} if self.samples > 1 else {}
        check_pattern(self.vote)
        return {"n": self.samples, "vote": self.vote}


@dataclass(frozen=True)
class SamplingFlags:
    """None leaves a setting to the model file, and then to the default that its help gives."""

    seed: Annotated[int, flag("-s --seed", "The random seed; -1 picks one and reports it.", min=-1, max=2**32 - 1)] = -1
    temperature: Annotated[
        float | None, flag("--temp --temperature", "The temperature; 0 is greedy. Default 0.8.", "TEMPERATURE")
    ] = None
    top_k: Annotated[
        int | None, flag("--top-k", "Sample from the N likeliest tokens; 0 keeps all. Default 40.", "TOP_K")
    ] = None
    top_p: Annotated[
        float | None, flag("--top-p", "Sample from the likeliest tokens up to this probability. Default 0.95.", "TOP_P")
    ] = None
    min_p: Annotated[
        float | None, flag("--min-p", "Drop tokens below this share of the best one. Default 0.05.", "MIN_P")
    ] = None
    repeat_penalty: Annotated[
        float | None, flag("--repeat-penalty", "Scale recent tokens' logits down. Default 1.", "REPEAT_PENALTY")
    ] = None
    frequency_penalty: Annotated[
        float | None,
        flag("--frequency-penalty", "Lower a logit by N for each recent use. Default 0.", "FREQUENCY_PENALTY"),
    ] = None
    presence_penalty: Annotated[
        float | None,
        flag("--presence-penalty", "Lower the logits of recent tokens by N. Default 0.", "PRESENCE_PENALTY"),
    ] = None
    repeat_last_n: Annotated[int | None, flag("--repeat-last-n", "How many tokens count as recent. Default 64.")] = None
    dry_multiplier: Annotated[
        float | None, flag("--dry-multiplier", "The strength of the DRY repetition penalty. Default 0.")
    ] = None
    dry_base: Annotated[
        float | None, flag("--dry-base", "DRY's penalty grows by this factor for each token. Default 1.75.")
    ] = None
    dry_allowed_length: Annotated[
        int | None, flag("--dry-allowed-length", "The longest repetition that DRY allows. Default 2.")
    ] = None
    dry_last_n: Annotated[
        int | None, flag("--dry-penalty-last-n", "How many recent tokens DRY searches. Default 64.")
    ] = None
    dry_breakers: Annotated[
        list[str] | None,
        flag("--dry-sequence-breaker", "Text that ends a repetition for DRY, or none. Repeatable.", value="TEXT"),
    ] = None
    biases: Annotated[
        list[str] | None,
        flag("-l --logit-bias", "Add to a token's logit, as in 42+1.5 or 42-inf. Repeatable.", value="ID+BIAS"),
    ] = None


@dataclass(frozen=True)
class DraftFlags:
    spec_types: Annotated[
        list[str] | None,
        flag(
            "--spec-type",
            "The drafter: auto (default), none, ngram-simple, or draft-simple, -mtp, -dflash, -dflash2, -dspark, "
            "-lilicorr or -eagle3.",
            "SPEC_TYPE",
            "TYPE",
        ),
    ] = None
    draft_model: Annotated[
        Path | None,
        flag(
            "-md --model-draft --spec-draft-model",
            "A draft model or a sidecar: a file, or a name from `longdraft models`.",
            "SPEC_DRAFT_MODEL",
            "FILE",
        ),
    ] = None
    draft_repo: Annotated[
        str | None,
        flag(
            "-hfd -hfrd --hf-repo-draft --spec-draft-hf",
            "A draft model on the hub.",
            "SPEC_DRAFT_HF_REPO",
            "REPO[:QUANT]",
        ),
    ] = None
    longest: Annotated[
        int | None,
        flag(
            "--spec-draft-n-max",
            "The longest draft. Default 15, or 3 with a --spec-type of draft-*.",
            "SPEC_DRAFT_N_MAX",
            min=0,
        ),
    ] = None
    shortest: Annotated[
        int, flag("--spec-draft-n-min", "The shortest draft worth verifying.", "SPEC_DRAFT_N_MIN", min=0)
    ] = 0
    min_probability: Annotated[
        float,
        flag("--spec-draft-p-min --draft-p-min", "End a model's draft below this confidence.", "SPEC_DRAFT_P_MIN"),
    ] = 0
    ngram_size: Annotated[
        int, flag("--spec-ngram-simple-size-n", "The longest n-gram to look up.", min=1, max=1024)
    ] = 12
    ngram_min: Annotated[
        int | None,
        flag(
            "--spec-ngram-min",
            "The shortest n-gram match. With this flag, every match drafts at full length.",
            min=1,
            max=1024,
        ),
    ] = None
    spec_default: Annotated[bool, flag("--spec-default", "Add the n-gram drafter.")] = False
    draft_devices: Annotated[
        str | None, flag("-devd --device-draft --spec-draft-device", "As -dev, for the draft model.", value="NAME,...")
    ] = None
    draft_gpu_layers: Annotated[
        str,
        flag(
            "-ngld --gpu-layers-draft --n-gpu-layers-draft --spec-draft-ngl",
            "As -ngl, for the draft model.",
            "N_GPU_LAYERS_DRAFT",
            "N|auto|all",
        ),
    ] = "auto"
    draft_cpu_moe: Annotated[
        bool,
        flag("-cmoed --cpu-moe-draft --spec-draft-cpu-moe", "As -cmoe, for the draft model.", "SPEC_DRAFT_CPU_MOE"),
    ] = False
    draft_n_cpu_moe: Annotated[
        int | None,
        flag(
            "-ncmoed --n-cpu-moe-draft --spec-draft-n-cpu-moe --spec-draft-ncmoe",
            "As -ncmoe, for the draft model.",
            "SPEC_DRAFT_N_CPU_MOE",
            min=0,
        ),
    ] = None
    draft_tensor_places: Annotated[
        list[str] | None,
        flag(
            "-otd --override-tensor-draft --spec-draft-override-tensor",
            "As -ot, for the draft model.",
            value="REGEX=CPU,...",
        ),
    ] = None
    draft_key_type: Annotated[
        str,
        flag(
            "-ctkd --cache-type-k-draft --spec-draft-type-k",
            "As -ctk, for the draft model.",
            "SPEC_DRAFT_CACHE_TYPE_K",
            "TYPE",
        ),
    ] = "f16"
    draft_value_type: Annotated[
        str,
        flag(
            "-ctvd --cache-type-v-draft --spec-draft-type-v",
            "As -ctv, for the draft model.",
            "SPEC_DRAFT_CACHE_TYPE_V",
            "TYPE",
        ),
    ] = "f16"


@dataclass(frozen=True)
class OutputFlags:
    json: Annotated[bool, flag("--json", "Print one JSON object.")] = False
    jsonl: Annotated[bool, flag("--jsonl", "Print events as they come, one JSON object on each line.")] = False
    verbose: Annotated[bool, flag("-v --verbose --log-verbose", "Show a traceback on errors.")] = False


@dataclass(frozen=True)
class StrictFlags:
    strict: Annotated[
        bool, flag("--strict", "Exit with code 1 if the answer is cut off or breaks its JSON schema.")
    ] = False


@dataclass(frozen=True)
class LogprobFlags:
    logprobs: Annotated[
        int | None,
        flag(
            "--logprobs",
            "Add each token's log probability, and the K likeliest, to the JSON.",
            value="K",
            min=0,
            max=MAX_LOGPROBS,
        ),
    ] = None

    def shown_in(self, output: OutputFlags) -> int | None:
        if self.logprobs is not None and not (output.json or output.jsonl):
            note("--logprobs shows only with --json or --jsonl")
        return self.logprobs
