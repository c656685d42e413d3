"""Chooses the attention kernel: cuDNN on a GPU, Pallas splash attention on a TPU, and tiled JAX on a CPU.

These kernels support only causal self-attention without a bias; other models use `attention.attend`. The
cuDNN and splash kernels take and return the same arrays as `attend`.
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np

from rlhf_jax.arrays.masking import select
from rlhf_jax.arrays.packing import DecodeBatch
from rlhf_jax.errors import UserError
from rlhf_jax.models import cached
from rlhf_jax.models.architecture import Architecture, Relative
from rlhf_jax.models.attention import Kernel, KeyValues, Span, attend, on_each_device
from rlhf_jax.models.cudnn import cudnn, decode
from rlhf_jax.models.positions import positions_of
from rlhf_jax.parallel import sharding

PLAIN = "plain"
CHOICES = ("auto", PLAIN, "cudnn", "splash", "tiled")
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
    """Runs splash attention on each group as one sequence: the prompt, then all of its responses.

    A static mask hides the responses from each other, and the kernel skips the blocks that it covers. Segment
    ids hide the padding.
    """
    from jax.experimental.pallas.ops.tpu import splash_attention as pallas

    batch, group, heads, length, size = query.shape

    def in_a_row(x: jax.Array) -> jax.Array:
        return x.swapaxes(1, 2).reshape(batch, x.shape[2], -1, size)

    q, (k, v) = in_a_row(query), map(in_a_row, own)
    real_queries, real_keys = (jnp.tile(x >= 0, group) for x in (span.queries, span.keys))
    response_id, index = np.divmod(np.arange(group * length, dtype=np.int32), length)
    same_sequence, key_index = response_id[:, None] == response_id, index
    if memory is not None and span.memory is not None:
        k, v = (jnp.concatenate([x[:, 0], y], 2) for x, y in zip(memory, (k, v), strict=True))
        real_keys, prompt_width = jnp.concatenate([span.memory >= 0, real_keys], 1), span.memory.shape[1]
        same_sequence = np.pad(same_sequence, ((0, 0), (prompt_width, 0)), constant_values=True)
        key_index = np.concatenate([np.arange(-prompt_width, 0), index])
    mask = same_sequence & (key_index <= index[:, None])
    if window:  # the prompt is left-padded, so distances between indices equal those between positions
        mask &= key_index > index[:, None] - window
    mask = np.pad(mask, [(0, -n % LANES) for n in mask.shape])
    mask[group * length :, 0] = True  # the kernel rejects a query whose keys are all masked
    rows, columns = (next(n for n in (512, 256, LANES) if total % n == 0) for total in mask.shape)
    blocks = pallas.BlockSizes(
        rows, columns, block_q_dkv=rows, block_kv_dkv=columns, block_q_dq=rows, block_kv_dq=columns
    )

    def on_device(qkv: list[jax.Array], real: list[jax.Array]) -> jax.Array:
        masks = pallas.MultiHeadMask([pallas.NumpyMask(mask)] * qkv[0].shape[1])
        kernel = pallas.make_splash_mha_single_device(
            masks, block_sizes=blocks, attn_logits_soft_cap=span.cap, interpret=interpret
        )
        return jax.vmap(kernel)(*qkv, pallas.SegmentIds(*(x.astype(jnp.int32) for x in real)))

    padded = [_padded(x, 2) for x in (q, k, v)], [_padded(x, 1) for x in (real_queries, real_keys)]
    y = on_each_device(on_device, *padded, head_axis=1)[:, :, : group * length]
    return y.reshape(batch, heads, group, length, size).swapaxes(1, 2)


KERNELS: dict[str, Kernel] = {"splash": splash, "cudnn": cudnn}
# Kernels for one decoding step. The plain one is unpaged: a loop over pages makes a GPU wait for the host.
DECODING_KERNELS: dict[str, Kernel] = {
    PLAIN: cached.whole,
    "splash": cached.paged,
    "cudnn": decode,
    "tiled": cached.paged,
}


def _padded(x: jax.Array, axis: int) -> jax.Array:
    return jnp.pad(x, [(0, -size % LANES * (i == axis)) for i, size in enumerate(x.shape)])


def choose(wanted: str, arch: Architecture, dtype: jnp.dtype) -> tuple[str, str]:
    """Returns the kernel to use on the mesh's devices and, if that is the plain one, the reason."""
    if wanted == PLAIN:
        return PLAIN, "model.attention asks for it"
    device = sharding.device()
    kernel = {"gpu": "cudnn", "tpu": "splash"}.get(device.platform, "tiled") if wanted == "auto" else wanted
    if not arch.causal or arch.encoder or isinstance(arch.positions, Relative):
        obstacle: str | None = "the fused kernels serve decoder-only models"
    elif kernel == "tiled":  # ordinary JAX, so it needs no trial run
        obstacle = None
    elif kernel == "cudnn" and arch.attention_cap:
        obstacle = "cuDNN's kernel cannot cap the attention scores"
    elif dtype != jnp.bfloat16 and wanted != "splash":  # splash takes float32, but rounds in its matmuls
        obstacle = "the fused kernel needs model.dtype = 'bfloat16'"
    else:
        shape, windowed = (arch.heads, arch.kv_heads, arch.head_dim), any(x.window for x in arch.blocks)
        obstacle = _trial(kernel, device.device_kind, shape, windowed, jnp.dtype(dtype))
    if obstacle and wanted != "auto":
        raise UserError(f"model.attention is {wanted!r}, but {obstacle}. Choose 'auto' or 'plain'.")
    return (PLAIN, obstacle) if obstacle else (kernel, "")


@functools.cache
def _trial(
    kernel: str, device_kind: str, shape: tuple[int, int, int], windowed: bool, dtype: jnp.dtype
) -> str | None:
    """Returns the reason why the kernel is unusable, or None if it works.

    Drivers and chips vary, so the kernel must match `attend` on a small input. For a device that is not
    attached, the kernel is only traced, which still catches shapes that JAX rejects.
    """
    (heads, kv_heads, size), random = shape, np.random.default_rng(0)
    shapes = [(3, g, h, t, size) for g, t in ((2, 9), (1, 20)) for h in (heads, kv_heads, kv_heads)]
    arrays = [random.normal(0, size**-0.25, shape).astype(dtype) for shape in shapes]

    def with_gradients(fn: Kernel, step: Kernel, arrays: list[jax.Array]) -> list[jax.Array]:
        memory = positions_of(jnp.arange(20) >= jnp.array([[0], [7], [20]]))
        slots, lengths = memory[:, -1:] + 1 + jnp.arange(9), jnp.array([[9, 4], [1, 9], [6, 2]])
        spans = Span(slots, slots, memory, lengths=lengths), Span(memory, memory)
        real = (jnp.arange(9) < lengths[..., None])[:, :, None], (memory >= 0)[:, None, None]

        def run(arrays: list[jax.Array], window: int | None) -> list[jax.Array]:
            response_kv, prompt = KeyValues(*arrays[1:3]), KeyValues(*arrays[4:])
            outputs = [fn(arrays[0], response_kv, prompt, spans[0], window=window)]
            outputs += [fn(arrays[3], prompt, None, spans[1], window=window)]
            return [select(mask[..., None], y) for mask, y in zip(real, outputs, strict=True)]

        response_kv, prompt = KeyValues(*arrays[1:3]), KeyValues(*(x[:, :, :, ::-1] for x in arrays[4:]))
        step_span = Span(slots[:, 4:5], slots, memory[:, ::-1], rows=DecodeBatch.together(4, (3, 2)))
        results = [step(arrays[0][:, :, :, 4:5], response_kv, prompt, step_span, window=None)]
        for window in (None, 12) if windowed else (None,):
            outputs, vjp = jax.vjp(functools.partial(run, window=window), arrays)
            results += outputs + vjp(arrays[::3])[0]
        return [x.astype(jnp.float32) for x in results]

    reference = functools.partial(attend, causal=True)
    fused = jax.jit(functools.partial(with_gradients, KERNELS[kernel], DECODING_KERNELS[kernel]))
    plain = jax.jit(functools.partial(with_gradients, reference, cached.whole))
    local_device = jax.local_devices()[0]
    with jax.set_mesh(sharding.mesh_of([local_device])):
        try:
            if local_device.device_kind != device_kind:
                fused.trace(arrays)
                return None
            outputs = jax.device_get(fused(arrays))
        except Exception as error:  # JAX, Pallas, XLA and cuDNN each raise their own kinds
            return f"{kernel} does not run here ({str(error).strip().partition(chr(10))[0][:200]})"
        expected = jax.device_get(plain(arrays))
    errors = [abs(a - b).max() / abs(b).max() for a, b in zip(outputs, expected, strict=True)]
    return None if np.max(errors) < 0.05 else f"{kernel} disagrees with plain attention here"
