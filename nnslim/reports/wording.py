"""The wording of a metric drop, which the terminal and the reports share.

A drop is shown with a word instead of a sign, because "+" means worse for a drop or an error, and better for a score.
"""


def format_drop(points: float) -> str:
    """Return the metric drop `points` as "0.34 points worse", "0.34 points better" or "0.00 points"."""
    return f"{abs(points):.2f} points{_get_direction(points)}"


def format_drop_interval(low: float, high: float) -> str:
    """Return an interval of the metric drop as "0.10 better to 0.50 worse"."""
    return " to ".join(f"{abs(points):.2f}{_get_direction(points)}" for points in (low, high))


def _get_direction(points: float) -> str:
    if round(points, 2) == 0:
        return ""
    return " worse" if points > 0 else " better"
