"""The batch layout used throughout the library.

Axis letters, here and everywhere: B prompts, G responses per prompt, P prompt length, R response length,
D width, V vocabulary. Masks are true at real tokens and come from lengths, never from token ids.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from flax import struct


class Budget(NamedTuple):
    """The number of packed tokens per device in one pass. None means that padding is computed too."""

    prompt: Any = None
    response: Any = None
    slots: Any = None  # if set, no response needs more slots than this, so attention skips the rest


class Sequences(struct.PyTreeNode):
    """B prompts, each with G responses. The prompt is stored and computed once."""

    prompt: jax.Array  # [B, P], left-padded, at least one real token per row
    prompt_mask: jax.Array  # [B, P]
    response: jax.Array  # [B, G, R], right-padded
    response_mask: jax.Array  # [B, G, R]
    action_mask: jax.Array  # [B, G, R], the response tokens that the policy chose itself
    prompt_types: jax.Array | None = None  # [B, P]
    response_types: jax.Array | None = None  # [B, G, R]
    allowed: jax.Array | None = None  # [B, G, R, V / 8], the tokens that NLPO may sample, as packed bits
    budget: Budget = struct.field(pytree_node=False, default=Budget())  # set by `packing`, for one pass
    # True if each prompt with its response is known to fit the context window, even if P + R does not.
    rows_fit: bool = struct.field(pytree_node=False, default=False)

    @classmethod
    def from_lists(
        cls,
        prompts: Sequence[Sequence[int]],
        responses: Sequence[Sequence[Sequence[int]]],
        *,
        prompt_length: int | None = None,
        response_length: int | None = None,
    ) -> "Sequences":
        """Pads lists of token ids; `responses[b]` holds the G responses to `prompts[b]`."""
        prompt, prompt_mask = pad(prompts, prompt_length, left=True)
        flat = pad([response for group in responses for response in group], response_length)
        response, mask = (x.reshape(len(prompts), len(responses[0]), x.shape[-1]) for x in flat)
        return cls(*jax.device_put((prompt, prompt_mask, response, mask, mask)))

    @classmethod
    def unanswered(cls, prompt: Any, prompt_mask: Any, group: int, prefix: Any = None) -> "Sequences":
        """Builds the sampler's input. `prefix` is the [B, K] tokens and mask that responses start with."""
        given = prefix or (np.zeros((len(prompt), 0), np.int32), np.zeros((len(prompt), 0), bool))
        tokens, mask = (np.repeat(x[:, None], group, axis=1) for x in given)
        return cls(prompt, prompt_mask, tokens, mask, mask)  # type: ignore[arg-type]

    @classmethod
    def blank(cls, prompts: int, prompt_length: int, group: int, response_length: int) -> "Sequences":
        """Builds a batch of zeros on the host, for when only the shapes matter."""
        prompt = np.zeros((prompts, prompt_length), np.int32)
        response = np.zeros((prompts, group, response_length), np.int32)
        return cls(prompt, prompt == 0, response, response == 0, response == 0)  # type: ignore[arg-type]

    def first_response(self) -> "Sequences":
        return jax.tree.map_with_path(lambda path, x: x if per_prompt(path) else x[:, :1], self)


def pad(
    rows: Sequence[Sequence[int]], length: int | None = None, *, left: bool = False
) -> tuple[np.ndarray, np.ndarray]:
    """Pads ragged token ids with id 0. Returns the ids and the mask, each [N, length]."""
    longest = max(map(len, rows), default=0)
    length = longest if length is None else length
    if longest > length:
        raise ValueError(f"A row of {longest} tokens does not fit a width of {length}.")
    ids, mask = np.zeros((len(rows), length), np.int32), np.zeros((len(rows), length), bool)
    for i, row in enumerate(rows):
        span = slice(length - len(row), length) if left else slice(len(row))
        ids[i, span], mask[i, span] = row, True
    return ids, mask


def per_prompt(path: Sequence[Any]) -> bool:
    """Returns True if the leaf at `path` has no G axis, that is, its field name starts with `prompt`."""
    return bool(path) and getattr(path[-1], "name", "").startswith("prompt")
