"""Builds a request from the flags on sampling and stopping."""

import dataclasses
import secrets
from typing import Any

from cli.flags import PromptFlags, SamplingFlags, StopFlags
from cli.messages import note
from cli.text_files import as_json, read_json, typed_text
from gguf_loader.errors import BadInput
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


def read_schema(flags: PromptFlags, stop: StopFlags) -> dict[str, Any] | None:
    if flags.schema_file:
        schema = read_json("-jf", flags.schema_file)
    elif flags.schema is not None:
        schema = as_json("The text after -j", typed_text("-j", flags.schema, escapes=False))
    else:
        return None
    if not isinstance(schema, dict):
        raise BadInput("""A JSON schema must be an object, such as '{"type": "integer"}', or '{}' for any JSON.""")
    if stop.ignore_eos:
        raise BadInput("--ignore-eos cannot be used with a JSON schema, since nothing may follow the JSON.")
    return schema
