"""Records a call as a CUDA graph."""

import warnings
from collections.abc import Callable
from functools import cache
from typing import Any

import torch

from nnslim.utils.gc import defer_garbage_collection


@cache
def _get_capture_stream(device: torch.device) -> torch.cuda.Stream:
    """Return one stream for all captures, because cuBLAS keeps a workspace for each stream that it has used."""
    return torch.cuda.Stream(device)


class CudaRecorder:
    """The `Recorder` of a GPU. Its graphs share their memory, so a replay invalidates every earlier result."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._stream = _get_capture_stream(device)
        self._memory_pool = torch.cuda.graph_pool_handle()
        self._replay_finished = torch.cuda.Event()

    def record_call(self, call: Callable[[], Any]) -> tuple[Any, Callable[[], Any] | None]:
        """Run `call`, and then capture it unless it synchronized with the host. A capture runs no kernel."""
        with torch.cuda.device(self._device):
            result, has_synchronized = self._run_on_capture_stream(call)
            if has_synchronized:
                return result, None
            graph = torch.cuda.CUDAGraph()
            capture = torch.cuda.graph(graph, self._memory_pool, self._stream, capture_error_mode="thread_local")
            try:
                # Collecting an earlier graph would invalidate the capture. A failed one does not restore the stream.
                with defer_garbage_collection(), torch.cuda.stream(torch.cuda.current_stream()), capture:
                    static_result = call()
            except RuntimeError:  # the graph's memory does not fit, or a library synchronizes without torch's knowledge
                self._reset_capture_state()
                return result, None

        def replay_graph() -> Any:
            self._replay_finished.synchronize()  # a host that ran far ahead of the GPU would miss its deadline
            graph.replay()
            self._replay_finished.record(torch.cuda.current_stream(self._device))
            return static_result

        return result, replay_graph

    def _reset_capture_state(self) -> None:
        """Complete a trivial capture: after a failed one, torch's random generator refuses to run outside a graph."""
        self._memory_pool = torch.cuda.graph_pool_handle()
        with torch.cuda.graph(torch.cuda.CUDAGraph(), stream=self._stream, capture_error_mode="thread_local"):
            torch.zeros(1, device=self._device)

    def _run_on_capture_stream(self, call: Callable[[], Any]) -> tuple[Any, bool]:
        previous_mode = torch.cuda.get_sync_debug_mode()
        torch.cuda.synchronize()
        with warnings.catch_warnings(record=True) as caught, torch.cuda.stream(self._stream):
            warnings.simplefilter("always")
            torch.cuda.set_sync_debug_mode("warn")
            try:
                result = call()
            finally:
                torch.cuda.set_sync_debug_mode(previous_mode)
        torch.cuda.synchronize()
        return result, any("called a synchronizing" in str(warning.message) for warning in caught)
