"""Lays out line charts for the page to draw as SVG. Matplotlib would add seconds to every checkpoint."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

LEFT, RIGHT, TOP, BOTTOM = 48, 332, 8, 172  # the plot area's edges in a 344 x 208 image


class Line(NamedTuple):
    label: str
    color: int
    points: np.ndarray  # [N, 2]
    errors: np.ndarray | None = None  # [N], half the height of the band
    style: str = ""  # "parent" before a branch point; "alone" where a run continues past the other seeds
    joined: bool = True  # if False, the points are drawn as dots
    marked: bool = False  # whether its last point is a branch point


class Chart(NamedTuple):
    title: str
    hint: str
    x_label: str
    lines: list[Line]  # in image coordinates
    x_ticks: list[tuple[float, str]]
    y_ticks: list[tuple[float, str]]


def chart(title: str, hint: str, x_label: str, lines: Sequence[Line]) -> Chart | None:
    """Scales the lines to image coordinates and adds ticks. Returns None if no line has a point."""
    if not (lines := [line for line in lines if len(line.points)]):
        return None
    heights = [
        x.points[:, 1] + (0 if x.errors is None else sign * x.errors) for x in lines for sign in (-1, 1)
    ]
    xs = ticks(np.concatenate([x.points[:, 0] for x in lines]), whole=x_label == "step")
    ys = ticks(np.concatenate(heights))

    def placed(values: np.ndarray, axis: int) -> np.ndarray:
        marks, ends = ((xs, (LEFT, RIGHT)), (ys, (BOTTOM, TOP)))[axis]
        return np.interp(values, marks[[0, -1]], ends).round(1)

    def labelled(marks: np.ndarray, axis: int) -> list[tuple[float, str]]:
        return [(at, _short(x)) for at, x in zip(placed(marks, axis), marks, strict=True)]

    def drawn(line: Line) -> Line:
        errors = None if line.errors is None else (line.errors * (BOTTOM - TOP) / (ys[-1] - ys[0])).round(1)
        return line._replace(
            points=np.stack([placed(line.points[:, i], i) for i in (0, 1)], 1), errors=errors
        )

    return Chart(title, hint, x_label, list(map(drawn, lines)), labelled(xs, 0), labelled(ys, 1))


def outline(line: Line) -> np.ndarray:
    """Returns the polygon of a line's error band: along the top edge, then back along the bottom."""
    offsets = np.outer(np.asarray(line.errors), [0, 1])
    return np.concatenate([line.points - offsets, (line.points + offsets)[::-1]]).round(1)


def _short(x: float) -> str:
    unit, suffix = (1e6, "M") if 1e6 <= abs(x) < 1e12 else (1e3, "k") if 1e3 <= abs(x) < 1e6 else (1, "")
    return f"{x / unit:.6g}{suffix}"


def ticks(values: np.ndarray, *, whole: bool = False) -> np.ndarray:
    """Returns a few round tick positions that span the values."""
    low, high = float(values.min()), float(values.max())
    rough = max(high - low, 1e-3 * max(abs(low), abs(high)), 4 * whole) / 4 or 0.25
    power = 10.0 ** math.floor(math.log10(rough))
    step = next(n * power for n in (1, 2, 5, 10) if n * power >= rough * (1 - 1e-9))
    first = math.floor(low / step)
    return np.arange(first, max(math.ceil(high / step), first + 1) + 1) * step
