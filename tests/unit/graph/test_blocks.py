"""Detection of residual blocks; bypassing one equals replacing it with nn.Identity."""

import numpy as np
import pytest
import torch
from torch import nn

from nnslim.graph.blocks import find_residual_blocks
from nnslim.graph.masks import PruningMask
from tests.helpers.tracing import run_graph, trace_in_format
from tests.helpers.wirings import Net, TwoInputs, run_module, run_onnx

WIDTH = 6


class Unit(nn.Module):
    def __init__(self, wire):
        super().__init__()
        self.up, self.down, self.norm, self.wire = nn.Linear(WIDTH, 8), nn.Linear(8, WIDTH), Norm(), wire

    def run_branch(self, x):
        return self.down(self.up(x).relu())

    def forward(self, x):
        return self.wire(self, x)


class Norm(nn.LayerNorm):
    def __init__(self):
        super().__init__(WIDTH)
        for tensor in self.parameters():
            nn.init.normal_(tensor)

    def apply_decomposed(self, x):
        centred = x - x.mean(-1, keepdim=True)
        return centred / (centred.pow(2).mean(-1, keepdim=True) + 1e-5).sqrt() * self.weight + self.bias


STYLES = {  # the function after the stem, the unit, and the function before the head
    "activated": (lambda n, x: x.relu(), lambda m, x: (m.run_branch(x) + x).relu(), lambda n, x: x),
    "post_norm": (lambda n, x: nn.functional.dropout(n(x), 0.1, False), lambda m, x: m.norm(x + m.run_branch(x)), None),
    "spelled_post_norm": (Norm.apply_decomposed, lambda m, x: m.norm.apply_decomposed(x + m.run_branch(x)), None),
    "pre_norm": (None, lambda m, x: x + m.run_branch(m.norm(x)), Norm.__call__),
    "spelled_pre_norm": (None, lambda m, x: x + 0.5 * m.run_branch(m.norm.apply_decomposed(x)), Norm.apply_decomposed),
    "last_activation": (None, lambda m, x: x + m.run_branch(x), lambda n, x: x.relu()),
}


def build_stack(style, depth=3):
    first, unit, last = (wire or (lambda _, x: x) for wire in STYLES[style])
    torch.manual_seed(0)
    parts = {"stem": nn.Linear(4, WIDTH), "first": Norm(), "last": Norm(), "head": nn.Linear(WIDTH, 3)}
    parts["units"] = nn.Sequential(*(Unit(unit) for _ in range(depth)))
    return Net(lambda m, x: m.head(last(m.last, m.units(first(m.first, m.stem(x))))), parts).eval()


def get_blocks(graph):
    return find_residual_blocks(graph.flow, graph.structure)


@pytest.mark.parametrize("model_format", ["torch", "onnx"])
@pytest.mark.parametrize("style", STYLES)
def test_each_residual_unit_is_detected(style, model_format):
    model = build_stack(style)
    blocks = get_blocks(trace_in_format(model, model_format, torch.randn(3, 5, 4)))
    assert [block.name for block in blocks] == ["units.0", "units.1", "units.2"]
    for block in blocks:
        assert [layer.name for layer in block.layers] == [f"{block.name}.up", f"{block.name}.down"]
        assert len(block.tensors) == (6 if "norm" in style else 4)


@pytest.mark.parametrize("model_format", ["torch", "onnx"])
@pytest.mark.parametrize("removed_indices", [[0], [2], [2, 0, 1]])
@pytest.mark.parametrize("style", STYLES)
def test_bypassed_block_matches_identity_module(style, removed_indices, model_format, tmp_path):
    model, x = build_stack(style), torch.randn(3, 5, 4)
    graph = trace_in_format(model, model_format, x)
    blocks, before = [get_blocks(graph)[index] for index in removed_indices], run_module(model, [x])[0]
    for index in removed_indices:
        model.units[index] = nn.Identity()
    (expected,), short = run_module(model, [x]), graph.bypass_blocks(blocks)
    np.testing.assert_allclose(run_graph(short, x), expected, atol=1e-5)
    np.testing.assert_allclose(run_graph(graph, x), before, atol=1e-5)
    removed_tensors = {
        name for name in graph.structure.parameters if graph.flow.use_counts[name] > short.flow.use_counts[name]
    }
    assert removed_tensors == {name for block in blocks for name in block.tensors}
    if model_format == "onnx":
        short.save(tmp_path / "short.onnx")
        np.testing.assert_allclose(run_onnx("short.onnx", [x])[0], expected, atol=1e-5)


@pytest.mark.parametrize("model_format", ["torch", "onnx"])
def test_bypass_composes_with_pruning_mask(model_format):
    x = torch.randn(3, 5, 4)
    graph = trace_in_format(build_stack("activated"), model_format, x)
    mask = PruningMask(graph.structure, {group: np.arange(1, group.size) for group in graph.structure.groups})
    block, slim, (output, *_) = get_blocks(graph)[1], graph.prune_units(mask), graph.flow.outputs
    entering = slim.run([{"x": x.numpy()}], [block.entry])[0][block.entry]
    skipped = slim.run([{block.exit: entering}], [output])[0][output]
    np.testing.assert_allclose(run_graph(slim.bypass_blocks([block]), x), skipped, atol=1e-5)


NO_BLOCK = {
    "projection": lambda m, x: m.c(x) + m.b(m.a(x)),
    "cache_out": lambda m, x: (x + m.b(k := m.a(x)), k),
    "read_later": lambda m, x: m.c(x + m.b(k := m.a(x))) * k,
    "state_in": lambda m, x, extra: x + m.b(m.a(x) * extra),
    "side_branch": lambda m, x, extra: m.c(x) + m.a(extra),
    "gate": lambda m, x: x * m.a(x).sigmoid(),
    "no_layer": lambda m, x: m.a(x + x.tanh()),
    "broadcast": lambda m, x: (pooled := x.mean(1, keepdim=True)) + m.a(x * pooled),
}


@pytest.mark.parametrize("model_format", ["torch", "onnx"])
@pytest.mark.parametrize("name", NO_BLOCK)
def test_non_residual_patterns_are_not_blocks(name, model_format):
    count = NO_BLOCK[name].__code__.co_argcount - 1
    model = (Net if count == 1 else TwoInputs)(NO_BLOCK[name], {part: nn.Linear(4, 4) for part in "abc"})
    assert get_blocks(trace_in_format(model, model_format, *(torch.randn(3, 5, 4) for _ in range(count)))) == []


@pytest.mark.parametrize("model_format", ["torch", "onnx"])
def test_only_innermost_blocks_are_detected(model_format):
    def forward_fn(m, x):
        h = x + m.b(m.a(x).relu())
        return x + m.c(h)

    graph = trace_in_format(Net(forward_fn, {part: nn.Linear(4, 4) for part in "abc"}), model_format, torch.randn(3, 4))
    assert [(block.name, block.entry) for block in get_blocks(graph)] == [("a..b", "x")]
