"""What a model family declares: how to read its `config.json`, and how its weights are named."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np

from rlhf_jax.errors import UserError
from rlhf_jax.models.architecture import Architecture, Head, Rotary

# What a checkpoint is loaded for: next-token logits, a sequence's class logits or reward, the start and end
# logits of an answer span, or hidden states.
Use = Literal["lm", "classifier", "qa", "trunk"]
Config = Mapping[str, Any]
# The sizes of `tiny-random` models, for the families that use Transformers' standard key names.
TINY = {"hidden_size": 32, "num_attention_heads": 4, "num_hidden_layers": 2, "intermediate_size": 64}
_SIZE_KEYS = (*TINY, "max_position_embeddings")  # the width, heads, layers, MLP width and context length
QKV = ("block_{i}/attention/query", "block_{i}/attention/key", "block_{i}/attention/value")


@dataclass(frozen=True)
class Stored:
    """A Hugging Face module that needs more than renaming to match our parameter tree."""

    ours: tuple[str, ...]  # our modules' paths; several if Hugging Face fuses them, as with Q, K and V
    transposed: bool = False  # the stored weight is [in, out]
    # The fused modules' rows are grouped by attention head, as in q0 k0 v0 q1 ... Experts' rows alternate.
    interleaved: bool = False
    stacked: bool = False  # the tensor has a leading axis over the experts
    # True for a PyTorch buffer of shape [1, N], such as BART's `final_logits_bias`. A missing one loads as 0.
    buffer: bool = False
    # True if this entry maps a single tensor, whose name has no `.weight` or `.bias` suffix, not a module.
    bare: bool = False
    # Limits this name mapping to some architectures, for modules whose name depends on config.json.
    only_if: Callable[[Architecture], bool] = lambda arch: True


# Hugging Face's module name -> ours. {i} is the block index. Modules that a model lacks are skipped.
Rows = Mapping[str, str | Stored]


@dataclass(frozen=True)
class Family:
    architecture: Callable[[Config, Use], Architecture]
    title: str  # the start of the family's class names in Transformers, such as `Llama`
    # The prefix of tensor names, such as `model.`. Checkpoints of models without a head omit the prefix.
    prefix: str
    trunk: Rows  # maps Hugging Face's module names to ours, for everything but the head
    # The modules of each kind of head ("lm", "classifier", "qa"), by their full Hugging Face names.
    heads: Mapping[Use, Rows]
    tiny: Config  # the `config.json` of the family's small random test model
    lm_class: str = "ForCausalLM"  # the suffix of the language model's class name
    unused: str = "^$"  # a regex for the checkpoint's tensors that are ignored
    # Renames a checkpoint's non-standard tensor names: regex -> replacement.
    renames: Mapping[str, str] = field(default_factory=dict)
    token_copies: tuple[str, ...] = ()  # tensors tied to the token embeddings
    # Returns the entries that an exported `config.json` needs to load in both Transformers 4 and 5.
    spellings: Callable[[Config], Config] = lambda config: {}
    wrapper: str | None = None  # the `model_type` of the multimodal model built around this text model
    # True if AutoModelForCausalLM loads only the text model from the family's multimodal checkpoints.
    unwrapped_lm: bool = False
    balance_coef: float = 0.0  # Transformers' default for `router_aux_loss_coef`
    separate_experts: bool = False  # True if Transformers saves each expert's matrices apart
    overflows_float16: bool = False  # True if the published models' activations exceed float16's range


def expert_rows(module: str, *, transposed: bool = False, interleaved: bool = False) -> Rows:
    """Returns the rows for the experts at `module`, in the fused form that Transformers 5 holds them in."""
    rows = {}
    for fused, names in {"gate_up_proj": ("gate", "up"), "down_proj": ("down",)}.items():
        for suffix, leaf in {"": "weight", "_bias": "bias"}.items():
            ours = tuple(f"block_{{i}}/experts/{name}/{leaf}" for name in names)
            layout = transposed and leaf == "weight", interleaved and len(names) > 1
            rows[f"{module}.{fused}{suffix}"] = Stored(ours, *layout, stacked=True, bare=True)
    return rows


def require(config: Config, **supported: object) -> None:
    """Checks that each key in `supported` is either unset in `config` or has the given value."""
    for key, value in supported.items():
        if config.get(key) not in (None, value):
            raise UserError(f"config.json sets {key} = {config[key]!r}; only {value!r} is supported.")


def base_architecture(config: Config, keys: Sequence[str] = _SIZE_KEYS) -> Architecture:
    """Builds an `Architecture` from config.json's sizes. `keys` are a family's own names for `_SIZE_KEYS`."""
    width, heads, layers, mlp_width, max_positions = (config[key] for key in keys)
    return Architecture(
        vocab_size=config["vocab_size"],
        width=width,
        layers=layers,
        heads=heads,
        kv_heads=heads,
        head_dim=width // heads,
        mlp_width=mlp_width,
        max_positions=max_positions,
    )


def layer_types(config: Config, default: Iterable[bool], kind: str = "sliding_attention") -> list[bool]:
    """Returns, for each layer, True if its type is `kind` and False if it uses full attention."""
    if not (given := config.get("layer_types")):
        return list(default)
    if others := set(given) - {kind, "full_attention"}:
        raise UserError(
            f"config.json has {min(others)!r} in layer_types; only {kind} and full_attention are supported."
        )
    return [x == kind for x in given]


def label_count(config: Config) -> int:
    return len(config["id2label"]) if config.get("id2label") else config.get("num_labels", 2)


def labels(config: Config, count: int) -> Config:
    """Returns `id2label` and `label2id`. Keeps the config's label names if there are `count` of them."""
    names = config.get("id2label") or {}
    names = names if len(names) == count else {str(i): f"LABEL_{i}" for i in range(count)}
    return {"id2label": names, "label2id": {name: int(i) for i, name in names.items()}}


def lm_head(use: Use, *, tied: bool) -> Literal["tied", "untied"] | None:
    return None if use != "lm" else "tied" if tied else "untied"


def score_head(config: Config, use: Use) -> Head | None:
    """Returns the classifier head that Transformers puts on a decoder: one matrix, read at the last token."""
    return Head(label_count(config), bias=False) if use == "classifier" else None


# RoPE settings, which Transformers 4 and 5 store under different keys

_TOP_LEVEL = ("rope_theta", "partial_rotary_factor")  # Transformers 4 keeps these outside `rope_scaling`
_ORIGINAL = "original_max_position_embeddings"


def rope_parameters(config: Config, **defaults: float) -> Config:
    """Returns the RoPE settings of a Transformers 4 or 5 config, as Transformers 5's `rope_parameters`.

    If a setting is given in both formats, the value that Transformers 5 would use is taken.
    """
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


def context_length(config: Config) -> int:
    """Returns the context length, including YaRN's extension, which `max_position_embeddings` often omits."""
    rope, limit = rope_parameters(config), config["max_position_embeddings"]
    return max(limit, int(rope["factor"] * rope[_ORIGINAL])) if rope["rope_type"] == "yarn" else limit


def rope_of_layer_type(config: Config, kind: str, theta: float, scaling: Config | None) -> Config:
    """Returns the RoPE parameters of the layers of type `kind`.

    `theta` and `scaling` are the values that a Transformers 4 config gives for those layers.
    """
    given = {**((config.get("rope_parameters") or {}).get(kind) or {}), **(scaling or {})}
    of_kind = {"rope_parameters": given, "max_position_embeddings": config["max_position_embeddings"]}
    return rope_parameters(of_kind, rope_theta=theta)


def rotary(rope: Config, head_dim: int) -> Rotary:
    size = int(head_dim * rope.get("partial_rotary_factor", 1.0))
    frequencies = 1 / np.float32(rope["rope_theta"]) ** (np.arange(0, size, 2, dtype=np.float32) / size)
    kind = rope["rope_type"]
    if kind == "linear":
        frequencies /= rope["factor"]
    elif kind == "llama3":
        # Low frequencies, which complete few rotations in the original context length, are divided by
        # `factor`. High frequencies are unchanged.
        turns = rope[_ORIGINAL] * frequencies / (2 * np.pi)
        low, high = rope["low_freq_factor"], rope["high_freq_factor"]
        kept = np.clip((turns - low) / (high - low), 0, 1)
        frequencies *= kept + (1 - kept) / rope["factor"]
    elif kind == "proportional":
        # The frequencies are those of a whole head, but the lowest ones are 0.
        whole = rotary({"rope_theta": rope["rope_theta"], "rope_type": "default"}, head_dim).frequencies
        is_rotated = np.arange(len(whole)) < size // 2
        frequencies = np.array(whole, np.float32) * is_rotated / rope.get("factor", 1.0)
    elif kind == "yarn":
        return _yarn(rope, frequencies)
    elif kind != "default":
        supported = "default, linear, llama3, proportional, yarn"
        raise UserError(f"config.json sets rope_type = {kind!r}. Supported: {supported}.")
    return Rotary(tuple(frequencies.tolist()))


def _yarn(rope: Config, frequencies: np.ndarray) -> Rotary:
    """Applies YaRN (Peng et al. 2024), which divides the low RoPE frequencies by `factor`.

    Frequencies that complete over `beta_fast` rotations in the original context length are unchanged. Those
    with under `beta_slow` rotations are fully divided. The ones in between are interpolated linearly.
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


def rope_scaling(rope: Config) -> Config | None:
    """Converts RoPE parameters to Transformers 4's `rope_scaling`."""
    is_scaled = rope["rope_type"] != "default"
    return {key: value for key, value in rope.items() if key not in _TOP_LEVEL} if is_scaled else None


def rope_spellings(rope: Config) -> Config:
    """Returns the RoPE parameters under the keys of both Transformers 4 and Transformers 5."""
    return {"rope_parameters": rope, "rope_theta": rope["rope_theta"], "rope_scaling": rope_scaling(rope)}
