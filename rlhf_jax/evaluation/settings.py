"""The config's `evaluation` section."""

import dataclasses
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from rlhf_jax.sampling.rules import Sampling
from rlhf_jax.settings import POSITIVE, from_config, setting

_SELECTING = (lambda c: c.evaluation.best_metric, "without evaluation.best_metric")
_REWARDED = (lambda c: c.reward.functions or c.environment.factory is not None, "without reward.functions")


@dataclass(frozen=True)
class EvaluationSettings:
    temperature: float | None = None
    beams: int | None = setting(None, POSITIVE)
    responses_per_prompt: int | None = setting(None, POSITIVE)
    best_of: int = setting(1, POSITIVE, needs=_REWARDED)  # keep the best of this many samples by reward
    win_rate: bool = setting(False, needs=_REWARDED)
    baselines: bool = setting(True, free=True)
    generate: bool = False
    metrics: tuple = ()
    perplexity: bool = False
    distinct: bool = False
    betas: tuple[float, ...] = ()  # additional guidance strengths to evaluate
    max_rows: int | None = setting(None, POSITIVE)
    before: bool = True
    every: int = setting(0, needs=(lambda c: not c.evaluation.every_epochs, "with evaluation.every_epochs"))
    every_epochs: float | None = setting(None, POSITIVE)
    best_metric: str | None = setting(
        None, needs=(lambda c: c.evaluation.every or c.evaluation.every_epochs, "without evaluation.every")
    )
    lower_is_better: bool | None = setting(None, needs=_SELECTING)
    patience: int | None = setting(None, POSITIVE, needs=_SELECTING)

    def sampling(self, training: Sampling) -> Sampling:
        overrides: dict[str, Any] = {"temperature": self.temperature, "beams": self.beams}
        return dataclasses.replace(training, **{name: x for name, x in overrides.items() if x is not None})

    def group(self, training: int) -> int:
        """Returns the number of responses to sample per prompt, given the number used in training."""
        return (self.responses_per_prompt or (training if self.best_of == 1 else 1)) * self.best_of

    def conflicts(self, config: Any, training: bool) -> Iterator[str]:
        sampling = self.sampling(from_config(Sampling, config.generation))
        if not all(type(beta) in (int, float) and math.isfinite(beta) for beta in self.betas):
            yield f"evaluation.betas is {self.betas}, but must hold finite numbers."
        if self.group(config.generation.responses_per_prompt) > sampling.beams > 1:
            yield (
                "Beam search gives at most as many responses as it has beams. Raise generation.beams or "
                "evaluation.beams, or lower responses_per_prompt in the same section."
            )
        if self.best_of > 1 and sampling.beams == 1 and sampling.temperature < 0.05:
            yield "evaluation.best_of needs samples that differ. Set evaluation.temperature to 0.05 or more."
