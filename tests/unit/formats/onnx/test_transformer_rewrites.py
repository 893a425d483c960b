"""The rewrites of a transformer's graph, compared with the exported graph in plain ONNX Runtime."""

from collections import Counter
from pathlib import Path

import numpy as np
import onnx
import onnxruntime as ort
import pytest
import torch
from torch import nn

from nnslim.formats.onnx.handler import OnnxHandler
from nnslim.formats.onnx.int8 import Int8Quantizer
from tests.helpers.builders import compute_relative_error

WIDTH, HEAD_SIZE, LOWEST = 96, 32, torch.finfo(torch.float32).min


def compute_distances(mask):
    positions = torch.arange(mask.shape[1])
    return positions[:, None] - positions


def add_padding(scores, mask):
    return scores + (1 - mask[:, None, None].float()) * LOWEST


MASKINGS = {
    "none": lambda scores, mask: scores,
    "additive": add_padding,
    "fill": lambda scores, mask: scores.masked_fill((mask == 0)[:, None, None].expand_as(scores), LOWEST),
    "causal": lambda scores, mask: add_padding(scores, mask) + -1e9 * (compute_distances(mask) < 0),
    "window": lambda scores, mask: add_padding(scores, mask) + -1e9 * (compute_distances(mask).abs() > 8),
    "relative": lambda scores, mask: add_padding(scores + compute_distances(mask).abs() / -2, mask),
    "scaled after": lambda scores, mask: (scores + compute_distances(mask)[None, None]) * 0.5,
}


class Block(nn.Module):
    def __init__(self, head_count, masking):
        super().__init__()
        self.query, self.key, self.value = (nn.Linear(WIDTH, head_count * HEAD_SIZE) for _ in range(3))
        self.merge, self.norm = nn.Linear(head_count * HEAD_SIZE, WIDTH), nn.LayerNorm(WIDTH)
        self.feed_forward = nn.Sequential(nn.Linear(WIDTH, 24), nn.GELU(), nn.Linear(24, WIDTH))
        self.masking = masking

    def forward(self, x, mask):
        query, key, value = (
            layer(x).view(*x.shape[:2], -1, HEAD_SIZE).transpose(1, 2) for layer in (self.query, self.key, self.value)
        )
        probabilities = MASKINGS[self.masking](query @ key.transpose(2, 3) / 2, mask).softmax(-1)
        x = self.norm(x + self.merge((probabilities @ value).transpose(1, 2).reshape(*x.shape[:2], -1)))
        return x + self.feed_forward(x)


class Encoder(nn.Module):
    def __init__(self, masking, read_output):
        super().__init__()
        self.blocks = nn.ModuleList(Block(head_count, masking) for head_count in (3, 2))
        self.read_output = read_output

    def forward(self, x, mask):
        for block in self.blocks:
            x = block(x, mask)
        return self.read_output(x)


def create_feed(lengths):
    mask = (np.arange(max(lengths)) < np.array(lengths)[:, None]).astype(np.int64)
    return {"x": np.random.default_rng(0).normal(size=(*mask.shape, WIDTH)).astype(np.float32), "mask": mask}


def run_file(path, feed):
    session = ort.InferenceSession(path)
    return session.run(None, {item.name: feed[item.name] for item in session.get_inputs()})


def rewrite_encoder(masking, read_output=lambda x: x):
    """Check that the rewritten float and int8 files match on other shapes, and return the int8 file's graph."""
    torch.manual_seed(0)
    example = create_feed([6, 4])
    torch.onnx.export(
        Encoder(masking, read_output).eval(),
        tuple(map(torch.tensor, example.values())),
        "model.onnx",
        input_names=list(example),
        dynamic_axes={name: {0: "batch", 1: "length"} for name in example},
        dynamo=False,
    )
    handler = OnnxHandler(Path("model.onnx"))
    example = {spec.name: example[spec.name] for spec in handler.inputs}
    quantizer = Int8Quantizer(handler.trace_graph(example), None, False, example)
    for layers, tolerance in (([], 1e-5), (quantizer.layers, 0.03)):
        quantizer.write_model(layers, Path("result.onnx"))
        for feed in (create_feed([20, 3, 11]), create_feed([1])):
            for actual, expected in zip(run_file("result.onnx", feed), run_file("model.onnx", feed), strict=True):
                assert actual.shape == expected.shape and compute_relative_error(actual, expected) < tolerance
    onnx.checker.check_model("result.onnx", full_check=True)
    assert OnnxHandler(Path("result.onnx")).trace_graph(example).structure.layers
    return onnx.load("result.onnx").graph


@pytest.mark.parametrize(
    ("masking", "operator"),
    [
        *((name, "QAttention") for name in ("none", "additive", "fill")),
        *((name, "MultiHeadAttention") for name in ("causal", "window", "relative")),
        ("scaled after", "Softmax"),
    ],
)
def test_attention_is_fused_without_changing_outputs(masking, operator):
    nodes = rewrite_encoder(masking).node
    counts = Counter(node.op_type for node in nodes)
    normalized_names = {node.input[0] for node in nodes if node.op_type == "LayerNormalization"}
    assert counts[operator] == 2
    assert [node.op_type for node in nodes if node.output[0] in normalized_names] == ["Sub", "Sub"]
    assert operator != "QAttention" or not counts["Reshape"] + counts["Shape"]


@pytest.mark.parametrize(
    ("masking", "read_output", "is_sliced"),
    [
        ("additive", lambda x: x[:, 0], True),
        ("causal", lambda x: x[:, -1:], True),
        ("additive", lambda x: (x[:, 0], x), False),
        ("additive", lambda x: x[:, 0] + x[:, -1], False),
    ],
)
def test_last_block_computes_only_the_position_that_is_read(masking, read_output, is_sliced):
    graph = rewrite_encoder(masking, read_output)
    last_sum = [node for node in graph.node if node.op_type == "LayerNormalization"][-1].input[0]
    values = OnnxHandler(Path("result.onnx")).trace_graph(create_feed([6, 4])).run([create_feed([7, 2])], [last_sum])
    assert values[0][last_sum].shape == (2, 1 if is_sliced else 7, WIDTH)
