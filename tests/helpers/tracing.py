"""Tracing of modules into model graphs, for tests below the public API."""

import torch

from nnslim.config.options import ModelOptions
from nnslim.formats.onnx.handler import OnnxHandler
from nnslim.formats.torch.program import convert_exported_program
from nnslim.formats.torch.tracing import trace_program
from nnslim.model import load_model, trace_model
from nnslim.synthetic.calibration_inputs import generate_calibration_inputs
from tests.helpers.wirings import export_onnx


def trace_in_format(model, model_format, *inputs):
    feed = dict(zip(["x", "extra"], inputs, strict=False))
    if model_format == "torch":
        return trace_program(
            convert_exported_program(torch.export.export(model, inputs), list(feed)), feed, None, "cpu"
        )
    source = OnnxHandler(export_onnx(model, inputs, "model.onnx", dynamo=False))
    return source.trace_graph({name: x.numpy() for name, x in feed.items()})


def run_graph(graph, x):
    return graph.run([{"x": x.numpy()}], graph.flow.outputs)[0].popitem()[1]


def trace_module(model, *shape):
    return trace_model(
        load_model(model, ModelOptions(input_shape=",".join(map(str, (1, *shape))) if shape else None)), None
    )


def generate_batches(model, count=256, seed=0):
    return generate_calibration_inputs(
        model.network, model.network.structure.groups, model.batching, model.example, count, seed
    ).feeds
