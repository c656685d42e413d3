"""Reads rows from Python, the hub, and JSON Lines files as people save them, gzipped or not."""

import codecs
import gzip
import io
import json
import zlib
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from rlhf_jax.errors import UserError

MAX_LINE = 2**24  # characters


class Record(NamedTuple):
    row: dict[str, Any]
    where: str  # for error messages: the file and line, or the list and index


def from_rows(rows: Iterable[Mapping[str, Any] | str], name: str) -> list[Record]:
    """Rows held in Python. A bare string is a prompt."""
    return _some([_record(row, f"{name}[{i}]") for i, row in enumerate(rows)], name)


def from_hub(spec: str, default_split: str) -> list[Record]:
    """`OWNER/NAME[@REVISION][:SPLIT]`, through the `datasets` library."""
    import datasets

    place, _, split = spec.partition(":")
    name, _, revision = place.partition("@")
    split = split or default_split
    try:
        rows = datasets.load_dataset(name, split=split, revision=revision or None)
    except Exception as error:  # it raises many kinds, for the network, the name and the files
        raise UserError(f"The data set {name}, split {split}, cannot be loaded: {error}") from error
    return from_rows(rows, f"{name}:{split}")


def from_file(path: Path) -> list[Record]:
    records = []
    for number, line in _lines(path):
        where = f"{path}, line {number}"
        try:
            row = json.loads(line)
        except json.JSONDecodeError as error:
            raise UserError(
                f"{where}: not valid JSON ({error.msg}, column {error.colno}). "
                "Each line must be one whole JSON object."
            ) from None
        except (RecursionError, ValueError):
            raise UserError(f"{where}: the JSON is nested too deeply or holds too long a number.") from None
        records.append(_record(row, where))
    return _some(records, str(path))


def _lines(path: Path) -> Iterator[tuple[int, str]]:
    """The lines that are not blank, with their numbers."""
    try:
        with path.open("rb") as file:
            raw: Any = gzip.GzipFile(fileobj=file) if file.peek(2)[:2] == b"\x1f\x8b" else file
            # Undecodable bytes pass as surrogates, for `_record` to report with their line.
            text = io.TextIOWrapper(raw, encoding=_encoding(raw.peek(4)), errors="surrogateescape")
            for number, line in enumerate(iter(lambda: text.readline(MAX_LINE + 1), ""), 1):
                if len(line) > MAX_LINE:
                    raise UserError(
                        f"{path}, line {number}: longer than the limit of {MAX_LINE:,} characters."
                    )
                if line := line.lstrip("\ufeff").strip():  # joined files have a byte-order mark each
                    yield number, line
    except (OSError, EOFError, UnicodeError, zlib.error) as error:
        raise UserError(f"{path} cannot be read: {getattr(error, 'strerror', None) or error}.") from None


def _encoding(start: bytes) -> str:
    if start.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return "utf-16"
    return "utf-16-le" if start[1:2] == b"\0" else "utf-16-be" if start[:1] == b"\0" else "utf-8"


def _record(row: Any, where: str) -> Record:
    if isinstance(row, str):
        row = {"prompt": row}
    if not isinstance(row, Mapping):
        raise UserError(f"{where}: expected one object with named columns, found a {type(row).__name__}.")
    try:
        json.dumps(dict(row), ensure_ascii=False, default=str).encode()
    except UnicodeEncodeError:
        raise UserError(f"{where}: the text is not valid Unicode. Save the file as UTF-8.") from None
    return Record(dict(row), where)


def _some(records: list[Record], name: str) -> list[Record]:
    if not records:
        raise UserError(f"{name} holds no rows.")
    return records
