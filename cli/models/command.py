"""`longdraft models`: reads the action and its flags."""

from dataclasses import dataclass
from typing import Annotated, Any

from typer.core import TyperCommand

from cli.flags import flag
from cli.parsing import with_flag_groups


class ModelsCommand(TyperCommand):
    """It takes any number of names, and none of llama.cpp's flags or variables for a run."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        ctx.meta["typed"] = set()
        return super().parse_args(ctx, args)


@dataclass(frozen=True)
class ModelsFlags:
    verbose: Annotated[bool, flag("-v --verbose", "Show a traceback on errors.")] = False


@with_flag_groups
def models(flags: ModelsFlags) -> None:
    """List, download or remove models. -m and -md take the names in the list."""
