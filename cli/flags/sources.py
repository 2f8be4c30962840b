"""Decides which source gives each setting: a typed flag, a continued chat, a variable, a preset or the file's top."""

import re
from collections.abc import Collection, Mapping
from typing import Any

from longdraft.cli.commands.chat.history import last_chat_flags
from longdraft.cli.flags.config import Config, Keys
from longdraft.cli.flags.given import Given
from longdraft.cli.terminal.messages import note
from longdraft.gguf_loader.errors import BadInput

# Flags that give one setting in two ways. The last one wins.
_SAME_SETTING = {
    "file": "prompt",
    "system_file": "system",
    "template_file": "template",
    "schema_file": "schema",
    "grammar_file": "grammar",
    "hf_repo": "model",
    "draft_repo": "draft_model",
    "jsonl": "json",
    "rope_freq_scale": "rope_scale",
}
# A setting also replaces these others, if a file gave them. For example, -m drops the default model's drafter.
_ALSO_REPLACES = {
    "model": {"draft_model", "hf_file", "shards", "lora", "lora_scaled"},
    "messages": {"system"},
    "schema": {"grammar"},
    "grammar": {"schema"},
    "key_type": {"cache_dtype"},
    "value_type": {"cache_dtype"},
    "cache_dtype": {"key_type", "value_type"},
    "context": {"max_model_len"},
    "slots": {"max_num_seqs"},
    "spec_types": {"speculative_config"},
}
_NOT_REPORTED = {"prompt", "system", "attach", "json", "verbose", "preset", "no_config", "hf_token"}
# A kept chat does not record these, so they come from the configuration file under --continue too.
_NOT_KEPT = {"no-history", "plain", "multiline-input", "mli", "mmap", "no-mmap", "mmap-limit", "no-recover"}
_NOT_KEPT |= {"disk-cache", "no-disk-cache", "disk-cache-limit"}
_FROM_FILES = "chat", "preset", "config"


class FlagSources:
    def __init__(self, options: Mapping[str, Any], others: Mapping[str, Any]) -> None:
        """Both are by spelling: a command's own options, and the flags of llama.cpp that it only notes or refuses."""
        self._options, self._others = options, others
        self.given: list[Given] = []
        self._decided = set[object]()
        self._from_file_or_env = set[object]()  # the settings that a file or a variable names, even if overridden

    def setting_of(self, given: Given) -> object:
        option = self._options.get(given.flag)
        return _SAME_SETTING.get(option.name, option.name) if option else self._others[given.flag]

    def add(self, flags: list[Given], implied: Collection[str] = ()) -> None:
        """Add the next weaker source. It also decides the `implied` settings."""
        replaced = {each for setting in self._decided for each in _ALSO_REPLACES.get(str(setting), ())}
        kept = [each for each in flags if self.setting_of(each) not in self._decided]
        if "draft_model" in replaced and any(self.setting_of(each) == "draft_model" for each in flags):
            replaced.add("spec_types")
        for each in kept:
            if each.source == "preset" and self.setting_of(each) == "draft_model" and "draft_model" in replaced:
                note(f"{each.shown} is not used, because another model is named; add -md to keep that drafter")
        kept = [each for each in kept if not (each.source in _FROM_FILES and self.setting_of(each) in replaced)]
        self._from_file_or_env |= {self.setting_of(each) for each in flags if each.source != "flag"}
        self._decided |= {*map(self.setting_of, kept), *implied}
        self.given[:0] = [each for each in kept if not each.is_off]

    def typed_value(self, name: str) -> str | None:
        return next((each.value for each in reversed(self.given) if self.setting_of(each) == name), None)

    def has(self, *names: str) -> bool:
        return bool(self._decided & set(names))

    def origins(self, omit_command_line: bool = False) -> dict[str, dict[str, Any]]:
        """Each setting that is not a default, by its flag's first long spelling."""
        found: dict[str, dict[str, Any]] = {}
        for given in self.given:
            option, setting = self._options.get(given.flag), self.setting_of(given)
            if not option or setting in _NOT_REPORTED or (omit_command_line and setting not in self._from_file_or_env):
                continue
            spellings = option.secondary_opts if given.flag in option.secondary_opts else option.opts
            name = next((each for each in spellings if each.startswith("--")), given.flag)
            value: Any = True if given.value is None else given.value
            if option.multiple:
                value = [*found.get(name, {}).get("value", []), value]
            found[name] = {"value": value, "source": given.source, "from": given.shown}
        return found

    def from_files(self, name: str) -> Given | None:
        """The key that gave the option of this name, if one did."""
        in_files = (each for each in self.given if each.source in _FROM_FILES)
        return next((each for each in in_files if self._options[each.flag].name == name), None)

    def with_config_keys(self, message: str) -> str:
        """Add the keys of a file that an error message is about, since the user has not typed those flags."""
        words = set(re.split(r"[\s,;()'\"]+|[.:](?:\s|$)", message))
        keys = {
            each.shown: None
            for each in self.given
            if each.source in _FROM_FILES and words & {*self._options[each.flag].opts, each.value or each.flag}
        }
        return f"{message}\nSee {' and '.join(keys)}." if keys else message


def stored_flags(command: str, settings: FlagSources, has_operand: bool) -> tuple[list[Keys], list[Keys]]:
    """Return the stored flags that beat the environment, and those that it beats. `settings` has the typed flags."""
    preset = settings.typed_value("preset")
    chat = last_chat_flags() if settings.has("continues") and preset is None else []
    if reason := _reason_for_no_config(command, settings, has_operand):
        if preset is not None:
            raise BadInput(f"--preset cannot be used: {reason}.")
        return chat, []
    config = Config()
    if preset is not None:
        return chat, [config.preset(preset), config.defaults]
    if chat and chat[0].table:
        return chat, [config.defaults.only(_NOT_KEPT)]
    return chat, [config.defaults]


def _reason_for_no_config(command: str, settings: FlagSources, has_operand: bool) -> str | None:
    if settings.has("no_config"):
        return "--no-config ignores the file that holds it"
    if command in ("resume", "fork", "verify", "show") or (command == "doctor" and has_operand):
        return "a saved run has its own settings"
    if settings.has("shapes"):
        return "--synthetic makes its own model"
    if command == "doctor" and not settings.has("model", "prompt", "messages", "preset"):
        return "doctor checks only the machine"
    return None
