"""Load a pruned program's tensors into a copy of the original module."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from enum import IntEnum
from typing import Any

import torch
from torch import nn

from nnslim.formats.torch.modules import (
    COLUMNS_BUFFER,
    SizeAttributes,
    copy_module,
    get_size_attributes,
    get_tensor,
    is_head_count,
    replace_tensors,
    set_size_attributes,
)
from nnslim.formats.torch.program import AtenProgram
from nnslim.graph.masks import PruningMask

MAX_SINGLE_ATTRIBUTE_TRIALS = 6
KERNEL_ATTRIBUTES = ("kernel_size", "stride", "padding", "dilation")


class _UpdateScope(IntEnum):
    """Which size attributes around a pruned layer are rescaled. Each scope includes the previous one."""

    HEAD_COUNTS = 0  # the head counts of the layer's parent
    PARENT = 1  # the widths of its parent and of its parameterless siblings
    ANCESTORS = 2  # the head counts and widths of every ancestor


def convert_to_module_tensors(
    module: nn.Module, program: AtenProgram, *, names: set[str], mask: PruningMask | None
) -> dict[str, torch.Tensor]:
    """Return the program's tensors `names` under the names and parametrizations that `module` uses."""
    tensors = {name: program.tensors[name].contiguous() for name in names if program.dataflow.use_counts[name]}
    for name in tensors.keys() & program.weight_norms.keys():
        norm = program.weight_norms[name]
        weight = tensors.pop(name)
        gain = torch.norm_except_dim(weight.float(), 2, norm.axis).to(weight.dtype)
        tensors |= {norm.gain: gain, norm.direction: torch.where(gain > 0, weight, 1)}
    for name in tensors.keys() & program.masked_weights:
        weight = tensors.pop(name)
        tensors |= {f"{name}_orig": weight, f"{name}_mask": (weight != 0).to(weight.dtype)}
    for name in tensors.keys() & program.spectral_norms.keys():
        source_name, u_name = program.spectral_norms[name]
        weight = tensors.pop(name)
        tensors |= {source_name: weight} | _compute_spectral_vectors(module, weight, u_name)
    for name, slice_names in program.stacked_parameters.items():
        modified_slices = [tensors.pop(slice_name) for slice_name in slice_names if slice_name in tensors]
        if modified_slices:
            tensors[name] = _stack_slices(program, slice_names, mask)
    if mask:
        for layer in mask.get_consumers():
            if (columns := mask.get_selected_columns(layer)) is not None:
                name = f"{layer.weight.tensor.rpartition('.')[0]}.{COLUMNS_BUFFER}".lstrip(".")
                previous_columns = get_tensor(module, name)
                tensors[name] = torch.from_numpy(columns) if previous_columns is None else previous_columns[columns]
    return tensors


def _compute_spectral_vectors(module: nn.Module, weight: torch.Tensor, u_name: str) -> dict[str, torch.Tensor]:
    """Return the leading singular vectors u and v of `weight`, scaled so that spectral norm's divisor u'Wv is 1."""
    owner: Any = module.get_submodule(u_name.rpartition(".")[0])
    candidates = (*owner._forward_pre_hooks.values(), owner)
    axis = next(candidate.dim for candidate in candidates if hasattr(candidate, "n_power_iterations"))
    u, singular_values, vh = torch.linalg.svd(weight.movedim(axis, 0).flatten(1).float(), full_matrices=False)
    return {
        u_name: (u[:, 0] / singular_values[0]).to(weight.dtype),
        f"{u_name[:-1]}v": vh[0].to(weight.dtype, copy=True),
    }


def _stack_slices(program: AtenProgram, slice_names: list[str], mask: PruningMask | None) -> torch.Tensor:
    """Stack the slices of one parameter. If a trial `mask` prunes only some slices, removed units become zeros."""
    slices = [program.tensors[name] for name in slice_names]
    if mask and _has_ragged_stack(program, mask):
        for index, name in enumerate(slice_names):
            for axis, keep_mask in mask.get_axis_masks(name).items():
                pruned = slices[index]
                zeros = pruned.new_zeros(*pruned.shape[:axis], len(keep_mask), *pruned.shape[axis + 1 :])
                slices[index] = zeros.index_copy(axis, torch.from_numpy(keep_mask.nonzero()[0]), pruned)
    return torch.stack(slices)


def _has_ragged_stack(program: AtenProgram, mask: PruningMask) -> bool:
    return any(
        len({mask.get_pruned_shape(name) for name in slice_names}) > 1
        for slice_names in program.stacked_parameters.values()
    )


def iter_candidate_modules(
    module: nn.Module, tensors: Mapping[str, torch.Tensor], mask: PruningMask | None
) -> Iterator[nn.Module]:
    """Yield copies of `module` that hold `tensors`, with progressively more size attributes rescaled for `mask`."""
    head_counts, parent_sizes, ancestor_sizes = (
        _rescale_size_attributes(module, mask, scope) if mask else {} for scope in _UpdateScope
    )
    attribute_names = dict.fromkeys(
        name for sizes in (parent_sizes, ancestor_sizes) for attributes in sizes.values() for name in attributes
    )
    single_updates = [  # an attribute may equal a width by coincidence, so each is also tried alone
        {
            path: head_counts.get(path, {}) | ({name: attributes[name]} if name in attributes else {})
            for path, attributes in ancestor_sizes.items()
        }
        for name in list(attribute_names)[:MAX_SINGLE_ATTRIBUTE_TRIALS]
    ]
    tried_sizes: list[SizeAttributes] = []
    for sizes in (head_counts, parent_sizes, *single_updates, ancestor_sizes):
        sizes = {path: attributes for path, attributes in sizes.items() if attributes}
        if sizes not in tried_sizes:
            tried_sizes.append(sizes)
            candidate = copy_module(module)
            set_size_attributes(candidate, sizes)
            replace_tensors(candidate, tensors)
            yield candidate


@contextmanager
def infer_instance_norm_channels(module: nn.Module) -> Iterator[None]:
    """Set each instance norm's `num_features` from the inputs that it receives in the block.

    A norm without tensors has no other source for the value, and a stale value warns on every call.
    """
    channel_counts = {}

    def record_channels(norm: Any, inputs: tuple[torch.Tensor, ...]) -> None:
        norm.num_features = inputs[0].shape[-norm._get_no_batch_dim()]
        channel_counts[norm] = norm.num_features

    with ExitStack() as hooks:
        for submodule in module.modules():
            if isinstance(submodule, nn.modules.instancenorm._InstanceNorm):
                hooks.enter_context(submodule.register_forward_pre_hook(record_channels))
        yield
    for norm, channel_count in channel_counts.items():  # StatePreservingModule reverts what the hook set
        norm.num_features = channel_count


def _rescale_size_attributes(module: nn.Module, mask: PruningMask, scope: _UpdateScope) -> SizeAttributes:
    """Return new values for the attributes within `scope` that appear to store a width that `mask` changes."""
    sizes = get_size_attributes(module)
    changes: SizeAttributes = {}
    parameterless_children: dict[str, list[str]] = {}  # such as nn.Unflatten, or a norm without affine parameters
    for path in sizes:
        if next(module.get_submodule(path).parameters(), None) is None:
            parameterless_children.setdefault(path.rpartition(".")[0], []).append(path)
    for group, width in mask.widths.items():
        for layer in group.producers:
            parent_components = layer.weight.tensor.split(".")[:-2]
            parent_path = ".".join(parent_components)
            row_count = len(layer.row_units)
            paths = [parent_path]
            old_widths: set[float] = set()
            if scope >= _UpdateScope.PARENT:
                paths += parameterless_children.get(parent_path, [])
                old_widths |= {row_count, row_count / 2, row_count / 3, group.size}
            if scope >= _UpdateScope.ANCESTORS:
                paths = [".".join(parent_components[:depth]) for depth in range(len(parent_components))] + paths
                old_widths |= {len(consumer.column_units) for consumer in group.consumers}  # after a flatten
            for path in paths:
                for name, value in sizes.get(path, {}).items():
                    numbers = value if isinstance(value, tuple) else (value,)
                    stale_numbers = set(numbers) if group.kind == "heads" and is_head_count(name) else old_widths
                    scaled = tuple(
                        number * width // group.size
                        if number in stale_numbers and number * width % group.size == 0
                        else number
                        for number in numbers
                    )
                    if scaled != numbers and name not in KERNEL_ATTRIBUTES:
                        changes.setdefault(path, {})[name] = scaled if isinstance(value, tuple) else scaled[0]
    return changes
