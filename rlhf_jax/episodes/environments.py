"""Loads the user's tools and environments for multi-turn episodes, and keeps a pool of environments."""

import collections
import inspect
import json
import math
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from rlhf_jax import hooks
from rlhf_jax.data import conversations
from rlhf_jax.errors import UserError
from rlhf_jax.rewards.scoring import Reward, accepted_keywords, await_result
from rlhf_jax.settings import POSITIVE, setting

Name = str | None  # an environment's key in `environment.factory`, or None if that setting is not a dict
_FACTORY = "environment.factory"
LIMITS = ("max_turns", "max_result_length", "timeout", "concurrency")
_IN_EPISODES = (lambda s: s.enabled, "without environment.tools or environment.factory")


@dataclass(frozen=True)
class EnvironmentSettings:
    tools: tuple = ()
    # A function that creates an environment, or a dict of such functions, keyed by the `environment` column.
    factory: Any = None
    max_turns: int | None = setting(None, POSITIVE, needs=_IN_EPISODES)  # the maximum number of model turns
    # The maximum number of characters in a tool's result.
    max_result_length: int = setting(20_000, POSITIVE, needs=_IN_EPISODES)
    timeout: float = setting(60.0, POSITIVE, needs=_IN_EPISODES)  # in seconds, per tool or environment call
    # The number of threads that run tool and environment calls. With 0, the calls run on the main thread.
    concurrency: int = setting(256, needs=_IN_EPISODES, free=True)

    @property
    def enabled(self) -> bool:
        """Whether responses are multi-turn episodes."""
        return bool(self.tools) or self.factory is not None


class ContractError(UserError):
    """Raised when a tool returns an invalid result. The tool is at fault, not the model, so the run stops."""


@dataclass(frozen=True)
class Feedback:
    """A result with a reward and an end-of-episode flag, for a tool or a simulated user to return."""

    # The text or result shown to the model. If a simulated user returns None here, the episode ends.
    content: object = None
    reward: float = 0.0  # the reward for the model's latest turn
    done: bool = False  # if true, the episode ends

    def __post_init__(self) -> None:
        try:
            is_valid = math.isfinite(self.reward) and not isinstance(self.done, str)
            bool(self.done)  # raises ValueError if `done` is an array of several values
        except (TypeError, ValueError, OverflowError):
            is_valid = False
        if not is_valid:
            raise ContractError(
                "Feedback needs a finite number as `reward` and a boolean as `done`, but got "
                f"reward={self.reward!r:.40} and done={self.done!r:.40}."
            )

    def __str__(self) -> str:
        return str(self.content)


def environment_name(row: Mapping[str, Any], names: Collection[Name]) -> Name:
    """Returns the name of the environment that a row uses."""
    if None in names:
        return None
    if not isinstance(name := row.get("environment"), str) or name not in names:
        raise UserError(f"`environment` is {name!r:.40}, but must be one of {list(names)}.")
    return name


class Environments:
    """A pool of reusable environment instances. A run that has only tools uses None as its environment."""

    def __init__(self, settings: EnvironmentSettings) -> None:
        self._plain = [hooks.function(spec, "environment.tools") for spec in settings.tools]
        factory = settings.factory
        # If `environment.factory` is a dict, the config parser has wrapped it in a 1-tuple.
        if isinstance(factory, tuple) and len(factory) == 1:
            [factory] = factory
        factory = hooks.resolve(factory, _FACTORY)
        self._factories: dict[Name, Callable] = {None: lambda: None}
        if factory is not None:
            specs = factory if isinstance(factory, Mapping) else {None: factory}
            self._factories = {
                name: hooks.guarded(hooks.function(spec, _FACTORY), _FACTORY) for name, spec in specs.items()
            }
        self._pool = {name: [make()] for name, make in self._factories.items()}
        first = {name: instances[0] for name, instances in self._pool.items()}
        if not first or (factory is not None and not all(hasattr(x, "reset") for x in first.values())):
            raise UserError(f"{_FACTORY} must make an object that has a method `reset`.")
        self.schemas = {name: list(map(_schema, self.tools(x).values())) for name, x in first.items()}
        classes = dict.fromkeys(type(x) for x in first.values() if hasattr(x, "get_reward"))
        self.rewards = [Reward(cls.__name__, _reward_of(cls)) for cls in classes]

    def tools(self, environment: object) -> dict[str, Callable]:
        """Returns the functions in `environment.tools`, then the environment's public methods, by name."""
        names = [name for name, _ in inspect.getmembers(type(environment), inspect.isfunction)]
        public = [x for x in names if not x.startswith("_") and x not in ("reset", "get_reward")]
        tools = [(hooks.name_of(x), x) for x in self._plain] + [(x, getattr(environment, x)) for x in public]
        for name, count in collections.Counter(name for name, _ in tools).items():
            if count > 1:
                raise UserError(f"Two tools are called `{name}`. Rename one.")
        return dict(tools)

    def instances(self, names: Sequence[Name]) -> list[object]:
        """Returns a separate environment instance for each entry of `names`. Later calls reuse them."""
        for name, count in collections.Counter(names).items():
            self._pool[name] += [self._factories[name]() for _ in range(count - len(self._pool[name]))]
        unused = {name: iter(instances) for name, instances in self._pool.items()}
        return [next(unused[name]) for name in names]

    def discard(self, instance: object) -> None:
        """Removes an instance from the pool, so that no later episode gets it."""
        self._pool = {name: [x for x in pool if x is not instance] for name, pool in self._pool.items()}


def reset(environment: Any, columns: Mapping[str, Any]) -> str | None:
    """Calls `environment.reset` with the row's columns that it accepts. Returns text to add to the prompt."""
    if environment is None:
        return None

    def reset() -> object:  # named `reset` because error messages show the function's name
        return await_result(environment.reset(**accepted_keywords(environment.reset, columns)))

    return as_text(hooks.guarded(reset, _FACTORY)(), "reset")


def as_text(result: object, method: str) -> str | None:
    """Checks that an environment's `method` returned text or None. A list of text blocks is joined."""
    if isinstance(result, list):
        [message] = conversations.chat([{"role": "user", "content": result}], method)
        if "images" in message:
            raise UserError(f"`{method}` returned an image, but an episode can hold only text.")
        return message["content"]
    if not isinstance(result, str | None):
        raise UserError(f"`{method}` must return a text, a list of text blocks or None, not {result!r:.40}.")
    return result


def _reward_of(cls: Any) -> Callable:
    def get_reward(environments: list[Any]) -> list:
        return [await_result(x.get_reward()) if type(x) is cls else None for x in environments]

    # Only functions from the user's modules get slow-call warnings, so give this wrapper the user's module.
    get_reward.__module__ = cls.__module__
    return get_reward


def _schema(tool: Callable) -> dict[str, Any]:
    from transformers.utils import get_json_schema

    try:
        return json.loads(json.dumps(get_json_schema(tool)))
    except Exception as error:  # Transformers raises custom errors, and evaluating hints can raise anything
        raise UserError(
            f"The tool `{hooks.name_of(tool)}` needs type hints, and a docstring that describes each "
            f"argument under `Args:`. {error}"
        ) from None
