"""The program's exit statuses, as exceptions."""


class ZerotrainError(RuntimeError):
    """A command failed. The message gives the cause and the remedy."""

    exit_status = 1


class InputError(ZerotrainError, ValueError):
    """The config, the model, the data or a keyword is at fault."""

    exit_status = 2


class CapacityError(ZerotrainError):
    """The run does not fit in memory or on the disk."""

    exit_status = 3
