"""Applies the trimmed group ℓ1 penalty to the pruning groups of a network during training.

w denotes the trimming weights: a unit with w = 0 is unpenalized, and one with w = 1 is fully penalized.
"""

import math
from collections.abc import Mapping

import numpy as np
import torch

from nnslim.errors import NnslimError
from nnslim.graph.dependency_graph import UNPRUNABLE, GroupWidths, PruningGroup
from nnslim.graph.masks import PruningMask
from nnslim.graph.unit_selection import get_penalized_layers, select_kept_units
from nnslim.training.student import Student
from nnslim.training.trainer import Regularizer
from nnslim.trimmed.network_penalty import TrimmedPenalty, UnitSlices

DEFAULT_LAMBDA = 0.3
MAX_UPDATE_INTERVAL = 8  # optimizer steps per proximal step, which uses the sum of their learning rates
INITIAL_RANKING_WEIGHT = 0.5  # interpolates the initial w between uniform (0) and the importance ranking (1)
TOTAL_TRIMMING_RATE = 8.0  # the sum of the step sizes on w over the entire run
CONTINUATION_FRACTION = 0.25  # the last part of a run, in which w is fixed and the default λ rises as needed


class ProximalTrimming(Regularizer):
    """Drives each group toward its target in `widths` with proximal steps on the trimmed penalty."""

    def __init__(
        self,
        initial_mask: PruningMask,
        widths: GroupWidths,
        importances: Mapping[PruningGroup, np.ndarray],
        lam: float | None,
        untrimmed: bool = False,
    ) -> None:
        """`initial_mask` is the pruning already applied to the student, and `importances` initializes w.

        A `lam` of None selects the default strength. `untrimmed` sets h = 0, which gives the group lasso.
        """
        self.initial_mask = initial_mask
        self.structure = initial_mask.structure
        self.importances = importances
        self.lam = lam
        self.untrimmed = untrimmed
        self.widths = {group: width for group, width in widths.items() if width < group.size}
        self.penalties: dict[PruningGroup, TrimmedPenalty] = {}
        self.tensor_names: dict[PruningGroup, list[str]] = {}
        self.penalized_units: dict[PruningGroup, np.ndarray] = {}  # the index in its group of each unit of a penalty
        self.completed_steps = 0
        self._accumulated_lr = 0.0

    def start_training(
        self, student: Student, step_count: int, peak_lr: float, sample_count: int
    ) -> list[torch.Tensor]:
        """Create the penalty of each group. Raise NnslimError if a group has no trainable weight."""
        self.step_count = step_count
        self.update_interval = max(1, min(MAX_UPDATE_INTERVAL, step_count // 40))
        self.strengths: dict[PruningGroup, float] = {}
        for group, width in self.widths.items():
            self.penalties[group] = self._create_penalty(student, group, width)
            self.strengths[group] = self._compute_strength(self.penalties[group], peak_lr)
        return []

    def _create_penalty(self, student: Student, group: PruningGroup, width: int) -> TrimmedPenalty:
        remaining_axes = [
            (name, axis, units[self.initial_mask.get_axis_masks(name).get(axis, slice(None))])
            for name, axis, units in self._find_penalized_axes(group)
            if name in student.weights
        ]
        if not remaining_axes:
            raise NnslimError(f"The weights of {group.name} cannot be trained. Use --method recon for it.")
        self.tensor_names[group] = [name for name, _, _ in remaining_axes]
        remaining_units = np.setdiff1d(np.concatenate([units for _, _, units in remaining_axes]), UNPRUNABLE)
        self.penalized_units[group] = remaining_units
        slices = []
        for name, axis, units in remaining_axes:
            penalty_units = np.where(units == UNPRUNABLE, UNPRUNABLE, np.searchsorted(remaining_units, units))
            slices.append(UnitSlices(student.weights[name], axis, penalty_units))
        keep_count = 0 if self.untrimmed else min(width, len(remaining_units))
        importances = self.importances[group][remaining_units]
        ranks = (-importances).argsort().argsort()
        penalty = TrimmedPenalty(
            slices,
            keep=keep_count,
            lam=0.0,
            rate=TOTAL_TRIMMING_RATE * self.update_interval / self.step_count,
            start=INITIAL_RANKING_WEIGHT * (ranks >= keep_count),
        )
        # A rarely active input has large weights, so units are ranked by importance * norm / initial norm.
        initial_norms = penalty.norms().numpy(force=True)
        penalty.worth = importances / initial_norms.clip(1e-3 * initial_norms.mean())
        return penalty

    def _compute_strength(self, penalty: TrimmedPenalty, peak_lr: float) -> float:
        """Return λ·√length. Adam changes a unit by up to lr·√length per step, and the penalty cancels a fraction λ.

        The default is raised for short runs so that a unit can reach zero, unless `untrimmed`, where all units would.
        """
        strength = (DEFAULT_LAMBDA if self.lam is None else self.lam) * math.sqrt(penalty.length)
        if self.lam is not None or self.untrimmed:
            return strength
        return max(strength, 8 * float(penalty.norms().detach().median()) / (self.step_count * peak_lr))

    def _find_penalized_axes(self, group: PruningGroup) -> list[tuple[str, int, np.ndarray]]:
        """Return (tensor name, axis, index in `group` of each slice) for the weight axes that the penalty covers."""
        penalized_axes = []
        for name in dict.fromkeys(layer.weight.tensor for layer in get_penalized_layers(group)):
            for axis, units in self.structure.get_prunable_axes(name):
                local_units = group.to_local_indices(units)
                if local_units.max() >= 0 and len(local_units) == self.structure.shapes[name][axis]:
                    penalized_axes.append((name, axis, local_units))
        return penalized_axes

    def _get_ramp_factor(self) -> float:
        """Ramp from 0 to 1 over the first half of training, so that the kept units can compensate."""
        return min(1.0, 2 * self.completed_steps / self.step_count)

    def finish_step(self, lr: float) -> None:
        """Take a proximal step every `update_interval` steps."""
        self.completed_steps += 1
        self._accumulated_lr += lr
        remaining_steps = self.step_count - self.completed_steps
        if remaining_steps % self.update_interval == 0:  # counted from the end, so that training ends with exact zeros
            for group, penalty in self.penalties.items():
                penalty.lam = self.strengths[group] * self._get_ramp_factor()
                is_adaptive = self.lam is None and not self.untrimmed
                if is_adaptive and remaining_steps <= CONTINUATION_FRACTION * self.step_count:
                    self._enforce_sparsity(penalty, update_count=remaining_steps // self.update_interval + 1)
                penalty.step(self._accumulated_lr)
            self._accumulated_lr = 0.0

    def _enforce_sparsity(self, penalty: TrimmedPenalty, update_count: int) -> None:
        """Round w to 0 or 1, and raise λ until `update_count` proximal steps take every penalized unit to zero.

        No constant λ below 1 does that: Adam normalizes a consistent gradient to a full step, however small it is.
        """
        is_penalized = np.ones(penalty.size, bool)
        is_penalized[penalty.kept()] = False
        penalty.trimming.weights = is_penalized.astype(float)
        penalty.rate = 0.0
        largest_norm = float(penalty.norms().numpy(force=True)[is_penalized].max(initial=0))
        # The factor of 2 leaves room for the optimizer's steps in between, and for rounding in the last one.
        penalty.lam = max(penalty.lam, 2 * largest_norm / (update_count * self._accumulated_lr))

    def build_mask(self) -> PruningMask:
        """Return the mask that keeps the units with the smallest w, breaking ties by the larger weighted norm."""
        orders = {}
        for group, penalty in self.penalties.items():
            sort_keys = (-penalty.worth * penalty.norms().numpy(force=True), penalty.trimming.weights)
            order = self.penalized_units[group][np.lexsort(sort_keys)]
            orders[group] = np.append(order, np.setdiff1d(range(group.size), order))
        return PruningMask(self.structure, select_kept_units(self.structure, orders, self.widths))
