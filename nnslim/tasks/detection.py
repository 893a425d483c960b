"""The detection task: each image's boxes after non-maximum suppression, scored by COCO mean average precision."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from nnslim.data.iterables import as_array
from nnslim.data.samples import SampleSet
from nnslim.errors import NnslimError
from nnslim.tasks import boxes
from nnslim.tasks.base import ScoreDetails, Task, decode_input
from nnslim.tasks.detection_layouts import DetectionLayout, LayoutEvidence
from nnslim.tasks.mean_average_precision import MAP, count_confident_detections, create_detection_target
from nnslim.tasks.metrics import Metric
from nnslim.tasks.regression import RegressionTask
from nnslim.utils.hooks import wrap_user_errors

if TYPE_CHECKING:
    from torch import Tensor

ITEM_SIZE = boxes.MAX_DETECTIONS * boxes.DETECTION_WIDTH


class ImageOutputs(list[np.ndarray]):
    """The argument of `--postprocess`: the outputs for one image, which can be indexed by position or by name."""

    def __init__(self, outputs: Mapping[str, np.ndarray]) -> None:
        super().__init__(outputs.values())
        self._outputs = outputs

    def __getitem__(self, key: Any) -> Any:
        return self._outputs[key] if isinstance(key, str) else super().__getitem__(key)


@dataclass(frozen=True, kw_only=True)
class DetectionTask(Task):
    """An item holds one image's detections. `postprocess` decodes them if it is set, and otherwise `layout` does."""

    name = "detection"
    metrics = (MAP,)
    trains_on_labels = False

    output_names: tuple[str, ...]
    evidence: LayoutEvidence
    layout: DetectionLayout | None = None  # of the concatenated outputs
    postprocess: Callable[[ImageOutputs], Any] | None = None

    def get_output_names(self, name: str) -> tuple[str, ...]:
        return self.output_names

    def collect_batch_items(
        self,
        outputs: Mapping[str, np.ndarray],
        name: str,
        samples: SampleSet,
        predict: Callable[[SampleSet], np.ndarray],
    ) -> np.ndarray:
        arrays = {name: outputs[name] for name in self.output_names}
        if any(array.dtype.kind == "f" and np.isnan(array).any() for array in arrays.values()):
            return np.full((len(samples), ITEM_SIZE), np.nan, np.float32)
        if self.postprocess:
            all_detections = [
                _call_postprocess(
                    self.postprocess, ImageOutputs({name: array[index] for name, array in arrays.items()})
                )
                for index in range(len(samples))
            ]
        else:
            all_detections = self._decode_batch(np.concatenate(list(arrays.values()), axis=-1), samples)
        return np.stack([boxes.pack_detections(detections) for detections in all_detections])

    def _decode_batch(self, output: np.ndarray, samples: SampleSet) -> list[np.ndarray]:
        layout = self.layout
        assert layout
        if output.ndim != 3 or output.shape[1 if layout.is_transposed else 2] != layout.width:
            raise NnslimError("The detectors' outputs differ in layout or class count. Evaluate each one alone.")
        image_sizes = _measure_image_sizes(samples) if layout.is_normalized else np.ones((len(samples), 2))
        return [layout.decode_image(values, size) for values, size in zip(output, image_sizes, strict=True)]

    def encode_labels(self, labels: np.ndarray) -> np.ndarray:
        return labels

    def to_predictions(self, output: np.ndarray) -> np.ndarray:
        return create_detection_target(output, labels=None)

    def create_target(self, labels: np.ndarray, reference: np.ndarray) -> np.ndarray:
        return create_detection_target(reference, labels)

    def fit_constant_predictor(self, target: np.ndarray, metric: Metric) -> tuple[Task, np.ndarray]:
        return self, np.zeros(ITEM_SIZE, np.float32)

    def compute_divergence(self, reference: np.ndarray, output: np.ndarray) -> float:
        """Return the squared distance of each detection to the nearest one of the other model, in both directions.

        It is relative to the squared scores of `reference`, and 1 for a model that detects nothing.
        """
        expected, actual = boxes.unpack_detections(reference), boxes.unpack_detections(output)
        distance = sum(_compute_image_distance(first, second) for first, second in zip(expected, actual, strict=True))
        return distance / max(float(np.square(expected[..., boxes.SCORE_COLUMN]).sum()), 1e-12)

    def compute_absolute_errors(self, reference: np.ndarray, output: np.ndarray) -> None:
        return None

    def compute_details(
        self, reference: np.ndarray, output: np.ndarray, target: np.ndarray, include_expensive: bool
    ) -> ScoreDetails:
        counts = int(target["confident_count"].sum()), int(count_confident_detections(output, target).sum())
        return ScoreDetails(detection_counts=counts)


@dataclass(frozen=True, kw_only=True)
class ExtraColumnsTask(RegressionTask):
    """The values that follow a detector's scores, such as keypoints or mask coefficients."""

    first_column: int

    def extract_items(self, output: np.ndarray, samples: SampleSet) -> np.ndarray:
        return super().extract_items(output, samples)[:, self.first_column :]

    def flatten_items(self, output: "Tensor", mask: "Tensor | None") -> "Tensor":
        return super().flatten_items(output, mask)[:, self.first_column :]


def _call_postprocess(postprocess: Callable[[ImageOutputs], Any], outputs: ImageOutputs) -> np.ndarray:
    """Return the detections that the user's `postprocess` function finds in `outputs`."""
    with wrap_user_errors("The postprocessing function"):
        result = postprocess(outputs)
        arrays = [as_array(part).astype(np.float32) for part in result] if isinstance(result, tuple | list) else []
    if len(arrays) == 3:
        corners, scores, classes = arrays
        if (corners.shape[-1:] == (4,) or not corners.size) and corners.size == 4 * scores.size == 4 * classes.size:
            return np.column_stack([corners.reshape(-1, 4), scores.ravel(), classes.ravel()])
    description = f"arrays of shapes {[array.shape for array in arrays]}" if arrays else type(result).__name__
    raise NnslimError(
        f"The postprocessing function returned {description}. Return (boxes, scores, classes), "
        "of shapes (n, 4), (n,) and (n,)."
    )


def find_image_input(samples: SampleSet) -> str | None:
    """Return the name of the first input of `samples` that holds images."""
    return next((name for name, values in samples.inputs.items() if values.ndim == 4), None)


def _measure_image_sizes(samples: SampleSet) -> np.ndarray:
    """Return the width and height of each image in a batch, without the padding that `pixel_mask` marks."""
    mask = decode_input(samples, "pixel_mask") != 0 if "pixel_mask" in samples.inputs else None
    input_name = find_image_input(samples)
    assert input_name
    shape = decode_input(samples, input_name).shape[1:]
    height, width = shape[:2] if shape[2] < shape[0] else shape[1:]
    if mask is None or mask.shape[1:] != (height, width):
        return np.tile([width, height], (len(samples), 1))
    return np.column_stack([mask.any(axis=1).sum(axis=1), mask.any(axis=2).sum(axis=1)])


def _compute_image_distance(expected: np.ndarray, actual: np.ndarray) -> float:
    """Return the cost of the best partner of each detection. One without a partner costs its squared score."""
    expected, actual = (rows[rows[:, boxes.SCORE_COLUMN] > 0] for rows in (expected, actual))
    expected_scores, actual_scores = expected[:, boxes.SCORE_COLUMN], actual[:, boxes.SCORE_COLUMN]
    has_same_class = np.equal.outer(expected[:, boxes.CLASS_COLUMN], actual[:, boxes.CLASS_COLUMN])
    box_costs = np.square(1 - boxes.compute_ious(expected, actual) * has_same_class)
    costs = np.square(np.subtract.outer(expected_scores, actual_scores))
    costs += 2 * np.outer(expected_scores, actual_scores) * box_costs
    expected_costs = np.minimum(costs.min(axis=1, initial=np.inf), np.square(expected_scores))
    actual_costs = np.minimum(costs.min(axis=0, initial=np.inf), np.square(actual_scores))
    return float(expected_costs.sum() + actual_costs.sum())
