"""Open a model in any supported format. Each format's libraries are imported on first use."""

import os
import re
from pathlib import Path
from typing import TYPE_CHECKING, Any

from nnslim.errors import UsageError

if TYPE_CHECKING:
    from nnslim.formats.base import ModelHandler

TORCH_SUFFIXES = (".pt", ".pth", ".ckpt", ".bin", ".safetensors", ".pt2", ".pkl", ".tar", ".ts", ".jit", ".zip")
MODEL_SUFFIXES = (".onnx", ".pt", ".pth", ".ckpt", ".safetensors", ".pt2")


def open_model_handler(
    model: Any, arch: Any = None, trust_code: bool = False, per_layer: bool = False
) -> "ModelHandler":
    """Create the handler for `model`: a path, a Hugging Face Hub name or a `torch.nn.Module`.

    `arch`, `trust_code` and `per_layer` are the options of the same names.
    """
    if _is_huggingface_model(model):
        from nnslim.formats.huggingface import adapters, files
        from nnslim.formats.huggingface.handler import HuggingFaceHandler

        if not isinstance(model, str | os.PathLike):
            return HuggingFaceHandler(adapters.merge_attached_adapter(model), None, None, per_layer)
        directory = files.resolve_model_directory(str(model))
        return HuggingFaceHandler(files.load_pretrained(directory), str(model), directory, per_layer)
    if not isinstance(model, str | os.PathLike):
        return _open_torch_model(model, arch, trust_code)
    path = Path(model)
    if not path.is_file():
        raise UsageError(f"{path} is not a file. Check the model's path.")
    if path.suffix.lower() in TORCH_SUFFIXES or (arch and path.suffix.lower() != ".onnx"):
        return _open_torch_model(path, arch, trust_code)
    from nnslim.formats.onnx.handler import OnnxHandler

    return OnnxHandler(path)


def open_in_float32(handler: "ModelHandler", directory: Path) -> "ModelHandler":
    """Return the ONNX `handler`, or a float32 copy in `directory` if its weights are in half precision."""
    from nnslim.formats.onnx.half_precision import save_float32_copy

    return save_float32_copy(handler, directory / handler.files[0].name)


def _is_huggingface_model(model: Any) -> bool:
    """Return whether `model` is a transformers model, a directory, or an owner/name that is not a local file."""
    if not isinstance(model, str | os.PathLike):
        return hasattr(model, "save_pretrained") and hasattr(model, "main_input_name")
    path = Path(model)
    is_hub_name = isinstance(model, str) and re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", model) and not path.exists()
    return path.is_dir() or (bool(is_hub_name) and path.suffix.lower() not in (*TORCH_SUFFIXES, ".onnx"))


def _open_torch_model(model: Any, arch: Any, trust_code: bool) -> "ModelHandler":
    from torch import nn

    from nnslim.formats.torch import checkpoint
    from nnslim.formats.torch.handler import ExportedProgramHandler, TorchModuleHandler

    if isinstance(model, nn.Module):
        return TorchModuleHandler(model)
    if not isinstance(model, Path):
        raise UsageError(f"A {type(model).__name__} is not a model. Pass a path or a torch.nn.Module.")
    if model.suffix.lower() == ".pt2":
        return ExportedProgramHandler(model, trust_code)
    module, settings = checkpoint.load_checkpoint(model, arch, trust_code=trust_code)
    return TorchModuleHandler(module, model, settings)
