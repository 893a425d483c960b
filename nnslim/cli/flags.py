"""Convert option groups to Typer flags, and format `--help` in sections."""

import inspect
import types
import typing
from pathlib import Path
from typing import Annotated, Any

import typer
from typer.core import TyperCommand

from nnslim.config.options import Flag, OptionGroup, format_flag_name

GENERAL_HEADING = "General"
HEADING_ORDER = (
    *("Arguments", "Pruning amount and limits", "Analysis", "Sweep", "Data", "Output", "Layer selection"),
    *("Training", "Benchmarking", "Scoring", "Model", GENERAL_HEADING),
)
CLI_ONLY_FLAGS: dict[str, tuple[Any, Flag]] = {
    "config": (Path, Flag("Settings in YAML. Default: nnslim.yaml.", "FILE")),
    "verbose": (bool, Flag("List every layer, without grouping.")),
    "json": (bool, Flag("Print one JSON object.")),
}
MODEL_ARGUMENT = typer.Argument(help="The model. Default: the last one used in this directory.", show_default=False)
MODELS_ARGUMENT = typer.Argument(
    help="The first is the baseline. Default: the last model and its pruned copy.", show_default=False
)


def get_typed_flags(options_class: type[OptionGroup]) -> dict[str, tuple[Any, Flag]]:
    """Return the command-line type and the `Flag` of each option, including `CLI_ONLY_FLAGS`."""
    typed_flags = {}
    for name, flag in options_class.get_flags().items():
        annotation = flag.cli_type or options_class.model_fields[name].annotation
        cli_type = typing.get_args(annotation)[0] if isinstance(annotation, types.UnionType) else annotation
        typed_flags[name] = (cli_type, flag)
    return typed_flags | CLI_ONLY_FLAGS


def build_parameters(options_class: type[OptionGroup], accepts_multiple_models: bool) -> list[inspect.Parameter]:
    """Return the Typer parameters of a command. Each defaults to None, so that a settings file can supply it."""
    annotations: dict[str, Any] = {}
    if accepts_multiple_models:
        annotations["models"] = Annotated[list[str] | None, MODELS_ARGUMENT]
    else:
        annotations["model"] = Annotated[str | None, MODEL_ARGUMENT]
    for name, (cli_type, flag) in get_typed_flags(options_class).items():
        option = typer.Option(*(flag.names or [format_flag_name(name)]), metavar=flag.metavar, help=flag.help)
        annotations[name] = Annotated[cli_type | None, option]
    return [
        inspect.Parameter(name, inspect.Parameter.POSITIONAL_OR_KEYWORD, default=None, annotation=annotation)
        for name, annotation in annotations.items()
    ]


def create_sectioned_command_class(options_class: type[OptionGroup], example: str) -> type[TyperCommand]:
    """Return a command class whose help shows `example`, then the flags under their option groups' headings."""
    heading_by_name = {
        name: group.heading
        for group in reversed(options_class.__mro__)
        if issubclass(group, OptionGroup)
        for name in inspect.get_annotations(group)
    }
    heading_by_name |= {"model": "Arguments", "models": "Arguments"}

    class SectionedCommand(TyperCommand):
        def format_options(self, ctx: Any, formatter: Any) -> None:
            with formatter.section("Example"):
                formatter.write_text(example)
            sections: dict[str, list[tuple[str, str]]] = {heading: [] for heading in HEADING_ORDER}
            for parameter in self.get_params(ctx):
                if record := parameter.get_help_record(ctx):
                    sections[heading_by_name.get(str(parameter.name), GENERAL_HEADING)].append(record)
            for heading, records in sections.items():
                if records:
                    with formatter.section(heading):
                        formatter.write_dl(records)

    return SectionedCommand
