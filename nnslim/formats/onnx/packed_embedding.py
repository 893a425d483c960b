"""Embedding tables in 4 bits: two levels in each byte, which standard operators unpack after the lookup."""

import numpy as np
import onnx_ir as ir

from nnslim.formats.onnx.quantized_patterns import FLOAT, PatternBuilder, get_operand, read_weight
from nnslim.quantization.gptq import MIN_SCALE, compute_row_scales

LEVEL_COUNT = 16
CENTER_LEVEL = (LEVEL_COUNT - 1) / 2


def apply_packed_embedding_pattern(builder: PatternBuilder, node: ir.Node) -> None:
    """Store an embedding with a mean and a scale for each column, and a scale for each row.

    The high half of a byte belongs to the first half of the columns, and the low half to the second.
    """
    float_table, indices = get_operand(node, 0), node.inputs[1]
    table = read_weight(float_table)
    width = table.shape[1]
    means = table.mean(0)
    column_scales = np.maximum(table.std(0), MIN_SCALE)
    normalized = (table - means) / column_scales
    row_scales = compute_row_scales(normalized, LEVEL_COUNT // 2)[:, None]
    levels = np.rint(normalized / row_scales + CENTER_LEVEL).clip(0, LEVEL_COUNT - 1).astype(np.uint8)
    high_levels, low_levels = np.hsplit(np.pad(levels, [(0, 0), (0, width % 2)]), 2)
    packed_table = builder.add_tensor("w", high_levels * LEVEL_COUNT + low_levels)
    builder.register_replacement(float_table, packed_table)

    def insert_node(op_type: str, *inputs: ir.Value | None, **attributes: int) -> ir.Value:
        return builder.insert_node(node, op_type, *inputs, **attributes)

    def add_scalar(value: float) -> ir.Value:
        return builder.add_tensor("s", np.array(value, np.float32))

    packed = insert_node("Cast", insert_node("Gather", packed_table, indices), to=FLOAT)
    high = insert_node("Floor", insert_node("Div", packed, add_scalar(LEVEL_COUNT)))
    low = insert_node("Sub", packed, insert_node("Mul", high, add_scalar(LEVEL_COUNT)))
    rows = insert_node("Concat", high, low, axis=-1)
    if width % 2:
        start, end, axis = (builder.add_vector(np.array([value], np.int64)) for value in (0, width, -1))
        rows = insert_node("Slice", rows, start, end, axis)
    rows = insert_node("Sub", rows, add_scalar(CENTER_LEVEL))
    rows = insert_node("Mul", rows, insert_node("Gather", builder.add_tensor("s", row_scales), indices))
    rows = insert_node("Mul", rows, builder.add_vector(column_scales))
    builder.replace_node(node, insert_node("Add", rows, builder.add_vector(means)))
