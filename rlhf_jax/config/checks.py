"""Refuses a config that cannot run, before anything loads."""

import itertools
from collections.abc import Iterator
from typing import Any

from ml_collections import ConfigDict

from rlhf_jax.algorithms import ALGORITHMS
from rlhf_jax.config.fields import flatten, unset_fields
from rlhf_jax.config.sections import algorithm_of, sections_for, settings_for
from rlhf_jax.core.algorithm import Algorithm
from rlhf_jax.episodes.environments import EnvironmentSettings
from rlhf_jax.errors import UserError
from rlhf_jax.evaluation.evaluate import EvaluationSettings
from rlhf_jax.sampling.rules import Sampling
from rlhf_jax.settings import from_config
from rlhf_jax.tasks import TASKS

# Prefixes of the config fields that are read only by some algorithms: those that generate text, those that
# train online, and those that have a critic.
_GENERATING = (
    *("generation.", "reward.", "evaluation.temperature", "evaluation.beams", "evaluation.best_of"),
    *("evaluation.responses_per_prompt", "evaluation.win_rate", "evaluation.metrics", "evaluation.distinct"),
    *("evaluation.perplexity", "evaluation.pass_at", "evaluation.lm_eval", "reference."),
)
_ONLINE = (
    *("kl.", "score.", "pretraining.", "mixer.", "rollout.", "train.experience_maker", "environment."),
    "data.uninformative_weight",
)
# The settings of the clipped losses, which some values of `rollout.correction` replace.
_CLIPPING = ("ppo.clip", "rloo.clip", "coati.clip", "grpo.clip", "grpo.cispo_cap", "grpo.sequence_ratio")
_CRITIC = ("critic.", "optimizer.critic_learning_rate")
# The config fields that work only with the library's own transformer, and not with a user's Flax module.
_NOT_FOR_FLAX = (
    *("model.lora_rank", "model.adapter_width", "model.trained_blocks", "model.added_tokens"),
    *("model.type_markers", "model.dtype", "model.quantize", "model.remat", "model.attention"),
    *("model.image_size", "model.train_vision", "critic.name", "critic.from_reward", "export.dtype"),
)


def check(config: ConfigDict, *, training: bool = True) -> None:
    """Raises a UserError for the first value, or combination of values, that cannot run."""
    algorithm, settings = algorithm_of(config.algorithm), settings_for(config.algorithm)
    for name, value in flatten(config).items():
        settings[name].check(name, value)
    changed = _changed(config)
    for name in changed:
        if not is_read(config, name):
            raise UserError(f"{name} is set, but the algorithm {algorithm.name!r} does not read it.")
    sections, unmet = _sections(config), _unmet_needs(config)
    if config.model.module is not None and (refused := [x for x in changed if x in _NOT_FOR_FLAX]):
        raise UserError(
            f"A Flax module computes in its own way and trains all its weights, so it does not support "
            f"{' or '.join(refused)}. Restore the default: "
            f"{', '.join(f'{name} = {settings[name].default!r}' for name in refused)}."
        )
    for name in changed:
        needs = settings[name].needs
        if needs and not needs[0](sections[name.partition(".")[0]]):
            raise UserError(f"{name} has no effect {needs[1]}.")
        if name in unmet:
            raise UserError(f"{name} has no effect {unmet[name]}.")
    conflicts = [_algorithm_conflicts(config, algorithm, training), _rewriting_conflicts(config, algorithm)]
    if algorithm.generates:
        conflicts.append(_generation_conflicts(config, training))
    if algorithm.online:
        conflicts.append(_rollout_conflicts(config, training))
    if algorithm.critic:
        conflicts.append(_critic_conflicts(config))
    if "nlpo" in algorithm.sections:
        conflicts.append(_token_mask_conflicts(config))
    for name, section in sections.items():
        if hasattr(section, "conflicts") and is_read(config, f"{name}."):
            conflicts.append(section.conflicts(config, training))
    if message := next(itertools.chain(*conflicts), None):
        raise UserError(message)


def without_effect(config: ConfigDict) -> Iterator[str]:
    """Yields warnings about fields that have no effect. These are not errors, as a recipe may set them."""
    changed = _changed(config)
    for prefix, section in _sections(config).items():
        if hasattr(section, "idle") and is_read(config, f"{prefix}."):
            for names, reason in section.idle():
                if idle := [f"{prefix}.{name}" for name in names if f"{prefix}.{name}" in changed]:
                    yield f"{', '.join(idle)} {'has' if len(idle) == 1 else 'have'} no effect {reason}."
    if config.rollout.correction in ("dppo", "centered"):
        for name in (x for x in changed if x.startswith(_CLIPPING)):
            yield f"{name} has no effect, as rollout.correction replaces the clipped loss."


def is_read(config: ConfigDict, name: str) -> bool:
    """Whether the config's algorithm or task reads this field."""
    algorithm = algorithm_of(config.algorithm)
    if name.startswith(algorithm.ignores):
        return False
    if any(name.startswith(task.reads(config.reward.functions)) for task in TASKS.values()):
        return True
    is_particular = any(name.startswith(_particular(other)) for other in ALGORITHMS.values())
    return not is_particular or name.startswith(_particular(algorithm))


def _particular(algorithm: Algorithm) -> tuple[str, ...]:
    """Returns the config fields and sections, such as `ppo.`, that `algorithm` reads and others do not."""
    prefixes = [*algorithm.reads, *(f"{name}." for name in algorithm.sections)]
    if algorithm.generates:
        prefixes += _GENERATING
    if algorithm.online:
        prefixes += _ONLINE
    elif algorithm.generates:
        prefixes.append("evaluation.generate")
    if algorithm.critic:
        prefixes += _CRITIC
    if algorithm.data != "prompts":
        prefixes.append("data.max_completion_length")
    return tuple(prefixes)


def _sections(config: ConfigDict) -> dict[str, Any]:
    """Builds each config section's settings dataclass, whose constructor validates the values."""
    classes = sections_for(config.algorithm)
    return {name: from_config(cls, config[name], sections=config) for name, cls in classes.items()}


def _changed(config: ConfigDict) -> list[str]:
    """Returns the fields that were set to something other than the algorithm's default."""
    defaults = {name: x.default for name, x in settings_for(config.algorithm).items()}
    defaults.update(algorithm_of(config.algorithm).defaults)
    unset = unset_fields(config)

    def is_default(name: str) -> bool:
        value, default = config[name], defaults[name]
        # Avoid `value == None`, which is elementwise if the value is an array.
        return value is default or (default is not None and value == default)

    return [name for name in defaults if name not in unset and not is_default(name)]


def _algorithm_conflicts(c: ConfigDict, algorithm: Algorithm, training: bool) -> Iterator[str]:
    if algorithm.kl_in_loss and c.kl.controller != "fixed":
        yield f"The KL term of {algorithm.name} has a fixed weight. Set kl.controller to 'fixed'."
    if c.kl.importance_weighted and not algorithm.kl_in_loss:
        yield f"kl.importance_weighted is for a KL term in the loss, which {algorithm.name} does not have."
    if c.reference.sync_every and c.reference.name:
        yield "A reference that follows the policy starts as its copy. Unset reference.name or sync_every."
    if not (training and algorithm.online):
        return
    if (algorithm.compares_responses or c.score.center_groups) and from_config(Sampling, c.generation).greedy:
        yield (
            "A greedy sampler gives a prompt the same response every time, so a group teaches nothing. "
            "Raise generation.temperature, top_k or top_p."
        )
    if algorithm.compares_responses and c.generation.responses_per_prompt == 1:
        yield f"{algorithm.name} compares a prompt's responses. Raise generation.responses_per_prompt."
    batch, minibatches = c.train.batch_size, c[algorithm.section].minibatches
    if batch % minibatches:
        divisors = [n for n in range(1, min(batch, 1024) + 1) if batch % n == 0]
        yield (
            f"{algorithm.section}.minibatches = {minibatches} does not divide train.batch_size = {batch}. "
            f"Choose one of {divisors}."
        )


def _unmet_needs(c: ConfigDict) -> dict[str, str]:
    """Returns the fields that have no effect in this config, each with a reason such as "without beams"."""
    unmet = {}
    if not c.reward.functions and c.environment.factory is None:
        unmet["evaluation.best_of"] = unmet["evaluation.win_rate"] = "without reward.functions"
    if c.generation.beams == 1 and (c.evaluation.beams or 1) == 1:
        unmet["generation.length_penalty"] = "without beams"
    if not c.model.lora_rank:
        unmet["export.adapter_only"] = "without model.lora_rank"
    algorithm = algorithm_of(c.algorithm)
    has_users_loss = c.train.loss_terms or algorithm not in ALGORITHMS.values()
    if not (algorithm.measure or (algorithm.online and c.kl.coef) or has_users_loss):
        unmet["reference.sync_every"] = "unless training reads the reference, as in DPO or with a kl.coef"
    if c.task != "rewriting":
        unmet["rewriting.history_length"] = "without a rewriter"
    if "reader" not in c.reward.functions:
        unmet["rewriting.references"] = unmet["rewriting.subtract_original"] = "without the reward 'reader'"
    return unmet


def _generation_conflicts(c: ConfigDict, training: bool) -> Iterator[str]:
    if training and c.generation.responses_per_prompt > c.generation.beams > 1:
        yield (
            "Beam search gives at most as many responses as it has beams. Raise generation.beams, or "
            "lower generation.responses_per_prompt."
        )
    evaluation = from_config(EvaluationSettings, c.evaluation)
    sampling = evaluation.sampling(from_config(Sampling, c.generation))
    if evaluation.group(c.generation.responses_per_prompt) > sampling.beams > 1:
        yield (
            "Beam search gives at most as many responses as it has beams. Raise generation.beams or "
            "evaluation.beams, or lower responses_per_prompt in the same section."
        )
    if evaluation.best_of > 1 and sampling.beams == 1 and sampling.temperature < 0.05:
        yield "evaluation.best_of needs samples that differ. Set evaluation.temperature to 0.05 or more."


def _rollout_conflicts(c: ConfigDict, training: bool) -> Iterator[str]:
    group_size = c.generation.responses_per_prompt
    multi_turn = from_config(EnvironmentSettings, c.environment).enabled
    single_turn_only = {
        "mixer.length": c.mixer.length,
        "evaluation.beams": (c.evaluation.beams or 1) > 1,
        "evaluation.win_rate": c.evaluation.win_rate,
    }
    for name, used in single_turn_only.items():
        if multi_turn and used:
            yield f"{name} is for single turns. Unset it, or environment.tools and environment.factory."
    if training and c.score.missing_eos_score is not None and from_config(Sampling, c.generation).never_stops:
        yield (
            "generation.min_new_tokens lets no response stop, so score.missing_eos_score would leave "
            "nothing to learn from. Lower the first, or unset the second."
        )
    if training and c.score.center_groups and group_size == 1:
        yield (
            "score.center_groups would make every score 0 with generation.responses_per_prompt = 1. "
            "Sample several responses, or set it to false."
        )
    if training and c.kl.controller == "horizon" and 0.2 * c.train.batch_size * group_size >= c.kl.horizon:
        yield (
            f"kl.horizon = {c.kl.horizon} lets one rollout take the KL weight to 0 or below. Raise it "
            "above a fifth of a rollout's responses."
        )
    if c.rollout.dynamic_batches > 1 and (group_size == 1 or c.mixer.length):
        yield "rollout.dynamic_batches needs generation.responses_per_prompt above 1, and no MIXER."
    if c.data.uninformative_weight < 1 and (group_size == 1 or c.train.experience_maker is not None):
        yield "data.uninformative_weight needs several responses per prompt, and no train.experience_maker."
    for name in ("lag", "devices", "correction", "sampler_cap"):
        if c.rollout[name] and c.train.experience_maker is not None:
            yield f"rollout.{name} needs the library's own sampling, so it takes no train.experience_maker."
    if c.rollout.correction == "centered" and c.generation.beams > 1:
        yield "Score centering needs sampled rollouts. Set generation.beams to 1."
    if c.mixer.length and not c.mixer.min_length <= c.mixer.length < c.generation.max_new_tokens:
        yield (
            f"mixer.length is {c.mixer.length}, but must be at least mixer.min_length = {c.mixer.min_length} "
            f"and below generation.max_new_tokens = {c.generation.max_new_tokens}."
        )


def _critic_conflicts(c: ConfigDict) -> Iterator[str]:
    if (c.critic.name or c.critic.from_reward) and c.critic.trunk == "shared":
        yield "A critic that starts from a reward model needs critic.trunk = 'separate'."
    if c.critic.from_reward and (c.critic.name or not c.reward.classifier.name):
        yield (
            "critic.from_reward starts the critic from reward.classifier.name. Set that, and unset "
            "critic.name."
        )


def _token_mask_conflicts(c: ConfigDict) -> Iterator[str]:
    if c.generation.beams > 1:
        yield "NLPO's mask needs sampled rollouts. Set generation.beams to 1, or use evaluation.beams."
    if c.nlpo.mask_evaluation and (c.evaluation.beams or 1) > 1:
        yield "Beam search cannot apply NLPO's mask. Unset evaluation.beams or nlpo.mask_evaluation."


def _rewriting_conflicts(c: ConfigDict, algorithm: Algorithm) -> Iterator[str]:
    reader_rewards, reader_trains = "reader" in c.reward.functions, algorithm.section == "reader"
    if (reader_rewards or reader_trains) and c.task != "rewriting":
        yield f"The reader belongs to the task 'rewriting', but the task is {c.task!r}."
    if reader_rewards and not c.reader.name:
        yield "reward.functions has 'reader', so reader.name must name an extractive QA checkpoint."
    if reader_trains and c.reader.name:
        yield "reader.name is for the reward 'reader'; the reader to train is model.name."
