"""Find the config keys that set the width of each pruning group."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from nnslim.formats.huggingface.config import ConfigChanges, ConfigKey, ConfigProber, iter_config_entries
from nnslim.formats.torch.modules import is_head_count
from nnslim.graph.dependency_graph import UNPRUNABLE, DependencyGraph, PruningGroup

ParameterAxis = tuple[str, int]  # a parameter's name in the module, and one of its axes
MAX_ENUMERATED_VALUES = 64  # a count or an integer ratio up to this is probed at every value


@dataclass(eq=False, kw_only=True)
class WidthConfigKeys:
    """Config keys whose values are proportional to the width of `groups`."""

    prober: ConfigProber
    original_values: dict[ConfigKey, Any]
    fixed_values: ConfigChanges  # values, such as head_dim, that the config would otherwise derive from those keys
    groups: list[PruningGroup]
    reference_axis: ParameterAxis  # its length is proportional to the width

    def _probe_width(self, changes: ConfigChanges) -> float | None:
        shapes = self.prober.probe_shapes(changes)
        name, axis = self.reference_axis
        return self.groups[0].size * shapes[name][axis] / self.prober.shapes[name][axis] if shapes else None

    @cached_property
    def allowed_widths(self) -> dict[int, ConfigChanges] | None:
        """The config changes for each width that the config can describe, or None if widths are not enumerated."""
        size = self.groups[0].size
        if any(type(value) is not int for value in self.original_values.values()):
            return None
        step_count = math.gcd(*self.original_values.values())
        if step_count > MAX_ENUMERATED_VALUES or (step_count % size == 0 and self.groups[0].kind != "heads"):
            return None
        changes_by_width = {}
        for step in range(1, step_count):
            scaled_values = {key: value * step // step_count for key, value in self.original_values.items()}
            changes = self.fixed_values | scaled_values
            width = self._probe_width(changes)
            if width and width % 1 == 0:
                changes_by_width[int(width)] = changes
        return changes_by_width | {size: {}}

    def get_config_changes(self, width: int) -> ConfigChanges | None:
        """Return the changes that give the groups `width`, or None if the config cannot describe it."""
        if self.allowed_widths is not None:
            return self.allowed_widths.get(width)
        size = self.groups[0].size
        for epsilon in (0, 1e-9):  # the model multiplies by a float ratio and rounds down
            changes = {
                key: value * width / size + epsilon if type(value) is float else (value or size) * width // size
                for key, value in self.original_values.items()
            }
            if self._probe_width(changes) == width:
                return changes
        return None


class WidthKeyFinder:
    """Finds and caches the WidthConfigKeys of each group in `structure`.

    `parameter_tensors` maps each parameter to its tensors in `structure` and the number of leading axes that they lack.
    """

    def __init__(
        self, prober: ConfigProber, structure: DependencyGraph, parameter_tensors: dict[str, tuple[list[str], int]]
    ) -> None:
        self._prober = prober
        self._groups_by_axis: dict[ParameterAxis, set[PruningGroup]] = {}  # only axes whose units are all prunable
        self._axes_by_group: dict[PruningGroup, set[ParameterAxis]] = {}
        for name, (tensor_names, axis_offset) in parameter_tensors.items():
            for tensor_name in tensor_names:
                for axis, units in structure.units.get(tensor_name, {}).items():
                    parameter_axis = (name, axis + axis_offset)
                    for group, _ in structure.count_units_by_group(units):
                        self._axes_by_group.setdefault(group, set()).add(parameter_axis)
                        if UNPRUNABLE not in units:
                            self._groups_by_axis.setdefault(parameter_axis, set()).add(group)
        self._group_indices = {group: index for index, group in enumerate(structure.groups)}
        self._cache: dict[PruningGroup, WidthConfigKeys | None] = {}
        self._candidate_values = {
            key: value
            for key, value in iter_config_entries(prober.config_values)
            if (value is None or (type(value) in (int, float) and value > 1)) and not str(key[-1]).endswith("_id")
        }

    def find_keys(self, group: PruningGroup) -> WidthConfigKeys | None:
        """Return the keys that set the width of `group`, or None if there are none."""
        if group not in self._cache:
            axes = self._axes_by_group.get(group)
            keys = None
            if axes and axes <= self._groups_by_axis.keys() and not group.inexact_reason:
                keys = self._find_head_keys(group) if group.kind == "heads" else self._find_unit_keys(group)
            self._cache |= dict.fromkeys(keys.groups if keys else [group], keys)
        return self._cache[group]

    def _find_affected_axes(self, key: ConfigKey, fixed_values: ConfigChanges) -> set[ParameterAxis]:
        """Return the parameter axes whose lengths change with `key`."""
        value = self._candidate_values[key]
        original_shapes = self._prober.shapes
        for trial_value in _list_trial_values(value):
            shapes = self._prober.probe_shapes(fixed_values | {key: trial_value})
            if shapes is None:
                continue
            if shapes.keys() != original_shapes.keys():
                return set()
            return {
                (name, axis)
                for name, shape in original_shapes.items()
                for axis, size in enumerate(shape)
                if shapes[name][axis : axis + 1] != (size,)
            }
        return set()

    def _try_keys(
        self, group: PruningGroup, keys: list[ConfigKey], fixed_values: ConfigChanges
    ) -> WidthConfigKeys | None:
        """Accept `keys` if they resize every axis of `group`, and otherwise only entire groups of its size and kind."""
        affected_axes = set().union(*(self._find_affected_axes(key, fixed_values) for key in keys))
        if not self._axes_by_group[group] <= affected_axes <= self._groups_by_axis.keys():
            return None
        affected_groups = {other for axis in affected_axes for other in self._groups_by_axis[axis]}
        for other in affected_groups:
            if (other.size, other.kind) != (group.size, group.kind) or self._axes_by_group[other] - affected_axes:
                return None
        return WidthConfigKeys(
            prober=self._prober,
            original_values={key: self._candidate_values[key] for key in keys},
            fixed_values=fixed_values,
            groups=sorted(affected_groups, key=self._group_indices.__getitem__),
            reference_axis=min(self._axes_by_group[group]),
        )

    def _find_unit_keys(self, group: PruningGroup) -> WidthConfigKeys | None:
        """Try each key alone: first those equal to the group's size, then those that are None, then the others."""
        values = self._candidate_values
        for key in sorted(values, key=lambda key: (values[key] != group.size, bool(values[key]))):
            if width_keys := self._try_keys(group, [key], fixed_values={}):
                return width_keys
        return None

    def _find_head_keys(self, group: PruningGroup) -> WidthConfigKeys | None:
        """Select head-count keys by name, since fewer heads and narrower heads give the same shapes."""
        values = self._candidate_values
        head_count_keys = [
            key for key, value in values.items() if is_head_count(str(key[-1])) and value and value % group.size == 0
        ]
        row_count = max(len(layer.row_units) for layer in group.producers)
        head_dim_options = [{(*key[:-1], "head_dim"): row_count // values[key]} for key in head_count_keys]
        for fixed_values in ({}, *(option for option in head_dim_options if option.keys() <= values.keys())):
            if self._prober.probe_shapes(fixed_values) == self._prober.shapes:
                group_axes = self._axes_by_group[group]
                keys = [key for key in head_count_keys if self._find_affected_axes(key, fixed_values) & group_axes]
                if width_keys := self._try_keys(group, keys, fixed_values):
                    return width_keys
        return None


def _list_trial_values(value: float | None) -> list[float]:
    """Return values to probe in order: `value` divided by its smallest factor (2 for a float), then doubled."""
    if value is None:
        return [8]
    divisor = next(factor for factor in range(2, int(value) + 2) if value % factor == 0 or type(value) is float)
    return [type(value)(value / divisor), value * 2]
