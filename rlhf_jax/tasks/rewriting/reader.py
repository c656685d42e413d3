"""The reader, an extractive question answering model: its input windows, heads, targets and answers.

There are three kinds of head, told apart by their parameter names. The standard span head has `score`,
QuAC's adds `unanswerable`, and CoQA's has neither.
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
from rlhf_jax.rewards.neural import ForwardPass, bucket, padded_passes, run_passes
from rlhf_jax.rewards.text import SEGMENT
from rlhf_jax.sampling.rules import FORBIDDEN
from rlhf_jax.settings import POSITIVE, setting
from rlhf_jax.tasks.rewriting.metrics import words
from rlhf_jax.tasks.rewriting.turns import NO_ANSWER

QUERY_WORDS = 100  # the most words of the question and history that the reader sees
QUAC_UTTERANCES = 3  # the most utterances, including the question, that the reader sees in QuAC
KINDS = ("span", "quac", "coqa")  # the kinds of output head
WORDS = ("yes", "no", "unknown")  # CoQA's answers that are not spans
LABEL_NAMES = ("start", "end", "word", "rationale_start", "rationale_stop")
SIDE = "reader"  # an export stores the heads that Transformers lacks in a separate file, under this key
# If the best CoQA answer is a single character, the best candidate among these words is used instead.
_SHORT = {*"one two three four five six seven eight nine ten eleven twelve true false".split()}  # noqa: SIM905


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
    """Builds the reader's query from `question`, which may be a rewrite, and the history, newest first."""
    utterances = [question, *turn["history"][::-1]] if use_history else [question]
    utterances = utterances[:QUAC_UTTERANCES] if turn["style"] == "quac" else utterances
    return " ".join(" ".join(utterances).split()[:QUERY_WORDS])


class Windows:
    """Pairs a query with each sliding window over a turn's passage."""

    def __init__(self, source: Pretrained, settings: ReaderSettings) -> None:
        self.settings, self._tokenizer = settings, source.tokenizer
        if settings.window > (limit := source.arch.max_positions or settings.window):
            raise UserError(f"reader.window is {settings.window}, but {source.name} has {limit} positions.")
        pair = self._tokenizer("a", "b", return_token_type_ids=True)
        # How the tokenizer lays out a pair of texts: special tokens, the query (0) and the passage (1).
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


class Logits(NamedTuple):
    start: jax.Array  # [N, T]
    end: jax.Array  # [N, T]
    unanswerable: jax.Array | None = None  # [N], QuAC only
    words: jax.Array | None = None  # [N, 3], for WORDS; CoQA only
    rationale: jax.Array | None = None  # [N, T], CoQA only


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


def forward(
    model: Transformer,
    params: Params,
    tokens: jax.Array,
    mask: jax.Array,
    types: jax.Array,
    budget: int | None = None,
) -> Logits:
    """Runs the encoder and the head on right-padded windows [N, T]."""
    hidden = model.encode(params, tokens, mask, types, budget).astype(jnp.float32)
    return apply_head(params["head"], hidden, mask)


_jit_forward = jax.jit(forward, static_argnums=0)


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
    """Returns the character span with the best word F1 against `answer`; on a tie, the closest to `near`."""
    wanted = Counter(words(answer))
    segments = [(x, w) for x in SEGMENT.finditer(passage) for w in words(x[0])]
    hits = [i for i, (_, word) in enumerate(segments) if word in wanted]
    best, span = (0.0, 0), None
    for index, first in enumerate(hits):
        unmatched = wanted.copy()
        for last in hits[index:]:
            length = last - first + 1 + wanted.total()
            if 2 * wanted.total() / length < best[0]:  # even a match of every word could not beat the best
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
    """Returns the targets, with a row for each window and a column for each of LABEL_NAMES.

    `word` is -1 if the answer is a span. Otherwise it indexes WORDS, and `start` and `end` are 0.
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
        elif span and len(tokens) and _contains(window, turn["passage"], span):
            target = [tokens[0], tokens[-1], -1]
        else:
            target = [0, 0, WORDS.index("unknown")]
        rows.append([*target, *((evidence[0], evidence[-1] + 1) if len(evidence) else (0, 0))])
    return np.array(rows, np.int32)


def _contains(window: Window, passage: str, span: list[int]) -> bool:
    """Whether the window contains the whole span, ignoring white space."""
    return not (passage[span[0] : window.offsets[0, 0]] + passage[window.offsets[-1, 1] : span[1]]).strip()


class Candidate(NamedTuple):
    score: float
    text: str


def decode_answer(
    passage: str, windows: Sequence[Window], logits: Sequence[Logits], settings: ReaderSettings
) -> str | None:
    """Returns the best answer, or None for "no answer". `logits` has one unbatched entry per window."""
    if logits[0].words is not None:
        return _decode_coqa(passage, windows, logits, settings)
    spans = candidates(passage, windows, logits, settings, _max_context_windows(windows))
    null = min(x.start[0] + x.end[0] for x in logits)
    return None if not spans or (settings.abstain and null > spans[0].score) else spans[0].text


def candidates(
    passage: str,
    windows: Sequence[Window],
    logits: Sequence[Logits],
    settings: ReaderSettings,
    max_context: np.ndarray | None = None,
) -> list[Candidate]:
    """Returns candidate spans, best first. Only window `max_context[i]` may start a span at token i."""
    spans = []
    for number, (window, output) in enumerate(zip(windows, logits, strict=True)):
        starts, ends = (np.argsort(-x, kind="stable")[: settings.n_best] - window.at for x in output[:2])
        starts, ends = (x[(x >= 0) & (x < len(window.offsets))] for x in (starts, ends))
        if max_context is not None:
            starts = starts[max_context[window.first + starts] == number]
        for start, end in itertools.product(starts, ends):
            if 0 <= end - start < settings.max_answer_length:
                score = float(output.start[window.at + start] + output.end[window.at + end])
                text = passage[window.offsets[start, 0] : window.offsets[end, 1]]
                spans.append(Candidate(score, text.strip()))
    return sorted(spans, key=lambda x: -x.score)


def _max_context_windows(windows: Sequence[Window]) -> np.ndarray:
    """Returns, for each passage token, the index of the window in which it has the most context."""
    count = windows[-1].first + len(windows[-1].offsets)
    max_context, best = np.zeros(count, int), np.full(count, -1.0)
    for number, window in enumerate(windows):
        before = np.arange(len(window.offsets))
        tokens = window.first + before
        context = np.minimum(before, before[::-1]) + 0.01 * len(before)  # BERT's rule for SQuAD
        max_context[tokens[context > best[tokens]]] = number
        best[tokens] = np.maximum(best[tokens], context)
    return max_context


def _decode_coqa(
    passage: str, windows: Sequence[Window], logits: Sequence[Logits], settings: ReaderSettings
) -> str | None:
    """Decodes a CoQA answer. "yes" and "no" take their maximum over windows, and "unknown" its minimum."""
    doubled = 2 * np.array([x.words for x in logits])  # because a span's score is the sum of two logits
    fixed = [*map(Candidate, [*doubled.max(0)[:2], doubled[:, 2].min()], WORDS)]
    ranked = [*candidates(passage, windows, logits, settings), *(fixed if settings.abstain else fixed[:2])]
    ranked = sorted(ranked, key=lambda x: -x.score)[: settings.n_best]
    if len(ranked[0].text) < 2 and ranked[0].text.isascii():  # one Chinese character is a whole word
        return next((x.text for x in ranked if " ".join(words(x.text)) in _SHORT), None)
    return None if ranked[0] is fixed[2] else ranked[0].text


class ReaderCheckpoint(Pretrained):
    """A checkpoint that also loads the reader heads that Transformers lacks, from their separate file."""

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
    """Answers questions about a passage, with the weights that each call is given."""

    def __init__(self, source: Pretrained, model: Transformer, settings: ReaderSettings) -> None:
        self.model = model
        self.settings = settings
        self.windows = Windows(source, settings)

    def passes(self, windows: Sequence[Window]) -> list[ForwardPass]:
        """Batches only windows of the same padded width, so that no answer depends on the other questions."""
        size = self.settings.batch_size * sharding.axis_size(sharding.ROWS)
        widths = [min(bucket(len(window.ids)), self.settings.window) for window in windows]
        passes = []
        for width in set(widths):
            chosen = [i for i in range(len(windows)) if widths[i] == width]
            ids, types = [windows[i].ids for i in chosen], [windows[i].types for i in chosen]
            for fn, args, rows in padded_passes(_jit_forward, ids, types, size, width):
                passes.append(ForwardPass(fn, args, [chosen[row] for row in rows]))
        return passes

    def read(
        self, params: Params, turns: Sequence[Row], questions: Sequence[str]
    ) -> list[tuple[str, list[Window], list[Logits]]]:
        """Returns each question's answer, with the windows and logits that produced it."""
        windows = [self.windows(turn, question) for turn, question in zip(turns, questions, strict=True)]
        logits = iter(run_passes(self.model, params, self.passes([*itertools.chain(*windows)])))
        readings = []
        for turn, turn_windows in zip(turns, windows, strict=True):
            turn_logits = [next(logits) for _ in turn_windows]
            text = decode_answer(turn["passage"], turn_windows, turn_logits, self.settings)
            readings.append((NO_ANSWER[turn["style"]] if text is None else text, turn_windows, turn_logits))
        return readings
