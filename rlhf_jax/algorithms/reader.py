"""Trains an extractive question-answering model for CoQA or QuAC. Each example is a window of a passage."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from rlhf_jax.extend import (
    Algorithm,
    Batch,
    CriticSettings,
    Destination,
    Encoder,
    Estimates,
    Evaluator,
    Example,
    Experience,
    Head,
    Metrics,
    ModelSettings,
    Networks,
    Params,
    Roles,
    Row,
    Sequences,
    Term,
    Trainer,
    UserError,
    hosts,
    pad,
    response_mean,
    select,
    summarize_terms,
    term_values,
    widened,
)
from rlhf_jax.settings import setting
from rlhf_jax.tasks.rewriting import metrics
from rlhf_jax.tasks.rewriting import reader as qa
from rlhf_jax.tasks.rewriting.reader import Logits, ReaderSettings, Window, Windows
from rlhf_jax.tasks.rewriting.turns import subject, with_passages

RATIONALE_COEF = 5.0


@dataclass(frozen=True)
class ReaderTrainingSettings(ReaderSettings):
    heads: str = setting("span", qa.KINDS, shapes_weights=True)


@dataclass(frozen=True)
class WindowEncoder(Encoder):
    settings: ReaderSettings = field(default_factory=ReaderSettings)

    @property
    def longest(self) -> tuple[int, int]:
        return self.settings.window, 0

    def describe(self, index: np.ndarray, read: int) -> str:
        return f"{len(index):,} windows of up to {self.settings.window} tokens"

    @functools.cached_property
    def windows(self) -> Windows:
        return Windows(self.model, self.settings)

    def __call__(self, row: Row, where: str) -> list[Example]:
        examples = []
        for turn in with_passages(row):
            for number, window in enumerate(self.windows(turn, turn["question"])):
                shown = turn | {"prompt": turn["question"], "window": number}
                examples.append(Example(shown, where, window.ids, [], [], 0, 0, subject(turn)))
        return examples


def windows_as_batch(windows: Sequence[Window], targets: np.ndarray, width: int) -> Experience:
    """Packs passage windows into an `Experience`, so that the ordinary training step can run on them.

    Each window is the only response to an empty prompt. The action mask marks the passage's tokens.
    """
    tokens, mask = pad([window.ids for window in windows], width)
    types, _ = pad([window.types for window in windows], width)
    passage, _ = pad([[0] * window.at + [1] * len(window.offsets) for window in windows], width)
    rows: list[Any] = [x[:, None] for x in (tokens, mask, passage > 0, types)]
    nothing: Any = np.zeros((len(windows), 1), np.int32)
    sequences = Sequences(nothing, nothing > 0, *rows[:3], response_types=rows[3])  # type: ignore[misc]
    columns: Any = dict(zip(qa.LABEL_NAMES, targets.T[..., None], strict=True))
    return Experience(sequences, columns)


def terms(settings: ReaderTrainingSettings) -> dict[str, Term]:
    """Returns the question-answering loss terms. Each term is a function of the model's `Logits`.

    The loss is (start + end) / 2 + 5 * rationale for CoQA, and (start + end + unanswerable) / 3 for QuAC.
    """

    def boundary(name: str) -> Callable[[Logits, Experience], jax.Array]:
        def cross_entropy(now: Logits, batch: Experience) -> jax.Array:
            logits, target, word = getattr(now, name), batch.columns[name][:, 0], batch.columns["word"][:, 0]
            if now.words is not None:
                logits = jnp.concatenate([now.words, logits], -1)
                target = jnp.where(word < 0, target + len(qa.WORDS), word)
            return optax.softmax_cross_entropy_with_integer_labels(logits, target)[:, None]

        return cross_entropy

    def rationale(now: Any, batch: Experience) -> jax.Array:
        start, stop = (batch.columns[f"rationale_{end}"][..., None] for end in ("start", "stop"))
        places = jnp.arange(batch.mask.shape[-1])
        return optax.sigmoid_binary_cross_entropy(now.rationale[:, None], (start <= places) & (places < stop))

    def unanswerable(now: Any, batch: Experience) -> jax.Array:
        return optax.sigmoid_binary_cross_entropy(now.unanswerable[:, None], batch.columns["word"] >= 0)

    share = 1 / 3 if settings.heads == "quac" else 1 / 2
    more = {
        "coqa": {"rationale": Term(rationale, RATIONALE_COEF)},
        "quac": {"unanswerable": Term(unanswerable, share, response_mean)},
    }
    span = {name: Term(boundary(name), share, response_mean) for name in ("start", "end")}
    return span | more.get(settings.heads, {})


def forward(roles: Roles, frozen: Params, trained: Params, batch: Experience, *_: object) -> Logits:
    s: Any = batch.sequences.narrowed()
    model: Any = roles["reader"].model
    params, inputs = roles.params("reader", frozen, trained), (s.response, s.response_mask, s.response_types)
    hidden = model.encode(params, *(x[:, 0] for x in inputs), s.capacity.response).astype(jnp.float32)
    mask = batch.sequences.response_mask[:, 0]
    return qa.apply_head(params["head"], widened(hidden[:, None], mask.shape[1])[:, 0], mask)


def experience(trainer: Trainer) -> Callable[[Batch], Experience]:
    all_windows = Windows(trainer.data.encoder.model, trainer.settings)

    def of_rows(rows: Batch) -> Experience:
        # Start with an empty passage for every row, since the memory estimate passes rows without any data.
        windows = [Window([], [], 0, 0, np.zeros((0, 2)))] * len(rows.rows)
        targets = np.zeros((len(windows), len(qa.LABEL_NAMES)), np.int32)
        for i, row in enumerate(filter(None, rows.rows)):
            windows[i] = all_windows(row, row["question"])[row["window"]]
            targets[i] = qa.labels(row, [windows[i]], trainer.settings.heads)[0]
        return windows_as_batch(windows, targets, rows.sequences.prompt.shape[1])

    return of_rows


def evaluator(trainer: Trainer) -> Evaluator:
    """Returns an evaluator that answers each question from all the windows of its passage together.

    Each window is one data row. A question's results are reported in the row of its first window.
    """
    model: Any = trainer.roles["reader"].model
    reader = qa.Reader(trainer.data.encoder.model, model, trainer.settings)

    @jax.jit
    def term_totals(logits: Any, window: Experience) -> dict[str, jax.Array]:
        """Returns, for each loss term, its sum over one passage window and the number of values summed."""
        totals = {}
        for name, term in trainer.terms.items():
            live = term.weights(window) > 0
            values = term_values(name, term, jax.tree.map(lambda x: x[None], logits), window)
            totals[f"loss/{name}"] = jnp.stack([select(live, values).sum(), live.sum()])
        return totals

    def measure(frozen: Params, trained: Params, rows: Batch, step: int) -> Metrics:
        turns = {i: row for i, row in enumerate(rows.rows) if row["window"] == 0}
        params = trainer.roles.params("reader", frozen, trained)
        questions = [turn["question"] for turn in turns.values()]
        readings = reader.read(params, [*turns.values()], questions)
        totals = {f"loss/{name}": np.zeros((len(rows.rows), 2)) for name in trainer.terms}
        records = np.full(len(rows.rows), None)
        for (i, turn), (answer, windows, all_logits) in zip(turns.items(), readings, strict=True):
            records[i] = metrics.record(turn) | {"answer": answer}
            targets = qa.labels(turn, windows, trainer.settings.heads)
            for window, logits, target in zip(windows, all_logits, targets, strict=True):
                batch = windows_as_batch([window], target[None], len(logits.start))
                for name, total in jax.device_get(term_totals(logits, batch)).items():
                    totals[name][i] += total
        return totals | {metrics.RECORDS: records}

    def summarize(rows: Metrics) -> Estimates:
        return summarize_terms(trainer.terms, rows) | metrics.summarize(rows[metrics.RECORDS])

    def preview(measured: Metrics, rows: Batch) -> tuple[str, list[str], list[list[str]]]:
        answers = [[x["question"], x["answer"], x["answers"][0]] for x in measured[metrics.RECORDS] if x]
        return "The answers so far", ["question", "answer", "reference"], answers

    return Evaluator(trainer.sizes.batch, measure, summarize, metrics.prediction_files, preview)


def networks(
    model: ModelSettings, critic: CriticSettings | None, settings: ReaderTrainingSettings
) -> Networks:
    """Builds the question-answering encoder. Heads that its checkpoint lacks are newly initialised."""
    model.require_checkpoint("A reader")
    if jax.process_count() > 1:
        raise UserError(f"A reader trains on one host only. To run alone, {hosts.HOW_TO_RUN_ALONE}.")
    source, kind = qa.open_reader(model.name, with_span_head=False), settings.heads
    if (stored := qa.kind_of(source.side(qa.SIDE))) not in ("span", kind):
        raise UserError(f"{model.name} has the heads {stored!r}. Set reader.heads to that.")
    has_span_head = any("ForQuestionAnswering" in name for name in source.config.get("architectures") or [])
    keeps_span_head = has_span_head and kind != "coqa"
    source = qa.ReaderCheckpoint(model.name, "qa" if keeps_span_head else "trunk", model.added_tokens)
    make_head = functools.partial(qa.init_head, kind, source.arch.width)
    role = dataclasses.replace(model.role(source), new_head=make_head)
    roles = Roles({"reader": role}, forward)
    return Networks(roles, {"base": source}, model, keeps_head=True, export=export)


def export(networks: Networks, frozen: Params, trained: Params, to: Destination) -> None:
    """Exports a Transformers question-answering model, or a bare encoder if the head is non-standard."""
    source, params = networks.source, networks.roles.params("reader", frozen, trained)
    heads = dict(params.pop("head"))
    if "score" in heads:
        source = dataclasses.replace(source, use="qa")
        params["head"] = {"score": heads.pop("score")}
    arch = dataclasses.replace(source.arch, head=Head(2) if "head" in params else None)
    networks.write(source, params | {qa.SIDE: heads}, to, arch=arch)


READER = Algorithm(
    "reader",
    terms,
    ReaderTrainingSettings,
    generates=False,
    networks=networks,
    encoder=lambda plain, settings: WindowEncoder(**vars(plain), settings=settings),
    experience=experience,
    evaluator=evaluator,
    defaults={"optimizer.learning_rate": 3e-5},
    ignores=("rewriting.", "data.max_prompt_length", "model.type_markers"),
)
