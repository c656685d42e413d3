"""Losses as plain functions of arrays. They are unreduced: `masked_mean` gives the usual token mean."""

from rlhf_jax.losses.ppo import Clipped, ppo_policy_loss, ppo_value_loss
from rlhf_jax.sequences import masked_mean

__all__ = ["Clipped", "masked_mean", "ppo_policy_loss", "ppo_value_loss"]
