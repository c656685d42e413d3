"""Sequence packing, which keeps padding out of the matmuls.

Each device moves the real tokens of its rows to the front of a buffer, and unpacks them only for attention
kernels that need padded rows. The buffer's size, called the budget, is a static shape. It is therefore
measured on the batch just before a pass, and rounded up to limit recompilation.
"""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import struct

from rlhf_jax.arrays.microbatches import cut_groups
from rlhf_jax.arrays.sequences import Budget, Sequences
from rlhf_jax.arrays.sharding import ROWS, axis_size, constrain

MIN_STEP = 128  # least gap between two budgets, in tokens; a smaller saving is not worth a compilation


class Packing(struct.PyTreeNode):
    """Converts between padded rows [B, G, T, ...] and packed tokens [devices, 1, size, ...].

    If the budget would save nothing, `sources` and `targets` are None, and packing is only a reshape.
    """

    shape: tuple[int, ...] = struct.field(pytree_node=False)
    devices: int = struct.field(pytree_node=False)
    size: int = struct.field(pytree_node=False)
    sources: Any = None  # [devices, size], each packed token's index in its device's padded rows
    targets: Any = None  # [devices, B G T / devices], the inverse. Both are out of range at padding
    fill: Any = None  # 0, or NaN if the budget is too small, so that no token is ever dropped unnoticed

    @classmethod
    def of(cls, live: jax.Array, budget: int | None) -> "Packing":
        devices = math.gcd(len(live), axis_size(ROWS))
        padded = live.size // devices
        if budget is None or budget >= padded:
            return cls(live.shape, devices, padded)
        flat = live.reshape(devices, padded)
        counts = flat.sum(-1, keepdims=True)
        sources = jnp.where(jnp.arange(budget) < counts, jnp.argsort(~flat)[:, :budget], padded)
        targets = jnp.where(flat, jnp.cumsum(flat, -1) - 1, budget)
        fill = jnp.where(counts.max() > budget, jnp.nan, 0.0)
        return cls(live.shape, devices, budget, sources, targets, fill)

    def pack(self, x: jax.Array) -> jax.Array:
        x = x.reshape(self.devices, math.prod(self.shape) // self.devices, *x.shape[3:])
        return (x if self.sources is None else _move(x, self.sources, self.targets))[:, None]

    def unpack(self, x: jax.Array) -> jax.Array:
        """Restores the padded rows. Padding that `pack` dropped is filled with 0."""
        rows = x[:, 0]
        if self.sources is not None:
            rows = _move(rows, self.targets, self.sources)
            rows += self.fill.astype(x.dtype) if jnp.issubdtype(x.dtype, jnp.floating) else False
        return rows.reshape(*self.shape, *x.shape[3:])


@jax.custom_vjp
def _move(x: jax.Array, index: jax.Array, inverse: jax.Array) -> jax.Array:
    """Returns x[device, index]. No token is read twice, so the gradient is a gather, not a slow scatter."""
    return constrain(jax.vmap(lambda x, at: x.at[at].get(mode="fill", fill_value=0))(x, index), ROWS)


_move.defvjp(
    lambda x, index, inverse: (_move(x, index, inverse), (inverse, index)),
    lambda indices, gradient: (_move(gradient, *indices), None, None),
)


def live_slots(response_mask: jax.Array, slots: int) -> jax.Array:
    """Returns a [B, G, slots] mask of each response's tokens plus one slot for the reward or last value."""
    return jnp.arange(slots) <= response_mask.sum(-1, keepdims=True)


class TokenCounts(NamedTuple):
    """The number of tokens to compute for each prompt and each response."""

    prompt: jax.Array  # [B]
    response: jax.Array  # [B, G]

    @classmethod
    def of(cls, s: Sequences) -> "TokenCounts":
        return cls(s.prompt_mask.sum(-1), s.response_mask.sum(-1) + 1)


def fitted(s: Sequences, steps: Budget, cut: Callable[..., TokenCounts], *args: Any) -> Sequences:
    """Returns `s` with the token budget it needs after `cut(counts, *args)` splits it into [..., rows].

    The budget is rounded up to a multiple of padded size / `steps`. `cut` is a static argument, so passing a
    different function recompiles.
    """
    if max(s.prompt.size, s.response.size) <= MIN_STEP:
        return s
    needs = jax.device_get(_needs(cut, s, *args))
    (prompt, response), (prompts, responses), longest = (x.tolist() for x in needs)
    width, slots = s.response.shape[-1], max(1 << (longest - 1).bit_length(), MIN_STEP)
    budget = Budget(_rounded(prompt, prompts, steps.prompt), _rounded(response, responses, steps.response))
    if slots < width:
        responses = responses // width * slots
        budget = Budget(budget.prompt, _rounded(response, responses, steps.response) or responses, slots)
    return s.replace(budget=budget)


def for_groups(s: Sequences, limit: int, whole: bool = False) -> Sequences:
    """Returns `s` with the token budget that `map_groups` needs at this `limit`."""
    return fitted(s, Budget(prompt=4, response=2), _group_cutter(limit, whole))


@functools.cache  # a new function at each call would recompile `_needs`
def _group_cutter(limit: int, whole: bool) -> Callable[[TokenCounts], TokenCounts]:
    return lambda counts: cut_groups(counts, counts.response.shape, limit, whole)


@functools.partial(jax.jit, static_argnums=0)
def _needs(cut: Callable[..., TokenCounts], s: Sequences, *args: Any) -> tuple[jax.Array, ...]:
    """Returns the peak real tokens per device and chunk, the padded sizes, and the peak response slots."""
    counts = cut(TokenCounts.of(s), *args)
    chunks = math.prod(counts.prompt.shape[:-1]) * axis_size(ROWS)
    parts = [x.reshape(chunks, -1) for x in counts]
    padded = [x.shape[1] * ids.shape[-1] for x, ids in zip(parts, (s.prompt, s.response), strict=True)]
    return jnp.array([x.sum(-1).max() for x in parts]), jnp.array(padded), counts.response.max()


def _rounded(need: int, padded: int, steps: int) -> int | None:
    step = max(MIN_STEP, math.ceil(padded / steps / 16) * 16)
    while need <= step // 2 and step >= 2 * MIN_STEP:  # a few long rows inflate the padded size
        step //= 2
    budget = math.ceil(need / step) * step
    return budget if budget + step // 2 <= padded else None
