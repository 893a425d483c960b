"""Retraces a candidate as a student model, and maps further pruning of the student back to the original."""

from dataclasses import replace
from functools import cached_property

import numpy as np

from nnslim.formats.base import ModelGraph
from nnslim.graph.dependency_graph import UNPRUNABLE, PruningGroup
from nnslim.graph.masks import PruningMask
from nnslim.pipeline.builder import CandidateBuilder
from nnslim.transforms.base import (
    Candidate,
    CompressionPlan,
    SearchDimension,
    get_changed_settings,
    get_setting,
    get_transform_dimensions,
)
from nnslim.transforms.registry import TRANSFORMS, get_shape_dimensions, get_transform, group_by_transform


class IndexMapping:
    """Maps dimensions and unit indices between the original model and a student, which is `context.model`."""

    def __init__(self, builder: CandidateBuilder, candidate: Candidate | None) -> None:
        """`builder` belongs to the original. If `candidate` is None, the student is the original itself."""
        self.builder = builder
        self.candidate = candidate
        self.context = builder.context
        if candidate:
            merged_weights: dict[str, np.ndarray] = {}
            for transform, settings in group_by_transform(candidate.plan).items():
                merged_weights |= transform.merge_weights(candidate, settings)
            network = self._build_unfactorized_graph(
                candidate.plan, candidate.mask, source=candidate.network, merged_weights=merged_weights
            )
            self.context = replace(self.context, model=self.context.model.retrace_network(network))

    def _build_unfactorized_graph(
        self, plan: CompressionPlan, mask: PruningMask, *, source: ModelGraph, merged_weights: dict[str, np.ndarray]
    ) -> ModelGraph:
        """Apply `plan` and `mask` to the original, and copy each parameter from `merged_weights` or else `source`."""
        network = self.builder.apply_plan(plan, reconstruct=False, mask=mask).network
        for name in filter(network.flow.use_counts.get, mask.structure.parameters):
            if name in merged_weights:
                network.write_tensor(name, merged_weights[name])
            elif source.flow.use_counts[name]:
                network.write_tensor(name, source.read_tensor(name))
        return network

    @cached_property
    def _original_unit_indices(self) -> np.ndarray:
        """The original's unit index for each unit of the student, matched along the axes of their parameters."""
        assert self.candidate
        mask = self.candidate.mask
        original = mask.structure
        student = self.context.model.network.structure
        indices = np.full(student.unit_count, UNPRUNABLE)
        for name in student.parameters.keys() & original.parameters.keys():
            axis_masks = mask.get_axis_masks(name)
            axes = [
                (axis, student_units, original.units.get(name, {}).get(axis))
                for axis, student_units in student.units.get(name, {}).items()
            ]
            if name in student.selections and name in original.selections:
                axes.append((*student.selections[name], original.selections[name][1]))
            for axis, student_units, original_units in axes:
                if original_units is None:
                    continue
                kept_units = original_units[axis_masks.get(axis, slice(None))]
                if len(kept_units) == len(student_units):
                    is_prunable = student_units != UNPRUNABLE
                    indices[student_units[is_prunable]] = kept_units[is_prunable]
        return indices

    @cached_property
    def student_dimensions(self) -> dict[SearchDimension, SearchDimension]:
        """The student's dimension for each dimension of the original that can be reduced further."""
        dimensions = [
            dimension for dimension in self.builder.dimensions if not get_transform(dimension).applies_at_export
        ]
        if self.candidate is None:
            return {dimension: dimension for dimension in dimensions}
        mapping = self._map_transform_dimensions() | self._map_pruning_groups()
        return {dimension: mapping[dimension] for dimension in dimensions if dimension in mapping}

    def _map_transform_dimensions(self) -> dict[SearchDimension, SearchDimension]:
        dimensions = get_shape_dimensions(self.builder.dimensions)
        used_transforms = {get_transform(dimension) for dimension in dimensions}
        student_dimensions_by_name = {
            dimension.name: dimension
            for transform in TRANSFORMS
            if transform in used_transforms
            for dimension in transform.find_dimensions(self.context)
        }
        mapping: dict[SearchDimension, SearchDimension] = {}
        for dimension in dimensions:
            traced = student_dimensions_by_name.get(dimension.name)
            if traced and (mapped := dimension.map_to_student(traced, self.get_setting(dimension))):
                mapping[dimension] = mapped
        return mapping

    def _map_pruning_groups(self) -> dict[SearchDimension, SearchDimension]:
        """Map each group of the original to the student's group that consists of exactly its kept units."""
        assert self.candidate
        mapping: dict[SearchDimension, SearchDimension] = {}
        for student_group in self.context.model.network.structure.groups:
            units = self._original_unit_indices[student_group.start : student_group.start + student_group.size]
            counts = self.candidate.mask.structure.count_units_by_group(units)
            if len(counts) != 1:
                continue
            original_group = counts[0][0]
            if len(set(units) - {UNPRUNABLE}) == student_group.size == self.get_setting(original_group):
                mapping[original_group] = student_group
        return mapping

    def get_setting(self, dimension: SearchDimension) -> int:
        """Return the student's setting for `dimension`, which belongs to the original."""
        return get_setting(self.candidate.plan, dimension) if self.candidate else dimension.size

    def map_plan_to_student(self, plan: CompressionPlan) -> dict[SearchDimension, int]:
        """Convert `plan`, which is for the original, to the settings that change the student."""
        student_plan = {
            self.student_dimensions[dimension]: setting
            for dimension, setting in plan.items()
            if dimension in self.student_dimensions
        }
        return get_changed_settings(student_plan)

    def compose_candidate(self, plan: CompressionPlan, student_candidate: Candidate) -> Candidate:
        """Return `student_candidate` as a candidate of the original.

        `student_candidate` is the student after `apply_plan` with `map_plan_to_student(plan)`, not yet finalized.
        """
        if self.candidate is None:
            return replace(student_candidate, plan=get_changed_settings({**plan, **student_candidate.plan}))
        kept_units: dict[PruningGroup, np.ndarray] = dict(self.candidate.mask.kept_units)
        student_kept_units = student_candidate.mask.kept_units
        for group, student_group in self.student_dimensions.items():
            if (
                isinstance(group, PruningGroup)
                and isinstance(student_group, PruningGroup)
                and student_group in student_kept_units
            ):
                student_units = student_group.start + student_kept_units[student_group]
                kept_units[group] = self._original_unit_indices[student_units] - group.start
        mask = PruningMask(self.candidate.mask.structure, kept_units)
        settings = {**self.candidate.plan, **plan}
        composed_plan: dict[SearchDimension, int] = {
            dimension: settings[dimension] for dimension in get_transform_dimensions(settings)
        }
        composed_plan.update(mask.widths.items())
        network = self._build_unfactorized_graph(
            composed_plan, mask, source=student_candidate.network, merged_weights={}
        )
        return replace(self.candidate, plan=composed_plan, mask=mask, network=network, added_parameters=())
