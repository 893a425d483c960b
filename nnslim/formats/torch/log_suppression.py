"""Suppress the logs, warnings and partial graphs that PyTorch's tracers and transformers write to stderr."""

import logging
import sys
import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr
from typing import Any

from nnslim.utils.log_suppression import suppress_logging
from nnslim.utils.tensors import lock_and_seed_torch


class _ThreadFilteredStream:
    """While `active`, discards writes from the creating thread and from threads started later.

    A log handler that keeps a reference to this stream works again once `active` is false.
    """

    def __init__(self, stream: Any) -> None:
        self.active = True
        self._stream = stream
        self._other_threads = set(threading.enumerate()) - {threading.current_thread()}

    def write(self, text: str) -> int:
        is_discarded = self.active and threading.current_thread() not in self._other_threads
        return len(text) if is_discarded else self._stream.write(text)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)


@contextmanager
def suppress_library_output() -> Iterator[None]:
    """Suppress logging, warnings and stderr. Also holds the torch lock and seeds its random generator."""
    with lock_and_seed_torch(), suppress_logging(logging.CRITICAL), warnings.catch_warnings(action="ignore"):
        stream: Any = _ThreadFilteredStream(sys.stderr)
        try:
            with redirect_stderr(stream):
                yield
        finally:
            stream.active = False
