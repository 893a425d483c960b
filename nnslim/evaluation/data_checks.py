"""Detect data that does not match the model, on which every score would be misleading."""

import itertools
import math
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial

import numpy as np

from nnslim.data.dataset import Dataset
from nnslim.data.predictor import Predictor
from nnslim.data.samples import SampleSet
from nnslim.errors import NnslimError, RunError, format_names
from nnslim.evaluation.bootstrap import PairedBootstrap
from nnslim.evaluation.class_coverage import find_uncovered_classes
from nnslim.evaluation.evaluator import Evaluator
from nnslim.evaluation.output import OutputEvaluator
from nnslim.formats.base import ModelGraph
from nnslim.formats.inputs import Feed
from nnslim.model import RunnableModel, TracedModel
from nnslim.tasks.base import decode_input
from nnslim.tasks.classification import ClassificationTask
from nnslim.tasks.detection import DetectionTask
from nnslim.tasks.mean_average_precision import CONFIDENT_SCORE
from nnslim.tasks.metrics import LOG_LOSS, MAE

LIKELY_CAUSES = "Likely causes: scaling done outside the model, or another column order."
MAX_Z_SCORE = 10
MAX_OUTPUT_RMS = 100  # the root mean square of trained logits is below this
SCALE_FACTORS = (0.25, 0.5, 2.0, 4.0, 16.0, 255.0)
MIN_SCALING_SAMPLES = 32
MAX_RESCALED_ERROR_RATIO = 0.8
MIN_GAIN_Z_SCORE = 3
MIN_RELATIVE_DEVIATION = 0.35  # of the data's standard deviation to the one that the model stores


def require_compatible_data(
    model: RunnableModel, original: Predictor, samples: SampleSet, output: OutputEvaluator
) -> None:
    """Raise `NnslimError` if the score of `output` or the activations show that `samples` do not match `model`."""
    bootstrap = output.bootstraps[0]
    mismatches = _find_score_mismatches(bootstrap, samples, original.select_outputs(output.name))
    if isinstance(model, TracedModel):
        batch_size = model.batching.fixed_batch_size or min(256, samples.get_default_batch_size())
        feed = model.batching.build_feed(samples.draw_subset(batch_size))
        mismatches = itertools.chain(mismatches, _find_activation_mismatches(model.network, feed, bootstrap.labelled))
    if mismatch := next(mismatches, None):
        raise NnslimError(f"{mismatch} Fix the data, or continue with --force.")


def require_class_coverage(evaluator: Evaluator) -> None:
    """Raise `NnslimError` if the validation samples lack classes that the original predicts for other inputs."""
    for output in evaluator.checked_outputs:
        task = output.task
        if output.is_reported and type(task) is ClassificationTask:
            is_uncovered = find_uncovered_classes(evaluator, output)
            if is_uncovered.any():
                names = format_names(task.classes[index] for index in np.flatnonzero(is_uncovered))
                raise NnslimError(
                    f"The validation samples reach only {(~is_uncovered).sum()} of the {len(task.classes)} classes of "
                    f'"{output.name}", and cannot bound the drop on the others ({names}). Likely causes: a part of a '
                    "sorted file, or scaling done outside the model. Pass samples of every class, or continue with "
                    "--force."
                )


def require_imputed_missing_values(model: RunnableModel, original: Predictor, dataset: Dataset) -> None:
    """Raise `NnslimError` at the first sample with a missing value that `model` does not impute.

    A ReLU can map NaN to zero, so the outputs of the first layers are checked as well as the model's outputs.
    """

    def has_finite_activations(samples: SampleSet) -> bool:
        try:
            arrays = list(original(samples).values())
            if isinstance(model, TracedModel):
                network = model.network
                layers = network.structure.layers
                downstream_values = network.flow.find_downstream_values(layer.output for layer in layers)
                first_layer_outputs = [layer.output for layer in layers if layer.input not in downstream_values]
                for values in network.run(model.batching.build_feeds(samples), first_layer_outputs):
                    arrays += values.values()
        except RunError:
            return False
        return all(np.isfinite(array).all() for array in arrays if array.dtype.kind == "f")

    for samples in dataset.sample_sets:
        incomplete_samples = samples.select_indices(samples.find_incomplete_samples())
        for batch in incomplete_samples.iter_batches(samples.get_default_batch_size()):
            if has_finite_activations(batch):
                continue
            for index in range(len(batch)):
                if not has_finite_activations(batch.select_indices(np.array([index]))):
                    raise NnslimError(batch.describe_missing_value(index))


def _find_score_mismatches(bootstrap: PairedBootstrap, samples: SampleSet, original: Predictor) -> Iterator[str]:
    score_text = f"{bootstrap.metric.name} {bootstrap.before:.4g}"
    if bootstrap.labelled and (permuted_accuracy := _compute_best_permuted_accuracy(bootstrap)):
        yield (
            f"The original scores {score_text}, but another order of the labels gives accuracy "
            f"{permuted_accuracy:.4g}. List the classes in the model's order with --classes."
        )
    if isinstance(bootstrap.task, DetectionTask):
        if not (bootstrap.target["confident_count"].any() and bootstrap.target["min_score"][0] >= CONFIDENT_SCORE):
            yield f"The original detects nothing with a score of {CONFIDENT_SCORE}. Likely cause: other preprocessing."
    elif bootstrap.compute_constant_drop() <= 0:
        if bootstrap.labelled:
            yield f"The original scores {score_text}, no better than a constant. {LIKELY_CAUSES}"
        else:
            yield f"The original gives the same prediction for every sample. {LIKELY_CAUSES}"
    if bootstrap.labelled and (scaling := _find_better_scaling(bootstrap, samples, original)):
        yield (
            f"The original fits this data far better when it is {scaling}. "
            "Likely cause: scaling done outside the model."
        )


def _compute_best_permuted_accuracy(bootstrap: PairedBootstrap) -> float | None:
    """Return the accuracy under the best permutation of the classes, or None unless it is significantly higher."""
    if not isinstance(bootstrap.task, ClassificationTask):
        return None
    class_count = len(bootstrap.task.classes)
    if class_count > 2000:
        return None
    predictions = bootstrap.task.to_predictions(bootstrap.reference)
    pair_counts = np.bincount(bootstrap.target * class_count + predictions, minlength=class_count**2)
    confusion = pair_counts.reshape(class_count, class_count)
    if (confusion.diagonal() == confusion.max(axis=1)).all():
        return None
    from scipy.optimize import linear_sum_assignment

    total_count = confusion.sum()
    correct_count = confusion.trace()
    best_correct_count = confusion[linear_sum_assignment(confusion, maximize=True)].sum()
    min_gain = max(0.02 * total_count, 3 * np.sqrt(total_count - correct_count) + class_count / 2)
    majority_count = confusion.sum(axis=1).max()
    if best_correct_count - correct_count > min_gain and best_correct_count > 1.1 * majority_count:
        return best_correct_count / total_count
    return None


def _find_better_scaling(bootstrap: PairedBootstrap, samples: SampleSet, original: Predictor) -> str | None:
    """Return the description of an input scaling under which the original fits the labels far better; else None."""
    task = bootstrap.task
    metric = next((metric for metric in task.metrics if metric.name in (MAE.name, LOG_LOSS.name)), None)
    float_names = [
        spec.name
        for spec in original.batching.specs
        if spec.name in samples.inputs and (spec.dtype or samples.inputs[spec.name].dtype).kind == "f"
    ]
    if not float_names or samples.target is None or metric is None or task.channel_axis:
        return None
    input_name = max(float_names, key=lambda name: math.prod(samples.inputs[name].shape[1:]))

    def predict_items(subset: SampleSet, scale: Callable[[np.ndarray], np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
        arrays = subset.get_arrays()
        output = original.predict_first_output(SampleSet(arrays | {input_name: scale(arrays[input_name])}))
        assert subset.labels is not None
        return task.extract_items(output, subset), task.encode_labels(subset.labels)

    def compute_loss(scale: Callable[[np.ndarray], np.ndarray]) -> float:
        # A model that reads category indices from this input cannot run on every scaling.
        with np.errstate(all="ignore"), suppress(RunError):
            return float(np.nan_to_num(metric.compute_value(task, *predict_items(subset, scale)), nan=np.inf))
        return math.inf

    def compute_errors(scale: Callable[[np.ndarray], np.ndarray]) -> np.ndarray:
        items, target = predict_items(samples.draw_subset(8 * len(subset)), scale)
        predictions = task.to_predictions(items)
        errors = np.abs(predictions - target) if metric.name == MAE.name else predictions != target
        return errors.reshape(len(errors), -1).mean(axis=1)

    subset = samples.draw_subset(min(256, 4 * samples.get_default_batch_size()))
    x = decode_input(subset, input_name).astype(np.float64)
    has_large_values = _compute_rms(x) >= 3
    if not np.isfinite(x).all() or not x.any() or not (has_large_values or len(subset) >= MIN_SCALING_SAMPLES):
        return None
    normalizations = _create_normalizations(x)
    scalings = normalizations | {f"multiplied by {factor:g}": partial(np.multiply, factor) for factor in SCALE_FACTORS}
    losses = {name: compute_loss(scale) for name, scale in scalings.items()}
    unscaled_loss = compute_loss(np.asarray)
    # A ReLU network can keep its accuracy on inputs that are too large, so there the loss alone decides.
    best_normalization = min(normalizations, key=lambda name: losses[name])
    if has_large_values and losses[best_normalization] < unscaled_loss / 2:
        return best_normalization
    # Any underconfident classifier has a lower log loss on larger inputs, so its errors must become fewer too.
    best_scaling = min(losses, key=lambda name: losses[name])
    if not losses[best_scaling] < MAX_RESCALED_ERROR_RATIO * unscaled_loss:
        return None
    errors, scaled_errors = compute_errors(np.asarray), compute_errors(scalings[best_scaling])
    gains = errors - scaled_errors
    is_significant = gains.sum() > MIN_GAIN_Z_SCORE * np.linalg.norm(gains)
    return best_scaling if is_significant and scaled_errors.sum() < MAX_RESCALED_ERROR_RATIO * errors.sum() else None


def _create_normalizations(x: np.ndarray) -> dict[str, Callable[[np.ndarray], np.ndarray]]:
    """Return the common preprocessing steps by description, fitted to `x`."""
    offsets_and_divisors = {
        "standardised": (x.mean(axis=0), np.where(x.std(axis=0) > 0, x.std(axis=0), 1)),
        "standardised over all columns together": (x.mean(), x.std() or 1),
        "scaled to the range 0 to 1": (x.min(axis=0), np.where(np.ptp(x, axis=0) > 0, np.ptp(x, axis=0), 1)),
        "divided by its largest value": (0, np.abs(x).max()),
    }

    def apply_scaling(offset: np.ndarray, divisor: np.ndarray, values: np.ndarray) -> np.ndarray:
        return (values.astype(np.float64) - offset) / divisor

    return {name: partial(apply_scaling, *pair) for name, pair in offsets_and_divisors.items()}


def _find_activation_mismatches(network: ModelGraph, feed: Feed, labelled: bool) -> Iterator[str]:
    """Compare the activations on `feed` with the first batch norm's statistics and with a trained layer's range."""
    structure = network.structure
    for input_name, mean_name, variance_name in structure.batch_norm_statistics[:1]:
        x = network.run([feed], [input_name])[0][input_name]
        reduced_axes = (0, *range(2, x.ndim))
        mean_shift = x.mean(axis=reduced_axes) - network.read_tensor(mean_name)
        z_scores = np.sqrt((mean_shift**2 + x.var(axis=reduced_axes)) / (network.read_tensor(variance_name) + 1e-5))
        z_score = np.quantile(z_scores, 0.75)
        if z_score > MAX_Z_SCORE:
            yield (
                f"The data lies {z_score:,.0f} standard deviations from the model's batch-norm statistics. "
                f"{LIKELY_CAUSES}"
            )
        variance = network.read_tensor(variance_name)
        deviation_ratio = np.quantile(np.sqrt(x.var(axis=reduced_axes) / (variance + 1e-5)), 0.75)
        has_trained_statistics = np.ptp(variance) > 0 and x.size >= MIN_SCALING_SAMPLES * x.shape[1]
        if not labelled and has_trained_statistics and 0 < deviation_ratio < MIN_RELATIVE_DEVIATION:
            yield (
                f"The data has {deviation_ratio:.2f} of the standard deviation in the model's batch-norm statistics. "
                f"{LIKELY_CAUSES}"
            )
    if not structure.layers or structure.layers[0].kind not in ("fc", "conv"):
        return
    layer = structure.layers[0]
    values = network.run([feed], [layer.input, layer.output])[0]
    x = np.moveaxis(values[layer.input], layer.input_axes[-1], -1)
    max_offset = np.abs(np.median(x.reshape(-1, x.shape[-1]), axis=0)).max()
    upstream_nodes = [network.flow.nodes[index] for index in network.flow.find_required_nodes([layer.input])]
    constants = {name for node in upstream_nodes for name in node.inputs} - network.flow.input_dependent
    has_scaler = any(structure.shapes.get(name, ())[-1:] == x.shape[-1:] != (1,) for name in constants)
    if has_scaler and max_offset > MAX_Z_SCORE:
        yield (
            f"After the model's own scaler, a column is still {max_offset:,.0f} standard deviations off. "
            f"{LIKELY_CAUSES}"
        )
    columns = x.reshape(-1, x.shape[-1])
    deviation = np.quantile(columns.std(axis=0), 0.75)
    is_off_center = np.median(np.abs(columns.mean(axis=0))) > 1  # which no scaler to [0, 1] or [-1, 1] gives
    if has_scaler and not labelled and is_off_center and 0 < deviation < MIN_RELATIVE_DEVIATION:
        yield f"After the model's own scaler, the data has a standard deviation of {deviation:.2f}. {LIKELY_CAUSES}"
    if labelled or structure.batch_norm_statistics:  # the score or the batch norm has already validated the scale
        return
    output_rms = _compute_rms(values[layer.output])
    has_large_values = np.abs(x).max() > MAX_Z_SCORE and output_rms > 2 * MAX_Z_SCORE
    if has_large_values and not _accepts_unscaled_inputs(network, feed):
        yield (
            f"The data drives {layer.name} to values near {output_rms:,.0f}, far above a trained layer's. "
            f"{LIKELY_CAUSES}"
        )


def _compute_rms(values: np.ndarray) -> float:
    return float(np.sqrt((values.astype(np.float64) ** 2).mean()))


def _accepts_unscaled_inputs(network: ModelGraph, feed: Feed) -> bool:
    """Return whether the first activation does not saturate on `feed`, and the last layer's RMS is still normal."""
    layers = network.structure.layers
    if len(layers) < 2:
        return False
    values = network.run([feed], [layers[0].output, layers[1].input, layers[-1].output])[0]
    is_unsaturated = _compute_rms(values[layers[1].input]) > _compute_rms(values[layers[0].output]) / MAX_Z_SCORE
    return is_unsaturated and _compute_rms(values[layers[-1].output]) < MAX_OUTPUT_RMS


def find_constant_columns(samples: SampleSet) -> list[str]:
    """Return the names of a table's constant input columns, or their indices for a single 2-D input."""
    if "input_ids" in samples.inputs or samples.is_lazy:
        return []
    matrices = [array.reshape(len(array), -1) for array in samples.inputs.values()]
    if not samples.columns and (len(matrices) > 1 or next(iter(samples.inputs.values())).ndim != 2):
        return []
    is_constant = np.concatenate([_compute_constant_mask(matrix) for matrix in matrices])
    return [samples.columns[index] if samples.columns else str(index) for index in np.flatnonzero(is_constant)]


def _compute_constant_mask(matrix: np.ndarray) -> np.ndarray:
    if matrix.dtype.kind in "UO":
        return (matrix == matrix[0]).all(axis=0)
    return matrix.min(0) == matrix.max(0)
