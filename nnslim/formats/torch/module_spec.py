"""Serialize a module built only from torch.nn classes as JSON data, so that it can be rebuilt without user code."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.nn import functional

from nnslim.formats.torch.modules import COLUMNS_BUFFER, select_columns

ACTIVATIONS = {name: getattr(functional, name) for name in ("relu", "gelu", "silu")}
MODULE_CLASSES: dict[str, type[nn.Module]] = {
    name: value for name, value in vars(nn).items() if isinstance(value, type) and issubclass(value, nn.Module)
} | {"NonDynamicallyQuantizableLinear": nn.modules.linear.NonDynamicallyQuantizableLinear}
_BASE_ATTRIBUTES = set(vars(nn.Module()))


class _NotSerializableError(Exception):
    """The module has a class, hook, buffer or attribute that a spec cannot represent."""


def describe_module(module: nn.Module) -> dict[str, Any] | None:
    """Return the spec of `module`, or None if it depends on code outside torch.nn."""
    paths_by_id: dict[int, str] = {}

    def describe_once(item: Any, path: str, describe: Callable[[], Any]) -> Any:
        """Return `describe()`, or the path of the first occurrence if `item` is shared."""
        if item is None or id(item) in paths_by_id:
            return paths_by_id.get(id(item))
        paths_by_id[id(item)] = path
        return describe()

    def describe_submodule(submodule: Any, prefix: str) -> dict[str, Any]:
        hooks = {*submodule._forward_hooks.values(), *submodule._forward_pre_hooks.values()} - {select_columns}
        is_builtin = MODULE_CLASSES.get(type(submodule).__name__) is type(submodule)
        if not is_builtin or hooks or submodule._non_persistent_buffers_set:
            raise _NotSerializableError
        attributes = {
            name: _serialize_value(value)
            for name, value in vars(submodule).items()
            if (name not in _BASE_ATTRIBUTES and not name.startswith("_flat_weight")) or name == "_flat_weights_names"
        }
        parameters = {
            name: describe_once(parameter, prefix + name, partial(getattr, parameter, "requires_grad"))
            for name, parameter in submodule._parameters.items()
        }
        buffers = {name: buffer is not None for name, buffer in submodule._buffers.items() if name != COLUMNS_BUFFER}
        children = {
            name: describe_once(child, prefix + name, partial(describe_submodule, child, f"{prefix}{name}."))
            for name, child in submodule._modules.items()
        }
        return {
            "class": type(submodule).__name__,
            "attributes": attributes,
            "parameters": parameters,
            "buffers": buffers,
            "children": children,
        }

    try:
        return describe_submodule(module, "")
    except _NotSerializableError:
        return None


def _serialize_value(value: Any) -> Any:
    if isinstance(value, list | tuple):
        items = [_serialize_value(item) for item in value]
        return {"tuple": items} if isinstance(value, tuple) else items
    if value is None or type(value) in (bool, int, float, str):
        return value
    for name, function in ACTIVATIONS.items():
        if value is function:
            return {"function": name}
    raise _NotSerializableError


def _deserialize_value(value: Any) -> Any:
    if isinstance(value, dict):
        return tuple(map(_deserialize_value, value["tuple"])) if "tuple" in value else ACTIVATIONS[value["function"]]
    if isinstance(value, list):
        return [_deserialize_value(item) for item in value]
    return value


def build_module(spec: dict[str, Any], state_dict: dict[str, torch.Tensor]) -> nn.Module:
    """Build the module that `describe_module` returned `spec` for, with the tensors of `state_dict`."""
    objects_by_path: dict[str, Any] = {}

    def build_submodule(submodule_spec: dict[str, Any], prefix: str) -> nn.Module:
        submodule = object.__new__(MODULE_CLASSES[submodule_spec["class"]])
        nn.Module.__init__(submodule)
        for name, value in submodule_spec["attributes"].items():
            if name not in _BASE_ATTRIBUTES:
                vars(submodule)[name] = _deserialize_value(value)
        for name, entry in submodule_spec["parameters"].items():
            path = prefix + name
            if isinstance(entry, bool):
                objects_by_path[path] = nn.Parameter(state_dict[path], requires_grad=entry)
            else:
                objects_by_path[path] = objects_by_path.get(entry)
            submodule._parameters[name] = objects_by_path[path]
        for name, is_present in submodule_spec["buffers"].items():
            submodule._buffers[name] = state_dict[prefix + name] if is_present else None
        for name, entry in submodule_spec["children"].items():
            path = prefix + name
            child = build_submodule(entry, f"{path}.") if isinstance(entry, dict) else objects_by_path.get(entry)
            objects_by_path[path] = child
            submodule._modules[name] = child
        if isinstance(submodule, nn.RNNBase):
            submodule._init_flat_weights()
        return submodule

    return build_submodule(spec, "")
