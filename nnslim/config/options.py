"""The single definition of every option. Flags, settings files, Python keywords and recipes derive from it."""

import math
import re
from dataclasses import dataclass
from functools import cached_property
from typing import Annotated, Any, ClassVar, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, ValidationError

from nnslim.config import parsing
from nnslim.config.recipe import RecipeStage
from nnslim.config.requirements import (
    SCORE_QUANTITIES,
    SIZE_QUANTITIES,
    TIME_QUANTITIES,
    Requirement,
    parse_requirements,
)
from nnslim.errors import UsageError, format_names

PENALTIES = ("trimmed", "trimmed-bayes", "group-l1")
METHODS = ("recon", "l2", *PENALTIES)
GOALS = ("params", "latency", "bytes")
DEFAULT_CONFIDENCE = 0.9

Names = Annotated[list[str], BeforeValidator(parsing.parse_list)]


@dataclass(frozen=True)
class Flag:
    """The command-line form and the validation rules of one option."""

    help: str
    metavar: str | None = None
    cli_type: Any = None  # the type for flags and settings files, if the Python keyword accepts more types
    names: tuple[str, ...] = ()  # the flag names, if they are not derived from the field name
    min_value: float | None = None
    exclusive_min_value: float | None = None
    choices: tuple[str, ...] = ()
    is_path: bool = False  # resolved relative to the settings file that sets it; may name a Python hook
    runs_python: bool = False
    is_amount: bool = False  # options with this attribute are mutually exclusive
    limited_quantity: str | None = None  # the `--require` quantity that this option limits
    in_recipe: bool = False  # whether recipes store this option
    requires_training: bool = False  # whether this option is an error in a run without training


def format_flag_name(field: str) -> str:
    """Return the command-line flag of the option `field`."""
    return "--" + field.replace("_", "-")


class OptionGroup(BaseModel):
    """Options that `--help` lists under one heading. The options of a command inherit from several groups."""

    model_config = ConfigDict(frozen=True, defer_build=True)
    heading: ClassVar[str] = "Options"

    @classmethod
    def get_flags(cls) -> dict[str, Flag]:
        """Return the `Flag` of each option, by field name."""
        return {name: field.metadata[-1] for name, field in cls.model_fields.items()}

    @classmethod
    def from_keywords(cls, keywords: dict[str, Any]) -> Self:
        """Create and validate the options. A value of None selects the default."""
        if unknown := keywords.keys() - cls.model_fields.keys():
            raise TypeError(f"unexpected keyword argument {format_names(unknown)}")
        try:
            options = cls(**{name: value for name, value in keywords.items() if value is not None})
        except ValidationError as error:
            first_error = error.errors()[0]
            flag_name = format_flag_name(str(first_error["loc"][0]))
            raise UsageError(f"{flag_name} is wrong. {first_error['msg']}.") from None
        for name, value in options.get_non_default_values().items():
            _check_range(name, value, cls.get_flags()[name])
        options.check_consistency()
        return options

    def check_consistency(self) -> None:
        """Raise `UsageError` if options conflict."""

    def get_non_default_values(self) -> dict[str, Any]:
        """Return the options that differ from their defaults, by field name."""
        values = {}
        for name, field in type(self).model_fields.items():
            value = getattr(self, name)
            if value is not None and (field.default is None or value != field.default):
                values[name] = value
        return values


def _check_range(name: str, value: Any, flag: Flag) -> None:
    if flag.min_value is not None and not flag.min_value <= value < math.inf:
        raise UsageError(f"{format_flag_name(name)} {value} is out of range. Give {flag.min_value} or more.")
    if flag.exclusive_min_value is not None and not flag.exclusive_min_value < value < math.inf:
        raise UsageError(
            f"{format_flag_name(name)} {value} is out of range. Give more than {flag.exclusive_min_value}."
        )
    if flag.choices and value not in flag.choices:
        raise UsageError(f'There is no {name} "{value}". Choose from {format_names(flag.choices)}.')


class ModelOptions(OptionGroup):
    heading = "Model"
    arch: Annotated[
        Any, Flag("The class or factory of a state dict.", "FILE.py:NAME", str, is_path=True, runs_python=True)
    ] = None
    input_shape: Annotated[Any, Flag("1,784 or name=1,784; repeatable.", "SHAPE", list[str])] = None
    trust_code: Annotated[bool, Flag("Let the model file run its own code.", runs_python=True)] = False
    per_layer: Annotated[bool, Flag("Allow uneven widths in a Hugging Face directory.", in_recipe=True)] = False
    device: Annotated[str, Flag("Where to compute. Default: cpu.", "cpu|cuda")] = "cpu"
    seed: Annotated[int, Flag("The random seed. Default: 0.", "N", min_value=0, in_recipe=True)] = 0


class DataOptions(OptionGroup):
    heading = "Data"
    data: Annotated[Any, Flag("A table, arrays, text, a directory, or file.py:name.", "PATH", str, is_path=True)] = None
    target: Annotated[Names, Flag("The label column; repeatable.", "COLUMN", in_recipe=True)] = []
    val: Annotated[Any, Flag("Held-out validation samples. Default: part of --data.", "PATH", str, is_path=True)] = None
    features: Annotated[Names, Flag("The input columns, in order.", "COLUMNS")] = []
    drop: Annotated[Names, Flag("Columns to leave out.", "COLUMNS")] = []
    tokenizer: Annotated[Any, Flag("For text. Default: the one next to the model.", "DIRECTORY", str)] = None
    preprocess: Annotated[
        Any, Flag("For images and audio: a processor's directory, or file.py:fn.", "PATH", str, is_path=True)
    ] = None
    force: Annotated[bool, Flag("Continue when the data does not match the model.")] = False


class ScoreOptions(OptionGroup):
    heading = "Scoring"
    metric: Annotated[
        Any, Flag("accuracy, r2, auc, mae, map, ... or file.py:fn.", "NAME", str, is_path=True, in_recipe=True)
    ] = None
    classes: Annotated[Names, Flag("The labels in the model's order.", "A,B,C", in_recipe=True)] = []
    task: Annotated[
        Any,
        Flag(
            "classes, labels, values, tokens, ranking, embedding, language or detection.",
            "[NAME=]KIND",
            list[str],
            in_recipe=True,
        ),
    ] = None
    postprocess: Annotated[
        Any,
        Flag(
            "For a detector: fn(outputs) -> boxes, scores, classes.",
            "FILE.py:FN",
            str,
            is_path=True,
            runs_python=True,
            in_recipe=True,
        ),
    ] = None
    output_name: Annotated[str | None, Flag("The output that the labels belong to.", "NAME", in_recipe=True)] = None
    ignore_output: Annotated[Names, Flag("An output to exclude from scoring; repeatable.", "NAME", in_recipe=True)] = []


class CommonOptions(ModelOptions, ScoreOptions, DataOptions):
    """The options of every command."""

    def check_consistency(self) -> None:
        for device in filter(None, (self.device, getattr(self, "target_device", None))):
            if not re.fullmatch(r"cpu|cuda(:\d+)?", device.lower()):
                raise UsageError(f'There is no device "{device}". Use cpu, cuda or cuda:N.')
        if self.target and self.data is None and self.val is None:
            raise UsageError("--target names a column of the data, but there is none. Pass --data.")


class ThreadOptions(OptionGroup):
    heading = "Benchmarking"
    threads: Annotated[
        int | None, Flag("Threads to time with. Default: one for each core.", "N", min_value=1, in_recipe=True)
    ] = None


class TimingOptions(ThreadOptions):
    target_device: Annotated[
        str | None,
        Flag("Where the result will run, and is timed. Default: --device.", "cpu|cuda", in_recipe=True),
    ] = None
    batch: Annotated[int | None, Flag("Batch size to time at. Default: 1.", "N", min_value=1, in_recipe=True)] = None


class OutputOptions(OptionGroup):
    heading = "Output"
    output: Annotated[
        Any, Flag("Output path. Default: next to the model.", "PATH", str, ("--output", "-o"), is_path=True)
    ] = None


class ParetoOptions(OptionGroup):
    heading = "Output"
    pareto: Annotated[
        Any,
        Flag("Also write a choice of sizes within the limits, with a report.", "DIRECTORY", str, is_path=True),
    ] = None


class RequirementOptions(OptionGroup):
    heading = "Output"
    allowed_quantities: ClassVar[tuple[str, ...]] = (*SCORE_QUANTITIES, *TIME_QUANTITIES, *SIZE_QUANTITIES)
    require: Annotated[Names, Flag("Like 'loss<=1'; repeatable. A failed check exits 3.", "LIMIT")] = []

    @cached_property
    def requirements(self) -> list[Requirement]:
        return parse_requirements(self.require, self.allowed_quantities)

    def filter_requirements(self, quantities: tuple[str, ...]) -> list[Requirement]:
        """Return the requirements on any of `quantities`."""
        return [requirement for requirement in self.requirements if requirement.quantity in quantities]


class LossOptions(OptionGroup):
    heading = "Pruning amount and limits"
    max_loss: Annotated[
        float | None,
        Flag(
            "Maximum metric drop, in percentage points.", "POINTS", min_value=0, is_amount=True, limited_quantity="loss"
        ),
    ] = None
    confidence: Annotated[
        float | None, Flag(f"Probability that --max-loss holds on unseen data. Default: {DEFAULT_CONFIDENCE}.", "LEVEL")
    ] = None

    def check_consistency(self) -> None:
        if self.confidence is not None and not 0.5 <= self.confidence < 1:
            raise UsageError(f"--confidence {self.confidence} is out of range. Give at least 0.5, and less than 1.")
        super().check_consistency()

    @property
    def needs_confidence_bound(self) -> bool:
        """Whether the drop must be bounded on unseen data. Recipes store `confidence` to get the same split."""
        default_confidence = 0.5 if self.max_loss is None else DEFAULT_CONFIDENCE
        return (self.confidence or default_confidence) > 0.5


class AmountOptions(LossOptions):
    pct: Annotated[Any, Flag("Remove this fraction of each layer: 0.6 or 60%.", "RATIO", str, is_amount=True)] = None
    keep: Annotated[Any, Flag("Keep this many units of each layer.", "N", int, is_amount=True)] = None
    max_params: Annotated[
        Any, Flag("The best model of this size: 50000 or 20%.", "COUNT", str, is_amount=True, limited_quantity="params")
    ] = None
    speedup: Annotated[
        float | None,
        Flag(
            "The best model that is this much faster.",
            "TIMES",
            exclusive_min_value=1,
            is_amount=True,
            limited_quantity="speedup",
        ),
    ] = None
    time: Annotated[Any, Flag("Search and distill, and end within this time, like 2m.", "TIME", str)] = None
    resume: Annotated[bool, Flag("Continue the interrupted run with this output, for --time more.")] = False
    goal: Annotated[
        str | None, Flag("What --max-loss minimizes: params (default), latency or bytes.", "GOAL", choices=GOALS)
    ] = None


class LayerOptions(OptionGroup):
    heading = "Layer selection"
    layer: Annotated[Any, Flag("A name or glob, or NAME=128 or NAME=60%; repeatable.", "NAME", list[str])] = None
    kind: Annotated[
        Names, Flag("fc, conv, heads, recurrent, rank, blocks or all. Default: all under a budget, else fc.", "KINDS")
    ] = []
    round_to: Annotated[int | None, Flag("Make widths a multiple of this.", "N", min_value=1)] = None
    method: Annotated[
        str, Flag("recon (default), l2, trimmed, trimmed-bayes, group-l1.", "NAME", choices=METHODS, in_recipe=True)
    ] = "recon"

    @cached_property
    def named_layers(self) -> list[tuple[str, parsing.PruningAmount | None]]:
        return parsing.parse_layers(self.layer)


class TransformOptions(LayerOptions):
    inputs: Annotated[bool, Flag("Also prune input features.")] = False
    int8: Annotated[bool, Flag("Also quantize layers to int8, and write ONNX.", in_recipe=True)] = False
    repair: Annotated[
        bool,
        Flag("Reconstruct the layers after pruning. Default: on.", names=("--repair/--no-repair",), in_recipe=True),
    ] = True


class TrainingOptions(OptionGroup):
    heading = "Training"
    epochs: Annotated[
        int | None, Flag("Fine-tune for this many passes over the data.", "N", min_value=0, in_recipe=True)
    ] = None
    retrain: Annotated[bool, Flag("Train from reinitialized weights instead.", in_recipe=True)] = False
    distill: Annotated[
        bool,
        Flag(
            "Distill from the original. Default: on.",
            names=("--distill/--no-distill",),
            in_recipe=True,
            requires_training=True,
        ),
    ] = True
    loss: Annotated[
        Any,
        Flag(
            "A custom loss fn(output, labels).", "FILE.py:FN", str, is_path=True, in_recipe=True, requires_training=True
        ),
    ] = None
    lr: Annotated[
        float | None,
        Flag(
            "Peak learning rate. Default: by the model's size.",
            "RATE",
            exclusive_min_value=0,
            in_recipe=True,
            requires_training=True,
        ),
    ] = None
    batch_size: Annotated[
        int | None, Flag("Samples per training step.", "N", min_value=1, in_recipe=True, requires_training=True)
    ] = None
    lam: Annotated[float | None, Flag("Strength of the trimmed penalty.", "NUMBER", min_value=0, in_recipe=True)] = None
    stages: Annotated[Any, Flag("The stages of a timed run, from its recipe.", "STAGE", list[str])] = None
    compute_budget: Annotated[str | None, Flag("The compute budget of a run, from its recipe.", "BUDGET")] = None


class PruneOptions(
    TimingOptions,
    TrainingOptions,
    TransformOptions,
    RequirementOptions,
    ParetoOptions,
    OutputOptions,
    AmountOptions,
    CommonOptions,
):
    def check_consistency(self) -> None:
        super().check_consistency()
        flags = self.get_flags()
        non_defaults = self.get_non_default_values()
        amount_options = [name for name in non_defaults if flags[name].is_amount]
        if len(amount_options) > 1:
            raise UsageError(
                f"Give only one of {format_names(map(format_flag_name, amount_options))}. "
                "Further limits go in --require."
            )
        if not amount_options and not (self.named_layers and all(amount for _, amount in self.named_layers)):
            raise UsageError("Specify how much to remove: --pct 0.5, --keep 128, --layer NAME=128, or --max-loss 1.")
        if self.time is not None and (self.epochs or self.retrain):
            raise UsageError("--time decides how long to train. Leave out --epochs and --retrain, or else --time.")
        if self.resume and self.time is None:
            raise UsageError("--resume continues a timed run. Add --time with the additional time.")
        if self.retrain and (not self.epochs or self.method in PENALTIES):
            raise UsageError("--retrain reinitializes the weights: pass --epochs N, and a method that does not train.")
        if self.lam is not None and self.method not in PENALTIES:
            raise UsageError("--lam is the strength of a penalty. Add --method trimmed.")
        # --epochs 0 disables the training of a recipe, so it allows the recipe's training options.
        if self.epochs is None and not self.trains:
            for name in non_defaults:
                if flags[name].requires_training:
                    flag_name = format_flag_name(name.replace("distill", "no_distill"))
                    raise UsageError(f"{flag_name} is for training. Add --epochs N or --time 2m.")
        # Parse the remaining values now, so that an invalid one raises before the job starts.
        _ = self.amount, self.requirements, self.resolve_max_params(1), self.seconds, self.replayed_stages

    def disable_training(self) -> Self:
        """Return a copy without `--time` and the training options."""
        keywords = {
            name: value
            for name, value in self.get_non_default_values().items()
            if not self.get_flags()[name].requires_training
        }
        return self.from_keywords(keywords | {"time": None, "resume": None, "epochs": 0})

    @property
    def amount(self) -> parsing.PruningAmount | None:
        """The parsed `--pct` or `--keep`."""
        if self.pct is not None:
            return parsing.PruningAmount(parsing.parse_ratio(self.pct, "--pct"))
        if self.keep is not None:
            return parsing.PruningAmount(keep_count=parsing.parse_keep_count(self.keep, "--keep"))
        return None

    @property
    def seconds(self) -> float | None:
        """The parsed `--time`."""
        return None if self.time is None else parsing.parse_seconds(self.time)

    @cached_property
    def replayed_stages(self) -> list[RecipeStage]:
        """The parsed `--stages`; empty if another option sets the training length or the pruning amount."""
        is_overridden = self.time is not None or self.epochs is not None or self.searches or self.amount
        return [] if is_overridden else [RecipeStage.parse(text) for text in parsing.parse_list(self.stages, None)]

    @property
    def prunes_gradually(self) -> bool:
        return self.time is not None or bool(self.replayed_stages)

    @property
    def cost_objective(self) -> str:
        """The cost that the search trades off against the error: one of `GOALS`."""
        if self.goal:
            return self.goal
        limits_latency = self.speedup or (self.searches and self.filter_requirements(TIME_QUANTITIES))
        return "latency" if limits_latency else "params"

    @property
    def trains(self) -> bool:
        return self.prunes_gradually or bool(self.epochs) or (self.epochs is None and self.method in PENALTIES)

    @property
    def limits_metric_drop(self) -> bool:
        return self.max_loss is not None or bool(self.filter_requirements(("loss",)))

    @property
    def searches(self) -> bool:
        """Whether a search, instead of the user, determines the size of each layer."""
        return (self.max_loss, self.max_params, self.speedup) != (None, None, None)

    def resolve_max_params(self, original_count: int) -> int | None:
        """Return `--max-params` as a count, for a model with `original_count` parameters."""
        return None if self.max_params is None else parsing.parse_parameter_count(self.max_params, original_count)


class AnalyzeOptions(CommonOptions):
    heading = "Analysis"
    method: Annotated[str | None, Flag("Show the ranking by l2 or trimmed.", "NAME")] = None


class BenchOptions(ThreadOptions, RequirementOptions, CommonOptions):
    heading = "Benchmarking"
    allowed_quantities = TIME_QUANTITIES
    repeat: Annotated[int, Flag("Timed runs of each model. Default: 10.", "N", min_value=1)] = 10
    batch: Annotated[Any, Flag("Batch sizes, like 1,64. Default: 1.", "SIZES", str)] = None


class EvalOptions(RequirementOptions, CommonOptions):
    allowed_quantities = SCORE_QUANTITIES


class QuantizeOptions(TimingOptions, RequirementOptions, OutputOptions, LossOptions, CommonOptions):
    allowed_quantities = (*SCORE_QUANTITIES, *TIME_QUANTITIES)


class SweepOptions(TimingOptions, LayerOptions, OutputOptions, CommonOptions):
    heading = "Sweep"
    cuts: Annotated[Any, Flag("Like 20%,50%,80%. Default: 5% to 95% by 5%.", "RATIOS", str)] = None
    arms: Annotated[Any, Flag("Of repair (default), tune, A1, A2.", "NAMES", str)] = None
    epochs: Annotated[int | None, Flag("Add curves for 1 to this many epochs.", "N", min_value=1)] = None
    retrain_epochs: Annotated[int, Flag("Epochs of arm A1. Default: 30.", "N", min_value=1)] = 30
    repeat: Annotated[int, Flag("Seeds for each point. Default: 1.", "N", min_value=1)] = 1
