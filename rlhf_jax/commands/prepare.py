"""Turns a config into a run, in the order of `prepare`. No weight is loaded, so mistakes show at once."""

import dataclasses
import functools
import logging
import math
import os
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
from ml_collections import ConfigDict

from rlhf_jax import hooks
from rlhf_jax.algorithms.mixer import with_mixer
from rlhf_jax.algorithms.pretraining import with_pretraining
from rlhf_jax.arrays.coefficients import UserValues
from rlhf_jax.arrays.estimates import Estimates, figures
from rlhf_jax.commands.memory import Hardware, Memory, Shape
from rlhf_jax.config.checks import is_read
from rlhf_jax.config.fields import algorithm_of, complete, override
from rlhf_jax.data.datasets import Datasets, DataSettings
from rlhf_jax.data.encoding import Context, Encoder, Kind
from rlhf_jax.episodes.chat import EpisodeEncoder
from rlhf_jax.episodes.environments import EnvironmentSettings
from rlhf_jax.episodes.run import Episodes
from rlhf_jax.errors import UserError
from rlhf_jax.evaluation import baselines
from rlhf_jax.evaluation.perplexity import of_references
from rlhf_jax.evaluation.samples import SampleEvaluator
from rlhf_jax.evaluation.selection import Selection
from rlhf_jax.evaluation.settings import EvaluationSettings
from rlhf_jax.hf.pretrained import Pretrained
from rlhf_jax.rewards.neural import ModelReward
from rlhf_jax.rewards.scoring import Reward
from rlhf_jax.rewards.settings import RewardSettings, check_columns, check_lengths, make_metrics, make_rewards
from rlhf_jax.rl.algorithm import Setup
from rlhf_jax.rl.makers import with_maker
from rlhf_jax.rl.method import Evaluator, Method, Term, response_mean, with_user_terms
from rlhf_jax.rl.networks import CriticSettings, ModelSettings, Networks
from rlhf_jax.rl.offline import offline
from rlhf_jax.rl.online import online
from rlhf_jax.rl.passes import Passes
from rlhf_jax.rl.rollout_options import corrected
from rlhf_jax.sampling.respond import sampling_for
from rlhf_jax.sampling.rules import Sampling
from rlhf_jax.settings import declared, from_config
from rlhf_jax.tasks import BUILTIN, TASKS
from rlhf_jax.training.loop import Loop, TrainSettings
from rlhf_jax.training.optimizer import AdamW

log = logging.getLogger("rlhf_jax")


@dataclass(frozen=True)
class SizedSetup(Setup):
    optimizer: AdamW
    memory: Memory


@dataclass(frozen=True)
class Run(SizedSetup):
    evaluators: list[Evaluator]
    loop: Loop


def prepare(config: ConfigDict, splits: Mapping[str, Any]) -> Run:
    """`splits` are those to read, each with its rows, or with None for the config's."""
    hooks.refuse_placeholder(config.optimizer.custom, "optimizer.custom")
    setup = set_up(config, splits)
    method = make_method(setup)
    for field, examples in setup.data.by_field.items() if config.data.check_memory else ():
        setup.memory.refuse_longest_row(examples, trained=field in ("data.train", "pretraining.data"))
    c, data, lower = config.evaluation, setup.data, config.evaluation.lower_is_better
    if lower is None:
        lower = (c.best_metric or "").split("/")[0] in ("loss", "perplexity", "teacher_kl")
    every = _steps_of(c.every_epochs, config, data) if c.every_epochs else c.every
    train = from_config(TrainSettings, config.train)
    selection = Selection(every, c.best_metric, lower, c.patience)
    loop = Loop(method, setup.optimizer, data.splits["train"], train, selection, config.seed)
    return Run(**vars(setup), evaluators=make_evaluators(setup, method), loop=loop)


def set_up(
    config: ConfigDict, splits: Mapping[str, Any], generating: bool = False, hardware: Hardware | None = None
) -> SizedSetup:
    """Networks, data, rewards, sizes and rollouts. A run that is only `generating` reads only prompts."""
    algorithm, train, generation = algorithm_of(config.algorithm), config.train, config.generation
    settings, networks = algorithm.settings_in(config), plan_networks(config)

    kind = "prompts" if generating else algorithm.data
    episodes = _episodes(config, networks.source)
    context = Context.of(role.model.arch for role in networks.roles.values())
    text_encoder = functools.partial(_encoder, config, networks.source, episodes, context, "demonstrations")
    if generating or _validates_by_sampling(config) or config.evaluation.perplexity:
        context = dataclasses.replace(context, new_tokens=generation.max_new_tokens)
    encoder = _encoder(config, networks.source, episodes, context, kind, scored=not generating)
    data_settings = from_config(DataSettings, _with_seeds(config, splits).data)
    data = Datasets(data_settings, splits, encoder, text_encoder, BUILTIN, config.evaluation.max_rows)

    samples, unscored = algorithm.online or generating, generating and config.evaluation.best_of == 1
    required = samples and (generating or algorithm.needs_reward) and config.environment.factory is None
    rewards = [] if unscored else _rewards(config, data, required=required)
    rewards = episodes.with_own(rewards) if episodes and not unscored else rewards
    optimizer = _optimizer(config, data)

    first = next(iter(data.splits.values()), None)
    prompt, response = (first.width, first.response_width) if first else data.encoder.longest
    shape = Shape(train.batch_size, 2 if kind == "pairs" else 1, prompt, response)
    if samples:
        shape = shape._replace(group=generation.responses_per_prompt, response=generation.max_new_tokens)
    models: list[Any] = [reward.fn for reward in rewards if isinstance(reward.fn, ModelReward)]
    columns = first.summary.numeric if first else ()
    memory = Memory(config, networks, optimizer, models, shape, hardware or Hardware.here(), columns)
    layout, sample_rows, measure_rows, reward_rows, _ = memory.sizes
    for model, rows in zip(models, reward_rows, strict=True):
        model.rows = rows
    sizes = measure_rows, train.logits_chunk, train.pack_tokens, train.batch_size, sample_rows
    passes = Passes(networks, *sizes, layout, whole_groups=algorithm.online and not algorithm.splits_groups)

    user = UserValues(config.user.to_dict())
    rollouts, measure = None, algorithm.measure if algorithm.online else None
    if algorithm.generates:
        rollouts = algorithm.rollouts(
            passes,
            sampling_for(networks.source, **sampling_settings(config)),
            generation.responses_per_prompt,
            rewards,
            make_metrics(config.evaluation.metrics, TASKS[config.task].metrics, user) if splits else [],
            optimizer.steps,
            with_reference=config.kl.coef > 0 and "kl." not in algorithm.ignores,
            measure_more=(lambda now, batch: measure(now, batch, settings)) if measure else None,
            steps_per_epoch=len(data.splits["train"]) / train.batch_size
            if "train" in data.splits
            else math.inf,
            episodes=episodes,
            keeps_sampler_logprobs=bool(config.rollout.sampler_cap),
        )
    if rollouts and not config.data.legacy_tokens:  # a stored run cannot lower its limits, and must resume
        check_lengths([*rewards, *rollouts.metrics], data.splits, networks.source, generation.max_new_tokens)
    return SizedSetup(config, algorithm, settings, networks, data, passes, rollouts, user, optimizer, memory)


def plan_networks(config: ConfigDict) -> Networks:
    algorithm = algorithm_of(config.algorithm)
    model, settings = from_config(ModelSettings, config.model), algorithm.settings_in(config)
    if algorithm.networks:
        networks = algorithm.networks(model, settings)
    else:
        name = config.reward.classifier.name if config.critic.from_reward else config.critic.name
        critic = from_config(CriticSettings, config.critic, name=name) if algorithm.critic else None
        networks = algorithm.amend_networks(Networks.plan(model, critic), config)
        if critic and not (name or critic.new_head) and os.path.isdir(beside := f"{model.name}_critic"):
            log.warning(
                f"The critic starts afresh. To go on with that of {model.name}, set critic.name={beside}."
            )
        if networks.source.has_algorithm_heads:
            log.warning(f"{model.name} has ILQL's heads, which only the algorithm 'ilql' uses.")
    for role, name in algorithm.frozen_roles(settings).items() if algorithm.frozen_roles else ():
        networks = networks.with_frozen(role, name)
    return networks.with_frozen("reference", config.reference.name).checked()


def make_method(setup: Setup) -> Method:
    """The algorithm's own, with the user's loss terms and the options that any online algorithm takes."""
    config, algorithm = setup.config, setup.algorithm
    setup = dataclasses.replace(setup, settings=algorithm.settings_in(config, convert=True))
    method = (algorithm.build or (online if algorithm.online else offline))(setup)
    terms, policy = dict(method.terms), setup.networks.roles.get("policy")
    if policy and any(block.experts for block in policy.model.arch.blocks):
        terms["router_load"] = Term(lambda now, _: now.router_load, 0, response_mean)
    terms = with_user_terms(terms, config.train.loss_terms, setup.user)
    if cap := config.rollout.sampler_cap:
        if "policy" not in terms:
            raise UserError(
                f"rollout.sampler_cap weights the term `policy`, but the terms are {list(terms)}."
            )
        terms["policy"] = corrected(terms["policy"], cap)
    method = dataclasses.replace(method, terms=terms)
    if method.stop and "approx_kl" not in method.terms:
        raise UserError(f"{algorithm.section}.stop_kl reads `approx_kl`, which train.loss_terms removes.")
    if config.mixer.length:
        method = with_mixer(method, setup)
    if config.pretraining.data and "train" in setup.data.splits:
        method = with_pretraining(method, setup)
    if (maker := config.train.experience_maker) is not None:
        name = "train.experience_maker"
        method = with_maker(method, hooks.guarded(hooks.function(maker, name), name))
    return method


def make_evaluators(setup: Setup, method: Method | None) -> list[Evaluator]:
    config, held_out, found = setup.config, setup.data.held_out, []
    # Episodes may be validated on bare prompts, which have no loss.
    has_loss = setup.algorithm.data != "episodes" or any(x.index["response"].any() for x in held_out.values())
    if method and method.evaluator and has_loss:
        found.append(method.evaluator)
    if _validates_by_sampling(config):
        samples, rewards = sample_evaluator(setup), setup.rollouts.rewards
        found.append(TASKS[config.task].evaluator(samples, rewards, setup.data, _task_settings(config)))
    if config.evaluation.perplexity:
        length = config.generation.max_new_tokens
        found.append(of_references(setup.passes, held_out, length, setup.data.encoder))
    return found


def measure_baselines(setup: Setup) -> dict[str, dict[str, float]]:
    """The figures of each trivial rule on the validation set."""
    config, rows = setup.config, setup.data.splits["validation"]
    found: dict[str, Estimates] = {}
    if config.evaluation.baselines and setup.algorithm.data == "pairs":
        found |= baselines.longer_side(rows)
    if config.evaluation.baselines and _validates_by_sampling(config) and config.environment.factory is None:
        found |= baselines.fixed_answers(TASKS[config.task].baselines, setup.rollouts, rows)
    return {name: figures(x) for name, x in found.items()}


def sample_evaluator(setup: Setup) -> SampleEvaluator:
    settings = from_config(EvaluationSettings, setup.config.evaluation)
    return SampleEvaluator.of(setup.rollouts, settings, setup.config.seed)


def sampling_settings(config: ConfigDict) -> dict[str, Any]:
    return {name: config.generation[name] for name in declared(Sampling)}


def _episodes(config: ConfigDict, source: Pretrained) -> Episodes | None:
    settings = from_config(EnvironmentSettings, config.environment)
    if not settings.enabled:
        return None
    return Episodes.of(
        source, settings, sampling_for(source, **sampling_settings(config)), config.data.max_prompt_length
    )


def _with_seeds(config: ConfigDict, splits: Mapping[str, Any]) -> ConfigDict:
    """An environment may write the prompts itself, and then needs no data."""
    if config.environment.factory is None or config.data.train or splits.get("train") is not None:
        return config
    validation = config.data.validation or "builtin:seeds/validation"
    return override(complete(config), {"data.train": "builtin:seeds/train", "data.validation": validation})


def _encoder(
    config: ConfigDict,
    source: Pretrained,
    episodes: Episodes | None,
    context: Context,
    kind: Kind,
    pretraining: bool = False,
    scored: bool = False,
) -> Encoder:
    """For the `pretraining` mix, rows are plain text, unless the model or the task needs a prompt."""
    c, task = config.data, TASKS[config.task]
    if pretraining and task.reads_plain_text and not source.arch.encoder:
        task = TASKS["prompts"]
    if pretraining:
        context = dataclasses.replace(context, response_field="pretraining.max_length")
    limits = c.max_prompt_length, config[context.response_field]
    plain = Encoder(source, kind, task.prepare, *limits, c.truncation_side, context, c.legacy_tokens)
    if episodes and kind == "prompts":
        plain = EpisodeEncoder(**vars(plain), schemas=episodes.environments.schemas)
    if (algorithm := algorithm_of(config.algorithm)).encoder:
        return algorithm.encoder(plain, algorithm.settings_in(config))
    return task.encoder(plain, config.reward.functions if scored else (), _task_settings(config))


def _task_settings(config: ConfigDict) -> Any:
    cls = TASKS[config.task].settings
    return from_config(cls, config) if cls else None


def _rewards(config: ConfigDict, data: Datasets, *, required: bool) -> list[Reward]:
    if required and not config.reward.functions:
        raise UserError("reward.functions is empty. Name at least one reward, such as `my_rewards.py:score`.")
    dtype, makers = jnp.dtype(config.model.dtype), TASKS[config.task].rewards
    rewards = make_rewards(
        from_config(RewardSettings, config.reward),
        {name: functools.partial(make, _task_settings(config), dtype) for name, make in makers.items()},
        UserValues(config.user.to_dict()),
        dtype=dtype,
        attention=config.model.attention,
        pack=config.train.pack_tokens,
    )
    options = {
        "has_environment": config.environment.factory is not None,
        "win_rate": config.evaluation.win_rate,
    }
    for split, examples in data.splits.items() if rewards else ():
        check_columns(rewards, split, examples.summary.filled, **options)
    return rewards


def _optimizer(config: ConfigDict, data: Datasets) -> AdamW:
    epochs, warmup, has_rows = config.train.epochs, config.optimizer.warmup_steps, "train" in data.splits
    steps = _steps_of(epochs, config, data) if epochs and has_rows else config.train.steps or 1
    if (has_rows or not epochs) and warmup >= steps:
        raise UserError(f"optimizer.warmup_steps = {warmup} would outlast the {steps} steps.")
    if hooks.is_placeholder(config.optimizer.custom):  # `prepare` refuses it, and other modes do not need it
        return AdamW(steps=steps)
    return from_config(AdamW, config.optimizer, "optimizer", steps=steps)


def _steps_of(epochs: float, config: ConfigDict, data: Datasets) -> int:
    return math.ceil(epochs * len(data.splits["train"]) / config.train.batch_size)


def _validates_by_sampling(config: ConfigDict) -> bool:
    """An algorithm that generates and does not read `evaluation.generate` always does."""
    c = config.evaluation
    asked = c.generate or c.metrics or c.distinct or config.reward.functions
    always = not is_read(config, "evaluation.generate")
    return algorithm_of(config.algorithm).generates and bool(asked or always)
