"""Export a module as an ONNX or .pt2 file."""

from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import torch
from torch import nn
from torch.export import ExportedProgram
from torch.fx import GraphModule
from torch.utils import _pytree as pytree

from nnslim.errors import NnslimError, summarize_error
from nnslim.formats.torch.checkpoint import ArchiveFile
from nnslim.formats.torch.dynamic_shapes import ResizableAxes, has_same_outputs
from nnslim.formats.torch.exporting import build_call_arguments, export_module
from nnslim.formats.torch.log_suppression import suppress_library_output
from nnslim.formats.torch.program import AtenProgram, NamedValues
from nnslim.formats.torch.recurrent_op import lower_recurrent_ops
from nnslim.utils.gc import defer_garbage_collection


@defer_garbage_collection()
def save_exported(
    module: nn.Module,
    path: Path,
    *,
    program: AtenProgram,
    example: NamedValues,
    resizable_axes: Sequence[ResizableAxes],
    traced: ExportedProgram | None = None,
) -> int:
    """Export `module` with the signature of `program`, and return the number of parameters that folding removed.

    `resizable_axes` are exported as dynamic if the exporter supports it, and as static otherwise. `traced` is an
    earlier export of `module` with those axes static.
    """
    if resizable_axes:
        with suppress(NnslimError):  # the exporters support fewer operators with dynamic shapes
            return _export_to_file(module, path, program=program, example=example, resizable_axes=resizable_axes)
    return _export_to_file(module, path, program=program, example=example, resizable_axes=[], traced=traced)


def _export_to_file(
    module: nn.Module,
    path: Path,
    *,
    program: AtenProgram,
    example: NamedValues,
    resizable_axes: Sequence[ResizableAxes],
    traced: ExportedProgram | None = None,
) -> int:
    dynamic_axes = [
        (example[name], axes + [axis for group in resizable_axes for axis in group.axes.get(name, [])])
        for name, axes in program.dynamic_axes.items()
    ]
    test_arguments = [arguments for group in resizable_axes for arguments in group.test_arguments]
    try:
        exported = traced or export_module(module.eval(), build_call_arguments(program, example), dynamic_axes)
        _strip_stack_traces(exported)
        with suppress_library_output():
            if not all(has_same_outputs(module, exported.module(), arguments) for arguments in test_arguments):
                raise NnslimError("The export is valid for only some input sizes, which an ONNX file cannot express.")
            if path.suffix.lower() == ".pt2":
                lower_recurrent_ops(exported)
                exported.example_inputs = pytree.tree_map_only(torch.Tensor, torch.ones_like, exported.example_inputs)
                with ArchiveFile(path) as file:
                    torch.export.save(exported, file)
                return 0
            from nnslim.formats.torch import onnx_recurrent

            onnx_program = torch.onnx.export(
                exported,
                input_names=program.inputs,
                output_names=program.outputs,
                custom_translation_table=onnx_recurrent.TRANSLATIONS,
                verbose=False,
            )
    except (OSError, NnslimError):
        raise
    except Exception as error:  # the exporters' errors share no base class
        cause = summarize_error(error.__cause__ or error)
        raise NnslimError(
            f"PyTorch cannot export this model as {path.suffix}: {cause}. Write a .pt file instead."
        ) from error
    assert onnx_program is not None
    import onnx
    import onnx_ir as ir

    from nnslim.formats.onnx.batch_norm_folding import fold_batch_norms
    from nnslim.formats.onnx.half_precision import upcast_to_float32
    from nnslim.formats.onnx.writer import clean_torch_export, save_model

    onnx_model = onnx_program.model
    for name in {name for group in resizable_axes for name in group.axes}:
        onnx_model.metadata_props[f"nnslim.shape.{name}"] = ",".join(map(str, example[name].shape[1:]))
    onnx_recurrent.fold_recurrent_weights(onnx_model)
    clean_torch_export(onnx_model)
    upcast_to_float32(onnx_model, [ir.DataType.BFLOAT16])  # ONNX Runtime has no CPU kernels for it
    opsets = [onnx.helper.make_opsetid(*entry) for entry in onnx_model.opset_imports.items()]
    onnx_model.ir_version = onnx.helper.find_min_ir_version_for(opsets, ignore_unknown=True)
    folded_count = fold_batch_norms(onnx_model)
    save_model(onnx_model, path, external_data=False)
    return folded_count


def _strip_stack_traces(exported: ExportedProgram) -> None:
    """Remove the nodes' stack traces, which contain local file paths."""
    for submodule in exported.graph_module.modules():
        if isinstance(submodule, GraphModule):
            for node in submodule.graph.nodes:
                node.meta.pop("stack_trace", None)
