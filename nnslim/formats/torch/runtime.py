"""The Runtime protocol for PyTorch: eager execution of a module."""

from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import nn

from nnslim.formats.inputs import Feed
from nnslim.formats.torch.modules import clone_shared_tensors, copy_module, copy_to_device
from nnslim.formats.torch.outputs import get_named_outputs
from nnslim.formats.torch.program import CallArguments
from nnslim.formats.torch.state_guard import StatePreservingModule
from nnslim.utils.tensors import TORCH_LOCK, require_device, to_numpy


class TorchRuntime:
    """Runs `module` in eval mode. `build_arguments(feed, device)` returns the arguments of one call."""

    def __init__(
        self,
        module: nn.Module,
        build_arguments: Callable[[Feed, str], CallArguments],
        *,
        device: str,
        threads: int | None,
        writes_parameters: bool | None,
    ) -> None:
        require_device(device)
        self.module = module.eval() if device == "cpu" else copy_to_device(module, device)
        self.device = device
        self.provider = f"PyTorch {device}"
        self.threads = threads or torch.get_num_threads()
        self._build_arguments = build_arguments
        self._guarded_module = StatePreservingModule(self.module, writes_parameters)

    def __call__(self, feed: Feed, outputs: Sequence[str]) -> list[np.ndarray]:
        args, kwargs = self._build_arguments(feed, self.device)
        tensors = get_named_outputs(self._guarded_module(*args, **kwargs))
        return [to_numpy(tensors[name]) for name in outputs]

    def bind_feed(self, feed: Feed) -> Callable[[], object]:
        """Return a function to benchmark. It runs a copy of the module, since restoring state would add latency."""
        self(feed, [])  # determines `writes_parameters`
        args, kwargs = self._build_arguments(feed, self.device)
        module = copy_module(self.module)
        clone_shared_tensors(module, self.module, include_parameters=bool(self._guarded_module.writes_parameters))

        @torch.inference_mode()
        def run_inference() -> None:
            with TORCH_LOCK:
                previous_threads = torch.get_num_threads()
                try:
                    if previous_threads != self.threads:
                        torch.set_num_threads(self.threads)
                    module(*args, **kwargs)
                    if self.device != "cpu":
                        torch.cuda.synchronize(self.device)
                finally:
                    if previous_threads != self.threads:
                        torch.set_num_threads(previous_threads)

        return run_inference
