"""The one scale for every limit on computation and memory.

Each limit in the package is stated for the reference budget: one processor core, 8 GiB of memory and ten minutes. A
budget is chosen from the device class, the cores, the memory and `--time`, never from a timing, so that a seed gives
one model.
"""

import math
import re
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import asdict, dataclass
from typing import Self

from nnslim.errors import UsageError

REFERENCE_SECONDS = 600
REFERENCE_MEMORY_BYTES = 8 << 30
GPU_SPEED = 64  # in processor cores; well below any current GPU, since launch overhead limits small models
MIN_TIME_FACTOR, MAX_TIME_FACTOR = 0.25, 8.0
MAX_MEMORY_FACTOR = 16.0


@dataclass(frozen=True, kw_only=True)
class ComputeBudget:
    """Multiples of the reference budget."""

    speed: float = 1.0  # multiply-adds per second
    work: float = 1.0  # multiply-adds in the whole run
    memory: float = 1.0  # bytes on the compute device

    @classmethod
    def from_device(cls, device: str, seconds: float | None) -> Self:
        """Return the budget of a run on `device` with the time limit `seconds`.

        An untimed run on a processor has the reference budget, so that its result is the same on every machine.
        """
        if device == "cpu" and seconds is None:
            return cls()
        import psutil
        import torch

        index = int(device.partition(":")[2] or 0)
        if device == "cpu" or index >= torch.cuda.device_count():  # a missing GPU is reported where it is first used
            speed, memory_bytes = torch.get_num_threads(), psutil.virtual_memory().total
        else:
            speed, memory_bytes = GPU_SPEED, torch.cuda.get_device_properties(index).total_memory
        time_factor = min(max((seconds or REFERENCE_SECONDS) / REFERENCE_SECONDS, MIN_TIME_FACTOR), MAX_TIME_FACTOR)
        memory = min(2.0 ** round(math.log2(memory_bytes / REFERENCE_MEMORY_BYTES) - 0.25), MAX_MEMORY_FACTOR)
        return cls(speed=speed, work=float(f"{speed * time_factor:.3g}"), memory=memory)

    @classmethod
    def parse(cls, text: str) -> Self:
        """Parse the format that `__str__` writes. Raises `UsageError` for other text."""
        number = r"(\d{1,6}(?:\.\d{1,9})?)"
        match = re.fullmatch(rf"speed={number} work={number} memory={number}", text.strip())
        if not match or not all(map(float, match.groups())):
            raise UsageError(f'--compute-budget "{text}" is not a budget. Write it like "speed=1 work=0.5 memory=2".')
        speed, work, memory = map(float, match.groups())
        return cls(speed=speed, work=work, memory=memory)

    def __str__(self) -> str:
        return " ".join(f"{name}={value:g}" for name, value in asdict(self).items())

    def scale_speed(self, reference_macs: float) -> float:
        """Return the multiply-adds that take as long here as `reference_macs` take on one core."""
        return reference_macs * self.speed

    def scale_work(self, reference_macs: float) -> float:
        """Return the multiply-adds that an operation may use, if the reference budget allows it `reference_macs`."""
        return reference_macs * self.work

    def scale_memory(self, reference_bytes: int) -> int:
        """Return the bytes that a buffer may use, if the reference budget allows it `reference_bytes`."""
        return int(reference_bytes * self.memory)


_current_budget: ContextVar[ComputeBudget | None] = ContextVar("compute_budget", default=None)


def get_compute_budget() -> ComputeBudget:
    """Return the budget of the running command; outside one, the reference budget."""
    return _current_budget.get() or ComputeBudget()


@contextmanager
def use_compute_budget(budget: ComputeBudget) -> Iterator[None]:
    """Make `budget` the current one inside the block."""
    token = _current_budget.set(budget)
    try:
        yield
    finally:
        _current_budget.reset(token)
