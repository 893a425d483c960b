"""The trimmed group ℓ1 penalty on torch tensors, for use in any training loop."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch

from nnslim.trimmed.penalty import TrimmingWeights, compute_shrink_factors


class UnitSlices(NamedTuple):
    """A tensor whose slice i along `axis` belongs to unit `units[i]`: by default unit i, and no unit for -1."""

    tensor: torch.Tensor
    axis: int
    units: np.ndarray | None = None


class TrimmedPenalty:
    """Drives all but `keep` units of one layer to zero, and leaves those unpenalized. `keep=0` is group ℓ1.

    `weights` is a tensor whose slices along `axis` are the units, or a sequence of (tensor, axis) pairs. `lam` is the
    penalty strength λ. `rate` and `start` are the step size and the initial value of the trimming weights w. Units are
    ranked by their norm times `worth`, such as the standard deviation of their activations.

    Either call `step(lr)` after each optimizer step, which gives exact zeros, or add `penalty()` to the loss and call
    `update()` after each optimizer step.
    """

    def __init__(
        self,
        weights: torch.Tensor | Sequence[tuple[torch.Tensor, int] | UnitSlices],
        keep: int,
        lam: float,
        axis: int = 1,
        rate: float = 0.01,
        start: np.ndarray | None = None,
        worth: np.ndarray | float = 1.0,
    ) -> None:
        if isinstance(weights, torch.Tensor):
            parts = [UnitSlices(weights, axis)]
        else:
            parts = [UnitSlices(*part) for part in weights]
        if not all(-part.tensor.ndim <= part.axis < part.tensor.ndim for part in parts):
            raise ValueError("A tensor has no such axis. Pass the axis that indexes the units.")
        if len({part.tensor.shape[part.axis] for part in parts if part.units is None}) > 1:
            raise ValueError("Every tensor must have the same number of units along its axis.")
        units_by_part = [
            np.arange(part.tensor.shape[part.axis]) if part.units is None else part.units for part in parts
        ]
        self.size = max(int(units.max()) for units in units_by_part) + 1
        self.lam = lam
        self.rate = rate
        if not 0 <= keep <= self.size:
            raise ValueError(f"keep must be between 0 and the {self.size} units, not {keep}.")
        if not (lam >= 0 and rate >= 0):
            raise ValueError(f"lam and rate must be 0 or more, not {lam} and {rate}.")
        self.trimming = TrimmingWeights(self.size, keep, start)
        self.worth = np.broadcast_to(worth, self.size)
        self._parts: list[tuple[torch.Tensor, int, torch.Tensor]] = []
        weight_count = 0
        for part, units in zip(parts, units_by_part, strict=True):
            unit_indices = torch.as_tensor(units % (self.size + 1), device=part.tensor.device)  # -1 becomes `size`
            self._parts.append((part.tensor, part.axis % part.tensor.ndim, unit_indices))
            weight_count += part.tensor.numel() * (units >= 0).mean()
        self.length = weight_count / self.size  # the mean number of weights per unit

    def norms(self, tensors: Sequence[torch.Tensor] | None = None) -> torch.Tensor:
        """Return the ℓ2 norm of each unit in the penalized tensors, or in `tensors` of the same shapes."""
        # The offset keeps the gradient finite at zero. In float16 it would underflow, and the sums would overflow.
        squared_norms = self._parts[0][0].new_full([self.size + 1], 1e-30, dtype=torch.float32)
        for index, (penalized_tensor, axis, units) in enumerate(self._parts):
            squares = (penalized_tensor if tensors is None else tensors[index]).float().square()
            other_axes = [other for other in range(squares.ndim) if other != axis]
            squared_norms = squared_norms.index_add(0, units, squares.sum(other_axes) if other_axes else squares)
        return squared_norms[:-1].sqrt()

    def __call__(self, tensors: Sequence[torch.Tensor] | None = None) -> torch.Tensor:
        """Return λ Σ w‖θ‖, differentiable in θ: the penalized tensors, or `tensors` of the same shapes."""
        norms = self.norms(tensors)
        return self.lam * (norms @ torch.from_numpy(self.trimming.weights).to(norms))

    @torch.no_grad()
    def update(self, norms: torch.Tensor | None = None) -> None:
        """Take a step on w. Norms are divided by the `keep`-th largest, so that `rate` is scale-invariant."""
        scores = self.worth * (self.norms() if norms is None else norms).numpy(force=True)
        keep_count = self.trimming.h
        if keep_count and np.isfinite(scores).all():
            reference_score = max(np.partition(scores, -keep_count)[-keep_count], 1e-3 * scores.mean(), 1e-30)
            self.trimming.step(scores / reference_score, self.rate)

    @torch.no_grad()
    def step(self, lr: float) -> None:
        """Take an in-place proximal step on the tensors with the learning rate `lr`, and then a step on w."""
        norms = self.norms()
        thresholds = lr * self.lam * torch.from_numpy(self.trimming.weights).to(norms)
        factors = compute_shrink_factors(norms, thresholds)
        padded_factors = torch.cat([factors, factors.new_ones(1)])
        for tensor, axis, units in self._parts:
            broadcast_shape = [-1 if index == axis else 1 for index in range(tensor.ndim)]
            tensor.mul_(padded_factors[units].view(broadcast_shape))
        self.update(norms * factors + 1e-30)

    def kept(self) -> np.ndarray:
        """Return the sorted indices of the units to keep."""
        return self.trimming.get_kept_indices(self.worth * self.norms().numpy(force=True))
