"""An exported module as a list of ATen ops, which can be edited and partially executed."""

import copy
import operator
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field, replace
from functools import cached_property
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, OutputKind
from torch.fx import GraphModule, Node
from torch.fx.node import map_aggregate
from torch.utils import _pytree as pytree

from nnslim.formats.torch.log_suppression import suppress_library_output
from nnslim.formats.torch.outputs import get_output_names
from nnslim.formats.torch.recurrent_op import PACKED_FUNCTIONS, lower_recurrent_ops
from nnslim.graph.dataflow import DataflowGraph, DataflowNode
from nnslim.utils.tensors import HALF_PRECISION_DTYPES

aten = torch.ops.aten
NamedValues = dict[str, Any]
CallArguments = tuple[tuple[Any, ...], NamedValues]  # (args, kwargs)


@dataclass(frozen=True)
class ValueRef:
    """An op argument that refers to an input, a stored tensor or another op's output."""

    name: str


@dataclass(frozen=True, eq=False)
class AtenOp:
    """One call in a program."""

    target: Callable[..., Any]
    args: tuple[Any, ...]  # with every default filled in
    kwargs: dict[str, Any] = field(default_factory=dict)
    _: KW_ONLY
    outputs: tuple[str, ...]
    returns_sequence: bool = False

    @property
    def kind(self) -> str:
        """The operator name without its overload."""
        return getattr(self.target, "__name__", "").split(".")[0]

    @cached_property
    def inputs(self) -> tuple[str, ...]:
        """The names of the values that the arguments refer to."""
        leaves: list[Any] = []
        map_aggregate((self.args, self.kwargs), leaves.append)
        return tuple(leaf.name for leaf in leaves if isinstance(leaf, ValueRef))

    def replace_args(self, changes: Mapping[int, Any]) -> "AtenOp":
        """Return a copy with the positional arguments in `changes` replaced, by index."""
        return replace(self, args=tuple(changes.get(index, arg) for index, arg in enumerate(self.args)))

    def replace_named_args(self, **changes: Any) -> "AtenOp":
        """Return a copy with arguments replaced by schema name. Names that the schema lacks are ignored."""
        schema = getattr(self.target, "_schema", None)
        names = [argument.name for argument in getattr(schema, "arguments", ())]
        return self.replace_args({names.index(name): value for name, value in changes.items() if name in names})

    def rename_inputs(self, renames: Mapping[str, str]) -> "AtenOp":
        """Return the op with each input in `renames` replaced by the value that it maps to."""
        if renames.keys().isdisjoint(self.inputs):
            return self

        def rename_leaf(leaf: Any) -> Any:
            return ValueRef(renames.get(leaf.name, leaf.name)) if type(leaf) is ValueRef else leaf

        arguments: Any = map_aggregate((self.args, self.kwargs), rename_leaf)
        args, kwargs = arguments
        return replace(self, args=args, kwargs=dict(kwargs))


@dataclass(frozen=True)
class WeightNormSpec:
    """The names of the two parameters of a weight-normalized weight, and the axis that the gain runs along."""

    direction: str
    gain: str
    axis: int


@dataclass(frozen=True, kw_only=True)
class AlternateWeights:
    """The stored tensors that were first traced on one alternate path through forward()."""

    description: str  # completes "runs only ..."
    names: frozenset[str]
    is_training_only: bool


@dataclass(eq=False, kw_only=True)
class AtenProgram:
    """Ops in topological order, their stored tensors, and how those tensors map to the original module's."""

    ops: list[AtenOp]
    tensors: Mapping[str, torch.Tensor]  # by their names in the module
    inputs: list[str]
    outputs: list[str]
    trainable: dict[str, bool]  # parameter name -> requires_grad
    weight_norms: dict[str, WeightNormSpec]  # by the name of the computed weight
    call_spec: Any  # the pytree specs of the arguments and the output
    argument_leaves: list[Any] = field(default_factory=list)  # the flattened arguments of the traced call
    dynamic_axes: dict[str, list[int]] = field(default_factory=dict)  # by input name
    masked_weights: set[str] = field(default_factory=set)  # stored in the module as NAME_orig and NAME_mask
    spectral_norms: dict[str, tuple[str, str]] = field(default_factory=dict)  # weight -> (source parameter, u vector)
    stacked_parameters: dict[str, list[str]] = field(
        default_factory=dict
    )  # module parameter -> its slices in `tensors`
    expert_token_fractions: dict[str, float] = field(default_factory=dict)  # experts module -> tokens routed to each
    untraced_parameters: list[str] = field(default_factory=list)
    has_data_dependent_branches: bool = False
    bypassed_parameters: frozenset[str] = frozenset()  # those of removed blocks
    modified_tensors: frozenset[str] = frozenset()  # those that differ from the module's
    requires_graph_export: bool = False  # the original class cannot represent the program
    auxiliary_outputs: list[str] = field(default_factory=list)  # discarded, or computed only on alternate paths
    alternate_weights: list[AlternateWeights] = field(default_factory=list)

    @cached_property
    def dataflow(self) -> DataflowGraph:
        return DataflowGraph([DataflowNode(op.inputs, op.outputs) for op in self.ops], self.inputs, self.outputs)

    @property
    def has_packed_sequences(self) -> bool:
        return any(op.target in PACKED_FUNCTIONS.values() for op in self.ops)

    def eliminate_dead_ops(self) -> "AtenProgram":
        """Return a copy without the ops that no output or auxiliary output depends on."""
        live_indices = self.dataflow.find_required_nodes(self.outputs + self.auxiliary_outputs)
        return replace(self, ops=[self.ops[index] for index in live_indices])

    def alias_values(self, aliases: Mapping[str, str]) -> "AtenProgram":
        """Return a copy in which each key of `aliases` is an alias of its value. The former result goes unused."""
        ops = []
        for op in self.ops:
            outputs = tuple(f"{name}.unused" if name in aliases else name for name in op.outputs)
            ops.append(replace(op, outputs=outputs))
            for name in op.outputs:
                if name in aliases:
                    ops.append(AtenOp(aten.alias.default, (ValueRef(aliases[name]),), outputs=(name,)))
        return replace(self, ops=ops)

    def create_plan(
        self, output_names: Sequence[str], input_names: Iterable[str], device: str, upcast: bool = True
    ) -> "ExecutionPlan":
        """Return a plan that computes `output_names` from `input_names`, which may include intermediate values."""
        required_indices = self.dataflow.find_required_nodes(output_names, set(input_names))
        return ExecutionPlan([self.ops[index] for index in required_indices], output_names, device, upcast=upcast)


class ExecutionPlan:
    """Ops whose device literals are set to `device` and, with `upcast`, whose half-precision dtypes are float32."""

    def __init__(self, ops: Sequence[AtenOp], output_names: Sequence[str], device: str, upcast: bool) -> None:
        self.output_names = output_names
        self.ops: list[AtenOp] = []
        for op in ops:
            args, kwargs = _convert_arguments(op, device, upcast)
            self.ops.append(replace(op, args=args, kwargs=kwargs))
        self._dead_names: list[list[str]] = [[] for _ in ops]  # the values to free after each op
        last_use_index = {name: index for index, op in enumerate(ops) for name in op.inputs}
        for name in last_use_index.keys() - set(output_names):
            self._dead_names[last_use_index[name]].append(name)

    def run(
        self, inputs: NamedValues, load_tensor: Callable[[str], Any], observe: Callable[[Any], Any] | None = None
    ) -> NamedValues:
        """Execute the ops and return the outputs by name. `load_tensor` supplies stored tensors that `inputs` lacks.

        With `observe`, return `observe(value)` for every computed value instead.
        """
        values = dict(inputs)
        observations = {}

        def resolve_argument(argument: Any) -> Any:
            if type(argument) is ValueRef:
                return values[argument.name] if argument.name in values else load_tensor(argument.name)
            return [resolve_argument(item) for item in argument] if isinstance(argument, list | tuple) else argument

        for op, dead_names in zip(self.ops, self._dead_names, strict=True):
            result = op.target(  # no local holds the arguments, so they are freed with `dead_names`
                *map(resolve_argument, op.args), **{key: resolve_argument(item) for key, item in op.kwargs.items()}
            )
            for name, value in zip(op.outputs, result if op.returns_sequence else [result], strict=False):
                values.setdefault(name, value)
                if observe:
                    observations[name] = observe(value)
            for name in dead_names:
                values.pop(name, None)
        return observations if observe else {name: resolve_argument(ValueRef(name)) for name in self.output_names}


def _convert_literal(literal: Any, device: str, upcast: bool) -> Any:
    """Convert a device or dtype literal, recursing into the subgraph of a no_grad, autocast or cond block."""
    if isinstance(literal, torch.dtype):
        return torch.float32 if upcast and literal in HALF_PRECISION_DTYPES else literal
    if isinstance(literal, GraphModule):
        children = {name: _convert_literal(child, device, upcast) for name, child in literal.named_children()}
        graph = copy.deepcopy(literal.graph)
        for node in graph.nodes:
            node.args, node.kwargs = _convert_arguments(node, device, upcast)
        return GraphModule({**literal._buffers, **children}, graph)
    return torch.device(device) if isinstance(literal, torch.device) else literal


def _convert_arguments(call: AtenOp | Node, device: str, upcast: bool) -> Any:
    """Return the (args, kwargs) of `call` with their literals converted."""
    converted: Any = map_aggregate((call.args, call.kwargs), lambda literal: _convert_literal(literal, device, upcast))
    args, kwargs = converted
    if getattr(call.target, "__name__", "") == "wrap_with_autocast":
        autocast_dtype = call.args[1]  # never upcast
        args = (torch.device(device).type, autocast_dtype, *args[2:])
    return args, kwargs


def convert_exported_program(exported: ExportedProgram, input_names: Sequence[str] = ()) -> AtenProgram:
    """Convert `exported` to a program without in-place ops. `input_names` overrides the names of its tensor inputs."""
    if not all(_can_functionalize(node) for node in exported.graph.nodes if _is_inplace(node)):
        with suppress_library_output():
            exported = exported.run_decompositions({})
    lower_recurrent_ops(exported)
    program = AtenProgram(
        ops=[], tensors={}, inputs=[], outputs=[], trainable={}, weight_norms={}, call_spec=exported.call_spec
    )
    node_values = _add_placeholders(program, exported, input_names)
    for node in exported.graph.nodes:
        if node.op == "get_attr":
            node_values[node] = getattr(exported.graph_module, str(node.target))
        elif node.op == "call_function" and node not in node_values:
            _add_op(program, node, node_values)
    _add_outputs(program, exported, node_values)
    program.auxiliary_outputs = _find_discarded_outputs(program)
    program = program.eliminate_dead_ops()
    used_norms = [norm for name, norm in program.weight_norms.items() if program.dataflow.use_counts[name]]
    norm_parameters = [name for norm in used_norms for name in (norm.direction, norm.gain)]
    traced_names = {*program.dataflow.use_counts, *program.weight_norms, *norm_parameters}
    return replace(program, untraced_parameters=[name for name in program.trainable if name not in traced_names])


def upcast_tensor(tensor: torch.Tensor) -> torch.Tensor:
    """Convert a half-precision tensor to float32, and return any other unchanged."""
    return tensor.float() if tensor.dtype in HALF_PRECISION_DTYPES else tensor


def _get_storage_key(tensor: torch.Tensor) -> object:
    """Return a key that is equal for tied tensors."""
    return (tensor.data_ptr(), tensor.shape, tensor.stride()) if tensor.numel() else id(tensor)


def _add_placeholders(program: AtenProgram, exported: ExportedProgram, input_names: Sequence[str]) -> dict[Node, Any]:
    """Add the stored tensors and the inputs to `program`, and return the op argument for each placeholder node."""
    state = exported.state_dict | exported.constants
    placeholders = [node for node in exported.graph.nodes if node.op == "placeholder"]
    default_names = _get_default_input_names(exported)
    node_values: dict[Node, Any] = {}
    tensors: dict[str, torch.Tensor] = {}
    names_by_storage: dict[object, str] = {}
    for node, spec in zip(placeholders, exported.graph_signature.input_specs, strict=True):
        value = node.meta.get("val")
        if spec.kind != InputKind.USER_INPUT:
            tensor = state[str(spec.target)]
            name = names_by_storage.setdefault(_get_storage_key(tensor), str(spec.target))  # tied weights share a name
            tensors[name] = tensor.detach()
            node_values[node] = ValueRef(name)
            if spec.kind == InputKind.PARAMETER:
                program.trainable[name] = tensor.requires_grad
            continue
        if isinstance(value, torch.Tensor):
            name = input_names[len(program.inputs)] if input_names else default_names[len(program.argument_leaves)]
            program.inputs.append(name)
            program.dynamic_axes[name] = [axis for axis, size in enumerate(value.shape) if not isinstance(size, int)]
            value = ValueRef(name)
        node_values[node] = value
        program.argument_leaves.append(value)
    program.tensors = tensors
    return node_values


def _get_default_input_names(exported: ExportedProgram) -> list[str]:
    """Return the placeholder names, with the entries of a dict argument named by key if all names stay unique."""
    names = [spec.arg.name for spec in exported.graph_signature.input_specs if spec.kind == InputKind.USER_INPUT]
    args, kwargs = pytree.tree_unflatten(names, exported.call_spec.in_spec)
    keyed_names = []
    for path, name in pytree.tree_flatten_with_path((*args, *kwargs.values()))[0]:
        key = getattr(path[-1], "key", None)
        keyed_names.append(key if isinstance(key, str) else name)
    return keyed_names if len(set(keyed_names)) == len(keyed_names) else names


def _add_op(program: AtenProgram, node: Node, node_values: dict[Node, Any]) -> None:
    """Append the op for `node` to `program`, and record its outputs in `node_values`."""
    target: Any = _get_functional_overload(node) if _is_inplace(node) else node.target
    arguments: Any = map_aggregate(
        (node.args, node.kwargs), lambda item: node_values[item] if isinstance(item, Node) else item
    )
    args = list(arguments[0])
    kwargs = dict(arguments[1])
    if isinstance(target, torch._ops.OpOverload):
        positional = [argument for argument in target._schema.arguments if not argument.kwarg_only]
        args += [kwargs.pop(argument.name, argument.default_value) for argument in positional[len(args) :]]
    if target is aten._weight_norm.default and all(arg.name in program.tensors for arg in args[:2]):
        norm = WeightNormSpec(direction=args[0].name, gain=args[1].name, axis=args[2])
        node_values[node] = ValueRef(_fold_weight_norm(program, norm))
        return
    node_values[node] = ValueRef(f"%{node.name}")
    value: Any = node.meta.get("val")
    outputs = [f"%{node.name}"]
    returns_sequence = isinstance(value, list | tuple) and all(user.target is operator.getitem for user in node.users)
    if returns_sequence:
        outputs = [f"%{node.name}.{index}" for index in range(len(value))]
        node_values |= {user: ValueRef(outputs[user.args[1]]) for user in node.users}  # type: ignore[index]
    program.ops.append(AtenOp(target, tuple(args), kwargs, outputs=tuple(outputs), returns_sequence=returns_sequence))


def _fold_weight_norm(program: AtenProgram, norm: WeightNormSpec) -> str:
    """Store the weight that `norm` computes in `program`, and return its name."""
    name = norm.direction.replace("parametrizations.", "").removesuffix(".original1").removesuffix("_v")
    tensors = program.tensors
    assert isinstance(tensors, dict)
    tensors[name] = aten._weight_norm.default(tensors[norm.direction], tensors[norm.gain], norm.axis)
    program.weight_norms[name] = norm
    program.trainable[name] = program.trainable[norm.direction]
    return name


def _add_outputs(program: AtenProgram, exported: ExportedProgram, node_values: dict[Node, Any]) -> None:
    """Append an alias op that names each user output. Constant outputs are omitted."""
    results = zip(exported.graph.output_node().args[0], exported.graph_signature.output_specs, strict=True)
    nodes = [node for node, spec in results if spec.kind == OutputKind.USER_OUTPUT]
    dummy_output = pytree.tree_unflatten([0] * len(nodes), exported.call_spec.out_spec)
    for node, name in zip(nodes, get_output_names(dummy_output), strict=False):
        if isinstance(node, Node):
            program.ops.append(AtenOp(aten.alias.default, (node_values[node],), outputs=(name,)))
            program.outputs.append(name)


def _find_discarded_outputs(program: AtenProgram) -> list[str]:
    """Return the outputs of layers that run, but whose results forward() discards or only stores."""
    required_indices = program.dataflow.find_required_nodes(program.outputs)
    required_names = {name for index in required_indices for name in program.ops[index].inputs}
    return [
        op.outputs[0]
        for op in program.ops
        if op.outputs[0] in program.dataflow.input_dependent
        and any(name in program.trainable and name not in required_names for name in op.inputs)
    ]


def _is_inplace(node: Node) -> bool:
    return isinstance(node.target, torch._ops.OpOverload) and node.target._schema.is_mutable


def _is_view(node: Node) -> bool:
    return isinstance(node.target, torch._ops.OpOverload) and node.target.is_view


def _get_functional_overload(node: Node) -> Any:
    """Return the out-of-place form of an in-place op, such as add.Tensor for add_.Tensor, or None."""
    name, _, overload = node.target.__name__.partition(".")  # type: ignore[union-attr]
    return getattr(getattr(aten, name[:-1], None), overload, None) if name.endswith("_") else None


def _can_functionalize(node: Node) -> bool:
    """Return whether an in-place op can be replaced by its out-of-place form: no view aliases the mutated tensor."""
    mutated = node.args[0]
    if not isinstance(mutated, Node) or not isinstance(mutated.target, torch._ops.OpOverload):
        return False
    return (
        mutated.meta["val"].dtype == node.meta["val"].dtype
        and not node.target.__name__.startswith("copy_")  # type: ignore[union-attr]
        and _get_functional_overload(node) is not None
        and not _is_view(mutated)
        and not any(map(_is_view, mutated.users))
    )
