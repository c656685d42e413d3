"""Splits the sampler's batch into chunks of whole rows that fit in memory, and joins their results."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from rlhf_jax.arrays.batch import per_prompt
from rlhf_jax.parallel.sharding import ROWS, axis_size, constrain, constrain_rows


def chunk_rows(tree: Any, limit: int) -> Any:
    """Reshapes [N, ...] leaves to [chunks, rows, ...], with at most `limit` rows per device in a chunk.

    The last row is repeated as padding. The caller must drop or mask all rows after the first N.
    """
    count, devices = jax.tree.leaves(tree)[0].shape[0], axis_size(ROWS)
    chunks = math.ceil(count / (limit * devices))
    rows = math.ceil(count / (chunks * devices)) * devices

    def cut(x: jax.Array) -> jax.Array:
        if chunks * rows > count:
            x = x[jnp.minimum(jnp.arange(chunks * rows), count - 1)]
        return constrain(x.reshape(chunks, rows, *x.shape[1:]), None, ROWS)

    return jax.tree.map(cut, tree)


def map_rows(fn: Callable[[Any], Any], tree: Any, limit: int) -> Any:
    """Computes `fn(tree)` for a row-wise `fn`, on at most `limit` rows per device at a time."""
    return join_rows(jax.lax.map(fn, chunk_rows(tree, limit)), jax.tree.leaves(tree)[0].shape[0])


def join_rows(chunks: Any, count: int) -> Any:
    """Undoes `chunk_rows`."""
    return constrain_rows(jax.tree.map(lambda x: jax.lax.collapse(x, 0, 2)[:count], chunks))


def group_pieces(prompts: int, group: int, limit: int) -> int:
    """Returns the number of equal pieces into which to split each prompt's `group` responses.

    Uses the fewest pieces such that each has at most `limit` responses and every device gets a piece.
    """
    fitting = (n for n in range(1, group) if group % n == 0 and group // n <= limit)
    return next((n for n in fitting if prompts * n >= axis_size(ROWS)), group)


def split_groups(tree: Any, pieces: int) -> Any:
    """Splits each prompt's responses over several rows: [B, G, ...] -> [B * pieces, G / pieces, ...].

    A dataclass field whose name starts with `prompt` is [B, ...], and is repeated for each piece.
    """
    if pieces == 1:
        return tree

    def split(path: Sequence[Any], x: jax.Array) -> jax.Array:
        if per_prompt(path):
            return jnp.repeat(x, pieces, axis=0)
        return x.reshape(x.shape[0] * pieces, x.shape[1] // pieces, *x.shape[2:])

    return jax.tree.map_with_path(split, tree)


def cut_groups(tree: Any, shape: tuple[int, ...], limit: int) -> Any:
    """Splits a batch into chunks, stacked as [chunks, rows, ...]. `shape` is the batch's (B, G).

    A chunk has at most `limit` responses per device.
    """
    pieces = group_pieces(shape[0], shape[1], limit)
    return chunk_rows(split_groups(tree, pieces), max(limit // (shape[1] // pieces), 1))


def join_groups(chunks: Any, shape: tuple[int, ...], limit: int) -> Any:
    """Undoes `cut_groups`."""
    prompts, group = shape
    pieces = group_pieces(prompts, group, limit)

    def join(path: Sequence[Any], x: jax.Array) -> jax.Array:
        return x[::pieces] if pieces == 1 or per_prompt(path) else x.reshape(prompts, group, *x.shape[2:])

    results = join_rows(chunks, prompts * pieces)
    return constrain_rows(jax.tree.map_with_path(join, results))
