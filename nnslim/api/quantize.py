"""`quantize`: int8 for the layers that tolerate it."""

import math
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from nnslim.api.finalize import FinalCheckConfig, FinalResult, Rejection, finalize_candidate, select_benchmark_repeat
from nnslim.api.keywords import public_api
from nnslim.api.session import SessionConfig, open_session
from nnslim.benchmark.comparison import Latency
from nnslim.config.compute_budget import get_compute_budget
from nnslim.config.options import QuantizeOptions
from nnslim.config.requirements import SCORE_QUANTITIES, Check
from nnslim.errors import NnslimError
from nnslim.evaluation.output import OutputScore, Score
from nnslim.evaluation.setup import create_tolerance_from_options
from nnslim.export.destination import resolve_destination
from nnslim.export.writer import Change, count_file_bytes
from nnslim.model import TracedModel, load_model
from nnslim.search.candidates import Trial
from nnslim.search.constraints import Constraints
from nnslim.search.mixed_precision import Int8SelectionStrategy, create_default_tolerance, find_int8_layers
from nnslim.search.state import SearchState
from nnslim.transforms.base import CompressionContext, CompressionPlan
from nnslim.transforms.quantization import PrecisionDimension
from nnslim.transforms.registry import INT8_TRANSFORM
from nnslim.transforms.saving import create_unmodified_candidate

MAX_VALIDATION_MACS = 1.2e12  # of the held-out samples on which the default tolerance is scored
MIN_VALIDATION_SAMPLES = 200


@dataclass(frozen=True)
class QuantizedLayer:
    name: str
    int8: bool
    loss_alone: float | None  # the drop with only its cluster of layers quantized, if that had to be measured


@dataclass
class Quantized:
    model: str
    output: str | None
    scheme: str  # static or dynamic
    file_bytes: Change
    layers: list[QuantizedLayer]
    score: Score | None
    outputs: list[OutputScore]
    latency: list[Latency]  # of the original and of the result
    requirements: list[Check]
    passed: bool
    float_weight_fraction: float = 0.0  # of the weights of all layers


@public_api(QuantizeOptions)
def quantize(model: Any, options: QuantizeOptions) -> Quantized:
    """Write an ONNX model with int8 layers, leaving in float those that would break `max_loss` (default 0.5)."""
    loaded = load_model(model, options)
    path, export_format = resolve_destination(loaded.handler, options.output, options, "int8", int8=True)
    session_config = SessionConfig(
        export_format=export_format,
        exports_first=True,
        require_unseen=options.needs_confidence_bound or options.max_loss is None,
        get_validation_limit=partial(_get_validation_limit, options),
    )
    with open_session(loaded, options, session_config) as session:
        context, evaluator = session.context, session.context.evaluator
        tolerance = create_tolerance_from_options(evaluator, options, options.force)
        tolerance = tolerance or create_default_tolerance(evaluator, options.confidence)
        layers = find_int8_layers(context)
        if not layers:
            has_data = context.calibration_samples is not None
            advice = "Start from the float32 model" if has_data else "Pass --data to quantize convolutions"
            raise NnslimError(f"{loaded.handler.name} has no float32 matrix layer to quantize. {advice}.")
        INT8_TRANSFORM.log_opset_change(context)
        weight_counts = _count_weights_by_layer(context)
        check_config = FinalCheckConfig(
            constraints=Constraints(tolerance=tolerance, requirements=options.filter_requirements(SCORE_QUANTITIES)),
            requirements=options.requirements,
            benchmark=session.create_benchmark(options.batch, options.threads),
            benchmark_repeat=select_benchmark_repeat(sum(weight_counts.values())),
            find_error=partial(_require_gain, count_file_bytes(context.model.handler)),
        )
        plan, result, history = _write_best_plan(context, layers, path=path, config=check_config)
        has_dynamic_ranges = INT8_TRANSFORM.has_dynamic_ranges(plan, context)
    assert result.latency
    int8_names = {item.layer.name for item in layers if item in plan}
    drops_alone = {item.layer.name: _get_drop_alone(item, history) for item in layers}
    float_weight_count = sum(count for name, count in weight_counts.items() if name not in int8_names)
    return Quantized(
        model=loaded.handler.name,
        output=result.output,
        scheme="dynamic" if has_dynamic_ranges else "static",
        file_bytes=Change(count_file_bytes(loaded.handler), result.file_bytes),
        layers=[QuantizedLayer(name, name in int8_names, drops_alone.get(name)) for name in weight_counts],
        score=result.evaluation.score if result.evaluation else None,
        outputs=result.evaluation.outputs if result.evaluation else [],
        latency=result.latency,
        requirements=result.checks,
        passed=result.passed,
        float_weight_fraction=float_weight_count / sum(weight_counts.values()),
    )


def _write_best_plan(
    context: CompressionContext, layers: Sequence[PrecisionDimension], *, path: Path | None, config: FinalCheckConfig
) -> tuple[CompressionPlan, FinalResult, Sequence[Trial]]:
    """Return the written plan, its result, and the trials if the search scored each cluster of layers alone.

    Most models tolerate int8 everywhere, so that plan goes straight to the final check, and is scored only once.
    """
    candidate = create_unmodified_candidate(context, {layer: layer.min_width for layer in layers})
    result = finalize_candidate(candidate, context, path, config)
    if isinstance(result, FinalResult) and config.constraints.is_feasible(result.evaluation):
        return candidate.plan, result, ()
    strategy = Int8SelectionStrategy(
        context=context, layers=layers, constraints=config.constraints, tries_all_layers=False
    )
    state = strategy.run_to_completion(SearchState())
    if state.archive.best is None:
        assert config.constraints.tolerance and state.nearest_failure
        raise NnslimError(
            f"No layer can be int8 within {config.constraints.tolerance.max_drop:g} points: the mildest counts as "
            f"{state.nearest_failure.trial.drop_upper_bound:.2f}. Allow more."
        )
    result = finalize_candidate(state.archive.best.candidate, context, path, config)
    if isinstance(result, Rejection):
        raise NnslimError(result.reason)
    return state.archive.best.candidate.plan, result, state.history if strategy.measures_each_cluster else ()


def _get_validation_limit(options: QuantizeOptions, model: TracedModel) -> int:
    """Return how many samples to score. Those of `--val`, and those for a limit that the user set, are all scored."""
    has_score_limit = options.max_loss is not None or options.filter_requirements(SCORE_QUANTITIES)
    if has_score_limit or options.needs_confidence_bound or options.val is not None:
        return sys.maxsize
    return max(
        int(get_compute_budget().scale_work(MAX_VALIDATION_MACS) / model.macs_per_sample), MIN_VALIDATION_SAMPLES
    )


def _count_weights_by_layer(context: CompressionContext) -> dict[str, int]:
    """Return the weight count of each float layer, including those that cannot be quantized."""
    structure = context.model.network.structure
    tensors_by_name: dict[str, set[str]] = {}
    for layer in (layer for layer in structure.layers if not layer.is_quantized):
        tensors_by_name.setdefault(layer.name, set()).add(layer.weight.tensor)
    return {
        name: sum(math.prod(structure.shapes[tensor]) for tensor in tensors)
        for name, tensors in tensors_by_name.items()
    }


def _get_drop_alone(layer: PrecisionDimension, history: Sequence[Trial]) -> float | None:
    """Return the drop of the smallest trial that quantized `layer`."""
    trials = [trial for trial in history if layer in trial.plan]
    return min(trials, key=lambda trial: len(trial.plan)).metric_drop if trials else None


def _require_gain(original_bytes: int, result: FinalResult) -> None:
    """Raise if `result` is neither smaller nor faster; a plan with fewer int8 layers would not be either."""
    assert result.latency
    if result.file_bytes >= original_bytes and result.latency[1].verdict != "faster":
        raise NnslimError(
            f"In int8 the file would be no smaller ({result.file_bytes:,} bytes, from {original_bytes:,}) and no "
            "faster, so it was not written. Keep the float model."
        )
