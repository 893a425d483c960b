"""The `nnslim bench` command."""

import itertools
import math
from typing import TYPE_CHECKING

from nnslim.cli.command import Command
from nnslim.cli.evaluate import show_checks
from nnslim.cli.output import print_line, print_table
from nnslim.config.options import BenchOptions
from nnslim.errors import format_names

if TYPE_CHECKING:
    from nnslim.api.bench import Benchmark
    from nnslim.benchmark.comparison import Latency
    from nnslim.benchmark.speedup import Speedup


def show_result(result: "Benchmark") -> None:
    """Print a latency table and the speed-ups for each batch size."""
    for batch_size, group in itertools.groupby(result.results, lambda latency: latency.batch):
        latencies = list(group)
        baseline = latencies[0]
        providers = dict.fromkeys(
            f"{latency.provider} with {latency.threads} thread{'s' * (latency.threads != 1)}" for latency in latencies
        )
        shapes = (f"{name} {'x'.join(map(str, shape)) or 'scalar'}" for name, shape in baseline.input_shapes.items())
        print_line(f"Batch {batch_size}, {len(baseline.runs_ms)} runs, {format_names(providers)}", "bold")
        print_line(f"{'Dummy inputs' if result.made_up_inputs else 'Inputs'}: {format_names(shapes)}")
        print_table(("milliseconds", "mean", "median", "min to max", "p95"), map(_format_row, latencies))
        for latency in latencies[1:]:
            print_line(f"{latency.model}: {format_speedup(latency.speedup)}")
        print_line()
    show_checks(result.requirements)


def _format_row(latency: "Latency") -> tuple[str, ...]:
    decimals = max(0, 2 - math.floor(math.log10(latency.mean_ms)))  # three significant digits of the mean
    values_ms = (latency.mean_ms, latency.median_ms, latency.min_ms, latency.max_ms, latency.p95_ms)
    mean, median, minimum, maximum, p95 = (f"{value:.{decimals}f}" for value in values_ms)
    return latency.model, mean, median, f"{minimum} to {maximum}", p95


def show_timing(latencies: "list[Latency]") -> None:
    """Print one line that compares two `latencies`: the original's and the compressed model's."""
    before, after = latencies
    speedup = format_speedup(after.speedup)
    print_line(f"Batch {after.batch}: {before.mean_ms:.3g} ms to {after.mean_ms:.3g} ms, {speedup}.")


def format_speedup(speedup: "Speedup") -> str:
    """Format the verdict, the ratio and its confidence interval, if there is one."""
    interval = f", 99% interval {speedup.low:.2f} to {speedup.high:.2f}" if speedup.low else ""
    return f"{speedup.verdict} (speed-up {speedup.value:.2f}x{interval})"


COMMAND = Command(
    name="bench",
    options=BenchOptions,
    help="Measure latency, with ranges. The first model is the baseline.",
    example="nnslim bench model.onnx model.slim.onnx --batch 1,64",
    show_result=show_result,
    accepts_multiple_models=True,
)
