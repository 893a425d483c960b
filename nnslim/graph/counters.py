"""Counts the parameters and multiply-adds (MACs) of a compression plan without applying it."""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Protocol

from nnslim.graph.dependency_graph import DependencyGraph, PruningGroup
from nnslim.graph.masks import PruningMask

GroupFractions = list[tuple[PruningGroup, float]]  # the fraction of an axis that belongs to each group


class CostModifier(Protocol):
    """A search dimension that changes the cost of tensors without changing their widths."""

    @property
    def size(self) -> int:
        """The setting that leaves the model unchanged."""

    @property
    def tensors(self) -> Iterable[str]:
        """The names of the affected tensors."""

    def get_cost_fraction(self, tensor: str, shape: Sequence[float], setting: int) -> float:
        """Return the fraction of the cost of `tensor`, at the pruned `shape`, that remains at `setting`."""

    def count_added_macs(self, shape: Sequence[float], setting: int) -> float:
        """Return the multiply-adds that `setting` adds to a tensor that has none, at the pruned `shape`."""


class SizeCounter:
    """The sum of the element counts of tensors, each multiplied by its entry in `coefficients`."""

    def __init__(
        self, graph: DependencyGraph, coefficients: Mapping[str, float], modifiers: Iterable[CostModifier] = ()
    ) -> None:
        self._shapes = graph.shapes
        self._coefficients = coefficients
        self._prunable_axes: dict[str, list[tuple[int, GroupFractions]]] = {}
        self._modifiers: dict[str, list[CostModifier]] = defaultdict(list)
        self._affected_tensors: dict[object, dict[str, None]] = defaultdict(dict)  # the values are ordered sets
        for name in coefficients:
            self._prunable_axes[name] = []
            for axis, units in graph.get_prunable_axes(name):
                fractions = [(group, count / len(units)) for group, count in graph.count_units_by_group(units)]
                self._prunable_axes[name].append((axis, fractions))
                for group, _ in fractions:
                    self._affected_tensors[group][name] = None
        for modifier in modifiers:
            for name in modifier.tensors:
                if name in coefficients:
                    self._modifiers[name].append(modifier)
                    self._affected_tensors[modifier][name] = None

    def count_for_plan(self, plan: Mapping[Any, int]) -> int:
        """Return the total under `plan`. Exact unless an input column group and another group prune the same axis."""
        return round(sum(self._estimate_tensor_cost(name, plan) for name in self._coefficients))

    def count_affected_by(self, dimension: object, plan: Mapping[Any, int]) -> float:
        """Return the total under `plan` of the tensors that `dimension` affects."""
        return sum(self._estimate_tensor_cost(name, plan) for name in self._affected_tensors[dimension])

    def count_for_mask(self, mask: PruningMask, plan: Mapping[Any, int]) -> int:
        """Return the exact total, with the widths from `mask` and the modifier settings from `plan`."""
        costs = (self._compute_tensor_cost(name, mask.get_pruned_shape(name), plan) for name in self._coefficients)
        return round(sum(costs))

    def _estimate_tensor_cost(self, name: str, plan: Mapping[Any, int]) -> float:
        shape = [float(length) for length in self._shapes[name]]
        for axis, fractions in self._prunable_axes[name]:
            pruned_fraction = sum(
                fraction * (1 - plan.get(group, group.size) / group.size) for group, fraction in fractions
            )
            shape[axis] *= 1 - pruned_fraction
        return self._compute_tensor_cost(name, shape, plan)

    def _compute_tensor_cost(self, name: str, shape: Sequence[float], plan: Mapping[Any, int]) -> float:
        cost_fractions = (
            modifier.get_cost_fraction(name, shape, plan.get(modifier, modifier.size))
            for modifier in self._modifiers.get(name, ())
        )
        return self._coefficients[name] * math.prod(shape) * math.prod(cost_fractions)


class _MacCounter(SizeCounter):
    def _compute_tensor_cost(self, name: str, shape: Sequence[float], plan: Mapping[Any, int]) -> float:
        added_macs = (
            modifier.count_added_macs(shape, plan.get(modifier, modifier.size))
            for modifier in self._modifiers.get(name, ())
        )
        return super()._compute_tensor_cost(name, shape, plan) + sum(added_macs)


def create_parameter_counter(graph: DependencyGraph, modifiers: Iterable[CostModifier] = ()) -> SizeCounter:
    """Return a counter of the parameters of `graph`."""
    return SizeCounter(graph, dict.fromkeys(graph.parameters, 1.0), modifiers)


def create_mac_counter(graph: DependencyGraph, modifiers: Iterable[CostModifier] = ()) -> SizeCounter:
    """Return a counter of the multiply-adds of the weight matrices of `graph` on the traced input."""
    macs_per_element: dict[str, float] = defaultdict(float)
    for layer in graph.layers:
        tensor = layer.weight.tensor
        macs_per_element[tensor] += layer.position_count * math.prod(layer.shape) / math.prod(graph.shapes[tensor])
    return _MacCounter(graph, macs_per_element, modifiers)
