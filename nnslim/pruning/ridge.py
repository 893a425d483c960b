"""Weighted ridge regression, regularized toward a prior weight."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

import torch

from nnslim.calibration.moments import ActivationBatch, InputMoments, sum_over_batches
from nnslim.config.compute_budget import get_compute_budget
from nnslim.pruning.target_relaxation import TargetRelaxation
from nnslim.utils.linalg import factorize_covariance

MAX_RELAXATION_FLOPS = 6e9  # for all target relaxation iterations of one layer

LinearFit = tuple[torch.Tensor, torch.Tensor]  # (weight, intercept)
# (Cholesky factor of the input covariance, weight of shape (inputs, outputs)) -> the nearest feasible weight
WeightConstraint = Callable[[torch.Tensor, torch.Tensor], torch.Tensor]


def solve_ridge(
    batches: Sequence[ActivationBatch],
    prior: torch.Tensor,
    centered: bool,
    damping: float,
    relaxation: TargetRelaxation | None = None,
    constraint: WeightConstraint | None = None,
) -> LinearFit:
    """Return the weight and intercept that best map `x` to `y` over `batches`.

    `damping` shrinks the weight toward `prior`, of shape (outputs, inputs). The intercept is zero unless `centered`.
    With `relaxation`, fitting alternates with projecting the targets, accelerated by Nesterov momentum.
    `constraint` is applied to the weight after each fit.
    """
    moments = InputMoments(batches, centered)
    solve = moments.create_solver(damping)
    prior_term = (moments.compute_ridge_diagonal(damping) * prior).T
    project_weight = None
    if constraint:
        project_weight = partial(constraint, factorize_covariance(moments.compute_damped_covariance(damping)))
    batches = [replace(batch, x=batch.x - moments.mean) for batch in batches]
    # Rounding leaves the centered inputs with a small nonzero mean.
    residual_mean = sum_over_batches(lambda batch: batch.row_weights @ batch.x, batches) / moments.total_weight

    def fit_targets(get_target: Callable[[ActivationBatch], torch.Tensor]) -> LinearFit:
        def compute_sums(batch: ActivationBatch) -> torch.Tensor:
            weighted_target = batch.apply_row_weights(get_target(batch))
            return torch.vstack([batch.x.T @ weighted_target, weighted_target.sum(0)])

        means = sum_over_batches(compute_sums, batches) / moments.total_weight
        intercept = means[-1] * centered
        weight = solve(means[:-1] - torch.outer(residual_mean, intercept) + prior_term)
        if project_weight:
            weight = project_weight(weight)
        return weight.float(), intercept.float()

    fit = previous_fit = fit_targets(lambda batch: batch.target)
    iteration_count = 0
    if relaxation:
        flops_per_iteration = 4 * moments.total_weight * prior.numel()
        max_flops = get_compute_budget().scale_work(MAX_RELAXATION_FLOPS)
        iteration_count = min(relaxation.max_iterations, int(max_flops / flops_per_iteration))
    projections = {
        id(batch): relaxation.create_projection(batch.target) for batch in batches if relaxation and iteration_count
    }

    def project_target(weight: torch.Tensor, intercept: torch.Tensor, batch: ActivationBatch) -> torch.Tensor:
        return projections[id(batch)](torch.addmm(intercept, batch.x, weight))

    for iteration in range(iteration_count):
        momentum = iteration / (iteration + 3)
        weight, intercept = (
            current + momentum * (current - previous) for current, previous in zip(fit, previous_fit, strict=True)
        )
        previous_fit = fit
        fit = fit_targets(partial(project_target, weight, intercept))
    weight, intercept = fit
    return weight.T, intercept - moments.mean @ weight
