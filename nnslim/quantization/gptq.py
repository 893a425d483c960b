"""Symmetric per-row weight quantization with optional GPTQ error compensation, and activation scales."""

import numpy as np

# Without VNNI, x86 adds two products of an unsigned and a signed byte in 16 bits: 2 * 255 * 64 does not overflow.
SIGNED_LIMIT = 64
UNSIGNED_LIMIT = 127  # the maximum distance of an unsigned level from UNSIGNED_ZERO_POINT
UNSIGNED_ZERO_POINT = 128
MIN_SCALE = 1e-12
DAMPING = 0.01
BLOCK_SIZE = 64


def compute_row_scales(matrix: np.ndarray, max_level: int) -> np.ndarray:
    """Return the scale that maps each row's largest magnitude to `max_level`."""
    return np.maximum(np.maximum(matrix.max(1), -matrix.min(1)) / max_level, MIN_SCALE).astype(np.float32)


def quantize_matrix(
    matrix: np.ndarray, scales: np.ndarray, max_level: int, gram: np.ndarray | None = None
) -> np.ndarray:
    """Return `matrix / scales` as int8 levels from `-max_level` to `max_level`.

    With `gram`, the Gram matrix of the layer's input, each column compensates for the rounding errors of the columns
    before it, as in GPTQ (Frantar et al., 2022). Without it, each entry is rounded to the nearest level.
    """
    scaled = matrix / scales[:, None]
    if gram is None or not np.isfinite(gram).all():
        return np.rint(scaled, out=scaled).astype(np.int8)

    order = np.argsort(-gram.diagonal(), kind="stable")
    scaled = scaled.T[order]
    gram = gram[np.ix_(order, order)].astype(np.float64)
    gram += np.diag(DAMPING * (gram.diagonal() + np.median(gram.diagonal())) + 1e-30)
    upper = np.linalg.cholesky(gram[::-1, ::-1])[::-1, ::-1]
    # feedback[j, i] is the fraction of the error of column i that is added to column j.
    feedback = np.ascontiguousarray((upper / upper.diagonal()).T, np.float32)

    levels = np.empty(scaled.shape, np.int8)
    errors = np.empty_like(scaled)
    for start in range(0, len(scaled), BLOCK_SIZE):
        end = start + BLOCK_SIZE
        block = scaled[start:end] + feedback[start:end, :start] @ errors[:start]
        for index, column in enumerate(block, start):
            compensated = column + feedback[index, start:index] @ errors[start:index]
            levels[index] = np.rint(compensated).clip(-max_level, max_level)
            errors[index] = scaled[index] - levels[index]
    return levels[np.argsort(order)].T


def to_unsigned(levels: np.ndarray) -> np.ndarray:
    """Convert int8 `levels` to uint8 by adding UNSIGNED_ZERO_POINT."""
    return levels.view(np.uint8) ^ np.uint8(UNSIGNED_ZERO_POINT)


def compute_activation_parameters(low: float, high: float) -> tuple[np.ndarray, np.ndarray]:
    """Return the scale and zero point of a uint8 range that covers `low`, `high` and zero."""
    low = min(low, 0)
    high = max(high, 0)
    scale = (high - low) / 255 or 1
    return np.array(scale, np.float32), np.array(round(-low / scale), np.uint8)
