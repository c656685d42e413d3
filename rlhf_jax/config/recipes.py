"""Loads a config from a recipe file or a run's `config.json`, and has helpers for the recipes in `configs/`.

The helpers' `file` argument is the calling recipe's `__file__`.
"""

import glob
import inspect
import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from flax.traverse_util import flatten_dict
from ml_collections import ConfigDict

from rlhf_jax import hooks
from rlhf_jax.config import record
from rlhf_jax.config.fields import SHIPPED, base_config, complete, field_objects, override
from rlhf_jax.config.sections import AlgorithmSpec, settings_for
from rlhf_jax.config.trust import require_trust
from rlhf_jax.data.mixture import Mixture, spelling
from rlhf_jax.errors import UserError
from rlhf_jax.workdir.folders import AnyPath, as_path, holds_run, is_remote


def load_config(
    path: str | os.PathLike | None = None, *, trust_code: bool = False, **overrides: Any
) -> ConfigDict:
    """Loads a config from a recipe (`FILE.py` or `FILE.py:variant`) or a workdir, or else the defaults.

    A recipe is a file whose `get_config` returns a ConfigDict. `configs/NAME.py` means a built-in recipe,
    unless a local file has that path. Each override is a top-level field, a dict for a section, or a dotted
    name: `algorithm="sft"`, `train={"steps": 3}`, `**{"train.steps": 3}`. `trust_code` allows importing the
    code named in the config of a workdir that someone else created.
    """
    if path is None:
        return override(base_config(overrides.get("algorithm", "ppo")), overrides)
    if is_remote(path) or Path(path).expanduser().is_dir():
        return override(recorded(as_path(path), overrides.get("algorithm"), trust_code), overrides)
    return override(_load_recipe(path), overrides)


def _load_recipe(path: str | os.PathLike) -> ConfigDict:
    name, variant = split_variant(path)
    file = Path(name).expanduser()
    if not file.is_file() and file.parent == Path("configs"):
        file = SHIPPED / file.name
    if not file.is_file():
        raise UserError(f"The config {name} does not exist. These are shipped: {shipped_recipes()}.")
    get_config = getattr(hooks.import_file(file), "get_config", None)
    if get_config is None:
        raise UserError(f"{name} defines no get_config().")
    if variant and not inspect.signature(get_config).parameters:
        raise UserError(f"{name} has no variants, so there is no {variant!r}.")
    try:
        config = get_config(variant) if variant else get_config()
    except UserError:
        raise
    except (Exception, SystemExit) as error:
        raise UserError(f"{name}: get_config raised {hooks.describe(error)}") from error
    return _loaded(complete(config))


def _loaded(config: ConfigDict) -> ConfigDict:
    """Marks a config as fully loaded, so that only later assignments count as the user's overrides."""
    for field in field_objects(config).values():
        field.is_override = False
    return config


def shipped_recipes() -> str:
    return ", ".join(f"configs/{path.name}" for path in sorted(SHIPPED.glob("*.py")))


def split_variant(spec: str | os.PathLike) -> tuple[str, str]:
    """Splits `FILE.py:variant` into its two parts. The file's path may have colons too."""
    file, suffix, variant = os.fspath(spec).partition(".py:")
    if suffix or Path(file).expanduser().is_file():
        return file + suffix[:-1], variant
    return file.partition(":")[::2]


def recorded(workdir: AnyPath, algorithm: AlgorithmSpec | None, trust_code: bool) -> ConfigDict:
    """Returns the config saved in a workdir. Python objects in it are only `<placeholder>` strings."""
    if not holds_run(workdir):
        raise UserError(f"{workdir} holds no run, as it has no config.json. To start one, give a --config.")
    return config_of(record.read_as_written(workdir), workdir, algorithm, trust_code)


def config_of(
    saved: record.Record, workdir: AnyPath, algorithm: AlgorithmSpec | None, trust_code: bool
) -> ConfigDict:
    """Rebuilds a config from `saved`, the `config.json` of the run in `workdir` or of a run it continues."""
    here, began = Path.cwd(), Path(saved.get("directory", "")).resolve()
    enclosing = () if is_remote(workdir) else workdir.resolve().parents
    project_was_copied_here = here in enclosing and began not in enclosing
    folders = [here, began] if project_was_copied_here else [began, here]

    values = flatten_dict(saved["config"], sep=".")
    values["algorithm"] = algorithm or _relocated(values["algorithm"], folders, is_path=False)
    # Trust in a user-defined algorithm is checked first, because looking up its settings imports its code.
    if not (algorithm or trust_code):
        require_trust(saved, "algorithm", values["algorithm"], settings_for()["algorithm"])
    settings = settings_for(values["algorithm"])
    for name in values.keys() & settings.keys() - {"algorithm"}:
        values[name] = _relocated(values[name], folders, settings[name].location)
        if not trust_code:
            require_trust(saved, name, values[name], settings[name])
    were_set = {name: x for name, x in values.items() if name in saved["set"] or name not in settings}
    config = override(base_config(values["algorithm"]), were_set)
    return _loaded(record.restore_defaults(config, saved))


def _relocated(value: Any, folders: list[Path], is_path: bool) -> Any:
    """Resolves each relative path in a config value against the first of `folders` where it exists."""
    if isinstance(value, list):
        return [_relocated(item, folders, is_path) for item in value]
    if isinstance(value, dict):
        return {name: _relocated(item, folders, is_path) for name, item in value.items()}
    if is_path and (mixture := Mixture.of(value)):
        return spelling(Mixture(_relocated(mixture.sources, folders, is_path)))
    if not (isinstance(value, str) and (is_path or ".py:" in value)):
        return value
    if not value or os.path.isabs(value) or value.startswith(("builtin:", "hub:")):
        return value
    file = value.rpartition(":")[0] or value
    for folder in folders:
        if any(os.path.exists(folder / x) for x in (value, file)) or glob.glob(value, root_dir=folder):
            return value if folder == Path.cwd() else str(folder / value)
    return value


def variant_of(name: str, variants: Mapping[str, Callable[[], ConfigDict]], variant: str) -> ConfigDict:
    """Returns the config of the recipe's `variant`, or raises an error that lists the variants."""
    if variant not in variants:
        raise UserError(f"{name} has no variant {variant!r}. It has: {', '.join(filter(None, variants))}.")
    return variants[variant]()


def variants(file: str, default: Callable[[], ConfigDict], *others: Callable[[], ConfigDict]) -> Callable:
    """Builds a recipe's `get_config(variant)`, which calls the function in `others` of that name."""
    name = f"configs/{Path(file).name}" if Path(file).parent.resolve() == SHIPPED.resolve() else file
    return lambda variant="": variant_of(name, {"": default} | {f.__name__: f for f in others}, variant)


def sibling(file: str, name: str, variant: str) -> ConfigDict:
    """Loads the recipe `name` from the folder that holds `file`, or else from the built-in recipes."""
    beside = Path(file).with_name(name)
    return _load_recipe(f"{beside if beside.is_file() else SHIPPED / name}:{variant}")


def laptop_note(full: str = "") -> str:
    if full:
        return f"This is the laptop-size recipe. The full one is --config=configs/{full}."
    return "This is the laptop-size recipe. Add :full to the config's name for the published one."


def smoke_test(c: ConfigDict, model: str) -> ConfigDict:
    c.note = "This is a smoke test on random weights: its scores mean nothing."
    c.model.name = model
    c.train.update(steps=10, checkpoint_every=5)
    return c


def for_accelerators(c: ConfigDict) -> ConfigDict:
    c.model.update(dtype="auto", remat=True)
    c.mesh.fsdp = None  # shard the weights over all devices
    return c
