"""Which fields a config has, and which of them an unknown name may mean.

Each section is declared by a settings dataclass, defined next to the code using it. `docs/configuration.md`
says what each field means. `config.user` accepts any field name, and is saved and checked on resume like
the other sections.
"""

import difflib
import functools
from dataclasses import dataclass
from pathlib import Path
from typing import Any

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
# The names that TRL, PEFT and Transformers have for our fields, for "Did you mean" hints. `{}` stands for the
# algorithm's section. If a name is listed twice, the first field that exists is suggested.
OTHER_NAMES = {
    "{}.beta": "beta",
    "{}.clip": "cliprange epsilon",
    "{}.epochs": "num_iterations",
    "{}.loss": "loss_type",
    "{}.minibatches": "num_mini_batches",
    "{}.reduction": "loss_type",
    "{}.value_clip": "cliprange_value",
    "{}.value_coef": "vf_coef",
    "--workdir": "output_dir",
    "data.max_prompt_length": "max_length",
    "data.shuffle": "shuffle_dataset",
    "data.train": "dataset_name train_dataset",
    "data.validation": "eval_dataset",
    "environment.factory": "environment_factory",
    "environment.max_turns": "max_tool_calling_iterations",
    "evaluation.best_metric": "metric_for_best_model",
    "evaluation.every": "eval_steps",
    "evaluation.lower_is_better": "greater_is_better",
    "evaluation.responses_per_prompt": "num_generations_eval",
    "generation.beams": "num_beams",
    "generation.max_new_tokens": "response_length",
    "generation.responses_per_prompt": "num_generations",
    "grpo.clip_high": "epsilon_high",
    "grpo.mask_unfinished": "mask_truncated_completions",
    "grpo.scale": "multi_objective_aggregation scale_rewards",
    "grpo.sequence_ratio": "importance_sampling_level",
    "kl.coef": "beta kl_coef",
    "kl.importance_weighted": "use_bias_correction_kl",
    "log.wandb_project": "report_to",
    "model.chat_template": "chat_template_path",
    "model.dtype": "bf16 fp16",
    "model.lora_rank": "lora_r peft_config r",
    "model.lora_targets": "target_modules",
    "model.name": "model_name_or_path",
    "model.quantize": "load_in_4bit load_in_8bit quantization_config",
    "model.remat": "gradient_checkpointing",
    "optimizer.b1": "adam_beta1",
    "optimizer.b2": "adam_beta2",
    "optimizer.eps": "adam_epsilon epsilon",
    "optimizer.learning_rate": "lr",
    "optimizer.schedule": "lr_scheduler_type",
    "ppo.epochs": "num_ppo_epochs",
    "reference.name": "ref_model",
    "reference.sync_every": "ref_model_sync_steps sync_ref_model",
    "reference.sync_rate": "ref_model_mixup_alpha",
    "reward.functions": "reward_funcs",
    "reward.weights": "reward_weights",
    "reward_model.centering": "center_rewards_coefficient",
    "simpo.margin": "simpo_gamma",
    "simpo.sft_coef": "cpo_alpha",
    "teacher.name": "teacher_model teacher_model_name_or_path",
    "train.batch_size": "gradient_accumulation_steps per_device_train_batch_size",
    "train.checkpoint_every": "save_steps",
    "train.epochs": "num_train_epochs",
    "train.keep_checkpoints": "save_total_limit",
    "train.steps": "max_steps",
}
# If several config sections have a field of the same name, a "Did you mean" hint prefers these sections.
_COMMON_SECTIONS = ("train", "generation", "model", "optimizer", "data")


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


def unknown_field(name: str, algorithm: object) -> str:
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
        *(ours.format(section) for ours, theirs in OTHER_NAMES.items() if key in theirs.split()),
        *(f"{x}.{key}" for x in (*_COMMON_SECTIONS, section)),
        f"{name}.name",
        *difflib.get_close_matches(name, known, 1, 0.8),
        *(field for field in known if field.endswith(f".{key}")),
        *difflib.get_close_matches(name, known, 1),
    ]
    return next((field for field in candidates if field in known or field.startswith("--")), None)
