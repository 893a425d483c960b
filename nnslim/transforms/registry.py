"""The registered transforms, and lookups of their rules."""

from collections.abc import Iterable

from nnslim.graph.blocks import ResidualBlock
from nnslim.transforms.base import (
    CompressionPlan,
    KindRules,
    SearchDimension,
    Transform,
    TransformDimension,
    get_changed_settings,
    get_transform_dimensions,
)
from nnslim.transforms.depth import DepthTransform
from nnslim.transforms.low_rank import LowRankTransform
from nnslim.transforms.quantization import Int8Transform
from nnslim.transforms.width import WidthTransform

INT8_TRANSFORM = Int8Transform()
# In the order in which a plan applies them.
TRANSFORMS: list[Transform] = [WidthTransform(), DepthTransform(), LowRankTransform(), INT8_TRANSFORM]


def get_selectable_kinds() -> list[str]:
    """Return the kinds that `--kind` accepts."""
    return [kind for transform in TRANSFORMS for kind, rules in transform.kinds.items() if rules.is_selectable]


def get_transform(dimension: SearchDimension) -> Transform:
    """Return the transform that applies `dimension`."""
    return next(transform for transform in TRANSFORMS if dimension.kind in transform.kinds)


def get_rules(dimension: SearchDimension) -> KindRules:
    """Return the search rules for the kind of `dimension`."""
    return get_transform(dimension).kinds[dimension.kind]


def group_by_transform(plan: CompressionPlan) -> dict[Transform, CompressionPlan]:
    """Return the transforms that `plan` needs, in order of application, each with its part of `plan`."""
    changed = get_changed_settings(plan)
    parts = {
        transform: {dimension: setting for dimension, setting in changed.items() if dimension.kind in transform.kinds}
        for transform in TRANSFORMS
    }
    return {transform: part for transform, part in parts.items() if part}


def get_export_transform(plan: CompressionPlan) -> Transform | None:
    """Return the transform that must write the file for `plan`, or None if the export format writes it."""
    return next((transform for transform in group_by_transform(plan) if transform.applies_at_export), None)


def get_shape_dimensions(dimensions: Iterable[SearchDimension]) -> list[TransformDimension]:
    """Return the dimensions, other than widths, that change the graph before export."""
    return [item for item in get_transform_dimensions(dimensions) if not get_transform(item).applies_at_export]


def get_shape_settings(plan: CompressionPlan) -> dict[SearchDimension, int]:
    """Return the part of `plan` that is applied before export."""
    return {dimension: setting for dimension, setting in plan.items() if not get_transform(dimension).applies_at_export}


def get_export_settings(plan: CompressionPlan) -> dict[SearchDimension, int]:
    """Return the part of `plan` that is applied as the file is written."""
    return {dimension: setting for dimension, setting in plan.items() if get_transform(dimension).applies_at_export}


def get_removed_blocks(plan: CompressionPlan) -> list[ResidualBlock]:
    """Return the residual blocks that `plan` removes."""
    parts = group_by_transform(plan)
    return [block for transform, part in parts.items() for block in transform.get_removed_blocks(part)]
