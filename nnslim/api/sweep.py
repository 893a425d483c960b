"""`sweep`: measures score, size and latency over a range of pruning ratios."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from nnslim.api.keywords import public_api
from nnslim.api.session import open_session
from nnslim.benchmark.comparison import LatencyBenchmark
from nnslim.config.options import PruneOptions, SweepOptions
from nnslim.config.parsing import parse_list, parse_ratio
from nnslim.errors import NnslimError, UsageError, format_names
from nnslim.export.sweep_record import SweepRecord, compute_sweep_identity
from nnslim.export.writer import compute_size_changes
from nnslim.model import load_model
from nnslim.pipeline.builder import CandidateBuilder
from nnslim.pipeline.finetune import FineTuner
from nnslim.reports.points import SweepMeasurements
from nnslim.transforms.base import Candidate, CompressionContext, CompressionPlan
from nnslim.transforms.layer_index import LayerIndex
from nnslim.transforms.saving import evaluate_candidate, save_temporary_model
from nnslim.transforms.search_space import build_search_space
from nnslim.utils.progress import log_info, track_progress

ARMS = ("repair", "tune", "A1", "A2")
DEFAULT_RATIOS = tuple(step / 20 for step in range(1, 20))
TIMING_RUNS = 3


@dataclass
class Sweep(SweepMeasurements):
    """The result of `sweep`: the measurements, and the directory and files of the report."""

    output: str = ""
    files: Sequence[str] = ()


@public_api(SweepOptions)
def sweep(model: Any, options: SweepOptions) -> Sweep:
    """Try a range of pruning ratios and write a table, plots and a report to a directory. Run it again to resume."""
    ratios = sorted({parse_ratio(text, "--cuts") for text in parse_list(options.cuts)}) or DEFAULT_RATIOS
    common_keywords = {
        name: value for name, value in options.get_non_default_values().items() if name in PruneOptions.model_fields
    }
    base_options = PruneOptions.from_keywords(common_keywords | {"pct": ratios[0], "epochs": None})
    arms = _build_arm_options(base_options, options)
    seeds = range(options.seed, options.seed + options.repeat)
    with open_session(load_model(model, options), options) as session:
        context = session.context
        handler = context.model.handler
        evaluator = context.evaluator
        if evaluator is None:
            raise UsageError("A sweep needs data to score on. Pass --data, and --target for its labels.")
        plans = _build_plans(LayerIndex(context), base_options, ratios)
        identity = compute_sweep_identity(handler, session.dataset, evaluator, options)
        record = SweepRecord.open(handler, options.output, identity)
        try:
            benchmark = session.create_benchmark(options.batch, options.threads)
            for seed in track_progress(seeds, "Seeds"):  # every seed uses the validation split of the first
                _run_seed(replace(context, seed=seed), record=record, plans=plans, arms=arms, benchmark=benchmark)
        except KeyboardInterrupt:
            raise KeyboardInterrupt(f"Finished trials are in {record.directory}; the same command resumes.") from None
        first_size = record.entries[f"{next(iter(plans))} size"]
        result = Sweep(
            model=handler.name,
            metric=evaluator.metric_name,
            original_score=evaluator.original_score,
            original_params=int(first_size["original"]),
            batch=int(first_size["batch"]),
            points=[point for ratio in plans for point in record.iterate_points(ratio, arms, seeds)],
            output=str(record.directory),
        )
    from nnslim.reports.sweep_report import write_report

    result.files = [str(path) for path in write_report(result, record.directory)]
    return result


def _build_arm_options(base_options: PruneOptions, options: SweepOptions) -> dict[str, PruneOptions]:
    """Return the options of each run. `tune` has one run per epoch count; A2 is one run, scored after each epoch."""
    arms_by_lowercase_name = {arm.lower(): arm for arm in ARMS}
    names = parse_list(options.arms)
    if unknown := [name for name in names if name.lower() not in arms_by_lowercase_name]:
        raise UsageError(f'There is no arm "{unknown[0]}". Choose from {format_names(ARMS)}.')
    default_arms = {"repair", "tune"} if options.epochs else {"repair"}
    selected_arms = {arms_by_lowercase_name[name.lower()] for name in names} or default_arms
    max_epochs = options.epochs or 3
    magnitude_pruning = {"method": "l2", "repair": False, "distill": False}
    overrides: dict[str, dict[str, Any]] = {
        "repair": {"epochs": 0},
        **{f"tune {epochs}": {"epochs": epochs} for epochs in range(1, max_epochs + 1)},
        "A1": {**magnitude_pruning, "retrain": True, "epochs": options.retrain_epochs},
        f"A2 {max_epochs}": {**magnitude_pruning, "epochs": max_epochs},
    }
    return {
        name: base_options.model_copy(update=values)
        for name, values in overrides.items()
        if name.split()[0] in selected_arms
    }


def _build_plans(
    layer_index: LayerIndex, base_options: PruneOptions, ratios: Sequence[float]
) -> dict[float, CompressionPlan]:
    """Return the plan for each of `ratios`, skipping those that remove no unit or all units of a layer."""
    plans: dict[float, CompressionPlan] = {}
    errors = []
    for ratio in ratios:
        try:
            plans[ratio] = build_search_space(layer_index, base_options.model_copy(update={"pct": ratio})).fixed
        except NnslimError as error:
            errors.append(error)
    if not plans:
        raise errors[0]
    if errors:
        skipped = format_names(f"{ratio:.0%}" for ratio in ratios if ratio not in plans)
        log_info(f"Skipping {skipped}: {errors[0]}")
    return plans


def _run_seed(
    context: CompressionContext,
    *,
    record: SweepRecord,
    plans: dict[float, CompressionPlan],
    arms: dict[str, PruneOptions],
    benchmark: LatencyBenchmark,
) -> None:
    """Run each pair of plan and arm that `record` lacks for `context.seed`, and add the results to it."""
    dimensions = list(dict.fromkeys(dimension for plan in plans.values() for dimension in plan))
    builder_cache: dict[object, CandidateBuilder] = {}
    tuners = {arm: FineTuner(context, options, dimensions, builder_cache) for arm, options in arms.items()}
    for ratio, arm in track_progress(list(itertools.product(plans, tuners)), "Trials"):
        key = f"{ratio} {arm} {context.seed}"
        if key in record.entries:
            continue
        results = list(_iterate_arm_results(arm, tuners[arm], plans[ratio]))
        size_key = f"{ratio} size"
        if size_key not in record.entries:
            record.entries[size_key] = _measure_size_and_latency(context, results[0][1], benchmark)
        scores = {label: evaluate_candidate(candidate, context).score.after for label, candidate in results}
        record.add_entry(key, scores)


def _iterate_arm_results(arm: str, tuner: FineTuner, plan: CompressionPlan) -> Iterator[tuple[str, Candidate]]:
    if arm.startswith("A2"):
        for candidate in tuner.iterate_checkpoints(plan):
            yield f"A2 {candidate.epoch}", candidate
    else:
        yield arm, tuner.run_plan(plan)


def _measure_size_and_latency(
    context: CompressionContext, candidate: Candidate, benchmark: LatencyBenchmark
) -> dict[str, float]:
    with save_temporary_model(candidate, context) as handler:
        latency = benchmark.compare_with_original(handler, TIMING_RUNS)[1]
    parameter_change = compute_size_changes(context.model, candidate)[0]
    return {
        "original": parameter_change.before,
        "params": parameter_change.after,
        "ms": latency.mean_ms,
        "speedup": latency.speedup.value,
        "batch": latency.batch,
    }
