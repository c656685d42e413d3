"""Refuses a config that cannot run, before anything loads."""

import math
from collections.abc import Callable
from typing import Any

from ml_collections import ConfigDict

from rlhf_jax.config.fields import base_config, flatten
from rlhf_jax.errors import UserError
from rlhf_jax.losses.groups import REDUCTIONS
from rlhf_jax.tasks import TASKS
from rlhf_jax.training.optimizer import SCHEDULES

# The sections that only some algorithms read.
SECTIONS = {"ppo": ("ppo", "critic"), "grpo": ("grpo",), "rloo": ("rloo",)}

CHOICES = {
    "algorithm": tuple(SECTIONS),
    "grpo.reduction": REDUCTIONS,
    "grpo.scale": ("group", "batch", "none"),
    "task": tuple(TASKS),
    "model.dtype": ("float32", "bfloat16"),
    "export.dtype": ("float32", "bfloat16", "float16"),
    "critic.trunk": ("shared", "separate"),
    "data.truncation_side": ("left", "right"),
    "reward.classifier.output": ("logit", "probability"),
    "score.scale": ("none", "running", "fixed"),
    "kl.controller": ("fixed", "horizon", "fixed_gain"),
    "optimizer.schedule": SCHEDULES,
}

# A number that is not listed must be at least 0.
RANGES: tuple[tuple[str, Callable[[Any], bool], str], ...] = (
    (
        "above 0",
        lambda x: x > 0,
        """data.max_prompt_length generation.max_new_tokens generation.responses_per_prompt
        evaluation.responses_per_prompt score.clip score.std kl.target kl.horizon ppo.epochs ppo.minibatches
        ppo.clip ppo.value_clip ppo.stop_kl optimizer.eps optimizer.max_grad_norm train.steps train.epochs
        train.batch_size train.microbatch_size train.rollout_microbatch_size train.logits_chunk
        train.keep_checkpoints train.time_limit train.max_bad_updates mesh.data mesh.fsdp mesh.tensor
        model.lora_rank model.lora_alpha model.adapter_width generation.repetition_penalty generation.beams
        evaluation.beams grpo.epochs grpo.minibatches grpo.clip grpo.clip_high grpo.stop_kl rloo.epochs
        rloo.minibatches rloo.clip rloo.stop_kl""",
    ),
    ("from 0 to 1", lambda x: 0 <= x <= 1, "generation.top_p ppo.gamma ppo.lam optimizer.final_fraction"),
    ("at least 0 and below 1", lambda x: 0 <= x < 1, "optimizer.b1 optimizer.b2"),
    ("from 0 to 4294967295", lambda x: 0 <= x < 2**32, "seed"),
    ("finite", lambda x: True, "score.missing_eos_score ppo.entropy_coef generation.length_penalty"),
)


def check(config: ConfigDict, *, training: bool = True) -> None:
    ranges = {name: (words, allowed) for words, allowed, names in RANGES for name in names.split()}
    for name, value in flatten(config).items():
        if name in CHOICES and value is not None and value not in CHOICES[name]:
            raise UserError(f"{name} is {value!r}. Choose one of: {', '.join(CHOICES[name])}.")
        words, allowed = ranges.get(name, ("at least 0", lambda x: x >= 0))
        if type(value) in (int, float) and not (math.isfinite(value) and allowed(value)):
            raise UserError(f"{name} is {value}, but must be {words}.")
    unread = {section for sections in SECTIONS.values() for section in sections} - {
        *SECTIONS[config.algorithm]
    }
    for name, default in flatten(base_config()).items():
        if name.split(".")[0] in unread and config[name] != default:
            raise UserError(f"{name} is set, but the algorithm {config.algorithm!r} does not read it.")
    for broken, message in _conflicts(config, training):
        if broken:
            raise UserError(message)


def _conflicts(c: ConfigDict, training: bool) -> list[tuple[Any, str]]:
    batch, generation, weights = c.train.batch_size, c.generation, c.reward.weights
    minibatches = c[c.algorithm].minibatches
    divisors = [n for n in range(1, min(batch, 1024) + 1) if batch % n == 0]
    beams = c.evaluation.beams or generation.beams
    responses = c.evaluation.responses_per_prompt or generation.responses_per_prompt
    return [
        (
            (training and generation.responses_per_prompt > generation.beams > 1) or responses > beams > 1,
            "Beam search gives at most as many responses as it has beams. Raise generation.beams or "
            "evaluation.beams, or lower responses_per_prompt beside it.",
        ),
        (
            generation.beams > 1 and (generation.top_k or generation.top_p < 1),
            "generation.top_k and top_p have no effect with generation.beams above 1. Unset them.",
        ),
        (
            c.model.lora_rank and c.model.adapter_width,
            "Set model.lora_rank or model.adapter_width, not both.",
        ),
        (
            c.model.lora_alpha and not c.model.lora_rank,
            "model.lora_alpha has no effect without model.lora_rank.",
        ),
        (
            training and c.algorithm != "ppo" and generation.responses_per_prompt == 1,
            f"{c.algorithm} compares the responses to a prompt. Set generation.responses_per_prompt above 1.",
        ),
        (
            c.algorithm == "grpo" and c.kl.controller != "fixed",
            "GRPO's KL term has a fixed weight. Set kl.controller to 'fixed'.",
        ),
        (not c.model.name, "model.name is empty. Give a hub name or a folder."),
        (
            training and batch % minibatches,
            f"{c.algorithm}.minibatches = {minibatches} does not divide train.batch_size = {batch}. "
            f"Choose one of {divisors}.",
        ),
        (
            generation.min_new_tokens > generation.max_new_tokens,
            f"generation.min_new_tokens = {generation.min_new_tokens} exceeds generation.max_new_tokens = "
            f"{generation.max_new_tokens}.",
        ),
        (
            training and c.score.center_groups and generation.responses_per_prompt == 1,
            "score.center_groups would make every score 0 with generation.responses_per_prompt = 1. "
            "Sample several responses, or set it to false.",
        ),
        (
            c.score.std != 1 and c.score.scale != "fixed",
            f"score.std = {c.score.std} has no effect unless score.scale is 'fixed'.",
        ),
        (
            (c.kl.controller == "fixed") != (c.kl.target is None),
            f"kl.controller is {c.kl.controller!r} and kl.target is {c.kl.target}. 'horizon' needs "
            "a target in nats a response (such as 6), 'fixed_gain' one in nats a token (such as 0.1), "
            "and 'fixed' none.",
        ),
        (
            c.kl.target is not None and c.kl.coef == 0,
            "kl.coef is 0, which a controller can never move. Start it above 0, or unset kl.target.",
        ),
        (
            c.critic.name and c.critic.trunk == "shared",
            "critic.name starts the critic from a reward model, which needs critic.trunk = 'separate'.",
        ),
        (
            weights and len(weights) != len(c.reward.functions),
            f"reward.weights has {len(weights)} entries for {len(c.reward.functions)} reward.functions.",
        ),
        (
            not all(type(w) in (int, float) and math.isfinite(w) for w in weights),
            f"reward.weights is {weights}, but must hold finite numbers.",
        ),
        (
            ("classifier" in c.reward.functions) and not c.reward.classifier.name,
            "reward.functions has 'classifier', so reward.classifier.name must name a sequence classifier.",
        ),
        (
            c.reward.classifier.name and "classifier" not in c.reward.functions,
            "reward.classifier.name is set but not used. Add 'classifier' to reward.functions, or unset it.",
        ),
    ]
