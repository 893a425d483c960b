"""Run a streaming model with its own state fed back, so that errors accumulate as they do in deployment."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from nnslim.config.compute_budget import get_compute_budget
from nnslim.data.predictor import OutputSpec, Predictor
from nnslim.data.samples import SampleSet
from nnslim.model import CACHE_NAME_PATTERN, STATE_NAME_PATTERN, RunnableModel, TracedModel

STEP_COUNT = 256
MIN_STEP_COUNT = 32
MAX_STREAM_COUNT = 16
MAX_SEQUENTIAL_STREAM_COUNT = 3  # for a model with a fixed batch size, which takes one call for each stream
MAX_ROLLOUT_MACS = 2e10
MAX_ORDERED_SAMPLES = 8192
BLOCKS_PER_STREAM = 2  # for the bootstrap
MATCH_RADIUS = 1e-4  # relative to the standard deviation of a state
MIN_MATCHED_FRACTION = 0.1


@dataclass(frozen=True, kw_only=True)
class Rollout:
    """Parallel streams of samples, in which each state input receives the previous call's state output."""

    samples: SampleSet
    indices: np.ndarray  # into `samples`, with shape (steps, streams)
    state_inputs: Mapping[str, str]  # the input that each state output is fed to
    state_specs: Mapping[str, OutputSpec]

    @property
    def first_scored_step(self) -> int:
        """The earlier steps only let the error accumulate."""
        return len(self.indices) // 2

    @property
    def block_ids(self) -> np.ndarray:
        """For each scored sample, an id that is equal within one block of one stream."""
        step_count, stream_count = self.indices[self.first_scored_step :].shape
        blocks = np.arange(step_count) * BLOCKS_PER_STREAM // step_count
        return (blocks[:, None] * stream_count + np.arange(stream_count)).ravel()

    def predict_batches(self, model: Predictor) -> Iterator[tuple[dict[str, np.ndarray], SampleSet]]:
        """Run every step, and yield the outputs and the samples of those that are scored."""
        model = replace(model, output_specs={**self.state_specs, **model.output_specs})
        states: dict[str, np.ndarray] = {}
        for step, indices in enumerate(self.indices):
            batch = SampleSet(self.samples.select_indices(indices).get_arrays() | states)
            values = model(batch)
            states = {input_name: values[name] for name, input_name in self.state_inputs.items()}
            if step >= self.first_scored_step:
                yield values, batch


def create_rollout(
    model: RunnableModel, original: Predictor, samples: SampleSet, ignored_outputs: Sequence[str]
) -> Rollout | None:
    """Return the rollout of `model` over `samples`, or None if no output is fed back to an input."""
    float_names = [
        spec.name
        for spec in model.specs
        if spec.name in samples.inputs
        and spec.batch_axis is not None
        and (spec.dtype or samples.inputs[spec.name].dtype).kind == "f"
    ]
    if len(samples.inputs) < 2 or not float_names or samples.is_ragged:
        return None
    names = [name for name in model.output_names if name not in ignored_outputs and not CACHE_NAME_PATTERN.search(name)]
    if not names:
        return None
    predictor = Predictor.from_example(original.run, original.batching, {name: name for name in names}, model.example)
    shapes = {name: array.shape[1:] for name, array in predictor(samples.take_first(1)).items()}
    pairs = [
        (name, input_name)
        for name, shape in shapes.items()
        for input_name in float_names
        if shape == samples.inputs[input_name].shape[1:] and not predictor.output_specs[name].is_batch_aggregate
    ]
    if not pairs:
        return None
    macs_per_sample = model.macs_per_sample if isinstance(model, TracedModel) else 1
    max_call_count = max(int(get_compute_budget().scale_work(MAX_ROLLOUT_MACS) / macs_per_sample), MIN_STEP_COUNT)
    samples = samples.take_first(min(len(samples), MAX_ORDERED_SAMPLES, max_call_count))
    outputs = predictor.select_outputs(*dict(pairs))(samples)
    inputs = samples.get_arrays()
    successors = {pair: _find_successors(outputs[pair[0]], inputs[pair[1]]) for pair in pairs}
    matched_pairs = [pair for pair in pairs if (successors[pair] >= 0).mean() >= MIN_MATCHED_FRACTION]
    named_pairs = [
        (name, input_name)
        for name, input_name in pairs
        if input_name != float_names[0]
        and (STATE_NAME_PATTERN.search(name) or (len(names) > 1 and STATE_NAME_PATTERN.search(input_name)))
    ]
    named_pairs.sort(key=lambda pair: not STATE_NAME_PATTERN.search(pair[0]))
    state_inputs: dict[str, str] = {}
    for name, input_name in [*matched_pairs, *named_pairs]:
        if input_name not in state_inputs.values():
            state_inputs.setdefault(name, input_name)
    if not state_inputs:
        return None
    order = _order_by_successors(successors[matched_pairs[0]]) if matched_pairs else np.arange(len(samples))
    step_count = min(STEP_COUNT, max_call_count)
    max_stream_count = MAX_SEQUENTIAL_STREAM_COUNT if original.batching.fixed_batch_size else MAX_STREAM_COUNT
    stream_count = min(max_stream_count, max_call_count // step_count, len(samples))
    starts = np.arange(stream_count) * len(samples) // stream_count
    return Rollout(
        samples=samples,
        indices=order[(np.arange(step_count)[:, None] + starts) % len(samples)],
        state_inputs=state_inputs,
        state_specs={name: predictor.output_specs[name] for name in state_inputs},
    )


def _find_successors(outputs: np.ndarray, inputs: np.ndarray) -> np.ndarray:
    """Return for each sample the index of another whose row of `inputs` is its row of `outputs`, or -1."""
    from scipy.spatial import KDTree

    if outputs.dtype.kind != "f":
        return np.full(len(outputs), -1)
    projection = np.random.default_rng(0).standard_normal((inputs[0].size, 6))
    queries, points = (np.nan_to_num(array.reshape(len(array), -1) @ projection) for array in (outputs, inputs))
    radius = MATCH_RADIUS * np.linalg.norm(points.std(axis=0))
    distances, indices = KDTree(points).query(queries, distance_upper_bound=radius)
    is_unchanged = np.linalg.norm(queries - points, axis=1) <= radius
    is_distinctive = np.bincount(indices)[indices] <= 2  # a common value, such as zero, is no evidence of a recording
    return np.where(np.isfinite(distances) & ~is_unchanged & is_distinctive & (inputs[0].size > 1), indices, -1)


def _order_by_successors(successors: np.ndarray) -> np.ndarray:
    """Return all indices, ordered so that each recorded stream is contiguous."""
    has_predecessor = np.isin(np.arange(len(successors)), successors)
    order: dict[int, None] = {}
    for index in np.argsort(has_predecessor, kind="stable").tolist():
        while index >= 0 and index not in order:
            order[index] = None
            index = int(successors[index])
    return np.array(list(order))
