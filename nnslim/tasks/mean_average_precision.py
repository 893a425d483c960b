"""COCO mean average precision as a function of image weights: boxes are matched once, and a resample reweights them."""

from dataclasses import dataclass

import numpy as np

from nnslim.data.samples import PADDING_CLASS
from nnslim.tasks.boxes import CLASS_COLUMN, SCORE_COLUMN, compute_ious, unpack_detections
from nnslim.tasks.metrics import Metric, OutputDecoder, WeightedStatistic

IOU_THRESHOLDS = np.linspace(0.5, 0.95, 10)
RECALL_THRESHOLDS = np.linspace(0, 1, 101)
CONFIDENT_SCORE = 0.25  # the default threshold of Ultralytics' predictor
# The number of confident detections may change by these factors at no cost.
MIN_COUNT_RATIO = 0.8
MAX_COUNT_RATIO = 2.0
MIN_WEIGHT = 1e-6


def create_detection_target(reference: np.ndarray, labels: np.ndarray | None) -> np.ndarray:
    """Return one record for each image, from the original's items and the box `labels` of a sample set.

    `objects` holds `labels`, or else the original's confident detections in the same format. `confident_count` is the
    number of those detections, and `min_score` their threshold, which is lowered if the original never reaches it.
    """
    detections = unpack_detections(reference)
    scores = detections[..., SCORE_COLUMN]
    max_score = scores.max()
    min_score = np.float32(max_score / 2 if 0 < max_score < CONFIDENT_SCORE else CONFIDENT_SCORE)
    is_confident = scores >= min_score
    confident_counts = is_confident.sum(axis=1)
    if labels is None:
        classes = np.where(is_confident, detections[..., CLASS_COLUMN], PADDING_CLASS)
        labels = np.dstack([classes, detections[..., :4]])[:, : max(confident_counts.max(), 1)]
    fields = [("objects", np.float32, labels.shape[1:]), ("confident_count", np.int64), ("min_score", np.float32)]
    target = np.zeros(len(reference), fields)
    target["objects"] = labels
    target["confident_count"] = confident_counts
    target["min_score"] = min_score
    return target


def count_confident_detections(items: np.ndarray, target: np.ndarray) -> np.ndarray:
    """Return the number of detections in each of `items` that reach the `min_score` of `target`."""
    return (unpack_detections(items)[..., SCORE_COLUMN] >= target["min_score"][:, None]).sum(axis=1)


def _match_detections(detections: np.ndarray, objects: np.ndarray) -> np.ndarray:
    """Return whether each of an image's sorted `detections` is a true positive, at each of `IOU_THRESHOLDS`."""
    ious = compute_ious(detections, objects[:, 1:]) * (detections[:, CLASS_COLUMN, None] == objects[:, 0])
    is_true_positive = np.zeros((len(detections), len(IOU_THRESHOLDS)), bool)
    is_unmatched = np.ones((len(IOU_THRESHOLDS), len(objects)), bool)
    for index in np.flatnonzero((ious >= IOU_THRESHOLDS[0]).any(axis=1)):
        available_ious = ious[index] * is_unmatched
        is_match = available_ious.max(axis=1) >= IOU_THRESHOLDS
        is_unmatched[is_match, available_ious.argmax(axis=1)[is_match]] = False
        is_true_positive[index] = is_match
    return is_true_positive


@dataclass(frozen=True, kw_only=True)
class _ClassCurve:
    """The precision-recall curves of one class, with its detections by descending score."""

    object_images: np.ndarray  # the image of each object
    detection_images: np.ndarray
    match_ranks: np.ndarray  # of the detections that are a true positive at some IoU threshold
    is_true_positive: np.ndarray  # (IoU thresholds, matches)

    def compute_average_precision(self, weights: np.ndarray, object_weights: np.ndarray) -> np.ndarray:
        """Return the interpolated precision for each row of `weights`, averaged over recall and IoU thresholds."""
        detection_weights = weights[:, self.detection_images]
        positives = detection_weights.cumsum(axis=1)[:, None, self.match_ranks]
        true_positives = (detection_weights[:, None, self.match_ranks] * self.is_true_positive).cumsum(axis=2)
        precisions = true_positives / positives.clip(MIN_WEIGHT)
        envelope = np.maximum.accumulate(precisions[..., ::-1], axis=2)[..., ::-1]
        recalls = true_positives / object_weights.clip(MIN_WEIGHT)[:, None, None]
        threshold_counts = np.diff(np.searchsorted(RECALL_THRESHOLDS, recalls, side="right"), prepend=0)
        return (envelope * threshold_counts).sum(axis=2).mean(axis=1) / len(RECALL_THRESHOLDS)


def _create_class_curves(items: np.ndarray, objects: np.ndarray) -> list[_ClassCurve]:
    """Return the curve of each class that occurs in `objects`."""
    detections = unpack_detections(items)
    is_detection = detections[..., SCORE_COLUMN] > 0
    is_object = objects[..., 0] != PADDING_CLASS
    matches = np.concatenate(
        [
            _match_detections(detections[index, is_detection[index]], objects[index, is_object[index]])
            for index in range(len(items))
        ]
    )
    detection_images, object_images = is_detection.nonzero()[0], is_object.nonzero()[0]
    object_classes = objects[is_object][:, 0]
    detections = detections[is_detection]
    order = np.lexsort((-detections[:, SCORE_COLUMN], detections[:, CLASS_COLUMN]))
    sorted_classes = detections[order, CLASS_COLUMN]
    curves = []
    for class_index in np.unique(object_classes):
        indices = order[sorted_classes.searchsorted(class_index) : sorted_classes.searchsorted(class_index, "right")]
        match_ranks = np.flatnonzero(matches[indices].any(axis=1))
        curves.append(
            _ClassCurve(
                object_images=object_images[object_classes == class_index],
                detection_images=detection_images[indices[: match_ranks.max(initial=-1) + 1]],
                match_ranks=match_ranks,
                is_true_positive=matches[indices[match_ranks]].T,
            )
        )
    return curves


def _create_map(task: OutputDecoder, output: np.ndarray, target: np.ndarray) -> WeightedStatistic:
    """Return a statistic with two columns: mAP, and a score that is 1 while the confident detections keep their number.

    mAP depends only on the order of the scores, so alone it would accept a model whose scores all fall below the
    threshold that an application uses. Limits apply to the worst column.
    """
    curves = _create_class_curves(output, target["objects"])
    confident_counts = count_confident_detections(output, target)

    def compute_columns(weights: np.ndarray) -> np.ndarray:
        weights = weights.round(6)  # an image that a resample omits has a tiny positive weight
        precision_sums = np.zeros(len(weights))
        class_counts = np.zeros(len(weights))
        for curve in curves:
            object_weights = weights[:, curve.object_images].sum(axis=1)
            precision_sums += curve.compute_average_precision(weights, object_weights)
            class_counts += object_weights > 0
        ratios = (weights @ confident_counts + 1) / (weights @ target["confident_count"] + 1)
        count_scores = np.minimum(ratios / MIN_COUNT_RATIO, MAX_COUNT_RATIO / ratios).clip(max=1)
        return np.column_stack([precision_sums / class_counts.clip(1), count_scores])

    return compute_columns


def _compute_image_weights(task: OutputDecoder, target: np.ndarray) -> np.ndarray:
    has_objects = (target["objects"][..., 0] != PADDING_CLASS).any(axis=1)
    return has_objects / max(has_objects.mean(), 1e-30)


MAP = Metric("map", _create_map, reduce_columns=lambda columns: columns[0], compute_item_weights=_compute_image_weights)
