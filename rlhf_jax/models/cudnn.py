"""Causal attention through cuDNN, which takes lengths and a causal flag, and skips the masked blocks.

cuDNN takes right-padded rows, and aligns its causal mask at their start. Responses to a shared prompt
therefore need two calls: one over their own keys, and one in which all G of them read a single copy of the
prompt's keys. The two results are weighted by their shares of the softmax's denominator.

Arrays here are [B, G, T, H, d]. cuDNN leaves padding undefined in results and gradients, so both are masked.
"""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from rlhf_jax.arrays.masking import select
from rlhf_jax.models import cached
from rlhf_jax.models.attention import MASKED, Kernel, KeyValues, Partial, Span, on_each_device

BLOCK = 64  # lengths are padded to a multiple of this


def cudnn(
    query: jax.Array, own: KeyValues, memory: KeyValues | None, span: Span, window: int | None
) -> jax.Array:
    """Computes the same as `attention.attend`, for causal self-attention without a bias."""
    (batch, group, _, length, _), real = query.shape, span.keys >= 0
    if (lengths := span.lengths) is None:
        lengths = jnp.broadcast_to(real.sum(-1)[:, None], (batch, group))
    if memory is None or span.memory is None or not span.memory.size:
        start = real.argmax(-1) if span.memory is None else None
        return _call(functools.partial(_causal, window=window), [query, *own], [lengths, start])
    width, prompt_lengths = span.memory.shape[1], (span.memory >= 0).sum(-1)
    if not window or window >= width + length:
        return _call(_after_prompt, [query, *own, *memory], [lengths, prompt_lengths])

    # A sliding window cannot span two calls, so each response is appended to a temporary copy of its prompt.
    prompt = [jnp.zeros_like(query, shape=(batch, 1, query.shape[2], width, query.shape[4])), *memory]
    whole = [jnp.concatenate([x.repeat(group, 1), y], 3) for x, y in zip(prompt, [query, *own], strict=True)]
    extents = [prompt_lengths[:, None] + lengths, width - prompt_lengths]
    return _call(functools.partial(_causal, window=window), whole, extents)[:, :, :, width:]


def decode(query: jax.Array, own: KeyValues, memory: KeyValues, span: Span, window: int | None) -> jax.Array:
    """Attends in a decoding step, reading only the filled part of the cache. `memory` is right-padded."""
    assert span.memory is not None
    if not span.memory.size or (window and window < span.memory.shape[1] + own.keys.shape[3]):
        return cached.whole(query, own, memory, span, window)

    # Both cuDNN calls below are laid out so that the queries need no copy.
    def over_cache(arrays: list[jax.Array], lengths: list[jax.Array]) -> list[jax.Array]:
        """Attends to the responses' cache. Query heads that share a KV head act as tokens of one head."""
        (q, k, v), shape = (jax.lax.collapse(x, 0, 2) for x in arrays), arrays[0].shape[:3]
        q = q.reshape(len(q), k.shape[1], -1, q.shape[3])
        y, total = _attention(q, k, v, jnp.full(len(q), q.shape[2]), lengths[0], qkv_layout="BNTH")
        return [y.reshape(*shape, -1), total.reshape(shape)]

    def over_prompt(arrays: list[jax.Array], lengths: list[jax.Array]) -> list[jax.Array]:
        (q, *prompt), (batch, group, heads) = arrays, arrays[0].shape[:3]
        prompt = [x[:, 0].swapaxes(1, 2) for x in prompt]
        y, total = _attention(q[:, :, :, 0], *prompt, jnp.full(batch, group), lengths[0])
        # A transpose would be a separate kernel, but a gather is fused into its consumer.
        return [y, total.reshape(batch, -1)[:, np.arange(heads * group).reshape(heads, group).T]]

    rows, prompt_lengths = span.rows, (span.memory >= 0).sum(-1)
    cache_part = on_each_device(
        over_cache, [rows.cached.take(query), *own], [cached.filled(rows)], head_axis=2
    )
    prompt_part = on_each_device(over_prompt, [query, *memory], [prompt_lengths], head_axis=2)
    return _merged(rows.cached.put(cache_part), prompt_part, prompt_lengths)[0][:, :, :, None]


def _call(fn: Kernel, arrays: list[jax.Array], lengths: list[Any]) -> jax.Array:
    def on_device(arrays: list[jax.Array], lengths: list[Any]) -> jax.Array:
        return fn(*(x.swapaxes(2, 3) for x in arrays), *lengths).swapaxes(2, 3)

    return on_each_device(on_device, arrays, lengths, head_axis=2)


def _causal(
    q: jax.Array, k: jax.Array, v: jax.Array, lengths: jax.Array, start: jax.Array | None, window: int | None
) -> jax.Array:
    """Runs causal self-attention. A row's `lengths` [B, G] real tokens begin at `start` [B], or else at 0."""
    q, k, v = (_masked(lengths, x if start is None else _roll(x, -start)) for x in (q, k, v))
    y = _masked(lengths, _flash(q, k, v, lengths, lengths, causal=True, window=window)[0])
    return y if start is None else _roll(y, start)


def _after_prompt(*operands: jax.Array) -> jax.Array:
    q, k, v, prompt_keys, prompt_values, lengths, prompt_lengths = operands
    # Every query sees the whole prompt, in any order, and reversing it moves its padding to the right.
    prompt = [_masked(prompt_lengths[:, None], x[:, :, ::-1]) for x in (prompt_keys, prompt_values)]
    response = [_masked(lengths, x) for x in (q, k, v)]
    return _masked(lengths, _joint(response + prompt, lengths, prompt_lengths))


def _parts(arrays: list[jax.Array], lengths: jax.Array, prompt_lengths: jax.Array) -> list[tuple]:
    """Returns the arguments of the response call and the prompt call, which has one query row per group."""
    q, k, v, *prompt = arrays
    row = jax.lax.collapse(q, 1, 3)[:, None]
    return [
        (q, k, v, lengths, lengths, True),
        (row, *prompt, jnp.full((len(q), 1), row.shape[2]), prompt_lengths[:, None], False),
    ]


@jax.custom_vjp
def _joint(arrays: list[jax.Array], lengths: jax.Array, prompt_lengths: jax.Array) -> jax.Array:
    return _joint_forward(arrays, lengths, prompt_lengths)[0]


def _joint_forward(arrays: list[jax.Array], lengths: jax.Array, prompt_lengths: jax.Array) -> tuple:
    response_part, prompt_part = (_flash(*x) for x in _parts(arrays, lengths, prompt_lengths))
    prompt_part = [x.reshape(like.shape) for x, like in zip(prompt_part, response_part, strict=True)]
    y, total = _merged([_masked(lengths, x) for x in response_part], prompt_part, prompt_lengths)
    return y, (arrays, lengths, prompt_lengths, y, total)


def _merged(own: list[jax.Array], shared: list[jax.Array], prompt_lengths: jax.Array) -> list[jax.Array]:
    """Combines the two calls' outputs and log-sum-exps into those over all the keys."""
    shared_total = jnp.where(_has_keys(prompt_lengths, shared[1]), shared[1], MASKED)
    y, total = Partial(*own).merged(Partial(shared[0], shared_total))
    return [y.astype(own[0].dtype), total]


def _joint_backward(saved: tuple, gradient: jax.Array) -> tuple:
    """Runs each call's backward pass with the joint output and log-sum-exp, and combines the gradients."""
    arrays, lengths, prompt_lengths, y, total = saved
    response_args, prompt_args = _parts(arrays, lengths, prompt_lengths)
    dq, dk, dv = _flash(*response_args, backward=(y, total, gradient))
    per_group = [jax.lax.collapse(x, 1, 3)[:, None] for x in (y, total, gradient)]
    prompt_dq, *prompt_grads = _flash(*prompt_args, backward=per_group)
    dq += select(_has_keys(prompt_lengths, dq), prompt_dq.reshape(dq.shape))
    return [dq, dk, dv, *prompt_grads], None, None


_joint.defvjp(_joint_forward, _joint_backward)


def _flash(
    q: jax.Array,
    k: jax.Array,
    v: jax.Array,
    query_lengths: jax.Array,
    key_lengths: jax.Array,
    causal: bool,
    window: int | None = None,
    *,
    backward: Sequence[jax.Array] | None = None,
) -> list[jax.Array]:
    """Makes one cuDNN call. Returns the output and the log-sum-exp of the scores, [B, G, T, H].

    If `backward` is (output, log-sum-exp, output gradient), returns the gradients of q, k and v instead.
    """

    def rows(x: jax.Array) -> jax.Array:
        x = jax.lax.collapse(x, 0, 2)
        return jnp.pad(x, [(0, 0), (0, -x.shape[1] % BLOCK)] + [(0, 0)] * (x.ndim - 2))

    def groups(x: jax.Array, like: jax.Array) -> jax.Array:
        return x[:, : like.shape[2]].reshape(*like.shape[:3], *x.shape[2:])

    def call(*qkv: jax.Array) -> Any:
        return _attention(*qkv, query_lengths, key_lengths, causal=causal, sliding_window_length=window)

    if backward is None:
        y, total = call(*map(rows, (q, k, v)))
        return [groups(y, q), groups(total.swapaxes(1, 2), q)]

    # The residuals that JAX saves are swapped for those in `backward`, so XLA drops this forward call.
    (y, total), vjp = jax.vjp(call, *map(rows, (q, k, v)))
    result, given_total, gradient = map(rows, backward)
    replacements = {id(y): result, id(total): given_total.swapaxes(1, 2)}
    vjp = jax.tree.map(lambda x: replacements.pop(id(x), x), vjp)
    assert not replacements, "This version of JAX saves other arrays for cuDNN's backward pass."
    return list(map(groups, vjp((gradient, jnp.zeros_like(total))), (q, k, v)))


def _attention(*operands: jax.Array, causal: bool = False, **options: Any) -> Any:
    """Takes q, k, v, query lengths and key lengths. Returns the output and the log-sum-exp [N, H, T]."""
    # `jax.nn.dot_product_attention` wraps this, but rounds the log-sum-exp to bfloat16.
    from jax._src.cudnn.fused_attention_stablehlo import MaskType, dot_product_attention

    queries, keys = (jnp.maximum(x, 1).ravel().astype(jnp.int32) for x in operands[3:])
    mask = MaskType.PADDING_CAUSAL if causal else MaskType.PADDING
    q, k, v = operands[:3]
    return dot_product_attention(
        q, k, v, q_seqlen=queries, kv_seqlen=keys, mask_type=mask, return_residual=True, **options
    )


def _masked(lengths: jax.Array, x: jax.Array) -> jax.Array:
    """Zeroes x [B, G, T, ...] and its gradient beyond each row's length."""
    return select(jnp.expand_dims(jnp.arange(x.shape[2]) < lengths[..., None], range(3, x.ndim)), x)


def _has_keys(prompt_lengths: jax.Array, like: jax.Array) -> jax.Array:
    """Returns a mask that is false for one-token prompts, which have no cached keys."""
    return jnp.expand_dims(prompt_lengths > 0, range(1, like.ndim))


@jax.custom_vjp
def _roll(x: jax.Array, shift: jax.Array) -> jax.Array:
    """Rolls each row along T by its own `shift` [B]. The gradient rolls back, which needs no scatter."""
    return jax.vmap(lambda row, n: row[:, (jnp.arange(row.shape[1]) - n) % row.shape[1]])(x, shift)


_roll.defvjp(lambda x, shift: (_roll(x, shift), shift), lambda shift, g: (_roll(g, -shift), None))
