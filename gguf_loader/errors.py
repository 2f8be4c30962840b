"""The error for input that cannot be used."""


class BadInput(Exception):
    """A file, repository or setting is unusable. The message names the cause and the next step."""
