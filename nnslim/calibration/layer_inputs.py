"""View any layer as a least-squares problem: a matrix of input rows (im2col) and a 2-D weight that multiplies it."""

import math
from dataclasses import dataclass, field

import numpy as np
import torch

from nnslim.graph.dependency_graph import UNPRUNABLE, Layer, PruningGroup, TensorReader
from nnslim.graph.masks import PruningMask
from nnslim.utils.tensors import to_torch

MAX_UNFOLDED_COLUMNS = 4096  # above this, all kernel or spatial positions of a channel share one column
GAIN_DAMPING = 0.1  # an output with this fraction of the RMS gain compensates for half of the residual stream's error


def to_float_tensor(array: np.ndarray | torch.Tensor, device: str = "cpu") -> torch.Tensor:
    """Convert `array` to a float32 tensor on `device`."""
    return to_torch(array).to(device, torch.float32)


@dataclass(frozen=True)
class RowSampler:
    """Draws the same rows from every tensor of one feed that has the same leading axes."""

    padding_mask: np.ndarray | None  # False at padding positions
    max_rows: int
    seed: int
    _device_indices: dict[tuple[int, ...], torch.Tensor | None] = field(default_factory=dict, init=False)  # by shape

    def sample_rows(self, tensor: torch.Tensor, leading_axis_count: int) -> torch.Tensor:
        """Flatten the leading axes of `tensor` into rows, drop padding, and subsample to at most `max_rows`."""
        leading_shape = tuple(tensor.shape[:leading_axis_count]) or (1,)
        rows = None
        if not tensor.is_cpu:
            if leading_shape not in self._device_indices:
                self._device_indices[leading_shape] = to_torch(self._select_indices(leading_shape), str(tensor.device))
            if (device_indices := self._device_indices[leading_shape]) is not None:
                rows = tensor[device_indices.unbind()]
        elif (indices := self._select_indices(leading_shape)) is not None:
            # NumPy gathers from a view of patches five times as fast as torch.
            rows = torch.from_numpy(tensor.numpy()[tuple(indices)].reshape(indices.shape[1], -1))
        return tensor.reshape(math.prod(leading_shape), -1) if rows is None else rows.reshape(len(rows), -1)

    def _select_indices(self, leading_shape: tuple[int, ...]) -> np.ndarray | None:
        """Return the index of each sampled row along each leading axis, as (axes, rows); None if all rows are kept."""
        mask = self.padding_mask
        row_count = math.prod(leading_shape)
        if mask is not None and mask.size == row_count and not mask.all():
            is_transposed = leading_shape != mask.shape and leading_shape == mask.T.shape
            indices = np.flatnonzero(mask.T if is_transposed else mask)
        elif row_count <= self.max_rows:
            return None
        else:
            indices = np.arange(row_count)
        if len(indices) > self.max_rows:
            indices = np.random.default_rng(self.seed).choice(indices, self.max_rows, replace=False)
        return np.stack(np.unravel_index(indices, leading_shape))


class LayerInputView:
    """One layer as a matrix product.

    A column of the view is one kernel position of one input column or, if the view is folded, a whole channel.
    `columns` and `rows` map the view's columns and weight rows to the layer's. `selects_columns` is true if pruning
    may insert a column selection before the layer.
    """

    def __init__(self, layer: Layer, selects_columns: bool, device: str) -> None:
        self.layer = layer
        self.device = device
        column_count = len(layer.column_units)
        kernel_size = layer.shape[2]
        # For each channel, its indices among all (column, kernel position) pairs.
        self.fold_indices: np.ndarray | None = None
        if kernel_size > 1 and (layer.window is None or column_count * kernel_size > MAX_UNFOLDED_COLUMNS):
            self.fold_indices = np.arange(column_count * kernel_size).reshape(column_count, kernel_size)
        elif (
            column_count > MAX_UNFOLDED_COLUMNS and kernel_size == 1 and not selects_columns and layer.block_count == 1
        ):
            columns_per_unit = np.unique(layer.column_units, return_counts=True)[1]
            if UNPRUNABLE not in layer.column_units and columns_per_unit.min() == columns_per_unit.max() > 1:
                self.fold_indices = np.argsort(layer.column_units, kind="stable").reshape(len(columns_per_unit), -1)
        flat_indices = np.arange(column_count * kernel_size) if self.fold_indices is None else self.fold_indices[:, 0]
        fold_size = 1 if self.fold_indices is None else self.fold_indices.shape[1]
        self.columns = flat_indices // kernel_size
        self.rows = np.repeat(np.arange(len(layer.row_units)), fold_size)

    def get_column_units(self, group: PruningGroup) -> np.ndarray:
        """Return the unit of `group` that each column of the view reads."""
        return group.get_column_units(self.layer)[self.columns]

    def get_block_indices(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the diagonal block of each weight row, and of each column."""
        layer = self.layer
        return self.rows * layer.block_count // len(layer.row_units), self.columns // layer.shape[1]

    def read_weight_matrix(self, read_tensor: TensorReader) -> torch.Tensor:
        """Return the layer's weight as a dense matrix of shape (len(rows), len(columns))."""
        matrix = to_float_tensor(self.layer.read_matrix(read_tensor), self.device).flatten(1)
        if self.layer.block_count > 1:
            matrix = torch.block_diag(*matrix.chunk(self.layer.block_count))
        return matrix if self.fold_indices is None else matrix[:, self.fold_indices.T].flatten(0, 1)

    def apply_gain(
        self, weight: torch.Tensor, read_tensor: TensorReader, rows: np.ndarray | slice = slice(None)
    ) -> torch.Tensor:
        """Scale `weight`, which holds only `rows`, by the layer's gain. A batch norm makes raw row norms arbitrary."""
        if self.layer.gain is None:
            return weight
        row_gains = self.layer.gain.compute_values(read_tensor)[self.rows][rows]
        return to_float_tensor(row_gains, self.device)[:, None] * weight

    def compute_inverse_gain(self, read_tensor: TensorReader) -> torch.Tensor:
        """Return the damped factors that scale a residual stream to the output of the layer, which has a gain."""
        assert self.layer.gain is not None
        gain = to_float_tensor(self.layer.gain.compute_values(read_tensor), self.device)
        return gain / (gain.square() + GAIN_DAMPING**2 * gain.square().mean() + 1e-30)

    def extract_residual_rows(self, residual: np.ndarray | torch.Tensor, sampler: RowSampler) -> torch.Tensor:
        """Return the rows of `residual` that match `extract_input_rows`."""
        tensor = to_float_tensor(residual, self.device)
        return sampler.sample_rows(tensor.movedim(1, -1) if self.layer.window else tensor, tensor.ndim - 1)

    def restore_weight_layout(self, weight: torch.Tensor) -> np.ndarray:
        """Convert `weight` back to `layer.shape`: the inverse of `read_weight_matrix`."""
        layer = self.layer
        matrix = weight.cpu().numpy()
        if self.fold_indices is not None:
            matrix = matrix.reshape(len(layer.row_units), -1)[:, np.argsort(self.fold_indices.T.ravel())]
        if layer.block_count > 1:
            diagonal = np.arange(layer.block_count)
            rows_per_block = len(layer.row_units) // layer.block_count
            matrix = matrix.reshape(layer.block_count, rows_per_block, layer.block_count, -1)[diagonal, :, diagonal]
        return matrix.reshape(layer.shape)

    def extract_input_rows(
        self, layer_input: np.ndarray | torch.Tensor, pruning_mask: PruningMask | None, sampler: RowSampler
    ) -> torch.Tensor:
        """Sample rows from one batch of `layer_input`. The same rows are drawn with or without `pruning_mask`."""
        layer = self.layer
        tensor = to_float_tensor(layer_input, self.device)
        if layer.window and self.fold_indices is None:
            tensor = _extract_patches(tensor, layer)
            leading_axis_count = tensor.ndim - 1 - len(layer.window.size)
        else:
            leading_axis_count = tensor.ndim - len(layer.input_axes)
            tensor = tensor.movedim(layer.input_axes, tuple(range(leading_axis_count, tensor.ndim)))
        if self.fold_indices is not None and layer.shape[2] == 1:
            column_units = layer.column_units
            if pruning_mask is not None:
                column_units = column_units[pruning_mask.keep_mask[column_units]]
            fold_indices = np.argsort(column_units, kind="stable").reshape(-1, self.fold_indices.shape[1])
            tensor = tensor.reshape(-1, len(column_units))[:, fold_indices.T]
            leading_axis_count = 2
        rows = sampler.sample_rows(tensor, leading_axis_count)
        selected_columns = pruning_mask.get_selected_columns(layer) if pruning_mask else None
        return rows if selected_columns is None else rows[:, selected_columns]


def _extract_patches(tensor: torch.Tensor, layer: Layer) -> torch.Tensor:
    """Return the convolution patches of `tensor` as a view of shape (batch, *positions, channels, *kernel)."""
    window = layer.window
    assert window is not None
    if any(window.padding):
        tensor = torch.nn.functional.pad(tensor, [side for size in reversed(window.padding) for side in (size, size)])
    for axis, (size, dilation) in enumerate(zip(window.size, window.dilation, strict=True), 2):
        span = (size - 1) * dilation + 1
        extra_padding = span - tensor.shape[axis]
        if extra_padding > 0:  # the operator pads asymmetrically
            tensor = torch.nn.functional.pad(tensor, [0, 0] * (tensor.ndim - 1 - axis) + [0, extra_padding])
        tensor = tensor.unfold(axis, span, 1)[..., ::dilation]
    return tensor.movedim(1, 1 + len(window.size))


def has_same_padding(layer: Layer, input_shape: tuple[int, ...], output_shape: tuple[int, ...]) -> bool:
    """Return whether `layer` is a convolution with exactly one patch per output position."""
    window = layer.window
    if window is None or layer.input_axes != (1,) or input_shape[2:] != output_shape[2:]:
        return False
    return all(
        (size - 1) * dilation == 2 * padding
        for size, dilation, padding in zip(window.size, window.dilation, window.padding, strict=True)
    )
