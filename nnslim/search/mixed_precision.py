"""Selects the layers that tolerate int8."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from nnslim.benchmark.comparison import LatencyBenchmark
from nnslim.config.compute_budget import get_compute_budget
from nnslim.evaluation.evaluator import Evaluator
from nnslim.evaluation.tolerance import AccuracyTolerance
from nnslim.search.candidates import ArchiveEntry, CandidateArchive, Trial
from nnslim.search.constraints import Constraints
from nnslim.search.state import SearchState
from nnslim.search.strategy import SearchStrategy
from nnslim.transforms.base import CompressionContext, CompressionPlan
from nnslim.transforms.quantization import PACKED_BITS, PrecisionDimension
from nnslim.transforms.registry import INT8_TRANSFORM
from nnslim.transforms.saving import create_unmodified_candidate, evaluate_candidate, save_temporary_model
from nnslim.utils.progress import log_info, track_progress

DEFAULT_MAX_DROP = 0.5  # percentage points
INT8_TOLERANCE_FRACTION = 1 / 3  # of a tolerance that pruning also uses
MAX_LAYER_CLUSTERS = 16  # with more layers than this, adjacent ones are tried together
MAX_SEARCH_MACS = 2e12  # of all trials together
MIN_RANKED_TRIALS = 5
MACS_PER_WRITTEN_WEIGHT = 1500  # the cost of writing and loading a trial's file
# A pruning run evaluates its candidates in full, so it first tries int8 on a subset, and has fewer trials.
MAX_SUBSET_MACS = 1e11
MAX_PRUNING_SEARCH_MACS = 4e11
NEGLIGIBLE_DIVERGENCE_PER_POINT = 0.02
NEGLIGIBLE_DISCRETE_DIVERGENCE_PER_POINT = 0.005  # a few changed predictions move a discrete metric by chance
MIN_SUBSET_SAMPLES = 48


@dataclass(frozen=True, kw_only=True)
class Int8SelectionStrategy(SearchStrategy):
    """Selects all layers if `constraints` allow, and otherwise as many as the compute budget can find."""

    context: CompressionContext
    layers: Sequence[PrecisionDimension]
    constraints: Constraints
    max_macs: float = MAX_SEARCH_MACS  # under the reference budget
    tries_all_layers: bool = True  # False if the caller has found that plan infeasible
    packs_tables: bool = False  # whether large embedding tables take 4 bits

    @property
    def measures_each_cluster(self) -> bool:
        """Whether the budget covers two trials for each cluster of layers. If not, a proxy ranks the layers."""
        return len(self.layers) <= 2 or 2 * min(len(self.layers), MAX_LAYER_CLUSTERS) <= self._affordable_trial_count

    @property
    def _affordable_trial_count(self) -> int:
        return int(get_compute_budget().scale_work(self.max_macs) / _estimate_trial_macs(self.context))

    def search(self, state: SearchState) -> Iterator[SearchState]:
        if self.tries_all_layers:
            state = self._try_layers(state, self.layers)
            yield state
            if state.archive:
                return
        if self.measures_each_cluster:
            yield from self._add_measured_clusters(state)
        else:
            yield from self._exclude_ranked_layers(state, max(self._affordable_trial_count, MIN_RANKED_TRIALS))

    def _exclude_ranked_layers(self, state: SearchState, max_trial_count: int) -> Iterator[SearchState]:
        """Leave a geometrically growing number of the noisiest layers in float, until a trial is feasible."""
        noise_ratios = INT8_TRANSFORM.estimate_noise_ratios(self.context)
        ranked = sorted(self.layers, key=lambda item: -noise_ratios[item.layer.name])
        float_counts = np.unique(np.geomspace(1, len(ranked) - 1, max_trial_count).round().astype(int))
        for float_count in track_progress(float_counts, "Leaving layers in float"):
            state = self._try_layers(state, ranked[float_count:])
            yield state
            if state.archive:
                return

    def _add_measured_clusters(self, state: SearchState) -> Iterator[SearchState]:
        """Score each cluster of layers alone, then add them greedily by ascending divergence per weight."""
        cluster_count = min(len(self.layers), MAX_LAYER_CLUSTERS)
        clusters = [[self.layers[i] for i in part] for part in np.array_split(range(len(self.layers)), cluster_count)]
        measured = []
        for cluster in track_progress(clusters, "Measuring each layer"):
            state = self._try_layers(state, cluster)
            measured.append((cluster, state.history[-1]))
            yield state
        measured.sort(key=lambda pair: pair[1].divergence / _count_weights(pair[0]))
        selected: list[PrecisionDimension] = []
        for cluster, trial in track_progress(measured, "Adding layers"):
            if trial.is_feasible and selected:
                state = self._try_layers(state, selected + cluster)
                trial = state.history[-1]
                yield state
            if trial.is_feasible:
                selected += cluster

    def _try_layers(self, state: SearchState, layers: Sequence[PrecisionDimension]) -> SearchState:
        bits = PACKED_BITS if self.packs_tables else PrecisionDimension.min_width
        candidate = create_unmodified_candidate(self.context, {layer: layer.round_width(bits) for layer in layers})
        weight_count = _count_weights(self.layers)
        trial = Trial(plan=candidate.plan, parameter_count=weight_count, cost=weight_count - _count_weights(layers))
        if self.constraints.tolerance:
            evaluation = evaluate_candidate(candidate, self.context, self.constraints.tolerance)
            trial = trial.add_evaluation(evaluation, self.constraints)
        return state.archive_if_feasible(ArchiveEntry(candidate, trial), failure_distance=trial.drop_upper_bound)


def _estimate_trial_macs(context: CompressionContext) -> float:
    """Return the cost of writing, loading and scoring one int8 file, in multiply-adds."""
    samples = context.evaluator.samples if context.evaluator else None
    weight_count = sum(math.prod(layer.shape) for layer in context.model.network.structure.layers)
    return max(len(samples or ()), 1) * context.model.macs_per_sample + MACS_PER_WRITTEN_WEIGHT * weight_count


def find_int8_layers(context: CompressionContext) -> list[PrecisionDimension]:
    """Return a dimension for each layer that can be quantized."""
    return [item for item in INT8_TRANSFORM.find_dimensions(context) if isinstance(item, PrecisionDimension)]


def create_default_tolerance(evaluator: Evaluator | None, confidence: float | None = None) -> AccuracyTolerance | None:
    """Return the tolerance for int8 that was requested without `--max-loss`."""
    return evaluator.create_tolerance(DEFAULT_MAX_DROP, confidence or 0.5) if evaluator else None


def select_export_settings(
    context: CompressionContext, tolerance: AccuracyTolerance | None, benchmark: LatencyBenchmark | None
) -> CompressionPlan:
    """Return the int8 layers for a pruning run, so that each of its trials is evaluated with them.

    With a `benchmark`, every layer stays float if int8 is slower.
    """
    layers = find_int8_layers(context)
    best = _select_pruning_int8_entry(context, layers, tolerance) if layers else None
    if best and benchmark:
        with save_temporary_model(best.candidate, context) as handler:
            best = best if benchmark.estimate_speedup(handler) > 1 else None
    if best is None:
        log_info("Every layer stays float: int8 would lose too much here, or be slower.")
        return {}
    INT8_TRANSFORM.log_opset_change(context)
    return best.candidate.plan


def _select_pruning_int8_entry(
    context: CompressionContext, layers: Sequence[PrecisionDimension], tolerance: AccuracyTolerance | None
) -> ArchiveEntry | None:
    """int8 may use a part of `tolerance`, or all of it on an expensive model, which pruning can speed up far less."""
    subset_evaluator = create_subset_evaluator(context)
    fraction = INT8_TOLERANCE_FRACTION if tolerance else 1
    tolerance = tolerance or create_default_tolerance(context.evaluator)
    int8_tolerance = tolerance and replace(tolerance, max_drop=fraction * tolerance.max_drop, confidence=0.5)
    strategy = Int8SelectionStrategy(
        context=context,
        layers=layers,
        constraints=Constraints(tolerance=tolerance if subset_evaluator else int8_tolerance),
        max_macs=MAX_PRUNING_SEARCH_MACS,
    )
    state = SearchState(archive=CandidateArchive(capacity=1))
    if context.goal == "bytes" and tolerance and any(layer.can_pack for layer in layers):
        packed = replace(strategy, packs_tables=True, constraints=Constraints(tolerance=int8_tolerance))
        if entry := _try_on_subset(packed, subset_evaluator, tolerance) or next(packed.search(state)).archive.best:
            return entry
    return _try_on_subset(strategy, subset_evaluator, tolerance) or strategy.run_to_completion(state).archive.best


def _try_on_subset(
    strategy: Int8SelectionStrategy, evaluator: Evaluator | None, tolerance: AccuracyTolerance | None
) -> ArchiveEntry | None:
    """Return the entry with all layers if its outputs barely change on the samples of `evaluator`.

    On so few samples one changed prediction exceeds `tolerance`, so only the smooth divergence is reliable.
    """
    if not (evaluator and tolerance):
        return None
    state = next(replace(strategy, context=replace(strategy.context, evaluator=evaluator)).search(SearchState()))
    entry = state.archive.best or state.nearest_failure
    is_discrete = evaluator.outputs[0].bootstraps[0].metric.step_fraction > 0
    max_divergence = NEGLIGIBLE_DISCRETE_DIVERGENCE_PER_POINT if is_discrete else NEGLIGIBLE_DIVERGENCE_PER_POINT
    return entry if entry and entry.trial.divergence < max_divergence * tolerance.max_drop else None


def create_subset_evaluator(context: CompressionContext) -> Evaluator | None:
    """Return an evaluator on as many random samples as the budget allows, or None if it allows all of them."""
    evaluator = context.evaluator
    if evaluator is None or evaluator.samples is None or evaluator.custom_metric:
        return None
    affordable_count = int(get_compute_budget().scale_work(MAX_SUBSET_MACS) / context.model.macs_per_sample)
    subset_size = max(affordable_count, MIN_SUBSET_SAMPLES)
    if subset_size >= len(evaluator.samples):
        return None
    return evaluator.select_samples(
        np.random.default_rng(context.seed).permutation(len(evaluator.samples)) < subset_size
    )


def _count_weights(layers: Sequence[PrecisionDimension]) -> int:
    return sum(math.prod(dimension.layer.shape) for dimension in layers)
