"""Computes the pixel coordinates of a line chart's points and ticks. The report's template draws them as SVG."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

Points = Sequence[tuple[float, float]]
WIDTH = 260  # of the plot area, in pixels
HEIGHT = 150  # of the plot area, in pixels
LEFT = 44  # margin to the left of the plot area, in pixels
TOP = 10  # margin above the plot area, in pixels
_MAX_TICK_INTERVALS = 5  # across the data range of one axis


@dataclass(frozen=True)
class Chart:
    """A line chart in pixel coordinates."""

    lines: list[Points]  # one per model
    x_ticks: list[tuple[float, str]]  # position and label
    y_ticks: list[tuple[float, str]]


def build_chart(series: Sequence[Points], *, unit_square: bool = False) -> Chart:
    """Scale `series` to the plot area. The x axis starts at 0; with `unit_square`, both axes span 0 to 1."""
    points = np.array([(0, 0), (1, 1)] if unit_square else [point for line in series for point in line], float)
    x_ticks = _compute_ticks(0, points[:, 0].max(), min_step=0 if unit_square else 1)
    y_ticks = _compute_ticks(*np.sort(points[:, 1])[[0, -1]])

    def scale_x(x: float) -> float:
        return round(LEFT + WIDTH * float((x - x_ticks[0]) / (x_ticks[-1] - x_ticks[0])), 1)

    def scale_y(y: float) -> float:
        return round(TOP + HEIGHT * float((y_ticks[-1] - y) / (y_ticks[-1] - y_ticks[0])), 1)

    return Chart(
        [[(scale_x(x), scale_y(y)) for x, y in line] for line in series],
        [(scale_x(x), f"{x:,g}") for x in x_ticks],
        [(scale_y(y), f"{y + 0:,.4g}") for y in y_ticks],  # adding 0 turns -0.0 into 0.0
    )


def _compute_ticks(low: float, high: float, min_step: float = 0) -> np.ndarray:
    """Return at least two ticks that span `low` to `high`, in steps of 1, 2 or 5 times a power of ten."""
    target_step = max((high - low) / _MAX_TICK_INTERVALS, abs(high) / 200, min_step, 1e-3)
    steps = 10 ** np.floor(np.log10(target_step)) * np.array([1, 2, 5, 10])
    step = steps[steps >= target_step * 0.999][0]
    first = np.floor(low / step)
    return np.arange(first, max(np.ceil(high / step), first + 1) + 1) * step
