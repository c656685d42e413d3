"""Makes the method that a config names."""

import dataclasses
import logging
from collections.abc import Callable

from ml_collections import ConfigDict

from rlhf_jax.algorithms import dpo, grpo, ppo, reward_model, rloo, sft
from rlhf_jax.algorithms.offline import Passes
from rlhf_jax.build import hooks
from rlhf_jax.errors import UserError
from rlhf_jax.kl_control import KLPenalty
from rlhf_jax.method import Method
from rlhf_jax.rewards.shaping import Shaping
from rlhf_jax.roles import Roles
from rlhf_jax.rollout import Rollouts

log = logging.getLogger("rlhf_jax")

# Each method's function, settings and KL estimator. As a loss, k1 would have no gradient on average.
ONLINE: dict[str, tuple[Callable[..., Method], type, str]] = {
    "ppo": (ppo.ppo, ppo.Settings, "k1"),
    "grpo": (grpo.grpo, grpo.Settings, "k3"),
    "rloo": (rloo.rloo, rloo.Settings, "k1"),
}
OFFLINE: dict[str, Callable[[Passes, ConfigDict], Method]] = {
    "sft": lambda passes, c: sft.sft(passes),
    "reward_model": lambda passes, c: reward_model.reward_model(
        passes, reward_model.Settings(c.reward_model.margin, c.reward_model.centering)
    ),
    "dpo": lambda passes, c: dpo.dpo(passes, dpo.Settings(**c.dpo)),
}


def online(config: ConfigDict, rollouts: Rollouts) -> Method:
    if rollouts.sampling.filtered:
        log.warning(
            "Top-k, top-p, a repetition penalty, beams or a temperature of 0 steer the sampler, but the loss "
            "scores the plain policy, so its gradient and the KL estimates are biased."
        )
    name = config.algorithm
    make, settings, default_kl = ONLINE[name]
    estimator = config[name].advantage_estimator
    estimator = estimator and hooks.estimator(estimator, f"{name}.advantage_estimator", 1 + (name == "ppo"))
    built = make(
        rollouts,
        settings(**{**config[name], "advantage_estimator": estimator}),
        KLPenalty(**{**config.kl, "estimator": hooks.kl_estimator(config, default_kl)}),
        Shaping(**config.score),
    )
    return _with_own_terms(config, built)


def offline(config: ConfigDict, roles: Roles) -> Method:
    c = config.train
    passes = Passes(roles, c.batch_size, c.rollout_microbatch_size, c.logits_chunk)
    return _with_own_terms(config, OFFLINE[config.algorithm](passes, config))


def _with_own_terms(config: ConfigDict, method: Method) -> Method:
    terms = hooks.loss_terms(method.terms, config.train.loss_terms)
    if method.stop and "approx_kl" not in terms:
        raise UserError(f"{config.algorithm}.stop_kl reads `approx_kl`, which train.loss_terms removes.")
    return dataclasses.replace(method, terms=terms)
