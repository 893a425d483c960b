"""Save a pruned transformers model as a directory whose config describes its widths and depth."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch import nn

from nnslim.errors import NnslimError, format_names
from nnslim.formats.huggingface.alignment_heads import remap_alignment_heads
from nnslim.formats.huggingface.config import ConfigChanges, ConfigProber, get_parameter_shapes
from nnslim.formats.huggingface.depth import LayerRemover, RemovedLayers
from nnslim.formats.huggingface.saving import save_pretrained
from nnslim.formats.huggingface.sentence_head import HEAD_ATTRIBUTE, attach_sentence_head
from nnslim.formats.huggingface.widths import WidthConfigKeys, WidthKeyFinder
from nnslim.formats.torch.module_exporter import ModuleExporter
from nnslim.formats.torch.program import AtenProgram
from nnslim.graph.blocks import ResidualBlock
from nnslim.graph.dependency_graph import DependencyGraph, PruningGroup
from nnslim.graph.masks import PruningMask

PER_LAYER_HINT = "add --per-layer (nnslim.load opens the result) or -o model.onnx"
# What from_pretrained sets besides the weights. The second restores the source's tensor names, such as timm's, on save.
LOADED_ATTRIBUTES = {"generation_config", "_weight_conversions"}


def disable_kv_cache(model: nn.Module) -> nn.Module:
    """Turn off the cache in every config of `model`, since torch.export does not support its class. Returns `model`."""
    for submodule in model.modules():
        config = vars(submodule).get("config")
        for flag in ("use_cache", "use_mems_eval"):
            if getattr(config, flag, False):
                setattr(config, flag, False)
    return model


@dataclass(frozen=True)
class HuggingFaceExporter(ModuleExporter):
    """Restricts pruning to what the config can describe. With `per_layer`, only the depth is restricted."""

    prober: ConfigProber
    source_directory: Path | None
    auxiliary_files: Sequence[Path]
    per_layer: bool

    @cached_property
    def _layer_remover(self) -> LayerRemover:
        return LayerRemover(self.module, self.prober)

    @cached_property
    def _key_finders(self) -> dict[DependencyGraph, WidthKeyFinder]:
        return {}

    def _find_width_keys(self, structure: DependencyGraph, group: PruningGroup) -> WidthConfigKeys | None:
        if structure not in self._key_finders:
            self._key_finders[structure] = WidthKeyFinder(self.prober, structure, self._map_parameters(structure))
        return self._key_finders[structure].find_keys(group)

    def _map_parameters(self, structure: DependencyGraph) -> dict[str, tuple[list[str], int]]:
        """Map each parameter to its tensors in `structure`, and to the number of leading axes that those lack."""
        stacks = self.capture.program.stacked_parameters
        parameters = list(self.module.named_parameters(remove_duplicate=False))
        traced_names = {id(parameter): name for name, parameter in parameters if name in structure.shapes}
        return {
            name: (stacks[name], 1) if name in stacks else ([traced_names.get(id(parameter), name)], 0)
            for name, parameter in parameters
        }

    def get_tied_groups(self, structure: DependencyGraph) -> list[list[PruningGroup]]:
        """Return the sets of groups whose widths are set by the same config keys."""
        if self.per_layer:
            return super().get_tied_groups(structure)
        distinct_keys = dict.fromkeys(self._find_width_keys(structure, group) for group in structure.groups)
        return [keys.groups for keys in distinct_keys if keys]

    def get_allowed_widths(self, structure: DependencyGraph) -> dict[PruningGroup, list[int]]:
        """Return the widths, ascending, of each group for which the config can describe only some."""
        if self.per_layer:
            return {}
        keys_by_group = {group: self._find_width_keys(structure, group) for group in structure.groups}
        return {
            group: sorted(keys.allowed_widths) for group, keys in keys_by_group.items() if keys and keys.allowed_widths
        }

    def get_removable_blocks(self, blocks: Sequence[ResidualBlock]) -> list[tuple[ResidualBlock, ...]]:
        """Return the blocks of each layer that the config can omit."""
        blocks_by_layer: dict[object, list[ResidualBlock]] = {}
        for block in blocks:
            location = self._layer_remover.locate_layer(block.tensors[0]) if block.tensors else None
            blocks_by_layer.setdefault(location, []).append(block)
        return [
            tuple(layer_blocks)
            for layer_blocks in blocks_by_layer.values()
            if self._find_removed_layers({name for block in layer_blocks for name in block.tensors})
        ]

    def _find_removed_layers(self, bypassed_names: Collection[str]) -> RemovedLayers | None:
        program = self.capture.program
        kept_names = [
            name for name in program.trainable if program.dataflow.use_counts[name] and name not in bypassed_names
        ]
        return self._layer_remover.find_removed_layers(bypassed_names, kept_names)

    def iter_candidates(
        self, tensors: Mapping[str, torch.Tensor], program: AtenProgram, mask: PruningMask | None
    ) -> Iterator[nn.Module]:
        removed = self._find_removed_layers(program.bypassed_parameters)
        for module in super().iter_candidates(tensors, program, mask):
            candidate = self._layer_remover.remove_layers(module, removed) if removed else module
            if candidate is None:
                continue
            if removed and hasattr(module, HEAD_ATTRIBUTE):
                attach_sentence_head(candidate, module.get_submodule(HEAD_ATTRIBUTE))
            yield disable_kv_cache(candidate)

    def get_unsupported_reason(self, program: AtenProgram, mask: PruningMask | None) -> str | None:
        if self._find_removed_layers(program.bypassed_parameters) is None:
            return "its config can omit only whole layers, and must keep one; add -o model.onnx or -o model.pt2"
        if not mask:
            return None
        for group in mask.kept_units:
            layers = (*group.producers, *group.consumers)
            if any(layer.weight.tensor.startswith(f"{HEAD_ATTRIBUTE}.") for layer in layers):
                return "its sentence-transformers modules are copied unchanged; add -o model.onnx"
            if self.per_layer and group.inexact_reason and (reason := self.find_untraced_consumer(group)):
                return reason
            if not self.per_layer and self._find_width_keys(mask.structure, group) is None:
                problem = "cannot describe fewer heads" if group.kind == "heads" else "has no setting for this width"
                return f"its config {problem}; {PER_LAYER_HINT}"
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
        """Save the rebuilt `module` as the directory `path`, with its config updated."""
        removed = self._find_removed_layers(program.bypassed_parameters) or {}
        changes = self._layer_remover.get_config_changes(removed)
        if not self.per_layer:
            if mask:
                changes |= self._get_width_changes(mask)
            if self.prober.probe_shapes(changes) != get_parameter_shapes(module):
                raise NnslimError(f"No config of this model describes these widths; {PER_LAYER_HINT}.")
        axis_masks = [keep for name in modified_tensors for keep in mask.get_axis_masks(name).values()] if mask else []
        model: Any = module
        model.config = self.prober.build_config(changes)
        for name in LOADED_ATTRIBUTES & vars(self.module).keys():  # a model that was rebuilt from its config lacks them
            setattr(model, name, getattr(self.module, name))
        alignment_heads = remap_alignment_heads(self.module, removed, mask)
        save_pretrained(
            model,
            path,
            config_changes=changes,
            generation_changes={"alignment_heads": alignment_heads} if alignment_heads else {},
            source_directory=self.source_directory,
            auxiliary_files=self.auxiliary_files,
            per_layer=self.per_layer,
            pruned_axis_lengths=set(map(len, axis_masks)),
        )

    def _get_width_changes(self, mask: PruningMask) -> ConfigChanges:
        changes: ConfigChanges = {}
        for group, width in mask.widths.items():
            keys = self._find_width_keys(mask.structure, group)
            group_changes = keys.get_config_changes(width) if keys else None
            if group_changes is None:
                supported = ""
                if keys and keys.allowed_widths:
                    supported = f" It supports {format_names(sorted(keys.allowed_widths))}."
                raise NnslimError(
                    f"The config cannot give {group.name} a width of {width}.{supported} "
                    f"Choose another, or {PER_LAYER_HINT}."
                )
            changes |= group_changes
        return changes
