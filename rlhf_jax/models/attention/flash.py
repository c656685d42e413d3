"""Three flash attention kernels (Dao et al. 2022): cuDNN for GPUs, splash for TPUs and tiled JAX for CPUs.

They compute causal self-attention without a bias, in memory that grows linearly with length. They take the
same arguments as `plain.attend`.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from rlhf_jax.arrays.masking import select
from rlhf_jax.arrays.packing import Packing
from rlhf_jax.models.attention import plain
from rlhf_jax.models.attention.plain import MASKED, AttentionMetadata, KeyValues, Partial, Segments
from rlhf_jax.models.matmul import einsum

# Sequence lengths are padded to a multiple of the kernel's block size.
CUDNN_BLOCK, SPLASH_BLOCK = 64, 128
# Queries or keys per tile of the CPU kernel. With smaller tiles, the loop's overhead dominates.
TILE = 128
NEVER = 2**30  # larger than any position or sequence id


# cuDNN attention. Its helpers take arrays [B, G, T, heads, head_dim]. They zero the outputs and gradients at
# padding, where cuDNN leaves them undefined.


def cudnn(
    query: jax.Array, kv: KeyValues, prompt_kv: KeyValues | None, metadata: AttentionMetadata
) -> jax.Array:
    """Computes the same as `plain.attend`, through cuDNN, which skips the masked blocks.

    cuDNN takes right-padded rows, and its causal mask aligns the first query with the first key. Responses to
    a shared prompt therefore need two calls: one over their own keys, and one in which all G of them read a
    single copy of the prompt's keys. The two results are merged using their log-sum-exps.
    """
    batch, group, _, length, _ = query.shape
    real, window = metadata.key_positions >= 0, metadata.window
    if (lengths := metadata.lengths) is None:
        lengths = jnp.broadcast_to(real.sum(-1)[:, None], (batch, group))
    if prompt_kv is None:
        start = real.argmax(-1) if metadata.prompt_positions is None else None
        return _sharded_call(functools.partial(_causal, window=window), [query, *kv], [lengths, start])
    width, prompt_lengths = metadata.prompt_positions.shape[1], (metadata.prompt_positions >= 0).sum(-1)
    if not window or window >= width + length:
        return _sharded_call(_after_prompt, [query, *kv, *prompt_kv], [lengths, prompt_lengths])

    # cuDNN can apply a sliding window only within one call, so prompt and response cannot be attended to
    # separately. Append each response to a temporary copy of its prompt instead.
    prompt = [jnp.zeros_like(query, shape=(batch, 1, query.shape[2], width, query.shape[4])), *prompt_kv]
    joined = [jnp.concatenate([x.repeat(group, 1), y], 3) for x, y in zip(prompt, [query, *kv], strict=True)]
    extents = [prompt_lengths[:, None] + lengths, width - prompt_lengths]
    return _sharded_call(functools.partial(_causal, window=window), joined, extents)[:, :, :, width:]


def cudnn_decode(
    query: jax.Array, kv: KeyValues, prompt_kv: KeyValues | None, metadata: AttentionMetadata
) -> jax.Array:
    """Computes one decoding step's attention through cuDNN, reading only the filled part of the KV cache.

    `prompt_kv` must be right-padded.
    """
    window = metadata.window
    if prompt_kv is None or (window and window < metadata.prompt_positions.shape[1] + kv.keys.shape[3]):
        return plain.decode(query, kv, prompt_kv, metadata)

    # Both cuDNN calls below use a layout in which the queries need not be copied.
    def over_cache(arrays: list[jax.Array], lengths: list[jax.Array]) -> list[jax.Array]:
        """Attends to the responses' KV cache.

        Query heads that share a KV head are passed to cuDNN as several query tokens of one head.
        """
        q, k, v = (jax.lax.collapse(x, 0, 2) for x in arrays)
        shape = arrays[0].shape[:3]
        q = q.reshape(len(q), k.shape[1], -1, q.shape[3])
        y, lse = _cudnn_attention(q, k, v, jnp.full(len(q), q.shape[2]), lengths[0], qkv_layout="BNTH")
        return [y.reshape(*shape, -1), lse.reshape(shape)]

    def over_prompt(arrays: list[jax.Array], lengths: list[jax.Array]) -> list[jax.Array]:
        q, *prompt = arrays
        batch, group, heads = q.shape[:3]
        prompt = [x[:, 0].swapaxes(1, 2) for x in prompt]
        y, lse = _cudnn_attention(q[:, :, :, 0], *prompt, jnp.full(batch, group), lengths[0])
        # Transpose the log-sum-exp by indexing: XLA fuses a gather into the next operation, whereas a
        # transpose would launch a separate GPU kernel.
        return [y, lse.reshape(batch, -1)[:, np.arange(heads * group).reshape(heads, group).T]]

    rows, prompt_lengths = metadata.decode_batch, (metadata.prompt_positions >= 0).sum(-1)
    cached = [rows.cached.take(query), *kv]
    cache_part = plain.on_each_device(over_cache, cached, [plain.cache_lengths(rows)], head_axis=2)
    prompt_part = plain.on_each_device(over_prompt, [query, *prompt_kv], [prompt_lengths], head_axis=2)
    return _merged(rows.cached.put(cache_part), prompt_part, prompt_lengths)[0][:, :, :, None]


def _sharded_call(fn: Callable, arrays: list[jax.Array], lengths: list[Any]) -> jax.Array:
    def on_device(arrays: list[jax.Array], lengths: list[Any]) -> jax.Array:
        return fn(*(x.swapaxes(2, 3) for x in arrays), *lengths).swapaxes(2, 3)

    return plain.on_each_device(on_device, arrays, lengths, head_axis=2)


def _causal(
    q: jax.Array, k: jax.Array, v: jax.Array, lengths: jax.Array, start: jax.Array | None, window: int | None
) -> jax.Array:
    """Runs causal self-attention through cuDNN.

    Sequence (b, g) has `lengths[b, g]` real tokens, starting at index `start[b]`, or 0 if `start` is None.
    """
    q, k, v = (_masked(lengths, x if start is None else _roll(x, -start)) for x in (q, k, v))
    y = _masked(lengths, _cudnn_call(q, k, v, lengths, lengths, causal=True, window=window)[0])
    return y if start is None else _roll(y, start)


def _after_prompt(*operands: jax.Array) -> jax.Array:
    q, k, v, prompt_keys, prompt_values, lengths, prompt_lengths = operands
    # cuDNN needs right padding, so reverse the left-padded prompt. The order of its keys does not matter,
    # because every query attends to all of them.
    prompt = [_masked(prompt_lengths[:, None], x[:, :, ::-1]) for x in (prompt_keys, prompt_values)]
    response = [_masked(lengths, x) for x in (q, k, v)]
    return _masked(lengths, _joint(response + prompt, lengths, prompt_lengths))


def _parts(arrays: list[jax.Array], lengths: jax.Array, prompt_lengths: jax.Array) -> list[tuple]:
    """Returns the arguments of two cuDNN calls: one over the responses' keys, one over the prompt's.

    In the second call, the queries of a prompt's G responses are concatenated into one row.
    """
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
    response_part, prompt_part = (_cudnn_call(*x) for x in _parts(arrays, lengths, prompt_lengths))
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
    response_args, prompt_args = _parts(arrays, lengths, prompt_lengths)
    dq, dk, dv = _cudnn_call(*response_args, backward=(y, lse, gradient))
    per_group = [jax.lax.collapse(x, 1, 3)[:, None] for x in (y, lse, gradient)]
    prompt_dq, *prompt_grads = _cudnn_call(*prompt_args, backward=per_group)
    dq += select(_has_keys(prompt_lengths, dq), prompt_dq.reshape(dq.shape))
    return [dq, dk, dv, *prompt_grads], None, None


_joint.defvjp(_joint_forward, _joint_backward)


def _cudnn_call(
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
        return jnp.pad(x, [(0, 0), (0, -x.shape[1] % CUDNN_BLOCK)] + [(0, 0)] * (x.ndim - 2))

    def groups(x: jax.Array, like: jax.Array) -> jax.Array:
        return x[:, : like.shape[2]].reshape(*like.shape[:3], *x.shape[2:])

    def call(*qkv: jax.Array) -> Any:
        return _cudnn_attention(*qkv, query_lengths, key_lengths, causal=causal, sliding_window_length=window)

    if backward is None:
        y, lse = call(*map(rows, (q, k, v)))
        return [groups(y, q), groups(lse.swapaxes(1, 2), q)]

    # JAX offers cuDNN's backward pass only through `jax.vjp`, which also traces a forward call and saves its
    # output and log-sum-exp. Replace these two residuals with the arrays in `backward`. The forward call is
    # then dead code, which XLA removes.
    (y, lse), vjp = jax.vjp(call, *map(rows, (q, k, v)))
    result, joint_lse, gradient = map(rows, backward)
    replacements = {id(y): result, id(lse): joint_lse.swapaxes(1, 2)}
    vjp = jax.tree.map(lambda x: replacements.pop(id(x), x), vjp)
    assert not replacements, "This version of JAX saves other arrays for cuDNN's backward pass."
    return list(map(groups, vjp((gradient, jnp.zeros_like(lse))), (q, k, v)))


def _cudnn_attention(*operands: jax.Array, causal: bool = False, **options: Any) -> Any:
    """Calls cuDNN's attention on `operands`: q, k, v, the query lengths and the key lengths.

    Returns the output, and the log-sum-exp of the scores as [batch, heads, queries].
    """
    # Use JAX's private function, because `jax.nn.dot_product_attention` rounds the log-sum-exp to bfloat16.
    from jax._src.cudnn.fused_attention_stablehlo import MaskType, dot_product_attention

    queries, keys = (jnp.maximum(x, 1).ravel().astype(jnp.int32) for x in operands[3:])
    mask = MaskType.PADDING_CAUSAL if causal else MaskType.PADDING
    q, k, v = operands[:3]
    return dot_product_attention(
        q, k, v, q_seqlen=queries, kv_seqlen=keys, mask_type=mask, return_residual=True, **options
    )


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


# Splash attention


def splash(
    query: jax.Array,
    kv: KeyValues,
    prompt_kv: KeyValues | None,
    metadata: AttentionMetadata,
    *,
    interpret: bool = False,
) -> jax.Array:
    """Runs splash attention on one sequence per prompt: the prompt, followed by all of its responses.

    A static mask hides the responses from each other, and the kernel skips fully masked blocks. Segment ids
    hide the padding.
    """
    from jax.experimental.pallas.ops.tpu import splash_attention as pallas

    batch, group, heads, length, size = query.shape

    def in_a_row(x: jax.Array) -> jax.Array:
        return x.swapaxes(1, 2).reshape(batch, x.shape[2], -1, size)

    q, (k, v) = in_a_row(query), map(in_a_row, kv)
    real_queries = jnp.tile(metadata.query_positions >= 0, group)
    real_keys = jnp.tile(metadata.key_positions >= 0, group)
    response_id, index = np.divmod(np.arange(group * length, dtype=np.int32), length)
    same_sequence, key_index = response_id[:, None] == response_id, index
    if prompt_kv is not None:
        k, v = (jnp.concatenate([x[:, 0], y], 2) for x, y in zip(prompt_kv, (k, v), strict=True))
        real_keys = jnp.concatenate([metadata.prompt_positions >= 0, real_keys], 1)
        prompt_width = metadata.prompt_positions.shape[1]
        same_sequence = np.pad(same_sequence, ((0, 0), (prompt_width, 0)), constant_values=True)
        key_index = np.concatenate([np.arange(-prompt_width, 0), index])
    mask = same_sequence & (key_index <= index[:, None])
    if metadata.window:
        # The prompt is left-padded, so no padding lies between it and a response. The distance between two
        # indices is therefore the distance between their positions.
        mask &= key_index > index[:, None] - metadata.window
    mask = np.pad(mask, [(0, -n % SPLASH_BLOCK) for n in mask.shape])
    # The kernel rejects a query whose keys are all masked, so let the padding queries see key 0.
    mask[group * length :, 0] = True
    rows, columns = (next(n for n in (512, 256, SPLASH_BLOCK) if extent % n == 0) for extent in mask.shape)
    blocks = pallas.BlockSizes(
        rows, columns, block_q_dkv=rows, block_kv_dkv=columns, block_q_dq=rows, block_kv_dq=columns
    )

    def on_device(qkv: list[jax.Array], real: list[jax.Array]) -> jax.Array:
        masks = pallas.MultiHeadMask([pallas.NumpyMask(mask)] * qkv[0].shape[1])
        kernel = pallas.make_splash_mha_single_device(
            masks, block_sizes=blocks, attn_logits_soft_cap=metadata.cap, interpret=interpret
        )
        return jax.vmap(kernel)(*qkv, pallas.SegmentIds(*(x.astype(jnp.int32) for x in real)))

    qkv = [_pad_for_splash(x, 2) for x in (q, k, v)]
    real = [_pad_for_splash(x, 1) for x in (real_queries, real_keys)]
    y = plain.on_each_device(on_device, qkv, real, head_axis=1)[:, :, : group * length]
    return y.reshape(batch, heads, group, length, size).swapaxes(1, 2)


def _pad_for_splash(x: jax.Array, axis: int) -> jax.Array:
    return jnp.pad(x, [(0, -size % SPLASH_BLOCK * (i == axis)) for i, size in enumerate(x.shape)])


# Tiled attention, which treats all of a device's packed tokens as one long row.


class Tiles(NamedTuple):
    """The block layout of tiled attention, with the (query block, key block) pairs to compute."""

    queries: Segments  # [query blocks, TILE x query heads per KV head]
    keys: Segments  # [key blocks, TILE]
    pairs: jax.Array  # [max pairs, 2], the indices of a query block and a key block
    needed: jax.Array  # the number of valid entries at the start of `pairs`


def worth_tiling(metadata: AttentionMetadata) -> bool:
    """Returns True if the rows are long enough for tiled attention to be faster than plain attention."""
    return metadata.key_positions.shape[1] > (2 * TILE if metadata.prompt_positions is None else TILE)


def as_one_row(metadata: AttentionMetadata) -> AttentionMetadata:
    """Describes a device's packed prompts and responses as one long sequence, with segment ids."""
    ids = _packed_ids(metadata)
    if metadata.prompt:
        ids = jax.tree.map(metadata.join, _packed_ids(metadata.prompt), ids)
    segments = Segments(*(x[:, 0] - 1 for x in ids))
    devices, size = segments.position.shape
    packing = Packing((devices, 1, size), devices, size)
    return AttentionMetadata(
        segments.position, segments.position, metadata.prompt_positions, packing=packing, segments=segments
    )


def _packed_ids(metadata: AttentionMetadata) -> Segments:
    """Returns the packed tokens' `Segments` plus 1, since packing fills with 0."""
    batch, group, length = metadata.packing.shape
    segments, real = _prompt_segments(metadata.key_positions), metadata.key_positions[:, None] >= 0
    if metadata.prompt_positions is not None:
        segments = segments._replace(sequence=batch + jnp.arange(batch * group).reshape(batch, group, 1))
    if metadata.lengths is not None:
        real &= jnp.arange(length) < metadata.lengths[..., None]
    real = jnp.broadcast_to(real, metadata.packing.shape)
    return Segments(*(metadata.packing.pack(jnp.where(real, x + 1, 0)) for x in segments))


def _prompt_segments(positions: jax.Array) -> Segments:
    """Builds the `Segments` [B, 1, P] of prompts from their positions [B, P]."""
    prompt_id = jnp.where(positions < 0, -1, jnp.arange(len(positions))[:, None])[:, None]
    return Segments(positions[:, None], prompt_id, prompt_id)


def tiled(
    query: jax.Array, kv: KeyValues, prompt_kv: KeyValues | None, metadata: AttentionMetadata
) -> jax.Array:
    """Runs flash attention in plain JAX. `metadata` comes from `as_one_row`.

    A loop visits only the tiles in which a query may attend to a key, and the backward pass recomputes their
    scores. Tokens are a tile's last axis, because head_dim is too short for XLA's CPU backend to vectorize.
    `prompt_kv` is not packed, and has one row per prompt.
    """
    arrays, segments = [query, *kv], [metadata.segments]
    if prompt_kv is not None:
        arrays = [query, *prompt_kv, *kv]
        segments = [_prompt_segments(metadata.prompt_positions), metadata.segments]
    on_device = functools.partial(_tiled_on_device, window=metadata.window, cap=metadata.cap)
    return plain.on_each_device(on_device, arrays, segments, head_axis=2)


def _tiled_on_device(
    arrays: list[jax.Array], segments: list[Segments], window: int | None, cap: float | None
) -> jax.Array:
    rows, _, heads, length, width = arrays[0].shape
    kv_heads = arrays[1].shape[2]

    def blocks(x: jax.Array, fill: int = 0) -> jax.Array:
        x = jnp.pad(x, [(0, -len(x) % TILE)] + [(0, 0)] * (x.ndim - 1), constant_values=fill)
        return x.reshape(-1, TILE, *x.shape[1:])

    def tokens_last(x: jax.Array) -> jax.Array:
        """Reshapes x to [blocks, KV heads, head_dim, tokens].

        Query heads that share a KV head are concatenated along the token axis.
        """
        x = blocks(x.swapaxes(2, 3).reshape(-1, kv_heads, x.shape[2] // kv_heads, width))
        return jax.lax.collapse(x.transpose(0, 2, 4, 3, 1), 3)

    segments = jax.tree.map(lambda x: blocks(x.ravel(), -1), segments)
    queries, keys = segments[-1], jax.tree.map(lambda *x: jnp.concatenate(x), *segments)
    q, k, v = (jnp.concatenate(list(map(tokens_last, x))) for x in (arrays[:1], arrays[1::2], arrays[2::2]))
    repeated = Segments(*(jnp.tile(x, heads // kv_heads) for x in queries))
    y = _tiled_attention(window, cap, q, k, v, Tiles(repeated, keys, *_visible_tiles(queries, keys, window)))
    y = y.reshape(*y.shape[:3], -1, TILE).transpose(0, 4, 1, 3, 2).reshape(-1, heads, width)
    return y[: rows * length].reshape(rows, 1, length, heads, width).swapaxes(2, 3)


def _visible_tiles(queries: Segments, keys: Segments, window: int | None) -> tuple[jax.Array, jax.Array]:
    """Returns the (query block, key block) pairs that attention must compute, and their count.

    Only each block's range of sequence ids and positions is checked, so some returned pairs may turn out to
    be fully masked.
    """

    def lowest(x: jax.Array) -> jax.Array:
        return jnp.where(x < 0, NEVER, x).min(-1)

    def among_keys(x: jax.Array) -> jax.Array:
        return (lowest(x)[:, None] <= keys.sequence.max(-1)) & (lowest(keys.sequence) <= x.max(-1)[:, None])

    needed = among_keys(queries.sequence) | among_keys(queries.prompt)
    needed = jnp.tril(needed, needed.shape[1] - len(needed))
    if window:
        needed &= lowest(queries.position)[:, None] - keys.position.max(-1) < window
    return jnp.argwhere(needed, size=needed.size), needed.sum()


def _tile_mask(tiles: Tiles, n: jax.Array, window: int | None) -> jax.Array:
    """Returns the attention mask [keys, queries] of the n-th (query block, key block) pair."""
    query = Segments(*(x[tiles.pairs[n, 0]] for x in tiles.queries))
    key = Segments(*(x[tiles.pairs[n, 1], :, None] for x in tiles.keys))
    distance = query.position - key.position
    mask = ((key.sequence == query.sequence) | (key.sequence == query.prompt)) & (distance >= 0)
    return mask & (distance < window) if window else mask


def _tile_matmul(a: jax.Array, b: jax.Array) -> jax.Array:
    return einsum("hik,hkj->hij", a, b.astype(a.dtype), jnp.float32)


def _put(arrays: list[jax.Array], blocks: list[jax.Array], places: list[jax.Array]) -> list[jax.Array]:
    return [jax.lax.dynamic_update_index_in_dim(*x, 0) for x in zip(arrays, blocks, places, strict=True)]


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _tiled_attention(
    window: int | None, cap: float | None, q: jax.Array, k: jax.Array, v: jax.Array, tiles: Tiles
) -> jax.Array:
    return _tiled_forward(window, cap, q, k, v, tiles)[0]


def _tiled_forward(
    window: int | None, cap: float | None, q: jax.Array, k: jax.Array, v: jax.Array, tiles: Tiles
) -> tuple:
    def add(n: jax.Array, accumulated: list[jax.Array]) -> list[jax.Array]:
        i, j = tiles.pairs[n]
        y, peak, mass = (x[i] for x in accumulated)
        scores = plain.capped(_tile_matmul(key_rows[j], q[i]), cap)
        scores = jnp.where(_tile_mask(tiles, n, window), scores, MASKED)
        new_peak = jnp.maximum(peak, scores.max(1, keepdims=True))
        p, rescale = jnp.exp(scores - new_peak), jnp.exp(peak - new_peak)
        y = rescale * y + _tile_matmul(v[j], p)
        mass = rescale * mass + p.sum(1, keepdims=True)
        return _put(accumulated, [y, new_peak, mass], [i] * 3)

    key_rows, zeros = k.mT, jnp.zeros_like(q, jnp.float32)
    # The running output, maximum score and softmax denominator. Starting the denominator at 1 avoids a
    # division by zero in blocks that the loop never visits.
    start = [zeros, zeros[:, :, :1] + MASKED, zeros[:, :, :1] + 1]
    y, peak, mass = jax.lax.fori_loop(0, tiles.needed, add, start)
    y = (y / mass).astype(q.dtype)
    return y, (q, k, v, tiles, y, peak + jnp.log(mass))


def _tiled_backward(window: int | None, cap: float | None, saved: tuple, dy: jax.Array) -> tuple:
    q, k, v, tiles, y, lse = saved
    expected = (y.astype(jnp.float32) * dy).sum(2, keepdims=True)

    def add(n: jax.Array, sums: list[jax.Array]) -> list[jax.Array]:
        i, j = tiles.pairs[n]
        scores = plain.capped(_tile_matmul(key_rows[j], q[i]), cap)
        p = jnp.exp(jnp.where(_tile_mask(tiles, n, window), scores - lse[i], MASKED))
        ds = p * (_tile_matmul(value_rows[j], dy[i]) - expected[i])
        ds = ds if cap is None else ds * (1 - (scores / cap) ** 2)
        dq, dk, dv = _tile_matmul(k[j], ds), _tile_matmul(q[i], ds.mT), _tile_matmul(dy[i], p.mT)
        return _put(sums, [sums[0][i] + dq, sums[1][j] + dk, sums[2][j] + dv], [i, j, j])

    # Transpose once, outside the loop, because a CPU matmul is slow with a transposed left operand.
    key_rows, value_rows = k.mT, v.mT
    zeros = [jnp.zeros_like(x, jnp.float32) for x in (q, k, v)]
    return *(x.astype(q.dtype) for x in jax.lax.fori_loop(0, tiles.needed, add, zeros)), None


_tiled_attention.defvjp(_tiled_forward, _tiled_backward)
