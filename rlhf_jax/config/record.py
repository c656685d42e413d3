"""Reads and builds a run's `config.json` (its "record"), and compares two runs by their records.

`identity` gives the hash in a run's default workdir name. `differences` says whether a run may resume.
`network_differences` says whether a checkpoint's weights fit a config. The user's code is compared
separately, by `UserCode.changes_since`.
"""

import contextlib
import functools
import hashlib
import importlib.metadata
import json
import os
import platform
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np
import optax
from flax.traverse_util import flatten_dict, unflatten_dict
from ml_collections import ConfigDict

from rlhf_jax import credentials
from rlhf_jax.algorithms import ALGORITHMS
from rlhf_jax.config.fields import base_config, flatten, unset_fields
from rlhf_jax.config.migrations import BALANCE_COEF, FORMAT, format_1_defaults, upgraded
from rlhf_jax.config.sections import AlgorithmSpec, algorithm_of, is_users_field, settings_for
from rlhf_jax.config.trust import named_code
from rlhf_jax.core.algorithm import Algorithm, Term
from rlhf_jax.errors import UserError
from rlhf_jax.hooks import is_placeholder, name_of, named_arguments
from rlhf_jax.workdir.folders import AnyPath

Record = dict[str, Any]  # the contents of a run's `config.json`
PACKAGES = ("rlhf-jax", "jax", "jaxlib", "flax", "optax", "orbax-checkpoint", "transformers")
_NETWORKS = ("model.", "critic.")
_SHAPELESS = ("model.dtype", BALANCE_COEF)  # a checkpoint fits any value of these fields


def make(config: ConfigDict, steps: int, fingerprints: Mapping[str, str], given: Mapping[str, str]) -> Record:
    """Returns the contents of a run's `config.json`. `given` names the splits passed as Python objects."""
    data = {f"data.{split}": name for split, name in given.items()}
    unset = unset_fields(config)
    values = fields(config) | data
    return {
        "format": FORMAT,
        "config": unflatten_dict(values, sep="."),
        # The fields that were set explicitly; all others have their defaults.
        "set": [name for name in values if name in data or name not in unset],
        "directory": os.getcwd(),  # relative paths in the config are relative to this folder
        "steps": steps,
        "fingerprints": dict(fingerprints),
        "versions": {"python": platform.python_version()} | {name: version(name) for name in PACKAGES},
        "devices": devices(),
    }


def devices() -> list[str]:
    return [device.device_kind for device in jax.sharding.get_mesh().devices.flat]


def read(workdir: AnyPath) -> Record:
    """Returns the contents of a run's `config.json`, hiding credentials that old versions left in it."""

    def cleaned(run: Record) -> Record:
        values = _without_credentials(flatten_dict(run["config"], sep="."))
        return {**run, "config": unflatten_dict(values, sep=".")}

    record = cleaned(read_as_written(workdir))
    return record | ({"parents": list(map(cleaned, record["parents"]))} if "parents" in record else {})


def read_as_written(workdir: AnyPath) -> Record:
    path = workdir / "config.json"
    try:
        record = json.loads(path.read_bytes())
        written = int(record["format"])
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise UserError(f"{path} is not the record of a run ({error!r}). Choose another --workdir.") from None
    if written > FORMAT:
        raise UserError(
            f"{workdir} has format {written}, but this version reads up to {FORMAT}. Upgrade rlhf_jax."
        )
    if not isinstance(record.get("config"), dict):
        raise UserError(f"{path} is not the record of a run, as it has no config. Choose another --workdir.")
    return upgraded(record)


def restore_defaults(config: ConfigDict, earlier: Record) -> ConfigDict:
    """Sets `config`'s defaults, in place, to those that a run began with. `earlier` is its `config.json`."""
    values = flatten_dict(earlier["config"], sep=".")
    settings = settings_for(config.algorithm)
    for name, field in unset_fields(config).items():
        # Skip a default that names user code, which would be imported without the `--trust_code` check.
        if any(named_code(name, values.get(name), settings[name])):
            continue
        if name in values and name not in earlier["set"]:
            field.recorded = (tuple(values[name]) if isinstance(values[name], list) else values[name],)
    return config


def changes(old: Record, config: ConfigDict, given: Mapping[str, str]) -> dict[str, str]:
    """Returns a message for each field in which `config` differs from a run's `config.json`, `old`.

    `given` names, by split, the data that was passed to `train` in place of the config's.
    """
    # A field that did not exist when the old run began counts as having its default value.
    before = defaults(config.algorithm) | flatten_dict(old["config"], sep=".")
    now = fields(config) | {f"data.{split}": name for split, name in given.items()}

    def shown(values: Mapping[str, object], name: str) -> str:
        return repr(values[name]) if name in values else "not set"

    return {
        name: f"{name} was {shown(before, name)} and is now {shown(now, name)}"
        for name in [*now, *(x for x in before if x.startswith("user."))]
        if unplaced(_canonical(name, before.get(name, ...))) != unplaced(_canonical(name, now.get(name, ...)))
    }


def _canonical(name: str, value: object) -> object:
    """Gives model.dtype="auto" and "bfloat16" one name, as they are the same run on all but old GPUs."""
    return "bfloat16" if (name, value) == ("model.dtype", "auto") else value


def differences(old: Record, config: ConfigDict, fingerprints: Mapping[str, str], steps: int) -> list[str]:
    """Returns the reasons why the run whose `config.json` is `old` cannot resume with `config`.

    Only the data and models that are named in `fingerprints` are compared.
    """
    reasons = [*_fixed_changes(old, config).values(), *other_contents(old, fingerprints)]
    if steps < old["steps"]:
        reasons.append(f"train.steps was {old['steps']} and is now {steps}; it may only rise")
    return reasons


def network_differences(old: Record, config: ConfigDict, fingerprints: Mapping[str, str]) -> list[str]:
    """Returns the reasons why `config` cannot load the weights of the run whose `config.json` is `old`."""
    settings = settings_for(config.algorithm)
    algorithms = algorithm_of(config.algorithm), ALGORITHMS.get(old["config"]["algorithm"])

    def shapes_weights(name: str) -> bool:
        if name == "algorithm":
            return any(algorithm and algorithm.networks and not algorithm.online for algorithm in algorithms)
        return (name.startswith(_NETWORKS) and name not in _SHAPELESS) or settings[name].shapes_weights

    reasons = [text for name, text in _fixed_changes(old, config).items() if shapes_weights(name)]
    return reasons + other_contents(old, fingerprints, _NETWORKS)


def _fixed_changes(old: Record, config: ConfigDict) -> dict[str, str]:
    """Returns the changed config fields that prevent resuming.

    Models and data may have new paths or be given as objects, because their contents are compared instead.
    """
    settings, changed = settings_for(config.algorithm), changes(old, config, {})
    return {name: x for name, x in changed.items() if not (settings[name].free or settings[name].location)}


def other_contents(old: Record, now: Mapping[str, str], prefix: str | tuple[str, ...] = "") -> list[str]:
    """Returns a message for each fingerprint in `now` that has this prefix and differs from `old`'s."""
    was = old["fingerprints"]
    return [
        f"the contents of {name} differ (fingerprint {was.get(name, 'none')}, now {fingerprint})"
        for name, fingerprint in now.items()
        if name.startswith(prefix) and was.get(name) != fingerprint
    ]


def identity(config: ConfigDict) -> str:
    """Returns a short hash of the fields that determine a run's result, to name its default workdir."""
    # Only values that differ from a frozen set of old defaults are hashed, so that adding a field to the
    # library does not change the workdir name of an existing run.
    usual, settings = format_1_defaults(config.algorithm), settings_for(config.algorithm)
    if BALANCE_COEF in unset_fields(config):  # an upgraded record gives it a 0 that the run's name never held
        usual[BALANCE_COEF] = config.model.router_aux_loss_coef
    fixed = {
        name: _canonical(name, x)
        for name, x in fields(config).items()
        if not settings[name].free and x != usual.get(name, ...)
    }
    return hashlib.sha256(json.dumps(fixed, sort_keys=True).encode()).hexdigest()[:6]


def defaults(algorithm: AlgorithmSpec = "ppo") -> dict[str, Any]:
    return fields(base_config(algorithm))


def fields(config: ConfigDict) -> dict[str, Any]:
    """Returns the config's values by dotted name, ready for `config.json`: JSON types, credentials hidden."""
    values = {name: _plain(value) for name, value in flatten(config).items()}
    # The first call finds all credentials, so that the second also hides their copies in other fields.
    _without_credentials(values)
    return _without_credentials(values)


def require_credentials(config: ConfigDict) -> None:
    """Refuses a config, loaded from a workdir, in which a credential still reads `[hidden]`."""
    # Called for its side effect: it registers the config's credentials, so that later messages hide them.
    fields(config)
    for name, value in flatten(config).items():
        if is_users_field(name) and credentials.HIDDEN in str(value):
            raise UserError(
                f"{name} holds a credential, so the run's record does not have it. Give it again, in Python "
                f"or as --config.{name}."
            )


def _without_credentials(values: Mapping[str, Any]) -> dict[str, Any]:
    def in_partials(value: object) -> object:
        if isinstance(value, dict):
            return {name: in_partials(item) for name, item in value.items()}
        if isinstance(value, list):
            return [in_partials(item) for item in value]
        if is_placeholder(value) and (partial := re.fullmatch(r"<(\S+) (\[\[.*\}\])>", str(value))):
            with contextlib.suppress(ValueError):
                arguments = credentials.for_record(in_partials(json.loads(partial[2])))
                return f"<{partial[1]} {json.dumps(arguments)}>"
        return value

    return {
        name: credentials.for_record(in_partials(x), name)
        if is_users_field(name) or name == "note"
        else in_partials(x)
        for name, x in values.items()
    }


def _plain(value: object) -> object:
    """Converts a config value to JSON types. A function or other object becomes a `<name>` string."""
    if value is None or isinstance(value, bool | int | float | str):
        return value
    if isinstance(value, optax.GradientTransformation):
        return "<Optax optimizer>"
    if isinstance(value, tuple | list):
        return [_plain(item) for item in value]
    if isinstance(value, Mapping):
        return {name: _plain(item) for name, item in value.items()}
    if isinstance(value, np.ndarray | jax.Array):
        return f"<array {hashlib.sha256(np.asarray(value).tobytes()).hexdigest()[:16]}>"
    if isinstance(value, Algorithm):
        return f"<{value.name}>"
    if isinstance(value, Term):
        return f"<{value.coef} x {name_of(value.fn)}, {name_of(value.weights)}>"
    if isinstance(value, functools.partial):
        positional = list(named_arguments(value).items())[: len(value.args)]
        arguments = [credentials.for_record(_plain(item), name) for name, item in positional]
        plain = [arguments, _plain(dict(sorted(value.keywords.items())))]
        return f"<{name_of(value)} {json.dumps(plain)}>"
    return f"<{name_of(value)}>"


def unplaced(value: object) -> object:
    """Strips the folder from each `folder/file.py:function` in a value, so that comparisons ignore it."""
    if isinstance(value, dict):
        return {name: unplaced(item) for name, item in value.items()}
    if isinstance(value, list):
        return [unplaced(item) for item in value]
    return Path(value).name if isinstance(value, str) and ".py:" in value else value


def version(package: str) -> str | None:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return None
