"""Finds the code for a file's architecture."""

from gguf_loader.errors import BadInput
from gguf_loader.model_file import ModelFile
from gguf_loader.progress import progress_bar
from runtime.backends.backend import Backend
from runtime.models.llama import Llama
from runtime.models.loading import Loader

Model = Llama
ARCHITECTURES = {"llama": Llama}


def architecture_of(file: ModelFile) -> type[Model]:
    if file.architecture not in ARCHITECTURES:
        raise BadInput(
            f"{file.path} has the architecture {file.architecture!r}. Supported: {', '.join(ARCHITECTURES)}."
        )
    return ARCHITECTURES[file.architecture]


def load_model(file: ModelFile, backend: Backend) -> Model:
    architecture = architecture_of(file)
    size = sum(tensor.nbytes for tensor in file.tensors.values())
    with progress_bar(f"loading {file.path.name}", size, "B") as bar, backend.loading():
        loader = Loader(file, backend, bar.update)
        model = architecture(loader)
    loader.finish()
    return model
