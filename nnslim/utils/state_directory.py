"""Small versioned records and locks in the user's state directory, each keyed by a path."""

import contextlib
import hashlib
import json
import os
import threading
from pathlib import Path
from typing import Any

import platformdirs

from nnslim.errors import NnslimError
from nnslim.utils.files import try_lock, write_text

VERSION = 1


class _HeldLocks(threading.local):
    """The locks that the current thread holds."""

    def __init__(self) -> None:
        self.locks: dict[Path, Any] = {}


_held_locks = _HeldLocks()


def _get_state_file(kind: str, path: Path) -> Path:
    key = hashlib.sha256(os.fsencode(path.resolve())).hexdigest()[:24]
    return platformdirs.user_state_path("nnslim") / kind / f"{key}.json"


def load_record(kind: str, path: Path) -> dict[str, Any]:
    """Return the `kind` record for `path`, or {} if it is missing, corrupt or of another version."""
    try:
        record = json.loads(_get_state_file(kind, path).read_bytes())
    except (OSError, ValueError, RecursionError):
        return {}
    return record if isinstance(record, dict) and record.get("version") == VERSION else {}


def save_record(kind: str, path: Path, record: dict[str, Any]) -> None:
    """Store the `kind` record for `path`. Write errors are ignored: they must not fail a successful run."""
    file = _get_state_file(kind, path)
    with contextlib.suppress(OSError, NnslimError):
        file.parent.mkdir(parents=True, exist_ok=True)
        write_text(file, json.dumps(record | {"version": VERSION}))


def lock_path(path: Path) -> bool:
    """Reserve `path` until `release_path`. Return False if another thread or process has reserved it."""
    file = _get_state_file("claims", path)
    locks = _held_locks.locks
    try:
        locks[file] = locks.get(file) or try_lock(file)
    except OSError:
        return True
    return locks[file] is not None


def release_path(path: Path) -> None:
    """Release this thread's lock on `path`, if it holds one."""
    if lock := _held_locks.locks.pop(_get_state_file("claims", path), None):
        lock.release()


def release_all_paths() -> None:
    """Release every lock that this thread holds."""
    while _held_locks.locks:
        if lock := _held_locks.locks.popitem()[1]:
            lock.release()
