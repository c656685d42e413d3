"""The reader, an extractive question answering model: its input windows, heads, targets and answers.

There are three kinds of output head, told apart by their parameter names. The standard span head has a
`score` layer. The QuAC head has `score` and `unanswerable`. The CoQA head has neither.
"""

import dataclasses
import functools
import itertools
import string
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from rlhf_jax.data.layouts import Row
from rlhf_jax.errors import UserError
from rlhf_jax.hf.pretrained import Pretrained
from rlhf_jax.models.architecture import Params
from rlhf_jax.models.layers import Dense
from rlhf_jax.models.matmul import einsum
from rlhf_jax.models.overlays import overlay
from rlhf_jax.models.transformer import Transformer
from rlhf_jax.parallel import sharding
from rlhf_jax.rewards.batching import Text, TextBatcher, best_widths
from rlhf_jax.rewards.text import SEGMENT
from rlhf_jax.sampling.rules import FORBIDDEN
from rlhf_jax.settings import POSITIVE, setting
from rlhf_jax.tasks.rewriting.metrics import words
from rlhf_jax.tasks.rewriting.turns import NO_ANSWER

QUERY_WORDS = 100  # the QA model's query (question plus history) is cut to this many words
# In QuAC, the QA model's query holds at most this many utterances, counting the question.
QUAC_UTTERANCES = 3
KINDS = ("span", "quac", "coqa")  # the kinds of output head
WORDS = ("yes", "no", "unknown")  # CoQA's answers that are not spans
LABEL_NAMES = ("start", "end", "word", "rationale_start", "rationale_stop")
# The QA heads that Transformers cannot load are exported to a separate file, under this key.
SIDE = "reader"
# Fallback answers for CoQA. If the top answer is one character, the top-scoring of these words is used.
_SHORT = {*"one two three four five six seven eight nine ten eleven twelve true false".split()}  # noqa: SIM905


@dataclass(frozen=True)
class ReaderSettings:
    name: str | None = setting(None, location=True)  # the checkpoint of the frozen QA model
    use_history: bool = True
    window: int = setting(512, POSITIVE)
    overlap: int = setting(128, needs=(lambda s: not s.advance, "with reader.advance"))
    # The number of tokens from one window's start to the next. If it is set, `overlap` is not used.
    advance: int | None = setting(None, POSITIVE)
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

    def contains(self, passage: str, span: list[int]) -> bool:
        """Whether the window contains the whole character span, ignoring white space."""
        return not (passage[span[0] : self.offsets[0, 0]] + passage[self.offsets[-1, 1] : span[1]]).strip()


def query_of(turn: Row, question: str, use_history: bool) -> str:
    """Builds the QA model's query: `question` (original or rewritten), then the history, newest first."""
    utterances = [question, *turn["history"][::-1]] if use_history else [question]
    utterances = utterances[:QUAC_UTTERANCES] if turn["style"] == "quac" else utterances
    return " ".join(" ".join(utterances).split()[:QUERY_WORDS])


class Windows:
    """Splits a passage into sliding windows, and builds a QA model input (query, window) for each."""

    def __init__(self, source: Pretrained, settings: ReaderSettings) -> None:
        self.settings, self._tokenizer = settings, source.tokenizer
        if settings.window > (limit := source.arch.max_positions or settings.window):
            raise UserError(f"reader.window is {settings.window}, but {source.name} has {limit} positions.")
        pair = self._tokenizer("a", "b", return_token_type_ids=True)
        # The tokenizer's template for a text pair, as (part, token id, token type) entries. The part is 0 for
        # the query, 1 for the passage and None for a special token.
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
        """The length, in tokens, up to which a question is never truncated."""
        return min(self._room // 2, QUERY_WORDS)

    def __call__(self, turn: Row, question: str) -> list[Window]:
        settings, (passage, offsets) = self.settings, self._passage(turn["passage"])
        if not passage:
            raise UserError(f"the passage {turn['passage']!r:.40} has no token that the reader knows.")
        query = self._encode(query_of(turn, question, settings.use_history))[0][: self._room // 2]
        room = self._room - len(query)
        step = min(settings.advance, room) if settings.advance else room - settings.overlap
        windows = []
        for first in range(0, max(len(passage) - room, 0) + step, step):
            ids: list[int] = []
            types: list[int] = []
            for part, token, kind in self._layout:
                if part == 1:
                    at = len(ids)
                ids += [token] if part is None else (query, passage[first : first + room])[part]
                types += [kind] * (len(ids) - len(types))
            windows.append(Window(ids, types, at, first, offsets[first : first + room]))
        return windows

    def _encode(self, text: str) -> tuple[list[int], np.ndarray]:
        encoding = self._tokenizer(text, add_special_tokens=False, return_offsets_mapping=True, verbose=False)
        return encoding["input_ids"], np.array(encoding["offset_mapping"], int).reshape(-1, 2)


class Logits(NamedTuple):
    start: jax.Array  # [N, T], the logit that the answer starts at each token
    end: jax.Array  # [N, T], the logit that the answer ends at each token
    unanswerable: jax.Array | None = None  # [N], the logit that the window has no answer; QuAC only
    words: jax.Array | None = None  # [N, 3], the logits of "yes", "no" and "unknown"; CoQA only
    rationale: jax.Array | None = None  # [N, T], whether each token is evidence for the answer; CoQA only


def kind_of(head: Params) -> str:
    return "coqa" if "gate" in head else "quac" if "unanswerable" in head else "span"


def init_head(kind: str, width: int, key: jax.Array) -> Params:
    keys = iter(jax.random.split(key, 16))

    def linear(inputs: int, outputs: int) -> Params:
        return dict(Dense(outputs).init(next(keys), jnp.zeros(inputs))["params"])

    def mlp(inputs: int, outputs: int) -> Params:
        return {"pool": linear(inputs, width), "score": linear(width, outputs)}

    if kind == "coqa":
        by_token = {name: mlp(width, 1) for name in ("start", "end", "gate", "attend")}
        pooled = {"pooler": linear(width, width), "yes_no": mlp(2 * width, 2), "unknown": mlp(2 * width, 1)}
        return by_token | pooled
    return {"score": linear(width, 2)} | ({"unanswerable": mlp(width, 1)} if kind == "quac" else {})


@functools.partial(jax.jit, static_argnums=0)
def forward(
    model: Transformer, params: Params, tokens: jax.Array, mask: jax.Array, types: jax.Array
) -> Logits:
    """Runs the encoder and the head on right-padded windows [N, T]."""
    return apply_head(params["head"], model.encode(params, tokens, mask, types).astype(jnp.float32), mask)


def apply_head(head: Params, hidden: jax.Array, mask: jax.Array) -> Logits:
    def linear(layer: Params, x: jax.Array) -> jax.Array:
        return einsum("...i,oi->...o", x, layer["weight"]) + layer["bias"]

    def mlp(name: str, x: jax.Array, activation: Callable = jax.nn.relu) -> jax.Array:
        return linear(head[name]["score"], activation(linear(head[name]["pool"], x)))

    def unpadded(logits: jax.Array) -> jax.Array:
        return jnp.where(mask, logits, FORBIDDEN)

    if "score" in head:
        start, end = map(unpadded, jnp.moveaxis(linear(head["score"], hidden), -1, 0))
        if "unanswerable" not in head:
            return Logits(start, end)
        return Logits(start, end, mlp("unanswerable", hidden[:, 0], jnp.tanh)[:, 0])

    start, end, rationale = (mlp(name, hidden)[..., 0] for name in ("start", "end", "gate"))
    gated = jax.nn.sigmoid(rationale)[..., None] * hidden
    attention = jax.nn.softmax(unpadded(mlp("attend", gated)[..., 0]))
    first = jnp.tanh(linear(head["pooler"], hidden[:, 0]))
    pooled = jnp.concatenate([einsum("nt,ntd->nd", attention, gated), first], -1)
    words = jnp.concatenate([mlp("yes_no", pooled), mlp("unknown", pooled)], -1)
    return Logits(unpadded(start), unpadded(end), words=words, rationale=rationale)


def best_span(passage: str, answer: str, near: int = 0) -> list[int] | None:
    """Returns the character span of `passage` with the highest word F1 against `answer`.

    Ties go to the span that starts closest to the character offset `near`.
    """
    wanted = Counter(words(answer))
    segments = [(x, w) for x in SEGMENT.finditer(passage) for w in words(x[0])]
    hits = [i for i, (_, word) in enumerate(segments) if word in wanted]
    best, span = (0.0, 0), None
    for index, first in enumerate(hits):
        unmatched = wanted.copy()
        for last in hits[index:]:
            length = last - first + 1 + wanted.total()
            # Stop extending the span once it is too long to beat the best F1, even with full recall.
            if 2 * wanted.total() / length < best[0]:
                break
            unmatched -= Counter([segments[last][1]])
            rank = 2 * (wanted.total() - unmatched.total()) / length, -abs(segments[first][0].start() - near)
            if rank > best:
                best, span = rank, (segments[first][0].start(), segments[last][0].end())
    if span is None:
        return None
    text = passage[span[0] : span[1]]
    return [span[1] - len(text.lstrip(string.punctuation)), span[0] + len(text.rstrip(string.punctuation))]


def labels(turn: Row, windows: Sequence[Window], kind: str) -> np.ndarray:
    """Returns the training targets, with a row for each window and a column for each of LABEL_NAMES.

    If the answer is a span, the `word` column is -1. Otherwise `word` is an index into WORDS, and the `start`
    and `end` columns are 0.
    """
    answer, span, rationale = " ".join(words(turn["answers"][0])), turn["span"], turn["rationale"]
    if turn["style"] == "coqa" and answer != NO_ANSWER["coqa"]:
        span = best_span(turn["passage"], turn["answers"][0], rationale[0] if rationale else 0) or rationale
    rows = []
    for window in windows:
        evidence = window.tokens_of(rationale or span or [0, 0])
        tokens = window.tokens_of(span or [0, 0])
        if kind == "coqa" and turn["style"] == "coqa" and answer in WORDS[:2]:
            target = [0, 0, WORDS.index(answer)]
        elif span and len(tokens) and window.contains(turn["passage"], span):
            target = [tokens[0], tokens[-1], -1]
        else:
            target = [0, 0, WORDS.index("unknown")]
        rows.append([*target, *((evidence[0], evidence[-1] + 1) if len(evidence) else (0, 0))])
    return np.array(rows, np.int32)


class Candidate(NamedTuple):
    score: float
    text: str


def decode_answer(
    passage: str, windows: Sequence[Window], logits: Sequence[Logits], settings: ReaderSettings
) -> str | None:
    """Returns the best answer, or None for "no answer". `logits[i]` is the output for `windows[i]`."""
    spans = candidates(passage, windows, logits, settings)
    if logits[0].words is not None:
        return _decode_coqa(spans, logits, settings)
    null = min(x.start[0] + x.end[0] for x in logits)
    return None if not spans or (settings.abstain and null > spans[0].score) else spans[0].text


def candidates(
    passage: str, windows: Sequence[Window], logits: Sequence[Logits], settings: ReaderSettings
) -> list[Candidate]:
    """Returns candidate answer spans, best first."""
    spans = []
    for number, (window, output) in enumerate(zip(windows, logits, strict=True)):
        starts, ends = (np.argsort(-x, kind="stable")[: settings.n_best] - window.at for x in output[:2])
        starts, ends = (x[(x >= 0) & (x < len(window.offsets))] for x in (starts, ends))
        if output.words is None:  # except with CoQA's head, a span starts where it has the most context
            starts = starts[_max_context_windows(windows, window.first + starts) == number]
        for start, end in itertools.product(starts, ends):
            if 0 <= end - start < settings.max_answer_length:
                score = float(output.start[window.at + start] + output.end[window.at + end])
                text = passage[window.offsets[start, 0] : window.offsets[end, 1]]
                spans.append(Candidate(score, text.strip()))
    return sorted(spans, key=lambda x: -x.score)


def _max_context_windows(windows: Sequence[Window], tokens: np.ndarray) -> np.ndarray:
    """Returns, for these positions in the passage, the index of the window in which each has most context."""
    firsts, sizes = np.array([(window.first, len(window.offsets)) for window in windows]).T
    # As in BERT's SQuAD code, score each token by its distance to the nearer edge of the window, plus a
    # small bonus for a longer window.
    distances = np.minimum(tokens[:, None] - firsts, firsts + sizes - 1 - tokens[:, None])
    return np.where(distances >= 0, distances + 0.01 * sizes, -1).argmax(-1)


def _decode_coqa(spans: list[Candidate], logits: Sequence[Logits], settings: ReaderSettings) -> str | None:
    """Returns the best CoQA answer, or None for "unknown".

    Across the passage's windows, "yes" and "no" get their highest score, and "unknown" gets its lowest.
    """
    # Double the yes/no/unknown logits, because they compete with span scores, which each sum two logits.
    doubled = 2 * np.array([x.words for x in logits])
    fixed = [*map(Candidate, [*doubled.max(0)[:2], doubled[:, 2].min()], WORDS)]
    ranked = spans + (fixed if settings.abstain else fixed[:2])
    ranked = sorted(ranked, key=lambda x: -x.score)[: settings.n_best]
    # Reject an answer of one ASCII character as a word fragment. One Chinese character can be a word.
    if len(ranked[0].text) < 2 and ranked[0].text.isascii():
        return next((x.text for x in ranked if " ".join(words(x.text)) in _SHORT), None)
    return None if ranked[0] is fixed[2] else ranked[0].text


class ReaderCheckpoint(Pretrained):
    """A checkpoint whose `load` also reads the extra QA heads, which an export saves in a separate file."""

    def load(self, like: Params | None = None) -> Params:
        stored = {"head": head} if (head := self.side(SIDE)) else {}
        return overlay(super().load(like), sharding.place(stored))


def open_reader(name: str, *, with_span_head: bool) -> Pretrained:
    source = ReaderCheckpoint(name, "trunk")
    if source.arch.causal:
        raise UserError(f"{name} reads from left to right. A reader is an encoder, such as BERT or RoBERTa.")
    has_coqa_head = kind_of(source.side(SIDE)) == "coqa"
    return dataclasses.replace(source, use="qa") if with_span_head and not has_coqa_head else source


class Reader:
    """An extractive QA model that answers questions about a passage. Its weights are passed to each call."""

    def __init__(self, source: Pretrained, model: Transformer, settings: ReaderSettings) -> None:
        self.model = model
        self.settings = settings
        self.windows = Windows(source, settings)
        widths = best_widths(np.arange(settings.window // 8, settings.window + 1), settings.window)
        self.batcher = TextBatcher(forward, widths, settings.batch_size, settings.window)

    def read(
        self, params: Params, turns: Sequence[Row], questions: Sequence[str]
    ) -> list[tuple[str, list[Window], list[Logits]]]:
        """Returns each question's answer, with the windows and logits that produced it."""
        windows = [self.windows(turn, question) for turn, question in zip(turns, questions, strict=True)]
        texts = [Text(window.ids, window.types) for window in itertools.chain(*windows)]
        logits = iter(self.batcher(self.model, params, texts))
        readings = []
        for turn, turn_windows in zip(turns, windows, strict=True):
            turn_logits = [next(logits) for _ in turn_windows]
            text = decode_answer(turn["passage"], turn_windows, turn_logits, self.settings)
            readings.append((NO_ANSWER[turn["style"]] if text is None else text, turn_windows, turn_logits))
        return readings
