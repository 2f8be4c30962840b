"""The keywords of `LLM` and of its methods. Messages from below name flags, and are reworded here."""

import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from os import PathLike
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import ConfigDict, Field, TypeAdapter, ValidationError, with_config
from typing_extensions import TypedDict

from longdraft.gguf_loader.errors import BadInput
from longdraft.gguf_loader.lora import Adapter
from longdraft.runtime.backends.cache_types import MAX_TAIL
from longdraft.runtime.config.names import NAMES
from longdraft.runtime.config.options import LoadOptions, ModelSource
from longdraft.runtime.errors import RunFailure
from longdraft.runtime.models.shape import MAX_CONTEXT
from longdraft.runtime.requests.fields import FIELDS

File = str | PathLike[str]
Messages = Sequence[Mapping[str, Any]]  # in OpenAI's format
Prompt = str | Messages
_Count = Annotated[int, Field(ge=0)]
_RopeNumber = Annotated[float, Field(ge=1e-6, le=1e12)]


@with_config(ConfigDict(extra="forbid"))
class LoadKeywords(TypedDict, total=False):
    """docs/python.md gives the flag that each stands for."""

    hf: str | None
    hf_file: str | None
    hf_token: str | None
    offline: bool
    models_dir: Sequence[File]
    shards: Sequence[File]
    lora: Sequence[File | tuple[File, Annotated[float, Field(allow_inf_nan=False)]]]
    override_kv: Mapping[str, bool | int | float | str]
    rope_scaling: Literal["none", "linear", "yarn"]
    rope_scale: _RopeNumber
    rope_freq_base: _RopeNumber
    yarn_orig_ctx: Annotated[int, Field(ge=1, le=MAX_CONTEXT)]
    yarn_attn_factor: _RopeNumber
    yarn_beta_fast: _RopeNumber
    yarn_beta_slow: _RopeNumber
    chat_template: str | None
    draft: File | None
    draft_hf: str | None
    spec_type: Literal[
        "auto",
        "none",
        "ngram-simple",
        "draft-simple",
        "draft-mtp",
        "draft-dflash",
        "draft-dflash2",
        "draft-dspark",
        "draft-lilicorr",
        "draft-eagle3",
    ]
    draft_max: _Count
    draft_min: _Count
    draft_p_min: float
    draft_devices: str | None
    context: Annotated[int, Field(ge=0, le=MAX_CONTEXT)] | None
    slots: Annotated[int, Field(ge=1)] | None
    ubatch: Annotated[int, Field(ge=1, le=1 << 15)]
    cache_type_k: str
    cache_type_v: str
    kv_tail_tokens: Annotated[int, Field(ge=0, le=MAX_TAIL)]
    backend: Literal["auto", "cpu", "cuda", "reference"]
    devices: str | None
    gpu_layers: _Count | Literal[-1, "auto", "all"]
    cpu_moe: bool
    n_cpu_moe: _Count
    tensors_on_cpu: Sequence[str]
    op_offload: bool
    moe_cache_mib: _Count
    tensor_split: Sequence[Annotated[float, Field(ge=0, le=1e9)]]
    threads: Annotated[int, Field(ge=1, le=1024)] | None
    graphs: bool
    fit_target: _Count
    mmap_limit: _Count
    disk_cache: bool
    disk_cache_limit: _Count
    progress: bool


class RequestKeywords(TypedDict, total=False):
    """docs/requests.md describes them. None leaves a setting at its default."""

    seed: int | None
    max_tokens: int | None
    min_tokens: int
    stop_token_ids: Sequence[int]
    n: int
    stop: str | Sequence[str]
    ignore_eos: bool
    stop_on_loop: bool
    temperature: float
    top_k: int
    top_p: float
    min_p: float
    repeat_penalty: float
    repeat_last_n: int
    frequency_penalty: float
    presence_penalty: float
    dry_multiplier: float
    dry_base: float
    dry_allowed_length: int
    dry_penalty_last_n: int
    dry_sequence_breakers: Sequence[str]
    logit_bias: Mapping[int, float]
    logprobs: int | None
    json_schema: Mapping[str, Any] | None
    grammar: str | None
    tools: Sequence[Mapping[str, Any]] | None
    tool_choice: str | Mapping[str, Any]
    parallel_tool_calls: bool
    raw: bool
    chat_template_kwargs: Mapping[str, Any]
    template_date: str
    enable_thinking: bool
    reasoning_effort: str
    reasoning_format: Literal["auto", "none", "deepseek", "deepseek-legacy"]
    reasoning_preserve: bool
    reasoning_budget: int | None
    reasoning_budget_message: str
    reasoning_min: int
    reasoning_extend: str
    context_shift: bool
    keep: int
    vote: str | None


def checked(keywords: LoadKeywords) -> LoadKeywords:
    try:
        return TypeAdapter(LoadKeywords).validate_python(keywords)
    except ValidationError as error:
        first = error.errors()[0]
        cause = "LLM has no such keyword" if first["type"] == "extra_forbidden" else first["msg"]
        raise BadInput(f"{first['loc'][0]} cannot be used: {cause}.") from None


def absolute_path(file: object, keyword: str) -> Path:
    """A notebook may change its folder later, and the worker process would not follow."""
    if not isinstance(file, str | PathLike):
        raise BadInput(f"{keyword} must be a path, not {type(file).__name__}.")
    return Path(file).expanduser().absolute()


def load_options(model: File | None, keywords: LoadKeywords) -> LoadOptions:
    options, given = LoadOptions(ModelSource()), {"model": model, **keywords}
    for path, names in NAMES.items():
        if (value := given.get(names.keyword or "")) is not None:
            options = _with(options, path.split("."), _option_value(names.keyword, value))
    return options


def _with(options: Any, path: list[str], value: Any) -> Any:
    name, *rest = path
    return replace(options, **{name: _with(getattr(options, name), rest, value) if rest else value})


def _option_value(keyword: str | None, value: Any) -> Any:
    match keyword:
        case "model" | "draft":
            path = absolute_path(value, keyword)
            return path if path.exists() else Path(value)  # it may be a name from `longdraft models`
        case "shards" | "models_dir":
            return tuple(absolute_path(each, keyword) for each in value)
        case "lora":
            pairs = (each if isinstance(each, tuple) else (each, 1.0) for each in value)
            return tuple(Adapter(absolute_path(file, keyword), scale) for file, scale in pairs)
        case "gpu_layers" if value == -1:
            return "auto"
        case "spec_type":
            return () if value == "none" else (value,)
        case "tensors_on_cpu" | "tensor_split":
            return tuple(value)
        case "fit_target" | "moe_cache_mib":
            return value << 20
        case "mmap_limit" | "disk_cache_limit":
            return value << 30
    return value


_KEYWORDS = {field.flag: name for name, field in FIELDS.items() if field.flag}
_KEYWORDS |= {names.flag: names.keyword for names in NAMES.values() if names.keyword}
_KEYWORDS |= {"--temp": "temperature", "--tensor-split": "tensor_split", "-np": "slots", "--save": "save"}
_KEYWORDS |= {"--chat-template": "chat_template", "--chat-template-file": "chat_template", "-sys": "a system message"}
_KEYWORDS |= {"--messages": "Messages", "--tools": "tools", "-v": "the traceback"}
_KEYWORDS |= {"--at": "at", "--insert": "insert"}
_KEYWORDS |= {"--list-devices": "`longdraft inspect --list-devices`"}
_ARGUMENTS = (
    "model",
    "draft",
    "hf",
    "save",
    "raw",
    "at",
    "insert",
    "keep",
    "vote",
)  # alone, these would be read as plain words
_VALUE = r"[0-9][0-9,]*(?<!,)|auto|none|all|cpu|cuda|[a-z]+-simple|draft-\w+|b?f16|f32|\w?q\d\w+|turbo\d"
# A flag in quotes or in a path is the user's own text, and one in backticks is part of a command.
_FLAG = re.compile(rf"`[^`]*`|\"[^\"]*\"|(?<![^\s(])(--?[a-z][a-z-]*)(?![\w/-]|\.\w)(?: ({_VALUE})(?![\w/-]))?")


def in_keywords(message: str) -> str:
    def reworded(match: re.Match[str]) -> str:
        if (keyword := _KEYWORDS.get(match[1])) is None:
            return match[0]
        if match[2]:
            return f"{keyword}={match[2]}"
        return f"the argument {keyword}" if keyword in _ARGUMENTS else keyword

    def override(match: re.Match[str]) -> str:
        key, kind, value = match.groups()
        literal = repr(value) if kind == "str" else value.title()
        return f"override_kv={{{key!r}: {literal}}}"

    message = message.replace("--mmap --mmap-limit", "--mmap-limit")
    message = re.sub(r"--override-kv (\S+)=(int|float|bool|str):(\w+)", override, message)
    return _FLAG.sub(reworded, message)


@contextmanager
def naming_keywords() -> Iterator[None]:
    try:
        yield
    except (BadInput, RunFailure) as error:
        error.args = (in_keywords(str(error)),)
        raise
