"""Run and trace modules that pack their sequences, on batches that are padded to a common length.

A batch is treated as if it held a sequence of the padded length, so that output shapes do not depend on the samples
that happen to be in it.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any
from unittest import mock

import torch
from torch import nn
from torch._subclasses import FakeTensor
from torch.nn.utils.rnn import PackedSequence
from torch.overrides import TorchFunctionMode

from nnslim.formats.torch.recurrent_op import RECURRENT_OPS, call_recurrent_op


def has_recurrent_layer(module: nn.Module) -> bool:
    return any(isinstance(submodule, nn.RNNBase) for submodule in module.modules())


def _get_function_name(function: Any) -> str:
    return getattr(function, "__name__", "").partition(".")[0]


@dataclass(frozen=True, kw_only=True)
class _PackedBatch:
    batch_sizes: torch.Tensor  # keeps the id by which the batch is found from being reused
    padded_length: int
    order: torch.Tensor  # the sample at each index of the packed batch


class PackingMode(TorchFunctionMode):
    """Runs packed sequences with PyTorch's kernels, but in any order, and unpacks them to their padded length.

    Samples are shuffled into new batches, which loses the order that `enforce_sorted` expects of a data loader. With
    `trims_padding`, sequences are unpacked to the longest length, as PyTorch does.
    """

    def __init__(self, trims_padding: bool) -> None:
        super().__init__()
        self.trims_padding = trims_padding
        self.has_packed = False
        self.has_extended_padding = False
        self._batches: dict[int, _PackedBatch] = {}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = _get_function_name(func)
        if name == "_pack_padded_sequence":
            return self._pack_batch(*args)
        batch = self._batches.get(id(args[1])) if len(args) > 1 else None
        if batch and name == "_pad_packed_sequence":
            return self._pad_batch(batch, *args)
        if batch and name in RECURRENT_OPS:
            data, batch_sizes, state, *options = args
            state = [part[:, batch.order] for part in state] if name == "lstm" else state[:, batch.order]
            outputs, *final_states = func(data, batch_sizes, state, *options)
            return outputs, *(part[:, batch.order.argsort()] for part in final_states)
        return func(*args, **(kwargs or {}))

    def _pack_batch(self, inputs: torch.Tensor, lengths: torch.Tensor, batch_first: bool) -> tuple[torch.Tensor, ...]:
        lengths, order = lengths.sort(descending=True, stable=True)
        time_major = inputs.transpose(0, 1) if batch_first else inputs
        data, batch_sizes = torch._pack_padded_sequence(time_major[:, order], lengths, False)
        self._batches[id(batch_sizes)] = _PackedBatch(
            batch_sizes=batch_sizes, padded_length=len(time_major), order=order
        )
        self.has_packed = True
        return data, batch_sizes

    def _pad_batch(self, batch: _PackedBatch, *args: Any) -> tuple[torch.Tensor, ...]:
        data, batch_sizes, batch_first, padding_value, total_length = args
        if not self.trims_padding and total_length < batch.padded_length:
            total_length = batch.padded_length
            self.has_extended_padding = True
        padded, lengths = torch._pad_packed_sequence(data, batch_sizes, False, padding_value, total_length)
        padded = padded[:, batch.order.argsort()]
        return padded.transpose(0, 1) if batch_first else padded, lengths[batch.order.argsort()]


@contextmanager
def _keep_lengths_as_tensors() -> Iterator[None]:
    """Make tolist() and numpy() of a traced tensor return it, so that lengths that are converted stay in the graph."""
    with mock.patch.multiple(FakeTensor, tolist=lambda tensor: tensor, numpy=lambda tensor: tensor):
        yield


class RecurrentTracingMode(TorchFunctionMode):
    """Traces recurrent layers as RECURRENT_OP, and a PackedSequence as its padded, time-major tensor.

    `packing` is the mode of an eager run of the module, if it has recurrent layers.
    """

    def __init__(self, packing: PackingMode | None) -> None:
        super().__init__()
        self._packing = packing
        self._lengths_by_id: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}  # batch_sizes -> (itself, lengths)
        self._active_lengths: torch.Tensor | None = None

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = _get_function_name(func)
        if name in RECURRENT_OPS and isinstance(args[2], list | tuple):
            return call_recurrent_op(name, args, self._active_lengths)
        if name == "_pack_padded_sequence":
            inputs, lengths, batch_first = args
            time_major = inputs.transpose(0, 1) if batch_first else inputs
            batch_sizes = lengths.new_zeros(time_major.shape[0])  # only its length and identity are used
            self._lengths_by_id[id(batch_sizes)] = batch_sizes, lengths
            return time_major, batch_sizes
        if name == "_pad_packed_sequence":
            return self._pad_batch(*args)
        return func(*args, **(kwargs or {}))

    def _pad_batch(self, *args: Any) -> tuple[torch.Tensor, torch.Tensor]:
        padded, batch_sizes, batch_first, padding_value, total_length = args
        _, lengths = self._lengths_by_id[id(batch_sizes)]
        if total_length > padded.shape[0]:
            padded = nn.functional.pad(padded, [0, 0] * (padded.dim() - 1) + [0, total_length - padded.shape[0]])
        is_padding = torch.arange(padded.shape[0], device=padded.device)[:, None] >= lengths.to(padded.device)
        padded = padded.masked_fill(is_padding[(..., *[None] * (padded.dim() - 2))], padding_value)
        if self._packing and self._packing.trims_padding:
            padded = padded.narrow(0, 0, lengths.max().item())
        return padded.transpose(0, 1) if batch_first else padded, lengths

    def patch_module(self, module: nn.Module) -> None:
        """Make `module`, which must be a copy, run in this mode."""
        forward = module.forward
        has_packed = self._packing and self._packing.has_packed

        def forward_in_mode(*args: Any, **kwargs: Any) -> Any:
            with self, _keep_lengths_as_tensors() if has_packed else nullcontext():
                return forward(*args, **kwargs)

        vars(forward_in_mode).update(vars(forward))  # its signature
        if has_packed:
            for layer in module.modules():
                if isinstance(layer, nn.RNNBase):
                    vars(layer)["forward"] = self._accept_padded_batches(layer)
        module.forward = forward_in_mode

    def _accept_padded_batches(self, layer: Any) -> Callable[..., Any]:
        """Return the forward() of the recurrent `layer`, extended to the PackedSequence that this mode creates."""
        forward = layer.forward

        def forward_padded(input: Any, hx: Any = None) -> Any:
            if not isinstance(input, PackedSequence):
                return forward(input, hx)
            _, self._active_lengths = self._lengths_by_id[id(input.batch_sizes)]
            hx = None if hx is None else layer.permute_hidden(hx, input.sorted_indices)
            outputs, state = forward(input.data.transpose(0, 1) if layer.batch_first else input.data, hx)
            self._active_lengths = None
            outputs = input._replace(data=outputs.transpose(0, 1) if layer.batch_first else outputs)
            return outputs, layer.permute_hidden(state, input.unsorted_indices)

        return forward_padded
