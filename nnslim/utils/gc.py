"""Defer cyclic garbage collection, whose repeated scans of all objects make building a deep graph slow."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def defer_garbage_collection() -> Iterator[None]:
    """Disable the collector during a bounded step that allocates many small objects. Also works as a decorator."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
