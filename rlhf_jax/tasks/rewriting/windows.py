"""The reader's input: a query paired with each sliding window over the passage."""

import functools
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from rlhf_jax.data.layouts import Row
from rlhf_jax.errors import UserError
from rlhf_jax.hf.pretrained import Pretrained
from rlhf_jax.settings import POSITIVE, setting

QUERY_WORDS = 100
QUAC_UTTERANCES = 3


@dataclass(frozen=True)
class ReaderSettings:
    name: str | None = setting(None, location=True)  # the frozen checkpoint that gives the reward
    use_history: bool = True
    window: int = setting(512, POSITIVE)
    overlap: int = setting(128, needs=(lambda s: not s.advance, "with reader.advance"))
    advance: int | None = setting(None, POSITIVE)  # tokens between window starts; replaces `overlap`
    n_best: int = setting(20, POSITIVE)
    max_answer_length: int = setting(50, POSITIVE)
    abstain: bool = True
    batch_size: int = setting(8, POSITIVE)


class Window(NamedTuple):
    ids: list[int]
    types: list[int]
    at: int  # the index in `ids` of the first passage token
    first: int  # the index, in the whole passage, of the window's first passage token
    offsets: np.ndarray  # [passage tokens, 2], each token's character offsets in the passage

    def tokens_of(self, characters: list[int]) -> np.ndarray:
        """Returns the positions in `ids` of the tokens that overlap this character span."""
        start, end = characters
        return self.at + np.flatnonzero((self.offsets[:, 1] > start) & (self.offsets[:, 0] < end))


def query_of(turn: Row, question: str, use_history: bool) -> str:
    """Joins `question`, which replaces the turn's original one, with the history, newest first."""
    utterances = [question, *turn["history"][::-1]] if use_history else [question]
    utterances = utterances[:QUAC_UTTERANCES] if turn["style"] == "quac" else utterances
    return " ".join(" ".join(utterances).split()[:QUERY_WORDS])


class Windows:
    def __init__(self, source: Pretrained, settings: ReaderSettings) -> None:
        self.settings, self._tokenizer = settings, source.tokenizer
        if settings.window > (limit := source.arch.max_positions or settings.window):
            raise UserError(f"reader.window is {settings.window}, but {source.name} has {limit} positions.")
        pair = self._tokenizer("a", "b", return_token_type_ids=True)
        # The pair template: special tokens, and one slot each for the query (0) and the passage (1).
        self._layout = list(zip(pair.sequence_ids(), pair["input_ids"], pair["token_type_ids"], strict=True))
        self._room = settings.window - pair.sequence_ids().count(None)
        if self._room // 2 <= (0 if settings.advance else settings.overlap):
            raise UserError(
                f"reader.window = {settings.window} is too short for reader.overlap = {settings.overlap}: "
                "a query may fill half of it. Raise the first, or lower the second."
            )
        self._passage = functools.lru_cache(256)(self._encode)

    @property
    def longest_question(self) -> int:
        """The maximum number of question tokens that is guaranteed not to be truncated."""
        return min(self._room // 2, QUERY_WORDS)

    def __call__(self, turn: Row, question: str) -> list[Window]:
        settings, (passage, offsets) = self.settings, self._passage(turn["passage"])
        if not passage:
            raise UserError(f"the passage {turn['passage']!r:.40} has no token that the reader knows.")
        query = self._encode(query_of(turn, question, settings.use_history))[0][: self._room // 2]
        room = self._room - len(query)
        step = min(settings.advance, room) if settings.advance else room - settings.overlap
        return [
            self._window(query, passage[first : first + room], first, offsets[first : first + room])
            for first in range(0, max(len(passage) - room, 0) + step, step)
        ]

    def _window(self, query: list[int], passage: list[int], first: int, offsets: np.ndarray) -> Window:
        ids: list[int] = []
        types: list[int] = []
        for part, token, kind in self._layout:
            if part == 1:
                at = len(ids)
            ids += [token] if part is None else (query, passage)[part]
            types += [kind] * (len(ids) - len(types))
        return Window(ids, types, at, first, offsets)

    def _encode(self, text: str) -> tuple[list[int], np.ndarray]:
        encoding = self._tokenizer(text, add_special_tokens=False, return_offsets_mapping=True, verbose=False)
        return encoding["input_ids"], np.array(encoding["offset_mapping"], int).reshape(-1, 2)
