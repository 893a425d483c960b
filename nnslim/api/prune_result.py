"""The result of `prune`."""

from dataclasses import dataclass, field
from typing import Any

from nnslim.benchmark.comparison import Latency
from nnslim.config.requirements import Check
from nnslim.evaluation.other_text import TextAgreement
from nnslim.evaluation.output import OutputScore, Score
from nnslim.export.writer import Change
from nnslim.reports.pareto_points import ParetoPoint


@dataclass(frozen=True)
class LayerChange:
    name: str
    kind: str
    before: int
    after: int


@dataclass(frozen=True)
class StageSeconds:
    """The wall-clock time of each stage, without imports and downloads."""

    setup: float = 0.0
    search: float = 0.0
    training: float = 0.0
    export: float = 0.0


@dataclass(kw_only=True)
class Pruned:
    model: str
    output: str | None  # None if nothing was written
    params: Change
    multiply_adds: Change
    file_bytes: Change
    layers: list[LayerChange]
    score: Score | None
    outputs: list[OutputScore]
    latency: list[Latency] | None  # of the original and of the result, if it was measured
    requirements: list[Check]
    passed: bool
    epoch: int | None  # the checkpoint that was kept, if there was training; 0 is the untrained one
    removed_inputs: list[str]
    constant_columns: list[str]  # inputs that never vary in the data: the result is untested there
    repair: str  # how units were ranked and the remaining weights reconstructed
    removed_blocks: list[str]
    steps: int | None  # of distillation under `time`; 0 if an untrained model was the best
    input_shapes: dict[str, list[int]]  # of the sample that the multiply-adds are counted for
    estimated_loss: float | None = None  # in points, on synthetic samples, if there is no data to measure on
    text_agreement: TextAgreement | None = None  # of a text encoder, on validation texts and on built-in ones
    recipe: str | None = None
    candidates: list[ParetoPoint] = field(default_factory=list)  # of `pareto`, in ascending order of cost
    report: str | None = None  # the page that compares `candidates`
    seconds: StageSeconds = field(default_factory=StageSeconds)
    usage: list[str] = field(default_factory=list)  # how to load the result, and which files it leaves out
    module: Any = field(default=None, repr=False)  # the pruned torch.nn.Module, unless ONNX was written
