"""Compute what nn.TransformerEncoder computes at inference, without the nested tensors that cannot be traced."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import nn


@contextmanager
def emulate_nested_encoders(module: nn.Module) -> Iterator[None]:
    """Turn off the nested-tensor path of each encoder in `module`, and keep its effect: zeros at padded positions."""
    with ExitStack() as cleanup:
        for encoder in module.modules():
            if isinstance(encoder, nn.TransformerEncoder) and _uses_nested_tensors(encoder):
                cleanup.callback(setattr, encoder, "use_nested_tensor", True)
                encoder.use_nested_tensor = False
                cleanup.enter_context(encoder.layers[-1].register_forward_hook(_zero_padding, with_kwargs=True))
        yield


def _uses_nested_tensors(encoder: nn.TransformerEncoder) -> bool:
    is_enabled = torch.backends.mha.get_fastpath_enabled() and getattr(encoder, "use_nested_tensor", False)
    return is_enabled and len(encoder.layers) > 0 and not encoder.layers[0].training


def _zero_padding(layer: nn.Module, args: Any, kwargs: dict[str, Any], output: torch.Tensor) -> torch.Tensor:
    """PyTorch nests a batch only if it has no attention mask and all of its padding is on the right."""
    padding_mask = kwargs.get("src_key_padding_mask")
    if padding_mask is None or kwargs.get("src_mask") is not None or output.dim() != 3:
        return output
    is_padding = padding_mask != 0
    is_right_padded = ((is_padding.long().cumsum(1) > 0) == is_padding).all()
    return output.masked_fill((is_padding & is_right_padded).unsqueeze(-1), 0)
