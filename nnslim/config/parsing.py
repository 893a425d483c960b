"""Parse option values: `--pct 60%`, `--layer fc1=128`, `--max-params 20%`, `--time 2m`."""

import math
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from nnslim.errors import UsageError

LayerSelection = str | Sequence[str] | Mapping[str, int | float | str | None]
SECONDS_PER_UNIT = {"": 1, "s": 1, "sec": 1, "m": 60, "min": 60, "h": 3600}


def parse_list(values: Any, separator: str | None = ",") -> list[str]:
    """Convert None, a scalar or an iterable to a list of strings, and split each at `separator` if that is set."""
    if values is None:
        items = []
    elif hasattr(values, "__iter__") and not isinstance(values, str):
        items = [str(value) for value in values]
    else:
        items = [str(values)]
    return [part.strip() for item in items for part in item.split(separator)] if separator else items


@dataclass(frozen=True)
class PruningAmount:
    """How much of a layer to prune: a fraction of its units to remove, or a number of units to keep."""

    ratio: float | None = None
    keep_count: int | None = None

    def count_removed(self, unit_count: int) -> int:
        """Return how many of `unit_count` units to remove."""
        if self.ratio is not None:
            return round(self.ratio * unit_count)
        return max(unit_count - (self.keep_count or 0), 0)


def parse_ratio(value: float | str, option: str) -> float:
    """Parse a fraction or percentage strictly between 0 and 1. `option` is the flag to name in an error."""
    text = str(value).strip()
    try:
        ratio = float(text.removesuffix("%")) / (100 if text.endswith("%") else 1)
    except ValueError:
        raise UsageError(f"{option} {text} is not a ratio. Write it like 0.6 or 60%.") from None
    if 1 < ratio < 100 and not text.endswith("%"):
        raise UsageError(f"{option} {text} is greater than 1. Did you mean {text}% or {ratio / 100:g}?")
    if not 0 < ratio < 1:
        raise UsageError(
            f"{option} {text} would leave no unit or change nothing. Give a ratio between 0 and 1, like 0.6."
        )
    return ratio


def parse_keep_count(value: int | str, option: str) -> int:
    """Parse a positive number of units. `option` is the flag to name in an error."""
    if not str(value).strip().isdecimal() or int(value) < 1:
        raise UsageError(f"{option} {value} would leave no unit. Pass an integer, 1 or more.")
    return int(value)


def split_layer_setting(item: str) -> tuple[str, str | None]:
    """Split `NAME=AMOUNT` at its last "=", since a layer name may contain one. The amount is None without any."""
    name, equals, amount = item.rpartition("=")
    return (name.strip(), amount.strip()) if equals else (item.strip(), None)


def parse_layers(selection: LayerSelection | None) -> list[tuple[str, PruningAmount | None]]:
    """Parse `--layer` into (name or glob, amount) pairs. The amount is None for a name without one."""
    if isinstance(selection, Mapping):
        selection = [name if amount is None else f"{name}={amount}" for name, amount in selection.items()]
    layers: list[tuple[str, PruningAmount | None]] = []
    for item in parse_list(selection):
        name, text = split_layer_setting(item)
        option = f"--layer {name}="
        if text is None:
            layers.append((name, None))
        elif text.isdecimal():
            layers.append((name, PruningAmount(keep_count=parse_keep_count(text, option))))
        else:
            layers.append((name, PruningAmount(ratio=parse_ratio(text, option))))
    return layers


def parse_parameter_count(value: float | str, original_count: int) -> int:
    """Parse `--max-params`: a count, or a fraction or percentage of `original_count`."""
    text = re.sub(r",(?=\d{3}\b)", "", str(value).strip())
    with suppress(ValueError):
        number = float(text.removesuffix("%")) / (100 if text.endswith("%") else 1)
        if 0 < number < 1:
            return int(round(number * original_count, 6))
        if number >= 1 and number.is_integer() and not text.endswith("%"):
            return int(number)
    raise UsageError(f"--max-params {value} is neither a count nor a fraction. Write it like 50000 or 20%.")


def parse_seconds(value: float | str) -> float:
    """Parse a `--time` duration such as 90, 90s or 1h30m."""
    term_pattern = r"(\d*\.?\d+) *(sec|min|s|m|h|) *"
    text = str(value).strip().lower()
    is_valid = len(text) < 24 and re.fullmatch(f"(?:{term_pattern})+", text)
    terms = re.findall(term_pattern, text) if is_valid else []
    seconds = sum(float(number) * SECONDS_PER_UNIT[unit] for number, unit in terms)
    if not 0 < seconds < math.inf:
        raise UsageError(f"--time {value} is not a duration. Write it like 90s, 2m or 1h.")
    return seconds
