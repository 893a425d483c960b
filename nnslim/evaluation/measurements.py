"""Summarize the drops of a model as the scores of a report and the quantities of `--require`."""

from collections.abc import Sequence

import numpy as np

from nnslim.config.requirements import Measurements
from nnslim.evaluation.bootstrap import MetricDrop
from nnslim.evaluation.output import OutputEvaluator, OutputScore, Score


def create_score(output: OutputEvaluator, items: np.ndarray, drop: MetricDrop, detailed: bool) -> Score:
    """Return the score of `items`, whose drop in the reported metric of `output` is `drop`."""
    bootstrap = drop.bootstrap
    errors = output.task.compute_absolute_errors(output.reference, items)
    details = output.task.compute_details(output.reference, items, bootstrap.target, include_expensive=detailed)
    return Score(
        metric=bootstrap.metric.name,
        before=bootstrap.before,
        after=drop.after,
        loss=drop.points,
        loss_interval=drop.compute_interval() if detailed else None,
        rows=output.sample_count,
        agreement=output.agreement.measure_drop(items).after if output.agreement else None,
        max_error=None if errors is None else float(errors.max()),
        p99_error=None if errors is None else float(np.quantile(errors, 0.99)),
        rmse_before=_compute_rmse(output.reference, output.regression_target),
        rmse_after=_compute_rmse(items, output.regression_target),
        **vars(details),
    )


def _compute_rmse(items: np.ndarray, target: np.ndarray | None) -> float | None:
    return None if target is None else float(np.sqrt(np.square(np.subtract(items, target, dtype=np.float64)).mean()))


def create_output_score(name: str, task_name: str, score: Score, drop: float) -> OutputScore:
    """Return the summary of the output `name`, whose worst column loses `drop` points."""
    return OutputScore(
        name=name, task=task_name, metric=score.metric, loss=drop, before=score.before, after=score.after
    )


def collect_measurements(
    scores: Sequence[Score], alternative_scores: Sequence[Score], output_scores: Sequence[OutputScore]
) -> Measurements:
    """Return each quantity at its worst over the outputs and their plausible tasks."""

    def collect_values(field_name: str) -> list[float]:
        return [value for score in (*scores, *alternative_scores) if (value := getattr(score, field_name)) is not None]

    recalls = [recall for score in scores for recall in (score.recall or {}).values()]
    agreement = min(collect_values("agreement"), default=None)
    is_agreement = scores[0].after == scores[0].agreement and scores[0].before == 1  # there are no labels
    return {
        "loss": max(output.loss for output in output_scores),
        "score": min(scores[0].after, output_scores[0].after) if is_agreement else scores[0].after,
        "rmse": scores[0].rmse_after,
        scores[0].metric: scores[0].after,
        "agreement": agreement,
        "recall": min(recalls, default=None),
        "max-error": max(collect_values("max_error"), default=None),
        "p99-error": max(collect_values("p99_error"), default=None),
    }
