"""The `nnslim prune` command."""

import dataclasses
import shlex
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from rich.filesize import decimal

from nnslim.cli import layer_grouping
from nnslim.cli.bench import show_timing
from nnslim.cli.command import Command
from nnslim.cli.evaluate import show_checks, show_details, show_outputs
from nnslim.cli.output import print_line, print_table
from nnslim.config.options import PruneOptions
from nnslim.errors import format_names
from nnslim.reports.wording import format_drop

if TYPE_CHECKING:
    from nnslim.api.prune_result import LayerChange, Pruned, StageSeconds


def show_result(result: "Pruned", verbose: bool = False) -> None:
    """Print the changes in size, score and latency, and the files written. `verbose` disables layer grouping."""
    score = result.score
    rows = _format_layer_rows(result.layers, verbose)
    rows.append(_format_change_row("parameters", result.params, "{:,}".format))
    rows.append(_format_change_row("multiply-adds", result.multiply_adds, "{:,}".format))
    rows.append(_format_change_row("file size", result.file_bytes, decimal))
    if score:
        rows.append((score.metric, f"{score.before:.4f}", f"{score.after:.4f}", format_drop(score.loss)))
    print_table(("", "before", "after", "change"), rows)
    print_line()
    if any(len(shape) > 2 or name == "input_ids" for name, shape in result.input_shapes.items()):  # sizes may vary
        print_line(f"Multiply-adds are for {format_names(layer_grouping.format_shapes(result.input_shapes, 4), 4)}.")
    if score:
        show_details(score)
        show_outputs(result.outputs, score.loss)
    if agreement := result.text_agreement:
        print_line(
            f"Cosine similarity to the original: {agreement.validation.cosine:.3f} on your validation text, "
            f"{agreement.other_text.cosine:.3f} on {agreement.other_text.texts} built-in English sentences on other "
            "subjects."
        )
    if result.estimated_loss is not None:
        print_line(_format_drop_estimate(result.estimated_loss))
    _show_training_summary(result)
    if result.removed_blocks:
        print_line(f"Blocks removed: {format_names(result.removed_blocks, 8)}.")
    if result.steps is not None:
        _show_stage_seconds(result.seconds)
    if result.latency:
        show_timing(result.latency)
    if result.removed_inputs:
        print_line(f"Inputs no longer used (still pass them): {format_names(result.removed_inputs, 20)}.")
    if result.constant_columns:
        columns = format_names(result.constant_columns)
        print_line(f"Untested for other values of these inputs, which are constant in the data: {columns}.")
    show_checks(result.requirements)
    print_line(f"Wrote {result.output}" if result.output else "Nothing was written.", "bold", wrap=False)
    for usage_note in result.usage:
        print_line(usage_note, wrap=False)
    if result.recipe:
        print_line(f"Recipe saved in {result.recipe}; replay it with --config.")
    if result.report:
        _show_candidates(result)
    if result.output and not score:
        eval_command = shlex.join(["nnslim", "eval", result.model, str(result.output)])
        print_line("Quality not measured. To measure it:")
        print_line(f"  {eval_command} --data FILE --target COLUMN", wrap=False)


def _show_candidates(result: "Pruned") -> None:
    rows = (
        (point.output, f"{point.params:,}", decimal(point.file_bytes), f"{point.speedup:.2f}x", format_drop(point.loss))
        for point in result.candidates
    )
    print_line()
    print_table(("candidate", "parameters", "file size", "speed-up", result.outputs[0].metric), rows)
    print_line(f"Compare them in {result.report}", "bold", wrap=False)


def _show_training_summary(result: "Pruned") -> None:
    if result.epoch:
        print_line(f"Kept the weights from epoch {result.epoch}.")
    elif result.epoch is not None:
        print_line("Training did not help: kept the weights from before it.")
    if result.steps:
        print_line(f"Distilled for {result.steps:,} steps.")
    elif result.steps is not None:
        print_line("An untrained candidate was the best within the time limit.")


def _show_stage_seconds(seconds: "StageSeconds") -> None:
    stages = dataclasses.asdict(seconds)
    parts = ", ".join(f"{stage} {value:.1f} s" for stage, value in stages.items())
    print_line(f"Took {sum(stages.values()):.1f} s: {parts}.")


def _format_drop_estimate(drop: float) -> str:
    from nnslim.pruning.drop_estimate import SMALL_DROP_THRESHOLD

    points = f"{drop:.1f}" if drop < 10 else f"{drop:.0f}"
    advice = "" if drop <= SMALL_DROP_THRESHOLD else " Pass --data for a better reconstruction, or prune less."
    return (
        f"Estimated metric drop: roughly {points} points on the worst plausible inputs, from synthetic samples.{advice}"
    )


def _format_layer_rows(layers: "list[LayerChange]", verbose: bool) -> list[tuple[str, ...]]:
    layer_by_name = {layer.name: layer for layer in layers}
    if verbose:
        groups = {name: [name] for name in layer_by_name}
    else:
        groups = layer_grouping.merge_smallest_groups(
            layer_grouping.group_by_glob(list(layer_by_name)),
            lambda name: layer_by_name[name].before - layer_by_name[name].after,
        )
    return [_format_group_row(label, [layer_by_name[name] for name in names]) for label, names in groups.items()]


def _format_group_row(label: str, layers: "list[LayerChange]") -> tuple[str, ...]:
    widths_before = [layer.before for layer in layers]
    widths_after = [layer.after for layer in layers]
    return (
        f"{label} ({len(layers)} layers)" if len(layers) > 1 else label,
        layer_grouping.format_range(widths_before),
        layer_grouping.format_range(widths_after),
        f"{sum(widths_after) / sum(widths_before) - 1:+.1%}",
    )


def _format_change_row(name: str, change: Any, format_value: Callable[[int], str]) -> tuple[str, ...]:
    relative_change = change.after / max(change.before, 1) - 1
    return name, format_value(change.before), format_value(change.after), f"{relative_change:+.1%}"


COMMAND = Command(
    name="prune",
    options=PruneOptions,
    help="Remove units, reconstruct the remaining weights, verify the result and write it.",
    example="nnslim prune model.onnx --data train.csv --target label --max-loss 1",
    show_result=show_result,
    saves_recent_model=True,
    supports_verbose=True,
)
