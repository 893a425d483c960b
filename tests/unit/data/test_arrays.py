"""Loading samples from NPZ files and from iterables of batches."""

import io
import zipfile
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from nnslim import NnslimError
from nnslim.data import loading
from nnslim.data.input_mapping import ColumnSelection
from nnslim.formats.inputs import InputSpec

X, Y = np.arange(24.0).reshape(4, 6), np.array([0, 1, 1, 0])


def make_input_spec(name="pixels", shape=(6,), dtype=np.float32):
    return InputSpec(name, np.dtype(dtype), ("batch", *shape))


def load_data(data, *specs):
    return loading.load_samples(data, specs or [make_input_spec()], ColumnSelection())


def load_npz(*specs, **arrays):
    np.savez("data.npz", **arrays)
    return load_data("data.npz", *specs)


@pytest.mark.parametrize(
    "arrays",
    [
        {"x": X, "y": Y},
        {"Y": Y, "X": X.astype(np.uint8)},
        {"pixels": X.reshape(4, 2, 3), "labels": Y[:, None]},
        {"anything": np.asfortranarray(X).astype(">f4"), "y": Y},
    ],
)
def test_npz_keys_shapes_and_dtypes_are_normalized(arrays):
    samples = load_npz(**arrays)
    np.testing.assert_array_equal(samples.build_feed([make_input_spec()])["pixels"], X.astype(np.float32), strict=True)
    np.testing.assert_array_equal(samples.target, Y[:, None])


def test_npz_keys_map_to_inputs_by_name():
    samples = load_npz(make_input_spec("a"), make_input_spec("b"), b=X, a=-X)
    np.testing.assert_array_equal(samples.inputs["a"], -X)


@pytest.mark.parametrize(
    ("input_spec", "arrays", "message"),
    [
        (make_input_spec(), {"x": X[:, :5]}, r"shape \(5\), but the model takes \(6\)"),
        (make_input_spec(shape=(3, 2)), {"x": X.reshape(4, 2, 3)}, r"shape \(2, 3\), but the model takes \(3, 2\)"),
        (make_input_spec(), {"x": X, "y": Y[:3]}, "have 3, 4 samples"),
        (make_input_spec(), {"x": X[:0]}, "have 0 samples"),
        (
            make_input_spec(),
            {"x": np.where(X == 13, -np.inf, np.where(X == 1, np.nan, X))},
            "infinite value at index 2",
        ),
        (make_input_spec(dtype=np.int64), {"x": np.where(X == 13, np.nan, X)}, "NaN at index 2"),
        (
            make_input_spec(),
            {"x": X, "y": np.where(Y, np.nan, 0)},
            "target of data.npz has a NaN or infinite value at index 1",
        ),
        (make_input_spec(), {"x": X * 1e300}, "too large for the model's type float32"),
        (make_input_spec(), {"x": X.astype(str)}, "not numeric"),
        (make_input_spec(), {"x": X.astype(object)}, "holds Python objects"),
        (make_input_spec(), {"a": X, "b": X}, "no array for the input pixels"),
        (make_input_spec(dtype=np.int64), {"x": X / 2}, "does not fit the model's type int64"),
    ],
)
def test_invalid_arrays_raise(input_spec, arrays, message):
    with pytest.raises(NnslimError, match=message):
        load_npz(input_spec, **arrays)


def test_nan_is_preserved_and_located():
    samples = load_npz(x=np.where(X == 13, np.nan, X))
    assert np.isnan(samples.inputs["pixels"][2, 1])
    assert samples.find_incomplete_samples().tolist() == [2]
    assert "in data.npz has a NaN at index 2" in samples.describe_missing_value(2)
    assert load_npz(x=X).find_incomplete_samples().size == 0


@given(fraction=st.floats(0, 1, exclude_max=True), truncate=st.booleans())
def test_corrupted_npz_raises_or_reads_correctly(fraction, truncate):
    np.savez_compressed(buffer := io.BytesIO(), x=X)
    content = bytearray(buffer.getvalue())
    index = int(fraction * len(content))
    content[index] ^= 0xFF
    Path("data.npz").write_bytes(content[:index] if truncate else content)
    try:
        samples = load_data("data.npz")
    except NnslimError as error:
        assert "data.npz" in str(error)
    else:
        np.testing.assert_array_equal(samples.inputs["pixels"], X)


def test_npy_header_with_huge_shape_raises():
    with zipfile.ZipFile("data.npz", "w") as archive, archive.open("x.npy", "w") as member:
        np.lib.format.write_array_header_1_0(member, {"descr": "<f8", "fortran_order": False, "shape": (10**15, 6)})
    with pytest.raises(NnslimError, match=r"Cannot read data\.npz"):
        load_data("data.npz")


def test_npz_over_unpacked_size_limit_raises(monkeypatch):
    monkeypatch.setattr("nnslim.utils.limits.MAX_UNPACKED_BYTES", 100)
    np.savez_compressed("data.npz", x=np.zeros((1000, 6)))
    with pytest.raises(NnslimError, match="unpacks to over"):
        load_data("data.npz")


def test_batches_from_hook_are_concatenated():
    np.savez("saved.npz", x=X, y=Y)
    Path("feed.py").write_text(
        "import numpy\nz = numpy.load('saved.npz')\nbatches = [(z['x'][:3], z['y'][:3]), (z['x'][3:], z['y'][3:])]"
    )
    samples = load_data("feed.py:batches")
    np.testing.assert_array_equal(samples.inputs["pixels"], X)
    np.testing.assert_array_equal(samples.target.ravel(), Y)


@pytest.mark.parametrize(("batches", "message"), [([], "no batches"), ([X, X[:, :2]], "different shapes")])
def test_invalid_batches_raise(batches, message):
    with pytest.raises(NnslimError, match=message):
        load_data(batches)
