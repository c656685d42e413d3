"""Aligns a list in a row's `reward` column with the row's actions, which are its trained tokens.

The layout decides what the list means, never its length. A dialogue or chat has an entry per reply: a number
for the reply's last token, or a list with one per token. Any other row has a number per token.
"""

import math
import numbers
from collections.abc import Sequence
from typing import Any

import numpy as np

from rlhf_jax.data.conversations import parsed
from rlhf_jax.data.layouts import Row
from rlhf_jax.data.tokens import Tokens
from rlhf_jax.errors import UserError

LARGEST = float(np.finfo(np.float32).max)


def listed(row: Row) -> Sequence | None:
    """The row's `reward` if it is a list, or the JSON of one, as in a CSV file."""
    value = _plain(row.get("reward"))
    if isinstance(value, str) and value.lstrip().startswith("["):
        value = parsed(value, "`reward`")
    return value if isinstance(value, list | tuple) else None


def aligned(given: Sequence, sequences: Sequence[Tokens], limit: int | None) -> list[list[float]]:
    """For each of a row's sequences, the reward of each of its first `limit` response tokens.

    Nothing is bootstrapped past a sequence's end. So its last action also gets the row's later rewards: those
    of truncated tokens, and those of the sequences that follow.
    """
    sizes = [size for x in sequences for size in x.reply_lengths]
    rewards = _per_reply(given, sizes) if sizes else _per_token(given, len(sequences[0].response), "`reward`")
    found, start = [], 0
    for x in sequences:
        kept, actions = np.zeros(len(x.trained[:limit])), np.flatnonzero(x.trained[:limit])
        end = start + len(actions)
        kept[actions] = rewards[start:end]
        kept[actions[-1]] += math.fsum(rewards[end:])
        found.append(kept.tolist())
        start += sum(x.trained)
    return found


def _plain(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else value


def _per_reply(given: Sequence, sizes: list[int]) -> list[float]:
    if len(given) != len(sizes):
        raise UserError(
            f"`reward` has {len(given)} entries, but needs {len(sizes)}: one per trained reply. Each is a "
            "number, or a list with one number per token of that reply."
        )
    rewards: list[float] = []
    for i, (entry, size) in enumerate(zip(map(_plain, given), sizes, strict=True)):
        if not size:
            raise UserError(f"`reward[{i}]` is for an empty reply, which has no token to take it.")
        entries = entry if isinstance(entry, list | tuple) else [0] * (size - 1) + [entry]
        rewards += _per_token(entries, size, f"`reward[{i}]`")
    return rewards


def _per_token(given: Sequence[Any], size: int, name: str) -> list[float]:
    if len(given) != size:
        raise UserError(
            f"{name} has {len(given)} entries, but needs {size}: one per trained token, before truncation "
            "and including any EOS that ends the text."
        )
    for x in given:
        if not (isinstance(x, numbers.Real) and abs(x) <= LARGEST):  # type: ignore[operator]
            raise UserError(f"{name} holds {x!r:.40}, which is not a finite number.")
    return [float(x) for x in given]
