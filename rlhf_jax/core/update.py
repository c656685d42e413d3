"""The update: the loss, its gradient and the optimizer, in one `lax.scan` over epochs and minibatches."""

import copy
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import struct

from rlhf_jax.advantages import Moments
from rlhf_jax.arrays import packing
from rlhf_jax.arrays.batch import Capacity, Experience, Metrics, token_mean
from rlhf_jax.arrays.chunks import balanced_chunks, deal_responses, group_pieces, split_groups
from rlhf_jax.arrays.masking import all_finite, select, tree_where
from rlhf_jax.arrays.packing import TokenCounts
from rlhf_jax.core.algorithm import Mix, Term
from rlhf_jax.core.roles import TARGET, Forward
from rlhf_jax.core.trainer import Trainer, nonzero
from rlhf_jax.errors import UserError
from rlhf_jax.hooks import resolve_value
from rlhf_jax.models.architecture import Params
from rlhf_jax.parallel import hosts, sharding
from rlhf_jax.settings import BELOW_ONE, FRACTION, POSITIVE, Idle, declared, derived, setting

RESERVED_METRICS = ("loss", "grad_norm", "update_norm", "applied", "non_finite", "stop", "ran", "step")
# The name of the metric for mean |sampler's log-prob - training forward pass's log-prob|.
SAMPLER_GAP = "sampler_gap"

Weights = dict[str, jax.Array]  # for each loss term, the weight of each token, response or prompt


# The training state. Checkpoints store these classes' field names, so renaming one breaks old checkpoints.


class Carry(NamedTuple):
    """The running values that an online algorithm keeps from one step to the next."""

    kl_coef: jax.Array
    moments: Moments  # the running mean and variance of the scores


class Best(NamedTuple):
    """The best validation result so far."""

    score: jax.Array  # higher is better
    step: jax.Array  # the step that had the best score; 0 if there is no best score yet
    waited: jax.Array  # how many validations have run since the best one

    @classmethod
    def none(cls) -> "Best":
        return cls(jnp.float32(-jnp.inf), jnp.int32(0), jnp.int32(0))


class State(struct.PyTreeNode):
    """Everything that changes during training, which is also everything that a checkpoint holds.

    It has no random key, since keys are derived from the step number.
    """

    step: jax.Array  # steps finished
    trained: Params  # {network name: trainable float32 weights}, plus any target networks (as in ILQL)
    opt_state: optax.OptState
    carry: Any  # the KL coefficient and score statistics (a `Carry`), or () for an offline algorithm
    bad_updates: jax.Array  # how many updates in a row were not finite
    best: Best


class StepResult(NamedTuple):
    state: State
    batch: Experience  # what the step trained on
    metrics: Metrics  # each is a scalar, or an array with one value per response on this host
    updates: Metrics  # the metrics of the optimizer updates, with one value per minibatch
    samples: list[dict[str, Any]]  # this host's responses with their rewards, to log


def initial_state(trainer: Trainer, trained: Params) -> State:
    zero = jnp.zeros((), jnp.int32)
    opt_state = trainer.optimizer.transformation().init(optimized(trained))
    carry = Carry(jnp.float32(trainer.kl.coef), Moments.empty()) if trainer.algorithm.online else ()
    state = State(zero, trained, opt_state, carry, zero, Best.none())
    # Remove weak types. A weakly typed leaf would come back strongly typed from an update or a checkpoint,
    # and the changed type would trigger a recompilation.
    return jax.tree.map(lambda x: jnp.asarray(x, jnp.asarray(x).dtype), state)


def optimized(trained: Params) -> Params:
    """Returns the weights that the optimizer updates, which are all but the target networks."""
    return {name: part for name, part in trained.items() if name != TARGET}


# The update


def update(
    trainer: Trainer, frozen: Params, state: State, batch: Experience, key: jax.Array, step: int
) -> tuple[State, Metrics]:
    """Trains on a step's batch, and donates `state`. The metrics have an entry for each minibatch."""
    started = time.perf_counter()
    mixed = mixed_batches(trainer, trainer.algorithm.mix, step) if trainer.algorithm.mix else None
    if trainer.sizes.pack:
        # To limit recompiles, round a microbatch's non-padding token count up to eighths of its padded size.
        steps = Capacity(prompt=8, response=8)
        sequences = packing.fitted(batch.sequences, steps, Minibatcher.of(trainer), key)
        batch = batch.replace(sequences=sequences)
    shardings = jax.tree.map(lambda x: x.sharding, state)
    program = trainer.jit(_scan_minibatches, "update", donate_argnums=0, out_shardings=(shardings, None))
    state, metrics = program(state, frozen, batch, key, mixed)
    return state, hosts.fetch(metrics) | {"time/update": time.perf_counter() - started}


def mixed_batches(trainer: Trainer, mix: Mix, step: int) -> Experience:
    """Returns one batch of auxiliary data (such as pretraining text) per update of the step, stacked."""
    updates = trainer.updates.epochs * trainer.updates.minibatches
    numbers = range(step * updates, (step + 1) * updates)
    batches = [mix.examples.training_batch(mix.batch_size, trainer.seed, n).sequences for n in numbers]
    return Experience(jax.tree.map(lambda *parts: np.stack(parts), *hosts.to_global(batches)))


def _scan_minibatches(
    trainer: Trainer,
    state: State,
    frozen: Params,
    batch: Experience,
    key: jax.Array,
    mixed: Experience | None,
) -> tuple[State, Metrics]:
    """Runs all the updates of a step, skipping the remaining ones once the KL passes the `stop_kl` limit."""
    if before_update := trainer.algorithm.before_update:
        state = state.replace(trained=before_update(state.trained, state.step, trainer.settings))

    @jax.jit  # jit caches the trace, so `eval_shape` and `lax.scan` do not each trace this function
    def train_on(state: State, rows: jax.Array, mixed: Experience | None) -> tuple[State, Metrics]:
        minibatch = jax.tree.map(lambda x: x[rows], batch)
        return _optimizer_step(trainer, frozen, state, minibatch, mixed)

    def minibatch_step(carry: tuple[State, jax.Array], inputs: tuple) -> tuple[tuple, Metrics]:
        state, stopped = carry
        if trainer.updates.stop_kl is None:
            state, metrics = train_on(state, *inputs)
        else:
            zeros = optax.tree.zeros_like(jax.eval_shape(train_on, state, *inputs)[1])
            state, metrics = jax.lax.cond(stopped, lambda state, *_: (state, zeros), train_on, state, *inputs)
        return (state, stopped | metrics.pop("stop")), metrics | {"ran": ~stopped}

    rows = Minibatcher.of(trainer).minibatch_rows(key, len(batch.mask))
    (state, _), metrics = jax.lax.scan(minibatch_step, (state, jnp.array(False)), (rows, mixed))
    return state.replace(step=state.step + 1), metrics


def _optimizer_step(
    trainer: Trainer, frozen: Params, state: State, minibatch: Experience, mixed: Experience | None
) -> tuple[State, Metrics]:
    """Applies one optimizer update. Skips it on NaN or inf, or if the KL exceeds the early-stopping limit."""
    grads, metrics = gradients(trainer, frozen, state.trained, minibatch)
    if mixed is not None:
        on_other_data = copy.copy(trainer)
        on_other_data.terms, on_other_data.sampling = trainer.mix_terms, None
        mix_grads, mix_metrics = gradients(on_other_data, frozen, state.trained, mixed)
        grads = optax.tree.add(grads, mix_grads)
        metrics = mix_metrics | metrics | {"loss": metrics["loss"] + mix_metrics["loss"]}
    metrics["grad_norm"] = optax.tree.norm(grads)
    finite = all_finite([metrics["loss"], metrics["grad_norm"]])
    stop = jnp.array(False)
    if trainer.updates.stop_kl is not None:
        stop = (metrics["approx_kl"] > 1.5 * trainer.settings.stop_kl) & finite
    # Adam turns finite gradients into finite updates, so only a custom optimizer's updates are checked for
    # NaN and inf. The check costs memory, since undoing a bad update needs a copy of the old state.
    is_adam = trainer.optimizer.custom is None

    def apply(state: State, grads: Params) -> tuple[State, jax.Array]:
        optimizer: Any = optax.with_extra_args_support(trainer.optimizer.transformation())
        weights = optimized(state.trained)
        changes, opt_state = optimizer.update(grads, state.opt_state, weights, step=state.step)
        trained = state.trained | optax.apply_updates(weights, changes)  # type: ignore[operator]
        if after_update := trainer.algorithm.after_update:
            trained = after_update(trained, state.step, trainer.settings)
        updated, norm = state.replace(trained=trained, opt_state=opt_state), optax.tree.norm(changes)
        return updated if is_adam else tree_where(jnp.isfinite(norm), updated, state), norm

    def skip(state: State, grads: Params) -> tuple[State, jax.Array]:
        return state, jnp.zeros(())

    state, metrics["update_norm"] = jax.lax.cond(finite & ~stop, apply, skip, state, grads)
    finite &= jnp.isfinite(metrics["update_norm"]) | is_adam
    state = state.replace(bad_updates=jnp.where(finite, 0, state.bad_updates + 1))
    return state, metrics | {"applied": finite & ~stop, "non_finite": ~finite, "stop": stop}


def gradients(
    trainer: Trainer, frozen: Params, trained: Params, minibatch: Experience
) -> tuple[Params, Metrics]:
    """Returns the minibatch's gradient and metrics, summed over its microbatches."""
    weights = {name: term.weights(minibatch) for name, term in trainer.terms.items()}
    if minibatch.logprobs_from_sampler:
        weights[SAMPLER_GAP] = token_mean(minibatch)
    counts = TokenCounts.of(minibatch.sequences)
    microbatches, real = Minibatcher.of(trainer).microbatches((minibatch, weights), counts)

    def one_microbatch(batch: Experience, weights: Weights, real: jax.Array) -> tuple[Params, Metrics]:
        # Rows that only pad the microbatch get a weight of 0.
        weights = {name: select(real.reshape(-1, *[1] * (x.ndim - 1)), x) for name, x in weights.items()}
        grad = jax.grad(lambda params: loss(trainer, frozen, trained | params, batch, weights), has_aux=True)
        grads, metrics = grad(optimized(trained))
        return sharding.constrain_params(grads), metrics

    inputs: Any = (*microbatches, real)
    first = jax.tree.map(lambda x: x[0], inputs)
    if len(real) == 1:
        return one_microbatch(*first)
    jitted = jax.jit(one_microbatch)  # jit caches the trace, so `eval_shape` and `lax.scan` trace only once
    zeros = optax.tree.zeros_like(jax.eval_shape(jitted, *first))
    totals, _ = jax.lax.scan(lambda total, x: (optax.tree.add(total, jitted(*x)), None), zeros, inputs)
    return totals


def loss(
    trainer: Trainer, frozen: Params, trained: Params, batch: Experience, weights: Weights
) -> tuple[jax.Array, Metrics]:
    """Returns a microbatch's loss and metrics, scaled so that summing microbatches gives minibatch means."""
    now = trainer.forward(frozen, trained, batch)
    total, metrics = jnp.zeros(()), {}
    if batch.logprobs_from_sampler:
        metrics[SAMPLER_GAP] = jnp.sum(abs(batch.logprobs - now.logprobs) * weights[SAMPLER_GAP])
        if trainer.updates.epochs * trainer.updates.minibatches == 1:
            # With one update per step, the current weights are the ones that sampled the batch. Using their
            # log-probs as the old log-probs makes the importance ratio exactly 1.
            batch = batch.replace(logprobs=jax.lax.stop_gradient(now.logprobs))
    for name, term in trainer.terms.items():
        for label, values in evaluate_term(name, term, now, batch, weights[name]).items():
            if label in metrics or label in RESERVED_METRICS:
                raise UserError(f"The loss term `{name}` logs `{label}`, a name that is taken. Rename it.")
            metrics[label] = jnp.sum(select(weights[name] != 0, values) * weights[name])
        if nonzero(term.coef):
            total += term.coef * metrics[f"loss/{name}"]
    return total, metrics | {"loss": total}


def evaluate_term(name: str, term: Term, now: Forward, batch: Experience, weights: jax.Array) -> Metrics:
    """Returns a loss term's unreduced values and its metrics, in one dict keyed by their logged names."""
    result = term.fn(now, batch)
    values, metrics = result if isinstance(result, tuple) else (result, {})
    outputs = {f"loss/{name}" if nonzero(term.coef) else name: values} | metrics
    for label, x in outputs.items():
        if jnp.shape(x) != weights.shape:
            raise UserError(
                f"The loss term `{name}` gave {label} of shape {jnp.shape(x)}, but its weights are "
                f"{weights.shape}. Return one unreduced value for each weight."
            )
    return outputs


@dataclass(frozen=True)
class Minibatcher:
    """Splits a step's batch into minibatches, and each minibatch into microbatches."""

    epochs: int
    minibatches: int
    whole_groups: bool
    microbatch_size: int

    @classmethod
    def of(cls, trainer: Trainer) -> "Minibatcher":
        updates = trainer.updates
        return cls(updates.epochs, updates.minibatches, trainer.whole_groups, trainer.sizes.update)

    def minibatch_rows(self, key: jax.Array, prompts: int) -> jax.Array:
        """Returns the shuffled prompt indices of each minibatch, [epochs x minibatches, prompts in each]."""
        keys = jax.random.split(key, self.epochs)
        orders = jax.vmap(lambda key: jax.random.permutation(key, prompts))(keys)
        return orders.reshape(self.epochs * self.minibatches, -1)

    def microbatches(self, tree: Any, counts: TokenCounts) -> tuple[Any, jax.Array]:
        """Splits a minibatch into [microbatches, rows, ...]. Also returns a mask of the non-padding rows."""
        prompts, group = counts.response.shape
        pieces = group_pieces(prompts, group, self.microbatch_size, self.whole_groups)
        tree, counts = split_groups(deal_responses((tree, counts), counts.response, pieces), pieces)
        limit = max(self.microbatch_size // (group // pieces), 1)
        return balanced_chunks(tree, counts.prompt + counts.response.sum(-1), limit)

    def __call__(self, counts: TokenCounts, key: jax.Array) -> TokenCounts:
        """Splits the token counts of a step's batch into microbatches, exactly as the batch will be split."""

        def cut(rows: jax.Array) -> TokenCounts:
            part = jax.tree.map(lambda x: x[rows], counts)
            return self.microbatches(part, part)[0]

        return jax.lax.map(cut, self.minibatch_rows(key, len(counts.prompt)))


# The optimizer

# Each schedule maps the fraction of steps done to a fraction of the peak learning rate.
SCHEDULES: dict[str, Callable[[jax.Array], jax.Array]] = {
    "constant": jnp.ones_like,
    "linear": lambda done: 1 - done,
    "cosine": lambda done: (1 + jnp.cos(jnp.pi * done)) / 2,
}


def custom_optimizer(spec: object, field: str) -> optax.GradientTransformation:
    """Returns the Optax optimizer that `spec` gives, either directly or as a function with no arguments."""
    optimizer = resolve_value(spec, field)
    if not isinstance(optimizer, optax.GradientTransformation):
        raise UserError(f"{field} needs an Optax optimizer, not a {type(optimizer).__name__}.")
    return optimizer


@dataclass(frozen=True)
class AdamW:
    """AdamW, with an optional separate learning rate for the critic.

    The learning rate schedule advances once per training step, not once per optimizer update.
    """

    learning_rate: float = 3e-6
    critic_learning_rate: float | None = setting(
        None, needs=(lambda s: s.custom is None, "with optimizer.custom")
    )
    schedule: str = setting("linear", SCHEDULES)
    warmup_steps: int = 0
    final_fraction: float = setting(0.0, FRACTION)
    weight_decay: float = 0.0
    b1: float = setting(0.9, BELOW_ONE)
    b2: float = setting(0.999, BELOW_ONE)
    eps: float = setting(1e-8, POSITIVE)
    max_grad_norm: float | None = setting(1.0, POSITIVE)
    # If set, this Optax optimizer is used instead of AdamW, and the fields above do not apply.
    custom: Any = setting(None, convert=custom_optimizer)
    steps: int = derived(1)  # the total number of training steps in the run

    def idle(self) -> Idle:
        if self.custom is not None:
            yield [name for name in declared(AdamW) if name != "custom"], "with optimizer.custom"
        elif self.schedule == "constant":
            yield ["final_fraction"], "with a constant schedule"

    def fraction(self, step: jax.Array | int) -> jax.Array:
        """Returns the learning rate at a 0-based step, as a fraction of the peak. It never reaches 0."""
        done = jnp.clip((step - self.warmup_steps) / max(self.steps - self.warmup_steps, 1), 0, 1)
        decayed = self.final_fraction + (1 - self.final_fraction) * SCHEDULES[self.schedule](done)
        return jnp.where(step < self.warmup_steps, (step + 1) / (self.warmup_steps + 1), decayed)

    def rate(self, step: int) -> float:
        return self.learning_rate * float(self.fraction(step))

    def transformation(self) -> optax.GradientTransformation:
        """Returns the Optax optimizer. Its `update` takes the training step as `step=`."""
        if self.custom is not None:
            return self.custom

        def scale(updates: Any, state: Any, params: Any = None, *, step: Any, **_: Any) -> tuple[Any, Any]:
            rates = dict.fromkeys(updates, self.learning_rate)
            if self.critic_learning_rate is not None:
                rates["critic"] = self.critic_learning_rate
            scaled = {k: optax.tree.scale(-rates[k] * self.fraction(step), x) for k, x in updates.items()}
            return scaled, state

        def clip(grads: Any, _: Any) -> Any:
            """Clips by the global norm. On a CPU, Optax's version reads the gradient two more times."""
            if self.max_grad_norm is None:
                return grads
            return optax.tree.scale(jnp.minimum(self.max_grad_norm / optax.tree.norm(grads), 1), grads)

        return optax.chain(
            optax.stateless(clip),
            optax.scale_by_adam(self.b1, self.b2, self.eps),
            # No weight decay on 1-D parameters, which are the biases and norm scales in every model family.
            optax.add_decayed_weights(self.weight_decay, lambda p: jax.tree.map(lambda x: x.ndim > 1, p)),
            optax.GradientTransformationExtraArgs(lambda _: optax.EmptyState(), scale),  # type: ignore[arg-type]
        )
