"""Attention and rotary embeddings in torch. See `registry` for the calling conventions."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor


def _split_heads(x: Tensor, head_count: int) -> Tensor:
    return x if x.ndim == 4 else x.unflatten(2, (head_count, -1)).transpose(1, 2)


def _merge_heads(heads: Tensor, reference: Tensor) -> Tensor:
    """Return the 4-D `heads` in the layout of `reference`, which is 3-D or 4-D."""
    return heads if reference.ndim == 4 else heads.transpose(1, 2).flatten(2)


def _compute_attention(
    query: Tensor, key: Tensor, value: Tensor, bias: Tensor, scale: float | None, softcap: float
) -> Tensor:
    """Compute scaled dot-product attention. A query whose keys are all masked outputs zeros."""
    key, value = (x.repeat_interleave(query.shape[1] // x.shape[1], 1) for x in (key, value))
    scores = query @ key.mT * (scale or query.shape[-1] ** -0.5)
    is_fully_masked = bias.isneginf().all(-1, keepdim=True)
    if softcap:
        scores = softcap * (scores / softcap).tanh()
    scores = scores + bias.masked_fill(is_fully_masked, 0)
    return scores.softmax(-1).masked_fill(is_fully_masked, 0) @ value


def _create_window_bias(
    query: Tensor, key: Tensor, offset: Any, length: Any, left_size: int, right_size: int
) -> Tensor:
    """Return the bias that masks keys beyond `length` or outside a query's window. A negative size is unlimited.

    `offset` is the position of the first query among the keys.
    """
    key_positions = torch.arange(key.shape[2], device=query.device)
    distance = torch.arange(query.shape[2], device=query.device)[:, None] + offset - key_positions
    is_within_left = (distance <= left_size) | (left_size < 0)
    is_within_right = (-distance <= right_size) | (right_size < 0)
    is_visible = (key_positions < length) & is_within_left & is_within_right
    return torch.where(is_visible, 0.0, -torch.inf)


def run_attention(
    query_input: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None = None,
    past_key: Tensor | None = None,
    past_value: Tensor | None = None,
    lengths: Tensor | None = None,
    *,
    q_num_heads: int = 0,
    kv_num_heads: int = 0,
    is_causal: int = 0,
    left_window_size: int = -1,
    right_window_size: int = -1,
    scale: float | None = None,
    softcap: float = 0,
    qk_matmul_output_mode: int = 0,
) -> tuple[Tensor, ...]:
    """Compute Attention. Return the output, and the keys and values with the cache prepended."""
    query = _split_heads(query_input, q_num_heads)
    key = _split_heads(key, kv_num_heads)
    value = _split_heads(value, kv_num_heads)
    offset: Any = 0
    if past_key is not None and past_value is not None:
        key = torch.cat([past_key, key], 2)
        value = torch.cat([past_value, value], 2)
        offset = past_key.shape[2]
    length: Any = key.shape[2]
    if lengths is not None:
        length = lengths.reshape(-1, 1, 1, 1)
        offset = length - query.shape[2]
    bias = _create_window_bias(
        query,
        key,
        offset=offset,
        length=length,
        left_size=left_window_size,
        right_size=0 if is_causal else right_window_size,
    )
    if mask is not None:
        mask = torch.where(mask, 0.0, -torch.inf) if mask.dtype is torch.bool else mask
        bias = bias + F.pad(mask, [0, key.shape[2] - mask.shape[-1]], value=-torch.inf)
    output = _compute_attention(query, key, value, bias=bias, scale=scale, softcap=softcap)
    return _merge_heads(output, query_input), key, value


def run_rotary_embedding(
    x: Tensor,
    cos: Tensor,
    sin: Tensor,
    positions: Tensor | None = None,
    interleaved: int = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
) -> Tensor:
    """Rotate the first `rotary_embedding_dim` features of each head, or all features if that is 0."""
    heads = _split_heads(x, num_heads)
    width = rotary_embedding_dim or heads.shape[-1]
    cos, sin = ((cache if positions is None else cache[positions])[:, None, :, : width // 2] for cache in (cos, sin))
    first, second = (heads[..., :width:2], heads[..., 1:width:2]) if interleaved else heads[..., :width].chunk(2, -1)
    rotated_pair = [first * cos - second * sin, first * sin + second * cos]
    rotated = torch.stack(rotated_pair, -1 if interleaved else -2).flatten(-2)
    return _merge_heads(torch.cat([rotated, heads[..., width:]], -1), x)


def run_contrib_rotary_embedding(
    x: Tensor,
    positions: Tensor,
    cos: Tensor,
    sin: Tensor,
    interleaved: int = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
    is_packed_batching: int = 0,
    scale: float = 1,
) -> Tensor:
    """Compute com.microsoft.RotaryEmbedding, whose inputs are ordered differently from the standard operator's."""
    if positions.numel() == 1:  # the position of the first token
        positions = positions.reshape(1, 1) + torch.arange(x.shape[-2], device=x.device)
    head_count = num_heads or x.shape[-1] // (2 * cos.shape[1])
    return run_rotary_embedding(
        x,
        cos,
        sin,
        positions=positions,
        interleaved=interleaved,
        num_heads=head_count,
        rotary_embedding_dim=rotary_embedding_dim,
    )


def run_group_query_attention(
    query_input: Tensor,
    key: Tensor | None,
    value: Tensor | None,
    past_key: Tensor | None,
    past_value: Tensor | None,
    last_positions: Tensor,
    total_length: Tensor,
    cos: Tensor | None = None,
    sin: Tensor | None = None,
    positions: Tensor | None = None,
    attention_bias: Tensor | None = None,
    *,
    num_heads: int,
    kv_num_heads: int,
    scale: float = 0,
    softcap: float = 0,
    local_window_size: int = -1,
    do_rotary: int = 0,
    rotary_interleaved: int = 0,
) -> tuple[Tensor, ...]:
    """Compute GroupQueryAttention. Without `key` and `value`, `query_input` contains all three, packed."""
    if key is None or value is None:
        packed = _split_heads(query_input, num_heads + 2 * kv_num_heads)
        query, key, value = packed.split([num_heads, kv_num_heads, kv_num_heads], 1)
    else:
        query = _split_heads(query_input, num_heads)
        key = _split_heads(key, kv_num_heads)
        value = _split_heads(value, kv_num_heads)
    query_length = query_input.shape[1]
    max_length = int(total_length)
    length = last_positions.reshape(-1, 1, 1, 1).long() + 1
    # A prompt starts at position 0, and may be padded on the right.
    offset = (length - query_length) * (query_length != max_length)
    query_positions = offset + torch.arange(query_length, device=query_input.device)[:, None]
    if do_rotary and cos is not None and sin is not None:
        rotary_positions = query_positions[:, 0, :, 0] if positions is None else positions
        query, key = (
            run_rotary_embedding(
                x,
                cos,
                sin,
                positions=rotary_positions,
                interleaved=rotary_interleaved,
                rotary_embedding_dim=2 * cos.shape[1],
            )
            for x in (query, key)
        )

    def update_cache(new: Tensor, past: Tensor | None) -> Tensor:
        past = new[:, :, :0] if past is None else past
        cache = F.pad(past, [0, 0, 0, max(max_length - past.shape[2], 0)])
        return cache.scatter(2, query_positions.expand_as(new), new)

    key = update_cache(key, past_key)
    value = update_cache(value, past_value)
    bias = _create_window_bias(query, key, offset=offset, length=length, left_size=local_window_size - 1, right_size=0)
    if attention_bias is not None:
        bias = bias + F.pad(attention_bias, [0, key.shape[2] - attention_bias.shape[-1]])
    output = _compute_attention(query, key, value, bias=bias, scale=scale, softcap=softcap)
    return _merge_heads(output, query_input), key, value
