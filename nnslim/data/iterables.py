"""Name the arrays of one batch, which may be a dict, a tuple, or a nesting of both."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from nnslim.errors import NnslimError
from nnslim.formats.inputs import InputSpec

TARGET_NAME = "target"


def as_array(value: Any) -> np.ndarray:
    """Convert a tensor or array-like to NumPy. Half-precision tensors become float32, and objects become strings."""
    if hasattr(value, "detach"):
        value = value.detach().cpu()
        if value.is_floating_point() and value.element_size() < 4:
            value = value.float()
    array = np.asarray(value)
    return array.astype(str) if array.dtype.kind == "O" else array


class BatchParser:
    """Converts batches to named arrays. The first batch decides the names of positional items."""

    def __init__(self, specs: Sequence[InputSpec]) -> None:
        self.specs = specs
        self._positional_names: dict[int, list[str]] = {}  # by item count

    def parse_batch(self, batch: Any) -> dict[str, np.ndarray]:
        """Convert a mapping, an array, or the inputs in order followed by a target. None stands for an omitted item."""
        leaves = list(_iter_leaves(batch))
        named_arrays = {name: as_array(value) for name, value in leaves if name and value is not None}
        items = [None if value is None else as_array(value) for name, value in leaves if not name]
        while items and items[-1] is None:
            items.pop()
        if len(items) not in self._positional_names:
            has_named_inputs = bool(leaves and leaves[0][0])
            specs = [] if has_named_inputs else [spec for spec in self.specs if spec.name not in named_arrays]
            self._positional_names[len(items)] = _assign_names(items, specs)
        names = self._positional_names[len(items)]
        return named_arrays | {name: item for name, item in zip(names, items, strict=True) if item is not None}


def _iter_leaves(value: Any) -> Iterator[tuple[str, Any]]:
    """Yield each array-like of a batch, with its key, or with "" if it is positional."""
    if isinstance(value, Mapping):
        for key, item in value.items():
            yield from _iter_leaves(item) if isinstance(item, Mapping) else [(str(key), item)]
    elif isinstance(value, list | tuple):
        batch_size = next(iter(getattr(value[0], "shape", ())), None) if value else None
        for item in value:
            yield from _iter_leaves(item) if _is_container(item, batch_size) else [("", item)]
    else:
        yield "", value


def _is_container(value: Any, batch_size: int | None) -> bool:
    """Return whether `value` groups several batched arrays, as opposed to listing one value for each sample."""
    if not isinstance(value, list | tuple):
        return isinstance(value, Mapping)
    shapes = [shape for item in value if (shape := tuple(getattr(item, "shape", ())))]
    if not shapes:
        return any(_is_container(item, batch_size) for item in value)
    return len(value) != batch_size or all(batch_size in shape[:2] for shape in shapes)


def _assign_names(items: Sequence[np.ndarray | None], specs: Sequence[InputSpec]) -> list[str]:
    """Name `items`: the required inputs, then any optional inputs, and last the target.

    A mask, lengths or token types are recognized by their values, so they may come last or after the target.
    """
    names = dict(enumerate(spec.name for spec in specs if not spec.optional))
    required_count = len(names)
    optional_names = [spec.name for spec in specs if spec.optional]
    for index in range(required_count, len(items)):
        if name := next((name for name in optional_names if _resembles_input(items[index], name, items[0])), None):
            names[index] = name
            optional_names.remove(name)
    remaining_indices = [index for index in range(len(items)) if index not in names]
    for index, name in zip(remaining_indices[:-1], optional_names, strict=False):
        item = items[index]
        if item is None or item.ndim > 1 or "mask" not in name.lower():
            names[index] = name
    names |= dict.fromkeys(remaining_indices[-1:], TARGET_NAME)
    if len(names) != len(items):
        raise NnslimError(
            f"A batch has {len(items)} unnamed parts, but the model takes {required_count} inputs. "
            "Yield the inputs in order and then the target, or a dict with the inputs' names."
        )
    return [names[index] for index in range(len(items))]


def _resembles_input(item: np.ndarray | None, name: str, sequences: np.ndarray | None) -> bool:
    """Return whether `item` has the values that the optional input `name` would have for the batch `sequences`."""
    if item is None or sequences is None or sequences.ndim < 2 or item.dtype.kind not in "fiub" or not item.size:
        return False
    name = name.lower()
    if "mask" in name or "type" in name:
        if item.shape != sequences.shape[:2] or not np.isin(item, (0, 1)).all():
            return False
        has_contiguous_rows = np.count_nonzero(np.diff(item != 0), axis=1).max() <= (1 if "mask" in name else 2)
        return bool(item.dtype.kind == "b" or has_contiguous_rows)
    is_length_vector = "len" in name and item.shape == sequences.shape[:1] and item.dtype.kind in "iu"
    return bool(is_length_vector and item.min() >= 1 and item.max() == sequences.shape[1])
