"""The config's `environment` section."""

from dataclasses import dataclass
from typing import Any

from rlhf_jax.settings import POSITIVE, setting

LIMITS = ("max_turns", "max_result_length", "timeout", "concurrency")


_IN_EPISODES = (lambda s: s.enabled, "without environment.tools or environment.factory")


@dataclass(frozen=True)
class EnvironmentSettings:
    tools: tuple = ()
    factory: Any = None  # one factory, or a dict of factories keyed by a row's `environment` column
    max_turns: int | None = setting(None, POSITIVE, needs=_IN_EPISODES)  # counts only the model's turns
    max_result_length: int = setting(20_000, POSITIVE, needs=_IN_EPISODES)  # characters
    timeout: float = setting(60.0, POSITIVE, needs=_IN_EPISODES)  # seconds per call
    # Number of threads for calls. With 0, calls run on the main thread.
    concurrency: int = setting(256, needs=_IN_EPISODES, free=True)

    @property
    def enabled(self) -> bool:
        """Whether responses are multi-turn episodes."""
        return bool(self.tools) or self.factory is not None
