"""Load user-defined Python objects, specified as `file.py:name` or `package.module:name`."""

import functools
import importlib
import importlib.util
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType
from typing import Any

from nnslim.errors import NnslimError, UsageError, summarize_error
from nnslim.utils.files import compute_fingerprint

_HOOK_PATTERN = re.compile(r"(.+\.py|[A-Za-z_][\w.]+):([A-Za-z_][\w.]*)")
_fingerprints: dict[Path, str] = {}


def is_hook(value: object) -> bool:
    """Return whether `value` is a string in hook syntax."""
    return isinstance(value, str) and _HOOK_PATTERN.fullmatch(value) is not None


def load_hook(spec: str) -> Any:
    """Import and return the object that `spec` names."""
    match = _HOOK_PATTERN.fullmatch(spec)
    if not match:
        raise UsageError(f"{spec} does not name a Python object. Write it as file.py:name.")
    location, name = match.groups()
    if location.endswith(".py") and not Path(location).is_file():
        raise UsageError(f"{location} does not exist. Check the path in {spec}.")
    with wrap_user_errors(f"Importing {location}"):
        if location.endswith(".py"):
            module = _import_file(Path(location).resolve(), compute_fingerprint(Path(location)))
        else:
            module = importlib.import_module(location)
    try:
        return functools.reduce(getattr, name.split("."), module)
    except AttributeError:
        raise UsageError(f"{location} defines no {name}. Check the name after the colon.") from None


def get_hook_file(spec: str) -> Path | None:
    """Return the source file of the already loaded hook `spec`, if it has one."""
    location = spec.rpartition(":")[0]
    file = location if location.endswith(".py") else getattr(sys.modules.get(location), "__file__", None)
    return Path(file) if file and Path(file).is_file() else None


@contextmanager
def wrap_user_errors(action: str) -> Iterator[None]:
    """Convert an exception from user code to an `NnslimError` whose message starts with `action`."""
    try:
        yield
    except NnslimError:
        raise
    except Exception as error:
        raise NnslimError(
            f"{action} raised {type(error).__name__}: {summarize_error(error)}. Fix that code."
        ) from error


@functools.cache
def _import_file(path: Path, fingerprint: str) -> ModuleType:
    """Import `path` as a module, reloading it if `fingerprint` has changed since the last import."""
    loaded_module = sys.modules.get(path.stem)
    is_same_file = getattr(loaded_module, "__file__", None) == str(path)
    if loaded_module and is_same_file and _fingerprints.setdefault(path, fingerprint) == fingerprint:
        return loaded_module
    _fingerprints[path] = fingerprint
    name = f"nnslim_hook_{len(sys.modules)}" if loaded_module else path.stem
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    sys.path.append(str(path.parent))  # so that it can import sibling modules
    exec(compile(path.read_bytes(), path, "exec"), vars(module))  # cached bytecode can miss a quick edit
    return module
