"""The clock of one command: its time limit, and the seconds spent in each stage."""

import math
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from nnslim.errors import NnslimError

# A run is aborted once it exceeds its limit by this factor plus this many seconds.
ABORT_FACTOR = 1.1
ABORT_GRACE_SECONDS = 1.5


class TimeLimitError(NnslimError):
    """The time limit passed in the middle of a computation."""


def get_time() -> float:
    """Return the monotonic time in seconds. Every scheduling decision reads the time through this function."""
    return time.monotonic()


class RunClock:
    """Tracks one command against `limit_seconds`, which is None for a command without `--time`."""

    def __init__(self, limit_seconds: float | None = None) -> None:
        self.limit_seconds = limit_seconds
        self.stage_seconds: dict[str, float] = defaultdict(float)
        self.is_abortable = True
        self._start_time = get_time()
        self._stage = "setup"
        self._stage_start = self._wall_start = time.monotonic()
        self._cpu_start = time.process_time()

    @property
    def deadline(self) -> float:
        return math.inf if self.limit_seconds is None else self._start_time + self.limit_seconds

    @property
    def remaining_seconds(self) -> float:
        return self.deadline - get_time()

    @contextmanager
    def exclude_time(self) -> Iterator[None]:
        """Do not count the block, which imports or downloads, against the limit."""
        start_time, wall_start, cpu_start = get_time(), time.monotonic(), time.process_time()
        yield
        wall_seconds = time.monotonic() - wall_start
        self._start_time += get_time() - start_time
        self._wall_start += wall_seconds
        self._stage_start += wall_seconds
        self._cpu_start += time.process_time() - cpu_start

    def switch_stage(self, stage: str) -> str:
        """Attribute the time from now on to `stage`, and return the previous stage."""
        now = time.monotonic()
        previous = self._stage
        self.stage_seconds[previous] += now - self._stage_start
        self._stage, self._stage_start = stage, now
        return previous

    def check_limit(self, pending_seconds: float = 0.0) -> None:
        """Raise `TimeLimitError` if the limit is clearly exceeded.

        `pending_seconds` is the expected rest of the current loop, and only enters the estimate in the message. Time
        in which other processes held the cores is not counted, so that system load alone never discards a run.
        """
        if self.limit_seconds is None or not self.is_abortable:
            return
        used_seconds = min(time.monotonic() - self._wall_start, time.process_time() - self._cpu_start)
        if used_seconds > ABORT_FACTOR * self.limit_seconds + ABORT_GRACE_SECONDS:
            needed_seconds = 3 * (used_seconds + pending_seconds)  # a plan gives a third of its time to fixed costs
            raise TimeLimitError(
                f"--time {format_duration(self.limit_seconds)} is too short to build and verify one result for this "
                f"model and data. Allow about {format_duration(math.ceil(needed_seconds))}, or leave out --time."
            )


current_clock: ContextVar[RunClock | None] = ContextVar("current_clock", default=None)


@contextmanager
def start_clock(limit_seconds: float | None) -> Iterator[RunClock]:
    """Yield a new clock, which is the current one inside the block."""
    clock = RunClock(limit_seconds)
    token = current_clock.set(clock)
    try:
        yield clock
    finally:
        current_clock.reset(token)


@contextmanager
def measure_stage(stage: str) -> Iterator[None]:
    """Attribute the time of the block to `stage` on the current clock, if there is one."""
    clock = current_clock.get() or RunClock()
    previous = clock.switch_stage(stage)
    try:
        yield
    finally:
        clock.switch_stage(previous)


def format_duration(seconds: float) -> str:
    """Return `seconds` as `--time` accepts it, rounded up to whole minutes from two minutes on."""
    return f"{math.ceil(seconds / 60)}m" if seconds >= 120 else f"{seconds:.3g}s"
