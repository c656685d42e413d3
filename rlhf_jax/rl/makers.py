"""`ExperienceMaker`: what turns prompts into experience, in your own loop or in the library's."""

import abc
import dataclasses
from collections.abc import Callable
from typing import Any

import jax

from rlhf_jax.data.datasets import Batch
from rlhf_jax.errors import UserError
from rlhf_jax.models.architecture import Params
from rlhf_jax.rl.experience import Experience
from rlhf_jax.rl.method import Collected, Method, State


class ExperienceMaker(abc.ABC):
    @abc.abstractmethod
    def make_experience(self, trained: Params, prompts: Any, key: jax.Array) -> Experience:
        """Samples responses with the weights `trained`, and adds all that a loss needs to know of them."""


class _OwnMaker(ExperienceMaker):
    """Wraps `method.collect`, and keeps its metrics, samples and carry."""

    collect: Callable[[Params, Batch, jax.Array], Collected]
    collected: Collected | None

    def make_experience(self, trained: Params, prompts: Any, key: jax.Array) -> Experience:
        self.collected = self.collect(trained, prompts, key)
        return self.collected.batch


def with_maker(method: Method, replace: Callable[[ExperienceMaker], ExperienceMaker]) -> Method:
    """The method trains on what `replace(its own maker)` makes of each step's `Batch` of prompts."""
    own = _OwnMaker()
    if not isinstance(maker := replace(own), ExperienceMaker):
        raise UserError(f"train.experience_maker must make an ExperienceMaker, not a {type(maker).__name__}.")

    def collect(frozen: Params, state: State, rows: Batch, key: jax.Array) -> Collected:
        own.collect = lambda trained, *rest: method.collect(frozen, state.replace(trained=trained), *rest)
        own.collected = Collected(None, state.carry, {}, [])  # type: ignore[arg-type]
        batch = maker.make_experience(state.trained, rows, key)
        if not isinstance(batch, Experience) or len(batch.mask) % method.minibatches:
            raise UserError(
                "train.experience_maker must give an Experience whose prompts divide into "
                f"{method.minibatches} minibatch(es)."
            )
        return own.collected._replace(batch=batch)

    return dataclasses.replace(method, collect=collect)
