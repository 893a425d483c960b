"""Create ONNX Runtime sessions, and translate their errors into nnslim errors."""

import os
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache, cached_property, partial
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np
import onnx
import onnxruntime as ort

from nnslim.errors import NnslimError, RunError, summarize_error
from nnslim.formats.inputs import Feed

CPU_PROVIDER = "CPUExecutionProvider"
CUDA_PROVIDER = "CUDAExecutionProvider"
BFLOAT16_TYPE = "tensor(bfloat16)"
ERROR_SEVERITY = 3
CUDA_INSTALL_HINT = "On a machine with an NVIDIA GPU, run `pip uninstall onnxruntime` and `pip install onnxruntime-gpu`"
OUT_OF_MEMORY_PATTERN = re.compile(
    r"(?:failed to allocate memory|out of memory|bad.alloc|\w*_ALLOC_FAILED)[\w ]*", re.IGNORECASE
)


@contextmanager
def translate_runtime_errors(action: str, error_type: type[NnslimError] = RunError) -> Iterator[None]:
    """Re-raise an ONNX Runtime exception as `error_type`, with the message "ONNX Runtime cannot `action`"."""
    try:
        yield
    except (NnslimError, MemoryError):
        raise
    except Exception as error:  # ONNX Runtime's exceptions share no base class
        if match := OUT_OF_MEMORY_PATTERN.search(str(error)):  # not caused by the model, so never a RunError
            raise NnslimError(
                f"ONNX Runtime ran out of memory ({summarize_error(Exception(match.group()))}). "
                "Free memory, use smaller inputs, or on a GPU try --device cpu."
            ) from error
        cause = re.sub(r"\[ONNXRuntimeError\] : \d+ : \w+ : |/\S+\.(cc|h):\d+ (\S+ )?\S*\(.*?\)+ ", "", str(error))
        raise error_type(f"ONNX Runtime cannot {action}: {summarize_error(Exception(cause))}.") from error


def create_session_options() -> ort.SessionOptions:
    """Return session options that use all available cores and log only fatal errors."""
    options = ort.SessionOptions()
    options.log_severity_level = 4
    options.intra_op_num_threads = count_available_cores()
    return options


def count_available_cores() -> int:
    """Return OMP_NUM_THREADS if set, as PyTorch does (torchrun sets it per process), or else the core count."""
    if (requested := os.environ.get("OMP_NUM_THREADS", "")).isdecimal() and int(requested):
        return int(requested)
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def resolve_runtime_device(device: str) -> str:
    """Return `device`, or "cpu" if ONNX Runtime has no CUDA provider. Only benchmarks reject this fallback."""
    return device if CUDA_PROVIDER in ort.get_available_providers() else "cpu"


def _get_device_id(device: str) -> int:
    return int(device.partition(":")[2] or 0)


@cache
def _load_cuda() -> None:
    """Load the CUDA libraries that pip installed, which otherwise only importing torch would load."""
    # Each CUDA session warns "No registered plugin EP device" through the default logger, whatever its own options.
    ort.set_default_logger_severity(ERROR_SEVERITY)
    ort.preload_dlls()


def open_session(model: Path | bytes, options: ort.SessionOptions, device: str, exact: bool) -> ort.InferenceSession:
    """Create a session for `model` on `device`, with no fallback to the CPU provider.

    `exact` disables TF32, whose rounding error would fail verification, and the cuDNN search for each new shape.
    """
    if device == "cpu":
        session = ort.InferenceSession(model, options, providers=[CPU_PROVIDER])
    else:
        _load_cuda()
        provider_options: dict[str, int | str] = {"device_id": _get_device_id(device)}
        if exact:
            provider_options |= {"use_tf32": 0, "cudnn_conv_algo_search": "HEURISTIC"}
        session = ort.InferenceSession(
            model, options, providers=[(CUDA_PROVIDER, provider_options), CPU_PROVIDER], enable_fallback=False
        )
        if session.get_providers()[0] != CUDA_PROVIDER:
            raise NnslimError(
                "ONNX Runtime could not start its CUDA provider. Install the NVIDIA driver and "
                '`pip install "onnxruntime-gpu[cuda,cudnn]"`, or use --device cpu.'
            )
    session.disable_fallback()
    return session


def copy_to_device(array: np.ndarray, device: str) -> Any:
    """Copy `array` to `device` for reuse across runs. String arrays stay on the host."""
    if device == "cpu" or array.dtype.kind in "OU":
        return array
    _load_cuda()
    return ort.OrtValue.ortvalue_from_numpy(np.asarray(array, order="C"), "cuda", _get_device_id(device))


def _create_bfloat16_value(array: np.ndarray) -> ort.OrtValue:
    bits = np.asarray(array, ml_dtypes.bfloat16, order="C").view(np.uint16)
    return ort.OrtValue.ortvalue_from_numpy_with_onnx_type(bits, onnx.TensorProto.BFLOAT16)


def to_array(result: Any, classes: Sequence[str] = ()) -> np.ndarray:
    """Convert a session output to an array.

    The tensors of a sequence are flattened and concatenated. ZipMap dictionaries become rows in the order of `classes`.
    """
    if isinstance(result, np.ndarray):
        return result
    if result and isinstance(result[0], dict):
        keys = {str(key): key for key in result[0]}
        return np.array([[row[keys[label]] for label in classes] for row in result], np.float32)
    return np.concatenate([np.ravel(tensor) for tensor in result]) if result else np.empty(0, np.float32)


class OnnxRuntime:
    """Runs an ONNX file in a single session. `classes` sets the column order of a ZipMap output."""

    def __init__(
        self, path: Path, device: str, threads: int | None, *, classes: Sequence[str] = (), external_data: bool = False
    ) -> None:
        self.provider = CPU_PROVIDER if device == "cpu" else CUDA_PROVIDER
        self.device = device
        self.path = path
        self.threads = threads or count_available_cores()
        self.classes = classes
        self.external_data = external_data

    def _create_session(self, for_benchmark: bool) -> ort.InferenceSession:
        """Weight prepacking is faster, but copies memory-mapped external data, so only benchmarks prepack that."""
        options = create_session_options()
        options.intra_op_num_threads = self.threads
        options.add_session_config_entry(
            "session.disable_prepacking", "1" if self.external_data and not for_benchmark else "0"
        )
        with translate_runtime_errors(f"open {self.path.name}", NnslimError):
            device = self.device if for_benchmark else resolve_runtime_device(self.device)
            return open_session(self.path, options, device=device, exact=not for_benchmark)

    @cached_property
    def _evaluation_session(self) -> ort.InferenceSession:
        return self._create_session(for_benchmark=False)

    def __call__(self, feed: Feed, outputs: Sequence[str]) -> list[np.ndarray]:
        session = self._evaluation_session
        with translate_runtime_errors("run the model on these inputs"):
            results = session.run(list(outputs), feed)
        return [to_array(result, self.classes) for result in results]

    def bind_feed(self, feed: Feed) -> Callable[[], object]:
        if resolve_runtime_device(self.device) != self.device:
            raise NnslimError(
                f"This ONNX Runtime has no CUDA support. {CUDA_INSTALL_HINT}; or time on the CPU, with --device cpu "
                "or, to keep pruning on the GPU, --target-device cpu."
            )
        session = self._create_session(for_benchmark=True)
        output_names = [output.name for output in session.get_outputs()]
        can_bind = all(  # strings and maps cannot be bound to a GPU
            argument.type.startswith("tensor") and "string" not in argument.type
            for argument in (*session.get_inputs(), *session.get_outputs())
        )
        with translate_runtime_errors("run the model on these inputs"):
            if self.provider == CPU_PROVIDER or not can_bind:
                run_inference: Callable[[], object] = partial(session.run, output_names, feed)
            else:
                run_inference = self._bind_to_gpu(session, feed)
            run_inference()
        return run_inference

    def _bind_to_gpu(self, session: ort.InferenceSession, feed: Feed) -> Callable[[], None]:
        """Binding copies a host value to the device once. A bfloat16 input is float32 in `feed`."""
        bfloat16_names = {argument.name for argument in session.get_inputs() if argument.type == BFLOAT16_TYPE}
        values = {
            name: _create_bfloat16_value(array) if name in bfloat16_names else copy_to_device(array, self.device)
            for name, array in feed.items()
        }
        binding = session.io_binding()
        for name, value in values.items():
            binding.bind_ortvalue_input(name, value)
        for output in session.get_outputs():
            binding.bind_output(output.name, "cuda", _get_device_id(self.device))
        return partial(_run_bound_session, session, binding, values)


def _run_bound_session(session: ort.InferenceSession, binding: ort.IOBinding, _values: object) -> None:
    """`_values` keeps the bound inputs alive."""
    session.run_with_iobinding(binding)
    binding.synchronize_outputs()
