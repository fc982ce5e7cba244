"""Exceptions for failures that the user can fix. The command line prints their message without a traceback."""


class FacetrailError(Exception):
    """The base class of user-facing errors. The message names the offending file or option, and the cause."""


class UsageError(FacetrailError):
    """An argument or a combination of arguments is invalid, so the command can't start."""


class InputError(FacetrailError):
    """One input can't be processed. Other inputs are unaffected."""


class InputChangedError(InputError):
    """An input was replaced or rewritten while it was read, so results could mix two videos."""

    def __init__(self, path: object) -> None:
        super().__init__(path)

    def __str__(self) -> str:
        return f"{self.args[0]}: the file changed while it was read (it was replaced or rewritten)"


class InputMemoryError(InputError, MemoryError):
    """Memory ran out while one input was processed."""


class DamageWarning(UserWarning):
    """A video is damaged (corrupt or truncated), so the results cover only the decodable frames."""


class OutputClosedError(Exception):
    """The process that reads standard output has closed the pipe. The command exits with status 0."""
