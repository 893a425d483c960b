"""Compare every output of a model with the original's, on the same validation samples."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path

import numpy as np

from nnslim.config.requirements import Measurements
from nnslim.data.predictor import Predictor, concatenate_padded
from nnslim.data.samples import SampleSet
from nnslim.errors import NnslimError, UsageError
from nnslim.evaluation.custom import CustomMetric
from nnslim.evaluation.measurements import collect_measurements, create_output_score, create_score
from nnslim.evaluation.output import OutputEvaluator, OutputScore, Score
from nnslim.evaluation.streaming import Rollout
from nnslim.evaluation.subgroups import SubgroupEvaluator, create_subgroup_evaluator
from nnslim.evaluation.tolerance import AccuracyTolerance
from nnslim.tasks.detection import DetectionTask
from nnslim.tasks.metrics import Metric
from nnslim.utils import distributed
from nnslim.utils.files import compute_content_digest
from nnslim.utils.progress import log_info

MIN_BLOCK_COUNT = 6  # of dependent samples, for a confidence bound
MAX_CACHED_MODEL_COUNT = 4
MAX_CACHED_ITEM_BYTES = 64 << 20  # of one model
DIVERGED_VALUE = 1e15  # replaces the non-finite outputs of a stream


@dataclass(frozen=True)
class EvaluationResult:
    """The comparison of one model with the original."""

    score: Score  # of the primary output, which the labels belong to
    outputs: list[OutputScore]
    measurements: Measurements  # for `--require`; each is the worst value over the outputs
    divergence: float  # a continuous distance from the original
    drop_upper_bound: float  # the largest drop of any metric; includes the confidence margin if a tolerance is set
    worst_metric: str  # the metric and output that determine `drop_upper_bound`
    required_sample_count: int | None = None  # the validation size at which that bound would meet the tolerance

    @property
    def max_drop(self) -> float:
        """The largest measured drop of any output."""
        return max(output.loss for output in self.outputs)


@dataclass(frozen=True)
class Evaluator:
    """Scores models against the labels or the original's outputs."""

    samples: SampleSet | None  # None if a custom metric supplies its own data
    outputs: Sequence[OutputEvaluator]  # the primary output first
    custom_metric: CustomMetric | None = None  # replaces the metrics of the primary output
    seen_in_training: bool = False  # whether the original was probably trained on `samples`
    unevaluated_outputs: Sequence[str] = ()  # outputs that cannot be scored because there are no samples
    original: Predictor | None = None
    calibration_samples: SampleSet | None = None
    checks_subgroups: bool = False  # whether a tolerance also limits the drop on rare subgroups of the samples
    required_metrics: Sequence[Metric] = ()  # further metrics of the primary output that `--require` names
    rollout: Rollout | None = None  # present for a streaming model
    rollout_outputs: Sequence[OutputEvaluator] = ()
    part_indices: np.ndarray | None = None  # for early stopping, the part in which each sample is scored
    # By name, the layers whose change the samples would not show, each with the reason.
    unscored_layers: Mapping[str, str] = field(default_factory=dict)

    @property
    def metric_name(self) -> str:
        return self.custom_metric.name if self.custom_metric else self.outputs[0].bootstraps[0].metric.name

    @property
    def original_score(self) -> float:
        return self.custom_metric.before if self.custom_metric else self.outputs[0].bootstraps[0].before

    @property
    def output_names(self) -> list[str]:
        """The outputs that scoring reads, the primary one first."""
        names = (name for output in self.outputs for name in (output.name, *output.task.get_output_names(output.name)))
        return list(dict.fromkeys(names))

    @property
    def checked_outputs(self) -> list[OutputEvaluator]:
        """The outputs whose built-in metrics the tolerance applies to."""
        return [
            output
            for output in self.outputs
            if not (self.custom_metric and output.name == self.custom_metric.output_name)
        ]

    def require_all_outputs_evaluated(self) -> None:
        """Raise `UsageError` if an output has neither samples nor a custom metric."""
        if self.unevaluated_outputs:
            raise UsageError(
                f'The custom metric covers one output, so nothing would check "{self.unevaluated_outputs[0]}". '
                "Pass --data, or name it in --ignore-output."
            )

    def create_tolerance(self, max_drop: float, confidence: float) -> AccuracyTolerance:
        """Return the tolerance for `max_drop` percentage points at `confidence`.

        Raises if a constant predictor is within `max_drop`, or if the validation set cannot bound the drop.
        """
        self.require_all_outputs_evaluated()
        outputs = self.checked_outputs
        _log_ambiguous_tasks(outputs)
        if outputs and not self.custom_metric:
            constant_drop = max(output.bootstraps[0].compute_constant_drop() for output in outputs)
            if constant_drop <= max_drop:
                raise UsageError(
                    f"A constant prediction loses only {constant_drop:.2f} points of {self.metric_name}, so --max-loss "
                    f"{max_drop:g} would allow a useless model. Pass a smaller --max-loss or another --metric."
                )
        if outputs and confidence > 0.5:
            _require_enough_blocks(outputs[0])
        for output in outputs:
            if not output.is_derived:
                _require_enough_samples(output, max_drop, confidence)
        return AccuracyTolerance(max_drop, confidence, self.seen_in_training)

    def evaluate_model(
        self,
        model: Predictor,
        tolerance: AccuracyTolerance | None = None,
        detailed: bool = False,
        *,
        files: Sequence[Path] = (),
    ) -> EvaluationResult:
        """Compare `model` with the original. In a distributed job, every process gets the result of rank 0.

        `detailed` adds the confidence interval and the expensive statistics of the primary output. Without it, an
        expensive model that clearly exceeds `tolerance` on a part of the samples gets the figures of that part.
        If `model` was loaded from `files` with the same contents as a recently scored one, it does not run again.
        """
        digest = compute_content_digest(files) if files else None
        if digest in self._item_cache:
            scored, all_items = self, self._item_cache[digest]
        else:
            scored, all_items = self._collect_until_failure(model, None if detailed else tolerance)
        if digest and scored is self and sum(items.nbytes for items in all_items) <= MAX_CACHED_ITEM_BYTES:
            self._item_cache[digest] = all_items
            if len(self._item_cache) > MAX_CACHED_MODEL_COUNT:
                del self._item_cache[next(iter(self._item_cache))]
        return distributed.broadcast_from_rank_zero(scored._compute_result(model, all_items, tolerance, detailed))

    @cached_property
    def _item_cache(self) -> dict[str | None, list[np.ndarray]]:
        """The items of each output, by the digest of the model's files."""
        return {}

    def _collect_until_failure(
        self, model: Predictor, tolerance: AccuracyTolerance | None
    ) -> tuple["Evaluator", list[np.ndarray]]:
        """Return the evaluator of the samples that were scored, and the items of `model` on them."""
        if self.part_indices is None or tolerance is None:
            return self, self._collect_items(model)
        items_by_part = []
        for part_index, (part, scored) in enumerate(self._parts):
            items_by_part.append(part._collect_items(model))
            all_items = []
            for output, part_items in zip(self.outputs, zip(*items_by_part, strict=True), strict=True):
                item_parts = self.part_indices[output.sample_indices]
                order = np.argsort(item_parts[item_parts <= part_index], kind="stable")
                all_items.append(np.concatenate(part_items)[np.argsort(order)])
            if scored is not self and scored._is_clear_failure(all_items, tolerance):
                break
        return scored, all_items

    @cached_property
    def _parts(self) -> list[tuple["Evaluator", "Evaluator"]]:
        """For each part, its own evaluator and that of all parts up to it."""
        indices = self.part_indices
        assert indices is not None
        last_index = int(indices.max())
        return [
            (
                self.select_samples(indices == index),
                self.select_samples(indices <= index) if index < last_index else self,
            )
            for index in range(last_index + 1)
        ]

    def select_samples(self, mask: np.ndarray) -> "Evaluator":
        """Return an evaluator of the samples where `mask` is true, without subgroups, streams or a custom metric."""
        assert self.samples is not None
        outputs = [output.select_samples(mask) for output in self.outputs]
        return Evaluator(
            self.samples.select_indices(np.flatnonzero(mask)),
            outputs,
            None,
            self.seen_in_training,
            required_metrics=self.required_metrics,
        )

    def _is_clear_failure(self, all_items: Sequence[np.ndarray], tolerance: AccuracyTolerance) -> bool:
        return any(
            tolerance.is_clearly_exceeded(bootstrap.measure_drop(items))
            for output, items in zip(self.outputs, all_items, strict=True)
            for bootstrap in output.bootstraps
            if not output.is_derived
        )

    @property
    def flag_samples(self) -> Sequence[SampleSet]:
        """Samples that set the flags which the original uses and the data never sets. Calibration needs them too."""
        return self._subgroups.flag_samples if self._subgroups else ()

    @cached_property
    def _subgroups(self) -> SubgroupEvaluator | None:
        if not (self.checks_subgroups and self.original and self.samples):
            return None
        outputs = [output for output in self.checked_outputs if output.is_reported]
        return create_subgroup_evaluator(self.original, outputs, self.samples, self.calibration_samples)

    def _compute_result(
        self, model: Predictor, all_items: Sequence[np.ndarray], tolerance: AccuracyTolerance | None, detailed: bool
    ) -> EvaluationResult:
        scores: list[Score] = []  # under the likeliest task of each output
        alternative_scores: list[Score] = []
        output_scores: dict[str, OutputScore] = {}
        upper_bounds: dict[str, float] = {}
        required_counts: dict[str, int | None] = {}
        divergence = 0.0
        outputs = [*self.outputs, *self.rollout_outputs]
        for index, (output, items) in enumerate(zip(outputs, [*all_items, *self._run_rollout(model)], strict=True)):
            is_rollout = index >= len(self.outputs)
            suffix = " with its state fed back" if is_rollout else ""
            is_replaced = bool(self.custom_metric and output.name == self.custom_metric.output_name)
            drops = [bootstrap.measure_drop(items) for bootstrap in output.bootstraps]
            if not output.is_derived:
                divergence += output.task.compute_divergence(output.reference, items)
            for drop in [] if is_replaced else drops:
                name = f'{drop.bootstrap.metric.name} of "{output.name}"{suffix}'
                if tolerance and not output.is_derived:
                    bound = tolerance.compute_drop_upper_bound(drop)
                else:
                    bound = drop.worst_column_points / drop.bootstrap.tolerance_multiplier
                if bound >= upper_bounds.setdefault(name, bound) and tolerance:
                    required_counts[name] = tolerance.estimate_required_samples(drop, bound, output.sample_count)
                upper_bounds[name] = max(bound, upper_bounds[name])
            score = create_score(output, items, drops[0], detailed=detailed and not index and not is_replaced)
            (scores if output.is_reported and not is_rollout else alternative_scores).append(score)
            name = output.name + suffix
            if name not in output_scores or drops[0].worst_column_points > output_scores[name].loss:
                output_scores[name] = create_output_score(name, output.task.name, score, drops[0].worst_column_points)
        if self.custom_metric:
            custom = self.custom_metric.evaluate_model(model)
            upper_bounds[custom.metric] = custom.loss
            if scores:
                scores[0] = replace(
                    scores[0], metric=custom.metric, before=custom.before, after=custom.after, loss=custom.loss
                )
            else:
                scores.append(custom)
                divergence = custom.loss
            task_name = self.outputs[0].task.name if self.outputs else "custom"
            output_name = self.custom_metric.output_name
            output_scores[output_name] = create_output_score(output_name, task_name, custom, drop=custom.loss)
        if tolerance and tolerance.allows_drop(max(upper_bounds.values())) and self._subgroups:
            name, subgroup_drop = self._subgroups.find_worst_drop(model)
            if not tolerance.allows_drop(subgroup_drop):
                upper_bounds[name] = subgroup_drop
        worst_metric = max(upper_bounds, key=lambda name: upper_bounds[name])
        measurements = collect_measurements(scores, alternative_scores, list(output_scores.values()))
        return EvaluationResult(
            score=scores[0],
            outputs=list(output_scores.values()),
            measurements={**self._compute_required_metrics(all_items), **measurements},
            divergence=divergence,
            drop_upper_bound=upper_bounds[worst_metric],
            worst_metric=worst_metric,
            required_sample_count=required_counts.get(worst_metric),
        )

    def _compute_required_metrics(self, all_items: Sequence[np.ndarray]) -> dict[str, float]:
        return {
            metric.name: metric.compute_value(self.outputs[0].task, all_items[0], self.outputs[0].bootstraps[0].target)
            for metric in self.required_metrics
        }

    def _collect_items(self, model: Predictor) -> list[np.ndarray]:
        """Run `model` on `samples`, and return the items of each of `outputs`."""
        if self.samples is None:
            return []
        batches = model.select_outputs(*self.output_names).predict_batches(self.samples)
        return [
            output.conform_items(items, strict=output is self.outputs[0])
            for output, items in zip(self.outputs, _extract_items(model, batches, self.outputs), strict=True)
        ]

    def _run_rollout(self, model: Predictor) -> list[np.ndarray]:
        """Return the items of each of `rollout_outputs`. A stream that diverges counts as a very large drop."""
        if self.rollout is None:
            return []
        with np.errstate(all="ignore"):
            all_items = _extract_items(model, self.rollout.predict_batches(model), self.rollout_outputs)
        for index, (output, items) in enumerate(zip(self.rollout_outputs, all_items, strict=True)):
            if items.dtype.kind == "f":
                items = np.nan_to_num(items, nan=DIVERGED_VALUE).clip(-DIVERGED_VALUE, DIVERGED_VALUE)
            all_items[index] = output.conform_items(items, strict=False)
        return all_items

    def match_outputs(self, model: Predictor, original: Predictor) -> Predictor:
        """Return `model` with the output names of `original`, matching outputs by name or else by position."""
        names = self.output_names
        if not names and self.custom_metric:
            names = [self.custom_metric.output_name]
        if set(names) <= model.output_specs.keys():
            return model
        output_specs = dict(zip(original.output_specs, model.output_specs.values(), strict=False))
        if missing := [name for name in names if name not in output_specs]:
            raise UsageError(f'A model has nothing to compare with the output "{missing[0]}". Use --ignore-output.')
        return replace(model, output_specs=output_specs)


def _extract_items(
    model: Predictor, batches: Iterable[tuple[dict[str, np.ndarray], SampleSet]], outputs: Sequence[OutputEvaluator]
) -> list[np.ndarray]:
    """Return the items of each of `outputs` in `batches`, which are predictions of `model`."""
    items_by_output: list[list[np.ndarray]] = [[] for _ in outputs]
    for values, batch in batches:
        for output, items in zip(outputs, items_by_output, strict=True):
            predict = model.select_outputs(output.name).predict_first_output
            items.append(output.task.collect_batch_items(values, output.name, batch, predict))
    return [concatenate_padded(items) for items in items_by_output]


def _log_ambiguous_tasks(outputs: Sequence[OutputEvaluator]) -> None:
    for name in dict.fromkeys(output.name for output in outputs if not output.is_reported):
        if any(output.name == name and isinstance(output.task, DetectionTask) for output in outputs):
            continue
        task_names = list(dict.fromkeys(output.task.name for output in outputs if output.name == name))
        description = " and as ".join(task_names) if len(task_names) > 1 else "a pooled vector and per position"
        log_info(f'The task of "{name}" is ambiguous without labels, so it is checked as {description}.')


def _require_enough_blocks(output: OutputEvaluator) -> None:
    bootstrap = output.bootstraps[0]
    if bootstrap.has_blocks and bootstrap.cluster_count < MIN_BLOCK_COUNT:
        raise NnslimError(
            f"Consecutive samples are correlated, so the {output.sample_count:,} validation samples hold only about "
            f"{bootstrap.cluster_count} independent blocks, too few to bound the drop. Pass a longer series, or use "
            "the measured drop with --confidence 0.5."
        )


def _require_enough_samples(output: OutputEvaluator, max_drop: float, confidence: float) -> None:
    bootstrap = output.bootstraps[0]
    min_bound = bootstrap.compute_min_bound(confidence)
    if min_bound > max_drop:
        if max_drop:
            estimate = f"about {math.ceil(1.5 * output.sample_count * min_bound / max_drop):,} such samples would"
        else:
            estimate = "no sample count can"
        raise NnslimError(
            f"The {output.sample_count:,} validation samples hold too few distinct cases to bound the drop in "
            f'{bootstrap.metric.name} of "{output.name}" to {max_drop:g} points; {estimate}. Pass more as --val, allow '
            f"{math.ceil(15 * min_bound) / 10:g} points, or use the measured drop with --confidence 0.5."
        )
