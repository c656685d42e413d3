"""F1, exact match and HEQ (human equivalence score), as the official CoQA and QuAC scorers compute them.

This module also formats the prediction files that those scorers read. A "record" is a dict of one evaluated
turn's columns and its predicted `answer`, or None for a row that holds no turn.
"""

import itertools
import json
import math
import re
import string
import unicodedata
from collections import Counter
from collections.abc import Mapping, Sequence

import numpy as np
import regex

from rlhf_jax.arrays import estimates
from rlhf_jax.data.layouts import Row
from rlhf_jax.rewards.text import SEGMENT
from rlhf_jax.tasks.rewriting.turns import NO_ANSWER

IN_DOMAIN = {
    "mctest": "children_stories",
    "gutenberg": "literature",
    "race": "mid-high_school",
    "cnn": "news",
    "wikipedia": "wikipedia",
}
OUT_OF_DOMAIN = ("reddit", "science")
MIN_HUMAN_F1 = 0.4  # QuAC's scorer skips turns where the F1 between human answers is below this
RECORDS = "records"  # the key under which an evaluator returns each turn's question and answers
_NO_PUNCTUATION = str.maketrans("", "", string.punctuation)
# Matches a non-Latin letter, or punctuation that English does not use.
_NOT_ENGLISH = regex.compile(r"[[\p{L}--\p{Latin}]«»¿¡„\u3001-\u303f\uff01-\uff65]", regex.V1)


def words(text: str) -> list[str]:
    """Splits a text into lower-case words, without punctuation or English articles.

    In English text, only ASCII punctuation is removed, to match the official CoQA and QuAC scorers.
    """
    text = unicodedata.normalize("NFC", text).lower().translate(_NO_PUNCTUATION)
    if _NOT_ENGLISH.search(text):
        text = regex.sub(r"\p{P}", "", unicodedata.normalize("NFKC", text))
    return SEGMENT.findall(re.sub(r"\b(a|an|the)\b", " ", text))


def f1(answer: str, reference: str) -> float:
    predicted, expected = words(answer), words(reference)
    if not predicted or not expected:
        return float(predicted == expected)
    # Keep the official scorer's order of operations. QuAC tests whether the model's F1 is at least a human's,
    # and a different rounding error could flip a tie.
    shared = (Counter(predicted) & Counter(expected)).total()
    precision, recall = shared / len(predicted), shared / len(expected)
    return 2 * precision * recall / (precision + recall) if shared else 0.0


def _each_left_out(references: Sequence[str]) -> list[list[str]]:
    return [[*references[:i], *references[i + 1 :]] or [*references] for i in range(len(references))]


def _mean(values: Sequence[float]) -> float:
    return sum(values) / len(values)


def human_f1(references: Sequence[str]) -> float:
    pairs = zip(references, _each_left_out(references), strict=True)
    return _mean([max(f1(one, other) for other in others) for one, others in pairs])


def coqa_scores(answer: str, references: Sequence[str]) -> dict[str, float]:
    """Returns the best F1 and exact match, from 0 to 1, averaged over leaving out each reference."""
    subsets = _each_left_out(references)
    return {
        "f1": _mean([max(f1(answer, x) for x in subset) for subset in subsets]),
        "em": _mean([words(answer) in map(words, subset) for subset in subsets]),
    }


def quac_references(references: Sequence[str]) -> list[str]:
    """Returns the QuAC references to score against.

    If at least half of them are "no answer", that is the only reference. Otherwise "no answer" is dropped.
    """
    spans = [text for text in references if text != NO_ANSWER["quac"]]
    return spans if 2 * len(spans) > len(references) else [NO_ANSWER["quac"]]


def quac_scores(answer: str, references: Sequence[str]) -> dict[str, float]:
    """Like `coqa_scores`, but the exact match is against the reference with the best F1."""
    references = quac_references(references)
    if references == [NO_ANSWER["quac"]]:
        return dict.fromkeys(["f1", "em"], float(answer == NO_ANSWER["quac"]))
    best = [max(subset, key=lambda x: f1(answer, x)) for subset in _each_left_out(references)]
    exact = [words(answer) == words(x) for x in best]
    return {"f1": _mean([f1(answer, x) for x in best]), "em": _mean(exact)}


def _coqa(turn: Row, answer: str) -> dict[str, float]:
    scores, source = coqa_scores(answer, turn["answers"]), turn["source"]
    groups = [source, "out_domain"] if source in OUT_OF_DOMAIN else []
    groups += [IN_DOMAIN[source], "in_domain"] if source in IN_DOMAIN else []
    return scores | {f"{name}/{group}": x for group in groups for name, x in scores.items()}


def _quac(turn: Row, answer: str) -> dict[str, float]:
    references, scores = quac_references(turn["answers"]), quac_scores(answer, turn["answers"])
    human, extra = human_f1(references), {"unfiltered_f1": scores["f1"]}
    if human < MIN_HUMAN_F1:
        return extra
    if references == [NO_ANSWER["quac"]]:
        extra["unanswerable_accuracy"] = scores["f1"]
    return extra | scores | {"human_f1": human, "heq_q": float(scores["f1"] >= human)}


def score_records(records: Sequence[Row | None], column: str = "answer") -> dict[str, np.ndarray]:
    """Scores the answer in each record's `column`, and returns each metric per record, in percent.

    A value is NaN where there is no such answer, or where the metric excludes the turn.
    """
    rows: list[dict[str, float]] = [{} for _ in records]
    first_rows: dict[str, dict[str, float]] = {}
    for turn, row in zip(records, rows, strict=True):
        if not turn or column not in turn:
            continue
        row |= {"coqa": _coqa, "quac": _quac}[turn["style"]](turn, turn[column])
        if "f1" in row:
            row["em_plus_f1"] = row["em"] + row["f1"]
        # QuAC's HEQ-D metric has one value per conversation. Store it at the conversation's first turn.
        if turn["style"] == "quac":
            first = first_rows.setdefault(turn["conversation_id"], row)
            first["heq_d"] = min(first.get("heq_d", 1.0), row.get("heq_q", 1.0))
    names = sorted({"f1", "em", "em_plus_f1"}.union(*rows), key=lambda name: ("/" in name, name))
    return {name: 100 * np.array([row.get(name, math.nan) for row in rows]) for name in names}


def record(turn: Row) -> Row:
    names = ("conversation_id", "turn_id", "style", "source", "question", "answers")
    return {name: turn[name] for name in names}


def summarize(records: Sequence[Row | None]) -> estimates.Estimates:
    return {name: estimates.mean(x) for name, x in score_records(records).items()}


def prediction_files(rows: Mapping[str, np.ndarray]) -> dict[str, list[str]]:
    """Returns the lines of each prediction file, keyed by file name."""
    records = [x for x in rows[RECORDS] if x]
    contents = {"turns.jsonl": [json.dumps(x) + "\n" for x in records]}
    if coqa := [x for x in records if x["style"] == "coqa"]:
        items = [{"id": x["conversation_id"], "turn_id": x["turn_id"], "answer": x["answer"]} for x in coqa]
        contents["coqa.json"] = [json.dumps(items, indent=1), "\n"]
    quac = (x for x in records if x["style"] == "quac")
    for _, group in itertools.groupby(quac, key=lambda x: x["conversation_id"]):
        turns = list(group)
        line = {"qid": [x["turn_id"] for x in turns], "best_span_str": [x["answer"] for x in turns]}
        # The official QuAC scorer requires `yesno` and `followup` labels, which our QA models do not predict.
        # Fill them with constants.
        line |= {"yesno": ["x"] * len(turns), "followup": ["m"] * len(turns)}
        contents.setdefault("quac.jsonl", []).append(json.dumps(line) + "\n")
    return contents
