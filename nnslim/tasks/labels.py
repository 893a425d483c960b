"""Match the labels in the data to a model's classes."""

import unicodedata
from collections import Counter
from collections.abc import Sequence

import numpy as np

from nnslim.data.samples import SampleSet
from nnslim.errors import NnslimError, UsageError, format_names


def normalize_label(value: object) -> str:
    """Return the canonical string of a label, so that 1, 1.0, "1" and true compare equal."""
    text = unicodedata.normalize("NFC", str(value).strip())
    try:
        number = float({"true": "1", "false": "0"}.get(text.lower(), text))
    except ValueError:
        return text
    return str(int(number)) if number.is_integer() else text


def encode_class_indices(labels: np.ndarray, classes: Sequence[str]) -> np.ndarray:
    """Return the index in `classes` of each of `labels`. Raises `NnslimError` for an unknown label."""
    unique_labels, inverse = np.unique(labels, return_inverse=True)
    index_by_name = {normalize_label(name): index for index, name in enumerate(classes)}
    if unknown := [label for label in unique_labels if normalize_label(label) not in index_by_name]:
        raise NnslimError(f'The label "{unknown[0]}" is not among the classes ({format_names(classes)}). Fix it.')
    return np.array([index_by_name[normalize_label(label)] for label in unique_labels], int)[inverse]


def infer_class_order(
    labels: np.ndarray,
    sample_sets: Sequence[SampleSet],
    class_count: int,
    requested_classes: Sequence[str] | None,
    stored_classes: Sequence[str] | None,
) -> list[str]:
    """Return the name of each of the model's `class_count` classes, in the order of its output columns.

    `labels` holds the labels of all `sample_sets`. `requested_classes` comes from `--classes`, and `stored_classes`
    from the model's metadata. Raises if no candidate order contains every label.
    """
    label_counts: Counter[str] = Counter()
    for label, count in zip(*np.unique(labels, return_counts=True), strict=True):
        label_counts[normalize_label(label)] += count
    index_names = list(map(str, range(class_count)))
    if requested_classes and len(requested_classes) != class_count:
        raise UsageError(
            f"--classes lists {len(requested_classes)} classes, but the model has {class_count}. "
            "List one for each output."
        )
    if stored_classes and len(stored_classes) != class_count:
        stored_classes = None
    for order in filter(None, (stored_classes, requested_classes or index_names)):
        if label_counts.keys() <= set(map(normalize_label, order)):
            return list(order)
    if len(label_counts) == class_count and not requested_classes:
        return list(label_counts)

    majority_orders = (
        order
        for order in (stored_classes, index_names)
        if order and 2 * sum(label_counts[normalize_label(name)] for name in order) > len(labels)
    )
    if likely_order := requested_classes or next(majority_orders, None):
        known_labels = set(map(normalize_label, likely_order))
        unknown_label = next(label for label in label_counts if label not in known_labels)
        raise NnslimError(
            f"{_describe_first_occurrence(unknown_label, sample_sets)} is not one of the model's classes "
            f"({format_names(likely_order)}). Fix it, or list the classes in the model's order with --classes."
        )
    # The likeliest mistake is a non-numeric label among numeric ones, or else the rarest label.
    outlier = min(label_counts, key=lambda label: (label[-1:].isdecimal(), label_counts[label]))
    hint = ""
    if len(label_counts) > class_count:
        hint = f"{_describe_first_occurrence(outlier, sample_sets)} stands out. "
    raise NnslimError(
        f"The target has {len(label_counts)} different labels ({format_names(label_counts, 5)}), but the model has "
        f"{class_count} classes. {hint}Check --target, or list the classes in the model's order with --classes."
    )


def _describe_first_occurrence(label: str, sample_sets: Sequence[SampleSet]) -> str:
    locations = (
        samples.describe_location(index)
        for samples in sample_sets
        for index, sample_labels in enumerate(() if samples.target is None else samples.target)
        if label in map(normalize_label, sample_labels)
    )
    return f'{next(locations)}: the label "{label[:40]}"'
