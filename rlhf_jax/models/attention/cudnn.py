"""Flash attention for GPUs through cuDNN. It is causal, and has neither a bias nor a cap on the scores.

The helpers take arrays [B, G, T, heads, head_dim]. They zero the outputs and gradients at padding, where
cuDNN leaves them undefined.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from rlhf_jax.arrays.masking import select
from rlhf_jax.models.attention import plain
from rlhf_jax.models.attention.plain import MASKED, AttentionMetadata, KeyValues, Partial

BLOCK = 64  # sequence lengths are padded to a multiple of this


class Call(NamedTuple):
    """The arguments of one cuDNN call."""

    qkv: Sequence[jax.Array]
    query_lengths: jax.Array
    key_lengths: jax.Array
    causal: bool = False
    window: int | None = None

    def forward(self) -> list[jax.Array]:
        """Returns the output and the log-sum-exp of the scores, [B, G, T, H]."""
        y, lse = self._on_rows(*map(_as_rows, self.qkv))
        return [_as_groups(y, self.qkv[0]), _as_groups(lse.swapaxes(1, 2), self.qkv[0])]

    def backward(self, *outputs: jax.Array) -> list[jax.Array]:
        """Returns the gradients of q, k and v, given the output, its log-sum-exp and its gradient."""
        # JAX offers cuDNN's backward pass only through `jax.vjp`, which also traces a forward call and saves
        # its output and log-sum-exp. Replace these two residuals with the given ones. The forward call is
        # then dead code, which XLA removes.
        (y, lse), vjp = jax.vjp(self._on_rows, *map(_as_rows, self.qkv))
        result, joint_lse, gradient = map(_as_rows, outputs)
        replacements = {id(y): result, id(lse): joint_lse.swapaxes(1, 2)}
        vjp = jax.tree.map(lambda x: replacements.pop(id(x), x), vjp)
        assert not replacements, "This version of JAX saves other arrays for cuDNN's backward pass."
        return list(map(_as_groups, vjp((gradient, jnp.zeros_like(lse))), self.qkv))

    def _on_rows(self, *qkv: jax.Array) -> Any:
        lengths = self.query_lengths, self.key_lengths
        return _cudnn_attention(qkv, *lengths, self.causal, sliding_window_length=self.window)


def attend(
    query: jax.Array,
    kv: KeyValues,
    prompt_kv: KeyValues | None,
    metadata: AttentionMetadata,
    *,
    public: bool = False,
) -> jax.Array:
    """Computes the same as `plain.attend`, through cuDNN, which skips the masked blocks.

    cuDNN takes right-padded rows, and its causal mask aligns the first query with the first key. Responses to
    a shared prompt therefore need two calls: one over their own keys, and one in which all G of them read a
    single copy of the prompt's keys. The two results are merged using their log-sum-exps.

    With `public`, only JAX's public `dot_product_attention` is called. Its log-sum-exp is too coarse for
    merging, so every response gets its own copy of the prompt.
    """
    batch, group, _, length, _ = query.shape
    real, window = metadata.key_positions >= 0, metadata.window
    causal = functools.partial(_causal, window=window, public=public)
    if (lengths := metadata.lengths) is None:
        lengths = jnp.broadcast_to(real.sum(-1)[:, None], (batch, group))
    if prompt_kv is None:
        start = real.argmax(-1) if metadata.prompt_positions is None else None
        return _sharded_call(causal, [query, *kv], lengths, start)
    width, prompt_lengths = metadata.prompt_positions.shape[1], (metadata.prompt_positions >= 0).sum(-1)
    if not public and (not window or window >= width + length):
        return _sharded_call(_after_prompt, [query, *kv, *prompt_kv], lengths, prompt_lengths)

    # cuDNN can apply a sliding window only within one call, so prompt and response cannot be attended to
    # separately. Append each response to a temporary copy of its prompt instead.
    prompt = [jnp.zeros_like(query, shape=(batch, 1, query.shape[2], width, query.shape[4])), *prompt_kv]
    joined = [jnp.concatenate([x.repeat(group, 1), y], 3) for x, y in zip(prompt, [query, *kv], strict=True)]
    outputs = _sharded_call(causal, joined, prompt_lengths[:, None] + lengths, width - prompt_lengths)
    return outputs[:, :, :, width:]


def decode(
    query: jax.Array, kv: KeyValues, prompt_kv: KeyValues | None, metadata: AttentionMetadata
) -> jax.Array:
    """Computes one decoding step's attention through cuDNN, reading only the filled part of the KV cache.

    `prompt_kv` must be right-padded.
    """
    window = metadata.window
    if prompt_kv is None or (window and window < metadata.prompt_positions.shape[1] + kv.keys.shape[3]):
        return plain.decode(query, kv, prompt_kv, metadata)

    # Both cuDNN calls below use a layout in which the queries need not be copied.
    def over_cache(query: jax.Array, kv: KeyValues, lengths: jax.Array) -> list[jax.Array]:
        # Query heads that share a KV head are passed to cuDNN as several query tokens of one head.
        q, k, v = (jax.lax.collapse(x, 0, 2) for x in (query, *kv))
        q = q.reshape(len(q), k.shape[1], -1, q.shape[3])
        y, lse = _cudnn_attention((q, k, v), jnp.full(len(q), q.shape[2]), lengths, qkv_layout="BNTH")
        return [y.reshape(*query.shape[:3], -1), lse.reshape(query.shape[:3])]

    def over_prompt(query: jax.Array, kv: KeyValues, lengths: jax.Array) -> list[jax.Array]:
        (batch, group, heads), (k, v) = query.shape[:3], (x[:, 0].swapaxes(1, 2) for x in kv)
        y, lse = _cudnn_attention((query[:, :, :, 0], k, v), jnp.full(batch, group), lengths)
        # Transpose the log-sum-exp by indexing: XLA fuses a gather into the next operation, whereas a
        # transpose would launch a separate GPU kernel.
        return [y, lse.reshape(batch, -1)[:, np.arange(heads * group).reshape(heads, group).T]]

    rows, prompt_lengths = metadata.decode_batch, (metadata.prompt_positions >= 0).sum(-1)
    cache_part = plain.on_each_device(over_cache, [rows.cached.take(query), kv], [plain.cache_lengths(rows)])
    prompt_part = plain.on_each_device(over_prompt, [query, prompt_kv], [prompt_lengths])
    return _merged(rows.cached.put(cache_part), prompt_part, prompt_lengths)[0][:, :, :, None]


def _sharded_call(fn: Callable, arrays: list[jax.Array], *lengths: jax.Array | None) -> jax.Array:
    def on_device(arrays: list[jax.Array], lengths: tuple) -> jax.Array:
        return fn([x.swapaxes(2, 3) for x in arrays], *lengths).swapaxes(2, 3)

    return plain.on_each_device(on_device, [arrays], [lengths])


def _causal(
    qkv: list[jax.Array], lengths: jax.Array, start: jax.Array | None, window: int | None, public: bool
) -> jax.Array:
    """Runs causal self-attention on rows of `lengths` [B, G] tokens, which begin at `start` [B] or at 0."""
    qkv = [_masked(lengths, x if start is None else _roll(x, -start)) for x in qkv]
    if public:
        y = jax.nn.dot_product_attention(
            *map(_as_rows, qkv),
            scale=1.0,
            is_causal=True,
            query_seq_lengths=_row_lengths(lengths),
            key_value_seq_lengths=_row_lengths(lengths),
            local_window_size=(window - 1, 0) if window else None,
            implementation="cudnn",
        )
        y = _masked(lengths, _as_groups(y, qkv[0]))
    else:
        y = _masked(lengths, Call(qkv, lengths, lengths, causal=True, window=window).forward()[0])
    return y if start is None else _roll(y, start)


def _after_prompt(arrays: list[jax.Array], lengths: jax.Array, prompt_lengths: jax.Array) -> jax.Array:
    """`arrays` are the responses' q, k and v, and then the prompt's k and v."""
    # cuDNN needs right padding, so reverse the left-padded prompt. The order of its keys does not matter,
    # because every query attends to all of them.
    prompt = [_masked(prompt_lengths[:, None], x[:, :, ::-1]) for x in arrays[3:]]
    response = [_masked(lengths, x) for x in arrays[:3]]
    return _masked(lengths, _joint(response + prompt, lengths, prompt_lengths))


def _calls(arrays: list[jax.Array], lengths: jax.Array, prompt_lengths: jax.Array) -> tuple[Call, Call]:
    """Returns a call over the responses' keys, and one over the prompt's with all G responses in a row."""
    row = jax.lax.collapse(arrays[0], 1, 3)[:, None]
    over_prompt = Call([row, *arrays[3:]], jnp.full((len(row), 1), row.shape[2]), prompt_lengths[:, None])
    return Call(arrays[:3], lengths, lengths, causal=True), over_prompt


@jax.custom_vjp
def _joint(arrays: list[jax.Array], lengths: jax.Array, prompt_lengths: jax.Array) -> jax.Array:
    return _joint_forward(arrays, lengths, prompt_lengths)[0]


def _joint_forward(arrays: list[jax.Array], lengths: jax.Array, prompt_lengths: jax.Array) -> tuple:
    response_part, prompt_part = (call.forward() for call in _calls(arrays, lengths, prompt_lengths))
    prompt_part = [x.reshape(like.shape) for x, like in zip(prompt_part, response_part, strict=True)]
    y, lse = _merged([_masked(lengths, x) for x in response_part], prompt_part, prompt_lengths)
    return y, (arrays, lengths, prompt_lengths, y, lse)


def _merged(response: list[jax.Array], prompt: list[jax.Array], prompt_lengths: jax.Array) -> list[jax.Array]:
    """Merges attention over the response and attention over the prompt. Each is [output, log-sum-exp]."""
    prompt_lse = jnp.where(_has_keys(prompt_lengths, prompt[1]), prompt[1], MASKED)
    y, lse = Partial(*response).merged(Partial(prompt[0], prompt_lse))
    return [y.astype(response[0].dtype), lse]


def _joint_backward(saved: tuple, gradient: jax.Array) -> tuple:
    """Computes the gradients of attention that was split into a response call and a prompt call to cuDNN.

    Each call's backward pass is given the merged output and log-sum-exp, so that it uses the softmax over all
    the keys.
    """
    arrays, lengths, prompt_lengths, y, lse = saved
    over_responses, over_prompt = _calls(arrays, lengths, prompt_lengths)
    dq, dk, dv = over_responses.backward(y, lse, gradient)
    per_group = [jax.lax.collapse(x, 1, 3)[:, None] for x in (y, lse, gradient)]
    prompt_dq, *prompt_grads = over_prompt.backward(*per_group)
    dq += select(_has_keys(prompt_lengths, dq), prompt_dq.reshape(dq.shape))
    return [dq, dk, dv, *prompt_grads], None, None


_joint.defvjp(_joint_forward, _joint_backward)


def _cudnn_attention(
    qkv: Sequence[jax.Array],
    q_lengths: jax.Array,
    kv_lengths: jax.Array,
    causal: bool = False,
    **options: Any,
) -> Any:
    """Calls cuDNN on rows that have these numbers of queries and of keys.

    Returns the output, and the log-sum-exp of the scores as [batch, heads, queries].
    """
    # Use JAX's private function, because `jax.nn.dot_product_attention` rounds the log-sum-exp to bfloat16.
    from jax._src.cudnn.fused_attention_stablehlo import MaskType, dot_product_attention

    q, k, v = qkv
    q_lengths, kv_lengths = _row_lengths(q_lengths), _row_lengths(kv_lengths)
    mask = MaskType.PADDING_CAUSAL if causal else MaskType.PADDING
    return dot_product_attention(
        q, k, v, q_seqlen=q_lengths, kv_seqlen=kv_lengths, mask_type=mask, return_residual=True, **options
    )


def _as_rows(x: jax.Array) -> jax.Array:
    """Reshapes [B, G, T, ...] to [B x G, T, ...], and pads T to whole blocks."""
    x = jax.lax.collapse(x, 0, 2)
    return jnp.pad(x, [(0, 0), (0, -x.shape[1] % BLOCK)] + [(0, 0)] * (x.ndim - 2))


def _as_groups(x: jax.Array, like: jax.Array) -> jax.Array:
    return x[:, : like.shape[2]].reshape(*like.shape[:3], *x.shape[2:])


def _row_lengths(lengths: jax.Array) -> jax.Array:
    return jnp.maximum(lengths, 1).ravel().astype(jnp.int32)


def _masked(lengths: jax.Array, x: jax.Array) -> jax.Array:
    """Zeroes x [B, G, T, ...] beyond each row's length, which also zeroes the gradient there."""
    return select(jnp.expand_dims(jnp.arange(x.shape[2]) < lengths[..., None], range(3, x.ndim)), x)


def _has_keys(prompt_lengths: jax.Array, like: jax.Array) -> jax.Array:
    """Returns a mask that is false for prompts with no cached keys.

    A prompt's KV cache omits its last token, so the cache of a one-token prompt is empty.
    """
    return jnp.expand_dims(prompt_lengths > 0, range(1, like.ndim))


@jax.custom_vjp
def _roll(x: jax.Array, shift: jax.Array) -> jax.Array:
    """Rolls each row of x along the token axis by that row's `shift` [B].

    The backward pass rolls the gradient the other way, which avoids a scatter.
    """
    return jax.vmap(lambda row, n: row[:, (jnp.arange(row.shape[1]) - n) % row.shape[1]])(x, shift)


_roll.defvjp(lambda x, shift: (_roll(x, shift), shift), lambda shift, g: (_roll(g, -shift), None))
