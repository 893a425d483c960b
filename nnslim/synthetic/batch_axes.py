"""Infer each input's batch axis by running the model, where the declared shapes are ambiguous."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from nnslim.errors import NnslimError
from nnslim.formats.base import ModelHandler
from nnslim.formats.inputs import Feed, InputSpec, get_fixed_batch_size
from nnslim.synthetic import dummy_inputs
from nnslim.utils.progress import log_info

MAX_TESTED_LAYOUTS = 16


def infer_batch_axes(specs: Sequence[InputSpec], handler: ModelHandler) -> list[InputSpec]:
    """Return the first batch layout with which the model runs and treats samples independently, or else `specs`."""
    combinations = itertools.product(*map(_list_candidate_specs, specs))
    layouts = [list(layout) for layout in combinations if _is_consistent_layout(layout)]
    if layouts in ([], [list(specs)]):
        return list(specs)
    runtime = handler.create_runtime()

    def run_first_output(feed: Feed) -> np.ndarray:
        return runtime(feed, handler.get_output_names(feed)[:1])[0]

    for layout in layouts[:MAX_TESTED_LAYOUTS]:
        if _has_independent_samples(layout, run_first_output):
            for spec in layout:
                if spec not in specs:
                    log_info(
                        f'A test run shows that the samples of "{spec.name}" run along its axis {spec.batch_axis}.'
                    )
            return layout
    return list(specs)


def _list_candidate_specs(spec: InputSpec) -> list[InputSpec]:
    """Return `spec` with each plausible batch axis, starting with the declared one.

    The batch axis is first, or second after time or layers; the last axis holds features or audio samples.
    """
    shape = spec.shape or ()
    if len(shape) < 2 or spec.batch_axis is None or "batch" in str(shape[spec.batch_axis]).lower() or spec.optional:
        return [spec]
    is_token_input = spec.dtype is not None and spec.dtype.kind == "i"
    axis_count = len(shape) if is_token_input else len(shape) - 1
    axes = [axis for axis in (0, 1)[:axis_count] if isinstance(shape[axis], str) or shape[axis] == 1]
    if shape[spec.batch_axis] == 1 or (len(shape) > 3 and shape[1] == 1):  # a single sample, or a single channel
        axes = []
    return [replace(spec, batch_axis=axis) for axis in dict.fromkeys([spec.batch_axis, *axes])]


def _is_consistent_layout(specs: Sequence[InputSpec]) -> bool:
    """Return False if a symbolic dimension is both a batch axis and an axis within a sample."""
    batch_dimensions = {spec.shape[spec.batch_axis] for spec in specs if spec.shape and spec.batch_axis is not None}
    sample_dimensions = {size for spec in specs for size in spec.sample_shape or () if isinstance(size, str) and size}
    return batch_dimensions.isdisjoint(sample_dimensions)


def _has_independent_samples(specs: Sequence[InputSpec], run: Callable[[Feed], np.ndarray]) -> bool:
    """Return whether replacing the middle sample changes only the middle index of one output axis."""
    batch_size = get_fixed_batch_size(specs) or 3
    middle_index = batch_size // 2
    try:
        candidates = list(dummy_inputs.iter_dummy_inputs(specs))
    except NnslimError:
        return False
    for candidate in candidates:
        shapes = {name: array.shape[1:] for name, array in candidate.inputs.items()}
        samples = dummy_inputs.generate_random_samples(specs, shapes, batch_size + 1)
        indices = np.arange(batch_size)
        perturbed_indices = np.where(indices == middle_index, batch_size, indices)
        try:
            baseline = run(samples.select_indices(indices).build_feed(specs))
            repeated = run(samples.select_indices(indices).build_feed(specs))
            perturbed = run(samples.select_indices(perturbed_indices).build_feed(specs))
        except NnslimError:
            continue
        is_comparable = batch_size != 1 and baseline.shape == perturbed.shape and baseline.dtype.kind == "f"
        if not is_comparable or not np.allclose(baseline, repeated):
            return True  # the test is inconclusive
        changed = np.abs(perturbed - baseline) > 1e-5 * np.abs(baseline).max(initial=0)
        axes = [axis for axis, size in enumerate(changed.shape) if size == batch_size]
        return any(not np.delete(changed, middle_index, axis).any() for axis in axes)
    return False
