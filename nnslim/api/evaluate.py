"""`evaluate`: scores models on data, and compares each with the first."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from nnslim.api.keywords import public_api
from nnslim.config.options import EvalOptions
from nnslim.config.requirements import Check
from nnslim.data.predictor import Predictor
from nnslim.data.splits import create_evaluation_split
from nnslim.errors import UsageError
from nnslim.evaluation.evaluator import Evaluator
from nnslim.evaluation.output import OutputScore
from nnslim.evaluation.setup import create_evaluator
from nnslim.model import LoadedModel, RunnableModel, TracedModel, load_models_for_comparison, make_runnable, trace_model


@dataclass(frozen=True)
class ModelScore:
    """The score of one model, and its difference from the first."""

    model: str
    metric: str
    score: float
    loss: float  # metric drop from the first model, in percentage points
    loss_interval: tuple[float, float] | None
    agreement: float | None
    max_error: float | None
    p99_error: float | None
    recall: dict[str, float] | None
    rare_class: bool
    rows: int
    neighbour_overlap: float | None
    detection_counts: tuple[int, int] | None
    rmse: float | None
    outputs: list[OutputScore]


@dataclass
class Evaluation:
    """The result of `evaluate`."""

    results: list[ModelScore]
    requirements: list[Check]
    passed: bool


@public_api(EvalOptions)
def evaluate(models: Sequence[Any], options: EvalOptions) -> Evaluation:
    """Score each model on `val` if given, else on all of `data`. `require` applies to all but the first."""
    requirements = options.requirements
    loaded, other_models, dataset = load_models_for_comparison(models, options)
    if not dataset.sample_sets and options.metric is None:
        raise _create_no_data_error()
    # Checking the data and detecting random operators need a trace, which fails for some models.
    prepare_model = make_runnable if options.force or not dataset.sample_sets else trace_model
    baseline = prepare_model(loaded, dataset.example_samples)
    evaluator = create_evaluator(baseline, dataset, create_evaluation_split(dataset), options)
    if evaluator is None:
        raise _create_no_data_error()
    if requirements:
        evaluator.require_all_outputs_evaluated()

    baseline_predictor = baseline.create_runtime_predictor()
    scores = []
    measurements = []
    for model in (baseline, *other_models):
        if model is baseline:
            predictor = baseline_predictor
        else:
            predictor = _create_adapted_predictor(model, baseline, evaluator, baseline_predictor)
        result = evaluator.evaluate_model(predictor, detailed=True)
        details = {name: value for name, value in vars(result.score).items() if not name.endswith(("before", "after"))}
        details |= {"score": result.score.after, "rmse": result.score.rmse_after, "outputs": result.outputs}
        scores.append(ModelScore(model.handler.name, **details))
        measurements.append(result.measurements)
    checked_measurements = measurements[1:] or measurements
    checks = [requirement.check_measurements(values) for values in checked_measurements for requirement in requirements]
    return Evaluation(scores, checks, passed=all(check.passed for check in checks))


def _create_no_data_error() -> UsageError:
    return UsageError("There is nothing to score on. Pass --data, and --target for its labels.")


def _create_adapted_predictor(
    model: LoadedModel, baseline: RunnableModel, evaluator: Evaluator, baseline_predictor: Predictor
) -> Predictor:
    """Return a predictor that runs `model` with the input layout and the output names of `baseline`."""
    is_stochastic = isinstance(baseline, TracedModel) and baseline.network.find_random_values()
    prepare_model = trace_model if is_stochastic else make_runnable
    runnable = prepare_model(model, model.remap_samples(baseline.example, baseline))
    predictor = evaluator.match_outputs(runnable.create_runtime_predictor(), baseline_predictor)
    state_specs = evaluator.rollout.state_specs if evaluator.rollout else {}
    if not set(state_specs) <= set(runnable.output_names):
        if len(runnable.output_names) != len(baseline.output_names):
            raise UsageError(f"{model.handler.name} has no state output to feed back. Name it in --ignore-output.")
        renamed = dict(zip(baseline.output_names, runnable.output_names, strict=True))
        state_specs = {name: replace(spec, value_name=renamed[name]) for name, spec in state_specs.items()}
        predictor = replace(predictor, output_specs={**state_specs, **predictor.output_specs})
    return replace(predictor, adapt_samples=lambda samples: model.remap_samples(samples, baseline))
