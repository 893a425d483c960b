"""The entry point, and the only boundary where exceptions are converted to error messages."""

import atexit
import gc
import io
import os
import sys
import warnings
from typing import Any, NoReturn

import typer

from nnslim.cli import analyze, bench, evaluate, prune, quantize, sweep
from nnslim.cli.output import print_error, print_json_error, set_json_errors
from nnslim.errors import NnslimError, summarize_error

# Click's `UsageError`, which typer does not export, and takes from Click or from its own copy by version.
ParserError: Any = typer.BadParameter.__base__

app = typer.Typer(
    help="Make a trained network smaller and faster.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)
for module in (analyze, prune, bench, evaluate, sweep, quantize):
    module.COMMAND.register(app)


def main(arguments: list[str] | None = None) -> NoReturn:
    """Run the command in `arguments` (default: `sys.argv`) and exit with its status."""
    atexit.register(gc.freeze)  # otherwise the final garbage collection traverses torch, for up to two seconds
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")  # for names that the terminal cannot encode
    set_json_errors("--json" in (sys.argv[1:] if arguments is None else arguments))  # parsing itself can fail
    is_debug = bool(os.environ.get("NNSLIM_DEBUG"))
    try:
        # Library warnings are either reported by nnslim itself or not actionable for its user.
        with warnings.catch_warnings(action=None if is_debug or sys.warnoptions else "ignore"):
            sys.exit(app(arguments, prog_name="nnslim", standalone_mode=False) or 0)
    except ParserError as error:
        error.show()
        message, exit_code = error.format_message(), error.exit_code
    except Exception as error:
        if is_debug and not isinstance(error, NnslimError | MemoryError):
            raise
        message = _describe_error(error)
        exit_code = error.exit_code if isinstance(error, NnslimError) else 1
        print_error(message)
    print_json_error(message, exit_code)
    sys.exit(exit_code)


def _describe_error(error: Exception) -> str:
    if isinstance(error, NnslimError):
        return str(error)
    if isinstance(error, MemoryError):
        return "Out of memory. Use fewer samples, a smaller batch size, or a machine with more memory."
    if isinstance(error, OSError) and error.strerror:
        return f"{error.strerror}: {error.filename or 'a file of this job'}. Check its path and the free space."
    return (
        f"Unexpected {type(error).__name__}: {summarize_error(error)}. "
        "Check the files; NNSLIM_DEBUG=1 shows the traceback."
    )
