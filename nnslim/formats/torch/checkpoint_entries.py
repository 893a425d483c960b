"""Find the sets of tensors in a checkpoint's content, and the copies of a module's weights in each."""

import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import nn

from nnslim.errors import NnslimError, format_names
from nnslim.formats.torch.modules import SizeAttributes, get_recorded_sizes, get_size_attributes

WEIGHT_KEYS = ("state_dict", "model_state_dict", "model_state", "model", "net", "network", "module", "weights")
COMPILED_PREFIX = "_orig_mod."  # torch.compile adds it to the keys of the module that it wraps
MAX_ENTRY_DEPTH = 4
StateDict = dict[str, torch.Tensor]


@dataclass(frozen=True, eq=False, kw_only=True)
class CheckpointEntry:
    """A module, a mapping of tensors or a list of tensors in a checkpoint."""

    keys: tuple[str, ...]  # those that lead to it from the top level
    tensors: StateDict  # a list's keys are its indices
    sizes: SizeAttributes = field(default_factory=dict)  # the size attributes that it records
    module: nn.Module | None = None
    is_list: bool = False
    is_state_dict: bool = False  # it holds nothing but weights by name

    @property
    def label(self) -> str:
        return ".".join(self.keys)


def find_entries(content: Any) -> list[CheckpointEntry]:
    """Return the entries of `content`, except for the per-parameter state of optimizers."""
    visited_ids: set[int] = set()

    def iter_entries(item: Any, keys: tuple[str, ...]) -> Iterator[CheckpointEntry]:
        if not isinstance(item, nn.Module | Mapping | list | tuple) or id(item) in visited_ids:
            return
        visited_ids.add(id(item))
        if isinstance(item, nn.Module):
            tensors = _filter_tensors(item.state_dict().items())
            sizes = get_size_attributes(item)
            yield CheckpointEntry(keys=keys, tensors=tensors, sizes=sizes, module=item, is_state_dict=True)
            return
        is_mapping = isinstance(item, Mapping)
        children = list(item.items() if isinstance(item, Mapping) else enumerate(item))
        if tensors := _filter_tensors(children):
            yield CheckpointEntry(
                keys=keys,
                tensors=tensors,
                sizes=get_recorded_sizes(item),
                is_list=not is_mapping,
                is_state_dict=len(tensors) == len(children) and all(isinstance(key, str) for key, _ in children),
            )
        for key, child in children if len(keys) < MAX_ENTRY_DEPTH else ():
            if not (key == "state" and "param_groups" in item):
                yield from iter_entries(child, (*keys, str(key)))

    return list(iter_entries(content, ()))


def _filter_tensors(items: Iterable[tuple[Any, Any]]) -> StateDict:
    return {str(key): value for key, value in items if isinstance(value, torch.Tensor)}


def split_words(name: str) -> set[str]:
    """Return the lowercase words of a key in snake case, camel case or dotted form."""
    return {word.lower() for word in re.findall(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+", name)}


def is_average_name(name: str) -> bool:
    """Return whether the key `name` denotes a moving average of weights, and not the trained copy kept beside one."""
    words = split_words(name)
    is_average = words & {"ema", "swa", "averaged", "shadow"} or words >= {"moving", "average"}
    is_average = is_average or ("avg" in words and words & {"model", "net", "dict", "weights", "params"})
    return bool(is_average) and not words & {"online", "collected", "backup", "raw", "non", "no", "without"}


def find_model_entries(entries: list[CheckpointEntry], path: Path) -> list[CheckpointEntry]:
    """Return the entries that may be the model: the one under a key in WEIGHT_KEYS, else all at the top level.

    A moving average is returned only if the checkpoint has no other weights.
    """
    state_dicts = [entry for entry in entries if entry.is_state_dict]
    trained = {entry.label: entry for entry in state_dicts if len(entry.keys) < 2 and not is_average_name(entry.label)}
    candidates = [trained[key] for key in WEIGHT_KEYS if key in trained][:1] or list(trained.values())
    candidates = candidates or [entry for entry in state_dicts if is_average_name(entry.label)]
    if not candidates:
        raise NnslimError(
            f"{path} holds no module and no state dict. Save one model with torch.save(model.state_dict(), path)."
        )
    return candidates


def select_model_entry(candidates: list[CheckpointEntry], module: nn.Module | None, path: Path) -> CheckpointEntry:
    """Return the only one of `candidates`, or the only one with the parameter names and shapes of `module`."""

    def fits_module(entry: CheckpointEntry) -> bool:
        assert module is not None
        tensors = normalize_keys(entry.tensors, module)
        return any(
            all(tensors[prefix + name].shape == parameter.shape for name, parameter in get_parameters(module).items())
            for prefix in find_copy_prefixes(tensors, module)
        )

    fitting = candidates if len(candidates) == 1 or module is None else list(filter(fits_module, candidates))
    if len(fitting) != 1:
        labels = format_names([entry.label for entry in candidates])
        raise NnslimError(
            f"{path} holds several sets of weights ({labels}). "
            "Save one model with torch.save(model.state_dict(), path)."
        )
    return fitting[0]


def strip_compiled_prefixes(name: str) -> str:
    """Return the dotted path `name` as it would be without torch.compile."""
    return f"{name}.".replace(COMPILED_PREFIX, "").removesuffix(".")


def get_parameters(module: nn.Module) -> dict[str, nn.Parameter]:
    return dict(module.named_parameters())


def normalize_keys(tensors: StateDict, module: nn.Module) -> StateDict:
    """Return `tensors` without the key changes of torch.compile and torch.nn.utils.prune that `module` lacks.

    torch.nn.utils.prune stores a weight as NAME_orig and NAME_mask, which a newly constructed module does not have.
    """
    module_keys = tuple(f".{name}" for name in module.state_dict())
    is_compiled = any(COMPILED_PREFIX in key for key in module_keys)
    tensors = {key if is_compiled else strip_compiled_prefixes(key): tensor for key, tensor in tensors.items()}
    for key in [key for key in tensors if key.endswith("_orig") and not f".{key}".endswith(module_keys)]:
        name = key.removesuffix("_orig")
        mask = tensors.get(f"{name}_mask")
        if mask is not None and mask.shape == tensors[key].shape:
            tensors[name] = tensors.pop(key) * tensors.pop(f"{name}_mask")
    return tensors


def find_copy_prefixes(tensors: StateDict, module: nn.Module) -> list[str]:
    """Return each prefix, such as that of DataParallel or Lightning, under which `tensors` has every parameter."""
    names = list(get_parameters(module))
    if not names:
        return []
    prefixes = [key.removesuffix(names[0]) for key in tensors if f".{key}".endswith(f".{names[0]}")]
    return [prefix for prefix in prefixes if all(prefix + name in tensors for name in names)]


def strip_key_prefix(items: Mapping[str, Any], prefix: str) -> dict[str, Any]:
    """Return the items whose dotted path is at or below `prefix`, by their paths relative to it."""
    return {key[len(prefix) :]: value for key, value in items.items() if f"{key}.".startswith(prefix)}
