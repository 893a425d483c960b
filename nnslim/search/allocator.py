"""Error estimates for the dimensions of one model, and the sensitivities that make them comparable."""

import math
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property

import numpy as np

from nnslim.config.compute_budget import get_compute_budget
from nnslim.pipeline.builder import CandidateBuilder
from nnslim.search.allocation import AllocationPath
from nnslim.search.cost_model import CostModel, PlanCost
from nnslim.transforms.base import CompressionContext, CompressionPlan, SearchDimension, get_changed_settings
from nnslim.transforms.low_rank import EmbeddingRankDimension
from nnslim.transforms.registry import get_rules, get_shape_settings
from nnslim.transforms.search_space import SearchSpace

MAX_FULL_SEARCH_MACS = 1e11  # multiply-adds of one trial, up to which a search can afford many
TRAINING_SPEED = 7e9  # weights times positions that one core trains in a second
SENSITIVITY_STEP_RATIO = 0.75  # a sensitivity trial leaves this fraction of a setting
# A trial must reach this fraction of a dimension's largest error. Below it, the estimate is only the damping of
# inactive or duplicate units, and says nothing about the units that matter.
MIN_TRIAL_ERROR_FRACTION = 1e-4
MAX_SENSITIVITY_TRIALS = 6  # with more dimensions than this, adjacent ones share a trial

Sensitivities = Mapping[SearchDimension, float]
SettingPredicate = Callable[[SearchDimension, int], bool]


class Allocator:
    """Builds allocation paths for the original or for one student. It does not change after construction."""

    def __init__(
        self,
        builder: CandidateBuilder,
        search_space: SearchSpace,
        *,
        training_seconds: float = 0.0,
        trials_train: bool = False,
    ) -> None:
        """`training_seconds` is the time for distillation. `trials_train` says that each trial trains a penalty."""
        self.builder = builder
        self.search_space = search_space
        self._training_seconds = training_seconds
        self.has_cheap_trials = builder.trial_macs <= get_compute_budget().scale_speed(MAX_FULL_SEARCH_MACS)
        self.is_full_search = self.has_cheap_trials and not trials_train
        followers = {group for groups in search_space.tied_groups for group in groups[1:]}
        self._tied_dimensions = {item: [item] for item in search_space.free if item not in followers}
        self._tied_dimensions |= {
            groups[0]: list(groups) for groups in search_space.tied_groups if groups[0] in self._tied_dimensions
        }

    @cached_property
    def _estimates(self) -> dict[SearchDimension, tuple[np.ndarray, bool]]:
        return {dimension: self.builder.estimate_errors(dimension) for dimension in self.search_space.free}

    @cached_property
    def _errors(self) -> dict[SearchDimension, np.ndarray]:
        """The summed errors of each set of tied dimensions, under its first member."""
        return {
            lead: np.sum([self._estimates[member][0] for member in members], axis=0)
            for lead, members in self._tied_dimensions.items()
        }

    @property
    def _output_error_dimensions(self) -> list[SearchDimension]:
        return [lead for lead in self._tied_dimensions if self._estimates[lead][1]]

    @cached_property
    def _recovery(self) -> float:
        """From 0 without training, to 1 where the time allows one position of training data for each weight."""
        layers = self.builder.model.network.structure.layers
        weight_count = sum(math.prod(layer.shape) for layer in layers if layer.kind != "embedding")
        return (
            min(1.0, self._training_seconds * get_compute_budget().scale_speed(TRAINING_SPEED) / weight_count**2)
            ** 0.25
        )

    def get_default_sensitivities(self) -> dict[SearchDimension, float]:
        """Return sensitivities that need no trial: they scale errors at the outputs to about 1, like the others."""
        leads = self._output_error_dimensions
        mean_error = float(np.mean([self._errors[lead][0] for lead in leads] or [1]))
        return dict.fromkeys(self._tied_dimensions, 1.0) | dict.fromkeys(leads, 1 / max(mean_error, 1e-300))

    def bind_cost(self, cost_model: CostModel) -> PlanCost:
        """Return the cost of this model's plans under `cost_model`."""
        return cost_model.bind(self.builder.model.network.structure, self.search_space.dimensions)

    def build_path(
        self,
        sensitivities: Sensitivities,
        cost_model: CostModel,
        *,
        multiples: Mapping[SearchDimension, int] | None = None,
        extra_fixed: CompressionPlan | None = None,
    ) -> AllocationPath:
        """Return the allocation path. `multiples` replaces the search space's, and `extra_fixed` fixes settings."""
        fixed = {**self.search_space.fixed, **(extra_fixed or {})}
        trained_sensitivities = {
            dimension: sensitivity * get_rules(dimension).residual_error_factor ** self._recovery
            for dimension, sensitivity in sensitivities.items()
        }
        return AllocationPath(
            {dimension: errors for dimension, errors in self._errors.items() if dimension not in fixed},
            self.bind_cost(cost_model),
            sensitivities=trained_sensitivities,
            multiples=multiples or self.search_space.multiples,
            fixed=fixed,
            tied_dimensions=self._tied_dimensions,
            allowed_values=self.search_space.allowed_values,
        )

    def refine_sensitivities(
        self,
        sensitivities: Sensitivities,
        plan: CompressionPlan,
        measure_divergence: Callable[[CompressionPlan], float] | None = None,
    ) -> Sensitivities:
        """Return the sensitivities measured around `plan`. By default the proxy evaluator measures each trial."""
        comparable = [] if self.is_full_search else self._output_error_dimensions
        has_several_kinds = len({dimension.kind for dimension in self._errors}) > 1
        if not (self.builder.context.evaluator or has_several_kinds) or len(self._errors) <= max(len(comparable), 1):
            return sensitivities
        fixed = get_shape_settings(self.search_space.fixed)
        measure = measure_divergence or self.measure_proxy_divergence

        def measure_with_tied(lead_settings: CompressionPlan) -> float:
            tied = self._tied_dimensions
            full_plan = fixed | {member: setting for lead, setting in lead_settings.items() for member in tied[lead]}
            return measure(full_plan) if get_changed_settings(full_plan) else 0.0

        parameter_cost = self.bind_cost(CostModel())

        def is_applied(dimension: SearchDimension, setting: int) -> bool:
            if not get_rules(dimension).adds_operator:
                return True
            reduced_cost, full_cost = (
                parameter_cost.compute_partial_cost(dimension, {**fixed, **plan, dimension: value})
                for value in (setting, dimension.size)
            )
            return reduced_cost < full_cost

        return measure_sensitivities(
            self._errors,
            sensitivities,
            plan=plan,
            measure_divergence=measure_with_tied,
            comparable=comparable,
            is_applied=is_applied,
        )

    def measure_proxy_divergence(self, plan: CompressionPlan) -> float:
        """Return the divergence of an approximate candidate for `plan` on the proxy evaluator's samples."""
        return self.builder.context.proxy_evaluator.compute_divergence(self.builder.build_approximate(plan).network)

    def clone_for_student(
        self, context: CompressionContext, student_dimensions: Mapping[SearchDimension, SearchDimension]
    ) -> "Allocator":
        """Return the allocator of the student in `context`. `student_dimensions` maps the original's to its own."""
        tied_sets = [
            [student_dimensions[member] for member in members]
            for members in self._tied_dimensions.values()
            if student_dimensions.keys() >= set(members)
        ]
        space = self.search_space
        student_space = SearchSpace(
            fixed={},
            free=[dimension for members in tied_sets for dimension in members],
            tied_groups=[members for members in tied_sets if len(members) > 1],
            allowed_values={
                student_dimensions[key]: values
                for key, values in space.allowed_values.items()
                if key in student_dimensions
            },
            multiples={
                student_dimensions[key]: value for key, value in space.multiples.items() if key in student_dimensions
            },
        )
        builder = self.builder.clone_for_model(context, student_space.free)
        return Allocator(builder, student_space, training_seconds=self._training_seconds)


def measure_sensitivities(
    errors: Mapping[SearchDimension, np.ndarray],
    sensitivities: Sensitivities,
    *,
    plan: CompressionPlan,
    measure_divergence: Callable[[CompressionPlan], float],
    comparable: Sequence[SearchDimension] = (),
    is_applied: SettingPredicate = lambda dimension, setting: True,
) -> dict[SearchDimension, float]:
    """Return the output divergence per unit of each dimension's estimated error, around `plan`.

    The errors of the `comparable` dimensions already have one scale, so they share a trial. `is_applied` is False
    for a setting that its transform skips, such as a rank that saves nothing at the widths of `plan`. A trial at such
    a setting would change no output, and make its dimension appear free.
    """
    plan = {item: plan[item] if item in plan and is_applied(item, plan[item]) else item.size for item in errors}
    base_divergence = measure_divergence(plan)
    measured: dict[SearchDimension, float] = {}
    other_dimensions = [dimension for dimension in errors if dimension not in comparable]
    for cluster in [comparable, *_split_into_clusters(other_dimensions)]:
        settings = {
            item: _select_trial_setting(item, plan[item], errors=errors[item], is_applied=is_applied)
            for item in cluster
        }
        if all(settings[item] == plan[item] for item in cluster):  # at their minimum, so measure by restoring them
            settings = {item: item.size for item in cluster}
        predicted = sum(
            sensitivities[item] * (errors[item][settings[item]] - errors[item][plan[item]]) for item in cluster
        )
        if predicted:
            change = (measure_divergence(plan | settings) - base_divergence) * np.sign(predicted)
            factor = max(change, 0.01 * base_divergence, 1e-12) / abs(predicted)
            measured |= {item: sensitivities[item] * factor for item in cluster}
    median_factor = float(np.median([measured[item] / sensitivities[item] for item in measured] or [1]))
    return {item: measured.get(item, median_factor * sensitivities[item]) for item in errors}


def _select_trial_setting(
    dimension: SearchDimension, setting: int, *, errors: np.ndarray, is_applied: SettingPredicate
) -> int:
    """Return the first applied step below `setting` with a measurable error, or else the lowest applied setting."""
    selected_setting = setting
    while (lower := dimension.reduce_width(setting, SENSITIVITY_STEP_RATIO, 1)) < setting:
        setting = lower
        if is_applied(dimension, setting):
            selected_setting = setting
            if errors[setting] >= MIN_TRIAL_ERROR_FRACTION * errors[0]:
                break
    return selected_setting


def _split_into_clusters(dimensions: Sequence[SearchDimension]) -> list[list[SearchDimension]]:
    """Split `dimensions` into runs of one kind, about `MAX_SENSITIVITY_TRIALS` in all."""
    by_kind: dict[tuple[str, bool], list[SearchDimension]] = {}
    for dimension in dimensions:  # the errors of embedding tables have a scale of their own
        by_kind.setdefault((dimension.kind, isinstance(dimension, EmbeddingRankDimension)), []).append(dimension)
    clusters_per_kind = MAX_SENSITIVITY_TRIALS
    if len(dimensions) > MAX_SENSITIVITY_TRIALS:
        clusters_per_kind = max(1, MAX_SENSITIVITY_TRIALS // len(by_kind))
    return [
        [members[index] for index in indices]
        for members in by_kind.values()
        for indices in np.array_split(range(len(members)), min(clusters_per_kind, len(members)))
    ]
