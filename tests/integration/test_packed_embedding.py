"""Embedding tables in 4 bits, run in plain ONNX Runtime."""

from pathlib import Path

import numpy as np
import onnx
import pytest
import yaml

import nnslim
from tests.helpers.builders import sample_normal
from tests.helpers.embedding_models import (
    FEATURE_COUNT,
    FULL_RANK_TABLE,
    ROW_COUNT,
    measure_error,
    read_tensors,
    sample_ids,
    save_encoder,
)

DATA = {"data": sample_ids(600, 1), "val": sample_ids(600, 2), "task": "values"}
SMALLEST_FILE = {"int8": True, "goal": "bytes", "kind": "fc", "confidence": 0.5, **DATA}


@pytest.fixture(autouse=True)
def small_tables(monkeypatch):
    monkeypatch.setattr("nnslim.transforms.quantization.MIN_PACKED_TABLE_SIZE", ROW_COUNT * FEATURE_COUNT)
    monkeypatch.setattr("nnslim.transforms.quantization.MIN_PACKED_TABLE_WIDTH", FEATURE_COUNT)


def get_table_bits(result):
    return next(layer.after for layer in result.layers if layer.name == "tokens.bits")


def test_smallest_file_packs_table_and_recipe_repeats_it():
    result = nnslim.prune(save_encoder(FULL_RANK_TABLE), max_loss=10, **SMALLEST_FILE)
    table = read_tensors(result.output)["tokens.weight"]
    assert (get_table_bits(result), table.dtype, table.shape) == (4, np.uint8, (ROW_COUNT, FEATURE_COUNT // 2))
    onnx.checker.check_model(result.output, full_check=True)
    layers = yaml.safe_load(Path(result.recipe).read_text())["layer"]
    replay = nnslim.prune("model.onnx", layer=layers, int8=True, output="replay.onnx", **DATA)
    np.testing.assert_array_equal(read_tensors(replay.output)["tokens.weight"], table)


@pytest.mark.parametrize("options", [{"max_loss": 1.5}, {"max_loss": 10, "goal": "params"}], ids=str)
def test_table_keeps_8_bits_under_tight_budget_or_other_goal(options):
    assert get_table_bits(nnslim.prune(save_encoder(FULL_RANK_TABLE), **SMALLEST_FILE | options)) == 8


def test_tied_table_keeps_8_bits():
    result = nnslim.prune(save_encoder(FULL_RANK_TABLE, is_tied=True), layer={"tokens.bits": 4}, int8=True, **DATA)
    assert get_table_bits(result) == 8


@pytest.mark.parametrize("rank", [None, 6, 7])
def test_packed_table_follows_row_and_column_scales(rank):
    table = FULL_RANK_TABLE if rank is None else sample_normal(ROW_COUNT, rank) @ sample_normal(rank, FEATURE_COUNT)
    table = table * np.geomspace(0.1, 1, ROW_COUNT)[:, None] * np.geomspace(0.01, 0.3, FEATURE_COUNT)
    layers = {"tokens.bits": 4} | ({"tokens.rank": rank} if rank else {})
    result = nnslim.prune(save_encoder(table), layer=layers, int8=True, **DATA)
    assert read_tensors(result.output)["tokens.weight"].shape[1] == -(-(rank or FEATURE_COUNT) // 2)
    assert measure_error(result.output, sample_ids(200, 3, high=ROW_COUNT // 4)) < 0.15


def test_packed_file_can_be_pruned_again():
    packed = nnslim.prune(save_encoder(FULL_RANK_TABLE / 4), layer={"tokens.bits": 4}, int8=True, **DATA).output
    pruned = nnslim.prune(packed, layer={"hidden": FEATURE_COUNT - 1}, output="again.onnx", **DATA)
    assert measure_error(pruned.output, sample_ids(200, 3)) < 0.15
