"""The KL term of variational dropout."""

import numpy as np
import torch

from nnslim.training.variational_dropout import compute_kl_divergence


def test_kl_divergence_matches_definition():
    """Up to a constant it is E log|1 + √α ε| − log √α, and it vanishes for large α."""
    noise = torch.special.ndtri((torch.arange(200_000, dtype=torch.float64) + 0.5) / 200_000)
    sigmas = torch.tensor([0.05, 0.3, 1, 3, 30], dtype=torch.float64)
    exact = torch.stack([(1 + sigma * noise).abs().log().mean() - sigma.log() for sigma in sigmas])
    ours = torch.stack([compute_kl_divergence(torch.tensor(2.0), (2 * sigma).log()) for sigma in sigmas])
    np.testing.assert_allclose(ours, exact - exact[-1], atol=0.02)
