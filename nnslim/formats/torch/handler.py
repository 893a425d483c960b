"""The ModelHandler protocol for PyTorch: an in-memory module, a checkpoint, or a .pt2 file."""

import inspect
import itertools
from collections import UserDict, deque
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from types import MappingProxyType
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.utils import _pytree as pytree

from nnslim.errors import NnslimError, RunError
from nnslim.formats.base import ModelGraph, ModelHandler
from nnslim.formats.inputs import Dimension, Feed, InputSpec, infer_batch_axes
from nnslim.formats.torch import checkpoint, ultralytics_layout
from nnslim.formats.torch.capture import CapturedProgram, capture_program
from nnslim.formats.torch.checkpoint import CheckpointSource
from nnslim.formats.torch.exporting import ProgramModule, build_call_arguments
from nnslim.formats.torch.model_graph import EXPORT_SUFFIXES, TorchModelGraph
from nnslim.formats.torch.module_exporter import ModuleExporter
from nnslim.formats.torch.modules import clone_shared_tensors, copy_module, copy_to_device
from nnslim.formats.torch.outputs import get_named_outputs
from nnslim.formats.torch.parametrizations import fold_parametrizations
from nnslim.formats.torch.program import AtenProgram, CallArguments, NamedValues, convert_exported_program
from nnslim.formats.torch.pt2 import load_pt2
from nnslim.formats.torch.runtime import TorchRuntime
from nnslim.formats.torch.state_guard import StatePreservingModule
from nnslim.formats.torch.tracing import trace_program
from nnslim.graph.blocks import ResidualBlock
from nnslim.graph.dependency_graph import DependencyGraph, PruningGroup
from nnslim.utils.gc import defer_garbage_collection
from nnslim.utils.tensors import to_numpy, to_torch

CHECKPOINT_SUFFIXES = (".pt", ".pth", ".ckpt", ".bin", ".safetensors")
MAX_DTYPE_COMBINATIONS = 32


@dataclass(frozen=True)
class _ExampleRun:
    """What one call of the module showed."""

    feed: Feed
    output_names: list[str]  # the likeliest primary output first
    writes_parameters: bool

    def has_feed(self, feed: Feed) -> bool:
        return feed.keys() == self.feed.keys() and all(np.array_equal(feed[name], self.feed[name]) for name in feed)


class TorchModuleHandler(ModelHandler):
    """Runs and traces an nn.Module. See ModelHandler for the protocol's methods."""

    classes: list[str] | None = None
    metadata: Mapping[str, str] = MappingProxyType({})

    _exporter: ModuleExporter | None = None  # of the latest trace
    _has_dict_input = False  # whether forward() takes the inputs as one dict

    def __init__(self, module: nn.Module, path: Path | None = None, source: CheckpointSource | None = None) -> None:
        """If `path` is None, the caller owns `module`, so the handler clones its tensors."""
        while isinstance(module, nn.DataParallel) or hasattr(module, "_orig_mod"):
            module = module.module if isinstance(module, nn.DataParallel) else module.get_submodule("_orig_mod")
        if isinstance(module, torch.jit.ScriptModule):
            raise NnslimError("A TorchScript module's layers cannot be resized. Pass the original torch.nn.Module.")
        module = ultralytics_layout.unwrap_model(module)
        self.original = module
        self.module = copy_module(module).to("cpu")
        if path is None:  # before eval(), in which some adapters add themselves to the weights
            clone_shared_tensors(self.module, module)
        self.module = copy_to_device(self.module, "cpu")
        self.source = source or CheckpointSource()
        self.name = str(path or type(module).__name__)
        self.files = [path] if path else []
        suffix = path.suffix.lower() if path else ""
        default_suffix = suffix if suffix in CHECKPOINT_SUFFIXES else ".pt"
        self.suffixes: Sequence[str] = list(dict.fromkeys([default_suffix, *CHECKPOINT_SUFFIXES, *EXPORT_SUFFIXES]))
        self.inputs = _infer_input_specs(module)
        self._input_dtypes: dict[str, torch.dtype] = {}
        self._latest_runs: deque[_ExampleRun] = deque(maxlen=1)  # shared with shallow copies of the handler
        if ultralytics_layout.is_ultralytics_model(module):
            self._configure_ultralytics_model(is_in_memory=path is None)

    def _configure_ultralytics_model(self, is_in_memory: bool) -> None:
        """Give the model the outputs, the input size and the metadata of its ONNX export by Ultralytics."""
        ultralytics_layout.set_export_mode(self.module, True)
        if is_in_memory:
            layout = ultralytics_layout.UltralyticsLayout.from_module(self.module)
            ultralytics_layout.prepare_loaded_model(self.module, layout)
            self.source = CheckpointSource(layout=layout)
        self.metadata = ultralytics_layout.build_metadata(self.module)
        channel_count, *_ = self.inputs[0].shape_hint or (3,)
        shape_hint = (channel_count, *ultralytics_layout.get_image_size(self.module))
        self.inputs = [replace(self.inputs[0], shape_hint=shape_hint)]

    def count_model_bytes(self) -> int:
        file_bytes = sum(file.stat().st_size for file in self.files)
        if not self.source.has_training_state:
            return file_bytes
        return min(file_bytes, checkpoint.count_checkpoint_bytes(self.module, self.source))

    def build_arguments(self, feed: Feed, device: str = "cpu") -> CallArguments:
        """Convert `feed` to the (args, kwargs) of forward(), on `device`."""
        tensors = self._convert_feed(feed, device)
        if self._has_dict_input:
            return ({name: tensors[name] for name in self._get_positional_names()},), {}
        args = tuple(tensors.pop(name) for name in self._get_positional_names())
        return args, tensors

    def set_dict_input_keys(self, keys: Sequence[str]) -> bool:
        """If forward() takes a dict, declare one input for each of `keys` and return True."""
        if not self._has_dict_input and not _expects_dict_input(self.module):
            return False
        self._has_dict_input = True
        self.inputs = [InputSpec(key, dtype=None, shape=None) for key in keys]
        return True

    def _convert_feed(self, feed: Feed, device: str) -> NamedValues:
        if not self._input_dtypes:
            self._infer_input_dtypes(feed)
        return {name: to_torch(array, device, self._input_dtypes[name]) for name, array in feed.items()}

    def _infer_input_dtypes(self, feed: Feed) -> None:
        """Keep the first dtypes with which the module runs, since integer values may be indices or measurements."""
        float_dtypes = (parameter.dtype for parameter in self.module.parameters() if parameter.is_floating_point())
        float_dtype = next(float_dtypes, torch.float32)
        has_embedding = any(isinstance(layer, nn.Embedding | nn.EmbeddingBag) for layer in self.module.modules())
        has_float_input = any(array.dtype.kind == "f" for array in feed.values())

        def list_candidate_dtypes(array: np.ndarray) -> list[torch.dtype]:
            if array.dtype.kind == "f":
                return [float_dtype] if (array % 1).any() else [float_dtype, torch.int64]
            # The module may accept either dtype for lengths, masks and empty inputs; an export accepts only one.
            is_auxiliary = not array.size or (has_float_input and array.dtype in (np.int32, np.int64))
            dtypes = [torch.int64, float_dtype] if has_embedding or is_auxiliary else [float_dtype, torch.int64]
            keeps_dtype = array.dtype.kind == "b" or (is_auxiliary and not has_embedding)
            return list(dict.fromkeys([to_torch(array).dtype, *dtypes])) if keeps_dtype else dtypes

        errors = []
        combinations = itertools.product(*map(list_candidate_dtypes, feed.values()))
        for dtypes in itertools.islice(combinations, MAX_DTYPE_COMBINATIONS):
            self._input_dtypes = dict(zip(feed, dtypes, strict=True))
            try:
                self._run_example(feed)
                return
            except RunError as error:
                errors.append(error)
        self._input_dtypes = {}
        raise errors[0]

    def _run_example(self, feed: Feed) -> _ExampleRun:
        """Run the module on `feed`, unless the latest run had the same one. On a large model each takes seconds."""
        args, kwargs = self.build_arguments(feed)
        if not (self._latest_runs and self._latest_runs[0].has_feed(feed)):
            guarded_module = StatePreservingModule(self.module, self._writes_parameters)
            outputs = get_named_outputs(guarded_module(*args, **kwargs))
            names = sorted(
                outputs,
                key=lambda name: (not outputs[name].is_floating_point(), "logit" not in name, not outputs[name].ndim),
            )
            feed_copy = {name: np.array(array) for name, array in feed.items()}
            self._latest_runs.append(_ExampleRun(feed_copy, names, bool(guarded_module.writes_parameters)))
        return self._latest_runs[0]

    @property
    def _writes_parameters(self) -> bool | None:
        """Whether forward() modifies a parameter, or None if it has not run."""
        return self._latest_runs[0].writes_parameters if self._latest_runs else None

    def get_output_names(self, example: Feed) -> list[str]:
        names = self._run_example(example).output_names
        if not names:
            raise NnslimError(f"{self.name} returns no tensor. Wrap it in a module that does.")
        return list(names)

    def create_runtime(self, device: str = "cpu", threads: int | None = None) -> TorchRuntime:
        return TorchRuntime(
            self.module, self.build_arguments, device=device, threads=threads, writes_parameters=self._writes_parameters
        )

    @defer_garbage_collection()
    def trace_graph(self, example: Feed, device: str = "cpu") -> TorchModelGraph:
        self._run_example(example)  # reports an invalid example as a run error, not as a tracing error
        arguments = self.build_arguments(example)
        input_names = [*self._get_positional_names(), *arguments[1]]
        tensors = dict(zip(input_names, pytree.tree_leaves(arguments), strict=True))
        capture = replace(self._capture_program(arguments, tensors), writes_parameters=self._writes_parameters)
        self._exporter = self._create_exporter(capture)
        return trace_program(capture.program, tensors, exporter=self._exporter, device=device)

    def _capture_program(self, arguments: CallArguments, tensors: NamedValues) -> CapturedProgram:
        """Capture with a dynamic batch axis, and a dynamic sequence axis if there is an attention mask."""
        has_mask = any(spec.is_mask and spec.name in tensors for spec in self.inputs)
        dynamic_axes = [
            (tensor, [0, 1] if has_mask and tensor.ndim == 2 else [0][: tensor.ndim]) for tensor in tensors.values()
        ]
        return capture_program(
            self.module, arguments, input_names=list(tensors), dynamic_axes=dynamic_axes, explore_modes=True
        )

    def retrace_graph(self, graph: ModelGraph, example: Feed, device: str = "cpu") -> TorchModelGraph:
        assert isinstance(graph, TorchModelGraph)
        program = graph.materialize_program()
        return trace_program(program, graph.convert_feed(example, "cpu"), exporter=self._exporter, device=device)

    def _get_positional_names(self) -> list[str]:
        """Return the names of the inputs that are not passed by keyword."""
        return [spec.name for spec in self.inputs if not spec.optional]

    def _create_exporter(self, capture: CapturedProgram) -> ModuleExporter:
        return ModuleExporter(self.module, self.source.constructor_kwargs, capture, layout=self.source.layout)

    def get_tied_groups(self, structure: DependencyGraph, suffix: str) -> list[list[PruningGroup]]:
        return self._exporter.get_tied_groups(structure) if self._exporter and suffix not in EXPORT_SUFFIXES else []

    def get_allowed_widths(self, structure: DependencyGraph, suffix: str) -> dict[PruningGroup, list[int]]:
        return self._exporter.get_allowed_widths(structure) if self._exporter and suffix not in EXPORT_SUFFIXES else {}

    def get_removable_blocks(self, blocks: Sequence[ResidualBlock], suffix: str) -> list[tuple[ResidualBlock, ...]]:
        if self._exporter and suffix not in EXPORT_SUFFIXES:
            return self._exporter.get_removable_blocks(blocks)
        return [(block,) for block in blocks]

    def get_usage_notes(self, path: Path | None = None) -> list[str]:
        path = path or Path(Path(self.name).name)
        if path.suffix.lower() not in CHECKPOINT_SUFFIXES:
            return []
        return self.source.layout.get_usage_notes(self.original, path, self.source.constructor_kwargs)

    def open_exported(self, path: Path) -> ModelHandler:
        if path.suffix.lower() == ".pt2":
            return ExportedProgramHandler(path, trust_code=True)  # this process just exported it from the user's code
        if path.suffix.lower() == ".onnx":
            from nnslim.formats.onnx.handler import OnnxHandler

            return OnnxHandler(path)
        is_pickled = (
            isinstance(self.source.layout, ultralytics_layout.UltralyticsLayout)
            and path.suffix.lower() != ".safetensors"
        )
        module, source = checkpoint.load_checkpoint(
            path,
            into=None if is_pickled else copy_module(self.original),
            trust_code=self.source.layout.needs_trust_code,
        )
        clone_shared_tensors(module, self.original)
        handler = TorchModuleHandler(module, path, source)
        if self._has_dict_input:
            handler.set_dict_input_keys(self._get_positional_names())
        return handler


class ExportedProgramHandler(TorchModuleHandler):
    """Runs and traces a .pt2 file, which holds a graph but no class."""

    def __init__(self, path: Path, trust_code: bool) -> None:
        exported = load_pt2(path, trust_code)
        self.program: AtenProgram = convert_exported_program(exported)
        self.module = ProgramModule(self.program)
        self.original = self.module
        self.source = CheckpointSource()
        self._latest_runs = deque(maxlen=1)
        self.name = str(path)
        self.files = [path]
        self.suffixes = EXPORT_SUFFIXES
        input_nodes = (node for node in exported.graph.nodes if node.name in exported.graph_signature.user_inputs)
        fake_tensors = [node.meta["val"] for node in input_nodes if isinstance(node.meta.get("val"), torch.Tensor)]
        self._input_dtypes = {}
        specs = []
        for name, fake_tensor in zip(self.program.inputs, fake_tensors, strict=True):
            self._input_dtypes[name] = fake_tensor.dtype
            numpy_dtype = to_numpy(torch.empty(0, dtype=fake_tensor.dtype)).dtype
            shape = tuple(size if isinstance(size, int) else "" for size in fake_tensor.shape)
            specs.append(InputSpec(name, numpy_dtype, shape))
        self.inputs = infer_batch_axes(specs)

    def build_arguments(self, feed: Feed, device: str = "cpu") -> CallArguments:
        return build_call_arguments(self.program, self._convert_feed(feed, device))

    def create_runtime(self, device: str = "cpu", threads: int | None = None) -> TorchRuntime:
        module = self.module if device == "cpu" else ProgramModule(self.program, device)
        return TorchRuntime(module, self.build_arguments, device=device, threads=threads, writes_parameters=False)

    def trace_graph(self, example: Feed, device: str = "cpu") -> TorchModelGraph:
        program = fold_parametrizations(self.program)
        return trace_program(program, self._convert_feed(example, "cpu"), exporter=None, device=device)


def _expects_dict_input(module: nn.Module) -> bool:
    """Return whether forward() iterates over its argument's entries or queries it with a string key."""
    key_accesses = []

    class RecordingDict(UserDict[str, Any]):
        def __contains__(self, key: object) -> bool:
            key_accesses.append(isinstance(key, str))
            return False

        def __getitem__(self, key: Any) -> Any:
            key_accesses.append(isinstance(key, str))
            raise KeyError(key)

        def keys(self) -> Any:
            key_accesses.append(True)
            return []

        items = values = keys

    with suppress(RunError):
        StatePreservingModule(module)(RecordingDict())
    return any(key_accesses)


def _infer_input_specs(module: nn.Module) -> list[InputSpec]:
    """Return one spec for each positional parameter of forward(). A sole required input gets a shape hint."""
    parameters = [
        parameter
        for parameter in inspect.signature(module.forward).parameters.values()
        if parameter.kind in (parameter.POSITIONAL_ONLY, parameter.POSITIONAL_OR_KEYWORD)
    ]
    specs = [
        InputSpec(
            parameter.name, dtype=None, shape=None, optional=index > 0 and parameter.default is not parameter.empty
        )
        for index, parameter in enumerate(parameters)
    ]
    first_spec, *other_specs = specs or [InputSpec("input", dtype=None, shape=None)]
    if all(spec.optional for spec in other_specs):
        first_spec = replace(first_spec, shape_hint=_infer_sample_shape(module))
    return [first_spec, *other_specs]


def _infer_sample_shape(module: nn.Module) -> tuple[Dimension, ...] | None:
    """Return the sample shape that the first registered layer accepts, assuming that it receives the input directly."""
    for layer in module.modules():
        if isinstance(layer, nn.Linear):
            return (getattr(layer, "nnslim_width", layer.in_features),)
        if isinstance(layer, nn.modules.conv._ConvNd):
            return (layer.in_channels, *[""] * len(layer.kernel_size))
        if isinstance(layer, nn.RNNBase | nn.MultiheadAttention):
            return ("", layer.input_size if isinstance(layer, nn.RNNBase) else layer.embed_dim)
        if isinstance(layer, nn.Embedding | nn.EmbeddingBag):
            return ("",)
    return None
