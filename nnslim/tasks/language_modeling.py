"""Causal language modelling: the label of each position is the next token."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from nnslim.data.samples import IGNORE_INDEX, SampleSet
from nnslim.tasks.base import Task, apply_position_mask, decode_input, get_attention_mask
from nnslim.tasks.classification import TokenClassificationTask, apply_fisher_covariance
from nnslim.tasks.feature_loss import compute_masked_mean
from nnslim.tasks.metrics import PERPLEXITY, Metric

if TYPE_CHECKING:
    from torch import Generator, Tensor

TOP_TOKEN_COUNT = 128
TAIL_TOKEN_COUNT = 256


@dataclass(frozen=True)
class LanguageModelingTask(Task):
    """Next-token logits. An item is the log-probability of one token."""

    name = "language"
    metrics = (PERPLEXITY,)
    self_labelled = True
    outputs_determine_hidden_states = True

    prefix: str = ""  # of the names of the token inputs; "decoder_" in an encoder-decoder

    def get_position_mask(self, output: np.ndarray, samples: SampleSet) -> np.ndarray:
        mask = get_attention_mask(samples, f"{self.prefix}attention_mask")
        mask = np.ones(output.shape[:2], bool) if mask is None else mask[:, : output.shape[1]]
        return mask[:, 1:] & mask[:, :-1]

    def extract_items(self, output: np.ndarray, samples: SampleSet) -> np.ndarray:
        """Return the log-probability of each token after the first."""
        next_tokens = decode_input(samples, f"{self.prefix}input_ids")[:, 1 : output.shape[1]]
        position_mask = self.get_position_mask(output, samples)
        log_probabilities = []
        # One sample at a time, because each copy of the logits scales with the vocabulary size.
        for logits, tokens, is_valid in zip(output[:, :-1], next_tokens, position_mask, strict=True):
            shifted = logits[is_valid]
            shifted -= shifted.max(axis=1, keepdims=True)
            token_logits = shifted[np.arange(len(shifted)), tokens[is_valid]]
            log_probabilities.append(token_logits - np.log(np.exp(shifted, out=shifted).sum(axis=1)))
        return np.concatenate(log_probabilities)[:, None]

    def fit_constant_predictor(self, target: np.ndarray, metric: Metric) -> None:
        return None

    def compute_divergence(self, reference: np.ndarray, output: np.ndarray) -> float:
        return float(np.square(output - reference).mean())

    def sample_perturbation(self, output: "Tensor", mask: "Tensor | None", generator: "Generator") -> "Tensor":
        noise = super().sample_perturbation(output, None, generator)
        return apply_position_mask(apply_fisher_covariance(noise, output), mask)

    def extract_labels_from_inputs(self, inputs: "Mapping[str, Tensor]") -> "Tensor | None":
        """Return the input tokens. Decoder inputs are not labels, because the original may have generated them."""
        tokens = None if self.prefix else inputs.get("input_ids")
        return None if tokens is None else tokens.flatten(0, -2).long()

    def compute_supervised_loss(
        self, output: "Tensor", labels: "Tensor", mask: "Tensor | None", scale: "Tensor | float"
    ) -> "Tensor":
        next_tokens = labels[: len(output)].roll(-1, 1)
        next_tokens[:, -1] = IGNORE_INDEX
        if mask is not None:
            next_tokens[~(mask & mask.roll(-1, 1))] = IGNORE_INDEX
        return TokenClassificationTask(channel_axis=-1).compute_supervised_loss(output, next_tokens, mask, scale)

    def compute_soft_target(self, teacher: "Tensor", scale: "Tensor | float") -> "Tensor":
        """Return a sparse distribution for each position: the bits of its float32 weights, then its token ids.

        It has the likeliest tokens, and tokens at evenly spaced quantiles of the rest, which share the remaining
        probability. The likeliest tokens alone would teach the student that no rare token ever occurs.
        """
        import torch

        probabilities = teacher.softmax(-1)
        vocabulary_size = teacher.shape[-1]
        weights, tokens = probabilities.topk(min(TOP_TOKEN_COUNT, vocabulary_size), sorted=False)
        if vocabulary_size > TOP_TOKEN_COUNT:
            cumulative = probabilities.scatter_(-1, tokens, 0).cumsum_(-1)
            tail_mass = cumulative[..., -1:]
            # The offset differs between positions, so that every token is selected in proportion to its probability.
            offsets = (tail_mass * 4096).frac()
            quantiles = (torch.arange(TAIL_TOKEN_COUNT, device=teacher.device) + offsets) / TAIL_TOKEN_COUNT
            tail_tokens = torch.searchsorted(cumulative, quantiles * tail_mass).clamp_max(vocabulary_size - 1)
            weights = torch.cat([weights, (tail_mass / TAIL_TOKEN_COUNT).expand_as(quantiles)], -1)
            tokens = torch.cat([tokens, tail_tokens], -1)
        return torch.cat([weights.view(torch.int32), tokens.int()], -1)

    def compute_distillation_loss(
        self, output: "Tensor", target: "Tensor", mask: "Tensor | None", scale: "Tensor | float"
    ) -> "Tensor":
        """Return the cross-entropy of `output` with the teacher's distribution."""
        import torch

        weight_bits, tokens = target.chunk(2, -1)
        log_probabilities = output.log_softmax(-1).gather(-1, tokens.long())
        cross_entropies = -(weight_bits.view(torch.float32) * log_probabilities).sum(-1)
        has_padding = mask is not None and mask.shape == cross_entropies.shape
        return compute_masked_mean(cross_entropies, mask if has_padding else None)
