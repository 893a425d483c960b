"""Small traced models and a copy counter, for tests of what stays on an accelerator."""

from dataclasses import replace

import numpy as np
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from nnslim.calibration.activation_cache import ActivationCache, ErrorWeights, create_input_views
from nnslim.config.options import ModelOptions
from nnslim.data.calibration_set import CalibrationSet
from nnslim.model import load_model, trace_model

IMAGE_SHAPE = (3, 8, 8)


class ResidualNetwork(nn.Module):
    """Has batch norms before each residual sum, and a shape that is computed early and read after the last block."""

    def __init__(self):
        super().__init__()
        self.stem, self.head = nn.Conv2d(3, 8, 3, padding=1), nn.Linear(8, 4)
        self.blocks = nn.ModuleList(
            nn.Sequential(nn.Conv2d(8, 12, 3, padding=1), nn.ReLU(), nn.Conv2d(12, 8, 3, padding=1), nn.BatchNorm2d(8))
            for _ in range(2)
        )

    def forward(self, x):
        batch_size = x.shape[0]
        x = self.stem(x)
        for block in self.blocks:
            x = (x + block(x)).relu()
        return self.head(x.mean((2, 3), keepdim=True).reshape(batch_size, -1))


def trace_residual_network(model_format, device):
    """Return a `ResidualNetwork`, traced on the CPU, that computes on `device`."""
    torch.manual_seed(0)
    source = ResidualNetwork().eval()
    if model_format == "onnx":
        example = (torch.ones(2, *IMAGE_SHAPE),)
        options = {"input_names": ["x"], "dynamic_axes": {"x": {0: "n"}}, "do_constant_folding": False}
        torch.onnx.export(source, example, "model.onnx", dynamo=False, **options)
        source = "model.onnx"
    return replace(trace_model(load_model(source, ModelOptions(input_shape="1,3,8,8")), None), device=device)


def create_image_feeds(feed_count=3):
    return [{"x": x} for x in np.random.default_rng(0).normal(size=(feed_count, 16, *IMAGE_SHAPE)).astype(np.float32)]


def create_activation_cache(model, feeds):
    network = model.network
    input_views = create_input_views(network, [], network.structure.layers, model.device)
    return ActivationCache(network, CalibrationSet(feeds, 1e-4), input_views, ErrorWeights(), model.device)


class CopyCounter(TorchDispatchMode):
    """Records the size of each floating-point tensor that is copied to or from the host. Meta tensors read as zero."""

    def __init__(self):
        super().__init__()
        self.uploaded_sizes, self.downloaded_sizes = [], []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if func is torch.ops.aten._to_copy.default:
            source, device = args[0], kwargs.get("device", args[0].device)
            if source.is_floating_point() and device.type != source.device.type:
                (self.uploaded_sizes if source.is_cpu else self.downloaded_sizes).append(source.numel())
            if source.is_meta and device.type == "cpu":
                return torch.zeros(source.shape, dtype=kwargs.get("dtype", source.dtype))
        return func(*args, **kwargs)
