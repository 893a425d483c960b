"""Probe a transformers config: change a key, build the model on the meta device, and compare parameter shapes."""

import copy
import inspect
from collections.abc import Collection, Iterator, Mapping
from functools import cached_property
from typing import Any

import torch
from torch import nn

from nnslim.formats.torch.log_suppression import suppress_library_output

ConfigKey = tuple[str | int, ...]  # a path through nested configs and lists
ConfigChanges = dict[ConfigKey, Any]
ParameterShapes = dict[str, torch.Size]
MAX_CONTAINER_LENGTH = 256  # containers of this length or more, such as label maps, are not traversed


def iter_config_entries(tree: Any, prefix: ConfigKey = ()) -> Iterator[tuple[ConfigKey, Any]]:
    """Yield the key and value of every entry in the config dict `tree`, including nested containers."""
    for key, value in tree.items() if isinstance(tree, dict) else enumerate(tree):
        yield (*prefix, key), value
        if isinstance(value, dict | list | tuple) and len(value) < MAX_CONTAINER_LENGTH:
            yield from iter_config_entries(value, (*prefix, key))


def patch_config(tree: Any, changes: Mapping[ConfigKey, Any]) -> Any:
    """Return a deep copy of the config dict `tree` with `changes` applied."""
    tree = copy.deepcopy(tree)
    for key, value in changes.items():
        tree = _replace_entry(tree, key, value)
    return tree


def _replace_entry(tree: Any, key: ConfigKey, value: Any) -> Any:
    if not key:
        return value
    if isinstance(tree, list | tuple):
        return [_replace_entry(item, key[1:], value) if index == key[0] else item for index, item in enumerate(tree)]
    tree = tree or {}
    return tree | {key[0]: _replace_entry(tree.get(key[0]), key[1:], value)}


def get_parameter_shapes(module: nn.Module) -> ParameterShapes:
    """Return the shape of every parameter, with tied parameters listed under each name."""
    return {name: parameter.shape for name, parameter in module.named_parameters(remove_duplicate=False)}


def _list_enabled_flags(model_class: Any) -> list[str]:
    """Return the names of the constructor's parameters that default to True."""
    parameters = inspect.signature(model_class.__init__).parameters
    return [name for name, parameter in parameters.items() if parameter.default is True]


def find_disabling_kwargs(model_class: Any, config: Any, absent_names: Collection[str]) -> dict[str, bool]:
    """Return constructor arguments, such as add_pooling_layer=False, that omit only parameters in `absent_names`."""

    def get_parameter_names(**kwargs: bool) -> set[str]:
        with torch.device("meta"):
            return set(get_parameter_shapes(model_class(copy.deepcopy(config), **kwargs)))

    flags = _list_enabled_flags(model_class)
    all_names = get_parameter_names() if flags and absent_names else set()
    if not all_names:
        return {}
    disabling_kwargs = {}
    for flag in flags:
        omitted_names = all_names - get_parameter_names(**{flag: False})
        if omitted_names and omitted_names <= set(absent_names):
            disabling_kwargs[flag] = False
    return disabling_kwargs


class ConfigProber:
    """Builds variants of `model` from changed copies of `config`, without allocating weights."""

    def __init__(self, model: Any, config: Any) -> None:
        self.shapes = get_parameter_shapes(model)
        self.config_values: dict[str, Any] = config.to_dict()
        self._model_class = type(model)
        self._config = config
        self._shape_cache: dict[str, ParameterShapes | None] = {}

    def build_config(self, changes: ConfigChanges) -> Any:
        """Return a new config object with `changes` applied."""
        with suppress_library_output():
            return type(self._config).from_dict(patch_config(self.config_values, changes))

    @cached_property
    def _constructor_kwargs(self) -> dict[str, bool]:
        """The constructor arguments that omit the optional submodules that the original model lacks."""
        if not _list_enabled_flags(self._model_class):
            return {}
        with torch.device("meta"):
            default_shapes = get_parameter_shapes(self._model_class(self.build_config({})))
        return find_disabling_kwargs(self._model_class, self._config, default_shapes.keys() - self.shapes.keys())

    def build_meta_model(self, changes: ConfigChanges) -> nn.Module | None:
        """Return the model for `changes` on the meta device, or None if it rejects that config."""
        try:
            with suppress_library_output():
                config = self.build_config(changes)
                kwargs = self._constructor_kwargs
                with torch.device("meta"):
                    return self._model_class(config, **kwargs)
        except Exception:  # architectures raise different exceptions for an invalid config
            return None

    def probe_shapes(self, changes: ConfigChanges) -> ParameterShapes | None:
        """Return the parameter shapes for `changes`, or None if the model rejects that config."""
        cache_key = repr(changes)
        if cache_key not in self._shape_cache:
            model = self.build_meta_model(changes)
            self._shape_cache[cache_key] = None if model is None else get_parameter_shapes(model)
        return self._shape_cache[cache_key]
