"""Turns a user's data set into a stream of rows, each with its location for error messages.

The data set may be a file, a folder, a glob, a list of paths, a Hugging Face Hub data set, or in-memory rows.
"""

import hashlib
import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from rlhf_jax.data import files
from rlhf_jax.data.conversations import MAX_DEPTH, to_python
from rlhf_jax.data.files import Rows
from rlhf_jax.data.layouts import Columns, Row
from rlhf_jax.data.shards import SUFFIXES, Shard, find_shards, missing_shards
from rlhf_jax.errors import UserError
from rlhf_jax.hooks import refuse_placeholder

# The built-in data sets, by name. A name such as `family:` is for a function of the full name and the split.
Builtin = Mapping[str, Callable[..., Iterable[Row]]]

# A data set of at least this size is tokenised once into the cache and memory-mapped.
LARGE_FILE = 2**21  # in bytes, summed over all files of a data set
LARGE_ROWS = 10_000


class Record(NamedTuple):
    row: Row
    where: str  # the row's location for error messages: a file and line, or a list and index


class Source(NamedTuple):
    name: str
    rows: Callable[[], Rows]
    key: str | None = None  # a cache key for the contents; None if the data set is too small to cache
    paths: Sequence[Path] = ()

    def folder_of(self, where: str) -> Path | None:
        """Returns the folder of the file that holds the row at `where`, if the rows come from files."""
        return next((path.parent for path in self.paths if where.startswith((f"{path},", f"{path}:"))), None)

    def records(self) -> Iterator[Record]:
        empty = True
        for row, where in self.rows():
            empty = False
            yield Record(_as_row(row, where), where)
        if empty:
            raise UserError(f"{self.name} holds no rows.")


def open_source(
    source: object,
    field: str = "data.train",
    columns: Columns | None = None,
    encoding: str = "utf-8",
    builtin: Builtin | None = None,
    label: str = "",
) -> Source:
    """Opens the data set `source`. `field` is its config field, such as "data.test", and selects the split.

    `encoding` applies to text files without a byte-order mark. `label` is the source's name in a mixture.
    """
    refuse_placeholder(source, field)
    split = field.removeprefix("data.") if field.startswith("data.") else "train"
    builtin = builtin or {}
    name = str(source) if isinstance(source, str | os.PathLike) else None
    if name and (family := name.partition(":")[0] + ":") in builtin:
        return from_rows(builtin[family](name, split), name)
    if name and name in builtin:
        return from_rows(builtin[name](), name)
    if shards := find_shards(source, field, split):
        return _from_files(shards, name or field, columns or Columns(), split, encoding)
    if name is None:
        return from_rows(source, f"{field}.{label}" if label else field)
    like_a_file = name.lower().endswith(SUFFIXES) or os.path.exists(name.split("/")[0])
    if name.startswith("hub:") or (re.match(r"[\w-]+/[\w.-]+($|[#@:])", name) and not like_a_file):
        return from_hub(name.removeprefix("hub:"), split)
    raise UserError(
        f"{field}: there is no file {source}. A hub data set is `hub:OWNER/NAME[:SPLIT]`. "
        f"Built-in sets: {', '.join(builtin)}."
    )


def from_rows(rows: Any, name: str) -> Source:
    """Makes a `Source` from in-memory data.

    `rows` is a list of dicts or prompt strings, a dict of columns, a DataFrame or a `datasets.Dataset`.
    """

    def locate(index: int) -> str:
        return f"{name}[{index}]"

    key = None
    has_images = "Image(" in str(getattr(rows, "features", ""))
    if hasattr(rows, "_fingerprint") and (len(rows) >= LARGE_ROWS or has_images):
        key = f"{name} {rows._fingerprint} {rows.column_names}"
    if hasattr(rows, "with_format") and getattr(rows, "features", None):  # a Hugging Face data set
        if getattr(rows, "format", {}).get("type") != "custom":
            batches = rows.with_format("arrow").iter
            return Source(name, lambda: files.arrow_table_rows(batches(1024), locate), key)
    elif hasattr(rows, "iloc") and hasattr(rows, "columns"):
        rows = rows.astype(object).where(rows.notna(), None).to_dict("records")
        # Array cells in a DataFrame come from Arrow, which fills missing dict keys with nulls. Remove those.
        for row in rows:
            row |= {k: files.without_padding(k, x.tolist()) for k, x in row.items() if hasattr(x, "tolist")}
    elif hasattr(rows, "schema") and (hasattr(rows, "to_pylist") or hasattr(rows, "to_arrow")):
        table = rows.to_arrow() if hasattr(rows, "to_arrow") else rows  # a Polars or an Arrow table
        return Source(name, lambda: files.arrow_table_rows([table], locate))
    elif hasattr(rows, "to_pylist"):  # one Arrow column
        rows = rows.to_pylist()
    elif isinstance(rows, Mapping):
        names = list(rows)
        if (rows := files.transposed(rows)) is None:
            raise UserError(
                f"{name} maps {names}, not to equally long lists. Give the rows of one split, or a Mixture."
            )
    elif not isinstance(rows, Iterable):
        raise UserError(f"{name} is a {type(rows).__name__}. Give a path or a list of rows.")
    return Source(name, lambda: ((row, locate(i)) for i, row in enumerate(rows)), key)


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
    # `datasets` notices missing shards only if the data set card lists split sizes, so check here.
    for part, urls in (builder.config.data_files or {}).items():
        is_read = str(part) in re.findall(r"[\w.]+", split)  # a split may be written as `train[:100]+test`
        if is_read and (missing := next(missing_shards([Path(url) for url in urls]), None)):
            raise UserError(
                f"The data set {name} lacks the shard {missing.name}. Choose another revision, or load the "
                "rest with `datasets.load_dataset` and pass the rows in Python."
            )
    return from_rows(rows, f"{name}:{split}")


def _from_files(shards: Sequence[Shard], name: str, columns: Columns, split: str, encoding: str) -> Source:
    for path in (shard.path for shard in shards):
        if not path.is_file():
            raise UserError(f"{path} is missing or not a regular file. Data is read more than once.")
        if len(shards) > 1 and not path.stat().st_size:
            raise UserError(f"{path} is empty. Fetch it again, or remove it if it is meant to hold no rows.")
    key = None
    if sum(shard.path.stat().st_size for shard in shards) >= LARGE_FILE:
        contents = [(shard.path, shard.sheet or split, _digest(shard.path)) for shard in shards]
        key = repr([contents, encoding, columns.text_columns])

    def rows() -> Rows:
        for shard in shards:
            yield from shard.rows(columns, split, encoding)

    return Source(name, rows, key, [shard.path for shard in shards])


def _digest(path: Path) -> str:
    try:
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()
    except OSError as error:
        raise UserError(f"{path} cannot be read: {error.strerror}.") from None


def _as_row(row: object, where: str) -> Row:
    if isinstance(row, str):
        if row.endswith(SUFFIXES) and os.path.isfile(row):
            raise UserError(f"{where} is the name of a file, {row}. Give a list of paths only, or of dicts.")
        row = {"prompt": row}
    if not isinstance(row, Mapping):
        raise UserError(f"{where}: expected one object with named columns, found a {type(row).__name__}.")
    row = {str(name): to_python(value) for name, value in row.items()}
    _check_values([*row, *row.values()], where, 1)
    return row


def _check_values(values: Iterable[object], where: str, depth: int) -> None:
    """Refuses values that the tokenizer or the cache cannot handle: invalid Unicode and deep nesting."""
    if depth > MAX_DEPTH:
        raise UserError(f"{where}: {files.TOO_DEEP}")
    for value in values:
        if isinstance(value, str):
            if not value.isascii() and files.SURROGATE.search(value):
                raise UserError(f"{where}: the text is not valid Unicode. Save the file as UTF-8.")
        elif isinstance(value, (dict, list, tuple)):
            _check_values([*value, *value.values()] if isinstance(value, dict) else value, where, depth + 1)
