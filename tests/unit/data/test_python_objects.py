"""Data frames, nested and ragged batches, recorded feeds, and tables for two inputs."""

import numpy as np
import pyarrow as pa
import pytest
import torch
from torch import nn

import nnslim
from nnslim import NnslimError
from nnslim.data.input_mapping import ColumnSelection
from nnslim.data.loading import load_samples
from nnslim.formats.inputs import InputSpec
from nnslim.formats.loader import open_model_handler

RNG = np.random.default_rng(0)
X = RNG.normal(size=(4, 5, 3)).astype(np.float32)
LENGTHS = np.array([5, 2, 3, 4])
MASK = np.arange(5) < LENGTHS[:, None]
Y = np.array([0, 1, 1, 0])


def load_for_module(module, data, target=()):
    handler = open_model_handler(module.eval(), arch=None, trust_code=False, per_layer=False)
    return load_samples(data, handler.inputs, ColumnSelection(target), handler=handler)


def get_lists(samples):
    arrays = samples.get_arrays() | ({} if samples.labels is None else {"y": samples.labels.squeeze()})
    return {name: array.tolist() for name, array in arrays.items()}


@pytest.mark.parametrize("has_separate_target", [False, True])
def test_data_frame_is_read_as_a_table(has_separate_target):
    frame = pa.table({"a": [0.5, 1.5], "kind": pa.array(["cat", "dog"], pa.string_view()), "b": [True, False]})
    data = (frame.drop_columns("kind"), ["cat", "dog"]) if has_separate_target else frame
    samples = load_samples(data, [InputSpec("x", None, ("batch", 2))], ColumnSelection(["kind"]))
    assert (get_lists(samples), samples.columns) == ({"x": [[0.5, 1], [1.5, 0]], "y": ["cat", "dog"]}, ["a", "b"])


@pytest.mark.parametrize(
    ("batch", "expected"),
    [
        ((X, MASK, Y), {"mask": MASK, "y": Y}),
        ((X, Y, MASK.astype(np.float32)), {"mask": MASK, "y": Y}),
        ([[X, MASK], [Y]], {"mask": MASK, "y": Y}),
        ((X, (MASK, LENGTHS), Y.tolist()), {"mask": MASK, "lengths": LENGTHS, "y": Y}),
        ((X, MASK), {"mask": MASK}),
        ((X, LENGTHS), {"lengths": LENGTHS}),
        ((X, Y), {"y": Y}),
        ((X, list(np.eye(2)[Y])), {"y": np.eye(2)[Y]}),
        ((X, None, Y), {"y": Y}),
        (({"x": X, "mask": None}, (Y, None)), {"y": Y}),
        ({"inputs": {"x": X, "mask": MASK}, "labels": Y}, {"mask": MASK, "y": Y}),
    ],
)
def test_batch_items_are_assigned_to_optional_inputs(batch, expected):
    specs = [InputSpec(name, None, None, optional=name != "x") for name in ("x", "mask", "lengths")]
    actual = get_lists(load_samples([batch], specs, ColumnSelection()))
    assert actual == {name: array.tolist() for name, array in ({"x": X} | expected).items()}


def test_input_that_only_some_batches_have_raises():
    with pytest.raises(NnslimError, match='Only one of the batches 0 and 1 has "mask"'):
        load_samples([{"x": X}, {"x": X, "mask": MASK}], [InputSpec("x", None, None)], ColumnSelection())


@pytest.mark.parametrize("batch_size", [1, 3])
def test_recorded_feeds_are_reproduced(batch_size):
    specs = [
        InputSpec("x", None, ("batch", 4)),
        InputSpec("state", None, (2, "batch", 6), batch_axis=1),
        InputSpec("rate", None, (), batch_axis=None),
    ]
    feeds = [
        {"x": RNG.normal(size=(batch_size, 4)), "state": RNG.normal(size=(2, batch_size, 6)), "rate": np.array(8000)}
        for _ in range(3)
    ]
    batches = load_samples(feeds, specs, ColumnSelection()).iter_batches(batch_size)
    np.testing.assert_equal([batch.build_feed(specs) for batch in batches], feeds)


def test_recorded_state_of_a_module_has_its_batch_on_axis_1():
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.gru = nn.GRU(3, 6, num_layers=2, batch_first=True)

        def forward(self, x, state):
            return self.gru(x, state)[0][:, -1]

    model = Model().eval()
    states = [torch.randn(2, 4, 6) for _ in range(3)]
    feeds = [(X, state, model(torch.tensor(X), state)) for state in states]
    assert nnslim.evaluate(model, data=feeds).results[0].score == pytest.approx(1)


class MaskedMean(nn.Module):
    def __init__(self, padding_value):
        super().__init__()
        self.padding_value = padding_value

    def forward(self, x, mask):
        weights = (mask != self.padding_value)[..., None]
        return (x * weights).sum(1) / weights.sum(1)


@pytest.mark.parametrize("padding_value", [0, 1])
def test_ragged_batches_are_padded_with_the_mask_polarity_of_the_model(padding_value):
    batches = [(X[:, :length], np.full((4, length), not padding_value)) for length in (2, 5)]
    arrays = load_for_module(MaskedMean(padding_value), batches).get_arrays()
    actual = MaskedMean(padding_value)(*map(torch.tensor, arrays.values()))
    np.testing.assert_allclose(actual, np.concatenate([x.mean(1) for x, _ in batches]), atol=1e-6)


def test_ragged_batches_raise_if_padding_changes_the_output():
    with pytest.raises(NnslimError, match="padding them would change the score"):
        load_for_module(nn.AdaptiveAvgPool2d((1, 3)), [X[:, :2], X])


def test_padded_labels_are_not_scored():
    model = nn.Sequential(nn.Linear(3, 4)).eval()
    sequences = [torch.randn(16, length, 3) for length in (6, 9)]
    result = nnslim.evaluate(model, data=[(x, model(x).argmax(-1)) for x in sequences], metric="accuracy").results[0]
    assert result.score == 1


def test_ragged_tokens_get_an_attention_mask_and_ignored_labels():
    specs = [InputSpec("input_ids", None, None), InputSpec("attention_mask", None, None, optional=True)]
    batches = [{"input_ids": np.array([ids]), "labels": np.array([ids], np.uint8)} for ids in ([7], [8, 9])]
    assert get_lists(load_samples(batches, specs, ColumnSelection())) == {
        "input_ids": [[7, 0], [8, 9]],
        "attention_mask": [[1, 0], [1, 1]],
        "y": [[7, -100], [8, 9]],
    }


class TabularModel(nn.Module):
    def __init__(self):
        super().__init__()
        self.embeddings = nn.ModuleList([nn.Embedding(3, 2), nn.Embedding(5, 2)])
        self.head = nn.Linear(7, 2)

    def forward(self, categorical, continuous):
        embedded = [embedding(categorical[:, index]) for index, embedding in enumerate(self.embeddings)]
        return self.head(torch.cat([*embedded, continuous], 1))


@pytest.mark.parametrize(
    "order", ["color city age height weight", "age height weight color city", "age color height city weight"]
)
def test_table_columns_are_divided_between_categorical_and_continuous_inputs(order):
    rows = np.arange(10)
    columns = {"color": rows % 3, "city": rows % 5, "age": 20 + 4 * rows, "height": rows / 4, "weight": rows / 8}
    samples = load_for_module(TabularModel(), pa.table({name: columns[name] for name in order.split()}))
    assert samples.columns == list(columns)
    assert [(array.shape[1], array.dtype.kind) for array in samples.inputs.values()] == [(2, "i"), (3, "f")]
