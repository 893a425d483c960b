"""The `nnslim sweep` command."""

from typing import TYPE_CHECKING

from nnslim.cli.command import Command
from nnslim.cli.output import print_line, print_table
from nnslim.config.options import SweepOptions

if TYPE_CHECKING:
    from nnslim.api.sweep import Sweep

ARMS_PER_TABLE = 4  # keeps a table within 80 characters


def show_result(result: "Sweep") -> None:
    """Print the score of each arm at each pruning ratio."""
    print_line(f"Original: {result.original_params:,} parameters, {result.metric} {result.original_score:.4f}", "bold")
    curves = list(result.group_points_by_arm().items())
    for start in range(0, len(curves), ARMS_PER_TABLE):
        points_by_arm = dict(curves[start : start + ARMS_PER_TABLE])
        rows = []
        for points in zip(*points_by_arm.values(), strict=True):
            first = points[0]
            scores = (f"{point.score:.4f}" for point in points)
            rows.append((f"{first.cut:.0%}", f"{first.params:,}", f"{first.speedup:.2f}x", *scores))
        print_table(("cut", "params", "speed-up", *points_by_arm), rows)
        print_line()
    print_line(f"Wrote {result.files[-1]}, with the table and plots beside it.", "bold", wrap=False)


COMMAND = Command(
    name="sweep",
    options=SweepOptions,
    help="Score, size and latency over a range of pruning ratios, as a table, plots and a report.",
    example="nnslim sweep model.onnx --data train.csv --target label --cuts 25%,50%,75%",
    show_result=show_result,
)
