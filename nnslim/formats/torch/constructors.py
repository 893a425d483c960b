"""Build a module from the constructor arguments in a checkpoint, and find those that give a pruned module's widths."""

import argparse
import inspect
import itertools
import math
from collections.abc import Iterator, Mapping
from typing import Any

from torch import nn
from torch.utils import _pytree as pytree

from nnslim.errors import NnslimError, UsageError, format_names
from nnslim.formats.torch.dynamic_shapes import has_same_outputs
from nnslim.formats.torch.log_suppression import suppress_library_output
from nnslim.formats.torch.modules import copy_module
from nnslim.formats.torch.program import CallArguments
from nnslim.utils.hooks import wrap_user_errors

HYPERPARAMETER_KEYS = ("hyper_parameters", "hparams", "model_args", "model_kwargs", "config", "args")
MAX_CONSTRUCTOR_TRIALS = 32
EQUIVALENCE_TOLERANCE = 1e-5  # relative error
WIDTH_FACTORS = (1, 2, 3, 4)  # an axis may span several gates, directions or projections of one width


def find_hyperparameters(content: Any) -> dict[str, Any]:
    """Return the JSON-serializable values of the first mapping under one of HYPERPARAMETER_KEYS."""
    if not isinstance(content, Mapping):
        return {}
    for key in HYPERPARAMETER_KEYS:
        entry = content.get(key)
        if isinstance(entry, argparse.Namespace):
            entry = vars(entry)
        if isinstance(entry, Mapping):
            return {name: value for name, value in entry.items() if isinstance(name, str) and _is_serializable(value)}
    return {}


def _is_serializable(value: Any) -> bool:
    if isinstance(value, list | tuple | dict):
        return all(map(_is_serializable, value.items() if isinstance(value, dict) else value))
    return value is None or isinstance(value, int | float | str)


def instantiate_module(factory: Any, hyperparameters: dict[str, Any]) -> tuple[nn.Module, dict[str, Any]]:
    """Call `factory` with the `hyperparameters` that it accepts, and return the module and those arguments."""
    if isinstance(factory, nn.Module):
        return copy_module(factory), {}
    factory_name = getattr(factory, "__name__", "--arch")
    with wrap_user_errors(f"Building {factory_name}"):
        parameters = inspect.signature(factory).parameters
        accepts_any_keyword = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
        kwargs = {name: value for name, value in hyperparameters.items() if accepts_any_keyword or name in parameters}
        missing_names = [
            name
            for name, parameter in parameters.items()
            if parameter.kind not in (parameter.VAR_KEYWORD, parameter.VAR_POSITIONAL)
            and parameter.default is parameter.empty
            and name not in kwargs
        ]
        if missing_names:
            raise UsageError(
                f"{factory_name} needs {format_names(missing_names)}, which the checkpoint does not hold. "
                "Point --arch at a function with no arguments that builds the model."
            )
        module = factory(**kwargs)
    if not isinstance(module, nn.Module):
        raise UsageError(f"{factory_name} returned a {type(module).__name__}, not a torch.nn.Module. Check --arch.")
    return module, kwargs


def find_pruned_arguments(
    factory: Any, kwargs: dict[str, Any], *, pruned: nn.Module, example: CallArguments
) -> dict[str, Any] | None:
    """Return `kwargs` changed so that `factory` builds a module with the shapes of `pruned`, or None.

    Each integer that matches a pruned axis is changed in turn, and kept if more axes get their pruned size. The
    module that is built must then compute the outputs of `pruned` on `example`.
    """
    pruned_state = pruned.state_dict()
    leaves, structure = pytree.tree_flatten(kwargs)

    def build_module(new_leaves: list[Any]) -> nn.Module | None:
        try:
            with suppress_library_output():
                return instantiate_module(factory, pytree.tree_unflatten(new_leaves, structure))[0]
        except NnslimError:
            return None

    def count_differences(module: nn.Module | None) -> float:
        if module is None or module.state_dict().keys() != pruned_state.keys():
            return math.inf
        return len(list(_iter_size_changes(module, pruned)))

    original = build_module(leaves)
    if original is None:
        return None
    size_changes = dict.fromkeys(_iter_size_changes(original, pruned))
    trials = dict.fromkeys(
        (index, new_size // factor)
        for factor in WIDTH_FACTORS
        for index, leaf in enumerate(leaves)
        for old_size, new_size in size_changes
        if type(leaf) is int and old_size == factor * leaf and new_size % factor == 0
    )
    difference_count = count_differences(original)
    for index, width in itertools.islice(trials, MAX_CONSTRUCTOR_TRIALS):
        trial_leaves = [*leaves[:index], width, *leaves[index + 1 :]]
        module = build_module(trial_leaves)
        if (trial_count := count_differences(module)) < difference_count:
            leaves, difference_count = trial_leaves, trial_count
        if module is not None and not trial_count:
            module.load_state_dict(pruned_state)
            is_equivalent = has_same_outputs(pruned, module.eval(), example, tolerance=EQUIVALENCE_TOLERANCE)
            return pytree.tree_unflatten(leaves, structure) if is_equivalent else None
    return None


def _iter_size_changes(module: nn.Module, pruned: nn.Module) -> Iterator[tuple[int, int]]:
    """Yield (size in `module`, size in `pruned`) for each axis of each common tensor where the two differ."""
    pruned_state = pruned.state_dict()
    for name, tensor in module.state_dict().items():
        sizes = zip(tensor.shape, pruned_state.get(name, tensor).shape, strict=False)
        yield from ((size, pruned_size) for size, pruned_size in sizes if size != pruned_size)
