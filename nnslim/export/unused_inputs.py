"""Map pruned input features back to the columns of the user's data."""

from collections.abc import Iterator

import numpy as np

from nnslim.data.samples import SampleSet
from nnslim.errors import RunError
from nnslim.graph.dependency_graph import UNPRUNABLE, PruningGroup
from nnslim.graph.masks import PruningMask
from nnslim.model import TracedModel

MAX_SAMPLE_COUNT = 512


def find_unused_inputs(model: TracedModel, mask: PruningMask, data: SampleSet | None) -> list[str]:
    """Return the inputs that `mask` removes: column names if `data` is a table, else feature indices."""
    group = next((group for group in mask.kept_units if group.name == "inputs"), None)
    if group is None:
        return []
    removed_indices = np.setdiff1d(range(group.size), mask.kept_units[group])
    if data is None or not data.columns:
        return [str(index) for index in removed_indices]
    if len(data.inputs) == 1 and len(data.columns) == group.size:
        return [data.columns[index] for index in removed_indices]
    try:
        features_by_column = _iterate_column_features(model, group, data.draw_subset(MAX_SAMPLE_COUNT))
        columns = zip(data.columns, features_by_column, strict=True)
        return [name for name, features in columns if features.size and np.isin(features, removed_indices).all()]
    except RunError:  # the model rejects samples with a permuted column
        return []


def _iterate_column_features(model: TracedModel, group: PruningGroup, samples: SampleSet) -> Iterator[np.ndarray]:
    """Yield, for each input column, the units of `group` that change when that column is permuted.

    A preprocessing pipeline inside the model can encode and reorder the columns.
    """
    layer = group.consumers[0]
    arrays = samples.get_arrays()
    units = group.get_column_units(layer)

    def compute_features(inputs: dict[str, np.ndarray]) -> np.ndarray:
        batches = model.network.run(model.batching.build_feeds(SampleSet(inputs)), [layer.input])
        return np.concatenate([values[layer.input].reshape(-1, len(units)) for values in batches])

    original_features = compute_features(arrays)
    for name, array in arrays.items():
        for column in range(array[0].size):
            permuted = array.reshape(len(array), -1).copy()
            permuted[:, column] = np.roll(permuted[:, column], 1)
            is_changed = (compute_features(arrays | {name: permuted.reshape(array.shape)}) != original_features).any(
                axis=0
            )
            yield units[is_changed & (units != UNPRUNABLE)]
