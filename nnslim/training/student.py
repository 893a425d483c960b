"""The student: the trainable tensors of a model, and its forward pass as a function of them."""

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch

from nnslim.data.predictor import BatchingPolicy, OutputSpec
from nnslim.data.samples import SampleSet
from nnslim.errors import NnslimError, TrainingDivergedError, summarize_error
from nnslim.formats.base import DifferentiableFunction, ModelGraph
from nnslim.graph.dependency_graph import Layer
from nnslim.training.frozen_prefix import TensorDict, compute_prefix_outputs, find_prefix_outputs
from nnslim.utils.tensors import to_torch

_INITIAL_VALUE_BY_ROLE = {"scale": 1.0, "shift": 0.0, "slope": 0.25}


@dataclass(frozen=True, kw_only=True)
class ExecutionConfig:
    """How a forward pass runs."""

    use_bfloat16: bool = False  # autocast
    use_channels_last: bool = False  # the memory format of image inputs, which convolutions propagate
    use_recording: bool = False  # see `RecordedFunction`


DEFAULT_EXECUTION = ExecutionConfig()


class ForwardPass:
    """Computes the outputs in `output_specs` of `network` from tensors on `device`."""

    def __init__(
        self,
        network: ModelGraph,
        batching: BatchingPolicy,
        output_specs: Sequence[OutputSpec],
        device: str,
        *,
        training: bool = False,
        config: ExecutionConfig = DEFAULT_EXECUTION,
    ) -> None:
        """`training` enables dropout and batch statistics."""
        self.network = network
        self.batching = batching
        self.output_specs = output_specs
        self.device = device
        self._config = config
        self.function = network.to_differentiable([spec.value_name for spec in output_specs], device, training=training)
        self.statistics: TensorDict = {}  # batch norm running statistics; tracked only after reinitialization

    def prepare_inputs(self, samples: SampleSet) -> TensorDict:
        """Return the input tensors for `samples`. With a fixed batch size, the batches are stacked on a new axis 0."""
        input_names = self.function.inputs
        is_fixed_batch = bool(self.batching.fixed_batch_size)
        feeds = self.batching.build_feeds(samples) if is_fixed_batch else [self.batching.build_feed(samples)]
        if not set(input_names) <= feeds[0].keys():
            feeds = self.network.run(feeds, input_names)  # non-differentiable preprocessing
        return {
            name: self.to_input_tensor(np.stack([feed[name] for feed in feeds]) if is_fixed_batch else feeds[0][name])
            for name in input_names
        }

    def __call__(
        self, inputs: TensorDict, sample_count: int, weights: Mapping[str, torch.Tensor]
    ) -> list[torch.Tensor]:
        """Return the batch-first outputs for `inputs`, which hold `sample_count` samples, using `weights`."""

        function = self._select_function(inputs)

        def run_forward(batch_inputs: TensorDict) -> list[torch.Tensor]:
            values = {**batch_inputs, **weights, **self.statistics}
            if not self._config.use_bfloat16:
                return function(values)
            with torch.autocast(self.device.partition(":")[0], torch.bfloat16, cache_enabled=False):
                return [output.float() for output in function(values)]

        fixed_batch_size = self.batching.fixed_batch_size
        if not fixed_batch_size:
            if self._config.use_channels_last:
                inputs = {name: _to_channels_last(tensor) for name, tensor in inputs.items()}
            return [
                _to_batch_first(output, spec.batch_axis or 0, sample_count)
                for output, spec in zip(run_forward(inputs), self.output_specs, strict=True)
            ]
        try:
            outputs = torch.vmap(run_forward, randomness="different")(inputs)
        except (RuntimeError, ValueError) as error:
            raise NnslimError(
                f"The model cannot be trained at its fixed batch size of {fixed_batch_size}: {summarize_error(error)}. "
                "Export it with a dynamic batch axis, or prune without training."
            ) from error
        return [
            output.flatten(0, 1)[:sample_count] if output.ndim > 1 and output.shape[1] == fixed_batch_size else output
            for output in outputs
        ]

    def _select_function(self, inputs: TensorDict) -> DifferentiableFunction:
        return self.function

    def to_input_tensor(self, array: np.ndarray) -> torch.Tensor:
        """Copy `array` to the device, with floating-point values in float32."""
        return to_torch(array, self.device, torch.float32 if array.dtype.kind == "f" else None)


class Student(ForwardPass):
    """A forward pass with trainable copies of the weights."""

    def __init__(
        self,
        network: ModelGraph,
        batching: BatchingPolicy,
        output_specs: Sequence[OutputSpec],
        device: str,
        *,
        reinitialize: bool = False,
        added_tensors: Sequence[str] = (),
        frozen_tensors: Collection[str] = (),
        config: ExecutionConfig = DEFAULT_EXECUTION,
        prefix_key: object = None,
    ) -> None:
        """Load the parameters and `added_tensors` that the outputs depend on, except for `frozen_tensors`.

        `reinitialize` draws random weights and enables dropout and batch statistics. Students whose `prefix_key` is
        the same object differ only in their trainable tensors, so a dataset runs their frozen prefix once.
        """
        super().__init__(network, batching, output_specs, device, training=reinitialize, config=config)
        flow = network.flow
        output_names = [spec.value_name for spec in output_specs]
        used_names = {name for index in flow.find_required_nodes(output_names) for name in flow.nodes[index].inputs}
        trainable_names = [
            name
            for name in (*network.structure.parameters, *added_tensors)
            if name in used_names and name not in frozen_tensors and (reinitialize or not network.is_frozen(name))
        ]
        if not trainable_names:
            raise NnslimError("Every parameter is frozen. Prune without training.")
        self.weights = {name: self._load_tensor(name).requires_grad_() for name in trainable_names}
        self.prefix_key = prefix_key
        self._is_reinitialized = reinitialize
        self._output_names = output_names
        self._prefix_names = find_prefix_outputs(network, output_names, self.weights)
        if reinitialize:
            self._initialize_weights()

    def run_frozen_prefix(self, inputs: TensorDict) -> TensorDict:
        """Return values whose rows can replace those of `inputs`, a whole dataset, and save work in each step."""
        if self._is_reinitialized or self.device != "cpu" or inputs.keys() >= set(self._prefix_names):
            return inputs
        prefix = self.network.to_differentiable(self._prefix_names, self.device, training=False)
        return compute_prefix_outputs(prefix, self._prefix_names, inputs) or inputs

    def _select_function(self, inputs: TensorDict) -> DifferentiableFunction:
        return self.function if inputs.keys() >= set(self.function.inputs) else self._function_after_prefix

    @cached_property
    def _function_after_prefix(self) -> DifferentiableFunction:
        return self.network.to_differentiable(
            self._output_names, self.device, training=False, provided_names=self._prefix_names
        )

    def _load_tensor(self, name: str) -> torch.Tensor:
        return to_torch(np.array(self.network.read_tensor(name), np.float32, order="C"), self.device)

    @torch.no_grad()
    def _initialize_weights(self) -> None:
        """Apply the torch.nn defaults: weights uniform in ±1 / sqrt(fan-in), scales 1 and shifts 0."""
        graph = self.network.structure
        for name, weight in self.weights.items():
            role = graph.parameters.get(name, "weight")
            constant = _INITIAL_VALUE_BY_ROLE.get(role)
            if role == "other" and weight.squeeze().ndim <= 1:
                constant = float(weight.mean() > 0.1)  # the scale (1) or shift (0) of a custom normalization
            if constant is None:
                bound = 1 / math.sqrt(weight.shape[-1] if weight.ndim else 1)
                weight.uniform_(-bound, bound)
            else:
                weight.fill_(constant)
        for layer in reversed(graph.layers):
            if layer.weight.tensor not in self.weights:
                continue
            weight = self.weights[layer.weight.tensor]
            row_count = self.network.read_tensor(layer.bias.tensor).size if layer.bias else self._count_rows(layer)
            bound = 1 / math.sqrt(max(weight.numel() / row_count, 1))
            if layer.kind == "embedding":
                weight.normal_()
            else:
                weight.uniform_(-bound, bound)
            if layer.bias and layer.bias.tensor in self.weights:
                self.weights[layer.bias.tensor].uniform_(-bound, bound)
        for _, mean_name, variance_name in graph.batch_norm_statistics:
            self.statistics[mean_name] = self._load_tensor(mean_name).zero_()
            self.statistics[variance_name] = self._load_tensor(variance_name).fill_(1)

    def _count_rows(self, layer: Layer) -> float:
        """Return the row count of `layer` in this network, which may have been pruned since it was traced."""
        graph = self.network.structure
        tensor = layer.weight.tensor
        units = graph.units.get(tensor, {})
        sizes = zip(self.weights[tensor].shape, graph.shapes[tensor], strict=True)
        kept_fractions = [
            size / traced_size
            for axis, (size, traced_size) in enumerate(sizes)
            if axis in units and np.isin(units[axis], layer.row_units).all()
        ]
        return len(layer.row_units) * min(kept_fractions, default=1)

    def create_snapshot(self) -> ModelGraph:
        """Return a copy of the network with the current weights and running statistics.

        Raises `TrainingDivergedError` if one of them is not finite.
        """
        tensors = self.weights | self.statistics
        if not all(tensor.isfinite().all() for tensor in tensors.values()):
            raise TrainingDivergedError("Training ran into NaN or infinity. Try a lower --lr or a larger --batch-size.")
        network = self.network.replace_tensors({})
        for name, tensor in tensors.items():
            network.write_tensor(name, tensor.numpy(force=True).copy())
        return network


def _to_channels_last(tensor: torch.Tensor) -> torch.Tensor:
    has_channels_first = tensor.ndim == 4 and tensor.shape[1] < tensor.shape[3]
    return tensor.to(memory_format=torch.channels_last) if has_channels_first else tensor


def _to_batch_first(output: torch.Tensor, batch_axis: int, sample_count: int) -> torch.Tensor:
    if batch_axis:
        output = output.movedim(batch_axis, 0)
    return output if len(output) == sample_count else output.unflatten(0, (sample_count, -1))
