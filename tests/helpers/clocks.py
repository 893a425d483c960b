"""Deterministic replacements for wall-clock time and for latency measurement."""

import math
from types import SimpleNamespace

import numpy as np
import onnx
import pytest

from nnslim.benchmark import comparison as bench
from nnslim.benchmark.protocol import Timings
from nnslim.search.schedule import PruningSchedule
from tests.helpers.builders import make_labelled_samples, save_csv, save_random_mlp

OVERHEAD = 2000
STEP_SECONDS, READ_SECONDS = 0.028, 0.004


@pytest.fixture
def fake_clock(monkeypatch):
    """Schedule a timed run by a clock that advances only with training steps and reads."""
    now = 0.0

    def read_time():
        nonlocal now
        now += READ_SECONDS
        return now

    def count_step(schedule):
        nonlocal now
        now += STEP_SECONDS
        update_progress(schedule)

    update_progress = PruningSchedule._update_progress
    monkeypatch.setattr(PruningSchedule, "_update_progress", count_step)
    monkeypatch.setattr("nnslim.utils.clock.get_time", read_time)
    return SimpleNamespace(monotonic=read_time)


@pytest.fixture
def few_rounds(monkeypatch):
    """Raise the minimum ratio per round: pruning takes real time but does not advance the fake clock."""
    monkeypatch.setattr("nnslim.search.schedule.MIN_PRUNING_RATIO", 0.15)


def compute_fake_latency(path):
    """Return OVERHEAD plus the number of matrix weights in the ONNX file at `path`."""
    return OVERHEAD + sum(math.prod(t.dims) for t in onnx.load(path).graph.initializer if len(t.dims) == 2)


@pytest.fixture
def fake_latency(monkeypatch):
    """Measure latency as `compute_fake_latency`, and write model.onnx with its samples in rows.csv."""
    compare = bench.compare_latencies

    def compare_by_size(sources, *arguments):
        times = [float(compute_fake_latency(source.files[0])) for source in sources]

        def measure(loaders, runs):
            return [load() and Timings([t] * runs, [np.array([t])]) for load, t in zip(loaders, times, strict=True)]

        monkeypatch.setattr(bench, "measure_timings", measure)
        return compare(sources, *arguments)

    monkeypatch.setattr(bench, "compare_latencies", compare_by_size)
    save_csv("rows.csv", *make_labelled_samples(save_random_mlp(widths=(4, 256, 256, 3)), 600))
