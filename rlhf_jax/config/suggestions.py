"""Names the field that a user probably meant by an unknown one, such as TRL's name for it."""

import difflib
from collections.abc import Collection

from rlhf_jax.algorithms import ALGORITHMS

# The names in TRL, PEFT and Transformers, each with ours. `{}` stands for the algorithm's section.
# Where there are several, the first that exists is suggested.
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
    "dataset_name": "data.train",
    "environment_factory": "environment.factory",
    "epsilon": "{}.clip optimizer.eps",
    "epsilon_high": "grpo.clip_high",
    "eval_dataset": "data.validation",
    "eval_steps": "evaluation.every",
    "gradient_accumulation_steps": "train.batch_size",
    "gradient_checkpointing": "model.remat",
    "greater_is_better": "evaluation.lower_is_better",
    "importance_sampling_level": "grpo.sequence_ratio",
    "kl_coef": "kl.coef",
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
    "r": "model.lora_rank",
    "ref_model": "reference.name",
    "report_to": "log.wandb_project",
    "response_length": "generation.max_new_tokens",
    "reward_funcs": "reward.functions",
    "reward_weights": "reward.weights",
    "save_steps": "train.checkpoint_every",
    "save_total_limit": "train.keep_checkpoints",
    "scale_rewards": "grpo.scale",
    "target_modules": "model.lora_targets",
    "teacher_model": "teacher.name",
    "teacher_model_name_or_path": "teacher.name",
    "train_dataset": "data.train",
    "use_bias_correction_kl": "kl.importance_weighted",
    "vf_coef": "{}.value_coef",
    "warmup_ratio": "optimizer.warmup_steps",
}
# Where several sections have a field of the same name, these are the likeliest.
_COMMON_SECTIONS = ("train", "generation", "model", "optimizer", "data")


def closest_field(name: str, known: Collection[str], section: str, online: bool) -> str | None:
    """The best guess for `name`, in a config whose algorithm reads `section` and may be `online`."""
    given_section, _, key = name.rpartition(".")
    if key == "max_completion_length" and online:
        return "generation.max_new_tokens"
    section = given_section if given_section in ALGORITHMS else section
    candidates = [
        *OTHER_NAMES.get(key, "").replace("{}", section).split(),
        *(f"{x}.{key}" for x in (*_COMMON_SECTIONS, section)),
        f"{name}.name",
        *difflib.get_close_matches(name, known, 1, 0.8),
        *(field for field in known if field.endswith(f".{key}")),
        *difflib.get_close_matches(name, known, 1),
    ]
    return next((field for field in candidates if field in known or field.startswith("--")), None)
