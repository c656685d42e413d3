"""Attention of G responses over their own tokens and over one shared copy of their prompt."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from rlhf_jax.arrays import sharding
from rlhf_jax.models.positions import by_response
from rlhf_jax.models.products import einsum

Kernel = Callable[..., Any]
MASKED = -1e30  # finite, so that a padding token, which may attend to nothing, gets no NaN


class KeyValues(NamedTuple):
    """Each [B, G, heads, S, head_dim]. A prompt's have G = 1."""

    keys: jax.Array
    values: jax.Array


class Span(NamedTuple):
    """The positions of T queries and of the keys they may read. Only real tokens count; -1 marks padding."""

    queries: jax.Array  # [B, T], or [B, G, 1] in a decoding step
    keys: jax.Array  # [B, S], the sequence's own
    memory: jax.Array | None = None  # [B, P], the prompt's
    bias: jax.Array | None = None  # [H, T, S] or [B, G, H, 1, S], added to the scores of the own keys
    lengths: jax.Array | None = None  # [B, G], if only each response's first slots will be read
    packing: Any = None  # a `Packing` of the queries' tokens, which are packed outside attention
    prompt: "Span | None" = None  # if set, the prompt's packed tokens precede these, and become the memory
    rows: Any = None  # the `Rows` of a decoding step
    cap: float | None = None  # of the scores. The layer sets it, so it is never traced


class Partial(NamedTuple):
    """Attention over some of the keys, in float32."""

    y: jax.Array  # [..., d]
    total: jax.Array  # [...], the log-sum-exp of the scores; `MASKED` if no key is visible

    @classmethod
    def empty(cls, shape: tuple[int, ...]) -> "Partial":
        return cls(jnp.zeros(shape, jnp.float32), jnp.full(shape[:-1], MASKED, jnp.float32))

    @classmethod
    def of(cls, scores: jax.Array, mix: Callable[[jax.Array], jax.Array]) -> "Partial":
        """`mix` sums the values under weights that have the shape of `scores`."""
        peak = scores.max(-1, keepdims=True)
        weights = jnp.exp(scores - peak)
        mass = weights.sum(-1, keepdims=True)
        return cls(mix(weights) / mass, (peak + jnp.log(mass))[..., 0])

    def merged(self, other: "Partial") -> "Partial":
        """Over the keys of both."""
        share = jax.nn.sigmoid(self.total - other.total)[..., None]
        return Partial(share * self.y + (1 - share) * other.y, jnp.logaddexp(self.total, other.total))


def visible(queries: jax.Array, keys: jax.Array, *, causal: bool, window: int | None) -> jax.Array:
    """Positions [B, T] or [B, G, T], and [B, S] -> [B, 1 or G, T, S], true where a query may read a key."""
    keys = keys[:, None, None]
    distance = by_response(queries)[..., None] - keys
    seen = jnp.broadcast_to(keys >= 0, distance.shape)
    if causal:
        seen &= distance >= 0
    return seen & ((distance if causal else abs(distance)) < window) if window else seen


def capped(x: jax.Array, cap: float | None) -> jax.Array:
    return x if cap is None else cap * jnp.tanh(x / cap)


def attend(
    query: jax.Array,
    own: KeyValues | None,
    memory: KeyValues | None,
    span: Span,
    *,
    causal: bool,
    window: int | None = None,
) -> jax.Array:
    """softmax(q k) v over the own keys and the memory's together. [B, G, H, T, d] in and out.

    The two parts are multiplied separately and only their scores are joined, so the prompt's keys and values
    are never repeated for the G responses.
    """
    seen, logits = functools.partial(visible, span.queries, causal=causal, window=window), []
    if own is not None:
        logits.append(_scores(query, own.keys, seen(span.keys), span.bias, span.cap))
    if memory is not None and span.memory is not None:
        logits.append(_scores(query, memory.keys, seen(span.memory), None, span.cap))
    weights = jax.nn.softmax(jnp.concatenate(logits, -1), axis=-1).astype(query.dtype)
    split = 0 if own is None else own.keys.shape[3]
    parts = (own, weights[..., :split]), (memory, weights[..., split:])
    return jnp.reshape(sum(_mix(w, x.values) for x, w in parts if x is not None), query.shape)


def partial(query: jax.Array, part: KeyValues, seen: jax.Array, bias: Any, cap: float | None) -> Partial:
    """`attend` over one part of the keys. `seen` is as `visible` returns it."""
    scores = _scores(query, part.keys, seen, bias, cap)
    y, total = Partial.of(scores, lambda weights: _mix(weights.astype(query.dtype), part.values))
    return Partial(y.reshape(query.shape), total.reshape(query.shape[:-1]))


def _scores(query: jax.Array, keys: jax.Array, seen: jax.Array, bias: Any, cap: float | None) -> jax.Array:
    """[B, G, key heads, query heads of each, T, S] in float32."""
    (batch, group, heads, length, size), kv_heads = query.shape, keys.shape[2]
    q = query.reshape(batch, group, kv_heads, heads // kv_heads, length, size)
    if keys.shape[1] == group and length == 1 and sharding.platform() == "cpu":
        # As in `products.product`, the few queries are the operand that gets rearranged.
        logits = einsum("bgksd,bgkdr->bgksr", keys, q[..., 0, :].swapaxes(3, 4), jnp.float32)
        logits = jax.lax.optimization_barrier(logits).swapaxes(3, 4)[..., None, :]
    elif keys.shape[1] == group:
        logits = einsum("bgkrtd,bgksd->bgkrts", q, keys, jnp.float32)
    else:
        logits = einsum("bgkrtd,bksd->bgkrts", q, keys[:, 0], jnp.float32)
    if bias is not None:
        logits += bias.reshape(*bias.shape[:-3], *logits.shape[2:])
    return jnp.where(seen[:, :, None, None], capped(logits, cap), MASKED)


def _mix(weights: jax.Array, values: jax.Array) -> jax.Array:
    if values.shape[1] == weights.shape[1]:
        return einsum("bgkrts,bgksd->bgkrtd", weights, values)
    return einsum("bgkrts,bksd->bgkrtd", weights, values[:, 0])


def on_each_device(fn: Kernel, qkv: list[jax.Array], masks: list, head_axis: int) -> Any:
    """`fn(qkv, masks)` on each device's own rows and heads, as the compiler cannot split a fused kernel."""
    if jax.sharding.get_abstract_mesh().size <= 1:
        return fn(qkv, masks)
    heads = sharding.fit(qkv[1].shape, [sharding.ROWS, *[None] * (head_axis - 1), "tensor"])
    rows = sharding.fit(qkv[1].shape, [sharding.ROWS])
    return jax.shard_map(fn, in_specs=(heads, rows), out_specs=heads, check_vma=False)(qkv, masks)
