"""The archive of candidates."""

from hypothesis import given
from hypothesis import strategies as st

from nnslim.search.candidates import ArchiveEntry, CandidateArchive, Trial


@given(st.lists(st.tuples(st.integers(1, 9), st.integers(0, 5)), unique=True), st.booleans())
def test_archive_keeps_cheapest_entries_and_whole_pareto_front(points, keeps_pareto_front):
    archive = empty = CandidateArchive(capacity=2, keeps_pareto_front=keeps_pareto_front)
    for cost, drop in points:
        trial = Trial(plan={}, parameter_count=cost, cost=cost, metric_drop=drop)
        archive = archive.add_entry(ArchiveEntry(None, trial, (cost, drop)))
    front = sorted(p for p in points if not any(q != p and q[0] <= p[0] and q[1] <= p[1] for q in points))
    assert [entry.rank for entry in archive] == sorted({*sorted(points)[:2], *(front if keeps_pareto_front else ())})
    if keeps_pareto_front:
        assert [entry.rank for entry in archive.get_pareto_front()] == front
    assert not empty
