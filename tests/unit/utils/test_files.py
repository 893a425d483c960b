"""Staged writes."""

from pathlib import Path

from nnslim.utils import files
from tests.helpers.results import snapshot_directory


def test_temporary_directory_of_running_job_is_not_removed(monkeypatch):
    monkeypatch.setattr(files, "LOCK_GRACE_SECONDS", -1)
    with files.stage_output(Path("first")) as first:
        first.write_text("1")
        with files.stage_output(Path("second")) as second:
            second.write_text("2")
    assert snapshot_directory() == {Path("first"): b"1", Path("second"): b"2"}
