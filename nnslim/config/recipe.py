"""The stages of a `--time` run, recorded in steps instead of seconds so that a recipe can replay them."""

import re
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from nnslim.errors import UsageError

LearningRateSegment = tuple[int, float]  # (step count, fraction of the peak learning rate)
AUGMENTED_BATCHES_TOKEN = "made-up"


@dataclass(frozen=True)
class RecipeStage:
    """One pruning step and the distillation after it, written as `fc1=128 200@1 50@0.3 made-up:40`."""

    settings: Mapping[str, int]  # by layer name
    segments: Sequence[LearningRateSegment] = ()
    augmented_batch_count: int = 0  # batches of augmented samples that the stage trains on

    @property
    def step_count(self) -> int:
        return sum(steps for steps, _ in self.segments)

    def __str__(self) -> str:
        tokens = [f"{name}={setting}" for name, setting in self.settings.items()]
        tokens += [f"{steps}@{rate:g}" for steps, rate in self.segments]
        if self.augmented_batch_count:
            tokens.append(f"{AUGMENTED_BATCHES_TOKEN}:{self.augmented_batch_count}")
        return shlex.join(tokens)

    @classmethod
    def parse(cls, text: str) -> "RecipeStage":
        """Parse the format that `__str__` writes. Raises `UsageError` for other text."""
        settings = {}
        segments = []
        augmented_batch_count = 0
        try:
            for token in shlex.split(text):
                if match := re.fullmatch(r"(\d{1,9})@(0?\.\d+|[1-9](?:\.\d+)?)", token):
                    segments.append((int(match[1]), float(match[2])))
                elif match := re.fullmatch(rf"{AUGMENTED_BATCHES_TOKEN}:(\d{{1,9}})", token):
                    augmented_batch_count = int(match[1])
                elif match := re.fullmatch(r"(.+)=([1-9]\d*)", token):
                    settings[match[1]] = int(match[2])
                else:
                    raise ValueError(token)
        except ValueError:
            raise UsageError(f'"{text}" is not a stage of a timed run. Copy the stages from a recipe.') from None
        return cls(settings, segments, augmented_batch_count)
