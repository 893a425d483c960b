"""Grouping of layer names into globs."""

import fnmatch

from hypothesis import given
from hypothesis import strategies as st

from nnslim.cli import layer_grouping

parts = st.sampled_from(["0", "1", "12", "fc1", "fc2", "block", "a[0]", "a_rather_long_name_for_one_part"])


@given(st.lists(st.lists(parts, min_size=1, max_size=4).map(".".join), min_size=1, max_size=60, unique=True))
def test_glob_matches_exactly_its_layers(names):
    rows = layer_grouping.group_by_glob(names)
    assert sorted(name for members in rows.values() for name in members) == sorted(names)
    assert all(members == [label] or fnmatch.filter(names, label) == members for label, members in rows.items())


def test_only_block_indices_become_wildcards():
    names = [f"layer{stage}.{block}.conv{role}" for stage in (1, 2) for block in range(9) for role in (1, 2)]
    assert list(layer_grouping.group_by_glob(names)) == [
        "layer1.*.conv1",
        "layer1.*.conv2",
        "layer2.*.conv1",
        "layer2.*.conv2",
    ]
