"""Losses on preferences. Arguments and results have one entry per pair, or in KTO per response."""

from typing import Any

import chex
import jax
import jax.numpy as jnp
from jax.nn import log_sigmoid
from jax.typing import ArrayLike

DPO_KINDS = ("sigmoid", "hinge", "ipo", "robust")
TIE_TOLERANCE = 1e-5  # relative; about 100 rounding errors of float32


def bradley_terry_loss(
    chosen: jax.Array, rejected: jax.Array, *, margin: jax.Array | float = 0.0, centering: float = 0.0
) -> jax.Array:
    """Returns -log sigmoid(r_c - r_r - margin) + centering (r_c + r_r)^2 for a pair's two rewards."""
    chex.assert_equal_shape([chosen, rejected])
    return -log_sigmoid(chosen - rejected - margin) + centering * (chosen + rejected) ** 2


def wins(first: Any, second: Any, *, scale: ArrayLike = 0.0) -> Any:
    """Returns 1 where `first` is larger, 0 where it is smaller, and 0.5 where they tie up to rounding.

    If both are differences of much larger numbers, pass that magnitude as `scale` to widen the tolerance.
    """
    difference, tolerance = first - second, TIE_TOLERANCE * ((abs(first) + abs(second)) / 2 + scale)
    return (difference > tolerance) + 0.5 * (abs(difference) <= tolerance)


def dpo_loss(
    chosen: jax.Array,
    rejected: jax.Array,
    *,
    beta: float = 0.1,
    kind: str = "sigmoid",
    label_smoothing: float = 0.0,
) -> jax.Array:
    """Returns the loss of direct preference optimisation (Rafailov et al. 2023) or one of its variants.

    Each argument is log pi - log pi_ref, summed over a response; for `ipo`, averaged over it. With
    z = beta (chosen - rejected) and e = `label_smoothing`:

        sigmoid  -log sigmoid(z)
        hinge    max(0, 1 - z)
        ipo      (chosen - rejected - 1 / (2 beta))^2
        robust   (-(1 - e) log sigmoid(z) + e log sigmoid(-z)) / (1 - 2 e)
    """
    chex.assert_equal_shape([chosen, rejected])
    if kind != "robust" and label_smoothing:
        raise ValueError(f"label_smoothing needs kind='robust', but kind is {kind!r}.")
    z, e = beta * (chosen - rejected), label_smoothing
    if kind == "sigmoid":
        return -log_sigmoid(z)
    if kind == "hinge":
        return jax.nn.relu(1 - z)
    if kind == "ipo":
        return jnp.square(chosen - rejected - 1 / (2 * beta))
    if kind == "robust":
        return (-(1 - e) * log_sigmoid(z) + e * log_sigmoid(-z)) / (1 - 2 * e)
    raise ValueError(f"kind is {kind!r}. Choose one of {DPO_KINDS}.")


def kto_loss(
    log_ratios: jax.Array,
    desirable: jax.Array,
    kl: jax.Array | float = 0.0,
    *,
    beta: float = 0.1,
    desirable_weight: float = 1.0,
    undesirable_weight: float = 1.0,
) -> jax.Array:
    """Returns the KTO loss (Ethayarajh et al. 2024). `log_ratios` sum log pi - log pi_ref per response.

    With z = beta (log_ratios - max(kl, 0)), it is w_D sigmoid(-z) if `desirable`, and else w_U sigmoid(z).
    `kl` is the mean log-ratio of mismatched prompts and responses, and gets no gradient.
    """
    chex.assert_equal_shape([log_ratios, desirable])
    z = beta * (log_ratios - jax.lax.stop_gradient(jnp.maximum(kl, 0)))
    return jnp.where(desirable, desirable_weight * jax.nn.sigmoid(-z), undesirable_weight * jax.nn.sigmoid(z))
