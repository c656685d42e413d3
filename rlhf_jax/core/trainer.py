"""`Trainer` holds all that a step needs, other than the weights and the batch. It is built once per run."""

import copy
import dataclasses
import functools
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from rlhf_jax.advantages import AdvantageWeighted, KLPenalty, Shaping
from rlhf_jax.arrays.batch import Batch, Experience, Sequences, response_mean, token_mean
from rlhf_jax.arrays.masking import select
from rlhf_jax.arrays.microbatches import Microbatch, Microbatcher, Schedule, TypicalLengths, map_microbatches
from rlhf_jax.core.algorithm import Algorithm, Settings, Term, Terms, UpdateSettings
from rlhf_jax.core.images import ImageEmbedder
from rlhf_jax.core.roles import LOGITS_CHUNK, Forward, Roles
from rlhf_jax.episodes.run import RESET_ROOM, Episodes
from rlhf_jax.errors import UserError
from rlhf_jax.logprobs import k3
from rlhf_jax.models.architecture import Params
from rlhf_jax.models.protocol import costs_of
from rlhf_jax.parallel import hosts
from rlhf_jax.parallel.compiler import Compiler
from rlhf_jax.rewards.scoring import Rewards
from rlhf_jax.sampling.rules import Sampling
from rlhf_jax.sampling.sampler import Sampler
from rlhf_jax.settings import POSITIVE, Range, setting

if TYPE_CHECKING:
    from rlhf_jax.core.update import AdamW
    from rlhf_jax.data.datasets import Datasets, Examples

T = TypeVar("T")
Floats = dict[str, Any]  # a dataclass's float fields by name; a nested dataclass gives a nested dict
# The terms that the trainer adds only to log them. They never keep a response from being skipped.
DIAGNOSTICS = ("approx_kl", "router_load")
MAX_LAG = 31  # `data.order.Order` remembers the results of 32 steps
LENGTH_SAMPLE = 256  # how many rows of the data show which lengths to expect


class Sizes(NamedTuple):
    """Batch and chunk sizes. Only `batch` affects the results. The others affect speed and memory use."""

    batch: int = 1  # prompts per step
    # The memory for a microbatch on one device, as a number of responses of full length.
    forward: int = 64  # in a forward pass without gradients
    update: int = 64  # in a forward and backward pass
    logits_chunk: int = LOGITS_CHUNK


class Microbatchers(NamedTuple):
    forward: Microbatcher
    update: Microbatcher
    mix: Microbatcher  # for the update's batches of other data, such as pretraining text


@dataclass(frozen=True)
class RolloutSettings:
    """The `rollout` config section: sampling ahead, the correction for it, and dynamic sampling."""

    lag: int = setting(0, Range(lambda x: 0 <= x <= MAX_LAG, f"from 0 to {MAX_LAG}"))
    devices: int = setting(0, free=True)  # how many devices only sample
    correction: str | None = setting(None, ("truncated", "masked", "dppo", "centered", "none"))
    sampler_cap: float | None = setting(
        None,
        Range(lambda x: x >= 1, "at least 1"),
        needs=(lambda s: s.correction in (None, "truncated"), "unless rollout.correction is 'truncated'"),
    )
    dynamic_batches: int = setting(1, POSITIVE)
    dynamic_reward: str | None = setting(
        None, needs=(lambda s: s.dynamic_batches > 1, "unless rollout.dynamic_batches is above 1")
    )

    @property
    def applied_correction(self) -> str:
        return self.correction or ("truncated" if self.lag or self.sampler_cap else "none")

    @property
    def pipelined(self) -> bool:
        return bool(self.lag or self.devices)


@dataclass(eq=False, kw_only=True)
class Trainer:
    """The components of a training run. Unneeded ones stay None, such as `sampler` for a reward model."""

    algorithm: Algorithm
    settings: Settings
    roles: Roles
    sizes: Sizes = Sizes()  # noqa: RUF009
    optimizer: "AdamW" = None  # type: ignore[assignment]
    data: "Datasets" = None  # type: ignore[assignment]
    seed: int = 0
    images: ImageEmbedder | None = None  # set if the data has images
    compiler: Compiler = dataclasses.field(default_factory=Compiler)  # shared by copies of the trainer

    # These fields are used only by algorithms that generate text, whether in training or in evaluation.
    sampler: Sampler = None  # type: ignore[assignment]
    group: int = 1  # responses per prompt
    rewards: Rewards = None  # type: ignore[assignment]
    episodes: Episodes | None = None  # if set, every response is a multi-turn episode
    kl: KLPenalty = KLPenalty(0.0)  # noqa: RUF009
    shaping: Shaping = Shaping()  # noqa: RUF009
    options: RolloutSettings = RolloutSettings()
    recompute_logprobs: bool = False  # if True, the old log-probs always come from a forward pass

    sampling: Sampling | None = None  # the temperature and minimum length to apply in forward passes
    # If True, a prompt's responses stay in one microbatch. The default follows `splits_groups`.
    whole_groups: bool = None  # type: ignore[assignment]

    def __post_init__(self) -> None:
        if self.whole_groups is None:
            self.whole_groups = not self.algorithm.splits_groups
        self.updates = self.settings if self.algorithm.online else UpdateSettings()
        self.terms = self._make_terms()
        self.mix_terms = self.algorithm.mix.terms if self.algorithm.mix else {}
        self._programs: dict[Hashable, Callable] = {}
        # Float settings become tracers under jit only if all the algorithm's functions are the library's own.
        # A user's function might branch on a setting, which fails on a tracer.
        hooks = [*vars(self.algorithm).values(), *self.algorithm.term_edits]
        self.is_builtin = all(_is_ours(getattr(fn, "func", fn)) for fn in hooks if callable(fn))
        self._coefficients = {
            "settings": _floats(self.settings) if self.is_builtin else {},
            "kl": _floats(self.kl) if self.is_builtin else {},
            "shaping": _floats(self.shaping),
            "optimizer": _floats(self.optimizer),
            "terms": {name: _floats(term) for name, term in self.terms.items()},
            "mix_terms": {name: _floats(term) for name, term in self.mix_terms.items()},
        }

    def rows(self, step: int, history: np.ndarray | None, age: int) -> Batch:
        """Returns this host's rows for the step after `step`. `history` is from `age` steps before it."""
        indices = self.data.order.indices(self.sizes.batch, self.seed, step, history, age)
        return self.data.splits["train"].batch(hosts.local_slice(indices))

    def with_images(self, rows: Batch) -> Batch:
        """Adds the prompts' images to rows of the data, unless they have them already or have none."""
        if (images := rows.sequences.prompt_images) is None or images.features is not None:
            return rows
        assert self.images
        with hosts.synchronized_errors():
            return rows._replace(sequences=self.images(rows.sequences, rows.images, rows.where))

    def key(self, step: int) -> jax.Array:
        """Returns the random key of the step that follows `step` finished steps."""
        return jax.random.fold_in(jax.random.key(self.seed), step + 1)

    # Forward passes

    def forward(self, frozen: Params, trained: Params, batch: Experience) -> Forward:
        """Returns the models' lazily computed outputs on `batch`: the first argument of every loss term."""
        return self.roles.forward(self.roles, frozen, trained, batch, self.sampling, self.sizes.logits_chunk)

    def map(
        self,
        fn: Callable[[Forward, Experience, Settings], T],
        frozen: Params,
        trained: Params,
        batch: Experience,
    ) -> T:
        """Computes `fn(model outputs, batch, settings)` without gradients, one microbatch at a time.

        Each `fn` is compiled once, so pass the same function object in every call.
        """
        program = self.jit(_map_with_settings, static_argnums=0)
        return program(fn, frozen, trained, batch, self.schedule(batch))

    def schedule(self, batch: Experience) -> Schedule:
        """Packs `batch` for `map_microbatches`. It reads the masks' values, so call it outside jit."""
        return self.microbatchers.forward.schedule(batch.sequences, self.whole_groups)

    def map_microbatches(
        self,
        fn: Callable[[Forward, Experience], T],
        frozen: Params,
        trained: Params,
        batch: Experience,
        schedule: Schedule,
    ) -> T:
        """Applies `fn` to each microbatch under jit, and joins the results."""

        def one_pass(microbatch: Microbatch) -> T:
            part = microbatch.take(batch)
            inputs = microbatch.inputs(part.sequences)
            if self.algorithm.generates:
                activations = self.roles.frozen_activations(frozen, inputs, part.frozen_activations)
                part = part.replace(frozen_activations=activations)
            return fn(self.forward(frozen, trained, part.replace(sequences=inputs)), part)

        return map_microbatches(one_pass, schedule)

    @functools.cached_property
    def microbatchers(self) -> Microbatchers:
        costs = costs_of(*(role.model for role in self.roles.values()))
        lengths = self._typical_lengths()
        skips = all(isinstance(term.fn, AdvantageWeighted) for term in self.required_terms.values())
        mix = _lengths_of(_sample(self.algorithm.mix.examples).sequences) if self.algorithm.mix else lengths
        return Microbatchers(
            Microbatcher(self.sizes.forward, costs, lengths),
            Microbatcher(self.sizes.update, costs, lengths._replace(skips=skips)),
            Microbatcher(self.sizes.update, costs, mix),
        )

    def _typical_lengths(self) -> TypicalLengths:
        splits, lengths = self.data.splits if self.data else {}, TypicalLengths()
        if "train" in splits and not self.algorithm.online:
            return _lengths_of(self.experience(_sample(splits["train"])).sequences)
        if splits:
            lengths = _lengths_of(_sample(next(iter(splits.values()))).sequences)
        if self.episodes and self.episodes.settings.factory is not None:  # `reset` may add text of any length
            lengths = TypicalLengths(
                np.geomspace(32, self.episodes.max_prompt_length or RESET_ROOM).astype(int)
            )
        if self.algorithm.online and self.sampler:
            return lengths._replace(shortest=self.sampler.sampling.min_new_tokens)
        return lengths

    @functools.cached_property
    def experience(self) -> Callable[[Batch], Experience]:
        """Turns rows of the data into the arrays that an offline algorithm trains on."""
        if self.algorithm.experience:
            return self.algorithm.experience(self)
        return lambda rows: Experience(rows.sequences, rows.columns(rows.sequences.response.shape[1]))

    # Compilation

    def jit(self, fn: Callable[..., T], phase: str = "measure", **options: Any) -> Callable[..., T]:
        """Returns `fn(trainer, *args)` as a jitted function of `args`, which is compiled once per trainer.

        The library's own coefficients, such as the learning rate, are arguments of the compiled program, so
        that a sweep over them compiles once. `fn` gets a copy of the trainer in which those coefficients are
        tracers.
        """
        key = fn, jax.tree.structure(options)  # the tree of `out_shardings` may differ after a dry run
        if key not in self._programs:

            def program(*args: Any, coefficients: dict[str, Floats]) -> T:
                return fn(self._with_coefficients(coefficients), *args)

            program.__name__ = fn.__name__
            self._programs[key] = self.program(phase, jax.jit(program, **options))
        return functools.partial(self._programs[key], coefficients=self._coefficients)

    def program(self, phase: str, jitted: jax.stages.Wrapped) -> Callable:
        """Returns a function that calls `jitted` through `self.compiler`, which can compile it ahead."""
        return functools.partial(self.compiler.call, phase, jitted)

    def _with_coefficients(self, coefficients: dict[str, Floats]) -> "Trainer":
        traced = copy.copy(self)
        for name in ("settings", "kl", "shaping", "optimizer"):
            setattr(traced, name, with_floats(getattr(self, name), coefficients[name]))
        terms = traced._make_terms() if self.is_builtin else self.terms
        traced.terms = {name: with_floats(x, coefficients["terms"][name]) for name, x in terms.items()}
        traced.mix_terms = {
            name: with_floats(x, coefficients["mix_terms"][name]) for name, x in self.mix_terms.items()
        }
        return traced

    # The loss

    @property
    def required_terms(self) -> Terms:
        """The terms that decide which responses an update computes. `stop_kl` reads all responses' KL."""
        optional = DIAGNOSTICS if self.updates.stop_kl is None else ()
        return {name: term for name, term in self.terms.items() if name not in optional or nonzero(term.coef)}

    def _make_terms(self) -> Terms:
        """Returns the algorithm's loss terms plus the KL and diagnostic terms, with `term_edits` applied."""
        terms = dict(self.algorithm.terms(self.settings))
        if self.algorithm.kl_in_loss and nonzero(self.kl.coef):
            if "kl" in terms:
                raise UserError(
                    f"{self.algorithm.name!r} has a term `kl` as well as kl_in_loss. Keep only one."
                )
            terms["kl"] = _kl_term(self.kl, terms["policy"].weights if "policy" in terms else token_mean)
        if self.algorithm.online:
            terms["approx_kl"] = Term(_approx_kl, coef=0)
        if "policy" in self.roles and any(block.experts for block in self.roles["policy"].model.arch.blocks):
            terms["router_load"] = Term(lambda now, _: now.router_load, 0, response_mean)
            if coef := self.roles["policy"].balance_coef:
                terms["router_balance"] = Term(lambda now, _: now.router_balance, coef, response_mean)
        for edit in self.algorithm.term_edits:
            terms = edit(terms)
        if self.updates.stop_kl is not None and "approx_kl" not in terms:
            raise UserError(
                f"{self.algorithm.section}.stop_kl reads `approx_kl`, which train.loss_terms removes."
            )
        return terms


def entropy_bonus(coef: float) -> Terms:
    """Returns the loss term `entropy`, -coef x the mean entropy per token, or no term if `coef` is 0."""
    return {"entropy": Term(lambda now, _: now.entropy, -coef)} if nonzero(coef) else {}


def _kl_term(kl: KLPenalty, weights: Callable[[Experience], jax.Array]) -> Term:
    def penalty(now: Forward, batch: Experience) -> jax.Array:
        per_token = kl.estimator(now.logprobs, batch.ref_logprobs)
        # Multiplying k3 by p / p_old makes its expected gradient that of KL(policy || reference).
        if kl.importance_weighted:
            per_token *= jnp.exp(select(batch.mask, now.logprobs - batch.logprobs))
        axes = weights(batch).ndim  # 3 if the loss weights are per token, 2 per response, 1 per prompt
        return per_token if axes == 3 else select(batch.mask, per_token).sum(range(axes, 3))

    return Term(penalty, kl.coef, weights)


def _approx_kl(now: Forward, batch: Experience) -> tuple[jax.Array, dict[str, jax.Array]]:
    """Estimates the KL between the policy that sampled the batch and the policy as updated since then."""
    return k3(batch.logprobs, now.logprobs), {"ratio": jnp.exp(now.logprobs - batch.logprobs)}


def _map_with_settings(
    trainer: Trainer,
    fn: Callable[..., T],
    frozen: Params,
    trained: Params,
    batch: Experience,
    schedule: Schedule,
) -> T:
    def with_settings(now: Forward, part: Experience) -> T:
        return fn(now, part, trainer.settings)

    return trainer.map_microbatches(with_settings, frozen, trained, batch, schedule)


def _sample(examples: "Examples") -> Batch:
    return examples.batch(examples.evenly_spaced(LENGTH_SAMPLE))


def _lengths_of(s: Sequences) -> TypicalLengths:
    prompts, responses = (np.asarray(mask).sum(-1) for mask in (s.prompt_mask, s.response_mask))
    return TypicalLengths(prompts, responses if responses.size else None)


# The functions below pass float settings to `jit` as arguments, so that a new value needs no recompilation.


def nonzero(coefficient: object) -> bool:
    """Returns whether a coefficient is nonzero. True for a tracer, since only nonzero ones are traced."""
    return isinstance(coefficient, jax.core.Tracer) or bool(coefficient)


def with_floats(settings: T, floats: Floats) -> T:
    """Copies a dataclass with the field values in `floats`. Skips validation, which fails on tracers."""
    if not floats:
        return settings
    settings = copy.copy(settings)
    for name, value in floats.items():
        value = with_floats(getattr(settings, name), value) if isinstance(value, dict) else value
        object.__setattr__(settings, name, value)
    return settings


def _floats(settings: object) -> Floats:
    """Returns the nonzero float fields of an rlhf_jax dataclass, to be traced, or {} for other objects.

    Zeros are left out because 0 turns a feature off, and Python code cannot branch on a tracer.
    """
    if not (dataclasses.is_dataclass(settings) and _is_ours(type(settings))):
        return {}
    floats = {}
    for field in dataclasses.fields(settings):
        value = getattr(settings, field.name)
        if not field.metadata.get("static"):
            floats[field.name] = value if type(value) is float else _floats(value)
    return {name: value for name, value in floats.items() if value}


def _is_ours(value: object) -> bool:
    return getattr(value, "__module__", "").startswith("rlhf_jax.")
