"""Assembles the config from the settings classes, each of which stands beside the code that reads it.

`docs/configuration.md` says what each field means.
"""

import functools
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from flax.traverse_util import flatten_dict, unflatten_dict
from ml_collections import ConfigDict

from rlhf_jax import hooks
from rlhf_jax.algorithms import ALGORITHMS
from rlhf_jax.algorithms.mixer import MixerSettings
from rlhf_jax.algorithms.pretraining import PretrainingSettings
from rlhf_jax.config.defaults import Field, Section
from rlhf_jax.config.suggestions import closest_field
from rlhf_jax.config.user import Settings, UserSection
from rlhf_jax.data.datasets import DataSettings
from rlhf_jax.episodes.environments import EnvironmentSettings
from rlhf_jax.errors import UserError
from rlhf_jax.evaluation.settings import EvaluationSettings
from rlhf_jax.rewards.settings import RewardSettings
from rlhf_jax.rewards.shaping import Shaping
from rlhf_jax.rl.algorithm import Algorithm
from rlhf_jax.rl.kl_control import KLPenalty
from rlhf_jax.rl.networks import CriticSettings, ModelSettings, ReferenceSettings
from rlhf_jax.rl.rollout_options import RolloutSettings
from rlhf_jax.sampling.rules import GenerationSettings
from rlhf_jax.settings import POSITIVE, Range, Setting, declared, setting
from rlhf_jax.tasks import TASKS
from rlhf_jax.tasks.rewriting.rewriter import RewritingSettings
from rlhf_jax.training.loop import TrainSettings
from rlhf_jax.training.optimizer import AdamW

ADAPTER_RATE = 10  # the default learning rate of an adapter, as a multiple of that of all weights
# A field in steps, the same in epochs, and the value that turns the first off.
TWO_UNITS = ("train.steps", "train.epochs", None), ("evaluation.every", "evaluation.every_epochs", 0)


@dataclass(frozen=True)
class ExportSettings:
    dtype: str = setting("float32", ("float32", "bfloat16", "float16"), free=True)


@dataclass(frozen=True)
class LogSettings:
    samples_every: int = setting(10, free=True)
    tensorboard: bool = setting(True, free=True)
    wandb_project: str | None = setting(None, free=True)
    profile: bool = setting(False, free=True)
    quiet: bool = setting(False, free=True)


@dataclass(frozen=True)
class MeshSettings:
    data: int | None = setting(None, POSITIVE, free=True)
    fsdp: int | None = setting(1, POSITIVE, free=True)
    tensor: int = setting(1, POSITIVE, free=True)


@dataclass(frozen=True)
class TopLevel:
    seed: int = setting(0, Range(lambda x: 0 <= x < 2**32, "from 0 to 4294967295"))
    algorithm: Any = "ppo"  # a shipped one's name, `file.py:name`, or an `Algorithm`
    task: str = setting("prompts", TASKS)
    note: str = setting("", free=True)


SECTIONS: dict[str, type] = {
    "model": ModelSettings,
    "reference": ReferenceSettings,
    "critic": CriticSettings,
    "data": DataSettings,
    "generation": GenerationSettings,
    "environment": EnvironmentSettings,
    "evaluation": EvaluationSettings,
    "reward": RewardSettings,
    "score": Shaping,
    "kl": KLPenalty,
    "rollout": RolloutSettings,
    "pretraining": PretrainingSettings,
    "mixer": MixerSettings,
    "rewriting": RewritingSettings,
    "optimizer": AdamW,
    "train": TrainSettings,
    "export": ExportSettings,
    "log": LogSettings,
    "mesh": MeshSettings,
} | {name: cls for algorithm in ALGORITHMS.values() for name, cls in algorithm.sections.items()}


def algorithm_of(spec: Any) -> Algorithm:
    """The record that a config's `algorithm` stands for."""
    if isinstance(spec, str) and ":" not in spec and not hooks.is_placeholder(spec):
        if spec not in ALGORITHMS:
            raise UserError(
                f"algorithm is {spec!r}. Choose one of: {', '.join(ALGORITHMS)}; "
                "or name your own as `file.py:name`."
            )
        return ALGORITHMS[spec]
    file = Path(spec.rpartition(":")[0]).expanduser() if isinstance(spec, str) else None
    if file and file.is_file():
        found = _imported(spec, file.resolve(), file.read_bytes())
    else:
        found = hooks.resolve(spec, "algorithm")
    if not isinstance(found, Algorithm):
        raise UserError(f"algorithm needs an rlhf_jax.Algorithm, but {spec!r} is a {type(found).__name__}.")
    return found


@functools.lru_cache(maxsize=16)
def _imported(spec: str, path: Path, source: bytes) -> Any:
    """A run asks many times, so the file is imported again only once it has changed."""
    return hooks.resolve(spec, "algorithm")


def sections_for(algorithm: Any) -> dict[str, type]:
    """Every config has the shipped algorithms' sections. An outside algorithm adds its own."""
    own = algorithm_of(algorithm).sections
    for name, cls in own.items():
        if SECTIONS.get(name, cls) is not cls or name in (*declared(TopLevel), "user"):
            raise UserError(f"The config already has `{name}`. Give the algorithm another name.")
    return SECTIONS | own


def settings_for(algorithm: Any = "ppo") -> dict[str, Setting]:
    """Every field's declaration, by its dotted name."""
    found = Settings(declared(TopLevel))
    for section, cls in sections_for(algorithm).items():
        found |= {f"{section}.{name}": x for name, x in declared(cls).items()}
    return found


def base_config(algorithm: Any = "ppo") -> ConfigDict:
    """Every field at the algorithm's default. A field that is not set follows a later change of algorithm."""
    settings, fields = settings_for(algorithm), dict[str, Field]()
    for name, declaration in settings.items():
        default = functools.partial(_default, fields, name, declaration.default)
        fields[name] = Field(default, declaration.kind)
    fields["algorithm"].set(algorithm)
    if unknown := algorithm_of(algorithm).defaults.keys() - settings.keys():
        raise UserError(f"The algorithm's `defaults` are wrong. {unknown_field(min(unknown), algorithm)}")
    config = Section.of(unflatten_dict(fields, sep="."), functools.partial(_explain, fields))
    config.user = UserSection()
    return config.lock()


def _default(fields: Mapping[str, Field], name: str, declared_default: object) -> object:
    """The value of a field that has not been set."""
    for steps, epochs, off in TWO_UNITS:
        other = fields[epochs if name == steps else steps]
        if name in (steps, epochs) and other.is_set and other.get():
            return off if name == steps else None
    if fields[name].recorded:
        return fields[name].recorded[0]
    value: Any = algorithm_of(fields["algorithm"].get()).defaults.get(name, declared_default)
    adapters = "model.lora_rank", "model.adapter_width"
    if name == "optimizer.learning_rate" and any(fields[adapter].get() for adapter in adapters):
        return round(value * ADAPTER_RATE, 15)
    return value


def _explain(fields: Mapping[str, Field], name: str) -> str:
    return unknown_field(name, fields["algorithm"].get())


def unknown_field(name: str, algorithm: object) -> str:
    """The error message for a field that does not exist."""
    record = algorithm_of(algorithm)
    near = closest_field(name, settings_for(algorithm), record.section, record.online)
    return f"There is no config field {name}." + (f" Did you mean {near}?" if near else "")


def is_users_field(name: str) -> bool:
    """Whether a dotted name lies in `config.user`, or in the section of an outside algorithm."""
    return "." in name and name.partition(".")[0] not in SECTIONS


def flatten(config: ConfigDict) -> dict[str, Any]:
    """Every value by its dotted name."""
    return flatten_dict(config.to_dict(), sep=".")
