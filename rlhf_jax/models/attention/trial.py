"""Tries a fused kernel against plain attention before a run relies on it, because drivers and chips vary."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from rlhf_jax.arrays.masking import select
from rlhf_jax.arrays.packing import DecodeBatch
from rlhf_jax.models.architecture import Architecture
from rlhf_jax.models.attention import plain
from rlhf_jax.models.attention.plain import AttentionMetadata, Kernel, KeyValues
from rlhf_jax.parallel import sharding

PROMPT, RESPONSE = 780, 384  # tokens; enough for several blocks or pages of every kernel
TOLERANCE = 0.05  # as a share of an array's largest value


class Trial(NamedTuple):
    """The properties of a model and a device on which a kernel's behaviour depends."""

    head_dim: int
    kv_heads: int
    heads_per_kv_head: int
    windowed: bool
    cap: float | None
    dtype: jnp.dtype
    device_kind: str


def failure(kernel: Kernel, arch: Architecture, dtype: jnp.dtype, *, decoding: bool) -> str | None:
    """Returns why `kernel` cannot stand in for `plain.decode` or `plain.attend`, or None if it can.

    It tries each shape of heads that the model's blocks have, the largest head first.
    """
    case, reference = (_decoding_steps, plain.decode) if decoding else (_outputs_and_gradients, plain.attend)
    shapes = {(x.head_dim, min(x.kv_heads, 2), x.heads // x.kv_heads) for x in arch.blocks}
    windowed, device = any(x.window for x in arch.blocks), sharding.device().device_kind
    for shape in sorted(shapes, reverse=True):
        trial = Trial(*shape, windowed, arch.attention_cap, jnp.dtype(dtype), device)
        if reason := _failure(trial, case, kernel, reference):
            return reason
    return None


@functools.cache
def _failure(trial: Trial, case: Callable, kernel: Kernel, reference: Kernel) -> str | None:
    """Compares the results of `case` with `kernel` and with `reference`.

    If this host has no device of the trial's kind, the kernel is only traced, which still catches shapes
    that JAX rejects.
    """
    random, size = np.random.default_rng(0), trial.head_dim
    # Large queries make each output depend on few keys, so that a wrong block is not averaged away.
    kinds = [(trial.heads_per_kv_head * trial.kv_heads, 3 * size**-0.5), *[(trial.kv_heads, 1)] * 2]
    arrays = [
        (scale * random.standard_normal((3, group, heads, length, size), np.float32)).astype(trial.dtype)
        for group, length in ((2, RESPONSE), (1, PROMPT))
        for heads, scale in kinds
    ]
    fused, expected = (jax.jit(functools.partial(case, trial, x)) for x in (kernel, reference))
    local_device = jax.local_devices()[0]
    with jax.set_mesh(sharding.mesh_of([local_device])):
        try:
            if local_device.device_kind != trial.device_kind:
                fused.trace(arrays)
                return None
            outputs = jax.device_get(fused(arrays))
        # Catch everything, because JAX, Pallas, XLA and cuDNN each raise their own exception types.
        except Exception as error:
            reason = str(error).strip().partition("\n")[0]
            return f"does not run here ({reason[:200]})"
        pairs = zip(outputs, jax.device_get(expected(arrays)), strict=True)
    errors = [abs(a - b).max() / abs(b).max() for a, b in pairs]
    return None if np.max(errors) < TOLERANCE else "disagrees with plain attention here"


def _layout(trial: Trial) -> AttentionMetadata:
    """Describes two responses to each of three prompts: a full one, a shorter one and an empty one."""
    prompts = plain.positions_of(jnp.arange(PROMPT) >= jnp.array([[0], [PROMPT // 3], [PROMPT]]))
    positions = prompts[:, -1:] + 1 + jnp.arange(RESPONSE)
    lengths = jnp.array([[RESPONSE, 4], [1, RESPONSE], [RESPONSE // 2 + 1, 2]])
    return AttentionMetadata(positions, positions, prompts, lengths=lengths, cap=trial.cap)


def _outputs_and_gradients(trial: Trial, attend: Kernel, arrays: list[jax.Array]) -> list[jax.Array]:
    """Attends from the responses and from the prompts, with and without a sliding window."""
    responses = _layout(trial)
    prompts = AttentionMetadata(responses.prompt_positions, responses.prompt_positions, cap=trial.cap)
    assert responses.lengths is not None
    real = jnp.arange(RESPONSE) < responses.lengths[..., None], prompts.key_positions[:, None] >= 0

    def run(arrays: list[jax.Array], window: int | None) -> list[jax.Array]:
        response_kv, prompt_kv = KeyValues(*arrays[1:3]), KeyValues(*arrays[4:])
        outputs = [attend(arrays[0], response_kv, prompt_kv, responses.replace(window=window))]
        outputs += [attend(arrays[3], prompt_kv, None, prompts.replace(window=window))]
        return [select(mask[:, :, None, :, None], y) for mask, y in zip(real, outputs, strict=True)]

    results = []
    for window in (None, RESPONSE // 2) if trial.windowed else (None,):
        outputs, vjp = jax.vjp(functools.partial(run, window=window), arrays)
        results += outputs + vjp([jnp.flip(x, -1) for x in arrays[::3]])[0]
    return [x.astype(jnp.float32) for x in results]


def _decoding_steps(trial: Trial, decode: Kernel, arrays: list[jax.Array]) -> list[jax.Array]:
    """Decodes one token of two responses per prompt, and then of one, for which cuDNN has another kernel."""
    layout = _layout(trial)
    assert layout.lengths is not None
    last_slots = layout.lengths - 1
    # Right-pad the prompts' cache, as cuDNN needs. The other kernels accept either side.
    layout = layout.replace(prompt_positions=jnp.flip(layout.prompt_positions, 1))
    prompt_kv, results = KeyValues(*(jnp.flip(x, 3) for x in arrays[4:])), []
    for group in (2, 1):
        query, keys, values, slots = (x[:, :group] for x in (*arrays[:3], last_slots))
        positions = (layout.key_positions[:, :1] + slots)[..., None]
        step = layout.replace(query_positions=positions, decode_batch=DecodeBatch.of(slots, slots >= 0, None))
        results.append(decode(query[:, :, :, :1], KeyValues(keys, values), prompt_kv, step))
    return [x.astype(jnp.float32) for x in results]
