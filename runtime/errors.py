"""The error for a run that started and could not go on."""


class RunFailure(Exception):
    """A guard tripped or a device failed. The message says where, and what was expected."""
