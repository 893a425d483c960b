"""Renumber the cross-attention heads from which Whisper computes word timestamps."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from nnslim.formats.huggingface.depth import RemovedLayers
from nnslim.graph.masks import PruningMask


def remap_alignment_heads(original: Any, removed: RemovedLayers, mask: PruningMask | None) -> list[list[int]] | None:
    """Return the [layer, head] pairs of the `original` generation config in the pruned model; None if it has none.

    If no listed head remains, returns Whisper's default: every head in the second half of the decoder.
    """
    pairs: Sequence[Sequence[int]] | None = getattr(
        getattr(original, "generation_config", None), "alignment_heads", None
    )
    if not pairs:
        return None
    layers = original.get_decoder().layers
    path = next(name for name, submodule in original.named_modules() if submodule is layers)
    kept_layers = [index for index in range(len(layers)) if index not in removed.get(path, ())]
    new_indices: dict[tuple[int, int], list[int]] = {}
    for new_layer, layer in enumerate(kept_layers):
        head_count = layers[layer].encoder_attn.num_heads
        axis_masks = mask.get_axis_masks(f"{path}.{layer}.encoder_attn.q_proj.weight") if mask else {}
        kept_heads = np.flatnonzero(axis_masks.get(0, np.ones(head_count)).reshape(head_count, -1).any(axis=1))
        new_indices |= {(layer, int(head)): [new_layer, new_head] for new_head, head in enumerate(kept_heads)}
    remaining_pairs = [new_indices[layer, head] for layer, head in pairs if (layer, head) in new_indices]
    return remaining_pairs or [pair for pair in new_indices.values() if pair[0] >= len(kept_layers) // 2]
