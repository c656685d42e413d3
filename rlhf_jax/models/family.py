"""What a model family declares: how to read its `config.json`, and what it calls its weights."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from rlhf_jax.errors import UserError
from rlhf_jax.models.architecture import Architecture

# What a checkpoint is loaded for: next-token logits, a sequence's class logits or reward, or hidden states.
Use = Literal["lm", "classifier", "trunk"]
Config = Mapping[str, Any]


@dataclass(frozen=True)
class Stored:
    """One of their modules that is not simply one of ours."""

    ours: tuple[str, ...]  # several if their module stacks ours along its outputs
    transposed: bool = False  # their weight is [in, out]


@dataclass(frozen=True)
class Family:
    architecture: Callable[[Config, Use], Architecture]
    prefix: str  # of the trunk's tensors; a checkpoint of the bare trunk leaves it out
    trunk: Mapping[str, str | Stored]  # their module -> ours; {i} counts blocks
    heads: Mapping[Use, Mapping[str, str | Stored]]  # the same, with their full names
    unused: str  # a pattern for tensors that no pass reads: buffers and the heads of other uses
    tiny: Config = field(default_factory=dict)  # a `config.json` for small random weights


def require(config: Config, **supported: Any) -> None:
    """Refuses options that would make another model than ours. A missing key has the supported value."""
    for key, value in supported.items():
        if config.get(key) not in (None, value):
            raise UserError(f"config.json sets {key} = {config[key]!r}; only {value!r} is supported.")


def label_count(config: Config) -> int:
    return len(config["id2label"]) if config.get("id2label") else config.get("num_labels", 2)
