"""Converts a safetensors checkpoint to GGUF, with the names, layouts and keys of llama.cpp's converter."""

import os
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from pathlib import Path

import gguf
import numpy as np
import torch
from gguf import GGMLQuantizationType as Type
from safetensors import SafetensorError

from longdraft.gguf_loader.conversion.config import read_settings
from longdraft.gguf_loader.conversion.family import Config, Family, Metadata
from longdraft.gguf_loader.conversion.plan import Planned, plan_tensors
from longdraft.gguf_loader.conversion.scaled_fp8 import Scaled, apply_scales, scale_names
from longdraft.gguf_loader.conversion.shard_index import read_index
from longdraft.gguf_loader.conversion.shards import text_names, text_tensors
from longdraft.gguf_loader.conversion.tokenizer import has_tokenizer, write_tokenizer
from longdraft.gguf_loader.errors import BadInput
from longdraft.gguf_loader.progress import reporting


def read_config(folder: Path) -> Config:
    """Return the checkpoint's settings, if it is one that can be converted. No weights are needed.

    The tokenizer is checked too, and so are the names of FP8 scales if the folder has an index.
    """
    with _blaming(folder):
        family, config = read_settings(folder)
        rehearsal = gguf.GGUFWriter(None, family.architecture)
        _add_metadata(rehearsal, family.metadata(config))
        family.vectors(config)
        scale_names(text_names(read_index(folder, os.listdir(folder))))
        if not has_tokenizer(folder):
            raise BadInput(
                f"The checkpoint in {folder} has neither tokenizer.json nor tokenizer.model. "
                "Name a repository that has GGUF files."
            )
        write_tokenizer(rehearsal, folder, family, config)
    return config


def convert(folder: Path, target: Path, type_name: str, note: Callable[[str], None] = lambda _: None) -> None:
    """Write the checkpoint in `folder` to `target`, a piece of a tensor at a time."""
    with _blaming(folder):
        family, config = read_settings(folder)
        tensors = apply_scales(text_tensors(folder), config["fp8_block"])
        has_fp8 = any(isinstance(tensor, Scaled) for tensor in tensors.values())
        tensors, config = family.regroup(tensors, config)
        plan = _computed(family, config) + plan_tensors(family, config, tensors, Type[type_name])
        names = {tensor.name for tensor in plan}
        if "token_embd.weight" not in names:
            raise ValueError("it has no embedding")
        config["mtp_blocks"] = int(f"blk.{config['num_hidden_layers']}.nextn.eh_proj.weight" in names)
        if has_fp8:
            note(f"the conversion is not exact: FP8 weights are multiplied by their scales and rounded to {type_name}")
        with closing(gguf.GGUFWriter(target, family.architecture)) as writer:
            _add_metadata(writer, family.metadata(config))
            write_tokenizer(writer, folder, family, config)
            for tensor in plan:
                writer.add_tensor_info(tensor.name, tensor.shape, np.dtype(np.float32), tensor.nbytes, tensor.type)
            writer.write_header_to_file()
            writer.write_kv_data_to_file()
            writer.write_ti_data_to_file()
        _append_tensors(target, plan, f"converting to {type_name}")


@contextmanager
def _blaming(folder: Path) -> Iterator[None]:
    """Turn the errors that malformed files cause into one that names the checkpoint."""
    malformed = LookupError, ValueError, TypeError, AttributeError, ArithmeticError, RuntimeError, SafetensorError
    try:
        yield
    except (*malformed, FileNotFoundError) as error:
        raise BadInput(f"The checkpoint in {folder} is damaged or incomplete: {error!r:.300}") from error


def _computed(family: Family, config: Config) -> list[Planned]:
    vectors = family.vectors(config)
    return [Planned(name, vector.shape, Type.F32, [torch.from_numpy(vector).clone]) for name, vector in vectors.items()]


def _add_metadata(writer: gguf.GGUFWriter, metadata: Metadata) -> None:
    for name, value in metadata.items():
        key = name if name.startswith("general.") else f"{writer.arch}.{name}"
        match value:
            case bool():
                writer.add_bool(key, value)
            case int() if 0 <= value < 1 << 32:
                writer.add_uint32(key, value)
            case float():
                writer.add_float32(key, value)
            case str():
                writer.add_string(key, value)
            case np.ndarray() if value.dtype == np.uint64:
                writer.add_key_value(key, value.tolist(), gguf.GGUFValueType.ARRAY, gguf.GGUFValueType.UINT64)
            case list():
                writer.add_array(key, value)
            case _:
                raise ValueError(f"{key} would be {value!r}")


def _append_tensors(target: Path, plan: list[Planned], label: str) -> None:
    """GGUFWriter takes only whole tensors, and a stack of experts can be many gigabytes."""
    with target.open("ab") as file, reporting(label, len(plan), "tensor") as converted:

        def align() -> None:
            file.write(bytes(-file.tell() % gguf.GGUF_DEFAULT_ALIGNMENT))

        align()
        for tensor in plan:
            for chunk in tensor.chunks():
                file.write(chunk.tobytes())
            align()
            converted.add()
