"""Terminal output. Names from users' files are always printed as plain text, never as markup or control codes."""

import dataclasses
import json
import math
import re
import sys
import textwrap
from collections.abc import Iterable, Sequence
from contextvars import ContextVar
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from nnslim.utils import distributed

MAX_TABLE_WIDTH = 400  # characters
_CONTROL_CHARACTERS = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")
_stdout_console = Console(highlight=False)
stderr_console = Console(stderr=True, highlight=False)
_prints_json_errors = ContextVar("prints_json_errors", default=False)


def set_json_errors(enabled: bool) -> None:
    """Enable or disable `print_json_error`."""
    _prints_json_errors.set(enabled)


def set_quiet(quiet: bool) -> None:
    """Suppress or restore all output except errors."""
    _stdout_console.quiet = quiet
    stderr_console.quiet = quiet


def escape_text(text: object, style: str = "") -> Text:
    """Return `text` without markup processing, and with its control characters escaped."""
    return Text(_CONTROL_CHARACTERS.sub(lambda match: ascii(match[0])[1:-1], str(text)), style)


def print_line(text: str = "", style: str = "", wrap: bool = True) -> None:
    """Print `text` to stdout. With `wrap`, lines are broken at spaces only."""
    escaped = escape_text(text).plain
    lines = [escaped]
    if wrap and escaped:
        lines = textwrap.wrap(escaped, _stdout_console.width, break_long_words=False, break_on_hyphens=False)
    for line in lines:
        _stdout_console.print(Text(line, style), soft_wrap=True)


def print_notice(text: str) -> None:
    """Print an informational message to stderr."""
    stderr_console.print(escape_text(text, "dim"), soft_wrap=not stderr_console.is_terminal)


def print_error(text: str) -> None:
    """Leave quiet mode and print an error message to stderr."""
    set_quiet(False)
    stderr_console.print(Text("Error: ", "bold red") + escape_text(text), soft_wrap=True)


def print_table(headings: Sequence[str], rows: Iterable[Sequence[object]], left_aligned_count: int = 1) -> None:
    """Print a table whose first `left_aligned_count` columns hold names; the others are right-aligned numbers."""
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    for index, heading in enumerate(headings):
        table.add_column(escape_text(heading), justify="left" if index < left_aligned_count else "right", no_wrap=True)
    for row in rows:
        table.add_row(*map(escape_text, row))
    # Names must stay copyable, so a wide table overflows the terminal instead of wrapping them.
    table.width = _stdout_console.measure(table, options=_stdout_console.options.update_width(MAX_TABLE_WIDTH)).maximum
    _stdout_console.print(table, crop=False)


def print_json(result: Any) -> None:
    """Print `result` to stdout as one line of JSON, with null for non-finite numbers."""
    if not _stdout_console.quiet:
        sys.stdout.write(json.dumps(_to_json_value(result), allow_nan=False) + "\n")


def print_json_error(message: str, exit_code: int) -> None:
    """Under `--json`, print the object that stands in for the result of a failed command."""
    if _prints_json_errors.get() and distributed.get_rank() == 0:
        print_json({"error": message, "exit_code": exit_code})


def _to_json_value(value: Any) -> Any:
    if dataclasses.is_dataclass(value):
        names = [field.name for field in dataclasses.fields(value) if field.repr]
        return {name: _to_json_value(getattr(value, name)) for name in names}
    if isinstance(value, dict):
        return {key: _to_json_value(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_to_json_value(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
