"""Optimal Brain Surgeon ranking, against brute-force least squares."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from nnslim.pruning import blockwise_obs
from nnslim.pruning.obs import ObsState, rank_by_elimination
from tests.helpers.least_squares import compute_residual, make_problem, seeds, to_covariance_and_weight


def rank_problems(problems, units):
    ranking = rank_by_elimination(
        [ObsState(*to_covariance_and_weight(*problem), units) for problem in problems], units.max() + 1
    )
    return ranking, lambda kept: sum(
        compute_residual(*problem, np.flatnonzero(np.isin(units, kept))) for problem in problems
    )


@given(seeds, st.integers(2, 7), st.integers(1, 2), st.integers(1, 3))
def test_elimination_matches_greedy_least_squares(seed, size, consumer_count, columns_per_unit):
    problems = [make_problem(seed + consumer, size * columns_per_unit) for consumer in range(consumer_count)]
    ranking, error = rank_problems(problems, np.tile(np.arange(size), columns_per_unit))
    keep_mask = set(range(size))
    for unit in ranking.order[::-1]:
        assert unit == min(keep_mask, key=lambda candidate: error(list(keep_mask - {candidate})))
        keep_mask.remove(unit)


@given(seeds, st.integers(8, 40), st.integers(1, 2))
def test_batched_elimination_reports_exact_errors(seed, size, consumer_count):
    ranking, error = rank_problems(
        [make_problem(seed + consumer, size) for consumer in range(consumer_count)], np.arange(size)
    )
    actual = np.array([error(ranking.order[:width]) for width in range(size + 1)])
    assert ranking.compute_errors_by_width() == pytest.approx(actual / actual[0], abs=1e-6)


def test_one_of_each_duplicate_pair_is_kept():
    rng = np.random.default_rng(0)
    x = np.tile(rng.normal(size=(200, 12)), 2) + 1e-3 * rng.normal(size=(200, 24))
    ranking, _ = rank_problems([(x, rng.normal(size=(3, 24)))], np.arange(24))
    assert sorted(ranking.order[:12] % 12) == list(range(12))


@pytest.mark.parametrize("columns_per_unit", [1, 2])
def test_blockwise_obs_finds_duplicates_across_blocks_and_important_units(monkeypatch, columns_per_unit):
    monkeypatch.setattr(blockwise_obs, "COLUMN_BLOCK_SIZE", 16 * columns_per_unit)
    rng = np.random.default_rng(0)
    x = np.tile(rng.normal(size=(400, 32, columns_per_unit)), (1, 2, 1)) + 1e-3 * rng.normal(
        size=(400, 64, columns_per_unit)
    )
    weight = rng.normal(size=(3, 64, columns_per_unit)) * np.where(np.arange(64) % 8, 1e-2, 1)[:, None]
    covariance, weight = to_covariance_and_weight(x.reshape(400, -1), weight.reshape(3, -1))
    consumer = blockwise_obs.ConsumerStatistics(
        lambda columns: covariance[columns][:, columns], weight, np.arange(64).repeat(columns_per_unit)
    )
    order = blockwise_obs.rank_units([consumer], 64).order
    assert sorted(order) == list(range(64)) and sorted(order[:4] % 32) == [0, 8, 16, 24]
