"""Trains the CoQA or the QuAC reader, as one more method of the loop. An example is one window."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from rlhf_jax.arrays import estimates
from rlhf_jax.arrays.masking import select
from rlhf_jax.arrays.sequences import Sequences, pad
from rlhf_jax.data.datasets import Batch
from rlhf_jax.data.encoding import Encoder, Example
from rlhf_jax.data.layouts import Row
from rlhf_jax.errors import UserError
from rlhf_jax.models.architecture import Head, Params
from rlhf_jax.parallel import hosts
from rlhf_jax.rl.algorithm import Algorithm, Setup
from rlhf_jax.rl.experience import Experience
from rlhf_jax.rl.method import (
    Collected,
    Evaluator,
    Method,
    Metrics,
    State,
    Term,
    response_mean,
    with_user_terms,
)
from rlhf_jax.rl.networks import ModelSettings, Networks, Say
from rlhf_jax.rl.offline import summarize_terms
from rlhf_jax.rl.passes import Compile
from rlhf_jax.rl.roles import params_of
from rlhf_jax.settings import setting
from rlhf_jax.tasks.rewriting import metrics
from rlhf_jax.tasks.rewriting import reader as qa
from rlhf_jax.tasks.rewriting.reader import (
    KINDS,
    SIDE,
    Reader,
    ReaderSettings,
    Window,
    Windows,
    load_reader,
    open_reader,
)
from rlhf_jax.tasks.rewriting.turns import subject, with_passages

RATIONALE_COEF = 5.0


@dataclass(frozen=True)
class ReaderTrainingSettings(ReaderSettings):
    heads: str = setting("span", KINDS, shapes_weights=True)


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


def experience(windows: Sequence[Window], targets: np.ndarray, width: int) -> Experience:
    """A window is the one response to an empty prompt, with the passage's tokens as its actions."""
    tokens, mask = pad([window.ids for window in windows], width)
    types, _ = pad([window.types for window in windows], width)
    passage, _ = pad([[0] * window.at + [1] * len(window.offsets) for window in windows], width)
    rows: list[Any] = [x[:, None] for x in (tokens, mask, passage > 0, types)]
    nothing: Any = np.zeros((len(windows), 1), np.int32)
    sequences = Sequences(nothing, nothing > 0, *rows[:3], response_types=rows[3])  # type: ignore[misc]
    columns: Any = dict(zip(qa.LABEL_NAMES, targets.T[..., None], strict=True))
    return Experience(sequences, columns)


def terms(settings: ReaderTrainingSettings) -> dict[str, Term]:
    """CoQA: (start + end) / 2 + 5 rationale. QuAC: (start + end + unanswerable) / 3. `now` is `Logits`."""

    def boundary(name: str) -> Callable[[Any, Experience], jax.Array]:
        def cross_entropy(now: qa.Logits, batch: Experience) -> jax.Array:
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


def build(setup: Setup) -> Method:
    if jax.process_count() > 1:
        raise UserError(f"A reader trains on one host only. To run alone, {hosts.HOW_TO_RUN_ALONE}.")
    roles, kind = setup.networks.roles, setup.settings.heads
    chosen = with_user_terms(terms(setup.settings), setup.config.train.loss_terms, setup.user)  # to validate
    reader = Reader(setup.networks.source, setup.networks.model, setup.settings)

    def forward(frozen: Params, trained: Params, batch: Experience) -> Any:
        s = batch.sequences
        tokens, mask, types = (x[:, 0] for x in (s.response, s.response_mask, s.response_types))  # type: ignore[index]
        params = params_of(roles, "reader", frozen, trained)
        return qa.forward(reader.model, params, tokens, mask, types, s.budget.response)

    def collect(frozen: Params, state: State, rows: Batch, key: jax.Array) -> Collected:
        windows = [reader.windows(row, row["question"])[row["window"]] for row in rows.rows]
        targets = [qa.labels(row, [window], kind) for row, window in zip(rows.rows, windows, strict=True)]
        batch = experience(windows, np.concatenate(targets), rows.sequences.prompt.shape[1])
        return Collected(batch, (), {}, [])

    def plan(compile_: Compile, frozen: Params, state: State, rows: Batch) -> Experience:
        count, width = rows.sequences.prompt.shape
        ids, nothing = np.zeros((count, 1, width), np.int32), np.zeros((count, 1), np.int32)
        sequences = Sequences(nothing, nothing > 0, ids, ids > 0, ids > 0, response_types=ids)  # type: ignore[arg-type]
        return Experience(sequences, dict.fromkeys(qa.LABEL_NAMES, nothing))  # type: ignore[arg-type]

    @jax.jit
    def sums(now: Any, batch: Experience) -> dict[str, tuple[jax.Array, jax.Array]]:
        """Each term's total over a window, and the count that it is a mean over."""
        live = {name: term.weights(batch) > 0 for name, term in chosen.items()}
        values = {name: chosen[name].evaluate(name, now, batch, x)[0] for name, x in live.items()}
        return {name: (select(x, values[name]).sum(), x.sum()) for name, x in live.items()}

    def measure(frozen: Params, trained: Params, rows: Batch, step: int) -> Metrics:
        """A question is answered from all its windows at once, in the row of the first."""
        firsts = {i: row for i, row in enumerate(rows.rows) if row["window"] == 0}
        turns = list(firsts.values())
        read = reader.read(params_of(roles, "reader", frozen, trained), turns, [x["question"] for x in turns])
        found = {name: np.zeros((len(rows.rows), 2)) for name in chosen}
        records = np.full(len(rows.rows), None)
        for (i, turn), (answer, windows, logits) in zip(firsts.items(), read, strict=True):
            records[i] = metrics.record(turn) | {"answer": answer}
            for window, own, target in zip(windows, logits, qa.labels(turn, windows, kind), strict=True):
                batch = experience([window], target[None], len(own.start))
                for name, pair in jax.device_get(sums(jax.tree.map(lambda x: x[None], own), batch)).items():
                    found[name][i] += pair
        return found | {metrics.RECORDS: records}

    def summarize(rows: Metrics) -> estimates.Estimates:
        return summarize_terms(chosen, rows) | metrics.summarize(rows[metrics.RECORDS])

    evaluator = Evaluator(setup.passes.batch_size, measure, summarize, metrics.prediction_files)
    return Method(lambda _: (), collect, plan, forward, terms(setup.settings), evaluator=evaluator)


@dataclass(frozen=True)
class ReaderNetworks(Networks):
    """An encoder in the role `reader`. It continues from the heads in its checkpoint; others are new."""

    kind: str

    @classmethod
    def of(cls, model: ModelSettings, settings: ReaderTrainingSettings) -> Networks:
        name, kind = model.name, settings.heads
        source = open_reader(name, with_span_head=False)
        if (stored := qa.kind_of(source.side(SIDE))) not in ("span", kind):
            raise UserError(f"{name} has the heads {stored!r}. Set reader.heads to that.")
        classes = source.config.get("architectures") or []
        use: Any = "qa" if kind != "coqa" and any("ForQuestionAnswering" in x for x in classes) else "trunk"
        source = dataclasses.replace(source, use=use, added_tokens=model.added_tokens)
        return cls({"reader": model.role(source)}, {"base": source}, model, False, kind)

    def has_stored_heads(self, bases: Params) -> bool:
        return True

    def bases(self) -> Params:
        return {"base": load_reader(self.source, self.loaded_shapes()["base"])}

    def initial(self, bases: Params, key: jax.Array) -> Params:
        new_head = functools.partial(qa.init_head, self.kind, self.model.arch.width)
        return self.initial_with_head("reader", bases, key, new_head)

    def export(self, frozen: Params, trained: Params, folder: Path, say: Say, dtype: Any) -> None:
        """As a question-answering model if it has the usual span head, and else as a bare trunk."""
        source, params = self.source, params_of(self.roles, "reader", frozen, trained)
        ours = dict(params.pop("head"))
        if "score" in ours:
            source, params["head"] = dataclasses.replace(source, use="qa"), {"score": ours.pop("score")}
        arch = dataclasses.replace(source.arch, head=Head(2) if "head" in params else None)
        self.write(source, params | {SIDE: ours}, folder, say, arch=arch, dtype=dtype)


def preview(measured: Metrics, rows: Batch) -> tuple:
    answers = [[x["question"], x["answer"], x["answers"][0]] for x in measured[metrics.RECORDS] if x]
    return "The answers so far", ["question", "answer", "reference"], answers


READER = Algorithm(
    "reader",
    terms,
    ReaderTrainingSettings,
    build=build,
    networks=ReaderNetworks.of,
    encoder=lambda plain, settings: WindowEncoder(**vars(plain), settings=settings),
    preview=preview,
    generates=False,
    defaults={"optimizer.learning_rate": 3e-5},
    ignores=("rewriting.", "data.max_prompt_length", "model.type_markers"),
)
