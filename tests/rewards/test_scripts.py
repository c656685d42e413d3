"""Text metrics count words in any script, and agree with their originals on ASCII."""

import random
import string
import unicodedata

import pytest
from rouge_score import rouge_scorer, tokenizers

from rlhf_jax.rewards.text import ROUGE_KINDS, Rouge
from rlhf_jax.tasks import gsm8k, tldr
from rlhf_jax.tasks.rewriting import metrics
from rlhf_jax.tasks.rewriting.reader import best_span

# Each pair has four words on either side, of which the first three are the same.
PAIRS = [
    ("Река течёт на юг.", "«река течёт на север»"),
    ("河水向南。", "河水向北"),
    ("かわのみ", "かわのそ"),
    ("ที่นี่ดีสิ", "ที่นี่ดีซิ"),
    ("नदी बहती है की", "नदी बहती है का।"),
    ("강물이 남쪽으로 빨리 흐른다", "강물이 남쪽으로 빨리 간다"),
    ("Der Fluß ist schön", "der Fluß ist schon"),
    (unicodedata.normalize("NFD", "été déjà passé là"), "Été déjà passé ici"),
]


@pytest.mark.parametrize(("text", "reference"), PAIRS)
def test_overlap_in_any_script(text, reference):
    for kind, expected in zip(ROUGE_KINDS, (3 / 4, 2 / 3, 3 / 4), strict=True):
        assert Rouge(kind)([text] * 3, completion=[reference, text, "дождь"]) == pytest.approx(
            [expected, 1, 0]
        )
    assert tldr.copied([text], [reference]) == [1 / 2]
    assert metrics.coqa_scores(text, [reference]) == {"f1": 3 / 4, "em": 0}


def test_rouge_of_ascii_is_that_of_rouge_score():
    rng, pieces = random.Random(0), [*string.printable, *["Running", "runs", "ponies", "pony", " "] * 12]
    original = rouge_scorer.RougeScorer(ROUGE_KINDS, tokenizer=tokenizers.DefaultTokenizer(use_stemmer=True))
    for _ in range(100):
        text, reference = ("".join(rng.choices(pieces, k=60)) for _ in range(2))
        for kind, score in original.score(reference, text).items():
            assert Rouge(kind)([text], completion=[reference]) == [score.fmeasure]


def test_answers_are_found_in_text_without_spaces():
    assert best_span("这条河向南流。", "向南") == [3, 5]
    replies = ["答案是-5。", "The answer is \N{MINUS SIGN}5.", "x-5"]
    assert gsm8k.correct(replies, ["-5"] * 3) == [1, 1, 0]
