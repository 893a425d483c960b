"""The latency measurement protocol, on a fake clock."""

import gc
import itertools

import pytest

from nnslim.benchmark import protocol


def test_models_alternate_and_loading_and_warmup_are_not_timed(monkeypatch):
    now, loads = [0.0], []
    monkeypatch.setattr(protocol.time, "perf_counter", lambda: now[0])
    monkeypatch.setattr(protocol, "_read_run_queue_ms", lambda: 0)

    def make_loader(seconds):
        def load():
            loads.append(seconds)
            now[0] += 5
            durations = itertools.chain([1.0], itertools.repeat(seconds))
            return lambda: now.append(now.pop() + next(durations))

        return load

    fast, slow = protocol.measure_timings([make_loader(0.001), make_loader(0.004)], repeat=3)
    assert fast.runs == pytest.approx([1] * 3) and slow.runs == pytest.approx([4] * 3)
    assert slow.p95 == pytest.approx(4)
    assert loads[:4] == [0.001, 0.004, 0.004, 0.001]
    assert gc.isenabled()


def test_run_queue_wait_is_subtracted(monkeypatch):
    clock = {"now": 0.0, "queued": 0.0}
    monkeypatch.setattr(protocol.time, "perf_counter", lambda: clock["now"])
    monkeypatch.setattr(protocol, "_read_run_queue_ms", lambda: clock["queued"])

    def call():
        clock.update(now=clock["now"] + 0.009, queued=clock["queued"] + 4)

    assert protocol.measure_timings([lambda: call], repeat=2)[0].runs == pytest.approx([5, 5])
