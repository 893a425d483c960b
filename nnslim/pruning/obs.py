"""Optimal Brain Surgeon (OBS): rank units by the consumers' error when a unit is removed and the others are refitted.

With P the inverse covariance of a layer's input and W its weight, removing the columns b costs
tr(W_b P_bb⁻¹ W_bᵀ); the weight update is W ← W − W_b P_bb⁻¹ P_b, and P takes the same update.
"""

from collections.abc import Sequence

import numpy as np
import torch

from nnslim.graph.dependency_graph import UNPRUNABLE
from nnslim.pruning.importance import UnitRanking
from nnslim.utils.linalg import factorize_covariance


class ObsState:
    """P and Wᵀ of one consumer of a group, restricted to the remaining columns.

    `column_units` gives the unit that each column of `weight` reads, or `UNPRUNABLE`.
    """

    def __init__(self, covariance: torch.Tensor, weight: torch.Tensor, column_units: np.ndarray) -> None:
        # P is symmetric; transposing makes it row-major.
        self.inverse = torch.cholesky_inverse(factorize_covariance(covariance)).T
        self.transposed_weight = weight.T.to(torch.float64, copy=True, memory_format=torch.contiguous_format)
        self.columns = np.arange(len(column_units))  # the original indices of the remaining columns, in storage order
        self._column_units = column_units
        self.has_one_column_per_unit = np.bincount(column_units[column_units != UNPRUNABLE]).max() == 1

    @property
    def units(self) -> np.ndarray:
        """The unit of each remaining column."""
        return self._column_units[self.columns]

    def compute_removal_costs(self, unit_count: int) -> np.ndarray:
        """Return the error added by removing each unit alone; 0 for units with no remaining column."""
        costs = np.zeros(unit_count)
        units = self.units
        prunable_columns = np.argsort(units, kind="stable")[np.count_nonzero(units == UNPRUNABLE) :]
        block_sizes = np.bincount(units[prunable_columns])[units[prunable_columns]]
        for block_size in np.unique(block_sizes):
            blocks = prunable_columns[block_sizes == block_size].reshape(-1, block_size)
            if block_size == 1:
                block_costs = (self.transposed_weight.norm(dim=1).square() / self.inverse.diagonal())[blocks[:, 0]]
            else:
                weights = self.transposed_weight[blocks]
                inverses = self.inverse[blocks[:, :, None], blocks[:, None]]
                block_costs = torch.linalg.solve(inverses, weights @ weights.mT).diagonal(dim1=1, dim2=2).sum(1)
            costs[units[blocks[:, 0]]] = block_costs.cpu().numpy()
        return costs

    def extract_submatrices(self, units: np.ndarray) -> np.ndarray:
        """Return P and WᵀW for `units`, stacked. A unit that this layer does not read gets a zero-weight column."""
        is_present = np.isin(units, self.units)
        order = np.argsort(self.units)
        columns = order[np.searchsorted(self.units, units[is_present], sorter=order)]
        weights = self.transposed_weight[columns]
        submatrices = np.stack([np.eye(len(units)), np.zeros((len(units),) * 2)])
        present_index = np.ix_(is_present, is_present)
        submatrices[0][present_index] = self.inverse[columns][:, columns].cpu()
        submatrices[1][present_index] = (weights @ weights.T).cpu()
        return submatrices

    def remove_units(self, units: np.ndarray) -> None:
        """Apply the OBS update in place. The last columns move into the gaps, which is far cheaper than copying P."""
        is_removed = np.isin(self.units, units)
        kept_count = len(is_removed) - np.count_nonzero(is_removed)
        gap_indices = np.flatnonzero(is_removed[:kept_count])
        tail_indices = kept_count + np.flatnonzero(~is_removed[kept_count:])
        self.columns[gap_indices] = self.columns[tail_indices]
        removed, gaps, tail = (
            torch.from_numpy(indices).to(self.inverse.device)
            for indices in (np.flatnonzero(is_removed), gap_indices, tail_indices)
        )
        inverse_rows = self.inverse[removed]
        removed_weight = self.transposed_weight[removed]
        pivot_block = inverse_rows[:, removed]
        for matrix in (self.transposed_weight, self.inverse, self.inverse.T, inverse_rows.T):
            matrix[gaps] = matrix[tail]
        inverse_rows = inverse_rows[:, :kept_count]
        multipliers = torch.linalg.solve(pivot_block, inverse_rows).T
        self.transposed_weight = self.transposed_weight[:kept_count].addmm_(multipliers, removed_weight, alpha=-1)
        self.inverse = self.inverse[:kept_count, :kept_count].addmm_(multipliers, inverse_rows, alpha=-1)
        self.columns = self.columns[:kept_count]


def rank_by_elimination(states: Sequence[ObsState], unit_count: int) -> UnitRanking:
    """Greedily remove all units; the last one removed is the most important."""
    order, costs = remove_cheapest_units(states, unit_count, removal_count=unit_count)
    return UnitRanking(order[::-1].copy(), costs[::-1].copy())


def remove_cheapest_units(
    states: Sequence[ObsState], unit_count: int, removal_count: int
) -> tuple[np.ndarray, np.ndarray]:
    """Remove `removal_count` units from `states`. Return them in removal order, with the error that each adds."""
    remaining_units = np.arange(unit_count)
    order: list[int] = []
    costs: list[float] = []
    while (pending_count := removal_count - len(order)) > 0:
        unit_costs = np.sum([state.compute_removal_costs(unit_count) for state in states], axis=0)
        sorted_units = remaining_units[np.argsort(unit_costs[remaining_units], kind="stable")]
        if all(state.has_one_column_per_unit for state in states):
            step_size = max(1, min(len(remaining_units) // 4, max(48, unit_count // 48), pending_count))
            removed_units, removed_costs = _select_units_greedily(states, sorted_units[: 2 * step_size], step_size)
        else:
            step_size = max(1, min(len(remaining_units) // 24, pending_count))
            removed_units = sorted_units[:step_size]
            removed_costs = unit_costs[removed_units]
        for state in states:
            state.remove_units(removed_units)
        remaining_units = np.setdiff1d(remaining_units, removed_units)
        order += removed_units.tolist()
        costs += removed_costs.tolist()
    return np.array(order, int), np.array(costs).clip(0)


def _select_units_greedily(
    states: Sequence[ObsState], candidates: np.ndarray, count: int
) -> tuple[np.ndarray, np.ndarray]:
    """Select `count` of `candidates` by exact greedy removal, and return them with their costs.

    Costs are updated after each removal: two duplicate units both have zero cost, but only until one is removed.
    """
    inverse, gram = np.stack([state.extract_submatrices(candidates) for state in states], axis=1)
    selected_indices = np.empty(count, int)
    selected_costs = np.empty(count)
    inverse_diagonal = inverse.diagonal(0, 1, 2).copy()
    gram_diagonal = gram.diagonal(0, 1, 2).copy()
    exclusion_penalty = np.zeros(len(candidates))
    # Each step's low-rank update is stored as vectors, and applied only to the one row that a later step needs.
    multipliers, inverse_rows, gram_updates = np.zeros((3, len(states), count, len(candidates)))
    for step in range(count):
        costs = (gram_diagonal / np.maximum(inverse_diagonal, 1e-300)).sum(axis=0) + exclusion_penalty
        pivot = costs.argmin()
        selected_indices[step] = pivot
        selected_costs[step] = costs[pivot]
        exclusion_penalty[pivot] = np.inf
        pivot_multipliers = multipliers[:, None, :, pivot]
        inverse_row = inverse[:, pivot] - (pivot_multipliers @ inverse_rows)[:, 0]
        gram_correction = pivot_multipliers @ gram_updates + gram_updates[:, None, :, pivot] @ multipliers
        gram_row = gram[:, pivot] - gram_correction[:, 0]
        multiplier = inverse_row / inverse_row[:, pivot, None]
        gram_update = gram_row - gram_row[:, pivot, None] / 2 * multiplier
        multipliers[:, step] = multiplier
        inverse_rows[:, step] = inverse_row
        gram_updates[:, step] = gram_update
        inverse_diagonal -= multiplier * inverse_row
        gram_diagonal -= 2 * multiplier * gram_update
        inverse_diagonal[:, pivot] = 1
    return candidates[selected_indices], selected_costs
