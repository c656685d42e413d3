"""On-policy distillation (Agarwal et al. 2024): a student matches a teacher on the student's samples."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp

from rlhf_jax import losses
from rlhf_jax.extend import (
    Algorithm,
    CriticSettings,
    Experience,
    Forward,
    Metrics,
    ModelSettings,
    Networks,
    Term,
    UpdateSettings,
    UserError,
    masked_mean,
)
from rlhf_jax.settings import FRACTION, section, setting


@dataclass(frozen=True)
class TeacherSettings:
    name: str | None = setting(None, location=True)


@dataclass(frozen=True)
class DistillationSettings(UpdateSettings):
    # Beta = 0 trains on the forward KL, 1 on the reverse KL, and other values on a Jensen-Shannon divergence.
    beta: float = setting(1.0, FRACTION, static=True)
    teacher: TeacherSettings = section("teacher", TeacherSettings())


def networks(model: ModelSettings, critic: CriticSettings | None, settings: DistillationSettings) -> Networks:
    """Builds the student and the frozen teacher.

    The student adopts the teacher's stop tokens. A student without a chat template also adopts the teacher's.
    """
    if not settings.teacher.name:
        raise UserError("teacher.name is empty. Name a model that has the student's vocabulary.")
    networks = Networks.of_policy(model).with_frozen("teacher", settings.teacher.name)
    student, teacher = networks.source, networks.sources["teacher"]
    student.use_default_chat_template(teacher.tokenizer.chat_template)
    student.extra_stop_tokens = (*teacher.stop_tokens, *teacher.learned_stop_tokens)
    return networks


def divergence(now: Forward, beta: float) -> jax.Array:
    def of_chunk(student: jax.Array, teacher: jax.Array) -> jax.Array:
        size = min(student.shape[-1], teacher.shape[-1])  # the models may pad their vocabularies differently
        return losses.distillation_loss(student[..., :size], teacher[..., :size], beta=beta)

    return now.map_logits(of_chunk, ("policy", "teacher"))


def terms(settings: DistillationSettings) -> dict[str, Term]:
    return {"policy": Term(lambda now, batch: divergence(now, settings.beta))}


def teacher_kl(now: Forward, batch: Experience) -> Metrics:
    """Returns each response's mean KL(student || teacher) per token."""
    return {"teacher_kl": masked_mean(divergence(now, 1), batch.mask, -1)}


DISTILLATION = Algorithm(
    "distillation",
    terms,
    DistillationSettings,
    advantages=lambda batch, *_: batch.replace(advantages=jnp.zeros(batch.mask.shape[:2])),
    splits_groups=True,
    needs_reward=False,
    networks=networks,
    response_metrics=teacher_kl,
    ignores=("kl.", "score.", "reference.", "rollout.dynamic_batches"),
    defaults={"optimizer.learning_rate": 1e-6, "generation.max_new_tokens": 512},
)
