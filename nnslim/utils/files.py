"""Atomic file writes, file locks and fingerprints."""

import hashlib
import os
import shutil
import tempfile
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING

from nnslim.errors import NnslimError

if TYPE_CHECKING:
    from filelock import BaseFileLock

TEMPORARY_PREFIX = ".nnslim-"
LOCK_FILE_NAME = "lock"
LOCK_GRACE_SECONDS = 5  # a lock file newer than this may be about to be locked


@contextmanager
def stage_output(path: Path) -> Iterator[Path]:
    """Yield a path of the same name in a temporary directory; on success, move its contents next to `path`.

    Sibling files, such as external data, are moved first and the named file last.
    """
    _remove_abandoned_directories(path.parent)
    with _write_atomically(path) as staged_path:
        lock = try_lock(staged_path.parent.with_name(LOCK_FILE_NAME))
        try:
            yield staged_path
        finally:
            if lock:
                lock.release()


def write_text(path: Path, text: str) -> None:
    """Atomically write `text` to `path` as UTF-8."""
    with _write_atomically(path) as staged_path:
        staged_path.write_text(text, encoding="utf-8")


@contextmanager
def _write_atomically(path: Path) -> Iterator[Path]:
    try:
        with tempfile.TemporaryDirectory(prefix=TEMPORARY_PREFIX, dir=path.parent) as temporary_directory:
            staging_directory = Path(temporary_directory, "staged")
            staging_directory.mkdir()
            staged_path = staging_directory / path.name
            yield staged_path
            for entry in filter(Path.is_file, staging_directory.rglob("*")):
                with entry.open("rb+") as handle:
                    os.fsync(handle.fileno())
            for entry in sorted(staging_directory.iterdir(), key=lambda entry: entry == staged_path):
                destination = path.with_name(entry.name)
                if entry.is_dir() and destination.is_dir():  # a directory cannot be renamed onto another
                    destination.replace(Path(temporary_directory, "replaced"))
                entry.replace(destination)
    except OSError as error:
        raise NnslimError(
            f"Cannot write {path}: {error.strerror or error}. Free some space or choose another path with -o."
        ) from error


def _remove_abandoned_directories(parent: Path) -> None:
    """Remove the temporary directories of killed runs, which are those whose lock is not held."""
    for file in parent.glob(f"{TEMPORARY_PREFIX}*/{LOCK_FILE_NAME}"):
        with suppress(OSError):
            if time.time() - file.stat().st_mtime > LOCK_GRACE_SECONDS and (lock := try_lock(file)):
                lock.release()
                shutil.rmtree(file.parent)


def try_lock(file: Path) -> "BaseFileLock | None":
    """Acquire a lock on `file`, or return None if it is held. The lock is released however its process exits."""
    import filelock  # slow to import

    lock = filelock.FileLock(file, blocking=False, thread_local=False)
    try:
        lock.acquire()
    except filelock.Timeout:
        return None
    return lock


def compute_fingerprint(path: Path) -> str:
    """Return a string that changes whenever the file, or a file at any depth in the directory, is written."""
    files = sorted(filter(Path.exists, path.rglob("*"))) if path.is_dir() else [path]
    stats = [file.stat() for file in files]
    return " ".join(f"{stat.st_size}:{stat.st_mtime_ns}" for stat in stats)


def compute_content_digest(files: Iterable[Path]) -> str:
    """Return a string that depends only on the contents of `files`."""
    digests = []
    for path in files:
        with path.open("rb") as file:
            digests.append(hashlib.file_digest(file, "sha256").hexdigest())
    return " ".join(digests)
