"""Every wiring as a module and through the legacy ONNX exporter; slower exporters get the wirings that they affect."""

import numpy as np
import pytest
import torch
from torch import nn

import nnslim
from tests.helpers.marks import mark_slow
from tests.helpers.recurrent import FEATURES, STEPS, build_forecaster
from tests.helpers.wirings import WIRINGS, check_wiring, export_onnx, prune_wiring, run_module, run_onnx

pytestmark = pytest.mark.filterwarnings("ignore:The tensor attributes")


@pytest.mark.parametrize("model_format", ["pt", mark_slow("pt2"), "legacy", mark_slow("dynamo")])
def test_reconstruction_of_bidirectional_lstm_beats_slicing(model_format):
    model = build_forecaster(nn.LSTM, "own_zeros", 16, num_layers=2, bidirectional=True)
    (samples, held_out), errors = torch.randn(2, 500, STEPS, FEATURES), []
    source = (
        model
        if "pt" in model_format
        else export_onnx(model, (samples[:2],), "model.onnx", dynamo=model_format == "dynamo")
    )
    for repair in (False, True):
        output = f"slim.{model_format if 'pt' in model_format else 'onnx'}"
        done = nnslim.prune(source, kind="recurrent", pct=0.5, data=samples, force=True, repair=repair, output=output)
        assert [layer.after for layer in done.layers] == [8, 8]
        slim = torch.export.load(output).module() if model_format == "pt2" else done.module
        actual = run_module(slim, [held_out]) if "pt" in model_format else run_onnx(output, [held_out])
        errors.append(np.square(actual[0] - run_module(model, [held_out])[0]).mean())
    assert errors[1] < errors[0] / 3


NO_LEGACY_EXPORT = {"rms_norm", "spectral_norm", "bilinear", "grouped_query", "bag"}  # the last becomes a Loop


@pytest.mark.filterwarnings("error:.*num_features")
@pytest.mark.parametrize("repair", [mark_slow(False), True], ids=["sliced", "repaired"])
@pytest.mark.parametrize(
    ("name", "model_format"),
    [
        (name, model_format)
        for name in WIRINGS
        for model_format in ("pt", "legacy")
        if model_format == "pt" or name not in NO_LEGACY_EXPORT
    ],
)
def test_pruning_zeroed_units_preserves_outputs(name, model_format, repair):
    check_wiring(WIRINGS[name], model_format, repair)


@pytest.mark.parametrize(
    ("name", "model_format"),
    [
        *((name, "dynamo") for name in ("group_norm", "tied", "multihead", "grouped_query", "in_place_on_a_view")),
        *(mark_slow(name, "dynamo") for name in ("weight_norm", "heads_sdpa", "positions")),
        *((name, "exported") for name in ("literal_view", "bfloat16")),
        *(mark_slow(name, "exported") for name in ("multihead", "spectral_norm", "strides")),
        *((name, "pt2") for name in ("slices", "into_lstm", "tied")),
        *(mark_slow(name, "pt2") for name in ("multihead", "two_in_two_out", "batch_norm")),
    ],
)
def test_pruning_preserves_outputs_through_exporters(name, model_format):
    check_wiring(WIRINGS[name], model_format, repair=True)


@pytest.mark.parametrize(("name", "message"), [("multihead", "nn.MultiheadAttention"), ("literal_view", "forward")])
def test_unsupported_module_width_suggests_onnx(name, message):
    with pytest.raises(nnslim.NnslimError, match=rf"{message}.*-o model\.onnx"):
        prune_wiring(WIRINGS[name], WIRINGS[name].build(), "pt", pct=0.25)


@pytest.mark.parametrize("model_format", [mark_slow("pt"), "legacy"])
@pytest.mark.parametrize(
    "name", ["into_groups", "transposed", "channels_last", "into_lstm", "einsum", "heads_split", "weight_norm"]
)
def test_reconstruction_beats_slicing_on_unseen_samples(name, model_format):
    wiring, errors = WIRINGS[name], []
    model, held_out = wiring.build(), wiring.make_inputs(200, seed=1)
    for repair in (False, True):
        _, slim, _ = prune_wiring(wiring, model, model_format, sample_count=2000, pct=0.5, repair=repair)
        errors.append(((slim(held_out)[0] - model(*held_out).detach().numpy()) ** 2).mean())
    assert errors[1] < 0.9 * errors[0]


@pytest.mark.parametrize("name", ["heads_split", "heads_sdpa", "multihead"])
@pytest.mark.slow
def test_heads_are_reconstructed_without_data(name):
    wiring, errors = WIRINGS[name], []
    model, held_out = wiring.build(), wiring.make_inputs(200, seed=1)
    path = export_onnx(model, wiring.make_inputs(2), "model.onnx", dynamo=False)
    for repair in (False, True):
        result = nnslim.prune(path, kind="fc,heads", pct=0.5, repair=repair)
        assert "heads" in {layer.kind for layer in result.layers}
        errors.append(((run_onnx(result.output, held_out)[0] - model(*held_out).detach().numpy()) ** 2).mean())
    assert errors[1] < errors[0]
