"""A model file that has been checked against its architecture, from the headers alone."""

from dataclasses import dataclass
from functools import partial

from gguf_loader.errors import BadInput
from gguf_loader.header import StoredTensor
from gguf_loader.model_file import ModelFile
from runtime.models.llama import Llama
from runtime.models.loading import Survey
from runtime.models.rope import DIVISORS
from runtime.models.sidecars import sidecar_kind

ARCHITECTURES = {"llama": Llama}


@dataclass(frozen=True, eq=False)
class Model:
    """Its units, which devices share out, are the layers and then the output head."""

    file: ModelFile
    wiring: Llama
    embedding: list[StoredTensor]
    units: list[list[StoredTensor]]

    @classmethod
    def read(cls, file: ModelFile) -> "Model":
        if kind := sidecar_kind(file):
            raise BadInput(
                f"{file.path} is a {kind} sidecar. It needs a main model after -m, and itself belongs after -md; "
                "this release cannot draft with it."
            )
        if file.architecture not in ARCHITECTURES:
            names = ", ".join(ARCHITECTURES)
            raise BadInput(f"{file.path} has the architecture {file.architecture!r:.60}. Supported: {names}.")
        wiring = ARCHITECTURES[file.architecture](file)
        units = [Survey(file, partial(wiring.block, index=i)).tensors for i in range(wiring.shape.layers)]
        model = cls(file, wiring, Survey(file, wiring.embedding).tensors, [*units, Survey(file, wiring.head).tensors])
        if (tokens := len(file.array("tokenizer.ggml.tokens", str, []))) > wiring.vocabulary:
            raise BadInput(f"{file.path} lists {tokens:,} tokens, but its embedding has {wiring.vocabulary:,} rows.")
        # A tensor that no layer asks for means that the file is a variant whose text would come out wrong.
        if unused := set(file.tensors) - {tensor.name for tensor in model.tensors(model.all_units)} - {DIVISORS}:
            raise BadInput(
                f"{file.path} is an unsupported variant of {file.architecture}: it has the tensor {min(unused):.80}."
            )
        return model

    @property
    def all_units(self) -> range:
        return range(len(self.units))

    def tensors(self, units: range) -> set[StoredTensor]:
        """The embedding goes with the first layer."""
        return set(self.embedding * (0 in units)).union(*self.units[units.start : units.stop])
