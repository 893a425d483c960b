import gc
import json
import math
import os
import sys
from dataclasses import dataclass
from pathlib import Path

os.environ["OMP_NUM_THREADS"] = "1"  # set before torch is imported: the pytest workers already use every core
os.environ["COLUMNS"] = "80"

import hypothesis
import pytest

from nnslim.cli.app import main

pytest.register_assert_rewrite("tests.helpers")

from tests.helpers.clocks import fake_clock, fake_latency, few_rounds  # noqa: E402, F401

hypothesis.settings.register_profile(
    "repeatable",
    derandomize=True,
    deadline=None,
    database=None,
    max_examples=40,
    suppress_health_check=[hypothesis.HealthCheck.function_scoped_fixture, hypothesis.HealthCheck.too_slow],
)
hypothesis.settings.load_profile("repeatable")
SHARED = Path(os.environ["NNSLIM_SHARED"]).resolve() if os.environ.get("NNSLIM_SHARED") else None


@pytest.fixture(autouse=True, scope="module")
def frozen_objects():
    """Exclude existing objects from garbage collection. With torch imported, each full scan takes half a second."""
    gc.collect()
    gc.freeze()


@pytest.fixture(autouse=True)
def isolated(tmp_path, tmp_path_factory, monkeypatch):
    """Run each test in an empty working directory with its own state directory."""
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path_factory.mktemp("state")))
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("nnslim.utils.clock.ABORT_GRACE_SECONDS", math.inf)  # no test depends on real time
    monkeypatch.setattr("nnslim.benchmark.protocol.RUN_SECONDS", 0.025)
    yield
    if torch := sys.modules.get("torch"):  # example scripts enable this process-wide
        torch.set_flush_denormal(False)


@pytest.fixture
def shared():
    if SHARED is None:
        pytest.skip("set NNSLIM_SHARED to the directory that holds suite/ and wild/")
    return SHARED


@dataclass
class CliResult:
    code: int
    out: str
    err: str

    @property
    def json(self):
        assert self.out, self.err
        return json.loads(self.out)

    @property
    def error(self):
        """The error message of a failed command; asserts that it is one line and not a crash."""
        message = self.err[self.err.index("Error: ") :].strip()
        assert self.code and (not self.out or self.json["error"])
        assert "\n" not in message and "Unexpected" not in message and "Traceback" not in self.err, self.err
        return message


@pytest.fixture
def cli(capsys):
    """Return a CLI runner. In `cli("prune --pct 0.5", path)`, strings are split at spaces and other values are not."""

    def run(*parts):
        arguments = [word for part in parts for word in (part.split() if isinstance(part, str) else [str(part)])]
        capsys.readouterr()
        with pytest.raises(SystemExit) as stop:
            main(arguments)
        return CliResult(stop.value.code or 0, *capsys.readouterr())

    return run
