"""`--pareto`: writes the candidates that no other dominates, and a report that compares them with two baselines."""

import math
import shutil
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from nnslim.api.finalize import Rejection
from nnslim.api.prune_export import PruneExporter
from nnslim.api.prune_result import Pruned
from nnslim.api.session import Session
from nnslim.benchmark.protocol import RUN_SECONDS
from nnslim.errors import Interrupt, NnslimError, UsageError
from nnslim.export.pareto_directory import stage_pareto_directory
from nnslim.export.writer import count_file_bytes
from nnslim.formats.base import ModelHandler
from nnslim.formats.export_format import ONNX_SUFFIX, ExportFormat, get_output_anchor
from nnslim.model import trace_model
from nnslim.reports.pareto_points import ParetoFront, ParetoPoint
from nnslim.search.candidates import ArchiveEntry
from nnslim.search.mixed_precision import find_int8_layers
from nnslim.transforms.base import Candidate
from nnslim.transforms.registry import get_removed_blocks
from nnslim.transforms.saving import create_unmodified_candidate, save_temporary_model
from nnslim.utils.clock import RunClock, get_time, measure_stage
from nnslim.utils.progress import log_info, report_stage

TIMING_RUNS = 3  # the fewest whose median ignores one disturbed run
EXPECTED_CANDIDATE_COUNT = 6  # for the time that is reserved before the search
PLOTTING_SECONDS = 0.5
MAX_OVERRUN_FRACTION = 0.05  # of `--time`; a trained candidate is worth a short delay
COST_FIELDS = {"params": "params", "bytes": "file_bytes", "latency": "latency_ms"}  # of `ParetoPoint`, by goal


def estimate_pareto_seconds(session: Session) -> float:
    """Return the seconds to reserve for `ParetoExporter.write_front`. Raises if no metric can be measured."""
    if session.context.evaluator is None:
        raise UsageError("--pareto compares models by their metric, which needs samples. Pass --data.")
    return (EXPECTED_CANDIDATE_COUNT + 2) * _estimate_model_seconds(session) + PLOTTING_SECONDS


def _estimate_model_seconds(session: Session) -> float:
    """Return the time to export, score and benchmark one model of the original's size."""
    return session.tracing_seconds + session.evaluation_seconds + TIMING_RUNS * RUN_SECONDS


@dataclass(frozen=True, kw_only=True)
class ParetoExporter:
    exporter: PruneExporter
    clock: RunClock

    @property
    def _session(self) -> Session:
        return self.exporter.session

    def write_front(self, entries: Sequence[ArchiveEntry], result: Pruned) -> Pruned:
        """Write `entries`, which ascend in cost, and return `result` with its `candidates` and `report`."""
        if not (entries and result.passed):
            return result
        try:
            with measure_stage("export"):
                return self._write_directory(entries, result)
        except KeyboardInterrupt as error:  # `result` has been written already
            interrupt = Interrupt.from_exception(error).attach_message("The --pareto candidates were not.")
            raise interrupt.attach_result(result) from None

    def _write_directory(self, entries: Sequence[ArchiveEntry], result: Pruned) -> Pruned:
        with self.clock.exclude_time():
            from nnslim.reports import markup, pareto_report

        options = self.exporter.problem.options
        with stage_pareto_directory(options) as (directory, staging_directory):
            work_directory = staging_directory / ".work"  # holds one subdirectory for each candidate
            work_directory.mkdir()
            front = self._measure_front(entries, work_directory, result)
            kept_points = select_non_dominated(front.candidates, COST_FIELDS[options.cost_objective])
            for point in kept_points:
                for path in list((work_directory / point.name).iterdir()):
                    path.rename(staging_directory / path.name)
            shutil.rmtree(work_directory)
            front = replace(front, candidates=[_relocate_point(point, directory) for point in kept_points])
            for name, content in pareto_report.render_report(front).items():
                (staging_directory / name).write_bytes(content)
        return replace(result, candidates=list(front.candidates), report=str(directory / markup.REPORT_FILE_NAME))

    def _measure_front(self, entries: Sequence[ArchiveEntry], work_directory: Path, result: Pruned) -> ParetoFront:
        """Export the candidates and the baselines, and time them all in the same benchmark."""
        session, options = self._session, self.exporter.problem.options
        assert result.score
        with ExitStack() as temporary_files:
            handlers = [session.exported_original]
            points = [self._describe_baseline("original", handlers[0], result.params.before)]
            int8_note = "Plain int8 is the unpruned model with every layer in int8; it is not written."
            try:
                int8_handler = self._save_plain_int8(temporary_files)
                points.append(self._describe_baseline("plain int8", int8_handler, result.params.before))
                handlers.append(int8_handler)
            except NnslimError as error:
                int8_note = f"Plain int8 is not shown. {error}"
            baseline_count = len(points)
            points += self._export_candidates(entries, work_directory)
            handlers += [
                session.context.model.handler.open_exported(Path(point.output)) for point in points if point.output
            ]
            latencies = session.create_benchmark(options.batch, options.threads).measure_latencies(
                handlers, TIMING_RUNS
            )
        first = latencies[0]
        points = [
            replace(point, latency_ms=latency.median_ms, speedup=first.median_ms / latency.median_ms)
            for point, latency in zip(points, latencies, strict=True)
        ]
        return ParetoFront(
            model=result.model,
            metric=result.score.metric,
            sample_count=result.score.rows,
            timing_conditions=f"batch {first.batch}, {first.provider}, thread count {first.threads}",
            original=points[0],
            int8=points[1] if baseline_count > 1 else None,
            int8_note=int8_note,
            candidates=points[baseline_count:],
        )

    def _save_plain_int8(self, temporary_files: ExitStack) -> ModelHandler:
        """Return the original with every layer in int8. Raises `NnslimError` if there is no such model."""
        context = self._session.context
        if context.export_format.suffix != ONNX_SUFFIX:
            raise NnslimError("It runs in ONNX Runtime; to compare with it, give -o a name that ends in .onnx.")
        model = context.model
        if context.export_format.changes_runtime:
            model = trace_model(model.wrap_exported(self._session.exported_original), model.example)
        context = replace(context, model=model, export_format=ExportFormat(model.handler, ONNX_SUFFIX, int8=True))
        layers = find_int8_layers(context)
        if not layers:
            raise NnslimError("The model has no float32 layer to quantize.")
        candidate = create_unmodified_candidate(context, {layer: layer.min_width for layer in layers})
        return temporary_files.enter_context(save_temporary_model(candidate, context))

    def _describe_baseline(self, name: str, handler: ModelHandler, parameter_count: int) -> ParetoPoint:
        context = self._session.context
        assert context.evaluator
        model = context.deployed_model
        reloaded = model if handler is model.handler else model.load_exported(handler)
        evaluation = context.evaluator.evaluate_model(reloaded.create_runtime_predictor())
        return ParetoPoint(
            name=name,
            params=parameter_count,
            file_bytes=count_file_bytes(handler),
            score=evaluation.score.after,
            loss=evaluation.max_drop,
            recalls=evaluation.score.recall or {},
        )

    def _export_candidates(self, entries: Sequence[ArchiveEntry], work_directory: Path) -> list[ParetoPoint]:
        """Export the cheapest entry, and of the others as many as the time allows, evenly spaced."""
        points: list[ParetoPoint] = []
        pending = list(entries)
        skipped_count = 0
        while pending:
            entry = pending.pop(0)
            name = _format_short_count(entry.trial.parameter_count)
            if same_size_count := len(list(work_directory.glob(name))) + len(list(work_directory.glob(f"{name}-*"))):
                name = f"{name}-{same_size_count + 1}"
            start_time = get_time()
            with report_stage("Writing the candidates"):
                point = self._export_candidate(entry.candidate, work_directory / name)
            points += [point] if point else []
            kept_count = min(len(pending), self._count_affordable_models(get_time() - start_time, len(points)))
            skipped_count += len(pending) - kept_count
            indices = np.linspace(len(pending) - 1, 0, kept_count).round().astype(int)
            pending = [pending[index] for index in sorted(indices)]
        if skipped_count:
            log_info(f"--time ended before {skipped_count} of the {len(entries)} candidates could be written.")
        return points

    def _count_affordable_models(self, export_seconds: float, exported_count: int) -> int:
        """Return how many more models can be exported and timed, after those that still have to be timed."""
        if self.clock.limit_seconds is None:
            return np.iinfo(int).max
        timing_seconds = TIMING_RUNS * RUN_SECONDS
        remaining_seconds = self.clock.remaining_seconds + MAX_OVERRUN_FRACTION * self.clock.limit_seconds
        remaining_seconds -= (exported_count + 2) * timing_seconds + PLOTTING_SECONDS
        return max(0, math.floor(remaining_seconds / (export_seconds + timing_seconds)))

    def _export_candidate(self, candidate: Candidate, directory: Path) -> ParetoPoint | None:
        """Write `candidate` and its recipe into the new `directory`. Return None if it fails the final check."""
        session = self._session
        directory.mkdir()
        _, stem = get_output_anchor(session.original_handler)
        path = session.context.export_format.get_output_path(directory, f"{stem}-{directory.name}")
        outcome = self.exporter.export_candidate(candidate, path, is_alternative=True)
        if isinstance(outcome, Rejection) or not outcome.passed:
            return None
        assert outcome.score
        blocks = get_removed_blocks(candidate.plan)
        return ParetoPoint(
            name=directory.name,
            output=outcome.output,
            recipe=outcome.recipe,
            params=outcome.params.after,
            file_bytes=outcome.file_bytes.after,
            score=outcome.score.after,
            loss=max(output.loss for output in outcome.outputs),
            recalls=outcome.score.recall or {},
            layer_settings={layer.name: (layer.before, layer.after) for layer in outcome.layers},
            removed_blocks={block.name: [layer.name for layer in block.layers] for block in blocks},
        )


def select_non_dominated(points: Sequence[ParetoPoint], cost_field: str) -> list[ParetoPoint]:
    """Return the points that no other matches or beats in both `cost_field` and `loss`, in ascending order of cost."""
    front: list[ParetoPoint] = []
    for point in sorted(points, key=lambda point: (getattr(point, cost_field), point.loss)):
        if not front or point.loss < front[-1].loss:
            front.append(point)
    return front


def _relocate_point(point: ParetoPoint, directory: Path) -> ParetoPoint:
    assert point.output and point.recipe
    return replace(
        point, output=str(directory / Path(point.output).name), recipe=str(directory / Path(point.recipe).name)
    )


def _format_short_count(count: int) -> str:
    """Return `count` in full below 1,000, and otherwise to two significant digits, such as 1.2k or 34M."""
    if count < 1000:
        return str(count)
    rounded = float(f"{count:.2g}")
    suffix, scale = next(unit for unit in (("B", 1e9), ("M", 1e6), ("k", 1e3)) if rounded >= unit[1])
    return f"{rounded / scale:g}{suffix}"
