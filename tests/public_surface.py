"""Describes all that is public in the installed version, as JSON.

After a release, `python tests/public_surface.py > tests/stored/release_N.json` records what must stay.
"""

import dataclasses
import inspect
import json
import re
import typing
from pathlib import Path

import rlhf_jax
from rlhf_jax import main
from rlhf_jax.config import base_config, record
from rlhf_jax.config.fields import SHIPPED, flatten
from rlhf_jax.tasks import BUILTIN, TASKS


def parameters(fn):
    """Each as [name, kind, default]. A default is None if there is none, and else its name or `repr`."""

    def default(x):
        name = type(x).__name__ if dataclasses.is_dataclass(x) else getattr(x, "__name__", None)
        return None if x is inspect.Parameter.empty else name or re.sub(" at 0x[0-9a-f]+", "", repr(x))

    return [[x.name, x.kind.name, default(x.default)] for x in inspect.signature(fn).parameters.values()]


def callables(name, value):
    """The parameters of everything under this name, by dotted names. What cannot be called has None."""
    if inspect.ismodule(value):
        members = [callables(f"{name}.{x}", getattr(value, x)) for x in getattr(value, "__all__", ())]
        return {key: x for member in members for key, x in member.items()}
    if typing.get_origin(value):  # a type alias
        return {name: None}
    if not inspect.isclass(value):
        return {name: parameters(value) if callable(value) else None}
    if issubclass(value, Exception):
        return {name: None} | {f"{name} is a {base.__name__}": None for base in value.__mro__[1:]}
    fields = [x.name for x in dataclasses.fields(value)] if dataclasses.is_dataclass(value) else []
    members = {x: getattr(value, x) for x in dir(value) if not x.startswith("_") and x not in fields}
    found = {
        f"{name}.{x}": parameters(fn)
        if inspect.isroutine(fn) and callable(fn) and x not in dir(tuple)
        else None
        for x, fn in members.items()
    }
    return {name: parameters(value)} | dict.fromkeys(f"{name}.{x}" for x in fields) | found


def recipes():
    """Each variant's differences from `base_config()`, and the hash that names its default workdir."""
    defaults, found = flatten(base_config()), {}
    for file in sorted(Path(SHIPPED).glob("[!_]*.py")):
        try:
            rlhf_jax.load_config(f"{file}:?")
        except rlhf_jax.UserError as error:
            variants = re.search(r"It has: (.*)\.", str(error))[1].split(", ")
        for variant in ["", *variants]:
            config = rlhf_jax.load_config(f"{file}:{variant}")
            changes = {
                name: x for name, x in flatten(config).items() if x != defaults[name] and name != "note"
            }
            found[f"{file.name}:{variant}"] = changes | {"identity": record.identity(config)}
    return found


def surface():
    config = base_config()
    kinds = {
        name: (config[name.rpartition(".")[0]] if "." in name else config).get_type(name.rpartition(".")[2])
        for name in flatten(config)
    }
    found = {
        "names": callables("rlhf_jax", rlhf_jax),
        "fields": {name: [kinds[name].__name__, x] for name, x in flatten(config).items()},
        "recipes": recipes(),
        "flags": [flag for action in main._parser()._actions for flag in action.option_strings],
        "modes": main.MODES,
        "data": [*TASKS, *BUILTIN],
    }
    return json.loads(json.dumps(found))


if __name__ == "__main__":
    lines = [
        f'"{part}": '
        + (
            "{\n" + ",\n".join(f" {json.dumps(k)}: {json.dumps(v)}" for k, v in x.items()) + "\n}"
            if isinstance(x, dict)
            else json.dumps(x)
        )
        for part, x in surface().items()
    ]
    print("{\n" + ",\n".join(lines) + "\n}")
