"""Means and covariances of layer inputs. All are sums over rows, so they reduce across processes."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property, partial

import torch

from nnslim.errors import NnslimError
from nnslim.utils.distributed import get_world_size, sum_across_processes
from nnslim.utils.linalg import factorize_covariance

GRAM_BLOCK_SIZE = 128


@dataclass(frozen=True)
class ActivationBatch:
    """A batch of rows of a weighted least-squares problem, with inputs `x` and targets `y`."""

    x: torch.Tensor
    y: torch.Tensor | None = None
    weights: torch.Tensor | None = None  # one per row; None means uniform
    held_out_mask: torch.Tensor | None = None  # the rows that validate the damping

    @property
    def row_weights(self) -> torch.Tensor:
        return self.x.new_ones(len(self.x)) if self.weights is None else self.weights

    @property
    def target(self) -> torch.Tensor:
        assert self.y is not None
        return self.y

    def apply_row_weights(self, values: torch.Tensor) -> torch.Tensor:
        """Multiply each row of `values` by its weight."""
        return values if self.weights is None else values * self.weights[:, None]

    @staticmethod
    def merge_batches(batches: Sequence["ActivationBatch"], target_row_count: int) -> list["ActivationBatch"]:
        """Concatenate consecutive `batches` into batches of about `target_row_count` rows."""
        row_count = sum(len(batch.x) for batch in batches)
        chunk_size = max(1, target_row_count * len(batches) // max(row_count, 1))
        merged_batches = []
        for start in range(0, len(batches), chunk_size):
            fields = zip(*(vars(batch).values() for batch in batches[start : start + chunk_size]), strict=True)
            merged_batches.append(ActivationBatch(*map(_concatenate_field, fields)))
        return merged_batches


def _concatenate_field(tensors: Sequence[torch.Tensor]) -> torch.Tensor:
    """Concatenate one field of several batches. A field that is None stays None."""
    return tensors[0] if tensors[0] is None or len(tensors) == 1 else torch.cat(list(tensors))


def sum_over_batches(
    compute_term: Callable[[ActivationBatch], torch.Tensor], batches: Iterable[ActivationBatch]
) -> torch.Tensor:
    """Sum `compute_term` over the `batches` of all processes, and return the result in float64."""
    first_batch, *other_batches = batches
    total = compute_term(first_batch)
    for batch in other_batches:
        total = total + compute_term(batch)
    return sum_across_processes(total.double())


def accumulate_gram(gram: torch.Tensor, rows: torch.Tensor) -> None:
    """Add `rows.T @ rows` to the upper block triangle of `gram` only, which halves the work."""
    for start in range(0, len(gram), GRAM_BLOCK_SIZE):
        stop = start + GRAM_BLOCK_SIZE
        gram[start:stop, start:].addmm_(rows[:, start:stop].T, rows[:, start:])


def fill_lower_triangle(gram: torch.Tensor) -> torch.Tensor:
    """Symmetrize, in place, a matrix that `accumulate_gram` has filled."""
    for start in range(0, len(gram), GRAM_BLOCK_SIZE):
        stop = start + GRAM_BLOCK_SIZE
        gram[stop:, start:stop] = gram[start:stop, stop:].T
    return gram


class InputMoments:
    """The weighted mean and covariance of `x` over `batches`.

    Pass `centered=False` for a layer with no bias to absorb the mean, which is then taken as zero.
    """

    def __init__(self, batches: Sequence[ActivationBatch], centered: bool) -> None:
        def sum_weights(batch: ActivationBatch) -> torch.Tensor:
            return torch.stack([batch.row_weights.sum(), batch.row_weights.square().sum()]).double()

        total_weight, total_squared_weight = sum_over_batches(sum_weights, batches).tolist()
        self.total_weight = total_weight
        self.effective_count = total_weight**2 / total_squared_weight
        self._batches = batches
        self._column_count = batches[0].x.shape[1]
        self.mean = batches[0].x.new_zeros(self._column_count)
        if centered:
            weighted_sum = sum_over_batches(lambda batch: batch.row_weights @ batch.x, batches)
            self.mean = (weighted_sum / self.total_weight).float()

    def _center_and_scale_rows(self, batch: ActivationBatch) -> torch.Tensor:
        rows = batch.x - self.mean
        return rows if batch.weights is None else rows.mul_(batch.weights.sqrt()[:, None])

    @cached_property
    def covariance(self) -> torch.Tensor:
        """The covariance about `mean`, in float64."""
        gram = self.mean.new_zeros(self._column_count, self._column_count)
        for batch in self._batches:
            accumulate_gram(gram, self._center_and_scale_rows(batch))
        return sum_across_processes(fill_lower_triangle(gram).double()).div_(self.total_weight)

    @cached_property
    def _low_rank_factor(self) -> torch.Tensor | None:
        """A matrix F with FᵀF = covariance, if it has few enough rows to be cheaper to solve with."""
        row_count = sum(len(batch.x) for batch in self._batches)
        if get_world_size() > 1 or 2 * row_count > self._column_count:
            return None
        rows = torch.cat([self._center_and_scale_rows(batch) for batch in self._batches])
        return rows.double() / self.total_weight**0.5

    def compute_ridge_diagonal(self, damping: float) -> torch.Tensor:
        """Return the ridge term for the covariance's diagonal. It grows with the ratio of columns to rows."""
        factor = self._low_rank_factor
        variance = self.covariance.diagonal() if factor is None else factor.square().sum(0)
        if not variance.isfinite().all():
            raise NnslimError("A layer's squared values are NaN or infinite. Check the data and weights for outliers.")
        median_variance = variance[variance > 0].median() if (variance > 0).any() else 1.0
        effective_damping = damping + 0.02 * (len(variance) / self.effective_count) ** 2
        return effective_damping * (variance + median_variance) / 2

    def compute_damped_covariance(self, damping: float) -> torch.Tensor:
        """Return a copy of the covariance with the ridge term for `damping` added."""
        damped = self.covariance.clone()
        damped.diagonal().add_(self.compute_ridge_diagonal(damping))
        return damped

    def create_solver(self, damping: float, allow_float32: bool = False) -> Callable[[torch.Tensor], torch.Tensor]:
        """Return a function that multiplies a right-hand side by the inverse of the damped covariance.

        With few rows it uses the Woodbury identity. `allow_float32` is accurate enough to compare large dampings.
        """
        factor = self._low_rank_factor
        if factor is None:
            if allow_float32:
                decomposition = torch.linalg.cholesky_ex(self.compute_damped_covariance(damping).float())
                if not decomposition.info:
                    return lambda rhs: torch.cholesky_solve(rhs.float(), decomposition.L)
            return partial(torch.cholesky_solve, input2=factorize_covariance(self.compute_damped_covariance(damping)))
        ridge = self.compute_ridge_diagonal(damping)[:, None]
        scaled_factor = factor.T / ridge
        capacitance = factor @ scaled_factor
        capacitance.diagonal().add_(1)
        cholesky = torch.linalg.cholesky(capacitance)
        return lambda rhs: rhs / ridge - scaled_factor @ torch.cholesky_solve(scaled_factor.T @ rhs, cholesky)
