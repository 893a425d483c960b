"""The steps that all commands share: settings, model resolution, progress and output."""

import inspect
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import typer

import nnslim
from nnslim.cli import flags, recent_models, settings
from nnslim.cli.output import print_json, print_json_error, print_notice, set_json_errors, set_quiet
from nnslim.cli.progress import report_progress
from nnslim.config.options import OptionGroup
from nnslim.errors import Interrupt
from nnslim.utils import distributed

OPTIONS_BY_COMMAND: dict[str, type[OptionGroup]] = {}
EXIT_MISSED_REQUIREMENT = 3


@dataclass(frozen=True)
class Command:
    """A subcommand that calls an API function and prints its result."""

    name: str
    options: type[OptionGroup]
    help: str
    example: str
    show_result: Callable[..., None]
    function_name: str | None = None  # of the API function, if that is not `name`
    accepts_multiple_models: bool = False
    saves_recent_model: bool = False  # whether its model becomes the default in the working directory
    mentions_pruned_model: bool = False  # whether to point out the last pruned copy when no model is named
    supports_verbose: bool = False  # whether `show_result` and `show_preview` take `verbose`
    show_preview: Callable[..., None] | None = None  # prints a partial result; `show_result` prints the rest

    def register(self, app: typer.Typer) -> None:
        """Add this command to `app`, with one flag for each option."""
        OPTIONS_BY_COMMAND[self.name] = self.options
        parameters = [
            parameter
            for parameter in flags.build_parameters(self.options, self.accepts_multiple_models)
            if self.supports_verbose or parameter.name != "verbose"
        ]

        def run_command(**arguments: Any) -> None:
            self.run({key: value for key, value in arguments.items() if value is not None and value != []})

        run_command.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        run_command.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
        command_class = flags.create_sectioned_command_class(self.options, self.example)
        app.command(self.name, help=self.help, short_help=self.help, cls=command_class)(run_command)

    def run(self, arguments: dict[str, Any]) -> None:
        """Merge the command-line `arguments` over the settings file, call the API and print the result."""
        set_quiet(distributed.get_rank() > 0)  # only rank 0 prints
        file_settings = settings.read_settings(arguments.pop("config", None), self.name, OPTIONS_BY_COMMAND)
        options = settings.merge_settings(file_settings, arguments)
        use_json = options.pop("json", False)
        set_json_errors(use_json)
        options = recent_models.resolve_models(
            options,
            configured_model=file_settings.get("model"),
            accepts_multiple_models=self.accepts_multiple_models,
            mentions_pruned_model=self.mentions_pruned_model,
        )
        model = options.pop("models" if self.accepts_multiple_models else "model")
        verbose = options.pop("verbose", False)
        display_options = {"verbose": True} if verbose and self.supports_verbose else {}
        show_preview = partial(self.show_preview, **display_options) if self.show_preview and not use_json else None
        interrupt = None
        try:
            with _interrupt_on_sigterm(), report_progress(show_preview):
                result = getattr(nnslim, self.function_name or self.name)(model, **options)
        except KeyboardInterrupt as error:
            interrupt = Interrupt.from_exception(error)
            result = interrupt.result
            outcome = "the best model so far" if getattr(result, "output", None) else "nothing"
            message = f"Interrupted; {outcome} was written. {interrupt}".strip()
            print_notice(message)
            if result is None:
                print_json_error(message, interrupt.exit_code)
                raise typer.Exit(interrupt.exit_code) from None
        if self.saves_recent_model:
            recent_models.save_recent_model(model, options, getattr(result, "output", None))
        if use_json:
            print_json(result)
        else:
            self.show_result(result, **display_options)
        if interrupt:
            raise typer.Exit(interrupt.exit_code)
        if not getattr(result, "passed", True):
            raise typer.Exit(EXIT_MISSED_REQUIREMENT)


@contextmanager
def _interrupt_on_sigterm() -> Iterator[None]:
    """Make SIGTERM raise `Interrupt` inside the block, so that it is handled like Ctrl-C."""
    if threading.current_thread() is not threading.main_thread():  # only that thread may set a handler
        yield
        return

    def raise_interrupt(signal_number: int, _frame: object) -> None:
        raise Interrupt(signal_number=signal_number)

    previous_handler = signal.signal(signal.SIGTERM, raise_interrupt)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, previous_handler)
