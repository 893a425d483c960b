"""The `nnslim eval` command, and the score reports that other commands share."""

from typing import TYPE_CHECKING

from nnslim.cli.command import Command
from nnslim.cli.output import print_line, print_table
from nnslim.config.options import EvalOptions
from nnslim.errors import format_names
from nnslim.reports.wording import format_drop, format_drop_interval

if TYPE_CHECKING:
    from nnslim.api.evaluate import Evaluation, ModelScore
    from nnslim.config.requirements import Check
    from nnslim.evaluation.output import OutputScore, Score


def show_result(result: "Evaluation") -> None:
    """Print a table of scores, then the details for each model."""
    _show_score_table(result.results)
    for index, score in enumerate(result.results):
        if index or score.rare_class or len(score.outputs) > 1:
            print_line()
            print_line(score.model, "bold")
            show_details(score, show_comparison=index > 0)
            show_outputs(score.outputs, score.loss)
    show_checks(result.requirements)


def _show_score_table(scores: "list[ModelScore]") -> None:
    """Print one row for each model. A column that would be empty or repeat another is left out."""
    columns = {
        "model": [score.model for score in scores],
        scores[0].metric: [f"{score.score:.4f}" for score in scores],
        "change": [format_drop(score.loss) for score in scores],
    }
    worst_drops = [format_drop(max(output.loss for output in score.outputs)) for score in scores]
    if worst_drops != columns["change"]:
        columns["worst change"] = worst_drops
    if scores[0].rmse is not None:
        columns["RMSE"] = [f"{score.rmse:.4g}" for score in scores]
    if any(score.agreement not in (None, score.score) for score in scores):
        columns.setdefault("agreement", [f"{score.agreement:.4f}" for score in scores])
    print_table(list(columns), zip(*columns.values(), strict=True))


def show_outputs(outputs: "list[OutputScore]", reported_drop: float) -> None:
    """Print a table of `outputs`, unless there is only one and its drop does not exceed `reported_drop`."""
    if len(outputs) > 1 or outputs[0].loss > reported_drop + 0.005:
        rows = (
            (score.name, score.task, score.metric, f"{score.before:.4f}", f"{score.after:.4f}", format_drop(score.loss))
            for score in outputs
        )
        print_table(("output", "task", "metric", "before", "after", "worst change"), rows, left_aligned_count=3)


def show_checks(checks: "list[Check]") -> None:
    """Print whether each `--require` condition was met."""
    for check in checks:
        status, style = ("Met", "") if check.passed else ("Missed", "bold red")
        print_line(f"{status} {check.requirement}: {check.value:,.6g}", style)


def show_details(score: "Score | ModelScore", show_comparison: bool = True) -> None:
    """Print per-class recall if a class is rare and, with `show_comparison`, the differences from the baseline."""
    if show_comparison and score.loss_interval:
        interval = format_drop_interval(*score.loss_interval)
        print_line(f"On {score.rows:,} samples: {format_drop(score.loss)} (95% interval: {interval}).")
    if (rmse_before := getattr(score, "rmse_before", None)) is not None:  # `eval` has a column instead
        reference = "" if rmse_before else " against the original's outputs"
        print_line(f"RMSE{reference}: {rmse_before:.4g} before, {getattr(score, 'rmse_after', 0):.4g} after.")
    if show_comparison and score.max_error is not None:
        print_line(f"Output error: p99 {score.p99_error:.3g}, maximum {score.max_error:.3g}.")
    if show_comparison and score.neighbour_overlap is not None:
        print_line(
            f"Of each sample's 10 nearest neighbours, {score.neighbour_overlap:.0%} are unchanged. "
            "Stored vectors came from the original: embed them again with this model."
        )
    if show_comparison and score.detection_counts:
        print_line("Confident detections: {:,} before, {:,} after.".format(*score.detection_counts))
    if score.recall and score.rare_class:
        sorted_recalls = sorted(score.recall.items(), key=lambda item: item[1])
        recalls = format_names(f"{name}: {recall:.3f}" for name, recall in sorted_recalls)
        print_line(f"Recall for each class, lowest first: {recalls}.")


COMMAND = Command(
    name="eval",
    function_name="evaluate",
    options=EvalOptions,
    help="Score models on data, and compare each with the first.",
    example="nnslim eval model.onnx model.slim.onnx --data test.csv --target label",
    show_result=show_result,
    accepts_multiple_models=True,
)
