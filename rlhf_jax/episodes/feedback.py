"""Lets a tool or environment reward a turn or end the episode, which TRL's interface cannot express."""

import math
from dataclasses import dataclass
from typing import Any

from rlhf_jax.errors import UserError


class ContractError(UserError):
    """A tool returned an invalid result. This is not the model's fault, so it stops the run."""


@dataclass(frozen=True)
class Feedback:
    """A tool, or an environment that plays the user, may return this instead of a plain value."""

    content: Any = None  # shown to the model; in a user reply, None ends the episode
    reward: float = 0.0  # the reward for the turn being answered
    done: bool = False  # ends the episode

    def __post_init__(self) -> None:
        try:
            is_valid = math.isfinite(self.reward) and not isinstance(self.done, str)
            bool(self.done)  # an array of several values raises
        except (TypeError, ValueError, OverflowError):
            is_valid = False
        if not is_valid:
            raise ContractError(
                "Feedback needs a finite number as `reward` and a boolean as `done`, but got "
                f"reward={self.reward!r:.40} and done={self.done!r:.40}."
            )

    def __str__(self) -> str:
        return str(self.content)
