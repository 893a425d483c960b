"""Export a module with torch.export, and wrap an ATen program as a module."""

import inspect
from collections.abc import Mapping
from types import MethodType
from typing import Any

import torch
from torch import nn
from torch.export import ExportedProgram
from torch.utils import _pytree as pytree

from nnslim.formats.torch.log_suppression import suppress_library_output
from nnslim.formats.torch.modules import clone_shared_tensors, get_tensor
from nnslim.formats.torch.nested_encoder import emulate_nested_encoders
from nnslim.formats.torch.packed_sequences import PackingMode, RecurrentTracingMode, has_recurrent_layer
from nnslim.formats.torch.program import AtenProgram, CallArguments, ValueRef
from nnslim.formats.torch.state_guard import StatePreservingModule
from nnslim.formats.torch.untraced_paths import ForwardPath

DynamicAxes = list[tuple[torch.Tensor, list[int]]]  # each input tensor and its axes of variable size


def export_module(
    module: nn.Module, arguments: CallArguments, dynamic_axes: DynamicAxes, *, path: ForwardPath | None = None
) -> ExportedProgram:
    """Export a copy of `module` that takes `path` through forward(). An axis of size 1 stays static.

    Recurrent layers are exported as RECURRENT_OP, which the caller must lower or translate.
    """
    dynamic_shapes: Any = torch.export.ShapesCollection()
    for tensor, axes in dynamic_axes:
        dynamic_shapes[tensor] = {axis: torch.export.Dim.AUTO for axis in axes if tensor.shape[axis] > 1}
    wrapped = (path or ForwardPath()).wrap_module(module)
    clone_shared_tensors(wrapped, module, include_parameters=False)
    RecurrentTracingMode(_find_packing(module, arguments)).patch_module(wrapped)
    with suppress_library_output(), emulate_nested_encoders(wrapped):
        return torch.export.export(wrapped, *arguments, dynamic_shapes=dynamic_shapes, strict=False)


def _find_packing(module: nn.Module, arguments: CallArguments) -> PackingMode | None:
    """Run `module` if it has a recurrent layer, and return the mode that recorded how it packs sequences."""
    if not has_recurrent_layer(module):
        return None
    args, kwargs = arguments
    guarded_module = StatePreservingModule(module)
    guarded_module(*args, **kwargs)
    return guarded_module.packing


class ProgramModule(nn.Module):
    """A module that runs a program, with the original's tensor names, signature and output structure."""

    def __init__(self, program: AtenProgram, device: str = "cpu") -> None:
        super().__init__()
        plan = program.create_plan(program.outputs, program.inputs, device, upcast=False)
        used_names = {name for op in plan.ops for name in op.inputs}
        for name in program.tensors:
            if name in used_names:
                _register_tensor(self, program, name)
        traced_args, traced_kwargs = build_call_arguments(program, {name: name for name in program.inputs})
        argument_names = [arg if isinstance(arg, str) else f"arg{index}" for index, arg in enumerate(traced_args)]
        argument_names += traced_kwargs
        input_names = program.inputs
        output_spec = program.call_spec.out_spec

        def forward(module: nn.Module, *args: Any, **kwargs: Any) -> Any:
            pairs = zip(args, (*traced_args, *traced_kwargs), strict=False)
            positional = [_order_entries(arg, traced_arg) for arg, traced_arg in pairs]
            keyword = [kwargs[name] for name in argument_names[len(args) :] if name in kwargs]
            tensors = [leaf for leaf in pytree.tree_leaves((positional, keyword)) if isinstance(leaf, torch.Tensor)]
            inputs = dict(zip(input_names, tensors, strict=True))
            outputs = list(plan.run(inputs, lambda name: get_tensor(module, name)).values())
            if len(outputs) != output_spec.num_leaves:  # the program omits outputs that are constants
                return tuple(outputs)
            return pytree.tree_unflatten(outputs, output_spec)

        parameters = [
            inspect.Parameter(name, inspect.Parameter.POSITIONAL_OR_KEYWORD) for name in ("self", *argument_names)
        ]
        forward.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        self.forward = MethodType(forward, self)  # deepcopy rebinds a method to the copy


def _register_tensor(module: nn.Module, program: AtenProgram, name: str) -> None:
    """Register the program's tensor `name` in `module`, creating the submodules on its dotted path."""
    owner = module
    *child_names, attribute = name.split(".")
    for child_name in child_names:
        if child_name not in owner._modules:
            owner._modules[child_name] = nn.Module()
        owner = owner.get_submodule(child_name)
    if name in program.trainable:
        owner.register_parameter(attribute, nn.Parameter(program.tensors[name], program.trainable[name]))
    else:
        owner.register_buffer(attribute, program.tensors[name])


def _order_entries(argument: Any, traced_argument: Any) -> Any:
    """Return the values of a dict argument in the traced key order, and any other argument unchanged."""
    return [argument[key] for key in traced_argument] if isinstance(traced_argument, dict) else argument


def build_call_arguments(program: AtenProgram, tensors: Mapping[str, Any]) -> CallArguments:
    """Return the (args, kwargs) of the traced call, with `tensors` substituted by input name."""
    leaves = [tensors[leaf.name] if isinstance(leaf, ValueRef) else leaf for leaf in program.argument_leaves]
    return pytree.tree_unflatten(leaves, program.call_spec.in_spec)
