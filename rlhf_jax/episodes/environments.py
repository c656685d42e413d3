"""Loads the user's tools and environments, and pools environment instances for reuse."""

import collections
import inspect
import json
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from rlhf_jax import hooks
from rlhf_jax.data import conversations
from rlhf_jax.episodes.settings import EnvironmentSettings
from rlhf_jax.errors import UserError
from rlhf_jax.rewards.calls import resolved
from rlhf_jax.rewards.scoring import Reward

Name = str | None  # an environment's key in a dict of factories; None if there is no such dict
_FACTORY = "environment.factory"


def name_in(row: Mapping[str, Any], names: Mapping[Name, Any]) -> Name:
    """Returns the name of the environment that a row uses."""
    if None in names:
        return None
    if not isinstance(name := row.get("environment"), str) or name not in names:
        raise UserError(f"`environment` is {name!r:.40}, but must be one of {list(names)}.")
    return name


class Environments:
    """A run's environments. Without a factory there is just one, None, which has only the plain tools."""

    def __init__(self, settings: EnvironmentSettings) -> None:
        self._plain = [hooks.function(spec, "environment.tools") for spec in settings.tools]
        given = settings.factory
        given = given[0] if isinstance(given, tuple) and len(given) == 1 else given  # a config wraps a dict
        given = hooks.resolve(given, _FACTORY)
        specs = given if isinstance(given, Mapping) else {None: given}
        self._factories: dict[Name, Callable] = {
            name: (lambda: None) if given is None else hooks.guarded(hooks.function(spec, _FACTORY), _FACTORY)
            for name, spec in specs.items()
        }
        self._pool = {name: [make()] for name, make in self._factories.items()}
        first = {name: instances[0] for name, instances in self._pool.items()}
        if not first or (given is not None and not all(hasattr(x, "reset") for x in first.values())):
            raise UserError(f"{_FACTORY} must make an object that has a method `reset`.")
        self.schemas = {name: list(map(_schema, self.tools(x).values())) for name, x in first.items()}
        classes = dict.fromkeys(type(x) for x in first.values() if hasattr(x, "get_reward"))
        self.rewards = [Reward(cls.__name__, _reward_of(cls)) for cls in classes]

    def tools(self, environment: object) -> dict[str, Callable]:
        """Returns the plain tools, followed by the environment's public methods in alphabetical order."""
        names = [name for name, _ in inspect.getmembers(type(environment), inspect.isfunction)]
        public = [x for x in names if not x.startswith("_") and x not in ("reset", "get_reward")]
        tools = [(hooks.name_of(x), x) for x in self._plain] + [(x, getattr(environment, x)) for x in public]
        for name, count in collections.Counter(name for name, _ in tools).items():
            if count > 1:
                raise UserError(f"Two tools are called `{name}`. Rename one.")
        return dict(tools)

    def instances(self, names: Sequence[Name]) -> list[Any]:
        """Returns a separate instance for each entry of `names`. Later calls reuse the instances."""
        for name, count in collections.Counter(names).items():
            self._pool[name] += [self._factories[name]() for _ in range(count - len(self._pool[name]))]
        unused = {name: iter(instances) for name, instances in self._pool.items()}
        return [next(unused[name]) for name in names]

    def discard(self, instance: object) -> None:
        self._pool = {name: [x for x in pool if x is not instance] for name, pool in self._pool.items()}


def reset(environment: Any, columns: Mapping[str, Any]) -> str:
    """Calls `environment.reset` with the columns it accepts, and returns the text to add to the prompt."""
    if environment is None:
        return ""
    parameters = inspect.signature(environment.reset).parameters
    takes_any = any(x.kind == x.VAR_KEYWORD for x in parameters.values())

    def reset() -> Any:
        return resolved(
            environment.reset(**{k: x for k, x in columns.items() if takes_any or k in parameters})
        )

    return as_text(hooks.guarded(reset, _FACTORY)(), "reset") or ""


def as_text(result: object, method: str) -> str | None:
    """Validates the text that an environment's method returned for the model, and joins a list of blocks."""
    if isinstance(result, list):
        return conversations.chat([{"role": "user", "content": result}], method)[0]["content"]
    if not isinstance(result, str | None):
        raise UserError(f"`{method}` must return a text, a list of text blocks or None, not {result!r:.40}.")
    return result


def _reward_of(cls: Any) -> Callable:
    def get_reward(environments: list[Any]) -> list:
        return [resolved(x.get_reward()) if type(x) is cls else None for x in environments]

    get_reward.__module__ = cls.__module__  # so that it gets the slow-call warning for user code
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
