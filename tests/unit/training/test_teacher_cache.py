"""The order of batches, the teacher's fraction of the work, and the cache's precision and size."""

import itertools
from collections import Counter
from types import SimpleNamespace

import hypothesis
import numpy as np
import pytest
import torch
from hypothesis import strategies as st

from nnslim.training.streams import InputBatch
from nnslim.training.student import ExecutionConfig
from nnslim.training.teacher_cache import StreamedDataset, TeacherCache

TARGET = torch.linspace(-3e6, 1e6, 8192).view(1, -1)  # beyond the range of float16


def create_stream(epoch_length=10_000, repeats_epochs=False, relative_cost=1.0, offset=0):
    return SimpleNamespace(
        epoch_length=epoch_length,
        repeats_epochs=repeats_epochs,
        relative_cost=relative_cost,
        create_batch=lambda index: InputBatch({"index": offset + index}, 1),
    )


def create_teacher(target=TARGET[:, :1]):
    calls = []

    def compute_batch_targets(inputs, sample_count):
        calls.append(inputs["index"])
        return [target]

    return SimpleNamespace(
        predictor=True,
        device="cpu",
        execution=ExecutionConfig(),
        compute_batch_targets=compute_batch_targets,
        calls=calls,
    )


def read_indices(dataset, step_count, *, step_cost, start_count=0):
    reader = dataset.create_reader(start_count=start_count, step_cost=step_cost)
    batches = reader.iter_batches(None, 1, np.random.default_rng(0))
    return [inputs["index"] for inputs, _, _ in itertools.islice(batches, step_count)]


@hypothesis.settings(max_examples=10)
@hypothesis.given(step_cost=st.floats(0.05, 1.9), generation_cost=st.floats(1, 20))
def test_teacher_takes_a_third_of_the_work(step_cost, generation_cost):
    teacher = create_teacher()
    streams = [create_stream(), create_stream(relative_cost=generation_cost, offset=10**6)]
    indices = read_indices(StreamedDataset(None, teacher, streams), 400, step_cost=step_cost)
    teacher_work = sum(generation_cost if index >= 10**6 else 1 for index in teacher.calls)
    assert teacher_work == pytest.approx(400 * step_cost / 2, abs=generation_cost + 1)
    assert sorted(teacher.calls) == sorted(set(indices))


def test_cheap_teacher_labels_a_new_batch_for_every_step():
    assert read_indices(StreamedDataset(None, create_teacher(), [create_stream(5)]), 20, step_cost=4) == [*range(20)]


def test_repeating_epoch_is_labelled_once_and_used_evenly():
    teacher = create_teacher()
    dataset = StreamedDataset(None, teacher, [create_stream(20, repeats_epochs=True)])
    use_counts = Counter(read_indices(dataset, 400, step_cost=0.5))
    assert teacher.calls == [*range(20)]
    assert min(use_counts.values()) >= 18 and max(use_counts.values()) <= 22


def test_order_does_not_depend_on_cache_contents():
    used_dataset, new_dataset = (StreamedDataset(None, create_teacher(), [create_stream()]) for _ in range(2))
    read_indices(used_dataset, 100, step_cost=1)
    assert used_dataset.labelled_count == pytest.approx(50)
    expected = read_indices(used_dataset, 60, step_cost=0.4, start_count=50)
    assert read_indices(new_dataset, 60, step_cost=0.4, start_count=50) == expected


def test_full_cache_evicts_oldest_batches_and_never_recomputes_them(monkeypatch):
    monkeypatch.setattr("nnslim.training.teacher_cache.MAX_CACHE_BYTES", 5 * 2 * TARGET.numel())
    teacher = create_teacher(TARGET)
    indices = read_indices(StreamedDataset(None, teacher, [create_stream()]), 202, step_cost=0.5)
    assert teacher.calls == [*range(50)]
    assert (np.maximum.accumulate(indices) - indices).max() == 4


@pytest.mark.parametrize(("target", "capacity", "tolerance"), [(TARGET, 4, 1e-3), (TARGET[:, :64], 256, 0)])
def test_only_large_targets_are_stored_in_half_precision(target, capacity, tolerance):
    cache = TeacherCache(create_stream(), create_teacher(target), max_bytes=1 << 16)
    assert cache.capacity == capacity
    torch.testing.assert_close(cache.get_batch(3)[2].soft_targets[0], target, rtol=tolerance, atol=0)
