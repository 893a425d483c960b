"""Merge a PEFT adapter, such as LoRA, into the weights of its base model."""

import copy
from pathlib import Path
from typing import Any

import torch

from nnslim.errors import NnslimError, UsageError, summarize_error
from nnslim.formats.base import is_close
from nnslim.formats.huggingface.pipeline_config import read_settings
from nnslim.formats.torch.log_suppression import suppress_library_output
from nnslim.utils.tensors import to_numpy

ADAPTER_CONFIG_FILE = "adapter_config.json"
ADAPTER_FILE_NAMES = (ADAPTER_CONFIG_FILE, "adapter_model.safetensors", "adapter_model.bin")
# If peft is installed, from_pretrained injects an adapter that it finds, unmerged. It finds none in this subdirectory.
BASE_MODEL_OPTIONS = {"adapter_kwargs": {"subfolder": "no-adapter"}}
MERGE_HINT = "Save the merged model with peft's merge_and_unload().save_pretrained(...), and name that directory"
MERGE_TOLERANCE = 0.05  # relative error; allows for half precision


def has_adapter(directory: Path) -> bool:
    return (directory / ADAPTER_CONFIG_FILE).is_file()


def create_missing_base_error(directory: Path) -> UsageError:
    """Return the error for a `directory` that holds an adapter and no model."""
    base_name = read_settings(directory / ADAPTER_CONFIG_FILE).get("base_model_name_or_path") or "its base model"
    return UsageError(f"{directory} holds only an adapter, without the weights of {base_name}. {MERGE_HINT}.")


def merge_stored_adapter(model: Any, directory: Path) -> Any:
    """Return the base `model` with the adapter in `directory` merged into its weights."""
    try:
        import peft
    except ImportError:
        raise NnslimError(f"{directory} holds an adapter, and merging it needs peft. Run `pip install peft`.") from None
    adapted_model = peft.get_peft_model(model, peft.PeftConfig.from_pretrained(str(directory)))
    load_result = adapted_model.load_adapter(str(directory), "default")
    if mismatched_keys := [*load_result.missing_keys, *load_result.unexpected_keys]:
        raise NnslimError(
            f"The adapter in {directory} does not fit the model beside it, at {mismatched_keys[0]}. {MERGE_HINT}."
        )
    return _merge_in_place(adapted_model)


def merge_attached_adapter(model: Any) -> Any:
    """Return a merged copy of a peft model, or any other `model` itself."""
    is_peft_model = hasattr(model, "get_base_model") and hasattr(model, "peft_config")
    return _merge_in_place(copy.deepcopy(model)) if is_peft_model else model


@torch.no_grad()
def _merge_in_place(adapted_model: Any) -> Any:
    """Merge the adapter. A text model's outputs are compared, since an update of a tied weight changes both uses."""
    base_model = adapted_model.eval().get_base_model()
    token_ids = torch.tensor([[3, 4, 5, 6]], device=base_model.device)
    inputs = {"input_ids": token_ids} if base_model.main_input_name == "input_ids" else {}
    if inputs and base_model.config.is_encoder_decoder:
        inputs["decoder_input_ids"] = token_ids
    try:
        with suppress_library_output():
            expected = to_numpy(base_model(**inputs)[0]) if inputs else None
            merged_model = adapted_model.merge_and_unload(safe_merge=True)
    except Exception as error:  # each kind of adapter that has no weight update raises another exception
        raise NnslimError(
            f"The adapter cannot be merged into the weights: {summarize_error(error)}. Prune the base model instead."
        ) from error
    if expected is not None and not is_close(expected, to_numpy(merged_model(**inputs)[0]), MERGE_TOLERANCE):
        raise NnslimError("Merging the adapter changes the model's outputs. Untie the weights that it adapts.")
    return merged_model.requires_grad_().eval()
