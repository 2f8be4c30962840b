"""The flags that only the server has: llama-server's, and those of `vllm serve` that it obeys."""

import os
import re
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated, Any

import typer

from longdraft.cli.flags.fields import flag
from longdraft.cli.flags.groups import DraftFlags, SlotFlags
from longdraft.cli.flags.load import EngineFlags
from longdraft.cli.terminal.messages import note
from longdraft.gguf_loader.errors import BadInput
from longdraft.runtime.text_files import as_json, read_text

_KEY_VARIABLES = "LLAMA_API_KEY", "VLLM_API_KEY"


@dataclass(frozen=True)
class ServerFlags:
    host: Annotated[str, flag("--host", "The address to listen on.", "HOST", "ADDRESS")] = "127.0.0.1"
    port: Annotated[int, flag("--port", "0 picks a free one.", "PORT", min=0, max=65535)] = 8080
    alias: Annotated[
        str, flag("-a --alias --served-model-name", "The model's names. Default: its file's.", "ALIAS", "NAME,...")
    ] = ""
    api_keys: Annotated[
        list[str] | None, flag("--api-key", "Guards every route but health. Default LLAMA_API_KEY.", value="KEY,...")
    ] = None
    api_key_file: Annotated[
        Path | None, flag("--api-key-file", "More keys, one on each line.", "API_KEY_FILE", "FILE")
    ] = None
    cors_origins: Annotated[
        str, flag("--cors-origins", "The web pages that may call; also localhost or *.", "CORS_ORIGINS", "ORIGIN,...")
    ] = ""
    allowed_hosts: Annotated[
        str, flag("--allowed-hosts", "Other names under which the server is called; * is any.", value="NAME,...")
    ] = ""
    max_queue: Annotated[int, flag("--max-queue", "Sequences that may wait for a slot.", min=0)] = 256
    cache_ram: Annotated[
        int, flag("-cram --cache-ram", "MiB of RAM for earlier prompts; -1 has no limit.", "CACHE_RAM", min=-1)
    ] = 8192
    ping_seconds: Annotated[
        float,
        flag("--sse-ping-interval", "Seconds of silence before a stream's ping; -1 is never.", "SSE_PING_INTERVAL"),
    ] = 15
    models_max: Annotated[
        int, flag("--models-max", "Models that may be loaded at once; 0 has no limit.", "MODELS_MAX", min=0)
    ] = 4
    idle_seconds: Annotated[
        float, flag("--sleep-idle-seconds", "Unload a model after so many idle seconds; -1 is never.")
    ] = -1
    lists_slots: Annotated[bool, flag("--slots/--no-slots", "Serve /slots.")] = True
    save_failed: Annotated[
        Path | None, flag("--save-failed", "Save each failed request there as a run file.", value="FOLDER")
    ] = None
    verbose: Annotated[bool, flag("-v --verbose --log-verbose", "Show a traceback on errors.")] = False

    def keys(self) -> list[str]:
        """An empty key is refused, since it is usually a variable that was not set."""
        sources = [("--api-key", comma_list(text)) for text in self.api_keys or ()]
        if not sources:
            sources = [(name, comma_list(os.environ[name])) for name in _KEY_VARIABLES if name in os.environ]
            if self.api_key_file or any(keys for _, keys in sources):  # the server is closed all the same
                sources = [(name, keys) for name, keys in sources if keys]
        if self.api_key_file:
            lines = map(str.strip, read_text("--api-key-file", self.api_key_file).splitlines())
            sources.append((str(self.api_key_file), [line for line in lines if line and not line.startswith("#")]))
        for source, keys in sources:
            if not keys:
                raise BadInput(f"{source} holds no key. Give one, or leave it out to serve without a key.")
        return [key for _, keys in sources for key in keys]


def comma_list(text: str) -> list[str]:
    return [name.strip() for name in text.split(",") if name.strip()]


@dataclass(frozen=True)
class VllmFlags:
    """Each wins over the flag that it stands for."""

    model_path: Annotated[Path | None, typer.Argument(help="As -m.", metavar="[MODEL]", show_default=False)] = None
    speculative_config: Annotated[
        str | None, flag("--speculative-config", "With the method ngram or mtp.", value="JSON")
    ] = None
    enforce_eager: Annotated[bool, flag("--enforce-eager", "As --disable-graphs.")] = False
    max_model_len: Annotated[str | None, flag("--max-model-len", "As -c; also auto, or such as 32K.")] = None
    max_num_seqs: Annotated[int | None, flag("--max-num-seqs", "As -np.", min=1)] = None

    def applied(self, flags: EngineFlags, slots: SlotFlags) -> tuple[EngineFlags, SlotFlags]:
        source, draft, memory, devices = flags
        if self.model_path:
            if source.model or source.hf_repo:
                raise BadInput(f"{str(self.model_path)!r:.80} is unexpected, since -m or -hf names the model.")
            source = replace(source, model=self.model_path)
        if self.speculative_config is not None:
            draft = _with_speculation(draft, as_json("The text after --speculative-config", self.speculative_config))
        if self.max_model_len is not None:
            memory = replace(memory, context=_length(self.max_model_len))
        if self.enforce_eager:
            devices = replace(devices, disable_graphs=True)
        return EngineFlags(source, draft, memory, devices), SlotFlags(self.max_num_seqs or slots.slots)


def _length(text: str) -> int | None:
    if text in ("auto", "-1"):
        return None
    if not (match := re.fullmatch(r"([0-9]{1,8})([kK]?)", text)):
        raise BadInput(f"--max-model-len must be auto, or a number such as 32768 or 32K, but it is {text!r:.40}.")
    return int(match[1]) * {"": 1, "k": 1000, "K": 1024}[match[2]]


def _with_speculation(draft: DraftFlags, config: Any) -> DraftFlags:
    method = str(config.pop("method", "")) if isinstance(config, dict) else ""
    if method != "ngram" and not method.endswith("mtp"):  # vLLM also has names such as qwen3_next_mtp
        raise BadInput('--speculative-config needs the "method" ngram or mtp. For a draft model, use -md.')
    numbers = {}
    for name in ("num_speculative_tokens", "prompt_lookup_min", "prompt_lookup_max"):
        numbers[name] = value = config.pop(name, None)
        if value is not None and (type(value) is not int or not 1 <= value <= 1024):
            raise BadInput(f'"{name}" in --speculative-config must be from 1 to 1,024, but it is {value!r:.40}.')
    for name in config:
        note(f"{name!r:.60} in --speculative-config has no effect")
    longest, shortest_match, longest_match = numbers.values()
    draft = replace(draft, spec_types=["draft-mtp"], longest=longest or draft.longest)
    if method != "ngram":
        return draft
    # As in vLLM, either length stands for both, and the default is 5.
    shortest_match, longest_match = shortest_match or longest_match or 5, longest_match or shortest_match or 5
    if shortest_match > longest_match:
        raise BadInput('"prompt_lookup_min" in --speculative-config is above "prompt_lookup_max".')
    return replace(draft, spec_types=["ngram-simple"], ngram_size=longest_match, ngram_min=shortest_match)
