"""Weighted low-rank approximation of embedding tables.

For a table E with row weights w and a Fisher matrix F = LᵀL of its features, the error of an approximation A is
Σ w_v ‖L (E_v - A_v)‖². The top eigenvectors of L Eᵀ diag(w) E Lᵀ minimize it, and the other eigenvalues sum to it.
"""

from collections.abc import Sequence
from functools import cached_property

import numpy as np
import torch

from nnslim.calibration.embedding_weights import compute_row_weights, count_lookups
from nnslim.calibration.fisher import compute_fisher_weights
from nnslim.calibration.moments import accumulate_gram, fill_lower_triangle
from nnslim.config.compute_budget import get_compute_budget
from nnslim.data.samples import SampleSet
from nnslim.errors import NnslimError
from nnslim.evaluation.targets import DistillationTarget
from nnslim.graph.counters import create_parameter_counter
from nnslim.graph.dependency_graph import Layer
from nnslim.model import TracedModel
from nnslim.pruning.calibration_samples import MAX_CALIBRATION_SAMPLES, MIN_CALIBRATION_SAMPLES, create_calibration_set
from nnslim.pruning.config import MAX_FISHER_PARAMETERS, find_upstream_layers
from nnslim.utils.tensors import run_in_float32, to_torch

MAX_FISHER_MACS = 6e10  # of the forward pass over the samples for the Fisher matrices
MAX_FISHER_SAMPLES = 2048
# This multiple of a Fisher matrix's mean eigenvalue is added to each. The error of a rare row is far outside the range
# in which the model is linear, so no direction is as harmless as its gradient suggests.
FISHER_SMOOTHING = 0.5
ROWS_PER_BLOCK = 4096


class EmbeddingFactorizer:
    """Factorizes the tables of `layers`, the embeddings of `model`. Statistics are collected once, on first use.

    Without `samples`, all rows and features have equal weights.
    """

    def __init__(
        self,
        model: TracedModel,
        layers: Sequence[Layer],
        *,
        samples: SampleSet | None,
        targets: Sequence[DistillationTarget],
        seed: int,
    ) -> None:
        self._model = model
        self._layers = layers
        self._samples = samples
        self._targets = targets
        self._seed = seed

    def estimate_errors(self, layer: Layer) -> np.ndarray:
        """Return the error of `layer` at each rank from 0 up, as a fraction of the largest error of any table."""
        max_error = max(errors[0] for errors in self._errors.values())
        return self._errors[layer] / max(max_error, 1e-300)

    def factorize_table(
        self, layer: Layer, table: np.ndarray, *, feature_mask: np.ndarray, rank: int
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return (basis, outer) with `table ≈ outer @ basis`, exactly so if `table` has at most this `rank`.

        `table` has the features of `layer` that `feature_mask` keeps, and may have been trained. The factors are
        balanced in scale, so that both train and quantize well.
        """
        fisher_factor = self._compute_fisher_factor(layer, feature_mask)
        gram = self._compute_gram(layer, table)
        directions = torch.linalg.eigh(fisher_factor @ gram @ fisher_factor.T).eigenvectors[:, -rank:]
        projection = fisher_factor.T @ directions
        basis = torch.linalg.solve_triangular(fisher_factor, directions, upper=True).T
        coefficient_norms = (projection * (gram @ projection)).sum(0).clamp_min(0).sqrt()
        scales = (coefficient_norms / basis.norm(dim=1)).sqrt()
        scales = scales.clamp_min(1e-3 * scales.max() + 1e-15)
        with run_in_float32():
            outer = to_torch(table, dtype=torch.float32) @ (projection / scales).float()
        return (basis * scales[:, None]).float().numpy(), outer.numpy()

    @cached_property
    def _errors(self) -> dict[Layer, np.ndarray]:
        errors = {}
        for layer in self._layers:
            fisher_factor = self._compute_fisher_factor(layer, np.ones(len(layer.row_units), bool))
            gram = self._compute_gram(layer, self._model.network.read_tensor(layer.weight.tensor))
            eigenvalues = torch.linalg.eigvalsh(fisher_factor @ gram @ fisher_factor.T)
            errors[layer] = eigenvalues.clamp_min(0).cumsum(0).flip(0).numpy()
        return errors

    def _compute_gram(self, layer: Layer, table: np.ndarray) -> torch.Tensor:
        """Return the second moment of the rows of `table` under the row weights of `layer`."""
        row_scales = torch.from_numpy(np.sqrt(self._row_weights[layer]))
        gram = torch.zeros(table.shape[1], table.shape[1], dtype=torch.float64)
        for rows, scales in zip(to_torch(table).split(ROWS_PER_BLOCK), row_scales.split(ROWS_PER_BLOCK), strict=True):
            accumulate_gram(gram, rows * scales[:, None])
        return fill_lower_triangle(gram)

    def _compute_fisher_factor(self, layer: Layer, feature_mask: np.ndarray) -> torch.Tensor:
        """Return the upper Cholesky factor of the smoothed Fisher matrix of the features in `feature_mask`."""
        identity = torch.eye(int(feature_mask.sum()), dtype=torch.float64)
        if not self._fisher_matrices:
            return identity
        mean_eigenvalues = {key: float(matrix.diagonal().mean()) for key, matrix in self._fisher_matrices.items()}
        # A table with no gradient can still reach an output that is not differentiable.
        if not mean_eigenvalues.get(layer):
            return identity * (max(mean_eigenvalues.values()) or 1) ** 0.5
        fisher = self._fisher_matrices[layer].cpu().double()[feature_mask][:, feature_mask]
        return torch.linalg.cholesky(fisher + FISHER_SMOOTHING * mean_eigenvalues[layer] * identity).T

    @cached_property
    def _row_weights(self) -> dict[Layer, np.ndarray]:
        if self._samples is None:
            return {layer: compute_row_weights(np.zeros(len(layer.column_units))) for layer in self._layers}
        network = self._model.network
        index_nodes = set(network.flow.find_required_nodes(layer.input for layer in self._layers))
        runs_layers = any(
            network.flow.producer_index[layer.output] in index_nodes for layer in network.structure.layers
        )
        sample_count = self._fisher_sample_count if runs_layers or self._samples.is_lazy else MAX_CALIBRATION_SAMPLES
        calibration_set = create_calibration_set(
            self._model, self._samples, groups=[], sample_count=sample_count, seed=self._seed
        )
        lookup_counts = count_lookups(network, self._layers, calibration_set)
        return {layer: compute_row_weights(counts) for layer, counts in lookup_counts.items()}

    @property
    def _fisher_sample_count(self) -> int:
        affordable_count = get_compute_budget().scale_work(MAX_FISHER_MACS) / self._model.macs_per_sample
        return int(np.clip(affordable_count, MIN_CALIBRATION_SAMPLES, MAX_FISHER_SAMPLES))

    @cached_property
    def _fisher_matrices(self) -> dict[Layer, torch.Tensor]:
        """The Fisher matrix of each layer that the targets depend on; empty if there can be no backward pass."""
        model, targets = self._model, self._targets
        layers = [layer for layer in find_upstream_layers(model, targets) if layer in self._layers]
        parameter_count = create_parameter_counter(model.network.structure).count_for_plan({})
        fits_in_memory = parameter_count <= get_compute_budget().scale_memory(MAX_FISHER_PARAMETERS)
        if self._samples is None or not layers or not fits_in_memory:
            return {}
        calibration_set = create_calibration_set(
            model, self._samples, groups=[], sample_count=self._fisher_sample_count, seed=self._seed
        )
        try:
            error_weights = compute_fisher_weights(
                model.network,
                layers=layers,
                ranked_layers=layers,
                calibration_set=calibration_set,
                targets=targets,
                device=model.device,
            )
        except NnslimError:  # an operator has no gradient
            return {}
        return dict(error_weights.fisher_matrices)
