"""Unpickle a PyTorch file with an allowlist of globals, so that it cannot execute code."""

import argparse
import collections
import io
import pathlib
import pickle
import re
import zipfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import torch
from torch.nn.utils import prune
from torch.nn.utils.weight_norm import WeightNorm

from nnslim.errors import NnslimError, summarize_error
from nnslim.formats.torch.log_suppression import suppress_library_output
from nnslim.formats.torch.module_spec import ACTIVATIONS, MODULE_CLASSES
from nnslim.formats.torch.modules import select_columns, write_size_metadata
from nnslim.utils.limits import check_archive_size

_NUMPY_FUNCTIONS = [np._core.multiarray.scalar, np._core.multiarray._reconstruct]  # type: ignore[attr-defined]
SAFE_GLOBALS: list[Any] = [
    *MODULE_CLASSES.values(),
    *ACTIVATIONS.values(),
    WeightNorm,
    select_columns,
    write_size_metadata,
    *(
        value
        for value in vars(prune).values()
        if isinstance(value, type) and issubclass(value, prune.BasePruningMethod)
    ),
    argparse.Namespace,
    (pathlib.PurePosixPath, "pathlib.PosixPath"),
    (pathlib.PureWindowsPath, "pathlib.WindowsPath"),
    np.ndarray,
    np.dtype,
    *(type(np.dtype(code)) for code in "?bBhiqlefd"),
    *_NUMPY_FUNCTIONS,
    *((function, f"numpy.core.multiarray.{function.__name__}") for function in _NUMPY_FUNCTIONS),
    *(
        (collections.OrderedDict, f"{module_name}.AttributeDict")
        for module_name in (
            "lightning.fabric.utilities.data",
            "lightning_fabric.utilities.data",
            "lightning.pytorch.utilities.parsing",
            "pytorch_lightning.utilities.parsing",
        )
    ),
]


def unpickle_checkpoint(path: Path, user_classes: Iterable[type], trust_code: bool) -> Any:
    """Return the content of `path`. `user_classes` are allowed under any module name; `trust_code` allows everything.

    For a zip file of several checkpoints, as stable-baselines3 saves, returns a dict by member name.
    """

    def unpickle_file(file: BinaryIO) -> Any:
        with file, suppress_library_output():
            user_globals = _find_user_globals(file, path, user_classes)
            # Exiting safe_globals() would also unregister the globals that the caller had registered.
            registered = set(torch.serialization.get_safe_globals())
            new_globals = [item for item in (*SAFE_GLOBALS, *user_globals) if item not in registered]
            file.seek(0)
            with torch.serialization.safe_globals(new_globals):
                return torch.load(file, map_location="cpu", weights_only=not trust_code)

    with _translate_errors(path):
        if not zipfile.is_zipfile(path):
            return unpickle_file(path.open("rb"))
    with _translate_errors(path), zipfile.ZipFile(path) as archive:
        check_archive_size(archive, path)
        names = archive.namelist()
        if any(name.endswith("/constants.pkl") for name in names):
            raise NnslimError(
                f"{path} is TorchScript, whose layers cannot be resized. Pass the model's state dict with "
                "--arch file.py:Class, or its ONNX export."
            )
        if any(name.endswith("/data.pkl") for name in names):
            return unpickle_file(path.open("rb"))
        members = [name for name in names if name.endswith((".pt", ".pth", ".ckpt"))]
        if not members:
            raise NnslimError(f"{path} is a zip file with no PyTorch checkpoint in it. Pass the checkpoint file.")
        checkpoints = {name: unpickle_file(io.BytesIO(archive.read(name))) for name in members}
        return checkpoints if len(checkpoints) > 1 else checkpoints[members[0]]


def _find_user_globals(file: BinaryIO, path: Path, user_classes: Iterable[type]) -> list[tuple[type, str]]:
    """Pair each of `user_classes` with every qualified name under which `file` may refer to it."""
    stored_names: list[str] = []
    if zipfile.is_zipfile(file):
        with zipfile.ZipFile(file) as archive:
            check_archive_size(archive, path)
        file.seek(0)
        stored_names = torch.serialization.get_unsafe_globals_in_checkpoint(file) if user_classes else []
    return [
        (cls, name)
        for cls in user_classes
        for name in (*stored_names, f"__main__.{cls.__name__}", f"{cls.__module__}.{cls.__name__}")
        if name.rpartition(".")[2] == cls.__name__
    ]


@contextmanager
def _translate_errors(path: Path) -> Iterator[None]:
    """Convert any error from loading `path` to an NnslimError."""
    try:
        yield
    except NnslimError:
        raise
    except Exception as error:  # a corrupt pickle can raise any exception
        is_unpickling_error = isinstance(error, pickle.UnpicklingError)
        if is_unpickling_error and (match := re.search(r"GLOBAL ([\w.]+)", str(error))):
            global_name = match[1]
            class_name = global_name.rpartition(".")[2]
            is_library_class = global_name.startswith("ultralytics.")  # one file cannot list all of its classes
            raise NnslimError(
                f"Loading {path} would run {global_name}, so it was refused. "
                + ("" if is_library_class else f"If that is your model's class, pass --arch file.py:{class_name}. ")
                + "If you trust the file, pass --trust-code."
            ) from error
        if isinstance(error, ModuleNotFoundError):
            raise NnslimError(
                f"{path} refers to the Python module {error.name}, which cannot be imported. "
                "Install it, or add its directory to PYTHONPATH."
            ) from error
        cause = "it holds more than plain weights" if is_unpickling_error else summarize_error(error, 80)
        raise NnslimError(
            f"{path} is not a PyTorch file, or is damaged ({cause}). Save its state dict again with torch.save."
        ) from error
