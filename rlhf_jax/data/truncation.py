"""Shortens a chat to a limit by removing messages or their text, so that the template still writes it all."""

import re
from collections.abc import Callable

from rlhf_jax.data.conversations import Message, is_begun

Fits = Callable[[list[Message]], bool]
_INSTRUCTIONS = ("system", "developer")


def shortened(messages: list[Message], fits: Fits, share: float, side: str | None) -> list[Message] | None:
    """The most of a prompt that fits, or None if even its system message, tools and template do not.

    The oldest turns go first. If the last turn alone is too long, its longest texts are cut on `side`,
    unless that is None. `share` is the limit over the prompt's length, which tells where to start looking.
    """
    asked = [i for i, message in enumerate(messages) if message["role"] == "user"]
    question = asked[-1] if asked else -1
    # A turn begins with a user's message. Within the last turn, each round of tool calls can go as well.
    rounds = [i for i in range(question + 1, len(messages) - 1) if messages[i]["role"] == "assistant"]
    starts = sorted({0, *asked, *rounds}, reverse=True)
    pinned = sorted({*asked[-1:], *(i for i, x in enumerate(messages) if x["role"] in _INSTRUCTIONS)})

    def newest(count: int) -> list[Message]:
        start = starts[count - 1]
        return type(messages)([messages[i] for i in pinned if i < start] + messages[start:])

    if count := _largest(lambda n: fits(newest(n)), len(starts), int(share * len(starts))):
        return newest(count)
    characters = int(share * sum(len(message["content"]) for message in messages))
    return _with_texts_cut(newest(1), fits, characters, side) if side else None


def _with_texts_cut(messages: list[Message], fits: Fits, guess: int, side: str) -> list[Message] | None:
    """Every text is cut to the same number of characters. A reply that is to be continued stays whole."""
    end = len(messages) - is_begun(messages)
    cuttable = {i for i in range(end) if messages[i]["role"] not in _INSTRUCTIONS}

    def cut_to(size: int) -> list[Message]:
        return type(messages)(
            x | {"content": _cut(x["content"], size, side)} if i in cuttable else x
            for i, x in enumerate(messages)
        )

    longest = max((len(messages[i]["content"]) for i in cuttable), default=0)
    size = _largest(lambda n: fits(cut_to(n)), longest, guess)
    return cut_to(size) if size else None


def _cut(text: str, size: int, side: str) -> str:
    """At most `size` characters, without the rest of a word that the cut would split."""
    if len(text) <= size:
        return text
    if side == "right":
        return _cut(text[: size + 1][::-1], size, "left")[::-1]
    kept = text[-size - 1 :]
    # In a script without spaces the next one may be far away, and the cut is then between any characters.
    partial_word = re.match(r"\S{0,32}\s+(?=\S)", kept)
    return kept[partial_word.end() if partial_word else 1 :]


def _largest(fits: Callable[[int], bool], most: int, guess: int) -> int:
    """The largest count from 1 to `most` that fits, or 0. The search widens from `guess`, and then bisects."""
    fitting, too_many, count, step = 0, most + 1, max(min(guess, most), 1), 1
    while too_many - fitting > 1:
        if fits(count):
            fitting, count = count, count + step
        else:
            too_many, count = count, count - step
        step *= 2
        if not fitting < count < too_many:
            count = (fitting + too_many) // 2
    return fitting
