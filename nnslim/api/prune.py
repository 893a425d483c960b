"""`prune`: set up the session, run the search, and write its best candidate."""

import sys
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from nnslim.api.keywords import public_api
from nnslim.api.prune_result import Pruned, StageSeconds
from nnslim.api.session import SessionConfig, open_session
from nnslim.config.compute_budget import ComputeBudget, get_compute_budget, use_compute_budget
from nnslim.config.options import PruneOptions
from nnslim.config.requirements import SCORE_QUANTITIES
from nnslim.errors import UsageError
from nnslim.export.destination import resolve_destination
from nnslim.export.pareto_directory import validate_pareto_directory
from nnslim.formats.export_format import ExportFormat
from nnslim.model import LoadedModel, TracedModel, load_model
from nnslim.transforms.layer_index import LayerIndex
from nnslim.transforms.search_space import build_search_space
from nnslim.utils import distributed
from nnslim.utils.clock import start_clock

# Limits on the multiply-adds of one evaluation, where no limit depends on its result.
MAX_EVALUATION_MACS = 2e12
EVALUATION_MACS_PER_SECOND = 5e8  # for each second of `--time`
MIN_VALIDATION_SAMPLES = 8
MIN_DENSE_VALIDATION_SAMPLES = 4  # where each sample has hundreds of predictions


@public_api(PruneOptions)
def prune(model: Any, options: PruneOptions) -> Pruned:
    """Make a model smaller and write the result next to it, or to `output`. docs/commands.md has the options."""
    if distributed.get_world_size() > 1 and (options.cost_objective == "latency" or options.time is not None):
        raise UsageError("Other processes would disturb a run that goes by the clock. Run it in one process.")
    with start_clock(options.seconds) as clock:
        with clock.exclude_time():
            loaded = load_model(model, options)
            path, export_format = _resolve_output(loaded, options)
            validate_pareto_directory(loaded.handler, options, path)
            compute_budget = _select_compute_budget(loaded, options, path)
        with (
            use_compute_budget(compute_budget),
            open_session(loaded, options, _create_session_config(options, export_format)) as session,
        ):
            if session.context.evaluator is None and (requirements := options.filter_requirements(SCORE_QUANTITIES)):
                raise UsageError(f"--require {requirements[0]} needs data to measure it on. Pass --data.")
            layer_index = LayerIndex(session.context)
            search_space = build_search_space(layer_index, options)
            with clock.exclude_time():  # torch is slow to import, so every check of the options comes first
                from nnslim.api.prune_job import PruneJob

            job = PruneJob(
                session=session,
                options=options,
                layer_index=layer_index,
                search_space=search_space,
                path=None if distributed.get_rank() else path,
                clock=clock,
            )
            result, interrupt = job.run()
        clock.switch_stage("setup")
        result = replace(result, seconds=StageSeconds(**clock.stage_seconds))
    if interrupt:
        raise interrupt.attach_result(result)
    return result


def _resolve_output(loaded: LoadedModel, options: PruneOptions) -> tuple[Path | None, ExportFormat]:
    output = options.output
    if options.resume and output is None:
        if not loaded.handler.files:
            raise UsageError("An in-memory module has no default output path. Pass the output of the interrupted run.")
        from nnslim.api.resume import find_interrupted_output

        output = find_interrupted_output(loaded.handler)
    return resolve_destination(loaded.handler, output, options, int8=options.int8, replaces_trained=options.resume)


def _select_compute_budget(loaded: LoadedModel, options: PruneOptions, path: Path | None) -> ComputeBudget:
    """A resumed run and a replay keep their first budget. A recipe that stores none had the reference budget."""
    if options.resume and path:
        from nnslim.search.checkpoint import get_checkpoint_directory, read_stored_state

        return ComputeBudget.parse(read_stored_state(get_checkpoint_directory(path)).compute_budget)
    if options.compute_budget and options.time is None:
        return ComputeBudget.parse(options.compute_budget)
    return ComputeBudget() if options.replayed_stages else ComputeBudget.from_device(loaded.device, options.seconds)


def _create_session_config(options: PruneOptions, export_format: ExportFormat) -> SessionConfig:
    times_trials = options.cost_objective == "latency" and bool(options.goal or not options.layer)
    has_score_limit = (
        options.needs_confidence_bound or options.limits_metric_drop or options.filter_requirements(SCORE_QUANTITIES)
    )
    return SessionConfig(
        export_format=export_format,
        exports_first=options.int8 or times_trials,
        require_unseen=options.needs_confidence_bound,
        get_validation_limit=None if has_score_limit else partial(_get_validation_limit, options),
        goal=options.cost_objective,
    )


def _get_validation_limit(options: PruneOptions, model: TracedModel) -> int:
    """Return how many samples to score where the score is only reported. Only `--time` limits those of `--val`."""
    budget = get_compute_budget()
    max_macs = [budget.scale_speed(EVALUATION_MACS_PER_SECOND) * options.seconds] if options.seconds else []
    if options.val is None:
        max_macs.append(budget.scale_work(MAX_EVALUATION_MACS))
    is_timed_and_dense = options.seconds and model.has_dense_predictions
    min_count = MIN_DENSE_VALIDATION_SAMPLES if is_timed_and_dense else MIN_VALIDATION_SAMPLES
    return max(min_count, int(min(max_macs) / model.macs_per_sample)) if max_macs else sys.maxsize
