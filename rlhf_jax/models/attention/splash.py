"""Flash attention for TPUs, through the splash kernel of Pallas. It is causal, and has no bias."""

import math

import jax
import jax.numpy as jnp

from rlhf_jax.models.attention import plain
from rlhf_jax.models.attention.plain import AttentionMetadata, KeyValues

LANES, MAX_BLOCK = 128, 512  # a block's side is a multiple of the first, and at most the second


def attend(
    query: jax.Array, kv: KeyValues, prompt_kv: KeyValues | None, metadata: AttentionMetadata
) -> jax.Array:
    """Runs splash attention on one sequence per prompt: the prompt, followed by all of its responses.

    A static mask hides the responses from each other, and the kernel skips fully masked blocks. Segment ids
    hide the padding.
    """
    from jax.experimental.pallas.ops.tpu import splash_attention as pallas

    from rlhf_jax.models.attention.splash_mask import GroupMask

    batch, group, heads, length, size = query.shape

    def in_a_row(x: jax.Array) -> jax.Array:
        return x.swapaxes(1, 2).reshape(batch, x.shape[2], -1, size)

    q, (k, v) = in_a_row(query), map(in_a_row, kv)
    real_queries = jnp.tile(metadata.query_positions >= 0, group)
    real_keys = jnp.tile(metadata.key_positions >= 0, group)
    if prompt_kv is not None:
        k, v = (jnp.concatenate([x[:, 0], y], 2) for x, y in zip(prompt_kv, (k, v), strict=True))
        real_keys = jnp.concatenate([metadata.prompt_positions >= 0, real_keys], 1)
    prompt_width, rows, columns = k.shape[2] - q.shape[2], _block(q.shape[2]), _block(k.shape[2])
    q, k, v = (_padded(x, 2) for x in (q, k, v))
    mask = GroupMask(prompt_width, group, length, metadata.window, (q.shape[2], k.shape[2]))
    blocks = pallas.BlockSizes(
        rows, columns, block_q_dkv=rows, block_kv_dkv=columns, block_q_dq=rows, block_kv_dq=columns
    )

    def on_device(qkv: list[jax.Array], real: list[jax.Array]) -> jax.Array:
        masks = pallas.MultiHeadMask([mask] * qkv[0].shape[1])
        kernel = pallas.make_splash_mha_single_device(
            masks, block_sizes=blocks, attn_logits_soft_cap=metadata.cap
        )
        return jax.vmap(kernel)(*qkv, pallas.SegmentIds(*(x.astype(jnp.int32) for x in real)))

    real = [_padded(x, 1) for x in (real_queries, real_keys)]
    y = plain.on_each_device(on_device, [[q, k, v]], [real], head_axis=1)[:, :, : group * length]
    return y.reshape(batch, heads, group, length, size).swapaxes(1, 2)


def _block(tokens: int) -> int:
    """Returns the smallest block size that covers `tokens` in as few blocks as `MAX_BLOCK` would."""
    return LANES * math.ceil(tokens / math.ceil(tokens / MAX_BLOCK) / LANES)


def _padded(x: jax.Array, axis: int) -> jax.Array:
    padding = -x.shape[axis] % _block(x.shape[axis])
    return jnp.pad(x, [(0, padding * (i == axis)) for i in range(x.ndim)])
