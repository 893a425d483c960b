"""Copy modules, and replace their tensors with tensors of other shapes."""

import copy
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn
from torch.nn.utils.prune import BasePruningMethod
from torch.nn.utils.spectral_norm import SpectralNorm
from torch.nn.utils.weight_norm import WeightNorm

COLUMNS_BUFFER = "nnslim_columns"  # the indices of the input columns that a layer keeps
SIZES_METADATA_KEY = "nnslim_sizes"
SizeAttributes = dict[str, dict[str, Any]]  # submodule path -> attribute -> an integer or a tuple of integers


def copy_module(module: nn.Module) -> nn.Module:
    """Return a copy that shares tensor storage. Replacing a tensor in the copy does not affect `module`."""
    memo: dict[int, Any] = {
        id(parameter): nn.Parameter(parameter.data, parameter.requires_grad) for parameter in module.parameters()
    }
    for tensor in _list_tensors(module):
        memo.setdefault(id(tensor), tensor.detach())
    return copy.deepcopy(module, memo)


def clone_shared_tensors(module: nn.Module, original: nn.Module, include_parameters: bool = True) -> None:
    """Clone, in place, the tensors of `module` that share storage with `original`."""
    pointers = {tensor.data_ptr() for tensor in _list_tensors(original) if tensor.layout == torch.strided}
    for tensor in _list_tensors(module):
        is_shared = tensor.layout != torch.strided or tensor.data_ptr() in pointers
        if is_shared and (include_parameters or not isinstance(tensor, nn.Parameter)):
            tensor.data = tensor.data.clone()


def copy_to_device(module: nn.Module, device: str) -> nn.Module:
    """Return a copy on `device` in eval mode. Unlike `Module.to`, this also moves unregistered tensor attributes."""
    module = copy_module(module).to(device).eval()
    for submodule in module.modules():
        attributes = vars(submodule)
        attributes.update(
            {name: value.to(device) for name, value in attributes.items() if isinstance(value, torch.Tensor)}
        )
    return module


def _list_tensors(module: nn.Module) -> list[torch.Tensor]:
    """Return parameters, buffers and unregistered tensor attributes."""
    attributes = (value for submodule in module.modules() for value in vars(submodule).values())
    unregistered = [value for value in attributes if isinstance(value, torch.Tensor)]
    return [*module.parameters(), *module.buffers(), *unregistered]


def get_tensor(module: nn.Module, name: str) -> torch.Tensor | None:
    """Return the tensor at the dotted path `name`, or None if there is none."""
    path, _, attribute = name.rpartition(".")
    try:
        value = getattr(module.get_submodule(path), attribute)
    except AttributeError:
        return None
    return value if isinstance(value, torch.Tensor) else None


def get_layer_name(tensor_name: str) -> str:
    """Return the path of the submodule that owns a tensor, or `tensor_name` if the root module owns it."""
    return tensor_name.rpartition(".")[0] or tensor_name


def replace_tensors(module: nn.Module, tensors: Mapping[str, torch.Tensor]) -> None:
    """Replace tensors by name, including tied references to them, and update the layers' size attributes."""
    replacements: dict[int, torch.Tensor] = {}
    old_tensors = []  # keeps the ids in `replacements` from being reused
    for name, tensor in tensors.items():
        path, _, attribute = name.rpartition(".")
        old_tensor = get_tensor(module, name)
        if old_tensor is not None:
            tensor = tensor.to(old_tensor.device)
            if isinstance(old_tensor, nn.Parameter):
                tensor = nn.Parameter(tensor, old_tensor.requires_grad)
            replacements[id(old_tensor)] = tensor
            old_tensors.append(old_tensor)
        elif attribute == COLUMNS_BUFFER:
            layer = module.get_submodule(path)
            layer.register_buffer(COLUMNS_BUFFER, tensor.to(next(layer.parameters()).device))
            layer.register_forward_pre_hook(select_columns)
            vars(layer).setdefault("nnslim_width", getattr(layer, "in_features", 0))  # input width before selection
    for submodule in module.modules():
        for attribute, value in [*submodule._parameters.items(), *submodule._buffers.items(), *vars(submodule).items()]:
            if id(value) in replacements:
                setattr(submodule, attribute, replacements[id(value)])
    for submodule in module.modules():
        _refresh_cached_weights(submodule)
        _update_layer_sizes(submodule)


def select_columns(layer: nn.Module, inputs: tuple[torch.Tensor, ...]) -> tuple[torch.Tensor, ...]:
    """Forward pre-hook that keeps the input columns in COLUMNS_BUFFER. Pickled modules refer to it by this path."""
    return (inputs[0].index_select(-1, layer.get_buffer(COLUMNS_BUFFER)), *inputs[1:])


@contextmanager
def _use_eval_parametrizations(layer: nn.Module) -> Iterator[None]:
    parametrizations = getattr(layer, "parametrizations", nn.Module())
    training_modules = [submodule for submodule in parametrizations.modules() if submodule.training]
    for submodule in training_modules:
        submodule.training = False
    try:
        yield
    finally:
        for submodule in training_modules:
            submodule.training = True


def _refresh_cached_weights(layer: Any) -> None:
    """Recompute the weight attribute that a hook-based reparametrization caches."""
    for hook in layer._forward_pre_hooks.values():
        if isinstance(hook, WeightNorm):
            setattr(layer, hook.name, hook.compute_weight(layer).detach())
        elif isinstance(hook, BasePruningMethod):
            setattr(layer, hook._tensor_name, hook.apply_mask(layer).detach())
        elif isinstance(hook, SpectralNorm):
            setattr(layer, hook.name, hook.compute_weight(layer, do_power_iteration=False).detach())


def _update_layer_sizes(layer: Any) -> None:
    """Set attributes such as `in_features` from the shapes of the layer's tensors."""
    with _use_eval_parametrizations(layer):  # in training mode, reading a spectral-norm weight runs a power iteration
        weight = getattr(layer, "weight", None)
    shape = (
        weight.shape if isinstance(weight, torch.Tensor) else getattr(getattr(layer, "running_mean", 0), "shape", ())
    )
    if isinstance(layer, nn.RNNBase | nn.RNNCellBase):
        row_count, layer.input_size = next(layer.parameters()).shape
        layer.hidden_size = row_count // _count_gates(layer)
        if isinstance(layer, nn.LSTM) and layer.proj_size:
            layer.proj_size = len(layer.get_parameter("weight_hr_l0"))
    elif not shape:
        return
    elif isinstance(layer, nn.Linear):
        layer.out_features, layer.in_features = shape
    elif isinstance(layer, nn.Bilinear):
        layer.out_features, layer.in1_features, layer.in2_features = shape
    elif isinstance(layer, nn.modules.conv._ConvNd):
        if 1 < layer.groups == layer.in_channels:  # depthwise
            layer.groups = shape[0] if layer.transposed else shape[0] * layer.in_channels // layer.out_channels
        channels = shape[0], shape[1] * layer.groups
        layer.in_channels, layer.out_channels = channels if layer.transposed else channels[::-1]
    elif isinstance(layer, nn.LayerNorm | nn.RMSNorm):
        layer.normalized_shape = tuple(shape)
    elif isinstance(layer, nn.Embedding | nn.EmbeddingBag):
        layer.embedding_dim = shape[1]
    else:  # batch, instance and group norms, PReLU, and the Conv1D of transformers
        for attribute, axis in (("num_features", 0), ("num_channels", 0), ("num_parameters", 0), ("nf", -1), ("nx", 0)):
            if type(getattr(layer, attribute, None)) is int:
                setattr(layer, attribute, shape[axis])


def _count_gates(layer: nn.Module) -> int:
    if isinstance(layer, nn.LSTM | nn.LSTMCell):
        return 4
    return 3 if isinstance(layer, nn.GRU | nn.GRUCell) else 1


def is_user_defined(module: nn.Module) -> bool:
    return not type(module).__module__.startswith("torch.nn.")


def get_size_attributes(module: nn.Module) -> SizeAttributes:
    """Return every public attribute that is an integer or a non-empty tuple of integers."""
    sizes_by_path = {path: _get_own_sizes(submodule) for path, submodule in module.named_modules()}
    return {path: sizes for path, sizes in sizes_by_path.items() if sizes}


def _get_own_sizes(module: nn.Module) -> dict[str, Any]:
    def is_size(value: Any) -> bool:
        if isinstance(value, tuple):
            return bool(value) and all(type(item) is int for item in value)
        return type(value) is int

    return {
        name: value if type(value) is int else tuple(value)
        for name, value in vars(module).items()
        if is_size(value) and name[0] != "_"
    }


def record_sizes_in_state_dict(module: nn.Module) -> None:
    """Make state_dict() store the size attributes of `module` in its metadata, which torch.save keeps."""
    if write_size_metadata not in module._state_dict_hooks.values():
        module.register_state_dict_post_hook(write_size_metadata)


def write_size_metadata(module: nn.Module, state_dict: Any, prefix: str, metadata: dict[str, Any]) -> None:
    """State dict hook that stores the size attributes of `module`. Pickled modules refer to it by this path."""
    metadata[SIZES_METADATA_KEY] = _get_own_sizes(module)


def get_recorded_sizes(state_dict: Any) -> SizeAttributes:
    """Return what `write_size_metadata` stored in `state_dict`, which may come from an untrusted file."""
    metadata = getattr(state_dict, "_metadata", None)
    return {
        str(path): entry[SIZES_METADATA_KEY]
        for path, entry in (metadata.items() if isinstance(metadata, dict) else ())
        if isinstance(entry, dict) and SIZES_METADATA_KEY in entry
    }


def set_size_attributes(module: nn.Module, sizes: SizeAttributes) -> None:
    """Apply `sizes`, which may come from an untrusted file, only to attributes that already hold sizes."""
    for path, current_sizes in get_size_attributes(module).items():
        for name, value in sizes.get(path, {}).items():
            if name in current_sizes:
                setattr(module.get_submodule(path), name, value if isinstance(value, int) else tuple(value))


def is_head_count(attribute: str) -> bool:
    """Return whether the name `attribute` denotes a number of attention heads, rather than a head size."""
    return bool(re.search(r"head|^n?h$", attribute)) and not re.search(r"dim|size|^d_|width", attribute)
