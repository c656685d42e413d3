"""Truncates a chat by removing messages or shortening their text, leaving the template's markup intact."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from rlhf_jax.data.conversations import Message, is_begun

_INSTRUCTIONS = ("system", "developer")


class Prompt(NamedTuple):
    messages: list[Message]
    ids: list[int]


@dataclass(frozen=True)
class ChatCutter:
    encode: Callable[[list[Message]], list[int]]
    limit: int  # in tokens
    side: str | None  # the side on which a message's text may be truncated; None keeps every text whole

    def __call__(self, messages: list[Message], length: int) -> Prompt | None:
        """Shortens a prompt of `length` tokens to fit. Returns None if no part of its last turn fits.

        The oldest turns are dropped first. If the last turn alone is too long, its longest texts are cut.
        """
        user_turns = [i for i, message in enumerate(messages) if message["role"] == "user"]
        last_user = user_turns[-1] if user_turns else -1
        # A turn begins with a user message. Within the last turn, rounds of tool calls can be dropped too.
        rounds = [i for i in range(last_user + 1, len(messages) - 1) if messages[i]["role"] == "assistant"]
        starts = sorted({0, *user_turns, *rounds}, reverse=True)
        pinned = sorted(
            {*user_turns[-1:], *(i for i, x in enumerate(messages) if x["role"] in _INSTRUCTIONS)}
        )

        def newest(count: int) -> list[Message]:
            start = starts[count - 1]
            return type(messages)([messages[i] for i in pinned if i < start] + messages[start:])

        share = self.limit / length
        if (prompt := self._longest(newest, len(starts), round(share * len(starts)))) or not self.side:
            return prompt
        characters = int(share * sum(len(message["content"]) for message in messages))
        return self._with_texts_cut(newest(1), characters, self.side)

    def _with_texts_cut(self, messages: list[Message], guess: int, side: str) -> Prompt | None:
        """Cuts all texts to one character limit that fits. System messages and a partial reply stay whole."""
        end = len(messages) - is_begun(messages)
        cuttable = {i for i in range(end) if messages[i]["role"] not in _INSTRUCTIONS}

        def cut_to(size: int) -> list[Message]:
            return type(messages)(
                x | {"content": _cut(x["content"], size, side)} if i in cuttable else x
                for i, x in enumerate(messages)
            )

        return self._longest(cut_to, max((len(messages[i]["content"]) for i in cuttable), default=0), guess)

    def _longest(self, candidate: Callable[[int], list[Message]], most: int, guess: int) -> Prompt | None:
        """Returns the longest of `candidate(1)` to `candidate(most)` that fits. They must grow in length.

        Each try renders and tokenises a chat, so the search widens from `guess` before it bisects.
        """
        best, fitting, too_long, count, step = None, 0, most + 1, max(min(guess, most), 1), 1
        while too_long - fitting > 1:
            if len(ids := self.encode(messages := candidate(count))) <= self.limit:
                best, fitting, count = Prompt(messages, ids), count, count + step
            else:
                too_long, count = count, count - step
            step *= 2
            if not fitting < count < too_long:
                count = (fitting + too_long) // 2
        return best


def _cut(text: str, size: int, side: str) -> str:
    """Truncates `text` to at most `size` characters, dropping any word that the cut would split."""
    if len(text) <= size:
        return text
    if side == "right":
        return _cut(text[: size + 1][::-1], size, "left")[::-1]
    kept = text[-size - 1 :]
    # If no space is near, as in scripts written without spaces, cut between any two characters.
    partial_word = re.match(r"\S{0,32}\s+(?=\S)", kept)
    return kept[partial_word.end() if partial_word else 1 :]
