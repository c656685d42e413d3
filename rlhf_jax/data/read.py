"""Streams rows from files, the hub or a Python object, each with its location for error messages."""

import csv
import hashlib
import itertools
import logging
import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from rlhf_jax.data import arrow_files, csv_files, excel_files, json_files, shards, text_files
from rlhf_jax.data.layouts import Columns, Row, plain_name
from rlhf_jax.data.shards import Shard
from rlhf_jax.errors import UserError

# A data set of at least this size is tokenised once into the cache and memory-mapped.
LARGE_FILE = 2**21  # bytes
LARGE_ROWS = 10_000
log = logging.getLogger("rlhf_jax")


class Record(NamedTuple):
    row: Row
    where: str  # the file and line, or the list and index


class Source(NamedTuple):
    name: str
    rows: Callable[[], Iterable[tuple[Any, str]]]
    key: str | None = None  # identifies the content of a large set, for the cache

    def records(self) -> Iterator[Record]:
        empty = True
        for row, where in self.rows():
            empty = False
            yield Record(_as_row(row, where), where)
        if empty:
            raise UserError(f"{self.name} holds no rows.")


def from_rows(rows: Any, name: str) -> Source:
    """Wraps in-memory rows: dicts or bare prompts, a dict of columns, a DataFrame or a `datasets.Dataset`."""
    key = None
    if hasattr(rows, "_fingerprint") and len(rows) >= LARGE_ROWS:
        key = f"{name} {rows._fingerprint} {rows.column_names}"
    if hasattr(rows, "with_format") and getattr(rows, "features", None):  # also a streamed data set
        if getattr(rows, "format", {}).get("type") != "custom":
            batches = rows.with_format("arrow").iter
            return Source(name, lambda: arrow_files.table_rows(batches(1024), f"{name}[", 0, "]"), key)
    elif hasattr(rows, "iloc") and hasattr(rows, "columns"):
        rows = rows.astype(object).where(rows.notna(), None).to_dict("records")
        for row in rows:  # an array in a cell comes from Arrow
            row |= {
                k: arrow_files.without_padding(k, x.tolist()) for k, x in row.items() if hasattr(x, "tolist")
            }
    elif hasattr(rows, "schema") and (hasattr(rows, "to_pylist") or hasattr(rows, "to_arrow")):  # or Polars
        table = rows.to_arrow() if hasattr(rows, "to_arrow") else rows
        return Source(name, lambda: arrow_files.table_rows([table], f"{name}[", 0, "]"))
    elif hasattr(rows, "to_pylist"):  # one Arrow column
        rows = rows.to_pylist()
    elif isinstance(rows, Mapping):
        names, rows = list(rows), json_files.transposed(rows)
        if rows is None:
            raise UserError(f"{name} maps {names}, not to equally long lists. Give the rows of one split.")
    elif not isinstance(rows, Iterable):
        raise UserError(f"{name} is a {type(rows).__name__}. Give a path or a list of rows.")
    return Source(name, lambda: ((row, f"{name}[{i}]") for i, row in enumerate(rows)), key)


def from_hub(spec: str, default_split: str) -> Source:
    """Loads `OWNER/NAME[#CONFIG][@REVISION][:SPLIT]` through the `datasets` library."""
    import datasets

    place, _, split = spec.partition(":")
    place, _, revision = place.partition("@")
    name, _, config = place.partition("#")
    split = split or default_split
    try:
        rows = datasets.load_dataset(name, config or None, split=split, revision=revision or None)
        builder = datasets.load_dataset_builder(name, config or None, revision=revision or None)
    except Exception as error:  # `datasets` raises many exception types, for the network, name and files
        raise UserError(f"The data set {name}, split {split}, cannot be loaded: {error}") from error
    # `datasets` notices a missing shard only if the data set's card states the size of each split.
    for part, urls in (builder.config.data_files or {}).items():
        is_read = str(part) in re.findall(r"[\w.]+", split)  # a split may be written as `train[:100]+test`
        if is_read and (missing := next(shards.missing([Path(url) for url in urls]), None)):
            raise UserError(
                f"The data set {name} lacks the shard {missing.name}. Choose another revision, or load the "
                "rest with `datasets.load_dataset` and pass the rows in Python."
            )
    return from_rows(rows, f"{name}:{split}")


def from_file(path: Path, columns: Columns | None = None, encoding: str = "utf-8") -> Source:
    return from_files([Shard(path)], str(path), columns or Columns(), "train", encoding)


def from_files(files: Sequence[Shard], name: str, columns: Columns, split: str, encoding: str) -> Source:
    """Reads the files' rows in order. `encoding` applies to text files without a byte-order mark."""
    for path in (file.path for file in files):
        if not path.is_file():
            raise UserError(f"{path} is missing or not a regular file. Data is read more than once.")
        if len(files) > 1 and not path.stat().st_size:
            raise UserError(f"{path} is empty. Fetch it again, or remove it if it is meant to hold no rows.")
    key = None
    if sum(file.path.stat().st_size for file in files) >= LARGE_FILE:
        contents = [(file.path, file.sheet or split, _digest(file.path)) for file in files]
        key = repr([contents, encoding, columns.text_columns])
    return Source(name, lambda: (row for file in files for row in _rows(file, columns, split, encoding)), key)


def _rows(file: Shard, columns: Columns, split: str, encoding: str) -> Iterator[tuple[Any, str]]:
    """Reads a file in the format that its suffix names, or as JSON if the suffix is unknown."""
    path, suffix = file.path, shards.format_of(file.path)
    if suffix in (".parquet", ".arrow", ".feather"):
        return arrow_files.rows(path, "Parquet" if suffix == ".parquet" else "Arrow")
    if suffix == ".xlsx":
        return excel_files.rows(path, columns, file.sheet, split)
    text_files.check_archive(path)
    if suffix in (".csv", ".tsv", ".tab"):
        return csv_files.rows(path, encoding, columns)
    return _text(path, encoding, columns) if suffix == ".txt" else json_files.rows(path, encoding)


def _digest(path: Path) -> str:
    try:
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()
    except OSError as error:
        raise UserError(f"{path} cannot be read: {error.strerror}.") from None


def _text(path: Path, encoding: str, columns: Columns) -> Iterator[tuple[Row, str]]:
    """Reads a `.txt` file as one text per line, unless it holds JSON or a spreadsheet's exported table."""
    lines = text_files.filled_lines(path, encoding)
    first_lines = list(itertools.islice(lines, 20))
    if first_lines and re.match(r'[\[\s]*\{\s*"', first_lines[0][1]):
        return json_files.rows(path, encoding)
    if first_lines and _is_table([line[:10_000] for _, line in first_lines], columns):
        log.warning(
            f"{path} is read as a table, as its first line looks like a header: {first_lines[0][1][:60]!r}."
        )
        return csv_files.rows(path, encoding, columns)
    return (
        ({"text": line}, f"{path}, line {number}") for number, line in itertools.chain(first_lines, lines)
    )


def _is_table(start: list[str], columns: Columns) -> bool:
    cells = re.split("[\t,;]", start[0])
    known = {plain_name(x.strip('" ')) for x in cells} & columns.known
    if len(cells) < 2 or not known or max(len(x.split()) for x in cells) > 3:
        return False
    if len(known) > 1 or not (prose := re.search("[,;] ", start[0])):
        return True
    # This could be a sentence, such as "Question, please", so the other lines must have as many cells.
    fits = [len(x) == len(cells) for x in csv.reader(start, delimiter=prose[0][0], skipinitialspace=True)][1:]
    return bool(known & {"prompt", "text", "messages", "question", *columns.renames}) and 2 * sum(fits) > len(
        fits
    )


def _as_row(row: object, where: str) -> Row:
    if isinstance(row, str):
        if row.endswith(shards.SUFFIXES) and os.path.isfile(row):
            raise UserError(f"{where} is the name of a file, {row}. Give a list of paths only, or of dicts.")
        row = {"prompt": row}
    if not isinstance(row, Mapping):
        raise UserError(f"{where}: expected one object with named columns, found a {type(row).__name__}.")
    row = {str(name): value.tolist() if hasattr(value, "tolist") else value for name, value in row.items()}
    _check([*row, *row.values()], where, 1)
    return row


def _check(values: Iterable[object], where: str, depth: int) -> None:
    """Refuses values that the tokenizer or the cache cannot handle: invalid Unicode and deep nesting."""
    if depth > json_files.MAX_DEPTH:
        raise UserError(f"{where}: {json_files.TOO_DEEP}")
    for value in values:
        if isinstance(value, str):
            if not value.isascii() and text_files.SURROGATE.search(value):
                raise UserError(f"{where}: {text_files.NOT_UNICODE}")
        elif isinstance(value, (dict, list, tuple)):
            _check([*value, *value.values()] if isinstance(value, dict) else value, where, depth + 1)
