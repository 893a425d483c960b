"""Limit the drop on rare subgroups of a table, which can be destroyed at little cost to the average."""

import math
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass

import numpy as np

from nnslim.data.predictor import Predictor
from nnslim.data.samples import SampleSet
from nnslim.errors import RunError
from nnslim.evaluation.output import OutputEvaluator

SUBGROUP_TOLERANCE_MULTIPLIER = 5.0
MAX_SUBGROUP_FRACTION = 0.1
MAX_CATEGORY_COUNT = 64
MAX_SPARSE_TABLE_WIDTH = 128  # in a wider input, such as flattened pixels, only two-valued columns define subgroups
MAX_INSPECTED_SAMPLES = 20_000  # of each sample set
MIN_VALIDATION_MEMBERS = 16  # a subgroup with fewer validation samples also uses calibration samples
MAX_MEMBERS = 128  # of one subgroup in each sample set
FLAG_SAMPLE_COUNT = 32  # copies of validation samples in which a flag that the data never sets is set
MIN_FLAG_EFFECT = 10.0  # points by which setting such a flag must change the original; an untrained weight does less


@dataclass(frozen=True)
class SubgroupEvaluator:
    """Compares a model with the original on each rare subgroup, without labels."""

    sample_sets: Sequence[SampleSet]  # the samples that belong to a subgroup
    members: dict[str, np.ndarray]  # by description, indices into the concatenated `sample_sets`
    outputs: Sequence[OutputEvaluator]
    references: Sequence[np.ndarray]  # the original's items for each of `outputs`
    flag_samples: Sequence[SampleSet] = ()  # those of `sample_sets` that set a flag which the data never sets

    def find_worst_drop(self, model: Predictor) -> tuple[str, float]:
        """Return the description of the subgroup that loses most, and its drop on the scale of `--max-loss`.

        Each subgroup's worst samples are excluded, so that isolated errors among many small subgroups do not count.
        """
        excluded_count = math.ceil(math.log10(len(self.members) + 1))
        drops = {}
        all_items = _collect_items(model, self.sample_sets, self.outputs)
        for output, reference, items in zip(self.outputs, self.references, all_items, strict=True):
            item_drops = output.task.estimate_expected_drops(reference, items, population=output.reference)
            assert item_drops is not None
            for description, indices in self.members.items():
                total_drop = np.sort(item_drops[indices])[:-excluded_count].sum()
                drops[f'"{output.name}" where {description}'] = float(100 * total_drop / len(indices))
        worst = max(drops, key=lambda name: drops[name])
        return worst, drops[worst] / SUBGROUP_TOLERANCE_MULTIPLIER


def create_subgroup_evaluator(
    original: Predictor, outputs: Sequence[OutputEvaluator], validation: SampleSet, calibration: SampleSet | None
) -> SubgroupEvaluator | None:
    """Return the evaluator of the rare flags and categories in the inputs, or None if there are none."""
    outputs = [output for output in outputs if _supports_subgroups(output)]
    if not outputs or validation.is_lazy or validation.is_ragged or "input_ids" in validation.inputs:
        return None
    sample_sets = [
        samples.draw_subset(MAX_INSPECTED_SAMPLES)
        for samples in (validation, calibration)
        if samples is not None and samples.inputs.keys() == validation.inputs.keys()
    ]
    validation_count = len(sample_sets[0])
    members = {}
    for description, mask in _iterate_subgroups(sample_sets):
        indices = np.flatnonzero(mask)
        if mask[:validation_count].sum() >= MIN_VALIDATION_MEMBERS:
            indices = indices[indices < validation_count]
        if len(indices) > 1:
            members[description] = indices[:: -(-len(indices) // MAX_MEMBERS)]
    used_indices = np.unique(np.concatenate([np.zeros(0, int), *members.values()]))
    is_validation = used_indices < validation_count
    indices_by_set = used_indices[is_validation], used_indices[~is_validation] - validation_count
    subsets = [
        samples.select_indices(indices)
        for samples, indices in zip(sample_sets, indices_by_set, strict=False)
        if len(indices)
    ]
    members = {description: np.searchsorted(used_indices, indices) for description, indices in members.items()}
    flag_samples = dict(_iterate_unset_flags(original, outputs, sample_sets))
    for description, samples in flag_samples.items():
        members[description] = sum(map(len, subsets)) + np.arange(len(samples))
        subsets.append(samples)
    if not members:
        return None
    return SubgroupEvaluator(
        sample_sets=subsets,
        members=members,
        outputs=outputs,
        references=_collect_items(original, subsets, outputs),
        flag_samples=list(flag_samples.values()),
    )


def _iterate_unset_flags(
    original: Predictor, outputs: Sequence[OutputEvaluator], sample_sets: Sequence[SampleSet]
) -> Iterator[tuple[str, SampleSet]]:
    """For each all-zero column that `original` has learned to use, yield a description and samples that set it."""
    samples = sample_sets[0].draw_subset(FLAG_SAMPLE_COUNT)
    for name, matrix in _iterate_input_matrices(sample_sets):
        if matrix.dtype.kind not in "fiub" or matrix.shape[1] > MAX_SPARSE_TABLE_WIDTH:
            continue
        if matrix.shape[1] > 1 and not matrix.any():  # an initial state, not a table
            continue
        for index in np.flatnonzero(~matrix.any(axis=0)):
            arrays = samples.get_arrays()
            flagged = arrays[name].reshape(len(samples), -1).copy()
            flagged[:, index] = 1
            flagged_samples = SampleSet(arrays | {name: flagged.reshape(arrays[name].shape)})
            with suppress(RunError):  # the column is a category index or a length, and 1 is out of its range
                if _measure_mean_change(original, outputs, samples, flagged_samples) > MIN_FLAG_EFFECT:
                    yield f"{_describe_column(samples, name, int(index))} is 1, unlike in any sample", flagged_samples


def _measure_mean_change(
    original: Predictor, outputs: Sequence[OutputEvaluator], samples: SampleSet, changed_samples: SampleSet
) -> float:
    """Return the drop, in points, that `original` would have on `changed_samples` if it ignored the change."""
    all_items, all_changed_items = (_collect_items(original, [item], outputs) for item in (samples, changed_samples))
    drops = (
        output.task.estimate_expected_drops(changed_items, items, population=output.reference)
        for output, items, changed_items in zip(outputs, all_items, all_changed_items, strict=True)
    )
    return max(100 * float(item_drops.mean()) for item_drops in drops if item_drops is not None)


def _supports_subgroups(output: OutputEvaluator) -> bool:
    first_item = output.reference[:1]
    has_one_item_per_sample = output.task.channel_axis is None and len(output.reference) == output.sample_count
    if output.is_derived or not has_one_item_per_sample:
        return False
    return output.task.estimate_expected_drops(first_item, first_item, population=output.reference) is not None


def _collect_items(
    model: Predictor, sample_sets: Sequence[SampleSet], outputs: Sequence[OutputEvaluator]
) -> list[np.ndarray]:
    model = model.select_outputs(*dict.fromkeys(output.name for output in outputs))
    batches = [batch for samples in sample_sets for batch in model.predict_batches(samples)]
    return [
        np.concatenate([output.task.extract_items(values[output.name], batch) for values, batch in batches])
        for output in outputs
    ]


def _iterate_input_matrices(sample_sets: Sequence[SampleSet]) -> Iterator[tuple[str, np.ndarray]]:
    """Yield the name of each tabular input, and its rows in the concatenated `sample_sets`."""
    names = [name for name, array in sample_sets[0].inputs.items() if array.ndim <= 2 and len(array) > 1]
    arrays_by_set = [samples.get_arrays() for samples in sample_sets] if names else []
    for name in names:
        if len({arrays[name].shape[1:] for arrays in arrays_by_set}) == 1:
            yield name, np.concatenate([arrays[name].reshape(len(arrays[name]), -1) for arrays in arrays_by_set])


def _describe_column(samples: SampleSet, input_name: str, index: int) -> str:
    width = math.prod(samples.inputs[input_name].shape[1:])
    if width == 1:
        return f"column {input_name}"
    has_column_names = len(samples.inputs) == 1 and len(samples.columns) == width
    return f"column {samples.columns[index]}" if has_column_names else f'column {index} of "{input_name}"'


def _iterate_subgroups(sample_sets: Sequence[SampleSet]) -> Iterator[tuple[str, np.ndarray]]:
    """Yield the description of each rare subgroup, and its mask over the concatenated `sample_sets`."""
    for name, matrix in _iterate_input_matrices(sample_sets):
        for index, column in enumerate(matrix.T):
            for condition, mask in _find_rare_values(column, is_narrow=matrix.shape[1] <= MAX_SPARSE_TABLE_WIDTH):
                yield f"{_describe_column(sample_sets[0], name, index)} {condition}", mask


def _find_rare_values(column: np.ndarray, is_narrow: bool) -> Iterator[tuple[str, np.ndarray]]:
    """Yield a condition and its mask for each rare category, or for all values other than a dominant one."""
    if not is_narrow and len(np.unique(column[:: -(-len(column) // 512)])) > 2:
        return
    values, codes, counts = np.unique(
        column.astype(str) if column.dtype == object else column, return_inverse=True, return_counts=True
    )
    max_count = MAX_SUBGROUP_FRACTION * len(column)
    is_categorical = is_narrow and column.dtype.kind != "f" and len(values) <= MAX_CATEGORY_COUNT
    if len(values) == 2 or is_categorical:
        for code in np.flatnonzero(counts <= max_count):
            yield f"is {values[code]}", codes == code
    elif is_narrow and len(values) > 2 and len(column) - counts.max() <= max_count:
        yield f"is not {values[counts.argmax()]}", codes != counts.argmax()
