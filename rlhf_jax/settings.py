"""Declares settings.

A frozen dataclass becomes a config section, with its types, defaults and checks. The dataclass's
`__post_init__` should raise a UserError if its values contradict each other. Built-in rules that span several
sections are in `config/checks.py`. A user's class adds such rules by yielding error messages from
`conflicts(self, config, training)`. To warn about fields that have no effect, a class yields
`(field names, reason)` from `idle(self)`.
"""

import dataclasses
import functools
import math
import types
import typing
from collections.abc import Callable, Collection, Iterator
from typing import Any, NamedTuple, TypeVar

from rlhf_jax.errors import UserError

__all__ = ["BELOW_ONE", "FINITE", "FRACTION", "POSITIVE", "Idle", "Range", "section", "setting"]

T = TypeVar("T")
Idle = Iterator[tuple[Collection[str], str]]


class Range(NamedTuple):
    """The values that a number may have."""

    contains: Callable[[Any], bool]
    description: str  # completes the error message "NAME must be ..."


NON_NEGATIVE = Range(lambda x: x >= 0, "at least 0")
POSITIVE = Range(lambda x: x > 0, "above 0")
FRACTION = Range(lambda x: 0 <= x <= 1, "from 0 to 1")
BELOW_ONE = Range(lambda x: 0 <= x < 1, "at least 0 and below 1")
FINITE = Range(lambda x: True, "finite")


def setting(
    default: object,
    allowed: Range | Collection[str] = NON_NEGATIVE,
    *,
    needs: tuple[Callable[[Any], Any], str] | None = None,
    convert: Callable[[Any, str], Any] | None = None,
    free: bool = False,
    location: bool = False,
    shapes_weights: bool = False,
    static: bool = False,
) -> Any:
    """Declares a config field with rules. A plain `name: float = 1.0` means the same as `setting(1.0)`.

    Args:
        default: The default value. The field's type comes from its annotation.
        allowed: A range for a number, or the choices for a string.
        needs: `(test, reason)`. If the field is set and `test(section)` is false, the error is "NAME has no
            effect REASON".
        convert: Turns `(value, dotted name)` into what the dataclass holds, unless the value is None.
        free: True if the field does not affect the run's result, and so may change on resume.
        location: True if the field names a model or a data set. On resume, its contents are compared and
            not its path, so the files may move.
        shapes_weights: True if a checkpoint's weights cannot be loaded once this field has changed.
        static: True if this float must stay a Python number inside jitted functions, and never be traced.
    """
    rules = {"allowed": allowed, "needs": needs, "convert": convert}
    flags = {"free": free, "location": location, "shapes_weights": shapes_weights, "static": static}
    return dataclasses.field(default=default, metadata={**rules, **flags})


def section(name: str, default: object) -> Any:
    """Declares a dataclass field that holds the config section `name`, of the same class as `default`."""
    return dataclasses.field(default=default, metadata={"section": name})


def derived(default: object = None) -> Any:
    """Declares a dataclass field that is computed by the library and does not appear in the config."""
    return dataclasses.field(default=default, metadata={"derived": True})


@dataclasses.dataclass(frozen=True)
class Setting:
    """The declaration of one field: its default, its type, and the arguments of `setting`."""

    default: Any
    kind: type  # bool, int, float, str, tuple or object
    optional: bool
    allowed: Any = NON_NEGATIVE
    needs: tuple[Callable[[Any], Any], str] | None = None
    convert: Callable[[Any, str], Any] | None = None
    free: bool = False
    location: bool = False
    shapes_weights: bool = False
    static: bool = False

    def check(self, name: str, value: Any) -> None:
        if not isinstance(self.allowed, Range):
            if value is not None and value not in self.allowed:
                raise UserError(f"{name} is {value!r}. Choose one of: {', '.join(self.allowed)}.")
        elif type(value) in (int, float) and not (math.isfinite(value) and self.allowed.contains(value)):
            raise UserError(f"{name} is {value}, but must be {self.allowed.description}.")


@functools.cache
def declared(cls: Any) -> dict[str, Setting]:
    """Returns a dataclass's settings by name. A nested dataclass's settings get dotted names."""
    settings: dict[str, Setting] = {}
    hints = typing.get_type_hints(cls)
    for field in _fields(cls):
        hint, default = hints[field.name], field.default
        if default is dataclasses.MISSING:
            raise UserError(f"{cls.__name__}.{field.name} needs a default: a number, string, tuple or None.")
        if dataclasses.is_dataclass(default):
            settings |= {f"{field.name}.{name}": x for name, x in declared(type(default)).items()}  # type: ignore[arg-type]
            continue
        is_union = typing.get_origin(hint) in (typing.Union, types.UnionType)
        members = typing.get_args(hint) if is_union else (hint,)
        kinds = [typing.get_origin(x) or x for x in members if x is not type(None)]
        kind = kinds[0] if len(kinds) == 1 and kinds[0] in (bool, int, float, str, tuple) else object
        optional = default is None or kind is object or type(None) in members
        default = float(default) if kind is float and default is not None else default
        settings[field.name] = Setting(default, kind, optional, **field.metadata)
    return settings


def sections_of(cls: Any) -> dict[str, type]:
    """Returns the config sections that a settings class includes with `section()`, as {name: class}."""
    sections: dict[str, type] = {}
    for field in _section_fields(cls):
        sections |= {field.metadata["section"]: type(field.default), **sections_of(field.default)}
    return sections


def from_config(
    cls: type[T], values: Any, name: str | None = None, /, sections: Any = None, **more: object
) -> T:
    """Builds a settings dataclass from the values of one config section.

    Args:
        name: The section's name. If given, each field's `convert` runs, which may import the user's code.
        sections: The values of all sections, by name. If None, fields declared with `section()` keep their
            defaults.
        more: Values for fields declared with `derived()`, or overrides of the section's values.
    """
    arguments = {}
    for field in _fields(cls):
        value, convert = values[field.name], field.metadata.get("convert")
        if dataclasses.is_dataclass(field.default):
            value = from_config(type(field.default), value, name and f"{name}.{field.name}")
        elif name and convert and value is not None:
            value = convert(value, f"{name}.{field.name}")
        arguments[field.name] = value
    if sections is not None:
        for field in _section_fields(cls):
            other = field.metadata["section"]
            arguments[field.name] = from_config(
                type(field.default), sections[other], name and other, sections
            )
    return cls(**arguments | more)


def from_dict(cls: type[T], values: Any, name: str) -> T:
    """Builds a settings dataclass from a user's dict of field values, validating them like config fields."""
    known = declared(cls)  # type: ignore[arg-type]
    if not (hasattr(values, "items") and known.keys() >= set(values)):
        raise UserError(f"{name} is {values!r}, but must be a dict with keys among: {', '.join(known)}.")
    for key, value in values.items():
        if known[key].kind in (int, float) and type(value) not in (int, known[key].kind):
            raise UserError(f"{name}.{key} is {value!r}, but must be of type {known[key].kind.__name__}.")
        known[key].check(f"{name}.{key}", value)
    return cls(**values)


def _fields(cls: Any) -> list[dataclasses.Field]:
    return [field for field in dataclasses.fields(cls) if not field.metadata.keys() & {"derived", "section"}]


def _section_fields(cls: Any) -> list[dataclasses.Field]:
    return [field for field in dataclasses.fields(cls) if "section" in field.metadata]
