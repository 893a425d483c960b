"""The interface of a search procedure."""

import itertools
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Iterator
from typing import ClassVar

from nnslim.search.state import SearchState


class SearchStrategy(ABC):
    """Decides which plans to try. All that it learns goes into the states that it yields."""

    max_attempts: ClassVar[int] = 1  # searches that it can run if the final check rejects the earlier results

    @abstractmethod
    def search(self, state: SearchState) -> Iterator[SearchState]:
        """Continue from `state`, yielding a new state after each trial or stretch of training.

        The caller may stop at any yield, and pass that state to `conclude` or to a later `search`.
        """

    def conclude(self, state: SearchState) -> SearchState:
        """Return `state` with every candidate that may be written in its archive, which can be empty."""
        return state

    def run_to_completion(self, state: SearchState) -> SearchState:
        """Return the concluded state at the end of `search`."""
        return self.conclude(deque(itertools.chain([state], self.search(state)), maxlen=1).pop())
