"""Write a model to a temporary path, and move it to its destination only after a reload check."""

import gc
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np

from nnslim.data.predictor import Predictor
from nnslim.errors import NnslimError
from nnslim.formats.base import MIN_SPILL_BYTES, ModelHandler, find_non_finite_tensor, is_close, offload_to_disk
from nnslim.formats.export_format import ExportFormat
from nnslim.formats.loader import open_in_float32
from nnslim.graph import counters
from nnslim.model import TracedModel, trace_model
from nnslim.transforms.base import Candidate, CompressionContext
from nnslim.transforms.registry import get_export_transform, get_shape_dimensions
from nnslim.transforms.saving import create_unmodified_candidate, save_candidate, save_temporary_model
from nnslim.utils.files import stage_output

RELOAD_TOLERANCE = 0.1  # allows for half precision and integer kernels, against the float32 graph


@dataclass(frozen=True)
class Change:
    """A count for the original and for the compressed model."""

    before: int
    after: int


@dataclass(kw_only=True)
class StagedOutput:
    """A model that is saved at a temporary path and reloaded. Keep no reference to `handler` or `predictor`."""

    path: Path
    handler: ModelHandler
    predictor: Predictor
    folded_parameter_count: int  # parameters that lossless graph simplifications removed

    def release_files(self) -> None:
        """Drop the reloaded model and its memory maps. Windows cannot rename or delete a file that is mapped."""
        has_external_data = self.path.is_file() and len(self.handler.files) > 1
        del self.handler, self.predictor
        if has_external_data:
            gc.collect()  # an ONNX graph contains reference cycles


def _unmap_module_tensors(handler: Any) -> None:
    """Replace the tensors that a PyTorch `handler` maps from a safetensors file, since its module outlives the file."""
    modules = handler.original, handler.module
    tensors = [tensor for module in modules for tensor in (*module.parameters(), *module.buffers())]
    keys = [(tensor.data_ptr(), tensor.shape, tensor.stride()) for tensor in tensors]
    copies = {key: _copy_tensor(tensor.data) for key, tensor in dict(zip(keys, tensors, strict=True)).items()}
    for key, tensor in zip(keys, tensors, strict=True):
        tensor.data = copies[key]


def _copy_tensor(tensor: Any) -> Any:
    """Copy `tensor`, to an anonymous temporary file if it is large, so that a second model does not fill the RAM."""
    import torch

    if tensor.nbytes < MIN_SPILL_BYTES or not (tensor.is_cpu and tensor.is_contiguous()):
        return tensor.clone()
    raw_bytes = offload_to_disk(tensor.flatten().view(torch.uint8).numpy())  # NumPy has no bfloat16
    return torch.from_numpy(raw_bytes).view(tensor.dtype).view(tensor.shape)


class OutputRejectedError(Exception):
    """Raised inside `stage_verified_output` to discard the staged output."""


def compute_size_changes(
    model: TracedModel, candidate: Candidate, folded_parameter_count: int = 0
) -> tuple[Change, Change]:
    """Return the changes in the parameter count and in the multiply-adds per sample."""
    structure = candidate.mask.structure
    dimensions = get_shape_dimensions(candidate.plan)
    parameter_counter = counters.create_parameter_counter(structure, dimensions)
    mac_counter = counters.create_mac_counter(structure, dimensions)
    parameters = Change(
        before=parameter_counter.count_for_plan({}),
        after=parameter_counter.count_for_mask(candidate.mask, candidate.plan) - folded_parameter_count,
    )
    multiply_adds = Change(
        before=mac_counter.count_for_plan({}) // model.example_batch_size,
        after=mac_counter.count_for_mask(candidate.mask, candidate.plan) // model.example_batch_size,
    )
    return parameters, multiply_adds


def count_file_bytes(handler: ModelHandler) -> int:
    """Return the total size of the model's files."""
    return handler.count_model_bytes()


@contextmanager
def stage_verified_output(
    candidate: Candidate, context: CompressionContext, path: Path | None
) -> Iterator[StagedOutput]:
    """Save `candidate` to a temporary path, reload it and check its outputs.

    If the `with` block raises no exception, the files are renamed to `path`; if `path` is None, they are deleted.
    """
    if name := find_non_finite_tensor(candidate.network):
        raise NnslimError(f"The result has NaN or infinite values in {name}, so it was not written. Prune less.")
    with ExitStack() as stack:
        if path:
            staged_path = stack.enter_context(stage_output(path))
        else:
            staged_path = context.export_format.get_output_path(stack.enter_context(TemporaryDirectory()))
        staged = _save_and_reload(candidate, context, staged_path)
        stack.callback(staged.release_files)
        _verify_reloaded_outputs(candidate, context.model, staged.predictor)
        yield staged


def _save_and_reload(candidate: Candidate, context: CompressionContext, path: Path) -> StagedOutput:
    handler, folded_parameter_count = save_candidate(candidate, context, path)
    if any(file.suffix.lower() == ".safetensors" for file in handler.files):
        _unmap_module_tensors(handler)
    predictor = context.deployed_model.load_exported(handler).create_runtime_predictor()
    return StagedOutput(path=path, handler=handler, predictor=predictor, folded_parameter_count=folded_parameter_count)


def _verify_reloaded_outputs(candidate: Candidate, model: TracedModel, reloaded: Predictor) -> None:
    """Raise if `reloaded` differs from the in-memory `candidate`. An int8 model only has to give finite outputs."""
    samples = model.batching.shorten_sequences(model.example.take_first(3))
    if get_export_transform(candidate.plan):
        if not all(np.isfinite(output).all() for output in reloaded(samples).values() if output.dtype.kind == "f"):
            raise NnslimError("In int8 the model gives NaN or infinite outputs, so it was not written. Pass --data.")
        return

    def has_same_outputs(graph_predictor: Predictor, runtime_predictor: Predictor) -> bool:
        expected = graph_predictor(samples)
        actual = runtime_predictor(samples)
        return all(name in actual and is_close(expected[name], actual[name], RELOAD_TOLERANCE) for name in expected)

    if has_same_outputs(model.create_reference_predictor(candidate.network), reloaded):
        return
    # If the original differs as much in its runtime (signed int8 does on some processors), pruning is not the cause.
    if has_same_outputs(model.create_reference_predictor(model.network), model.create_runtime_predictor()):
        raise NnslimError(
            "Reloaded from disk, the result gave other outputs, so it was not written. Prune other layers."
        )


def export_original_if_needed(context: CompressionContext, exit_stack: ExitStack) -> ModelHandler:
    """Return the original in the runtime of the result. `exit_stack` deletes any temporary export."""
    if not context.export_format.changes_runtime:
        return context.model.handler
    return exit_stack.enter_context(save_temporary_model(create_unmodified_candidate(context), context))


def convert_to_export_format(
    model: TracedModel, export_format: ExportFormat, exit_stack: ExitStack
) -> tuple[TracedModel, ExportFormat]:
    """Export and retrace `model`, for transforms that only `export_format` supports. int8 starts from float32."""
    handler = export_original_if_needed(CompressionContext(model=model, export_format=export_format), exit_stack)
    if export_format.int8:
        handler = open_in_float32(handler, Path(exit_stack.enter_context(TemporaryDirectory(prefix="nnslim-"))))
    if handler is model.handler:
        return model, export_format
    return trace_model(model.wrap_exported(handler), model.example), replace(export_format, handler=handler)
