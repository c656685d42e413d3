"""Builds the networks, data sets and rewards that a config names. No weights are loaded."""

import dataclasses
import functools
import logging
import math
import os
from typing import Any

import jax
from ml_collections import ConfigDict

from rlhf_jax import hooks
from rlhf_jax.config.checks import is_read
from rlhf_jax.config.sections import algorithm_of
from rlhf_jax.core.algorithm import Settings
from rlhf_jax.data.datasets import Datasets, DataSettings
from rlhf_jax.data.encoding import Context, Encoder, Kind
from rlhf_jax.episodes.chat import EpisodeEncoder
from rlhf_jax.episodes.run import Episodes
from rlhf_jax.errors import UserError
from rlhf_jax.networks import CriticSettings, ModelSettings, Networks
from rlhf_jax.rewards.scoring import Rewards
from rlhf_jax.rewards.settings import (
    RewardSettings,
    check_columns,
    make_metrics,
    make_rewards,
    prepare_models,
)
from rlhf_jax.run.arguments import Splits
from rlhf_jax.sampling.rules import GenerationSettings, Sampling
from rlhf_jax.settings import declared, from_config
from rlhf_jax.tasks import BUILTIN, TASKS

log = logging.getLogger("rlhf_jax")


def algorithm_settings(config: ConfigDict, convert: bool = False) -> Settings:
    """Returns the algorithm's settings. With `convert`, the user's functions that they name are imported."""
    algorithm = algorithm_of(config.algorithm)
    if algorithm.settings is None:
        return None
    name = algorithm.section if convert else None
    return from_config(algorithm.settings, config[algorithm.section], name, sections=config)


def task_settings(config: ConfigDict) -> Settings:
    cls = TASKS[config.task].settings
    return from_config(cls, config) if cls else None


def sampling_settings(config: ConfigDict) -> dict[str, Any]:
    return {name: config.generation[name] for name in declared(Sampling)}


def validates_by_sampling(config: ConfigDict) -> bool:
    """Returns True if validation generates text. Algorithms that train on their own samples always do."""
    evaluation = config.evaluation
    asked = evaluation.generate or evaluation.metrics or evaluation.distinct or config.reward.functions
    always = not is_read(config, "evaluation.generate")
    return algorithm_of(config.algorithm).generates and bool(asked or evaluation.pass_at or always)


def make_networks(config: ConfigDict) -> Networks:
    algorithm, model = algorithm_of(config.algorithm), from_config(ModelSettings, config.model)
    settings, critic = algorithm_settings(config), None
    if algorithm.critic:
        name = config.reward.classifier.name if config.critic.from_reward else config.critic.name
        critic = from_config(CriticSettings, config.critic, name=name)
        if not (name or critic.new_head) and os.path.isdir(exported := f"{model.name}_critic"):
            log.warning(
                f"The critic starts afresh. To go on with that of {model.name}, set critic.name={exported}."
            )
    if algorithm.networks:
        networks = algorithm.networks(model, critic, settings)
    else:
        networks = Networks.of_policy(model, critic)
    if algorithm.generates and networks.source.has_algorithm_heads and not networks.keeps_head:
        log.warning(
            f"{model.name} has heads that only the algorithm which trained them, such as 'ilql', uses."
        )
    for role, name in algorithm.frozen_roles(settings).items() if algorithm.frozen_roles else ():
        networks = networks.with_frozen(role, name)
    networks = networks.with_frozen("reference", config.reference.name)
    if every := config.reference.sync_every:
        following = dataclasses.replace(networks.roles["reference"], sync=(every, config.reference.sync_rate))
        networks = networks.with_role("reference", following)
    _ = networks.trained_shapes  # raises if the adapter settings do not fit the model
    return networks


def make_datasets(
    config: ConfigDict, splits: Splits, networks: Networks, episodes: Episodes | None, generating: bool
) -> Datasets:
    """Reads and tokenizes the data splits. If `generating` is true, only their prompts are read."""
    algorithm, settings = algorithm_of(config.algorithm), from_config(DataSettings, config.data)
    if config.environment.factory is not None and not settings.train and splits.get("train") is None:
        # An environment may write the prompts itself, and then needs no data.
        validation = settings.validation or "builtin:seeds/validation"
        settings = dataclasses.replace(settings, train="builtin:seeds/train", validation=validation)

    def make_encoder(
        context: Context, kind: Kind, pretraining: bool = False, scored: bool = False
    ) -> Encoder:
        """With `pretraining`, rows are read as plain text, unless the model or the task requires a prompt."""
        source, task = networks.source, TASKS[config.task]
        if pretraining and task.reads_plain_text and not source.arch.encoder:
            task = TASKS["prompts"]
        if pretraining:
            context = dataclasses.replace(context, response_field="pretraining.max_length")
        plain = Encoder(
            source,
            kind,
            task.prepare,
            settings.max_prompt_length,
            config[context.response_field],
            settings.truncation_side,
            context,
            settings.legacy_tokens,
        )
        if episodes and kind == "prompts":
            plain = EpisodeEncoder(**vars(plain), schemas=episodes.environments.schemas)
        if algorithm.encoder:
            return algorithm.encoder(plain, algorithm_settings(config))
        return task.encoder(plain, config.reward.functions if scored else (), task_settings(config))

    context = Context.of(role.model.arch for role in networks.roles.values())
    text_encoder = functools.partial(make_encoder, context, "demonstrations")
    if generating or validates_by_sampling(config) or config.evaluation.perplexity:
        context = dataclasses.replace(context, new_tokens=config.generation.max_new_tokens)
    encoder = make_encoder(context, "prompts" if generating else algorithm.data, scored=not generating)
    return Datasets(settings, splits, encoder, text_encoder, BUILTIN, config.evaluation.max_rows)


def make_scoring(
    config: ConfigDict, data: Datasets, episodes: Episodes | None, steps: int, generating: bool
) -> Rewards:
    """Returns the rewards and metrics. `--mode=generate` loads rewards only for best-of-n sampling."""
    algorithm, task, model = algorithm_of(config.algorithm), TASKS[config.task], config.model
    user, has_environment = hooks.UserValues(config.user.to_dict()), config.environment.factory is not None
    rewards, metrics = [], []
    if not generating or config.evaluation.best_of > 1:
        is_required = generating or (algorithm.online and algorithm.needs_reward)
        if is_required and not config.reward.functions and not has_environment:
            raise UserError(
                "reward.functions is empty. Name at least one reward, such as `my_rewards.py:score`."
            )
        settings = task_settings(config)
        of_task = {name: functools.partial(fn, settings, model.dtype) for name, fn in task.rewards.items()}
        rewards = make_rewards(
            from_config(RewardSettings, config.reward),
            of_task,
            user,
            dtype=model.dtype,
            attention=model.attention,
            quantize=model.quantize,
        )
        for split, examples in data.splits.items() if rewards else ():
            columns, win_rate = examples.summary.filled, config.evaluation.win_rate
            check_columns(rewards, split, columns, has_environment=has_environment, win_rate=win_rate)
        rewards = episodes.with_own(rewards) if episodes else rewards
    if algorithm.generates and data.splits:
        metrics = make_metrics(config.evaluation.metrics, task.metrics, user)
    # Old versions' runs are exempt from the check that responses fit the reward models, so they can resume.
    generation, check = from_config(GenerationSettings, config.generation), not config.data.legacy_tokens
    prompts = math.ceil(config.train.batch_size / jax.process_count())
    prepare_models([*rewards, *metrics], data, generation, prompts, check=check and algorithm.generates)
    rows = len(data.splits["train"]) if "train" in data.splits else math.inf
    return Rewards(rewards, data.encoder.model.tokenizer, metrics, steps, rows / config.train.batch_size)
