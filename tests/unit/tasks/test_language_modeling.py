"""The sparse distillation target of a language model against the teacher's full distribution."""

import pytest
import torch
from torch.nn import functional

from nnslim.tasks.language_modeling import LanguageModelingTask


@pytest.mark.parametrize(("vocabulary_size", "tolerance"), [(50, 1e-5), (5000, 5e-3)])
def test_sparse_loss_matches_full_cross_entropy_without_padding(vocabulary_size, tolerance):
    torch.manual_seed(0)
    teacher, student = 1.5 * torch.randn(2, 3, 20, vocabulary_size)
    mask = torch.arange(20) < torch.tensor([[20], [9], [3]])
    student[~mask] *= 100
    task = LanguageModelingTask()
    target = task.compute_soft_target(teacher, 1.0)
    expected = functional.cross_entropy(student[mask], teacher[mask].softmax(-1))
    assert target.shape[-1] <= 768
    assert task.compute_distillation_loss(student, target, mask, 1.0).item() == pytest.approx(
        expected.item(), rel=tolerance
    )


def test_student_equal_to_teacher_gets_no_gradient_toward_likely_tokens():
    torch.manual_seed(0)
    teacher = torch.randn(1, 1, 5000) + 1e-2 * torch.randn(1, 200, 5000)
    student = teacher.clone().requires_grad_()
    task = LanguageModelingTask()
    task.compute_distillation_loss(student, task.compute_soft_target(teacher, 1.0), None, 1.0).backward()
    is_rare = teacher[0, 0] < 0
    assert teacher[0, 0].softmax(-1)[is_rare].sum() > 0.15  # the gradient that top tokens alone would give
    assert abs(student.grad[0][:, is_rare].sum()) < 0.01
