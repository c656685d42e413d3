"""Joins networks, data and hooks into the method, the loop and the evaluator."""

import dataclasses
import logging
import math
from collections.abc import Callable
from typing import Any

from ml_collections import ConfigDict

from rlhf_jax.algorithms import grpo, ppo, rloo
from rlhf_jax.build import hooks
from rlhf_jax.data.prompts import Prompts
from rlhf_jax.errors import UserError
from rlhf_jax.generation.respond import sampling_for
from rlhf_jax.kl_control import KLPenalty
from rlhf_jax.method import Method
from rlhf_jax.models.pretrained import Pretrained
from rlhf_jax.networks import Networks, Tuning
from rlhf_jax.rewards.scoring import Reward
from rlhf_jax.rewards.shaping import Shaping
from rlhf_jax.rollout import Rollouts
from rlhf_jax.tasks import TASKS
from rlhf_jax.training.evaluation import Evaluator
from rlhf_jax.training.loop import Loop
from rlhf_jax.training.optimizer import AdamW

log = logging.getLogger("rlhf_jax")

# Each algorithm's function, its settings, and its KL estimator. As a loss, k1 would have no gradient on average.
METHODS: dict[str, tuple[Callable[..., Method], type, str]] = {
    "ppo": (ppo.ppo, ppo.Settings, "k1"),
    "grpo": (grpo.grpo, grpo.Settings, "k3"),
    "rloo": (rloo.rloo, rloo.Settings, "k1"),
}


def total_steps(config: ConfigDict, data: Prompts) -> int:
    c = config.train
    return c.steps if c.epochs is None else math.ceil(c.epochs * len(data) / c.batch_size)


def networks(config: ConfigDict) -> Networks:
    c = config.model
    return Networks.plan(
        Pretrained(c.name, added_tokens=c.added_tokens),
        Tuning(**{field.name: c[field.name] for field in dataclasses.fields(Tuning)}),
        dtype=c.dtype,
        remat=c.remat,
        trunk=config.critic.trunk if config.algorithm == "ppo" else None,
        critic_name=config.critic.name,
        zero_head=config.critic.zero_head,
    )


def generation_settings(config: ConfigDict) -> dict[str, Any]:
    return {name: value for name, value in config.generation.items() if name != "responses_per_prompt"}


def rollouts(
    config: ConfigDict, networks: Networks, width: int, steps: int, *, scored: bool = True
) -> Rollouts:
    source = networks.sources["base"]
    for role in networks.roles.values():
        role.model.check_length(width, config.generation.max_new_tokens)
    return Rollouts(
        networks.roles,
        source.tokenizer,
        sampling_for(source, **generation_settings(config)),
        config.generation.responses_per_prompt,
        hooks.rewards(config) if scored else [],
        [Reward(name, fn) for name, fn in TASKS[config.task].metrics.items()],
        steps,
        config.train.rollout_microbatch_size,
        config.train.logits_chunk,
        with_reference=config.algorithm == "ppo" or config.kl.coef > 0,
    )


def evaluator(config: ConfigDict, training: Rollouts) -> Evaluator:
    """With the settings of training, it runs the very same programs, so nothing more compiles."""
    own = {name: value for name, value in config.evaluation.items() if value is not None}
    group = own.pop("responses_per_prompt", training.group)
    changed = dataclasses.replace(
        training, sampling=dataclasses.replace(training.sampling, **own), group=group
    )
    size = max(config.train.batch_size * training.group // group, 1)
    return Evaluator(training if changed == training else changed, size, config.seed)


def method(config: ConfigDict, rollouts: Rollouts) -> Method:
    if rollouts.sampling.filtered:
        log.warning(
            "Top-k, top-p, a repetition penalty, beams or a temperature of 0 steer the sampler, but the loss "
            "scores the plain policy, so its gradient and the KL estimates are biased."
        )
    name = config.algorithm
    make, settings, default_kl = METHODS[name]
    estimator = config[name].advantage_estimator
    estimator = estimator and hooks.function(estimator, f"{name}.advantage_estimator")
    built = make(
        rollouts,
        settings(**{**config[name], "advantage_estimator": estimator}),
        KLPenalty(**{**config.kl, "estimator": hooks.kl_estimator(config, default_kl)}),
        Shaping(**config.score),
    )
    terms = hooks.loss_terms(built.terms, config.train.loss_terms)
    if built.stop and "approx_kl" not in terms:
        raise UserError(f"{name}.stop_kl reads `approx_kl`, which train.loss_terms removes.")
    return dataclasses.replace(built, terms=terms)


def loop(config: ConfigDict, method: Method, data: Prompts) -> Loop:
    c, settings, steps = config.train, dict(config.optimizer.items()), total_steps(config, data)
    custom = settings.pop("custom")
    adamw = AdamW(steps, **settings)
    return Loop(
        method,
        adamw.transformation() if custom is None else hooks.custom_optimizer(custom),
        data,
        seed=config.seed,
        steps=steps,
        batch_size=c.batch_size,
        microbatch_size=c.microbatch_size,
        checkpoint_every=c.checkpoint_every,
        samples_every=config.log.samples_every,
        max_bad_updates=c.max_bad_updates,
        learning_rate=None if custom else lambda step: adamw.learning_rate * float(adamw.fraction(step)),
    )
