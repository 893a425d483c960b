"""User-facing errors. Each message names the cause and the next step."""

import signal
from collections.abc import Iterable


class NnslimError(Exception):
    """The operation cannot be completed with the given model or data."""

    exit_code = 1


class UsageError(NnslimError):
    """An argument or option is invalid."""

    exit_code = 2


class RunError(NnslimError):
    """A model failed to run on its inputs."""


def summarize_error(error: BaseException, limit: int = 240) -> str:
    """Return the first nonblank line of `error`, truncated to `limit` characters, for use in a message."""
    lines = [line for line in str(error).splitlines() if line.strip()]
    text = " ".join(lines[0].split()).rstrip(".") if lines else type(error).__name__
    return text if len(text) <= limit else text[:limit] + "..."


def format_names(names: Iterable[object], limit: int = 8) -> str:
    """Join the first `limit` of `names` with commas, and append the count of the rest."""
    items = [str(name) for name in names]
    remainder = f" and {len(items) - limit} more" if len(items) > limit else ""
    return ", ".join(items[:limit]) + remainder


class TrainingDivergedError(NnslimError):
    """Training produced NaN or infinite values."""


class Interrupt(KeyboardInterrupt):
    """SIGINT or SIGTERM ended a command. `result` is what it still wrote, if anything."""

    def __init__(self, message: str = "", *, signal_number: int = signal.SIGINT, result: object = None) -> None:
        super().__init__(message)
        self.signal_number = signal_number
        self.result = result

    @classmethod
    def from_exception(cls, error: KeyboardInterrupt) -> "Interrupt":
        """Return `error` as an instance of this class."""
        return error if isinstance(error, Interrupt) else cls(str(error))

    @property
    def exit_code(self) -> int:
        return 128 + self.signal_number

    def attach_message(self, message: str) -> "Interrupt":
        """Return a copy with `message` before its own."""
        return Interrupt(f"{message} {self}".strip(), signal_number=self.signal_number, result=self.result)

    def attach_result(self, result: object) -> "Interrupt":
        """Return a copy that carries `result`."""
        return Interrupt(str(self), signal_number=self.signal_number, result=result)
