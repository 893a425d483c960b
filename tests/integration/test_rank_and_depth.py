"""Low-rank factorization and block removal, alone and in a joint search with widths."""

import hypothesis
import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from hypothesis import strategies as st
from torch import nn

import nnslim
from nnslim.benchmark.comparison import LatencyBenchmark
from nnslim.benchmark.speedup import Speedup
from tests.helpers.builders import make_random_layers, run_model, save_mlp
from tests.helpers.rules import set_kind_rules
from tests.helpers.wirings import export_onnx


def make_low_rank_samples(count, width, dimensions, seed):
    """Return `count` samples of size `width` that span only `dimensions` dimensions."""
    basis = np.random.default_rng(0).normal(size=(dimensions, width)) / dimensions**0.5
    return (np.random.default_rng(seed).normal(size=(count, dimensions)) @ basis).astype("f")


def count_stored_parameters(path):
    return sum(np.prod(tensor.dims) for tensor in onnx.load(path).graph.initializer)


@hypothesis.settings(max_examples=10)
@hypothesis.given(rank=st.integers(1, 6), width=st.integers(20, 40), seed=st.integers(0, 99))
def test_factorization_at_data_rank_preserves_outputs(rank, width, seed):
    model = save_mlp("model.onnx", make_random_layers((width, 24, 3), seed))
    samples, held_out = make_low_rank_samples(400, width, rank, 1), make_low_rank_samples(100, width, rank, 2)
    result = nnslim.prune(model, data=samples, layer={"fc1.rank": rank}, force=True, output="slim.onnx")
    assert result.params.after == count_stored_parameters(result.output) == rank * (width + 24) + 24 + 25 * 3
    np.testing.assert_allclose(run_model(result.output, held_out), run_model(model, held_out), atol=0.02)


@pytest.fixture
def wide_input():
    return save_mlp("model.onnx", make_random_layers((200, 64, 3))), make_low_rank_samples(3000, 200, 4, 1)


def test_search_includes_rank_unless_kind_is_fc(wide_input):
    model, samples = wide_input
    plain, every = (nnslim.prune(model, data=samples, task="values", max_loss=1, kind=kind) for kind in ("fc", None))
    assert [layer.name for layer in plain.layers] == ["fc1"]
    assert "fc1.rank" in [layer.name for layer in every.layers] and every.params.after < 0.6 * plain.params.after


def test_underestimated_rank_error_does_not_make_result_worse_than_kind_fc(monkeypatch):
    monkeypatch.setattr("nnslim.transforms.low_rank.OPERATOR_OVERHEAD_MACS", 0)
    monkeypatch.setattr(
        "nnslim.transforms.low_rank.LowRankTransform.estimate_errors",
        lambda _, dimension, pruner: (np.zeros(dimension.size + 1), False),
    )
    model = save_mlp("model.onnx", make_random_layers((8, 64, 3)))
    options = {"data": make_low_rank_samples(1000, 8, 8, 1), "task": "values"}
    plain, every = (nnslim.prune(model, max_loss=5, goal="bytes", kind=kind, **options) for kind in ("fc", None))
    assert every.params.after == plain.params.after
    limited = nnslim.prune(model, max_params=300, goal="bytes", **options)
    assert [layer.name for layer in limited.layers] == ["fc1"]


def test_slower_result_is_replaced_by_plan_without_rank(wide_input, monkeypatch):
    timed = LatencyBenchmark.compare_with_original

    def report_slowdown(self, other, repeat=10):
        first, second = timed(self, other, 1)
        return [first, nnslim.benchmark.comparison.Latency(**vars(second) | {"speedup": Speedup(0.8, 0.7, 0.9)})]

    monkeypatch.setattr(LatencyBenchmark, "compare_with_original", report_slowdown)
    monkeypatch.setattr("nnslim.api.prune_export.OPERATOR_OVERHEAD_MACS", 1e9)
    model, samples = wide_input
    assert [layer.name for layer in nnslim.prune(model, data=samples, task="values", max_loss=1).layers] == ["fc1"]
    set_kind_rules(monkeypatch, "rank", residual_error_factor=0.01)
    timed_run = nnslim.prune(model, data=samples, task="values", max_loss=1, time="1s", lr=0.01)
    assert [layer.name for layer in timed_run.layers] == ["fc1"] and timed_run.steps is None
    with pytest.raises(nnslim.NnslimError, match="--goal bytes"):
        nnslim.prune(model, data=samples, task="values", max_loss=1, kind="rank")
    assert nnslim.prune(model, data=samples, task="values", max_loss=1, kind="rank", goal="bytes").passed


def test_rank_on_module_requires_onnx_output():
    model, samples = (
        nn.Sequential(nn.Linear(200, 64), nn.ReLU(), nn.Linear(64, 3)),
        make_low_rank_samples(1000, 200, 4, 1),
    )
    assert [layer.kind for layer in nnslim.prune(model, data=samples, task="values", max_loss=1).layers] == ["fc"]
    with pytest.raises(nnslim.NnslimError, match=r"-o model\.onnx"):
        nnslim.prune(model, data=samples, layer={"0.rank": 4})
    assert (
        nnslim.prune(model, data=samples, layer={"0.rank": 4}, output="model.onnx").params.after == 4 * 264 + 64 + 195
    )


class Stack(nn.Module):
    def __init__(self, negligible_blocks):
        super().__init__()
        self.stem = nn.Conv2d(3, 16, 3, padding=1)
        self.blocks = nn.ModuleList(
            nn.Sequential(nn.Conv2d(16, 32, 3, padding=1), nn.ReLU(), nn.Conv2d(32, 16, 3, padding=1)) for _ in range(4)
        )
        for index in negligible_blocks:
            for tensor in self.blocks[index][2].parameters():
                tensor.data *= 1e-3
        self.head = nn.Linear(16, 2)

    def forward(self, x):
        x = self.stem(x)
        for block in self.blocks:
            x = x + block(x)
        return self.head(x.amax((2, 3)))


@pytest.mark.parametrize("with_data", [True, False])
def test_near_negligible_blocks_are_removed(with_data):
    torch.manual_seed(0)
    model, (samples, held_out) = Stack(negligible_blocks=(0, 2)).eval(), torch.randn(2, 200, 3, 6, 6)
    path = export_onnx(model, (samples[:2],), "model.onnx", dynamo=False)
    result = nnslim.prune(path, data=samples if with_data else None, kind="blocks", pct=0.5)
    assert result.removed_blocks == ["blocks.0", "blocks.2"] and result.params.after == count_stored_parameters(
        result.output
    )
    session = onnxruntime.InferenceSession(result.output)
    actual = session.run(None, {session.get_inputs()[0].name: held_out.numpy()})[0]
    np.testing.assert_allclose(actual, model(held_out).detach(), atol=0.02)


def test_search_combines_blocks_and_aligned_widths_and_recipe_replays(cli):
    torch.manual_seed(0)
    model, samples = Stack(negligible_blocks=(1,)).eval(), torch.randn(400, 3, 6, 6)
    np.save("rows.npy", samples)
    export_onnx(model, (samples[:2],), "model.onnx", dynamo=False)
    result = cli("prune model.onnx --data rows.npy --max-params 18% --goal bytes --json").json
    widths = [layer["after"] for layer in result["layers"] if layer["kind"] == "conv"]
    assert "blocks.1" in result["removed_blocks"] and widths and all(width % 8 == 0 for width in widths)
    cli("prune model.onnx --data rows.npy -o again.onnx --config", result["recipe"])
    assert onnx.load("again.onnx").graph.initializer == onnx.load(result["output"]).graph.initializer


def test_huggingface_config_gets_new_depth():
    transformers = pytest.importorskip("transformers")
    torch.manual_seed(0)
    config = transformers.BertConfig(
        vocab_size=50, hidden_size=16, num_hidden_layers=3, num_attention_heads=2, intermediate_size=32
    )
    transformers.BertForSequenceClassification(config).save_pretrained("model")
    samples = {
        "input_ids": np.random.default_rng(0).integers(50, size=(200, 8)),
        "attention_mask": np.ones((200, 8), int),
    }
    result = nnslim.prune("model", data=samples, layer={"blocks": 2}, force=True)
    slim = transformers.AutoModelForSequenceClassification.from_pretrained(result.output)
    assert slim.config.num_hidden_layers == 2 and slim.num_parameters() == result.params.after


class Twins(nn.Module):
    """Blocks 0 and 1 each saturate the clamp alone; blocks 2 and 3 add a small and a large residual."""

    def __init__(self):
        super().__init__()
        self.stem, self.head = nn.Linear(4, 8), nn.Linear(8, 2)
        self.blocks = nn.ModuleList(nn.Sequential(nn.Linear(8, 8), nn.ReLU(), nn.Linear(8, 8)) for _ in range(4))
        for block, lift, gain in zip(self.blocks, (20, 20, 0, 0), (0, 0, 0.3, 1), strict=True):
            block[0].weight.data[:, 0] = 0
            block[2].weight.data *= gain
            block[2].bias.data = lift * torch.eye(8)[0]

    def forward(self, x):
        x = self.stem(x)
        for block in self.blocks:
            x = x + block(x)
        return self.head(x.clamp(max=5))


def test_one_of_two_redundant_blocks_is_kept():
    torch.manual_seed(0)
    samples = torch.randn(300, 4)
    path = export_onnx(Twins().eval(), (samples[:2],), "model.onnx", dynamo=False)
    removed_blocks = nnslim.prune(path, data=samples, task="values", layer={"blocks": 2}).removed_blocks
    assert removed_blocks[0] in ("blocks.0", "blocks.1") and removed_blocks[1] == "blocks.2"
