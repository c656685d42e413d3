"""Decides whether the code that a workdir's record names may be imported.

Anyone can write a record, so nothing in a workdir shows who began it. Instead, each run leaves marks in the
user's own state folder: for each function that it names, one for its location and one for its contents.
"""

import contextlib
import hashlib
import importlib
import json
import os
import re
from collections.abc import Iterator, Mapping
from pathlib import Path

from rlhf_jax import hooks
from rlhf_jax.config.loading import SHIPPED
from rlhf_jax.errors import UserError
from rlhf_jax.settings import Setting

FUNCTION_LISTS = ("reward.functions", "evaluation.metrics", "environment.tools")
_SHIPPED = re.compile(
    r"(rlhf_jax\.(?:tasks|algorithms|advantages|logprobs|losses)(?:\.[a-z]\w*)*):([a-zA-Z]\w*)"
)


def holds_code(name: str, setting: Setting) -> bool:
    """Whether a field may hold a function or name one."""
    takes_objects = setting.kind is object or setting.convert is not None
    return name in FUNCTION_LISTS or (takes_objects and not name.startswith("user."))


def named_code(name: str, value: object, setting: Setting) -> Iterator[str]:
    """Yields each text in a field's value that would make the library run code other than its own."""
    if isinstance(value, Mapping | list | tuple):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from named_code(name, item, setting)
    elif isinstance(value, str) and not hooks.is_placeholder(value):
        is_recipe = setting.location and value.startswith("run:") and not _is_shipped_recipe(value)
        if is_recipe or (holds_code(name, setting) and ":" in value and not _is_shipped(value)):
            yield value


def remember(
    record: Mapping[str, object], fields: Mapping[str, object], settings: Mapping[str, Setting]
) -> None:
    """Notes that this user has run the code in `fields`, for the run with this record."""
    for spec in (x for name, value in fields.items() for x in named_code(name, value, settings[name])):
        with contextlib.suppress(OSError):  # without a home folder, opening the run needs consent
            for mark in _marks(record, spec):
                mark.parent.mkdir(parents=True, exist_ok=True)
                mark.touch()


def require(record: Mapping[str, object], name: str, value: object, setting: Setting) -> None:
    """Refuses a recorded field whose code this user has not run. Its paths must already be resolved."""
    for spec in named_code(name, value, setting):
        if not any(os.path.exists(mark) for mark in _marks(record, spec)):
            raise UserError(
                f"The workdir's {name} is {spec!r}, which is code that you have not run for it on this "
                "machine. If you trust that code, give --trust_code (trust_code=True in Python)."
            )


def _is_shipped(spec: str) -> bool:
    """A public name that one of our modules defines itself, and not one that it merely imports."""
    if match := _SHIPPED.fullmatch(spec):
        with contextlib.suppress(ImportError, AttributeError):
            value = getattr(importlib.import_module(match[1]), match[2])
            return getattr(value, "__module__", None) in (match[1], "rlhf_jax.rl.algorithm")
    return False


def _is_shipped_recipe(name: str) -> bool:
    """A file of the same name in the current folder would take the shipped recipe's place."""
    match = re.fullmatch(r"run:(configs/\w+\.py)(:\w*)?", name)
    return match is not None and (not Path(match[1]).exists() or SHIPPED.samefile("configs"))


def _marks(record: Mapping[str, object], spec: str) -> Iterator[Path]:
    """The first mark survives edits to the code, and the second survives moving or copying the project."""
    folder = Path(os.environ.get("XDG_STATE_HOME") or os.path.expanduser("~/.local/state"))
    config, (place, _, attribute) = record["config"], spec.rpartition(":")
    assert isinstance(config, Mapping)
    is_file = place.endswith(".py")
    file = os.path.realpath(os.path.expanduser(place)) if is_file else hooks.module_file(place)
    run = [record.get("directory"), config.get("user", {}), os.path.basename(place), attribute]

    def mark(code: object) -> Path:
        name = hashlib.sha256(json.dumps([run, code], sort_keys=True).encode()).hexdigest()
        return folder / "rlhf_jax" / "trusted" / name

    yield mark(file)
    if file and not re.search("(site|dist)-packages", file):  # an installed package does not move with it
        yield mark(_sources(Path(file).parent))


def _sources(folder: Path) -> dict[str, str]:
    """Hashes of the Python files in a folder and in its packages, which the code may import."""
    files = {*folder.glob("*.py"), *folder.glob("[!.]*/*.py")}
    files |= {
        file for marker in files if marker.name == "__init__.py" for file in marker.parent.rglob("*.py")
    }
    readable = (file for file in files if file.is_file() and os.access(file, os.R_OK))
    return {str(file.relative_to(folder)): hashlib.sha256(file.read_bytes()).hexdigest() for file in readable}
