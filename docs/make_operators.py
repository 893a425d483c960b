"""Write operators.md from the operator tables: python docs/make_operators.py"""

import textwrap
from pathlib import Path

from nnslim.formats.onnx.rules import fused, integer, standard
from nnslim.formats.onnx.torch_ops import registry
from nnslim.formats.torch import rules as aten

PAGE = Path(__file__).with_name("operators.md")
INTRODUCTION = """# Supported operators

<!-- Written by make_operators.py. Edit that file or the tables, then run it. -->

Pruning propagates through the operators listed here. Any other operator makes its units unprunable, and the rest of the
model stays prunable. A listed operator also fixes an axis that it cannot shrink: the pooled axes of a pooling, an axis
that is indexed by position, attention heads with a cache. `nnslim analyze` gives each reason.

Layers inside a `Loop` or `Scan` are counted, but not pruned. Where a cache holds the key heads of `GroupQueryAttention`
or a 3-D `Attention`, its query heads can still be pruned. Random operators give the same noise in every run that nnslim
compares. Layers that decide the length of a later layer's input, such as a voice's duration predictor, stay.

The state of an LSTM, GRU or RNN layer shrinks unless it is an input or output of the model, or is projected
(`proj_size`). Its two directions lose the same units, and so do stacked layers whose last states are joined.

Removing units along the axis of a layer norm, a group norm, a softmax or a reduction changes the units that stay. Such
a layer is pruned only when `--layer` names it, or when a budget constrains the score. Layers whose outputs are
concatenated before a group norm or a grouped convolution share their units, so that its groups stay equal.
"""
TABLES = {
    "ONNX": ("Opset 7 and later. Local functions are inlined first.", standard.RULES),
    "ONNX Runtime's fused operators": ("In the domain `com.microsoft`.", fused.RULES),
    "ONNX operators with integer weights": (
        "Their parameters and multiply-adds are counted, but their units stay: prune the float model, then quantize "
        "the result. Weights behind `DequantizeLinear` can be pruned.",
        integer.RULES,
    ),
    "PyTorch": ("The ATen calls that `torch.export` records, and their in-place forms.", aten.RULES),
    "ONNX operators that can be trained through": (
        "`--epochs` needs every operator between a weight and the scored output to be one of these. "
        "A PyTorch model trains through whatever has a gradient.",
        registry.OPERATORS,
    ),
}


def page():
    sections = [INTRODUCTION]
    for title, (remark, table) in TABLES.items():
        names = sorted({key.rpartition(".")[2] for key in table}, key=str.lower)
        body = "\n\n".join(textwrap.fill(text, 120) for text in (remark, ", ".join(f"`{name}`" for name in names)))
        sections.append(f"## {title} ({len(names)})\n\n{body}\n")
    return "\n".join(sections)


if __name__ == "__main__":
    PAGE.write_text(page())
