"""YAML settings files."""

from pathlib import Path

import pytest

from tests.helpers.builders import save_random_mlp
from tests.helpers.results import get_widths

ALIAS_BOMB = "a0: &a0 [x, x]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(40)) + "version: *a40"


def write_settings(text, path="nnslim.yaml"):
    save_random_mlp()
    Path(path).write_text(text)


@pytest.mark.parametrize(
    ("text", "flags", "expected"),
    [
        ("pct: 0.5", "", {"fc1": 10, "fc2": 5}),
        ("\ufeffPct: '50%'\r\nno-repair: yes\r\nround-to: 4\r\nlayer: fc1\r\nseed: \r\n", "--keep 8", {"fc1": 8}),
        ("layer: {fc1: 8, fc2: 60%}", "", {"fc1": 8, "fc2": 4}),
        ("pct: 0.5\nrepeat: 3\nprune:\n  keep: 7", "", {"fc1": 7, "fc2": 7}),
        ("pct: 0.5", "--pct 0.2", {"fc1": 16, "fc2": 8}),
        ("pct: 0.5", "--keep 3", {"fc1": 3, "fc2": 3}),
        ("layer: {fc1: 8}", "--keep 3", {"fc1": 3}),
        ("keep: &n 6\nseed: *n", "", {"fc1": 6, "fc2": 6}),
    ],
)
def test_settings_apply_and_flags_override(cli, text, flags, expected):
    write_settings(text)
    assert get_widths(cli("prune --json", flags)) == expected


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("methd: l2", 'no setting "methd". Did you mean method?'),
        ("bench:\n  pct: 0.5", 'bench has no setting "pct"'),
        ("keep: many", "keep is invalid"),
        ("no_repair: perhaps", "no_repair is invalid"),
        ("pct: 0.5\npct: 0.6", "repeats a key"),
        ("round-to: 2\nround_to: 4", "sets round_to twice"),
        ("- pct", "must hold lines like"),
        ("seed: 1\n\tpct: [", "not valid YAML (line 2"),
        ("version: 9", "Upgrade nnslim"),
        pytest.param("layer: " + "[" * 9999, "nests deeper", id="deep"),
        pytest.param("#" * (1 << 20), "too large", id="large"),
        pytest.param(ALIAS_BOMB, "aliases", id="aliases"),
    ],
)
def test_invalid_settings_exit_2(cli, text, message):
    write_settings(text)
    run = cli("prune --pct 0.5")
    assert run.code == 2
    assert message in run.error


def test_hook_runs_only_from_explicit_config(cli):
    write_settings("metric: judge.py:score")
    Path("judge.py").write_text("open('ran', 'w').close()\ndef score(predict): return 0.25")
    assert "runs Python" in cli("eval").error
    assert not Path("ran").exists()
    assert cli("eval --config nnslim.yaml --json").json["results"][0]["score"] == 0.25


def test_paths_are_relative_to_settings_file(cli):
    Path("project").mkdir()
    save_random_mlp("project/net.onnx", (4, 6, 3))
    write_settings("model: net.onnx\noutput: small.onnx\nkeep: 2", "project/cut.yaml")
    assert get_widths(cli("prune --config project/cut.yaml --json")) == {"fc1": 2}
    assert Path("project/small.onnx").exists()


def test_settings_model_conflicting_with_last_model_fails(cli):
    write_settings("model: model.onnx")
    assert cli("analyze", save_random_mlp("other.onnx")).code == 0
    message = cli("analyze").error
    assert "other.onnx" in message and "model.onnx" in message
    assert cli("analyze model.onnx").code == cli("analyze").code == 0
