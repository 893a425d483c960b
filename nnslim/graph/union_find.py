"""Vectorized union-find over arrays of ids. Each disjoint set is one unit, which is pruned or kept as a whole."""

import numpy as np

_INITIAL_CAPACITY = 1024
_UNPRUNABLE_MARK = 0
_INEXACT_MARK = 1


class UnionFind:
    """Disjoint sets of integer ids.

    A set can be marked, with a reason, as unprunable or as inexact (pruning it changes the remaining units).
    """

    def __init__(self) -> None:
        self.count = 0
        self._parent = np.arange(_INITIAL_CAPACITY)
        self._marks = np.zeros((2, _INITIAL_CAPACITY), np.int32)  # [mark type, root] -> index into _reasons
        self._reasons = [""]

    def allocate_ids(self, size: int) -> np.ndarray:
        """Return `size` new ids, each in a singleton set."""
        start = self.count
        self.count += size
        capacity = len(self._parent)
        if self.count > capacity:
            new_capacity = 2 * self.count
            self._marks = np.pad(self._marks, [(0, 0), (0, new_capacity - capacity)])
            self._parent = np.concatenate([self._parent, np.arange(capacity, new_capacity)])
        return np.arange(start, self.count)

    def find_roots(self, ids: np.ndarray) -> np.ndarray:
        """Return the root of each of `ids`, with path compression."""
        roots = self._parent[ids]
        while ((parents := self._parent[roots]) != roots).any():
            self._parent[roots] = self._parent[parents]
            roots = parents
        self._parent[ids] = roots
        return roots

    def union(self, left_ids: np.ndarray, right_ids: np.ndarray) -> None:
        """Merge the sets of `left_ids` and `right_ids` elementwise. A merged set inherits the marks of both."""
        while True:
            left_ids = self.find_roots(left_ids)
            right_ids = self.find_roots(right_ids)
            is_disjoint = left_ids != right_ids
            if not is_disjoint.any():
                return
            left_ids = left_ids[is_disjoint]
            right_ids = right_ids[is_disjoint]
            child_ids = np.maximum(left_ids, right_ids)
            self._parent[child_ids] = np.minimum(left_ids, right_ids)
            roots = self.find_roots(child_ids)
            for marks in self._marks:
                np.maximum.at(marks, roots, marks[child_ids])

    def mark_unprunable(self, ids: np.ndarray, reason: str) -> None:
        """Exclude the sets of `ids` from pruning."""
        self._set_mark(_UNPRUNABLE_MARK, ids, reason)

    def mark_inexact(self, ids: np.ndarray, reason: str) -> None:
        """Record that pruning one of the sets of `ids` changes the values of the remaining units."""
        self._set_mark(_INEXACT_MARK, ids, reason)

    def is_unprunable(self, ids: np.ndarray) -> np.ndarray:
        """Return a boolean mask of the `ids` whose sets are marked unprunable."""
        return self._marks[_UNPRUNABLE_MARK, self.find_roots(ids)] > 0

    def get_unprunable_reason(self, ids: np.ndarray) -> str | None:
        """Return the latest reason why any of `ids` is unprunable, or None."""
        return self._get_reason(_UNPRUNABLE_MARK, ids)

    def get_inexact_reason(self, ids: np.ndarray) -> str | None:
        """Return the latest reason why any of `ids` is inexact, or None."""
        return self._get_reason(_INEXACT_MARK, ids)

    def _set_mark(self, mark_type: int, ids: np.ndarray, reason: str) -> None:
        roots = self.find_roots(ids)
        unmarked_roots = roots[self._marks[mark_type, roots] == 0]
        self._marks[mark_type, unmarked_roots] = len(self._reasons)
        self._reasons.append(reason)

    def _get_reason(self, mark_type: int, ids: np.ndarray) -> str | None:
        reason_index = self._marks[mark_type, self.find_roots(ids)].max(initial=0)
        return self._reasons[reason_index] or None
