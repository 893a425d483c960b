"""The distillation loss of a detector, on the scores of all candidates and on the teacher's confident boxes."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

from nnslim.tasks.base import Task
from nnslim.tasks.boxes import SCORE_COLUMN
from nnslim.tasks.detection_layouts import DetectionLayout

if TYPE_CHECKING:
    from torch import Generator, Tensor

MIN_BOX_CONFIDENCE = 0.05  # the box of a less confident candidate is not matched
BOX_ERROR_SCALE = 0.15  # an edge that moves by this fraction of the box's size costs half a nat
MIN_BOX_SIZE = 2.0  # pixels
MIN_NORMALIZED_BOX_SIZE = 0.005
EPSILON = 1e-7


@dataclass(frozen=True, kw_only=True)
class CandidateTask(Task):
    """The candidates of a detector before suppression. It only defines losses; `DetectionTask` scores the result."""

    name = "detection"
    trains_on_labels = False

    layout: DetectionLayout

    def _get_rows(self, output: "Tensor") -> "Tensor":
        return output.transpose(1, 2) if self.layout.is_transposed else output

    def _compute_distributions(self, output: "Tensor") -> list["Tensor"]:
        """Return the probability of each outcome: a softmax, or each independent score and its complement."""
        scores = self._get_rows(output)[..., SCORE_COLUMN : self.layout.score_stop]
        if self.layout.activation == "softmax":
            return [scores.softmax(-1)]
        if self.layout.activation == "sigmoid":
            return [scores.sigmoid(), (-scores).sigmoid()]
        return [scores.clamp_min(0), (1 - scores).clamp_min(0)]

    def _compute_confidences(self, probabilities: "Tensor") -> "Tensor":
        """Return each candidate's best score, with shape (images, candidates, 1)."""
        if self.layout.has_objectness:
            return probabilities[..., :1] * probabilities[..., 1:].amax(-1, keepdim=True)
        class_probabilities = probabilities[..., :-1] if self.layout.activation == "softmax" else probabilities
        return class_probabilities.amax(-1, keepdim=True)

    def _compute_weights(self, probabilities: "Tensor") -> tuple["Tensor | float", "Tensor"]:
        """Return the weights of the scores and of the boxes, from the teacher's `probabilities`."""
        import torch

        confidences = self._compute_confidences(probabilities)
        box_weights = confidences * (confidences >= MIN_BOX_CONFIDENCE)
        if not self.layout.has_objectness:
            return 1.0, box_weights
        objectness = probabilities[..., :1]  # the class scores matter only where there is an object
        return torch.cat([torch.ones_like(objectness), objectness.expand_as(probabilities[..., 1:])], -1), box_weights

    def _compute_edge_errors(self, output: "Tensor", teacher: "Tensor") -> "Tensor":
        """Return the displacement of each box edge, in units of `BOX_ERROR_SCALE` times the teacher's box size."""
        import torch

        boxes = self._get_rows(teacher)[..., :4]
        first, second = (self._get_rows(output)[..., :4] - boxes).chunk(2, -1)
        sizes = boxes[..., 2:] - boxes[..., :2] if self.layout.has_corners else boxes[..., 2:]
        scales = BOX_ERROR_SCALE * sizes.clamp_min(
            MIN_NORMALIZED_BOX_SIZE if self.layout.is_normalized else MIN_BOX_SIZE
        )
        edges = (first, second) if self.layout.has_corners else (first - second / 2, first + second / 2)
        return torch.cat([edge / scales for edge in edges], -1)

    def compute_distillation_loss(
        self, output: "Tensor", target: "Tensor", mask: "Tensor | None", scale: "Tensor | float"
    ) -> "Tensor":
        """Return the KL divergence of the scores plus the Huber loss of the boxes, per unit of teacher confidence."""
        import torch
        from torch.nn import functional

        expected = self._compute_distributions(target)
        score_weights, box_weights = self._compute_weights(expected[0])
        score_losses = [
            (score_weights * teacher * torch.log((teacher + EPSILON) / (student + EPSILON))).sum()
            for teacher, student in zip(expected, self._compute_distributions(output), strict=True)
        ]
        errors = self._compute_edge_errors(output, target)
        box_loss = (box_weights * functional.huber_loss(errors, torch.zeros_like(errors), reduction="none")).sum()
        return sum(score_losses, box_loss) / box_weights.sum().clamp_min(len(output))

    def sample_perturbation(self, output: "Tensor", mask: "Tensor | None", generator: "Generator") -> "Tensor":
        """Project noise through the residuals whose squared norm is the second-order term of the loss."""
        import torch

        expected = self._compute_distributions(output)
        score_weights, box_weights = self._compute_weights(expected[0])
        with torch.enable_grad():
            variable = output.detach().requires_grad_()
            residuals = [
                student * (score_weights / (teacher + EPSILON)).sqrt()
                for teacher, student in zip(expected, self._compute_distributions(variable), strict=True)
            ]
            residuals.append(box_weights.sqrt() * self._compute_edge_errors(variable, output))
            noise = [torch.randn(residual.shape, generator=generator).to(output.device) for residual in residuals]
            return torch.autograd.grad(residuals, variable, noise)[0]


@dataclass(frozen=True)
class JoinedOutputTask(Task):
    """An output with no loss of its own, because the next task joins it to its output."""

    name = "detection"
    trains_on_labels = False

    def compute_distillation_loss(
        self, output: "Tensor", target: "Tensor", mask: "Tensor | None", scale: "Tensor | float"
    ) -> "Tensor":
        return output.new_zeros(())

    def sample_perturbation(self, output: "Tensor", mask: "Tensor | None", generator: "Generator") -> "Tensor":
        return output.new_zeros(output.shape)
