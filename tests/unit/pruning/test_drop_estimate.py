"""The data-free estimate of the metric drop."""

import numpy as np
import pytest
import torch
from torch import nn

import nnslim
from nnslim.formats.export_format import ExportFormat
from nnslim.graph.masks import PruningMask
from nnslim.pruning.drop_estimate import SMALL_DROP_THRESHOLD, estimate_metric_drop
from nnslim.search.recommendations import find_safe_ratio
from nnslim.transforms.base import CompressionContext
from nnslim.transforms.layer_index import LayerIndex
from tests.helpers.tracing import trace_module


def build_rectifiers(copies):
    """Return a 16-input, 16-output ReLU network in which each hidden unit occurs `copies` times."""
    torch.manual_seed(0)
    module = nn.Sequential(nn.Linear(16, 16 * copies, bias=False), nn.ReLU(), nn.Linear(16 * copies, 16))
    module[0].weight.data = torch.eye(16).repeat(copies, 1)
    return module


def test_estimate_is_proportional_to_squared_error():
    model = trace_module(build_rectifiers(1), 16)
    graph, mask = model.network, PruningMask(model.network.structure, {})
    assert estimate_metric_drop(model, graph, mask) == 0
    zeroed = graph.replace_tensors({"2.weight": lambda: np.zeros((16, 16), np.float32)})
    scaled_down = graph.replace_tensors({"2.weight": lambda: 0.9 * graph.read_tensor("2.weight")})
    assert estimate_metric_drop(model, zeroed, mask) > 80
    less_scaled = graph.replace_tensors({"2.weight": lambda: 0.95 * graph.read_tensor("2.weight")})
    drop, smaller_drop = (estimate_metric_drop(model, network, mask) for network in (scaled_down, less_scaled))
    assert smaller_drop > 100 * 0.05**2
    assert drop == pytest.approx(4 * smaller_drop, rel=0.05)


def test_constant_model_has_no_estimate():
    module = build_rectifiers(1)
    module[0].weight.data[:] = 0
    assert nnslim.prune(module, input_shape="1,16", pct=0.5).estimated_loss is None


@pytest.mark.parametrize(("copies", "fraction"), [(1, None), (4, 0.5)])
def test_ratio_is_recommended_only_with_small_estimate(copies, fraction):
    model = trace_module(build_rectifiers(copies), 16)
    context = CompressionContext(model=model, export_format=ExportFormat.from_output_path(model.handler))
    recommendation = find_safe_ratio(context, LayerIndex(context).select_hidden_layers(["fc"]))
    assert (recommendation and recommendation.ratio) == fraction
    assert (
        nnslim.prune(build_rectifiers(copies), input_shape="1,16", pct=0.5).estimated_loss <= SMALL_DROP_THRESHOLD
    ) == bool(fraction)
