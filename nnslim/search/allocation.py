"""The allocation path: plans in descending order of cost.

Each search dimension has an estimated error at each setting. Repeatedly lowering the dimension that adds the least
error per unit of cost saved gives a path from the original model to the smallest one, and a limit on size, latency or
metric drop selects an index on it.
"""

import bisect
import heapq
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple, Protocol

import numpy as np

from nnslim.transforms.base import CompressionPlan, SearchDimension, get_setting
from nnslim.transforms.registry import get_rules

STEP_RATIO = 0.975  # each step leaves at most this fraction of a setting
LOOKAHEAD_RATIO = 0.85  # the same, when looking past steps that save nothing
MIN_STRIDE_TOLERANCE = 0.02  # so that the strides of a bisection grow even if it is to be exact
FLOOR_FRACTION = 0.9  # of the smallest cost on the path


class CostFunction(Protocol):
    def compute_cost(self, plan: CompressionPlan) -> float: ...

    def compute_partial_cost(self, dimension: SearchDimension, plan: CompressionPlan) -> float:
        """Return the part of the cost that depends on `dimension`."""


class _Step(NamedTuple):
    error_per_saving: float
    setting: int
    saving: float


class AllocationPath:
    """A sequence of plans. Index 0 changes only `fixed`, and each further index lowers one dimension."""

    def __init__(
        self,
        errors: Mapping[SearchDimension, np.ndarray],
        cost_function: CostFunction,
        *,
        sensitivities: Mapping[SearchDimension, float],
        multiples: Mapping[SearchDimension, int],
        fixed: CompressionPlan,
        tied_dimensions: Mapping[SearchDimension, Sequence[SearchDimension]] | None = None,
        allowed_values: Mapping[SearchDimension, Sequence[int]] | None = None,
    ) -> None:
        """`errors` has each free dimension's error by setting, which its entry in `sensitivities` scales.

        `tied_dimensions` maps a dimension to all that take its setting, itself included. `multiples` and
        `allowed_values` restrict the settings.
        """
        self._errors = errors
        self._cost_function = cost_function
        self._sensitivities = sensitivities
        self._multiples = multiples
        self._fixed = dict(fixed)
        self._tied_dimensions = {dimension: [dimension] for dimension in errors} | dict(tied_dimensions or {})
        self._allowed_values = allowed_values or {}
        self._steps: list[tuple[SearchDimension, int]] = []
        self.costs: list[float] = []
        self.errors = [0.0]  # the estimated error of each plan, in the unit of the sensitivities
        self._build_steps()

    def _build_steps(self) -> None:
        dimensions = list(self._errors)
        plan = self._fixed | {dimension: dimension.size for dimension in dimensions}
        self.costs.append(float(self._cost_function.compute_cost(plan)))
        queue = [(0.0, index) for index in range(len(dimensions))]
        while queue:
            _, index = heapq.heappop(queue)
            dimension = dimensions[index]
            step = self._propose_step(dimension, plan)
            if step.error_per_saving == math.inf:
                continue
            # The queued ratio is stale if other dimensions have been lowered since.
            if not queue or step.error_per_saving <= queue[0][0]:
                plan.update(dict.fromkeys(self._tied_dimensions[dimension], step.setting))
                self._steps.append((dimension, step.setting))
                self.costs.append(self.costs[-1] - step.saving)
                self.errors.append(self.errors[-1] + max(step.error_per_saving * step.saving, 0.0))
            heapq.heappush(queue, (step.error_per_saving, index))

    def _propose_step(self, dimension: SearchDimension, plan: dict[SearchDimension, int]) -> _Step:
        """Return the next step, or the best longer one where the next step saves little or nothing."""
        setting = self._lower_setting(dimension, plan[dimension], STEP_RATIO)
        best = self._evaluate_step(dimension, setting, plan)
        is_first_step = plan[dimension] == dimension.size
        if best.error_per_saving == math.inf or (is_first_step and get_rules(dimension).needs_lookahead):
            while (lower := self._lower_setting(dimension, setting, LOOKAHEAD_RATIO)) < setting:
                setting = lower
                best = min(best, self._evaluate_step(dimension, setting, plan), key=lambda step: step.error_per_saving)
        return best

    def _lower_setting(self, dimension: SearchDimension, setting: int, ratio: float) -> int:
        lower = dimension.reduce_width(setting, ratio, self._multiples.get(dimension, 1))
        if dimension in self._allowed_values:
            return max((value for value in self._allowed_values[dimension] if value <= lower), default=setting)
        return lower

    def _evaluate_step(self, dimension: SearchDimension, setting: int, plan: dict[SearchDimension, int]) -> _Step:
        tied = self._tied_dimensions[dimension]
        current_setting = plan[dimension]
        cost_before = sum(self._cost_function.compute_partial_cost(member, plan) for member in tied)
        plan.update(dict.fromkeys(tied, setting))
        saving = cost_before - sum(self._cost_function.compute_partial_cost(member, plan) for member in tied)
        plan.update(dict.fromkeys(tied, current_setting))
        errors = self._errors[dimension]
        added_error = self._sensitivities[dimension] * (errors[setting] - errors[current_setting])
        return _Step(added_error / saving if saving > 1e-9 else math.inf, setting, saving)

    def __len__(self) -> int:
        return len(self.costs)

    def __getitem__(self, index: int) -> dict[SearchDimension, int]:
        steps = self._steps[:index]
        return self._fixed | {member: setting for lead, setting in steps for member in self._tied_dimensions[lead]}

    @property
    def last_index(self) -> int:
        return len(self) - 1

    @property
    def cost_floor(self) -> float:
        """Cost fractions are relative to the cost above this, so that a large fixed cost does not distort them."""
        return FLOOR_FRACTION * self.costs[-1]

    def find_index_within_cost(self, max_cost: float) -> int:
        """Return the first index whose cost is at most `max_cost`, or else the last index."""
        return min(int(np.searchsorted(-np.array(self.costs), -max_cost - 1e-6)), self.last_index)

    def scale_reducible_cost(self, cost: float, factor: float) -> float:
        """Return `cost` with its part above the floor multiplied by `factor`."""
        return self.cost_floor + factor * (cost - self.cost_floor)

    def find_index_at_fraction(self, cost: float, fraction: float) -> int:
        """Return the first index after 0 that keeps at most `fraction` of the part of `cost` above the floor."""
        return max(1, self.find_index_within_cost(self.scale_reducible_cost(cost, fraction)))

    def estimate_error(self, cost: float) -> float:
        """Return the estimated error of a plan of `cost`, interpolated along the path."""
        return float(np.interp(cost, self.costs[::-1], self.errors[::-1]))

    def estimate_cost(self, error: float) -> float:
        """Return the cost of a plan with the estimated `error`: the inverse of `estimate_error`."""
        return float(np.interp(error, self.errors, self.costs))

    def get_settings_before_step(self, index: int) -> dict[SearchDimension, int]:
        """Return the dimensions that the step to `index` lowers, with their settings before it."""
        previous = self[index - 1]
        return {item: get_setting(previous, item) for item in self._tied_dimensions[self._steps[index - 1][0]]}

    def find_first_index(self, predicate: Callable[[CompressionPlan], bool]) -> int:
        """Return the first index whose plan satisfies the monotonic `predicate`, or else the last index."""
        return bisect.bisect(range(self.last_index), False, key=lambda index: predicate(self[index]))

    def bisect_path(
        self, predicate: Callable[[int], bool], relative_tolerance: float, initial_cost: float | None = None
    ) -> tuple[int, int]:
        """Return the last index where `predicate` is true and the first where it is false.

        It is assumed true at index 0 and false past the end. The search starts at `initial_cost`, and stops when the
        two indices are adjacent or their costs differ by at most `relative_tolerance`.
        """
        bisection = Bisection(self, relative_tolerance, initial_cost)
        for index in bisection.iterate_indices():
            bisection.record_outcome(index, predicate(index))
        return bisection.low, bisection.high


class Bisection:
    """One bisection of a path, for a caller that evaluates each index itself. See `AllocationPath.bisect_path`."""

    def __init__(self, path: AllocationPath, relative_tolerance: float, initial_cost: float | None = None) -> None:
        self.low, self.high = 0, len(path)
        self.path = path
        self.relative_tolerance = relative_tolerance
        self._next_cost = initial_cost
        self._stride = 1 + 2 * max(relative_tolerance, MIN_STRIDE_TOLERANCE)

    @property
    def false_cost(self) -> float:
        """The highest cost at which the predicate was false, or 0 if it has not been."""
        return self.path.costs[self.high] if self.high < len(self.path) else 0.0

    def iterate_indices(self) -> Iterator[int]:
        """Yield the indices to evaluate. Call `record_outcome` for each before taking the next."""
        while not self._is_converged():
            middle = (self.low + self.high) // 2
            guess = middle if self._next_cost is None else self.path.find_index_within_cost(self._next_cost)
            yield guess if self.low < guess < self.high else middle

    def record_outcome(self, index: int, is_true: bool) -> None:
        """Narrow the interval by the predicate's value at `index`."""
        if is_true:
            self.low = index
        else:
            self.high = index
        costs = self.path.costs
        is_bracketed = self.low > 0 and self.high < len(costs)
        if self._next_cost is None or is_bracketed:
            self._next_cost = None
            return
        self._next_cost = costs[index] * (1 / self._stride if is_true else self._stride)
        self._stride **= 2
        if is_true and self.low + 1 < len(costs):
            self._next_cost = min(self._next_cost, costs[self.low + 1])

    def _is_converged(self) -> bool:
        if self.high - self.low <= 1:
            return True
        if self.high == len(self.path):
            return False
        costs, floor = self.path.costs, self.path.cost_floor
        return (costs[self.low] - floor) / max(costs[self.high] - floor, 1e-9) <= 1 + self.relative_tolerance
