"""The style that all plots share."""

import io
from collections.abc import Callable

from matplotlib.axes import Axes
from matplotlib.figure import Figure


def render_png(draw: Callable[[Axes], None]) -> bytes:
    """Return the PNG data of the plot that `draw` makes, with its legend outside the axes."""
    figure = Figure(figsize=(7.5, 4.2), layout="constrained")
    axes = figure.subplots()
    draw(axes)
    axes.grid(alpha=0.25)
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside right upper", frameon=False, fontsize=9)
    buffer = io.BytesIO()
    figure.savefig(buffer, format="png", dpi=120)
    return buffer.getvalue()
