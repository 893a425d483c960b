"""Random chains of blocks with zeroed units, which pruning must remove without changing the outputs."""

import hypothesis
import numpy as np
import pytest
import torch
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional as F

import nnslim
from tests.helpers.marks import mark_slow
from tests.helpers.wirings import export_onnx, run_module, run_onnx

UNITS, STREAM, SIDE = 8, 4, 4


def make_conv(inputs, outputs, size=1, groups=1):
    return nn.Conv2d(inputs, outputs, size, padding=size // 2, groups=groups)


class Piece(nn.Module):
    """Maps (batch, channels, SIDE, SIDE) to `growth` times as many channels; zeroed channels stay zero."""

    def __init__(self, wire, part=None, growth=1):
        super().__init__()
        self.wire, self.part, self.growth = wire, part, growth

    def forward(self, h, x):
        return self.wire(self.part, h, x)


def reshape_round_trip(h):
    return h.permute(0, 2, 3, 1).flatten(1).view(h.shape[0], SIDE, SIDE, -1).permute(0, 3, 1, 2)


PIECES = {
    "activation": lambda n: Piece(lambda _, h, x: F.gelu(h)),
    "batch_norm": lambda n: Piece(lambda part, h, x: part(h), nn.BatchNorm2d(n)),
    "instance_norm": lambda n: Piece(lambda part, h, x: part(h), nn.InstanceNorm2d(n, eps=0.1, affine=True)),
    "prelu": lambda n: Piece(lambda part, h, x: part(h), nn.PReLU(n)),
    "depthwise": lambda n: Piece(lambda part, h, x: part(h), make_conv(n, n, 3, groups=n)),
    "multiplier": lambda n: Piece(lambda part, h, x: part(h), make_conv(n, 2 * n, 3, groups=n), 2),
    "residual": lambda n: Piece(lambda part, h, x: h + part(h.relu()), make_conv(n, n, 3)),
    "gate": lambda n: Piece(lambda part, h, x: h * part(x).mean((2, 3), keepdim=True).sigmoid(), make_conv(STREAM, n)),
    "concat": lambda n: Piece(lambda _, h, x: torch.cat([h, h.tanh()], 1), growth=2),
    "concat_and_chunk": lambda n: Piece(lambda _, h, x: torch.sub(*torch.cat([h, h.relu()], 1).chunk(2, 1))),
    "reshapes": lambda n: Piece(lambda _, h, x: reshape_round_trip(h)),
    "transpose": lambda n: Piece(lambda _, h, x: h.transpose(2, 3)),
    "pool_and_resize": lambda n: Piece(lambda _, h, x: F.interpolate(F.max_pool2d(h, 2), scale_factor=2)),
    "pad_and_crop": lambda n: Piece(lambda _, h, x: F.pad(h, (1, 0, 0, 1))[:, :, 1:, :SIDE]),
    "einsum": lambda n: Piece(lambda _, h, x: torch.einsum("bchw,bwv->bchv", h, x[:, 0].tanh())),
}


def apply_along_channels(part, h):
    return part(h.permute(0, 2, 3, 1)).permute(0, 3, 1, 2)


def apply_as_sequence(part, h):
    return part(h.flatten(2).permute(2, 0, 1))[0].permute(1, 2, 0).reshape(-1, STREAM, SIDE, SIDE)


def make_recurrent_factory(cell, **options):
    def forward_fn(part, h, x):
        states = part(h.flatten(2).permute(2, 0, 1))[0].permute(1, 2, 0)
        states = torch.add(*states.chunk(2, 1)) if part.bidirectional else states
        return states.reshape(h.shape[0], -1, SIDE, SIDE)

    return lambda: Piece(forward_fn, cell(STREAM, UNITS, **options))


PRODUCERS = {
    "conv": lambda: Piece(lambda part, h, x: part(h), make_conv(STREAM, UNITS, 3)),
    "grouped": lambda: Piece(lambda part, h, x: part(h), make_conv(STREAM, UNITS, groups=2)),
    "fc": lambda: Piece(lambda part, h, x: apply_along_channels(part, h), nn.Linear(STREAM, UNITS)),
    "lstm": make_recurrent_factory(nn.LSTM),
    "two_way_gru": make_recurrent_factory(nn.GRU, bidirectional=True),
    "stacked_rnn": make_recurrent_factory(nn.RNN, num_layers=2),
}
CONSUMERS = {
    "conv": lambda n: Piece(lambda part, h, x: part(h), make_conv(n, STREAM, 3)),
    "grouped": lambda n: Piece(lambda part, h, x: part(h), make_conv(n, STREAM, groups=2)),
    "transposed": lambda n: Piece(lambda part, h, x: part(h), nn.ConvTranspose2d(n, STREAM, 3, padding=1)),
    "fc": lambda n: Piece(lambda part, h, x: apply_along_channels(part, h), nn.Linear(n, STREAM)),
    "beside_the_stream": lambda n: Piece(lambda part, h, x: part(torch.cat([x, h], 1)), make_conv(STREAM + n, STREAM)),
    "flattened": lambda n: Piece(
        lambda part, h, x: part(h.transpose(1, 2).flatten(1))[:, :, None, None], nn.Linear(n * SIDE**2, STREAM)
    ),
    "recurrent": lambda n: Piece(lambda part, h, x: apply_as_sequence(part, h), nn.GRU(n, STREAM)),
}


class Block(nn.Module):
    def __init__(self, producer, pieces, consumer):
        super().__init__()
        self.producer, self.pieces, width = PRODUCERS[producer](), nn.ModuleList(), UNITS
        keep_mask = torch.ones(2, 4, dtype=torch.bool).scatter(1, torch.randint(4, (2, 1)), 0).flatten()
        self.zero_units(self.producer, keep_mask)
        for name in pieces:
            self.pieces.append(piece := PIECES[name](width))
            keep_mask = (
                keep_mask.repeat_interleave(piece.growth) if name == "multiplier" else keep_mask.repeat(piece.growth)
            )
            width *= piece.growth
            self.zero_units(piece, keep_mask)
        self.consumer = CONSUMERS[consumer](width)

    @staticmethod
    @torch.no_grad()
    def zero_units(piece, keep_mask):
        for tensor in piece.parameters():
            tensor += 0.1 * torch.rand_like(tensor)
            tensor.unflatten(0, (-1, len(keep_mask)))[:, ~keep_mask] = 0

    def forward(self, x):
        h = self.producer(x, x)
        for piece in self.pieces:
            h = piece(h, x)
        return x + self.consumer(h, x).tanh()


def get_width(part):
    return part.hidden_size if isinstance(part, nn.RNNBase) else len(part.weight)


blocks = st.tuples(
    st.sampled_from(list(PRODUCERS)),
    st.lists(st.sampled_from(list(PIECES)), max_size=4),
    st.sampled_from(list(CONSUMERS)),
)


@pytest.mark.parametrize("suffix", [".pt", ".onnx"])
@hypothesis.settings(max_examples=8)
@hypothesis.given(plan=st.lists(blocks, min_size=1, max_size=2), repair=st.booleans(), seed=st.integers(0, 99))
def test_pruning_removes_exactly_zeroed_units(suffix, plan, repair, seed):
    def build():
        return nn.Sequential(*(Block(*block) for block in plan)).eval()

    torch.manual_seed(seed)
    model, (samples, held_out) = build(), torch.randn(2, 48, STREAM, SIDE, SIDE)
    names = [f"{index}.producer.part" for index in range(len(plan))]
    source = model if suffix == ".pt" else export_onnx(model, (samples[:2],), "model.onnx", dynamo=False)
    options = {"data": samples, "force": True, "method": "l2", "repair": repair, "output": f"slim{suffix}"}
    result = nnslim.prune(source, layer=names, pct=0.25, **options)
    if suffix == ".pt":
        slim = nnslim.load(result.output, into=build())
        actual, widths = run_module(slim, [held_out]), [get_width(slim.get_submodule(name)) for name in names]
    else:
        layers = {layer.name: layer.units for layer in nnslim.analyze(result.output).layers}
        actual, widths = run_onnx(result.output, [held_out]), [layers[name] for name in names]
    assert widths == [6] * len(plan)
    np.testing.assert_allclose(actual, run_module(model, [held_out]), atol=5e-3 if repair else 1e-4)


@pytest.mark.parametrize("suffix", [mark_slow(".pt2"), ".onnx"])
@hypothesis.settings(max_examples=5, phases=[hypothesis.Phase.generate])  # each example exports: too slow to shrink
@hypothesis.given(plan=st.lists(blocks, min_size=2, max_size=3), zero_block=st.integers(0, 1), seed=st.integers(0, 99))
def test_removing_zero_block_and_excess_rank_preserves_outputs(suffix, plan, zero_block, seed):
    # In PyTorch, a branch that sums the directions of a bidirectional layer is not detected as a block.
    hypothesis.assume(suffix == ".onnx" or all(producer != "two_way_gru" for producer, _, _ in plan))
    torch.manual_seed(seed)
    # Without a nested residual connection, each block can be bypassed as a whole.
    chain = [Block(producer, [name for name in pieces if name != "residual"], "fc") for producer, pieces, _ in plan]
    head = nn.Linear(STREAM * SIDE**2, 12)
    with torch.no_grad():
        head.weight.copy_(torch.randn(12, 2) @ head.weight[:2])
        for tensor in chain[zero_block].consumer.parameters():
            tensor.zero_()
    model, (samples, held_out) = (
        nn.Sequential(*chain, nn.Flatten(), head).eval(),
        torch.randn(2, 48, STREAM, SIDE, SIDE),
    )
    source = model if suffix == ".pt2" else export_onnx(model, (samples[:2],), "model.onnx", dynamo=False)
    layers = {"blocks": len(plan) - 1, f"{len(plan) + 1}.rank": 2}
    result = nnslim.prune(source, layer=layers, data=samples, force=True, task="values", output=f"slim{suffix}")
    actual = (
        run_module(torch.export.load(result.output).module(), [held_out])
        if suffix == ".pt2"
        else run_onnx(result.output, [held_out])
    )
    assert len(result.removed_blocks) == 1
    np.testing.assert_allclose(actual, run_module(model, [held_out]), atol=5e-3)
