"""The result of tracing: the layers that have weights, and the groups of units that can be pruned.

Units are numbered across the entire model. UNPRUNABLE marks an index that belongs to no unit.
"""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from nnslim.graph.views import TensorView

UNPRUNABLE = -1
Shape = tuple[int, ...]
TensorReader = Callable[[str], np.ndarray]  # returns the stored tensor with the given name


@dataclass(frozen=True)
class ConvWindow:
    """The kernel size, dilation and padding of a convolution."""

    size: Shape
    dilation: Shape
    padding: Shape


@dataclass(frozen=True)
class OutputGain:
    """The names of the stored vectors by which a batch norm or a layer scale multiplies each row of a layer."""

    scale: str | None
    variance: str | None = None

    def compute_values(self, read_tensor: TensorReader) -> np.ndarray:
        """Return scale / sqrt(variance + 1e-5), omitting the factors that are None."""
        scale = read_tensor(self.scale).ravel() if self.scale else 1
        if not self.variance:
            return np.asarray(scale)
        return np.asarray(scale / np.sqrt(read_tensor(self.variance).ravel() + 1e-5))


@dataclass(eq=False)
class Layer:
    """One use of a weight matrix. `weight` views it as (rows, columns per block, kernel positions)."""

    name: str
    kind: str  # fc, conv, heads, embedding or recurrent
    input: str
    input_axes: Shape  # the input axes that are flattened into the columns; empty for an embedding
    output: str
    weight: TensorView
    shape: Shape
    row_units: np.ndarray  # the unit of each row
    column_units: np.ndarray  # the unit of each column
    position_count: float  # the number of vectors that the matrix is applied to in the traced run
    bias: TensorView | None = None
    bias_gain: float = 1.0  # the change of the stored bias that is equivalent to adding 1 to weight @ input
    block_count: int = 1  # above 1, the matrix is block-diagonal
    window: ConvWindow | None = None
    mixes_inputs: bool = True  # False if units only pass through, as in a depthwise convolution
    is_feedback: bool = False  # reads the recurrent state of the previous time step; `input` holds the states
    determines_size: bool = False  # its output values determine the input size of a later layer
    is_quantized: bool = False  # the file stores the weight as integers
    activation: str | None = None  # the elementwise function of the output that all consumers read, if there is one
    gain: OutputGain | None = None  # applied to the output before any other use
    residual: str | None = None  # the value that the output is added to, after any gain
    selection_units: np.ndarray | None = None  # the unit of each column in the layer's InputColumnGroup
    width: int = 0  # the number of distinct units, including unprunable ones
    unprunable_reason: str | None = None  # why some or all of the units are unprunable
    groups: list["PruningGroup"] = field(default_factory=list)

    def read_matrix(self, read_tensor: TensorReader) -> np.ndarray:
        """Return the weight as (rows, columns per block, kernel positions)."""
        return self.weight.apply_to(read_tensor(self.weight.tensor))

    @property
    def column_axis(self) -> int | None:
        """The column axis of the stored tensor, or None unless that tensor is this matrix or its transpose."""
        is_dense = self.kind == "fc" and not self.window and self.block_count == 1 and len(self.input_axes) == 1
        if not is_dense or self.is_quantized or self.determines_size:
            return None
        operations = self.weight.operations[:-1]
        if any(operation != "permute" or len(order) != 2 for operation, order in operations):
            return None
        transpose_count = sum(order == (1, 0) for _, order in operations)
        return 1 - transpose_count % 2

    def to_stored_layout(self, matrix: np.ndarray) -> np.ndarray:
        """Convert `matrix` from (rows, columns) to the stored layout. The conversion is its own inverse."""
        return matrix if self.column_axis else matrix.T


@dataclass(eq=False)
class PruningGroup:
    """The units `start` to `start + size - 1`, which have the same producers and are ranked against each other."""

    name: str
    kind: str
    start: int
    size: int
    producers: list[Layer]
    consumers: list[Layer]
    part_indices: np.ndarray  # the part of each unit; pruning removes the same fraction of every part
    width_multiple: int = 1  # the width must be a multiple of this
    inexact_reason: str | None = None  # why pruning a unit changes the remaining ones

    @cached_property
    def min_width(self) -> int:
        """The smallest width that keeps a unit of every part and is at least `width_multiple`."""
        return max(self.width_multiple, int(self.part_indices.max()) + 1)

    def to_local_indices(self, units: np.ndarray | None) -> np.ndarray:
        """Convert model-wide `units` to indices in this group. Units outside the group become UNPRUNABLE."""
        assert units is not None
        is_member = (units >= self.start) & (units < self.start + self.size)
        return np.where(is_member, units - self.start, UNPRUNABLE)

    def get_column_units(self, consumer: Layer) -> np.ndarray:
        """Return the index in this group of each column of `consumer`, or UNPRUNABLE."""
        return self.to_local_indices(consumer.column_units)

    def get_candidate_mask(self, keep_mask: np.ndarray) -> np.ndarray:
        """Return a mask of the units that can be kept, given the model-wide `keep_mask` of the preceding groups."""
        return np.ones(self.size, bool)

    def reduce_width(self, width: int, fraction: float, multiple: int) -> int:
        """Return the largest allowed width below `width` and at most `width * fraction`.

        If there is none, return the minimum allowed width, but no more than `width`.
        """
        step = self._get_width_step(multiple)
        target_width = math.floor(min(width * fraction, width - 1) / step) * step
        return min(self.round_width(target_width, multiple), width)

    def round_width(self, width: float, multiple: int = 1) -> int:
        """Return the allowed width that is nearest to `width`. `multiple` does not apply to attention heads."""
        step = self._get_width_step(multiple)
        step_count = max(math.floor(width / step + 0.5), math.ceil(self.min_width / step))
        return self.size if width >= self.size else min(step_count * step, self.size)

    def _get_width_step(self, multiple: int) -> int:
        return math.lcm(self.width_multiple, 1 if self.kind == "heads" else multiple)

    def select_top_units(self, order: np.ndarray, width: int) -> np.ndarray:
        """Return `width` units of `order`, which is sorted by descending importance, balanced across the parts."""
        if not self.part_indices.any():
            return order[:width]
        part_sizes = np.bincount(self.part_indices)
        sorted_by_part = np.argsort(self.part_indices[order], kind="stable")
        relative_ranks = np.empty(self.size)
        relative_ranks[sorted_by_part] = np.concatenate([np.arange(size) / size for size in part_sizes])
        return order[np.argsort(relative_ranks, kind="stable")[:width]]


class InputColumnGroup(PruningGroup):
    """The individually prunable columns of one layer: input features, or the elements of a flattened feature map."""

    def get_column_units(self, consumer: Layer) -> np.ndarray:
        """Return the index in this group of each column of `consumer`."""
        return self.to_local_indices(consumer.selection_units)

    def get_candidate_mask(self, keep_mask: np.ndarray) -> np.ndarray:
        """Return a mask of the columns whose channels are kept in `keep_mask`."""
        return keep_mask[self.consumers[0].column_units]


GroupWidths = Mapping[PruningGroup, int]


@dataclass(frozen=True, kw_only=True)
class ConditionalBranch:
    """Layers that run only under a condition."""

    description: str  # completes "runs only ..."
    layers: list[Layer]
    inputs: list[str]  # the values that it reads
    outputs: list[str] = field(default_factory=list)  # the values through which later layers read its results
    condition: tuple[str, bool] | None = None  # the value that selects it; None if the traced graph never does
    is_training_only: bool = False


@dataclass(eq=False)
class DependencyGraph:
    """The layers and pruning groups of a traced model, and the unit of every prunable tensor index."""

    layers: list[Layer]
    groups: list[PruningGroup]
    shapes: Mapping[str, Shape]
    units: dict[str, dict[int, np.ndarray]]  # value -> axis -> the unit of each index
    parameters: dict[str, str]  # stored tensor -> its role, such as weight, bias, scale or shift
    selections: dict[str, tuple[int, np.ndarray]]  # stored weight -> (column axis, InputColumnGroup units)
    batch_norm_statistics: list[tuple[str, str, str]]  # (input, running mean, running variance)
    residual_sums: list[tuple[tuple[str, str], str]]  # (operands, output) of each sum of two same-shape activations
    operators: dict[str, str]  # output of an elementwise operator or a normalization -> operator name
    branches: list[ConditionalBranch] = field(default_factory=list)

    @cached_property
    def unit_count(self) -> int:
        """The total number of units in all groups."""
        return sum(group.size for group in self.groups)

    @cached_property
    def _unit_to_group(self) -> np.ndarray:
        return np.repeat(np.arange(len(self.groups)), [group.size for group in self.groups])

    def is_last_axis_linear(self, layer: Layer) -> bool:
        """Return whether `layer` is a dense map from the last axis of its input to the last axis of its output."""
        if layer.kind != "fc" or layer.window or layer.block_count > 1:
            return False
        input_shape = self.shapes[layer.input]
        output_shape = self.shapes[layer.output]
        return layer.input_axes == (len(input_shape) - 1,) and output_shape == (*input_shape[:-1], len(layer.row_units))

    def get_prunable_axes(self, tensor: str) -> list[tuple[int, np.ndarray]]:
        """Return (axis, units) for each prunable axis of the stored `tensor`, including input column groups."""
        axes = list(self.units.get(tensor, {}).items())
        if tensor in self.selections:
            axes.append(self.selections[tensor])
        return axes

    def count_units_by_group(self, units: np.ndarray) -> list[tuple[PruningGroup, int]]:
        """Return each group that occurs in `units`, with its number of entries."""
        group_indices, counts = np.unique(self._unit_to_group[units[units != UNPRUNABLE]], return_counts=True)
        return [(self.groups[index], int(count)) for index, count in zip(group_indices, counts, strict=True)]
