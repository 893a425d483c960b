"""Group layer names so that a model's repeated blocks share one table row, under a glob that --layer accepts."""

import fnmatch
import glob
import re
from collections.abc import Callable, Iterable, Sequence

MAX_UNGROUPED_COUNT = 12
MAX_TABLE_ROWS = 18
MAX_GLOB_LENGTH = 28  # a longer glob is shortened to start at its last wildcard, if that matches the same names
BLOCK_INDEX_PATTERN = re.compile(r"(?<![A-Za-z0-9])(\d+)(?![A-Za-z0-9])")  # only the 0 in layer1.0.conv2
NUMBER_PATTERN = re.compile(r"(\d+)")


def group_by_glob(names: Sequence[str], max_ungrouped_count: int = MAX_UNGROUPED_COUNT) -> dict[str, list[str]]:
    """Map each glob to exactly the names that it matches, in order of first appearance.

    Block indices become wildcards above `max_ungrouped_count` names; all numbers do if too many groups remain.
    """
    groups = {name: [name] for name in names}
    if len(groups) > max_ungrouped_count:
        groups = _group_by_template(names, BLOCK_INDEX_PATTERN)
    if len(groups) > MAX_TABLE_ROWS:
        groups = _group_by_template(names, NUMBER_PATTERN)
    return groups


def _group_by_template(names: Sequence[str], number_pattern: re.Pattern[str]) -> dict[str, list[str]]:
    """Group the names that differ only in matches of `number_pattern`."""
    names_by_template: dict[tuple[str, ...], list[str]] = {}
    for name in names:
        template = tuple(number_pattern.split(name)[::2])
        names_by_template.setdefault(template, []).append(name)
    groups: dict[str, list[str]] = {}
    for members in names_by_template.values():
        candidates = _iter_candidate_globs(members, number_pattern)
        exact_glob = next((pattern for pattern in candidates if fnmatch.filter(names, pattern) == members), None)
        groups |= {exact_glob: members} if exact_glob else {name: [name] for name in members}
    return groups


def _iter_candidate_globs(members: list[str], number_pattern: re.Pattern[str]) -> Iterable[str]:
    """Yield globs for `members`, the most readable first."""
    if len(members) < 2:
        return
    segments = list(zip(*map(number_pattern.split, members), strict=True))
    for wildcard in ("*", "*[0-9]", "[0-9]"):
        pattern = "".join(glob.escape(variants[0]) if len(set(variants)) == 1 else wildcard for variants in segments)
        if len(pattern) > MAX_GLOB_LENGTH and "*" in pattern:
            yield pattern[pattern.rindex("*") :]
        yield pattern


def merge_smallest_groups(groups: dict[str, list[str]], get_weight: Callable[[str], float]) -> dict[str, list[str]]:
    """Merge the groups with the lowest total `get_weight` into one, so that at most `MAX_TABLE_ROWS` remain."""
    if len(groups) <= MAX_TABLE_ROWS:
        return groups
    labels_by_weight = sorted(groups, key=lambda label: -sum(map(get_weight, groups[label])))
    kept_labels = set(labels_by_weight[: MAX_TABLE_ROWS - 1])
    merged_names = [name for label in groups if label not in kept_labels for name in groups[label]]
    return {label: groups[label] for label in groups if label in kept_labels} | {"(all others)": merged_names}


def format_range(counts: Iterable[int]) -> str:
    """Format `counts` as "min-max", or as one number if all are equal."""
    values = list(counts)
    low, high = min(values), max(values)
    return f"{low:,}" if low == high else f"{low:,}-{high:,}"


def format_shapes(shapes: dict[str, list[int]], max_ungrouped_count: int) -> list[str]:
    """Format each input or output with its shape, grouping repeated names such as those of a KV cache."""
    groups = group_by_glob(list(shapes), max_ungrouped_count)
    return [f"{label} {'x'.join(map(str, shapes[names[0]])) or 'scalar'}" for label, names in groups.items()]
