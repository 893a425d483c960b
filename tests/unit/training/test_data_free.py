"""Distillation on synthetic samples."""

import numpy as np
import torch
from torch import nn

from nnslim.data.calibration_set import CalibrationSet
from nnslim.graph.masks import PruningMask
from nnslim.training.data_free import distill_on_synthetic_data, get_data_free_step_count
from tests.helpers.builders import save_random_mlp
from tests.helpers.tracing import generate_batches, trace_module


def prune_half(model):
    graph = model.network
    mask = PruningMask(graph.structure, {g: np.arange(g.size // 2) for g in graph.structure.groups if g.kind == "fc"})
    feeds = generate_batches(model, 2048)
    return graph.prune_units(mask), mask, feeds, get_data_free_step_count(graph, mask, model.batching, feeds)


def distill_student(model, student, mask, feeds, step_count):
    return distill_on_synthetic_data(
        model.network, student, mask=mask, calibration_set=CalibrationSet(feeds, 0), step_count=step_count, device="cpu"
    )


def test_distillation_reduces_error_on_unseen_samples():
    model = trace_module(save_random_mlp())
    sliced, mask, feeds, steps = prune_half(model)
    better = distill_student(model, sliced, mask, feeds, steps)
    samples = [{"x": np.random.default_rng(1).standard_normal((500, 4), np.float32)}]
    expected, before, after = (variant.run(samples, ["y"])[0]["y"] for variant in (model.network, sliced, better))
    assert np.abs(after - expected).mean() < 0.5 * np.abs(before - expected).mean()


def test_distillation_skips_frozen_layers_and_lossless_masks():
    torch.manual_seed(0)
    module = nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 2))
    module[0].requires_grad_(False)
    model = trace_module(module, 4)
    sliced, mask, feeds, steps = prune_half(model)
    better = distill_student(model, sliced, mask, feeds, steps)
    assert [
        np.array_equal(better.read_tensor(name), sliced.read_tensor(name)) for name in ("0.weight", "2.weight")
    ] == [True, False]
    module[2].weight.data[:, 4:] = 0
    model = trace_module(module, 4)
    sliced, mask, feeds, steps = prune_half(model)
    assert distill_student(model, sliced, mask, feeds, steps) is sliced
