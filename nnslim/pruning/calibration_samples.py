"""Select or generate the samples that a model is calibrated on, and decide how many."""

import itertools
import math
from collections.abc import Sequence

import numpy as np

from nnslim.config.compute_budget import get_compute_budget
from nnslim.data.calibration_set import CalibrationSet
from nnslim.data.padding import INPUT_IDS, build_token_samples, get_fixed_length
from nnslim.data.samples import SampleSet
from nnslim.formats.inputs import Feed, get_fixed_batch_size
from nnslim.graph.dependency_graph import PruningGroup
from nnslim.model import TracedModel, is_language_model
from nnslim.synthetic import text
from nnslim.synthetic.calibration_inputs import generate_calibration_inputs
from nnslim.utils.progress import log_info

MIN_CALIBRATION_SAMPLES = 8
MAX_CALIBRATION_SAMPLES = 16_384
MAX_FEED_COUNT = 4096
MAX_ACTIVATION_BYTES = 1 << 30
# Lazily decoded samples held in memory for reconstruction; the limit that allows more applies.
MAX_STREAMED_SAMPLES = 256
MAX_STREAMED_BYTES = 64 << 20
# Multiply-adds of one pass over the calibration set: the minimum is always allowed, the maximum never exceeded.
MIN_CALIBRATION_MACS = 2.5e11
MAX_CALIBRATION_MACS = 2e12
POSITIONS_PER_COLUMN = 2
MIN_INDEPENDENT_SAMPLES = 128  # the positions of one sample are correlated, however many it has
# More than BASE_IMAGE_COUNT images are used only within MAX_IMAGE_MACS.
BASE_IMAGE_COUNT = 1024
MAX_IMAGE_MACS = 5e10
REAL_DATA_DAMPING = 2e-5
GENERATED_TEXT_LENGTH = 64
MAX_GENERATED_TEXTS = 256
MIN_TEXT_WINDOWS = 32  # with fewer, a language model calibrates on prefixes of further windows too
PREFIX_LENGTHS = (64, 16)


def create_calibration_set(
    model: TracedModel, samples: SampleSet | None, groups: Sequence[PruningGroup], sample_count: int, seed: int
) -> CalibrationSet:
    """Draw up to `sample_count` of `samples`, or generate synthetic inputs for pruning `groups` if there are none."""
    if samples is not None:
        if _needs_more_texts(model, samples, sample_count):
            return _build_mixed_length_set(model, samples, sample_count, seed)
        subset = samples.draw_subset(sample_count, seed)
        permutation = np.random.default_rng(seed).permutation(len(subset))  # makes the first feeds representative
        return _build_calibration_set(model, subset.select_indices(permutation))
    calibration_set = generate_synthetic_calibration_set(model, groups=groups, sample_count=sample_count, seed=seed)
    if calibration_set.is_real_data:
        token_batches = [feed[INPUT_IDS] for feed in calibration_set.feeds]
        text_count = sum(map(len, token_batches))
        text_length = token_batches[0].shape[1]
        log_info(f"With no data, the model generated {text_count} texts of {text_length} tokens to calibrate on.")
    return calibration_set


def generate_synthetic_calibration_set(
    model: TracedModel, groups: Sequence[PruningGroup], sample_count: int, seed: int, *, equal_counts: bool = False
) -> CalibrationSet:
    """Sample text from a language model, which counts as real data; for other models, generate synthetic inputs.

    `equal_counts` is as for `generate_calibration_inputs`.
    """
    if sample_count > 1 and is_language_model(model.original, model.example):
        token_count = sample_count * model.example.inputs[INPUT_IDS].shape[1]
        return _build_calibration_set(model, _generate_text_samples(model, token_count, seed))
    return generate_calibration_inputs(
        model.network,
        groups=groups,
        batching=model.batching,
        example=model.example,
        sample_count=max(sample_count // 2, 1),
        seed=seed,
        equal_counts=equal_counts,
    )


def _build_calibration_set(model: TracedModel, samples: SampleSet) -> CalibrationSet:
    feeds = model.batching.build_feeds(samples.sort_by_length())
    return _attach_padding_masks(feeds, model.batching.get_mask_name(samples))


def _attach_padding_masks(feeds: list[Feed], mask_name: str | None) -> CalibrationSet:
    padding_masks = [feed[mask_name] != 0 for feed in feeds] if mask_name else None
    return CalibrationSet(feeds, REAL_DATA_DAMPING, padding_masks)


def _needs_more_texts(model: TracedModel, samples: SampleSet, sample_count: int) -> bool:
    """Return whether `sample_count` of `samples` are only a few long, unpadded windows for a language model."""
    if not 2 <= sample_count < min(MIN_TEXT_WINDOWS, len(samples)) or samples.lengths is not None:
        return False
    tokens = samples.inputs.get(INPUT_IDS)
    if tokens is None or tokens.ndim != 2 or tokens.shape[1] < 2 * max(PREFIX_LENGTHS):
        return False
    mask_name = model.batching.get_mask_name(samples)
    if not set(samples.inputs) <= {INPUT_IDS, mask_name} or (mask_name and not samples.inputs[mask_name].all()):
        return False
    is_dynamic = not get_fixed_length(model.specs) and not model.batching.fixed_batch_size
    return is_dynamic and is_language_model(model.original, model.example)


def _build_mixed_length_set(model: TracedModel, samples: SampleSet, sample_count: int, seed: int) -> CalibrationSet:
    """Split the tokens of `sample_count` windows evenly between whole windows and each of PREFIX_LENGTHS.

    A few whole windows cover few topics and few text starts, whose activations differ from those of later positions.
    """
    window_length = samples.inputs[INPUT_IDS].shape[1]
    lengths = itertools.islice(itertools.cycle([window_length, *PREFIX_LENGTHS]), sample_count)
    unused_indices = itertools.cycle(np.random.default_rng(seed).permutation(len(samples)))
    specs = [spec for spec in model.specs if spec.name in samples.inputs]
    feeds = []
    for length in lengths:
        indices = np.fromiter(unused_indices, int, window_length // length)
        windows = model.batching.build_feed(samples.select_indices(indices))[INPUT_IDS]
        feeds += model.batching.build_feeds(build_token_samples({INPUT_IDS: windows[:, :length]}, specs))
    return _attach_padding_masks(feeds, model.batching.get_mask_name(samples))


def _generate_text_samples(model: TracedModel, token_count: int, seed: int) -> SampleSet:
    """Sample about `token_count` tokens from the model."""
    handler = model.handler
    first_sample = model.example.take_first(1)
    specs = [spec for spec in model.specs if spec.name in model.example.inputs]
    next_logits = handler.create_next_logits_function(model.device)
    text_length = get_fixed_length(specs) or GENERATED_TEXT_LENGTH
    if next_logits is None:
        output_names = handler.get_output_names(first_sample.build_feed(specs))
        runtime = handler.create_runtime(model.device)
        next_logits = text.create_next_logits_function(runtime, specs, output_names, model.output_names[0])
    vocabulary_size = model.original.predict_first_output(first_sample).shape[-1]
    text_count = get_fixed_batch_size(specs) or int(np.clip(token_count // text_length, 8, MAX_GENERATED_TEXTS))
    tokens = text.generate_tokens(next_logits, vocabulary_size, text_count, text_length, seed)
    return build_token_samples({INPUT_IDS: tokens}, specs)


def get_calibration_sample_limit(model: TracedModel) -> int:
    """Return the number of samples worth calibrating on, within memory and time limits independent of the dataset."""
    structure = model.network.structure
    budget = get_compute_budget()
    activation_names = [
        str(name)
        for layer in structure.layers
        for name in (layer.input, layer.residual)
        if name in model.network.flow.input_dependent
    ]
    max_activation_size = max(math.prod(structure.shapes[name]) for name in activation_names)
    bytes_per_sample = 4 * max_activation_size / model.example_batch_size
    limit = min(MAX_CALIBRATION_SAMPLES, MAX_FEED_COUNT * (model.batching.fixed_batch_size or MAX_CALIBRATION_SAMPLES))
    if any(layer.window for layer in structure.layers):  # each image gives a convolution many rows
        limit = min(limit, max(BASE_IMAGE_COUNT, int(budget.scale_work(MAX_IMAGE_MACS) / model.macs_per_sample)))
    if model.example.is_lazy:  # memory use must not grow with the size of the data directory
        limit = min(limit, max(MAX_STREAMED_SAMPLES, int(budget.scale_memory(MAX_STREAMED_BYTES) / bytes_per_sample)))
    memory_limit = budget.scale_memory(MAX_ACTIVATION_BYTES) / (2 * bytes_per_sample)
    return max(MIN_CALIBRATION_SAMPLES, int(min(limit, memory_limit, _get_compute_sample_limit(model))))


def _get_compute_sample_limit(model: TracedModel) -> float:
    """Return the sample count that the multiply-add limits allow.

    A model with one prediction per sample discards most information, so its layers need few positions per column.
    """
    layers = model.network.structure.layers
    batch_size = model.example_batch_size
    budget = get_compute_budget()
    min_count = budget.scale_work(MIN_CALIBRATION_MACS) / model.macs_per_sample
    max_count = budget.scale_work(MAX_CALIBRATION_MACS) / model.macs_per_sample
    if layers[-1].position_count > batch_size:
        return max_count
    required_counts = [
        POSITIONS_PER_COLUMN * layer.shape[1] * layer.shape[2] * batch_size / layer.position_count
        for layer in layers
        if layer.position_count > batch_size and layer.kind != "embedding"
    ]
    required_count = max(required_counts, default=math.inf)
    return min(max(required_count, MIN_INDEPENDENT_SAMPLES, min_count), max_count)
