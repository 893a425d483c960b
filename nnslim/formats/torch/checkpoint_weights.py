"""Select the weights to deploy from a training checkpoint: their moving average if it has one."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from torch import nn

from nnslim.errors import NnslimError, format_names
from nnslim.formats.torch.checkpoint_entries import (
    CheckpointEntry,
    StateDict,
    find_copy_prefixes,
    get_parameters,
    is_average_name,
    normalize_keys,
    split_words,
    strip_compiled_prefixes,
    strip_key_prefix,
)
from nnslim.formats.torch.modules import SizeAttributes
from nnslim.utils.progress import log_info


@dataclass(frozen=True, kw_only=True)
class ModuleWeights:
    """The tensors and recorded size attributes of one module, under the module's own names."""

    tensors: StateDict
    sizes: SizeAttributes
    prefix: str  # of its keys in the entry, without the changes of torch.compile


@dataclass(frozen=True)
class _AveragedCopy:
    label: str
    tensors: StateDict  # may lack buffers and frozen parameters


def extract_module_weights(entry: CheckpointEntry, module: nn.Module, path: Path) -> ModuleWeights:
    """Return the trained copy of `module` in `entry`, which may hold it under a prefix, beside other tensors."""
    tensors = normalize_keys(entry.tensors, module)
    prefixes = find_copy_prefixes(tensors, module)
    prefixes = [prefix for prefix in prefixes if not is_average_name(prefix)] or prefixes
    if len(prefixes) > 1 and "" not in prefixes:
        raise NnslimError(f"{path} holds several copies of the model ({format_names(prefixes)}). Save only one.")
    prefix = min(prefixes, default="")
    sizes = {strip_compiled_prefixes(name): attributes for name, attributes in entry.sizes.items()}
    return ModuleWeights(
        tensors=strip_key_prefix(tensors, prefix), sizes=strip_key_prefix(sizes, prefix), prefix=prefix
    )


def check_no_adapter(entries: Iterable[CheckpointEntry], module: nn.Module, path: Path) -> None:
    """Raise if `entries` hold LoRA tensors and `module` has none.

    They are not merged, because a state dict records neither their scale nor whether the base weights include them.
    """
    if any("lora" in split_words(name) for name in module.state_dict()):
        return
    names = [f"{entry.label}.{key}".lstrip(".") for entry in entries for key in entry.tensors]
    if adapter_names := [name for name in names if "lora" in split_words(name)]:
        raise NnslimError(
            f"{path} holds a LoRA adapter ({format_names(adapter_names, 2)}) that {type(module).__name__} does not "
            "have. Merge it before saving, as peft's merge_and_unload() does, or name a function that builds the "
            "model with its adapter."
        )


def stores_average_as_model(content: Any) -> bool:
    """Return whether `content` is from OpenMMLab, which swaps the trained and the averaged weights before it saves."""
    if not isinstance(content, Mapping):
        return False
    return any(
        isinstance(content.get(key), Mapping) and marker in content[key]
        for key, marker in (("ema_state_dict", "steps"), ("meta", "mmcv_version"))
    )


def apply_moving_average(
    weights: ModuleWeights,
    module: nn.Module,
    *,
    model_entry: CheckpointEntry,
    entries: Iterable[CheckpointEntry],
    path: Path,
) -> ModuleWeights:
    """Return `weights`, from `model_entry`, with each tensor replaced by its moving average if `entries` have one."""
    state = module.state_dict(keep_vars=True)
    own_keys = {weights.prefix + name for name in state}
    model_label = f"{model_entry.label}.{weights.prefix}".strip(".") or "the others"
    copies: list[_AveragedCopy] = []
    for entry in entries:
        tensors = normalize_keys(entry.tensors, module)
        prefixes = find_copy_prefixes(tensors, module)
        trained_keys = {
            prefix + name for prefix in prefixes for name in state if not is_average_name(f"{entry.label}.{prefix}")
        }
        excluded_keys = trained_keys | own_keys if entry is model_entry else trained_keys
        tensors = {key: tensor for key, tensor in tensors.items() if key not in excluded_keys}
        averages = {key: tensor for key, tensor in tensors.items() if is_average_name(f"{entry.label}.{key}")}
        if not averages or any(key.endswith("n_averaged") and not tensor.any() for key, tensor in averages.items()):
            continue  # until its first update, an AveragedModel holds the initial weights
        find_copies = _iter_positional_copies if entry.is_list else _iter_named_copies
        entry_copies = list(find_copies(replace(entry, tensors=tensors), module, weights.tensors))
        if not entry_copies and _resembles_weights(averages, weights.tensors):
            raise NnslimError(
                f"{path} holds averaged weights in {entry.label or next(iter(averages))} that cannot be matched to "
                f"those in {model_label}. Copy them into the model, and save its state dict."
            )
        copies += entry_copies
    if not copies:
        return weights
    if len(copies) > 1:
        labels = format_names([model_label, *(copy.label for copy in copies)])
        raise NnslimError(f"{path} holds several moving averages of the model ({labels}). Save only one.")
    log_info(f"Using the averaged weights in {copies[0].label} of {path.name}, in place of {model_label}.")
    averages_by_id = {id(state[name]): tensor for name, tensor in copies[0].tensors.items()}
    averages = {name: averages_by_id[id(tensor)] for name, tensor in state.items() if id(tensor) in averages_by_id}
    return replace(weights, tensors=weights.tensors | averages)  # tied names all get the average


def _iter_positional_copies(entry: CheckpointEntry, module: nn.Module, trained: StateDict) -> Iterator[_AveragedCopy]:
    """Match a list, as torch-ema and diffusers save, to the parameters, the trainable ones or the whole state."""
    parameters = get_parameters(module)
    trainable_names = [name for name, parameter in parameters.items() if parameter.requires_grad]
    shapes = [tensor.shape for tensor in entry.tensors.values()]
    for names in (list(parameters), trainable_names, list(module.state_dict())):
        if shapes == [trained[name].shape if name in trained else None for name in names]:
            yield _AveragedCopy(entry.label, dict(zip(names, entry.tensors.values(), strict=True)))
            return


def _iter_named_copies(entry: CheckpointEntry, module: nn.Module, trained: StateDict) -> Iterator[_AveragedCopy]:
    """Yield the tensors under each key prefix that has every parameter, or else only matrices of `module`.

    Averages that are kept as buffers have no dots in their names, so other spellings are tried if none matches.
    """
    names = [name for name in module.state_dict() if name in trained]
    matrix_keys = [key for key, tensor in entry.tensors.items() if tensor.ndim > 1]
    parameter_names = get_parameters(module).keys()
    for separator in (".", "", "_", "-"):
        names_by_spelling = {name.replace(".", separator): name for name in names}
        copies: dict[str, StateDict] = defaultdict(dict)
        for key, tensor in entry.tensors.items():
            for start in range(len(key)):
                name = names_by_spelling.get(key[start:])
                if name and tensor.shape == trained[name].shape and is_average_name(f"{entry.label}.{key[:start]}"):
                    copies[key[:start]][name] = tensor
        prefixes = [prefix for prefix, tensors in copies.items() if tensors.keys() >= parameter_names] or [
            prefix
            for prefix, tensors in copies.items()
            if re.fullmatch(r"|.*[._]", prefix)
            and 0
            < sum(key.startswith(prefix) for key in matrix_keys)
            == sum(tensor.ndim > 1 for tensor in tensors.values())
        ]
        for prefix in prefixes:
            yield _AveragedCopy(f"{entry.label}.{prefix}".strip("._"), copies[prefix])
        if prefixes:
            return


def _resembles_weights(tensors: StateDict, trained: StateDict) -> bool:
    """Return whether the matrix shapes of one of the two include all those of the other."""
    shapes, trained_shapes = (
        Counter(tensor.shape for tensor in state.values() if tensor.ndim > 1) for state in (tensors, trained)
    )
    return bool(shapes and trained_shapes) and (shapes <= trained_shapes or trained_shapes <= shapes)
