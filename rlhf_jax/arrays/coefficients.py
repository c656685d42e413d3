"""Makes coefficients inputs of a program, so that runs which differ only in them share its compilation."""

import dataclasses
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import jax


class UserValues(dict[str, Any]):
    """`config.user` as rewards and loss terms get it: `user.name` or `user["name"]`."""

    def __init__(self, values: Mapping[str, Any]) -> None:
        super().__init__({k: UserValues(x) if isinstance(x, Mapping) else x for k, x in values.items()})
        self.__dict__ = self


class Jitted:
    """`jax.jit(fn)`, where `fn` reads floats from `owners`, which are the library's own dataclasses.

    While `fn` is traced, and only then, those fields hold tracers, so no user's code may be given an owner.
    A field that is 0 stays a number, because 0 turns a feature off.
    """

    def __init__(self, fn: Callable, owners: Sequence[Any], **options: Any) -> None:
        places = [place for owner in owners for place in _floats(owner)]
        self._values = [fields[name] for fields, name in places]

        def put(values: Sequence[Any]) -> None:
            for (fields, name), value in zip(places, values, strict=True):
                fields[name] = value

        numbers = self._values  # `traced` must not refer to `self`, or only the garbage collector frees it

        @functools.wraps(fn)
        def traced(*args: Any, coefficients: Sequence[Any]) -> Any:
            put(coefficients)
            try:
                return fn(*args)
            finally:
                put(numbers)

        del traced.__wrapped__  # or jit would take the signature of `fn`
        self._jitted = jax.jit(traced, **options)

    def __call__(self, *args: Any) -> Any:
        return self._jitted(*args, coefficients=self._values)

    def lower(self, *args: Any) -> Any:
        return self._jitted.lower(*args, coefficients=self._values)

    def trace(self, *args: Any) -> Any:
        return self._jitted.trace(*args, coefficients=self._values)


def nonzero(coefficient: Any) -> bool:
    """`bool`, for one that may be traced."""
    return isinstance(coefficient, jax.core.Tracer) or bool(coefficient)


def is_ours(value: object) -> bool:
    """Whether this function or class is defined in the library, as opposed to a user's code."""
    return getattr(value, "__module__", "").startswith("rlhf_jax.")


def _floats(owner: Any) -> Iterator[tuple[dict[str, Any], str]]:
    fields = vars(owner) if dataclasses.is_dataclass(owner) and is_ours(type(owner)) else {}
    for name, value in fields.items():
        if type(value) is float and value:
            yield fields, name
        else:
            yield from _floats(value)
