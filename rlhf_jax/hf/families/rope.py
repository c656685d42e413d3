"""Reads the RoPE settings in `config.json`, which Transformers 4 and 5 store under different keys."""

import numpy as np

from rlhf_jax.errors import UserError
from rlhf_jax.hf.family import Config
from rlhf_jax.models.architecture import Rotary

_TOP_LEVEL = ("rope_theta", "partial_rotary_factor")  # Transformers 4 keeps these outside `rope_scaling`
_ORIGINAL = "original_max_position_embeddings"


def parameters(config: Config, **defaults: float) -> Config:
    """Returns Transformers 5's `rope_parameters` from either format, with the same order of precedence."""
    given = config.get("rope_scaling") or config.get("rope_parameters") or {}
    if any(isinstance(value, dict) for value in given.values()):
        raise UserError("config.json sets rope_parameters for each kind of layer; only one set is supported.")
    outer = {key: config[key] for key in _TOP_LEVEL if config.get(key)}
    rope = {"rope_theta": 10000.0, "rope_type": given.get("type", "default"), **defaults, **outer, **given}
    if rope["rope_type"] == "yarn":
        limit = config["max_position_embeddings"]
        original = config.get(_ORIGINAL) or rope.get(_ORIGINAL) or limit
        rope |= {_ORIGINAL: original, "factor": rope.get("factor") or limit / original}
    return rope


def max_positions(config: Config) -> int:
    """Returns the context length, including YaRN's extension, which `max_position_embeddings` often omits."""
    rope, limit = parameters(config), config["max_position_embeddings"]
    return max(limit, int(rope["factor"] * rope[_ORIGINAL])) if rope["rope_type"] == "yarn" else limit


def of_layer_type(config: Config, kind: str, theta: float, scaling: Config | None) -> Config:
    """Returns the RoPE parameters of one layer type. `theta` and `scaling` are the Transformers 4 values."""
    given = {**((config.get("rope_parameters") or {}).get(kind) or {}), **(scaling or {})}
    of_kind = {"rope_parameters": given, "max_position_embeddings": config["max_position_embeddings"]}
    return parameters(of_kind, rope_theta=theta)


def rotary(rope: Config, head_dim: int) -> Rotary:
    size = int(head_dim * rope.get("partial_rotary_factor", 1.0))
    frequencies = 1 / np.float32(rope["rope_theta"]) ** (np.arange(0, size, 2, dtype=np.float32) / size)
    kind = rope["rope_type"]
    if kind == "linear":
        frequencies /= rope["factor"]
    elif kind == "llama3":
        # Low frequencies (few turns in the original context) are divided by `factor`; high ones are kept.
        turns = rope[_ORIGINAL] * frequencies / (2 * np.pi)
        low, high = rope["low_freq_factor"], rope["high_freq_factor"]
        kept = np.clip((turns - low) / (high - low), 0, 1)
        frequencies *= kept + (1 - kept) / rope["factor"]
    elif kind == "yarn":
        return _yarn(rope, frequencies)
    elif kind != "default":
        raise UserError(f"config.json sets rope_type = {kind!r}. Supported: default, linear, llama3, yarn.")
    return Rotary(tuple(frequencies.tolist()))


def _yarn(rope: Config, frequencies: np.ndarray) -> Rotary:
    """Applies YaRN (Peng et al. 2024), which divides the low frequencies by `factor`.

    The blend is linear in the index, from the frequency that turns `beta_fast` times in the original context
    to the one that turns `beta_slow` times.
    """
    count, factor = len(frequencies), rope["factor"]
    turns = np.array([rope.get("beta_fast") or 32, rope.get("beta_slow") or 1])
    low, high = count * np.log(rope[_ORIGINAL] / (2 * np.pi * turns)) / np.log(rope["rope_theta"])
    if rope.get("truncate", True):
        low, high = np.floor(low), np.ceil(high)
    low, high = max(low, 0), min(high, 2 * count - 1)
    slowed = np.clip((np.arange(count) - low) / (high - low or 1e-3), 0, 1)
    growth, mscale, all_dim = 0.1 * np.log(max(factor, 1)), rope.get("mscale"), rope.get("mscale_all_dim")
    amplitude = (1 + mscale * growth) / (1 + all_dim * growth) if mscale and all_dim else 1 + growth
    blended = frequencies * (1 - slowed + slowed / factor)
    return Rotary(tuple(blended.tolist()), float(rope.get("attention_factor") or amplitude))


def scaling(rope: Config) -> Config | None:
    """Converts RoPE parameters to Transformers 4's `rope_scaling`."""
    is_scaled = rope["rope_type"] != "default"
    return {key: value for key, value in rope.items() if key not in _TOP_LEVEL} if is_scaled else None


def both_spellings(rope: Config) -> Config:
    return {"rope_parameters": rope, "rope_theta": rope["rope_theta"], "rope_scaling": scaling(rope)}
