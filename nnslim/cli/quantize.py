"""The `nnslim quantize` command."""

from typing import TYPE_CHECKING

from rich.filesize import decimal

from nnslim.cli.bench import show_timing
from nnslim.cli.command import Command
from nnslim.cli.evaluate import show_checks, show_details, show_outputs
from nnslim.cli.output import print_line
from nnslim.config.options import QuantizeOptions
from nnslim.errors import format_names

if TYPE_CHECKING:
    from nnslim.api.quantize import Quantized


def show_result(result: "Quantized") -> None:
    """Print which layers use int8, and the changes in size, score and latency."""
    float_layers = [layer for layer in result.layers if not layer.int8]
    int8_count = len(result.layers) - len(float_layers)
    print_line(f"int8 ({result.scheme}) in {int8_count} of {len(result.layers)} layers", "bold")
    if float_layers:
        descriptions = (
            layer.name + ("" if layer.loss_alone is None else f" ({layer.loss_alone:.2f} points alone)")
            for layer in float_layers
        )
        print_line(f"Left in float: {format_names(descriptions)}; {result.float_weight_fraction:.1%} of the weights.")
    print_line(f"File size: {decimal(result.file_bytes.before)} to {decimal(result.file_bytes.after)}.")
    if score := result.score:
        print_line(f"{score.metric}: {score.before:.4f} to {score.after:.4f}.")
        show_details(score)
        show_outputs(result.outputs, score.loss)
    show_timing(result.latency)
    if result.latency[1].verdict != "faster":
        is_smaller = result.file_bytes.after < result.file_bytes.before
        print_line("int8 is not faster here" + (": it only makes the file smaller." if is_smaller else "."), "bold")
    show_checks(result.requirements)
    print_line(f"Wrote {result.output}" if result.output else "Nothing was written.", "bold", wrap=False)
    if not score:
        print_line("Quality not measured. Pass --data to measure it and to leave sensitive layers in float.")


COMMAND = Command(
    name="quantize",
    options=QuantizeOptions,
    help="Use int8 for the layers that tolerate it.",
    example="nnslim quantize model.slim.onnx --data train.csv --target label",
    show_result=show_result,
    mentions_pruned_model=True,
)
