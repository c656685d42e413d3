"""On-policy distillation (Agarwal et al. 2024): the student samples, and matches a teacher at each token."""

import functools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp

from rlhf_jax import losses
from rlhf_jax.arrays.masking import masked_mean
from rlhf_jax.models.architecture import Params
from rlhf_jax.rl.algorithm import Algorithm, UpdateSettings
from rlhf_jax.rl.experience import Experience
from rlhf_jax.rl.method import Term
from rlhf_jax.rl.networks import Networks
from rlhf_jax.rl.roles import Forward
from rlhf_jax.rl.rollouts import Rollouts
from rlhf_jax.sampling.decode import Sampled
from rlhf_jax.settings import FRACTION, setting


@dataclass(frozen=True)
class TeacherSettings:
    name: str | None = setting(None, location=True)

    def conflicts(self, config: Any, training: bool) -> Iterator[str]:
        if not self.name:
            yield "teacher.name is empty. Name a model that has the student's vocabulary."


@dataclass(frozen=True)
class DistillationSettings(UpdateSettings):
    beta: float = setting(1.0, FRACTION)


def with_teacher(plain: Networks, config: Any) -> Networks:
    """The student stops where the teacher does, and takes the teacher's chat template if it has none."""
    networks = plain.with_frozen("teacher", config.teacher.name)
    student, teacher = networks.source, networks.sources["teacher"]
    student.use_default_chat_template(teacher.tokenizer.chat_template)
    student.extra_stop_tokens = (*teacher.stop_tokens, *teacher.learned_stop_tokens)
    return networks


def divergence(now: Forward, beta: float) -> jax.Array:
    def of_chunk(student: jax.Array, teacher: jax.Array) -> jax.Array:
        size = min(student.shape[-1], teacher.shape[-1])  # they may pad their outputs differently
        return losses.distillation_loss(student[..., :size], teacher[..., :size], beta=beta)

    return now.map_logits(of_chunk, ("policy", "teacher"))


def terms(settings: DistillationSettings) -> dict[str, Term]:
    beta = settings.beta  # read here, since it chooses the formula
    return {"policy": Term(lambda now, _: divergence(now, beta))}


@dataclass(frozen=True)
class WithTeacherKL(Rollouts):
    """Reports KL(student || teacher) per token wherever it runs the policy again, as validation does."""

    def measure(
        self, frozen: Params, trained: Params, sampled: Sampled, from_sampler: bool = False
    ) -> tuple[Experience, dict, dict]:
        batch, responses, metrics = super().measure(frozen, trained, sampled, from_sampler)
        more = {} if from_sampler else {"teacher_kl": self._teacher_kl(frozen, trained, batch)}
        return batch, responses | more, metrics

    @functools.cached_property
    def _teacher_kl(self) -> Any:
        def one_pass(frozen: Params, trained: Params, batch: Experience) -> jax.Array:
            return masked_mean(divergence(self.forward(frozen, trained, batch), 1), batch.mask, -1)

        return jax.jit(lambda *args: self.passes.map(functools.partial(one_pass, *args[:2]), args[2]))


DISTILLATION = Algorithm(
    "distillation",
    terms,
    DistillationSettings,
    advantages=lambda batch, *_: batch.replace(advantages=jnp.zeros(batch.mask.shape[:2])),
    splits_groups=True,
    needs_reward=False,
    rollouts=WithTeacherKL,
    amend_networks=with_teacher,
    more_sections={"teacher": TeacherSettings},
    ignores=("kl.", "score.", "reference.", "rollout.dynamic_batches"),
    defaults={"optimizer.learning_rate": 1e-6, "generation.max_new_tokens": 512},
)
