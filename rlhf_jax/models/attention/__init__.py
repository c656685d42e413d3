"""Attention behind one interface: a layer calls `self_attention` with the kernel that `choose` picked.

Layers pass packed tokens, [devices, 1, tokens, width]. Kernels take padded rows, [B, G, heads, T, head_dim].
Every kernel but the plain one needs memory that grows only linearly with the length.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from rlhf_jax.errors import UserError
from rlhf_jax.models.architecture import Architecture, Relative, Rotary
from rlhf_jax.models.attention import cudnn, paged, plain, splash, tiled, trial
from rlhf_jax.models.attention.plain import AttentionMetadata, Kernel, KeyValues
from rlhf_jax.models.precision import has_bfloat16
from rlhf_jax.parallel import sharding

PLAIN, TILED = "plain", "tiled"
CHOICES = ("auto", PLAIN, "cudnn", "sdpa", "splash", TILED)
# The fused kernels of each platform, best first. If none of them works, "auto" picks the tiled kernel.
PREFERRED = {"gpu": ("cudnn", "sdpa"), "tpu": ("splash",)}
KERNELS: dict[str, Kernel] = {
    "cudnn": cudnn.attend,
    "sdpa": functools.partial(cudnn.attend, public=True),
    "splash": splash.attend,
}
DECODING_KERNELS: dict[str, Kernel] = {"cudnn": cudnn.decode, "splash": paged.decode}
PLAIN_DECODING = "+plain"  # follows the name of a kernel whose decoding kernel cannot be used


def self_attention(
    qkv: Sequence[jax.Array],
    metadata: AttentionMetadata,
    prompt_kv: KeyValues | None,
    *,
    cache: KeyValues | None,
    arch: Architecture,
    kernel: str,
    norms: Sequence[Callable[[jax.Array], jax.Array] | None],
) -> tuple[jax.Array, KeyValues]:
    """Computes self-attention on packed tokens, which also attend to the prompt's keys and values.

    Returns the output, and the tokens' keys and values. If the responses' KV `cache` is given, the call is
    one decoding step, and returns the output and the updated cache. `norms` apply to the heads of `qkv`.
    """
    # Only the plain kernel lets a prompt's image tokens attend to later ones.
    looks_ahead = (metadata.prompt or metadata).lookahead is not None
    in_tiles = kernel == TILED and tiled.worth_tiling(metadata) and not looks_ahead
    if metadata.prompt is not None and not in_tiles:
        attend = functools.partial(self_attention, cache=cache, arch=arch, kernel=kernel, norms=norms)
        return prompt_first(attend, qkv, metadata, prompt_kv)
    if prompt_kv is not None and not prompt_kv.keys.size:
        # A one-token prompt has no cached keys, because a prompt's KV cache omits its last token.
        prompt_kv = None

    layout = tiled.as_one_row(metadata) if in_tiles else metadata
    layout = layout.replace(causal=arch.causal, window=arch.window, cap=arch.attention_cap)
    heads = [split_heads(x, layout, arch) for x in qkv]
    query, key, value = (norm(x) if norm else x for norm, x in zip(norms, heads, strict=True))
    if isinstance(arch.positions, Rotary) and arch.positions.frequencies:
        query, key = (_rotate(x, layout.query_positions, arch.positions) for x in (query, key))
    kv = KeyValues(key, value)

    run: Kernel = tiled.attend if in_tiles else plain.attend
    if cache is not None:
        kv = plain.write_cache(cache, kv, layout.decode_batch)
        run = decoding_kernel(kernel)
    elif query.size and not looks_ahead:
        run = KERNELS.get(kernel.removesuffix(PLAIN_DECODING), run)
    y = run(_scaled(query, arch), kv, prompt_kv, layout)

    if in_tiles:
        # For the tiled kernel, prompt and response tokens were packed into one row. Extract the responses'
        # keys and values as padded rows, which is the form that callers expect.
        packed = (metadata.split(_merge_heads(x, layout))[1] for x in kv)
        kv = KeyValues(*(split_heads(x, metadata, arch) for x in packed))
    return _merge_heads(y, layout), kv


def cross_attention(
    query: jax.Array, encoder_kv: KeyValues, metadata: AttentionMetadata, arch: Architecture, kernel: str
) -> jax.Array:
    run: Kernel = plain.attend
    if kernel == TILED and tiled.worth_tiling(metadata):
        run, metadata = tiled.attend, tiled.as_one_row(metadata)
    query = _scaled(split_heads(query, metadata, arch), arch)
    return _merge_heads(run(query, None, encoder_kv, metadata.replace(causal=False)), metadata)


def prompt_first(
    mix: Callable, inputs: Sequence[jax.Array], metadata: AttentionMetadata, prompt_kv: Any
) -> tuple[jax.Array, Any]:
    """Runs `mix` (attention or a recurrence) first on any prompt tokens, then on the response tokens."""
    if metadata.prompt is None:
        return mix(inputs, metadata, prompt_kv)
    prompt, response = zip(*map(metadata.split, inputs), strict=True)
    prompt_output, prompt_kv = mix(prompt, metadata.prompt, None)
    y, state = mix(response, metadata.replace(prompt=None), prompt_kv)
    return metadata.join(prompt_output, y), state


def decoding_kernel(kernel: str) -> Kernel:
    """Returns the function that computes a decoding step's attention for a model that uses `kernel`."""
    # A loop over only the filled pages would stall a GPU, so there the whole KV cache is read at once.
    in_pages = kernel != PLAIN and sharding.platform() != "gpu"
    return DECODING_KERNELS.get(kernel, functools.partial(plain.decode, paged=in_pages))


def cache_slots(kernel: str, tokens: int) -> int:
    """Returns the length of a KV cache for `tokens` tokens: whole pages for splash, unless it is shorter."""
    return tokens + -tokens % paged.MIN_PAGE if kernel == "splash" and tokens > paged.MIN_PAGE else tokens


def for_decoding(
    kernel: str, prompt_cache: list, metadata: AttentionMetadata
) -> tuple[list, AttentionMetadata]:
    """Reverses the prompt's left-padded KV cache if `kernel` is cuDNN, which needs right padding."""
    if kernel != "cudnn":
        return prompt_cache, metadata
    flip = functools.partial(jax.tree.map, lambda x: jnp.flip(x, 3))
    prompt_cache = [flip(layer) if isinstance(layer, KeyValues) else layer for layer in prompt_cache]
    return prompt_cache, metadata.replace(prompt_positions=jnp.flip(metadata.prompt_positions, 1))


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
    """Returns the attention kernel's name and, if it is not the device's best, why the better ones fail."""
    if wanted not in CHOICES:
        raise UserError(f"attention is {wanted!r}. Choose one of: {', '.join(CHOICES)}.")
    if wanted in (PLAIN, TILED):  # ordinary JAX code, so it needs no trial
        return wanted, "model.attention asks for it"
    if wanted == "auto" and sharding.platform() == "cpu" and not _is_decoder_only(arch):
        return PLAIN, "on a CPU, only decoder-only models default to the tiled kernel"
    obstacles = []
    for kernel in PREFERRED.get(sharding.platform(), ()) if wanted == "auto" else (wanted,):
        if obstacle := _obstacle(kernel, arch, dtype, named=kernel == wanted):
            if kernel == wanted:
                raise UserError(f"model.attention is {wanted!r}, but {obstacle}. Choose 'auto' or 'tiled'.")
            obstacles.append(obstacle)
        elif obstacle := _decoding_obstacle(kernel, arch, dtype):
            return kernel + PLAIN_DECODING, "; ".join([*obstacles, obstacle])
        else:
            return kernel, "; ".join(obstacles)
    return TILED, "; ".join(dict.fromkeys(obstacles))


def _is_decoder_only(arch: Architecture) -> bool:
    return arch.causal and not arch.encoder and not isinstance(arch.positions, Relative)


def _obstacle(kernel: str, arch: Architecture, dtype: jnp.dtype, named: bool) -> str | None:
    """Returns why a fused kernel cannot compute the model's attention, or None if it can."""
    if not _is_decoder_only(arch):
        return "the fused kernels serve decoder-only models"
    if arch.attention_sinks:
        return "the fused kernels have no attention sinks"
    if kernel == "splash":
        # It rounds float32 in its matmuls, so a float32 model gets it only if the user named it.
        if dtype != jnp.bfloat16 and not (named and dtype == jnp.float32):
            return "splash needs model.dtype = 'bfloat16'"
    elif not has_bfloat16():  # both came with Ampere
        return "cuDNN's attention needs an Ampere or later GPU"
    elif arch.attention_cap:
        return "cuDNN cannot cap the attention scores"
    elif dtype == jnp.float32:
        return "cuDNN needs model.dtype = 'bfloat16' or 'float16'"
    failure = trial.failure(KERNELS[kernel], arch, dtype, decoding=False)
    return failure and f"{kernel} {failure}"


def _decoding_obstacle(kernel: str, arch: Architecture, dtype: jnp.dtype) -> str | None:
    """Returns why the kernel's decoding kernel cannot be used, or None if it can or if there is none."""
    if kernel not in DECODING_KERNELS:
        return None
    if kernel == "splash" and (dtype != jnp.bfloat16 or any(x.head_dim % paged.LANES for x in arch.blocks)):
        return f"paged decoding needs bfloat16, and a head size that is a multiple of {paged.LANES}"
    failure = trial.failure(DECODING_KERNELS[kernel], arch, dtype, decoding=True)
    return failure and f"{kernel}'s decoding kernel {failure}"
