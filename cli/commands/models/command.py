"""`longdraft models`: reads the action and its flags."""

import shlex
import sys
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from longdraft.cli.flags.config import default_models_dirs
from longdraft.cli.flags.fields import flag
from longdraft.cli.flags.groups import MODELS_DIR_FLAG
from longdraft.cli.flags.parsing import with_flag_groups
from longdraft.cli.terminal.messages import BAD_INPUT, FAILED, note, say, write
from longdraft.cli.terminal.tables import size_text
from longdraft.gguf_loader.errors import BadInput
from longdraft.runtime.wording import defused

if TYPE_CHECKING:
    from longdraft.runtime.library.removal import Refused, Removed

_SYNONYMS = {"ls": "list", "remove": "rm"}


@dataclass(frozen=True)
class ModelsFlags:
    action: Annotated[str, typer.Argument(help="list, pull, rm or prune.", metavar="ACTION")] = "list"
    names: Annotated[
        list[str] | None,
        typer.Argument(help="For pull, REPO[:QUANT] on the hub. For rm, names from the list.", metavar="NAME"),
    ] = None
    json: Annotated[bool, flag("--json", "Print the list as one JSON object.")] = False
    hf_file: Annotated[str | None, flag("--hf-file -hff", "Pull this exact file.", value="FILE")] = None
    hf_token: Annotated[str | None, flag("--hf-token -hft", "The hub's token. Default HF_TOKEN.", value="TOKEN")] = None
    models_dirs: Annotated[list[Path] | None, MODELS_DIR_FLAG] = None
    yes: Annotated[bool, flag("-y --yes", "Remove without asking.")] = False
    verbose: Annotated[bool, flag("-v --verbose", "Show a traceback on errors.")] = False


@with_flag_groups
def models(flags: ModelsFlags) -> None:
    """List, download or remove models, or free disk space. -m and -md take the names in the list."""
    action = _SYNONYMS.get(flags.action, flags.action)
    actions = {"list": _list, "pull": _pull, "rm": _remove, "prune": _prune}
    if action not in actions:
        raise BadInput(f"`longdraft models` has no action {flags.action!r}. Choose from: list, pull, rm, prune.")
    if flags.json and action != "list":
        raise BadInput("--json is only for `longdraft models list`.")
    if (flags.hf_file or flags.hf_token) and action != "pull":
        raise BadInput("-hff and -hft are only for `longdraft models pull`.")
    actions[action](flags)


# Each action imports its own code, because `longdraft -h` loads this module too.


def _list(flags: ModelsFlags) -> None:
    from longdraft.cli.commands.models.listing import print_list

    if flags.names:
        raise BadInput(f"`longdraft models list` takes no name, but it was given {flags.names[0]!r}.")
    print_list(flags.json, flags.models_dirs or default_models_dirs())


def _pull(flags: ModelsFlags) -> None:
    from longdraft.runtime.library.pulling import pull

    if not flags.names:
        raise BadInput("Name a repository, as in `longdraft models pull user/model:Q8_0`.")
    for spec in flags.names:
        name = pull(spec, flags.hf_file, flags.hf_token, note)
        say(f"Run it with: {shlex.join(['longdraft', '-m', name])}")
        write(defused(name) + "\n")


def _remove(flags: ModelsFlags) -> None:
    from longdraft.runtime.library.removal import Removal

    if not flags.names:
        raise BadInput("Name the models to remove. `longdraft models` lists the names.")
    removal = Removal(flags.names, flags.models_dirs or default_models_dirs())
    if not flags.yes and sys.stdin.isatty() and sys.stderr.isatty() and (files := removal.files()):
        say("\n".join(["These files will be deleted. Other programs may use them too.", *(f"  {x}" for x in files)]))
        print("Delete them? [y/N] ", end="", file=sys.stderr, flush=True)
        if sys.stdin.readline().strip().lower() not in ("y", "yes"):
            say("Nothing was removed.")
            raise typer.Exit(FAILED)
    _report(removal.run())


def _prune(flags: ModelsFlags) -> None:
    from longdraft.runtime.library.disk_use import prune

    if flags.names:
        raise BadInput(f"`longdraft models prune` takes no name. To remove {flags.names[0]!r}, use rm.")
    if not (removed := list(prune())):
        say("There is nothing to free.")
    _report(removed)


def _report(outcomes: "Iterable[Removed | Refused]") -> None:
    from longdraft.runtime.library.removal import Refused

    sizes, has_refused = [], False
    for outcome in outcomes:
        if isinstance(outcome, Refused):
            say(f"error: {outcome.message}")
            has_refused = True
        else:
            write(defused(f"removed {outcome.what}: {size_text(outcome.nbytes)}\n"))
            sizes.append(outcome.nbytes)
    if sizes:
        write(f"freed {size_text(sum(sizes))}\n")
    if has_refused:
        raise typer.Exit(BAD_INPUT)
