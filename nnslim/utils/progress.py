"""Progress reporting for long operations. Nothing is displayed unless `current_listener` is set."""

import time
from collections.abc import Iterable, Iterator, Sized
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar
from typing import TypeVar

from nnslim.utils.clock import RunClock, current_clock

T = TypeVar("T")


class ProgressListener:
    """Receives progress events. This base class ignores them."""

    def log_info(self, text: str) -> None:
        """Handle a message that the user should see before the operation ends."""

    def track_progress(self, items: Iterable[T], label: str, total: int | None) -> Iterator[T]:
        """Iterate over `items`, reporting progress toward `total` under `label`."""
        return iter(items)

    def show_preview(self, result: object) -> None:
        """Handle a partial `result` while the rest is still being computed."""

    def report_status(self, text: str) -> None:
        """Handle a short description of the best result so far."""

    def report_stage(self, label: str) -> AbstractContextManager[None]:
        """Return a context that displays `label` while it is active."""
        return nullcontext()


current_listener: ContextVar[ProgressListener | None] = ContextVar("listener", default=None)


def _get_listener() -> ProgressListener:
    return current_listener.get() or ProgressListener()


def log_info(text: str) -> None:
    """Send an informational message to the current listener."""
    _get_listener().log_info(text)


def track_progress(items: Iterable[T], label: str, total: int | None = None) -> Iterator[T]:
    """Iterate over `items`, reporting progress under `label`. `total` defaults to `len(items)` if that exists.

    Each step also enforces the time limit of the command.
    """
    if total is None and isinstance(items, Sized):
        total = len(items)
    clock = current_clock.get()
    if clock and clock.limit_seconds is not None:
        items = _enforce_time_limit(items, total, clock)
    return _get_listener().track_progress(items, label, total)


def _enforce_time_limit(items: Iterable[T], total: int | None, clock: RunClock) -> Iterator[T]:
    start_time = time.monotonic()
    for done_count, item in enumerate(items):
        seconds_per_item = (time.monotonic() - start_time) / max(done_count, 1)
        clock.check_limit(pending_seconds=seconds_per_item * ((total or done_count) - done_count))
        yield item


def report_status(text: str) -> None:
    """Send a short description of the best result so far to the current listener."""
    _get_listener().report_status(text)


@contextmanager
def report_stage(label: str) -> Iterator[None]:
    """Report a long step that has no countable progress."""
    with _get_listener().report_stage(label):
        yield


def show_preview(result: object) -> None:
    """Send a partial `result` to the current listener."""
    _get_listener().show_preview(result)
