"""nnslim.load: load a pruned checkpoint, .pt2 file or Hugging Face directory as a module."""

import os
from pathlib import Path

from torch import nn

from nnslim.errors import UsageError
from nnslim.formats.torch.checkpoint import load_checkpoint
from nnslim.formats.torch.exporting import ProgramModule
from nnslim.formats.torch.program import convert_exported_program
from nnslim.formats.torch.pt2 import load_pt2


def load(path: str | os.PathLike[str], into: nn.Module | None = None, *, trust_code: bool = False) -> nn.Module:
    """Load a pruned PyTorch model. `into`, an instance of the original class, is resized, loaded and returned.

    `into` is not needed if the model uses only torch.nn or transformers classes; the result is then in eval mode.
    `trust_code` allows a file whose loading may execute code.
    """
    path = Path(path)
    if path.is_dir():
        from nnslim.formats.huggingface.files import load_pretrained

        return load_pretrained(path, into)
    if not path.is_file():
        raise UsageError(f"{path} is not a file. Check the path.")
    suffix = path.suffix.lower()
    if suffix == ".onnx" or (suffix == ".pt2" and into is not None):
        raise UsageError(f"{path} holds a graph, not a module's weights. Prune to a .pt file to load into a module.")
    if suffix == ".pt2":
        return ProgramModule(convert_exported_program(load_pt2(path, trust_code))).eval()
    module, _ = load_checkpoint(path, into=into, trust_code=trust_code)
    return module
