"""`--require`: limits that a result must meet."""

import math
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from nnslim.config.parsing import parse_list
from nnslim.errors import UsageError, format_names

METRICS = (
    *("accuracy", "average-precision", "auc", "log-loss", "f1", "map"),
    *("r2", "mae", "log-mae", "spearman", "cosine", "perplexity"),
)
SCORE_QUANTITIES = ("loss", "score", "recall", "agreement", "max-error", "p99-error", "rmse", *METRICS)
TIME_QUANTITIES = ("speedup", "latency")
SIZE_QUANTITIES = ("params",)
Measurements = Mapping[str, float | None]


@dataclass(frozen=True)
class Check:
    """The result of checking one requirement."""

    requirement: str
    value: float
    passed: bool


@dataclass(frozen=True)
class Requirement:
    """An inequality such as `loss<=1`."""

    quantity: str
    relation: str
    limit: float

    def __str__(self) -> str:
        return f"{self.quantity}{self.relation}{self.limit:.12g}"

    @property
    def max_value(self) -> float:
        """The inclusive upper bound on the quantity."""
        if "<" not in self.relation:
            return math.inf
        return self.limit if "=" in self.relation else self.limit - 1e-6

    @property
    def min_value(self) -> float:
        """The lower bound on the quantity."""
        return self.limit if ">" in self.relation else -math.inf

    def check_measurements(self, measurements: Measurements) -> Check:
        """Compare the measured quantity with the limit. Raises `UsageError` if it was not measured."""
        value = measurements.get(self.quantity)
        if value is None:
            known = format_names((name for name, measured in measurements.items() if measured is not None), 12)
            raise UsageError(f"--require {self} needs a quantity that this run does not measure. It has: {known}.")
        slack = round(self.limit - value if "<" in self.relation else value - self.limit, 9)
        passed = slack > 0 or (slack == 0 and "=" in self.relation)
        return Check(str(self), value, passed)


def parse_requirements(texts: Sequence[str], allowed: tuple[str, ...]) -> list[Requirement]:
    """Parse `--require` values. Raises `UsageError` for invalid syntax or a quantity that is not in `allowed`."""
    requirements = []
    for text in texts:
        match = re.fullmatch(r"([\w-]+)\s*([<>]=?)\s*([-+]?\d*\.?\d+(?:e[-+]?\d+)?)", text.lower())
        if not match:
            raise UsageError(f"--require {text} is not a limit. Write it like 'loss<=1', in quotes for the shell.")
        quantity = _parse_quantity(text)
        if quantity not in allowed:
            raise UsageError(f"This command cannot require {quantity}. Choose from {format_names(allowed, 20)}.")
        requirements.append(Requirement(quantity, match[2], float(match[3])))
    return requirements


def merge_requirements(
    file_requirements: Sequence[str], flag_requirements: Sequence[str], overridden_quantities: Iterable[str]
) -> list[str]:
    """Merge the requirements of a settings file and of the command line.

    A file requirement is dropped if its quantity is in `flag_requirements` or `overridden_quantities`.
    """
    overrides = parse_list(flag_requirements)
    overridden = {*map(_parse_quantity, overrides), *overridden_quantities}
    return [text for text in parse_list(file_requirements) if _parse_quantity(text) not in overridden] + overrides


def _parse_quantity(text: str) -> str:
    return re.split("[<>]", text)[0].strip().lower().replace("_", "-")
