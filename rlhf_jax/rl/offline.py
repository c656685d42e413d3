"""An offline algorithm's step is one update on fresh rows, and its validation one pass over others."""

import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from rlhf_jax.arrays import estimates
from rlhf_jax.arrays.coefficients import Jitted
from rlhf_jax.arrays.estimates import Estimates
from rlhf_jax.arrays.masking import select
from rlhf_jax.data.datasets import Batch
from rlhf_jax.models.architecture import Params
from rlhf_jax.parallel import hosts
from rlhf_jax.rl.algorithm import Setup, Validation
from rlhf_jax.rl.experience import Experience
from rlhf_jax.rl.method import Collected, Evaluator, Method, Metrics, State, Term, with_user_terms
from rlhf_jax.rl.passes import Compile, Passes
from rlhf_jax.rl.roles import Forward, stems

RowScores = Callable[[Batch], tuple[np.ndarray, np.ndarray]]  # `scores` [B, G] and `token_scores` [B, G, R]


def offline(setup: Setup, scores: RowScores | None = None) -> Method:
    algorithm, settings = setup.algorithm, setup.settings
    terms, passes = algorithm.terms(settings), replace(setup.passes, whole_groups=not algorithm.splits_groups)

    def measured(frozen: Params, trained: Params, batch: Experience) -> Experience:
        if algorithm.measure is None:
            return batch
        batch = batch.replace(stems=stems(passes.networks.roles, frozen, batch.sequences))
        return algorithm.measure(passes.forward(frozen, trained, batch), batch, settings)

    @jax.jit
    def prepare(frozen: Params, trained: Params, batch: Experience) -> Experience:
        return passes.map(functools.partial(measured, frozen, trained), batch)

    def collect(frozen: Params, state: State, rows: Batch, key: jax.Array) -> Collected:
        batch = hosts.to_global(_experience(rows, scores))
        if algorithm.measure:
            batch = prepare(frozen, state.trained, batch.replace(sequences=passes.packed(batch.sequences)))
        return Collected(batch, (), {"length": rows.sequences.action_mask.sum(-1)}, [])

    def plan(compile_: Compile, frozen: Params, state: State, rows: Batch) -> Experience:
        zeros = np.zeros(rows.sequences.response.shape, np.float32)
        batch = _experience(rows, scores and (lambda rows: (zeros.sum(-1), zeros)))
        compile_("measure", validator.measure_batch, frozen, state.trained, batch)
        return compile_("measure", prepare, frozen, state.trained, batch) if algorithm.measure else batch

    validation = mean_terms(with_user_terms(terms, setup.config.train.loss_terms, setup.user))
    if algorithm.validation:
        own = algorithm.validation(settings)
        validation = _with_loss_of(own, validation) if setup.config.train.loss_terms else own
    traced = algorithm.traced(settings)
    validator = Validator(passes, validation, measured, scores, traced)
    options: dict[str, Any] = {"whole_groups": passes.whole_groups, "evaluator": validator.evaluator}
    return Method(lambda _: (), collect, plan, passes.forward, terms, coefficients=traced, **options)


@dataclass(frozen=True)
class Validator:
    """Runs a `Validation` on rows of the data."""

    passes: Passes
    validation: Validation
    prepare: Callable[..., Experience] | None = None  # (frozen, trained, batch), before each pass
    scores: RowScores | None = None
    coefficients: tuple[Any, ...] = ()  # as in `Method`

    @property
    def evaluator(self) -> Evaluator:
        return Evaluator(self.passes.batch_size, self._measure_rows, self.validation.summarize)

    @functools.cached_property
    def measure_batch(self) -> Callable[..., Metrics]:
        def measure_batch(frozen: Params, trained: Params, batch: Experience) -> Metrics:
            def one_pass(part: Experience) -> tuple[Experience, Metrics]:
                part = self.prepare(frozen, trained, part) if self.prepare else part
                return part, self.validation.measure(self.passes.forward(frozen, trained, part), part)

            return self.validation.weigh(*self.passes.map(one_pass, batch))

        return Jitted(measure_batch, self.coefficients)

    def _measure_rows(self, frozen: Params, trained: Params, rows: Batch, step: int) -> Metrics:
        batch = hosts.to_global(_experience(rows, self.scores))
        batch = batch.replace(sequences=self.passes.packed(batch.sequences))
        return hosts.to_local(self.measure_batch(frozen, trained, batch))


def mean_terms(terms: Mapping[str, Term]) -> Validation:
    """Each term's weighted mean, in which a batch counts by its number of weighted entries, and the loss."""

    def measure(now: Forward, batch: Experience) -> Metrics:
        return {name: term.evaluate(name, now, batch, term.weights(batch))[0] for name, term in terms.items()}

    def totals(values: jax.Array, weights: jax.Array) -> jax.Array:
        live = weights != 0
        weights = select(live, weights * live.sum() / weights.sum())
        return jnp.stack([select(live, values) * weights, weights], -1).reshape(len(live), -1, 2).sum(1)

    def weigh(batch: Experience, found: Metrics) -> Metrics:
        return {name: totals(found[name], term.weights(batch)) for name, term in terms.items()}

    return Validation(measure, functools.partial(summarize_terms, terms), weigh)


def _with_loss_of(own: Validation, terms: Validation) -> Validation:
    """An algorithm's own metrics, with the loss that the user's terms make."""

    def measure(now: Forward, batch: Experience) -> Metrics:
        return {"own": own.measure(now, batch), "terms": terms.measure(now, batch)}

    def weigh(batch: Experience, found: Metrics) -> Metrics:
        totals = terms.weigh(batch, found["terms"])
        return own.weigh(batch, found["own"]) | {f"loss/{name}": x for name, x in totals.items()}

    def summarize(rows: Metrics) -> Estimates:
        totals = {name.removeprefix("loss/"): x for name, x in rows.items() if name.startswith("loss/")}
        return own.summarize(rows) | terms.summarize(totals)

    return Validation(measure, summarize, weigh)


def summarize_terms(terms: Mapping[str, Term], rows: Metrics) -> Estimates:
    """`rows[name]` is [N, 2]: each row's total of that term, and the count that the total is over."""
    parts = {name: estimates.ratio(*rows[name].T) for name in terms}
    counted = [
        (terms[name].coef, x) for name, x in parts.items() if terms[name].coef and rows[name][:, 1].any()
    ]
    value = sum(coef * x.value for coef, x in counted)
    shares = sum((coef * x.shares for coef, x in counted), np.zeros(len(next(iter(rows.values())))))
    return {"loss": estimates.Estimate(value, shares)} | {f"loss/{name}": x for name, x in parts.items()}


def _experience(rows: Batch, scores: RowScores | None) -> Experience:
    batch = Experience(rows.sequences, rows.columns(rows.sequences.response.shape[1]))
    whole, per_token = scores(rows) if scores else (None, None)
    return batch.replace(scores=whole, token_scores=per_token)
