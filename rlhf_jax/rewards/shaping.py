"""What is done to the raw scores of a rollout before they become token rewards."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp

from rlhf_jax.advantages import Moments, center_groups


@dataclass(frozen=True)
class Shaping:
    """The steps apply in the order of the fields. Rewards for single tokens pass by unchanged."""

    missing_eos_score: float | None = None  # replaces the score of a response that never stopped (N+)
    missing_eos_penalty: float = 0.0  # is subtracted from it (TRL)
    clip: float | None = None
    scale: str = "none"  # divide by the "running" standard deviation, or by a "fixed" `std`
    std: float = 1.0
    center_groups: bool = False

    def __call__(self, scores: jax.Array, finished: jax.Array, moments: Moments) -> tuple[jax.Array, Moments]:
        """[B, G] scores -> shaped scores, and the moments with this batch counted in."""
        if self.missing_eos_score is not None:
            scores = jnp.where(finished, scores, self.missing_eos_score)
        scores = jnp.where(finished, scores, scores - self.missing_eos_penalty)
        if self.clip is not None:
            scores = jnp.clip(scores, -self.clip, self.clip)
        moments = moments.update(scores)
        if self.scale != "none":
            scores /= moments.std if self.scale == "running" else self.std
        return center_groups(scores) if self.center_groups else scores, moments
