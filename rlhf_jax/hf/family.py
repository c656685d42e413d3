"""What a model family declares: how to read its `config.json`, and how its weights are named."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from rlhf_jax.errors import UserError
from rlhf_jax.models.architecture import Architecture, Head

# What a checkpoint is loaded for: next-token logits, a sequence's class logits or reward, the start and end
# logits of an answer span, or hidden states.
Use = Literal["lm", "classifier", "qa", "trunk"]
Config = Mapping[str, Any]
# The sizes of `tiny-random` models, for the families that use Transformers' standard key names.
TINY = {"hidden_size": 32, "num_attention_heads": 4, "num_hidden_layers": 2, "intermediate_size": 64}
QKV = ("block_{i}/attention/query", "block_{i}/attention/key", "block_{i}/attention/value")


@dataclass(frozen=True)
class Stored:
    """A Hugging Face module that needs more than renaming to match our parameter tree."""

    ours: tuple[str, ...]  # our module paths; several if they are fused along the output axis
    transposed: bool = False  # the stored weight is [in, out]
    interleaved: bool = False  # the fused modules alternate per attention head
    buffer: bool = False  # stored as a bare [1, N] array, zero if absent; `ours` is then a leaf's path
    bare: bool = False  # the name has no `.weight` or `.bias` suffix; `ours` is then a leaf's path
    only_if: Callable[[Architecture], bool] = lambda arch: True  # for a module whose name varies


# Hugging Face's module name -> ours. {i} is the block index. Modules that a model lacks are skipped.
Rows = Mapping[str, str | Stored]


@dataclass(frozen=True)
class Family:
    architecture: Callable[[Config, Use], Architecture]
    title: str  # the prefix of Transformers' class names
    prefix: str  # starts the names of the trunk's tensors, except in a checkpoint of the trunk alone
    trunk: Rows
    heads: Mapping[Use, Rows]  # keyed by full module name; `prefix` is not added
    tiny: Config  # a `config.json` for small random weights
    lm_class: str = "ForCausalLM"  # the suffix of the language model's class name
    unused: str = "^$"  # a pattern for stored tensors to ignore
    renames: Mapping[str, str] = field(default_factory=dict)  # regex for an alternative name -> usual name
    token_copies: tuple[str, ...] = ()  # tensors tied to the token embeddings
    # Returns entries that an export adds to `config.json`, so that Transformers 4 and 5 both read it.
    spellings: Callable[[Config], Config] = lambda config: {}
    wrapper: str | None = None  # the `model_type` of a multimodal model that has this one as `text_config`
    unwrapped_lm: bool = False  # AutoModelForCausalLM loads only the text model from such a checkpoint


def require(config: Config, **supported: Any) -> None:
    """Rejects options that are not implemented. A missing key counts as the supported value."""
    for key, value in supported.items():
        if config.get(key) not in (None, value):
            raise UserError(f"config.json sets {key} = {config[key]!r}; only {value!r} is supported.")


def base_architecture(config: Config) -> Architecture:
    """Builds an `Architecture` from the sizes under Transformers' standard keys, with defaults otherwise."""
    width, heads = config["hidden_size"], config["num_attention_heads"]
    return Architecture(
        vocab_size=config["vocab_size"],
        width=width,
        layers=config["num_hidden_layers"],
        heads=heads,
        kv_heads=heads,
        head_dim=width // heads,
        mlp_width=config["intermediate_size"],
        max_positions=config["max_position_embeddings"],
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
    """Returns `id2label` and `label2id` for `count` labels, keeping the config's names if the count fits."""
    names = config.get("id2label") or {}
    names = names if len(names) == count else {str(i): f"LABEL_{i}" for i in range(count)}
    return {"id2label": names, "label2id": {name: int(i) for i, name in names.items()}}


def lm_head(use: Use, *, tied: bool) -> Literal["tied", "untied"] | None:
    return None if use != "lm" else "tied" if tied else "untied"


def score_head(config: Config, use: Use) -> Head | None:
    """Returns the classifier head that Transformers puts on a decoder: one matrix, read at the last token."""
    return Head(label_count(config), bias=False) if use == "classifier" else None
