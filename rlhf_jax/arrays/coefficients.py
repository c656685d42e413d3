"""Passes coefficients to jitted functions as inputs, so runs that differ only in them share a compilation."""

import dataclasses
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import jax


class UserValues(dict[str, Any]):
    """`config.user` as passed to rewards and loss terms. Allows both `user.name` and `user["name"]`."""

    def __init__(self, values: Mapping[str, Any]) -> None:
        super().__init__({k: UserValues(x) if isinstance(x, Mapping) else x for k, x in values.items()})
        self.__dict__ = self


class Jitted:
    """Like `jax.jit(fn)`, but the float fields of `owners`, the library's dataclasses, are traced inputs.

    While `fn` is traced, those fields hold tracers, so never pass an owner to user code. A field that is 0
    stays a Python number, because 0 turns a feature off.
    """

    def __init__(self, fn: Callable, owners: Sequence[object], **options: Any) -> None:
        places = [place for owner in owners for place in _floats(owner)]
        self._values = [fields[name] for fields, name in places]

        def put(values: Sequence[float | jax.Array]) -> None:
            for (fields, name), value in zip(places, values, strict=True):
                fields[name] = value

        numbers = self._values  # a reference to `self` in `traced` would make a cycle and delay freeing

        @functools.wraps(fn)
        def traced(*args: Any, coefficients: Sequence[jax.Array]) -> Any:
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


def nonzero(coefficient: object) -> bool:
    """Returns `bool(coefficient)`, or True for a tracer, since only nonzero coefficients are traced."""
    return isinstance(coefficient, jax.core.Tracer) or bool(coefficient)


def is_ours(value: object) -> bool:
    """Returns True if this function or class is defined in the library, and not in user code."""
    return getattr(value, "__module__", "").startswith("rlhf_jax.")


def _floats(owner: object) -> Iterator[tuple[dict[str, Any], str]]:
    fields = vars(owner) if dataclasses.is_dataclass(owner) and is_ours(type(owner)) else {}
    for name, value in fields.items():
        if type(value) is float and value:
            yield fields, name
        else:
            yield from _floats(value)
