"""The gated delta rule (Yang et al. 2025). A head's state S is a matrix, and each token computes

    S <- exp(decay) S;    S <- S + write k (v - S^T k)^T;    y = S^T q

after a short causal convolution of q, k and v. Responses start from their prompt's final state.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from rlhf_jax.arrays.masking import select
from rlhf_jax.arrays.packing import DecodeBatch
from rlhf_jax.models.architecture import Recurrence
from rlhf_jax.models.attention.plain import AttentionMetadata, on_each_device
from rlhf_jax.models.matmul import einsum
from rlhf_jax.parallel.sharding import ROWS, constrain

CHUNK = 64  # tokens per chunk. Only the states between chunks are stored for the backward pass


class State(NamedTuple):
    matrix: jax.Array  # [B, G, value heads, key_dim, value_dim] in float32
    recent: jax.Array  # [B, G, kernel size - 1, channels], the causal convolution's latest inputs

    @classmethod
    def empty(cls, sizes: Recurrence, rows: tuple[int, ...], dtype: DTypeLike) -> "State":
        matrix = jnp.zeros((*rows, sizes.value_heads, sizes.key_dim, sizes.value_dim), jnp.float32)
        recent = jnp.zeros((*rows, sizes.convolution - 1, sum(sizes.widths)), dtype)
        return cls(constrain(matrix, ROWS, None, "tensor"), constrain(recent, ROWS))


def mix(
    inputs: Sequence[jax.Array],
    metadata: AttentionMetadata,
    prompt_state: State | None,
    *,
    cache: State | None,
    sizes: Recurrence,
    activation: Callable,
    taps: jax.Array,
) -> tuple[jax.Array, State]:
    """Runs the recurrence. Returns the packed output [..., value heads, value_dim] and the final state.

    `inputs` are three packed arrays: the concatenated qkv, the log decay, and the write strength (beta).
    If `cache` is given, runs one decoding step.
    """
    rows = [metadata.packing.unpack(x) for x in inputs]
    if cache is None:
        shape, real = rows[0].shape[:2], metadata.key_positions[:, None, :, None] >= 0
        start = prompt_state or State.empty(sizes, shape, rows[0].dtype)
        start = jax.tree.map(lambda x: jnp.broadcast_to(x, (*shape, *x.shape[2:])), start)
        y, state = _run(sizes, activation, taps, start, *(select(real, x) for x in rows))
        if metadata.lengths is not None:  # the convolution's latest inputs come before the right padding
            latest = metadata.lengths[..., None, None] + jnp.arange(sizes.convolution - 1)[:, None]
            history = jnp.concatenate([start.recent, rows[0]], 2)
            state = state._replace(recent=jnp.take_along_axis(history, latest, 2))
        return metadata.packing.pack(y), state
    batch = metadata.decode_batch
    rows, slots, active = batch.cached.take((rows, batch.slots, batch.active))
    start = where(slots == 0, _prompt_states(prompt_state, batch), cache)
    y, state = _run(sizes, activation, taps, start, *rows)
    return metadata.packing.pack(batch.cached.put(y)), where(active, state, cache)


def where(rows: jax.Array, yes: State, no: State) -> State:
    """Takes the state `yes` where `rows` [B, G] is true, and `no` elsewhere."""
    return jax.tree.map(lambda a, b: jnp.where(jnp.expand_dims(rows, range(2, a.ndim)), a, b), yes, no)


def _prompt_states(prompt_state: Any, rows: DecodeBatch) -> State:
    """Returns, for each row of the decoding cache, the final recurrent state of that row's prompt.

    A row and its prompt are on the same device, so no communication is needed.
    """
    if (packing := rows.cached.packing).sources is None:
        return prompt_state

    def taken(x: jax.Array) -> jax.Array:
        local = x.reshape(packing.devices, -1, *x.shape[1:])
        states = jax.vmap(lambda x, at: x.at[at].get(mode="clip"))(local, packing.sources // packing.shape[1])
        return jax.lax.collapse(states, 0, 2)

    return jax.tree.map(taken, prompt_state)


def _run(
    sizes: Recurrence, activation: Callable, taps: jax.Array, start: State, x: jax.Array, *gates: jax.Array
) -> tuple[jax.Array, State]:
    """Runs the convolution and the delta rule on [B, G, T, ...] inputs, from the state `start`.

    Inputs must be 0 at padding, so that padding leaves the state matrix unchanged.
    """
    length, repeats = x.shape[2], sizes.value_heads // sizes.key_heads
    history = jnp.concatenate([start.recent, x], 2)
    taps = taps.astype(x.dtype).astype(jnp.float32)
    mixed = activation(sum(history[:, :, i : i + length] * tap for i, tap in enumerate(taps)))
    q, k, v = jnp.split(mixed, [sizes.widths[0], 2 * sizes.widths[0]], -1)

    def unit(x: jax.Array) -> jax.Array:
        x = x.reshape(*x.shape[:3], sizes.key_heads, sizes.key_dim)
        return (x * jax.lax.rsqrt((x * x).sum(-1, keepdims=True) + 1e-6)).repeat(repeats, 3)

    v = v.reshape(*v.shape[:3], sizes.value_heads, sizes.value_dim)
    arrays = [y.swapaxes(2, 3) for y in (unit(q) * sizes.key_dim**-0.5, unit(k), v, *gates)]
    y, matrix = on_each_device(_one_token if length == 1 else _in_chunks, [arrays, start.matrix], [])
    return y.swapaxes(2, 3).astype(x.dtype), State(matrix, history[:, :, length:])


def _one_token(arrays: list[jax.Array], matrix: jax.Array) -> tuple[jax.Array, jax.Array]:
    q, k, v, decay, write = arrays
    q, k = q.swapaxes(-1, -2), k.swapaxes(-1, -2)
    matrix *= jnp.exp(decay)[..., None]
    matrix += k * write[..., None] * (v - (k * matrix).sum(-2, keepdims=True))
    return (q * matrix).sum(-2, keepdims=True), matrix


def _in_chunks(arrays: list[jax.Array], matrix: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Runs the delta rule chunk by chunk. Solving one triangular system gives all of a chunk's updates."""
    length = arrays[0].shape[3]
    count = -(-length // CHUNK)
    size = -(-length // count) if count else 1
    causal = jnp.tri(size, dtype=bool)

    def cut(x: jax.Array) -> jax.Array:
        x = jnp.pad(x, [(0, (count * size - length) * (axis == 3)) for axis in range(x.ndim)])
        return jnp.moveaxis(x.reshape(*x.shape[:3], count, size, *x.shape[4:]), 3, 0)

    @jax.checkpoint
    def chunk(matrix: jax.Array, inputs: list[jax.Array]) -> tuple[jax.Array, jax.Array]:
        q, k, v, decay, write = inputs
        total, write = decay.cumsum(-1), write[..., None]
        fading = jnp.exp(jnp.where(causal, total[..., :, None] - total[..., None, :], -jnp.inf))
        kept = jnp.exp(total)[..., None]

        def read(x: jax.Array) -> tuple[jax.Array, jax.Array]:
            """Returns x S and the causally masked x K^T, both with decay applied.

            x is the chunk's queries or keys, K is its keys, and S is the state matrix at its start.
            """
            return kept * einsum("...tk,...kv->...tv", x, matrix), fading * einsum("...tk,...sk->...ts", x, k)

        (k_read, overlaps), (q_read, weights) = read(k), read(q)
        writes = jax.scipy.linalg.solve_triangular(
            write * overlaps, write * (v - k_read), lower=True, unit_diagonal=True
        )
        added = einsum("...tk,...tv->...kv", k * fading[..., -1, :, None], writes)
        return kept[..., -1:, :] * matrix + added, q_read + einsum("...ts,...sv->...tv", weights, writes)

    matrix, y = jax.lax.scan(chunk, matrix, [cut(x) for x in arrays])
    return jax.lax.collapse(jnp.moveaxis(y, 0, 3), 3, 5)[:, :, :, :length], matrix
