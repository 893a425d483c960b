"""Dummy inputs for models with dynamic shapes or an unknown batch axis."""

from types import SimpleNamespace

import numpy as np
import pytest

from nnslim.data.input_mapping import ColumnSelection
from nnslim.data.loading import load_samples
from nnslim.errors import RunError
from nnslim.formats.inputs import InputSpec, infer_batch_axes
from nnslim.synthetic import batch_axes, dummy_inputs
from nnslim.utils import progress


def make_stub_handler(specs, function):
    def run(feed, _outputs):
        for spec in specs:
            if any(
                isinstance(size, int) and size != n for size, n in zip(spec.shape, feed[spec.name].shape, strict=True)
            ):
                raise RunError("wrong shape")
        return [function(*feed.values())]

    return SimpleNamespace(create_runtime=lambda: run, get_output_names=lambda _: ["y"])


@pytest.mark.parametrize(
    ("shapes", "function", "axes"),
    [
        ([("n", "t", 8)], lambda x: x.cumsum(1), [0]),
        ([("t", "n", 8)], lambda x: x.cumsum(0), [1]),
        ([("", "", 8)], lambda x: x[-1] + x.mean(0), [1]),
        ([("t", 1, 8)], lambda x: x.cumsum(0), [1]),
        ([(10, 1, 8)], lambda x: x.cumsum(0), [1]),
        ([(10, 1, 8)], lambda x: 2 * x, [0]),
        ([("n", 1, 8)], lambda x: x + np.random.default_rng().random(x.shape), [0]),
        ([(1, 5, 8), (2, 1, 8)], lambda x, state: x + state.sum(0), [0, 1]),
    ],
)
def test_batch_axis_is_detected(shapes, function, axes):
    specs = infer_batch_axes([InputSpec(f"x{n}", np.dtype(np.float32), shape) for n, shape in enumerate(shapes)])
    assert [spec.batch_axis for spec in batch_axes.infer_batch_axes(specs, make_stub_handler(specs, function))] == axes


@pytest.mark.parametrize(
    ("shape", "guess", "expected_text"),
    [
        (("n", 3, "h", "w"), (3, 20, 24), "(3, 20, 24)"),
        (("n", 3, "h", "w"), None, "(3, 16, 16)"),
        (("n", 3), None, None),
    ],
)
def test_assumed_shape_follows_processor_and_is_logged(shape, guess, expected_text):
    specs, messages = [InputSpec("x", np.dtype(np.float32), shape, shape_hint=guess)], []
    token = progress.current_listener.set(SimpleNamespace(log_info=messages.append))
    dummy_inputs.log_assumed_shapes(specs, next(dummy_inputs.iter_dummy_inputs(specs)))
    progress.current_listener.reset(token)
    assert [expected_text in text for text in messages] == ([True] if expected_text else [])


def test_input_without_batch_axis_is_not_indexed():
    specs = [InputSpec("x", np.dtype("f"), ("batch", 2)), InputSpec("scales", np.dtype("f"), (3,), None)]
    samples = load_samples({"x": np.zeros((5, 2)), "scales": np.arange(3.0)}, specs, ColumnSelection())
    feed = samples.select_indices(np.array([3, 4])).build_feed(specs)
    assert (len(samples), feed["x"].shape, feed["scales"].tolist()) == (5, (2, 2), [0, 1, 2])


def test_dummy_lengths_and_scales_are_valid():
    specs = infer_batch_axes(
        [
            InputSpec("input", np.dtype("int64"), ("batch", "phonemes")),
            InputSpec("input_lengths", np.dtype("int64"), ("batch",)),
            InputSpec("noise_scale", np.dtype("float32"), ("batch", 3)),
            InputSpec("grayscale", np.dtype("float32"), ("batch", 64)),
        ]
    )
    samples = next(dummy_inputs.iter_dummy_inputs(specs)).inputs
    assert (samples["input_lengths"] == samples["input"].shape[1]).all()
    assert (samples["noise_scale"] == 1).all() and samples["grayscale"].std() > 0.5
