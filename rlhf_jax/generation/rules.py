"""What shapes the sampled distribution, and the one place that decides what the loss makes of it.

The minimum length and the temperature are part of the policy: sampler, trainer and reference all apply
them. Top-k, top-p, the repetition penalty, greedy choice and beams only steer the sampler, so training on
their samples is biased. NLPO is the exception for top-k and top-p, which become part of its mask.
"""

from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp

from rlhf_jax.errors import UserError
from rlhf_jax.generation.stop_strings import MATCHED, START, StopStrings

# Finite, so that a user's term such as p * (log p - log q) meets no inf - inf.
FORBIDDEN = -1e9


class History(NamedTuple):
    """What the rules remember of each response; None where no rule needs it."""

    seen: jax.Array | None  # [B, G, V], the tokens that the repetition penalty hits
    match: jax.Array | None  # [B, G], the state of the stop strings' automaton


@dataclass(frozen=True)
class Sampling:
    max_new_tokens: int
    stop_tokens: tuple[int, ...] = ()
    min_new_tokens: int = 0  # no stop token is drawn until the response has this many tokens
    temperature: float = 1.0  # 0 is greedy
    top_k: int = 0  # 0 is off
    top_p: float = 1.0
    top_p_before_temperature: bool = False  # as in summarize-from-feedback; Transformers does it after
    repetition_penalty: float = 1.0
    stop_strings: StopStrings | None = None
    beams: int = 1  # above 1, search rather than sample
    length_penalty: float = 1.0  # a finished beam's score is divided by its length to this power

    def __post_init__(self) -> None:
        for name, allowed, words in (
            ("max_new_tokens", self.max_new_tokens >= 1, "at least 1"),
            ("temperature", self.temperature >= 0, "at least 0"),
            ("top_k", self.top_k >= 0, "at least 0"),
            ("top_p", 0 <= self.top_p <= 1, "from 0 to 1"),
            ("repetition_penalty", self.repetition_penalty > 0, "above 0"),
            ("beams", self.beams >= 1, "at least 1"),
        ):
            if not allowed:
                raise UserError(f"generation.{name} is {getattr(self, name)}, but must be {words}.")

    @property
    def filtered(self) -> bool:
        """Whether samples come from another distribution than `policy_logits`."""
        searched = self.temperature == 0 or self.beams > 1
        return searched or self.top_k > 0 or self.top_p < 1 or self.repetition_penalty != 1

    def policy_logits(self, logits: jax.Array, slot: jax.Array) -> jax.Array:
        """The policy's logits [..., V] at response positions `slot` [...]."""
        return self.forbid_early_stop(logits / self.divisor, slot)

    @property
    def divisor(self) -> float:
        return self.temperature or 1.0

    def forbid_early_stop(self, scores: jax.Array, slot: jax.Array) -> jax.Array:
        if not self.min_new_tokens:
            return scores
        early = (slot < self.min_new_tokens)[..., None]
        return jnp.where(early & self._is_stop(jnp.arange(scores.shape[-1])), FORBIDDEN, scores)

    def penalize(self, scores: jax.Array, history: History) -> jax.Array:
        """Divides a seen token's positive score by the penalty, and multiplies a negative one (CTRL)."""
        if history.seen is None:
            return scores
        lowered = jnp.where(scores > 0, scores / self.repetition_penalty, scores * self.repetition_penalty)
        return jnp.where(history.seen, lowered, scores)

    def filter(self, logits: jax.Array) -> jax.Array:
        if 0 < self.top_k < logits.shape[-1]:
            logits = jnp.where(top_k_mask(logits, self.top_k), logits, FORBIDDEN)
        if self.top_p < 1:
            ranked = logits * self.divisor if self.top_p_before_temperature else logits
            logits = jnp.where(top_p_mask(ranked, self.top_p), logits, FORBIDDEN)
        return logits

    def begin(self, shape: tuple[int, ...], seen: jax.Array | None) -> History:
        """The history of B x G = `shape` empty responses. `seen` [B, V] marks the tokens before them."""
        return History(
            None if seen is None or self.repetition_penalty == 1 else seen[:, None].repeat(shape[1], axis=1),
            jnp.full(shape, START, jnp.int16) if self.stop_strings else None,
        )

    def advance(self, history: History, tokens: jax.Array) -> tuple[History, jax.Array]:
        """The history after [B, G] tokens, and whether each ends its response."""
        (seen, match), stopped = history, self._is_stop(tokens)
        if seen is not None:
            seen |= jnp.arange(seen.shape[-1]) == tokens[..., None]
        if self.stop_strings:
            match = jnp.asarray(self.stop_strings.table)[match, tokens]
            stopped |= match == MATCHED
        return History(seen, match), stopped

    def _is_stop(self, tokens: jax.Array) -> jax.Array:
        return jnp.isin(tokens, jnp.asarray(self.stop_tokens, jnp.int32))


def top_k_mask(logits: jax.Array, k: int) -> jax.Array:
    """True at the k largest logits, and at any tied with the last of them."""
    return logits >= jax.lax.top_k(logits, k)[0].min(-1, keepdims=True)


def top_p_mask(logits: jax.Array, p: float | jax.Array) -> jax.Array:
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
