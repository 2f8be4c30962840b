"""What a user can ask of a load, as typed values. A front end translates its own flags into these."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, NamedTuple

from longdraft.gguf_loader.lora import Adapter
from longdraft.runtime.options import Spell

AUTO, NGRAM, MODEL = "auto", "ngram-simple", "draft-simple"
DEFAULT_NGRAM_SIZE = 12


class Frontend(NamedTuple):
    """How to speak to the user. `spell` is given a field's path in `LoadOptions`, such as "draft.longest"."""

    note: Callable[[str], None]
    spell: Spell

    def without_notes(self) -> "Frontend":
        return self._replace(note=lambda _: None)


@dataclass(frozen=True)
class RopeOptions:
    """None leaves a setting to the model file."""

    scaling: str | None = None  # none, linear or yarn
    factor: float | None = None  # by which the context is stretched
    base: float | None = None
    original_context: int | None = None
    extrapolates: bool | None = None  # whether the fast frequencies stay unscaled, as in YaRN
    attention_factor: float | None = None
    beta_fast: float | None = None
    beta_slow: float | None = None


@dataclass(frozen=True)
class ModelSource:
    path: Path | None = None
    shards: tuple[Path, ...] = ()
    repo: str | None = None  # on the Hugging Face hub
    repo_file: str | None = None
    token: str | None = None
    offline: bool = False
    overrides: Mapping[str, Any] = field(default_factory=dict)  # of metadata
    rope: RopeOptions = RopeOptions()
    adapters: tuple[Adapter, ...] = ()
    models_dirs: tuple[Path, ...] = ()  # more folders in which a name is looked up
    headers_in: Path | None = None  # if set, a GGUF file is not downloaded: its header is copied to this folder


@dataclass(frozen=True)
class Placing:
    """Where one model goes, and the types of its KV cache."""

    devices: str | None = None  # names with commas between, or "none". None leaves the choice open.
    layers: int | Literal["auto", "all"] = "auto"  # how many of the last go to the devices
    all_experts_on_cpu: bool = False
    first_experts_on_cpu: int | None = None  # a number of layers
    tensors_on_cpu: tuple[str, ...] = ()  # regular expressions
    key_type: str = "f16"
    value_type: str = "f16"
    exact_tail: int | None = None  # the latest tokens of a quantized cache that stay exact. None is the type's default.


@dataclass(frozen=True)
class DraftOptions:
    kinds: tuple[str, ...] = (AUTO,)  # in the order of `drafter_choice.KINDS`
    path: Path | None = None
    repo: str | None = None
    longest: int | None = None
    shortest: int = 0
    min_probability: float = 0
    ngram_size: int = DEFAULT_NGRAM_SIZE
    placing: Placing = Placing()
    ngram_min: int | None = None


@dataclass(frozen=True)
class LoadOptions:
    source: ModelSource
    draft: DraftOptions = DraftOptions()
    placing: Placing = Placing()
    backend: str = "auto"
    main_device: int | None = None  # if set, only the device with this index is used
    shares: tuple[float, ...] = ()  # of the layers, for each device
    threads: int | None = None
    graphs: bool = True
    context: int | None = None  # 0 is the trained length, and None the most that fits
    chunk: int | None = None  # prompt rows in a step. None is the usual number, or more if experts are streamed.
    chunk_limit: int | None = None
    streams_experts: bool = True  # whether a wide step may copy experts from RAM to a card
    least_streamed_rows: int | None = None  # of such a step. None measures it at start-up.
    expert_cache: int | None = None  # bytes on all cards together. None is what the margin leaves.
    fit: bool = True  # whether the settings that were left open follow the free memory
    margin: int = 1 << 30  # bytes that those leave free on each device
    fit_context: int = 4096  # layers move to the CPU only to keep a context this long
    map_limit: int | None = None  # bytes of repacked weights to keep on disk. None is half of the free space.
    disk_cache: bool = True  # whether prompts' prefixes are kept on disk
    disk_cache_limit: int = 10 << 30  # bytes

    def chunk_or(self, default: int) -> int:
        chunk = self.chunk or default
        return min(chunk, self.chunk_limit or chunk)
