"""Finds the code that a config names, and decides whether a saved config may import it."""

import contextlib
import hashlib
import importlib
import json
import os
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from ml_collections import ConfigDict

from rlhf_jax import hooks
from rlhf_jax.config.fields import SHIPPED, flatten
from rlhf_jax.config.sections import settings_for
from rlhf_jax.core.algorithm import Algorithm
from rlhf_jax.errors import UserError
from rlhf_jax.settings import Setting

FUNCTION_LISTS = ("reward.functions", "evaluation.metrics", "environment.tools")
_SHIPPED_NAME = re.compile(
    r"(rlhf_jax\.(?:tasks|algorithms|advantages|logprobs|losses)(?:\.[a-z]\w*)*):([a-zA-Z]\w*)"
)
INSTALLED = re.compile("(site|dist)-packages")


def holds_code(name: str, setting: Setting) -> bool:
    """Whether a config field may hold a function, or a string such as `file.py:name` that refers to one."""
    takes_objects = setting.kind is object or setting.convert is not None
    return name in FUNCTION_LISTS or (takes_objects and not name.startswith("user."))


def named_code(name: str, value: object, setting: Setting) -> Iterator[str]:
    """Yields each string in a config value that names code outside this library, like `file.py:name`."""
    if isinstance(value, Mapping | list | tuple):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from named_code(name, item, setting)
    elif isinstance(value, str) and not hooks.is_placeholder(value):
        is_recipe = setting.location and value.startswith("run:") and not _is_shipped_recipe(value)
        is_task_file = name == "evaluation.lm_eval" and value.endswith((".yaml", ".yml"))  # may import code
        is_function = holds_code(name, setting) and ":" in value and not _is_shipped(value)
        if is_recipe or is_task_file or is_function:
            yield value


def remember_trust(record: Mapping[str, Any], config: ConfigDict) -> None:
    """Remembers that the user has run this code, so that reopening the run needs no `--trust_code`."""
    settings = settings_for(config.algorithm)
    for name, value in flatten(config).items():
        for spec in named_code(name, value, settings[name]):
            # If the home folder is read-only, the user will have to pass `--trust_code`.
            with contextlib.suppress(OSError):
                for mark in _marks(record, spec):
                    mark.parent.mkdir(parents=True, exist_ok=True)
                    mark.touch()


def require_trust(record: Mapping[str, Any], name: str, value: object, setting: Setting) -> None:
    """Raises if a value in a saved config names code that this user has not run before.

    Relative paths in `value` must already be resolved.
    """
    for spec in named_code(name, value, setting):
        if not any(os.path.exists(mark) for mark in _marks(record, spec)):
            raise UserError(
                f"The workdir's {name} is {spec!r}, which is code that you have not run for it on this "
                "machine. If you trust that code, give --trust_code (trust_code=True in Python)."
            )


def _is_shipped(spec: str) -> bool:
    """Whether `module:name` is defined by this library, as opposed to merely imported by that module."""
    if match := _SHIPPED_NAME.fullmatch(spec):
        with contextlib.suppress(ImportError, AttributeError):
            value = getattr(importlib.import_module(match[1]), match[2])
            return isinstance(value, Algorithm) or getattr(value, "__module__", None) == match[1]
    return False


def _is_shipped_recipe(name: str) -> bool:
    """Whether `run:configs/NAME.py` refers to a built-in recipe rather than a local file."""
    match = re.fullmatch(r"run:(configs/\w+\.py)(:\w*)?", name)
    return match is not None and (not Path(match[1]).exists() or SHIPPED.samefile("configs"))


def _marks(record: Mapping[str, Any], spec: str) -> Iterator[Path]:
    """Yields the paths of two marker files, either of which shows that the user has run the code `spec`.

    The markers are in `~/.local/state`, because anyone could forge files in a workdir. One marker is named
    after the code's location, and so survives edits. The other is named after the code's contents, and so
    survives moving or copying the project.
    """
    folder = Path(os.environ.get("XDG_STATE_HOME") or os.path.expanduser("~/.local/state"))
    place, _, attribute = spec.rpartition(":")
    is_file = place.endswith(".py")
    file = os.path.realpath(os.path.expanduser(place)) if is_file else hooks.module_file(place)
    run = [record.get("directory"), record["config"].get("user", {}), os.path.basename(place), attribute]

    def mark(code: object) -> Path:
        name = hashlib.sha256(json.dumps([run, code], sort_keys=True).encode()).hexdigest()
        return folder / "rlhf_jax" / "trusted" / name

    yield mark(file)
    # Code in an installed package is identified by its path, not by a hash of its files.
    if file and not INSTALLED.search(file):
        yield mark(_sources(Path(file).parent))


def _sources(folder: Path) -> dict[str, str]:
    """Hashes the Python files in `folder` and in its packages, since a script there may import them."""
    files = {*folder.glob("*.py"), *folder.glob("[!.]*/*.py")}
    files |= {
        file for marker in files if marker.name == "__init__.py" for file in marker.parent.rglob("*.py")
    }
    readable = (file for file in files if file.is_file() and os.access(file, os.R_OK))
    return {str(file.relative_to(folder)): hashlib.sha256(file.read_bytes()).hexdigest() for file in readable}
