"""The trimmed penalty with variational dropout: weights are sampled from N(φ, σ²), and the means φ are exported."""

import math

import torch
from torch.nn import functional

from nnslim.training.regularization import ProximalTrimming
from nnslim.training.student import Student, TensorDict
from nnslim.trimmed.network_penalty import TrimmedPenalty

DEFAULT_LAMBDA = 3e-3
INITIAL_LOG_SIGMA = -5.0
KL_COEFFICIENTS = (0.63576, 1.87320, 1.48695)  # k1, k2, k3 for the log-uniform prior (Molchanov et al., 2017)


class VariationalTrimming(ProximalTrimming):
    """Minimizes mean loss + KL / N + Σ λ E[penalty] by gradient descent. w is updated as in ProximalTrimming."""

    def start_training(
        self, student: Student, step_count: int, peak_lr: float, sample_count: int
    ) -> list[torch.Tensor]:
        """Create the penalties, and return a trainable log σ tensor for each weight."""
        super().start_training(student, step_count=step_count, peak_lr=peak_lr, sample_count=sample_count)
        self.sample_count = sample_count
        self.log_sigmas = {
            name: torch.full_like(weight, INITIAL_LOG_SIGMA).requires_grad_()
            for name, weight in student.weights.items()
            if self.structure.parameters[name] == "weight"
        }
        return list(self.log_sigmas.values())

    def _compute_strength(self, penalty: TrimmedPenalty, peak_lr: float) -> float:
        return DEFAULT_LAMBDA if self.lam is None else self.lam

    def prepare_step(self, weights: TensorDict) -> tuple[TensorDict, torch.Tensor]:
        """Return weights sampled around the means `weights`, and the sum of the KL and penalty terms."""
        sampled_weights = dict(weights)
        loss_terms = []
        ramp_factor = self._get_ramp_factor()
        for name, log_sigma in self.log_sigmas.items():
            sampled_weights[name] = torch.addcmul(weights[name], log_sigma.exp(), torch.randn_like(log_sigma))
            loss_terms.append(compute_kl_divergence(weights[name], log_sigma) * (ramp_factor / self.sample_count))
        for group, penalty in self.penalties.items():
            penalty.lam = self.strengths[group] * ramp_factor
            loss_terms.append(penalty([sampled_weights[name] for name in self.tensor_names[group]]))
        return sampled_weights, torch.stack(loss_terms).sum()

    def finish_step(self, lr: float) -> None:
        """Update w every `update_interval` steps."""
        self.completed_steps += 1
        if self.completed_steps % self.update_interval == 0:
            for penalty in self.penalties.values():
                penalty.update()


def compute_kl_divergence(mean: torch.Tensor, log_sigma: torch.Tensor) -> torch.Tensor:
    """Return the summed KL divergence from the prior. It depends only on α = σ² / φ², and tends to 0 as α grows."""
    k1, k2, k3 = KL_COEFFICIENTS
    log_alpha = (2 * log_sigma - (mean.square() + 1e-16).log()).clamp(max=math.log(1000))
    return (k1 - k1 * torch.sigmoid(k2 + k3 * log_alpha) + functional.softplus(-log_alpha) / 2).sum()
