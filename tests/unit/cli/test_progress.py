"""Progress display in the terminal."""

import math
import time

from nnslim.cli import progress as terminal
from nnslim.utils import progress


def test_progress_is_shown_only_after_display_delay(capsys, monkeypatch):
    with terminal.report_progress():
        list(progress.track_progress(range(3), "Quick"))
        monkeypatch.setattr(terminal, "DISPLAY_DELAY_SECONDS", 0.001)
        for _ in progress.track_progress(range(3), "Slow"):
            time.sleep(0.002)
    out, err = capsys.readouterr()
    assert not out and "Slow: " in err and "Quick" not in err


def test_log_never_repeats_a_line_for_repeated_loops(capsys, monkeypatch):
    monkeypatch.setattr(terminal, "DISPLAY_DELAY_SECONDS", -1)
    monkeypatch.setattr(terminal, "LOG_INTERVAL_SECONDS", -1)
    monkeypatch.setattr(terminal, "LOG_INTERVAL_FRACTION", -1)
    with terminal.report_progress():
        for _ in progress.track_progress(range(3), "Trials"):
            list(progress.track_progress(range(2), "Scoring"))
    lines = capsys.readouterr().err.splitlines()
    assert len(set(lines)) == len(lines)
    assert lines[-3:] == ["Trials: 2 of 3", "Scoring (pass 3): 0 of 2", "Scoring (pass 3): 1 of 2"]


def test_log_prefers_outer_loop_that_has_advanced(capsys, monkeypatch):
    monkeypatch.setattr(terminal, "LOG_INTERVAL_SECONDS", -1)
    monkeypatch.setattr(terminal, "LOG_INTERVAL_FRACTION", -1)
    monkeypatch.setattr(terminal, "DISPLAY_DELAY_SECONDS", math.inf)  # the outer loop never logs by itself
    with terminal.report_progress():
        for _ in progress.track_progress(range(2), "Trials"):
            monkeypatch.setattr(terminal, "DISPLAY_DELAY_SECONDS", -1)
            list(progress.track_progress(range(1), "Scoring"))
    assert capsys.readouterr().err.splitlines() == ["Trials: 0 of 2", "Trials: 1 of 2"]
