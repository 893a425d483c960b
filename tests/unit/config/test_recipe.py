"""The text format of recipe stages."""

import hypothesis
from hypothesis import strategies as st

from nnslim.config.recipe import RecipeStage


@hypothesis.given(
    settings=st.dictionaries(
        st.text(st.characters(categories=["L", "N", "P", "Zs"]), min_size=1), st.integers(1, 9999)
    ),
    segments=st.lists(st.tuples(st.integers(0, 10**6), st.integers(1, 300).map(lambda n: n / 100))),
    augmented_batch_count=st.integers(0, 999),
)
def test_stage_round_trips_through_text(settings, segments, augmented_batch_count):
    assert RecipeStage.parse(str(stage := RecipeStage(settings, segments, augmented_batch_count))) == stage
