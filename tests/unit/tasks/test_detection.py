"""Suppression, mean average precision, layouts and losses of the detection task."""

import numpy as np
import pytest
import torch

from nnslim.data.samples import PADDING_CLASS, SampleSet
from nnslim.tasks.boxes import compute_ious, pack_detections, suppress_overlaps
from nnslim.tasks.detection import DetectionTask
from nnslim.tasks.detection_layouts import LayoutEvidence, find_detection_layout
from nnslim.tasks.detection_loss import CandidateTask
from nnslim.tasks.mean_average_precision import MAP, create_detection_target
from tests.helpers.detectors import IMAGE_SIZE, CellDetector, draw_cell_images

EVIDENCE = LayoutEvidence(image_size=IMAGE_SIZE)
TASK = DetectionTask(output_names=("output",), evidence=EVIDENCE)
LAYOUTS = ["v8", "v5", "normalized", "end_to_end", "pose", "sigmoid_queries", "softmax_queries"]


def pack_images(*images):
    return np.stack([pack_detections(np.array(rows, np.float32).reshape(-1, 6)) for rows in images])


def draw_detections(rng, count):
    corners = rng.uniform(0, 6, (count, 2))
    sizes = rng.uniform(18, 22, (count, 2))
    return np.column_stack([corners, corners + sizes, rng.uniform(0.01, 1, count), rng.integers(3, size=count)])


def create_task(layout_name, images):
    with torch.no_grad():
        output = CellDetector(layout_name)(torch.tensor(images))
    tensors = output if isinstance(output, dict) else {"output": output}
    outputs = {name: tensor.numpy() for name, tensor in tensors.items()}
    names, layout = find_detection_layout(outputs, EVIDENCE)
    return DetectionTask(output_names=names, evidence=EVIDENCE, layout=layout), outputs


def test_suppression_equals_the_greedy_definition():
    detections = draw_detections(np.random.default_rng(0), 200)
    kept = []
    for row in detections[np.argsort(-detections[:, 4])]:
        if all(other[5] != row[5] or compute_ious(row[None], other[None]) <= 0.7 for other in kept):
            kept.append(row)
    np.testing.assert_array_equal(suppress_overlaps(detections), kept)


def test_map_equals_a_worked_example():
    labels = np.array([[[0, 0, 0, 10, 10], [0, 20, 0, 30, 10]], [[1, 0, 0, 10, 10], [PADDING_CLASS, 0, 0, 0, 0]]])
    items = pack_images(
        [[0, 0, 10, 10, 0.9, 0], [0, 0, 10, 10, 0.8, 0], [20, 0, 30, 10, 0.7, 0]],  # match, duplicate, match
        [[0, 0, 10, 7.2, 0.6, 1], [0, 0, 10, 10, 0.9, 2]],  # a match at 5 of 10 thresholds, and an absent class
    )
    expected = ((51 + 50 * 2 / 3) / 101 + 0.5) / 2
    assert MAP.compute_value(TASK, items, create_detection_target(items, labels)) == pytest.approx(expected)


@pytest.mark.parametrize("seed", range(3))
def test_weighted_map_equals_map_of_repeated_images(seed):
    rng = np.random.default_rng(seed)
    reference, items = (pack_images(*(draw_detections(rng, rng.integers(5)) for _ in range(8))) for _ in range(2))
    target = TASK.to_predictions(reference)
    counts = rng.integers(3, size=8)
    weighted = MAP.create_statistic(TASK, items, target)(counts[None] + 1e-9)[0]
    repeated = MAP.compute_columns(TASK, items.repeat(counts, 0), target.repeat(counts))
    np.testing.assert_allclose(weighted, repeated)
    np.testing.assert_allclose(MAP.compute_columns(TASK, reference, target), 1)


def test_divergence_is_quadratic_in_a_small_change():
    reference = pack_images([[0, 0, 10, 10, 0.5, 0]])
    small, large = (pack_images([[step, 0, 10, 10, 0.5 + step / 10, 0]]) for step in (0.01, 0.02))
    assert TASK.compute_divergence(reference, large) == pytest.approx(
        4 * TASK.compute_divergence(reference, small), rel=0.01
    )
    assert TASK.compute_divergence(reference, reference) == 0
    assert TASK.compute_divergence(reference, pack_images([])) == 1


@pytest.mark.parametrize("layout_name", LAYOUTS)
def test_each_layout_decodes_to_the_colored_cells(layout_name):
    images = draw_cell_images(3)
    task, outputs = create_task(layout_name, images)
    items = task.collect_batch_items(outputs, "output", SampleSet({"images": images}), predict=None)
    for image, objects in zip(images, task.to_predictions(items)["objects"].round().astype(int), strict=True):
        assert len(objects) == 3
        for color, left, top, right, bottom in objects:
            assert right - left == bottom - top == 8
            assert image[color, top:bottom, left:right].min() > 0.6


def test_normalized_boxes_are_scaled_to_the_unpadded_image():
    images = draw_cell_images(1)
    task, outputs = create_task("softmax_queries", images)
    pixel_mask = np.ones((1, IMAGE_SIZE, IMAGE_SIZE))
    pixel_mask[:, IMAGE_SIZE // 2 :] = 0
    full, padded = (
        task.collect_batch_items(outputs, "logits", SampleSet({"pixel_values": images, **mask}), None).reshape(-1, 6)
        for mask in ({}, {"pixel_mask": pixel_mask})
    )
    np.testing.assert_allclose(padded, full * [1, 0.5, 1, 0.5, 1, 1])


def test_boxes_alone_are_not_a_transposed_matrix_of_candidates():
    boxes = np.random.default_rng(0).random((2, 100, 4))
    evidence = LayoutEvidence(image_size=IMAGE_SIZE, expects_detector=True)
    assert find_detection_layout({"pred_boxes": boxes}, evidence) is None


@pytest.mark.parametrize("width", [6, 12, 40])
@pytest.mark.parametrize("activation", [torch.sigmoid, torch.relu, torch.clone, lambda logits: logits.softmax(2)])
def test_other_matrices_are_not_detections(activation, width):
    output = activation(torch.randn(4, 32, width, generator=torch.Generator().manual_seed(0)))
    assert find_detection_layout({"output": output.numpy()}, EVIDENCE) is None


@pytest.mark.parametrize("layout_name", ["v8", "v5", "softmax_queries", "sigmoid_queries"])
def test_perturbation_has_the_curvature_of_the_loss(layout_name):
    detection_task, outputs = create_task(layout_name, draw_cell_images(1))
    task = CandidateTask(layout=detection_task.layout)
    teacher = torch.cat([torch.tensor(outputs[name]) for name in detection_task.output_names], -1).double()
    generator = torch.Generator().manual_seed(0)
    ratios = []
    for is_box_step in (True, False):
        step = 1e-6 * torch.randn(teacher.shape, generator=generator)
        rows = step.transpose(1, 2) if task.layout.is_transposed else step
        (rows[..., 4:] if is_box_step else rows[..., :4]).zero_()
        losses = [task.compute_distillation_loss(teacher + sign * step, teacher, None, 1) for sign in (1, -1)]
        perturbations = task.sample_perturbation(teacher.expand(400, -1, -1), None, generator)
        ratios.append(float((perturbations * step).sum((1, 2)).square().mean() / sum(losses)))
    assert task.compute_distillation_loss(teacher, teacher, None, 1) == 0
    assert ratios[0] == pytest.approx(ratios[1], rel=0.3)
