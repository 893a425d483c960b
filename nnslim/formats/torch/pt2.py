"""Load a .pt2 archive only after validating that loading it cannot execute code.

torch.export.load unpickles, evaluates size expressions, imports what a call signature names, resolves any
attribute of `torch` as an operator, and compiles node names into Python.
"""

import ast
import io
import json
import re
import zipfile
from pathlib import Path
from typing import Any, BinaryIO

import torch

from nnslim.errors import NnslimError
from nnslim.formats.torch.log_suppression import suppress_library_output
from nnslim.utils.limits import check_archive_size

_ALLOWED_MEMBER = re.compile(
    r"[^/]*/(archive_format|archive_version|byteorder|\.data/\w+|extra/[\w.-]+|models/\w+\.json"
    r"|data/(weights|constants)/((weight|tensor)_\d+|\w+\.json)|data/sample_inputs/\w+\.pt)"
)
_GRAPH_MEMBER = re.compile(r"[^/]*/(models|data/\w+)/\w+\.json")
_ALLOWED_OPERATOR = re.compile(
    r"torch\.ops\.(aten|prims)\.(?!from_file|save|_print)\w+\.[A-Za-z]\w*|torch\.ops\.higher_order\.(cond|wrap_with_\w+)"
    r"|torch\.sym_\w+|math\.[a-z]\w*|_operator\.(getitem|add|sub|mul|truediv|floordiv|mod|pow|neg|eq|ne|l[et]|g[et]|and_|or_)"
)
_ALLOWED_GUARD = re.compile(r"(L\['\w+'\]|\.(size|stride)\(\)|min|max|and|or|not|[-\d\s\[\]()+*/%<>=!,])*")
_IDENTIFIER_KEY = re.compile(r"(as_|\w+_)?name|fqn|forward_arg_names")
_ALLOWED_AST_NODES = (
    ast.Expression,
    ast.Call,
    ast.keyword,
    ast.Load,
    ast.BinOp,
    ast.UnaryOp,
    ast.operator,
    ast.unaryop,
)


def load_pt2(path: Path, trust_code: bool) -> torch.export.ExportedProgram:
    """Load the program at `path` onto the CPU. `trust_code` skips the validation."""
    try:
        if not trust_code and (content := _find_unsafe_content(path)):
            raise NnslimError(
                f"{path} holds {content}, which could run code. If you trust the file, pass --trust-code."
            )
        with _open_for_cpu(path) as file, suppress_library_output():
            return torch.export.load(file)
    except NnslimError:
        raise
    except Exception as error:  # a corrupt archive can raise any exception
        raise NnslimError(f"{path} is not a .pt2 file, or is damaged. Export it again.") from error


def _open_for_cpu(path: Path) -> BinaryIO:
    """Open the archive, or an in-memory copy with every device set to the CPU if it names another device."""

    def replace_device(entry: dict[str, Any]) -> dict[str, Any]:
        return {"type": "cpu", "index": None} if entry.keys() == {"type", "index"} else entry

    with zipfile.ZipFile(path) as archive:
        texts = {name: archive.read(name) for name in archive.namelist() if _GRAPH_MEMBER.fullmatch(name)}
        cpu_graphs = {name: json.loads(text, object_hook=replace_device) for name, text in texts.items()}
        if all(cpu_graphs[name] == json.loads(text) for name, text in texts.items()):
            return path.open("rb")
        buffer = io.BytesIO()
        with zipfile.ZipFile(buffer, "w") as cpu_archive:
            for name in archive.namelist():
                content = b"" if "/sample_inputs/" in name else archive.read(name)
                cpu_archive.writestr(name, json.dumps(cpu_graphs[name]) if name in cpu_graphs else content)
    buffer.seek(0)
    return buffer


def _find_unsafe_content(path: Path) -> str | None:
    """Describe the first member or JSON entry of the archive that is not allowlisted, or return None."""
    with zipfile.ZipFile(path) as archive:
        check_archive_size(archive, path)
        names = archive.namelist()
        if len({name.lower() for name in names}) < len(names):
            return "duplicate member names"
        for name in names:
            if not _ALLOWED_MEMBER.fullmatch(name):
                return f"the member {name}"
            if name.endswith(".json") and "/extra/" not in name:
                unsafe_entry = _find_unsafe_entry(json.loads(archive.read(name)))
                if unsafe_entry:
                    return unsafe_entry
            if "/sample_inputs/" in name and (content := archive.read(name)):
                try:
                    torch.load(io.BytesIO(content), "cpu", weights_only=True)
                except Exception:  # torch.export.load would retry without weights_only
                    return "pickled example inputs"
    return None


def _find_unsafe_entry(value: Any, key: str = "") -> str | None:
    """Describe the first unsafe entry in the JSON `value`, which is stored under `key`, or return None."""
    if isinstance(value, dict | list):
        children = value.items() if isinstance(value, dict) else ((key, item) for item in value)
        return next(filter(None, (_find_unsafe_entry(child, child_key) for child_key, child in children)), None)
    if key == "use_pickle" and value:
        return "a pickled tensor or object"
    if not isinstance(value, str):
        return None
    is_safe = (
        (key not in ("target", "as_operator") or _ALLOWED_OPERATOR.fullmatch(value))
        and (key != "expr_str" or _is_arithmetic(value))
        and (key != "guards_code" or _ALLOWED_GUARD.fullmatch(value))
        and (key != "path_name" or re.fullmatch(r"(weight|tensor)_\d+", value))
        and (not key.endswith("_spec") or not re.search(r"default_factory|__enum__|\\u", value))
        and (not _IDENTIFIER_KEY.fullmatch(key) or re.fullmatch(r"[\w.]*", value))
    )
    return None if is_safe else f"the entry {key}: {value[:60]}"


def _is_arithmetic(expression: str) -> bool:
    """Return whether `expression` uses only numbers, symbols and SymPy classes."""
    return all(map(_is_arithmetic_node, ast.walk(ast.parse(expression, mode="eval"))))


def _is_arithmetic_node(node: ast.AST) -> bool:
    if isinstance(node, ast.Name):
        return bool(re.fullmatch(r"[A-Z][A-Za-z]+|[a-z]{1,3}\d+|oo|int_oo|true|false|floor|ceiling", node.id))
    if isinstance(node, ast.Constant):  # a string must be a symbol name or a number
        return bool(re.fullmatch(r"[a-z]{0,3}[-+\d.e]+|True|False", str(node.value)))
    return isinstance(node, _ALLOWED_AST_NODES)
