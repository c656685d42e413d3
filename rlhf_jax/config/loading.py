"""Loads a recipe and applies overrides, from Python or as text from the command line."""

import ast
import inspect
import os
import re
from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from ml_collections import ConfigDict

from rlhf_jax.config import user
from rlhf_jax.config.defaults import unset_fields
from rlhf_jax.config.fields import TWO_UNITS, base_config, flatten, settings_for, unknown_field
from rlhf_jax.errors import UserError
from rlhf_jax.hooks import describe, import_file

_PACKAGE = Path(__file__).parents[1]
# A wheel carries the recipes inside the package; a checkout has them beside it.
SHIPPED = _PACKAGE / "configs" if (_PACKAGE / "configs").is_dir() else _PACKAGE.parent / "configs"
_KINDS = {int: "a whole number", float: "a number", bool: "true or false", str: "text"}


def load_recipe(path: str | os.PathLike, **overrides: Any) -> ConfigDict:
    """`load_config` for a file."""
    name, variant = split_variant(path)
    file = Path(name).expanduser()
    if not file.is_file() and file.parent == Path("configs"):
        file = SHIPPED / file.name
    if not file.is_file():
        shipped = ", ".join(f"configs/{path.name}" for path in sorted(SHIPPED.glob("*.py")))
        raise UserError(f"The config {name} does not exist. These are shipped: {shipped}.")
    get_config = getattr(import_file(file), "get_config", None)
    if get_config is None:
        raise UserError(f"{name} defines no get_config().")
    if variant and not inspect.signature(get_config).parameters:
        raise UserError(f"{name} has no variants, so there is no {variant!r}.")
    try:
        written = get_config(variant) if variant else get_config()
    except UserError:
        raise
    except (Exception, SystemExit) as error:
        raise UserError(f"{name}: get_config raised {describe(error)}") from error
    return override(complete(written), overrides)


def split_variant(spec: str | os.PathLike) -> tuple[str, str]:
    """`FILE.py:variant` as its two parts. The file's path may have colons too."""
    file, suffix, variant = os.fspath(spec).partition(".py:")
    if suffix or Path(file).expanduser().is_file():
        return file + suffix[:-1], variant
    return file.partition(":")[::2]


def complete(config: ConfigDict) -> ConfigDict:
    """A copy with every field: those that `config` lacks get their defaults, and unknown ones are refused."""
    if not isinstance(config, ConfigDict):
        raise UserError(f"A config is a ConfigDict, as `load_config` returns, not a {type(config).__name__}.")
    copy, unset = base_config(config.get("algorithm", "ppo")), unset_fields(config)
    for name, field in unset_fields(copy).items():
        field.recorded = unset[name].recorded if name in unset else ()
    values = _dotted(config, settings_for(copy.algorithm))
    return override(copy, {name: value for name, value in values.items() if name not in unset})


def override(config: ConfigDict, values: Mapping[str, Any]) -> ConfigDict:
    """Sets fields in place. A length or an interval in steps replaces one in epochs, and the reverse."""
    if values.get("algorithm", config.algorithm) is not config.algorithm:
        _switch_algorithm(config, values["algorithm"])
    fields = _dotted(values, settings := settings_for(config.algorithm))
    for steps, epochs, off in TWO_UNITS:
        if fields.get(steps) is not None:
            fields.setdefault(epochs, None)
        if fields.get(epochs) is not None:
            fields.setdefault(steps, off)
    if "data.train" in fields and "data.validation" not in fields:
        without_stock_validation(config, fields["data.train"])
    user.warn_of_misspelling(fields, config)
    for name, value in fields.items():
        if name.startswith(user.PREFIX):
            user.assign(config, name, value)
            continue
        section, key = _locate(config, name, settings)
        kind = section.get_type(key)
        if isinstance(value, np.generic):
            value = value.item()
        if isinstance(value, os.PathLike):
            value = os.fspath(value)
        elif isinstance(value, ConfigDict | Mapping) and kind is object:
            value = (dict(value.items()),)  # a bare dict would become a section
        elif kind is tuple and not isinstance(value, tuple):
            value = tuple(value) if isinstance(value, list) else () if value is None else (value,)
        elif type(value) is int and (kind is float or name == "reward.classifier.label"):
            value = kind(value)
        if value is None:
            fits = settings[name].optional
        else:
            fits = isinstance(value, kind) and not (kind is int and isinstance(value, bool))
        if not fits:
            raise UserError(f"{name} takes {_KINDS.get(kind, kind.__name__)}, not {value!r}.")
        section[key] = value
    return config


def _switch_algorithm(config: ConfigDict, algorithm: Any) -> None:
    """An outside algorithm's section comes and goes with it."""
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


def without_stock_validation(config: ConfigDict, train: Any) -> None:
    """A recipe's built-in or hub validation set and references say nothing of other training data."""
    if not (isinstance(train, str) and (train == config.data.train or train.startswith("builtin:"))):
        for section, name in ((config.data, "validation"), (config.reward_model, "references")):
            if (section[name] or "").startswith(("builtin:", "hub:")):
                section[name] = None


def variant_of(name: str, variants: Mapping[str, Callable[[], ConfigDict]], variant: str) -> ConfigDict:
    """For a recipe's `get_config`."""
    if variant not in variants:
        raise UserError(f"{name} has no variant {variant!r}. It has: {', '.join(filter(None, variants))}.")
    return variants[variant]()


def parse(config: ConfigDict, name: str, text: str) -> Any:
    """A flag's text as a value of the field's type. What does not parse is left for `override` to refuse."""
    if name.startswith(user.PREFIX):
        return _user_value(config, name, text)
    section, key = _locate(config, name, settings_for(config.algorithm))
    kind = section.get_type(key)
    if text == "None" or (text.lower() in ("none", "null", "") and kind not in (str, object)):
        return None
    try:
        if kind is bool:
            return {"true": True, "1": True, "false": False, "0": False}[text.lower()]
        if kind in (int, float):
            return kind(text)
    except (KeyError, ValueError):
        return text
    if kind is not tuple and name != "train.loss_terms":
        return text
    value = _literal(text)
    if name == "generation.stop_strings" and not isinstance(value, tuple | list):
        # One string, commas and spaces included, in which a shell's `\n` is a line break.
        return re.sub(r"\\[nt]", lambda match: {"n": "\n", "t": "\t"}[match[0][1]], text)
    return tuple(_literal(item.strip()) for item in text.split(",")) if value is text else value


def _user_value(config: ConfigDict, name: str, text: str) -> Any:
    """A field that holds a text or a number keeps its kind. Otherwise the text is read as Python reads it."""
    old = flatten(config).get(name)
    value = {"true": True, "false": False, "none": None}.get(text.lower(), _literal(text))
    if isinstance(old, str) and text != "None":
        return text
    if isinstance(old, int | float) and not (value is None or isinstance(value, int | float)):
        raise UserError(f"{name} takes {_KINDS[type(old)]}, not {text!r}.")
    return float(value) if isinstance(old, float) and type(value) is int else value


def _literal(text: str) -> Any:
    try:
        return ast.literal_eval(text)
    except (ValueError, SyntaxError):
        return text


def _dotted(values: Any, known: Collection[str], prefix: str = "") -> dict[str, Any]:
    fields: dict[str, Any] = {}
    for key, value in values.items():
        if isinstance(value, ConfigDict | Mapping) and prefix + key not in known:
            fields |= _dotted(value, known, f"{prefix}{key}.")
        else:
            fields[prefix + key] = value
    return fields


def _locate(config: ConfigDict, name: str, known: Collection[str]) -> tuple[ConfigDict, str]:
    if name not in known:
        raise UserError(unknown_field(name, config.algorithm))
    section, _, key = name.rpartition(".")
    return config[section] if section else config, key
