"""The content of the checkpoint that nnslim writes. Subclasses add what another library needs to open it."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import nn

from nnslim.formats.torch.checkpoint_entries import StateDict
from nnslim.formats.torch.module_spec import describe_module
from nnslim.formats.torch.modules import get_size_attributes
from nnslim.formats.torch.program import CallArguments

FORMAT_VERSION = 1
FLOAT_DTYPES = {name: getattr(torch, name) for name in ("float16", "bfloat16", "float32", "float64")}
MAX_ARGUMENTS_LENGTH = 60  # characters of constructor arguments in a usage note


@dataclass(frozen=True, kw_only=True)
class CheckpointLayout:
    """A state dict, and a header that records the layer sizes."""

    storage_dtypes: Mapping[str, torch.dtype] = field(default_factory=dict)  # where narrower than the module's
    prefixes: Sequence[str] = ("",)  # the state dict has each tensor once under each of these
    needs_trust_code: bool = False  # the content may hold objects that restricted unpickling rejects

    def build_content(
        self, module: nn.Module, extra_tensors: StateDict, constructor_kwargs: Mapping[str, Any]
    ) -> dict[str, Any]:
        """Return the object to save for `module`, whose state dict omits `extra_tensors`."""
        tensors = {name: value for name, value in module.state_dict().items() if isinstance(value, torch.Tensor)}
        tensors |= extra_tensors
        narrowed = _narrow_tensors(tensors, self.storage_dtypes)
        header = {
            "version": FORMAT_VERSION,
            "class": type(module).__name__,
            "sizes": get_size_attributes(module),
            "blueprint": describe_module(module),
            "settings": constructor_kwargs,
        }
        if narrowed:
            header["dtypes"] = {name: str(tensors[name].dtype).removeprefix("torch.") for name in narrowed}
        if any(self.prefixes):
            header["prefixes"] = self.prefixes
        tensors |= narrowed
        state_dict = {prefix + name: tensor for prefix in self.prefixes for name, tensor in tensors.items()}
        return {"nnslim": json.dumps(header), "state_dict": state_dict}

    def describe_pruned_module(self, pruned: nn.Module, example: CallArguments) -> "CheckpointLayout":
        """Return this layout with any widths that it stores changed to those of `pruned`."""
        return self

    def get_usage_notes(self, module: nn.Module, path: Path, constructor_kwargs: Mapping[str, Any]) -> list[str]:
        """Return instructions for loading the pruned checkpoint at `path`, whose shapes load_state_dict rejects."""
        arguments = ", ".join(f"{name}={value!r}" for name, value in constructor_kwargs.items())
        if len(arguments) >= MAX_ARGUMENTS_LENGTH:
            arguments = "..."
        options = "" if describe_module(module) else f", into={type(module).__name__}({arguments})"
        if self.needs_trust_code:
            options += ", trust_code=True"
        return [
            f"Load it with nnslim.load({str(path)!r}{options}).",
            f"To serve it without nnslim, prune with -o {path.stem}.pt2 for torch.export.load, or -o {path.stem}.onnx.",
        ]


def find_storage_dtypes(module: nn.Module, stored_tensors: StateDict) -> dict[str, torch.dtype]:
    """Return the dtype of each of `stored_tensors` that has fewer bits than the same tensor of `module`."""
    return {
        name: stored_tensors[name].dtype
        for name, tensor in module.state_dict().items()
        if name in stored_tensors and tensor.is_floating_point() and stored_tensors[name].itemsize < tensor.itemsize
    }


def _narrow_tensors(tensors: StateDict, dtypes: Mapping[str, torch.dtype]) -> StateDict:
    """Return the tensors that `dtypes` names in those dtypes, except any that would overflow. Tied ones stay tied."""
    narrowed = {}
    by_storage: dict[object, torch.Tensor] = {}
    for name, tensor in tensors.items():
        if name in dtypes:
            key = (tensor.data_ptr(), tensor.shape, tensor.stride())
            converted = by_storage.setdefault(key, tensor.to(dtypes[name]))
            if converted.float().isfinite().equal(tensor.isfinite()):
                narrowed[name] = converted
    return narrowed
