"""Resolves the options into a search space: dimensions with a fixed setting, and dimensions to search."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from nnslim.config.options import PruneOptions
from nnslim.config.parsing import PruningAmount
from nnslim.config.recipe import RecipeStage
from nnslim.errors import NnslimError, UsageError
from nnslim.graph.dependency_graph import PruningGroup
from nnslim.transforms.base import Candidate, SearchDimension, get_changed_settings, get_transform_dimensions
from nnslim.transforms.layer_index import LayerIndex, LayerInfo
from nnslim.transforms.registry import get_export_settings, get_rules, get_selectable_kinds


@dataclass(frozen=True, kw_only=True)
class SearchSpace:
    """The settings that the options fix, the dimensions that a search sets, and the constraints on them."""

    fixed: dict[SearchDimension, int]
    free: list[SearchDimension]
    tied_groups: Sequence[Sequence[SearchDimension]] = ()  # the members of each must have the same setting
    # For the dimensions that the export format restricts, the only valid settings.
    allowed_values: Mapping[SearchDimension, Sequence[int]] = field(default_factory=dict)
    # A search rounds each setting to a multiple of this.
    multiples: Mapping[SearchDimension, int] = field(default_factory=dict)

    @property
    def dimensions(self) -> list[SearchDimension]:
        return [*self.fixed, *self.free]

    def add_export_settings(self, candidate: Candidate) -> Candidate:
        """Return `candidate` with the fixed settings that apply at export, which training leaves out of its plan."""
        return replace(candidate, plan={**candidate.plan, **get_export_settings(self.fixed)})


def resolve_kinds(options: PruneOptions) -> Sequence[str]:
    """Return the kinds that `--kind` selects. The default is all kinds for a search, and otherwise "fc"."""
    if "all" in options.kind:
        return [*get_selectable_kinds(), *(kind for kind in options.kind if kind != "all")]
    return options.kind or (get_selectable_kinds() if options.searches else ["fc"])


def build_search_space(layer_index: LayerIndex, options: PruneOptions) -> SearchSpace:
    """Return the search space that `options` describe. Raise if it is empty or the export format cannot store it."""
    export_format = layer_index.context.export_format
    structure = layer_index.context.model.network.structure
    tied_groups = export_format.get_tied_groups(structure)
    allowed_widths = export_format.get_allowed_widths(structure)

    explicit_amounts, selected = _select_layers(layer_index, options, tied_groups)
    layer_amounts = list(explicit_amounts.items())
    if options.amount:
        layer_amounts += [(entry, options.amount) for entry in selected]
    fixed = create_plan(layer_amounts, options.round_to or 1, allowed_widths)
    free: list[SearchDimension] = []
    if options.searches:
        free = list(dict.fromkeys(dimension for entry in selected for dimension in entry.dimensions))
        if not free:
            raise UsageError("Every layer has its width set, which leaves a search nothing to choose. Use --require.")
    if not fixed and not free:
        if heads := next((entry for entry, _ in layer_amounts if entry.kind == "heads"), None):
            raise NnslimError(
                f"That would remove nothing: {heads.name} has {heads.units} heads or, with grouped queries, key-value "
                "groups, and a group is removed together with all its query heads. Prune more."
            )
        raise NnslimError("That would remove nothing: no layer is wider than the requested width. Prune more.")
    for groups in tied_groups:
        if len({"free" if group in free else fixed.get(group, group.size) for group in groups}) > 1:
            raise UsageError(
                f"A standard Hugging Face directory needs {groups[0].name} and its counterpart in every block to have "
                "one width. Prune them all equally, or add --per-layer or -o model.onnx."
            )
    return SearchSpace(
        fixed=fixed,
        free=free,
        tied_groups=tied_groups,
        allowed_values=dict(allowed_widths.items()),
        multiples={dimension: options.round_to or _get_alignment(dimension) for dimension in free},
    )


def _select_layers(
    layer_index: LayerIndex, options: PruneOptions, tied_groups: Sequence[Sequence[PruningGroup]]
) -> tuple[dict[LayerInfo, PruningAmount], list[LayerInfo]]:
    """Return the layers to which `--layer` gives an amount, and those that the common amount or a search prunes."""
    named = [
        (entry, amount)
        for pattern, amount in options.named_layers
        for entry in layer_index.find_prunable_layers(pattern)
    ]
    explicit_amounts = {entry: amount for entry, amount in named if amount}
    selected = [entry for entry, amount in named if not amount]
    if not selected and (options.amount or options.searches):
        kinds = resolve_kinds(options)
        selected = layer_index.select_hidden_layers(kinds, allow_inexact=options.max_loss is not None)
        if options.searches and not options.kind:
            selected = _filter_default_layers(selected, tied_groups)
        if not selected and not explicit_amounts and not options.inputs:
            raise layer_index.create_no_layers_error(kinds)
    if options.inputs:
        selected.append(_find_input_layer(layer_index))
    explicit_dimensions = {dimension for entry in explicit_amounts for dimension in entry.dimensions}
    return explicit_amounts, [entry for entry in selected if explicit_dimensions.isdisjoint(entry.dimensions)]


def _get_alignment(dimension: SearchDimension) -> int:
    """Return the alignment of its kind if `dimension.size` is a larger multiple of that, and otherwise 1."""
    alignment = get_rules(dimension).alignment
    return alignment if dimension.size > alignment and dimension.size % alignment == 0 else 1


def _filter_default_layers(
    entries: Sequence[LayerInfo], tied_groups: Sequence[Sequence[PruningGroup]]
) -> list[LayerInfo]:
    """Drop the entries that are not searched by default, or that are tied to a group outside `entries`."""
    dimensions = {dimension for entry in entries for dimension in entry.dimensions}
    excluded: set[SearchDimension] = {
        group for groups in tied_groups if not dimensions.issuperset(groups) for group in groups
    }
    excluded.update(
        dimension for dimension in get_transform_dimensions(dimensions) if not dimension.is_searched_by_default
    )
    return [entry for entry in entries if excluded.isdisjoint(entry.dimensions)]


def _find_input_layer(layer_index: LayerIndex) -> LayerInfo:
    if "inputs" not in layer_index.entries:
        raise NnslimError("--inputs needs a fully connected layer that reads the features directly. Leave it out.")
    return layer_index.find_prunable_layers("inputs")[0]


def create_plan(
    layer_amounts: Sequence[tuple[LayerInfo, PruningAmount]],
    multiple: int,
    allowed_values: Mapping[PruningGroup, Sequence[int]] | None = None,
) -> dict[SearchDimension, int]:
    """Return the plan that prunes each layer by its amount, with widths rounded to `multiple`.

    The last amount for a layer applies, and layers that share a dimension must agree. A width that is not given as a
    count is moved to the nearest of its `allowed_values`.
    """
    plan: dict[SearchDimension, int] = {}
    entry_by_dimension: dict[SearchDimension, LayerInfo] = {}
    for entry, amount in dict(layer_amounts).items():
        sizes = np.array([dimension.size for dimension in entry.dimensions])
        removed_count = amount.count_removed(entry.units)
        if removed_count >= sizes.sum():
            raise NnslimError(
                f"That amount would leave {entry.name} no unit ({removed_count} of {sizes.sum()} would be removed). "
                "Prune less."
            )
        # Rounding the cumulative counts distributes `removed_count` in proportion to `sizes` and preserves the total.
        counts = np.diff(np.round(np.cumsum([0, *sizes]) * removed_count / sizes.sum()))
        for dimension, count in zip(entry.dimensions, counts, strict=True):
            width = dimension.round_width(dimension.size - count, multiple)
            widths = allowed_values.get(dimension) if allowed_values and isinstance(dimension, PruningGroup) else None
            if widths is not None and amount.keep_count is None:
                width = widths[int(np.abs(np.subtract(widths, width)).argmin())]
            if dimension in plan and abs(plan[dimension] - width) > dimension.width_multiple * multiple:
                raise UsageError(
                    f"{entry_by_dimension[dimension].name} and {entry.name} share their units. "
                    "Give them the same amount."
                )
            plan.setdefault(dimension, width)
            entry_by_dimension[dimension] = entry
    return get_changed_settings(plan)


def resolve_stage_dimensions(
    stages: Sequence[RecipeStage], layer_index: LayerIndex, search_space: SearchSpace
) -> list[SearchDimension]:
    """Return the dimensions that `stages` set. Raise unless they end at the widths of `search_space.fixed`."""
    dimensions_by_name = layer_index.dimensions_by_name
    final_settings = {name: setting for stage in stages for name, setting in stage.settings.items()}
    if unknown := [name for name in final_settings if name not in dimensions_by_name]:
        raise UsageError(f'The stages name "{unknown[0]}", which this model does not have. Use its own recipe.')
    plan = {dimensions_by_name[name]: setting for name, setting in final_settings.items()}
    for entry in layer_index.layers if stages else ():
        final_width = entry.get_width(plan)
        requested_width = entry.get_width(search_space.fixed)
        if final_width != requested_width:
            raise UsageError(
                f"The stages leave {entry.name} {final_width} units, and --layer {requested_width}. "
                "Add --time or --epochs to train for other widths."
            )
    return list(plan)
