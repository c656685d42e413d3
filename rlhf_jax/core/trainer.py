"""`Trainer` holds all that a step needs, other than the weights and the batch. It is built once per run."""

import copy
import dataclasses
import functools
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp

from rlhf_jax.advantages import KLPenalty, Shaping
from rlhf_jax.arrays import packing
from rlhf_jax.arrays.batch import Batch, Experience, Sequences, response_mean, token_mean
from rlhf_jax.arrays.chunks import map_groups
from rlhf_jax.arrays.masking import select
from rlhf_jax.core.algorithm import Algorithm, Settings, Term, Terms, UpdateSettings
from rlhf_jax.core.roles import LOGITS_CHUNK, Forward, Roles
from rlhf_jax.errors import UserError
from rlhf_jax.logprobs import k3
from rlhf_jax.models.architecture import Params
from rlhf_jax.rewards.scoring import Rewards
from rlhf_jax.sampling.rules import Sampling
from rlhf_jax.sampling.sampler import Sampler
from rlhf_jax.settings import POSITIVE, Range, setting

if TYPE_CHECKING:
    from rlhf_jax.core.update import AdamW
    from rlhf_jax.data.datasets import Datasets
    from rlhf_jax.episodes.run import Episodes

T = TypeVar("T")
Floats = dict[str, Any]  # a dataclass's float fields by name; a nested dataclass gives a nested dict


class Sizes(NamedTuple):
    """Batch and chunk sizes. Only `batch` affects the results. The others affect speed and memory use."""

    batch: int = 1  # prompts per step
    forward: int = 64  # responses per device in a forward pass without gradients
    update: int = 64  # responses per device in a forward and backward pass
    logits_chunk: int = LOGITS_CHUNK
    pack: bool = True  # whether to leave padding out of the matmuls


@dataclass(frozen=True)
class RolloutSettings:
    """The `rollout` config section: truncated importance sampling and dynamic sampling."""

    sampler_cap: float | None = setting(None, Range(lambda x: x >= 1, "at least 1"))
    dynamic_batches: int = setting(1, POSITIVE)
    dynamic_reward: str | None = setting(
        None, needs=(lambda s: s.dynamic_batches > 1, "unless rollout.dynamic_batches is above 1")
    )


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

    # These fields are used only by algorithms that generate text, whether in training or in evaluation.
    sampler: Sampler = None  # type: ignore[assignment]
    group: int = 1  # responses per prompt
    rewards: Rewards = None  # type: ignore[assignment]
    episodes: "Episodes | None" = None  # if set, every response is a multi-turn episode
    kl: KLPenalty = KLPenalty(0.0)  # noqa: RUF009
    shaping: Shaping = Shaping()  # noqa: RUF009
    options: RolloutSettings = RolloutSettings()
    recompute_logprobs: bool = False  # if True, the old log-probs always come from a forward pass

    sampling: Sampling | None = None  # the temperature and minimum length to apply in forward passes
    whole_groups: bool = False  # if True, a prompt's responses always stay in the same microbatch

    def __post_init__(self) -> None:
        self.updates = self.settings if self.algorithm.online else UpdateSettings()
        self.terms = self._make_terms()
        self.mix_terms = self.algorithm.mix.terms if self.algorithm.mix else {}
        self._programs: dict[Hashable, Callable] = {}
        # Float settings become tracers under jit only if all the algorithm's functions are the library's own.
        # A user's function might branch on a setting, which fails on a tracer.
        hooks = [*vars(self.algorithm).values(), *self.algorithm.term_edits]
        self._traces_settings = all(_is_ours(getattr(fn, "func", fn)) for fn in hooks if callable(fn))
        self._coefficients = {
            "settings": _floats(self.settings) if self._traces_settings else {},
            "kl": _floats(self.kl) if self._traces_settings else {},
            "shaping": _floats(self.shaping),
            "optimizer": _floats(self.optimizer),
            "terms": {name: _floats(term) for name, term in self.terms.items()},
            "mix_terms": {name: _floats(term) for name, term in self.mix_terms.items()},
        }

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
        batch = batch.replace(sequences=self.packed(batch.sequences))
        return self.jit(_map_with_settings, static_argnums=0)(fn, frozen, trained, batch)

    def map_microbatches(
        self, fn: Callable[[Forward, Experience], T], frozen: Params, trained: Params, batch: Experience
    ) -> T:
        """Applies `fn` to each microbatch under jit. To skip padding, prepare the batch with `packed`."""

        def one_pass(microbatch: Experience) -> T:
            if self.algorithm.generates:
                microbatch = self.roles.with_frozen_activations(frozen, microbatch)
            return fn(self.forward(frozen, trained, microbatch), microbatch)

        return map_groups(one_pass, batch, batch.mask.shape[:2], self.sizes.forward, self.whole_groups)

    def packed(self, sequences: Sequences) -> Sequences:
        """Returns `sequences`, annotated with the most non-padding tokens that any microbatch holds.

        Call it outside jit, because it reads the masks' values to choose a static array shape.
        """
        if not self.sizes.pack:
            return sequences
        return packing.for_groups(sequences, self.sizes.forward, self.whole_groups)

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
        if fn not in self._programs:

            def program(*args: Any, coefficients: dict[str, Floats]) -> T:
                return fn(self._with_coefficients(coefficients), *args)

            program.__name__ = fn.__name__
            self._programs[fn] = self.program(phase, jax.jit(program, **options))
        return functools.partial(self._programs[fn], coefficients=self._coefficients)

    def program(self, phase: str, jitted: jax.stages.Wrapped) -> Callable:
        """Returns `jitted` unchanged. Memory estimation overrides this method to compile but not run."""
        return jitted

    def _with_coefficients(self, coefficients: dict[str, Floats]) -> "Trainer":
        traced = copy.copy(self)
        for name in ("settings", "kl", "shaping", "optimizer"):
            setattr(traced, name, with_floats(getattr(self, name), coefficients[name]))
        terms = traced._make_terms() if self._traces_settings else self.terms
        traced.terms = {name: with_floats(x, coefficients["terms"][name]) for name, x in terms.items()}
        traced.mix_terms = {
            name: with_floats(x, coefficients["mix_terms"][name]) for name, x in self.mix_terms.items()
        }
        return traced

    # The loss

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
        for edit in self.algorithm.term_edits:
            terms = edit(terms)
        if self.updates.stop_kl is not None and "approx_kl" not in terms:
            raise UserError(
                f"{self.algorithm.section}.stop_kl reads `approx_kl`, which train.loss_terms removes."
            )
        return terms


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
    trainer: Trainer, fn: Callable[..., T], frozen: Params, trained: Params, batch: Experience
) -> T:
    return trainer.map_microbatches(lambda now, part: fn(now, part, trainer.settings), frozen, trained, batch)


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
