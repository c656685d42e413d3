"""Loads a config from a recipe, from the defaults alone, or from the record of an earlier run."""

import glob
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from flax.traverse_util import flatten_dict
from ml_collections import ConfigDict

from rlhf_jax.config import record, trust
from rlhf_jax.config.defaults import unset_fields
from rlhf_jax.config.fields import base_config, settings_for
from rlhf_jax.config.loading import complete, load_recipe, override
from rlhf_jax.errors import UserError
from rlhf_jax.workdir.folders import as_path, holds_run, is_remote

_NOT_PATHS = ("builtin:", "hub:")


def load_config(
    path: str | os.PathLike | None = None, *, trust_code: bool = False, **overrides: Any
) -> ConfigDict:
    """Loads a recipe (`FILE.py` or `FILE.py:variant`), a workdir's config, or with no path the defaults.

    A recipe's `get_config` returns a ConfigDict. `configs/NAME.py` is the shipped recipe unless that file
    exists. An override is a top-level field, a dict for a section, or a dotted name: `algorithm="sft"`,
    `train={"steps": 3}`, `**{"train.steps": 3}`. `trust_code` lets a workdir that this user did not
    begin import the code that it names.
    """
    if path is None:
        return override(base_config(overrides.get("algorithm", "ppo")), overrides)
    if is_remote(path) or Path(path).expanduser().is_dir():
        return override(recorded(as_path(path), overrides.get("algorithm"), trust_code), overrides)
    return load_recipe(path, **overrides)


def recorded(workdir: Any, algorithm: Any = None, trust_code: bool = False) -> ConfigDict:
    """What was given as a Python object has a `<placeholder>`, which is refused where it is used."""
    if not holds_run(workdir):
        raise UserError(f"{workdir} holds no run, as it has no config.json. To start one, give a --config.")
    return config_of(record.read_as_written(workdir), workdir, algorithm, trust_code)


def config_of(
    saved: Mapping[str, Any], workdir: Any, algorithm: Any = None, trust_code: bool = False
) -> ConfigDict:
    """`saved` is the record in `workdir`, or one of its parents."""
    fields, here, began = flatten_dict(saved["config"], sep="."), Path.cwd(), Path(saved.get("directory", ""))
    folders = [began.resolve(), here]
    around = () if is_remote(workdir) else workdir.resolve().parents
    if here in around and folders[0] not in around:  # the project has been copied here, with its runs
        folders.reverse()
    fields["algorithm"] = algorithm or _found(fields["algorithm"], folders, is_path=False)
    if not (algorithm or trust_code):  # first, as the algorithm is imported for its fields
        trust.require(saved, "algorithm", fields["algorithm"], settings_for()["algorithm"])
    settings = settings_for(fields["algorithm"])
    for name in fields.keys() & settings.keys() - {"algorithm"}:
        fields[name] = _found(fields[name], folders, settings[name].location)
        if not trust_code:
            trust.require(saved, name, fields[name], settings[name])
    were_set = {name: x for name, x in fields.items() if name in saved["set"] or name not in settings}
    return as_it_began(override(base_config(fields["algorithm"]), were_set), saved)


def _found(value: Any, folders: list[Path], is_path: bool) -> Any:
    """A relative path is taken from the first of `folders` that has it."""
    if isinstance(value, list):
        return [_found(item, folders, is_path) for item in value]
    if isinstance(value, dict):
        return {name: _found(item, folders, is_path) for name, item in value.items()}
    if not (isinstance(value, str) and (is_path or ".py:" in value)) or value.startswith(_NOT_PATHS):
        return value
    file = value.rpartition(":")[0] or value
    for folder in folders if value and not os.path.isabs(value) else ():
        if any(os.path.exists(folder / x) for x in (value, file)) or glob.glob(value, root_dir=folder):
            return value if folder == Path.cwd() else str(folder / value)
    return value


def as_it_began(config: ConfigDict, earlier: Mapping[str, Any]) -> ConfigDict:
    """A copy whose defaults are those that the run recorded in `earlier` began with."""
    config, values = complete(config), flatten_dict(earlier["config"], sep=".")
    settings = settings_for(config.algorithm)
    for name, field in unset_fields(config).items():
        if any(trust.named_code(name, values.get(name), settings[name])):  # no default ever named code
            continue
        if name in values and name not in earlier["set"]:
            field.recorded = (tuple(values[name]) if isinstance(values[name], list) else values[name],)
    return config
