"""Drives one `prune`: runs the strategy, saves its states, and passes its candidates to the final check."""

import math
from contextlib import closing
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from nnslim.api.finalize import Rejection
from nnslim.api.pareto import ParetoExporter, estimate_pareto_seconds
from nnslim.api.prune_export import PruneExporter
from nnslim.api.prune_result import Pruned
from nnslim.api.resume import compute_run_identity
from nnslim.api.session import Session
from nnslim.benchmark.comparison import LatencyBenchmark
from nnslim.config.compute_budget import get_compute_budget
from nnslim.config.options import PruneOptions
from nnslim.config.requirements import SCORE_QUANTITIES, TIME_QUANTITIES
from nnslim.errors import Interrupt, NnslimError, UsageError
from nnslim.evaluation.setup import create_tolerance_from_options
from nnslim.evaluation.targets import has_raw_logits
from nnslim.search.candidates import CandidateArchive
from nnslim.search.checkpoint import (
    SearchCheckpoint,
    StoredState,
    get_checkpoint_directory,
    get_export_settings,
    read_stored_state,
)
from nnslim.search.constraints import Constraints
from nnslim.search.cost_model import CostModel
from nnslim.search.problem import SearchProblem
from nnslim.search.selection import SearchRequest, iterate_states, select_strategy
from nnslim.search.state import SearchState
from nnslim.search.strategy import SearchStrategy
from nnslim.transforms.layer_index import LayerIndex
from nnslim.transforms.search_space import SearchSpace
from nnslim.utils.clock import RunClock, TimeLimitError, measure_stage
from nnslim.utils.progress import log_info, report_status

# The time that is reserved for the final check, in multiples of the tracing time, and in seconds.
VERIFICATION_TRACE_MULTIPLE = 2
BENCHMARK_SECONDS = 3.0
INT8_SPEEDUP = 2  # of the result's evaluation over the original's
MAX_RESERVED_TIME_FRACTION = 1 / 3


@dataclass(frozen=True, kw_only=True)
class PruneJob:
    session: Session
    options: PruneOptions
    layer_index: LayerIndex
    search_space: SearchSpace
    path: Path | None  # None if nothing is to be written
    clock: RunClock

    def run(self) -> tuple[Pruned, Interrupt | None]:
        """Return the result, and the interrupt if one ended the search early."""
        request = self._create_request()
        stored = self._read_interrupted_run()
        state = self._create_initial_state(stored)
        self.clock.switch_stage("search")
        state = request.select_int8_layers(state)
        problem = request.create_problem(state)
        checkpoint = self._open_checkpoint(problem)
        if checkpoint and stored:
            state = checkpoint.restore_state(stored, state)
        while True:
            strategy = select_strategy(problem)
            state, interrupt = self._run_strategy(problem, strategy, state, checkpoint)
            try:
                outcome = self._export_best_candidate(problem, state)
            except KeyboardInterrupt as error:
                if interrupt:
                    raise
                interrupt = Interrupt.from_exception(error)  # the search is complete, so its result is still written
                outcome = self._export_best_candidate(problem, state)
            if not isinstance(outcome, Rejection):
                outcome = self._export_pareto_front(problem, state, outcome)
                if checkpoint and not interrupt:
                    checkpoint.delete_directory()
                return outcome, interrupt
            if interrupt:
                raise interrupt.attach_message(outcome.reason)
            if outcome.is_slowdown and not state.excludes_slow_kinds and request.has_dimensions_without_slowdown():
                untrained = "" if self.options.time is None else ", and untrained, since the time is up"
                log_info(
                    "That result ran slower than the original. "
                    f"Searching again without ranks and convolutions{untrained}."
                )
                state = state.start_next_attempt(excludes_slow_kinds=True)
                problem = request.create_problem(state)
            elif not outcome.is_slowdown and problem.benchmark and state.attempt + 1 < strategy.max_attempts:
                state = state.start_next_attempt(excludes_slow_kinds=False)
            else:
                raise NnslimError(outcome.reason)

    def _create_request(self) -> SearchRequest:
        options, evaluator = self.options, self.session.context.evaluator
        constraints = Constraints(
            tolerance=create_tolerance_from_options(evaluator, options, options.force),
            requirements=options.filter_requirements(SCORE_QUANTITIES),
        )
        if evaluator and constraints.requirements:
            evaluator.require_all_outputs_evaluated()
        return SearchRequest(
            layer_index=self.layer_index,
            search_space=self.search_space,
            options=options,
            constraints=constraints,
            benchmark=self._benchmark,
            deadline=self._compute_deadline(),
        )

    @cached_property
    def _benchmark(self) -> LatencyBenchmark | None:
        """Present if latency is the goal or a limit."""
        options = self.options
        if options.filter_requirements(TIME_QUANTITIES) or (options.searches and options.cost_objective == "latency"):
            return self.session.create_benchmark(options.batch, options.threads)
        return None

    def _compute_deadline(self) -> float:
        """Return when the search must end. An export is tried now, so that one that cannot work wastes no training."""
        session = self.session
        export_seconds = session.measure_export_seconds() if self.options.trains else 0.0
        if self.options.pareto is not None:
            export_seconds += estimate_pareto_seconds(session)
        if self.options.seconds is None:
            return math.inf
        reserved_seconds = export_seconds
        # An int8 search has written and scored the final file, unless the offset of its logits is corrected later.
        if not self.options.int8 or self.options.max_loss is None or has_raw_logits(session.context.outputs):
            reserved_seconds += VERIFICATION_TRACE_MULTIPLE * session.tracing_seconds
            reserved_seconds += session.evaluation_seconds / (INT8_SPEEDUP if self.options.int8 else 1)
        reserved_seconds += BENCHMARK_SECONDS if self._benchmark else 0
        return self.clock.deadline - min(reserved_seconds, MAX_RESERVED_TIME_FRACTION * self.options.seconds)

    @cached_property
    def _identity(self) -> str:
        return compute_run_identity(self.session, self.options)

    def _read_interrupted_run(self) -> StoredState | None:
        if not (self.options.resume and self.path):
            return None
        stored = read_stored_state(get_checkpoint_directory(self.path))
        if stored.identity != self._identity:
            raise UsageError(
                f"The interrupted run for {self.path} had another model, other data or other options. Repeat its "
                "command with --resume, or leave out --resume to start again."
            )
        return stored

    def _create_initial_state(self, stored: StoredState | None) -> SearchState:
        batch_size = self._benchmark.batch_size if self._benchmark else 1
        call_count = self.session.context.model.example_batch_size / batch_size
        return SearchState(
            cost_model=CostModel(goal=self.options.cost_objective, call_count=call_count),
            archive=CandidateArchive(keeps_pareto_front=self.options.pareto is not None),
            export_settings=get_export_settings(stored, self.layer_index.dimensions_by_name) if stored else None,
        )

    def _open_checkpoint(self, problem: SearchProblem) -> SearchCheckpoint | None:
        if self.options.time is None or self.path is None:
            return None
        directory = get_checkpoint_directory(self.path)
        return SearchCheckpoint(directory, problem, identity=self._identity, compute_budget=str(get_compute_budget()))

    def _run_strategy(
        self, problem: SearchProblem, strategy: SearchStrategy, state: SearchState, checkpoint: SearchCheckpoint | None
    ) -> tuple[SearchState, Interrupt | None]:
        """Return the concluded state, which has at least one candidate, and the interrupt if there was one."""
        stop: Interrupt | TimeLimitError | None = None
        try:
            with closing(iterate_states(problem, strategy, state)) as states:
                for state in states:
                    self._report_best_trial(state)
                    if checkpoint:
                        checkpoint.save_if_due(state)
        except KeyboardInterrupt as error:
            stop = Interrupt.from_exception(error)
            if checkpoint:
                checkpoint.save_state(state)
                stop = stop.attach_message("To continue, repeat the command with --resume and the additional --time.")
        except TimeLimitError as error:
            stop = error
        self.clock.is_abortable = False
        state = strategy.conclude(state)
        if stop and not state.archive:
            raise stop
        return state, stop if isinstance(stop, Interrupt) else None

    def _report_best_trial(self, state: SearchState) -> None:
        if (best := state.archive.best) and best.trial.worst_metric:
            report_status(f"best: {best.trial.parameter_count:,} parameters, {best.trial.metric_drop:.2f} points lost")

    def _export_best_candidate(self, problem: SearchProblem, state: SearchState) -> Pruned | Rejection:
        """Return the first archived candidate that passes the final check, which uses the deployment runtime."""
        exporter = PruneExporter(session=self.session, layer_index=self.layer_index, problem=problem)
        with measure_stage("export"):
            for entry in state.archive:
                outcome = exporter.export_candidate(entry.candidate, self.path)
                if not isinstance(outcome, Rejection) or outcome.is_slowdown:
                    break
        return outcome

    def _export_pareto_front(self, problem: SearchProblem, state: SearchState, result: Pruned) -> Pruned:
        if self.options.pareto is None:
            return result
        exporter = PruneExporter(session=self.session, layer_index=self.layer_index, problem=problem)
        return ParetoExporter(exporter=exporter, clock=self.clock).write_front(state.archive.get_pareto_front(), result)
