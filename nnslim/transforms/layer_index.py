"""Looks up layers by the names that users pass, and records whether each can be pruned."""

import difflib
import fnmatch
import itertools
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from nnslim.errors import NnslimError, UsageError, format_names
from nnslim.graph.dependency_graph import Layer, PruningGroup
from nnslim.transforms.base import (
    CompressionContext,
    CompressionPlan,
    KindRules,
    SearchDimension,
    TransformDimension,
    get_setting,
    get_transform_dimensions,
)
from nnslim.transforms.registry import TRANSFORMS, get_selectable_kinds, get_transform
from nnslim.transforms.verification import find_unprunable_groups


@dataclass(eq=False, kw_only=True)
class LayerInfo:
    """What one name refers to: all uses of one weight, or a search dimension that no layer produces."""

    name: str
    kind: str
    units: int
    dimensions: list[SearchDimension]
    uses: list[Layer]
    fixed_reason: str | None  # why some or all of its units cannot be pruned
    alias: str | None = None

    @property
    def groups(self) -> list[PruningGroup]:
        return [dimension for dimension in self.dimensions if isinstance(dimension, PruningGroup)]

    @property
    def rules(self) -> KindRules:
        """The search rules for `kind`, or the defaults if no transform has that kind."""
        return next(
            (transform.kinds[self.kind] for transform in TRANSFORMS if self.kind in transform.kinds), KindRules()
        )

    @property
    def stack_name(self) -> str:
        """The name that selects all layers of a stacked recurrent network."""
        return self.name.partition("#")[0] if self.kind == "recurrent" else self.name

    @property
    def reason(self) -> str | None:
        """Why no unit can be pruned, or None if some can."""
        return None if self.dimensions else self.fixed_reason

    @property
    def inexact(self) -> str | None:
        """Why pruning changes the values of the kept units, or None if it does not."""
        return next((group.inexact_reason for group in self.groups if group.inexact_reason), None)

    @property
    def original_setting(self) -> int:
        """The setting that reports show for the unmodified model."""
        dimension = self.dimensions[0]
        return dimension.original_setting if isinstance(dimension, TransformDimension) else self.units

    def get_width(self, plan: CompressionPlan) -> int:
        """Return the number of units that remain under `plan`."""
        return self.units - sum(dimension.size - get_setting(plan, dimension) for dimension in self.dimensions)


class LayerIndex:
    """The layers and other search dimensions of `context.model`, by name."""

    def __init__(self, context: CompressionContext) -> None:
        self.context = context
        self.entries: dict[str, LayerInfo] = {}
        self._verified_groups: set[PruningGroup] = set()

        structure = context.model.network.structure
        for layer in structure.layers:
            entry = self.entries.setdefault(layer.name, _create_layer_info(layer))
            entry.uses.append(layer)
        self._assign_aliases()
        dimensions: list[SearchDimension] = [group for group in structure.groups if not group.producers]
        for transform in TRANSFORMS:
            dimensions.extend(transform.find_dimensions(context))
        for dimension in dimensions:
            self._add_dimension(dimension)
        if context.evaluator and context.evaluator.unscored_layers:
            self._exclude_layers(context.evaluator.unscored_layers)

    def _exclude_layers(self, reasons: Mapping[str, str]) -> None:
        """Remove the dimensions that would change a layer in `reasons`, other than by slicing its input."""
        layers = [layer for layer in self.context.model.network.structure.layers if layer.name in reasons]
        reason_by_tensor = {layer.weight.tensor: reasons[layer.name] for layer in layers}

        def find_reason(dimension: SearchDimension) -> str | None:
            if isinstance(dimension, PruningGroup):
                tensors: Iterable[str] = [layer.weight.tensor for layer in dimension.producers or dimension.consumers]
            else:
                tensors = dimension.tensors
            return next((reason_by_tensor[tensor] for tensor in tensors if tensor in reason_by_tensor), None)

        for entry in self.entries.values():
            entry.fixed_reason = next(filter(None, map(find_reason, entry.dimensions)), entry.fixed_reason)
            entry.dimensions = [dimension for dimension in entry.dimensions if not find_reason(dimension)]

    def _assign_aliases(self) -> None:
        """Number the fully connected layers fc1, fc2, ..., unless the model already uses such a name."""
        if any(re.fullmatch(r"fc\d+", name) for name in self.entries):
            return
        fully_connected = (entry for entry in self.entries.values() if entry.kind == "fc")
        for number, entry in enumerate(fully_connected, 1):
            entry.alias = f"fc{number}"

    def _add_dimension(self, dimension: SearchDimension) -> None:
        unsupported_reason = get_transform(dimension).get_unsupported_reason(self.context)
        layer_name, _, suffix = dimension.name.rpartition(".")
        layer = self.entries.get(layer_name)
        entry = LayerInfo(
            name=dimension.name,
            kind=dimension.kind,
            units=dimension.size,
            dimensions=[] if unsupported_reason else [dimension],
            uses=[],
            fixed_reason=unsupported_reason,
            alias=f"{layer.alias}.{suffix}" if layer and layer.alias else None,
        )
        self.entries.setdefault(dimension.name, entry)

    @property
    def layers(self) -> list[LayerInfo]:
        """The entries that have a weight."""
        return [entry for entry in self.entries.values() if entry.uses]

    @property
    def dimensions_by_name(self) -> dict[str, SearchDimension]:
        """Every dimension under a unique name. Further groups of one layer have the suffixes /1, /2, ..."""
        indexed = (dimension for entry in self.entries.values() for dimension in entry.dimensions)
        groups = self.context.model.network.structure.groups
        dimensions: list[SearchDimension] = [*groups, *get_transform_dimensions(indexed)]
        by_name: dict[str, SearchDimension] = {}
        for dimension in dimensions:
            names = (f"{dimension.name}/{number}" if number else dimension.name for number in itertools.count())
            unique_name = next(name for name in names if name not in by_name)
            by_name[unique_name] = dimension
        return by_name

    def verify_layers(self, entries: Iterable[LayerInfo]) -> None:
        """Test pruning on the groups of `entries`, and mark those that fail as unprunable in every entry."""
        unverified = (group for entry in entries for group in entry.groups if group not in self._verified_groups)
        groups = list(dict.fromkeys(unverified))
        if not groups:
            return
        self._verified_groups.update(groups)
        model = self.context.model
        failures = find_unprunable_groups(model.network, groups, model.verification_feed, self.context.export_format)
        if not failures:
            return
        for entry in self.entries.values():
            reasons = (failures[group] for group in entry.groups if group in failures)
            entry.fixed_reason = next(reasons, entry.fixed_reason)
            entry.dimensions = [dimension for dimension in entry.dimensions if dimension not in failures]

    def find_layers(self, pattern: str) -> list[LayerInfo]:
        """Return the entries that match `pattern`, which is a name, an alias or a glob. Raise if there is none."""
        matches = [entry for entry in self.entries.values() if pattern in (entry.name, entry.alias, entry.stack_name)]
        if not matches:
            matches = [
                entry
                for entry in self.layers
                if any(fnmatch.fnmatchcase(name, pattern) for name in (entry.name, entry.alias or entry.name))
            ]
        if not matches:
            names = [name for entry in self.entries.values() for name in (entry.name, entry.alias) if name]
            similar_names = difflib.get_close_matches(pattern, names, n=3, cutoff=0.4)
            hint = f" The closest: {format_names(similar_names)}." if similar_names else ""
            raise UsageError(f'There is no layer "{pattern}".{hint} {self._format_prunable_layers()}')
        return matches

    def find_prunable_layers(self, pattern: str) -> list[LayerInfo]:
        """Return the prunable entries that match `pattern`. Raise if there is none."""
        matches = self.find_layers(pattern)
        self.verify_layers(matches)
        if not any(entry.dimensions for entry in matches):
            reason = self._format_unprunable_reason(matches[0], pattern)
            raise NnslimError(f"{reason} {self._format_prunable_layers()}")
        return [entry for entry in matches if entry.dimensions]

    def select_hidden_layers(self, kinds: Sequence[str], allow_inexact: bool = False) -> list[LayerInfo]:
        """Return the entries of `kinds` that are pruned when `--layer` is absent.

        `allow_inexact` includes layers that feed a normalization over their units; pass it only if a metric is checked.
        """
        selectable_kinds = get_selectable_kinds()
        if unknown := set(kinds) - set(selectable_kinds):
            raise UsageError(f'There is no kind "{unknown.pop()}". Choose from {format_names(selectable_kinds)}.')

        def is_selected(entry: LayerInfo) -> bool:
            if not entry.dimensions or sum(dimension.size for dimension in entry.dimensions) != entry.units:
                return False
            if entry.inexact and not (allow_inexact and all(len(group.producers) == 1 for group in entry.groups)):
                return False
            is_hidden = all(group.consumers for group in entry.groups)
            return is_hidden and all(dimension.kind in kinds for dimension in entry.dimensions)

        self.verify_layers(filter(is_selected, self.entries.values()))
        return list(filter(is_selected, self.entries.values()))

    def create_no_layers_error(self, kinds: Sequence[str]) -> NnslimError:
        """Return the error that explains why no layer of `kinds` was selected, and names an alternative."""
        entries = [entry for entry in self.entries.values() if entry.kind in kinds]
        if inexact := [entry for entry in entries if entry.inexact]:
            reason = f"{inexact[0].name} is pruned only when --layer names it, because {inexact[0].inexact}."
        elif unprunable := [entry for entry in entries if entry.reason]:
            reason = self._format_unprunable_reason(unprunable[0], unprunable[0].name)
        else:
            reason = f"the model has no hidden layer of kind {' or '.join(kinds)}."
        other_kinds = [
            kind for kind in get_selectable_kinds() if kind not in kinds and self.select_hidden_layers([kind])
        ]
        if other_kinds:
            return NnslimError(f"No {' or '.join(kinds)} layer to prune: {reason} Try --kind {','.join(other_kinds)}.")
        prunable_layers = self._format_prunable_layers()
        has_prunable_layer = any(entry.groups for entry in self.layers)
        return NnslimError(
            f"{'Name a layer with --layer' if has_prunable_layer else 'Nothing to prune'}: {reason} {prunable_layers}"
        )

    def _format_unprunable_reason(self, entry: LayerInfo, requested_name: str) -> str:
        name = requested_name if requested_name == entry.alias else entry.name
        return f"{name} cannot be pruned: {entry.reason}."

    def _format_prunable_layers(self) -> str:
        self.verify_layers(self.layers)
        prunable = [f"{entry.name} ({entry.units})" for entry in self.layers if entry.groups]
        if not prunable:
            return "Run `nnslim analyze` to see why no layer is prunable."
        return f"Prunable layers: {format_names(prunable)}."


def _create_layer_info(layer: Layer) -> LayerInfo:
    dimensions: list[SearchDimension] = [
        group for group in layer.groups if group.min_width < group.size and (group.consumers or group.inexact_reason)
    ]
    if len(layer.row_units) == 1:
        fixed_reason = "it has a single unit"
    elif layer.unprunable_reason:
        fixed_reason = f"its {layer.width} units {layer.unprunable_reason}"
    else:
        fixed_reason = "it already has the minimum width that the graph allows"
    return LayerInfo(
        name=layer.name, kind=layer.kind, units=layer.width, dimensions=dimensions, uses=[], fixed_reason=fixed_reason
    )
