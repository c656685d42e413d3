"""AdamW with a schedule that counts the run's steps, and a separate learning rate for the critic."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import optax

from rlhf_jax.errors import UserError
from rlhf_jax.hooks import guarded, resolve
from rlhf_jax.settings import BELOW_ONE, FRACTION, POSITIVE, Idle, declared, derived, setting

# Each maps the fraction of steps done to a fraction of the peak learning rate.
SCHEDULES: dict[str, Callable[[jax.Array], jax.Array]] = {
    "constant": jnp.ones_like,
    "linear": lambda done: 1 - done,
    "cosine": lambda done: (1 + jnp.cos(jnp.pi * done)) / 2,
}


def custom_optimizer(spec: Any, field: str) -> optax.GradientTransformation:
    """An Optax optimizer, or a function without arguments that makes one."""
    found = resolve(spec, field)
    found = guarded(found, field)() if callable(found) else found
    if not isinstance(found, optax.GradientTransformation):
        raise UserError(f"{field} needs an Optax optimizer, not a {type(found).__name__}.")
    return found


@dataclass(frozen=True)
class AdamW:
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
    custom: Any = setting(None, convert=custom_optimizer)  # an Optax optimizer, in place of all the above
    steps: int = derived(1)  # of the whole run

    def idle(self) -> Idle:
        if self.custom is not None:
            yield [name for name in declared(AdamW) if name != "custom"], "with optimizer.custom"
        elif self.schedule == "constant":
            yield ["final_fraction"], "with a constant schedule"

    def fraction(self, step: jax.Array | int) -> jax.Array:
        """The fraction of the peak rate at a 0-based step. It is above 0 at both the first and last step."""
        done = jnp.clip((step - self.warmup_steps) / max(self.steps - self.warmup_steps, 1), 0, 1)
        decayed = self.final_fraction + (1 - self.final_fraction) * SCHEDULES[self.schedule](done)
        return jnp.where(step < self.warmup_steps, (step + 1) / (self.warmup_steps + 1), decayed)

    def rate(self, step: int) -> float:
        return self.learning_rate * float(self.fraction(step))

    def transformation(self) -> optax.GradientTransformation:
        """Its `update` takes `step=`: Optax's own count would fall behind when updates are skipped."""
        if self.custom is not None:
            return self.custom

        def scale(updates: Any, state: Any, params: Any = None, *, step: Any, **_: Any) -> tuple[Any, Any]:
            rates = dict.fromkeys(updates, self.learning_rate)
            if self.critic_learning_rate is not None:
                rates["critic"] = self.critic_learning_rate
            scaled = {k: optax.tree.scale(-rates[k] * self.fraction(step), x) for k, x in updates.items()}
            return scaled, state

        def clip(grads: Any, _: Any) -> Any:
            """Optax's clipping divides and selects, which on CPU costs two more passes over the gradient."""
            if self.max_grad_norm is None:
                return grads
            return optax.tree.scale(jnp.minimum(self.max_grad_norm / optax.tree.norm(grads), 1), grads)

        return optax.chain(
            optax.stateless(clip),
            optax.scale_by_adam(self.b1, self.b2, self.eps),
            # Skip vectors: they are the biases and norm scales, whatever a model family names them.
            optax.add_decayed_weights(self.weight_decay, lambda p: jax.tree.map(lambda x: x.ndim > 1, p)),
            optax.GradientTransformationExtraArgs(lambda _: optax.EmptyState(), scale),  # type: ignore[arg-type]
        )
