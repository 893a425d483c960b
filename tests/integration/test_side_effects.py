"""Commands preserve the caller's files and global state."""

import hashlib
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from sklearn.metrics import r2_score

import nnslim
from tests.helpers.builders import make_labelled_samples, save_csv, save_random_mlp
from tests.helpers.modules import build_mlp


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def test_recipe_overwrites_neither_input_recipe_nor_settings(cli):
    save_csv("rows.csv", *make_labelled_samples(save_random_mlp(), 1500))
    command = "prune model.onnx --data rows.csv --target label"
    recipe = Path(cli(f"{command} --max-params 60% --json").json["recipe"])
    before = hashlib.sha256(recipe.read_bytes()).digest()
    assert cli(f"{command} --max-params 40% --json --config", recipe).json["recipe"] != str(recipe)
    assert hashlib.sha256(recipe.read_bytes()).digest() == before
    assert cli(f"{command} --max-params 60% -o nnslim.onnx").code == 0 and not Path("nnslim.yaml").exists()


def test_concurrent_threads_write_distinct_outputs():
    path = save_random_mlp()
    with ThreadPoolExecutor(2) as pool:
        results = list(pool.map(lambda keep: nnslim.prune(path, keep=keep), (4, 6)))
    assert [nnslim.analyze(result.output).params for result in results] == [result.params.after for result in results]


@pytest.mark.parametrize("caller_mode", [torch.inference_mode, lambda: torch.autocast("cpu")])
@pytest.mark.parametrize("flushed", [False, True])
def test_training_works_under_caller_modes_and_restores_them(caller_mode, flushed):
    model, x = build_mlp(5, 32, 2), torch.randn(300, 5)
    supported = torch.set_flush_denormal(flushed)
    try:
        with caller_mode():
            result = nnslim.prune(model, data=x, task="values", pct=0.5, epochs=1)
        assert bool((torch.tensor(1e-30) * 1e-10).item()) != (flushed and supported)
    finally:
        torch.set_flush_denormal(False)
    assert r2_score(model(x).detach(), result.module(x).detach()) > 0.9


def test_sweep_restarts_when_hook_changes():
    def run_sweep(scale):
        Path("hook.py").write_text(
            f"import numpy as np\ndef rows():\n    yield {scale} * np.random.default_rng(0).normal(size=(300, 4))\n"
        )
        return [point.score for point in nnslim.sweep(path, data="hook.py:rows", task="values", cuts="80%").points]

    path = save_random_mlp()
    assert run_sweep(1) != run_sweep(0.25)


def test_quantize_mentions_pruned_model(cli):
    save_random_mlp(widths=(64, 256, 64, 3))
    cli("prune model.onnx --pct 0.5")
    assert "model.slim.onnx" in cli("quantize").err
