"""Writes a GGUF file that has a header, and holes in place of its weights."""

import math
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any, cast

import gguf
import numpy as np

from longdraft.gguf_loader.blocks import TYPE_IDS, stored_row_bytes
from longdraft.gguf_loader.random_weights import new_writer


def write_sparse_gguf(
    path: Path, metadata: dict[str, Any], tensors: Iterable[tuple[str, str, tuple[int, ...]]]
) -> Path:
    """Each tensor is a name, a type and a shape."""
    writer, data_bytes = new_writer(path, metadata), 0
    for name, type_name, shape in tensors:
        nbytes = math.prod(shape[:-1]) * stored_row_bytes(type_name, shape[-1])
        writer.add_tensor_info(
            name, shape, np.dtype(np.int8), nbytes, cast(gguf.GGMLQuantizationType, TYPE_IDS[type_name])
        )
        data_bytes += writer.ggml_pad(nbytes, writer.data_alignment)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    writer.close()
    os.truncate(path, writer.ggml_pad(path.stat().st_size, writer.data_alignment) + data_bytes)
    return path
