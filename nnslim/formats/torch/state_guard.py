"""Call a module without changing its state, even if its forward() mutates attributes, buffers or parameters."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from typing import Any

import torch
from torch import nn
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode

from nnslim.errors import RunError
from nnslim.formats.torch.nested_encoder import emulate_nested_encoders
from nnslim.formats.torch.packed_sequences import PackingMode, has_recurrent_layer
from nnslim.formats.torch.precision import upcast_emulated_matmuls
from nnslim.utils.tensors import run_in_float32


class StatePreservingModule:
    """Calls `module`, and restores its state after each call."""

    def __init__(self, module: nn.Module, writes_parameters: bool | None = None) -> None:
        """`writes_parameters` is None if unknown. The first call then finds out, by intercepting every operator."""
        self.module = module
        self.writes_parameters = writes_parameters
        self.packing = PackingMode(trims_padding=False) if has_recurrent_layer(module) else None  # of the latest call

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        try:
            return self._call_module(args, kwargs)
        except RunError:
            if not (self.packing and self.packing.has_extended_padding):
                raise
        self.packing.trims_padding = True  # forward() relies on the longest length, as in a mask of lengths.max()
        return self._call_module(args, kwargs)

    def _call_module(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        guard = _ParameterGuard(self.module) if self.writes_parameters is not False else None
        self.packing = self.packing and PackingMode(self.packing.trims_padding)
        with (
            run_in_float32(),
            _use_state_copies(self.module),
            emulate_nested_encoders(self.module),
            upcast_emulated_matmuls(self.module),
            self.packing or nullcontext(),
            guard or nullcontext(),
        ):
            output = self.module(*args, **kwargs)
        self.writes_parameters = bool(guard and guard.backups)
        return output


@contextmanager
def _use_state_copies(module: nn.Module) -> Iterator[None]:
    """Replace buffers and tensor or list attributes by copies, and restore all attributes on exit."""
    copies: dict[int, Any] = {}
    with ExitStack() as cleanup:
        for submodule in module.modules():
            for attributes in (vars(submodule), submodule._buffers):
                cleanup.callback(attributes.update, dict(attributes))
                cleanup.callback(attributes.clear)
                for name, value in attributes.items():
                    if isinstance(value, torch.Tensor) or type(value) is list:
                        if id(value) not in copies:
                            copies[id(value)] = value.clone() if isinstance(value, torch.Tensor) else list(value)
                        attributes[name] = copies[id(value)]
        yield


class _ParameterGuard(TorchDispatchMode):
    """Restores parameters that are modified in place, as by an embedding's max_norm.

    A parameter is copied only before its first write, since copying all of them would double the memory.
    """

    supports_higher_order_operators = True

    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self._parameters_by_storage: dict[int, list[torch.Tensor]] = {}
        for parameter in module.parameters():
            if parameter.layout == torch.strided:
                pointer = parameter.untyped_storage().data_ptr()
                self._parameters_by_storage.setdefault(pointer, []).append(parameter.data)
        self.backups: list[tuple[torch.Tensor, torch.Tensor]] = []

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # otherwise the first call imports torch._dynamo

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if isinstance(func, torch._ops.OpOverload) and func._schema.is_mutable:
            for target in pytree.tree_leaves((args[0], kwargs.get("out"))):
                if isinstance(target, torch.Tensor) and target.layout == torch.strided:
                    parameters = self._parameters_by_storage.pop(target.untyped_storage().data_ptr(), [])
                    self.backups += [(parameter, parameter.clone()) for parameter in parameters]
        return func(*args, **kwargs)

    def __exit__(self, *exc_info: Any) -> None:
        super().__exit__(*exc_info)
        for parameter, backup in self.backups:
            parameter.copy_(backup)
