"""Records the kernel calls of a function once, and replays them on new inputs.

In a small step, autograd, dispatch and kernel launches take longer than the arithmetic, and a replay skips them.
"""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch.utils import _pytree as pytree

from nnslim.training.cpu_graph import CpuRecorder
from nnslim.training.cuda_graph import CudaRecorder

WARMUP_CALL_COUNT = 3  # for each input shape; these load constants and select kernels
MAX_RECORDING_COUNT = 128


class Recorder(Protocol):
    """Records calls on one kind of device."""

    def record_call(self, call: Callable[[], Any]) -> tuple[Any, Callable[[], Any] | None]:
        """Run `call` once. Return its result, and a function that repeats it, or None if a replay would differ."""


@dataclass(frozen=True)
class _Recording:
    inputs: list[torch.Tensor]
    replay: Callable[[], Any]


class RecordedFunction:
    """Calls `function`, and keeps one recording for each combination of input shapes that recurs.

    The arguments are nested containers of tensors and hashable values, and `function` must have no state but tensors.
    The next call overwrites the result.
    """

    def __init__(self, function: Callable[..., Any], device: str | torch.device) -> None:
        device = torch.device(device)
        self._function = function
        self._recorder: Recorder = CudaRecorder(device) if device.type == "cuda" else CpuRecorder()
        self._call_counts: Counter[object] = Counter()
        self._recordings: dict[object, _Recording] = {}

    def __call__(self, *arguments: Any) -> Any:
        leaves = _flatten_containers(arguments, [])
        key = tuple([(leaf.shape, leaf.dtype) if isinstance(leaf, torch.Tensor) else leaf for leaf in leaves])
        if recording := self._recordings.get(key):
            torch._foreach_copy_(recording.inputs, _select_tensors(leaves))
            return recording.replay()
        self._call_counts[key] += 1
        if self._call_counts[key] != WARMUP_CALL_COUNT or len(self._recordings) >= MAX_RECORDING_COUNT:
            return self._function(*arguments)
        static_arguments = pytree.tree_map_only(torch.Tensor, torch.clone, arguments)
        result, replay = self._recorder.record_call(lambda: self._function(*static_arguments))
        if replay:
            self._recordings[key] = _Recording(_select_tensors(_flatten_containers(static_arguments, [])), replay)
        return result


def _flatten_containers(container: Any, leaves: list[Any]) -> list[Any]:
    """Append the leaves of `container` to `leaves`. `pytree` is slow enough to show in a tiny step."""
    for item in container.values() if isinstance(container, dict) else container:
        if isinstance(item, (dict, list, tuple)):
            _flatten_containers(item, leaves)
        else:
            leaves.append(item)
    return leaves


def _select_tensors(leaves: list[Any]) -> list[torch.Tensor]:
    return [leaf for leaf in leaves if isinstance(leaf, torch.Tensor)]
