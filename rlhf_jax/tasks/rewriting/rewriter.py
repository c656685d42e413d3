"""The question rewriting task: the policy's prompts, the reward from a frozen QA model, and evaluation.

A prompt is the last few utterances, each preceded by its speaker's token, and then `<bos>`.
"""

import bisect
import hashlib
import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
from jax.typing import DTypeLike

from rlhf_jax.arrays import estimates
from rlhf_jax.arrays.batch import Batch, Metrics
from rlhf_jax.core.algorithm import Evaluator
from rlhf_jax.data.datasets import Datasets
from rlhf_jax.data.encoding import Encoder, Example
from rlhf_jax.data.layouts import Row
from rlhf_jax.errors import UserError
from rlhf_jax.evaluation.evaluate import TEXTS
from rlhf_jax.evaluation.samples import SampleEvaluator
from rlhf_jax.models.architecture import Params
from rlhf_jax.parallel import hosts
from rlhf_jax.rewards.batching import TextBatcher
from rlhf_jax.rewards.neural import ModelReward
from rlhf_jax.rewards.scoring import Reward
from rlhf_jax.settings import POSITIVE, declared, setting
from rlhf_jax.tasks.rewriting import metrics
from rlhf_jax.tasks.rewriting.metrics import RECORDS
from rlhf_jax.tasks.rewriting.reader import SIDE, Reader, ReaderSettings, open_reader, query_of
from rlhf_jax.tasks.rewriting.turns import subject, turns, with_passages
from rlhf_jax.tasks.task import Task

ASKER, ANSWERER, START = TOKENS = ("<speaker1>", "<speaker2>", "<bos>")
TYPE_MARKERS = (f"{ASKER}=0", f"{ANSWERER}=1", f"{START}=1")
WRONG = -0.1  # the reward for an F1 of 0
MAX_CACHED_ANSWERS = 2**18
# The questions that the policy's rewrite is compared with: the original question, the untrained policy's
# rewrite ("start"), and a human's rewrite ("reference").
BASELINES = ("original", "start", "reference")

log = logging.getLogger("rlhf_jax")


@dataclass(frozen=True)
class RewritingSettings:
    history_length: int = setting(3, POSITIVE)
    references: str | None = None
    subtract_original: bool = False


@dataclass(frozen=True)
class TaskSettings:
    rewriting: RewritingSettings = RewritingSettings()
    reader: ReaderSettings = ReaderSettings()  # noqa: RUF009


def prompt_of(utterances: Sequence[str]) -> str:
    """Joins utterances into a prompt, each preceded by its speaker's token.

    The two speakers alternate, and the last utterance is the asker's.
    """
    count = len(utterances)
    return "".join((ANSWERER, ASKER)[(count - i) % 2] + text for i, text in enumerate(utterances)) + START


def prepare(turn: Row, count_tokens: Callable[[str], int], limit: int) -> tuple[Row, bool]:
    """Builds a turn's prompt. If the prompt is too long, drops its oldest words, so the question stays."""
    utterances = turn["utterances"]
    starts = [(0, 0)]  # where each word starts: (utterance index, character index)
    for i, text in enumerate(utterances):
        starts += [(i, at) for at in range(len(text)) if (text[at - 1] == " " if at else i > 0)]

    def from_word(start: tuple[int, int]) -> str:
        return prompt_of([utterances[start[0]][start[1] :], *utterances[start[0] + 1 :]])

    def fits(start: tuple[int, int]) -> bool:
        return count_tokens(from_word(start)) <= limit

    dropped = 0 if fits(starts[0]) else bisect.bisect_left(starts, True, hi=len(starts) - 1, key=fits)
    return turn | {"prompt": from_word(starts[dropped]), "completion": turn["rewrite"]}, dropped > 0


@dataclass(frozen=True)
class RewriterEncoder(Encoder):
    """Encodes each turn of a conversation as a separate example."""

    history_length: int = 3  # how many of the latest utterances the prompt holds, counting the question
    needs_passage: bool = False

    def __call__(self, row: Row, where: str) -> list[Example]:
        examples = []
        for turn in with_passages(row) if self.needs_passage else turns(row):
            if self.kind == "demonstrations" and turn["rewrite"] is None:
                raise UserError(f"turn {turn['turn_id']} has no `rewrite` to train on. Try CANARD or QReCC.")
            utterances = [*turn["heading"], *turn["history"], turn["question"]]
            encoded = super().__call__(turn | {"utterances": utterances[-self.history_length :]}, where)
            examples += [example._replace(subject=subject(turn)) for example in encoded]
        return examples


def _encoder(plain: Encoder, rewards: Sequence, settings: TaskSettings) -> Encoder:
    if any(len(plain.model.tokenizer.encode(x, add_special_tokens=False)) > 1 for x in TOKENS):
        raise UserError(
            f"{plain.model.name} lacks the rewriter's tokens. Name an export of sft_rewrite.py, or "
            f"set model.added_tokens to {TOKENS}."
        )
    length = settings.rewriting.history_length
    return RewriterEncoder(**vars(plain), history_length=length, needs_passage="reader" in rewards)


class ReaderReward(ModelReward):
    """Rewards a rewritten question with the F1 of the QA model's answer against the first reference answer.

    With `subtract_original`, the reward that the original question would get is subtracted.
    """

    def __init__(
        self, name: str, settings: ReaderSettings, dtype: DTypeLike, subtract_original: bool = False
    ) -> None:
        super().__init__(open_reader(name, with_span_head=True), dtype, settings.batch_size)
        self.reader = Reader(self.source, self.model, settings)
        self.subtract_original = subtract_original
        self._cache: dict[bytes, str] = {}
        if self.source.side(SIDE) and not settings.abstain:
            log.warning(f"{name} has learnt when to give no answer, but reader.abstain is false.")

    def widths(self) -> tuple[int, int]:
        return 0, self.reader.settings.window

    def _new_batcher(self) -> TextBatcher:
        return self.reader.batcher

    def context(self, row: Row) -> str:
        # No context needs a length check: the passage is split into windows, and the history is truncated.
        return ""

    def length_problem(self, row: Row, response_length: int) -> str | None:
        if response_length <= (limit := self.reader.windows.longest_question):
            return None
        return f"The reader reads {limit} tokens of a question. Lower generation.max_new_tokens."

    def answers(self, turns: Sequence[Row], questions: Sequence[str]) -> list[str]:
        """Returns the QA model's answers. They are cached, as the model is frozen and questions recur."""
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
        # Answers are cached, so the QA model runs only once on each original question.
        originals = _f1(self.answers(turns, question), answers)
        return [(score or WRONG) - (x or WRONG) for score, x in zip(scores, originals, strict=True)]

    def _key(self, turn: Row, question: str) -> bytes:
        query = query_of(turn, question, self.reader.settings.use_history)
        return hashlib.sha256(repr([turn["style"], turn["passage"], query]).encode()).digest()


def _f1(predictions: Sequence[str], answers: Sequence[list[str]]) -> list[float]:
    pairs = zip(predictions, answers, strict=True)
    return [metrics.f1(prediction, references[0]) for prediction, references in pairs]


def _reward(settings: TaskSettings, dtype: DTypeLike) -> ReaderReward:
    assert settings.reader.name is not None
    return ReaderReward(settings.reader.name, settings.reader, dtype, settings.rewriting.subtract_original)


def _evaluator(
    samples: SampleEvaluator, rewards: Sequence[Reward], data: Datasets, settings: TaskSettings
) -> Evaluator:
    """Returns an evaluator that also scores the QA model's answers to each version of a question.

    The versions are the policy's rewrite and those in `BASELINES`.
    """
    reader = next((reward.fn for reward in rewards if isinstance(reward.fn, ReaderReward)), None)
    sampled = samples.evaluator
    if reader is None:
        return sampled
    if samples.responses > 1:
        raise UserError("The scorers take one answer per turn. Set evaluation.responses_per_prompt to 1.")
    source = settings.rewriting.references
    references = _reference_rewrites(data, source) if source else {}

    def measure(frozen: Params, trained: Params, batch: Batch, step: int) -> Metrics:
        measured, rows = sampled.measure(frozen, trained, batch, step), batch.rows
        # Sample from the initial policy: with `{}` as the trained weights, only the frozen ones are used.
        start = samples.completions(frozen, {}, batch)
        asked = {
            "": measured[TEXTS][:, 0],
            "original/": [turn["question"] for turn in rows],
            "start/": start.texts[:: len(start.texts) // len(rows)],
            "reference/": [turn["rewrite"] or references.get(turn_key(turn)) for turn in rows],
        }
        records = np.array([metrics.record(turn) for turn in rows])
        for prefix, questions in asked.items():
            present = [i for i, question in enumerate(questions) if question is not None]
            with hosts.local_mesh():
                answers = reader.answers([rows[i] for i in present], [questions[i] for i in present])
            for i, answer in zip(present, answers, strict=True):
                records[i] |= {f"{prefix}rewrite": questions[i], f"{prefix}answer": answer}
        return measured | {RECORDS: records}

    def summarize(rows: Metrics) -> estimates.Estimates:
        records = rows[RECORDS]
        summary = sampled.summarize({name: x for name, x in rows.items() if name != RECORDS})
        unchanged = [x["rewrite"].strip() == x["question"].strip() for x in records]
        summary["unchanged"] = estimates.mean(unchanged)
        policy = metrics.score_records(records)
        for name in BASELINES:
            baseline = metrics.score_records(records, f"{name}/answer")
            summary |= {f"{name}/{x}": estimates.mean(baseline[x]) for x in ("f1", "em")}
            summary[f"{name}/f1_gap"] = estimates.mean(policy["f1"] - baseline["f1"])
        return metrics.summarize(records) | summary

    def files(rows: Metrics) -> dict[str, list[str]]:
        assert sampled.files is not None
        return sampled.files(rows) | metrics.prediction_files(rows)

    return Evaluator(samples.batch_size, measure, summarize, files)


def _reference_rewrites(data: Datasets, source: str) -> dict[tuple, str]:
    """Reads human rewrites from a second data set, keyed by `turn_key`."""
    rewrites: dict[tuple, str] = {}
    for row, where in data.open(source, "rewriting.references").records():
        try:
            rewrites |= {turn_key(x): x["rewrite"] for x in turns(row) if x["rewrite"] is not None}
        except UserError as error:
            raise UserError(f"{where}: {error}") from None
    held_out = (examples[i].row for examples in data.held_out.values() for i in range(len(examples)))
    if not any(turn_key(turn) in rewrites for turn in held_out):
        raise UserError("rewriting.references has no rewrite of a validation or test turn, by their ids.")
    return rewrites


def turn_key(turn: Row) -> tuple:
    """Returns a key that identifies the same turn in both QuAC and CANARD."""
    number = str(turn["turn_id"])
    if "_q#" in number and (from_zero := number.rpartition("#")[2]).isdecimal():
        number = str(int(from_zero) + 1)
    return turn["conversation_id"], number


TASK = Task(
    prepare,
    reads_plain_text=False,
    settings=TaskSettings,
    encoder=_encoder,
    rewards={"reader": _reward},
    evaluator=_evaluator,
    reads=lambda rewards: tuple(f"reader.{name}" for name in declared(ReaderSettings) if "reader" in rewards),
)
