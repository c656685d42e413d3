"""What an environment can say beyond TRL's contract."""

import math
from dataclasses import dataclass
from typing import Any

from rlhf_jax.errors import UserError


class ContractError(UserError):
    """A tool broke its contract. The model did not cause that, so it stops the run."""


@dataclass(frozen=True)
class Feedback:
    """A tool, or an environment that answers as the user, may return this in place of a plain value."""

    content: Any = None  # what the model reads. As the user's answer, None ends the episode
    reward: float = 0.0  # for the turn that is answered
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
