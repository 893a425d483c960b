"""Write an ONNX model to disk."""

import secrets
from pathlib import Path

import onnx
import onnx_ir as ir

from nnslim.errors import summarize_error
from nnslim.formats.onnx.graph import get_stored_tensors
from nnslim.formats.onnx.reader import MAP_TYPE_METADATA_KEY

MAX_INLINE_BYTES = 2_000_000_000  # protobuf's limit, minus a margin for the graph
MIN_ANNOTATED_MODEL_BYTES = 1 << 20
UNLISTED_INITIALIZER_IR_VERSION = 4  # the first in which an initializer need not be an input


def save_model(model: ir.Model, path: Path, external_data: bool) -> None:
    """Write `model` to `path`. Weights go to a separate file if `external_data` is set or they exceed 2 GB."""
    external_data = (
        external_data or sum(tensor.nbytes for tensor in get_stored_tensors(model).values()) > MAX_INLINE_BYTES
    )
    # A unique name, so that an older model at this path never reads the new data.
    data_file_name = f"{path.name}.{secrets.token_hex(4)}.data" if external_data else None
    model.ir_version = min(model.ir_version, _find_min_ir_version(model))
    ir.save(model, path, format="protobuf", external_data=data_file_name)
    if any(MAP_TYPE_METADATA_KEY in output.metadata_props for output in model.graph.outputs):
        _restore_map_types(path)


def _find_min_ir_version(model: ir.Model) -> int:
    """Return the lowest IR version that can express `model`. An older runtime rejects a newer one."""
    values = [*model.graph.inputs, *model.graph.outputs, *(v for node in model.graph.all_nodes() for v in node.outputs)]
    dtypes = {tensor.dtype for tensor in get_stored_tensors(model).values()} | {value.dtype for value in values}
    if model.functions or any(dtype is not None and dtype > ir.DataType.BFLOAT16 for dtype in dtypes):
        return model.ir_version  # these came with IR versions of their own, independent of the opset
    opsets = [onnx.helper.make_opsetid(*opset) for opset in model.opset_imports.items()]
    return max(onnx.helper.find_min_ir_version_for(opsets, ignore_unknown=True), UNLISTED_INITIALIZER_IR_VERSION)


def _restore_map_types(path: Path) -> None:
    proto = onnx.load(path, format="protobuf", load_external_data=False)
    for info in (*proto.graph.output, *proto.graph.value_info):
        for entry in [entry for entry in info.metadata_props if entry.key == MAP_TYPE_METADATA_KEY]:
            info.type.ParseFromString(bytes.fromhex(entry.value))
            info.metadata_props.remove(entry)
    path.write_bytes(proto.SerializeToString())


def find_checker_error(path: Path) -> str | None:
    """Return the error that onnx.checker reports for the file at `path`, or None."""
    try:
        onnx.checker.check_model(path, full_check=True)
    except (onnx.checker.ValidationError, onnx.shape_inference.InferenceError) as error:
        return summarize_error(error)
    return None


def strip_annotations(model: ir.Model) -> None:
    """Remove metadata and inferable shapes. A large model keeps activation shapes, which help runtimes fuse nodes."""
    tensors = get_stored_tensors(model)
    is_small = sum(tensor.nbytes for tensor in tensors.values()) < MIN_ANNOTATED_MODEL_BYTES
    for graph in model.graphs():
        graph.metadata_props.clear()
        for node in graph:
            node.metadata_props.clear()
            node.doc_string = None
        for value in (*graph.initializers.values(), *(value for node in graph for value in node.outputs)):
            producer = value.producer()
            is_inferable = value in tensors or (is_small and producer is not None and not producer.domain)
            if is_inferable and not value.is_graph_output() and not value.is_graph_input():
                value.shape = value.type = None
                value.metadata_props.clear()


def clean_torch_export(model: ir.Model) -> None:
    """Name the dynamic axes that PyTorch numbered, and remove its stack traces, which contain the user's paths."""
    axis_names: dict[object, str] = {}
    for value in model.graph.inputs:
        for size, name in zip(value.shape or (), ("batch", "sequence"), strict=False):
            if not isinstance(size, int):
                axis_names.setdefault(size.value, name)
    values = [*model.graph.inputs, *(output for node in model.graph for output in node.outputs)]
    for value in (value for value in values if value.shape is not None):
        value.shape = ir.Shape(
            [size if isinstance(size, int) else axis_names.get(size.value, size) for size in value.shape or ()]
        )
    for node in model.graph.all_nodes():
        node.metadata_props.pop("pkg.torch.onnx.stack_trace", None)
