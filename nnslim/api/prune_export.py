"""Writes one candidate of a `prune` run with its recipe, and describes it."""

from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from nnslim.api.finalize import (
    MAX_BENCHMARK_REPEAT,
    MIN_BENCHMARK_REPEAT,
    FinalCheckConfig,
    FinalResult,
    Rejection,
    finalize_candidate,
    select_benchmark_repeat,
)
from nnslim.api.prune_result import LayerChange, Pruned
from nnslim.api.session import Session
from nnslim.config.compute_budget import ComputeBudget, get_compute_budget
from nnslim.config.options import DEFAULT_CONFIDENCE
from nnslim.config.requirements import TIME_QUANTITIES
from nnslim.evaluation.data_checks import find_constant_columns
from nnslim.evaluation.other_text import create_other_text_check
from nnslim.evaluation.tolerance import AccuracyTolerance
from nnslim.export.recipe import format_recipe, get_layer_settings
from nnslim.export.unused_inputs import find_unused_inputs
from nnslim.export.writer import Change, compute_size_changes, count_file_bytes
from nnslim.pruning.drop_estimate import estimate_metric_drop
from nnslim.search.problem import SearchProblem
from nnslim.transforms.base import OPERATOR_OVERHEAD_MACS, Candidate
from nnslim.transforms.layer_index import LayerIndex
from nnslim.transforms.registry import get_removed_blocks, get_rules


@dataclass(frozen=True, kw_only=True)
class PruneExporter:
    session: Session
    layer_index: LayerIndex
    problem: SearchProblem

    def export_candidate(
        self, candidate: Candidate, path: Path | None, *, is_alternative: bool = False
    ) -> Pruned | Rejection:
        """Write `candidate` to `path` if it passes the final check.

        With `is_alternative`, it always gets a recipe, and is timed only if there is a limit on its latency.
        """
        options = self.problem.options
        was_distilled = bool(candidate.step_count) or (candidate.epoch > 0 and not options.retrain)
        candidate = self.problem.tuner.builder.correct_logit_shift(candidate, was_distilled)
        config = self._create_check_config(candidate)
        if is_alternative:
            limits_latency = options.speedup or options.filter_requirements(TIME_QUANTITIES)
            config = replace(config, benchmark=config.benchmark if limits_latency else None, always_writes_recipe=True)
        else:
            context = self.session.context
            other_text_check = create_other_text_check(
                context.model, context.evaluator, original_handler=self.session.original_handler, options=options
            )
            config = replace(config, other_text_check=other_text_check)
        outcome = finalize_candidate(candidate, self.session.context, path, config)
        return outcome if isinstance(outcome, Rejection) else self._create_result(candidate, outcome)

    def _create_check_config(self, candidate: Candidate) -> FinalCheckConfig:
        options, benchmark = self.problem.options, self.problem.benchmark
        rejects_slowdown = options.searches and options.cost_objective != "bytes" and not options.int8
        repeat = select_benchmark_repeat(self.problem.count_parameters({})) if benchmark else MIN_BENCHMARK_REPEAT
        if options.speedup or options.filter_requirements(TIME_QUANTITIES):  # the measurement decides the outcome
            repeat = MAX_BENCHMARK_REPEAT
        if benchmark is None and rejects_slowdown and self._can_be_slower(candidate):
            benchmark = self.session.create_benchmark(options.batch, options.threads, allows_cpu=True)
        return FinalCheckConfig(
            constraints=self.problem.constraints,
            requirements=options.requirements,
            loss_tolerance=self._create_loss_tolerance(),
            benchmark=benchmark,
            benchmark_repeat=repeat,
            min_speedup=options.speedup,
            rejects_slowdown=rejects_slowdown,
            format_recipe=partial(self._format_recipe, candidate),
            always_writes_recipe=options.searches or options.time is not None,
            is_trained=options.trains,
        )

    def _can_be_slower(self, candidate: Candidate) -> bool:
        """Return whether the multiply-adds leave the latency in doubt. Only then is it worth seconds of timing."""
        _, macs = compute_size_changes(self.session.context.model, candidate)
        rules = [get_rules(dimension) for dimension in candidate.plan if get_rules(dimension).can_slow_down]
        slowdown = max((rule.max_slowdown_per_mac for rule in rules), default=1)
        return macs.after * slowdown + OPERATOR_OVERHEAD_MACS * sum(rule.adds_operator for rule in rules) > macs.before

    def _create_loss_tolerance(self) -> AccuracyTolerance | None:
        """A recipe stores `--max-loss` as its loosest `loss` requirement, and `confidence` applies to that."""
        options, evaluator = self.problem.options, self.session.context.evaluator
        limits = [requirement.limit for requirement in options.filter_requirements(("loss",))]
        if options.max_loss is not None or not (evaluator and limits and options.confidence):
            return None
        return AccuracyTolerance(max(limits), options.confidence, evaluator.seen_in_training)

    def _format_recipe(self, candidate: Candidate) -> str:
        options, data = self.problem.options, self.session.dataset.data
        compute_budget = get_compute_budget()
        resolved_settings = {
            "layer": get_layer_settings([*self.layer_index.entries.values()], candidate.plan),
            "features": data.columns if data else None,
            "confidence": (options.confidence or DEFAULT_CONFIDENCE) if options.needs_confidence_bound else None,
            "goal": None if options.cost_objective == "params" else options.cost_objective,
            "compute_budget": None if compute_budget == ComputeBudget() else str(compute_budget),
            "stages": [str(stage) for stage in candidate.stages],
        }
        return format_recipe(options, resolved_settings, self.problem.count_parameters({}))

    def _create_result(self, candidate: Candidate, final: FinalResult) -> Pruned:
        session, tuner, evaluation = self.session, self.problem.tuner, final.evaluation
        model, data = session.context.model, session.dataset.data
        removed_blocks = get_removed_blocks(candidate.plan)
        removed_names = {layer.name for block in removed_blocks for layer in block.layers}
        layer_changes = [
            LayerChange(layer.name, layer.kind, layer.original_setting, layer.get_width(candidate.plan))
            for layer in self.layer_index.entries.values()
            if layer.name not in removed_names and layer.get_width(candidate.plan) < layer.units
        ]
        estimated_drop = None
        if evaluation is None:
            estimated_drop = estimate_metric_drop(model, candidate.network, candidate.mask, tuner.options.seed)
        return Pruned(
            model=session.original_handler.name,
            output=final.output,
            params=final.params,
            multiply_adds=final.multiply_adds,
            file_bytes=Change(count_file_bytes(session.original_handler), final.file_bytes),
            layers=layer_changes,
            score=evaluation.score if evaluation else None,
            outputs=evaluation.outputs if evaluation else [],
            latency=final.latency,
            requirements=final.checks,
            passed=final.passed,
            epoch=candidate.epoch if tuner.epochs else None,
            removed_inputs=find_unused_inputs(model, candidate.mask, data),
            constant_columns=find_constant_columns(data) if data else [],
            repair=candidate.repair or str(tuner.builder.pruner.config),
            removed_blocks=[block.name for block in removed_blocks],
            steps=candidate.step_count if tuner.options.prunes_gradually else None,
            input_shapes=model.input_shapes,
            estimated_loss=estimated_drop,
            text_agreement=final.text_agreement,
            recipe=final.recipe,
            usage=list(final.usage_notes),
            module=final.module,
        )
