"""Makes the method that a config names."""

import dataclasses
import logging
from collections.abc import Callable
from typing import Any

from ml_collections import ConfigDict

from rlhf_jax.algorithms import coati, dpo, grpo, ilql, mixer, nlpo, ppo, reward_model, rloo, sft
from rlhf_jax.algorithms.pretraining import with_pretraining
from rlhf_jax.build import hooks
from rlhf_jax.config.checks import section
from rlhf_jax.data.examples import Examples
from rlhf_jax.errors import UserError
from rlhf_jax.generation.decoders import MaskRule
from rlhf_jax.kl_control import KLPenalty
from rlhf_jax.makers import with_maker
from rlhf_jax.method import Method
from rlhf_jax.models.pretrained import Pretrained
from rlhf_jax.passes import Passes
from rlhf_jax.rewards.returns import Returns
from rlhf_jax.rewards.shaping import Shaping
from rlhf_jax.rollout import Rollouts

log = logging.getLogger("rlhf_jax")

# Each method's function, settings and KL estimator. As a loss, k1 would have no gradient on average.
ONLINE: dict[str, tuple[Callable[..., Method], type, str]] = {
    "ppo": (ppo.ppo, ppo.Settings, "k1"),
    "nlpo": (ppo.ppo, ppo.Settings, "k1"),
    "coati": (coati.coati, coati.Settings, "k3"),
    "grpo": (grpo.grpo, grpo.Settings, "k3"),
    "rloo": (rloo.rloo, rloo.Settings, "k1"),
}
OFFLINE: dict[str, Callable[[Passes, ConfigDict, Any], Method]] = {
    "sft": lambda passes, c, _: sft.sft(passes),
    "reward_model": lambda passes, c, _: reward_model.reward_model(
        passes, reward_model.Settings(c.reward_model.margin, c.reward_model.centering)
    ),
    "dpo": lambda passes, c, _: dpo.dpo(passes, dpo.Settings(**c.dpo)),
    "ilql": lambda passes, c, returns: ilql.ilql(passes, filled(ilql.Settings, c.ilql), returns),
}


def online(config: ConfigDict, model: Pretrained, rollouts: Rollouts, texts: Examples | None) -> Method:
    """`texts` are those of the pretraining mix."""
    masked, sampling = config.algorithm == "nlpo", rollouts.sampling
    if (dataclasses.replace(sampling, top_k=0, top_p=1.0) if masked else sampling).filtered:
        log.warning(
            "Top-k, top-p, a repetition penalty, beams or a temperature of 0 steer the sampler, but the loss "
            "scores the plain policy, so its gradient and the KL estimates are biased."
        )
    (make, settings, default_kl), name = ONLINE[config.algorithm], section(config)
    own = dict(config[name])
    if estimator := own.get("advantage_estimator"):
        results = 2 if name == "ppo" else 1  # PPO's also gives returns
        own["advantage_estimator"] = hooks.estimator(estimator, f"{name}.advantage_estimator", results)
    built = make(
        rollouts,
        settings(**own),
        KLPenalty(**{**config.kl, "estimator": hooks.kl_estimator(config, default_kl)}),
        Shaping(**config.score),
    )
    if masked:
        c, special = config.nlpo, tuple(sorted({*rollouts.tokenizer.all_special_ids, *sampling.stop_tokens}))
        built = nlpo.nlpo(
            built, MaskRule(c.mask_type, c.top_mask, c.min_tokens_to_keep, special), c.refresh_every
        )
    built = with_own_terms(config, built)
    if config.mixer.length:
        built = mixer.with_mixer(built, mixer.Settings(**config.mixer), model.encode_continuation)
    if texts:
        c = config.pretraining
        built = with_pretraining(
            built, rollouts.passes, texts, batch_size=c.batch_size, coef=c.coef, seed=config.seed
        )
    if (maker := config.train.experience_maker) is not None:
        built = with_maker(
            built, hooks.guarded(hooks.function(maker, "train.experience_maker"), "train.experience_maker")
        )
    return built


def offline(config: ConfigDict, passes: Passes, returns: Returns | None) -> Method:
    """`returns` are ILQL's."""
    return with_own_terms(config, OFFLINE[config.algorithm](passes, config, returns))


def filled(settings: Any, values: ConfigDict) -> Any:
    """A dataclass, from a section of the config that has its fields among others."""
    return settings(**{field.name: values[field.name] for field in dataclasses.fields(settings)})


def with_own_terms(config: ConfigDict, method: Method) -> Method:
    terms = hooks.loss_terms(method.terms, config.train.loss_terms)
    if method.stop and "approx_kl" not in terms:
        raise UserError(f"{section(config)}.stop_kl reads `approx_kl`, which train.loss_terms removes.")
    return dataclasses.replace(method, terms=terms)
