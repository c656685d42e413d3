"""A `Method` is an algorithm bound to a run: a way to collect a batch, and loss terms."""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import struct

from rlhf_jax.arrays.coefficients import UserValues, nonzero
from rlhf_jax.arrays.estimates import Estimates
from rlhf_jax.errors import UserError
from rlhf_jax.hooks import function, guarded, name_of, resolve, takes_user
from rlhf_jax.models.architecture import Params
from rlhf_jax.rl.experience import Experience
from rlhf_jax.rl.roles import Forward

Metrics = dict[str, Any]


class Best(NamedTuple):
    """The best validation so far."""

    score: jax.Array  # higher is better
    step: jax.Array  # 0 if there is none
    waited: jax.Array  # validations since

    @classmethod
    def none(cls) -> "Best":
        return cls(jnp.float32(-jnp.inf), jnp.int32(0), jnp.int32(0))


class State(struct.PyTreeNode):
    """All that changes in training, and so all that a checkpoint holds. Keys derive from seed and step."""

    step: jax.Array  # steps finished
    trained: Params  # a float32 overlay for each role that trains
    opt_state: Any
    carry: Any  # the method's own, such as the KL coefficient
    bad_updates: jax.Array  # how many updates in a row were not finite
    best: Best

    def weights(self, carried: tuple[str, ...]) -> Params:
        """What evaluation takes as `trained`: the overlays, and the carry's fields in `Networks.carried`."""
        return self.trained | {name: getattr(self.carry, name) for name in carried}


def token_mean(batch: Experience) -> jax.Array:
    """Every one of the policy's tokens weighs the same. [B, G, R]."""
    return batch.mask / jnp.maximum(batch.mask.sum(), 1)


def response_mean(batch: Experience) -> jax.Array:
    """Every response weighs the same, for a term with one value per response. [B, G]."""
    live = batch.mask.any(-1)
    return live / jnp.maximum(live.sum(), 1)


def prompt_mean(batch: Experience) -> jax.Array:
    """Every prompt weighs the same, for a term with one value per pair. [B]."""
    return jnp.full(len(batch.mask), 1 / len(batch.mask))


@dataclass(frozen=True)
class Term:
    """One part of the loss: coef * sum(weights(minibatch) * fn(now, batch)).

    `fn` sees a microbatch and returns unreduced values, or those and a dict of metrics of the same shape.
    `weights` sees the whole minibatch before it is cut, which makes accumulation exact. A term with
    `coef=0` is only logged.
    """

    fn: Callable[[Forward, Experience], Any]
    coef: float = 1.0
    weights: Callable[[Experience], jax.Array] = token_mean

    def evaluate(self, name: str, now: Forward, batch: Experience, weights: jax.Array) -> tuple[Any, Metrics]:
        """`fn`'s values and metrics, once it is known that each has the shape of `weights`."""
        result = self.fn(now, batch)
        values, metrics = result if isinstance(result, tuple) else (result, {})
        for label, x in ({f"loss/{name}" if nonzero(self.coef) else name: values} | metrics).items():
            if jnp.shape(x) != weights.shape:
                raise UserError(
                    f"The loss term `{name}` gave {label} of shape {jnp.shape(x)}, but its weights are "
                    f"{weights.shape}. Return one unreduced value for each weight."
                )
        return values, metrics


class Collected(NamedTuple):
    batch: Experience
    carry: Any
    metrics: Metrics
    samples: list[dict[str, Any]]


class Evaluator(NamedTuple):
    """A way to validate: measure each batch, then summarise the arrays of all rows."""

    batch_size: int
    measure: Callable[..., Metrics]  # (frozen, trained, rows, step) -> arrays of this host's rows
    summarize: Callable[[Metrics], Estimates]
    files: Callable[[Metrics], dict[str, list[str]]] | None = None  # the lines of each file of predictions


class Mix(NamedTuple):
    """More terms, on a fresh batch of other data at every update."""

    draw: Callable[[int], Experience]  # a step's batches, stacked; steps count from 0
    forward: Callable[[Params, Params, Experience], Forward]
    terms: Mapping[str, Term]


@dataclass(frozen=True)
class Method:
    carry: Callable[[Params], Any]  # makes `State.carry` from the initial weights
    collect: Callable[..., Collected]  # (frozen, state, rows, key)
    plan: Callable[..., Experience]  # (compile, frozen, state, rows): `collect` on shapes, for --mode=plan
    forward: Callable[[Params, Params, Experience], Forward]  # (frozen, trained, batch)
    terms: Mapping[str, Term]
    epochs: int = 1
    minibatches: int = 1
    stop: Callable[[Metrics], jax.Array] | None = None  # true drops this update and the step's later ones
    whole_groups: bool = False  # the terms compare a prompt's responses, so no microbatch may part them
    from_sampler: bool = False  # the old log-probs are the sampler's, so the update measures its gap
    evaluator: Evaluator | None = None  # how an offline method validates
    mix: Mix | None = None
    after_update: Callable[[Params, jax.Array], Params] | None = None  # (trained, step) -> trained
    initialize: Callable[[Params, Params], Params] | None = None  # (frozen, trained) -> trained, from data
    coefficients: tuple[Any, ...] = ()  # the settings whose floats are inputs of its programs


def merged(*parts: Metrics) -> Metrics:
    """The union of sets of metrics, some of which the user has named."""
    found: Metrics = {}
    for part in parts:
        if taken := sorted(found.keys() & part.keys()):
            raise UserError(
                f"A metric, a loss term or `advantages` logs `{taken[0]}`, a name that is taken. Rename it."
            )
        found |= part
    return found


def all_finite(tree: Any) -> jax.Array:
    return jnp.all(jnp.array([jnp.isfinite(x).all() for x in jax.tree.leaves(tree)]))


def tree_where(condition: jax.Array, yes: Any, no: Any) -> Any:
    """`jnp.where` for trees."""
    return jax.tree.map(lambda a, b: jnp.where(condition, a, b), yes, no)


def with_user_terms(ours: Mapping[str, Term], specs: Any, user: UserValues) -> dict[str, Term]:
    """Adds the user's terms. One with a name of ours replaces it, and None removes it.

    A bare function that replaces a term keeps that term's coefficient and weights.
    """
    # Copies, because a term's coefficient is traced and an outside algorithm may hold the original.
    terms, seen = {name: dataclasses.replace(term) for name, term in ours.items()}, set()

    def bound(fn: Callable) -> Callable:
        return guarded(functools.partial(fn, user=user) if takes_user(fn, user) else fn, "train.loss_terms")

    if not isinstance(specs, tuple | list):
        specs = [] if specs is None else [specs]
    for spec in specs:
        found = resolve(spec, "train.loss_terms")
        named = {name_of(spec.fn if isinstance(spec, Term) else spec): found}
        for name, term in (found if isinstance(found, Mapping) else named).items():
            if name in seen:
                raise UserError(
                    f"train.loss_terms has two terms called `{name}`. Give a dict of names to terms."
                )
            seen.add(name)
            term = resolve(term, "train.loss_terms")
            if term is None:
                if terms.pop(name, None) is None:
                    raise UserError(f"train.loss_terms removes `{name}`, but the terms are {list(terms)}.")
            elif isinstance(term, Term):
                terms[name] = dataclasses.replace(term, fn=bound(term.fn))
            else:
                fn = bound(function(term, "train.loss_terms"))
                terms[name] = dataclasses.replace(terms[name], fn=fn) if name in terms else Term(fn)
    return terms
