"""Choose and validate the output path of a job."""

import glob
import itertools
import os
from pathlib import Path

from nnslim.config.options import DataOptions
from nnslim.errors import NnslimError, UsageError, format_names
from nnslim.formats.base import ModelHandler
from nnslim.formats.export_format import ExportFormat, get_model_stem, get_output_anchor
from nnslim.utils import distributed, state_directory
from nnslim.utils.files import compute_fingerprint
from nnslim.utils.progress import log_info

SETTINGS_FILE_NAME = "nnslim.yaml"  # never used for a recipe, because later runs would load it as settings


def list_input_files(handler: ModelHandler, options: DataOptions) -> list[Path]:
    """Return the existing model and data files that a job reads."""
    data_paths = [Path(value) for value in (options.data, options.val) if isinstance(value, str | os.PathLike)]
    return [file for file in (*handler.files, *data_paths) if file.exists()]


def resolve_destination(
    handler: ModelHandler,
    output: str | os.PathLike[str] | None,
    options: DataOptions,
    tag: str = "slim",
    int8: bool = False,
    replaces_trained: bool = False,
) -> tuple[Path | None, ExportFormat]:
    """Return the output path and format, validated before the job starts so that no work is lost.

    If `output` is None, the path is next to the model and has `tag` in its name; for an in-memory module it is None.
    With `replaces_trained`, a directory that an earlier run wrote may be replaced although that run trained it.
    """
    if output is None and not handler.files:
        if int8:
            raise UsageError("An in-memory module has no default output path. Pass output='model.onnx'.")
        return None, ExportFormat.from_output_path(handler)
    anchor, stem = get_output_anchor(handler)
    if output is None:
        suffix = ExportFormat.from_output_path(handler, int8=int8).suffix
        path = _claim_free_path(anchor, f"{stem}.{tag}", suffix)
    else:
        path = Path(output)
    input_files = list_input_files(handler, options)
    if path.exists() and any(path.samefile(file) for file in input_files):
        raise _create_overwrite_error(path)
    export_format = ExportFormat.from_output_path(handler, path, int8)
    if export_format.is_directory and path.exists():
        if any(path.resolve() in file.absolute().parent.resolve().joinpath(file.name).parents for file in input_files):
            raise _create_overwrite_error(path)
        is_replaceable = _is_unmodified_output(path) if replaces_trained else _is_overwritable(path)
        if not (path.is_dir() and (is_replaceable or not any(path.iterdir()))):
            raise UsageError(f"{path} already holds other files. Choose another directory with -o.")
    elif path.is_dir():
        raise UsageError(f"{path} is a directory. Give -o a file name.")
    if not path.parent.is_dir() or not os.access(path.parent, os.W_OK):
        raise NnslimError(f"Cannot write {path}: its directory is missing or read-only. Choose another path with -o.")
    return path, export_format


def _create_overwrite_error(path: Path) -> UsageError:
    return UsageError(f"{path} is an input of this job, and inputs are never overwritten. Choose another -o.")


def claim_recipe_path(output: Path, *, is_required: bool) -> Path | None:
    """Lock and return the path for the recipe of `output`, or None if there is no need for one.

    An unmodified recipe of an earlier model at `output` is always replaced, since it would describe the wrong model.
    """
    stem = get_model_stem(output)
    for path in sorted(output.parent.glob(f"{glob.escape(stem)}*.yaml")):
        record = state_directory.load_record("outputs", path)
        # Records of earlier releases do not name the model; there, the plain name is that of its recipe.
        describes_output = record.get("model", output.name if path.stem == stem else None) == output.name
        if describes_output and _is_unmodified_output(path) and state_directory.lock_path(path):
            return path
    return _claim_free_path(output, stem, ".yaml") if is_required else None


def mark_as_permanent(path: Path) -> None:
    """Prevent later runs from overwriting `path`, an earlier output that is now used as an input."""
    if path.exists() and _is_unmodified_output(path):
        state_directory.save_record("outputs", path, {})


def _claim_free_path(anchor: Path, stem: str, suffix: str) -> Path:
    """Return the first numbered sibling of `anchor` that does not exist or is overwritable.

    The path is locked, so that a concurrent run takes the next number.
    """
    names = (f"{stem}{f'.{number}' if number > 1 else ''}{suffix}" for number in itertools.count(1))
    for path in (anchor.with_name(name) for name in names if name.lower() != SETTINGS_FILE_NAME):
        if distributed.get_rank() or state_directory.lock_path(path):  # only rank 0 writes
            if not path.exists() or _is_overwritable(path):
                break
            state_directory.release_path(path)
    return path


def _is_unmodified_output(path: Path) -> bool:
    return state_directory.load_record("outputs", path).get("fingerprint") == compute_fingerprint(path)


def _is_overwritable(path: Path) -> bool:
    """Return whether `path` is an unmodified output of a run without training, and so is cheap to reproduce."""
    return _is_unmodified_output(path) and state_directory.load_record("outputs", path).get("trained") is False


def record_written_output(path: Path, trained: bool, model_name: str | None = None) -> None:
    """Store the fingerprint of `path`, release its lock, and report external data files that it no longer uses.

    For a recipe, `model_name` is the file name of the model that it describes.
    """
    record = {"fingerprint": compute_fingerprint(path), "trained": trained, "model": model_name}
    state_directory.save_record("outputs", path, record)
    state_directory.release_path(path)
    data_files = sorted(path.parent.glob(f"{glob.escape(path.name)}.*.data"), key=os.path.getmtime)
    if stale_names := [file.name for file in data_files[:-1]]:
        log_info(
            f"{path.name} no longer uses {format_names(stale_names, 3)}. "
            "Delete that data, unless you kept a copy of its model."
        )
