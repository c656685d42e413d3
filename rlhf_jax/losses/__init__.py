"""Losses as plain functions of arrays. They are unreduced: `masked_mean` gives the usual token mean."""

from rlhf_jax.arrays.masking import masked_mean
from rlhf_jax.losses.distillation import distillation_loss
from rlhf_jax.losses.groups import (
    cispo_loss,
    coati_policy_loss,
    grpo_policy_loss,
    grpo_weights,
    rloo_policy_loss,
    sampler_weights,
)
from rlhf_jax.losses.ilql import cloning_loss, ilql_cql_loss, ilql_q_loss, ilql_value_loss
from rlhf_jax.losses.ppo import Clipped, ppo_policy_loss, ppo_value_loss
from rlhf_jax.losses.preferences import bradley_terry_loss, dpo_loss, kto_loss

__all__ = [
    "Clipped",
    "bradley_terry_loss",
    "cispo_loss",
    "cloning_loss",
    "coati_policy_loss",
    "distillation_loss",
    "dpo_loss",
    "grpo_policy_loss",
    "grpo_weights",
    "ilql_cql_loss",
    "ilql_q_loss",
    "ilql_value_loss",
    "kto_loss",
    "masked_mean",
    "ppo_policy_loss",
    "ppo_value_loss",
    "rloo_policy_loss",
    "sampler_weights",
]
