"""Builds a generation from the flags. Everything that can be refused is checked before a weight is read."""

import dataclasses
import os
import secrets
from pathlib import Path

from cli.draft_plan import MODEL, NGRAM
from cli.flags import DraftFlags, ModelFlags, PromptFlags, SamplingFlags, StopFlags
from cli.messages import note, say
from cli.prompt import typed_text
from gguf_loader.errors import BadInput
from gguf_loader.model_file import ModelFile
from gguf_loader.tokenizer import Tokenizer
from runtime.backends.sizes import round_up
from runtime.chat.template import encode_chat
from runtime.drafters.drafter import Chain, Drafter
from runtime.drafters.ngram import NgramDrafter
from runtime.drafters.small_model import SmallModelDrafter
from runtime.execution.choose_backend import choose_backend
from runtime.execution.engine import Engine, EngineSettings
from runtime.generation.request import Request
from runtime.generation.sampling import Sampling, unsupported_in_file
from runtime.models.registry import architecture_of
from runtime.models.shape import size

_CONTEXT_STEP = 256
_RANDOM_SEEDS = (-1, 2**32 - 1)


def open_model(path: Path | None, repo: str | None) -> ModelFile:
    if repo:
        from gguf_loader.hub import fetch_model  # the hub's library is slow to import

        path = fetch_model(repo)
    assert path
    file = ModelFile.open(path)
    architecture_of(file)
    return file


def engine_settings(file: ModelFile, flags: ModelFlags) -> EngineSettings:
    trained = size(file, "context_length")
    if flags.context > trained:
        note(f"-c {flags.context} is longer than the {trained} tokens that the model was trained on")
    graphs = not flags.disable_graphs and "GGML_CUDA_DISABLE_GRAPHS" not in os.environ
    return EngineSettings(round_up(flags.context or trained, _CONTEXT_STEP), flags.chunk, graphs)


def encode_prompt(text: str, flags: PromptFlags, file: ModelFile, tokenizer: Tokenizer, context: int) -> list[int]:
    if len(text) > context * max(map(len, tokenizer.vocabulary.texts), default=0):
        raise BadInput(
            f"The prompt has {len(text):,} characters, too many for a context of {context:,} tokens. Raise -c."
        )
    template = "" if flags.raw else file.value("tokenizer.chat_template", str, "")
    if template:
        if not text:
            raise BadInput("The prompt is empty. Give text with -p, with -f or on standard input.")
        messages = [{"role": "user", "content": text}]
        if flags.system is not None:
            messages.insert(0, {"role": "system", "content": typed_text("-sys", flags.system, escapes=False)})
        return encode_chat(template, messages, tokenizer)
    if not flags.raw:
        note(f"{file.path.name} has no chat template, so the prompt is continued as raw text")
    if flags.system is not None:
        note("-sys has no effect on raw text")
    return tokenizer.encode(text)


def make_request(
    prompt: list[int], file: ModelFile, ends: frozenset[int], stop: StopFlags, flags: SamplingFlags, escapes: bool
) -> Request:
    for key in unsupported_in_file(file):
        note(f"{key} in {file.path.name} has no effect here")
    if flags.seed in _RANDOM_SEEDS:
        flags = dataclasses.replace(flags, seed=secrets.randbelow(2**32 - 1))
    sampling = Sampling.resolve(file, banned=tuple(ends) if stop.ignore_eos else (), **dataclasses.asdict(flags))
    stops = tuple(typed_text("-r", text, escapes) for text in stop.stops or ())
    return Request(prompt, sampling, stop.predict if stop.predict >= 0 else None, ends, stops)


def load_engine(file: ModelFile, flags: ModelFlags, settings: EngineSettings, sampling: Sampling) -> Engine:
    backend = choose_backend(flags.backend, flags.threads if flags.threads > 0 else None, note)
    say(f"{file.path.name} on {backend.description}, context {settings.context}, seed {sampling.seed}")
    return Engine(file, backend, settings)


def load_drafter(
    plan: dict[str, int], flags: DraftFlags, file: ModelFile | None, target: Engine, sampling: Sampling
) -> Drafter:
    drafters: list[tuple[Drafter, int]] = []
    if NGRAM in plan:
        drafters.append((NgramDrafter(flags.ngram_size), plan[NGRAM]))
    if file:
        engine = Engine(file, target.backend, target.settings)
        drafters.append((SmallModelDrafter(engine, sampling, target.vocabulary, flags.min_probability), plan[MODEL]))
    return Chain(drafters, flags.shortest)
