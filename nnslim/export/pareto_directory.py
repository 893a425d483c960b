"""Validate and fill the directory of `--pareto`."""

import itertools
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from nnslim.config.options import PruneOptions
from nnslim.errors import NnslimError, UsageError
from nnslim.export.destination import list_input_files
from nnslim.formats.base import ModelHandler
from nnslim.reports.markup import REPORT_FILE_NAME
from nnslim.utils import distributed, state_directory
from nnslim.utils.files import compute_fingerprint, stage_output
from nnslim.utils.progress import log_info

RECORD_KIND = "pareto"


def validate_pareto_directory(handler: ModelHandler, options: PruneOptions, output: Path | None) -> None:
    """Raise if `--pareto` is given and could not be written. `output` is the path of the run's own result."""
    if options.pareto is None:
        return
    if distributed.get_world_size() > 1:
        raise UsageError("--pareto measures latency, which other processes would disturb. Run it in one process.")
    directory = Path(options.pareto)
    for path in (*list_input_files(handler, options), *([output] if output else [])):
        if path.resolve().is_relative_to(directory.resolve()):
            raise UsageError(f"--pareto {directory} would include {path}. Give --pareto a directory of its own.")
    if not _is_usable(directory, options):
        raise UsageError(f"{directory} already holds other files or trained models. Give --pareto a new directory.")
    writable_directory = directory if directory.exists() else directory.parent
    if not writable_directory.is_dir() or not os.access(writable_directory, os.W_OK):
        raise NnslimError(f"Cannot write {directory}: {writable_directory} is missing or read-only. Change --pareto.")


def _is_usable(directory: Path, options: PruneOptions) -> bool:
    """Return whether `directory` is missing or empty, or holds an unmodified front that is safe to replace."""
    if not directory.is_dir():
        return not os.path.lexists(directory)
    record = state_directory.load_record(RECORD_KIND, directory)
    is_replaceable = record.get("trained") is False or options.resume
    return not any(directory.iterdir()) or (is_replaceable and record.get("files") == _fingerprint_files(directory))


def _fingerprint_files(directory: Path) -> dict[str, str]:
    return {str(path.relative_to(directory)): compute_fingerprint(path) for path in directory.rglob("*")}


@contextmanager
def stage_pareto_directory(options: PruneOptions) -> Iterator[tuple[Path, Path]]:
    """Yield the final directory and a temporary one, whose entries replace the former's if the block succeeds.

    If another program has written to `--pareto` since it was validated, a numbered sibling takes its role.
    """
    requested = Path(options.pareto)
    siblings = (Path(f"{os.path.abspath(requested)}.{number}") for number in itertools.count(2))
    directory = next(
        path
        for path in itertools.chain([requested], siblings)
        if _is_usable(path, options) and state_directory.lock_path(path)
    )
    if directory != requested:
        log_info(f"{requested} was changed during this run, so the candidates go to {directory}.")
    directory.mkdir(exist_ok=True)
    replaced_entries = list(directory.iterdir())
    with stage_output(directory / REPORT_FILE_NAME) as staged_report:
        yield directory, staged_report.parent
        for entry in replaced_entries:
            if entry.is_dir():
                shutil.rmtree(entry)
            else:
                entry.unlink(missing_ok=True)
    state_directory.save_record(
        RECORD_KIND, directory, {"files": _fingerprint_files(directory), "trained": options.trains}
    )
