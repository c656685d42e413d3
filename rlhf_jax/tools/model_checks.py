"""The self-test's checks of the forward pass, against a NumPy model and against plain attention."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from rlhf_jax.arrays.batch import Sequences
from rlhf_jax.hf.pretrained import Pretrained
from rlhf_jax.models import attention
from rlhf_jax.models.architecture import Architecture, Params, Rotary
from rlhf_jax.models.precision import compute_dtype, has_bfloat16
from rlhf_jax.models.quantization import BLOCK, FORMATS, LEVELS, can_quantize, quantize
from rlhf_jax.models.transformer import Transformer
from rlhf_jax.parallel import sharding

Result = dict[str, Any]

# The test models have four query heads and two KV heads, with a head size that fused attention supports.
CAUSAL = "tiny-random:llama,hidden_size=128,head_dim=64"
WINDOWED = "tiny-random:mistral,hidden_size=128,head_dim=64,sliding_window=12"
# Each test prompt has two responses. Some lengths are below the attention kernels' block size of 128, and
# some are above it.
_random = np.random.default_rng(0)
PROMPTS = [_random.integers(256, size=n).tolist() for n in (270, 100, 1)]
_LENGTHS = ((140, 9), (1, 60), (30, 129))
RESPONSES = [[_random.integers(256, size=n).tolist() for n in pair] for pair in _LENGTHS]


def plain_attention(_: Path) -> Result:
    with jax.default_matmul_precision("highest"):
        error = np.max([_error_from_numpy(name) for name in (CAUSAL, WINDOWED)])
    return within(error, 1e-4, "Logits differ from NumPy's")


def float32_products(_: Path) -> Result:
    """Checks that float32 matmuls use full precision by default. TF32 or bfloat16 would fail the check."""
    return within(_error_from_numpy(CAUSAL), 1e-4, "At the default precision, logits differ from float64")


def fused_attention(_: Path) -> Result:
    """Compares fused attention with plain attention. The tolerance is wide, as the model runs in 16 bits."""
    errors, dtype = [], compute_dtype("auto")
    for name in (CAUSAL, WINDOWED):
        arch, params = random_model(name)
        kernel, reason = attention.choose("auto", arch, dtype)
        # Having no fused kernel is a failure only on a device that should support one.
        if kernel == "tiled" and fastest_dtype() == "bfloat16":
            return {"passed": False, "message": f"Training uses tiled attention: {reason}."}
        fused, plain = (
            _logits_and_gradients(Transformer(arch, dtype, attention=x), params) for x in (kernel, "plain")
        )
        errors += jax.tree.leaves(jax.tree.map(relative_error, fused, plain))
    return within(np.max(errors), 0.08, f"Logits and gradients with {kernel} differ from plain attention's")


def quantized_weights(_: Path) -> Result:
    """Checks the logits of NF4 and int8 models against the NumPy model on weights that NumPy rounded."""
    error = np.max([_error_from_numpy(CAUSAL, format) for format in FORMATS])
    return within(error, 1e-3, "With quantised weights, logits differ from NumPy's")


def fastest_dtype() -> str:
    return "bfloat16" if has_bfloat16() and sharding.platform() != "cpu" else "float32"


def within(error: float, limit: float, what: str) -> Result:
    """Returns a check's result, which passes if `error` is at most `limit`. A NaN error fails."""
    return {"passed": bool(error <= limit), "message": f"{what} by {error:.1e} (limit {limit:g})."}


def relative_error(actual: np.ndarray, expected: np.ndarray) -> float:
    return float(np.linalg.norm(actual - expected) / np.linalg.norm(expected))


def random_model(name: str) -> tuple[Architecture, Params]:
    """Returns an architecture, and random weights large enough that the logits depend on attention."""
    source, random = Pretrained(name), np.random.default_rng(0)

    def draw(x: jax.ShapeDtypeStruct) -> np.ndarray:
        return random.normal(float(x.ndim == 1), x.shape[-1] ** -0.5, x.shape).astype(np.float32)

    return source.arch, jax.tree.map(draw, source.shapes())


def _logits(model: Transformer, params: Params, sequences: Sequences) -> jax.Array:
    """Returns logits of shape [B, G, R, V], which are 0 in the padding."""
    logits = model.logits(params, model.hidden(params, sequences))
    return jnp.where(sequences.response_mask[..., None], logits, 0)


def _error_from_numpy(name: str, format: str | None = None) -> float:
    """Returns the largest relative error of any response's logits, compared with the NumPy model."""
    arch, exact = random_model(name)

    def converted(convert: Callable[[np.ndarray, str], object]) -> Params:
        def leaf(path: jax.tree_util.KeyPath, x: np.ndarray) -> object:
            return convert(x, format) if format and can_quantize(sharding.path_name(path), x.shape) else x

        return jax.tree.map_with_path(leaf, exact)

    sequences, params, errors = Sequences.from_lists(PROMPTS, RESPONSES), converted(_numpy_rounded), []
    logits = jax.jit(_logits, static_argnums=0)(Transformer(arch), converted(quantize), sequences)
    for prompt, responses, rows in zip(PROMPTS, RESPONSES, np.asarray(logits), strict=True):
        for response, row in zip(responses, rows, strict=True):
            expected = _numpy_logits(arch, params, prompt + response)[len(prompt) - 1 : -1]
            errors.append(relative_error(row[: len(response)], expected))
    return np.max(errors)


def _logits_and_gradients(model: Transformer, params: Params) -> tuple[Params, np.ndarray]:
    def loss(params: Params, sequences: Sequences) -> tuple[jax.Array, jax.Array]:
        logits = _logits(model, params, sequences)
        return jnp.take_along_axis(logits, sequences.response[..., None], -1).sum(), logits

    sequences = Sequences.from_lists(PROMPTS, RESPONSES)
    return jax.device_get(jax.jit(jax.grad(loss, has_aux=True))(params, sequences))


def _numpy_rounded(matrix: np.ndarray, format: str) -> np.ndarray:
    """Rounds each weight to the nearest value that a quantised matrix can hold."""
    blocks = matrix if format == "int8" else matrix.reshape(-1, BLOCK)
    levels = np.arange(-127, 128) / 127 if format == "int8" else LEVELS["nf4"]
    scales = abs(blocks).max(-1, keepdims=True)
    return (scales * levels[abs((blocks / scales)[..., None] - levels).argmin(-1)]).reshape(matrix.shape)


def _numpy_logits(arch: Architecture, params: Params, tokens: list[int]) -> np.ndarray:
    """Returns a Llama's [T, V] logits in float64 NumPy. It shares no code with the library's model."""
    assert isinstance(arch.positions, Rotary)
    length = len(tokens)
    seen = np.tri(length, dtype=bool) & ~np.tri(length, k=-(arch.window or length), dtype=bool)
    angles = np.outer(np.arange(length), arch.positions.frequencies)

    def norm(x: np.ndarray, layer: Params) -> np.ndarray:
        return x / np.sqrt(np.mean(x**2, -1, keepdims=True) + arch.norm_eps) * layer["weight"]

    def dense(x: np.ndarray, layer: Params) -> np.ndarray:
        return x @ layer["weight"].T

    def heads(x: np.ndarray) -> np.ndarray:
        x = x.reshape(length, -1, arch.head_dim).swapaxes(0, 1)
        return x.repeat(arch.heads // len(x), 0)

    def rotated(x: np.ndarray) -> np.ndarray:
        first, second = np.split(x, 2, -1)
        turned = (first + 1j * second) * np.exp(1j * angles)
        return np.concatenate([turned.real, turned.imag], -1)

    x = params["embed"]["tokens"]["weight"][tokens].astype(np.float64)
    for block in (params[f"block_{i}"] for i in range(arch.layers)):
        y = norm(x, block["attention_norm"])
        q, k, v = (heads(dense(y, block["attention"][name])) for name in ("query", "key", "value"))
        weights = seen * np.exp(rotated(q) @ rotated(k).swapaxes(1, 2) / np.sqrt(arch.head_dim))
        y = (weights / weights.sum(-1, keepdims=True)) @ v
        x += dense(y.swapaxes(0, 1).reshape(length, -1), block["attention"]["out"])
        y = norm(x, block["mlp_norm"])
        gate, up = (dense(y, block["mlp"][name]) for name in ("gate", "up"))
        x += dense(gate / (1 + np.exp(-gate)) * up, block["mlp"]["down"])
    return dense(norm(x, params["final_norm"]), params["lm_head"])
