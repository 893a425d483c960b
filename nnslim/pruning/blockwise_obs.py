"""Blockwise Optimal Brain Surgeon, for layers too wide for full elimination (cubic time, quadratic memory).

Each round splits the remaining units into blocks, removes the cheaper half of each block and refits the rest. The last
block is ranked in full. Time and memory are then linear in the width.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch

from nnslim.graph.dependency_graph import UNPRUNABLE
from nnslim.pruning.importance import UnitRanking
from nnslim.pruning.obs import ObsState, rank_by_elimination, remove_cheapest_units
from nnslim.utils.distributed import broadcast_from_rank_zero

COLUMN_BLOCK_SIZE = 1024
# Bounds on the column count above which ranking is blockwise.
MIN_BLOCKWISE_THRESHOLD = 2048
MAX_BLOCKWISE_THRESHOLD = 8192

# A full matrix, or a function from column indices to their submatrix.
Covariance = torch.Tensor | Callable[[np.ndarray], torch.Tensor]


@dataclass(frozen=True)
class ConsumerStatistics:
    """The input covariance and weight of one layer that consumes a group."""

    covariance: Covariance
    weight: torch.Tensor
    column_units: np.ndarray

    def get_covariance_block(self, columns: np.ndarray) -> torch.Tensor:
        """Return the covariance restricted to `columns`."""
        return self.covariance(columns) if callable(self.covariance) else self.covariance[columns][:, columns]


def needs_blockwise_ranking(column_count: int, row_count: int) -> bool:
    """Return whether to rank blockwise. With far fewer rows than columns, damping makes full OBS little better."""
    threshold = min(max(2 * row_count, MIN_BLOCKWISE_THRESHOLD), MAX_BLOCKWISE_THRESHOLD)
    return broadcast_from_rank_zero(column_count > threshold)


def rank_units(consumers: Sequence[ConsumerStatistics], unit_count: int) -> UnitRanking:
    """Rank a group's units by full OBS if all `consumers` have a full covariance, and blockwise otherwise."""
    full_covariances = [consumer.covariance for consumer in consumers if not callable(consumer.covariance)]
    if len(full_covariances) == len(consumers):
        states = [
            ObsState(covariance, consumer.weight, consumer.column_units)
            for covariance, consumer in zip(full_covariances, consumers, strict=True)
        ]
        return rank_by_elimination(states, unit_count)
    consumers = [replace(consumer, weight=consumer.weight.clone()) for consumer in consumers]
    max_column_count = max(int(np.count_nonzero(consumer.column_units != UNPRUNABLE)) for consumer in consumers)
    units_per_block = max(2, COLUMN_BLOCK_SIZE * unit_count // max_column_count)
    remaining_units = np.arange(unit_count)
    order = []
    costs = []
    while len(remaining_units):
        blocks = np.array_split(remaining_units, -(-len(remaining_units) // units_per_block))
        is_last_round = len(blocks) == 1
        results = [_prune_block(consumers, units, len(units) if is_last_round else len(units) // 2) for units in blocks]
        removed_units, removed_costs = map(np.concatenate, zip(*results, strict=True))
        # The running maximum preserves the removal order within each block, even where a later removal was cheaper.
        sort_keys = np.concatenate([np.maximum.accumulate(block_costs) for _, block_costs in results])
        permutation = np.argsort(sort_keys, kind="stable")
        order.append(removed_units[permutation])
        costs.append(removed_costs[permutation])
        remaining_units = np.setdiff1d(remaining_units, removed_units)
    return UnitRanking(np.concatenate(order)[::-1].copy(), np.concatenate(costs)[::-1].copy())


def _prune_block(
    consumers: Sequence[ConsumerStatistics], units: np.ndarray, removal_count: int
) -> tuple[np.ndarray, np.ndarray]:
    """Remove `removal_count` of `units` and return them with their costs. Updates the consumers' weights in place."""
    consumer_columns = []
    states = []
    for consumer in consumers:
        columns = np.flatnonzero(np.isin(consumer.column_units, units))
        if len(columns):
            local_units = np.searchsorted(units, consumer.column_units[columns])
            states.append(ObsState(consumer.get_covariance_block(columns), consumer.weight[:, columns], local_units))
            consumer_columns.append((consumer, columns))
    if not states:  # no consumer reads these units
        return units[:removal_count], np.zeros(removal_count)
    removed_indices, costs = remove_cheapest_units(states, len(units), removal_count)
    for state, (consumer, columns) in zip(states, consumer_columns, strict=True):
        consumer.weight[:, columns[state.columns]] = state.transposed_weight.T.to(consumer.weight.dtype)
    return units[removed_indices], costs
