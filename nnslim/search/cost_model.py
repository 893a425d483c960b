"""The cost of a plan under each `--goal`: parameters, bytes or latency."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from nnslim.graph.counters import SizeCounter, create_mac_counter, create_parameter_counter
from nnslim.graph.dependency_graph import DependencyGraph
from nnslim.transforms.base import (
    OPERATOR_OVERHEAD_MACS,
    CompressionPlan,
    SearchDimension,
    get_transform_dimensions,
)
from nnslim.transforms.registry import get_rules, get_shape_dimensions

OPERATOR_BYTES = 150  # a node and the header of its tensor, in an ONNX file
MAX_MACS_PER_ACTIVATION = 256

SpeedupMeasurement = tuple[CompressionPlan, float]


@dataclass(frozen=True, kw_only=True)
class CostModel:
    """The coefficients of a goal. They apply to the original and to every student pruned from it."""

    goal: str = "params"
    macs_per_activation: float = 0.0  # multiply-adds that take as long as writing one hidden value
    call_count: float = 1.0  # calls of the deployed model that process as many samples as the traced run

    def bind(self, structure: DependencyGraph, dimensions: Sequence[SearchDimension]) -> "PlanCost":
        """Return the cost of plans over `dimensions` for the model with this `structure`."""
        shape_dimensions = get_shape_dimensions(dimensions)
        if self.goal == "latency":
            macs, activations = _create_latency_counters(structure, dimensions)
            terms = [(1.0, macs), (self.macs_per_activation, activations)]
            return PlanCost(terms, OPERATOR_OVERHEAD_MACS * self.call_count)
        if self.goal == "bytes":
            float32_values = create_parameter_counter(structure, get_transform_dimensions(dimensions))
            return PlanCost([(4.0, float32_values)], OPERATOR_BYTES)
        return PlanCost([(1.0, create_parameter_counter(structure, shape_dimensions))])

    def fit(
        self,
        speedups: Sequence[SpeedupMeasurement],
        structure: DependencyGraph,
        dimensions: Sequence[SearchDimension],
    ) -> Self:
        """Return a model fitted to `speedups`, by non-negative least squares on the relative latency error."""
        from scipy.optimize import nnls

        macs, activations = _create_latency_counters(structure, dimensions)
        design = np.array(
            [
                [speedup, speedup * macs.count_for_plan(plan), speedup * activations.count_for_plan(plan)]
                for plan, speedup in speedups
            ]
        )
        scale = design.max(axis=0).clip(1e-12)
        _, time_per_mac, time_per_activation = nnls(design / scale, np.ones(len(design)))[0] / scale
        ratio = time_per_activation / time_per_mac if time_per_mac > 0 else 0.0
        return replace(self, macs_per_activation=float(min(ratio, MAX_MACS_PER_ACTIVATION)))


@dataclass(frozen=True)
class PlanCost:
    """A weighted sum of size counters, plus `operator_cost` for each operator that a plan inserts."""

    terms: Sequence[tuple[float, SizeCounter]]
    operator_cost: float = 0.0

    def compute_cost(self, plan: CompressionPlan) -> float:
        """Return the total cost of the model under `plan`."""
        size_cost = sum(weight * counter.count_for_plan(plan) for weight, counter in self.terms)
        return size_cost + sum(self._get_operator_cost(dimension, plan) for dimension in plan)

    def compute_partial_cost(self, dimension: SearchDimension, plan: CompressionPlan) -> float:
        """Return the part of the cost that depends on `dimension`."""
        size_cost = sum(weight * counter.count_affected_by(dimension, plan) for weight, counter in self.terms if weight)
        return size_cost + self._get_operator_cost(dimension, plan)

    def _get_operator_cost(self, dimension: SearchDimension, plan: CompressionPlan) -> float:
        is_inserted = self.operator_cost and plan[dimension] < dimension.size and get_rules(dimension).adds_operator
        return self.operator_cost if is_inserted else 0.0


def _create_latency_counters(
    structure: DependencyGraph, dimensions: Sequence[SearchDimension]
) -> tuple[SizeCounter, SizeCounter]:
    """Return counters of the multiply-adds and of the layers' output values."""
    shape_dimensions = get_shape_dimensions(dimensions)
    layer_outputs = {layer.output: 1.0 for layer in structure.layers}
    return create_mac_counter(structure, shape_dimensions), SizeCounter(structure, layer_outputs, shape_dimensions)
