"""Distillation temperature and sample weights of classification tasks."""

import numpy as np
import pytest
import torch

from nnslim.tasks.classification import ClassificationTask
from nnslim.tasks.task_inference import TASK_TYPES


def test_temperature_grows_with_confidence_and_has_minimum():
    logits, task = torch.randn(200, 5, generator=torch.Generator().manual_seed(0)), ClassificationTask()
    assert task.compute_loss_scale(logits, None) == 2 < task.compute_loss_scale(30 * logits, None) <= 8
    assert task.get_min_loss_scale(task.compute_loss_scale(30 * logits, None)) == 2


def test_samples_near_decision_boundary_get_larger_weights():
    actual = ClassificationTask().compute_sample_sensitivity(np.float32([[0, 0], [4, 0], [30, 0]]))
    assert actual[0] == pytest.approx(0.5**0.5) and actual[0] > actual[1] > 100 * actual[2]


@pytest.mark.parametrize(("kind", "width"), [("classes", 4), ("classes", 1), ("labels", 4)])
def test_temperature_increases_with_teacher_confidence_within_bounds(kind, width):
    logits = torch.linspace(1, -1, width).repeat(64, 1)
    cold, warm, warmer, hot = (TASK_TYPES[kind]().compute_loss_scale(gain * logits, None) for gain in (1, 16, 19, 1000))
    assert 2 == cold < warm < warmer < hot == 8
