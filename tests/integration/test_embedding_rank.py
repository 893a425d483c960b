"""Low-rank factorization of embedding tables."""

import numpy as np
import pytest
import torch
from torch import nn

import nnslim
from nnslim.calibration.embedding_weights import compute_row_weights, count_lookups
from nnslim.data.calibration_set import CalibrationSet
from nnslim.search.checkpoint import SearchCheckpoint
from nnslim.training.student import Student
from tests.helpers.builders import compute_relative_error, sample_normal
from tests.helpers.embedding_models import (
    FEATURE_COUNT,
    FULL_RANK_TABLE,
    LOW_RANK_TABLE,
    ROW_COUNT,
    TOKEN_COUNT,
    measure_error,
    read_tensors,
    sample_ids,
    save_encoder,
)
from tests.helpers.timed_runs import read_weights


@pytest.mark.parametrize("data", [None, sample_ids(100, 1)], ids=["no data", "data"])
def test_factorization_at_table_rank_is_exact_and_counted(data):
    result = nnslim.prune(save_encoder(LOW_RANK_TABLE), data=data, layer={"tokens.rank": 4})
    tensors = read_tensors(result.output)
    assert tensors["tokens.weight"].shape == (ROW_COUNT, 4)
    assert result.params.after == sum(tensor.size for tensor in tensors.values())
    assert result.multiply_adds.after - result.multiply_adds.before == TOKEN_COUNT * 4 * FEATURE_COUNT
    assert measure_error(result.output, sample_ids(200, 2)) < 1e-4


def test_frequent_rows_are_preserved_and_spare_rank_serves_unseen_rows():
    table = LOW_RANK_TABLE.copy()
    table[:3] = sample_normal(3, FEATURE_COUNT, seed=4) / 2
    model, data = save_encoder(table), sample_ids(200, 1, high=3)
    tight = nnslim.prune(model, data=data, task="values", layer={"tokens.rank": 5}, output="tight.onnx")
    assert measure_error(tight.output, sample_ids(200, 2, high=3)) < 0.1
    spare = nnslim.prune(model, data=data, task="values", layer={"tokens.rank": 7}, output="spare.onnx")
    assert measure_error(spare.output, sample_ids(200, 2, low=3)) < 1e-3


def test_features_that_outputs_depend_on_are_kept():
    hidden_weight = sample_normal(FEATURE_COUNT, FEATURE_COUNT) / 4
    hidden_weight[3:] = 0
    model = save_encoder(FULL_RANK_TABLE, hidden_weight)
    result = nnslim.prune(model, data=sample_ids(300, 1), task="values", layer={"tokens.rank": 3})
    assert measure_error(result.output, sample_ids(200, 2)) < 0.05


def test_search_factorizes_table_and_stores_it_in_int8():
    model = save_encoder(LOW_RANK_TABLE + 1e-3 * FULL_RANK_TABLE)
    result = nnslim.prune(model, data=sample_ids(600, 1), task="values", max_loss=1, goal="bytes", int8=True)
    table = max(read_tensors(result.output).values(), key=np.size)
    assert table.shape == (ROW_COUNT, 4) and table.itemsize == 1
    assert measure_error(result.output, sample_ids(500, 2)) ** 2 < 0.02


@pytest.mark.usefixtures("fake_latency")
def test_latency_search_leaves_table_alone():
    model = save_encoder(LOW_RANK_TABLE)
    result = nnslim.prune(model, data=sample_ids(300, 1), task="values", max_loss=20, goal="latency", kind="all")
    assert read_tensors(result.output)["tokens.weight"].shape == LOW_RANK_TABLE.shape


def test_tied_table_has_no_rank():
    with pytest.raises(nnslim.NnslimError, match=r'no layer "tokens\.rank"'):
        nnslim.prune(save_encoder(LOW_RANK_TABLE, is_tied=True), layer={"tokens.rank": 4})


class Killed(BaseException):
    """Ends a run as SIGKILL would."""


@pytest.mark.usefixtures("fake_clock", "few_rounds")
def test_timed_run_trains_only_small_factor_and_resumes_and_replays(cli, monkeypatch):
    def save_and_stop(checkpoint, state):
        if state.student and state.student.step_count and state.student.added_parameters:
            checkpoint.save_state(state)
            raise Killed

    def record_trained_names(student):
        trained_names.update(student.weights)
        return create_snapshot(student)

    trained_names, create_snapshot = set(), Student.create_snapshot
    monkeypatch.setattr(Student, "create_snapshot", record_trained_names)
    monkeypatch.setattr("nnslim.training.config.MAX_TRAINABLE_EMBEDDING_SIZE", 1000)
    save_encoder(LOW_RANK_TABLE + 0.05 * FULL_RANK_TABLE)
    np.save("train.npy", sample_ids(400, 1))
    command = "prune model.onnx --data train.npy --task values --layer tokens.rank=4 --layer hidden=20 --json"
    with monkeypatch.context() as patch, pytest.raises(Killed):
        patch.setattr(SearchCheckpoint, "save_if_due", save_and_stop)
        cli(command, "--time 4s")
    result = cli(command, "--time 2s --resume").json
    assert result["steps"] > 0 and measure_error(result["output"], sample_ids(300, 2)) < 0.3
    cli("prune model.onnx --data train.npy -o replayed.onnx --config", result["recipe"])
    assert read_weights("replayed.onnx") == read_weights(result["output"])
    assert "tokens.basis.weight" in trained_names and "tokens.weight" not in trained_names


def test_module_with_pruned_features_is_written_with_factors():
    torch.manual_seed(0)
    module = nn.Sequential(nn.Embedding(ROW_COUNT, FEATURE_COUNT), nn.Linear(FEATURE_COUNT, 3)).eval()
    module[0].weight.data = torch.from_numpy(LOW_RANK_TABLE)
    result = nnslim.prune(
        module, data=sample_ids(200, 1), task="values", layer={"0": 16, "0.rank": 4}, output="slim.pt2"
    )
    program = torch.export.load(result.output)
    assert sum(tensor.numel() for tensor in program.state_dict.values()) == 4 * (ROW_COUNT + 16) + 17 * 3
    ids = torch.from_numpy(sample_ids(50, 2))
    with torch.no_grad():
        assert compute_relative_error(program.module()(ids).numpy(), module(ids).numpy()) < 0.01


def test_lookup_counts_exclude_padding_and_wrap_negative_indices():
    class Network:
        def run(self, feeds, output_names):
            return feeds

    class Embedding:
        input, column_units = "ids", range(4)

    layer = Embedding()
    calibration_set = CalibrationSet([{"ids": np.array([[1, -1, 1, 0]])}], 0, [np.array([[True, True, True, False]])])
    assert count_lookups(Network(), [layer], calibration_set)[layer].tolist() == [0, 2, 0, 1]


def test_unseen_rows_weigh_more_when_samples_are_few():
    few, many = (compute_row_weights(scale * np.array([3, 1, 1, 0])) for scale in (1, 100))
    assert few.sum() == pytest.approx(1) == many.sum() and few[3] > many[3] > 0
