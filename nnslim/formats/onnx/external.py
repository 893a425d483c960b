"""Validate and memory-map a model's external data files, which must be inside the model's directory."""

import mmap
from pathlib import Path

import numpy as np
import onnx_ir as ir

from nnslim.errors import NnslimError
from nnslim.formats.onnx.editing import set_tensor
from nnslim.formats.onnx.graph import get_stored_tensors


def map_external_data(model: ir.Model, path: Path) -> list[Path]:
    """Memory-map the external tensors of `model`, which was read from `path`, and return their files.

    Each file is mapped once, because onnx-ir would keep a file descriptor open for every tensor.
    """
    memory_maps: dict[Path, mmap.mmap] = {}

    def map_tensor(tensor: ir.ExternalTensor) -> ir.TensorProtocol:
        file = _validate_data_file(tensor, path)
        if not tensor.size or tensor.dtype.bitwidth < 8:
            return tensor
        if file not in memory_maps:
            with file.open("rb") as handle:
                memory_maps[file] = mmap.mmap(handle.fileno(), 0, access=mmap.ACCESS_READ)
        array = np.frombuffer(memory_maps[file], tensor.dtype.numpy(), tensor.size, tensor.offset or 0)
        return ir.Tensor(array.reshape(tensor.shape.numpy()), tensor.dtype, name=tensor.name)

    files: dict[Path, None] = {}
    for value, tensor in get_stored_tensors(model).items():
        if isinstance(tensor, ir.ExternalTensor):
            files[path.parent / tensor.location] = None
            set_tensor(value, map_tensor(tensor))
    for graph in (model.graph, *(function.graph for function in model.functions.values())):
        for node in graph.all_nodes():
            for attribute in list(node.attributes.values()):
                if isinstance(attribute.value, ir.ExternalTensor):
                    files[path.parent / attribute.value.location] = None
                    node.attributes[attribute.name] = ir.AttrTensor(attribute.name, map_tensor(attribute.value))
    return list(files)


def _validate_data_file(tensor: ir.ExternalTensor, path: Path) -> Path:
    """Return the data file of `tensor`.

    If `path` is a symbolic link, as in the Hugging Face cache, the directory of its target is also allowed.
    """
    file = path.parent / tensor.location
    allowed_directories = path.parent.resolve(), path.resolve().parent
    if not any(file.resolve().is_relative_to(directory) for directory in allowed_directories):
        raise NnslimError(
            f"{path} refers to external data outside its directory ({tensor.location}). "
            "Put the data file beside the model and save the model again."
        )
    if not file.is_file():
        raise NnslimError(f"{path} stores its weights in {file}, which is missing. Copy that file there.")
    if file.stat().st_size < (tensor.offset or 0) + tensor.nbytes:
        raise NnslimError(f"{file}, the external data of {path}, is truncated. Copy it again.")
    return file
