"""A bounded store of experience, as in Coati, for a training loop of your own."""

import collections
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import numpy as np

from rlhf_jax.errors import UserError
from rlhf_jax.experience import Experience
from rlhf_jax.sequences import per_prompt, split_groups


class ReplayBuffer:
    """Holds single responses on the host, and drops the oldest beyond `limit`; 0 is no limit.

    A batch is [rows, 1, R]. It is as wide as the longest prompt and response held, so that a pass over the
    buffer compiles one shape: prompts are padded on the left, and all that belongs to responses on the right.
    """

    def __init__(self, limit: int = 0, seed: int = 0) -> None:
        if limit < 0:
            raise UserError(f"limit is {limit}, but must be at least 0.")
        self._rows: collections.deque[Experience] = collections.deque(maxlen=limit or None)
        self._random = np.random.RandomState(seed)

    def __len__(self) -> int:
        return len(self._rows)

    def append(self, experience: Experience) -> None:
        # What the frozen blocks computed is large, and is computed again where it is missing.
        rows = jax.device_get(split_groups(experience.replace(stems={}), experience.mask.shape[1]))
        if self._rows and len({jax.tree.structure(x) for x in (rows, self._rows[0])}) > 1:
            raise UserError("This experience has other fields than those in the buffer. Clear it first.")
        self._rows.extend(jax.tree.map(lambda x, i=i: x[i : i + 1], rows) for i in range(len(rows.mask)))

    def clear(self) -> None:
        self._rows.clear()

    def sample(self, size: int) -> Experience:
        """Uniformly, without replacement."""
        return next(self.batches(size))

    def batches(self, size: int) -> Iterator[Experience]:
        """Every row once, shuffled. The last batch is smaller if `size` does not divide the rows."""
        if not 0 < size <= len(self):
            raise UserError(f"A batch of {size} rows cannot be drawn from the {len(self)} in the buffer.")
        rows = [self._rows[i] for i in self._random.permutation(len(self))]
        prompt = max(row.sequences.prompt.shape[1] for row in rows)
        response = max(row.mask.shape[2] for row in rows)

        def join(path: Sequence[Any], *parts: np.ndarray) -> np.ndarray:
            def widened(x: np.ndarray) -> np.ndarray:
                padding = [(0, 0)] * x.ndim
                if per_prompt(path):
                    padding[1] = (prompt - x.shape[1], 0)
                elif x.ndim > 2:
                    padding[2] = (0, response - x.shape[2])
                return np.pad(x, padding)

            return np.concatenate([widened(x) for x in parts])

        parts = (rows[start : start + size] for start in range(0, len(rows), size))
        return (jax.tree.map_with_path(join, *part).to_device() for part in parts)
