"""Input specifications, and conversion between batch-first samples and the feed of one model call."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

Feed = dict[str, np.ndarray]
Dimension = int | str  # a static size, or the name of a dynamic axis ("" if it is unnamed)
DECODER_PREFIX = "decoder_"  # the name prefix of an encoder-decoder model's decoder inputs


@dataclass(frozen=True)
class InputSpec:
    """One input of a model. `dtype` and `shape` are None if the model does not declare them."""

    name: str
    dtype: np.dtype | None
    shape: tuple[Dimension, ...] | None
    batch_axis: int | None = 0
    optional: bool = False
    shape_hint: tuple[Dimension, ...] | None = None  # the likely shape of one sample, if `shape` does not determine it

    @property
    def sample_shape(self) -> tuple[Dimension, ...] | None:
        """`shape` without the batch axis."""
        if self.shape is None:
            return None
        return tuple(size for axis, size in enumerate(self.shape) if axis != self.batch_axis)

    @property
    def is_mask(self) -> bool:
        return "attention_mask" in self.name.lower()

    def to_model_layout(self, samples: np.ndarray) -> np.ndarray:
        """Convert batch-first `samples` to this input's axis order and dtype. An unbatched input takes the first."""
        array = samples[0, ...] if self.batch_axis is None else np.moveaxis(samples, 0, self.batch_axis)
        return np.asarray(array, self.dtype, order="C")


def infer_batch_axes(inputs: Sequence[InputSpec]) -> list[InputSpec]:
    """Set the `batch_axis` of each input from the axis names and sizes that the model declares."""
    return [spec if spec.shape is None else replace(spec, batch_axis=_infer_batch_axis(spec.shape)) for spec in inputs]


def _infer_batch_axis(shape: tuple[Dimension, ...]) -> int | None:
    dynamic_axes = [axis for axis, size in enumerate(shape) if isinstance(size, str)]
    if not shape or (len(shape) == 1 and not dynamic_axes and shape != (1,)):
        return None
    named_batch_axes = [axis for axis in dynamic_axes if "batch" in str(shape[axis]).lower()]
    if named_batch_axes:
        return named_batch_axes[0]
    return dynamic_axes[0] if dynamic_axes and shape[0] != 1 else 0


def get_fixed_batch_size(inputs: Sequence[InputSpec]) -> int | None:
    """Return the only batch size that the model accepts, or None if the batch size is dynamic."""
    for spec in inputs:
        if spec.shape and spec.batch_axis is not None and isinstance(size := spec.shape[spec.batch_axis], int):
            return size if spec is inputs[0] else 1
    return 1 if inputs[0].batch_axis is None else None


def to_feed(inputs: Sequence[InputSpec], samples: Mapping[str, np.ndarray]) -> Feed:
    """Build a feed from the batch-first arrays in `samples`, skipping inputs that it lacks."""
    return {spec.name: spec.to_model_layout(samples[spec.name]) for spec in inputs if spec.name in samples}


def count_feed_samples(inputs: Sequence[InputSpec], feed: Feed) -> int:
    """Return the batch size of `feed`, or 1 if no input has a batch axis."""
    for spec in inputs:
        if spec.name in feed and spec.batch_axis is not None:
            return feed[spec.name].shape[spec.batch_axis]
    return 1


def move_batch_axis_first(output: np.ndarray, batch_size: int) -> np.ndarray:
    """Return `output` with a first axis of length `batch_size`, moving or creating that axis as needed."""
    if batch_size in output.shape and (batch_size > 1 or output.shape[0] == 1):
        return np.moveaxis(output, output.shape.index(batch_size), 0)
    return output.reshape(batch_size, -1) if batch_size > 1 else output[None]
