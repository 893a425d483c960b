"""The optimizer interface, and Adam."""

from collections.abc import Sequence
from typing import Protocol

import torch
from torch.optim.adam import adam


class Optimizer(Protocol):
    """Updates `tensors`."""

    tensors: Sequence[torch.Tensor]

    def step(self, gradients: Sequence[torch.Tensor], lr: float) -> None:
        """Update the tensors in place, given one of `gradients` for each."""


class Adam:
    """Fused Adam. It uses torch's functional form, because `torch.optim.Adam` imports the compiler, which is slow."""

    def __init__(
        self, tensors: Sequence[torch.Tensor], *, lr_scales: Sequence[float] | None = None, epsilon: float = 1e-8
    ) -> None:
        """`lr_scales` multiplies the learning rate of each of `tensors`."""
        self.tensors = tensors
        self._epsilon = epsilon
        self._exp_avgs = [torch.zeros_like(tensor) for tensor in tensors]
        self._exp_avg_sqs = [torch.zeros_like(tensor) for tensor in tensors]
        self._step_counts = [torch.zeros((), device=tensor.device) for tensor in tensors]
        self._indices_by_scale: dict[float, list[int]] = {}
        for index, scale in enumerate(lr_scales or [1.0] * len(tensors)):
            self._indices_by_scale.setdefault(scale, []).append(index)

    @torch.no_grad()
    def step(self, gradients: Sequence[torch.Tensor], lr: float) -> None:
        """Update the tensors in place, given one of `gradients` for each."""
        for scale, indices in self._indices_by_scale.items():
            adam(
                params=[self.tensors[index] for index in indices],
                grads=[gradients[index] for index in indices],
                exp_avgs=[self._exp_avgs[index] for index in indices],
                exp_avg_sqs=[self._exp_avg_sqs[index] for index in indices],
                max_exp_avg_sqs=[],
                state_steps=[self._step_counts[index] for index in indices],
                fused=True,
                lr=lr * scale,
                amsgrad=False,
                beta1=0.9,
                beta2=0.999,
                weight_decay=0,
                eps=self._epsilon,
                maximize=False,
            )
