"""Write the CSV table, the plots and the self-contained HTML page of a sweep."""

from collections.abc import Sequence
from pathlib import Path

from nnslim.reports import markup
from nnslim.reports.points import SweepMeasurements, SweepPoint, format_arm_title
from nnslim.reports.sweep_plots import render_plots
from nnslim.utils.files import stage_output

CSV_COLUMNS = ("arm", "cut", "params", "latency_ms", "speedup", "score", "score_min", "score_max")


def write_report(sweep: SweepMeasurements, output_directory: Path) -> list[Path]:
    """Write the table, the plots and the page into `output_directory`, and return their paths."""
    images = render_plots(sweep)
    rows = ([*(getattr(point, column) for column in CSV_COLUMNS), len(point.scores)] for point in sweep.points)
    contents = {
        "sweep.csv": markup.format_csv([*CSV_COLUMNS, "seeds"], rows).encode(),
        **images,
        markup.REPORT_FILE_NAME: _format_page(sweep, images).encode(errors="backslashreplace"),
    }
    with stage_output(output_directory / markup.REPORT_FILE_NAME) as staged_path:
        for name, content in contents.items():
            staged_path.with_name(name).write_bytes(content)
    return [output_directory / name for name in contents]


def _format_page(sweep: SweepMeasurements, images: dict[str, bytes]) -> str:
    seed_count = len(sweep.points[0].scores)
    if seed_count > 1:
        seed_note = f"Scores are means of {seed_count} seeds, with their range."
    else:
        seed_note = "Scores are from one seed."
    summary = (
        f"The original has {sweep.original_params:,} parameters and {sweep.metric} {sweep.original_score:.4f}. "
        f"{seed_note} Latency is at batch {sweep.batch}. "
        "The plots omit scores far below the rest; the table has them all."
    )
    curves = sweep.group_points_by_arm()
    headings = ["units removed", "parameters", "ms", "speed-up", *map(format_arm_title, curves)]
    rows = map(_format_row, zip(*curves.values(), strict=True))
    sections = [
        markup.format_element("p", summary),
        *(markup.format_image(name.removesuffix(".png").replace("_", " "), png) for name, png in images.items()),
        markup.format_table(headings, rows, has_row_names=False),
    ]
    return markup.format_page(f"Sweep of {sweep.model}", sections)


def _format_row(points: Sequence[SweepPoint]) -> list[str | markup.Cell]:
    """Format the points of all arms at one pruning ratio."""
    first = points[0]
    sizes = [f"{first.cut:.0%}", f"{first.params:,}", f"{first.latency_ms:.3g}", f"{first.speedup:.2f}×"]
    return [*sizes, *map(_format_score, points)]


def _format_score(point: SweepPoint) -> markup.Cell:
    score_range = f"{point.score_min:.4f}–{point.score_max:.4f}" if len(point.scores) > 1 else ""
    return markup.Cell(f"{point.score:.4f}", note=score_range)
