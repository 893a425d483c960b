"""Suppress the verbose internal logging of third-party libraries."""

import logging
import threading
from collections.abc import Iterator
from contextlib import contextmanager

_lock = threading.Lock()
_levels: list[int] = []  # the original disable level, then one for each active context in any thread


@contextmanager
def suppress_logging(max_level: int) -> Iterator[None]:
    """Disable log records up to `max_level`, process-wide. Contexts may nest and overlap across threads."""
    with _lock:
        _levels[:] = [*(_levels or [logging.root.manager.disable]), max_level]
        logging.disable(max(_levels))
    try:
        yield
    finally:
        with _lock:
            del _levels[_levels.index(max_level, 1)]
            logging.disable(max(_levels))
            if len(_levels) == 1:
                _levels.clear()
