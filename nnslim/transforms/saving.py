"""Saves a candidate, and evaluates it in the form in which it will be deployed."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

from nnslim.evaluation.evaluator import EvaluationResult
from nnslim.evaluation.tolerance import AccuracyTolerance
from nnslim.formats.base import ModelHandler
from nnslim.graph.masks import PruningMask
from nnslim.transforms.base import Candidate, CompressionContext, CompressionPlan
from nnslim.transforms.registry import get_export_transform


def create_unmodified_candidate(context: CompressionContext, plan: CompressionPlan | None = None) -> Candidate:
    """Return the original model as a candidate. `plan` may hold only settings that apply at export."""
    network = context.model.network
    return Candidate(plan or {}, PruningMask(network.structure, {}), network)


def save_candidate(candidate: Candidate, context: CompressionContext, path: Path) -> tuple[ModelHandler, int]:
    """Write `candidate` to `path`. Return the reloaded file and the number of parameters that folding removed."""
    transform = get_export_transform(candidate.plan)
    if transform is None:
        return context.export_format.save_and_reload(candidate.network, path)
    transform.write_model(candidate, context, path)
    return context.model.handler.open_exported(path), 0


@contextmanager
def save_temporary_model(candidate: Candidate, context: CompressionContext) -> Iterator[ModelHandler]:
    """Yield `candidate` as a file that is deleted when the block ends."""
    with TemporaryDirectory(prefix="nnslim-") as directory:
        handler, _ = save_candidate(candidate, context, context.export_format.get_output_path(directory))
        yield handler


def evaluate_candidate(
    candidate: Candidate, context: CompressionContext, tolerance: AccuracyTolerance | None = None
) -> EvaluationResult:
    """Score `candidate` on the validation set, from a temporary file if part of its plan applies at export."""
    assert context.evaluator
    if get_export_transform(candidate.plan) is None:
        return context.evaluator.evaluate_model(context.model.create_predictor(candidate.network), tolerance)
    with save_temporary_model(candidate, context) as handler:
        predictor = context.deployed_model.load_exported(handler).create_runtime_predictor()
        return context.evaluator.evaluate_model(predictor, tolerance, files=handler.files)
