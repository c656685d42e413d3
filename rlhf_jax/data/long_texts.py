"""Tokenises a long text in time proportional to the part that is kept, or to the part that changed."""

import bisect
from collections.abc import Callable, Sequence

Tokenise = Callable[[str], list[int]]
WHOLE = 2**16  # a text of up to this many characters is always tokenised whole
_MARGIN = 1024  # spare tokens between the kept tokens and the skipped middle
_PERIOD = 3 * 1024  # skipping a multiple of this keeps token boundaries in a run of digits or of one letter
# The number of characters retokenised before a change, and how many of their tokens must match the old ones.
_CONTEXT, _OVERLAP = 128, 8


class Abridged(list):
    """The first and last token ids of a text. `skipped` counts, or estimates, the ids between them."""

    skipped: int


def with_skipped(ids: list[int], count: int) -> list[int]:
    if count:
        ids = Abridged(ids)
        ids.skipped = count
    return ids


def skipped(ids: list[int]) -> int:
    return ids.skipped if isinstance(ids, Abridged) else 0


def length(ids: list[int]) -> int:
    return len(ids) + skipped(ids)


def abridged(ids: list[int], keep: int | None, missing: int) -> list[int]:
    """Copies `ids`, keeping over `keep` from each end. `missing` ids were already skipped in the middle."""
    if keep is None or len(ids) <= 2 * (end := keep + _MARGIN):
        return with_skipped(ids[:], missing)
    return with_skipped(ids[:end] + ids[-end:], missing + len(ids) - 2 * end)


def ends(tokenise: Tokenise, text: str, keep: int | None) -> list[int]:
    """Tokenises `text`. If it is very long, skips the middle and returns only the ids of both ends."""
    size = 8 * ((keep or 0) + _MARGIN)
    while keep is not None and len(text) > max(WHOLE, 4 * size):
        removed = (len(text) - 2 * size) // _PERIOD * _PERIOD
        first, ids = len(tokenise(text[:size])), tokenise(text[:size] + text[size + removed :])
        if min(first, len(ids) - first) > keep + 2 * _MARGIN:
            return abridged(ids, keep, round(removed * len(ids) / (len(text) - removed)))
        size *= 4
    return tokenise(text)


class Growing:
    """Incrementally tokenises a text that changes only near its end, as a chat does from turn to turn."""

    def __init__(self, tokenise: Tokenise) -> None:
        self._tokenise, self._text = tokenise, ""
        self.ids: list[int] = []
        self.skipped = 0

    def update(self, text: str) -> bool:
        """Tokenises the new `text`. Returns True if the previous ids are a prefix of the new ones."""
        previous, self._text = self._text, text
        if (start := shared(previous, text) - _CONTEXT) > 0:
            old, new = self._tokenise(previous[start:]), self._tokenise(text[start:])
            common = shared(old, new)
            tail = old[common - _OVERLAP :]
            if common >= _OVERLAP and not skipped(old) and self.ids[-len(tail) :] == tail:
                self.ids[-len(tail) :] = new[common - _OVERLAP :]
                self.skipped += skipped(new)
                return common == len(old)
        old, new = self.ids, self._tokenise(text)
        self.ids, self.skipped = list(new), skipped(new)
        return new[: len(old)] == old


def shared(a: Sequence, b: Sequence) -> int:
    """Returns the length of the common prefix of two strings or lists."""
    if b[: len(a)] == a:
        return len(a)
    return bisect.bisect_left(range(1, min(len(a), len(b)) + 1), True, key=lambda n: a[:n] != b[:n])
