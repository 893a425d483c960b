"""Estimate the metric drop without data, from the change in the outputs on unseen synthetic samples."""

import numpy as np

from nnslim.formats.base import ModelGraph
from nnslim.graph.masks import PruningMask
from nnslim.model import TracedModel, is_language_model
from nnslim.pruning.proxy import ProxyEvaluator
from nnslim.synthetic.image_layout import detect_image_layout

SMALL_DROP_THRESHOLD = 2.0  # percentage points; at this estimate, drops on real data were up to about as large
FEATURE_DROP_FACTOR = 2.5  # on ten tabular networks, the real drop was typically twice the error on Gaussian features


def create_held_out_proxy(model: TracedModel, mask: PruningMask, seed: int) -> ProxyEvaluator:
    """Return a proxy for networks pruned by `mask`, on synthetic samples that calibration with `seed` does not use."""
    return ProxyEvaluator(model, None, (), seed + 1, mask=mask)


def estimate_metric_drop(model: TracedModel, network: ModelGraph, mask: PruningMask, seed: int = 0) -> float | None:
    """Estimate the metric drop of `network`, pruned by `mask`, in percentage points.

    It is proportional to the relative error of the worst output under the worst plausible input distribution. Returns
    None if the original's outputs are constant on synthetic samples, or none is floating-point.
    """
    errors = create_held_out_proxy(model, mask, seed).compute_divergences(network)[:, 0]
    if np.isnan(errors).all():
        return None
    has_realistic_samples = detect_image_layout(model.network) or is_language_model(model.original, model.example)
    factor = 1 if has_realistic_samples else FEATURE_DROP_FACTOR
    return min(100 * factor * float(np.nanmax(errors)), 100)
