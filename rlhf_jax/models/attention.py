"""Attention of G responses over their own tokens and over one shared copy of their prompt."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from rlhf_jax.models.positions import by_response
from rlhf_jax.models.products import einsum
from rlhf_jax.parallel import sharding

Kernel = Callable[..., Any]
MASKED = -1e30  # finite, so that a padding token, which may attend to nothing, gets no NaN


class KeyValues(NamedTuple):
    """Keys and values, each [B, G, heads, S, head_dim]. For a prompt, G = 1."""

    keys: jax.Array
    values: jax.Array


class Span(NamedTuple):
    """Attention metadata: the positions of T queries and their keys. Padding is -1 and is not counted."""

    queries: jax.Array  # [B, T], or [B, G, 1] in a decoding step
    keys: jax.Array  # [B, S], positions of the sequence's own keys
    memory: jax.Array | None = None  # [B, P], positions of the prompt's keys
    bias: jax.Array | None = None  # [H, T, S] or [B, G, H, 1, S], added to the scores of `keys` only
    lengths: jax.Array | None = None  # [B, G]; if set, outputs beyond each response's length are unused
    packing: Any = None  # the `Packing` of the query tokens, which are packed outside attention
    prompt: "Span | None" = None  # set if the packed input starts with the prompt's tokens
    rows: Any = None  # the `Rows` of a decoding step
    tokens: Any = None  # the `tiled.Tokens` of a row that holds many sequences
    cap: float | None = None  # soft cap on the scores. It is set inside the layer, so it is never traced


class Partial(NamedTuple):
    """The float32 result of attention over a subset of the keys."""

    y: jax.Array  # [..., d]
    total: jax.Array  # [...], the log-sum-exp of the scores; `MASKED` if no key is visible

    @classmethod
    def empty(cls, shape: tuple[int, ...]) -> "Partial":
        return cls(jnp.zeros(shape, jnp.float32), jnp.full(shape[:-1], MASKED, jnp.float32))

    @classmethod
    def of(cls, scores: jax.Array, mix: Callable[[jax.Array], jax.Array]) -> "Partial":
        """Applies a softmax to `scores`. `mix` takes its weights and returns the weighted sum of values."""
        peak = jax.lax.stop_gradient(scores.max(-1, keepdims=True))
        weights = jnp.exp(scores - peak)
        mass = weights.sum(-1, keepdims=True)
        # Normalise before the bfloat16 matmul, or the gradient's two nearly cancelling terms are rounded.
        return cls(mix(weights / mass).astype(jnp.float32), (peak + jnp.log(mass))[..., 0])

    def merged(self, other: "Partial") -> "Partial":
        """Combines two partial results into attention over both sets of keys."""
        share = jax.nn.sigmoid(self.total - other.total)[..., None]
        return Partial(share * self.y + (1 - share) * other.y, jnp.logaddexp(self.total, other.total))


def visible(queries: jax.Array, keys: jax.Array, *, causal: bool, window: int | None) -> jax.Array:
    """Returns the mask [B, 1 or G, T, S] for query positions [B, T] or [B, G, T] and key positions [B, S]."""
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
    """Computes softmax(q k) v over `own` and the prompt's `memory` jointly. [B, G, H, T, d] in and out."""
    if not query.size:
        return query
    seen, parts = functools.partial(visible, span.queries, causal=causal, window=window), []
    if own is not None:
        parts.append(partial(query, own, seen(span.keys), span.bias, span.cap))
    if memory is not None and span.memory is not None and span.memory.size:
        parts.append(partial(query, memory, seen(span.memory), None, span.cap))
    return functools.reduce(Partial.merged, parts).y.astype(query.dtype)


def partial(
    query: jax.Array, part: KeyValues, seen: jax.Array, bias: jax.Array | None, cap: float | None
) -> Partial:
    """Computes attention over one subset of the keys. `seen` is a mask from `visible`."""
    batch, group, heads, length, size = query.shape
    if part.keys.shape[1] < group:  # put a group's queries in one row, to avoid copying the prompt's KV
        assert bias is None
        row = query.swapaxes(1, 2).reshape(batch, 1, heads, -1, size)
        seen = jnp.broadcast_to(seen, (batch, group, *seen.shape[2:])).reshape(batch, 1, group * length, -1)
        output = partial(row, part, seen, None, cap)
        return Partial(*(x.reshape(batch, heads, group, length, *x.shape[4:]).swapaxes(1, 2) for x in output))
    scores = _scores(query, part.keys, seen, bias, cap)
    y, total = Partial.of(scores, lambda p: einsum("bgkqs,bgksd->bgkqd", p.astype(query.dtype), part.values))
    return Partial(y.reshape(query.shape), total.reshape(query.shape[:-1]))


def _scores(
    query: jax.Array, keys: jax.Array, seen: jax.Array, bias: jax.Array | None, cap: float | None
) -> jax.Array:
    """Returns masked float32 attention scores, [B, G, KV heads, T x query heads per KV head, S]."""
    q = query.reshape(*keys.shape[:3], -1, keys.shape[4])
    if query.shape[3] == 1 and sharding.platform() == "cpu":
        # As in `products.product`, the few queries go on the right, which is the operand that is repacked.
        logits = jax.lax.optimization_barrier(einsum("bgksd,bgkdq->bgksq", keys, q.mT, jnp.float32)).mT
    else:
        logits = einsum("bgkqd,bgksd->bgkqs", q, keys, jnp.float32)
    by_head = logits.reshape(*query.shape[:-1], -1)
    by_head = capped(by_head if bias is None else by_head + bias, cap)
    return jnp.where(seen[:, :, None], by_head, MASKED).reshape(logits.shape)


def on_each_device(fn: Kernel, qkv: list[jax.Array], masks: list, head_axis: int) -> Any:
    """Runs `fn(qkv, masks)` on each device's rows and heads, since XLA cannot partition a fused kernel."""
    if jax.sharding.get_abstract_mesh().size <= 1:
        return fn(qkv, masks)
    heads = sharding.fit(qkv[1].shape, [sharding.ROWS, *[None] * (head_axis - 1), "tensor"])
    rows = sharding.fit(qkv[1].shape, [sharding.ROWS])
    return jax.shard_map(fn, in_specs=(heads, rows), out_specs=heads, check_vma=False)(qkv, masks)
