"""Aligns a list in a row's `reward` column with the row's actions, which are its trained tokens.

The row's layout determines what the list means; the list's length never does. A dialogue or chat has one
entry per reply: either a number, which goes to the reply's last token, or a list with one number per token.
Any other row has one number per token.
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
    """Returns the row's `reward` if it is a list or a list in JSON text (as in a CSV file), else None."""
    value = _plain(row.get("reward"))
    if isinstance(value, str) and value.lstrip().startswith("["):
        value = parsed(value, "`reward`")
    return value if isinstance(value, list | tuple) else None


def aligned(given: Sequence, sequences: Sequence[Tokens], limit: int | None) -> list[list[float]]:
    """Returns, for each of a row's sequences, the rewards of its first `limit` response tokens.

    Values are not bootstrapped past the end of a sequence, so its last action also receives the row's later
    rewards: those of truncated tokens and of the following sequences.
    """
    sizes = [size for sequence in sequences for size in sequence.reply_lengths]
    rewards = _per_reply(given, sizes) if sizes else _per_token(given, len(sequences[0].response), "`reward`")
    token_rewards, start = [], 0
    for sequence in sequences:
        kept, actions = np.zeros(len(sequence.trained[:limit])), np.flatnonzero(sequence.trained[:limit])
        end = start + len(actions)
        kept[actions] = rewards[start:end]
        kept[actions[-1]] += math.fsum(rewards[end:])
        token_rewards.append(kept.tolist())
        start += sum(sequence.trained)
    return token_rewards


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
