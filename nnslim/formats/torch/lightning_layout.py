"""Write a pruned checkpoint that Lightning opens as one saved with `weights_only=True`."""

import pathlib
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from torch import nn
from torch.utils import _pytree as pytree

from nnslim.formats.torch.checkpoint_entries import (
    StateDict,
    find_copy_prefixes,
    find_entries,
    is_average_name,
    strip_compiled_prefixes,
)
from nnslim.formats.torch.checkpoint_layout import CheckpointLayout, find_storage_dtypes
from nnslim.formats.torch.checkpoint_weights import ModuleWeights
from nnslim.formats.torch.constructors import find_hyperparameters, find_pruned_arguments
from nnslim.formats.torch.program import CallArguments

VERSION_KEY = "pytorch-lightning_version"
HYPERPARAMETERS_KEY = "hyper_parameters"
# The weights, and the state of a run that cannot be resumed with other shapes.
DROPPED_KEYS = {"nnslim", "state_dict", "current_model_state", "averaging_state"}
DROPPED_KEYS |= {"optimizer_states", "lr_schedulers", "callbacks", "loops"}


def is_lightning_checkpoint(content: Any) -> bool:
    return isinstance(content, Mapping) and VERSION_KEY in content and isinstance(content.get("state_dict"), Mapping)


@dataclass(frozen=True, kw_only=True)
class LightningLayout(CheckpointLayout):
    """Keeps the source's version, hyperparameters and custom entries, and the LightningModule's key names."""

    entries: Mapping[str, Any]
    outer_tensors: StateDict = field(default_factory=dict)  # those of the LightningModule around the pruned module
    factory: Any = None  # builds the pruned module's class from the hyperparameters

    @classmethod
    def from_checkpoint(
        cls,
        content: Mapping[str, Any],
        module: nn.Module,
        *,
        weights: ModuleWeights,
        factory: Any,
        needs_trust_code: bool,
    ) -> "LightningLayout":
        """Return the layout of `content`, whose state dict holds the `weights` of `module`."""
        state_dict = content["state_dict"]
        prefixes = [
            prefix
            for prefix in find_copy_prefixes(state_dict, module)
            if strip_compiled_prefixes(prefix) == weights.prefix or is_average_name(prefix)
        ]
        prefixes = sorted(prefixes, key=is_average_name) or [weights.prefix]
        outer_tensors = {
            key: tensor
            for key, tensor in state_dict.items()
            if not key.startswith(tuple(prefixes)) and (tensor.ndim == 0 or not is_average_name(key))
        }
        entries = {
            key: pytree.tree_map_only(pathlib.PurePath, pathlib.Path, value)  # unpickling made the paths pure
            for key, value in content.items()
            if key not in DROPPED_KEYS and not (is_average_name(str(key)) and find_entries(value))
        }
        return cls(
            storage_dtypes=find_storage_dtypes(module, weights.tensors),
            prefixes=prefixes,
            needs_trust_code=needs_trust_code,
            entries=entries,
            outer_tensors=outer_tensors,
            factory=factory,
        )

    def build_content(
        self, module: nn.Module, extra_tensors: StateDict, constructor_kwargs: Mapping[str, Any]
    ) -> dict[str, Any]:
        content = super().build_content(module, extra_tensors, constructor_kwargs)
        return {**self.entries, **content, "state_dict": self.outer_tensors | content["state_dict"]}

    def describe_pruned_module(self, pruned: nn.Module, example: CallArguments) -> "LightningLayout":
        """Store the pruned widths in the hyperparameters, if those can express them, for load_from_checkpoint."""
        if self.factory is None or not isinstance(self.entries.get(HYPERPARAMETERS_KEY), dict):
            return self
        kwargs = find_pruned_arguments(self.factory, find_hyperparameters(self.entries), pruned=pruned, example=example)
        hyperparameters = self.entries[HYPERPARAMETERS_KEY] | (kwargs or {})
        return replace(self, entries={**self.entries, HYPERPARAMETERS_KEY: hyperparameters})
