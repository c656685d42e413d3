"""The config object: its defaults, which follow the algorithm, and how a field is overridden."""

import difflib
import functools
import logging
import math
import os
from collections.abc import Callable, Collection, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from flax.traverse_util import flatten_dict, unflatten_dict
from ml_collections import ConfigDict, FieldReference

from rlhf_jax.config.sections import algorithm_of, settings_for, unknown_field
from rlhf_jax.errors import UserError
from rlhf_jax.settings import Setting

_PACKAGE = Path(__file__).parents[1]
# The recipes are in `rlhf_jax/configs` when installed from a wheel, and in `configs` in a source checkout.
SHIPPED = _PACKAGE / "configs" if (_PACKAGE / "configs").is_dir() else _PACKAGE.parent / "configs"
ADAPTER_RATE = 10  # with LoRA or adapters, the default learning rate is multiplied by this
# Durations that may be given in steps or in epochs, as (steps field, epochs field, the value that the steps
# field gets when the epochs field is set).
TWO_UNITS = ("train.steps", "train.epochs", None), ("evaluation.every", "evaluation.every_epochs", 0)
TYPE_NAMES = {int: "a whole number", float: "a number", bool: "true or false", str: "text"}
MAX_USER_DEPTH = 8

log = logging.getLogger("rlhf_jax")


class Field(FieldReference):
    """A config field whose value is `default()` until assigned, so defaults can depend on the algorithm."""

    def __init__(self, default: Callable[[], object], kind: type) -> None:
        super().__init__(None, field_type=kind)
        self.default = default
        self.is_set = False
        self.is_override = False  # True if the field was assigned after the recipe or saved config was loaded
        # On resume, holds the default that this field had when the run began. Otherwise empty.
        self.recorded: tuple[object, ...] = ()

    def get(self) -> object:
        return super().get() if self.is_set else self.default()

    def set(self, value: object, type_safe: bool = True) -> None:
        super().set(value, type_safe)
        self.is_set = self.is_override = True

    def __setstate__(self, state: dict[str, object]) -> None:
        self.__dict__.update(state)  # on `deepcopy`, the base class would drop the attributes added here


class Section(ConfigDict):
    """A ConfigDict that raises a short UserError, with a hint, if an unknown field is assigned."""

    @classmethod
    def of(cls, fields: Mapping[str, object], algorithm: Field, prefix: str = "") -> "Section":
        section = cls()
        for name, value in fields.items():
            section[name] = cls.of(value, algorithm, f"{prefix}{name}.") if isinstance(value, dict) else value
        section.__dict__["_naming"] = algorithm, prefix
        return section

    def __setitem__(self, key: str, value: object) -> None:
        if self.is_locked and key not in self and "_naming" in vars(self):
            algorithm, prefix = vars(self)["_naming"]
            raise UserError(unknown_field(prefix + key, algorithm.get()))
        super().__setitem__(key, value)

    def __setstate__(self, state: dict[str, object]) -> None:
        super().__setstate__(state)
        self.__dict__.update(state)


class UserSection(ConfigDict):
    """A ConfigDict that accepts new fields and changes of type, even inside a locked config."""

    def __init__(self, values: Any = None, *_: object, **__: object) -> None:
        super().__init__(values, type_safe=False)

    def lock(self) -> "UserSection":
        return self


def flatten(config: ConfigDict) -> dict[str, Any]:
    """Returns every value in the config, by its dotted name."""
    return flatten_dict(config.to_dict(), sep=".")


def field_objects(config: ConfigDict, prefix: str = "") -> dict[str, Field]:
    """Returns the config's `Field` objects by dotted name. `config.user` values are not `Field`s."""
    fields: dict[str, Field] = {}
    for key, value in config.items(preserve_field_references=True):
        if isinstance(value, ConfigDict):
            fields |= field_objects(value, f"{prefix}{key}.")
        elif isinstance(value, Field):
            fields[prefix + key] = value
    return fields


def unset_fields(config: ConfigDict) -> dict[str, Field]:
    """Returns the fields to which neither a recipe nor the user has assigned a value."""
    return {name: field for name, field in field_objects(config).items() if not field.is_set}


def base_config(algorithm: object = "ppo") -> ConfigDict:
    """Returns the default config. If the algorithm is changed later, unset fields take its defaults."""
    settings = settings_for(algorithm)
    fields: dict[str, Field] = {}
    for name, declaration in settings.items():
        default = functools.partial(_default, fields, name, declaration.default)
        fields[name] = Field(default, declaration.kind)
    fields["algorithm"].set(algorithm)
    if unknown := algorithm_of(algorithm).defaults.keys() - settings.keys():
        raise UserError(f"The algorithm's `defaults` are wrong. {unknown_field(min(unknown), algorithm)}")
    config = Section.of(unflatten_dict(fields, sep="."), fields["algorithm"])
    config.user = UserSection()
    return config.lock()


def _default(fields: Mapping[str, Field], name: str, declared_default: object) -> object:
    for steps, epochs, off in TWO_UNITS:
        other = fields[epochs if name == steps else steps]
        if name in (steps, epochs) and other.is_set and other.get():
            return off if name == steps else None
    if fields[name].recorded:
        return fields[name].recorded[0]
    value: Any = algorithm_of(fields["algorithm"].get()).defaults.get(name, declared_default)
    adapters = "model.lora_rank", "model.adapter_width"
    if name == "optimizer.learning_rate" and any(fields[adapter].get() for adapter in adapters):
        return round(value * ADAPTER_RATE, 15)
    return value


def complete(config: ConfigDict) -> ConfigDict:
    """Returns a copy of the user's config with defaults for all missing fields, which the run may modify."""
    if not isinstance(config, ConfigDict):
        raise UserError(f"A config is a ConfigDict, as `load_config` returns, not a {type(config).__name__}.")
    copy, unset = base_config(config.get("algorithm", "ppo")), unset_fields(config)
    values = dict(_dotted(config, settings_for(copy.algorithm)))
    override(copy, {name: value for name, value in values.items() if name not in unset})
    originals = field_objects(config)
    for name, field in field_objects(copy).items():
        if name in originals:
            field.recorded = originals[name].recorded
            field.is_override = originals[name].is_override
    return copy


def override(config: ConfigDict, values: Mapping[str, Any]) -> ConfigDict:
    """Sets fields in place. Setting `train.steps` unsets `train.epochs`, and vice versa (`TWO_UNITS`)."""
    if values.get("algorithm", config.algorithm) is not config.algorithm:
        _switch_algorithm(config, values["algorithm"])
    settings = settings_for(config.algorithm)
    values = dict(_dotted(values, settings))
    for steps, epochs, off in TWO_UNITS:
        if values.get(steps) is not None:
            values.setdefault(epochs, None)
        if values.get(epochs) is not None:
            values.setdefault(steps, off)
    if "data.train" in values and "data.validation" not in values:
        without_stock_validation(config, values["data.train"])
    user_names = list(flatten(config.user))
    for name, value in values.items():
        if name.startswith("user."):
            key = name.removeprefix("user.")
            if key not in user_names and (closest := difflib.get_close_matches(key, user_names, 1, 0.8)):
                log.warning(f"{name} is a new field. Did you mean user.{closest[0]}?")
            _set_user_field(config, name, value)
        elif name in settings:
            section, _, key = name.rpartition(".")
            (config[section] if section else config)[key] = _typed(value, name, settings[name])
        else:
            raise UserError(unknown_field(name, config.algorithm))
    return config


def _dotted(values: Any, known: Collection[str], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Flattens nested mappings into (dotted name, value) pairs. Values named in `known` are kept whole."""
    for key, value in values.items():
        if isinstance(value, ConfigDict | Mapping) and prefix + key not in known:
            yield from _dotted(value, known, f"{prefix}{key}.")
        else:
            yield prefix + key, value


def _typed(value: object, name: str, declaration: Setting) -> object:
    kind = declaration.kind
    if isinstance(value, np.generic):
        value = value.item()
    if isinstance(value, os.PathLike):
        value = os.fspath(value)
    if isinstance(value, ConfigDict | Mapping) and kind is object:
        # Wrapped in a tuple, because ConfigDict would turn a bare dict into a nested section.
        value = (dict(value.items()),)
    elif kind is tuple and not isinstance(value, tuple):
        value = tuple(value) if isinstance(value, list) else () if value is None else (value,)
    elif type(value) is int and (kind is float or name == "reward.classifier.label"):
        value = kind(value)
    if value is None:
        fits = declaration.optional
    else:
        fits = isinstance(value, kind) and not (kind is int and isinstance(value, bool))
    if not fits:
        hint = " For a share of the run, set optimizer.warmup_ratio." * (name == "optimizer.warmup_steps")
        raise UserError(f"{name} takes {TYPE_NAMES.get(kind, kind.__name__)}, not {value!r}.{hint}")
    return value


def _switch_algorithm(config: ConfigDict, algorithm: object) -> None:
    """Sets the algorithm, and replaces the previous algorithm's config sections with its own."""
    new, unset = base_config(algorithm), unset_fields(config)
    with config.unlocked():
        for section in [name for name in config if name not in new]:
            if any(f"{section}.{name}" not in unset for name in flatten(config[section])):
                raise UserError(
                    f"`{section}` has settings, but the algorithm {algorithm!r} does not read them."
                )
            del config[section]
        config.update({name: new[name] for name in new if name not in config})
    config.lock().algorithm = algorithm


def without_stock_validation(config: ConfigDict, train: object) -> None:
    """If `data.train` is replaced, unsets the built-in or Hub validation and reference data sets."""
    if not (isinstance(train, str) and (train == config.data.train or train.startswith("builtin:"))):
        for section, name in ((config.data, "validation"), (config.reward_model, "references")):
            if (section[name] or "").startswith(("builtin:", "hub:")):
                section[name] = None


def _set_user_field(config: ConfigDict, name: str, value: object) -> None:
    *parents, key = name.split(".")
    if len(parents) > MAX_USER_DEPTH or not all(map(str.isidentifier, [*parents, key])):
        raise UserError(f"{name} cannot be a field. Use up to {MAX_USER_DEPTH} Python names, joined by dots.")
    for parent in parents:
        if parent not in config:
            config[parent] = UserSection()
        if not isinstance(config := config[parent], ConfigDict):
            raise UserError(f"{name} cannot be set, as `{parent}` is a value and not a section.")
    with config.ignore_type():
        config[key] = _recordable(value, name)


def _recordable(value: object, name: str, depth: int = 0) -> object:
    """Returns a `config.user` value with lists as tuples. Raises if JSON cannot represent the value."""
    value = value.item() if isinstance(value, np.generic) else value
    if isinstance(value, tuple | list) and depth < MAX_USER_DEPTH:
        return tuple(_recordable(item, name, depth + 1) for item in value)
    if value is None or isinstance(value, int | str) or (isinstance(value, float) and math.isfinite(value)):
        return value
    kind = "a dict inside a list" if isinstance(value, Mapping) else f"{value!r:.40}"
    raise UserError(f"{name} takes a finite number, a text, a boolean, None or a list of those, not {kind}.")
