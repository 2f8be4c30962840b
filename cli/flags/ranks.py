"""The flags that split a model over hosts, and what each rank does with its command line."""

import os
import signal
import threading
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Annotated

import typer

from longdraft.cli import process
from longdraft.cli.flags.fields import flag
from longdraft.cli.flags.load import EngineFlags, load_options
from longdraft.cli.terminal.messages import FAILED, note, say
from longdraft.gguf_loader.errors import BadInput
from longdraft.runtime.config.names import COMMAND_LINE
from longdraft.runtime.config.options import LoadOptions
from longdraft.runtime.config.plan_inputs import cache_types_of
from longdraft.runtime.doctor.card_check import check_here, failing_cards, with_expert_verdict
from longdraft.runtime.doctor.cases import cases_for
from longdraft.runtime.errors import RanksLost, RunFailure
from longdraft.runtime.models.model import Model
from longdraft.runtime.planning.devices import Machine
from longdraft.runtime.storage.arithmetic import release

if TYPE_CHECKING:
    from longdraft.runtime.ranks.leader import Leader

_SAVING_SECONDS = 10  # for rank 0 to save its run, after the group has failed


@dataclass(frozen=True)
class RankFlags:
    distributed: Annotated[bool, flag("--distributed", "Split the model over the ranks that torchrun started.")] = False
    rank_timeout: Annotated[
        int, flag("--rank-timeout", "Seconds of silence after which a rank counts as lost.", min=2, max=86400)
    ] = 30


def _check_cards(machine: Machine, model: Model, options: LoadOptions) -> Machine:
    if not machine.gpus:
        return machine
    silent = COMMAND_LINE._replace(note=lambda _: None, spell=lambda name: COMMAND_LINE.spell(f"placing.{name}"))
    cases = cases_for(model, cache_types_of(model, options.placing, silent))
    failed = failing_cards(machine.gpus, cases, options.backend, COMMAND_LINE, check_here)
    cards = [card for card in machine.gpus if card not in failed]
    if machine.cpu.kind == "cpu":  # Rank 0 plans later, and may leave experts in this host's RAM.
        cards = [with_expert_verdict(card, model, COMMAND_LINE, check_here) for card in cards]
    return replace(machine, gpus=tuple(cards))


def _exit_if_stuck(failure: Exception, timeout: int) -> None:
    """A rank whose own load or step hangs never sees that the group has failed."""

    def exit_now() -> None:
        say(f"error: {failure}")
        os._exit(FAILED)

    timer = threading.Timer(_SAVING_SECONDS + 4 * timeout, exit_now)  # closing the ring can take four timeouts
    timer.daemon = True
    timer.start()


@contextmanager
def joined(flags: RankFlags, engine: EngineFlags) -> Iterator["Leader | None"]:
    """Only rank 0 enters the block. Every other rank runs its layers until rank 0 has finished, and then exits."""
    has_other_ranks = os.environ.get("WORLD_SIZE", "1") != "1" and {"RANK", "MASTER_ADDR"} <= os.environ.keys()
    if flags.distributed and "WORLD_SIZE" not in os.environ:
        raise BadInput("--distributed needs torchrun. Start each host with: torchrun ... --no-python longdraft ...")
    if has_other_ranks and not flags.distributed:
        note("each rank of torchrun runs alone; --distributed splits one model over them")
    if not (flags.distributed and has_other_ranks):
        yield None
        return
    # These import torch.
    from longdraft.runtime.ranks.follower import Follower
    from longdraft.runtime.ranks.leader import Leader
    from longdraft.runtime.ranks.ring import Ring

    with closing(Ring(flags.rank_timeout)) as ring:
        # When one rank fails, torchrun ends the others on its host. They must first save the run and name the cause.
        ring.failure.add_done_callback(lambda _: process.ignore_termination())
        ring.failure.add_done_callback(lambda failure: _exit_if_stuck(failure.result(), flags.rank_timeout))
        if ring.rank == 0:
            say("warning: the ranks have no password or encryption, so keep their ports on a private network")
            try:
                yield Leader(ring, release())
            except (BadInput, RunFailure, OSError) as error:
                ring.fail(RanksLost(f"{ring.name_of(0)} failed: {error}"))
                raise
            return
        if os.environ.get("GROUP_RANK") == "0":  # Ctrl-C reaches rank 0 too, which still needs this rank's state
            for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
                signal.signal(number, signal.SIG_IGN)
        try:
            Follower(ring, load_options(engine), COMMAND_LINE, release(), _check_cards).run()
        except BadInput as error:
            ring.fail(BadInput(f"{ring.name_of(ring.rank)} is refused: {error}"))
            raise
        except KeyboardInterrupt:
            ring.fail(RanksLost(f"{ring.name_of(ring.rank)} was interrupted. Start all the ranks again."))
            raise
        raise typer.Exit
