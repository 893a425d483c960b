"""Synthetic calibration samples derived from a model's weights and statistics."""

import functools

import numpy as np
import pytest
import torch
from scipy import ndimage
from torch import nn

from nnslim.synthetic.image_layout import detect_image_layout
from nnslim.synthetic.image_priors import ImagePrior, Mismatch, compute_mixture_weights
from nnslim.synthetic.images import generate_strokes
from tests.helpers.tracing import generate_batches, trace_module


def generate_first_layer_inputs(model, **options):
    return np.concatenate(
        [feed[model.network.structure.layers[0].input] for feed in generate_batches(model, **options)]
    )


def generate_smooth_noise(*shape):
    noise = ndimage.gaussian_filter(np.random.default_rng(0).standard_normal(shape), 1.5, axes=(-2, -1))
    return torch.tensor(noise / noise.std(), dtype=torch.float32)


def fit_batch_norm_statistics(model, x):
    for norm in model.modules():
        if isinstance(norm, nn.BatchNorm1d | nn.BatchNorm2d):
            norm.momentum = None
    with torch.no_grad():
        model.train()(x)
    return model.eval()


@functools.cache
def trace_convolutional_model(black, white, folded=False):
    torch.manual_seed(0)
    blocks = [[nn.Conv2d(a, b, 3), nn.BatchNorm2d(b), nn.ReLU()] for a, b in [(3, 12), (12, 12), (12, 12)]]
    model = nn.Sequential(*(part for block in blocks for part in block), nn.Flatten(), nn.Linear(12 * 36, 4))
    levels = (0.5 + 0.22 * generate_smooth_noise(200, 1, 12, 12) + 0.05 * generate_smooth_noise(200, 3, 12, 12)).clamp(
        0, 1
    )
    fit_batch_norm_statistics(model, black + (white - black) * levels)
    for index in (0, 3, 6) if folded else ():
        model[index], model[index + 1] = nn.utils.fuse_conv_bn_eval(model[index], model[index + 1]), nn.Identity()
    return trace_module(model, 3, 12, 12)


@pytest.mark.parametrize("folded", [False, True])
@pytest.mark.parametrize(("black", "white"), [(0, 1), (0, 255), (-120, 135)])
def test_images_match_input_range_of_model(black, white, folded):
    samples = generate_first_layer_inputs(trace_convolutional_model(black, white, folded))
    levels = (samples.reshape(len(samples), -1) - black) / (white - black)
    in_range = (levels.min(axis=1) > -0.01) & (levels.max(axis=1) < 1.01) & (np.ptp(levels, axis=1) > 0.2)
    assert in_range.mean() > (0.6 if folded else 0.95)  # without statistics, a similar range is also sampled


def test_images_are_deterministic_per_seed():
    first, repeated, held_out = (
        generate_first_layer_inputs(trace_convolutional_model(0, 1), seed=seed) for seed in (0, 0, 1)
    )
    np.testing.assert_array_equal(first, repeated)
    assert not {row.tobytes() for row in first} & {row.tobytes() for row in held_out}


def test_image_selection_balances_classes():
    model = trace_convolutional_model(0, 1)

    def get_rarest_class_fraction(count):
        output = model.network.structure.layers[-1].output
        logits = np.concatenate(
            [values[output] for values in model.network.run(generate_batches(model, count), [output])]
        )
        return np.bincount(logits.argmax(axis=1), minlength=4).min() / len(logits)

    assert get_rarest_class_fraction(8000) > get_rarest_class_fraction(1000) + 0.03


@pytest.mark.parametrize(
    ("weights", "layout"),
    [
        (generate_smooth_noise(16, 1, 10, 14), ((1, 10, 14), False)),
        (generate_smooth_noise(16, 3, 8, 8), ((3, 8, 8), False)),
        (generate_smooth_noise(16, 3, 8, 8).permute(0, 2, 3, 1), ((3, 8, 8), True)),
        (generate_smooth_noise(16, 1, 144), None),  # a spectrum
        (torch.tensor(np.random.default_rng(0).standard_normal((16, 144), np.float32)), None),
    ],
)
def test_flattened_image_layout_is_detected_from_weights(weights, layout):
    model = nn.Sequential(nn.Linear(weights[0].numel(), 16), nn.ReLU(), nn.Linear(16, 2))
    model[0].weight.data = weights.flatten(1)
    image_layout = detect_image_layout(trace_module(model, weights[0].numel()).network)
    assert (image_layout and (image_layout.size, image_layout.channels_last)) == layout


def test_column_scales_are_recovered_from_batch_norm():
    torch.manual_seed(0)
    mean, std = np.array([50, 0, -300]), np.array([10, 3, 40])
    model = nn.Sequential(nn.Linear(3, 32), nn.BatchNorm1d(32), nn.ReLU(), nn.Linear(32, 2))
    fit_batch_norm_statistics(model, torch.randn(4000, 3) * torch.tensor(std) + torch.tensor(mean))
    samples = generate_first_layer_inputs(trace_module(model, 3), count=4000)
    assert np.abs((samples.mean(axis=0) - mean) / std).max() < 0.2
    assert samples.std(axis=0) == pytest.approx(std, rel=0.4)


def test_column_moments_are_recovered_from_folded_scaler():
    torch.manual_seed(0)
    mean, std = np.array([50, 2, -300, 7000]), np.array([10, 0.1, 40, 900])
    model = nn.Sequential(nn.Linear(4, 128), nn.ReLU(), nn.Linear(128, 2))
    model[0].weight.data /= torch.tensor(std, dtype=torch.float32)
    model[0].bias.data -= model[0].weight.data @ torch.tensor(mean, dtype=torch.float32)
    samples = generate_first_layer_inputs(trace_module(model, 4), count=4000)
    assert np.abs((samples.mean(axis=0) - mean) / std).max() < 0.3
    std_ratios = samples.std(axis=0) / std
    assert std_ratios.min() > 1 and std_ratios.max() < 1.3 * std_ratios.min()


@pytest.mark.parametrize("has_scaler", [False, True])
def test_positive_features_are_sampled_unless_graph_standardizes(has_scaler):
    torch.manual_seed(0)
    scaler = fit_batch_norm_statistics(nn.BatchNorm1d(12, affine=False), 5 + torch.randn(100, 12))
    model = nn.Sequential(*[scaler] * has_scaler, nn.Linear(12, 32), nn.ReLU(), nn.Linear(32, 8, bias=False))
    model[-1].weight.data -= model[-1].weight.data.mean(dim=1, keepdim=True)  # outputs near zero on centered inputs
    samples = generate_first_layer_inputs(trace_module(model, 12), count=2000)
    positive_fraction = (samples > 0).all(axis=1).mean()
    assert positive_fraction < 0.01 if has_scaler else positive_fraction > 0.25


def test_smaller_pixel_range_stays_plausible_despite_scale_penalty():
    small, best, large = (ImagePrior(generate_strokes, 0, white) for white in (1, 16, 255))
    saturated = ImagePrior(generate_strokes, 1, 0)
    weights = compute_mixture_weights(
        {small: Mismatch(0.3, 1.5), best: Mismatch(0.2, 0), large: Mismatch(0.2, 1.5), saturated: Mismatch(2, 0)}
    )
    assert list(weights) == [best, small]
    assert weights[small] > 0.05 and sum(weights.values()) == pytest.approx(1)
