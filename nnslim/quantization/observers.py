"""Statistics of an activation over the calibration batches."""

import math
from collections.abc import Sequence

import numpy as np

from nnslim.quantization.gptq import compute_activation_parameters

# The tail index is 1 / alpha of a Pareto tail, so above 0.25 the fourth moment is infinite. A normal one is near 0.1.
MAX_TAIL_INDEX = 0.25
TAIL_FRACTION = 0.1
MIN_TAIL_COUNT = 8
MAX_PATCHES_PER_SAMPLE = 256
MIN_ROWS_PER_COLUMN = 0.5  # a Gram matrix of lower rank says little about unseen samples


class RangeObserver:
    """The extremes of each sample, which lie along axis 0 of the batches."""

    def __init__(self) -> None:
        self._minima: list[float] = []
        self._maxima: list[float] = []

    def observe_batch(self, batch: np.ndarray) -> None:
        rows = batch.reshape(len(batch) if batch.ndim else 1, -1)
        self._minima += rows.min(axis=1).tolist()
        self._maxima += rows.max(axis=1).tolist()

    def compute_parameters(self, lower_bound: float = -np.inf) -> tuple[np.ndarray, np.ndarray]:
        """Return the uint8 scale and zero point of the observed range, without the part below `lower_bound`."""
        low = max(min(self._minima, default=0), lower_bound)
        return compute_activation_parameters(low, max(self._maxima, default=0))

    @property
    def is_heavy_tailed(self) -> bool:
        """Whether unseen samples may far exceed the observed range, by Hill's estimator on the samples' magnitudes."""
        magnitudes = np.sort(np.maximum(np.abs(self._minima), np.abs(self._maxima)))
        magnitudes = magnitudes[magnitudes > 0]
        tail_count = min(max(int(TAIL_FRACTION * len(magnitudes)), MIN_TAIL_COUNT), len(magnitudes) // 4)
        if not tail_count:
            return False
        return bool(np.log(magnitudes[-tail_count:] / magnitudes[-tail_count - 1]).mean() > MAX_TAIL_INDEX)


class ChannelObserver:
    """The mean and variance of each channel along `axis`."""

    def __init__(self, axis: int) -> None:
        self._axis = axis
        self._count = 0
        self._sums = np.zeros(1)
        self._square_sums = np.zeros(1)

    def observe_batch(self, batch: np.ndarray) -> None:
        channels = np.moveaxis(batch, self._axis, 0).reshape(batch.shape[self._axis], -1)
        self._count += channels.shape[1]
        self._sums = self._sums + channels.sum(axis=1)
        self._square_sums = self._square_sums + np.einsum("ij,ij->i", channels, channels)

    @property
    def means(self) -> np.ndarray:
        return self._sums / max(self._count, 1)

    def compute_noise_ratio(self, scale: float) -> float:
        """Return the mean fraction of a channel's variance that rounding to multiples of `scale` replaces by noise."""
        variances = self._square_sums / max(self._count, 1) - self.means**2
        noise_variance = scale**2 / 12
        ratios = noise_variance / (variances[variances > 0] + noise_variance)
        return float(ratios.mean()) if ratios.size else 0.0


class GramObserver:
    """The Gram matrix of a layer's input vectors. For a convolution, these are patches of `kernel_shape`."""

    def __init__(self, kernel_shape: Sequence[int] = ()) -> None:
        self._kernel_shape = tuple(kernel_shape)
        self._rng = np.random.default_rng(0)
        self._row_count = 0
        self._pending_rows: list[np.ndarray] = []
        self._gram: np.ndarray | None = None

    def observe_batch(self, batch: np.ndarray) -> None:
        rows = self._draw_patches(batch) if self._kernel_shape else batch.reshape(-1, batch.shape[-1])
        self._row_count += len(rows)
        self._pending_rows.append(rows)
        if sum(map(len, self._pending_rows)) >= rows.shape[1]:  # a thinner product is bound by memory bandwidth
            self._accumulate_pending_rows()

    def compute_gram(self) -> np.ndarray | None:
        """Return the Gram matrix, or None if too few vectors were observed."""
        if self._pending_rows and self._row_count >= MIN_ROWS_PER_COLUMN * self._pending_rows[0].shape[1]:
            self._accumulate_pending_rows()
        return self._gram

    def _accumulate_pending_rows(self) -> None:
        rows = np.concatenate(self._pending_rows)
        self._pending_rows.clear()
        self._gram = rows.T @ rows if self._gram is None else self._gram + rows.T @ rows

    def _draw_patches(self, batch: np.ndarray) -> np.ndarray:
        """Return at most MAX_PATCHES_PER_SAMPLE random patches for each sample, as (patch, channel * kernel)."""
        missing_sizes = np.maximum(np.subtract(self._kernel_shape, batch.shape[2:]), 0)
        if missing_sizes.any():
            batch = np.pad(batch, [(0, 0), (0, 0), *((size // 2, size - size // 2) for size in missing_sizes)])
        windows = np.lib.stride_tricks.sliding_window_view(batch, self._kernel_shape, tuple(range(2, batch.ndim)))
        windows = np.moveaxis(windows, 1, batch.ndim - 1)
        position_shape = windows.shape[: batch.ndim - 1]
        position_count = math.prod(position_shape)
        indices = self._rng.choice(position_count, min(position_count, MAX_PATCHES_PER_SAMPLE * len(batch)), False)
        return windows[np.unravel_index(np.sort(indices), position_shape)].reshape(len(indices), -1)
