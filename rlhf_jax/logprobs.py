"""Per-token log-probabilities, entropy and KL."""

import math

import chex
import jax
import jax.numpy as jnp

__all__ = ["best_of_n_kl", "entropy", "exact_kl", "k1", "k3", "token_logprobs"]

MAX_LOG_RATIO = 20.0


def token_logprobs(logits: jax.Array, tokens: jax.Array) -> jax.Array:
    """Returns log softmax(logits)[token], in float32. [..., V], [...] -> [...]."""
    chex.assert_shape(tokens, logits.shape[:-1])
    logits = _at_least_float32(logits)
    chosen = jnp.take_along_axis(logits, tokens[..., None], axis=-1, mode="clip")[..., 0]
    return chosen - jax.nn.logsumexp(logits, axis=-1)


def entropy(logits: jax.Array) -> jax.Array:
    """Returns -sum p log p in nats. [..., V] -> [...]. A logit of -inf contributes 0."""
    logp = jax.nn.log_softmax(_at_least_float32(logits))
    return -jnp.sum(jnp.exp(logp) * jnp.where(jnp.isneginf(logp), 0, logp), axis=-1)


def exact_kl(logits: jax.Array, ref_logits: jax.Array) -> jax.Array:
    """Returns KL(p || p_ref) over the whole vocabulary. [..., V], [..., V] -> [...]."""
    chex.assert_equal_shape([logits, ref_logits])
    logp, logq = (jax.nn.log_softmax(_at_least_float32(x)) for x in (logits, ref_logits))
    return jnp.sum(jnp.exp(logp) * jnp.where(jnp.isneginf(logp), 0, logp - logq), axis=-1)


def k1(logprobs: jax.Array, ref_logprobs: jax.Array) -> jax.Array:
    """Returns log p - log p_ref: for tokens drawn from p, an unbiased KL estimate that can be negative."""
    chex.assert_equal_shape([logprobs, ref_logprobs])
    return logprobs - ref_logprobs


def k3(logprobs: jax.Array, ref_logprobs: jax.Array) -> jax.Array:
    """Returns e^d - 1 - d, an unbiased and non-negative KL estimate (Schulman 2020).

    d = log p_ref - log p is capped at 20 so that e^d cannot overflow. Capping the result instead would not
    protect the gradient from the overflow.
    """
    d = jnp.minimum(-k1(logprobs, ref_logprobs), MAX_LOG_RATIO)
    return jnp.maximum(jnp.expm1(d) - d, 0)


def best_of_n_kl(n: int) -> float:
    """Returns log n - (n - 1) / n, an upper bound in nats on KL(best-of-n sampling || base policy)."""
    return math.log(n) - (n - 1) / n


def _at_least_float32(x: jax.Array) -> jax.Array:
    return x.astype(jnp.promote_types(x.dtype, jnp.float32))
