"""Records a call on the CPU as a list of ATen operators that write to fixed buffers.

A view of a fixed buffer stays valid, so a replay runs no view operator, and those are most of a backward pass.
"""

from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any

import torch
from torch._ops import OpOverload
from torch.overrides import TorchFunctionMode
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode

MAX_BUFFER_BYTES = 32 << 20  # beyond the processor's cache, reusing freed memory is faster than fixed buffers
_UNRECORDABLE_TAGS = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape, torch.Tag.inplace_view}
_HOST_READS = (torch.Tensor.tolist, torch.Tensor.numpy, torch.Tensor.__array__)  # these bypass the dispatcher


class CpuRecorder:
    """The `Recorder` of the CPU."""

    def __init__(self) -> None:
        self._free_bytes = MAX_BUFFER_BYTES

    def record_call(self, call: Callable[[], Any]) -> tuple[Any, Callable[[], Any] | None]:
        """Run `call` and record it, unless a shape or a branch in it could depend on the values of a tensor."""
        with _HostReadDetector() as detector, _OperatorLog(self._free_bytes) as log:
            result = call()
        if detector.has_read or not log.is_recordable:
            return result, None
        self._free_bytes = log.free_bytes
        operations = log.operations

        def replay_operations() -> Any:
            with torch.inference_mode():
                for operation in operations:
                    operation()
            return result

        return result, replay_operations


class _HostReadDetector(TorchFunctionMode):
    has_read = False

    def __torch_function__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        self.has_read |= func in _HOST_READS
        return func(*args, **kwargs or {})


class _OperatorLog(TorchDispatchMode):
    supports_higher_order_operators = True

    def __init__(self, free_bytes: int) -> None:
        super().__init__()
        self.operations: list[Callable[[], object]] = []
        self.is_recordable = True
        self.free_bytes = free_bytes

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # True would import the compiler, which takes seconds

    def __torch_dispatch__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        result = func(*args, **kwargs)
        self.is_recordable = self.is_recordable and self.free_bytes > 0 and _is_recordable(func)
        if not self.is_recordable or func.is_view or func is torch.ops.aten._unsafe_view.default:
            return result
        operation = partial(func, *args, **kwargs)
        if not func._schema.is_mutable:
            buffers = pytree.tree_leaves(result)
            self.free_bytes -= sum(buffer.nbytes for buffer in buffers if buffer is not None)
            if out_overload := _find_out_overload(func):
                operation = partial(out_overload, *args, **kwargs, **{out_overload._schema.arguments[-1].name: result})
            else:
                operation = partial(_copy_results, operation, buffers)
        self.operations.append(operation)
        return result


@cache
def _is_recordable(operator: Any) -> bool:
    if not isinstance(operator, OpOverload) or operator.namespace != "aten":
        return False
    schema = operator._schema
    returns_tensors = all("Tensor" in str(value.type) for value in schema.returns)
    returns_new_tensor = any(value.alias_info is None for value in schema.returns)
    # lift_fresh is `torch.tensor(...)`, whose initial values a replay would not restore.
    has_hidden_write = operator is torch.ops.aten.lift_fresh.default or (schema.is_mutable and returns_new_tensor)
    reads_grad_mode = operator is torch.ops.aten.mkldnn_rnn_layer.default  # a replay would get no workspace from it
    return (
        returns_tensors and not (has_hidden_write or reads_grad_mode) and _UNRECORDABLE_TAGS.isdisjoint(operator.tags)
    )


@cache
def _find_out_overload(operator: OpOverload) -> OpOverload | None:
    """Return the overload that has the arguments of `operator`, and one more to which it writes the result."""
    signature = [(argument.name, str(argument.type)) for argument in operator._schema.arguments]
    for name in operator.overloadpacket.overloads():
        overload = getattr(operator.overloadpacket, name)
        arguments = overload._schema.arguments
        input_signature = [(argument.name, str(argument.type)) for argument in arguments[:-1]]
        if arguments and arguments[-1].is_out and input_signature == signature:
            return overload
    return None


def _copy_results(operation: Callable[[], Any], buffers: list[torch.Tensor | None]) -> None:
    results = operation()
    for buffer, result in zip(buffers, [results] if isinstance(results, torch.Tensor) else results, strict=True):
        if buffer is not None:
            buffer.copy_(result)
