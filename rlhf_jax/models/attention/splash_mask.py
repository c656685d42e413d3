"""The static mask of splash attention. It is in a file of its own because Pallas is slow to import."""

import functools
from dataclasses import dataclass
from typing import TypeVar

import jax
import numpy as np
from jax.experimental.pallas.ops.tpu import splash_attention as pallas

Indices = TypeVar("Indices", np.ndarray, jax.Array)


@dataclass(frozen=True)
class GroupMask(pallas.Mask):
    """The causal mask of `group` responses in a row, whose keys follow those of their shared prompt.

    The mask is never stored. The kernel computes it with `mask_function`, and Pallas reads it one block at a
    time to find the blocks that it can skip.
    """

    prompt: int  # the prompt's width, with its left padding
    group: int
    length: int  # each response's width
    window: int | None
    padded: tuple[int, int]  # the numbers of queries and keys, after padding to whole blocks

    @property
    def shape(self) -> tuple[int, ...]:
        return self.padded

    @functools.cached_property
    def q_sequence(self) -> np.ndarray:
        """Each query's response in the high bits and its index in the low bits, which saves a division.

        A query must see some key, so those that pad the last block count as the first query.
        """
        response, index = np.divmod(np.arange(self.group * self.length, dtype=np.int32), self.length)
        return np.pad(response << self.length.bit_length() | index, (0, self.padded[0] - len(index)))

    def mask_function(self, query: Indices, key: Indices) -> Indices:
        """Returns true where `query`, an entry of `q_sequence`, may attend to the key at index `key`."""
        start, index = self._start_and_index(query)
        in_prompt, in_response = key < self.prompt, (start <= key) & (key <= start + index)
        if self.window:
            # The prompt is left-padded, so no padding lies between it and a response. The distance between
            # two indices is therefore the distance between their positions.
            in_prompt = in_prompt & (key > self.prompt + index - self.window)
            in_response &= key > start + index - self.window
        return in_prompt | in_response

    def __getitem__(self, block: tuple[slice, slice]) -> np.ndarray:
        queries = self.q_sequence[block[0]]
        keys = np.arange(*block[1].indices(self.padded[1]), dtype=np.int32)
        start, index = self._start_and_index(queries)
        if keys[0] >= self.prompt and not ((start <= keys[-1]) & (keys[0] <= start + index)).any():
            return np.zeros((len(queries), len(keys)), bool)  # most blocks, which would be slow to compute
        return self.mask_function(queries[:, None], keys)

    def _start_and_index(self, query: Indices) -> tuple[Indices, Indices]:
        """Returns the index of the first key of the query's response, and the query's index within it."""
        bits = self.length.bit_length()
        return self.prompt + (query >> bits) * self.length, query & (2**bits - 1)
