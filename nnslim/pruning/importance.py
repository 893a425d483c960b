"""Unit rankings, and the importance criteria that depend only on weight magnitude."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from nnslim.graph.dependency_graph import UNPRUNABLE, PruningGroup, TensorReader
from nnslim.graph.unit_selection import get_penalized_layers


@dataclass(frozen=True)
class UnitRanking:
    """The units of one pruning group by descending importance."""

    order: np.ndarray  # unit indices, the most important first
    costs: np.ndarray  # the squared error added by removing each unit, in the same order
    is_output_error: bool = False  # whether `costs` are errors at the model's output, comparable across groups

    @classmethod
    def from_scores(cls, scores: np.ndarray) -> "UnitRanking":
        """Rank units by descending `scores`, which also serve as their costs."""
        order = np.argsort(-scores, kind="stable")
        return cls(order, scores[order])

    def compute_errors_by_width(self) -> np.ndarray:
        """Return the error at each width from 0 up; relative to the error at width 0 unless `is_output_error`."""
        errors = np.append(np.cumsum(self.costs[::-1])[::-1], 0)
        return errors if self.is_output_error else errors / max(errors[0], 1e-300)


def _sum_by_unit(group: PruningGroup, units: np.ndarray, values: np.ndarray) -> np.ndarray:
    is_prunable = units != UNPRUNABLE
    return np.bincount(units[is_prunable], values[is_prunable], group.size)


def compute_incoming_norms(group: PruningGroup, read_tensor: TensorReader) -> np.ndarray:
    """Return the squared norm of each unit's incoming weights, or of its outgoing weights for a model input."""
    if not group.producers:
        return compute_outgoing_norms(group, read_tensor)
    norms = np.zeros(group.size)
    layers_by_weight = {layer.weight.tensor: layer for layer in reversed(group.producers)}
    for layer in layers_by_weight.values():
        matrix = layer.read_matrix(read_tensor)
        row_norms = np.einsum("rct,rct->r", matrix, matrix)
        norms += _sum_by_unit(group, group.to_local_indices(layer.row_units), row_norms)
    return norms


def compute_outgoing_norms(group: PruningGroup, read_tensor: TensorReader) -> np.ndarray:
    """Return the squared norm of each unit's outgoing weights."""
    norms = np.zeros(group.size)
    layers_by_weight = {layer.weight.tensor: layer for layer in group.consumers}
    for layer in layers_by_weight.values():
        blocks = layer.read_matrix(read_tensor).reshape(layer.block_count, -1, *layer.shape[1:])
        column_norms = np.einsum("brct,brct->bc", blocks, blocks).ravel()
        norms += _sum_by_unit(group, group.get_column_units(layer), column_norms)
    return norms


def compute_penalized_norms(group: PruningGroup, read_tensor: TensorReader) -> np.ndarray:
    """Return, for each unit, the squared norm of the weights that the trimmed penalty acts on."""
    if get_penalized_layers(group) is group.producers:
        return compute_incoming_norms(group, read_tensor)
    return compute_outgoing_norms(group, read_tensor)


MAGNITUDE_CRITERIA: dict[str, Callable[[PruningGroup, TensorReader], np.ndarray]] = {
    "l2": compute_incoming_norms,
    "trimmed": compute_penalized_norms,
}
