"""A Llama in float64 NumPy, one unpadded sequence at a time. It shares no code with the library's model."""

import numpy as np

from rlhf_jax.models.architecture import Architecture, Params, Rotary


def logits(arch: Architecture, params: Params, tokens: list[int]) -> np.ndarray:
    """[T] ids -> [T, V]."""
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
