"""The CSV table and the self-contained HTML page of a Pareto front."""

from collections.abc import Callable
from functools import partial
from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.ticker import EngFormatter, FormatStrFormatter, LogLocator, NullFormatter

from nnslim.reports import markup
from nnslim.reports.figures import render_png
from nnslim.reports.pareto_points import ParetoFront, ParetoPoint
from nnslim.reports.wording import format_drop

CSV_FILE_NAME = "pareto.csv"
CSV_COLUMNS = ("params", "file_bytes", "score", "loss", "latency_ms", "speedup")
MAX_PLOTTED_DROP_RATIO = 5  # a worse int8 baseline, relative to the candidates, would flatten their curve
MARKED_RECALL_DROP = 2.0  # percentage points
_format_bytes = EngFormatter(unit="B", places=1)


def render_report(front: ParetoFront) -> dict[str, bytes]:
    """Return the contents of the table and of the page, by file name."""
    rows = (
        [_get_file_name(point), Path(point.recipe or "").name, *(getattr(point, column) for column in CSV_COLUMNS)]
        for point in front.candidates
    )
    texts = {
        CSV_FILE_NAME: markup.format_csv(["output", "recipe", *CSV_COLUMNS], rows),
        markup.REPORT_FILE_NAME: _format_page(front),
    }
    return {name: text.encode(errors="backslashreplace") for name, text in texts.items()}


def _get_file_name(point: ParetoPoint) -> str:
    return Path(point.output).name if point.output else point.name


def _format_page(front: ParetoFront) -> str:
    samples = f" on {front.sample_count:,} validation samples" if front.sample_count else ""
    summary = (
        f"Each file was reloaded and scored{samples}, and has its recipe beside it. The same data selected these "
        "models, so confirm your choice on other data with nnslim eval. "
        f"Latency is for {front.timing_conditions}. {front.int8_note}"
    )
    sections = [
        markup.format_element("p", summary),
        _format_summary_table(front),
        markup.format_image(f"{front.metric} by latency", render_png(partial(_plot_by_latency, front))),
        markup.format_image(f"{front.metric} by file size", render_png(partial(_plot_by_size, front))),
        _format_layer_section(front),
        _format_class_section(front),
    ]
    return markup.format_page(f"Pareto front of {Path(front.model).name}", sections)


def _format_summary_table(front: ParetoFront) -> str:
    rows = (
        (
            _get_file_name(point),
            f"{point.params:,}",
            _format_bytes(point.file_bytes),
            f"{point.latency_ms:.3g}",
            f"{point.speedup:.2f}×",
            f"{point.score:.4f}",
            "" if point is front.original else format_drop(point.loss),
        )
        for point in (*front.baselines, *reversed(front.candidates))
    )
    return markup.format_table(("model", "parameters", "file size", "ms", "speed-up", front.metric, "change"), rows)


def _format_layer_section(front: ParetoFront) -> str:
    candidates = list(reversed(front.candidates))
    original_settings = {
        name: before for point in front.candidates for name, (before, _) in point.layer_settings.items()
    }
    rows: list[markup.Row] = [
        [name, f"{before:,}", *(_format_layer_cell(point, name, before) for point in candidates)]
        for name, before in original_settings.items()
    ]
    rows += [
        [
            f"block {name}",
            "kept",
            *(markup.Cell("removed" if name in point.removed_blocks else "kept") for point in candidates),
        ]
        for name in dict.fromkeys(name for point in front.candidates for name in point.removed_blocks)
        if name not in original_settings
    ]
    return (
        markup.format_element("h2", "Layers")
        + markup.format_element("p", "The width, rank or bit count of each layer that a model changes.")
        + markup.format_table(["layer", "original", *(point.name for point in candidates)], rows)
    )


def _format_layer_cell(point: ParetoPoint, name: str, original_setting: int) -> markup.Cell:
    layer_names = {name, name.rpartition(".")[0]}  # a rank or a bit count is named LAYER.SUFFIX
    if any(layer_names.intersection(layers) for layers in point.removed_blocks.values()):
        return markup.Cell("removed")
    _, setting = point.layer_settings.get(name, (original_setting, original_setting))
    if setting == original_setting:
        return markup.Cell("unchanged")
    return markup.Cell(f"{setting:,}" if setting else "removed", note=f"{setting / original_setting:.0%} kept")


def _format_class_section(front: ParetoFront) -> str:
    original_recalls = front.original.recalls
    if not original_recalls:
        return ""
    points = [*front.baselines[1:], *reversed(front.candidates)]

    def compute_drop(point: ParetoPoint, class_name: str) -> float:
        return 100 * (original_recalls[class_name] - point.recalls[class_name])

    def format_cell(point: ParetoPoint, class_name: str) -> markup.Cell:
        drop = compute_drop(point, class_name)
        note = format_drop(drop).replace(" points", "") if drop else ""
        return markup.Cell(f"{point.recalls[class_name]:.3f}", note=note, is_marked=drop >= MARKED_RECALL_DROP)

    class_names = sorted(
        original_recalls, key=lambda name: -max((compute_drop(point, name) for point in front.candidates), default=0)
    )
    rows: list[markup.Row] = [
        [name, f"{original_recalls[name]:.3f}", *(format_cell(point, name) for point in points)] for name in class_names
    ]
    description = (
        "The recall of each class and its change in points, the most affected class first. "
        f"A drop of {MARKED_RECALL_DROP:g} points or more is shaded; in a small class, that can be one sample."
    )
    return (
        markup.format_element("h2", "Classes")
        + markup.format_element("p", description)
        + markup.format_table(["class", "original", *(point.name for point in points)], rows)
    )


def _plot_by_latency(front: ParetoFront, axes: Axes) -> None:
    _plot_scores(front, axes, lambda point: point.latency_ms)
    axes.set_xlabel("latency, ms")
    axes.xaxis.set_major_formatter(FormatStrFormatter("%g"))


def _plot_by_size(front: ParetoFront, axes: Axes) -> None:
    _plot_scores(front, axes, lambda point: point.file_bytes)
    axes.set_xlabel("file size")
    axes.xaxis.set_major_formatter(EngFormatter(unit="B"))


def _plot_scores(front: ParetoFront, axes: Axes, get_x_value: Callable[[ParetoPoint], float]) -> None:
    candidates = sorted(front.candidates, key=get_x_value)
    x_values = [get_x_value(point) for point in candidates]
    axes.plot(x_values, [point.score for point in candidates], "o-", color="#0072b2", label="candidates")
    for point, x_value in zip(candidates, x_values, strict=True):
        axes.annotate(point.name, (x_value, point.score), (5, -12), textcoords="offset points", fontsize=8)
    axes.axhline(front.original.score, color="grey", linewidth=1, linestyle=":")
    axes.plot(get_x_value(front.original), front.original.score, "s", color="black", label="original")
    if int8 := front.int8:
        if int8.loss <= MAX_PLOTTED_DROP_RATIO * max([1, *(point.loss for point in candidates)]):
            axes.plot(get_x_value(int8), int8.score, "D", color="#d55e00", label=int8.name)
        else:
            axes.plot([], [], "D", color="#d55e00", label=f"{int8.name}: {int8.score:.4f},\noff the scale")
    axes.set_xscale("log")
    axes.margins(0.1)
    low, high = axes.get_xlim()
    axes.xaxis.set_major_locator(LogLocator(subs=(1, 2, 5) if high / low < 300 else (1,)))
    axes.xaxis.set_minor_formatter(NullFormatter())
    axes.ticklabel_format(axis="y", useOffset=False)
    axes.set_ylabel(front.metric, parse_math=False)
