"""Fused attention for whole sequences: cuDNN's on a GPU, and the Pallas splash kernel on a TPU.

Each takes and returns what `attention.attend` does, for causal self-attention without a bias. Decoding steps
and other models stay with `attend`.
"""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

from rlhf_jax import sharding
from rlhf_jax.errors import UserError
from rlhf_jax.models.architecture import Architecture, Relative
from rlhf_jax.models.attention import KeyValues, Span, attend, visible
from rlhf_jax.models.positions import positions_of

PLAIN = "plain"
CHOICES = ("auto", PLAIN, "cudnn", "splash")
LANES = 128  # lengths are padded to a multiple of this


def splash(
    query: jax.Array,
    own: KeyValues,
    memory: KeyValues | None,
    span: Span,
    window: int | None,
    *,
    interpret: bool = False,
) -> jax.Array:
    """A group is one sequence: the prompt's keys, then each response's, which sees no other response.

    The kernel skips the blocks that this fixed mask hides. Segment ids hide the padding.
    """
    from jax.experimental.pallas.ops.tpu import splash_attention as pallas

    batch, group, heads, length, size = query.shape

    def in_a_row(x: jax.Array) -> jax.Array:
        return x.swapaxes(1, 2).reshape(batch, x.shape[2], -1, size)

    q, (k, v) = in_a_row(query), map(in_a_row, own)
    real_queries, real_keys = (jnp.tile(x >= 0, group) for x in (span.queries, span.keys))
    owner, place = np.divmod(np.arange(group * length, dtype=np.int32), length)
    same, key_place = owner[:, None] == owner, place
    if memory is not None and span.memory is not None:
        k, v = (jnp.concatenate([x[:, 0], y], 2) for x, y in zip(memory, (k, v), strict=True))
        real_keys, before = jnp.concatenate([span.memory >= 0, real_keys], 1), span.memory.shape[1]
        same = np.pad(same, ((0, 0), (before, 0)), constant_values=True)
        key_place = np.concatenate([np.arange(-before, 0), place])
    mask = same & (key_place <= place[:, None])
    if window:  # a left-padded prompt touches its response, so places are as far apart as positions
        mask &= key_place > place[:, None] - window
    mask = np.pad(mask, [(0, -n % LANES) for n in mask.shape])
    mask[group * length :, 0] = True  # the kernel refuses a query that sees nothing
    rows, columns = (next(n for n in (512, 256, LANES) if total % n == 0) for total in mask.shape)
    blocks = pallas.BlockSizes(
        rows, columns, block_q_dkv=rows, block_kv_dkv=columns, block_q_dq=rows, block_kv_dq=columns
    )

    def on_device(q: jax.Array, k: jax.Array, v: jax.Array, *real: jax.Array) -> jax.Array:
        masks = pallas.MultiHeadMask([pallas.NumpyMask(mask)] * q.shape[1])
        kernel = pallas.make_splash_mha_single_device(masks, block_sizes=blocks, interpret=interpret)
        return jax.vmap(kernel)(q, k, v, pallas.SegmentIds(*(x.astype(jnp.int32) for x in real)))

    padded = [_padded(x, 2) for x in (q, k, v)], [_padded(x, 1) for x in (real_queries, real_keys)]
    y = _on_each_device(on_device, *padded)[:, :, : group * length]
    return y.reshape(batch, heads, group, length, size).swapaxes(1, 2)


def cudnn(
    query: jax.Array,
    own: KeyValues,
    memory: KeyValues | None,
    span: Span,
    window: int | None,
    *,
    implementation: str = "cudnn",
) -> jax.Array:
    """Each response is a sequence, behind a passing copy of its prompt's keys: cuDNN skips no blocks."""
    group, length = query.shape[1], query.shape[3]
    (k, v), positions = own, span.keys
    if memory is not None and span.memory is not None:
        k, v = (jnp.concatenate([x.repeat(group, 1), y], 3) for x, y in zip(memory, own, strict=True))
        positions = jnp.concatenate([span.memory, positions], 1)
    mask = _padded(_padded(visible(span.queries, positions, causal=True, window=window), 1), 2)
    mask = mask.at[:, :, 0].max(~mask.any(-1))  # padding sees something, so that it gets no NaN

    def on_device(q: jax.Array, k: jax.Array, v: jax.Array, mask: jax.Array) -> jax.Array:
        y = jax.nn.dot_product_attention(
            *(x.swapaxes(1, 2) for x in (q, k, v)),
            mask=mask[:, None],
            scale=1.0,
            implementation=implementation,  # type: ignore[call-overload]
        )
        return y.swapaxes(1, 2)

    rows = [_padded(jax.lax.collapse(x, 0, 2), 2) for x in (query, k, v)]
    return _on_each_device(on_device, rows, [mask.repeat(group, 0)])[:, :, :length].reshape(query.shape)


KERNELS: dict[str, Callable[..., jax.Array]] = {"splash": splash, "cudnn": cudnn}


def _padded(x: jax.Array, axis: int) -> jax.Array:
    return jnp.pad(x, [(0, -size % LANES * (i == axis)) for i, size in enumerate(x.shape)])


def _on_each_device(fn: Callable[..., jax.Array], qkv: list[jax.Array], masks: list[jax.Array]) -> jax.Array:
    """The compiler cannot split a kernel, so each device calls it on its own rows and heads."""
    if jax.sharding.get_abstract_mesh().size <= 1:
        return fn(*qkv, *masks)
    heads, rows = (sharding.fit(qkv[1].shape, axes) for axes in ((sharding.ROWS, "tensor"), (sharding.ROWS,)))
    specs = (heads,) * len(qkv) + (rows,) * len(masks)
    return jax.shard_map(fn, in_specs=specs, out_specs=heads, check_vma=False)(*qkv, *masks)


def choose(wanted: str, arch: Architecture, dtype: jnp.dtype) -> tuple[str, str]:
    """The kernel for a model on these devices, and if it is the plain one, why."""
    if wanted == PLAIN:
        return PLAIN, "model.attention asks for it"
    platform = jax.default_backend()
    kernel = {"gpu": "cudnn", "tpu": "splash"}.get(platform, PLAIN) if wanted == "auto" else wanted
    if kernel == PLAIN:
        return PLAIN, f"there is no fused kernel for the {platform.upper()}"
    if not arch.causal or arch.encoder or isinstance(arch.positions, Relative):
        obstacle: str | None = "the fused kernels serve decoder-only models"
    elif kernel == "cudnn" and dtype != jnp.bfloat16:
        obstacle = "cuDNN needs model.dtype = 'bfloat16'"
    else:
        obstacle = _trial(kernel, arch.heads, arch.kv_heads, arch.head_dim, jnp.dtype(dtype))
    if obstacle and wanted != "auto":
        raise UserError(f"model.attention is {wanted!r}, but {obstacle}. Choose 'auto' or 'plain'.")
    return (PLAIN, obstacle) if obstacle else (kernel, "")


@functools.cache
def _trial(kernel: str, heads: int, kv_heads: int, size: int, dtype: jnp.dtype) -> str | None:
    """What a driver and a chip accept varies, so the kernel must first match `attend` on a small case."""
    random = np.random.default_rng(0)
    shapes = [(2, 2, heads, 9, size), *[(2, 2, kv_heads, 9, size)] * 2, *[(2, 1, kv_heads, 20, size)] * 2]
    arrays = [random.normal(0, size**-0.25, shape).astype(dtype) for shape in shapes]

    def with_gradients(fn: Callable[..., jax.Array], arrays: list[jax.Array]) -> list[jax.Array]:
        remembered = positions_of(jnp.arange(20) >= jnp.array([[0], [7]]))
        positions = remembered[:, -1:] + 1 + jnp.arange(9)
        span = Span(positions, positions, remembered)
        y, back = jax.vjp(lambda q, *kv: fn(q, KeyValues(*kv[:2]), KeyValues(*kv[2:]), span), *arrays)
        return [x.astype(jnp.float32) for x in (y, *back(arrays[0]))]

    def run(fn: Callable[..., jax.Array]) -> list[np.ndarray]:
        with jax.set_mesh(sharding.mesh_of(jax.local_devices()[:1])):
            return jax.device_get(jax.jit(functools.partial(with_gradients, fn))(arrays))

    try:
        found = run(functools.partial(KERNELS[kernel], window=None))
    except Exception as error:  # JAX, Pallas, XLA and cuDNN each raise their own kinds
        return f"{kernel} does not run here ({str(error).strip().partition(chr(10))[0][:200]})"
    expected = run(functools.partial(attend, causal=True))
    errors = [abs(a - b).max() / abs(b).max() for a, b in zip(found, expected, strict=True)]
    return None if np.max(errors) < 0.05 else f"{kernel} disagrees with plain attention here"
