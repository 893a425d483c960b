"""The output layouts of detectors: how each is recognized, and how it is decoded to boxes, scores and classes."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

from nnslim.tasks.boxes import CLASS_COLUMN, DETECTION_WIDTH, SCORE_COLUMN, convert_to_corners, suppress_overlaps
from nnslim.tasks.classification import softmax

BOX_OUTPUT_NAME = re.compile(r"box|dets", re.IGNORECASE)
SCORE_OUTPUT_NAME = re.compile(r"logit|score|label|conf|class", re.IGNORECASE)
MAX_QUERY_COUNT = 1000  # a detector with more rows predicts on a dense grid, and needs suppression
MAX_NORMALIZED_COORDINATE = 2.0
MIN_CANDIDATE_COUNT = 16


@dataclass(frozen=True, kw_only=True)
class DetectionLayout:
    """A matrix with one row for each candidate: four box coordinates, then scores, then any further values."""

    width: int  # the number of columns
    score_stop: int  # the index after the last score column, or after the class index of a decoded layout
    is_transposed: bool = False  # the candidates are along the last axis
    is_decoded: bool = False  # the score columns are one score and a class index, for selected candidates only
    has_objectness: bool = False  # the first score multiplies the others
    activation: Literal["none", "sigmoid", "softmax"] = "none"  # the last class of a softmax is "no object"
    has_corners: bool = False  # the boxes are x1, y1, x2, y2 instead of center and size
    is_normalized: bool = False  # the coordinates are fractions of the image size
    needs_suppression: bool = True

    def decode_image(self, output: np.ndarray, image_size: np.ndarray) -> np.ndarray:
        """Return the detections in one image's `output`, in pixels. `image_size` is its width and height."""
        rows = output.T if self.is_transposed else output
        boxes = rows[:, :4] if self.has_corners else convert_to_corners(rows)
        if self.is_normalized:
            boxes = boxes * np.tile(image_size, 2)
        scores = rows[:, SCORE_COLUMN : self.score_stop]
        if self.is_decoded:
            return np.hstack([boxes, scores])
        if self.activation == "softmax":
            scores = softmax(scores)[:, :-1]
        elif self.activation == "sigmoid":
            scores = (1 + np.tanh(scores / 2)) / 2
        if self.has_objectness:
            scores = scores[:, :1] * scores[:, 1:]
        detections = np.column_stack([boxes, scores.max(axis=1), scores.argmax(axis=1)]).astype(np.float32)
        return suppress_overlaps(detections) if self.needs_suppression else detections


@dataclass(frozen=True, kw_only=True)
class LayoutEvidence:
    """What is known about a model besides the values of its outputs."""

    image_size: int  # the longer side of the input
    class_count: int | None = None  # from the model's metadata
    expects_detector: bool = False  # an option, the metadata or the labels indicate a detector


def find_detection_layout(
    outputs: Mapping[str, np.ndarray], evidence: LayoutEvidence
) -> tuple[tuple[str, ...], DetectionLayout] | None:
    """Return the names of the batch-first `outputs` that hold detections, and the layout of their concatenation."""
    matrices = {name: values for name, values in outputs.items() if values.ndim == 3 and values.dtype.kind == "f"}
    for box_name in sorted(filter(BOX_OUTPUT_NAME.search, matrices), key=len):
        for score_name in sorted(filter(SCORE_OUTPUT_NAME.search, matrices), key=len):
            boxes, scores = matrices[box_name], matrices[score_name]
            is_pair = box_name != score_name and boxes.shape == (*scores.shape[:2], 4)
            if is_pair and (layout := _infer_pair_layout(boxes, scores, evidence)):
                return (box_name, score_name), layout
    for name, values in matrices.items():
        if layout := infer_matrix_layout(values, evidence):
            return (name,), layout
    return None


def infer_matrix_layout(output: np.ndarray, evidence: LayoutEvidence) -> DetectionLayout | None:
    """Return the layout of a 3-D `output` that holds both boxes and scores, or None if it has no known one."""
    is_wide = output.shape[2] > output.shape[1]
    for is_transposed in (is_wide, not is_wide):
        if layout := _infer_row_layout(output.swapaxes(1, 2) if is_transposed else output, evidence):
            return replace(layout, is_transposed=is_transposed)
    return None


def _infer_row_layout(rows: np.ndarray, evidence: LayoutEvidence) -> DetectionLayout | None:
    _, row_count, width = rows.shape
    if width <= SCORE_COLUMN or row_count <= DETECTION_WIDTH:  # so few rows are the columns of the transpose
        return None
    is_probability = (rows.min(axis=(0, 1)) >= 0) & (rows.max(axis=(0, 1)) <= 1.001)
    score_count = int(np.cumprod(is_probability[SCORE_COLUMN:]).sum())
    layout = _infer_box_format(rows[..., :4], evidence, width)
    if layout is None or not score_count:
        return None
    is_decoded = width >= DETECTION_WIDTH and row_count <= MAX_QUERY_COUNT and _has_class_indices(rows)
    if not evidence.expects_detector:
        scores = rows[..., SCORE_COLUMN : SCORE_COLUMN + (1 if is_decoded else score_count)]
        if row_count < MIN_CANDIDATE_COUNT or not _resembles_detections(rows[..., :4], scores, layout, evidence):
            return None
    if is_decoded:
        return replace(layout, score_stop=DETECTION_WIDTH, is_decoded=True, needs_suppression=False)
    class_count = evidence.class_count
    if class_count and class_count <= score_count:
        has_objectness = score_count == class_count + 1 and (
            width == SCORE_COLUMN + score_count or _has_objectness(rows[..., SCORE_COLUMN:][..., :score_count])
        )
        score_count = class_count + has_objectness
    else:
        has_objectness = _has_objectness(rows[..., SCORE_COLUMN:][..., :score_count])
    has_queries = layout.is_normalized and row_count <= MAX_QUERY_COUNT and not has_objectness
    return replace(
        layout, score_stop=SCORE_COLUMN + score_count, has_objectness=has_objectness, needs_suppression=not has_queries
    )


def _infer_box_format(boxes: np.ndarray, evidence: LayoutEvidence, width: int) -> DetectionLayout | None:
    """Return a layout of `width` columns with the format of `boxes`, or None if they cannot be boxes in the image."""
    is_normalized = bool(0 < np.abs(boxes).max() <= MAX_NORMALIZED_COORDINATE)
    has_corners = bool((boxes[..., 2:] >= boxes[..., :2]).all(axis=-1).mean() > 0.95)
    centers = (boxes[..., :2] + boxes[..., 2:]) / 2 if has_corners else boxes[..., :2]
    is_inside = np.abs(centers / (1 if is_normalized else evidence.image_size) - 0.5) < 0.6
    is_valid = is_inside if has_corners else is_inside & (boxes[..., 2:] >= 0)
    if is_valid.mean() < 0.9:
        return None
    return DetectionLayout(width=width, score_stop=width, has_corners=has_corners, is_normalized=is_normalized)


def _resembles_detections(
    boxes: np.ndarray, scores: np.ndarray, layout: DetectionLayout, evidence: LayoutEvidence
) -> bool:
    """Return whether `boxes` spread over the image. Normalized ones must also be distinguishable from `scores`."""
    if not layout.is_normalized:
        return bool(boxes.max() > evidence.image_size / 4)
    return bool(np.median(boxes[..., :2], axis=(0, 1)).min() > 0.2 and np.median(scores[..., 0]) < 0.1)


def _has_class_indices(rows: np.ndarray) -> bool:
    is_sorted = (np.diff(rows[..., SCORE_COLUMN], axis=1) <= 0).all()
    classes = rows[..., CLASS_COLUMN]
    return bool((classes % 1 == 0).all() and (is_sorted or classes.max() > 1))


def _has_objectness(scores: np.ndarray) -> bool:
    """Class scores that are conditional on an objectness stay high on the background, where that is near zero."""
    if scores.shape[-1] < 2:
        return False
    return bool(np.median(scores[..., 1:].max(axis=-1)) > max(0.05, 2 * np.median(scores[..., 0])))


def _infer_pair_layout(boxes: np.ndarray, scores: np.ndarray, evidence: LayoutEvidence) -> DetectionLayout | None:
    """Return the layout of separate `boxes` and `scores`, as Hugging Face detectors return them."""
    _, row_count, score_count = scores.shape
    layout = _infer_box_format(boxes, evidence, width=SCORE_COLUMN + score_count)
    if layout is None:
        return None
    if scores.min() >= 0 and scores.max() <= 1:
        has_background_class = np.allclose(scores.sum(axis=-1), 1, atol=1e-2)  # at an unknown index
        return None if has_background_class else layout
    if evidence.class_count in (score_count, score_count - 1):
        has_softmax = evidence.class_count == score_count - 1
    else:
        # Most queries are "no object". Under a sigmoid, the last of a few classes can dominate too, but far below zero.
        logits = scores.reshape(-1, score_count)
        is_last_dominant = score_count > 1 and np.median(softmax(logits)[:, -1]) > 0.5
        has_softmax = is_last_dominant and (score_count > 10 or np.median(logits[:, -1]) > -2)
    has_queries = layout.is_normalized and row_count <= MAX_QUERY_COUNT
    return replace(
        layout,
        activation="softmax" if has_softmax else "sigmoid",
        has_corners=layout.has_corners and not has_queries,
        needs_suppression=not has_queries,
    )
