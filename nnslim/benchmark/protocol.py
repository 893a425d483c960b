"""Measure the latencies of several models under the same conditions.

A *turn* loads one model and times a few calls. Each turn reloads the model, because the memory layout of the weights
changes the latency by more than the noise within one load. Turns of different models alternate, so drift affects all
models equally. Other processes can only slow a turn down, so a *run* reports the lower quartile of its turns.
"""

import gc
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from nnslim.utils.progress import track_progress

InferenceCall = Callable[[], object]
WARM_UP_SECONDS = 0.003
TURN_SECONDS = 0.007
RUN_SECONDS = 0.12
MIN_CALLS_PER_TURN = 3
MAX_WAIT_FRACTION = 0.05  # a turn that spends more than this in the run queue is corrected
SCHEDSTAT_PATH = Path("/proc/thread-self/schedstat")


@dataclass
class Timings:
    """The latencies of one model, in milliseconds."""

    runs: list[float] = field(default_factory=list)  # per run, the lower quartile of the medians of its turns
    calls: list[np.ndarray] = field(default_factory=list)  # per turn, the latency of each call

    @property
    def p95(self) -> float:
        """The 95th percentile over single calls."""
        return float(np.quantile(np.concatenate(self.calls), 0.95))


def measure_timings(loaders: Sequence[Callable[[], InferenceCall]], repeat: int) -> list[Timings]:
    """Time `repeat` runs of the model that each of `loaders` loads.

    A run takes about RUN_SECONDS per model, and has at least one turn of each.
    """
    results = [Timings() for _ in loaders]
    order = list(range(len(loaders)))
    for _ in track_progress(range(repeat), "Timing"):
        turns: list[list[np.ndarray]] = [[] for _ in loaders]
        deadline = time.perf_counter() + RUN_SECONDS * len(loaders)
        while not turns[0] or time.perf_counter() < deadline:
            for index in order:
                turns[index].append(_time_turn(loaders[index]))
            order.reverse()
        for result, model_turns in zip(results, turns, strict=True):
            result.runs.append(float(np.quantile([np.median(turn) for turn in model_turns], 0.25)))
            result.calls += model_turns
    return results


def _time_turn(load: Callable[[], InferenceCall]) -> np.ndarray:
    call = load()
    was_gc_enabled = gc.isenabled()
    gc.disable()
    try:
        _time_calls(call, WARM_UP_SECONDS, 2)
        initial_wait_ms = _read_run_queue_ms()
        latencies_ms = _time_calls(call, TURN_SECONDS, MIN_CALLS_PER_TURN)
        return _subtract_wait_time(latencies_ms, _read_run_queue_ms() - initial_wait_ms)
    finally:
        if was_gc_enabled:
            gc.enable()


def _read_run_queue_ms() -> float:
    """Return the total time that this thread has spent in the run queue, or 0 outside Linux."""
    return int(SCHEDSTAT_PATH.read_text().split()[1]) / 1e6 if SCHEDSTAT_PATH.exists() else 0.0


def _subtract_wait_time(latencies_ms: np.ndarray, wait_ms: float) -> np.ndarray:
    """Cap the latencies at their mean without `wait_ms`.

    Preemption affects every long call but few short ones, which would overstate a speed-up.
    """
    total_ms = latencies_ms.sum()
    if MAX_WAIT_FRACTION * total_ms < wait_ms < total_ms:
        return latencies_ms.clip(max=(total_ms - wait_ms) / len(latencies_ms))
    return latencies_ms


def _time_calls(call: InferenceCall, min_seconds: float, min_call_count: int) -> np.ndarray:
    """Call `call` at least `min_call_count` times and for `min_seconds`, and return each latency in milliseconds."""
    clock = time.perf_counter
    timestamps = [clock()]
    while len(timestamps) <= min_call_count or timestamps[-1] - timestamps[0] < min_seconds:
        call()
        timestamps.append(clock())
    return 1000 * np.diff(timestamps)
