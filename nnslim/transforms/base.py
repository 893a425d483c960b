"""Search dimensions, compression plans, and the interface of the transforms that apply a plan."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, ClassVar

import numpy as np

from nnslim.config.recipe import RecipeStage
from nnslim.data.samples import SampleSet
from nnslim.evaluation.evaluator import Evaluator
from nnslim.evaluation.targets import DistillationTarget, find_distillation_targets
from nnslim.formats.base import ModelGraph
from nnslim.formats.export_format import ExportFormat
from nnslim.graph.blocks import ResidualBlock
from nnslim.graph.dependency_graph import Layer, PruningGroup
from nnslim.graph.masks import PruningMask
from nnslim.model import TracedModel

if TYPE_CHECKING:
    from nnslim.pruning.proxy import ProxyEvaluator
    from nnslim.pruning.pruner import Pruner
    from nnslim.pruning.reconstruction import PendingReconstruction

OPERATOR_OVERHEAD_MACS = 10_000  # multiply-adds in the 0.4 µs that ONNX Runtime needs to dispatch one operator


@dataclass(frozen=True, kw_only=True)
class CompressionContext:
    """The model, data and export format that a plan applies to."""

    model: TracedModel
    export_format: ExportFormat
    calibration_samples: SampleSet | None = None
    evaluator: Evaluator | None = None
    seed: int = 0
    goal: str = "params"
    target_device: str | None = None  # where the result will run; None means `model.device`

    @cached_property
    def outputs(self) -> list[DistillationTarget]:
        return find_distillation_targets(self.model, self.evaluator)

    @cached_property
    def proxy_evaluator(self) -> "ProxyEvaluator":
        from nnslim.pruning.proxy import ProxyEvaluator

        return ProxyEvaluator(self.model, self.calibration_samples, self.outputs, self.seed)

    @property
    def deployed_model(self) -> TracedModel:
        """`model` on the target device, where exported files are run and timed."""
        return replace(self.model, device=self.target_device) if self.target_device else self.model


@dataclass(frozen=True, eq=False)
class TransformDimension:
    """A search dimension other than a width. Its setting is an integer, and the setting `size` changes nothing."""

    kind: ClassVar[str]
    width_multiple: ClassVar[int] = 1
    min_width: ClassVar[int] = 1

    name: str
    size: int

    def __eq__(self, other: object) -> bool:
        return isinstance(other, TransformDimension) and other.name == self.name

    def __hash__(self) -> int:
        return hash(self.name)

    @property
    def tensors(self) -> Iterable[str]:
        """Names of the tensors whose cost depends on this dimension."""
        return ()

    @property
    def original_setting(self) -> int:
        """The setting that reports show for the unmodified model."""
        return self.size

    @property
    def is_searched_by_default(self) -> bool:
        """Whether a search without `--kind` or `--layer` includes this dimension."""
        return True

    def get_cost_fraction(self, tensor: str, shape: Sequence[float], setting: int) -> float:
        """Return the fraction of the cost of `tensor`, which has `shape`, that remains at `setting`."""
        return 1.0

    def count_added_macs(self, shape: Sequence[float], setting: int) -> float:
        """Return the multiply-adds that `setting` adds to a tensor that has none, such as an embedding table."""
        return 0.0

    def round_width(self, setting: float, multiple: int = 1) -> int:
        """Return the valid setting nearest to `setting`."""
        return int(np.clip(round(setting), self.min_width, self.size))

    def reduce_width(self, setting: int, fraction: float, multiple: int) -> int:
        """Return the largest valid setting below `setting` that is at most `fraction` of it, or else the minimum."""
        return self.round_width(min(int(setting * fraction), setting - 1))

    def map_to_student(self, student_dimension: "TransformDimension", setting: int) -> "TransformDimension | None":
        """Return the dimension that continues this one in a student built at `setting`, or None if there is none.

        `student_dimension` has the same name and was found by tracing that student.
        """
        return student_dimension


SearchDimension = PruningGroup | TransformDimension
CompressionPlan = Mapping[SearchDimension, int]


def get_widths(plan: CompressionPlan) -> dict[PruningGroup, int]:
    """Return the part of `plan` that sets widths."""
    return {dimension: setting for dimension, setting in plan.items() if isinstance(dimension, PruningGroup)}


def get_transform_dimensions(dimensions: Iterable[SearchDimension]) -> list[TransformDimension]:
    """Return the dimensions that are not widths."""
    return [dimension for dimension in dimensions if isinstance(dimension, TransformDimension)]


def get_changed_settings(plan: CompressionPlan) -> dict[SearchDimension, int]:
    """Return the settings of `plan` that differ from the original model."""
    return {dimension: setting for dimension, setting in plan.items() if setting < dimension.size}


def get_setting(plan: CompressionPlan, dimension: SearchDimension) -> int:
    """Return the setting of `dimension`, which is its full size if `plan` omits it."""
    return plan.get(dimension, dimension.size)


@dataclass(frozen=True)
class Candidate:
    """A compressed model, with the plan and the training that produced it."""

    plan: CompressionPlan
    mask: PruningMask
    network: ModelGraph
    added_parameters: Sequence[str] = ()  # names of parameters that the original does not have
    epoch: int = 0  # the training epoch that these weights are from
    stages: Sequence[RecipeStage] = ()  # the prune-and-distill steps that produced it
    repair: str | None = None  # how it was ranked and reconstructed, if not as the options ask

    @property
    def step_count(self) -> int:
        return sum(stage.step_count for stage in self.stages)


@dataclass(frozen=True, kw_only=True)
class KindRules:
    """How the search treats the dimensions of one kind."""

    is_selectable: bool = True  # whether `--kind` accepts its name
    residual_error_factor: float = 1.0  # how much of its untrained error remains after distillation; a width has 1
    alignment: int = 1  # settings run fastest at multiples of this
    adds_operator: bool = False  # whether a reduced setting inserts an operator into the graph
    can_slow_down: bool = False  # whether a reduced setting can make the model slower
    max_slowdown_per_mac: float = 1.0  # worst rise of the time per multiply-add at a reduced setting
    needs_lookahead: bool = False  # whether its first steps save far less than later ones
    is_coarse: bool = False  # whether one step can save much more than a latency goal needs


class Transform:
    """One kind of change to a model. No method modifies its arguments, and the defaults change nothing."""

    kinds: ClassVar[Mapping[str, KindRules]]
    applies_at_export: ClassVar[bool] = False  # if True, only the written file has the change; see `write_model`

    def find_dimensions(self, context: CompressionContext) -> list[TransformDimension]:
        """Return its dimensions in `context.model`, other than the pruning groups that tracing found."""
        return []

    def get_unsupported_reason(self, context: CompressionContext) -> str | None:
        """Return why `context.export_format` cannot store this change, or None if it can."""
        return None

    def get_reconstructed_layers(self, dimension: SearchDimension, context: CompressionContext) -> Iterable[Layer]:
        """Return the layers whose input statistics it needs, other than the consumers of a pruning group."""
        return ()

    def get_factorized_layers(self, dimension: SearchDimension) -> Iterable[Layer]:
        """Return the layers whose error at each rank it needs."""
        return ()

    def get_removed_blocks(self, plan: CompressionPlan) -> list[ResidualBlock]:
        """Return the residual blocks that `plan` removes, in execution order."""
        return []

    def estimate_errors(self, dimension: SearchDimension, pruner: "Pruner") -> tuple[np.ndarray, bool]:
        """Return the estimated error at each setting from 0 to `dimension.size`.

        The flag is True if that is the error of the model's outputs, and False if it is only proportional to it.
        """
        raise NotImplementedError

    def prepare_reconstruction(
        self, pending: "PendingReconstruction", plan: CompressionPlan, pruner: "Pruner"
    ) -> "PendingReconstruction":
        """Apply the part of the change that precedes reconstruction. `plan` holds only this transform's dimensions."""
        return pending

    def finalize_candidate(self, candidate: Candidate, plan: CompressionPlan, context: CompressionContext) -> Candidate:
        """Apply the part of the change that follows reconstruction and precedes training."""
        return candidate

    def merge_weights(self, candidate: Candidate, plan: CompressionPlan) -> dict[str, np.ndarray]:
        """Invert `finalize_candidate`: return values for the original's tensors that compute the same function."""
        return {}

    def write_model(self, candidate: Candidate, context: CompressionContext, path: Path) -> None:
        """Write `candidate` to `path` with the change applied. Called only if `applies_at_export`."""
        raise NotImplementedError
