"""Convert a model to a later opset."""

import onnx
import onnx_ir as ir

from nnslim.errors import NnslimError, summarize_error
from nnslim.formats.onnx.reader import deserialize_model

MIN_IR_VERSION = 7  # the IR version released with opset 13


def upgrade_opset(model: ir.Model, opset: int) -> ir.Model:
    """Return `model` if its opset is at least `opset`, and otherwise a converted copy."""
    if (current_opset := model.opset_imports.get("", opset)) >= opset:
        return model
    try:
        proto = onnx.version_converter.convert_version(ir.to_proto(model), opset)
    except (RuntimeError, onnx.version_converter.ConvertError, onnx.shape_inference.InferenceError) as error:
        raise NnslimError(
            f"int8 needs opset {opset}, and onnx cannot convert this model from opset {current_opset} "
            f"({summarize_error(error, 120)}). Export it again at opset {opset} or later."
        ) from error
    upgraded = deserialize_model(proto)
    upgraded.ir_version = max(upgraded.ir_version, MIN_IR_VERSION)
    if model.ir_version < 4:  # these versions list every initializer as an input
        for value in [value for value in upgraded.graph.inputs if value.is_initializer()]:
            upgraded.graph.inputs.remove(value)
    for original_output, upgraded_output in zip(model.graph.outputs, upgraded.graph.outputs, strict=True):
        upgraded_output.type = original_output.type
        upgraded_output.shape = original_output.shape
        upgraded_output.metadata_props.update(original_output.metadata_props)
    return upgraded
