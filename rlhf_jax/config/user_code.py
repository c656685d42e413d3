"""Fingerprints the user's code that a config names, so that an edit to it is noticed.

A fingerprint covers a function's code and the values in its closures, defaults, partials, attributes and
globals. Each value is hashed separately, so that an error can name what changed, and so that counters and
caches can be ignored. `datasets.fingerprint.Hasher` is not enough: it hashes an importable function by name
alone, is sensitive to comments and file locations, and fails on API clients that cannot be pickled.
"""

import argparse
import ast
import contextlib
import dataclasses
import dis
import enum
import functools
import hashlib
import importlib.util
import inspect
import os
import pickle
import re
import sys
import types
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path, PurePath
from typing import Any

import jax
import numpy as np
from ml_collections import ConfigDict

from rlhf_jax import credentials, hooks
from rlhf_jax.config.fields import flatten
from rlhf_jax.config.migrations import is_same_fingerprint
from rlhf_jax.config.sections import algorithm_of, is_users_field, settings_for
from rlhf_jax.config.trust import INSTALLED, holds_code
from rlhf_jax.errors import UserError
from rlhf_jax.flax_module import FlaxModule
from rlhf_jax.rewards.neural import ModelReward

MAX_ITEMS = 100  # a collection with more items is hashed as a whole, not item by item
MAX_NESTING = 2  # collections at this nesting depth or deeper are hashed whole, not item by item
MAX_DEPTH = 50
_LIBRARY_FOLDERS = tuple(
    f"{folder}{os.sep}" for folder in (Path(os.__file__).parent, Path(hooks.__file__).parent)
)
_COLLECTIONS = (dict, tuple, list, set, frozenset)
_SCALARS = (type(None), bool, int, float, str, bytes)

Parts = Mapping[str, object]


class UserCode:
    """The user's functions, classes and objects that a config names."""

    def __init__(self, config: ConfigDict) -> None:
        self._config, values, settings = config, flatten(config), settings_for(config.algorithm)
        self._roots: dict[str, object] = {}
        # Packages named in the config, which count as the user's code even if they are installed.
        self._packages: set[str] = set()
        for field, value in values.items():
            if holds_code(field, settings[field]):
                self._add_roots(field, value if isinstance(value, tuple | list) else [value])
            # User settings that look like API keys are hidden in `config.json`, so comparing configs would
            # miss a change to them. They are therefore fingerprinted together with the user's code.
            if is_users_field(field) and credentials.HIDDEN in str(credentials.for_record(value, field)):
                self._roots[field] = value

    def fingerprints(self) -> dict[str, str]:
        """Returns the fingerprints of the user's code, keyed by paths such as `reward.functions.0.eps`."""
        entries: dict[str, str] = {}
        for path, root in self._roots.items():
            entries |= _Walk(self._packages).entries(root, path)
        return entries

    def changes_since(self, record: Mapping[str, Any]) -> list[str]:
        """Returns a message for each change to the user's code since the run's `config.json` was written.

        Values that differ on every import, such as a timestamp or a temporary folder, are ignored. To find
        them, the user's files are executed a second time.
        """
        recorded, current = record.get("captured", {}), self.fingerprints()
        if not differences(recorded, current):
            return []
        with hooks.importing_once():
            again = UserCode(self._config).fingerprints()
        return differences(recorded, {name: x for name, x in current.items() if again.get(name) == x})

    def _add_roots(self, field: str, specs: Iterable[object]) -> None:
        for i, spec in enumerate(specs):
            # Skip a field that is unset or names a built-in function, as it has no user code.
            if spec is None or (isinstance(spec, str) and ":" not in spec):
                continue
            # If the import fails, the error is reported later, when the function is needed.
            with contextlib.suppress(UserError):
                root = algorithm_of(spec) if field == "algorithm" else self._resolve(spec, field)
                self._roots[f"{field}.{i}"] = root

    def _resolve(self, spec: object, field: str) -> object:
        if isinstance(spec, dict):
            return {name: self._resolve(item, field) for name, item in spec.items()}
        if isinstance(spec, str) and ".py:" not in spec:
            self._packages |= {re.split("[.:]", spec)[0]} - {"rlhf_jax", "optax"}
        return hooks.resolve(spec, field)


def differences(old: Mapping[str, str], new: Mapping[str, str]) -> list[str]:
    """Returns a message for each fingerprint that differs between `old` and `new`.

    An item that was added or removed is reported as a change to the collection that holds it.
    """
    return [
        f"{name} has changed" if value.startswith("<") else f"{name} was {old[name]} and is now {value}"
        for name, value in new.items()
        if not is_same_fingerprint(old.get(name, value), value)
    ]


class _Walk:
    """Fingerprints everything reachable from one of the user's objects, visiting each object only once."""

    def __init__(self, packages: set[str]) -> None:
        self._packages = packages
        # Visited objects are kept alive, so that Python cannot reuse their ids.
        self._visited: dict[int, object] = {}
        # The user's source folders. They are removed from paths before hashing, so the project can be moved.
        self._folders: list[str] = []

    def entries(
        self, value: object, path: str, name: str = "", depth: int = 0, nesting: int = 0
    ) -> Iterator[tuple[str, str]]:
        """Yields (path, fingerprint) for `value` and for everything that it refers to.

        `name` is the name of the variable that holds `value`, and is used to recognise credentials.
        """
        if (text := self._leaf(value, name or path)) is not None:
            yield path, text
            return
        yield path, _outline(value)
        is_collection = isinstance(value, _COLLECTIONS)
        if (id(value) in self._visited and not is_collection) or depth > MAX_DEPTH:
            return
        self._visited[id(value)] = value
        if isinstance(value, _COLLECTIONS) and (len(value) > MAX_ITEMS or nesting >= MAX_NESTING):
            yield f"{path}.all items", self._hash_of_items(value, depth)
            return
        for label, part in self._parts(value).items():
            inner = f"{name}.{label}" if is_collection else label
            yield from self.entries(part, f"{path}.{label}", inner, depth + 1, (nesting + 1) * is_collection)

    def _leaf(self, value: object, name: str) -> str | None:
        """Returns a simple value's fingerprint: a number as text, or a hash of a string or an array.

        Returns None for a container, function or other object, whose parts are fingerprinted separately.
        """
        if credentials.names_credential(name) and not (
            value is None or callable(value) or isinstance(value, (bool, _Digest, *_COLLECTIONS))
        ):
            return _digest("masked", credentials.for_fingerprint(str(value), name))
        if value is None or isinstance(value, int | float | np.number | np.bool_ | enum.Enum | range):
            return str(value)
        if isinstance(value, _Digest):
            return value.text
        if isinstance(value, re.Pattern):
            value = f"{value.pattern} {value.flags}"
        if isinstance(value, set | frozenset) and all(isinstance(x, str | int | float) for x in value):
            return _digest("text", str(sorted(map(repr, value))))
        if isinstance(value, bytes):
            return _digest("text", value)
        if isinstance(value, str | PurePath):
            text = str(value)
            for folder in self._folders:
                text = text.replace(folder, "")
            text = credentials.for_fingerprint(text, name) if len(text) < 10_000 else text
            return _digest("text" if text == str(value) else "masked", text)
        if isinstance(value, np.ndarray | jax.Array):
            # NumPy cannot convert a PRNG key, or an array that is partly on another host.
            with contextlib.suppress(TypeError, RuntimeError):
                array = np.asarray(value)
                if array.dtype.kind in "biuf" and array.size <= MAX_ITEMS:
                    return str(array.tolist())
                if array.dtype.kind == "O":
                    return self._hash_of_items(array.tolist(), MAX_DEPTH)
                return _digest(f"array {array.shape}", array.tobytes())
        return None

    def _hash_of_items(self, value: object, depth: int) -> str:
        """Hashes a whole collection by pickling it, which is far quicker than fingerprinting each item."""
        hashed = hashlib.sha256()

        def replacement(item: object) -> str | None:
            if type(item) in _SCALARS or type(item) in (list, tuple, dict):
                return None
            if isinstance(item, set | frozenset):
                return self._leaf(item, "") or str(sorted(self._hash_of_items(x, depth) for x in item))
            if isinstance(item, dict | list | tuple):
                return self._hash_of_items(dict(item) if isinstance(item, dict) else list(item), depth)
            return str(list(self.entries(item, "", depth=depth + 1)))

        class Pickler(pickle.Pickler):
            persistent_id = staticmethod(replacement)  # type: ignore[assignment]

        pickler = Pickler(types.SimpleNamespace(write=hashed.update), 4)
        # Turn off pickle's memo, so that the bytes depend only on values and not on object identity.
        pickler.fast = True
        # Pickling fails if the collection contains itself, or if another thread is modifying the collection.
        with contextlib.suppress(ValueError, RuntimeError):
            pickler.dump(value)
        return f"<items {hashed.hexdigest()[:8]}>"

    def _parts(self, value: object) -> Parts:
        """Returns the objects that `value` refers to (items, attributes, closure variables), by name."""
        if isinstance(value, ConfigDict | argparse.Namespace | types.SimpleNamespace):
            options = value if isinstance(value, ConfigDict) else vars(value)
            return {f"option {name}": x for name, x in options.items()}
        if isinstance(value, dict):
            # A dict item whose key is long or may be secret is named by its position instead.
            items = {_label(key, place): item for place, (key, item) in enumerate(list(value.items()))}
            return {**items, "all keys": _Digest(self._hash_of_items(list(value), MAX_DEPTH))}
        if isinstance(value, tuple | list):
            return {str(i): item for i, item in enumerate(value)}
        if isinstance(value, set | frozenset):
            return {"all items": _Digest(self._hash_of_items(value, MAX_DEPTH))}
        # Fingerprint a partial as its function, with the bound arguments in place of the defaults.
        if isinstance(value, functools.partial):
            return {**self._parts(value.func), **hooks.named_arguments(value)}
        if inspect.ismethod(value):
            return {**self._parts(value.__func__), **self._parts(value.__self__)}
        if inspect.isfunction(value):
            return self._of_function(value)
        if isinstance(value, property):
            return {"get": value.fget, "set": value.fset}
        if isinstance(value, functools.cached_property):
            return {"get": value.func}
        if isinstance(value, type):
            return self._of_class(value)
        return {} if inspect.ismodule(value) else self._of_object(value)

    def _of_class(self, cls: type) -> Parts:
        members = {
            name: member
            for base in reversed(cls.__mro__)
            if self._defines(base)
            for name, member in vars(base).items()
            if inspect.isfunction(member) or not name.startswith(("__", "_abc_"))
        }
        return {"class name": f"{cls.__qualname__} {sorted(members)}", **members}

    def _of_object(self, value: object) -> Parts:
        """Returns an object's attributes to fingerprint.

        For a third-party object such as an API client, a lock or a model, only the class is fingerprinted.
        """
        cls, attributes = type(value), dict(getattr(value, "__dict__", {}))
        public = {name: x for name, x in attributes.items() if not name.startswith("_")}
        if isinstance(value, staticmethod | classmethod):
            return self._parts(value.__func__)
        # A Flax module's weights and attributes are fingerprinted separately.
        if isinstance(value, FlaxModule):
            return {cls.__name__: cls for cls in value.classes}
        if isinstance(value, ModelReward):  # a reward model's weights are fingerprinted separately
            attributes = {name: x for name, x in public.items() if isinstance(x, _SCALARS)}
            return {name: x for name, x in attributes.items() if name not in ("rows", "has_fixed_rows")}
        # A decorated function, such as one from `jax.jit` or `functools.cache`.
        if "__wrapped__" in attributes:
            return {**self._parts(attributes["__wrapped__"]), **public}
        if self._defines(cls) or dataclasses.is_dataclass(cls):
            slots = [name for name, x in vars(cls).items() if inspect.ismemberdescriptor(x)]
            return {"class": cls, **attributes, **{name: getattr(value, name, None) for name in slots}}
        # Objects that compare by value, such as decimals, dates and DataFrames, are hashed by their contents.
        if cls.__eq__ is not object.__eq__ and value is not os.environ:
            from datasets.fingerprint import Hasher

            with contextlib.suppress(Exception):  # pickling can raise anything
                return {"value": _Digest(f"<value {Hasher.hash(value)[:8]}>")}
        is_data = all(
            isinstance(x, (*_SCALARS, *_COLLECTIONS, np.ndarray, np.generic)) for x in attributes.values()
        )
        return {"class": cls, **(public if is_data or callable(value) else {})}

    def _of_function(self, fn: types.FunctionType) -> Parts:
        code, parts = fn.__code__, {}
        for name, cell in zip(code.co_freevars, fn.__closure__ or (), strict=True):
            with contextlib.suppress(ValueError):  # the closure variable is not assigned yet
                parts[name] = cell.cell_contents
        if not self._is_users(fn.__globals__):
            return parts
        if (file := fn.__globals__.get("__file__")) and (folder := os.path.dirname(file)):
            self._folders = sorted({*self._folders, folder + os.sep}, key=len, reverse=True)
        parts |= fn.__kwdefaults__ or {}
        arguments = code.co_varnames[: code.co_argcount]
        parts |= zip(reversed(arguments), reversed(fn.__defaults__ or ()), strict=False)
        blocks = list(_blocks(code))
        mentioned = list(dict.fromkeys(name for block in blocks for name in block.co_names))
        for name, value in list(parts.items()):
            parts |= self._with_members(name, value, mentioned)
        for step in (x for block in blocks for x in dis.get_instructions(block)):
            if step.opname == "LOAD_GLOBAL" and step.argval in fn.__globals__ and step.argval != "__name__":
                parts |= self._with_members(f"global {step.argval}", fn.__globals__[step.argval], mentioned)
            elif step.opname == "IMPORT_NAME":
                parts |= self._imported([step.argval, *(f"{step.argval}.{x}" for x in mentioned)])
        return {"its code": _Digest(_digest("code", repr(list(map(_instructions, blocks))))), **parts}

    def _with_members(self, name: str, value: object, mentioned: list[str]) -> dict[str, object]:
        """Returns {name: value} for a variable that a user's function refers to.

        If the value is one of the user's modules, its attributes listed in `mentioned` are included too.
        """
        parts = {name: value}
        if inspect.ismodule(value) and self._is_users(vars(value)):
            for member in (x for x in mentioned if x in vars(value)):
                others = [x for x in mentioned if x != member]
                parts |= self._with_members(f"{name}.{member}", vars(value)[member], others)
        return parts

    def _imported(self, modules: list[str]) -> dict[str, object]:
        """Hashes the source of the user's modules that a function imports in its body, recursively.

        The source files are read because the modules may not be loaded yet. Names in `modules` that turn out
        not to be modules are skipped.
        """
        sources: dict[str, object] = {}
        for module in modules:  # `modules` grows during the loop, to cover indirect imports
            with contextlib.suppress(ImportError, ValueError, OSError, SyntaxError, AttributeError):
                package = module.partition(".")[0]
                is_users = self._is_users({"__file__": hooks.module_file(package), "__name__": package})
                if is_users and (spec := importlib.util.find_spec(module)) and spec.origin:
                    tree = ast.parse(Path(spec.origin).read_bytes())
                    sources[f"import {module}"] = _Digest(_digest("code", ast.unparse(tree)))
                    modules += [x for x in _imports(tree, spec.parent) if x not in modules]
        return sources

    def _defines(self, cls: type) -> bool:
        """Whether the user's code defines this class."""
        module = sys.modules.get(cls.__module__)
        return self._is_users(vars(module) if module else {"__name__": cls.__module__})

    def _is_users(self, namespace: Mapping[str, object]) -> bool:
        """Whether `namespace` holds the globals of the user's file or notebook, and not of a library."""
        file, package = namespace.get("__file__"), str(namespace.get("__name__")).partition(".")[0]
        if not isinstance(file, str):
            return package not in sys.stdlib_module_names
        installed = file.startswith(_LIBRARY_FOLDERS) or INSTALLED.search(file)
        return package in self._packages or not installed


@dataclasses.dataclass
class _Digest:
    text: str


def _digest(kind: str, content: str | bytes) -> str:
    data = content.encode(errors="replace") if isinstance(content, str) else content
    return f"<{kind} {hashlib.sha256(data).hexdigest()[:8]}>"


def _label(key: object, place: int) -> str:
    is_name = isinstance(key, str) and len(key) <= 40 and credentials.for_record(key) == key
    return str(key) if is_name or isinstance(key, int) else f"item {place}"


def _outline(value: object) -> str:
    """Returns a rough fingerprint of a compound value: a collection's length or a function's name."""
    if isinstance(value, dict | tuple | list):
        return f"<{len(value)} item(s)>"
    return f"<{value.__name__}>" if inspect.isroutine(value) and hasattr(value, "__name__") else "<an object>"


def _imports(tree: ast.AST, package: str | None) -> Iterator[str]:
    """Yields the full name of everything that a module's source imports."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            module = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            yield from (module, *(f"{module}.{alias.name}" for alias in node.names))


def _blocks(code: types.CodeType) -> Iterator[types.CodeType]:
    """Yields a function's code, and that of the functions and comprehensions inside it."""
    yield code
    for inner in filter(inspect.iscode, code.co_consts):
        yield from _blocks(inner)


def _instructions(code: types.CodeType) -> tuple[object, ...]:
    """Returns a code object's bytecode, names and constants, without line numbers or credentials."""

    def constant(value: object) -> object:
        if isinstance(value, frozenset):  # a set's iteration order differs between processes
            return sorted(map(repr, value))
        if isinstance(value, str):
            return credentials.for_fingerprint(value)
        return None if inspect.iscode(value) else value

    return code.co_code, code.co_names, code.co_varnames, [constant(x) for x in code.co_consts]
