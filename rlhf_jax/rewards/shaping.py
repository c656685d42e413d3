"""Penalises, clips, scales and centres a rollout's scores before they become per-token rewards."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp

from rlhf_jax.advantages import Moments, center_groups
from rlhf_jax.settings import FINITE, POSITIVE, setting


@dataclass(frozen=True)
class Shaping:
    """Transforms each response's total reward. The steps apply in the order of the fields."""

    missing_eos_score: float | None = setting(None, FINITE)  # replaces an unfinished response's score (N+)
    missing_eos_penalty: float = 0.0  # subtracted from an unfinished response's score (TRL)
    clip: float | None = setting(None, POSITIVE)
    scale: str = setting("none", ("none", "running", "fixed"))  # the standard deviation to divide by
    std: float = setting(1.0, POSITIVE, needs=(lambda s: s.scale == "fixed", "unless score.scale is 'fixed'"))
    center_groups: bool = False

    def counted(self, scored: jax.Array, finished: jax.Array) -> jax.Array:
        """Returns a mask of the responses with a score. `missing_eos_score` gives unfinished ones a score."""
        return scored if self.missing_eos_score is None else scored | ~finished

    def __call__(
        self, scores: jax.Array, finished: jax.Array, moments: Moments, counted: jax.Array | None = None
    ) -> tuple[jax.Array, Moments]:
        """Returns the shaped scores [B, G], and the running moments updated with this batch."""
        scores = self._penalized(scores, finished)
        if self.clip is not None:
            scores = jnp.clip(scores, -self.clip, self.clip)
        moments = moments.update(scores, counted)
        if self.scale != "none":
            scores /= moments.std if self.scale == "running" else self.std
        return center_groups(scores, counted) if self.center_groups else scores, moments

    def token_factor(self, scores: jax.Array, finished: jax.Array, moments: Moments) -> jax.Array:
        """Returns the factor [B, G] by which shaping scales each total, to apply to its per-token rewards.

        `scores` are the totals before shaping, and `moments` are the updated ones that shaping returned.
        """
        factor = jnp.ones_like(scores) if self.missing_eos_score is None else finished.astype(scores.dtype)
        if self.clip is not None:
            factor *= self.clip / jnp.maximum(abs(self._penalized(scores, finished)), self.clip)
        if self.scale != "none":
            factor /= moments.std if self.scale == "running" else self.std
        return factor

    def _penalized(self, scores: jax.Array, finished: jax.Array) -> jax.Array:
        if self.missing_eos_score is not None:
            scores = jnp.where(finished, scores, self.missing_eos_score)
        return jnp.where(finished, scores, scores - self.missing_eos_penalty)
