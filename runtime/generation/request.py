"""Everything that decides a run's text, apart from the model."""

from dataclasses import dataclass

from gguf_loader.errors import BadInput
from runtime.generation.sampling import Sampling


@dataclass(frozen=True)
class Request:
    prompt: list[int]
    sampling: Sampling
    max_tokens: int | None = None
    ends: frozenset[int] = frozenset()
    stops: tuple[str, ...] = ()

    def check(self, context: int) -> None:
        if not self.prompt:
            raise BadInput("The prompt is empty. Give text with -p, with -f or on standard input.")
        if len(self.prompt) >= context:
            raise BadInput(
                f"The prompt has {len(self.prompt):,} tokens, which leaves no room in a context of {context:,}. "
                "Raise -c or shorten the prompt."
            )
