"""Finds and wraps the user's functions, which a config names as `module:name` or `file.py:name`."""

import contextlib
import functools
import hashlib
import importlib
import importlib.util
import inspect
import sys
import traceback
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from types import ModuleType
from typing import Any

import jax.numpy as jnp

from rlhf_jax.credentials import redact
from rlhf_jax.errors import UserError

Builtins = Mapping[str, Callable[[], Any]]  # maps a built-in function's name to a factory for it
# One {path: module} cache of the user's executed files for each open `importing_once` context.
_imported: list[dict[Path, ModuleType]] = []


@contextlib.contextmanager
def importing_once() -> Iterator[None]:
    """Within this context each user file runs only once, so its functions share globals such as a model."""
    _imported.append({})
    try:
        yield
    finally:
        _imported.pop()


def resolve(spec: object, field: str) -> Any:
    """Imports the object named by `module:name` or `file.py:name`. A non-string is returned as it is."""
    if not isinstance(spec, str):
        return spec
    refuse_placeholder(spec, field)
    place, _, name = spec.rpartition(":")
    if not place or not name:
        raise UserError(f"{field} is {spec!r}. Name a function as `module:function` or `file.py:function`.")
    try:
        module = import_file(Path(place).expanduser()) if place.endswith(".py") else _import_module(place)
    except UserError as error:
        raise UserError(f"{field}: {error}") from error.__cause__
    try:
        return functools.reduce(getattr, name.split("."), module)
    except AttributeError:
        raise UserError(f"{field}: {place} has no {name!r}.") from None


def is_placeholder(value: object) -> bool:
    """Whether this is a `<name>` string, which `config.json` holds in place of a Python object."""
    return isinstance(value, str) and value.startswith("<") and value.endswith(">")


def refuse_placeholder(value: object, field: str) -> None:
    if is_placeholder(value):
        raise UserError(
            f"{field} was given in Python ({value}), so the run's record does not hold it. Give it again, "
            f"in Python or as --config.{field}."
        )


class UserValues(dict[str, Any]):
    """The user's own settings, for rewards and loss terms. Both `user.name` and `user["name"]` work."""

    def __init__(self, values: Mapping[str, Any]) -> None:
        super().__init__({k: UserValues(x) if isinstance(x, Mapping) else x for k, x in values.items()})
        self.__dict__ = self


def resolve_value(spec: object, field: str) -> Any:
    """Returns the object that `spec` names or, if that object is a function, the result of calling it."""
    value = resolve(spec, field)
    return guarded(value, field)() if callable(value) else value


def takes_user(fn: Callable, user: Mapping[str, object] | None) -> bool:
    """Whether `fn` should be called with `user=config.user`.

    It should if it has a `user` parameter, unless `config.user` is empty and the parameter has a default.
    """
    try:
        parameter = inspect.signature(fn).parameters.get("user")
    except ValueError:  # some built-in functions have no signature
        return False
    return parameter is not None and (bool(user) or parameter.default is parameter.empty)


def name_of(spec: object) -> str:
    """Returns a short name for logs and errors."""
    if isinstance(spec, str):
        return spec.rpartition(":")[2]
    if isinstance(spec, functools.partial):
        return name_of(spec.func)
    return getattr(spec, "__name__", type(spec).__name__).strip("<>")


def named_arguments(partial: functools.partial) -> dict[str, object]:
    """Returns a partial's bound arguments, keyed by parameter name, or by position if the name is unknown."""
    names: list[str] = []
    with contextlib.suppress(ValueError, TypeError):  # some built-in functions have no signature
        parameters = inspect.signature(partial.func).parameters.values()
        names = [x.name for x in parameters if x.kind in (x.POSITIONAL_ONLY, x.POSITIONAL_OR_KEYWORD)]
    return {names[i] if i < len(names) else str(i): x for i, x in enumerate(partial.args)} | partial.keywords


def import_file(path: Path) -> ModuleType:
    """Executes a Python file as a new module, so that edits take effect without restarting a notebook.

    The file may import other files from its own folder.
    """
    if not path.is_file():
        raise UserError(f"{path} does not exist.")
    path, known = path.resolve(), _imported[-1] if _imported else {}
    if path in known:
        return known[path]
    module = ModuleType(f"{path.stem}_{hashlib.sha256(bytes(path)).hexdigest()[:8]}")
    module.__file__ = str(path)
    sys.modules[module.__name__] = module  # dataclasses and pickle look the module up by name
    if str(path.parent) not in sys.path:
        sys.path.append(str(path.parent))
    try:
        exec(compile(path.read_bytes(), path, "exec"), module.__dict__)
    except (Exception, SystemExit) as error:
        raise UserError(f"importing {path} raised {describe(error)}") from error
    known[path] = module
    return module


def module_file(name: str) -> str | None:
    """Returns the file of a module, or of its top-level package, if there is one. Nothing is imported."""
    _search_current_folder()
    try:
        spec = importlib.util.find_spec(name.partition(".")[0])
    except (ImportError, ValueError):
        return None
    if spec and not spec.has_location and spec.submodule_search_locations:  # a folder with no `__init__.py`
        return str(Path(next(iter(spec.submodule_search_locations)), "__init__.py").resolve())
    return str(Path(spec.origin).resolve()) if spec and spec.origin and spec.has_location else None


def _search_current_folder() -> None:
    """Lets the `rlhf-jax` command import modules from the current folder, as `python -m` does."""
    if "" not in sys.path:
        sys.path.append("")


def _import_module(name: str) -> ModuleType:
    _search_current_folder()
    try:
        return importlib.import_module(name)
    except (Exception, SystemExit) as error:
        raise UserError(f"importing {name} raised {describe(error)}") from error


def describe(error: BaseException) -> str:
    """Describes an exception from the user's code in one line, with the file and line that raised it."""
    stack, ours = traceback.extract_tb(error.__traceback__), Path(__file__).parent
    frames = [x for x in stack if "site-packages" not in x.filename and ours not in Path(x.filename).parents]
    place = f" ({frames[-1].filename}, line {frames[-1].lineno})" if frames and frames[-1].line else ""
    return f"{type(error).__name__}: {redact(str(error))}{place}"


def function(spec: object, field: str, builtin: Builtins | None = None) -> Any:
    """Returns the function for `spec`: a callable, `module:name`, `file.py:name` or a built-in's name."""
    if builtin and isinstance(spec, str) and ":" not in spec and not is_placeholder(spec):
        if spec not in builtin:
            raise UserError(
                f"{field} has {spec!r}. Choose from {', '.join(builtin)}, or name your own as "
                "`module:function` or `file.py:function`."
            )
        return builtin[spec]()
    fn = resolve(spec, field)
    if not callable(fn):
        raise UserError(f"{field} needs a function, but {spec!r} is a {type(fn).__name__}.")
    return fn


def guarded(fn: Callable, field: str) -> Callable:
    """Wraps a user's function, so that its exceptions become UserErrors naming the config field and line."""

    def call(*args: object) -> object:
        try:
            return fn(*args)
        except UserError:
            raise
        except (Exception, SystemExit) as error:
            raise UserError(f"{field}: `{name_of(fn)}` raised {describe(error)}") from error

    return call


def array_function(spec: object, field: str, results: int = 1, builtin: Builtins | None = None) -> Callable:
    """Wraps a user's function that must return `results` arrays, each shaped like its first argument."""
    if builtin and isinstance(spec, str) and spec in builtin:  # built-in functions need no checks
        return builtin[spec]()
    fn = guarded(function(spec, field, builtin), field)

    def call(*args: Any) -> Any:
        outputs = fn(*args)
        shapes = [jnp.shape(x) for x in (outputs if isinstance(outputs, tuple | list) else [outputs])]
        if shapes != [args[0].shape] * results:
            raise UserError(
                f"{field} must return {results} array(s) of shape {args[0].shape}, but gave {shapes}."
            )
        return outputs

    return call
