"""Select the ridge damping of a layer on held-out rows.

The tokens of one text are correlated, so text holds far less information than its row count suggests. How much
reconstruction then overfits depends on the layer and the pruning mask: the best damping spans five orders of magnitude.
"""

import math
from collections.abc import Sequence

import torch

from nnslim.calibration.moments import ActivationBatch, InputMoments, sum_over_batches

DAMPING_GRID = (3e-3, 0.03, 0.15, 0.5, 2.0, 8.0)  # with the minimum damping in all layers, an encoder diverged 28% more
PROJECTION_SIZE = 64  # a random projection of the outputs has the same best damping at a fraction of the cost


def select_damping(
    batches: Sequence[ActivationBatch], prior: torch.Tensor, centered: bool, min_damping: float
) -> float:
    """Increase the damping from `min_damping` along `DAMPING_GRID` while the error on `held_out_mask` decreases.

    `prior` and `centered` are as for `solve_ridge`.
    """
    projection = torch.eye(len(prior))
    if len(prior) > PROJECTION_SIZE:
        projection = torch.randn(len(prior), PROJECTION_SIZE, generator=torch.Generator().manual_seed(0))
    projection = projection.to(prior.device)
    prior = projection.T @ prior
    train_batches: list[ActivationBatch] = []
    held_out_batches: list[ActivationBatch] = []
    for batch in batches:
        assert batch.y is not None and batch.held_out_mask is not None
        residual = batch.y @ projection - batch.x @ prior.T
        for split, row_mask in ((train_batches, ~batch.held_out_mask), (held_out_batches, batch.held_out_mask)):
            split.append(ActivationBatch(batch.x[row_mask], residual[row_mask], batch.row_weights[row_mask]))
    moments = InputMoments(train_batches, centered)
    target_sum = sum_over_batches(lambda batch: batch.row_weights @ batch.target, train_batches)
    intercept = centered * (target_sum / moments.total_weight).float()

    def compute_cross_product(batch: ActivationBatch) -> torch.Tensor:
        return (batch.x - moments.mean).T @ batch.apply_row_weights(batch.target - intercept)

    def compute_held_out_error(weight_update: torch.Tensor) -> float:
        def compute_batch_error(batch: ActivationBatch) -> torch.Tensor:
            predictions = (batch.x - moments.mean) @ weight_update + intercept
            return batch.row_weights @ (predictions - batch.target).square().sum(1)

        return float(sum_over_batches(compute_batch_error, held_out_batches))

    cross_covariance = sum_over_batches(compute_cross_product, train_batches) / moments.total_weight
    best_damping = min_damping
    best_error = math.inf
    for damping in (min_damping, *DAMPING_GRID):
        weight_update = moments.create_solver(damping, allow_float32=damping >= DAMPING_GRID[0])(cross_covariance)
        error = compute_held_out_error(weight_update.float())
        if error >= best_error:
            break
        best_damping = damping
        best_error = error
    return best_damping
