"""Remove layers from a transformers model by rebuilding it from a config with a smaller depth."""

import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import nn

from nnslim.formats.huggingface.config import ConfigChanges, ConfigKey, ConfigProber, iter_config_entries
from nnslim.formats.torch.modules import get_size_attributes, set_size_attributes

RemovedLayers = dict[str, set[int]]  # the path of a layer list -> the indices to remove


@dataclass(frozen=True)
class LayerRemover:
    """Maps removed layers of the original `module` to config changes, and builds the resulting model."""

    module: nn.Module
    prober: ConfigProber

    @cached_property
    def depth_keys(self) -> dict[str, ConfigKey]:
        """The config key that sets the length of each innermost layer list, by the list's path."""
        keys = {}
        for path, submodule in self.module.named_modules():
            if isinstance(submodule, nn.ModuleList | nn.Sequential) and (
                key := self._find_depth_key(path, len(submodule))
            ):
                keys[path] = key
        return {path: key for path, key in keys.items() if not any(other.startswith(f"{path}.") for other in keys)}

    def _find_depth_key(self, path: str, depth: int) -> ConfigKey | None:
        """Return the first key whose decrement removes exactly the last layer of the list at `path`."""
        expected_names = {name for name in self.prober.shapes if not name.startswith(f"{path}.{depth - 1}.")}
        if depth <= 1 or expected_names == self.prober.shapes.keys():
            return None
        for key, value in iter_config_entries(self.prober.config_values):
            if type(value) is int and value == depth:
                shapes = self.prober.probe_shapes(self._get_list_changes(key, depth, {depth - 1}))
                if set(shapes or ()) == expected_names:
                    return key
        return None

    def _get_list_changes(self, depth_key: ConfigKey, depth: int, removed_indices: set[int]) -> ConfigChanges:
        """Return the new depth, and updates to sibling lists that have one entry per layer or name the last layer."""
        new_depth = depth - len(removed_indices)
        sibling_lists = {
            key: value
            for key, value in iter_config_entries(self.prober.config_values)
            if key[:-1] == depth_key[:-1] and isinstance(value, list | tuple)
        }
        same_length_lists = {
            key: [item for index, item in enumerate(items) if index not in removed_indices]
            for key, items in sibling_lists.items()
            if len(items) == depth
        }
        per_layer_lists = {
            key: items for key, items in same_length_lists.items() if re.search("layer|block", str(key[-1]))
        }
        last_layer_lists = {
            key: _renumber_last_item(items, new_depth)
            for key, items in sibling_lists.items()
            if items and _parse_layer_number(items[-1]) == depth
        }
        candidates = [
            {depth_key: new_depth} | list_changes
            for list_changes in (per_layer_lists, per_layer_lists | last_layer_lists, same_length_lists)
        ]
        return next((changes for changes in candidates if self.prober.probe_shapes(changes)), candidates[0])

    def locate_layer(self, name: str) -> tuple[str, int] | None:
        """Return the list path and the index of the layer that contains the parameter `name`, or None."""
        path = next((path for path in self.depth_keys if name.startswith(f"{path}.")), None)
        return None if path is None else (path, int(name[len(path) + 1 :].partition(".")[0]))

    def find_removed_layers(self, bypassed_names: Collection[str], kept_names: Collection[str]) -> RemovedLayers | None:
        """Return the layers that consist of the parameters `bypassed_names`.

        Returns None if a layer is only partly bypassed, a list would be empty, or the config builds other shapes.
        """
        removed: RemovedLayers = {}
        for name in bypassed_names:
            location = self.locate_layer(name)
            if location is None:
                return None
            path, index = location
            removed.setdefault(path, set()).add(index)
        if not removed:
            return removed
        if any(self._is_removed(name, removed) for name in kept_names):
            return None
        if any(len(indices) == self._count_layers(path) for path, indices in removed.items()):
            return None
        shapes = self.prober.probe_shapes(self.get_config_changes(removed)) or {}  # the first layer may differ in shape
        expected = {name: shape for name, shape in self.prober.shapes.items() if not self._is_removed(name, removed)}
        actual = {self._get_original_name(name, removed): shape for name, shape in shapes.items()}
        return removed if actual == expected else None

    def _is_removed(self, name: str, removed: RemovedLayers) -> bool:
        location = self.locate_layer(name)
        if location is None:
            return False
        path, index = location
        return index in removed.get(path, ())

    def _get_original_name(self, name: str, removed: RemovedLayers) -> str:
        """Map the name of a submodule or parameter in the shallower model to its name in the original."""
        location = None if name in self.depth_keys else self.locate_layer(f"{name}.")
        if location is None or location[0] not in removed:
            return name
        path, new_index = location
        kept_indices = [index for index in range(self._count_layers(path)) if index not in removed[path]]
        suffix = name.removeprefix(f"{path}.{new_index}")
        return f"{path}.{kept_indices[new_index]}{suffix}"

    def _count_layers(self, path: str) -> int:
        return len(self.module.get_submodule(path)._modules)

    def get_config_changes(self, removed: RemovedLayers) -> ConfigChanges:
        """Return the config changes that describe the model without the `removed` layers."""
        changes: ConfigChanges = {}
        for path, indices in removed.items():
            changes |= self._get_list_changes(self.depth_keys[path], self._count_layers(path), indices)
        return changes

    def remove_layers(self, pruned_module: nn.Module, removed: RemovedLayers) -> nn.Module | None:
        """Return a model without the `removed` layers, with the tensors and sizes of `pruned_module`, or None.

        The model is constructed from the config, since layers store their own indices.
        """
        model = self.prober.build_meta_model(self.get_config_changes(removed))
        if model is None:
            return None
        original_sizes = get_size_attributes(self.module)
        pruned_sizes = get_size_attributes(pruned_module)
        pruned_submodules = dict(pruned_module.named_modules(remove_duplicate=False))
        changed_sizes = {}
        for path, submodule in model.named_modules(remove_duplicate=False):
            original_path = self._get_original_name(path, removed)
            for attributes in (submodule._parameters, submodule._buffers, vars(submodule)):
                for name in [name for name, value in attributes.items() if isinstance(value, torch.Tensor)]:
                    attributes[name] = getattr(pruned_submodules.get(original_path), name, None)
                    if attributes[name] is None:
                        return None
            changed_sizes[path] = {
                name: size
                for name, size in pruned_sizes.get(original_path, {}).items()
                if size != original_sizes[original_path].get(name)
            }
        set_size_attributes(model, changed_sizes)
        return model.eval()


def _parse_layer_number(item: object) -> int:
    """Return the number at the end of a name such as stage12, or -1."""
    match = re.fullmatch(r"\D*(\d+)", str(item))
    return int(match[1]) if match else -1


def _renumber_last_item(items: Sequence[Any], depth: int) -> list[Any]:
    """Renumber the last of `items` to `depth`, and drop the other items whose number is not below `depth`."""
    last_item = type(items[-1])(re.sub(r"\d+", str(depth), str(items[-1])))
    return [*(item for item in items[:-1] if _parse_layer_number(item) < depth), last_item]
