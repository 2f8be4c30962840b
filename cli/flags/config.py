"""The configuration file. Its keys are flags: those at the top are defaults, and those in a preset need --preset."""

import difflib
import json
import os
import tomllib
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated, Any

from platformdirs import user_config_path

from longdraft.cli.flags.fields import flag
from longdraft.cli.flags.given import Given, Source
from longdraft.cli.flags.other_flags import OFF, ON
from longdraft.gguf_loader.errors import BadInput
from longdraft.runtime.text_files import read_text

_MAX_CHARACTERS = 1 << 20
_ONLY_TYPED = {"prompt", "file", "preset", "no_config", "continues", "starts_chat", "save", "out", "help"}
_MODEL_KEYS = {"m", "model", "hf", "hfr", "hf-repo"}
_MAY_BE_NAMES = {"model", "draft_model"}  # from `longdraft models`, as well as paths
_WORD_VALUES = "TYPE", "NAME", "LEVEL"  # the letter case of such values, and of a choice such as on|off, is ignored


def _preset_names() -> list[str]:
    """For the shell's completion."""
    try:
        return Config().preset_names
    except BadInput:
        return []


@dataclass(frozen=True)
class ConfigFlags:
    preset: Annotated[
        str | None,
        flag(
            "--preset",
            "Use the flags of this preset in the configuration file.",
            value="PRESET",
            autocompletion=_preset_names,
        ),
    ] = None
    no_config: Annotated[bool, flag("--no-config", "Ignore the configuration file.")] = False


def _flag_name(key: str) -> str:
    """`Ctx_Size` and `--ctx-size` both give `ctx-size`."""
    return key.lower().replace("_", "-").lstrip("-")


def config_path() -> Path:
    return user_config_path("longdraft") / "config.toml"


def default_models_dirs() -> list[Path]:
    """Those of `--models-dir`, if it is not typed."""
    folder = os.environ.get("LLAMA_ARG_MODELS_DIR")
    return [Path(folder)] if folder else Config().models_dirs()


class Config:
    def __init__(self) -> None:
        """A file that does not exist is an empty one."""
        self.path = config_path()
        text = read_text(None, self.path, _MAX_CHARACTERS) if os.path.exists(self.path) else ""
        try:
            table = tomllib.loads(text + "\n")
        except (tomllib.TOMLDecodeError, RecursionError) as error:
            advice = "Text needs quotes, a path with backslashes needs 'single' quotes, and true is in lower case"
            raise BadInput(f"{self.path} is not valid TOML: {error}. {advice}.") from error
        self._presets: dict[str, Any] = {}
        for key in [key for key in table if key.lower() in ("presets", "preset")]:
            if isinstance(table[key], dict):
                self._presets |= table.pop(key)
        self.defaults = Keys(table, self.path, "", "config")

    @property
    def preset_names(self) -> list[str]:
        return list(self._presets)

    def preset(self, name: str) -> "Keys":
        alike = [each for each in self._presets if each.casefold() == name.casefold()]
        if not alike:
            if not os.path.exists(self.path):
                raise BadInput(f"There is no preset {name!r}, since {self.path} does not exist.")
            listed = ", ".join(self._presets) or f"none. A preset starts with the line [presets.{name}]"
            raise BadInput(f"{self.path} has no preset {name!r}. It has: {listed}.")
        found = name if name in alike else alike[0]
        if not isinstance(self._presets[found], dict):
            raise BadInput(f"presets.{found} in {self.path} must be a table. Start it with the line [presets.{found}].")
        return Keys(self._presets[found], self.path, f"presets.{found}.", "preset")

    def models_dirs(self) -> list[Path]:
        """For `longdraft models` and the shell's completion, which read no other key."""
        values = self.defaults.only({"models-dir"}).table.values()
        folders = (each for value in values for each in (value if isinstance(value, list) else [value]))
        return [self.path.parent / os.path.expanduser(str(folder)) for folder in folders]

    def names_a_model(self) -> bool:
        return bool(self.defaults.only(_MODEL_KEYS).table)

    def presets_with_a_model(self) -> list[str]:
        return [name for name in self._presets if self.preset(name).only(_MODEL_KEYS).table]


@dataclass(frozen=True)
class Keys:
    """A table whose keys are flags, with or without their dashes."""

    table: dict[str, Any]
    path: Path
    prefix: str  # of the keys' full names
    source: Source

    def only(self, flags: Collection[str]) -> "Keys":
        """`flags` are written without their leading dashes."""
        table = {key: value for key, value in self.table.items() if _flag_name(key) in flags}
        return replace(self, table=table)

    def as_flags(self, options: Mapping[str, Any], all_spellings: Callable[[], Collection[str]]) -> Iterator[Given]:
        """`options` are one command's, by spelling. A key that only another command knows is skipped."""
        for key, value in self.table.items():
            shown, bare = f"{self.prefix}{key} in {self.path}", _flag_name(key)
            spelling = next((each for each in (f"--{bare}", f"-{bare}") if each in options), None)
            if spelling:
                yield from self._given(spelling, options[spelling], value, shown)
                continue
            known = {each.lstrip("-") for each in all_spellings()}
            if bare not in known:
                hint = "".join(f" Did you mean {close}?" for close in difflib.get_close_matches(bare, known, 1, 0.7))
                if isinstance(value, dict):
                    hint = f" A preset starts with the line [presets.{key}]."
                raise BadInput(f"{shown} is not a flag that longdraft obeys.{hint}")

    def _given(self, spelling: str, option: Any, value: Any, shown: str) -> Iterator[Given]:
        if option.name in _ONLY_TYPED:
            raise BadInput(f"{shown} cannot be set in a file. Type {spelling} on the command line.")
        if option.is_flag:
            yield self._switch(spelling, option, str(value).lower(), shown)
            return
        values = value if isinstance(value, list) else [value]
        texts = [self._text(option, each, shown) for each in values]
        if "," in option.metavar and not option.multiple:
            texts = [",".join(texts)]
        elif len(texts) != 1 and not option.multiple:
            raise BadInput(f"{shown} takes one value, not a list.")
        yield from (Given(spelling, text, shown, self.source) for text in texts)

    def _switch(self, spelling: str, option: Any, value: str, shown: str) -> Given:
        if value in (*ON, "yes"):
            return Given(spelling, None, shown, self.source)
        if value not in (*OFF, "no"):
            raise BadInput(f"{shown} must be true or false, but it is {value!r:.40}.")
        opposites = option.opts if spelling in option.secondary_opts else option.secondary_opts
        return Given(opposites[0] if opposites else spelling, None, shown, self.source, is_off=not opposites)

    def _text(self, option: Any, value: Any, shown: str) -> str:
        if isinstance(value, dict) and option.metavar == "JSON":
            return json.dumps(value, default=str)
        if isinstance(value, bool) and "on|off" in option.metavar:
            return "on" if value else "off"
        if type(value) not in (str, int, float) or "\0" in str(value):
            raise BadInput(f"{shown} must be text or a number, but it is {value!r:.40}.")
        if (
            option.metavar.startswith(("FILE", "FOLDER"))
            and value
            and option.name != "hf_file"
            and self.source != "chat"
        ):
            return self._file(str(value), may_be_a_name=option.name in _MAY_BE_NAMES)
        if option.metavar in _WORD_VALUES or ("|" in option.metavar and option.name != "ray_address"):
            return str(value).strip().lower()
        return str(value)

    def _file(self, text: str, may_be_a_name: bool) -> str:
        """A relative path starts at the folder of the configuration file."""
        path = self.path.parent / os.path.expanduser(text)
        is_a_name = may_be_a_name and not (text.startswith("~") or path.suffix == ".gguf" or os.path.lexists(path))
        return text if is_a_name else str(path)
