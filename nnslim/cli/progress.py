"""Progress on stderr: bars on a terminal, log lines elsewhere, and nothing for tasks shorter than a second."""

import contextlib
import sys
import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import TypeVar

from rich.console import RenderableType
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn
from rich.text import Text

from nnslim.cli.output import print_notice, stderr_console
from nnslim.utils import progress
from nnslim.utils.clock import RunClock, current_clock

T = TypeVar("T")
DISPLAY_DELAY_SECONDS = 1.0  # before a task's progress is shown
LOG_INTERVAL_SECONDS = 10.0  # between progress lines, when stderr is not a terminal
LOG_INTERVAL_FRACTION = 0.1  # of the elapsed time, if that is longer
STAGE_LOG_DELAY_SECONDS = 3.0  # before the log also names each stage


class _DelayedProgress(Progress):
    """Shows only the tasks that have run longer than `DISPLAY_DELAY_SECONDS`."""

    describe_run: Callable[[], str] = staticmethod(lambda: "")

    def get_renderables(self) -> Iterable[RenderableType]:
        slow_tasks = [task for task in self.tasks if (task.elapsed or 0) > DISPLAY_DELAY_SECONDS]
        yield self.make_tasks_table(slow_tasks[1:] or slow_tasks)  # the first task represents the entire command
        if slow_tasks and (text := self.describe_run()):
            yield Text(text)


@dataclass(eq=False)
class _Loop:
    """The position of one running loop, for the log."""

    label: str
    total: int | None
    pass_number: int  # how many loops with this label have started
    completed_count: int = 0
    logged_count: int | None = None

    def describe_position(self) -> str:
        label = f"{self.label} (pass {self.pass_number})" if self.pass_number > 1 else self.label
        return f"{label}: {self.completed_count}" + (f" of {self.total}" if self.total else "")


class _ConsoleListener(progress.ProgressListener):
    """Renders progress events on the console. Each distinct message is printed once."""

    def __init__(self, bars: _DelayedProgress, preview_callback: Callable[[object], None] | None) -> None:
        self.bars = bars
        self.preview_callback = preview_callback
        self.logged_messages: set[str] = set()
        self.stdout = sys.stdout
        self.start_time = time.monotonic()
        self.next_log_time = 0.0
        self.status = ""
        self.clock: RunClock | None = None
        self.running_loops: list[_Loop] = []  # the outermost first
        self.pass_counts: Counter[str] = Counter()

    def log_info(self, text: str) -> None:
        if text not in self.logged_messages:
            self.logged_messages.add(text)
            print_notice(text)

    def report_status(self, text: str) -> None:
        self.status = text

    def describe_run(self) -> str:
        """Return the time left and the best result so far, as far as they are known."""
        parts = [self.status] if self.status else []
        if self.clock and self.clock.limit_seconds is not None:
            minutes, seconds = divmod(max(round(self.clock.remaining_seconds), 0), 60)
            parts.insert(0, f"{minutes}:{seconds:02} left")
        return "; ".join(parts)

    def show_preview(self, result: object) -> None:
        if self.preview_callback:
            self.bars.live.stop()
            with contextlib.redirect_stdout(self.stdout):
                self.preview_callback(result)
            self.bars.start()

    def track_progress(self, items: Iterable[T], label: str, total: int | None) -> Iterator[T]:
        task = self.bars.add_task(label, total=total)
        display_time = time.monotonic() + DISPLAY_DELAY_SECONDS
        self.clock = current_clock.get()  # stored, since the bars are drawn by another thread
        self.pass_counts[label] += 1
        loop = _Loop(label, total, self.pass_counts[label])
        self.running_loops.append(loop)
        try:
            for item in items:
                if not stderr_console.is_terminal and time.monotonic() > max(display_time, self.next_log_time):
                    self._log_progress(loop)
                yield item
                loop.completed_count += 1
                self.bars.advance(task)
        finally:
            self.running_loops.remove(loop)
            self.bars.remove_task(task)

    def _log_progress(self, current_loop: _Loop) -> None:
        """Log the outermost loop that has advanced since its last line: an inner one only repeats itself."""
        loop = next((item for item in self.running_loops if item.completed_count != item.logged_count), current_loop)
        loop.logged_count = loop.completed_count
        run_text = self.describe_run()
        print_notice(loop.describe_position() + (f" ({run_text})" if run_text else ""))
        now = time.monotonic()
        self.next_log_time = now + max(LOG_INTERVAL_SECONDS, LOG_INTERVAL_FRACTION * (now - self.start_time))

    @contextlib.contextmanager
    def report_stage(self, label: str) -> Iterator[None]:
        if not stderr_console.is_terminal and time.monotonic() > self.start_time + STAGE_LOG_DELAY_SECONDS:
            self.log_info(f"{label}...")
        task = self.bars.add_task(label, total=None)
        try:
            yield
        finally:
            self.bars.remove_task(task)


@contextlib.contextmanager
def report_progress(preview_callback: Callable[[object], None] | None = None) -> Iterator[None]:
    """Show progress within the block, and pass partial results to `preview_callback`.

    Output from libraries and user hooks is redirected to stderr, so that stdout holds only the result.
    """
    is_terminal = stderr_console.is_terminal
    columns = TextColumn("{task.description}"), BarColumn(), MofNCompleteColumn(), TimeElapsedColumn()
    bars = _DelayedProgress(
        *columns, console=stderr_console, transient=True, refresh_per_second=4, disable=not is_terminal
    )
    bars.add_task("Working", total=None)
    listener = _ConsoleListener(bars, preview_callback)
    bars.describe_run = listener.describe_run
    token = progress.current_listener.set(listener)
    try:
        with contextlib.redirect_stdout(sys.stderr), bars if is_terminal else contextlib.nullcontext():
            yield
    finally:
        progress.current_listener.reset(token)
