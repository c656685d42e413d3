"""The rules that shape the sampled distribution, and which of them the loss takes into account.

The minimum length and the temperature are part of the policy: sampler, trainer and reference all apply
them. Top-k, top-p, the repetition penalty, the n-gram ban, greedy choice and beams only steer the sampler, so
training on their samples is biased. Under NLPO, top-k, top-p and the ban become part of its mask instead.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from rlhf_jax.generation import ngrams
from rlhf_jax.generation.stop_strings import MATCHED, START, StopStrings
from rlhf_jax.settings import FINITE, FRACTION, POSITIVE, derived, setting

# Finite, so that a user's term such as p * (log p - log q) meets no inf - inf.
FORBIDDEN = -1e9


class History(NamedTuple):
    """What the rules remember of each response; None where no rule needs it."""

    seen: jax.Array | None  # [B, G, V], the tokens that the repetition penalty applies to
    match: jax.Array | None  # [B, G], the state of the stop strings' automaton
    tokens: jax.Array | None  # [B, G, R + P], all that the decoder has read, for the n-gram ban


@dataclass(frozen=True)
class Sampling:
    """How responses are sampled. `sampling_for` fills in the stop tokens and strings for a checkpoint."""

    max_new_tokens: int = setting(256, POSITIVE)
    stop_tokens: tuple[int, ...] = ()
    min_new_tokens: int = 0  # no stop token is drawn until the response has this many tokens
    temperature: float = 1.0  # 0 is greedy
    top_k: int = 0  # 0 is off
    top_p: float = setting(1.0, FRACTION)
    top_p_before_temperature: bool = False  # as in summarize-from-feedback; Hugging Face does it after
    repetition_penalty: float = setting(1.0, POSITIVE)
    stop_strings: tuple[str, ...] = ()
    beams: int = setting(1, POSITIVE)  # above 1, search rather than sample
    # A finished beam's score is divided by its length to this power.
    length_penalty: float = setting(
        1.0, FINITE, needs=(lambda c: max(c.generation.beams, c.evaluation.beams or 1) > 1, "without beams")
    )
    no_repeat_ngram_size: int = 0  # 0 is off
    learned_stops: bool = True  # also stop at the checkpoint's `learned_stop_tokens` and `stop_strings`
    stop_matcher: StopStrings | None = derived()  # finds `stop_strings` in token ids
    tokenless: tuple[range, ...] = derived(())  # the ids of the output layer that the tokenizer lacks

    @property
    def greedy(self) -> bool:
        return self.beams == 1 and (self.temperature == 0 or self.top_k == 1 or self.top_p == 0)

    @property
    def uneven(self) -> bool:
        """Whether lengths may differ by enough to repay the cost of scheduling responses."""
        return self.beams == 1 and self.max_new_tokens - self.min_new_tokens >= 64

    @property
    def filtered(self) -> bool:
        """Whether samples come from another distribution than `policy_logits`."""
        searched = self.temperature == 0 or self.beams > 1
        penalized = self.repetition_penalty != 1 or self.no_repeat_ngram_size > 0
        return searched or penalized or self.top_k > 0 or self.top_p < 1

    def policy_logits(self, logits: jax.Array, slot: jax.Array) -> jax.Array:
        """The policy's logits [..., V] at response positions `slot` [...]."""
        return self.forbid(logits / self.divisor, slot)

    @property
    def divisor(self) -> float:
        return self.temperature or 1.0

    def forbid(self, scores: jax.Array, slot: jax.Array) -> jax.Array:
        """Rules out the ids that have no token, and the stop tokens before the minimum length."""
        ids = jnp.arange(scores.shape[-1])
        for gap in self.tokenless:
            scores = jnp.where((gap.start <= ids) & (ids < gap.stop), FORBIDDEN, scores)
        if not self.min_new_tokens:
            return scores
        early = (slot < self.min_new_tokens)[..., None]
        return jnp.where(early & self._is_stop(ids), FORBIDDEN, scores)

    def penalize(self, scores: jax.Array, history: History) -> jax.Array:
        """Divides a seen token's positive score by the penalty, and multiplies a negative one (CTRL)."""
        if history.seen is None:
            return scores
        lowered = jnp.where(scores > 0, scores / self.repetition_penalty, scores * self.repetition_penalty)
        return jnp.where(history.seen, lowered, scores)

    def ban_repeats(self, scores: jax.Array, history: History) -> jax.Array:
        """Rules out the tokens that would repeat an n-gram, unless the other rules allow only those."""
        if history.tokens is None:
            return scores
        banned = ngrams.repeats(history.tokens, self.no_repeat_ngram_size, scores.shape[-1])
        possible = scores > FORBIDDEN / 2 / max(self.divisor, 1)  # a decoder's own mask has been divided too
        return jnp.where(banned & (possible & ~banned).any(-1, keepdims=True), FORBIDDEN, scores)

    def filter(self, logits: jax.Array) -> jax.Array:
        if 0 < self.top_k < logits.shape[-1]:
            logits = jnp.where(top_k_mask(logits, self.top_k), logits, FORBIDDEN)
        if self.top_p < 1:
            ranked = logits * self.divisor if self.top_p_before_temperature else logits
            logits = jnp.where(top_p_mask(ranked, self.top_p), logits, FORBIDDEN)
        return logits

    def begin(self, shape: tuple[int, ...], seen: jax.Array | None, context: jax.Array | None) -> History:
        """The history of B x G = `shape` empty responses. `seen` and `context` are the `Decoder`'s."""
        context = jnp.zeros((shape[0], 0), jnp.int32) if context is None else context
        return History(
            None if seen is None or self.repetition_penalty == 1 else seen[:, None].repeat(shape[1], axis=1),
            jnp.full(shape, START, jnp.int16) if self.stop_matcher else None,
            ngrams.begin(context, shape[1], self.max_new_tokens) if self.no_repeat_ngram_size else None,
        )

    def advance(
        self, history: History, tokens: jax.Array, inert: jax.Array | None = None
    ) -> tuple[History, jax.Array]:
        """The history after [B, G] tokens, and whether each ends its response. No `inert` token does."""
        (seen, match, earlier), stopped = history, self._is_stop(tokens)
        if seen is not None:
            seen |= jnp.arange(seen.shape[-1]) == tokens[..., None]
        if self.stop_matcher:
            match = jnp.asarray(self.stop_matcher.table)[match, tokens]
            match = match if inert is None else jnp.where(inert, START, match)
            stopped |= match == MATCHED
        stopped = stopped if inert is None else stopped & ~inert
        return History(seen, match, None if earlier is None else ngrams.append(earlier, tokens)), stopped

    def _is_stop(self, tokens: jax.Array) -> jax.Array:
        return jnp.isin(tokens, jnp.asarray(self.stop_tokens, jnp.int32))


@dataclass(frozen=True)
class GenerationSettings(Sampling):
    responses_per_prompt: int = setting(1, POSITIVE)

    def conflicts(self, config: Any, training: bool) -> Iterator[str]:
        if training and self.responses_per_prompt > self.beams > 1:
            yield (
                "Beam search gives at most as many responses as it has beams. Raise generation.beams, or "
                "lower generation.responses_per_prompt."
            )
        if self.beams > 1 and (self.top_k or self.top_p < 1):
            yield "generation.top_k and top_p have no effect with generation.beams above 1. Unset them."
        if self.min_new_tokens > self.max_new_tokens:
            yield (
                f"generation.min_new_tokens = {self.min_new_tokens} exceeds generation.max_new_tokens = "
                f"{self.max_new_tokens}."
            )


def never_stops(generation: Any) -> bool:
    """Whether this section of a config lets no response finish."""
    return generation.min_new_tokens == generation.max_new_tokens and not generation.stop_strings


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
