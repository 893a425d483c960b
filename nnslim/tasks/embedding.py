"""Embedding tasks: vectors that are compared by cosine similarity."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from nnslim.data.samples import SampleSet
from nnslim.tasks.base import ScoreDetails, Task, apply_position_mask, get_attention_mask
from nnslim.tasks.metrics import COSINE, SPEARMAN, Metric, compute_cosine_similarities

if TYPE_CHECKING:
    from torch import Generator, Tensor

MAX_CHANNELS_PER_POSITION = 64  # sufficient to estimate a cosine similarity


@dataclass(frozen=True)
class EmbeddingTask(Task):
    """A sequence of vectors is mean-pooled. If `channel_axis` is set, each position is scored separately instead."""

    name = "embedding"
    metrics = (COSINE,)

    def extract_items(self, output: np.ndarray, samples: SampleSet) -> np.ndarray:
        if self.channel_axis is not None:
            stride = -(-output.shape[self.channel_axis] // MAX_CHANNELS_PER_POSITION)
            return super().extract_items(output, samples)[:, ::stride].copy()
        if output.ndim != 3:
            return super().extract_items(output, samples)
        mask = get_attention_mask(samples)
        length = output.shape[1]
        weights = mask[:, :length, None] if mask is not None and mask.shape[1] >= length else np.ones((1, length, 1))
        return ((output * weights).sum(1) / weights.sum(1)).astype(np.float32)

    def compute_divergence(self, reference: np.ndarray, output: np.ndarray) -> float:
        return float(1 - compute_cosine_similarities(output, reference).mean())

    def compute_details(
        self, reference: np.ndarray, output: np.ndarray, target: np.ndarray, include_expensive: bool
    ) -> ScoreDetails:
        overlap = compute_neighbour_overlap(reference, output) if include_expensive else None
        return ScoreDetails(neighbour_overlap=overlap)

    def sample_perturbation(self, output: "Tensor", mask: "Tensor | None", generator: "Generator") -> "Tensor":
        if output.ndim != 3:
            return super().sample_perturbation(output, mask, generator)
        noise = super().sample_perturbation(output[:, :1], None, generator).expand_as(output)
        pooling_weights = None if mask is None else mask / mask.sum(1, keepdim=True)
        return apply_position_mask(noise, pooling_weights)

    def compute_distillation_loss(
        self, output: "Tensor", target: "Tensor", mask: "Tensor | None", scale: "Tensor | float"
    ) -> "Tensor":
        """Return the cosine distance of the pooled vectors, plus that per position if both tensors have positions."""
        from torch.nn import functional

        if output.ndim != 3:
            return 1 - functional.cosine_similarity(output.flatten(1), target.flatten(1)).mean()
        if mask is not None and mask.shape == output.shape[:2]:
            weights = mask.float()
        else:
            weights = output.new_ones(output.shape[:2])
        pooled_output = apply_position_mask(output, weights).sum(1)
        if target.ndim != 3:
            return self.compute_distillation_loss(pooled_output, target, mask=None, scale=scale)
        distances = (1 - functional.cosine_similarity(output, target, dim=2)) * weights
        position_loss = distances.sum() / weights.sum()
        pooled_target = apply_position_mask(target, weights).sum(1)
        return position_loss + self.compute_distillation_loss(pooled_output, pooled_target, mask=None, scale=scale)


@dataclass(frozen=True)
class PairSimilarityTask(EmbeddingTask):
    """The cosine similarity of the embeddings of two texts, scored against a similarity label."""

    name = "ranking"
    metrics = (SPEARMAN,)
    trains_on_labels = False

    def collect_items(
        self, output: np.ndarray, samples: SampleSet, predict: Callable[[SampleSet], np.ndarray]
    ) -> np.ndarray:
        first_embeddings = self.extract_items(output, samples)
        swapped_samples = samples.swap_pair_inputs()
        second_embeddings = self.extract_items(predict(swapped_samples), swapped_samples)
        return np.hstack([first_embeddings, second_embeddings])

    def to_predictions(self, output: np.ndarray) -> np.ndarray:
        return compute_cosine_similarities(*np.hsplit(output, 2))[:, None]

    def fit_constant_predictor(self, target: np.ndarray, metric: Metric) -> None:
        return None


def compute_neighbour_overlap(
    reference: np.ndarray, output: np.ndarray, neighbour_count: int = 10, max_sample_count: int = 2000
) -> float | None:
    """Return the fraction of each sample's cosine nearest neighbours that `reference` and `output` have in common.

    Returns None if there are too few samples for `neighbour_count` neighbours to be a proper subset.
    """
    if len(output) <= neighbour_count + 1:
        return None

    def find_neighbours(vectors: np.ndarray) -> np.ndarray:
        stride = -(-len(vectors) // max_sample_count)
        vectors = vectors[::stride]
        normalized = vectors / np.linalg.norm(vectors, axis=1, keepdims=True).clip(1e-30)
        distances = -normalized @ normalized.T
        np.fill_diagonal(distances, np.inf)
        return np.argpartition(distances, neighbour_count, axis=1)[:, :neighbour_count]

    matches = find_neighbours(reference)[:, :, None] == find_neighbours(output)[:, None]
    return float(matches.any(axis=2).mean())
