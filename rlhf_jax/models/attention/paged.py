"""A decoding step's attention on TPUs, through the paged attention kernel of Pallas.

The kernel reads each response's KV cache where it lies. The prompt's cache is shared by a group, so it is
read once for all of them, and the two results are merged. Merging needs the softmax's statistics, which JAX's
`paged_attention` function discards, so this module launches that function's kernel itself.
"""

import functools
import math

import jax
import jax.numpy as jnp

from rlhf_jax.models.attention import plain
from rlhf_jax.models.attention.plain import MASKED, AttentionMetadata, KeyValues, Partial

MIN_PAGE, MAX_PAGE = 128, 512  # tokens
LANES, SUBLANES = 128, 8  # the shape of a TPU's vector register


def decode(
    query: jax.Array, cache: KeyValues, prompt_kv: KeyValues | None, metadata: AttentionMetadata
) -> jax.Array:
    """Computes the same as `plain.decode`. The kernel has no sliding window, so such layers use the loop."""
    slots = cache.keys.shape[3]
    unsupported = slots % MIN_PAGE or (metadata.window or slots) < slots
    read = None if unsupported else functools.partial(_read_cache, cap=metadata.cap)
    return plain.decode(query, cache, prompt_kv, metadata, paged=True, read_cache=read)


def _read_cache(query: jax.Array, cache: KeyValues, lengths: jax.Array, cap: float | None) -> Partial:
    """Attends to the filled pages of the responses' KV cache.

    Each KV head of each response is passed as a sequence of its own. The cache then already is an array of
    pages, and need not be transposed or copied.
    """
    from jax.experimental import pallas
    from jax.experimental.pallas import tpu
    from jax.experimental.pallas.ops.tpu.paged_attention import paged_attention_kernel as library

    *_, kv_heads, slots, size = cache.keys.shape
    page, queries = math.gcd(slots, MAX_PAGE), query.shape[2] // kv_heads
    keys, values = (x.reshape(1, -1, page, size) for x in cache)
    q = jnp.pad(query.reshape(-1, queries, size), ((0, 0), (0, -queries % SUBLANES), (0, 0)))

    kernel = functools.partial(
        library.paged_flash_attention_kernel_inline_seq_dim,
        batch_size=len(q),
        pages_per_sequence=slots // page,
        pages_per_compute_block=1,
        mask_value=MASKED,
        attn_logits_soft_cap=cap,
        megacore_mode=None,
    )
    block = pallas.BlockSpec((None, *q.shape[1:]), lambda _core, sequence, *_: (sequence, 0, 0))
    whole, buffers = pallas.BlockSpec(memory_space=pallas.ANY), tpu.VMEM((2, 1, page, size), keys.dtype)
    # Each None stands for the scales of a quantised cache.
    grid = tpu.PrefetchScalarGridSpec(
        num_scalar_prefetch=4,
        grid=(1, len(q), 1),  # cores, sequences, KV heads
        in_specs=[block, whole, None, whole, None],
        out_specs=[block] * 3,
        scratch_shapes=[buffers, None, buffers, None, *[tpu.SemaphoreType.DMA((2,))] * 2],
    )
    launch = pallas.pallas_call(
        kernel,
        [jax.ShapeDtypeStruct(q.shape, jnp.float32)] * 3,
        grid_spec=grid,
        compiler_params=tpu.CompilerParams(dimension_semantics=["arbitrary"] * 3),
        name="paged_attention",
    )
    tokens, page_table = jnp.maximum(lengths, 1).repeat(kv_heads), jnp.arange(keys.shape[1])
    buffer_index, is_first = jnp.zeros(1, int), jnp.ones(1, int)  # the kernel's own state
    scalars = (x.astype(jnp.int32) for x in (tokens, page_table, buffer_index, is_first))
    outputs = launch(*scalars, q, keys, None, values, None)
    y, peak, mass = (x[:, :queries].reshape(query.shape) for x in outputs)
    return Partial(y, peak[..., 0] + jnp.log(mass[..., 0]))
