"""Detect validation samples that leave out classes of the model, on which no drop would be measured."""

import numpy as np

from nnslim.data.predictor import Predictor
from nnslim.data.samples import SampleSet
from nnslim.errors import RunError
from nnslim.evaluation.evaluator import Evaluator
from nnslim.evaluation.output import OutputEvaluator
from nnslim.tasks.classification import ClassificationTask

MAX_PROBE_SAMPLES = 512  # of each kind
MIN_PROBE_FRACTION = 0.02
MIN_PROBE_COUNT = 3
MAX_UNLUCKY_COUNT = 3  # a class of which fewer validation samples are expected may be absent by chance


def find_uncovered_classes(evaluator: Evaluator, output: OutputEvaluator) -> np.ndarray:
    """Return a mask of the classes of `output` that the validation samples lack, but the original can predict."""
    assert isinstance(output.task, ClassificationTask)
    class_count = len(output.task.classes)
    is_predicted = np.bincount(output.task.to_predictions(output.reference), minlength=class_count) > 0
    expected_count = class_count * -np.expm1(-output.sample_count / class_count)  # under uniform frequencies
    if 3 * is_predicted.sum() < expected_count:
        return ~is_predicted
    is_absent = _find_absent_classes(evaluator, output, class_count)
    return is_absent & (is_absent.any() and _is_reachable(is_absent, evaluator, output))


def _find_absent_classes(evaluator: Evaluator, output: OutputEvaluator, class_count: int) -> np.ndarray:
    """Return a mask of the classes without a validation sample. It is empty if sampling explains their absence."""
    bootstrap = output.bootstraps[0]
    counts = np.bincount(bootstrap.target, minlength=class_count)
    is_absent = counts == 0
    calibration = evaluator.calibration_samples
    if bootstrap.labelled and calibration and calibration.labels is not None:
        calibration_counts = np.bincount(output.task.encode_labels(calibration.labels), minlength=class_count)
        expected_counts = calibration_counts * output.sample_count / len(calibration)
        is_absent &= (expected_counts == 0) | (expected_counts >= MAX_UNLUCKY_COUNT)
    singleton_count, doubleton_count = (counts == 1).sum(), (counts == 2).sum()
    unseen_estimate = singleton_count**2 / (2 * (doubleton_count + 1))  # Chao's estimator, a lower bound
    return is_absent & (is_absent.sum() > 3 * unseen_estimate + singleton_count)


def _is_reachable(class_mask: np.ndarray, evaluator: Evaluator, output: OutputEvaluator) -> bool:
    """Return whether the original predicts the classes in `class_mask` for recombined samples.

    It does not predict a class that it was never trained on, such as a reserved background class.
    """
    assert evaluator.original and evaluator.samples
    samples = evaluator.samples.draw_subset(
        min(MAX_PROBE_SAMPLES, max(32, 4 * evaluator.samples.get_default_batch_size()))
    )
    original = evaluator.original.select_outputs(output.name)
    for probes in _create_probes(samples, original):
        try:
            items = output.task.extract_items(original.predict_first_output(probes), probes)
        except RunError:
            continue
        if class_mask[output.task.to_predictions(items)].sum() >= max(MIN_PROBE_COUNT, MIN_PROBE_FRACTION * len(items)):
            return True
    return False


def _create_probes(samples: SampleSet, original: Predictor) -> list[SampleSet]:
    """Return `samples` with each column shuffled, mixed in pairs, and reflected through their mean."""
    rng = np.random.default_rng(0)
    arrays = samples.get_arrays()
    specs = [spec for spec in original.batching.specs if spec.name in arrays and not spec.is_mask]
    floats = {
        spec.name: arrays[spec.name].astype(np.float32)
        for spec in specs
        if (spec.dtype or arrays[spec.name].dtype).kind == "f"
    }
    partners = rng.permutation(len(samples))
    replacements = [
        {spec.name: rng.permuted(arrays[spec.name], axis=0) for spec in specs},
        {name: (x + x[partners]) / 2 for name, x in floats.items()},
        {name: (2 * x.mean(axis=0) - x).clip(x.min(), x.max()) for name, x in floats.items()},
    ]
    return [SampleSet(arrays | replacement) for replacement in replacements if replacement]
