"""Render the plots of a sweep as PNG images."""

from collections.abc import Callable
from functools import partial

from matplotlib.axes import Axes
from matplotlib.ticker import EngFormatter, PercentFormatter

from nnslim.reports.figures import render_png
from nnslim.reports.points import SweepMeasurements, SweepPoint, format_arm_title

ARM_COLOURS = {"repair": "#0072b2", "tune": "#009e73", "A1": "#cc79a7", "A2": "#d55e00"}
LINE_STYLES = ("-", "--", "-.", ":")


def render_plots(sweep: SweepMeasurements) -> dict[str, bytes]:
    """Return the PNG data of each plot, by file name."""
    return {
        "score_by_cut.png": render_png(partial(_plot_score_by_ratio, sweep)),
        "score_by_size.png": render_png(partial(_plot_score_by_size, sweep)),
        "latency.png": render_png(partial(_plot_latency, sweep)),
    }


def _plot_scores(sweep: SweepMeasurements, axes: Axes, get_x_value: Callable[[SweepPoint], float]) -> None:
    axes.axhline(sweep.original_score, color="grey", linewidth=1, label="original")
    for arm, points in sweep.group_points_by_arm().items():
        name, _, epochs = arm.partition(" ")
        x_values = [get_x_value(point) for point in points]
        scores = [point.score for point in points]
        min_scores = [point.score_min for point in points]
        max_scores = [point.score_max for point in points]
        colour = ARM_COLOURS[name]
        line_style = LINE_STYLES[(int(epochs or 1) - 1) % len(LINE_STYLES)]
        axes.plot(x_values, scores, line_style, color=colour, marker=".", label=format_arm_title(arm))
        axes.fill_between(x_values, min_scores, max_scores, color=colour, alpha=0.15, linewidth=0)
    _limit_score_axis(sweep, axes)
    axes.set_ylabel(sweep.metric, parse_math=False)


def _limit_score_axis(sweep: SweepMeasurements, axes: Axes) -> None:
    """Limit the y axis to the best arm at each pruning ratio, so that one failed arm does not compress the others."""
    original_score = sweep.original_score
    best_gaps = [
        min(abs(point.score - original_score) for point in sweep.points if point.cut == ratio)
        for ratio in {point.cut for point in sweep.points}
    ]
    visible_range = max(2 * max(best_gaps), 0.05 * abs(original_score), 1e-6)
    max_gain = max(0, max(point.score for point in sweep.points) - original_score)
    low, high = axes.get_ylim()
    axes.set_ylim(max(low, original_score - visible_range), min(high, original_score + visible_range / 5 + max_gain))


def _plot_score_by_ratio(sweep: SweepMeasurements, axes: Axes) -> None:
    _plot_scores(sweep, axes, lambda point: point.cut)
    axes.set_xlabel("units removed")
    axes.xaxis.set_major_formatter(PercentFormatter(1, 0))


def _plot_score_by_size(sweep: SweepMeasurements, axes: Axes) -> None:
    _plot_scores(sweep, axes, lambda point: point.params)
    axes.set(xscale="log", xlabel="parameters")
    axes.xaxis.set_major_formatter(EngFormatter(sep=""))


def _plot_latency(sweep: SweepMeasurements, axes: Axes) -> None:
    points = next(iter(sweep.group_points_by_arm().values()))
    ratios = [0, *(point.cut for point in points)]
    relative_latencies = [1, *(1 / point.speedup for point in points)]
    relative_sizes = [1, *(point.params / sweep.original_params for point in points)]
    axes.plot(ratios, relative_latencies, marker=".", label=f"latency, batch {sweep.batch}")
    axes.plot(ratios, relative_sizes, "--", color="grey", label="parameters")
    axes.set(xlabel="units removed", ylabel="relative to the original", ylim=(0, None))
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_formatter(PercentFormatter(1, 0))
