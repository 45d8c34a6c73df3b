"""The exceptions that callers can handle."""


class InputError(ValueError):
    """A file, id, option or server that the caller provided is unusable. The message gives the reason and a hint."""


class DivergedError(InputError):
    """The training loss is not finite."""


class CorruptModelError(InputError):
    """A file of a model directory is missing or differs from what was written."""


class ModelChangedError(InputError):
    """The model directory's current version is not the one that this model was loaded from."""
