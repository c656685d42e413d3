"""The config's `environment` section."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from rlhf_jax.settings import POSITIVE, setting

LIMITS = ("max_turns", "max_result_length", "timeout", "concurrency")


def in_episodes(config: Any) -> bool:
    return bool(config.environment.tools) or config.environment.factory is not None


_IN_EPISODES = (in_episodes, "without environment.tools or environment.factory")


@dataclass(frozen=True)
class EnvironmentSettings:
    tools: tuple = ()
    factory: Any = None  # one factory, or a dict of factories keyed by a row's `environment` column
    max_turns: int | None = setting(None, POSITIVE, needs=_IN_EPISODES)  # counts only the model's turns
    max_result_length: int = setting(20_000, POSITIVE, needs=_IN_EPISODES)  # characters
    timeout: float = setting(60.0, POSITIVE, needs=_IN_EPISODES)  # seconds per call
    # Number of threads for calls. With 0, calls run on the main thread.
    concurrency: int = setting(256, needs=_IN_EPISODES, free=True)

    def conflicts(self, config: Any, training: bool) -> Iterator[str]:
        if not in_episodes(config):
            return
        used = {"mixer.length": config.mixer.length, "evaluation.beams": (config.evaluation.beams or 1) > 1}
        used["evaluation.win_rate"] = config.evaluation.win_rate
        for name in filter(used.get, used):
            yield f"{name} is for single turns. Unset it, or environment.tools and environment.factory."
