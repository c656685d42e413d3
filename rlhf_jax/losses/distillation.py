"""Divergences between a student's and a teacher's next-token distributions."""

import chex
import jax
import jax.numpy as jnp

from rlhf_jax.logprobs import exact_kl


def distillation_loss(logits: jax.Array, teacher_logits: jax.Array, *, beta: float = 1.0) -> jax.Array:
    """Returns the generalised Jensen-Shannon divergence (Agarwal et al. 2024). Two [..., V] -> [...].

    For a student S and a teacher T, beta = 1 gives KL(S || T), and 0 gives KL(T || S). In between it is
    beta KL(T || M) + (1 - beta) KL(S || M), with M = beta T + (1 - beta) S. The teacher gets no gradient.
    """
    chex.assert_equal_shape([logits, teacher_logits])
    teacher_logits = jax.lax.stop_gradient(teacher_logits)
    if beta == 1:
        return exact_kl(logits, teacher_logits)
    if beta == 0:
        return exact_kl(teacher_logits, logits)
    # A finite floor keeps the gradient finite where both give a token zero probability.
    student, teacher = (
        jnp.maximum(jax.nn.log_softmax(x.astype(jnp.float32)), -1e30) for x in (logits, teacher_logits)
    )
    mixture = jnp.logaddexp(teacher + jnp.log(beta), student + jnp.log1p(-beta))
    return beta * exact_kl(teacher, mixture) + (1 - beta) * exact_kl(student, mixture)
