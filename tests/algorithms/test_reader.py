"""The reader's windows, span selection, labels and losses, against values worked out by hand."""

import itertools
import random

import jax
import numpy as np
import pytest
from support import nudged

from rlhf_jax import UserError
from rlhf_jax.algorithms.reader import ReaderTrainingSettings, terms, windows_as_batch
from rlhf_jax.hf.pretrained import Pretrained
from rlhf_jax.tasks.rewriting import metrics
from rlhf_jax.tasks.rewriting.reader import (
    Logits,
    ReaderSettings,
    Window,
    Windows,
    apply_head,
    best_span,
    decode_answer,
    init_head,
    labels,
)
from rlhf_jax.tasks.rewriting.rewriter import ReaderReward

PASSAGE = "aa bb cc dd 2 two"
WORDS = np.array([[0, 2], [3, 5], [6, 8], [9, 11], [12, 13], [14, 17]])
# After a first token and a query of one. `cc` has more context in the first window, and `dd` in the second.
WINDOWS = [Window([0] * 6, [0] * 6, 2, first, WORDS[first : first + 4]) for first in (0, 2)]
TURN = {"passage": PASSAGE, "history": [], "style": "quac", "span": None, "rationale": None, "answers": ["x"]}


def answer(first, second, words=(None, None), **settings):
    """Each window's logits are given as {place: (start, end)}, and are -9 elsewhere."""
    logits = [
        Logits(*np.array([given.get(i, (-9, -9)) for i in range(6)], float).T, words=own)
        for given, own in zip((first, second), words, strict=True)
    ]
    return decode_answer(PASSAGE, WINDOWS, logits, ReaderSettings(**settings))


def test_a_span_is_ordered_short_enough_and_inside_the_passage():
    assert answer({1: (9, 9), 2: (2, 3), 3: (0, 0), 4: (4, 0)}, {}) == "aa"
    assert answer({2: (5, 0), 3: (1, 1), 5: (0, 5)}, {}) == "aa bb cc dd"
    assert answer({2: (5, 0), 3: (2, 1), 5: (0, 5)}, {}, max_answer_length=3) == "bb cc dd"
    assert answer({1: (9, 9), 2: (1, 1)}, {1: (9, 9)}, n_best=1) is None


def test_a_start_counts_only_where_it_has_most_context():
    assert answer({2: (1, 1), 5: (5, 0.5)}, {}) == "aa"
    assert answer({2: (1, 1)}, {3: (5, 5)}) == "dd"
    assert answer({2: (1, 1)}, {2: (5, 5)}) == "aa"


def test_no_answer_needs_every_window_to_agree():
    assert answer({0: (3, 3), 2: (2, 2)}, {0: (1, 1)}) == "aa"
    assert answer({0: (3, 3), 2: (2, 2)}, {0: (2, 2.1)}) is None
    assert answer({0: (3, 3), 2: (2, 2)}, {0: (2, 2.1)}, abstain=False) == "aa"


def test_coqa_doubles_its_words_and_replaces_one_character():
    span = {2: (2, 2)}
    assert answer(span, {}, [(1.9, 0, 9), (0, 0, 1.9)]) == "aa"
    assert answer(span, {}, [(0, 0, 0), (2.1, 0, 0)]) == "yes"
    assert answer(span, {}, [(0, 2.1, 0), (0, 0, 0)]) == "no"
    assert answer(span, {}, [(0, 0, 9), (0, 0, 2.1)]) is None
    assert answer({}, {2: (5, 5)}, [(0, 0, 0)] * 2) == "cc"  # in whichever window
    assert answer(span, {4: (5, 5), 5: (1, 1)}, [(0, 0, 0)] * 2) == "two"
    assert answer(span, {4: (5, 5), 5: (1, 1)}, [(0, 0, 0)] * 2, n_best=2) is None


@pytest.mark.parametrize(
    "settings, firsts", [({"overlap": 4}, [0, 13, 26]), ({"advance": 6}, [0, 6, 12, 18, 24])]
)
def test_windows_overlap_or_advance_until_the_passage_ends(settings, firsts):
    source, text = Pretrained("tiny-random:bert", "qa"), "abcdefghij" * 4
    found = Windows(source, ReaderSettings(window=20, **settings))(TURN | {"passage": text}, "who")
    assert [window.first for window in found] == firsts
    assert [source.tokenizer.decode(x.ids) for x in found] == ["who" + text[i : i + 17] for i in firsts]
    assert found[1].types == [0] * 3 + [1] * 17
    with pytest.raises(UserError, match=r"too short for reader\.overlap"):
        Windows(source, ReaderSettings(window=256))
    with pytest.raises(UserError, match="has 512 positions"):
        Windows(source, ReaderSettings(window=513))


def test_the_labelled_span_has_the_best_f1_of_all():
    draw = random.Random(0)
    for _ in range(60):
        passage, said = ([draw.choice(["x", "y,", "z", "the", "w", "v."]) for _ in range(n)] for n in (12, 3))
        runs = [" ".join(passage[i:j]) for i, j in itertools.combinations(range(13), 2)]
        passage, said = " ".join(passage), " ".join([*said, "u"])
        span = best_span(passage, said) or [0, 0]
        assert metrics.f1(passage[slice(*span)], said) == pytest.approx(
            max(metrics.f1(x, said) for x in runs)
        )
    assert best_span('A cat, and a "cat".', "the cat", near=12) == [14, 17]


def test_a_window_that_lacks_the_span_has_no_answer():
    def of(kind, **turn):
        return labels(TURN | {"style": kind} | turn, WINDOWS, kind).tolist()

    assert of("quac", span=[3, 8]) == [[3, 4, -1, 3, 5], [0, 0, 2, 2, 3]]
    assert of("quac") == of("coqa", answers=["Unknown"]) == [[0, 0, 2, 0, 0]] * 2
    assert of("coqa", answers=["the two"], rationale=[9, 17]) == [[0, 0, 2, 5, 6], [5, 5, -1, 3, 6]]
    assert of("coqa", answers=["No."], rationale=[0, 2]) == [[0, 0, 1, 2, 3], [0, 0, 1, 0, 0]]


@pytest.mark.parametrize("kind", ["coqa", "quac"])
def test_heads_and_losses_against_numpy(kind):
    head = nudged(init_head(kind, 4, jax.random.key(0)), 0.5)
    hidden = np.random.default_rng(0).normal(size=(2, 8, 4))
    targets = np.array([[3, 4, -1, 2, 5], [0, 0, 2, 0, 0]])
    batch = windows_as_batch(WINDOWS, targets, 8)
    now = apply_head(head, hidden, batch.sequences.response_mask[:, 0])
    ours = sum(
        x.coef * (x.weights(batch) * x.fn(now, batch)).sum()
        for x in terms(ReaderTrainingSettings(heads=kind)).values()
    )

    def linear(layer, x):
        return x @ layer["weight"].T + layer["bias"]

    def mlp(name, x, activation=lambda x: np.maximum(x, 0)):
        return linear(head[name]["score"], activation(linear(head[name]["pool"], x)))

    def entropy(logits, target):
        return np.log(np.exp(logits).sum()) - logits[target]

    def binary(logit, target):
        return np.log1p(np.exp(np.where(target, -logit, logit)))

    expected = 0
    for h, (start, end, word, first, stop) in zip(hidden[:, :6], targets, strict=True):
        if kind == "quac":
            logits, null = linear(head["score"], h), mlp("unanswerable", h[0], np.tanh)[0]
            expected += (
                entropy(logits[:, 0], start) + entropy(logits[:, 1], end) + binary(null, word == 2)
            ) / 3
            continue
        gate = mlp("gate", h)
        gated = h / (1 + np.exp(-gate))
        weights = np.exp(mlp("attend", gated))
        pooled = np.r_[(weights * gated).sum(0) / weights.sum(), np.tanh(linear(head["pooler"], h[0]))]
        said = np.r_[mlp("yes_no", pooled), mlp("unknown", pooled)]
        for name, place in (("start", start), ("end", end)):
            expected += entropy(np.r_[said, mlp(name, h)[:, 0]], 3 + place if word < 0 else word) / 2
        expected += 5 * binary(gate[2:, 0], [first <= i < stop for i in range(2, 6)]).mean()
    assert ours == pytest.approx(expected / 2, rel=1e-4)


def test_the_reward_is_the_f1_against_the_first_reference(monkeypatch):
    reward, read = ReaderReward("tiny-random:bert", ReaderSettings(use_history=False), "float32"), []

    def echo(params, turns, questions):
        read.extend(questions)
        return [(question, None, None) for question in questions]

    monkeypatch.setattr(reward.reader, "read", echo)
    said, logged = ["red mill", "mill", "rye", "mill"], {}
    columns = {
        "question": "q",
        "passage": "p",
        "history": [],
        "answers": ["the red mill", "rye"],
        "style": "coqa",
    }
    found = reward(
        said,
        **{k: [x] * 4 for k, x in columns.items()},
        log_extra=logged.__setitem__,
        log_metric=logged.__setitem__,
    )
    assert found == pytest.approx([1, 2 / 3, -0.1, 2 / 3])
    assert (read, logged["answer"]) == (said[:3], said)


def test_the_original_questions_reward_is_subtracted_and_read_once(monkeypatch):
    settings, read, logged = ReaderSettings(use_history=False), [], {}
    reward = ReaderReward("tiny-random:bert", settings, "float32", subtract_original=True)

    def echo(params, turns, questions):
        read.extend(questions)
        return [(question, None, None) for question in questions]

    monkeypatch.setattr(reward.reader, "read", echo)
    columns = {"passage": "p", "history": [], "answers": ["red mill"], "style": "coqa"}
    columns = {name: [x] * 5 for name, x in columns.items()} | {"question": ["mill"] * 3 + ["oats"] * 2}
    said = ["red mill", "rye", "mill", "red", "rye"]
    for _ in range(2):
        found = reward(said, **columns, log_extra=logged.__setitem__, log_metric=logged.__setitem__)
        assert found == pytest.approx([1 - 2 / 3, -0.1 - 2 / 3, 0, 2 / 3 + 0.1, 0])
    assert sorted(read) == ["mill", "oats", "red", "red mill", "rye"]
    assert logged["f1"] == pytest.approx(100 * (1 + 2 / 3 + 2 / 3) / 5) and logged["answer"] == said
