"""Refuses a config that cannot run, before anything loads."""

import itertools
from collections.abc import Iterator
from typing import Any

from ml_collections import ConfigDict

from rlhf_jax.algorithms import ALGORITHMS
from rlhf_jax.config.defaults import unset_fields
from rlhf_jax.config.fields import algorithm_of, base_config, flatten, sections_for, settings_for
from rlhf_jax.config.loading import complete
from rlhf_jax.errors import UserError
from rlhf_jax.rl.algorithm import Algorithm
from rlhf_jax.sampling.rules import Sampling
from rlhf_jax.settings import from_config
from rlhf_jax.tasks import TASKS

# The starts of the field names that only some kinds of algorithm read.
_GENERATING = (
    *("generation.", "reward.", "evaluation.temperature", "evaluation.beams", "evaluation.best_of"),
    *("evaluation.responses_per_prompt", "evaluation.win_rate", "evaluation.metrics", "evaluation.distinct"),
    *("evaluation.perplexity", "reference."),
)
_ONLINE = ("kl.", "score.", "pretraining.", "mixer.", "rollout.", "train.experience_maker", "environment.")
_CRITIC = ("critic.", "optimizer.critic_learning_rate")


def check(config: ConfigDict, *, training: bool = True) -> None:
    algorithm, settings = algorithm_of(config.algorithm), settings_for(config.algorithm)
    values = flatten(complete(config))
    for name, value in values.items():
        settings[name].check(name, value)
    changed = _changed(config)
    for name in changed:
        if not is_read(config, name):
            raise UserError(f"{name} is set, but the algorithm {algorithm.name!r} does not read it.")
    for name in changed:
        if (needs := settings[name].needs) and not needs[0](config):
            raise UserError(f"{name} has no effect {needs[1]}.")
    sections: list[Any] = [
        from_config(cls, config[name])
        for name, cls in sections_for(config.algorithm).items()
        if is_read(config, f"{name}.")
    ]
    conflicts = [_algorithm_conflicts(config, algorithm, training)]
    conflicts += [x.conflicts(config, training) for x in sections if hasattr(x, "conflicts")]
    if message := next(itertools.chain(*conflicts), None):
        raise UserError(message)


def without_effect(config: ConfigDict) -> Iterator[str]:
    """Warnings, rather than errors: a recipe may have set the field that a user's own choice makes idle."""
    changed = _changed(config)
    for section, cls in sections_for(config.algorithm).items():
        if hasattr(cls, "idle") and is_read(config, f"{section}."):
            found: Any = from_config(cls, config[section])
            for names, reason in found.idle():
                if idle := [f"{section}.{name}" for name in names if f"{section}.{name}" in changed]:
                    yield f"{', '.join(idle)} {'has' if len(idle) == 1 else 'have'} no effect {reason}."


def is_read(config: ConfigDict, name: str) -> bool:
    """Whether the config's algorithm or task reads this field."""
    algorithm = algorithm_of(config.algorithm)
    if name.startswith(algorithm.ignores):
        return False
    own = (*_particular(algorithm), *(x for task in TASKS.values() for x in task.reads(config)))
    return name.startswith(own) or not any(name.startswith(_particular(x)) for x in ALGORITHMS.values())


def _particular(algorithm: Algorithm) -> tuple[str, ...]:
    """The fields that it reads, of those that not every algorithm does."""
    found = [*algorithm.reads, *(f"{name}." for name in algorithm.sections)]
    found += _GENERATING * algorithm.generates + _ONLINE * algorithm.online + _CRITIC * algorithm.critic
    found += ["evaluation.generate"] * (algorithm.generates and not algorithm.online)
    return (*found, *["data.max_completion_length"] * (algorithm.data != "prompts"))


def _changed(config: ConfigDict) -> list[str]:
    """The fields that were set to something other than their defaults."""
    defaults, unset = flatten(base_config(config.algorithm)), unset_fields(config)
    return [
        name
        for name, value in flatten(config).items()
        if name in defaults and name not in unset and value is not defaults[name]
        if defaults[name] is None or value != defaults[name]
    ]


def _algorithm_conflicts(c: ConfigDict, algorithm: Algorithm, training: bool) -> Iterator[str]:
    if algorithm.kl_in_loss and c.kl.controller != "fixed":
        yield f"The KL term of {algorithm.name} has a fixed weight. Set kl.controller to 'fixed'."
    if c.kl.importance_weighted and not algorithm.kl_in_loss:
        yield f"kl.importance_weighted is for a KL term in the loss, which {algorithm.name} does not have."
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
