"""The ModelGraph protocol for PyTorch."""

import copy
import functools
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import torch
from torch import nn

from nnslim.errors import NnslimError, RunError
from nnslim.formats.base import MAX_CACHED_BYTES, DeferredTensor, LowRankFactors, is_close, offload_to_disk
from nnslim.formats.inputs import Feed
from nnslim.formats.torch.differentiable import DifferentiableProgram
from nnslim.formats.torch.dynamic_shapes import find_resizable_axes
from nnslim.formats.torch.exporting import ProgramModule, build_call_arguments
from nnslim.formats.torch.module_exporter import EXPORT_HINT, ModuleExporter
from nnslim.formats.torch.outputs import get_named_outputs
from nnslim.formats.torch.precision import Float32Mode
from nnslim.formats.torch.program import AtenOp, AtenProgram, NamedValues, ValueRef, upcast_tensor
from nnslim.formats.torch.rebuild import convert_to_module_tensors, infer_instance_norm_channels
from nnslim.formats.torch.shape_literals import update_shape_literals
from nnslim.formats.torch.state_guard import StatePreservingModule
from nnslim.formats.torch.writer import save_exported
from nnslim.graph.blocks import ResidualBlock
from nnslim.graph.dependency_graph import DependencyGraph, Layer
from nnslim.graph.masks import PruningMask
from nnslim.utils.tensors import HALF_PRECISION_DTYPES, run_in_float32, to_numpy, to_torch

aten = torch.ops.aten
RANDOM_OPS = {"rand", "randn", "randint", "rand_like", "randn_like", "randint_like", "normal", "normal_functional"}
RANDOM_OPS |= {"uniform", "exponential", "multinomial", "bernoulli", "poisson", "randperm"}
EXPORT_SUFFIXES = (".pt2", ".onnx")
HALF_PRECISION_TOLERANCE = 0.05  # relative error
BRANCH_REASON = "forward() branches on a tensor's values, and an export would hold one side only; write a .pt file"
PACKING_REASON = "a .pt2 file cannot hold packed sequences; write a .pt or an ONNX file"
WIDTH_REASON = "its module's forward() relies on this width"
DEPTH_REASON = "with fewer layers in its config, the remaining layers compute different outputs"


class _TensorOverlay(Mapping[str, torch.Tensor]):
    """The `base` tensors, some overridden by lazily computed values."""

    def __init__(self, base: Mapping[str, torch.Tensor], use_cache: bool) -> None:
        self.base = base
        self.use_cache = use_cache
        self.overrides: dict[str, Callable[[], torch.Tensor]] = {}

    def override_tensor(self, name: str, compute: Callable[[], torch.Tensor]) -> None:
        self.overrides[name] = functools.cache(compute) if self.use_cache else compute

    def __getitem__(self, name: str) -> torch.Tensor:
        return self.overrides[name]() if name in self.overrides else self.base[name]

    def __contains__(self, name: object) -> bool:
        return name in self.base

    def __iter__(self) -> Iterator[str]:
        return iter(self.base)

    def __len__(self) -> int:
        return len(self.base)


@dataclass(frozen=True)
class _RebuiltModule:
    """A copy of the original module that computes the same outputs as the pruned graph."""

    module: nn.Module
    modified_tensors: dict[str, torch.Tensor]


class TorchModelGraph:
    """An ATen program and its dependency graph. See ModelGraph for the protocol's methods.

    `scalars` holds the numeric values that the traced run computed. `exporter` is None if there is no original class.
    """

    tolerance = 1e-3

    def __init__(
        self,
        program: AtenProgram,
        structure: DependencyGraph,
        *,
        scalars: NamedValues,
        example: NamedValues,
        exporter: ModuleExporter | None,
        device: str,
    ) -> None:
        total_bytes = sum(tensor.nbytes for tensor in program.tensors.values())
        self._tensors = _TensorOverlay(program.tensors, use_cache=total_bytes <= MAX_CACHED_BYTES)
        self.program = replace(program, tensors=self._tensors)
        self.flow = program.dataflow
        self.structure = structure
        self._scalars = scalars
        self._example = example
        self._exporter = exporter
        self._device = device
        self.written_names: list[str] = []
        self._mask: PruningMask | None = None
        self._input_dtypes = {name: upcast_tensor(tensor).dtype for name, tensor in example.items()}

    def _copy_with_ops(self, ops: list[AtenOp]) -> "TorchModelGraph":
        graph = copy.copy(self)
        graph.written_names = []
        graph._tensors = _TensorOverlay(self._tensors.base, self._tensors.use_cache)
        graph._tensors.overrides = dict(self._tensors.overrides)
        graph.program = replace(self.program, ops=ops, tensors=graph._tensors)
        graph.flow = graph.program.dataflow
        return graph

    def read_tensor(self, name: str) -> np.ndarray:
        return to_numpy(self._tensors[name])

    def write_tensor(self, name: str, array: np.ndarray) -> None:
        tensor = self._to_stored_dtype(name, array)
        raw_bytes = offload_to_disk(tensor.flatten().view(torch.uint8).numpy())  # NumPy has no bfloat16
        offloaded = to_torch(raw_bytes).view(tensor.dtype).view(tensor.shape)
        self._tensors.overrides[name] = lambda: offloaded
        self.written_names.append(name)

    def _to_stored_dtype(self, name: str, array: np.ndarray) -> torch.Tensor:
        return to_torch(np.asarray(array, order="C"), dtype=self._tensors.base[name].dtype)

    def convert_feed(self, feed: Feed, device: str) -> NamedValues:
        """Convert `feed` to tensors with the traced dtypes, with half precision upcast to float32."""
        return {name: to_torch(value, device, self._input_dtypes.get(name)) for name, value in feed.items()}

    def run(self, feeds: Sequence[Feed], output_names: Sequence[str]) -> list[Feed]:
        plan = self.program.create_plan(output_names, feeds[0], self._device)

        @functools.lru_cache(64 if len(feeds) > 1 else 0)
        def load_tensor(name: str) -> torch.Tensor:
            return upcast_tensor(self._tensors[name]).to(self._device)

        def run_feed(feed: Feed) -> Feed:
            outputs = plan.run(self.convert_feed(feed, self._device), load_tensor)
            return {name: to_numpy(value) for name, value in outputs.items()}

        with run_in_float32():
            return [run_feed(feed) for feed in feeds]

    def replace_tensors(self, tensors: Mapping[str, DeferredTensor]) -> "TorchModelGraph":
        def compute_tensor(name: str, compute_array: DeferredTensor) -> torch.Tensor:
            return self._to_stored_dtype(name, compute_array())

        graph = self._copy_with_ops(self.program.ops)
        for name, compute_array in tensors.items():
            graph._tensors.override_tensor(name, functools.partial(compute_tensor, name, compute_array))
        return graph

    def prune_units(self, mask: PruningMask) -> "TorchModelGraph":
        def slice_tensor(name: str) -> torch.Tensor:
            return self._to_stored_dtype(name, mask.slice_array(name, self.read_tensor(name)))

        ops = [update_shape_literals(op, self._scalars, mask) for op in self.program.ops]
        for layer in reversed(mask.get_consumers()):
            columns = mask.get_selected_columns(layer)
            if columns is None:
                continue
            index = self.flow.producer_index[layer.output]
            layer_op = ops[index]
            layer_input = ValueRef(layer.input)
            selected_input = ValueRef(f"{layer.input}.selected_for.{layer.output}")  # unique if selected again
            select_args = (layer_input, layer.input_axes[0], torch.from_numpy(columns))
            select_op = AtenOp(_select_columns, select_args, outputs=(selected_input.name,))
            ops[index : index + 1] = (
                select_op,
                layer_op.replace_args({layer_op.args.index(layer_input): selected_input}),
            )
        graph = self._copy_with_ops(ops)
        graph._mask = mask
        for name in self._tensors:
            if mask.get_axis_masks(name):
                graph._tensors.override_tensor(name, functools.partial(slice_tensor, name))
        return graph

    def factorize_layers(self, factors: Mapping[Layer, LowRankFactors]) -> "TorchModelGraph":
        ops = list(self.program.ops)
        bases = {}
        for layer in sorted(factors, key=lambda layer: -self.flow.producer_index[layer.output]):
            index = self.flow.producer_index[layer.output]
            layer_op = ops[index]
            basis_name = factors[layer].name
            projected_input = ValueRef(f"%{basis_name}")
            if layer.kind == "embedding":  # the lookup comes first, and the product expands its rows
                product_args = (projected_input, ValueRef(basis_name))
                product_op = AtenOp(aten.matmul.default, product_args, outputs=layer_op.outputs)
                ops[index : index + 1] = replace(layer_op, outputs=(projected_input.name,)), product_op
                bases[basis_name] = self._to_stored_dtype(layer.weight.tensor, factors[layer].basis)
                continue
            input_index = next(
                arg_index
                for arg_index, arg in enumerate(layer_op.args)
                if isinstance(arg, ValueRef) and arg.name in self.flow.input_dependent
            )
            projection_args = (layer_op.args[input_index], ValueRef(basis_name))
            projection_op = AtenOp(aten.matmul.default, projection_args, outputs=(projected_input.name,))
            ops[index : index + 1] = projection_op, layer_op.replace_args({input_index: projected_input})
            bases[basis_name] = self._to_stored_dtype(layer.weight.tensor, factors[layer].basis.T)
        graph = self._copy_with_ops(ops)
        graph.program.requires_graph_export = True
        graph._tensors.base = {**self._tensors.base, **bases}
        graph.program.trainable = self.program.trainable | {
            layer_factors.name: self.program.trainable[layer.weight.tensor] for layer, layer_factors in factors.items()
        }
        for layer, layer_factors in factors.items():
            outer = layer_factors.outer
            stored_outer = outer if layer.kind == "embedding" else layer.to_stored_layout(outer)
            graph.write_tensor(layer.weight.tensor, stored_outer)
        return graph

    def bypass_blocks(self, blocks: Sequence[ResidualBlock]) -> "TorchModelGraph":
        program = self.program.alias_values({block.exit: block.entry for block in blocks})
        graph = self._copy_with_ops(program.eliminate_dead_ops().ops)
        graph.program.bypassed_parameters = self.program.bypassed_parameters.union(*(block.tensors for block in blocks))
        return graph

    def materialize_program(self) -> AtenProgram:
        """Return the program with every lazy tensor computed, for retracing."""
        is_pruned = bool(self._mask and self._mask.kept_units)
        return replace(
            self.program,
            tensors=dict(self._tensors),
            modified_tensors=self.program.modified_tensors.union(self._tensors.overrides),
            requires_graph_export=self.program.requires_graph_export or is_pruned,
        )

    def to_differentiable(
        self, outputs: Sequence[str], device: str, training: bool, *, provided_names: Collection[str] = ()
    ) -> DifferentiableProgram:
        return DifferentiableProgram(
            self.program,
            input_dtypes=self._input_dtypes,
            output_names=outputs,
            device=device,
            training=training,
            provided_names=provided_names,
        )

    def find_random_values(self) -> set[str]:
        return {name for op in self.program.ops if op.kind in RANDOM_OPS for name in op.outputs}

    def is_frozen(self, name: str) -> bool:
        return not self.program.trainable[name]

    def _rebuild_module(self, example: NamedValues, check_alternate_paths: bool) -> _RebuiltModule | str:
        """Load this graph's tensors into a copy of the original module, and verify its outputs on `example`.

        With `check_alternate_paths`, those must also run without error. Returns the reason if no candidate passes.
        """
        assert self._exporter
        if self.program.has_data_dependent_branches:
            example = self._example  # other samples may take another branch
        modified_names = {*self._tensors.overrides, *self.program.modified_tensors}
        tensors = convert_to_module_tensors(self._exporter.module, self.program, names=modified_names, mask=self._mask)
        if recurrent_path := _find_uneven_recurrent_layer(self._exporter.module, tensors):
            return f"its class needs the same width in all layers of {recurrent_path}"
        feed = {name: to_numpy(tensor) for name, tensor in example.items()}
        expected = self.run([feed], self.flow.outputs)[0]
        if self._device != "cpu":  # the module runs on the CPU, which draws other random numbers
            random_values = self.flow.find_downstream_values(self.find_random_values())
            expected = {name: value for name, value in expected.items() if name not in random_values}
        is_half_precision = any(tensor.dtype in HALF_PRECISION_DTYPES for tensor in self._tensors.base.values())
        tolerance = HALF_PRECISION_TOLERANCE if is_half_precision else self.tolerance
        args, kwargs = build_call_arguments(self.program, example)
        paths = self._exporter.capture.alternate_paths if check_alternate_paths else []
        reason = DEPTH_REASON if self.program.bypassed_parameters else WIDTH_REASON
        for module in self._exporter.iter_candidates(tensors, self.program, self._mask):
            try:
                with infer_instance_norm_channels(module), Float32Mode() if is_half_precision else nullcontext():
                    guarded_module = StatePreservingModule(module, self._exporter.capture.writes_parameters)
                    actual = get_named_outputs(guarded_module(*args, **kwargs))
            except RunError:
                continue
            if all(name in actual and is_close(expected[name], to_numpy(actual[name]), tolerance) for name in expected):
                traced_arguments = build_call_arguments(self.program, self._example)
                failing_path = next((path for path in paths if path.find_run_error(module, traced_arguments)), None)
                if not failing_path:
                    return _RebuiltModule(module, tensors)
                if reason == WIDTH_REASON:
                    reason = f"{failing_path.description}, {reason}"
        if self._has_pruned_multihead_attention(self._exporter.module):
            return "nn.MultiheadAttention does not support this pruning"
        return reason

    def _has_pruned_multihead_attention(self, module: nn.Module) -> bool:
        pruned_paths = {
            name.rpartition(".")[0]
            for name in self._tensors.overrides
            if self._mask and self._mask.get_axis_masks(name)
        }
        return any(
            isinstance(submodule, nn.MultiheadAttention) and path in pruned_paths
            for path, submodule in module.named_modules()
        )

    def get_unsupported_reason(self, suffix: str, example: Feed) -> str | None:
        if suffix.lower() == ".pt2" and self.program.has_packed_sequences:
            return PACKING_REASON
        if suffix.lower() in EXPORT_SUFFIXES:
            return BRANCH_REASON if self.program.has_data_dependent_branches else None
        if self._exporter is None or self.program.requires_graph_export:
            return f"its class does not support new layers; {EXPORT_HINT}"
        static_reason = self._exporter.get_unsupported_reason(self.program, self._mask)
        if static_reason or not example:
            return static_reason
        inputs = {name: to_torch(example[name], dtype=tensor.dtype) for name, tensor in self._example.items()}
        rebuilt = self._rebuild_module(inputs, check_alternate_paths=True)
        if not isinstance(rebuilt, str):
            return None
        return rebuilt if self.program.has_data_dependent_branches else f"{rebuilt}; {EXPORT_HINT}"

    def save(self, path: Path) -> int:
        if reason := self.get_unsupported_reason(path.suffix, {}):
            raise NnslimError(f"Nothing was written: {reason}.")
        if path.suffix.lower() in EXPORT_SUFFIXES:
            return self._export_graph(path)
        assert self._exporter
        rebuilt = self._rebuild_module(self._example, check_alternate_paths=True)
        if isinstance(rebuilt, str):
            raise NnslimError(f"Nothing was written: {rebuilt}; {EXPORT_HINT}.")
        self._exporter.save_module(
            rebuilt.module, path, modified_tensors=rebuilt.modified_tensors, program=self.program, mask=self._mask
        )
        return 0

    def _export_graph(self, path: Path) -> int:
        """Write a .pt2 or ONNX file, and return the number of parameters that the export dropped or folded.

        Exports the original forward() where possible, since the program may hold the example's sizes as constants.
        """
        program = self.program
        exporter = self._exporter
        has_unused_layers = program.untraced_parameters or program.auxiliary_outputs
        can_export_module = exporter and not (
            exporter.capture.reads_tensor_values
            or program.bypassed_parameters
            or program.requires_graph_export
            or program.stacked_parameters
            or (path.suffix.lower() == ".pt2" and has_unused_layers)  # the file would keep their parameters
        )
        is_unmodified = can_export_module and not (self._tensors.overrides or program.modified_tensors)
        traced = exporter.capture.exported if exporter and is_unmodified and path.suffix.lower() == ".onnx" else None
        rebuilt: _RebuiltModule | str | None = None
        if exporter and traced is not None:
            rebuilt = _RebuiltModule(exporter.module, {})
        elif can_export_module:
            rebuilt = self._rebuild_module(self._example, check_alternate_paths=False)
        if isinstance(rebuilt, _RebuiltModule):
            module = rebuilt.module
            traced_original = None
        else:
            module = ProgramModule(program)
            traced_original = ProgramModule(exporter.capture.program) if exporter else None
        dropped_count = self._count_unused_parameters()
        resizable_axes = []
        if exporter:
            resizable_axes = find_resizable_axes(
                module, program, self._example, original=exporter.module, traced_original=traced_original
            )
        folded_count = save_exported(
            module, path, program=program, example=self._example, resizable_axes=resizable_axes, traced=traced
        )
        return dropped_count + folded_count

    def _count_unused_parameters(self) -> int:
        """Count the parameter elements that the main outputs do not depend on."""
        program = self.program
        required_indices = self.flow.find_required_nodes(program.outputs)
        required_names = {name for index in required_indices for name in program.ops[index].inputs}
        auxiliary_names = [
            name for name in self.structure.parameters if self.flow.use_counts[name] and name not in required_names
        ]
        return sum(self._tensors[name].numel() for name in (*program.untraced_parameters, *auxiliary_names))


def _find_uneven_recurrent_layer(module: nn.Module, tensors: Mapping[str, torch.Tensor]) -> str | None:
    """Return the path of a stacked recurrent module whose layers `tensors` would give different widths, or None."""
    for path, submodule in module.named_modules():
        if isinstance(submodule, nn.RNNBase):
            weights = [item for item in submodule.named_parameters(path) if "weight_hh" in item[0]]
            if len({tensors.get(name, weight).shape for name, weight in weights}) > 1:
                return path or type(submodule).__name__
    return None


def _select_columns(tensor: torch.Tensor, axis: int, columns: torch.Tensor) -> torch.Tensor:
    return tensor.index_select(axis, columns.to(tensor.device))
