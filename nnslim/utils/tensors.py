"""NumPy/torch conversion and torch execution contexts, independent of the model format."""

import contextlib
import threading
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch

from nnslim.errors import NnslimError, RunError, summarize_error

HALF_PRECISION_DTYPES = (torch.float16, torch.bfloat16)
TORCH_LOCK = threading.RLock()  # guards PyTorch's process-wide state; its exporter even patches nn.Module
_REDUCED_PRECISION_BACKENDS = (  # kernels that may round float32 to TF32 or bfloat16, as cuDNN does by default
    *(getattr(torch.backends.cudnn, kind) for kind in ("conv", "rnn")),
    *(getattr(torch.backends.mkldnn, kind) for kind in ("conv", "rnn", "matmul")),
    torch.backends.cuda.matmul,
)


def has_device(device: str) -> bool:
    """Return whether PyTorch can use `device`."""
    device_type, _, index = device.partition(":")
    return device_type != "cuda" or int(index or 0) < torch.cuda.device_count()


def require_device(device: str) -> None:
    """Raise if PyTorch cannot use `device`."""
    if not has_device(device):
        raise NnslimError(
            f'PyTorch sees no GPU "{device}". Install the NVIDIA driver and a CUDA build of torch, or use --device cpu.'
        )


def has_bfloat16(device: str) -> bool:
    """Return whether `device` supports bfloat16 in hardware. Emulation is slower than float32."""
    if device != "cpu":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    capabilities: Mapping[str, object] = getattr(torch.cpu, "get_capabilities", dict)()
    return bool(capabilities.get("avx512_bf16") or capabilities.get("amx_bf16"))


@contextlib.contextmanager
def lock_and_seed_torch() -> Iterator[None]:
    """Hold `TORCH_LOCK` and seed torch's generators with 0, restoring the caller's random state on exit."""
    cuda_generators = torch.cuda.default_generators if torch.cuda.is_initialized() else ()
    with TORCH_LOCK, contextlib.ExitStack() as cleanup:
        for generator in (torch.default_generator, *cuda_generators):
            cleanup.callback(generator.set_state, generator.get_state())
            generator.manual_seed(0)
        yield


@contextlib.contextmanager
def run_in_float32() -> Iterator[None]:
    """Run seeded, without gradients and in IEEE float32, so that runs are comparable. Failures become `RunError`."""
    try:
        with lock_and_seed_torch(), contextlib.ExitStack() as cleanup, torch.no_grad():
            for backend in _REDUCED_PRECISION_BACKENDS:
                if backend.fp32_precision not in ("none", "ieee"):
                    cleanup.callback(setattr, backend, "fp32_precision", backend.fp32_precision)
                    backend.fp32_precision = "ieee"
            yield
    except (NnslimError, MemoryError):
        raise
    except torch.OutOfMemoryError as error:  # not a RunError, which would be attributed to the pruning mask
        raise NnslimError("The GPU ran out of memory. Free some, or use --device cpu.") from error
    except Exception as error:  # forward() is the user's code
        if "DefaultCPUAllocator" in str(error):
            raise MemoryError from error
        raise RunError(f"The model cannot run on these inputs: {summarize_error(error)}.") from error


def to_numpy(value: Any) -> Any:
    """Convert a tensor to an array, upcasting half precision to float32. Other values pass through."""
    if not isinstance(value, torch.Tensor):
        return value
    return (value.float() if value.dtype in HALF_PRECISION_DTYPES else value).numpy(force=True)


def to_torch(value: Any, device: str = "cpu", dtype: torch.dtype | None = None) -> Any:
    """Convert an array to a tensor, sharing memory where possible. Other values pass through."""
    if not isinstance(value, np.ndarray):
        return value
    return torch.from_numpy(value if value.flags.writeable else value.copy()).to(device, dtype)
