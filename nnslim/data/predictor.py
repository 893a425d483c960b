"""Batched inference over a `SampleSet`, for models with a fixed or a dynamic batch size."""

import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from nnslim.config.compute_budget import get_compute_budget
from nnslim.data.samples import SampleSet
from nnslim.errors import RunError
from nnslim.formats.inputs import Feed, InputSpec, get_fixed_batch_size, move_batch_axis_first
from nnslim.utils.progress import track_progress

RunBatches = Callable[[Sequence[Feed], Sequence[str]], list[Feed]]
AGGREGATE_OUTPUT_SIZE = 256  # an output without a batch axis is truncated or padded to this many values
PROBE_LENGTH = 64  # tokens
MAX_GROUP_BYTES = 32 << 20  # inputs and outputs of the batches in one call of `Predictor.run`
MAX_SMALL_OUTPUT_RATIO = 4096  # covers a hidden state for each token, but not a vocabulary of logits


@dataclass(frozen=True)
class BatchingPolicy:
    """How samples are divided into feeds for one model."""

    specs: Sequence[InputSpec]
    fixed_batch_size: int | None  # the only batch size that the model accepts, if it has one
    has_small_outputs: bool = False  # at most MAX_SMALL_OUTPUT_RATIO output values for each input value

    def get_batch_size(self, samples: SampleSet) -> int:
        """Return `fixed_batch_size`, or else the default batch size of `samples`."""
        return self.fixed_batch_size or samples.get_default_batch_size(self.has_small_outputs)

    def build_feed(self, batch: SampleSet) -> Feed:
        """Return the feed for `batch`, repeating samples to reach `fixed_batch_size`."""
        if self.fixed_batch_size:
            batch = batch.take_first(self.fixed_batch_size)
        return batch.build_feed(self.specs)

    def build_feeds(self, samples: SampleSet) -> list[Feed]:
        """Return one feed for each batch of `samples`."""
        return [self.build_feed(batch) for batch in samples.iter_batches(self.get_batch_size(samples))]

    def shorten_sequences(self, samples: SampleSet) -> SampleSet:
        """Return `samples` with long token sequences cut to PROBE_LENGTH, for checks that any length serves."""
        mask_name = self.get_dynamic_mask_name(samples)
        if mask_name is None or samples.is_lazy:
            return samples
        arrays = samples.get_arrays()
        mask = arrays[mask_name]
        is_plain_text = mask.ndim == 2 and all(array.shape == mask.shape for array in arrays.values())
        if not is_plain_text or mask.shape[1] < 2 * PROBE_LENGTH or not mask[:, :PROBE_LENGTH].all():
            return samples
        return SampleSet({name: array[:, :PROBE_LENGTH] for name, array in arrays.items()})

    def get_dynamic_mask_name(self, samples: SampleSet) -> str | None:
        """Like `get_mask_name`, but None unless the model accepts a 2-D mask of any length."""
        mask_name = self.get_mask_name(samples)
        shape = next((spec.shape for spec in self.specs if spec.name == mask_name), None)
        return mask_name if shape and len(shape) == 2 and isinstance(shape[1], str) else None

    def get_mask_name(self, samples: SampleSet) -> str | None:
        """Return the name of the attention mask input, if `samples` has one."""
        return next((spec.name for spec in self.specs if spec.is_mask and spec.name in samples.inputs), None)


@dataclass(frozen=True)
class OutputSpec:
    """The graph value that holds an output, and its batch layout."""

    value_name: str
    batch_axis: int | None = None  # None if it could not be inferred
    is_batch_aggregate: bool = False  # one value for the batch, such as a loss or a list of detections

    def to_batch_first(self, output: np.ndarray, sample_count: int) -> np.ndarray:
        """Return `output` with `sample_count` samples along axis 0."""
        output = np.asarray(output)
        if output.dtype == np.float16:
            output = output.astype(np.float32)
        if self.is_batch_aggregate:
            values = output.ravel()[:AGGREGATE_OUTPUT_SIZE]
            if output.ndim:
                values = np.pad(values, (0, AGGREGATE_OUTPUT_SIZE - len(values)))
            return np.tile(values, (sample_count, 1))
        if self.batch_axis is None:
            return move_batch_axis_first(output, sample_count)
        output = np.moveaxis(output, self.batch_axis, 0)
        return output if len(output) == sample_count else output.reshape(sample_count, -1, *output.shape[1:])


@dataclass(frozen=True)
class Predictor:
    """Computes the named outputs of one model for a `SampleSet`."""

    run: RunBatches
    batching: BatchingPolicy
    output_specs: Mapping[str, OutputSpec]
    adapt_samples: Callable[[SampleSet], SampleSet] = lambda samples: samples

    @classmethod
    def from_example(
        cls, run: RunBatches, batching: BatchingPolicy, value_names: Mapping[str, str], example: SampleSet
    ) -> "Predictor":
        """Infer each output's batch axis by running `example` at batch sizes 2 and 3, or at the fixed size.

        `value_names` maps output names to graph values.
        """
        sample = batching.shorten_sequences(example.take_first(1))
        batches = [sample] if batching.fixed_batch_size else [sample.take_first(2), sample.take_first(3)]
        feeds = [batching.build_feed(batch) for batch in batches]
        results = run(feeds, list(dict.fromkeys(value_names.values())))
        output_specs = {}
        for name, value_name in value_names.items():
            shapes = [np.shape(result[value_name]) for result in results]
            if batching.fixed_batch_size:
                is_aggregate = int(np.prod(shapes[0])) % batching.fixed_batch_size > 0
                output_specs[name] = OutputSpec(value_name, is_batch_aggregate=is_aggregate)
            else:
                batch_axis = _find_batch_axis(*shapes)
                output_specs[name] = OutputSpec(value_name, batch_axis, is_batch_aggregate=batch_axis is None)
        input_size = max(np.size(array) for array in feeds[0].values())
        has_small_outputs = sum(map(np.size, results[0].values())) <= MAX_SMALL_OUTPUT_RATIO * input_size
        return cls(run, replace(batching, has_small_outputs=has_small_outputs), output_specs)

    def select_outputs(self, *names: str) -> "Predictor":
        """Return a predictor for only the outputs in `names`."""
        return replace(self, output_specs={name: self.output_specs[name] for name in names})

    def __call__(self, samples: SampleSet) -> dict[str, np.ndarray]:
        """Return each output for all `samples`, batch-first."""
        batch_outputs = [outputs for outputs, _ in self.predict_batches(samples)]
        return {name: concatenate_padded([outputs[name] for outputs in batch_outputs]) for name in self.output_specs}

    def predict_first_output(self, samples: SampleSet) -> np.ndarray:
        """Return only the first output for all `samples`."""
        name = next(iter(self.output_specs))
        return self.select_outputs(name)(samples)[name]

    def predict_batches(self, samples: SampleSet) -> Iterator[tuple[dict[str, np.ndarray], SampleSet]]:
        """Yield the outputs and the samples of each batch."""
        samples = self.adapt_samples(samples)
        batch_size = self.batching.get_batch_size(samples)
        value_names = list(dict.fromkeys(spec.value_name for spec in self.output_specs.values()))
        batch_count = -(-len(samples) // batch_size)
        batches = track_progress(samples.iter_batches(batch_size), "Scoring", batch_count)
        group_size = 1
        max_group_bytes = get_compute_budget().scale_memory(MAX_GROUP_BYTES)
        while group := list(itertools.islice(batches, group_size)):
            feeds = [self.batching.build_feed(batch) for batch in group]
            results = self.run(feeds, value_names)
            for result, batch in zip(results, group, strict=True):
                fed_count = self.batching.fixed_batch_size or len(batch)
                outputs = {
                    name: spec.to_batch_first(result[spec.value_name], fed_count)[: len(batch)]
                    for name, spec in self.output_specs.items()
                }
                yield outputs, batch
            batch_bytes = sum(np.asarray(value).nbytes for value in (*feeds[0].values(), *results[0].values()))
            group_size = int(np.clip(max_group_bytes // max(batch_bytes, 1), 1, max(8, 1024 // batch_size)))


def _find_batch_axis(shape_at_two: tuple[int, ...], shape_at_three: tuple[int, ...]) -> int | None:
    """Return the first axis that is proportional to the batch size, from the shapes at batch sizes 2 and 3."""
    for axis, (size_at_two, size_at_three) in enumerate(zip(shape_at_two, shape_at_three, strict=False)):
        if size_at_two and 3 * size_at_two == 2 * size_at_three:
            return axis
    return None


def concatenate_padded(batches: Sequence[np.ndarray]) -> np.ndarray:
    """Concatenate `batches` along axis 0, zero-padding those whose padding was trimmed to a common shape."""
    if len({batch.shape[1:] for batch in batches}) > 1:
        max_shape = np.max([batch.shape[1:] for batch in batches], axis=0)
        batches = [np.pad(batch, [(0, 0), *((0, width) for width in max_shape - batch.shape[1:])]) for batch in batches]
    return np.concatenate(batches)


def create_predictor(
    run: RunBatches,
    specs: Sequence[InputSpec],
    value_names: Mapping[str, str],
    example: SampleSet,
    known_batch_size: int,
) -> Predictor:
    """Return a predictor with a dynamic batch size if that gives correct outputs, else one at `known_batch_size`.

    Many graphs that declare a batch size of 1 compute any batch correctly, and much faster.
    """

    def create_with_batch_size(batch_size: int | None) -> Predictor:
        return Predictor.from_example(run, BatchingPolicy(specs, batch_size), value_names=value_names, example=example)

    try:
        dynamic_predictor = create_with_batch_size(None)
        if get_fixed_batch_size(specs) is None:
            return dynamic_predictor
        actual = dynamic_predictor(example.take_first(3))
        expected = create_with_batch_size(known_batch_size)(example.take_first(3))
    except RunError:
        return create_with_batch_size(known_batch_size)
    if specs[0].batch_axis is not None and all(_is_close(actual[name], expected[name]) for name in value_names):
        return dynamic_predictor
    return create_with_batch_size(known_batch_size)


def _is_close(actual: np.ndarray, expected: np.ndarray) -> bool:
    if actual.shape != expected.shape or actual.dtype.kind != "f":
        return np.array_equal(actual, expected)
    scale = np.abs(np.nan_to_num(expected)).max(initial=0)
    return np.allclose(actual, expected, rtol=1e-3, atol=1e-4 * scale, equal_nan=True)
