"""Run a half-precision module, or only its matrix multiplications, in float32."""

import re
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch.fx.node import map_aggregate
from torch.overrides import TorchFunctionMode

from nnslim.utils.tensors import HALF_PRECISION_DTYPES, has_bfloat16

INPLACE_PATTERN = re.compile(r".*[^_]_|__i(add|sub|mul|truediv)__")
MATMUL_PATTERN = re.compile(
    r"(linear|(__)?matmul(__)?|(add|b|baddb)?mm|conv[123]d|scaled_dot_product_attention)(\.\w+)?"
)


class Float32Mode(TorchFunctionMode):
    """Runs every op in float32, so that accumulated rounding error is not mistaken for a pruning error.

    Each tensor is upcast where it is used, so no float32 copy of the module is held.
    """

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        name = getattr(func, "__name__", "")
        # Metadata access needs no values, and a write must reach the original tensor.
        if name in ("__get__", "__setitem__", "untyped_storage", "size", "dim") or INPLACE_PATTERN.fullmatch(name):
            return func(*args, **kwargs)
        return _call_in_float32(func, args, kwargs)


class Float32MatmulMode(TorchFunctionMode):
    """Runs matrix multiplications in float32 and casts the results back.

    Half-precision kernels also accumulate in float32, and emulated ones are many times slower.
    """

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        first_tensor = next((arg for arg in args if isinstance(arg, torch.Tensor)), None)
        is_matmul = MATMUL_PATTERN.fullmatch(getattr(func, "__name__", "")) and "out" not in kwargs
        if not is_matmul or first_tensor is None or first_tensor.dtype not in HALF_PRECISION_DTYPES:
            return func(*args, **kwargs)
        return _call_in_float32(func, args, kwargs).to(first_tensor.dtype)


def upcast_emulated_matmuls(module: torch.nn.Module) -> AbstractContextManager[Any]:
    """Return Float32MatmulMode if `module` has CPU parameters of a dtype that the CPU emulates, else a null context."""
    dtypes = {parameter.dtype for parameter in module.parameters() if parameter.is_cpu}
    is_emulated = torch.float16 in dtypes or (torch.bfloat16 in dtypes and not has_bfloat16("cpu"))
    return Float32MatmulMode() if is_emulated else nullcontext()


def _call_in_float32(function: Any, args: Any, kwargs: Any) -> Any:
    arguments: Any = map_aggregate((args, kwargs), _upcast_argument)
    upcast_args, upcast_kwargs = arguments
    return function(*upcast_args, **upcast_kwargs)


def _upcast_argument(argument: Any) -> Any:
    if isinstance(argument, torch.Tensor):
        return argument.float() if argument.dtype in HALF_PRECISION_DTYPES else argument
    return torch.float32 if isinstance(argument, torch.dtype) and argument in HALF_PRECISION_DTYPES else argument
