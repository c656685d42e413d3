"""Scores the reader's answers against baselines, and writes prediction files for the official scorers.

A record is a dict of an evaluated turn's columns and its `answer`. An unanswered row's record is None.
"""

import itertools
import json
from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from rlhf_jax.arrays import estimates
from rlhf_jax.data.datasets import Batch
from rlhf_jax.data.layouts import Row
from rlhf_jax.evaluation.evaluate import TEXTS
from rlhf_jax.evaluation.samples import SampleEvaluator
from rlhf_jax.models.architecture import Params
from rlhf_jax.parallel import hosts
from rlhf_jax.rl.method import Evaluator, Metrics
from rlhf_jax.tasks.rewriting import metrics
from rlhf_jax.tasks.rewriting.reader import ReaderReward

RECORDS = "records"
BASELINES = ("original", "start", "reference")
Known = Mapping[tuple, str]  # reference rewrites, keyed by `place(turn)`


def record(turn: Row) -> Row:
    names = ("conversation_id", "turn_id", "style", "source", "question", "answers")
    return {name: turn[name] for name in names}


def place(turn: Row) -> tuple:
    """Returns a key that identifies the same turn in both QuAC and CANARD."""
    number = str(turn["turn_id"])
    if "_q#" in number and (from_zero := number.rpartition("#")[2]).isdecimal():
        number = str(int(from_zero) + 1)
    return turn["conversation_id"], number


def known_rewrites(turns: Iterable[Row]) -> Known:
    return {place(turn): turn["rewrite"] for turn in turns if turn["rewrite"] is not None}


def of_rewriter(samples: SampleEvaluator, reward: ReaderReward, known: Known) -> Evaluator:
    """Extends the sample evaluator with the reader's answers to the policy's and the baselines' rewrites."""

    def measure(frozen: Params, trained: Params, batch: Batch, step: int) -> Metrics:
        measured, turns = samples.evaluator.measure(frozen, trained, batch, step), batch.rows
        start = samples.completions(frozen, {}, batch)  # the starting policy, without trained weights
        asked = {
            "": measured[TEXTS][:, 0],
            "original/": [turn["question"] for turn in turns],
            "start/": start.texts[:: samples.rollouts.group],
            "reference/": [turn["rewrite"] or known.get(place(turn)) for turn in turns],
        }
        records = np.array([record(turn) for turn in turns])
        for name, questions in asked.items():
            present = [i for i, question in enumerate(questions) if question is not None]
            with hosts.local_mesh():
                answers = reward.answers([turns[i] for i in present], [questions[i] for i in present])
            for i, answer in zip(present, answers, strict=True):
                records[i] |= {f"{name}rewrite": questions[i], f"{name}answer": answer}
        return measured | {RECORDS: records}

    sample_files = samples.evaluator.files
    assert sample_files is not None

    def summarize(rows: Metrics) -> estimates.Estimates:
        records = rows[RECORDS]
        summary = samples.evaluator.summarize({name: x for name, x in rows.items() if name != RECORDS})
        summary["unchanged"] = estimates.mean(
            [x["rewrite"].strip() == x["question"].strip() for x in records]
        )
        policy = _by_row(records, "answer")
        for name in BASELINES:
            baseline = _by_row(records, f"{name}/answer")
            summary |= {f"{name}/{x}": estimates.mean(baseline[x]) for x in ("f1", "em")}
            summary[f"{name}/f1_gap"] = estimates.mean(policy["f1"] - baseline["f1"])
        return scores(records) | summary

    return Evaluator(samples.batch_size, measure, summarize, lambda rows: sample_files(rows) | files(rows))


def scores(records: Sequence[Row | None]) -> estimates.Estimates:
    return {name: estimates.mean(x) for name, x in _by_row(records, "answer").items()}


def _by_row(records: Sequence[Row | None], column: str) -> dict[str, np.ndarray]:
    """Returns per-row metrics of the answers in `column`, with NaN for rows that have no answer."""
    answered = {i: x for i, x in enumerate(records) if x and column in x}
    columns = {}
    for name, values in metrics.by_turn([*answered.values()], [x[column] for x in answered.values()]).items():
        columns[name] = np.full(len(records), np.nan)
        columns[name][[*answered]] = values
    return columns


def files(rows: Metrics) -> dict[str, list[str]]:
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
        # The official scorer requires dialogue acts, which our readers do not predict.
        line |= {"yesno": ["x"] * len(turns), "followup": ["m"] * len(turns)}
        contents.setdefault("quac.jsonl", []).append(json.dumps(line) + "\n")
    return contents
