"""Attention behind one interface: a layer calls `self_attention` with the kernel that `choose` picked.

Layers pass packed tokens, [devices, 1, tokens, width]. Kernels take padded rows, [B, G, heads, T, head_dim].
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from rlhf_jax.arrays.masking import select
from rlhf_jax.arrays.packing import DecodeBatch
from rlhf_jax.errors import UserError
from rlhf_jax.models.architecture import Architecture, Relative, Rotary
from rlhf_jax.models.attention import flash, plain
from rlhf_jax.models.attention.plain import AttentionMetadata, KeyValues
from rlhf_jax.parallel import sharding

Kernel = Callable[..., jax.Array]  # takes the arguments of `plain.attend`
PLAIN = "plain"
CHOICES = ("auto", PLAIN, "cudnn", "splash", "tiled")
KERNELS: dict[str, Kernel] = {"splash": flash.splash, "cudnn": flash.cudnn}
# Attention kernels for one decoding step. "plain" reads the whole KV cache at once, because a loop over only
# the filled pages would stall a GPU.
DECODING_KERNELS: dict[str, Kernel] = {
    PLAIN: plain.decode,
    "cudnn": flash.cudnn_decode,
    "splash": functools.partial(plain.decode, paged=True),
    "tiled": functools.partial(plain.decode, paged=True),
}


def self_attention(
    qkv: Sequence[jax.Array],
    metadata: AttentionMetadata,
    prompt_kv: KeyValues | None,
    *,
    cache: KeyValues | None,
    arch: Architecture,
    kernel: str,
    qk_norms: Sequence[Callable[[jax.Array], jax.Array]] = (),
) -> tuple[jax.Array, KeyValues]:
    """Computes self-attention on packed tokens, which also attend to the prompt's keys and values.

    Returns the output, and the tokens' keys and values. If the responses' KV `cache` is given, the call is
    one decoding step, and returns the output and the updated cache.
    """
    in_tiles = kernel == "tiled" and cache is None and flash.worth_tiling(metadata)
    if metadata.prompt is not None and not in_tiles:
        attend = functools.partial(self_attention, cache=cache, arch=arch, kernel=kernel, qk_norms=qk_norms)
        return prompt_first(attend, qkv, metadata, prompt_kv)
    if prompt_kv is not None and not prompt_kv.keys.size:
        # A one-token prompt has no cached keys, because a prompt's KV cache omits its last token.
        prompt_kv = None

    layout = flash.as_one_row(metadata) if in_tiles else metadata
    layout = layout._replace(window=arch.window, cap=arch.attention_cap)
    query, key, value = (split_heads(x, layout, arch) for x in qkv)
    if qk_norms:
        query, key = qk_norms[0](query), qk_norms[1](key)
    if isinstance(arch.positions, Rotary) and arch.positions.frequencies:
        query, key = (_rotate(x, layout.query_positions, arch.positions) for x in (query, key))
    kv = KeyValues(key, value)

    run: Kernel = functools.partial(plain.attend, causal=arch.causal)
    if cache is not None:
        kv = plain.write_cache(cache, kv, layout.decode_batch)
        run = DECODING_KERNELS[kernel]
    elif in_tiles:
        run = flash.tiled
    elif kernel in KERNELS and query.size:
        run = KERNELS[kernel]
    y = run(_scaled(query, arch), kv, prompt_kv, layout)

    if in_tiles:
        # For the tiled kernel, prompt and response tokens were packed into one row. Extract the responses'
        # keys and values as padded rows, which is the form that callers expect.
        packed = (metadata.split(_merge_heads(x, layout))[1] for x in kv)
        kv = KeyValues(*(split_heads(x, metadata, arch) for x in packed))
    return _merge_heads(y, layout), kv


def cross_attention(
    query: jax.Array, encoder_kv: KeyValues, metadata: AttentionMetadata, arch: Architecture
) -> jax.Array:
    """Computes cross-attention from packed queries to the encoder's output, always with the plain kernel."""
    query = _scaled(split_heads(query, metadata, arch), arch)
    return _merge_heads(plain.attend(query, None, encoder_kv, metadata, causal=False), metadata)


def prompt_first(
    mix: Callable, inputs: Sequence[jax.Array], metadata: AttentionMetadata, prompt_kv: Any
) -> tuple[jax.Array, Any]:
    """Runs `mix` (attention or a recurrence) first on any prompt tokens, then on the response tokens."""
    if metadata.prompt is None:
        return mix(inputs, metadata, prompt_kv)
    prompt, response = zip(*map(metadata.split, inputs), strict=True)
    prompt_output, prompt_kv = mix(prompt, metadata.prompt, None)
    y, state = mix(response, metadata._replace(prompt=None), prompt_kv)
    return metadata.join(prompt_output, y), state


def for_decoding(
    kernel: str, prompt_cache: list, metadata: AttentionMetadata
) -> tuple[list, AttentionMetadata]:
    """Reverses the prompt's left-padded KV cache if `kernel` is cuDNN, which needs right padding."""
    if kernel != "cudnn":
        return prompt_cache, metadata
    flip = functools.partial(jax.tree.map, lambda x: jnp.flip(x, 3))
    prompt_cache = [flip(layer) if isinstance(layer, KeyValues) else layer for layer in prompt_cache]
    return prompt_cache, metadata._replace(prompt_positions=jnp.flip(metadata.prompt_positions, 1))


def split_heads(x: jax.Array, metadata: AttentionMetadata, arch: Architecture) -> jax.Array:
    """Unpacks tokens and splits them into heads, [B, G, heads, T, head_dim]."""
    x = metadata.packing.unpack(x)
    x = x.reshape(*x.shape[:-1], x.shape[-1] // arch.head_dim, arch.head_dim)
    return sharding.constrain(x.swapaxes(2, 3), sharding.ROWS, None, "tensor")


def _merge_heads(x: jax.Array, metadata: AttentionMetadata) -> jax.Array:
    return metadata.packing.pack(jax.lax.collapse(x.swapaxes(2, 3), 3))


def _scaled(query: jax.Array, arch: Architecture) -> jax.Array:
    return query * (arch.query_scale or arch.head_dim**-0.5) if arch.scale_attention else query


def _rotate(x: jax.Array, positions: jax.Array, rotary: Rotary) -> jax.Array:
    """Applies the rotary embedding (Su et al. 2021) to x [B, G, H, T, d], computing in float32."""
    pairs = len(rotary.frequencies)
    angles = plain.by_response(positions)[:, :, None, :, None] * np.array(rotary.frequencies, np.float32)
    cos, sin = (_computed_once(rotary.amplitude * fn(angles)) for fn in (jnp.cos, jnp.sin))
    a, b, rest = jnp.split(x.astype(jnp.float32), [pairs, 2 * pairs], axis=-1)
    return jnp.concatenate([a * cos - b * sin, b * cos + a * sin, rest], axis=-1).astype(x.dtype)


def _computed_once(x: jax.Array) -> jax.Array:
    """Returns x unchanged, but keeps XLA's CPU backend from recomputing x for each head and layer.

    It does so by dividing x by a 1 that is hidden behind an optimization barrier.
    """
    return x / jax.lax.optimization_barrier(jnp.ones_like(x)) if sharding.platform() == "cpu" else x


def choose(wanted: str, arch: Architecture, dtype: jnp.dtype) -> tuple[str, str]:
    """Returns the attention kernel's name and, if plain attention was chosen, the reason why."""
    if wanted == PLAIN:
        return PLAIN, "model.attention asks for it"
    device = sharding.device()
    kernel = {"gpu": "cudnn", "tpu": "splash"}.get(device.platform, "tiled") if wanted == "auto" else wanted
    if not arch.causal or arch.encoder or isinstance(arch.positions, Relative):
        obstacle: str | None = "the fused kernels serve decoder-only models"
    elif kernel == "tiled":  # ordinary JAX code, so it needs no check that it runs on this device
        obstacle = None
    elif kernel == "cudnn" and arch.attention_cap:
        obstacle = "cuDNN's kernel cannot cap the attention scores"
    elif dtype != jnp.bfloat16 and wanted != "splash":
        # The splash kernel rounds float32 in its matmuls, so "auto" does not pick it for a float32 model.
        obstacle = "the fused kernel needs model.dtype = 'bfloat16'"
    else:
        shape = (arch.heads, arch.kv_heads, arch.head_dim)
        windowed = any(x.window for x in arch.blocks)
        obstacle = _trial(kernel, device.device_kind, shape, windowed, jnp.dtype(dtype))
    if obstacle and wanted != "auto":
        raise UserError(f"model.attention is {wanted!r}, but {obstacle}. Choose 'auto' or 'plain'.")
    return (PLAIN, obstacle) if obstacle else (kernel, "")


@functools.cache
def _trial(
    kernel: str, device_kind: str, shape: tuple[int, int, int], windowed: bool, dtype: jnp.dtype
) -> str | None:
    """Returns the reason why the kernel is unusable, or None if it works.

    Drivers and chips vary, so the kernel must match plain attention on a small input. If this host has no
    device of `device_kind`, the kernel is only traced, which still catches shapes that JAX rejects.
    """
    heads, kv_heads, size = shape
    random = np.random.default_rng(0)
    shapes = [(3, g, h, t, size) for g, t in ((2, 9), (1, 20)) for h in (heads, kv_heads, kv_heads)]
    arrays = [random.normal(0, size**-0.25, shape).astype(dtype) for shape in shapes]

    def with_gradients(fn: Kernel, step: Kernel, arrays: list[jax.Array]) -> list[jax.Array]:
        positions = plain.positions_of(jnp.arange(20) >= jnp.array([[0], [7], [20]]))
        slots, lengths = positions[:, -1:] + 1 + jnp.arange(9), jnp.array([[9, 4], [1, 9], [6, 2]])
        layouts = (
            AttentionMetadata(slots, slots, positions, lengths=lengths),
            AttentionMetadata(positions, positions),
        )
        real = (jnp.arange(9) < lengths[..., None])[:, :, None], (positions >= 0)[:, None, None]

        def run(arrays: list[jax.Array], window: int | None) -> list[jax.Array]:
            response_kv, prompt = KeyValues(*arrays[1:3]), KeyValues(*arrays[4:])
            outputs = [fn(arrays[0], response_kv, prompt, layouts[0]._replace(window=window))]
            outputs += [fn(arrays[3], prompt, None, layouts[1]._replace(window=window))]
            return [select(mask[..., None], y) for mask, y in zip(real, outputs, strict=True)]

        response_kv, prompt = KeyValues(*arrays[1:3]), KeyValues(*(x[:, :, :, ::-1] for x in arrays[4:]))
        step_layout = AttentionMetadata(
            slots[:, 4:5], slots, positions[:, ::-1], decode_batch=DecodeBatch.together(4, (3, 2))
        )
        results = [step(arrays[0][:, :, :, 4:5], response_kv, prompt, step_layout)]
        for window in (None, 12) if windowed else (None,):
            outputs, vjp = jax.vjp(functools.partial(run, window=window), arrays)
            results += outputs + vjp(arrays[::3])[0]
        return [x.astype(jnp.float32) for x in results]

    fused = jax.jit(functools.partial(with_gradients, KERNELS[kernel], DECODING_KERNELS[kernel]))
    reference = jax.jit(functools.partial(with_gradients, plain.attend, plain.decode))
    local_device = jax.local_devices()[0]
    with jax.set_mesh(sharding.mesh_of([local_device])):
        try:
            if local_device.device_kind != device_kind:
                fused.trace(arrays)
                return None
            outputs = jax.device_get(fused(arrays))
        # Catch everything, because JAX, Pallas, XLA and cuDNN each raise their own exception types.
        except Exception as error:
            reason = str(error).strip().partition("\n")[0]
            return f"{kernel} does not run here ({reason[:200]})"
        expected = jax.device_get(reference(arrays))
    errors = [abs(a - b).max() / abs(b).max() for a, b in zip(outputs, expected, strict=True)]
    return None if np.max(errors) < 0.05 else f"{kernel} disagrees with plain attention here"
