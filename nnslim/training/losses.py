"""The training objective: a distillation loss for each output, and a supervised loss where there are labels."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch

from nnslim.errors import NnslimError
from nnslim.tasks.base import Task, join_outputs
from nnslim.utils.hooks import wrap_user_errors

LabelLoss = Callable[[torch.Tensor, torch.Tensor], torch.Tensor]  # (output, labels) -> loss


class BatchTargets(NamedTuple):
    """The targets that the student's outputs are compared with in one batch."""

    soft_targets: Sequence[torch.Tensor]  # one for each output; empty without distillation
    labels: torch.Tensor | None  # for the first output
    mask: torch.Tensor | None  # False at padding positions


@dataclass(frozen=True)
class DistillationObjective:
    """The sum of the losses of all outputs. `tasks` and `scales` have one entry for each output."""

    tasks: Sequence[Task]
    scales: Sequence[torch.Tensor | float]
    label_loss: LabelLoss | None = None  # replaces the supervised loss of the first task
    label_weight: float = 0.5  # the weight of the supervised loss if the first output is also distilled

    def compute_soft_targets(self, teacher_outputs: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        """Convert each of `teacher_outputs` to the soft target of its task."""
        teacher_outputs = join_outputs(self.tasks, teacher_outputs)
        return [
            task.compute_soft_target(output, scale)
            for task, output, scale in zip(self.tasks, teacher_outputs, self.scales, strict=False)
        ]

    def compute_loss(self, outputs: Sequence[torch.Tensor], targets: BatchTargets) -> torch.Tensor:
        """Return the scalar loss of the student's `outputs` against `targets`."""
        outputs = join_outputs(self.tasks, outputs)
        losses = [
            task.compute_distillation_loss(output, target, targets.mask, scale)
            for task, output, target, scale in zip(self.tasks, outputs, targets.soft_targets, self.scales, strict=False)
        ]
        if targets.labels is not None:
            supervised_loss = self._compute_supervised_loss(outputs[0], targets.labels, targets.mask)
            if not losses:
                return supervised_loss
            losses[0] = torch.lerp(losses[0], supervised_loss, self.label_weight)
        return sum(losses[1:], losses[0])

    def _compute_supervised_loss(
        self, output: torch.Tensor, labels: torch.Tensor, mask: torch.Tensor | None
    ) -> torch.Tensor:
        if self.label_loss is None:
            return self.tasks[0].compute_supervised_loss(output, labels, mask, self.scales[0])
        with wrap_user_errors("The loss"):
            loss = self.label_loss(output, labels)
        if not (isinstance(loss, torch.Tensor) and loss.requires_grad):
            raise NnslimError("The loss returned a value with no gradient. Compute it from the output, in torch.")
        return loss.mean().float()
