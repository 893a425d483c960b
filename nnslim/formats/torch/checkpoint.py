"""Load third-party PyTorch checkpoints, and save and load nnslim's versioned checkpoint format."""

import io
import json
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import safetensors
import safetensors.torch
import torch
from torch import nn
from torch.nn.modules.module import register_module_parameter_registration_hook

from nnslim.errors import NnslimError, UsageError, summarize_error
from nnslim.formats.torch.checkpoint_entries import (
    CheckpointEntry,
    StateDict,
    find_entries,
    find_model_entries,
    select_model_entry,
    strip_key_prefix,
)
from nnslim.formats.torch.checkpoint_layout import FLOAT_DTYPES, FORMAT_VERSION, CheckpointLayout, find_storage_dtypes
from nnslim.formats.torch.checkpoint_weights import (
    apply_moving_average,
    check_no_adapter,
    extract_module_weights,
    stores_average_as_model,
)
from nnslim.formats.torch.constructors import find_hyperparameters, instantiate_module
from nnslim.formats.torch.lightning_layout import LightningLayout, is_lightning_checkpoint
from nnslim.formats.torch.module_spec import build_module
from nnslim.formats.torch.modules import SizeAttributes
from nnslim.formats.torch.resizing import load_weights
from nnslim.formats.torch.ultralytics_layout import UltralyticsLayout, is_ultralytics_model, prepare_loaded_model
from nnslim.formats.torch.unpickling import unpickle_checkpoint
from nnslim.utils.gc import defer_garbage_collection
from nnslim.utils.hooks import load_hook
from nnslim.utils.limits import check_tensor_size
from nnslim.utils.tensors import lock_and_seed_torch

Architecture = str | Callable[..., nn.Module]


def save_checkpoint(
    module: nn.Module,
    path: Path,
    *,
    extra_tensors: StateDict,
    constructor_kwargs: Mapping[str, Any],
    layout: CheckpointLayout | None = None,
) -> None:
    """Write the state dict of `module`, plus `extra_tensors`, in `layout`. A safetensors file holds only tensors."""
    layout = layout or CheckpointLayout()
    if path.suffix.lower() == ".safetensors":
        layout = CheckpointLayout(storage_dtypes=layout.storage_dtypes)
        content = layout.build_content(module, extra_tensors, constructor_kwargs)
        copies = {
            name: tensor.clone(memory_format=torch.contiguous_format) for name, tensor in content["state_dict"].items()
        }
        path.write_bytes(safetensors.torch.save(copies, {"nnslim": content["nnslim"], "format": "pt"}))
    else:
        with ArchiveFile(path) as file:
            torch.save(layout.build_content(module, extra_tensors, constructor_kwargs), file)


def count_checkpoint_bytes(module: nn.Module, source: "CheckpointSource") -> int:
    """Return the size that `module` would have if it were saved like its pruned copies."""

    class ByteCounter(io.RawIOBase):
        byte_count = 0

        def write(self, data: Any) -> int:
            self.byte_count += len(data)
            return len(data)

    counter: Any = ByteCounter()
    torch.save(source.layout.build_content(module, {}, source.constructor_kwargs), counter)
    return counter.byte_count


class ArchiveFile(io.BufferedWriter):
    """A file that raises a write error only on exit. PyTorch's archive writer would hide it or abort the process."""

    def __init__(self, path: Path) -> None:
        super().__init__(io.FileIO(path, "w"))
        self._write_error: OSError | None = None

    def write(self, data: Any) -> int:
        try:
            return super().write(data)
        except OSError as error:
            self._write_error = error
            return len(data)

    def __exit__(self, *exc_info: Any) -> None:
        self.close()
        if self._write_error:
            raise self._write_error


@dataclass(frozen=True, kw_only=True)
class CheckpointSource:
    """What a checkpoint says about its module besides the weights."""

    constructor_kwargs: dict[str, Any] = field(default_factory=dict)
    layout: CheckpointLayout = field(default_factory=CheckpointLayout)
    has_training_state: bool = False  # the file may hold more than one copy of the weights, or an optimizer's state


@defer_garbage_collection()
def load_checkpoint(
    path: Path, arch: Architecture | None = None, into: nn.Module | None = None, trust_code: bool = False
) -> tuple[nn.Module, CheckpointSource]:
    """Return the module stored at `path`, and what is needed to save a pruned copy in the same way.

    The weights are loaded into `into` if given, else into the pickled module, else into a module built by `arch`,
    else into one built from the spec in the header. `trust_code` allows unrestricted unpickling.
    """
    factory = load_hook(arch) if isinstance(arch, str) else arch
    content = _read_content(path, _find_user_classes(factory or (into and type(into))), trust_code)
    entries = find_entries(content)
    for entry in entries:
        for name, tensor in entry.tensors.items():
            _check_expanded_size(tensor, name, path)
    candidates = find_model_entries(entries, path)
    header = _find_header(content, path)
    constructor_kwargs = header["settings"] if header else find_hyperparameters(content)
    module = into
    is_pickled = into is None and all(entry.module is not None for entry in candidates)
    if is_pickled:
        module, constructor_kwargs = select_model_entry(candidates, None, path).module, {}
    elif into is None and factory is not None:
        module, constructor_kwargs = _build_from_factory(factory, constructor_kwargs, path)
    model_entry = select_model_entry(candidates, module, path)
    if header:
        model_entry = _apply_header(model_entry, header, path)
    if module is None:
        module = _build_from_header(header, model_entry, path)

    check_no_adapter(entries, module, path)
    weights = trained_weights = extract_module_weights(model_entry, module, path)
    if not header and not stores_average_as_model(content):
        weights = apply_moving_average(weights, module, model_entry=model_entry, entries=entries, path=path)
    if not is_pickled or weights is not trained_weights:
        with _report_corruption(path):
            load_weights(module, weights, path=path, is_nnslim_file=bool(header), assumes_pruned=into is not None)
    stored_weights = extract_module_weights(candidates[0], module, path) if header else weights
    layout: CheckpointLayout
    if is_pickled and is_ultralytics_model(module):
        layout = UltralyticsLayout.from_checkpoint(content)
        prepare_loaded_model(module, layout)
    elif is_lightning_checkpoint(content):
        layout = LightningLayout.from_checkpoint(
            content, module, weights=stored_weights, factory=factory, needs_trust_code=trust_code
        )
    else:
        layout = CheckpointLayout(storage_dtypes=find_storage_dtypes(module, stored_weights.tensors))
    is_bare_model = not model_entry.keys and len(model_entry.tensors) <= len(module.state_dict())
    return module, CheckpointSource(
        constructor_kwargs=constructor_kwargs,
        layout=layout,
        has_training_state=not header and not is_bare_model,
    )


def _build_from_factory(factory: Any, hyperparameters: dict[str, Any], path: Path) -> tuple[nn.Module, dict[str, Any]]:
    def check_parameter(module: nn.Module, name: str, parameter: nn.Parameter) -> None:
        check_tensor_size(parameter.shape, name, path)

    with lock_and_seed_torch(), register_module_parameter_registration_hook(check_parameter):
        return instantiate_module(factory, hyperparameters)


def _build_from_header(header: Mapping[str, Any] | None, entry: CheckpointEntry, path: Path) -> nn.Module:
    if not header or not header["blueprint"]:
        class_name = header["class"] if header else "MyModel"
        raise UsageError(
            f"{path} holds weights but not the model's code. Name its class, as in --arch model.py:{class_name} "
            f"(in Python: nnslim.load(path, into={class_name}()))."
        )
    with _report_corruption(path):
        return build_module(header["blueprint"], strip_key_prefix(entry.tensors, header["prefixes"][0])).eval()


def _apply_header(entry: CheckpointEntry, header: Mapping[str, Any], path: Path) -> CheckpointEntry:
    """Return `entry` with the sizes in `header`, and with its tensors in the dtypes that the module computes in."""
    tensors = dict(entry.tensors)
    sizes: SizeAttributes = {}
    with _report_corruption(path):
        for prefix in header["prefixes"]:
            sizes |= {(prefix + name).rstrip("."): attributes for name, attributes in header["sizes"].items()}
            for name, dtype_name in header["dtypes"].items():
                tensors[prefix + name] = tensors[prefix + name].to(FLOAT_DTYPES[dtype_name])
    return replace(entry, tensors=tensors, sizes=sizes)


def _check_expanded_size(tensor: Any, name: str, path: Path) -> None:
    """Apply the size limit to a sparse or zero-stride tensor, which can be arbitrarily larger than its storage."""
    if isinstance(tensor, torch.Tensor) and (tensor.is_sparse or tensor.nbytes > tensor.untyped_storage().nbytes()):
        check_tensor_size(tensor.shape, name, path)


def _read_content(path: Path, user_classes: list[type], trust_code: bool) -> Any:
    if path.suffix.lower() != ".safetensors":
        return unpickle_checkpoint(path, user_classes, trust_code)
    try:
        with safetensors.safe_open(path, "pt") as file:
            state_dict = {key: file.get_tensor(key) for key in file.keys()}  # noqa: SIM118 (not a dict)
            metadata = {key: value for key, value in (file.metadata() or {}).items() if key == "nnslim"}
            return {"state_dict": state_dict} | metadata if metadata else state_dict
    except (safetensors.SafetensorError, OSError) as error:
        raise NnslimError(
            f"{path} is not a safetensors file, or is truncated ({summarize_error(error)}). Copy it again."
        ) from error


def _find_user_classes(factory: Any) -> list[type]:
    """Return the nn.Module subclasses in the Python module that defines `factory`."""
    python_module = sys.modules.get(getattr(factory, "__module__", ""))
    members = [factory, *vars(python_module).values()] if python_module else []
    return [member for member in members if isinstance(member, type) and issubclass(member, nn.Module)]


def _find_header(content: Any, path: Path) -> dict[str, Any] | None:
    """Return the parsed nnslim header, or None for a third-party checkpoint."""
    if not isinstance(content, Mapping) or not isinstance(content.get("nnslim"), str):
        return None
    with _report_corruption(path):
        header = json.loads(content["nnslim"])
        if header["version"] != FORMAT_VERSION:
            raise NnslimError(f"{path} was written by a later nnslim (format {header['version']}). Upgrade nnslim.")
        required = {key: header[key] for key in ("class", "sizes", "blueprint", "settings")}
        return required | {"prefixes": header.get("prefixes") or [""], "dtypes": header.get("dtypes", {})}


@contextmanager
def _report_corruption(path: Path) -> Iterator[None]:
    try:
        yield
    except (ValueError, KeyError, TypeError, AttributeError, RuntimeError) as error:
        raise NnslimError(f"The header or the tensors of {path} are damaged. Copy the file again.") from error
