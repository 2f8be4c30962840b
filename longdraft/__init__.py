"""Long generations from GGUF models. Speed settings never change the text.

Only the names in `__all__` are public. Each is imported when it is first used, so that the command starts quickly.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from longdraft.gguf_loader.errors import BadInput
    from longdraft.runtime.api.async_llm import AsyncLLM
    from longdraft.runtime.api.llm import LLM
    from longdraft.runtime.api.replies import Chunk, Reply
    from longdraft.runtime.api.saved_runs import read_run
    from longdraft.runtime.errors import RunFailure, TooLong
    from longdraft.runtime.runs.verifying import Verification

__all__ = ["LLM", "AsyncLLM", "BadInput", "Chunk", "Reply", "RunFailure", "TooLong", "Verification", "read_run"]

_MODULES = {"LLM": "api.llm", "AsyncLLM": "api.async_llm", "Chunk": "api.replies", "Reply": "api.replies"}
_MODULES |= {"read_run": "api.saved_runs", "Verification": "runs.verifying"}


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module 'longdraft' has no attribute {name!r}")
    return getattr(import_module(f"longdraft.runtime.{_MODULES.get(name, 'errors')}"), name)
