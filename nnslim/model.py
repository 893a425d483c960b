"""The three stages of a model: loaded, verified to run on an example, and traced."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, TypeVar

import numpy as np

from nnslim.config.options import CommonOptions, ModelOptions
from nnslim.config.parsing import parse_list
from nnslim.data.dataset import Dataset, load_dataset
from nnslim.data.input_mapping import reshape_to_spec
from nnslim.data.padding import has_token_input
from nnslim.data.predictor import BatchingPolicy, Predictor, create_predictor
from nnslim.data.samples import SampleSet
from nnslim.errors import NnslimError, RunError
from nnslim.formats.base import ModelGraph, ModelHandler, find_non_finite_tensor
from nnslim.formats.inputs import Feed, InputSpec, get_fixed_batch_size
from nnslim.formats.loader import open_model_handler
from nnslim.formats.sentence_encoders import exclude_pooling_outputs
from nnslim.graph.counters import create_mac_counter
from nnslim.synthetic import batch_axes, dummy_inputs, text
from nnslim.utils import distributed
from nnslim.utils.progress import report_stage

T = TypeVar("T")
DENSE_PREDICTION_COUNT = 256
CACHE_NAME_PATTERN = re.compile(r"present|past_key_values|cache_params", re.IGNORECASE)
STATE_NAME_PATTERN = re.compile(
    r"state|cache|memory|recurrent|hidden|(^|_)[hc]_?(n|0|t|out|new|next)?\d*$", re.IGNORECASE
)


@dataclass(frozen=True)
class LoadedModel:
    """A model that has been opened but not run."""

    handler: ModelHandler
    specs: Sequence[InputSpec]
    device: str

    def remap_samples(self, samples: SampleSet, source_model: "LoadedModel") -> SampleSet:
        """Map the `samples` of `source_model` to this model's inputs: by name if possible, otherwise by position."""
        specs = {spec.name: spec for spec in self.specs}
        required_names = {spec.name for spec in self.specs if not spec.optional}
        if required_names <= set(samples.inputs):
            name_pairs = [(name, name) for name in samples.inputs if name in specs]
        else:
            name_pairs = list(zip(specs, samples.inputs, strict=False))
        origin = f"the inputs of {source_model.handler.name}"
        inputs = {
            name: reshape_to_spec(samples.inputs[source_name], specs[name], origin) for name, source_name in name_pairs
        }
        return replace(samples, inputs=inputs)

    def wrap_exported(self, handler: ModelHandler) -> "LoadedModel":
        """Wrap the `handler` of an export of this model, which may declare shapes and dtypes that a module does not."""
        declares_shapes = any(spec.shape for spec in handler.inputs)
        return LoadedModel(handler, handler.inputs if declares_shapes else self.specs, self.device)


@dataclass(frozen=True)
class RunnableModel(LoadedModel):
    """A model that has run successfully on the first `example_batch_size` samples of `example`."""

    example: SampleSet
    example_batch_size: int
    output_names: list[str]  # the likeliest primary output first

    @property
    def example_feed(self) -> Feed:
        return self.example.take_first(self.example_batch_size).build_feed(self.specs)

    @property
    def input_shapes(self) -> dict[str, list[int]]:
        """The input shapes of one example sample. Text keeps the padding that it was traced with."""
        axes = {spec.name: spec.batch_axis for spec in self.specs}
        return {
            name: self.get_single_sample_shape(array.shape, axes[name]) for name, array in self.example_feed.items()
        }

    def get_single_sample_shape(self, shape: Sequence[int], batch_axis: int | None) -> list[int]:
        """Convert a `shape` measured on the example batch to a batch of one."""
        return [size // self.example_batch_size if axis == batch_axis else size for axis, size in enumerate(shape)]

    def create_runtime_predictor(self) -> Predictor:
        """Create a predictor that uses the model's deployment runtime and omits cache and state outputs."""
        runtime = self.handler.create_runtime(self.device)

        def run_feeds(feeds: Sequence[Feed], output_names: Sequence[str]) -> list[Feed]:
            return [dict(zip(output_names, runtime(feed, output_names), strict=True)) for feed in feeds]

        batching = BatchingPolicy(self.specs, get_fixed_batch_size(self.specs))
        value_names = {name: name for name in self._exclude_state_outputs(run_feeds)}
        return Predictor.from_example(run_feeds, batching, value_names, self.example)

    def _exclude_state_outputs(self, run_feeds: Callable[[Sequence[Feed], Sequence[str]], list[Feed]]) -> list[str]:
        """Drop caches, and recurrent state: outputs named like state that have the shape of a secondary input."""
        names = [name for name in exclude_pooling_outputs(self.output_names) if not CACHE_NAME_PATTERN.search(name)]
        names = names or self.output_names[:1]
        feed = self.example_feed
        may_have_state = len(names) > 1 and len(feed) > 1
        state_candidates = [name for name in names if may_have_state and STATE_NAME_PATTERN.search(name)]
        values = run_feeds([feed], state_candidates)[0] if state_candidates else {}
        state_shapes = [array.shape for array in feed.values() if array.dtype.kind == "f"][1:]
        stateless_names = [name for name in names if name not in values or np.shape(values[name]) not in state_shapes]
        return stateless_names or names[:1]


@dataclass(frozen=True)
class TracedModel(RunnableModel):
    """A runnable model with its traced graph."""

    network: ModelGraph
    original: Predictor  # runs the unmodified `network`

    @property
    def batching(self) -> BatchingPolicy:
        return self.original.batching

    @cached_property
    def macs_per_sample(self) -> float:
        """The multiply-adds of one sample, at least 1."""
        return max(create_mac_counter(self.network.structure).count_for_plan({}) / self.example_batch_size, 1)

    @property
    def has_dense_predictions(self) -> bool:
        """Whether one sample gives hundreds of predictions, as a window of text or a segmented image does."""
        return self.network.structure.layers[-1].position_count >= DENSE_PREDICTION_COUNT * self.example_batch_size

    @property
    def verification_feed(self) -> Feed:
        """A feed with another batch size than the traced one where possible, to expose sizes traced as constants."""
        return self.batching.build_feed(self.batching.shorten_sequences(self.example.draw_subset(3).take_first(3)))

    def create_predictor(self, network: ModelGraph) -> Predictor:
        """Create a predictor for `network`, a transformed copy of this model's network."""
        if self.device == "cpu":
            return self.create_reference_predictor(network)
        from nnslim.formats.tensor_executor import TensorExecutor  # imports torch

        return replace(self.original, run=TensorExecutor(network, self.device).run_to_host)

    def create_reference_predictor(self, network: ModelGraph) -> Predictor:
        """Create a predictor that uses the operators of the model's own format, to verify a written file against."""
        return replace(self.original, run=network.run)

    def create_runtime_predictor(self) -> Predictor:
        """Use the traced graph for a stochastic model: a runtime resamples at each call and hides sampler inputs."""
        return self.original if self.network.find_random_values() else super().create_runtime_predictor()

    def load_exported(self, handler: ModelHandler) -> RunnableModel:
        """Prepare an export of this model for evaluation. It is traced only if the model is stochastic."""
        exported = self.wrap_exported(handler)
        if self.network.find_random_values():
            return trace_model(exported, self.example)
        return make_runnable(exported, self.example)

    def retrace_network(self, network: ModelGraph) -> "TracedModel":
        """Return a model whose original is the transformed `network`, with a new dependency graph."""
        network = self.handler.retrace_graph(network, self.example_feed, self.device)
        return replace(self, network=network, original=self.create_predictor(network))


def load_model(model: Any, options: ModelOptions) -> LoadedModel:
    """Open `model`, which is a path, a Hugging Face Hub name or a `torch.nn.Module`."""
    handler = open_model_handler(model, arch=options.arch, trust_code=options.trust_code, per_layer=options.per_layer)
    specs = _resolve_input_specs(handler, options)
    return LoadedModel(handler, specs, distributed.get_local_device(options.device.lower()))


def _resolve_input_specs(handler: ModelHandler, options: ModelOptions) -> list[InputSpec]:
    shapes = parse_list(options.input_shape, None)
    if shapes and all(map(str.isdecimal, shapes)):  # a list of sizes is a single shape
        shapes = [",".join(shapes)]
    return dummy_inputs.apply_input_shapes(batch_axes.infer_batch_axes(handler.inputs, handler), shapes)


def load_model_dataset(
    model: LoadedModel, options: CommonOptions, split_data: bool = True
) -> tuple[LoadedModel, Dataset]:
    """Load the data for `model`. Also returns the model, since one that takes a dict gets its inputs from the data."""
    declared_inputs = list(model.handler.inputs)
    dataset = load_dataset(model.handler, model.specs, options, split_data)
    if declared_inputs != list(model.handler.inputs):
        model = replace(model, specs=_resolve_input_specs(model.handler, options))
    return model, dataset


def load_models_for_comparison(
    models: Sequence[Any], options: CommonOptions
) -> tuple[LoadedModel, list[LoadedModel], Dataset]:
    """Return the first of `models`, the others, and the first's dataset, which `remap_samples` maps to the others."""
    reference, *others = [load_model(model, options) for model in models]
    reference, dataset = load_model_dataset(reference, options, split_data=False)
    for index, other in enumerate(others):
        if dataset.sample_sets and (set_dict_input_keys := getattr(other.handler, "set_dict_input_keys", None)):
            set_dict_input_keys(list(dataset.sample_sets[0].inputs))
            others[index] = replace(other, specs=_resolve_input_specs(other.handler, options))
    return reference, others, dataset


def make_runnable(model: LoadedModel, example: SampleSet | None) -> RunnableModel:
    """Check that `model` runs in its runtime on `example`, or on dummy inputs if there is none."""
    handler = model.handler
    runtime = handler.create_runtime(model.device)
    runnable, _ = _find_working_example(model, example, lambda feed: runtime(feed, handler.get_output_names(feed)[:1]))
    return runnable


def trace_model(model: LoadedModel, example: SampleSet | None, dynamic_shapes: bool = True) -> TracedModel:
    """Trace `model` on `example`, or on dummy inputs if there is none.

    With `dynamic_shapes=False` the graph need only support the example's shapes, which can be far faster to trace.
    """
    trace = model.handler.trace_graph if dynamic_shapes else model.handler.trace_static_graph
    with report_stage("Tracing the model"):
        runnable, network = _find_working_example(model, example, lambda feed: trace(feed, model.device))
    if tensor_name := find_non_finite_tensor(network):
        raise NnslimError(f"{model.handler.name} has NaN or infinite values in {tensor_name}. Use a valid checkpoint.")
    varying_names = [name for name in runnable.output_names if name in network.flow.input_dependent]
    runnable = replace(runnable, output_names=varying_names or runnable.output_names)
    output_names = runnable._exclude_state_outputs(network.run)
    value_names = _map_outputs_to_values(network, output_names, runnable.example_feed)
    original = create_predictor(network.run, runnable.specs, value_names, runnable.example, runnable.example_batch_size)
    traced = TracedModel(**vars(runnable), network=network, original=original)
    return replace(traced, original=traced.create_predictor(network))


def _find_working_example(
    model: LoadedModel, example: SampleSet | None, run_feed: Callable[[Feed], T]
) -> tuple[RunnableModel, T]:
    """Try `run_feed` on `example`, or on dummy inputs of several sizes, and return the first success and its result."""
    fixed_batch_size = get_fixed_batch_size(model.specs)
    first_error = None
    for batch_size in [fixed_batch_size] if fixed_batch_size else [2, 1]:
        for samples in [example] if example else dummy_inputs.iter_dummy_inputs(model.specs):
            try:
                feed = samples.take_first(batch_size).build_feed(model.specs)
                result = run_feed(feed)
            except RunError as error:
                first_error = first_error or error
                continue
            if not example:
                dummy_inputs.log_assumed_shapes(model.specs, samples)
            runnable = RunnableModel(
                handler=model.handler,
                specs=model.specs,
                device=model.device,
                example=samples,
                example_batch_size=batch_size,
                output_names=model.handler.get_output_names(feed),
            )
            return runnable, result
    next_step = "Check that the data matches the model's inputs." if example else "Pass --input-shape or --data."
    raise RunError(f"{first_error} {next_step}") from first_error


def _map_outputs_to_values(network: ModelGraph, output_names: Sequence[str], feed: Feed) -> dict[str, str]:
    """Map each output to the graph value to evaluate: itself or, for a sampled output, the sampler's inputs.

    An output with layers after the sampler maps to itself, because those layers would otherwise not be evaluated.
    """
    flow = network.flow
    random_values = flow.find_downstream_values(network.find_random_values())
    value_names = {}
    for name in output_names:
        nodes = [flow.nodes[index] for index in flow.find_required_nodes([name])] if name in random_values else []
        random_outputs = random_values.intersection(value for node in nodes for value in node.outputs)
        sampler_inputs = []
        if nodes and random_outputs.isdisjoint(layer.output for layer in network.structure.layers):
            random_nodes = [node for node in nodes if random_outputs.intersection(node.outputs)]
            deterministic_inputs = [
                value for node in random_nodes for value in node.inputs if value not in random_values
            ]
            sampler_inputs = filter_learned_float_values(network, deterministic_inputs, feed)
        for ordinal, value_name in enumerate(sampler_inputs or [name], 1):
            value_names[f"{name}#{ordinal}" if ordinal > 1 else name] = value_name
    return value_names


def filter_learned_float_values(network: ModelGraph, names: Sequence[str], feed: Feed) -> list[str]:
    """Return those of `names` that depend on a layer and are floating-point when `network` runs on `feed`."""
    learned_values = network.flow.find_downstream_values(layer.output for layer in network.structure.layers)
    names = [name for name in dict.fromkeys(names) if name in learned_values]
    values: Mapping[str, Any] = network.run([feed], names)[0] if names else {}
    return [name for name in names if np.asarray(values[name]).dtype.kind == "f"]


def is_language_model(predictor: Predictor, example: SampleSet) -> bool:
    """Return whether `predictor` takes token ids and predicts the next token at each position."""
    return has_token_input(predictor.batching.specs) and text.is_causal_language_model(predictor, example)
