"""Load a checkpoint's tensors into a module, which is resized if they are those of a pruned copy of it."""

import re
from pathlib import Path

import torch
from torch import nn

from nnslim.errors import NnslimError, format_names
from nnslim.formats.torch.checkpoint_entries import StateDict, is_average_name, split_words
from nnslim.formats.torch.checkpoint_weights import ModuleWeights
from nnslim.formats.torch.modules import (
    COLUMNS_BUFFER,
    SizeAttributes,
    get_size_attributes,
    get_tensor,
    is_head_count,
    is_user_defined,
    record_sizes_in_state_dict,
    replace_tensors,
    set_size_attributes,
)
from nnslim.utils.progress import log_info

# Tensors that leave a model's outputs unchanged. First, the state of a loss or a metric, and the constants that other
# releases of a class derive from its configuration. Then scalars: a profiler's counts, and training progress.
_AUXILIARY_KEY = re.compile(
    r"(\w+_)?(loss|criterion|metric|accuracy|acc)(s|es)?(_\w+)?\..*|(class|pos|loss)_weights?"
    r"|(.*\.)?(position_ids|inv_freq|masked_bias|(attn|causal)_mask|relative_position_index)"
)
_COUNTER_WORDS = {"ops", "params", "flops", "macs", "madds", "calls", "count", "counter", "seen", "tracked", "averaged"}
_COUNTER_WORDS |= {"step", "steps", "epoch", "epochs", "iter", "iteration", "updates", "best", "loss", "lr"}
_QUERY_WEIGHT = re.compile(r"(\w+\.)?(\w+_|w)?(q|query|qkv|c_attn|in_proj)(_\w+)?[._]weight", re.IGNORECASE)
_KEY_WEIGHT = re.compile(r"(\w+\.)?(\w+_|w)?(k|key|kv|qkv)(_\w+)?[._]weight", re.IGNORECASE)


def load_weights(
    module: nn.Module, weights: ModuleWeights, *, path: Path, is_nnslim_file: bool, assumes_pruned: bool
) -> None:
    """Load `weights` into `module`. A file from another source takes the module's dtypes, as in load_state_dict.

    Smaller tensors resize the module. Without `assumes_pruned` they may instead come from other constructor
    arguments, so they are rejected where the class stores the old size and the file does not record the new one.
    """
    expected = module.state_dict(keep_vars=True)
    tensors = _drop_auxiliary_tensors(weights.tensors, module, path)
    common_keys = [key for key in tensors if key in expected]
    resized_keys = [key for key in common_keys if tensors[key].shape != expected[key].shape]
    accepts_resizing = assumes_pruned or bool(weights.sizes) or not _stores_old_size(module, tensors, resized_keys)
    loaded_ids = {id(expected[key]) for key in common_keys}
    keys_by_problem = {
        "lacks": [
            key for key, value in expected.items() if id(value) not in loaded_ids and "num_batches_tracked" not in key
        ],
        "also has": [key for key in tensors if get_tensor(module, key) is None and not key.endswith(COLUMNS_BUFFER)],
        "has an integer dtype for": [
            key for key in common_keys if expected[key].is_floating_point() > tensors[key].is_floating_point()
        ],
        "has another shape for": [
            key
            for key in resized_keys
            if not is_nnslim_file and not (accepts_resizing and _is_pruned_shape(module, key, tensors[key].shape))
        ],
    }
    for problem, keys in keys_by_problem.items():
        if keys:
            raise NnslimError(
                f"{path} does not fit {type(module).__name__}: it {problem} {format_names(keys, 3)}. "
                "Name the class that was trained, or a function that builds it with the right sizes."
            )
    if not is_nnslim_file:
        tensors |= {
            key: tensors[key].to(expected[key].dtype) for key in common_keys if tensors[key].is_floating_point()
        }
    head_counts = _infer_head_counts(module, tensors)
    for key in tensors.keys() - expected.keys():
        _make_persistent(module, key, tensors[key])
    replace_tensors(module, tensors)
    _apply_sizes(module, weights.sizes or head_counts, ambiguous_paths=set(head_counts))


def _drop_auxiliary_tensors(tensors: StateDict, module: nn.Module, path: Path) -> StateDict:
    """Return `tensors` without the moving averages and the auxiliary tensors that `module` does not have."""
    extra_keys = [key for key in tensors if get_tensor(module, key) is None]
    auxiliary_keys = [key for key in extra_keys if _is_auxiliary(key, tensors[key])]
    if auxiliary_keys:
        log_info(f"Ignoring {format_names(auxiliary_keys, 3)} in {path.name}: not part of {type(module).__name__}.")
    dropped_keys = {*auxiliary_keys, *(key for key in extra_keys if is_average_name(key.partition(".")[0]))}
    return {key: tensor for key, tensor in tensors.items() if key not in dropped_keys}


def _is_auxiliary(key: str, tensor: torch.Tensor) -> bool:
    is_counter = tensor.numel() == 1 and not _COUNTER_WORDS.isdisjoint(split_words(key.rpartition(".")[2]))
    return is_counter or bool(_AUXILIARY_KEY.fullmatch(key))


def _is_pruned_shape(module: nn.Module, key: str, shape: torch.Size) -> bool:
    """Return whether pruning can give the tensor `key` this `shape`. It changes no kernel size and no vocabulary."""
    original = get_tensor(module, key)
    owner = module.get_submodule(key.rpartition(".")[0])
    if original is None or original.ndim != len(shape):
        return False
    if isinstance(owner, nn.modules.conv._ConvNd) and shape[2:] != original.shape[2:]:
        return False
    if isinstance(owner, nn.Embedding | nn.EmbeddingBag) and shape[0] != len(original):
        return False
    return all(0 < size <= original_size for size, original_size in zip(shape, original.shape, strict=True))


def _list_ancestor_paths(key: str) -> list[str]:
    components = key.split(".")
    return [".".join(components[:depth]) for depth in range(len(components))]


def _stores_old_size(module: nn.Module, tensors: StateDict, resized_keys: list[str]) -> bool:
    """Return whether a user's class around a resized tensor stores a head count, or a size that has changed."""
    sizes = get_size_attributes(module)
    expected = module.state_dict()
    for key in resized_keys:
        old_sizes = set(expected[key].shape) - set(tensors[key].shape)
        for path in _list_ancestor_paths(key):
            attributes = sizes.get(path, {}) if is_user_defined(module.get_submodule(path)) else {}
            if any(is_head_count(name) or value in old_sizes for name, value in attributes.items()):
                return True
    return False


def _infer_head_counts(module: nn.Module, tensors: StateDict) -> SizeAttributes:
    """Scale each head count by the fraction of its query or key projection that `tensors` keep."""
    head_counts: SizeAttributes = {}
    for path, attributes in get_size_attributes(module).items():
        for name, count in attributes.items():
            if is_head_count(name) and isinstance(count, int):
                pattern = _KEY_WEIGHT if re.search(r"kv|key", name) else _QUERY_WEIGHT
                old_size, new_size = _measure_projection(module, tensors, path=path, pattern=pattern)
                if new_size < old_size and count * new_size % old_size == 0:
                    head_counts.setdefault(path, {})[name] = count * new_size // old_size
    return head_counts


def _measure_projection(
    module: nn.Module, tensors: StateDict, *, path: str, pattern: re.Pattern[str]
) -> tuple[int, int]:
    """Return the old and new output size of the first weight below `path` that matches `pattern`, or (1, 1)."""
    submodule = module.get_submodule(path)
    for name, parameter in submodule.named_parameters():
        tensor = tensors.get(f"{path}.{name}".lstrip("."))
        if tensor is not None and pattern.fullmatch(name):
            is_transposed = hasattr(submodule.get_submodule(name.rpartition(".")[0]), "nf")  # transformers' Conv1D
            axis = -1 if is_transposed else 0
            return parameter.shape[axis], tensor.shape[axis]
    return 1, 1


def _make_persistent(module: nn.Module, key: str, tensor: torch.Tensor) -> None:
    """Add the tensor `key` to the state dict of `module` if the constructor gives it another value than `tensor`."""
    original = get_tensor(module, key)
    path, _, attribute = key.rpartition(".")
    if original is None or torch.equal(original, tensor.to(original.device, original.dtype)):
        return
    owner = module.get_submodule(path)
    if attribute in owner._buffers or vars(owner).pop(attribute, None) is not None:
        owner.register_buffer(attribute, original)


def _apply_sizes(module: nn.Module, sizes: SizeAttributes, ambiguous_paths: set[str]) -> None:
    """Set `sizes`, and make state_dict() record those that the tensors' shapes do not determine."""
    derived_sizes = get_size_attributes(module)
    set_size_attributes(module, sizes)
    for path, attributes in get_size_attributes(module).items():
        if path in ambiguous_paths or attributes != derived_sizes.get(path):
            record_sizes_in_state_dict(module.get_submodule(path))
