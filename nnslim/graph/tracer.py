"""The state that the propagation rules share while a model format iterates over its operators."""

from collections.abc import Container, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from nnslim.graph.dataflow import DataflowGraph
from nnslim.graph.dependency_graph import Layer, Shape
from nnslim.graph.union_find import UnionFind
from nnslim.graph.views import TensorView

Axis = np.ndarray | str  # the id of each index, or the reason why the axis has a fixed size
IDENTITY_OPERATOR = "copy"  # the name recorded for any operator that leaves its input values unchanged
_SINGLETON_REASON = "include an axis of size 1"


def build_operator_table(*entries: tuple[str, Any]) -> dict[str, Any]:
    """Return a mapping from operator name to value. Each entry is (space-separated operator names, value)."""
    return {name: value for names, value in entries for name in names.split()}


class UnsupportedOperatorError(Exception):
    """No rule covers this operator call, so all of its inputs and outputs become unprunable."""


@dataclass
class AxisProduct:
    """Ids that span several factor axes of a reshape. Only one factor is prunable; it is selected after tracing."""

    ids: np.ndarray
    factors: list[np.ndarray]
    preferred_index: int | None = None  # the factor that wins a tie


@dataclass
class AxisPartition:
    """Parts of an axis that must each keep at least one unit or, if `is_balanced`, the same number of units."""

    parts: list[np.ndarray]
    is_balanced: bool
    reason: str | None = None  # if set, the ids become unprunable when the parts cannot be balanced


class DependencyTracer:
    """Assigns an id to each index of each value, and merges the ids that must be pruned together.

    An unprunable reason is a predicate that completes a sentence whose subject is a layer's units.
    """

    def __init__(self, flow: DataflowGraph, shapes: dict[str, Shape], stored_tensors: Container[str]) -> None:
        self.flow = flow
        self.shapes = shapes
        self.stored_tensors = stored_tensors
        self.ids = UnionFind()
        self.current_operator = ""  # the description used in reasons; its first word is the operator name
        self.value_axes: dict[str, list[Axis]] = {}
        self.views: dict[str, TensorView] = {}
        self.layers: list[Layer] = []
        self.pointwise_producers: dict[str, Layer] = {}  # values that are an elementwise function of a layer's output
        self.linear_producers: dict[str, Layer] = {}  # values that equal a layer's output, with or without its bias
        self.scaled_producers: dict[str, Layer] = {}  # values that equal a layer's output times its gain
        self.grouped_weight_ids: dict[str, np.ndarray] = {}  # the ids of axis 1, concatenated over the blocks
        self.dequantized_sources: dict[str, list[str]] = {}  # weight -> source values, if uniform along axis 1
        self.products: list[AxisProduct] = []
        self.partitions: list[AxisPartition] = []
        self.attention_axes: list[np.ndarray] = []  # axes that index attention maps, such as the head axis
        self.parameters: dict[str, str] = {}
        self.residual_sums: list[tuple[tuple[str, str], str]] = []
        self.operators: dict[str, str] = {}
        self.dynamic_inputs: set[str] = set()  # inputs with dynamic spatial dimensions
        self.pooled_values: set[str] = set()  # values whose size is independent of those dimensions
        self.batch_norm_statistics: list[tuple[str, str, str]] = []
        for name in flow.inputs:
            self.set_fixed_axes(name, f'are tied to the model\'s input "{name}"')

    def get_shape(self, name: str) -> Shape:
        """Return the traced shape of the value `name`. Raise UnsupportedOperatorError if it is unknown."""
        if name not in self.shapes:
            raise UnsupportedOperatorError
        return self.shapes[name]

    def get_rank(self, name: str) -> int:
        """Return the number of axes of the value `name`."""
        return len(self.get_shape(name))

    def get_axes(self, name: str) -> list[Axis]:
        """Return a new list of the axes of the value `name`. A stored tensor is assigned ids on first use."""
        if name not in self.value_axes:
            if name in self.stored_tensors:
                self.set_axes(name, [self.ids.allocate_ids(size) for size in self.get_shape(name)])
            else:
                self.set_fixed_axes(name, "are tied to a tensor of fixed size")
        return list(self.value_axes[name])

    def set_axes(self, name: str, axes: Sequence[Axis]) -> None:
        """Assign `axes` to the value `name`. Raise UnsupportedOperatorError if they do not match its shape."""
        shape = self.get_shape(name)
        if len(axes) != len(shape):
            raise UnsupportedOperatorError
        if any(not isinstance(axis, str) and len(axis) != size for axis, size in zip(axes, shape, strict=True)):
            raise UnsupportedOperatorError
        self.value_axes[name] = [
            self.mark_unprunable(axis, _SINGLETON_REASON) if size < 2 else axis
            for axis, size in zip(axes, shape, strict=True)
        ]

    def record_operator(self, name: str) -> None:
        """Record that the current operator produces the value `name` without reordering its axes."""
        self.operators[name] = self.current_operator.partition(" ")[0]

    def set_fixed_axes(self, name: str, reason: str) -> None:
        """Give every axis of the value `name` a fixed size."""
        self.value_axes[name] = [reason] * len(self.shapes.get(name, ()))

    @property
    def fixed_axis_reason(self) -> str:
        """The default reason for an axis whose size the current operator requires."""
        return f"reach an axis that {self.current_operator} cannot shrink"

    def mark_unprunable(self, axis: Axis, reason: str | None = None) -> str:
        """Mark every index of `axis` unprunable, and return the reason, which represents the axis downstream."""
        reason = reason or self.fixed_axis_reason
        if isinstance(axis, str):
            return axis or reason
        self.ids.mark_unprunable(axis, reason)
        return reason

    def materialize_ids(self, axis: Axis, size: int) -> np.ndarray:
        """Return the ids of `axis`. For a fixed axis, allocate `size` unprunable ids."""
        if not isinstance(axis, str):
            return axis
        ids = self.ids.allocate_ids(size)
        self.ids.mark_unprunable(ids, axis or _SINGLETON_REASON)
        return ids

    def tie_axes(self, axes: Iterable[Axis]) -> Axis:
        """Merge the ids of equally sized `axes` elementwise, and return the result. One fixed axis fixes them all."""
        tied_axis, *other_axes = axes
        for axis in other_axes:
            if isinstance(tied_axis, str):
                self.mark_unprunable(axis, tied_axis)
            elif isinstance(axis, str):
                tied_axis = self.mark_unprunable(tied_axis, axis)
            elif len(tied_axis) != len(axis):
                raise UnsupportedOperatorError
            elif axis is not tied_axis:
                self.ids.union(tied_axis, axis)
        return tied_axis

    def get_view(self, name: str) -> TensorView | None:
        """Return the value `name` as a view of a stored tensor, or None if it is not one."""
        return self.views.get(name) or (TensorView(name) if name in self.stored_tensors else None)

    def derive_view(self, source: str, name: str, *operation: object) -> None:
        """If `source` is a view, record `name` as that view followed by `operation`: a name and an argument, if any."""
        if view := self.get_view(source):
            self.views[name] = view.append_operation(str(operation[0]), operation[1]) if operation else view

    def declare_parameter(self, name: str | None, role: str) -> None:
        """If the value `name` is a view of a stored tensor, register that tensor as a parameter with `role`."""
        if name and (view := self.get_view(name)):
            self.parameters.setdefault(view.tensor, role)

    def mark_values_unprunable(self, inputs: Iterable[str], outputs: Iterable[str], reason: str | None = None) -> None:
        """Mark every axis of `inputs` unprunable, and give `outputs` fixed axes."""
        reason = reason or f"reach {self.current_operator}, which nnslim has no rule for"
        for name in inputs:
            if name in self.shapes:
                for axis in self.get_axes(name):
                    self.mark_unprunable(axis, reason)
        for name in outputs:
            self.set_fixed_axes(name, reason)
