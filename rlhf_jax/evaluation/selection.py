"""When to validate during training, which checkpoint is the best, and when patience runs out."""

import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass

import jax.numpy as jnp

from rlhf_jax.errors import UserError
from rlhf_jax.rl.method import Best


@dataclass(frozen=True)
class Selection:
    every: int = 0  # steps between validations; 0 disables them
    metric: str | None = None  # if None, the final weights are the result
    lower_is_better: bool = False
    patience: int | None = None  # stop after this many validations in a row without a new best

    def check(self, names: Collection[str]) -> None:
        if self.metric and self.metric not in names:
            known = ", ".join(name for name in names if not name.endswith("_stderr"))
            raise UserError(f"evaluation.best_metric is {self.metric!r}, but validation gives: {known}.")

    def due(self, step: int, steps: int) -> bool:
        return bool(self.every) and (step % self.every == 0 or step == steps)

    def update(self, best: Best, step: int, figures: Mapping[str, float]) -> Best:
        if self.metric is None:
            return best
        score = jnp.float32(figures.get(self.metric, math.nan) * (-1 if self.lower_is_better else 1))
        if score > best.score:
            return Best(score, jnp.int32(step), jnp.int32(0))
        return best._replace(waited=best.waited + 1)

    def exhausted(self, best: Best) -> bool:
        return self.patience is not None and int(best.waited) >= self.patience
