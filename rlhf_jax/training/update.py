"""The update: one `lax.scan` over epochs and minibatches, with exact gradient accumulation."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax

from rlhf_jax.arrays import packing
from rlhf_jax.arrays.coefficients import Jitted, nonzero
from rlhf_jax.arrays.masking import select
from rlhf_jax.arrays.microbatches import balanced_chunks, deal_responses, group_pieces, split_groups
from rlhf_jax.arrays.packing import TokenCounts
from rlhf_jax.arrays.sequences import Budget
from rlhf_jax.errors import UserError
from rlhf_jax.models.architecture import Params
from rlhf_jax.parallel import sharding
from rlhf_jax.rl.experience import Experience
from rlhf_jax.rl.method import Best, Method, Metrics, State, all_finite, token_mean, tree_where
from rlhf_jax.rl.roles import TARGET
from rlhf_jax.training.optimizer import AdamW

OWN_METRICS = ("loss", "grad_norm", "update_norm", "applied", "non_finite", "stop", "ran", "step")
GAP = "sampler_gap"


def learned(trained: Params) -> Params:
    """The weights that the optimizer sees."""
    return {name: part for name, part in trained.items() if name != TARGET}


def init_state(method: Method, optimizer: optax.GradientTransformation, trained: Params) -> State:
    zero = jnp.zeros((), jnp.int32)
    state = State(zero, trained, optimizer.init(learned(trained)), method.carry(trained), zero, Best.none())
    # No weakly typed leaf: it would come back from the update or a checkpoint as another type, and recompile.
    return jax.tree.map(lambda x: jnp.asarray(x, jnp.asarray(x).dtype), state)


def loss(
    method: Method, frozen: Params, trained: Params, batch: Experience, weights: dict[str, jax.Array]
) -> tuple[jax.Array, Metrics]:
    """A microbatch's share of the minibatch's loss and metrics. The shares add up."""
    now = method.forward(frozen, trained, batch)
    total, metrics = jnp.zeros(()), {}
    if method.from_sampler:
        metrics[GAP] = jnp.sum(abs(batch.logprobs - now.logprobs) * weights[GAP])
        if method.epochs * method.minibatches == 1:  # these weights sampled, so the ratio is exactly 1
            batch = batch.replace(logprobs=jax.lax.stop_gradient(now.logprobs))
    for name, term in method.terms.items():
        weight, key = weights[name], f"loss/{name}" if nonzero(term.coef) else name
        values, extras = term.evaluate(name, now, batch, weight)
        for label, x in ({key: values} | extras).items():
            if label in metrics or label in OWN_METRICS:
                raise UserError(f"The loss term `{name}` logs `{label}`, a name that is taken. Rename it.")
            metrics[label] = jnp.sum(select(weight != 0, x) * weight)
        if nonzero(term.coef):
            total += term.coef * metrics[key]
    return total, metrics | {"loss": total}


@dataclasses.dataclass(frozen=True)
class Schedule:
    """Splits a step's batch into minibatches and microbatches. `packing` calls it to count their tokens."""

    epochs: int
    minibatches: int
    whole_groups: bool
    microbatch_size: int

    @classmethod
    def of(cls, method: Method, microbatch_size: int) -> "Schedule":
        return cls(method.epochs, method.minibatches, method.whole_groups, microbatch_size)

    def minibatch_rows(self, key: jax.Array, prompts: int) -> jax.Array:
        """The rows of each update."""
        keys = jax.random.split(key, self.epochs)
        orders = jax.vmap(lambda key: jax.random.permutation(key, prompts))(keys)
        return orders.reshape(self.epochs * self.minibatches, -1)

    def microbatches(self, tree: Any, load: TokenCounts) -> tuple[Any, jax.Array]:
        """A minibatch as [microbatches, rows, ...], and which rows are real."""
        prompts, group = load.response.shape
        pieces = group_pieces(prompts, group, self.microbatch_size, self.whole_groups)
        tree, load = split_groups(deal_responses((tree, load), load.response, pieces), pieces)
        limit = max(self.microbatch_size // (group // pieces), 1)
        return balanced_chunks(tree, load.prompt + load.response.sum(-1), limit)

    def __call__(self, load: TokenCounts, key: jax.Array) -> TokenCounts:
        def cut(rows: jax.Array) -> TokenCounts:
            part = jax.tree.map(lambda x: x[rows], load)
            return self.microbatches(part, part)[0]

        return jax.lax.map(cut, self.minibatch_rows(key, len(load.prompt)))

    def packed(self, batch: Experience, key: jax.Array) -> Experience:
        """The batch with the token budget that an update with this key needs."""
        steps = Budget(prompt=8, response=8)
        return batch.replace(sequences=packing.fitted(batch.sequences, steps, self, key))


def gradients(
    method: Method, frozen: Params, trained: Params, minibatch: Experience, microbatch_size: int
) -> tuple[Params, Metrics]:
    """The minibatch's gradient, accumulated over microbatches of `microbatch_size` responses per device."""
    weights = {name: term.weights(minibatch) for name, term in method.terms.items()}
    if method.from_sampler:
        weights[GAP] = token_mean(minibatch)
    schedule = Schedule.of(method, microbatch_size)
    microbatches, real = schedule.microbatches((minibatch, weights), TokenCounts.of(minibatch.sequences))

    def share(batch: Experience, weights: dict[str, jax.Array], real: jax.Array) -> tuple[Params, Metrics]:
        weights = {name: select(real.reshape(-1, *[1] * (x.ndim - 1)), x) for name, x in weights.items()}
        grad = jax.grad(lambda own: loss(method, frozen, trained | own, batch, weights), has_aux=True)
        grads, metrics = grad(learned(trained))
        return sharding.constrain_params(grads), metrics

    inputs: Any = (*microbatches, real)
    first = jax.tree.map(lambda x: x[0], inputs)
    if len(real) == 1:
        return share(*first)
    share = jax.jit(share)  # so that `eval_shape` and the scan share one trace
    zeros = optax.tree.zeros_like(jax.eval_shape(share, *first))
    return jax.lax.scan(lambda total, x: (optax.tree.add(total, share(*x)), None), zeros, inputs)[0]


def make_update(
    method: Method, optimizer: optax.GradientTransformation, microbatch_size: int, *, bounded: bool = False
) -> Callable[..., tuple[State, Metrics]]:
    """Returns `update(state, frozen, batch, key, mixed)`, to be jitted. Its metrics are per minibatch.

    `mixed` is the batch drawn from the method's `mix`, if any. A `bounded` optimizer, such as Adam, turns
    finite gradients into finite updates. Other optimizers' updates are checked, which needs a second state.
    """
    optimizer = optax.with_extra_args_support(optimizer)

    def apply(state: State, grads: Params) -> tuple[State, jax.Array]:
        weights = learned(state.trained)
        changes, opt_state = optimizer.update(grads, state.opt_state, weights, step=state.step)  # type: ignore[call-arg]
        trained = state.trained | optax.apply_updates(weights, changes)  # type: ignore[operator]
        trained = method.after_update(trained, state.step) if method.after_update else trained
        moved, norm = state.replace(trained=trained, opt_state=opt_state), optax.tree.norm(changes)
        return moved if bounded else tree_where(jnp.isfinite(norm), moved, state), norm

    def descend(state: State, frozen: Params, minibatch: Experience, mixed: Any) -> tuple[State, Metrics]:
        grads, metrics = gradients(method, frozen, state.trained, minibatch, microbatch_size)
        if mix := method.mix:
            other = dataclasses.replace(method, forward=mix.forward, terms=mix.terms, from_sampler=False)
            mix_grads, mix_metrics = gradients(other, frozen, state.trained, mixed, microbatch_size)
            grads = optax.tree.add(grads, mix_grads)
            metrics = mix_metrics | metrics | {"loss": metrics["loss"] + mix_metrics["loss"]}
        metrics["grad_norm"] = optax.tree.norm(grads)
        finite = all_finite([metrics["loss"], metrics["grad_norm"]])
        stop = method.stop(metrics) & finite if method.stop else jnp.array(False)
        state, metrics["update_norm"] = jax.lax.cond(
            finite & ~stop, apply, lambda state, _: (state, jnp.zeros(())), state, grads
        )
        finite &= jnp.isfinite(metrics["update_norm"]) | bounded
        state = state.replace(bad_updates=select(~finite, state.bad_updates + 1))
        return state, metrics | {"applied": finite & ~stop, "non_finite": ~finite, "stop": stop}

    def update(
        state: State, frozen: Params, batch: Experience, key: jax.Array, mixed: Experience | None = None
    ) -> tuple[State, Metrics]:
        schedule = Schedule.of(method, microbatch_size).minibatch_rows(key, len(batch.mask))

        @jax.jit
        def train_on(state: State, rows: tuple[jax.Array, Any]) -> tuple[State, Metrics]:
            return descend(state, frozen, jax.tree.map(lambda x: x[rows[0]], batch), rows[1])

        def step(loop: tuple[State, jax.Array], rows: tuple[jax.Array, Any]) -> tuple[Any, Metrics]:
            state, stopped = loop
            if method.stop is None:
                state, metrics = train_on(state, rows)
            else:
                zeros = optax.tree.zeros_like(jax.eval_shape(train_on, state, rows)[1])
                state, metrics = jax.lax.cond(stopped, lambda state, _: (state, zeros), train_on, state, rows)
            return (state, stopped | metrics.pop("stop")), metrics | {"ran": ~stopped}

        (state, _), metrics = jax.lax.scan(step, (state, jnp.array(False)), (schedule, mixed))
        return state.replace(step=state.step + 1), metrics

    return update


def jit_update(method: Method, optimizer: AdamW, state: State, microbatch_size: int) -> Callable:
    """`make_update`, jitted to donate the state and keep its shardings."""

    def update(*args: Any) -> tuple[State, Metrics]:
        bounded = optimizer.custom is None
        return make_update(method, optimizer.transformation(), microbatch_size, bounded=bounded)(*args)

    terms = [*method.terms.values(), *(method.mix.terms.values() if method.mix else ())]
    layout = (sharding.tree_shardings(state), None)
    return Jitted(update, [optimizer, *terms, *method.coefficients], donate_argnums=0, out_shardings=layout)
