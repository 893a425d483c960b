"""Save the result of each trial of a sweep, so that an interrupted sweep can resume."""

import hashlib
import itertools
import json
import os
import statistics
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel

from nnslim.config.options import SweepOptions
from nnslim.data.dataset import Dataset
from nnslim.errors import NnslimError, UsageError
from nnslim.evaluation.evaluator import Evaluator
from nnslim.export.destination import list_input_files
from nnslim.formats.base import ModelHandler
from nnslim.formats.export_format import get_output_anchor
from nnslim.reports.points import SweepPoint
from nnslim.utils.files import compute_fingerprint, write_text
from nnslim.utils.hooks import get_hook_file, is_hook
from nnslim.utils.progress import log_info

RECORD_FILE_NAME = "sweep.json"
# Changing these options adds trials, but does not invalidate a finished one.
NON_IDENTITY_OPTIONS = {"cuts", "arms", "epochs", "repeat", "output"}


class _StoredSweep(BaseModel):
    version: Literal[1, 2]
    identity: str
    entries: dict[str, dict[str, float]]


def compute_sweep_identity(handler: ModelHandler, dataset: Dataset, evaluator: Evaluator, options: SweepOptions) -> str:
    """Return a string that identifies everything that a finished trial depends on.

    An in-memory model or data set gets a random identity, so its sweep never resumes.
    """
    if handler.files:
        fingerprints = [compute_fingerprint(file) for file in list_input_files(handler, options)]
    else:
        fingerprints = [os.urandom(8).hex()]
    hooks = [value for value in options.get_non_default_values().values() if is_hook(value)]
    if hooks:  # a hook can read any file, so its results are hashed too
        digest = hashlib.sha256(repr(evaluator.original_score).encode())
        for samples in dataset.sample_sets:
            for batch in samples.iter_batches(samples.get_default_batch_size()):
                for array in (*batch.get_arrays().values(), batch.labels):
                    digest.update(b"" if array is None else array.tobytes())
        fingerprints += [compute_fingerprint(file) for hook in hooks if (file := get_hook_file(hook))]
        fingerprints.append(digest.hexdigest())
    return _serialize_identity(fingerprints, options)


def _serialize_identity(fingerprints: list[str], options: SweepOptions) -> str:
    settings = {
        name: value for name, value in options.get_non_default_values().items() if name not in NON_IDENTITY_OPTIONS
    }
    settings["kind"] = options.kind or ["fc"]
    return json.dumps(
        [fingerprints, settings],
        sort_keys=True,
        default=lambda value: os.fspath(value) if isinstance(value, os.PathLike) else os.urandom(8).hex(),
    )


def _read_record(directory: Path) -> _StoredSweep | None:
    """Return the record in `directory` with a version 2 identity, or None if it is missing or invalid."""
    try:
        stored = _StoredSweep.model_validate_json((directory / RECORD_FILE_NAME).read_bytes())
        if stored.version == 1:  # its identity lists every option, in three parts
            fingerprints, setup, request, retrain_epochs = json.loads(stored.identity)
            keywords: dict[str, Any] = {
                name: value for name, value in (request | setup).items() if name in SweepOptions.model_fields
            }
            keywords["retrain_epochs"] = retrain_epochs
            stored.identity = _serialize_identity(fingerprints, SweepOptions.from_keywords(keywords))
    except (OSError, ValueError, TypeError, NnslimError):
        return None
    return stored


class SweepRecord:
    """The results of the finished trials of one sweep, backed by a file in `directory`."""

    def __init__(self, directory: Path, identity: str) -> None:
        self.directory = directory
        self.identity = identity
        stored = _read_record(directory)
        self.entries = stored.entries if stored else {}
        if self.entries:
            log_info(f"Resuming from {directory}.")

    @classmethod
    def open(cls, handler: ModelHandler, output: str | os.PathLike[str] | None, identity: str) -> "SweepRecord":
        """Open the record in `output`, or by default in the first usable numbered directory next to the model.

        A directory is usable if it is missing or empty, or holds a sweep with the same `identity`.
        """

        def is_usable(directory: Path) -> bool:
            if not directory.exists() or (directory.is_dir() and not any(directory.iterdir())):
                return True
            stored = _read_record(directory)
            return stored is not None and stored.identity == identity

        if output is None:
            anchor, stem = get_output_anchor(handler)
            names = (f"{stem}.sweep{f'.{number}' if number > 1 else ''}" for number in itertools.count(1))
            return cls(next(filter(is_usable, map(anchor.with_name, names))), identity)
        if not is_usable(Path(output)):
            raise UsageError(
                f"{output} holds other files, or a sweep with other settings. Choose another directory with -o."
            )
        return cls(Path(output), identity)

    def add_entry(self, key: str, scores: dict[str, float]) -> None:
        """Store `scores` under `key`, and write the record to disk."""
        self.entries[key] = scores
        try:
            self.directory.mkdir(exist_ok=True)
        except OSError as error:
            raise NnslimError(
                f"Cannot create {self.directory}: {error.strerror}. Choose another directory with -o."
            ) from error
        stored = _StoredSweep(version=2, identity=self.identity, entries=self.entries)
        write_text(self.directory / RECORD_FILE_NAME, stored.model_dump_json())

    def iterate_points(self, ratio: float, arms: Iterable[str], seeds: range) -> Iterator[SweepPoint]:
        """Yield the points of `arms` at the pruning `ratio`, aggregated over `seeds`."""
        size = self.entries[f"{ratio} size"]
        for arm in arms:
            runs = [self.entries[f"{ratio} {arm} {seed}"] for seed in seeds]
            for label in runs[0]:
                scores = [run[label] for run in runs]
                yield SweepPoint(
                    arm=label,
                    cut=ratio,
                    params=int(size["params"]),
                    latency_ms=size["ms"],
                    speedup=size["speedup"],
                    score=statistics.fmean(scores),
                    score_min=min(scores),
                    score_max=max(scores),
                    scores=scores,
                )
