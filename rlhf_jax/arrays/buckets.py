"""Rounds the shapes of batches that no data set describes in advance, so that few programs compile."""

import numpy as np


def bucket(length: int) -> int:
    """Rounds a length up to one of 16, 32, 64, 96, 128, 192, 256, 384, ..."""
    power = power_of_two(max(length, 16))
    return power * 3 // 4 if 64 < length <= power * 3 // 4 else power


def power_of_two(count: int) -> int:
    return 1 << max(count - 1, 0).bit_length()


def split_by_length(lengths: np.ndarray, call_cost: float) -> list[np.ndarray]:
    """Splits rows into parts that are padded separately, and returns the indices of each part.

    The rows that are far shorter than the longest get a part of their own, if that saves more tokens of
    padding than `call_cost`.
    """
    parts: list[np.ndarray] = []
    rows = np.arange(len(lengths))
    while True:
        width = bucket(int(lengths[rows].max()))
        is_short = lengths[rows] <= width // 4
        if is_short.all() or is_short.sum() * width * 3 / 4 <= call_cost:
            return [*parts, rows]
        parts.append(rows[~is_short])
        rows = rows[is_short]
