"""Small networks, one for each way of connecting the layer `a` to other layers, and an exactness check for pruning.

One unit in every four of `a` is zeroed, so pruning a quarter must preserve the outputs and keep exactly the others.
"""

import contextlib
import io
import re
import warnings
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

import ml_dtypes
import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from onnx.reference import ReferenceEvaluator
from torch import nn
from torch.nn import Conv1d, Conv2d, Linear
from torch.nn import functional as F
from torch.nn.utils import parametrizations
from torch.nn.utils.prune import random_unstructured
from torch.utils._pytree import tree_leaves

import nnslim

FORMATS = {"legacy": ".onnx", "dynamo": ".onnx", "pt": ".pt", "pt2": ".pt2", "exported": ".onnx"}
FIXED_WIDTH_IN_MODULE = {"pt": "-o model.onnx"}  # the class fixes the width, so only an export can change it
IMAGE, SEQUENCE = (3, 6, 6), (5, 6)


class Net(nn.Module):
    def __init__(self, wire, parts):
        super().__init__()
        self.wire = wire
        for name, part in parts.items():
            setattr(self, name, part)

    def forward(self, x):
        return self.wire(self, x)


class TwoInputs(Net):
    def forward(self, x, extra):
        return self.wire(self, x, extra)


@dataclass
class Wiring:
    parts: Callable
    wire: Callable
    row: tuple = (6,)
    units: int = 16
    layer: str = "a"
    zeroed: dict = field(default_factory=dict)  # parameter prefix -> unit axis to zero; by default axis 0 of `a`
    copies: int = 1  # how many times the units repeat along that axis, as in a packed gate
    packed: dict = field(default_factory=dict)  # parameter prefix -> `copies`, where it differs
    tokens: int = 0
    inputs: int = 1
    reference: Callable | None = None  # (model, kept, x) -> expected output, if pruning changes the kept units
    errors: dict = field(default_factory=dict)  # format -> part of the expected error; other formats must be pruned
    dtype: torch.dtype = torch.float32

    def build(self):
        torch.manual_seed(0)
        with warnings.catch_warnings(action="ignore"):
            return (Net if self.inputs == 1 else TwoInputs)(self.wire, self.parts()).to(self.dtype).eval()

    def make_inputs(self, count, seed=0):
        generator, shape = torch.Generator().manual_seed(seed), (count, *self.row)
        if self.tokens:
            return (torch.randint(self.tokens, shape, generator=generator),)
        return tuple(torch.randn(shape, generator=generator).to(self.dtype) for _ in range(self.inputs))

    @torch.no_grad()
    def build_zeroed(self):
        """Return the model with one unit in four zeroed, and the mask of the other units."""
        model = self.build()
        kept = torch.ones(self.units // 4, 4, dtype=torch.bool).scatter(1, torch.randint(4, (self.units // 4, 1)), 0)
        kept = kept.flatten()
        for name, tensor in model.state_dict().items():
            if tensor.is_floating_point() and name.endswith(("weight", "bias", "mean", "var")):
                tensor += 0.1 * torch.rand_like(tensor)
        for prefix, axis in ({self.layer: 0} | self.zeroed).items():
            for name, tensor in model.named_parameters():
                if axis is not None and f"{name}.".startswith(f"{prefix}.") and not name.endswith(("_v", "original1")):
                    tensor = tensor.movedim(min(axis, tensor.ndim - 1), 0)
                    tensor.unflatten(0, (self.packed.get(prefix, self.copies), self.units, -1))[:, ~kept] = 0
        return model, kept


def export_onnx(model, inputs, path, dynamo):
    names = ["x", "extra"][: len(inputs)]
    batch = {"dynamic_shapes": [{0: torch.export.Dim.DYNAMIC}] * len(names)}
    batch = batch if dynamo else {"dynamic_axes": {name: {0: "batch"} for name in names}}
    with warnings.catch_warnings(action="ignore"), contextlib.redirect_stdout(io.StringIO()):
        torch.onnx.export(
            model, inputs, path, input_names=names, dynamo=dynamo, external_data=False, verbose=False, **batch
        )
    return Path(path)


def run_onnx(path, inputs):
    if inputs[0].dtype == torch.bfloat16:  # ONNX Runtime has no CPU kernels for it
        feed = {"x": inputs[0].float().numpy().astype(ml_dtypes.bfloat16)}
        return [y.astype(np.float32) for y in ReferenceEvaluator(str(path)).run(None, feed)]
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    session = onnxruntime.InferenceSession(str(path), options)
    return session.run(None, {spec.name: np.asarray(x) for spec, x in zip(session.get_inputs(), inputs, strict=True)})


@torch.no_grad()
def run_module(model, inputs):
    return [y.float().numpy() for y in tree_leaves(model(*inputs))]


def read_float_tensors(path):
    def walk(graph):
        yield from graph.initializer
        for attribute in (attribute for node in graph.node for attribute in node.attribute):
            yield from [attribute.t] if attribute.HasField("t") else walk(attribute.g)

    arrays = map(onnx.numpy_helper.to_array, walk(onnx.load(path).graph))
    return [array for array in arrays if "float" in array.dtype.name]


def prune_wiring(wiring, model, model_format, sample_count=64, **options):
    """Prune `model`; return the result, a function that runs the written file, and that file's tensors."""
    inputs, path = wiring.make_inputs(sample_count), Path(f"{model_format}.slim{FORMATS[model_format]}")
    source = model
    if model_format in ("legacy", "dynamo"):
        source = export_onnx(model, tuple(x[:2] for x in inputs), f"{model_format}.onnx", model_format == "dynamo")
    arrays = [x.float().numpy() if x.is_floating_point() else x.numpy() for x in inputs]
    np.savez("rows.npz", **dict(zip(["x", "extra"], arrays, strict=False)))
    result = nnslim.prune(source, layer=wiring.layer, data="rows.npz", force=True, output=path, **options)
    if path.suffix == ".onnx":
        onnx.checker.check_model(path, full_check=True)
        return result, lambda inputs: run_onnx(path, inputs), read_float_tensors(path)
    loaded = nnslim.load(path, into=wiring.build() if model_format == "pt" else None)
    return result, lambda inputs: run_module(loaded, inputs), [p.detach().float().numpy() for p in loaded.parameters()]


def check_wiring(wiring, model_format, repair=False):
    """Assert that pruning raises the error in `wiring.errors`, or else removes exactly the zeroed units."""
    model, kept = wiring.build_zeroed()
    held_out = wiring.make_inputs(7, seed=1)
    expected_outputs = run_module(
        (lambda *x: wiring.reference(model, kept, *x)) if wiring.reference else model, held_out
    )
    options = {"pct": 0.25, "method": "l2", "repair": repair}
    if expected_error := wiring.errors.get(model_format):
        with pytest.raises(nnslim.NnslimError, match=f"cannot be pruned.*{re.escape(expected_error)}"):
            prune_wiring(wiring, model, model_format, **options)
        assert not list(Path().glob(f"{model_format}.slim.*"))
        return
    result, slim, tensors = prune_wiring(wiring, model, model_format, **options)
    assert any(4 * change.after == 3 * change.before for change in result.layers), result.layers
    for tensor in (tensor for tensor in tensors if tensor.ndim > 1 and not repair):
        for axis in (axis for axis, size in enumerate(tensor.shape) if size % (wiring.units * wiring.copies) == 0):
            keep_mask = np.moveaxis(tensor, axis, 0).reshape(wiring.copies, wiring.units, -1).any(axis=(0, 2))
            assert not np.array_equal(keep_mask, kept), "the zeroed units were not removed"
    tolerance = (2e-3 if repair else 1e-4) if wiring.dtype == torch.float32 else 5e-2
    for actual, expected in zip(slim(held_out), expected_outputs, strict=True):
        assert actual.shape == expected.shape and np.isfinite(actual).all()
        if not (repair and wiring.reference):
            np.testing.assert_allclose(actual, expected, atol=tolerance, rtol=tolerance)


def make_dense_wiring(wire, columns=16, make_parts=dict, **options):
    """Return a wiring in which `a` is fully connected and `out` has `columns` inputs; 0 omits `out`."""
    out_features, out = 16 * options.get("copies", 1), lambda: {"out": Linear(columns, 3)} if columns else {}
    return Wiring(lambda: {"a": Linear(6, out_features), **make_parts(), **out()}, wire, **options)


def make_conv_wiring(wire, make_parts, **options):
    return Wiring(lambda: {"a": Conv2d(3, 16, 3, padding=1), **make_parts()}, wire, IMAGE, **options)


def make_passthrough_wiring(make, columns=16, **options):
    """Return a wiring whose channels pass through the module `make()` into a convolution."""
    return make_conv_wiring(
        lambda m, x: m.out(m.b(m.a(x).relu())), lambda: {"b": make(), "out": Conv2d(columns, 2, 1)}, **options
    )


def make_flatten_wiring(flatten, columns=16 * 36, **options):
    return make_conv_wiring(lambda m, x: m.out(flatten(m.a(x).relu())), lambda: {"out": Linear(columns, 3)}, **options)


def forward_plain(m, x):
    return m.out(m.a(x).relu())


def forward_normalized(m, x):
    return m.out(m.norm(m.a(x)).tanh())


def make_parameter(*shape):
    return nn.Parameter(torch.randn(shape))


def make_kept_units_reference(normalize):
    def compute_reference(m, kept, x):
        h = normalize(m.a(x)[:, kept], *(p[kept] for p in m.norm.parameters())).tanh()
        return (F.linear if h.ndim == 2 else F.conv2d)(h, m.out.weight[:, kept], m.out.bias)

    return compute_reference


def forward_inplace(m, x):
    h = m.a(x).relu_()
    h += m.b(x)
    return m.out(h.mul_(2))


def forward_inplace_on_view(m, x):
    h = m.a(x)
    h[:, 0] *= 2
    return m.out(h.relu())


def forward_gated(m, x, split):
    value, gate = split(m.a(x))
    return m.out(value * gate.sigmoid())


def shuffle_channels(h):
    batch, channels, height, width = h.shape
    return h.view(batch, 2, channels // 2, height, width).transpose(1, 2).reshape(batch, channels, height, width)


def forward_unrolled(m, x):
    h = m.a(x[:, 0]).tanh()
    for step in (1, 2):
        h = (m.a(x[:, step]) + m.b(h)).tanh()
    return m.out(h)


def make_tied_layers():
    first, second = Linear(6, 16), Linear(6, 16)
    second.weight = first.weight
    return {"a": first, "b": second, "out": Linear(16, 3)}


def make_tied_embedding():
    table, head = nn.Embedding(9, 16), Linear(16, 9, bias=False)
    head.weight = table.weight
    return {"a": table, "out": head}


class Attention(nn.Module):
    """Four heads of three features each, in one of several common implementation styles."""

    def __init__(self, style):
        super().__init__()
        self.style, self.num_heads, self.head_dim, self.inner = style, 4, 3, 12
        self.qkv, self.out = Linear(6, 36), Linear(12, 6)

    def forward(self, x):
        batch, length, _ = x.shape
        qkv = self.qkv(x)
        if self.style == "permute":
            q, k, v = qkv.reshape(batch, length, 3, self.num_heads, self.head_dim).permute(2, 0, 3, 1, 4).unbind(0)
        elif self.style == "interleaved":
            q, k, v = qkv.view(batch, length, self.num_heads, -1).transpose(1, 2).chunk(3, -1)
        else:
            q, k, v = (p.view(batch, length, self.num_heads, -1).transpose(1, 2) for p in qkv.split(self.inner, 2))
        if self.style == "sdpa":
            mixed = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        elif self.style == "einsum":
            mixed = torch.einsum("bhqk,bhkd->bhqd", torch.einsum("bhqd,bhkd->bhqk", q, k).softmax(-1), v)
        elif self.style == "bmm":
            q, k, v = (part.reshape(batch * self.num_heads, length, self.head_dim) for part in (q, k, v))
            mixed = torch.bmm(torch.bmm(q, k.transpose(1, 2)).softmax(-1), v).view(batch, self.num_heads, length, -1)
        else:
            mixed = (q @ k.transpose(-2, -1) * q.shape[-1] ** -0.5).softmax(-1) @ v
        return self.out(mixed.transpose(1, 2).reshape(batch, length, self.inner))


def make_attention_wiring(style):
    copies = 1 if style == "interleaved" else 3
    return Wiring(lambda: {"b": Attention(style)}, lambda m, x: x + m.b(x), SEQUENCE, 4, "b.qkv", copies=copies)


def make_grouped_query_wiring(attend):
    def forward_fn(m, x):
        q, k, v = (part(x).view(*x.shape[:2], -1, 2).transpose(1, 2) for part in (m.a, m.k, m.v))
        return m.out(attend(q, k, v).transpose(1, 2).flatten(2))

    def make_layers():
        return {"a": Linear(6, 16), "k": Linear(6, 8), "v": Linear(6, 8), "out": Linear(16, 6)}

    return Wiring(make_layers, forward_fn, SEQUENCE, 4, zeroed={"k": 0, "v": 0})


def expand_heads(h):
    batch, count, length, width = h.shape
    return h[:, :, None].expand(batch, count, 2, length, width).reshape(batch, count * 2, length, width)


def forward_biased_attention(m, x):
    q, k, v = m.a(x).view(*x.shape[:2], 3, -1, 3).permute(2, 0, 3, 1, 4)
    indices = torch.arange(5)
    scores = q @ k.transpose(2, 3) * m.heat + m.table(4 + indices - indices[:, None]).permute(2, 0, 1)
    return m.out((scores.softmax(-1) @ v).transpose(1, 2).flatten(2))


def make_language_model_wiring(family, attention, *projections):
    def make_layers():
        import transformers

        sizes = {"hidden_size": 16, "intermediate_size": 8, "num_attention_heads": 4, "num_hidden_layers": 1}
        config = getattr(transformers, f"{family}Config")(vocab_size=9, initializer_range=0.3, use_cache=False, **sizes)
        return {"b": getattr(transformers, f"{family}Model")(config)}

    def forward_fn(m, x):
        return m.b(x, attention_mask=torch.zeros(1, 1, 5, 5)).last_hidden_state

    names = [f"b.{attention}.{name}" for name in projections]
    return Wiring(make_layers, forward_fn, (5,), 4, names[0], dict.fromkeys(names, 0), tokens=9)


def make_sequence_wiring(mix):
    """Return a wiring whose units are on the last axis, with `mix` applied along another axis."""
    return make_dense_wiring(lambda m, x: m.out(mix(m.a(x), x)), row=SEQUENCE)


def mask_randomly(layer):
    return random_unstructured(layer, "weight", 0.2)


sdpa = F.scaled_dot_product_attention
B = {"b": 0}
NORM = {"norm": 0}
WIRINGS = {
    "batch_norm": make_dense_wiring(forward_normalized, make_parts=lambda: {"norm": nn.BatchNorm1d(16)}, zeroed=NORM),
    "batch_norm_2d": make_passthrough_wiring(lambda: nn.BatchNorm2d(16), zeroed=B),
    "instance_norm": make_passthrough_wiring(lambda: nn.InstanceNorm2d(16, affine=True), zeroed=B),
    "bare_instance_norm": make_passthrough_wiring(lambda: nn.InstanceNorm2d(16)),
    "layer_norm": make_dense_wiring(
        forward_normalized,
        make_parts=lambda: {"norm": nn.LayerNorm(16)},
        reference=make_kept_units_reference(lambda h, *affine: F.layer_norm(h, (12,), *affine)),
    ),
    "bare_layer_norm": make_dense_wiring(
        forward_normalized,
        make_parts=lambda: {"norm": nn.LayerNorm(16, elementwise_affine=False)},
        reference=make_kept_units_reference(lambda h: F.layer_norm(h, (12,))),
    ),
    "rms_norm": make_dense_wiring(
        forward_normalized,
        make_parts=lambda: {"norm": nn.RMSNorm(16)},
        reference=make_kept_units_reference(lambda h, scale: F.rms_norm(h, (12,), scale)),
    ),
    "group_norm": make_conv_wiring(
        forward_normalized,
        lambda: {"norm": nn.GroupNorm(2, 16), "out": Conv2d(16, 2, 1)},
        reference=make_kept_units_reference(lambda h, *affine: F.group_norm(h, 2, *affine)),
    ),
    "weight_norm": Wiring(
        lambda: {"a": parametrizations.weight_norm(Conv1d(5, 16, 3)), "out": nn.utils.weight_norm(Conv1d(16, 2, 3))},
        forward_plain,
        SEQUENCE,
    ),
    "old_weight_norm": Wiring(
        lambda: {"a": nn.utils.weight_norm(Linear(6, 16)), "out": parametrizations.weight_norm(Linear(16, 3))},
        forward_plain,
    ),
    "whole_weight_norm": Wiring(
        lambda: {"a": Linear(6, 16), "out": nn.utils.weight_norm(Linear(16, 3), dim=None)}, forward_plain
    ),
    "spectral_norm": Wiring(
        lambda: {"a": Linear(6, 16), "out": parametrizations.spectral_norm(Linear(16, 3))}, forward_plain
    ),
    "prelu": make_passthrough_wiring(lambda: nn.PReLU(16)),
    "layer_scale": make_conv_wiring(
        lambda m, x: m.out(m.a(x) * m.gain + m.shift.view(1, -1, 1, 1)),
        lambda: {"gain": make_parameter(16, 1, 1), "shift": make_parameter(16), "out": Conv2d(16, 2, 1)},
        zeroed={"shift": 0},
    ),
    "plain_tensor": make_dense_wiring(
        lambda m, x: m.out(m.a(x) * m.gain), make_parts=lambda: {"gain": torch.randn(16)}
    ),
    "positions": make_dense_wiring(
        lambda m, x: m.out((torch.cat([m.first.expand(x.shape[0], -1, -1), m.a(x)], 1) + m.positions).tanh()[:, 1]),
        make_parts=lambda: {"first": make_parameter(1, 1, 16), "positions": make_parameter(1, 6, 16)},
        row=SEQUENCE,
        zeroed={"first": 2, "positions": 2},
    ),
    "residual": make_conv_wiring(
        lambda m, x: m.out((h := m.a(x).relu()) + m.b(h)).mean((2, 3)),
        lambda: {"b": Conv2d(16, 16, 3, padding=1), "out": Conv2d(16, 3, 1)},
        zeroed=B,
    ),
    "concat": make_dense_wiring(lambda m, x: m.out(torch.cat([h := m.a(x).relu(), x, -h], -1)), 38),
    "stack": make_dense_wiring(lambda m, x: m.out(torch.stack([h := m.a(x), h * h], 2).flatten(1)), 32),
    "unet": make_conv_wiring(
        lambda m, x: m.out(torch.cat([m.up(m.down(h := m.a(x).relu())), h], 1)),
        lambda: {"down": Conv2d(16, 5, 2, 2), "up": nn.ConvTranspose2d(5, 7, 2, 2), "out": Conv2d(23, 2, 3)},
    ),
    "chunk": make_dense_wiring(lambda m, x: forward_gated(m, x, lambda h: h.chunk(2, 1)), copies=2),
    "split": make_dense_wiring(
        lambda m, x: forward_gated(m, x, lambda h: h.split(16, 1)), copies=2, errors=FIXED_WIDTH_IN_MODULE
    ),
    "slices": make_dense_wiring(
        lambda m, x: forward_gated(m, x, lambda h: (h[:, :16], h[:, 16:])), copies=2, errors=FIXED_WIDTH_IN_MODULE
    ),
    "halves": make_dense_wiring(
        lambda m, x: forward_gated(m, x, lambda h: (h[:, : h.shape[1] // 2], h[:, h.shape[1] // 2 :])), copies=2
    ),
    "unbind": make_dense_wiring(
        lambda m, x: forward_gated(m, x, lambda h: h.unflatten(1, (2, -1)).unbind(1)), copies=2
    ),
    "strides": Wiring(
        lambda: {"a": Linear(6, 32), "out": Linear(16, 3)},
        lambda m, x: forward_gated(m, x, lambda h: (h[:, ::2], h[:, 1::2])),
    ),
    "glu": make_dense_wiring(lambda m, x: m.out(F.glu(m.a(x))), copies=2),
    "maxout": Wiring(
        lambda: {"a": Linear(6, 32), "out": Linear(16, 3)}, lambda m, x: m.out(m.a(x).unflatten(1, (-1, 2)).amax(2))
    ),
    "flatten": make_flatten_wiring(lambda h: h.flatten(1)),
    "channels_last": make_flatten_wiring(lambda h: h.permute(0, 2, 3, 1).reshape(h.shape[0], -1)),
    "channels_between": make_flatten_wiring(lambda h: h.transpose(1, 2).flatten(1)),
    "literal_view": make_flatten_wiring(lambda h: h.view(-1, 576), errors=FIXED_WIDTH_IN_MODULE),
    "patches": make_flatten_wiring(lambda h: h.flatten(2).transpose(1, 2), 16),
    "folded_batch": make_flatten_wiring(
        lambda h: h.permute(0, 2, 3, 1).reshape(-1, h.shape[1]).view(h.shape[0], 36, -1), 16
    ),
    "global_pool": make_flatten_wiring(lambda h: F.adaptive_avg_pool2d(h, 1).squeeze(-1).squeeze(-1), 16),
    "to_image": Wiring(
        lambda: {"a": Linear(6, 64), "b": nn.Unflatten(1, (16, 2, 2)), "out": nn.ConvTranspose2d(16, 2, 3)},
        lambda m, x: m.out(m.b(m.a(x).relu())),
    ),
    "pixel_shuffle": Wiring(
        lambda: {"a": Conv2d(3, 64, 1), "out": Conv2d(16, 2, 3)}, lambda m, x: m.out(F.pixel_shuffle(m.a(x), 2)), IMAGE
    ),
    "pixel_unshuffle": make_passthrough_wiring(lambda: nn.PixelUnshuffle(2), 64),
    "channel_shuffle": make_conv_wiring(
        lambda m, x: m.out(shuffle_channels(m.a(x))), lambda: {"out": Conv2d(16, 2, 1)}, units=8, copies=2
    ),
    "into_groups": make_passthrough_wiring(lambda: Conv2d(16, 8, 3, groups=4), 8),
    "grouped": Wiring(
        lambda: {"b": Conv2d(3, 8, 1), "a": Conv2d(8, 16, 3, groups=2), "out": Conv2d(16, 4, 1, groups=4)},
        lambda m, x: forward_plain(m, m.b(x)),
        IMAGE,
    ),
    "depthwise": make_passthrough_wiring(lambda: Conv2d(16, 32, 3, groups=16), 32, zeroed=B),
    "transposed": Wiring(
        lambda: {"a": nn.ConvTranspose2d(3, 16, 2, 2), "out": nn.ConvTranspose2d(16, 4, 3, groups=2)},
        forward_plain,
        IMAGE,
        zeroed={"a": 1},
    ),
    "transposed_depthwise": make_passthrough_wiring(lambda: nn.ConvTranspose2d(16, 16, 2, 2, groups=16), zeroed=B),
    "pooling": make_passthrough_wiring(
        lambda: nn.Sequential(nn.MaxPool2d(2, 1), nn.AvgPool2d(2, 1), nn.AdaptiveMaxPool2d(2))
    ),
    "padding": make_passthrough_wiring(lambda: nn.Sequential(nn.ReflectionPad2d(1), nn.ZeroPad2d((1, 0, 2, 0)))),
    "circular": make_passthrough_wiring(lambda: Conv2d(16, 4, 3, padding=1, padding_mode="circular"), 4),
    "resizing": make_passthrough_wiring(
        lambda: nn.Sequential(nn.Upsample(scale_factor=2), nn.Upsample((7, 9), mode="bilinear"))
    ),
    "channel_gate": make_conv_wiring(
        lambda m, x: m.out((h := m.a(x)) * m.b(h.mean((2, 3))).sigmoid().view(h.shape[0], -1, 1, 1).expand_as(h)),
        lambda: {"b": Linear(16, 16), "out": Conv2d(16, 2, 1)},
        zeroed=B,
    ),
    "into_lstm": make_dense_wiring(
        lambda m, x: m.out(m.b(m.a(x).relu())[0][:, -1]),
        10,
        lambda: {"b": nn.LSTM(16, 5, 2, batch_first=True, bidirectional=True)},
        row=SEQUENCE,
    ),
    "into_gru": make_dense_wiring(
        lambda m, x: m.out(m.b(m.a(x).relu().transpose(0, 1))[1][0]), 5, lambda: {"b": nn.GRU(16, 5)}, row=SEQUENCE
    ),
    "into_cell": make_dense_wiring(lambda m, x: m.out(m.b(m.a(x).relu())), 5, lambda: {"b": nn.GRUCell(16, 5)}),
    "after_gru": make_dense_wiring(
        lambda m, x: forward_plain(m, m.b(x)[0]), make_parts=lambda: {"b": nn.GRU(6, 6, batch_first=True)}, row=SEQUENCE
    ),
    "unrolled": make_dense_wiring(forward_unrolled, make_parts=lambda: {"b": Linear(16, 16)}, row=SEQUENCE, zeroed=B),
    "embedding": Wiring(
        lambda: {"a": nn.Embedding(9, 16), "out": Linear(48, 3)},
        lambda m, x: m.out(m.a(x).flatten(1)),
        (3,),
        zeroed={"a": 1},
        tokens=9,
    ),
    "tied_embedding": Wiring(make_tied_embedding, forward_plain, (3,), zeroed={"a": 1}, tokens=9),
    "einsum": make_dense_wiring(
        lambda m, x: torch.einsum("bti,oit->bo", m.a(x).relu(), m.w),
        columns=0,
        make_parts=lambda: {"w": make_parameter(3, 16, 5)},
        row=SEQUENCE,
    ),
    "bare_matrix": make_dense_wiring(
        lambda m, x: m.a(x).relu() @ m.w, columns=0, make_parts=lambda: {"w": make_parameter(16, 3)}
    ),
    "dot_product": make_dense_wiring(
        lambda m, x: (m.a(x) * m.b(x)).sum(-1, keepdim=True),
        columns=0,
        make_parts=lambda: {"b": Linear(6, 16)},
        zeroed=B,
    ),
    "bilinear": make_dense_wiring(
        lambda m, x: m.b(m.a(x), x), columns=0, make_parts=lambda: {"b": nn.Bilinear(16, 6, 3)}
    ),
    "tied": Wiring(make_tied_layers, lambda m, x: m.out(m.a(x).relu() * m.b(-x)), zeroed=B),
    "reused": make_dense_wiring(lambda m, x: forward_plain(m, x) - forward_plain(m, x.flip(1))),
    "frozen": Wiring(lambda: {"a": Linear(6, 16).requires_grad_(False), "out": Linear(16, 3)}, forward_plain),
    "in_place": make_dense_wiring(forward_inplace, make_parts=lambda: {"b": Linear(6, 16)}, zeroed=B),
    "in_place_on_a_view": make_dense_wiring(forward_inplace_on_view, row=SEQUENCE),
    "two_in_two_out": make_dense_wiring(
        lambda m, x, extra: (m.out(h := m.a(x).relu() * m.b(extra)), {"other": m.c(h)}),
        make_parts=lambda: {"b": Linear(6, 16), "c": Linear(16, 2)},
        inputs=2,
        zeroed=B,
    ),
    "float16": make_dense_wiring(forward_plain, dtype=torch.float16),
    "bfloat16": make_dense_wiring(forward_plain, dtype=torch.bfloat16),
    **{
        f"heads_{style}": make_attention_wiring(style)
        for style in ("split", "permute", "interleaved", "sdpa", "einsum", "bmm")
    },
    "multihead": Wiring(
        lambda: {"b": nn.MultiheadAttention(8, 4, batch_first=True)},
        lambda m, x: m.b(x, x, x, need_weights=False)[0],
        (5, 8),
        4,
        "b.in_proj",
        {"b.in_proj_weight": 0, "b.in_proj_bias": 0},
        copies=3,
        errors=FIXED_WIDTH_IN_MODULE,
    ),
    "grouped_query": make_grouped_query_wiring(lambda q, k, v: sdpa(q, k, v, enable_gqa=True)),
    "repeated_keys": make_grouped_query_wiring(
        lambda q, k, v: sdpa(q, k.repeat_interleave(2, 1), v.repeat_interleave(2, 1))
    ),
    "expanded_keys": make_grouped_query_wiring(lambda q, k, v: sdpa(q, expand_heads(k), expand_heads(v))),
    "head_bias": Wiring(
        lambda: {
            "a": Linear(6, 36),
            "table": nn.Embedding(9, 4),
            "heat": make_parameter(4, 1, 1),
            "out": Linear(12, 3),
        },
        forward_biased_attention,
        SEQUENCE,
        4,
        zeroed={"table": 1},
        packed={"table": 1},
        copies=3,
    ),
    "bert_heads": make_language_model_wiring("Bert", "encoder.layer.0.attention.self", "query", "key", "value"),
    "llama_heads": make_language_model_wiring("Llama", "layers.0.self_attn", "q_proj", "k_proj", "v_proj"),
    "cross_attention": Wiring(
        lambda: {"a": Linear(6, 16), "b": nn.MultiheadAttention(6, 2, kdim=16, vdim=16, batch_first=True)},
        lambda m, x: m.b(x, h := m.a(x).relu(), h)[0],
        SEQUENCE,
    ),
    "token_mixing": make_dense_wiring(
        lambda m, x: forward_plain(m, x.transpose(1, 2)).transpose(1, 2) + m.b(x),
        make_parts=lambda: {"b": nn.Conv1d(6, 3, 1)},
        row=(6, 6),
    ),
    "modulated": make_dense_wiring(
        lambda m, x: m.out(torch.addcmul((film := m.b(x).chunk(2, -1))[0], m.a(x), film[1])),
        make_parts=lambda: {"b": Linear(6, 32)},
        zeroed=B,
        packed={"b": 2},
    ),
    "uneven_split": Wiring(
        lambda: {"a": Linear(6, 16), "b": Linear(4, 3), "out": Linear(12, 3)},
        lambda m, x: m.b((parts := m.a(x).split([4, 12], 1))[0]) + m.out(parts[1]),
        errors=FIXED_WIDTH_IN_MODULE,
    ),
    "outer_product": make_dense_wiring(lambda m, x: m.out((m.a(x)[:, None] * x[:, :, None]).flatten(1)), 96),
    "experts": make_dense_wiring(
        lambda m, x: m.out(torch.einsum("be,beh->bh", x[:, :2].softmax(1), torch.stack([m.a(x), m.b(x)], 1).relu())),
        make_parts=lambda: {"b": Linear(6, 16)},
        zeroed=B,
    ),
    "attention_pool": make_sequence_wiring(lambda h, x: (x[..., :1].softmax(1) * h).sum(1)),
    "unit_length": make_sequence_wiring(lambda h, x: F.normalize(h, dim=-1)),
    "padded_units": make_dense_wiring(lambda m, x: m.out(F.pad(m.a(x), (2, 3), value=1)), 21),
    "repeated_units": make_dense_wiring(lambda m, x: m.out(m.a(x).repeat(1, 2)), 32),
    "doubled_units": make_dense_wiring(lambda m, x: m.out(m.a(x).repeat_interleave(2, 1)), 32),
    "picked_step": make_sequence_wiring(lambda h, x: h[torch.arange(h.shape[0]), x[..., 0].argmax(1)]),
    "gathered_step": make_sequence_wiring(
        lambda h, x: h.gather(1, x[..., :1].argmax(1, True).expand(-1, -1, h.shape[2]))
    ),
    "best_steps": make_sequence_wiring(lambda h, x: h.topk(2, 1)[0]),
    "sorted_steps": make_sequence_wiring(lambda h, x: h.sort(1)[0]),
    "strongest_step": make_sequence_wiring(lambda h, x: h.max(1)[0] + h.std(1)),
    "windows": make_sequence_wiring(lambda h, x: h.unfold(1, 2, 1).mean(-1)),
    "shifted_steps": make_sequence_wiring(lambda h, x: h.roll(1, 1) - h.cumsum(1) + h[:, [0, 0, 2, 1, 4]]),
    "messages": make_sequence_wiring(
        lambda h, x: torch.zeros_like(h).scatter_add(1, (x[..., :1] > 0).long().expand_as(h), h) + x[..., :5] @ h
    ),
    "summed_by_index": make_sequence_wiring(lambda h, x: h.index_add(1, torch.tensor([1, 0, 3, 2, 4]), h)),
    "masked_steps": make_sequence_wiring(
        lambda h, x: torch.where(x[..., :1] > 0, h, torch.zeros_like(h)).masked_fill(h < 0, 0)
    ),
    "zero_state": make_sequence_wiring(lambda h, x: torch.cat([h.new_zeros(h.shape[0], 1, h.shape[2]), h], 1)),
    "batched_product": make_sequence_wiring(lambda h, x: torch.baddbmm(h, x[..., :5], h)),
    "tensordot": make_dense_wiring(
        lambda m, x: torch.tensordot(m.a(x), m.w, ([1], [0])),
        columns=0,
        make_parts=lambda: {"w": make_parameter(16, 3, 2)},
    ),
    "unfolded": make_flatten_wiring(lambda h: F.unfold(h, 2).transpose(1, 2), 64),
    "sampled": make_flatten_wiring(
        lambda h: F.grid_sample(h, h.new_full((h.shape[0], 1, 1, 2), 0.3), align_corners=True).flatten(1), 16
    ),
    "bag": Wiring(
        lambda: {"a": nn.EmbeddingBag(9, 16), "out": Linear(16, 3)}, forward_plain, (3,), zeroed={"a": 1}, tokens=9
    ),
    "volume": Wiring(lambda: {"a": nn.Conv3d(1, 16, 2), "out": nn.Conv3d(16, 2, 2)}, forward_plain, (1, 3, 4, 4)),
    "scaled_weight": make_dense_wiring(lambda m, x: m.out(F.linear(x, m.a.weight * 0.5, m.a.bias).relu())),
    "masked_weight": Wiring(
        lambda: {"a": mask_randomly(Linear(6, 16)), "out": mask_randomly(Linear(16, 3))}, forward_plain
    ),
    "cosine_classifier": make_dense_wiring(
        lambda m, x: F.linear(m.a(x), F.normalize(m.out.weight)), errors=FIXED_WIDTH_IN_MODULE
    ),
    "divided_by_width": make_dense_wiring(
        lambda m, x: m.out((h := m.a(x)) / h.shape[-1]), errors=FIXED_WIDTH_IN_MODULE | {"legacy": "this width"}
    ),
    "first_columns": make_dense_wiring(
        lambda m, x: m.out(h := m.a(x)) + m.b(h[:, :8]),
        make_parts=lambda: {"b": Linear(8, 3)},
        errors=FIXED_WIDTH_IN_MODULE,
    ),
    "one_column": make_dense_wiring(
        lambda m, x: m.out(h := m.a(x)) * h[:, -2, None], errors={"pt": "select", "legacy": "Gather"}
    ),
    "reversed": make_dense_wiring(lambda m, x: m.out(m.a(x).flip(1))),
    "rolled": make_dense_wiring(lambda m, x: m.out(m.a(x).roll(1, 1)), errors={"pt": "roll"}),
    "sorted": make_dense_wiring(lambda m, x: m.out(m.a(x).sort(1)[0]), errors={"pt": "sort", "legacy": "TopK"}),
    "running_sum": make_dense_wiring(lambda m, x: m.out(m.a(x).cumsum(1) * m.a(x))),
}
