"""Run an ONNX graph as a differentiable function of torch tensors."""

import functools
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from nnslim.errors import NnslimError
from nnslim.formats.onnx.executor import MAX_EMBEDDED_SIZE, PartitionedExecutor
from nnslim.formats.onnx.graph import FlatGraph, get_branch_key, get_name
from nnslim.formats.onnx.torch_ops.binding import BoundOperator, UnsupportedNodeError, bind_operator
from nnslim.formats.onnx.torch_ops.shapes import DTYPES, to_torch

ValueKey = str | tuple[str, str]  # a value's name, optionally with the representation that a node needs
LITERAL = "literal"
HOST = "host"
DEVICE = "device"
MAX_UPLOADED_BYTES = 64 << 20  # of the values that depend only on shapes, such as position ids and causal masks


class _Instruction(NamedTuple):
    function: Callable[..., Any]
    inputs: list[ValueKey]
    outputs: list[str]
    expired_keys: list[ValueKey]  # no later instruction reads these


class _ValueStore(dict[ValueKey, Any]):
    """The values of one call. `fetch` looks up or converts a missing key on demand."""

    fetch: Callable[["_ValueStore", ValueKey], Any]

    def __missing__(self, key: ValueKey) -> Any:
        return self.fetch(self, key)


class DifferentiableGraph:
    """The ONNX implementation of DifferentiableFunction. Gradients flow from `outputs` to `parameters`."""

    def __init__(
        self,
        graph: FlatGraph,
        parameters: Collection[str],
        outputs: Sequence[str],
        device: str,
        training: bool,
        *,
        provided_names: Collection[str] = (),
    ) -> None:
        self._graph = graph
        self._parameters = set(parameters)
        self._outputs = outputs
        self._device = torch.device(device)
        self._operators: dict[int, BoundOperator] = {}
        self._constants: dict[ValueKey, Any] = {"": None}
        self._uploaded_values: dict[object, torch.Tensor] = {}
        self._upload_bytes_left = MAX_UPLOADED_BYTES
        self._plans: dict[tuple[str, ...], list[_Instruction]] = {}
        dataflow = graph.dataflow
        self._external_values = self._bind_nodes(training, provided_names)
        required_indices = dataflow.find_required_nodes(outputs, {*self._external_values, *provided_names})
        consumed_names = set(outputs).union(*(dataflow.nodes[index].inputs for index in required_indices))
        self.inputs = [
            name
            for name in (*dataflow.inputs, *self._external_values)
            if name in consumed_names and name in dataflow.input_dependent
        ]
        declared_dtypes = {get_name(value): value.dtype for value in graph.model.graph.inputs}
        declared_dtypes |= {name: graph.get_tensor(name).dtype for name in graph.stored_values}
        self._dtypes = {name: DTYPES[dtype] for name, dtype in declared_dtypes.items() if dtype in DTYPES}

    def __call__(
        self,
        values: Mapping[str, torch.Tensor],
        captured: dict[str, torch.Tensor] | None = None,
    ) -> list[torch.Tensor]:
        provided_names = tuple(values)
        if provided_names not in self._plans:
            self._plans[provided_names] = self._create_plan({*provided_names, *self._external_values})
        store = _ValueStore()
        store.fetch = self._fetch_value
        for name, value in values.items():
            dtype = self._dtypes.get(name, torch.float32 if value.is_floating_point() else value.dtype)
            store[name] = value if value.dtype is dtype else value.to(dtype)
        for function, inputs, outputs, expired_keys in self._plans[provided_names]:
            result = function(*[store[key] for key in inputs])
            if isinstance(result, torch.Tensor):
                store[outputs[0]] = result
            else:
                store.update((name, value) for name, value in zip(outputs, result, strict=False) if name)
            if captured:
                captured.update({name: store[name] for name in captured.keys() & outputs})
            for key in expired_keys:
                del store[key]
        return [store[name] for name in self._outputs]

    def _bind_nodes(self, training: bool, provided_names: Collection[str]) -> list[str]:
        """Bind each required node to a torch function, and return the values that only ONNX Runtime can compute."""
        dataflow = self._graph.dataflow
        trainable_values = dataflow.find_downstream_values(self._parameters)
        external_values: list[str] = []
        unsupported: dict[str, None] = {}
        for index in dataflow.find_required_nodes(self._outputs, provided_names):
            try:
                self._operators[index] = self._bind_node(index, training)
            except UnsupportedNodeError as error:
                reads_only_shape = self._graph.nodes[index].op_type in ("RandomNormalLike", "RandomUniformLike")
                if reads_only_shape or trainable_values.isdisjoint(dataflow.nodes[index].inputs):
                    external_values += dataflow.nodes[index].outputs
                else:
                    unsupported[str(error)] = None
        if unsupported:
            raise NnslimError(
                f"This ONNX model cannot be trained: nnslim has no gradient for {', '.join(unsupported)}. "
                "Prune without --time and --epochs, or train the PyTorch model that it was exported from."
            )
        return external_values

    def _bind_node(self, index: int, training: bool) -> BoundOperator:
        node = self._graph.nodes[index]
        if node.op_type != "If":
            return bind_operator(node, self._graph, training)
        inlined_branches = [
            key for key in ("then_branch", "else_branch") if get_branch_key(node, key) in self._graph.inlined_branches
        ]
        if not inlined_branches:
            raise UnsupportedNodeError("If")
        results = [get_name(value) for key in inlined_branches for value in node.attributes[key].value.outputs]
        return BoundOperator(
            functools.partial(_select_branch, inlined_branches), [get_name(node.inputs[0]), *results], {0}
        )

    def _create_plan(self, provided_names: set[str]) -> list[_Instruction]:
        """Return the instructions that compute the outputs from `provided_names`."""
        dataflow = self._graph.dataflow
        uses_accelerator = self._device.type != "cpu"
        plan: list[_Instruction] = []
        host_names: set[str] = set()
        for index in dataflow.find_required_nodes(self._outputs, provided_names):
            node = self._graph.nodes[index]
            function, input_names, literal_indices = self._operators[index]
            tensor_names = [
                name for input_index, name in enumerate(input_names) if name and input_index not in literal_indices
            ]
            runs_on_host = uses_accelerator and self._is_shape_arithmetic(tensor_names, host_names, provided_names)
            keys: list[ValueKey] = []
            for input_index, name in enumerate(input_names):
                if name and input_index in literal_indices:
                    keys.append((name, LITERAL))
                elif name and runs_on_host and name not in host_names:
                    keys.append((name, HOST))
                elif name in host_names and not runs_on_host:
                    keys.append((name, DEVICE))
                else:
                    keys.append(name)
            if uses_accelerator and (runs_on_host or node.op_type in ("Shape", "Size")):
                host_names.update(dataflow.nodes[index].outputs)
            output_names = [get_name(value) for value in node.outputs]
            plan.append(_Instruction(function=function, inputs=keys, outputs=output_names, expired_keys=[]))
        intermediates = {name for instruction in plan for name in instruction.outputs} - {"", *self._outputs}
        last_consumers = {
            key if isinstance(key, str) else key[0]: instruction for instruction in plan for key in instruction.inputs
        }
        for name in intermediates & last_consumers.keys():
            last_consumers[name].expired_keys.append(name)
        return plan

    def _is_shape_arithmetic(self, names: list[str], host_names: set[str], provided_names: set[str]) -> bool:
        """Return whether a node that reads `names` computes on shapes, and so runs on the host to avoid a GPU sync."""
        other_names = [name for name in names if name not in host_names]
        if any(
            name in provided_names or name in self._parameters or name not in self._graph.stored_values
            for name in other_names
        ):
            return False
        tensors = [self._graph.get_tensor(name) for name in other_names]
        is_integer_arithmetic = len(other_names) < len(names) or not any(
            tensor.dtype.is_floating_point() for tensor in tensors
        )
        return is_integer_arithmetic and all(tensor.size <= MAX_EMBEDDED_SIZE for tensor in tensors)

    def _fetch_value(self, store: _ValueStore, key: ValueKey) -> Any:
        name, representation = (key, DEVICE) if isinstance(key, str) else key
        if name in store and representation == DEVICE and store[name].device.type != self._device.type:
            return self._upload_shape_value(store[name])
        if name in store:
            return self._convert_tensor(store[name], representation)
        if key not in self._constants:
            if name in self._graph.dataflow.input_dependent:
                raise KeyError(name)
            with torch.inference_mode(False):  # a later call may need gradients
                tensor = to_torch(PartitionedExecutor(self._graph).compute_constant(name))
                self._constants[key] = self._convert_tensor(tensor, representation)
        return self._constants[key]

    def _upload_shape_value(self, tensor: torch.Tensor) -> torch.Tensor:
        """Copy a value that was computed from shapes to the device, only once: a CUDA graph cannot record the copy."""
        if tensor.requires_grad or tensor.nbytes > self._upload_bytes_left:
            return tensor.to(self._device)
        key = (tensor.shape, tensor.dtype, tensor.numpy().tobytes())
        if key not in self._uploaded_values:
            with torch.inference_mode(False):
                self._uploaded_values[key] = tensor.to(self._device)
            self._upload_bytes_left -= tensor.nbytes
        return self._uploaded_values[key]

    def _convert_tensor(self, tensor: torch.Tensor, representation: str) -> Any:
        if representation == LITERAL:
            return tensor.tolist()
        return tensor if representation == HOST else tensor.to(self._device)


def _select_branch(
    inlined_branches: list[str], condition: bool | list[bool], *results: torch.Tensor
) -> tuple[torch.Tensor, ...]:
    taken_branch = "then_branch" if torch.tensor(condition) else "else_branch"
    if taken_branch not in inlined_branches:
        raise NnslimError(
            "These samples take a branch of an If that the traced samples did not. Prune without --time and --epochs."
        )
    output_count = len(results) // len(inlined_branches)
    start = inlined_branches.index(taken_branch) * output_count
    return results[start : start + output_count]
