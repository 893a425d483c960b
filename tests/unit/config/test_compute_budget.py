"""The choice and the text format of a compute budget."""

from types import SimpleNamespace

import pytest

from nnslim import UsageError
from nnslim.config.compute_budget import ComputeBudget


@pytest.mark.parametrize(
    ("seconds", "cores", "gibibytes", "expected"),
    [
        (None, 8, 64, "speed=1 work=1 memory=1"),
        (600, 1, 7.7, "speed=1 work=1 memory=1"),
        (300, 4, 31, "speed=4 work=2 memory=4"),
        (5, 1, 3.8, "speed=1 work=0.25 memory=0.5"),
    ],
)
def test_processor_budget_follows_time_cores_and_memory(monkeypatch, seconds, cores, gibibytes, expected):
    monkeypatch.setattr("torch.get_num_threads", lambda: cores)
    monkeypatch.setattr("psutil.virtual_memory", lambda: SimpleNamespace(total=gibibytes * 2**30))
    budget = ComputeBudget.from_device("cpu", seconds)
    assert str(budget) == expected and ComputeBudget.parse(expected) == budget


@pytest.mark.parametrize("text", ["fast", "speed=0 work=1 memory=1", "speed=1 work=1e99 memory=1"])
def test_invalid_budget_is_refused(text):
    with pytest.raises(UsageError, match="is not a budget"):
        ComputeBudget.parse(text)
