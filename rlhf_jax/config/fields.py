"""The config: its sections, their defaults, and how a field is overridden.

Each section is declared by a settings dataclass, defined next to the code using it. `docs/configuration.md`
says what each field means. `config.user` accepts any field name, and is saved and checked on resume like
the other sections.
"""

import difflib
import functools
import logging
import math
import os
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from flax.traverse_util import flatten_dict, unflatten_dict
from ml_collections import ConfigDict, FieldReference

from rlhf_jax import hooks
from rlhf_jax.advantages import KLPenalty, Shaping
from rlhf_jax.algorithms import ALGORITHMS
from rlhf_jax.algorithms.mixer import MixerSettings
from rlhf_jax.algorithms.pretraining import PretrainingSettings
from rlhf_jax.core.algorithm import Algorithm
from rlhf_jax.core.loop import TrainSettings
from rlhf_jax.core.trainer import RolloutSettings
from rlhf_jax.core.update import AdamW
from rlhf_jax.data.datasets import DataSettings
from rlhf_jax.episodes.environments import EnvironmentSettings
from rlhf_jax.errors import UserError
from rlhf_jax.evaluation.evaluate import EvaluationSettings
from rlhf_jax.networks.settings import CriticSettings, ModelSettings, ReferenceSettings
from rlhf_jax.rewards.settings import RewardSettings
from rlhf_jax.sampling.rules import GenerationSettings
from rlhf_jax.settings import FINITE, POSITIVE, Range, Setting, declared, setting
from rlhf_jax.tasks import TASKS
from rlhf_jax.tasks.rewriting.rewriter import RewritingSettings

AlgorithmSpec = str | Algorithm  # a built-in algorithm's name, `file.py:name`, or the object itself
_PACKAGE = Path(__file__).parents[1]
# The recipes are in `rlhf_jax/configs` when installed from a wheel, and in `configs` in a source checkout.
SHIPPED = _PACKAGE / "configs" if (_PACKAGE / "configs").is_dir() else _PACKAGE.parent / "configs"
ADAPTER_RATE = 10  # with LoRA or adapters, the default learning rate is multiplied by this
# Durations that may be given in steps or in epochs, as (steps field, epochs field, the value that the steps
# field gets when the epochs field is set).
TWO_UNITS = ("train.steps", "train.epochs", None), ("evaluation.every", "evaluation.every_epochs", 0)
TYPE_NAMES = {int: "a whole number", float: "a number", bool: "true or false", str: "text"}
MAX_USER_DEPTH = 8
# Maps option names in TRL, PEFT and Transformers to this library's, for "Did you mean" hints. `{}` stands for
# the algorithm's section. If several names are listed, the first that exists is suggested.
OTHER_NAMES = {
    "adam_beta1": "optimizer.b1",
    "adam_beta2": "optimizer.b2",
    "adam_epsilon": "optimizer.eps",
    "beta": "{}.beta kl.coef",
    "bf16": "model.dtype",
    "center_rewards_coefficient": "reward_model.centering",
    "chat_template_path": "model.chat_template",
    "cliprange": "{}.clip",
    "cliprange_value": "{}.value_clip",
    "cpo_alpha": "simpo.sft_coef",
    "dataset_name": "data.train",
    "environment_factory": "environment.factory",
    "epsilon": "{}.clip optimizer.eps",
    "epsilon_high": "grpo.clip_high",
    "eval_dataset": "data.validation",
    "eval_steps": "evaluation.every",
    "fp16": "model.dtype",
    "gradient_accumulation_steps": "train.batch_size",
    "gradient_checkpointing": "model.remat",
    "greater_is_better": "evaluation.lower_is_better",
    "importance_sampling_level": "grpo.sequence_ratio",
    "kl_coef": "kl.coef",
    "load_in_4bit": "model.quantize",
    "load_in_8bit": "model.quantize",
    "lora_r": "model.lora_rank",
    "loss_type": "{}.loss {}.reduction",
    "lr": "optimizer.learning_rate",
    "lr_scheduler_type": "optimizer.schedule",
    "mask_truncated_completions": "grpo.mask_unfinished",
    "max_length": "data.max_prompt_length",
    "max_steps": "train.steps",
    "max_tool_calling_iterations": "environment.max_turns",
    "metric_for_best_model": "evaluation.best_metric",
    "model_name_or_path": "model.name",
    "multi_objective_aggregation": "grpo.scale",
    "num_beams": "generation.beams",
    "num_generations": "generation.responses_per_prompt",
    "num_generations_eval": "evaluation.responses_per_prompt",
    "num_iterations": "{}.epochs",
    "num_mini_batches": "{}.minibatches",
    "num_ppo_epochs": "ppo.epochs",
    "num_train_epochs": "train.epochs",
    "output_dir": "--workdir",
    "peft_config": "model.lora_rank",
    "per_device_train_batch_size": "train.batch_size",
    "quantization_config": "model.quantize",
    "r": "model.lora_rank",
    "ref_model": "reference.name",
    "ref_model_mixup_alpha": "reference.sync_rate",
    "ref_model_sync_steps": "reference.sync_every",
    "report_to": "log.wandb_project",
    "response_length": "generation.max_new_tokens",
    "reward_funcs": "reward.functions",
    "reward_weights": "reward.weights",
    "save_steps": "train.checkpoint_every",
    "save_total_limit": "train.keep_checkpoints",
    "scale_rewards": "grpo.scale",
    "shuffle_dataset": "data.shuffle",
    "simpo_gamma": "simpo.margin",
    "sync_ref_model": "reference.sync_every",
    "target_modules": "model.lora_targets",
    "teacher_model": "teacher.name",
    "teacher_model_name_or_path": "teacher.name",
    "train_dataset": "data.train",
    "use_bias_correction_kl": "kl.importance_weighted",
    "vf_coef": "{}.value_coef",
}
# If several config sections have a field of the same name, a "Did you mean" hint prefers these sections.
_COMMON_SECTIONS = ("train", "generation", "model", "optimizer", "data")

log = logging.getLogger("rlhf_jax")


@dataclass(frozen=True)
class ExportSettings:
    dtype: str = setting("float32", ("float32", "bfloat16", "float16"), free=True)
    adapter_only: bool = setting(False, free=True)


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
    # If no field of the mesh is set and a run would not fit with 1, `shard_if_needed` makes this None.
    fsdp: int | None = setting(1, POSITIVE, free=True)
    tensor: int = setting(1, POSITIVE, free=True)


@dataclass(frozen=True)
class TopLevel:
    seed: int = setting(0, Range(lambda x: 0 <= x < 2**32, "from 0 to 4294967295"))
    algorithm: Any = "ppo"  # a built-in algorithm's name, `file.py:name`, or an `Algorithm`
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
}
for _algorithm in ALGORITHMS.values():
    SECTIONS |= _algorithm.sections


class Field(FieldReference):
    """A config field whose value is `default()` until assigned, so defaults can depend on the algorithm."""

    def __init__(self, default: Callable[[], object], kind: type) -> None:
        super().__init__(None, field_type=kind)
        self.default = default
        self.is_set = False
        self.is_override = False  # True if the field was assigned after the recipe or saved config was loaded
        # On resume, holds the default that this field had when the run began. Otherwise empty.
        self.recorded: tuple[object, ...] = ()

    def get(self) -> object:
        return super().get() if self.is_set else self.default()

    def set(self, value: object, type_safe: bool = True) -> None:
        super().set(value, type_safe)
        self.is_set = self.is_override = True

    def __setstate__(self, state: dict[str, object]) -> None:
        self.__dict__.update(state)  # on `deepcopy`, the base class would drop the attributes added here


class Section(ConfigDict):
    """A ConfigDict that raises a short UserError, with a hint, if an unknown field is assigned."""

    @classmethod
    def of(cls, fields: Mapping[str, object], explain: Callable[[str], str], prefix: str = "") -> "Section":
        """Builds nested sections from nested dicts. `explain(name)` gives the error for an unknown field."""
        section = cls()
        for name, value in fields.items():
            section[name] = cls.of(value, explain, f"{prefix}{name}.") if isinstance(value, dict) else value
        section.__dict__["_naming"] = explain, prefix
        return section

    def __setitem__(self, key: str, value: object) -> None:
        if self.is_locked and key not in self and "_naming" in vars(self):
            explain, prefix = vars(self)["_naming"]
            raise UserError(explain(prefix + key))
        super().__setitem__(key, value)

    def __setstate__(self, state: dict[str, object]) -> None:
        super().__setstate__(state)
        self.__dict__.update(state)


class UserSection(ConfigDict):
    """A ConfigDict that accepts new fields and changes of type, even inside a locked config."""

    def __init__(self, values: Any = None, *_: object, **__: object) -> None:
        super().__init__(values, type_safe=False)

    def lock(self) -> "UserSection":
        return self


class Declarations(dict[str, Setting]):
    """Maps each dotted field name to its `Setting`. Any name under `user.` maps to a generic `Setting`."""

    def __missing__(self, name: str) -> Setting:
        if not name.startswith("user."):
            raise KeyError(name)
        return Setting(None, object, optional=True, allowed=FINITE)


def algorithm_of(spec: object) -> Algorithm:
    """Returns the `Algorithm` that the field `algorithm` names or holds."""
    if isinstance(spec, str) and ":" not in spec and not hooks.is_placeholder(spec):
        if spec not in ALGORITHMS:
            raise UserError(
                f"algorithm is {spec!r}. Choose one of: {', '.join(ALGORITHMS)}; "
                "or name your own as `file.py:name`."
            )
        return ALGORITHMS[spec]
    file = Path(spec.rpartition(":")[0]).expanduser() if isinstance(spec, str) else None
    if file and file.is_file():
        algorithm = _imported(spec, file.resolve(), file.read_bytes())
    else:
        algorithm = hooks.resolve(spec, "algorithm")
    if not isinstance(algorithm, Algorithm):
        raise UserError(
            f"algorithm needs an rlhf_jax.Algorithm, but {spec!r} is a {type(algorithm).__name__}."
        )
    return algorithm


@functools.lru_cache(maxsize=16)
def _imported(spec: str, path: Path, source: bytes) -> object:
    """Imports a user's algorithm. `path` and `source` are the cache key, so an edited file is reloaded."""
    return hooks.resolve(spec, "algorithm")


def sections_for(algorithm: object) -> dict[str, type]:
    """Returns the settings class of each config section, including the sections that `algorithm` adds.

    A user-defined algorithm may reuse a built-in section's name only if its class has the same fields, types
    and defaults.
    """

    def signature(cls: type) -> dict[str, tuple]:
        return {name: (x.kind, x.optional, x.default) for name, x in declared(cls).items()}

    added = algorithm_of(algorithm).sections
    for name, cls in added.items():
        existing = SECTIONS.get(name, cls)
        clashes = existing is not cls and signature(existing) != signature(cls)
        if clashes or name in (*declared(TopLevel), "user"):
            raise UserError(
                f"The config already has `{name}`. Give the algorithm another name, or to share the "
                "section, declare the same fields with the same types and defaults."
            )
    return SECTIONS | added


def settings_for(algorithm: object = "ppo") -> dict[str, Setting]:
    """Returns the declaration of every field, by its dotted name."""
    settings = Declarations(declared(TopLevel))
    for section, cls in sections_for(algorithm).items():
        settings |= {f"{section}.{name}": x for name, x in declared(cls).items()}
    return settings


def is_users_field(name: str) -> bool:
    """Whether a dotted field name is in `config.user`, or in the section of a user-defined algorithm."""
    return "." in name and name.partition(".")[0] not in SECTIONS


def flatten(config: ConfigDict) -> dict[str, Any]:
    """Returns every value in the config, by its dotted name."""
    return flatten_dict(config.to_dict(), sep=".")


def field_objects(config: ConfigDict, prefix: str = "") -> dict[str, Field]:
    """Returns the config's `Field` objects by dotted name. `config.user` values are not `Field`s."""
    fields: dict[str, Field] = {}
    for key, value in config.items(preserve_field_references=True):
        if isinstance(value, ConfigDict):
            fields |= field_objects(value, f"{prefix}{key}.")
        elif isinstance(value, Field):
            fields[prefix + key] = value
    return fields


def unset_fields(config: ConfigDict) -> dict[str, Field]:
    """Returns the fields to which neither a recipe nor the user has assigned a value."""
    return {name: field for name, field in field_objects(config).items() if not field.is_set}


def base_config(algorithm: object = "ppo") -> ConfigDict:
    """Returns the default config. If the algorithm is changed later, unset fields take its defaults."""
    settings = settings_for(algorithm)
    fields: dict[str, Field] = {}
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
    """Returns the value of a field that has not been set."""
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
    """Returns the error message for a field that does not exist."""
    closest = closest_field(name, algorithm)
    return f"There is no config field {name}." + (f" Did you mean {closest}?" if closest else "")


def closest_field(name: str, spec: object) -> str | None:
    """Guesses which field an unknown name means, in a config whose algorithm is `spec`."""
    algorithm, known = algorithm_of(spec), settings_for(spec)
    given_section, _, key = name.rpartition(".")
    if key == "max_completion_length" and algorithm.online:
        return "generation.max_new_tokens"
    section = given_section if given_section in ALGORITHMS else algorithm.section
    candidates = [
        *OTHER_NAMES.get(key, "").replace("{}", section).split(),
        *(f"{x}.{key}" for x in (*_COMMON_SECTIONS, section)),
        f"{name}.name",
        *difflib.get_close_matches(name, known, 1, 0.8),
        *(field for field in known if field.endswith(f".{key}")),
        *difflib.get_close_matches(name, known, 1),
    ]
    return next((field for field in candidates if field in known or field.startswith("--")), None)


def complete(config: ConfigDict) -> ConfigDict:
    """Returns a copy of the config with defaults for all missing fields.

    Raises if a field is unknown. This is called once, when the user's config enters the library. Later code
    modifies the copy in place.
    """
    if not isinstance(config, ConfigDict):
        raise UserError(f"A config is a ConfigDict, as `load_config` returns, not a {type(config).__name__}.")
    copy, unset = base_config(config.get("algorithm", "ppo")), unset_fields(config)
    values = dict(_dotted(config, settings_for(copy.algorithm)))
    override(copy, {name: value for name, value in values.items() if name not in unset})
    originals = field_objects(config)
    for name, field in field_objects(copy).items():
        if name in originals:
            field.recorded = originals[name].recorded
            field.is_override = originals[name].is_override
    return copy


def override(config: ConfigDict, values: Mapping[str, Any]) -> ConfigDict:
    """Sets fields in place. Setting `train.steps` unsets `train.epochs`, and vice versa (`TWO_UNITS`)."""
    if values.get("algorithm", config.algorithm) is not config.algorithm:
        _switch_algorithm(config, values["algorithm"])
    settings = settings_for(config.algorithm)
    values = dict(_dotted(values, settings))
    for steps, epochs, off in TWO_UNITS:
        if values.get(steps) is not None:
            values.setdefault(epochs, None)
        if values.get(epochs) is not None:
            values.setdefault(steps, off)
    if "data.train" in values and "data.validation" not in values:
        without_stock_validation(config, values["data.train"])
    user_names = list(flatten(config.user))
    for name, value in values.items():
        if name.startswith("user."):
            _warn_of_misspelling(name.removeprefix("user."), user_names)
            _set_user_field(config, name, value)
        elif name in settings:
            section, _, key = name.rpartition(".")
            (config[section] if section else config)[key] = _typed(value, name, settings[name])
        else:
            raise UserError(unknown_field(name, config.algorithm))
    return config


def _dotted(values: Any, known: Collection[str], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Flattens nested mappings into (dotted name, value) pairs. Values named in `known` are kept whole."""
    for key, value in values.items():
        if isinstance(value, ConfigDict | Mapping) and prefix + key not in known:
            yield from _dotted(value, known, f"{prefix}{key}.")
        else:
            yield prefix + key, value


def _typed(value: object, name: str, declaration: Setting) -> object:
    """Converts a value to the type of its field, or refuses it."""
    kind = declaration.kind
    if isinstance(value, np.generic):
        value = value.item()
    if isinstance(value, os.PathLike):
        value = os.fspath(value)
    if isinstance(value, ConfigDict | Mapping) and kind is object:
        # Wrapped in a tuple, because ConfigDict would turn a bare dict into a nested section.
        value = (dict(value.items()),)
    elif kind is tuple and not isinstance(value, tuple):
        value = tuple(value) if isinstance(value, list) else () if value is None else (value,)
    elif type(value) is int and (kind is float or name == "reward.classifier.label"):
        value = kind(value)
    if value is None:
        fits = declaration.optional
    else:
        fits = isinstance(value, kind) and not (kind is int and isinstance(value, bool))
    if not fits:
        hint = " For a share of the run, set optimizer.warmup_ratio." * (name == "optimizer.warmup_steps")
        raise UserError(f"{name} takes {TYPE_NAMES.get(kind, kind.__name__)}, not {value!r}.{hint}")
    return value


def _switch_algorithm(config: ConfigDict, algorithm: object) -> None:
    """Sets the algorithm, and replaces the previous algorithm's config sections with its own."""
    new, unset = base_config(algorithm), unset_fields(config)
    with config.unlocked():
        for section in [name for name in config if name not in new]:
            if any(f"{section}.{name}" not in unset for name in flatten(config[section])):
                raise UserError(
                    f"`{section}` has settings, but the algorithm {algorithm!r} does not read them."
                )
            del config[section]
        config.update({name: new[name] for name in new if name not in config})
    config.lock().algorithm = algorithm


def without_stock_validation(config: ConfigDict, train: object) -> None:
    """If `data.train` is replaced, unsets the built-in or Hub validation and reference data sets."""
    if not (isinstance(train, str) and (train == config.data.train or train.startswith("builtin:"))):
        for section, name in ((config.data, "validation"), (config.reward_model, "references")):
            if (section[name] or "").startswith(("builtin:", "hub:")):
                section[name] = None


def _warn_of_misspelling(name: str, existing: list[str]) -> None:
    """Warns if a new `config.user` field resembles an existing one, as that may be a typing mistake."""
    if name not in existing and (closest := difflib.get_close_matches(name, existing, 1, 0.8)):
        log.warning(f"user.{name} is a new field. Did you mean user.{closest[0]}?")


def _set_user_field(config: ConfigDict, name: str, value: object) -> None:
    *parents, key = name.split(".")
    if len(parents) > MAX_USER_DEPTH or not all(map(str.isidentifier, [*parents, key])):
        raise UserError(f"{name} cannot be a field. Use up to {MAX_USER_DEPTH} Python names, joined by dots.")
    for parent in parents:
        if parent not in config:
            config[parent] = UserSection()
        if not isinstance(config := config[parent], ConfigDict):
            raise UserError(f"{name} cannot be set, as `{parent}` is a value and not a section.")
    with config.ignore_type():
        config[key] = _recordable(value, name)


def _recordable(value: object, name: str, depth: int = 0) -> object:
    """Returns a `config.user` value with lists as tuples. Raises if JSON cannot represent the value."""
    value = value.item() if isinstance(value, np.generic) else value
    if isinstance(value, tuple | list) and depth < MAX_USER_DEPTH:
        return tuple(_recordable(item, name, depth + 1) for item in value)
    if value is None or isinstance(value, int | str) or (isinstance(value, float) and math.isfinite(value)):
        return value
    kind = "a dict inside a list" if isinstance(value, Mapping) else f"{value!r:.40}"
    raise UserError(f"{name} takes a finite number, a text, a boolean, None or a list of those, not {kind}.")
