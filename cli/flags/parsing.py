"""Makes Typer read flags as llama.cpp does, and lets commands share groups of flags."""

import difflib
import functools
import inspect
import os
from collections.abc import Callable, Collection, Iterable
from dataclasses import fields as fields_of
from typing import Any, TypeVar, cast

import typer
from typer.core import TyperCommand

from longdraft.cli.flags.given import CommandLine, Given, from_environment, read_command_line
from longdraft.cli.flags.help_page import write_examples, write_sections
from longdraft.cli.flags.other_flags import OFF, ON, OTHER_FLAGS, OTHER_VARIABLES, OtherFlag
from longdraft.cli.flags.sources import FlagSources, stored_flags
from longdraft.cli.terminal.messages import note, reporting_errors
from longdraft.gguf_loader.errors import BadInput
from longdraft.runtime.wording import defused

_COMMA_LISTS = {"shards", "lora", "lora_scaled"}  # flags whose values are joined when they are repeated
# Values of our own flags that llama.cpp has and longdraft lacks.
_REFUSED_VALUES = {
    "split_mode": (("row", "tensor"), "models are split by layer; use -sm layer"),
}
Group = TypeVar("Group")

HELP_FLAGS = ["-h", "--help", "--usage"]


class Typed(frozenset[str]):
    """The names of the flags on the command line. A command that has a parameter of this type is given them."""

    context: Any
    settings: FlagSources
    values: dict[str, Any]  # of all the command's flags

    @classmethod
    def of(cls, context: Any) -> "Typed":
        typed = cls(context.meta.get("typed", ()))
        typed.context, typed.settings = context, context.meta.get("settings") or FlagSources({}, {})
        return typed

    def group(self, kind: type[Group]) -> Group:
        """The values of one of the command's groups of flags."""
        return kind(**{field.name: self.values[field.name] for field in fields_of(cast(Any, kind))})

    def read_again(self, without: Collection[str], more: list[str]) -> "Typed":
        """Parse the command line again, with `more` words, and with neither its arguments nor the flags `without`."""
        command = self.context.command
        kept = command.own_words(self.context.meta["line"].flags, without)
        try:
            context = command.make_context(command.name, [*kept, *more])
        except Exception as error:  # Typer's class for these errors is private.
            raise BadInput(getattr(error, "message", str(error))) from error
        context.meta["only_reads"] = True
        with context:
            command.invoke(context)  # Typer converts paths only on the way to the callback.
        return cast(Typed, context.meta["read"])

    def convert(self, name: str, value: str) -> Any:
        """Check a flag's value as the command line would."""
        command = self.context.command
        option, fresh = next(each for each in command.params if each.name == name), command.context_class(command)
        if option.is_flag and value.lower() not in (*ON, *OFF):
            raise typer.BadParameter(f"{option.opts[0]} must be on or off.")
        if option.is_flag:
            return value.lower() in ON
        return option.process_value(fresh, [value] if option.multiple else value)


class StrictCommand(TyperCommand):
    others = {spelling: other for other in OTHER_FLAGS for spelling in other.spellings}
    operand_settings: tuple[str, ...] = ()  # the settings that the command's argument gives
    commands_by_flag: Callable[[], dict[str, list[str]]]  # `cli/app.py` sets it

    @functools.cached_property
    def _ours(self) -> dict[str, Any]:
        """Our options, by their spellings."""
        params = self.get_params(self.context_class(self, help_option_names=HELP_FLAGS))
        options = [each for each in params if each.param_type_name == "option"]
        return {spelling: option for option in options for spelling in (*option.opts, *option.secondary_opts)}

    @functools.cached_property
    def _takes_value(self) -> dict[str, bool]:
        others = {spelling: other.takes_value for spelling, other in self.others.items()}
        return others | {spelling: not option.is_flag for spelling, option in self._ours.items()}

    def read(self, args: list[str]) -> CommandLine:
        return read_command_line(args, self._takes_value)

    def names_in(self, args: list[str]) -> set[str]:
        """The names of our flags among the words, and the spellings of the others."""
        return {self._ours[each.flag].name if each.flag in self._ours else each.flag for each in self.read(args).flags}

    def own_words(self, flags: Iterable[Given], without: Collection[str] = ()) -> list[str]:
        """The flags that the command obeys, with their values. Those with the names in `without` are left out."""
        kept = (given for given in flags if given.flag in self._ours and self._ours[given.flag].name not in without)
        return [word for given in kept for word in given[:2] if word is not None]

    def get_help_option_names(self, ctx: Any) -> list[str]:
        """Typer's own order comes from a set, so the option's name would be "usage" in some processes."""
        return HELP_FLAGS

    def format_options(self, ctx: Any, formatter: Any) -> None:
        write_sections(self, ctx, formatter)

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        line, names = self.read(args), self.names_in(args)
        if ctx.resilient_parsing:  # the shell is completing the line
            return super().parse_args(ctx, [])
        if "help" in names:
            return super().parse_args(ctx, ["--help"])
        problems = [*line.problems, *map(self._unknown, line.unknown)]
        for word in line.operands[sum(each.param_type_name == "argument" for each in self.params) :]:
            advice = "a prompt goes in one pair of quotes, a model after -m, and each file after its own --attach"
            problems.append(f"{word!r:.80}: unexpected; {advice}")
        try:
            settings = self._settings(line, problems)
        except BadInput as error:
            ctx.fail(defused(str(error)))
        kept = self._last_of_each(settings)
        for given in kept:
            option = self._ours.get(given.flag)
            problems += _judge_ours(given, option.name) if option else _judge(given, self.others[given.flag])
        if problems:
            ctx.fail(defused("\n  ".join(["These flags cannot be used:", *problems])))
        for name in OTHER_VARIABLES.keys() & os.environ.keys():
            note(f"{name} has no effect: {OTHER_VARIABLES[name]}")
        ctx.meta["typed"], ctx.meta["settings"], ctx.meta["line"] = names, settings, line
        try:
            return super().parse_args(ctx, [*self.own_words(kept), "--", *line.operands])
        except typer.BadParameter as error:
            if error.param and (key := settings.from_files(str(error.param.name))):
                ctx.fail(defused(f"Invalid value for {key.shown}: {error.message}"))
            raise

    def _settings(self, line: CommandLine, problems: list[str]) -> FlagSources:
        settings = FlagSources(self._ours, self.others)
        settings.add(line.flags, self.operand_settings if line.operands else ())
        stronger, weaker = stored_flags(str(self.name), settings, bool(line.operands))
        for keys in stronger:
            settings.add(list(keys.as_flags(self._ours, self.commands_by_flag)))
        settings.add(list(from_environment(self._takes_value, problems)))
        for keys in weaker:
            settings.add(list(keys.as_flags(self._ours, self.commands_by_flag)))
        return settings

    def _last_of_each(self, settings: FlagSources) -> list[Given]:
        kept: dict[object, Given] = {}
        for given in settings.given:
            repeats = given.flag in self._ours and self._ours[given.flag].multiple
            earlier = kept.get(key := object() if repeats else settings.setting_of(given))
            if earlier and key in _COMMA_LISTS:
                given = given._replace(value=f"{earlier.value},{given.value}")
            elif earlier and given.value is not None:
                note(f"{given.shown} replaces the earlier {earlier.shown}")
            kept[key] = given
        settings.given = list(kept.values())
        return settings.given

    def _unknown(self, flag: str) -> str:
        if commands := self.commands_by_flag().get(flag):
            if self.name == "resume" and "run" in commands:
                kept = "a resumed run keeps the prompt, the sampling and the stop rules that it began with"
                return f"{flag}: {kept}; `longdraft fork` can change the last two"
            return f"{flag}: {self.name} does not take this flag; it is for {', '.join(commands)}"
        close = difflib.get_close_matches(flag, self._takes_value, 1, 0.85)
        return f"{flag}: unknown flag" + "".join(f"; did you mean {each}?" for each in close)


def _judge_ours(given: Given, name: str) -> list[str]:
    values, reason = _REFUSED_VALUES.get(name, ((), ""))
    return [f"{given.shown} {given.value}: {reason}"] if given.value in values else []


def _judge(given: Given, other: OtherFlag) -> list[str]:
    """Return the reason to refuse a flag, or note that it has no effect."""
    outcome = other.outcome_for(given.value or "")
    if outcome == "noted":
        note(f"{given.shown} has no effect: {other.reason}")
    return [f"{given.shown}: {other.reason}"] if outcome == "refused" else []


def with_flag_groups(command: Callable[..., None]) -> Callable[..., None]:
    """Each parameter of `command` is a dataclass of flags. Show Typer their fields, and turn errors into exit codes."""
    groups = [parameter.annotation for parameter in inspect.signature(command).parameters.values()]

    def flat(click_context: typer.Context, **values: Any) -> None:
        typed = Typed.of(click_context)
        typed.values = values
        if click_context.meta.get("only_reads"):
            click_context.meta["read"] = typed
            return
        with reporting_errors(values["verbose"], typed.settings.with_config_keys):
            command(*(typed if x is Typed else typed.group(x) for x in groups))

    fields = [inspect.Parameter("click_context", inspect.Parameter.POSITIONAL_OR_KEYWORD, annotation=typer.Context)]
    fields += [each for group in groups if group is not Typed for each in inspect.signature(group).parameters.values()]
    flat.__name__, flat.__doc__ = command.__name__, command.__doc__
    flat.__annotations__ = {field.name: field.annotation for field in fields}
    flat.__signature__ = inspect.Signature(fields)  # type: ignore[attr-defined]
    flat.groups = [group for group in groups if group is not Typed]  # type: ignore[attr-defined]
    return flat


class ActionCommand(TyperCommand):
    """It takes an action and any number of names, and none of llama.cpp's flags or variables for a run."""

    def format_options(self, ctx: Any, formatter: Any) -> None:
        write_examples(str(self.name), formatter)
        super().format_options(ctx, formatter)
