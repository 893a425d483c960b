"""Box geometry: overlap, non-maximum suppression, and the fixed-size array that holds an image's detections."""

import numpy as np

MAX_DETECTIONS = 300  # for each image
MAX_CANDIDATES = 2048  # the best-scoring boxes of an image that enter suppression
MIN_SCORE = 0.001
SUPPRESSION_IOU = 0.7
# A detection is x1, y1, x2, y2, score, class. Unused rows are zero.
DETECTION_WIDTH = 6
SCORE_COLUMN = 4
CLASS_COLUMN = 5


def convert_to_corners(boxes: np.ndarray) -> np.ndarray:
    """Convert `boxes` from center x, center y, width, height to x1, y1, x2, y2."""
    centers, sizes = boxes[..., :2], boxes[..., 2:4]
    return np.concatenate([centers - sizes / 2, centers + sizes / 2], axis=-1)


def compute_ious(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Return the intersection over union of each pair of rows, whose first four columns are corners."""
    widths, heights = (
        np.minimum.outer(first[:, axis + 2], second[:, axis + 2]) - np.maximum.outer(first[:, axis], second[:, axis])
        for axis in range(2)
    )
    intersections = widths.clip(0) * heights.clip(0)
    first_areas, second_areas = ((rows[:, 2:4] - rows[:, :2]).clip(0).prod(axis=1) for rows in (first, second))
    return intersections / (np.add.outer(first_areas, second_areas) - intersections).clip(1e-12)


def select_best_detections(detections: np.ndarray, max_count: int) -> np.ndarray:
    """Return at most `max_count` of the `detections` above `MIN_SCORE`, by descending score."""
    detections = detections[detections[:, SCORE_COLUMN] > MIN_SCORE]
    return detections[np.argsort(-detections[:, SCORE_COLUMN], kind="stable")[:max_count]]


def suppress_overlaps(detections: np.ndarray) -> np.ndarray:
    """Return the `detections` that greedy non-maximum suppression keeps within each class."""
    detections = select_best_detections(detections, MAX_CANDIDATES)
    keep_mask = np.ones(len(detections), bool)
    for class_index in np.unique(detections[:, CLASS_COLUMN]):
        indices = np.flatnonzero(detections[:, CLASS_COLUMN] == class_index)
        suppresses = np.triu(compute_ious(detections[indices], detections[indices]) > SUPPRESSION_IOU, 1)
        for row in np.flatnonzero(suppresses.any(axis=1)):
            if keep_mask[indices[row]]:
                keep_mask[indices[suppresses[row]]] = False
    return detections[keep_mask]


def pack_detections(detections: np.ndarray) -> np.ndarray:
    """Return the item of one image: its best `detections`, padded to `MAX_DETECTIONS` rows and flattened."""
    best_detections = select_best_detections(detections, MAX_DETECTIONS)
    item = np.zeros((MAX_DETECTIONS, DETECTION_WIDTH), np.float32)
    item[: len(best_detections)] = best_detections
    return item.ravel()


def unpack_detections(items: np.ndarray) -> np.ndarray:
    """Return a view of `items` with shape (images, `MAX_DETECTIONS`, `DETECTION_WIDTH`)."""
    return items.reshape(len(items), MAX_DETECTIONS, DETECTION_WIDTH)
