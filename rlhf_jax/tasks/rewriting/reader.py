"""An extractive reader, and a reward for question rewriters that uses a frozen one."""

import dataclasses
import functools
import hashlib
import itertools
import logging
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax.typing import DTypeLike

from rlhf_jax.arrays.sequences import pad
from rlhf_jax.data.layouts import Row
from rlhf_jax.errors import UserError
from rlhf_jax.hf.pretrained import Pretrained
from rlhf_jax.models.architecture import Params
from rlhf_jax.models.overlays import overlay
from rlhf_jax.models.transformer import Transformer
from rlhf_jax.parallel import sharding
from rlhf_jax.rewards.neural import ModelReward, bucket
from rlhf_jax.tasks.rewriting import heads, metrics, spans
from rlhf_jax.tasks.rewriting.turns import NO_ANSWER
from rlhf_jax.tasks.rewriting.windows import ReaderSettings, Window, Windows, query_of

WRONG = -0.1  # the reward for an F1 of 0
MAX_CACHED_ANSWERS = 2**18
SIDE = "reader"  # heads that Transformers lacks are stored under this key in an export's side file

log = logging.getLogger("rlhf_jax")
_read = jax.jit(heads.read, static_argnums=0)


def opened(name: str, *, with_span_head: bool) -> Pretrained:
    source = Pretrained(name, "trunk")
    if source.arch.causal:
        raise UserError(f"{name} reads from left to right. A reader is an encoder, such as BERT or RoBERTa.")
    has_coqa_head = heads.kind_of(source.side(SIDE)) == "coqa"
    return dataclasses.replace(source, use="qa") if with_span_head and not has_coqa_head else source


def weights_of(source: Pretrained, like: Params) -> Params:
    stored = {"head": head} if (head := source.side(SIDE)) else {}
    return overlay(source.load(like), sharding.place(stored))


class Reader:
    def __init__(self, source: Pretrained, model: Transformer, settings: ReaderSettings) -> None:
        self.model, self.settings, self.windows = model, settings, Windows(source, settings)

    def logits(self, params: Params, windows: Sequence[Window]) -> list[heads.Logits]:
        """Returns each window's logits on the host. A window's padding does not depend on the others."""
        size = self.settings.batch_size * sharding.axis_size(sharding.ROWS)
        logits: dict[int, heads.Logits] = {}
        widths = np.array([min(bucket(len(window.ids)), self.settings.window) for window in windows])
        for width in map(int, np.unique(widths)):
            bucketed = np.flatnonzero(widths == width).tolist()
            for part in (bucketed[start : start + size] for start in range(0, len(bucketed), size)):
                filled = [windows[i] for i in part + part[-1:] * (size - len(part))]
                tokens, mask = pad([window.ids for window in filled], width)
                types, _ = pad([window.types for window in filled], width)
                batch = jax.device_get(_read(self.model, params, tokens, mask, types))
                logits |= {i: jax.tree.map(lambda x, row=row: x[row], batch) for row, i in enumerate(part)}
        return [logits[i] for i in range(len(windows))]

    def plan(self, compile_: Callable[..., Any], phase: str, params: Params) -> None:
        shape = self.settings.batch_size * sharding.axis_size(sharding.ROWS), self.settings.window
        compile_(phase, _read, self.model, params, *(np.zeros(shape, x) for x in (np.int32, bool, np.int32)))

    def read(
        self, params: Params, turns: Sequence[Row], questions: Sequence[str]
    ) -> list[tuple[str, list[Window], list[heads.Logits]]]:
        """Returns each question's answer, with the windows and logits that produced it."""
        windows = [self.windows(turn, question) for turn, question in zip(turns, questions, strict=True)]
        logits, readings = iter(self.logits(params, [*itertools.chain(*windows)])), []
        for turn, turn_windows in zip(turns, windows, strict=True):
            turn_logits = [next(logits) for _ in turn_windows]
            text = spans.answer(turn["passage"], turn_windows, turn_logits, self.settings)
            readings.append((NO_ANSWER[turn["style"]] if text is None else text, turn_windows, turn_logits))
        return readings


class ReaderReward(ModelReward):
    """Rewards a rewritten question with the F1 of the reader's answer against the first reference answer.

    With `subtract_original`, the reward that the original question would get is subtracted.
    """

    def __init__(
        self, name: str, settings: ReaderSettings, dtype: DTypeLike, subtract_original: bool = False
    ) -> None:
        super().__init__(opened(name, with_span_head=True), dtype, settings.batch_size)
        self.reader = Reader(self.source, self.model, settings)
        self.subtract_original = subtract_original
        self._cache: dict[bytes, str] = {}
        if self.source.side(SIDE) and not settings.abstain:
            log.warning(f"{name} has learnt when to give no answer, but reader.abstain is false.")

    @functools.cached_property
    def params(self) -> Params:
        return weights_of(self.source, self.shapes)

    def plan(self, compile_: Callable[..., Any], params: Params, *_: int) -> None:
        self.reader.plan(compile_, "reward", params)

    def lengths(self, prompt: int, response: int, group: int) -> tuple[int, int]:
        return 0, self.reader.settings.window

    def context(self, row: Row) -> str:
        return ""  # nothing else must fit: the passage is windowed, and the history is truncated first

    def length_problem(self, row: Row, response_length: int) -> str | None:
        if response_length <= (limit := self.reader.windows.longest_question):
            return None
        return f"The reader reads {limit} tokens of a question. Lower generation.max_new_tokens."

    def answers(self, turns: Sequence[Row], questions: Sequence[str]) -> list[str]:
        """Returns the reader's answers, cached because the reader is frozen and slow and rewrites repeat."""
        if len(self._cache) > MAX_CACHED_ANSWERS:
            self._cache.clear()
        keys = [self._key(turn, question) for turn, question in zip(turns, questions, strict=True)]
        uncached = {key: i for i, key in enumerate(keys) if key not in self._cache}
        asked = [questions[i] for i in uncached.values()]
        readings = self.reader.read(self.params, [turns[i] for i in uncached.values()], asked)
        self._cache |= {key: reading[0] for key, reading in zip(uncached, readings, strict=True)}
        return [self._cache[key] for key in keys]

    def __call__(
        self,
        completions: list[str],
        question: list[str],
        passage: list[str],
        history: list[list[str]],
        answers: list[list[str]],
        style: list[str],
        log_extra: Callable[[str, Sequence], None],
        log_metric: Callable[..., None],
    ) -> list[float]:
        columns = zip(passage, history, style, strict=True)
        turns = [{"passage": text, "history": earlier, "style": rules} for text, earlier, rules in columns]
        predictions = self.answers(turns, completions)
        scores = _f1(predictions, answers)
        log_extra("question", question)
        log_extra("answer", predictions)
        log_metric("f1", 100 * np.mean(scores))
        if not self.subtract_original:
            return [score or WRONG for score in scores]
        originals = _f1(self.answers(turns, question), answers)  # cached, so each is read only once
        return [(score or WRONG) - (x or WRONG) for score, x in zip(scores, originals, strict=True)]

    def _key(self, turn: Row, question: str) -> bytes:
        query = query_of(turn, question, self.reader.settings.use_history)
        return hashlib.sha256(repr([turn["style"], turn["passage"], query]).encode()).digest()


def _f1(found: Sequence[str], answers: Sequence[list[str]]) -> list[float]:
    return [metrics.f1(text, references[0]) for text, references in zip(found, answers, strict=True)]
