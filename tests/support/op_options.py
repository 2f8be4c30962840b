"""Lists the ops' optional arguments, and finds out which of them a call uses."""

import dataclasses
import inspect

from longdraft.runtime.backends import ops as interface
from longdraft.runtime.backends.ops import Ops


def _optional_in(owner):
    """The default of each optional parameter of an op or of an argument's class. One that may be None counts too."""
    defaults = {}
    for name, parameter in inspect.signature(owner).parameters.items():
        if parameter.default is not parameter.empty:
            defaults[name] = parameter.default
        elif "| None" in str(parameter.annotation):
            defaults[name] = None
        elif parameter.annotation == "bool":
            defaults[name] = False
    return defaults


_OPS = {name: op for name, op in vars(Ops).items() if not name.startswith("_")}
_NO_ARGUMENTS = Ops, interface.ExpertCall  # no op takes one of these
_CLASSES = [
    each
    for each in vars(interface).values()
    if inspect.isclass(each) and each.__module__ == interface.__name__ and each not in _NO_ARGUMENTS
]
_DEFAULTS = {owner: _optional_in(owner) for owner in (*_OPS.values(), *_CLASSES)}
ALL_OPTIONS = {f"{owner.__name__}.{name}" for owner, defaults in _DEFAULTS.items() for name in defaults}


def _used_in(owner, values):
    for name, default in _DEFAULTS[owner].items():
        value = values.get(name, default)
        if value is not None if default is None else value != default:
            yield f"{owner.__name__}.{name}"
    for value in values.values():
        yield from _used_within(value)


def _used_within(value):
    if type(value) in _DEFAULTS:
        yield from _used_in(type(value), vars(value) if dataclasses.is_dataclass(value) else value._asdict())
    elif isinstance(value, list | tuple):
        for each in value:
            yield from _used_within(each)


class NotingOps:
    """Passes each call on, and adds the op's name and the options that it used to `calls`."""

    def __init__(self, ops, calls):
        self._ops, self._calls = ops, calls

    def __getattr__(self, name):
        def call(*arguments, **named):
            values = inspect.signature(_OPS[name]).bind(None, *arguments, **named).arguments
            self._calls.append((name, set(_used_in(_OPS[name], values))))
            getattr(self._ops, name)(*arguments, **named)

        return call
