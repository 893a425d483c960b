"""Checks that let `analyze` suggest only commands that will succeed."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from nnslim.config.compute_budget import get_compute_budget
from nnslim.config.options import DEFAULT_CONFIDENCE
from nnslim.config.parsing import PruningAmount
from nnslim.errors import NnslimError, RunError
from nnslim.evaluation.data_checks import require_class_coverage
from nnslim.evaluation.evaluator import Evaluator
from nnslim.model import TracedModel
from nnslim.transforms.base import CompressionContext, CompressionPlan
from nnslim.transforms.layer_index import LayerInfo
from nnslim.transforms.search_space import create_plan
from nnslim.utils.progress import report_stage

DATA_FREE_RATIOS = (0.5, 0.3)
MILD_RATIOS = (0.1, 0.25, 0.5)
MAX_MARGIN_FRACTION = 0.3  # of the tolerance, for the confidence margin that even an unchanged model has
MAX_TRAINABLE_MACS = 5e8  # per sample; up to this, two minutes of training are useful
# Limits that keep a data-free estimate to seconds. With fewer samples than `prune` uses, it is conservative.
MAX_ESTIMATE_MACS = 4e9
MIN_SAMPLE_COUNT = 256
MAX_SAMPLE_COUNT = 2000  # too few for distillation, which would double the time


@dataclass(frozen=True)
class SafePruningRatio:
    """A pruning ratio whose estimated metric drop is small."""

    ratio: float
    estimated_loss: float  # in percentage points


def can_bound_drop(evaluator: Evaluator, max_drop: float, sample_count: int) -> bool:
    """Return whether `sample_count` samples like those of `evaluator` can bound the drop well below `max_drop`."""
    try:
        evaluator.require_all_outputs_evaluated()
        require_class_coverage(evaluator)
    except NnslimError:
        return False
    outputs = [output for output in evaluator.checked_outputs if not output.is_derived]
    margins = (
        output.bootstraps[0].compute_min_bound(DEFAULT_CONFIDENCE) * output.sample_count / max(sample_count, 1)
        for output in outputs
    )
    rejects_constant_predictor = bool(evaluator.custom_metric) or any(
        output.bootstraps[0].compute_constant_drop() > max_drop for output in outputs
    )
    return rejects_constant_predictor and max(margins, default=0) <= MAX_MARGIN_FRACTION * max_drop


def can_train_in_minutes(model: TracedModel) -> bool:
    """Return whether `model` is small enough for two minutes of training to be useful."""
    return model.macs_per_sample <= get_compute_budget().scale_speed(MAX_TRAINABLE_MACS)


def should_recommend_training(context: CompressionContext) -> bool:
    """Return whether the model is differentiable, has data, and is small enough to train in minutes."""
    if context.calibration_samples is None or not can_train_in_minutes(context.model) or not context.outputs:
        return False
    output_names = [output.output_spec.value_name for output in context.outputs]
    try:
        context.model.network.to_differentiable(output_names, "cpu", False)
    except NnslimError:
        return False
    return True


def find_smallest_ratio(context: CompressionContext, entries: Sequence[LayerInfo]) -> float | None:
    """Return the smallest mild ratio that gives a valid plan for `entries`, or None if none does.

    The first of `MILD_RATIOS` is only for channels (the aligned widths), which are less redundant than neurons.
    """
    has_channels = any(entry.rules.alignment > 1 for entry in entries)
    ratios = MILD_RATIOS if has_channels else MILD_RATIOS[1:]
    return next((ratio for ratio in ratios if _try_create_plan(context, entries, ratio)), None)


def _try_create_plan(context: CompressionContext, entries: Sequence[LayerInfo], ratio: float) -> CompressionPlan:
    """Return the plan for `ratio`, which is empty if it would remove all units of a layer, or none of any."""
    try:
        allowed_widths = context.export_format.get_allowed_widths(context.model.network.structure)
        return create_plan([(entry, PruningAmount(ratio)) for entry in entries], 1, allowed_widths)
    except NnslimError:
        return {}


def find_safe_ratio(context: CompressionContext, entries: Sequence[LayerInfo]) -> SafePruningRatio | None:
    """Return the largest ratio with a small estimated drop on synthetic samples.

    Returns None if there is no such ratio, or the model is too large for an estimate.
    """
    sample_count = int(get_compute_budget().scale_speed(MAX_ESTIMATE_MACS) / context.model.macs_per_sample)
    if not entries or sample_count < MIN_SAMPLE_COUNT:
        return None
    plans = {ratio: plan for ratio in DATA_FREE_RATIOS if (plan := _try_create_plan(context, entries, ratio))}
    if not plans:
        return None
    try:
        with report_stage("Estimating the metric drop"):
            return _find_largest_safe_ratio(context, entries, plans=plans, sample_count=sample_count)
    except RunError:  # the model fails on synthetic samples
        return None


def _find_largest_safe_ratio(
    context: CompressionContext,
    entries: Sequence[LayerInfo],
    *,
    plans: Mapping[float, CompressionPlan],
    sample_count: int,
) -> SafePruningRatio | None:
    # These import torch, which is slow and which a large model never needs here.
    from nnslim.pipeline.builder import CandidateBuilder
    from nnslim.pruning.config import PruningConfig
    from nnslim.pruning.drop_estimate import SMALL_DROP_THRESHOLD, estimate_metric_drop

    dimensions = list(dict.fromkeys(dimension for entry in entries for dimension in entry.dimensions))
    builder = CandidateBuilder(context, dimensions, PruningConfig(max_sample_count=min(sample_count, MAX_SAMPLE_COUNT)))
    for ratio, plan in plans.items():
        candidate = builder.build_candidate(plan)
        drop = estimate_metric_drop(context.model, candidate.network, candidate.mask, context.seed)
        if drop is not None and drop <= SMALL_DROP_THRESHOLD:
            return SafePruningRatio(ratio, drop)
    return None
