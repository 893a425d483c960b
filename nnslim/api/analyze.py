"""`analyze`: reports which layers can be pruned and what that would save, and suggests a command."""

import math
import shlex
from collections import Counter
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from nnslim.api.keywords import public_api
from nnslim.api.session import SessionConfig, open_session
from nnslim.config.compute_budget import get_compute_budget
from nnslim.config.options import AnalyzeOptions, DataOptions, ScoreOptions, format_flag_name
from nnslim.config.parsing import parse_list
from nnslim.data.splits import estimate_validation_count
from nnslim.errors import UsageError, format_names
from nnslim.evaluation.output import Score
from nnslim.formats.base import ModelGraph
from nnslim.formats.export_format import get_output_anchor
from nnslim.graph import counters
from nnslim.graph.dependency_graph import DependencyGraph
from nnslim.model import TracedModel, load_model
from nnslim.pruning.importance import MAGNITUDE_CRITERIA
from nnslim.search import recommendations
from nnslim.transforms.base import CompressionContext
from nnslim.transforms.layer_index import LayerIndex, LayerInfo
from nnslim.transforms.registry import get_selectable_kinds
from nnslim.transforms.width import LAYER_KINDS
from nnslim.utils.gc import defer_garbage_collection
from nnslim.utils.progress import report_stage, show_preview

SUGGESTED_MAX_DROP = 1  # percentage points
MAX_LOSS_ARGUMENTS = ("--max-loss", str(SUGGESTED_MAX_DROP))
TIME_ARGUMENTS = ("--time", "2m")
MIN_RELATIVE_REDUCTION = 0.25  # a suggested kind must save this fraction of what the best kind saves
MAX_ADVISED_DROP = 0.5  # percentage points
MAX_MEASURED_LAYERS = 12  # only the largest layers are measured, because each trial runs the full model
MAX_PASS_MACS = 1e11  # for one pass over the samples
MAX_TOTAL_MACS = 1.5e12  # for one trial of every measured layer
MIN_SAMPLE_COUNT = 16


@dataclass
class LayerReport:
    """The size, prunability and sensitivity of one layer."""

    name: str
    alias: str | None
    kind: str
    units: int
    prunable: bool
    reason: str | None
    caution: str | None  # set if pruning it changes the values of the kept units
    params: int
    params_share: float
    multiply_adds_share: float
    importance: tuple[float, float] | None  # 10th and 90th percentile of the units' norms, over the median
    shrinks_with: list[str]
    ranking: list[int] | None  # unit indices by descending importance, if `method` is set
    loss: dict[str, float] | None = None  # metric drop by ratio, when only this layer is pruned
    latency_share: float | None = None  # measured, including the operators up to the next layer


@dataclass(frozen=True)
class Advice:
    """The largest pruning ratio of one layer whose metric drop is at most `MAX_ADVISED_DROP`."""

    layer: str
    cut: float
    loss: float
    latency_saved: float  # `cut` times the latency fraction of the layers that shrink


@dataclass(frozen=True)
class Reach:
    """The fractions removed if every layer of one kind is pruned to its minimum width."""

    kind: str
    params_share: float
    multiply_adds_share: float


@dataclass
class Analysis:
    """The result of `analyze`."""

    model: str
    params: int
    multiply_adds: int  # of the weight matrices, for one sample
    layers: list[LayerReport]
    score: Score | None
    advice: list[Advice]  # by descending `latency_saved`
    inputs: dict[str, list[int]]  # the shapes for one sample, which the multiply-adds depend on
    outputs: dict[str, list[int]]
    reach: list[Reach]  # the largest reduction first
    other_kinds: dict[str, int]  # counts of factorizable layers and removable blocks
    needs_export: bool  # whether most of `reach` requires ONNX as the output format
    suggestion: str | None = None  # a runnable command; without data, only one with a small estimated drop
    estimated_loss: float | None = None  # of `suggestion`, in percentage points, on synthetic samples
    with_data: str | None = None  # without data: the command to run with data, where FILE is its path


@dataclass(frozen=True)
class _NextStep:
    suggestion: str | None = None
    estimated_loss: float | None = None
    with_data: str | None = None


@public_api(AnalyzeOptions)
def analyze(model: Any, options: AnalyzeOptions) -> Analysis:
    """Report each layer of a model; with data, also its metric drop at several pruning ratios and its latency."""
    method = options.method
    if method is not None and method not in MAGNITUDE_CRITERIA:
        raise UsageError(
            f'analyze ranks by the weights alone, not by "{method}". Choose from {format_names(MAGNITUDE_CRITERIA)}.'
        )
    config = SessionConfig(static_without_data=True, get_validation_limit=_get_sample_limit)
    with open_session(load_model(model, options), options, config) as session:
        analysis, layer_index = _analyze_layers(session.context, method)
        show_preview(analysis)  # without data, the suggestion needs a trial reconstruction, which takes seconds
        validation_count = estimate_validation_count(session.dataset, require_unseen=True)
        next_step = _suggest_next_step(layer_index, analysis, options, validation_count)
    return replace(analysis, **vars(next_step))


def _get_sample_limit(model: TracedModel) -> int:
    return max(MIN_SAMPLE_COUNT, int(get_compute_budget().scale_work(MAX_PASS_MACS) / model.macs_per_sample))


def _analyze_layers(context: CompressionContext, method: str | None) -> tuple[Analysis, LayerIndex]:
    """Return the analysis without a suggestion, and the layer index of the output format to suggest."""
    model = context.model
    network = model.network
    evaluator = context.evaluator
    with defer_garbage_collection(), report_stage("Verifying which layers can be pruned"):
        layer_index = LayerIndex(context)
        layer_index.verify_layers(layer_index.layers)
        total_params = counters.create_parameter_counter(network.structure).count_for_plan({})
        total_macs = counters.create_mac_counter(network.structure).count_for_plan({})
        reports = {
            entry: _create_layer_report(entry, network, total_params=total_params, total_macs=total_macs, method=method)
            for entry in layer_index.layers
        }
        selected_index = _select_layer_index(layer_index)
    reductions = _compute_max_reductions(selected_index)
    analysis = Analysis(
        model=model.handler.name,
        params=total_params,
        multiply_adds=total_macs // model.example_batch_size,
        layers=list(reports.values()),
        score=evaluator.evaluate_model(model.original).score if evaluator else None,
        advice=_measure_layers(context, reports) if evaluator and reports else [],
        inputs=model.input_shapes,
        outputs=_get_output_shapes(model),
        reach=reductions,
        other_kinds=_count_other_kinds(selected_index),
        needs_export=selected_index is not layer_index,
    )
    return analysis, selected_index


def _get_output_shapes(model: TracedModel) -> dict[str, list[int]]:
    traced_shapes = model.network.structure.shapes
    shapes = {}
    for name, spec in model.original.output_specs.items():
        batch_axis = None if spec.is_batch_aggregate else spec.batch_axis or 0
        shapes[name] = model.get_single_sample_shape(traced_shapes.get(spec.value_name, ()), batch_axis)
    return shapes


def _compute_max_reductions(layer_index: LayerIndex, verified: bool = True) -> list[Reach]:
    """Return the maximum reduction for each layer kind, largest first. Unless `verified`, it is an upper bound."""
    structure = layer_index.context.model.network.structure
    size_counters = counters.create_parameter_counter(structure), counters.create_mac_counter(structure)
    reductions = []
    for kind in LAYER_KINDS:
        if verified:
            entries = layer_index.select_hidden_layers([kind])
        else:
            entries = [entry for entry in layer_index.layers if entry.kind == kind]
        if plan := {group: group.min_width for entry in entries if not entry.inexact for group in entry.groups}:
            params_fraction, macs_fraction = (
                1 - counter.count_for_plan(plan) / max(counter.count_for_plan({}), 1) for counter in size_counters
            )
            reductions.append(Reach(kind, params_fraction, macs_fraction))
    return sorted(reductions, key=lambda reduction: -_sum_reductions([reduction]))


def _sum_reductions(reductions: list[Reach]) -> float:
    return sum(max(reduction.params_share, reduction.multiply_adds_share) for reduction in reductions)


def _select_layer_index(layer_index: LayerIndex) -> LayerIndex:
    """Return the index for ONNX output if that more than doubles the maximum reduction, and otherwise `layer_index`."""
    context = layer_index.context
    if context.export_format.stores_graph:
        return layer_index
    onnx_index = LayerIndex(replace(context, export_format=context.export_format.as_onnx()))
    threshold = 2 * _sum_reductions(_compute_max_reductions(layer_index))
    # Verification is slow, so the upper bound is checked first.
    if _sum_reductions(_compute_max_reductions(onnx_index, verified=False)) <= threshold:
        return layer_index
    return onnx_index if _sum_reductions(_compute_max_reductions(onnx_index)) > threshold else layer_index


def _count_other_kinds(layer_index: LayerIndex) -> dict[str, int]:
    """Count the dimensions that are not layers, by kind. One that is named after its kind counts as its size."""
    selectable_kinds = get_selectable_kinds()
    counts = Counter[str]()
    for entry in layer_index.entries.values():
        if entry.dimensions and not entry.uses and entry.kind in selectable_kinds:
            counts[entry.kind] += entry.units if entry.name == entry.kind else 1
    return dict(counts)


def _create_layer_report(
    entry: LayerInfo, network: ModelGraph, *, total_params: int, total_macs: int, method: str | None
) -> LayerReport:
    parameter_count = _count_layer_parameters(entry, network.structure)
    mac_count = sum(layer.position_count * math.prod(layer.shape) for layer in entry.uses)
    importance = ranking = None
    if entry.groups:
        criterion = MAGNITUDE_CRITERIA[method or "l2"]
        norms = np.sqrt(np.concatenate([criterion(group, network.read_tensor) for group in entry.groups]))
        low, median, high = np.quantile(norms, [0.1, 0.5, 0.9]).tolist()
        importance = (low / median, high / median) if median else None
        ranking = _rank_units(entry, norms) if method else None
    coupled_names = (layer.name for group in entry.groups for layer in (*group.producers, *group.consumers))
    return LayerReport(
        name=entry.name,
        alias=entry.alias,
        kind=entry.kind,
        units=entry.units,
        prunable=bool(entry.groups),
        reason=entry.reason,
        caution=entry.inexact,
        params=parameter_count,
        params_share=parameter_count / max(total_params, 1),
        multiply_adds_share=mac_count / max(total_macs, 1),
        importance=importance,
        shrinks_with=[name for name in dict.fromkeys(coupled_names) if name != entry.name],
        ranking=ranking,
    )


def _count_layer_parameters(entry: LayerInfo, structure: DependencyGraph) -> int:
    tensors = {view.tensor for layer in entry.uses for view in (layer.weight, layer.bias) if view}
    return sum(math.prod(structure.shapes[name]) for name in tensors)


def _rank_units(entry: LayerInfo, norms: np.ndarray) -> list[int]:
    """Return unit indices by descending `norms`: the head index for heads, and otherwise the first weight row."""
    units, first_rows = np.unique(entry.uses[0].row_units, return_index=True)
    prunable_units = np.concatenate([np.arange(group.start, group.start + group.size) for group in entry.groups])
    row_indices = first_rows[np.searchsorted(units, prunable_units)]
    indices = np.argsort(np.argsort(row_indices)) if entry.kind == "heads" else row_indices
    return indices[np.argsort(-norms, kind="stable")].tolist()


def _measure_layers(context: CompressionContext, reports: dict[LayerInfo, LayerReport]) -> list[Advice]:
    """Set `latency_share` and `loss` in `reports`, and return the advice that follows from them."""
    from nnslim.search import sensitivity

    sample_limit = _get_sample_limit(context.model)
    sample_sets = (context.calibration_samples, context.evaluator and context.evaluator.samples)
    sample_count = sum(min(sample_limit, len(samples)) for samples in sample_sets if samples)
    trial_macs = max(sample_count * context.model.macs_per_sample, 1)
    layer_count = int(np.clip(get_compute_budget().scale_work(MAX_TOTAL_MACS) / trial_macs, 1, MAX_MEASURED_LAYERS))
    # Of the layers that have the same groups, only the first is measured.
    distinct = {tuple(entry.groups): entry for entry in reversed(reports) if entry.groups and not entry.inexact}
    measured = sorted(distinct.values(), key=lambda entry: -reports[entry].params)[:layer_count]

    for entry, fraction in sensitivity.measure_latency_fractions(context.model, list(reports)).items():
        reports[entry].latency_share = fraction
    latency_fractions = {report.name: report.latency_share or 0 for report in reports.values()}
    advice = []
    for entry, drops in sensitivity.measure_metric_drops(context, measured, sample_limit).items():
        report = reports[entry]
        report.loss = {f"{ratio:.0%}": drop for ratio, drop in drops.items()}
        if max_ratio := max((ratio for ratio, drop in drops.items() if drop <= MAX_ADVISED_DROP), default=0):
            saved = max_ratio * sum(latency_fractions[name] for name in (report.name, *report.shrinks_with))
            advice.append(Advice(layer=report.name, cut=max_ratio, loss=drops[max_ratio], latency_saved=saved))
    return sorted(advice, key=lambda item: -item.latency_saved)


def _format_data_arguments(options: AnalyzeOptions) -> list[str]:
    """Return the command-line arguments that repeat the data and scoring options of `options`."""
    arguments = []
    for name, value in options.get_non_default_values().items():
        if name in DataOptions.model_fields | ScoreOptions.model_fields and isinstance(value, str | list | bool):
            flag = format_flag_name(name)
            items = [] if value is True else parse_list(value, None)
            arguments += [argument for item in items for argument in (flag, item)] or [flag]
    return arguments


def _format_output_arguments(context: CompressionContext) -> list[str]:
    stem = get_output_anchor(context.model.handler)[1]
    return ["-o", context.export_format.get_output_path(".", f"{stem}.slim").name]


def _suggest_next_step(
    layer_index: LayerIndex, analysis: Analysis, options: AnalyzeOptions, validation_count: int
) -> _NextStep:
    """Return a `prune` command for the model, given that `prune` would validate on `validation_count` samples."""
    context = layer_index.context
    structure = context.model.network.structure
    command = ["nnslim", "prune", context.model.handler.name, *_format_data_arguments(options)]
    output_arguments = _format_output_arguments(context) if analysis.needs_export else []

    def format_command(*arguments: str) -> str:
        return shlex.join([*command, *arguments, *output_arguments])

    min_reduction = MIN_RELATIVE_REDUCTION * _sum_reductions(analysis.reach[:1])
    kinds = [reduction.kind for reduction in analysis.reach if _sum_reductions([reduction]) >= min_reduction]
    prunable_layers = [entry for entry in layer_index.layers if entry.groups]
    if not kinds and prunable_layers:
        entries = [max(prunable_layers, key=lambda entry: _count_layer_parameters(entry, structure))]
        command += ["--layer", entries[0].name]
    else:
        entries = layer_index.select_hidden_layers(kinds)
    if not entries and not _count_other_kinds(layer_index):
        return _NextStep()
    kind_arguments = ["--kind", ",".join(kinds)] if kinds and kinds != ["fc"] else []

    if context.evaluator:
        time_arguments = TIME_ARGUMENTS if recommendations.should_recommend_training(context) else ()
        if analysis.advice and recommendations.can_bound_drop(context.evaluator, SUGGESTED_MAX_DROP, validation_count):
            return _NextStep(format_command(*MAX_LOSS_ARGUMENTS, *time_arguments))
        ratio = recommendations.find_smallest_ratio(context, entries)
        return _NextStep(format_command(*kind_arguments, "--pct", str(ratio), *time_arguments) if ratio else None)

    time_arguments = TIME_ARGUMENTS if recommendations.can_train_in_minutes(context.model) else ()
    command_with_data = format_command("--data", "FILE", *MAX_LOSS_ARGUMENTS, *time_arguments)
    safe_ratio = recommendations.find_safe_ratio(context, entries)
    if safe_ratio is None:
        return _NextStep(with_data=command_with_data)
    return _NextStep(
        suggestion=format_command(*kind_arguments, "--pct", str(safe_ratio.ratio)),
        estimated_loss=safe_ratio.estimated_loss,
        with_data=command_with_data,
    )
