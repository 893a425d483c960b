"""SOAP (Vyas et al., 2024): Adam in the eigenbasis of each matrix's gradient covariance.

A small student must fit its teacher closely, and its inputs and units are strongly correlated. Adam converges slowly
on such ill-conditioned problems, and the change of basis removes most of the correlation. The moments of all tensors
are stored in flat buffers, because call overhead dominates the step time of a small network.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch

from nnslim.config.compute_budget import get_compute_budget
from nnslim.training.recording import RecordedFunction

BETAS = 0.9, 0.99
GRAM_UPDATE_INTERVAL = 4  # steps
MIN_VECTOR_SCALE = 0.05  # lower bound on the relative learning-rate scale of a vector, which may be initialized to zero


class _Preconditioner:
    """The left and right eigenbases of one matrix. A basis of None stands for the identity."""

    def __init__(self, shape: tuple[int, int], max_dim: int, template: torch.Tensor) -> None:
        """`template` supplies the dtype and the device."""
        self.grams = [template.new_zeros(dim, dim) if 1 < dim <= max_dim and min(shape) > 1 else None for dim in shape]
        self.bases = [None if gram is None else torch.zeros_like(gram).fill_diagonal_(1) for gram in self.grams]
        self._transposed_bases = [None if basis is None else basis.T for basis in self.bases]

    def update_grams(self, gradient: torch.Tensor) -> None:
        for gram, matrix in zip(self.grams, (gradient, gradient.T), strict=True):
            if gram is not None:
                gram.addmm_(matrix, matrix.T, beta=BETAS[1] ** GRAM_UPDATE_INTERVAL)

    def update_bases(self) -> None:
        for basis, gram in zip(self.bases, self.grams, strict=True):
            if basis is not None and gram is not None:
                basis.copy_(_compute_eigenvectors(gram))  # in place, because a CUDA graph holds its address

    def project(self, matrix: torch.Tensor, out: torch.Tensor) -> None:
        """Write `left.T @ matrix @ right` to `out`."""
        left_transposed, right = self._transposed_bases[0], self.bases[1]
        if right is not None:
            torch.mm(matrix if left_transposed is None else left_transposed.mm(matrix), right, out=out)
        elif left_transposed is not None:
            torch.mm(left_transposed, matrix, out=out)
        else:
            out.copy_(matrix)

    def add_back_projection(self, matrix: torch.Tensor, target: torch.Tensor, alpha: float) -> torch.Tensor:
        """Add `alpha * left @ matrix @ right.T` to `target` in place, and return `target`."""
        left, right_transposed = self.bases[0], self._transposed_bases[1]
        if right_transposed is not None:
            return target.addmm_(matrix if left is None else left.mm(matrix), right_transposed, alpha=alpha)
        if left is not None:
            return target.addmm_(left, matrix, alpha=alpha)
        return target.add_(matrix, alpha=alpha)


def _compute_eigenvectors(gram: torch.Tensor) -> torch.Tensor:
    """Return the eigenvectors sorted by eigenvalue, so that second moments carry over from the previous basis."""
    normalized = (gram / gram.diagonal().max().clamp_min(1e-30)).nan_to_num(0, 0, 0).double()
    normalized.diagonal().add_(1e-7)
    return torch.linalg.eigh(normalized).eigenvectors


class Soap:
    """The SOAP optimizer. Each tensor is treated as a matrix of its first axis by its remaining axes."""

    def __init__(
        self,
        tensors: Sequence[torch.Tensor],
        max_preconditioner_dim: int,
        macs_per_step: float,
        *,
        relative_lr: bool = True,
        use_recording: bool = False,
    ) -> None:
        """Precondition dimensions up to `max_preconditioner_dim`, and update the bases in a tenth of the step cost.

        With `relative_lr`, the learning rate is multiplied by the initial RMS of each tensor.
        """
        self.tensors = tensors
        self._matrices = [tensor.detach().view(len(tensor) if tensor.ndim else 1, -1) for tensor in tensors]
        self._preconditioners = [
            _Preconditioner((len(matrix), matrix.shape[1]), max_preconditioner_dim, matrix) for matrix in self._matrices
        ]
        self._lr_scales = [_compute_lr_scale(matrix) if relative_lr else 1.0 for matrix in self._matrices]
        element_count = sum(matrix.numel() for matrix in self._matrices)
        self._projected = tensors[0].new_zeros(element_count)  # the gradients in the eigenbases
        self._updates = tensors[0].new_zeros(element_count)
        self._adam_step = tensors[0].new_zeros(())
        self._exp_avg = tensors[0].new_zeros(element_count)
        self._exp_avg_sq = tensors[0].new_zeros(element_count)
        self._projected_views = self._split_into_matrices(self._projected)
        self._update_views = self._split_into_matrices(self._updates)
        self._exp_avg_views = self._split_into_matrices(self._exp_avg)
        dims = [
            len(gram) for preconditioner in self._preconditioners for gram in preconditioner.grams if gram is not None
        ]
        # The MACs that take the same time. Unlike a step, an eigendecomposition gains little from more cores or a GPU.
        basis_update_macs = get_compute_budget().scale_speed(sum(20 * dim**3 + 4000 * dim**2 for dim in dims))
        self._max_basis_interval = max(20, math.ceil(10 * basis_update_macs / macs_per_step))
        self._step_count = 0
        self._next_basis_step = 1
        self._gram_function: Callable[..., None] = self._update_grams
        self._update_function: Callable[..., None] = self._update_tensors
        if use_recording and tensors[0].is_cuda:
            self._gram_function = RecordedFunction(self._update_grams, tensors[0].device)
            self._update_function = RecordedFunction(self._update_tensors, tensors[0].device)

    def _split_into_matrices(self, flat: torch.Tensor) -> list[torch.Tensor]:
        segments = flat.split([matrix.numel() for matrix in self._matrices])
        return [segment.view_as(matrix) for segment, matrix in zip(segments, self._matrices, strict=True)]

    def step(self, gradients: Sequence[torch.Tensor], lr: float) -> None:
        """Update the tensors in place, given one of `gradients` for each."""
        self._step_count += 1
        gradients = [gradient.reshape(matrix.shape) for gradient, matrix in zip(gradients, self._matrices, strict=True)]
        if self._step_count % GRAM_UPDATE_INTERVAL == 1 or self._step_count < 4 * GRAM_UPDATE_INTERVAL:
            self._gram_function(gradients)
        if self._step_count == self._next_basis_step:
            self._update_bases()
        # A CUDA graph would record a Python number as a constant.
        self._update_function(gradients, self._updates.new_full((), lr) if self._updates.is_cuda else lr)

    def _update_grams(self, gradients: Sequence[torch.Tensor]) -> None:
        for preconditioner, gradient in zip(self._preconditioners, gradients, strict=True):
            preconditioner.update_grams(gradient)

    def _update_tensors(self, gradients: Sequence[torch.Tensor], lr: Any) -> None:
        for preconditioner, gradient, view in zip(self._preconditioners, gradients, self._projected_views, strict=True):
            preconditioner.project(gradient, out=view)
        # Adam's step from zero is its update. The fused kernel reads each buffer once.
        torch._fused_adam_(
            [self._updates.zero_()],
            [self._projected],
            [self._exp_avg],
            [self._exp_avg_sq],
            [],
            [self._adam_step.add_(1)],
            lr=lr,
            beta1=BETAS[0],
            beta2=BETAS[1],
            weight_decay=0.0,
            eps=1e-12,
            amsgrad=False,
            maximize=False,
        )
        # After a basis update, a first moment can be divided by the near-zero second moment of another direction.
        self._updates.clamp_(-lr, lr)
        for preconditioner, matrix, update, lr_scale in zip(
            self._preconditioners, self._matrices, self._update_views, self._lr_scales, strict=True
        ):
            preconditioner.add_back_projection(update, matrix, alpha=lr_scale)

    def _update_bases(self) -> None:
        """Recompute the eigenbases, and convert the first moments to them."""
        for preconditioner, exp_avg in zip(self._preconditioners, self._exp_avg_views, strict=True):
            unprojected = preconditioner.add_back_projection(exp_avg, torch.zeros_like(exp_avg), alpha=1)
            preconditioner.update_bases()
            preconditioner.project(unprojected, out=exp_avg)
        self._next_basis_step += min(8 * self._step_count, self._max_basis_interval)


def _compute_lr_scale(matrix: torch.Tensor) -> float:
    rms = float(matrix.square().mean().sqrt())
    return rms if min(matrix.shape) > 1 else max(rms, MIN_VECTOR_SCALE)
