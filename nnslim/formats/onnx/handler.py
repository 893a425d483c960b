"""The ONNX implementation of the ModelHandler protocol."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx_ir as ir
from google.protobuf.message import DecodeError

from nnslim.errors import NnslimError, summarize_error
from nnslim.formats.base import ModelGraph, ModelHandler
from nnslim.formats.inputs import Dimension, Feed, InputSpec, infer_batch_axes
from nnslim.formats.onnx.canonicalize import inline_functions
from nnslim.formats.onnx.executor import PartitionedRuntime
from nnslim.formats.onnx.external import map_external_data
from nnslim.formats.onnx.graph import FlatGraph, get_stored_tensors, is_random_node
from nnslim.formats.onnx.model_graph import OnnxModelGraph, OnnxOrigin
from nnslim.formats.onnx.reader import read_model
from nnslim.formats.onnx.runtime import CUDA_INSTALL_HINT, OnnxRuntime, resolve_runtime_device
from nnslim.formats.onnx.tracing import trace_model
from nnslim.utils.gc import defer_garbage_collection
from nnslim.utils.progress import log_info

MIN_OPSET = 7


class OnnxHandler(ModelHandler):
    """An ONNX file that has been read and validated."""

    suffixes: Sequence[str] = (".onnx",)

    @defer_garbage_collection()
    def __init__(self, path: Path) -> None:
        self.path = path
        self.name = str(path)
        try:
            self.model = read_model(path)
            self.files = [path, *map_external_data(self.model, path)]
            tensors = list(get_stored_tensors(self.model).values())
            graph = self.model.graph
            specs = infer_batch_axes(
                [_create_input_spec(value) for value in graph.inputs if value.name not in graph.initializers]
            )
            self.inputs = [
                replace(spec, shape_hint=_read_shape_hint(spec, self.model.metadata_props)) for spec in specs
            ]
        except OSError as error:
            raise NnslimError(f"Cannot read {path}: {error.strerror}. Check its permissions.") from error
        except (DecodeError, ir.serde.SerdeError, ValueError, TypeError) as error:
            raise NnslimError(
                f"{path} is not an ONNX model, or is truncated ({summarize_error(error, 80)}). Export or copy it again."
            ) from error
        if not self.inputs:
            raise NnslimError(f"{path} has no inputs. Export it again with the data as an input.")
        if (opset := self.model.opset_imports.get("", MIN_OPSET)) < MIN_OPSET:
            raise NnslimError(
                f"{path} has opset {opset}; the minimum supported opset is {MIN_OPSET}. "
                "Convert it with onnx.version_converter."
            )
        self.has_bfloat16 = any(tensor.dtype == ir.DataType.BFLOAT16 for tensor in tensors)
        self.classes = _read_class_labels(graph)
        self.metadata: Mapping[str, str] = dict(self.model.metadata_props)

    def get_output_names(self, example: Feed) -> list[str]:
        """Return all output names: float outputs first, and among them probabilities and logits first."""

        def get_priority(value: ir.Value) -> tuple[bool, bool]:
            producer = value.producer()
            is_zip_map = producer is not None and producer.op_type == "ZipMap"
            is_float = is_zip_map or value.dtype is None or value.dtype.is_floating_point()
            return is_float, is_zip_map or any(word in str(value.name).lower() for word in ("prob", "logit"))

        return [str(value.name) for value in sorted(self.model.graph.outputs, key=get_priority, reverse=True)]

    def create_runtime(self, device: str = "cpu", threads: int | None = None) -> OnnxRuntime | PartitionedRuntime:
        """Return a single-session runtime, unless the model has random operators or bfloat16, which NumPy lacks."""
        lacks_kernels = self.has_bfloat16 and device == "cpu"
        runtime = OnnxRuntime(self.path, device, threads, classes=self.classes or (), external_data=len(self.files) > 1)
        session_runtime = None if lacks_kernels else runtime
        bodies = [self.model.graph, *self.model.functions.values()]
        is_random = any(is_random_node(node) for body in bodies for node in body)
        if session_runtime and not is_random and not self.has_bfloat16:
            return session_runtime
        return PartitionedRuntime(FlatGraph(inline_functions(self.model.clone())), device, session_runtime)

    def get_runtime_device(self, device: str) -> str:
        return resolve_runtime_device(device)

    @defer_garbage_collection()
    def trace_graph(self, example: Feed, device: str = "cpu") -> OnnxModelGraph:
        if resolve_runtime_device(device) != device:
            log_info(f"This ONNX Runtime has no CUDA support, so it checks files on the CPU. {CUDA_INSTALL_HINT}.")
        return trace_model(self.model.clone(), example, self._create_origin(device))

    def retrace_graph(self, graph: ModelGraph, example: Feed, device: str = "cpu") -> OnnxModelGraph:
        assert isinstance(graph, OnnxModelGraph)
        return trace_model(graph.graph.model.clone(), example, self._create_origin(device))

    def _create_origin(self, device: str) -> OnnxOrigin:
        return OnnxOrigin(self.path, len(self.files) > 1, device)

    def open_exported(self, path: Path) -> "OnnxHandler":
        return OnnxHandler(path)


def _create_input_spec(value: ir.Value) -> InputSpec:
    if not isinstance(value.type, ir.TensorType):
        raise NnslimError(f'The input "{value.name}" is not a tensor. Export the model with tensor inputs.')
    dtype = np.dtype(np.float32) if value.dtype == ir.DataType.BFLOAT16 else value.type.dtype.numpy()
    if value.shape is None:
        return InputSpec(str(value.name), dtype, None)
    shape = tuple(
        (size if size > 0 else "") if isinstance(size, int) else str(size.value or "") for size in value.shape
    )
    return InputSpec(str(value.name), dtype, shape)


def _read_shape_hint(spec: InputSpec, metadata: Mapping[str, str]) -> tuple[Dimension, ...] | None:
    """Return the sample shape from the metadata key `nnslim.shape.<input>`, or else from Ultralytics' `imgsz`."""
    if sizes := re.findall(r"\d+", metadata.get(f"nnslim.shape.{spec.name}", "")):
        return tuple(map(int, sizes))
    image_size = [int(size) for size in re.findall(r"\d+", metadata.get("imgsz", ""))]
    sample_shape = spec.sample_shape or ()
    if len(sample_shape) != 3 or len(image_size) not in (1, 2):
        return None
    height = image_size[0]
    width = image_size[-1]
    is_channels_last = isinstance(sample_shape[0], str) and sample_shape[2] in (1, 3)
    return (height, width, sample_shape[2]) if is_channels_last else (sample_shape[0], height, width)


def _read_class_labels(graph: ir.Graph) -> list[str] | None:
    """Return the class labels that the scikit-learn converter stores in the graph, if any."""
    for node in graph:
        if node.op_type == "ZipMap":
            labels = node.attributes.get("classlabels_strings") or node.attributes["classlabels_int64s"]
            return [str(label) for label in labels.value]
    for node in graph:
        if node.op_type == "ArrayFeatureExtractor" and node.inputs[0] and node.inputs[0].const_value:
            labels = node.inputs[0].const_value.numpy().ravel().tolist()
            return [label.decode() if isinstance(label, bytes) else str(label) for label in labels]
    return None
