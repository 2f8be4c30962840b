"""Builds a request from the flags on sampling and stopping."""

import dataclasses
import secrets

from cli.flags import SamplingFlags, StopFlags
from cli.messages import note
from cli.prompt import typed_text
from gguf_loader.model_file import ModelFile
from runtime.generation.request import Request
from runtime.generation.sampling import Sampling, unsupported_in_file

_RANDOM_SEEDS = (-1, 2**32 - 1)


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
