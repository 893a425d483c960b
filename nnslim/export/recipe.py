"""Serialize the plan that a search found as a settings file that `--config` replays."""

import os
from collections.abc import Mapping, Sequence
from typing import Any

import yaml

from nnslim.config.options import PruneOptions
from nnslim.transforms.base import CompressionPlan, SearchDimension
from nnslim.transforms.layer_index import LayerInfo
from nnslim.utils.hooks import is_hook

VERSION = 3
HEADER_COMMENT = "# The plan that nnslim found. Replay: nnslim prune MODEL --data FILE --config THIS_FILE\n"


def get_layer_settings(layers: Sequence[LayerInfo], plan: CompressionPlan) -> dict[str, int]:
    """Return the `--layer` values that reproduce `plan`, with each changed dimension under one layer name."""
    widths: dict[str, int] = {}
    covered: set[SearchDimension] = set()
    for layer in sorted(layers, key=lambda layer: len(layer.dimensions)):
        if any(dimension in plan for dimension in layer.dimensions) and covered.isdisjoint(layer.dimensions):
            widths[layer.name] = layer.get_width(plan)
            covered.update(layer.dimensions)
    return widths


def format_recipe(options: PruneOptions, resolved_settings: Mapping[str, Any], parameter_count: int) -> str:
    """Return the YAML recipe of a run.

    `resolved_settings` holds the values that the run determined, and `parameter_count` is the original's size.
    """
    limits = {
        "loss<=": options.max_loss,
        "params<=": options.resolve_max_params(parameter_count),
        "speedup>=": options.speedup,
    }
    requirements = [f"{prefix}{limit:.12g}" for prefix, limit in limits.items() if limit is not None]
    requirements += map(str, options.requirements)
    settings = {"version": VERSION, **resolved_settings, "require": list(dict.fromkeys(requirements))}
    flags = options.get_flags()
    settings |= {name: value for name, value in options.get_non_default_values().items() if flags[name].in_recipe}
    serializable = {
        key: _to_yaml_value(value) for key, value in settings.items() if value not in (None, []) and not callable(value)
    }
    return HEADER_COMMENT + yaml.safe_dump(serializable, sort_keys=False, allow_unicode=True, width=1 << 20)


def _to_yaml_value(value: Any) -> Any:
    """Convert tuples to lists, and make hook paths absolute, because they would be read relative to the recipe."""
    if isinstance(value, tuple):
        return list(value)
    return os.path.abspath(value) if is_hook(value) and ".py:" in value else value
