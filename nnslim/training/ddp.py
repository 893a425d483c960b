"""Multi-process training with DistributedDataParallel."""

from collections.abc import Callable, Sequence

import torch
from torch import nn

from nnslim.utils import distributed

LossFunction = Callable[..., torch.Tensor]


class _ParameterModule(nn.Module):
    """Registers `tensors` as parameters, so that DistributedDataParallel synchronizes their gradients."""

    def __init__(self, tensors: Sequence[torch.Tensor]) -> None:
        super().__init__()
        self._parameters.update({str(index): tensor for index, tensor in enumerate(tensors)})  # type: ignore[misc]

    def forward(self, compute_loss: Callable[[], torch.Tensor]) -> torch.Tensor:
        return compute_loss()


def wrap_data_parallel(loss_function: LossFunction, tensors: Sequence[torch.Tensor]) -> LossFunction:
    """Wrap `loss_function` so that its backward pass averages the gradients of `tensors` across processes."""
    distributed.init_distributed()
    replica = nn.parallel.DistributedDataParallel(_ParameterModule(tensors), find_unused_parameters=True)
    return lambda *batch: replica(lambda: loss_function(*batch))
