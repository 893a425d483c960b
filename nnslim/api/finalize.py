"""The last step of a command that writes a model: verify, export, reload, evaluate, time, and check the limits."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from nnslim.benchmark.comparison import Latency, LatencyBenchmark
from nnslim.config.compute_budget import get_compute_budget
from nnslim.config.requirements import Check, Requirement
from nnslim.errors import NnslimError
from nnslim.evaluation.evaluator import EvaluationResult
from nnslim.evaluation.other_text import OtherTextCheck, TextAgreement
from nnslim.evaluation.tolerance import AccuracyTolerance
from nnslim.export.destination import claim_recipe_path, record_written_output
from nnslim.export.writer import (
    Change,
    OutputRejectedError,
    StagedOutput,
    compute_size_changes,
    count_file_bytes,
    stage_verified_output,
)
from nnslim.search.constraints import Constraints
from nnslim.transforms.base import Candidate, CompressionContext
from nnslim.transforms.registry import get_export_transform
from nnslim.transforms.verification import find_pruning_error

MAX_SLOWDOWN = 1.05
MIN_BENCHMARK_REPEAT, MAX_BENCHMARK_REPEAT = 4, 10
MAX_RELOADED_WEIGHTS = 1e8  # over all runs of the benchmark, each of which loads the model again


@dataclass(frozen=True, kw_only=True)
class FinalCheckConfig:
    constraints: Constraints  # a candidate outside the tolerance is rejected
    requirements: Sequence[Requirement] = ()  # a miss is reported, and nothing is written
    loss_tolerance: AccuracyTolerance | None = None  # if given, `loss` requirements apply to its confidence bound
    other_text_check: OtherTextCheck | None = None
    benchmark: LatencyBenchmark | None = None
    benchmark_repeat: int = MAX_BENCHMARK_REPEAT
    min_speedup: float | None = None
    rejects_slowdown: bool = False
    find_error: Callable[["FinalResult"], str | None] = lambda _: None  # a further reason for rejection
    format_recipe: Callable[[], str] | None = None
    always_writes_recipe: bool = True  # if False, a recipe is written only to replace that of an overwritten model
    is_trained: bool = False  # a trained result is never overwritten by default


@dataclass(frozen=True, kw_only=True)
class FinalResult:
    """The figures of the file as reloaded."""

    params: Change
    multiply_adds: Change
    file_bytes: int
    evaluation: EvaluationResult | None
    latency: list[Latency] | None  # of the original and of the result
    checks: list[Check]
    module: Any  # the `torch.nn.Module`, if the format has one
    text_agreement: TextAgreement | None = None
    output: str | None = None  # None if nothing was written
    recipe: str | None = None
    usage_notes: Sequence[str] = ()

    @property
    def passed(self) -> bool:
        return all(check.passed for check in self.checks)


@dataclass(frozen=True)
class Rejection:
    """Why a candidate was not written. Another candidate may pass."""

    reason: str
    is_slowdown: bool = False  # if True, every candidate with the same kinds of change would fail too


def select_benchmark_repeat(weight_count: int) -> int:
    """Return the number of runs in the final benchmark of a model with `weight_count` weights."""
    affordable_repeat = int(get_compute_budget().scale_work(MAX_RELOADED_WEIGHTS) / max(weight_count, 1))
    return min(max(affordable_repeat, MIN_BENCHMARK_REPEAT), MAX_BENCHMARK_REPEAT)


def finalize_candidate(
    candidate: Candidate, context: CompressionContext, path: Path | None, config: FinalCheckConfig
) -> FinalResult | Rejection:
    """Write `candidate` to `path` if its exported file passes every check. With no `path`, only check it."""
    model = context.model
    if candidate.mask.kept_units or candidate.network is not model.network:
        reason = find_pruning_error(model.network, candidate.mask, model.verification_feed, context.export_format)
        if reason:
            raise NnslimError(f"Nothing was written: {reason}. Try other layers or another amount.")
    recipe_path = None
    if path and config.format_recipe:
        recipe_path = claim_recipe_path(path, is_required=config.always_writes_recipe)
    with suppress(OutputRejectedError), stage_verified_output(candidate, context, path) as staged:
        outcome = _measure_staged_output(candidate, context, staged, config)
        if isinstance(outcome, Rejection) or not outcome.passed:
            raise OutputRejectedError
        if recipe_path and config.format_recipe:
            staged.path.with_name(recipe_path.name).write_text(config.format_recipe(), encoding="utf-8")
        usage_notes = list(staged.handler.get_usage_notes(path)) if path else []
    if isinstance(outcome, Rejection) or not outcome.passed or path is None:
        return outcome
    record_written_output(path, config.is_trained)
    if recipe_path:
        record_written_output(recipe_path, config.is_trained, model_name=path.name)
    return replace(outcome, output=str(path), recipe=str(recipe_path) if recipe_path else None, usage_notes=usage_notes)


def _measure_staged_output(
    candidate: Candidate, context: CompressionContext, staged: StagedOutput, config: FinalCheckConfig
) -> FinalResult | Rejection:
    params, multiply_adds = compute_size_changes(context.model, candidate, staged.folded_parameter_count)
    measurements: dict[str, float | None] = {"params": params.after}
    evaluation = latency = None
    if context.evaluator:
        tolerance = config.constraints.tolerance or config.loss_tolerance
        files = staged.handler.files if get_export_transform(candidate.plan) else ()  # a search has scored such files
        evaluation = context.evaluator.evaluate_model(staged.predictor, tolerance, detailed=True, files=files)
        if not config.constraints.is_within_tolerance(evaluation.drop_upper_bound):
            return Rejection(
                f"In its own runtime the result counts as {evaluation.drop_upper_bound:.2f} points in "
                f"{evaluation.worst_metric}, over the budget. Try a smaller one."
            )
        measurements |= evaluation.measurements
    if config.benchmark:
        latency = config.benchmark.compare_with_original(staged.handler, config.benchmark_repeat)
        if rejection := _check_latency(latency[1], config):
            return rejection
        measurements |= {"speedup": latency[1].speedup.value, "latency": latency[1].mean_ms}

    def check_requirement(requirement: Requirement) -> Check:
        limit = config.loss_tolerance.max_drop if config.loss_tolerance else None
        if evaluation and requirement.quantity == "loss" and requirement.limit == limit:
            return requirement.check_measurements({"loss": evaluation.drop_upper_bound})
        return requirement.check_measurements(measurements)

    result = FinalResult(
        params=params,
        multiply_adds=multiply_adds,
        file_bytes=count_file_bytes(staged.handler),
        evaluation=evaluation,
        latency=latency,
        checks=[check_requirement(requirement) for requirement in config.requirements],
        module=getattr(staged.handler, "original", None),
        text_agreement=config.other_text_check.measure_agreement(staged.predictor) if config.other_text_check else None,
    )
    reason = config.find_error(result) if result.passed else None
    return Rejection(reason) if reason else result


def _check_latency(latency: Latency, config: FinalCheckConfig) -> Rejection | None:
    speedup = latency.speedup
    if config.rejects_slowdown and (speedup.high or 1) < 1 / MAX_SLOWDOWN:
        return Rejection(
            f"The result is smaller but slower ({speedup.value:.2f}x), so it was not written. "
            "Allow more loss, or take it with --goal bytes.",
            is_slowdown=True,
        )
    if config.min_speedup and speedup.value < config.min_speedup:
        return Rejection(
            f"The final benchmark gave {speedup.value:.2f}x, short of {config.min_speedup:g}x. "
            "Run it again on a quiet machine, or ask for less."
        )
    return None
