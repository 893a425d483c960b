"""Save a pruned program as a checkpoint of the original module's class, and report what that class cannot hold."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import nn

from nnslim.formats.torch.capture import CapturedProgram
from nnslim.formats.torch.checkpoint import save_checkpoint
from nnslim.formats.torch.checkpoint_layout import CheckpointLayout
from nnslim.formats.torch.modules import get_layer_name, get_tensor
from nnslim.formats.torch.program import AtenProgram
from nnslim.formats.torch.rebuild import iter_candidate_modules
from nnslim.graph.blocks import ResidualBlock
from nnslim.graph.dependency_graph import DependencyGraph, PruningGroup
from nnslim.graph.masks import PruningMask

EXPORT_HINT = "add -o model.pt2, which supports it and remains trainable, or -o model.onnx"


@dataclass(frozen=True)
class ModuleExporter:
    """Rebuilds the original `module` with pruned tensors and saves it."""

    module: nn.Module
    constructor_kwargs: dict[str, Any]
    capture: CapturedProgram
    layout: CheckpointLayout = field(default_factory=CheckpointLayout, kw_only=True)

    def iter_candidates(
        self, tensors: Mapping[str, torch.Tensor], program: AtenProgram, mask: PruningMask | None
    ) -> Iterator[nn.Module]:
        """Yield copies of the module that hold `tensors`. The caller verifies each against `program`."""
        return iter_candidate_modules(self.module, tensors, mask)

    def get_unsupported_reason(self, program: AtenProgram, mask: PruningMask | None) -> str | None:
        """Return why the module cannot hold `program` pruned by `mask`, as far as static checks show; else None."""
        if program.bypassed_parameters:
            return f"its class does not support block removal; {EXPORT_HINT}"
        if mask:
            for group in mask.kept_units:
                if reason := self.find_untraced_consumer(group):
                    return reason
        return None

    def get_tied_groups(self, structure: DependencyGraph) -> list[list[PruningGroup]]:
        """Return the groups that share a width: the layers of one recurrent module, and the slices of one tensor."""
        stacks = self.capture.program.stacked_parameters
        stack_by_slice = {slice_name: name for name, slice_names in stacks.items() for slice_name in slice_names}
        groups_by_owner: dict[str, list[PruningGroup]] = {}
        for group in structure.groups:
            if not group.producers:
                continue
            weight_name = group.producers[0].weight.tensor
            if group.kind == "recurrent" or weight_name in stack_by_slice:
                owner = stack_by_slice.get(weight_name, weight_name.rpartition(".")[0])
                groups_by_owner.setdefault(owner, []).append(group)
        return [groups for groups in groups_by_owner.values() if len(groups) > 1]

    def get_allowed_widths(self, structure: DependencyGraph) -> dict[PruningGroup, list[int]]:
        """Return the allowed widths of each restricted group. A checkpoint restricts none."""
        return {}

    def get_removable_blocks(self, blocks: Sequence[ResidualBlock]) -> list[tuple[ResidualBlock, ...]]:
        """Return the sets of `blocks` that can be removed. An arbitrary class supports none."""
        return []

    def find_untraced_consumer(self, group: PruningGroup) -> str | None:
        """Return a reason that names an untraced layer that may consume the units of `group`, or None.

        A layer may do so if one of its axes has the length of a pruned axis, or its input axis is at least that long.
        """
        program = self.capture.program
        if not program.untraced_parameters or group.kind == "inputs":
            return None
        lengths = {len(layer.row_units) for layer in group.producers}
        lengths |= {len(layer.column_units) for layer in group.consumers}
        for name in program.untraced_parameters:
            shape = program.tensors[name].shape
            owner = self.module.get_submodule(name.rpartition(".")[0])
            has_input_axis = len(shape) > 1 and not isinstance(owner, nn.Embedding | nn.EmbeddingBag)
            input_axis = 0 if getattr(owner, "transposed", False) else 1
            if lengths & set(shape) or (has_input_axis and shape[input_axis] >= min(lengths)):
                return (
                    f"{get_layer_name(name)} did not run in the trace, and may read these units; "
                    "remove it from the module, or add -o model.pt2 or -o model.onnx, which hold only what ran"
                )
        return None

    def save_module(
        self,
        module: nn.Module,
        path: Path,
        *,
        modified_tensors: Mapping[str, torch.Tensor],
        program: AtenProgram,
        mask: PruningMask | None,
    ) -> None:
        """Save the rebuilt `module`, including any of `modified_tensors` that its state dict omits."""
        state_dict = module.state_dict()
        extra_tensors = {
            name: tensor
            for name, tensor in modified_tensors.items()
            if name not in state_dict and get_tensor(module, name) is not None
        }
        layout = self.layout.describe_pruned_module(module, self.capture.arguments)
        save_checkpoint(
            module, path, extra_tensors=extra_tensors, constructor_kwargs=self.constructor_kwargs, layout=layout
        )
