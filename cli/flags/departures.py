"""Lists the settings that differ from the model's own. They are the usual cause of poor text."""

from longdraft.cli.flags.groups import PromptFlags
from longdraft.cli.flags.parsing import Typed
from longdraft.runtime.config.names import recorded_flags
from longdraft.runtime.llm_engine import LLMEngine
from longdraft.runtime.requests.fields import names_for_errors
from longdraft.runtime.sampling import SAMPLING_SETTINGS, Sampling

_CHANGE_THE_MODEL = "--rope", "--yarn", "--override-kv", "--lora"  # these flags start so


def departures(engine: LLMEngine, sampling: Sampling, prompt: PromptFlags, typed: Typed) -> list[str]:
    """Each is a flag with its value. One that was not typed also names the variable or the key that gave it."""
    values: dict[str, object] = {
        flag: ",".join(value) if isinstance(value, list) else value
        for flag, value in recorded_flags(engine.options).items()
        if flag.startswith(_CHANGE_THE_MODEL)
    }
    for name, setting in SAMPLING_SETTINGS.items():
        own = engine.target.file.metadata.get(f"general.sampling.{setting.key}", getattr(Sampling, name))
        if _shown(getattr(sampling, name)) != _shown(own):
            values[names_for_errors()(name)] = getattr(sampling, name)
    if prompt.template_file:
        values["--chat-template-file"] = prompt.template_file
    elif prompt.template:
        values["--chat-template"] = "chatml" if prompt.template == "chatml" else "..."
    origins = typed.settings.origins()
    sources = {flag: f" (from {x['from']})" for flag, x in origins.items() if x["source"] != "flag"}
    return [f"{flag} {_shown(value)}{sources.get(flag, '')}" for flag, value in values.items()]


def _shown(value: object) -> str:
    """A file holds float32, so its 0.6 is not quite Python's."""
    return f"{value:.7g}" if isinstance(value, float) else str(value)
