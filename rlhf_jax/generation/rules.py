"""What shapes the sampled distribution, and the one place that decides what the loss makes of it.

The minimum length and the temperature are part of the policy: sampler, trainer and reference all apply
them. Top-k, top-p and greedy choice only filter the sampler, so training on their samples is biased.
"""

from dataclasses import dataclass

import jax
import jax.numpy as jnp

# Finite, so that a user's term such as p * (log p - log q) meets no inf - inf.
FORBIDDEN = -1e9


@dataclass(frozen=True)
class Sampling:
    max_new_tokens: int
    stop_tokens: tuple[int, ...] = ()
    min_new_tokens: int = 0  # no stop token is drawn until the response has this many tokens
    temperature: float = 1.0  # 0 is greedy
    top_k: int = 0  # 0 is off
    top_p: float = 1.0

    @property
    def filtered(self) -> bool:
        """Whether samples come from another distribution than `policy_logits`."""
        return self.temperature == 0 or self.top_k > 0 or self.top_p < 1

    def is_stop(self, tokens: jax.Array) -> jax.Array:
        return jnp.isin(tokens, jnp.asarray(self.stop_tokens, jnp.int32))

    def policy_logits(self, logits: jax.Array, slot: jax.Array) -> jax.Array:
        """The policy's logits [..., V] at response positions `slot` [...]."""
        logits = logits / (self.temperature or 1.0)
        if self.min_new_tokens:
            early = (slot < self.min_new_tokens)[..., None]
            logits = jnp.where(early & self.is_stop(jnp.arange(logits.shape[-1])), FORBIDDEN, logits)
        return logits

    def filter(self, logits: jax.Array) -> jax.Array:
        if 0 < self.top_k < logits.shape[-1]:
            logits = jnp.where(top_k_mask(logits, self.top_k), logits, FORBIDDEN)
        if self.top_p < 1:
            logits = jnp.where(top_p_mask(logits, self.top_p), logits, FORBIDDEN)
        return logits


def top_k_mask(logits: jax.Array, k: int) -> jax.Array:
    """True at the k largest logits, and at any tied with the last of them."""
    return logits >= jax.lax.top_k(logits, k)[0].min(-1, keepdims=True)


def top_p_mask(logits: jax.Array, p: float) -> jax.Array:
    """True at the fewest likeliest tokens whose mass reaches p, and at any tied with the last of them.

    Sorting the vocabulary would triple decoding time. Non-negative floats are ordered as their bits are, so
    the largest probability threshold that keeps enough mass is found exactly, one bit at a time.
    """
    probs = jax.nn.softmax(logits.astype(jnp.float32))
    bits = jax.lax.bitcast_convert_type(probs, jnp.int32)
    highest = bits.max(-1, keepdims=True)

    def try_bit(i: jax.Array, threshold: jax.Array) -> jax.Array:
        raised = threshold | (jnp.int32(1 << 29) >> i)
        return jnp.where(jnp.where(bits >= raised, probs, 0).sum(-1, keepdims=True) >= p, raised, threshold)

    return bits >= jnp.minimum(jax.lax.fori_loop(0, 30, try_bit, jnp.zeros_like(highest)), highest)
