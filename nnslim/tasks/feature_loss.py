"""Feature distillation: a loss on the residual stream between the blocks of a deep model."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import numpy as np

from nnslim.tasks.base import Task

if TYPE_CHECKING:
    from torch import Tensor

FEATURE_LOSS_WEIGHT = 40.0  # relative to the output loss: hidden states are the stronger signal in a short run


@dataclass(frozen=True)
class HiddenStateTask(Task):
    """A hidden state that is distilled but never scored.

    `kept_indices` maps each pruned axis to the teacher's indices that remain in the student.
    """

    name = "hidden"
    metrics = ()

    kept_indices: Mapping[int, np.ndarray] = field(default_factory=dict)
    _index_tensors: "dict[int, Tensor]" = field(default_factory=dict, init=False, repr=False, compare=False)

    def compute_soft_target(self, teacher: "Tensor", scale: "Tensor | float") -> "Tensor":
        return teacher.bfloat16()

    def compute_distillation_loss(
        self, output: "Tensor", target: "Tensor", mask: "Tensor | None", scale: "Tensor | float"
    ) -> "Tensor":
        """Return the relative squared error per token (per sample for other shapes), which outliers cannot dominate."""
        for axis in self.kept_indices:
            target = target.index_select(axis, self._get_index_tensor(axis, target))
        has_padding = mask is not None and output.shape[:-1] == mask.shape
        target = _flatten_to_vectors(target).float()
        squared_errors = (_flatten_to_vectors(output) - target).square().sum(1)
        relative_errors = squared_errors / target.square().sum(1).clamp_min(1e-12)
        return FEATURE_LOSS_WEIGHT * compute_masked_mean(relative_errors, mask if has_padding else None)

    def _get_index_tensor(self, axis: int, target: "Tensor") -> "Tensor":
        """Return the kept indices along `axis` on the device of `target`, copying them there once."""
        import torch

        if axis not in self._index_tensors:
            indices = np.arange(target.shape[axis])[self.kept_indices[axis]]
            self._index_tensors[axis] = torch.from_numpy(indices).to(target.device)
        return self._index_tensors[axis]


def compute_masked_mean(values: "Tensor", mask: "Tensor | None") -> "Tensor":
    """Return the mean of `values` where the equally large `mask` is true, without a GPU synchronization."""
    if mask is None:
        return values.mean()
    return values.where(mask.reshape(values.shape), 0).sum() / mask.sum().clamp_min(1)


def _flatten_to_vectors(hidden_state: "Tensor") -> "Tensor":
    return hidden_state.flatten(0, 1) if hidden_state.ndim == 3 else hidden_state.flatten(1)
