"""The config's `evaluation` section."""

import dataclasses
import math
from dataclasses import dataclass
from typing import Any

from rlhf_jax.errors import UserError
from rlhf_jax.sampling.rules import Sampling
from rlhf_jax.settings import POSITIVE, setting

_SELECTING = (lambda s: s.best_metric, "without evaluation.best_metric")


@dataclass(frozen=True)
class EvaluationSettings:
    temperature: float | None = None
    beams: int | None = setting(None, POSITIVE)
    responses_per_prompt: int | None = setting(None, POSITIVE)
    best_of: int = setting(1, POSITIVE)  # keep the best of this many samples by reward
    win_rate: bool = False
    baselines: bool = setting(True, free=True)
    generate: bool = False
    metrics: tuple = ()
    perplexity: bool = False
    distinct: bool = False
    betas: tuple[float, ...] = ()  # additional guidance strengths to evaluate
    max_rows: int | None = setting(None, POSITIVE)
    before: bool = True
    every: int = setting(0, needs=(lambda s: not s.every_epochs, "with evaluation.every_epochs"))
    every_epochs: float | None = setting(None, POSITIVE)
    best_metric: str | None = setting(
        None, needs=(lambda s: s.every or s.every_epochs, "without evaluation.every")
    )
    lower_is_better: bool | None = setting(None, needs=_SELECTING)
    patience: int | None = setting(None, POSITIVE, needs=_SELECTING)

    def sampling(self, training: Sampling) -> Sampling:
        overrides: dict[str, Any] = {"temperature": self.temperature, "beams": self.beams}
        return dataclasses.replace(training, **{name: x for name, x in overrides.items() if x is not None})

    def group(self, training: int) -> int:
        """Returns the number of responses to sample per prompt, given the number used in training."""
        return (self.responses_per_prompt or (training if self.best_of == 1 else 1)) * self.best_of

    def __post_init__(self) -> None:
        if not all(type(beta) in (int, float) and math.isfinite(beta) for beta in self.betas):
            raise UserError(f"evaluation.betas is {self.betas}, but must hold finite numbers.")
