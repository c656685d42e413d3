"""The KL penalty, and the rules that move its coefficient towards a target once per rollout.

Both rules use the error e = clip(kl / target - 1, -0.2, 0.2). They read different KLs, so a target for
one does not suit the other.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp

from rlhf_jax import hooks
from rlhf_jax.arrays.masking import masked_mean, select
from rlhf_jax.errors import UserError
from rlhf_jax.logprobs import k1, k3
from rlhf_jax.rl.experience import Experience
from rlhf_jax.settings import POSITIVE, setting


def kl_estimator(spec: Any, field: str) -> Callable:
    return hooks.array_function(spec, field, builtin={"k1": lambda: k1, "k3": lambda: k3})


@dataclass(frozen=True)
class KLPenalty:
    coef: float = 0.05  # at the start; the running value is part of the training state
    estimator: Any = setting(None, convert=kl_estimator)  # (logprobs, ref_logprobs) -> KL per token
    controller: str = setting("fixed", ("fixed", "horizon", "fixed_gain"))
    target: float | None = setting(None, POSITIVE)
    horizon: int = setting(
        10_000, POSITIVE, needs=(lambda s: s.controller == "horizon", "unless kl.controller is 'horizon'")
    )
    importance_weighted: bool = setting(
        False, needs=(lambda s: s.coef > 0 or not s.importance_weighted, "when kl.coef is 0")
    )

    def per_token(self, batch: Experience) -> jax.Array:
        """The KL estimate at each of the policy's tokens, [B, G, R]. It is 0 if no reference was run."""
        if batch.ref_logprobs is None:
            return jnp.zeros(batch.mask.shape)
        return select(batch.mask, self.estimator(batch.raw_logprobs, batch.ref_logprobs))

    def __post_init__(self) -> None:
        if (self.controller == "fixed") != (self.target is None):
            raise UserError(
                f"kl.controller is {self.controller!r} and kl.target is {self.target}. 'horizon' needs a "
                "target in nats per response (such as 6), 'fixed_gain' one in nats per token (such as 0.1), "
                "and 'fixed' none."
            )
        # During training, `coef` is the running value, which is traced.
        if self.target is not None and not isinstance(self.coef, jax.Array) and self.coef == 0:
            raise UserError(
                "kl.coef is 0, which a controller can never move. Start it above 0, or unset kl.target."
            )

    def adapt(self, coef: jax.Array, kl: jax.Array, mask: jax.Array) -> jax.Array:
        """The next coefficient, given a rollout's k1 at each token, [B, G, R]."""
        if self.controller == "fixed" or self.target is None:
            return coef
        if self.controller == "horizon":
            mean, count = masked_mean(select(mask, kl).sum(-1), mask.any(-1)), mask.any(-1).sum()
            return horizon(coef, mean, target=self.target, sequences=count, horizon=self.horizon)
        return jnp.where(mask.any(), fixed_gain(coef, masked_mean(kl, mask), target=self.target), coef)


def horizon(coef: jax.Array, kl: jax.Array, *, target: float, sequences: Any, horizon: int) -> jax.Array:
    """coef * (1 + e * sequences / horizon) (Ziegler et al. 2019). `kl` is the mean per sequence."""
    return coef * (1 + _error(kl, target) * sequences / horizon)


def fixed_gain(coef: jax.Array, kl: jax.Array, *, target: float) -> jax.Array:
    """coef * (1 + 0.1 e) (RL4LMs). `kl` is the mean per token."""
    return coef * (1 + 0.1 * _error(kl, target))


def _error(kl: jax.Array, target: float) -> jax.Array:
    return jnp.clip(kl / target - 1, -0.2, 0.2)
