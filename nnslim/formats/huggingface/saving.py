"""Write a transformers model as a directory, with the auxiliary files of its source."""

import json
import shutil
from collections.abc import Collection
from pathlib import Path
from typing import Any

import safetensors
import torch

from nnslim.formats.huggingface.config import ConfigChanges, iter_config_entries, patch_config
from nnslim.formats.huggingface.contents import list_weight_files
from nnslim.formats.huggingface.files import (
    CONFIG_FILE,
    GENERATION_CONFIG_FILE,
    PER_LAYER_WEIGHTS_FILE,
    get_unused_tensor_names,
    import_transformers,
)
from nnslim.formats.huggingface.pipeline_config import read_pipeline_modules, read_settings
from nnslim.formats.torch.checkpoint import save_checkpoint


def save_pretrained(
    model: Any,
    output_directory: Path,
    *,
    config_changes: ConfigChanges,
    generation_changes: dict[str, Any],
    source_directory: Path | None,
    auxiliary_files: Collection[Path],
    per_layer: bool,
    pruned_axis_lengths: Collection[int],
) -> None:
    """Save `model`, and copy the `auxiliary_files` of `source_directory`.

    `config_changes` are already applied to `model.config`. `pruned_axis_lengths` are lengths before pruning.
    """
    output_directory.mkdir()
    with import_transformers(f"Writing {output_directory.name}"):
        if per_layer:
            model.config.architectures = [type(model).__name__]
            model.config.save_pretrained(output_directory)
            if model.can_generate() and not source_directory:
                model.generation_config.save_pretrained(output_directory)
            save_checkpoint(model, output_directory / PER_LAYER_WEIGHTS_FILE, extra_tensors={}, constructor_kwargs={})
        else:
            unused_tensors = _load_unused_tensors(source_directory, pruned_axis_lengths) if source_directory else {}
            model.save_pretrained(output_directory, state_dict=model.state_dict() | unused_tensors)
        if source_directory:
            for path in set(output_directory.iterdir()) - set(list_weight_files(output_directory)):
                path.unlink()
            _copy_files(auxiliary_files, source_directory, output_directory)
            _patch_config_file(output_directory, model.config, config_changes)
        if generation_changes:
            path = output_directory / GENERATION_CONFIG_FILE
            path.write_text(json.dumps(read_settings(path) | generation_changes, indent=2) + "\n")


def _load_unused_tensors(directory: Path, pruned_axis_lengths: Collection[int]) -> dict[str, torch.Tensor]:
    """Return the stored tensors that only another model class would use, such as a pooler's.

    A tensor with an axis length in `pruned_axis_lengths` may no longer match the model, and is omitted.
    """
    unused_names = get_unused_tensor_names(directory)
    tensors: dict[str, torch.Tensor] = {}
    for path in directory.glob("model*.safetensors"):
        with safetensors.safe_open(path, "pt") as file:
            tensors |= {name: file.get_tensor(name) for name in unused_names & set(file.keys())}
    return {name: tensor for name, tensor in tensors.items() if set(tensor.shape).isdisjoint(pruned_axis_lengths)}


def _copy_files(files: Collection[Path], source_directory: Path, output_directory: Path) -> None:
    """Copy `files`, and create the directory of each sentence-transformers module, which may be empty."""
    module_directories = [module.directory for module in read_pipeline_modules(source_directory)]
    for directory in (*module_directories, *(file.parent for file in files)):
        (output_directory / directory.relative_to(source_directory)).mkdir(parents=True, exist_ok=True)
    for file in files:
        shutil.copyfile(file, output_directory / file.relative_to(source_directory))


def _patch_config_file(directory: Path, config: Any, changes: ConfigChanges) -> None:
    """Apply `changes` to the original config.json, so that it stays readable by other transformers releases."""
    if not changes:
        return
    path = directory / CONFIG_FILE
    expected_entries = dict(iter_config_entries(config.to_dict()))
    content = json.loads(path.read_bytes())
    stored_entries = dict(iter_config_entries(content))
    for key, value in changes.items():
        if value is not None or key in stored_entries:
            # For a list element, write the entire list, since the file may lack it.
            key_length = next((index for index, component in enumerate(key) if isinstance(component, int)), len(key))
            outer_key = key[:key_length]
            content = patch_config(content, {outer_key: expected_entries.get(outer_key, value)})
    path.write_text(json.dumps(content))
    # Reload the file, and also write the integers that would otherwise be derived with other values.
    actual_entries = dict(iter_config_entries(type(config).from_pretrained(directory).to_dict()))
    mismatches = {
        key: value
        for key, value in expected_entries.items()
        if type(value) is int and actual_entries.get(key, value) != value
    }
    path.write_text(json.dumps(patch_config(content, mismatches), indent=2) + "\n")
