"""Distillation and label losses."""

import pytest
import torch
from torch import nn

from nnslim.tasks.task_inference import TASK_TYPES
from nnslim.training.losses import BatchTargets, DistillationObjective


@pytest.mark.parametrize(("kind", "width"), [("classes", 4), ("classes", 1), ("labels", 4)])
def test_loss_is_invariant_to_output_activation(kind, width):
    torch.manual_seed(0)
    student, teacher = torch.randn(2, 16, width)
    labels = torch.arange(16) % 2 if kind == "classes" else (teacher > 0).float()
    squash = nn.Softmax(1) if kind == "classes" and width > 1 else torch.sigmoid
    links = {"logits": lambda x: x, "probabilities": squash, "log-probabilities": lambda x: squash(x).log()}
    losses = []
    for link, end in links.items():
        objective = DistillationObjective([TASK_TYPES[kind](link)], [2.0])
        losses.append(
            objective.compute_loss(
                [end(student)], BatchTargets(objective.compute_soft_targets([end(teacher)]), labels, None)
            ).item()
        )
    assert losses == pytest.approx([losses[0]] * 3, rel=1e-4)
