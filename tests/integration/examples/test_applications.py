"""The tabular and recommender examples."""

import runpy

import pytest

from tests.helpers.paths import REPOSITORY_ROOT


def test_tabular_example_shrinks_model_and_keeps_score(tmp_path):
    example = runpy.run_path(str(REPOSITORY_ROOT / "examples" / "tabular_embeddings.py"))
    result, slim = example["main"](tmp_path)
    assert isinstance(slim, example["Tabular"]) and result.params.after < result.params.before / 3
    assert result.score.before > 0.85 and result.score.loss < 2


@pytest.mark.slow
def test_recommender_example_shrinks_both_networks():
    result = runpy.run_path(str(REPOSITORY_ROOT / "examples" / "recommender.py"))["main"]()
    assert {layer.name.split(".")[0] for layer in result.layers} >= {"bottom", "top"}
    assert result.score.before > 0.8 and result.score.loss <= 0.5 and result.params.after < result.params.before / 4
