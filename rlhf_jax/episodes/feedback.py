"""What an environment can say beyond TRL's contract."""

import math
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Feedback:
    """A tool, or an environment that answers as the user, may return this in place of a plain value."""

    content: Any = None  # what the model reads. As the user's answer, None ends the episode
    reward: float = 0.0  # for the turn that is answered
    done: bool = False  # ends the episode

    def __post_init__(self) -> None:
        if not math.isfinite(self.reward):
            raise ValueError(f"A turn's reward must be finite, not {self.reward}.")

    def __str__(self) -> str:
        return str(self.content)
