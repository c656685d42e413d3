"""Reads rows from JSON Lines or from a JSON document, detecting which one the file holds."""

import contextlib
import io
import json
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from rlhf_jax.data import text_files
from rlhf_jax.data.layouts import TEXTS
from rlhf_jax.errors import UserError

MAX_DOCUMENT = 2**29  # characters; a document is read into memory, whereas JSON Lines is streamed
MAX_DEPTH = 100  # levels of lists and objects in a row, whatever its format
TOO_DEEP = f"a value is nested too deeply: the limit is {MAX_DEPTH} levels."
WRAPPERS = ("data", "rows", "records", "examples", "items")
_SPACE = re.compile(r"\s*")


def rows(path: Path, encoding: str) -> Iterator[tuple[Any, str]]:
    """Yields each row, with its location."""
    values = (_by_line if _is_json_lines(path, encoding) else _in_document)(path, encoding)
    first, second = next(values, None), next(values, None)
    if first and not second and (inner := _table(first[0])) is not None:
        yield from ((row, f"{first[1]}, row {i}") for i, row in enumerate(inner, 1))
    else:
        yield from filter(None, (first, second))
        yield from values


def transposed(columns: Mapping[str, Any]) -> list[dict[str, Any]] | None:
    """Converts {name: [values]} to rows. Returns None unless the columns are lists of equal length."""
    lists = [x.tolist() if hasattr(x, "tolist") else x for x in columns.values()]
    if not all(isinstance(x, list | tuple) for x in lists) or len({len(x) for x in lists}) != 1:
        return None
    return [dict(zip(columns, values, strict=True)) for values in zip(*lists, strict=True)]


def _table(value: object) -> list | None:
    """Returns the rows in a file's only JSON object if it is a whole table, or None if it is one row."""
    if not isinstance(value, dict) or any(isinstance(value.get(name), str) for name in TEXTS):
        return None
    if name := next((name for name in WRAPPERS if isinstance(value.get(name), list)), None):
        return value[name]
    if all(isinstance(x, dict) and all(map(str.isdecimal, x)) for x in value.values()):  # as pandas saves it
        value = {name: list(column.values()) for name, column in value.items()}
    records = transposed(value)
    is_chat = records and any(
        isinstance(x, dict) and x.keys() & {"role", "from"} for x in records[0].values()
    )
    return None if is_chat else records


def _is_json_lines(path: Path, encoding: str) -> bool:
    start = ""
    with contextlib.suppress(UserError):  # a document may be one line that exceeds the line limit
        start = next(text_files.filled_lines(path, encoding), (0, ""))[1]
    return start.startswith('"') or (start.startswith("{") and start.endswith("}"))


def _by_line(path: Path, encoding: str) -> Iterator[tuple[Any, str]]:
    for number, line in text_files.filled_lines(path, encoding):
        try:
            yield json.loads(line), f"{path}, line {number}"
        except (RecursionError, ValueError) as error:
            raise invalid(f"{path}, line {number}", error) from None


def _in_document(path: Path, encoding: str) -> Iterator[tuple[Any, str]]:
    """Yields the items of a JSON array, or each of several concatenated JSON values."""
    if text_files.is_longer(path, encoding, MAX_DOCUMENT):
        raise UserError(f"{path} exceeds the limit of {MAX_DOCUMENT:,} characters. Save it as JSON Lines.")
    buffer = io.StringIO()
    buffer.writelines(text_files.lines(path, encoding, MAX_DOCUMENT))
    text, decoder, line, counted = buffer.getvalue(), json.JSONDecoder(), 1, 0
    buffer.close()

    def skip(at: int) -> int:
        return _SPACE.match(text, at).end()  # type: ignore[union-attr]

    is_array = text.startswith("[", at := skip(0))
    at, count = skip(at + 1) if is_array else at, 0
    try:
        while not text.startswith("]", at) if is_array else at < len(text):
            line += text.count("\n", counted, at)
            counted, count = at, count + 1
            value, end = decoder.raw_decode(text, at)
            yield value, f"{path}, line {line}" + (f", row {count}" if is_array else "")
            at = skip(end)
            if is_array and not text.startswith((",", "]"), at):
                raise json.JSONDecodeError("Expecting ',' or ']'", text, at)
            if text.startswith(",", at):
                at = skip(at + 1)
        if is_array and skip(at + 1) < len(text):
            raise json.JSONDecodeError("More follows the array", text, skip(at + 1))
    except (RecursionError, ValueError) as error:
        raise invalid(f"{path}, line {getattr(error, 'lineno', line)}", error) from None


def invalid(where: str, error: Exception) -> UserError:
    if isinstance(error, json.JSONDecodeError):
        return UserError(f"{where}: not valid JSON ({error.msg}, column {error.colno}).")
    return UserError(f"{where}: {TOO_DEEP if isinstance(error, RecursionError) else 'a number is too long.'}")
