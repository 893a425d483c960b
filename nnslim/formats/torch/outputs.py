"""Flatten a module's return value into named tensors."""

import dataclasses
from collections.abc import Mapping
from types import SimpleNamespace
from typing import Any

import torch
from torch.distributions import Distribution
from torch.utils import _pytree as pytree


def convert_to_containers(output: Any) -> Any:
    """Convert dataclasses, namespaces and distributions, which torch.export does not support, to dicts."""
    return pytree.tree_map(_convert_leaf, output)


def _convert_leaf(leaf: Any) -> Any:
    if isinstance(leaf, Distribution):
        parameters = {name: vars(leaf)[name] for name in ("base_dist", *leaf.arg_constraints) if name in vars(leaf)}
        return convert_to_containers(parameters.get("base_dist", parameters))
    if isinstance(leaf, SimpleNamespace | Mapping):
        return convert_to_containers(dict(leaf if isinstance(leaf, Mapping) else vars(leaf)))
    if dataclasses.is_dataclass(leaf):
        return convert_to_containers({field.name: getattr(leaf, field.name) for field in dataclasses.fields(leaf)})
    return leaf


def get_output_names(output: Any) -> list[str]:
    """Return a name for each leaf of `output`, from the keys or indices on its path."""
    names = []
    for path, _ in pytree.tree_flatten_with_path(_convert_dict_subclasses(output))[0]:
        keys = [str(getattr(entry, "key", getattr(entry, "name", getattr(entry, "idx", "")))) for entry in path]
        names.append("_".join(keys if keys and not keys[0].isdecimal() else ["output", *keys]))
    return names


def _convert_dict_subclasses(tree: Any) -> Any:
    """Convert to built-in dicts, since some transformers releases do not register their outputs' keys with pytree."""
    if isinstance(tree, dict):
        return {key: _convert_dict_subclasses(value) for key, value in tree.items()}
    return pytree.tree_map_only(dict, _convert_dict_subclasses, tree, is_leaf=lambda node: isinstance(node, dict))


def get_named_outputs(output: Any) -> dict[str, torch.Tensor]:
    """Return the tensors in a module's `output` by name."""
    output = convert_to_containers(output)
    leaves = zip(get_output_names(output), pytree.tree_leaves(output), strict=True)
    return {name: leaf for name, leaf in leaves if isinstance(leaf, torch.Tensor)}
