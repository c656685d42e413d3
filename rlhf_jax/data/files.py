"""Reads the lines of text files, and the rows of JSON, Parquet and Arrow files.

A text file may be compressed and have any line ending. A byte-order mark determines its encoding; a file
without one has the encoding that the caller gives.
"""

import bz2
import contextlib
import functools
import gzip
import io
import json
import lzma
import re
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rlhf_jax.data.conversations import MAX_DEPTH, to_python
from rlhf_jax.data.layouts import TEXTS, Row
from rlhf_jax.errors import UserError

if TYPE_CHECKING:
    import pyarrow

Rows = Iterator[tuple[object, str]]  # each row with its location, such as "train.jsonl, line 3"

MAX_LINE = 2**24  # characters
MAX_DOCUMENT = 2**29  # the size limit in characters for a .json file, which is read into memory whole
TOO_DEEP = f"a value is nested too deeply: the limit is {MAX_DEPTH} levels."
# A compressed file may unpack to at most max(`SMALL_EXPANSION` bytes, `MAX_EXPANSION` x its own size).
MAX_EXPANSION, SMALL_EXPANSION = 200, 2**26
SURROGATE = re.compile("[\ud800-\udfff]")
_MARKED = ("utf-8-sig", "utf-16", "utf-32")  # Python's names for the encodings with a byte-order mark
_WRAPPERS = ("data", "rows", "records", "examples", "items")  # keys under which a JSON document holds rows
_SPACE = re.compile(r"\s*")
_ARROW_BATCH = 256  # the number of Arrow rows that are converted to Python at a time
# A dict that has all the keys in one of these sets is a chat message or a tool definition.
_CHAT_KEYS = ({"role"}, {"from", "value"}, {"function"}, {"name", "parameters"})


# Text files


def lines(path: Path, encoding: str, limit: int = MAX_LINE) -> Iterator[str]:
    """Yields every line, with its ending normalised to a line feed."""
    with _opened(path) as (_, raw):
        text = _decoded(raw, encoding)
        for number, line in enumerate(iter(functools.partial(text.readline, limit + 1), ""), 1):
            if len(line) > limit:
                raise UserError(f"{path}, line {number}: longer than the limit of {limit:,} characters.")
            # UTF-16 can decode as UTF-8 without error, so look for a zero byte beside the first newline.
            has_zero = (number == 1 and "\0" in line) or (number == 2 and line.startswith("\0"))
            if has_zero or (not line.isascii() and SURROGATE.search(line)):
                name = text.encoding.removesuffix("-sig")
                raise UserError(
                    f"{path}, line {number}: the text is not valid {name}. Save the file as UTF-8, "
                    "or set data.encoding to the encoding that it has, such as cp1252 (Excel's in Western "
                    "languages), cp1251, gbk, shift_jis or utf-16-le. A byte-order mark overrides that field."
                )
            yield line.lstrip("\ufeff")  # byte-order marks can appear mid-file if files were concatenated


def filled_lines(path: Path, encoding: str) -> Iterator[tuple[int, str]]:
    """Yields the lines that are not blank, stripped, with their numbers."""
    return ((i, text) for i, line in enumerate(lines(path, encoding), 1) if (text := line.strip()))


def check_archive(path: Path) -> None:
    """Raises if a compressed file is damaged or unpacks to an excessive size. No line is parsed."""
    with _opened(path) as (file, raw):
        size = 0
        while raw is not file and (part := raw.read(2**20)):
            check_expansion(path, file.tell(), size := size + len(part))


def check_expansion(path: Path, compressed: int, expanded: int) -> None:
    if expanded > max(SMALL_EXPANSION, MAX_EXPANSION * compressed):
        raise UserError(
            f"{path} expands beyond the limit of {MAX_EXPANSION} times its size. If its content is as "
            "intended, save it without compression, as JSON Lines."
        )


def _zstd(file: io.BufferedReader) -> io.BufferedReader:
    import pyarrow

    return io.BufferedReader(pyarrow.CompressedInputStream(file, "zstd"))


_DECOMPRESSORS: dict[bytes, Callable[[Any], Any]] = {  # keyed by a regex for the file's first bytes
    b"\x1f\x8b": gzip.open,
    b"BZh[1-9](1AY&SY|\x17rE8P)": bz2.open,
    b"\xfd7zXZ": lzma.open,
    b"\\(\xb5/\xfd|P\\*M\x18": _zstd,
}


@contextlib.contextmanager
def _opened(path: Path) -> Iterator[tuple[io.BufferedReader, Any]]:
    """Yields the open file and a stream of its decompressed bytes."""
    try:
        with path.open("rb") as file:
            raw = next((x(file) for magic, x in _DECOMPRESSORS.items() if re.match(magic, file.peek())), file)
            if re.match(b"PK\x03\x04|\xd0\xcf\x11\xe0|.{257}ustar[\0 ][0 ][0\0]", raw.peek(265), re.DOTALL):
                raise UserError(f"{path} is a spreadsheet or an archive. Save it as .xlsx, or unpack it.")
            yield file, raw
    except (OSError, EOFError, UnicodeError, zlib.error, lzma.LZMAError) as error:
        raise UserError(f"{path} cannot be read: {getattr(error, 'strerror', None) or error}.") from None


def _decoded(raw: io.BufferedReader, encoding: str) -> io.TextIOWrapper:
    named = json.detect_encoding(raw.peek(4))
    # Undecodable bytes become surrogate characters, so that the error can later name their line number.
    return io.TextIOWrapper(raw, named if named in _MARKED else encoding, "surrogateescape")


# JSON


def json_rows(path: Path, encoding: str) -> Rows:
    """Reads JSON Lines or a JSON document, whichever the file holds."""
    start = ""
    with contextlib.suppress(UserError):  # a JSON document on a single line may exceed `MAX_LINE`
        _, start = next(filled_lines(path, encoding), (0, ""))
    is_json_lines = start.startswith('"') or (start.startswith("{") and start.endswith("}"))
    values = _json_lines(path, encoding) if is_json_lines else _json_document(path, encoding)
    first, second = next(values, None), next(values, None)
    if first and not second and (rows := _table(first[0])) is not None:
        yield from ((row, f"{first[1]}, row {i}") for i, row in enumerate(rows, 1))
    else:
        yield from filter(None, (first, second))
        yield from values


def transposed(columns: Mapping[str, object]) -> list[Row] | None:
    """Converts {name: [values]} to rows. Returns None unless the columns are lists of equal length."""
    lists = [to_python(x) for x in columns.values()]
    if not all(isinstance(x, list | tuple) for x in lists) or len({len(x) for x in lists}) != 1:
        return None
    return [dict(zip(columns, values, strict=True)) for values in zip(*lists, strict=True)]


def _table(value: object) -> list | None:
    """Returns the rows of a JSON object that holds a whole table, or None if the object is a single row."""
    if not isinstance(value, dict) or any(isinstance(value.get(name), str) for name in TEXTS):
        return None
    if name := next((name for name in _WRAPPERS if isinstance(value.get(name), list)), None):
        return value[name]
    # By default, pandas' `to_json` writes {column: {"0": value, "1": value, ...}}.
    if all(isinstance(x, dict) and all(map(str.isdecimal, x)) for x in value.values()):
        value = {name: list(column.values()) for name, column in value.items()}
    records = transposed(value)
    if records and any(isinstance(x, dict) and x.keys() & {"role", "from"} for x in records[0].values()):
        return None  # the object's lists hold chat messages, not columns, so the object is a single row
    return records


def _json_lines(path: Path, encoding: str) -> Rows:
    for number, line in filled_lines(path, encoding):
        try:
            yield json.loads(line), f"{path}, line {number}"
        except (RecursionError, ValueError) as error:
            raise _invalid_json(f"{path}, line {number}", error) from None


def _json_document(path: Path, encoding: str) -> Rows:
    """Yields the items of a JSON array, or each of several concatenated JSON values."""
    text, decoder = _document_text(path, encoding), json.JSONDecoder()

    def skip_space(position: int) -> int:
        return _SPACE.match(text, position).end()  # type: ignore[union-attr]

    position = skip_space(0)
    if is_array := text.startswith("[", position):
        position = skip_space(position + 1)
    line, row_start, count = 1, 0, 0
    try:
        while not text.startswith("]", position) if is_array else position < len(text):
            line += text.count("\n", row_start, position)
            row_start = position
            count += 1
            value, end = decoder.raw_decode(text, position)
            yield value, f"{path}, line {line}" + (f", row {count}" if is_array else "")
            position = skip_space(end)
            if text.startswith(",", position):
                position = skip_space(position + 1)
            elif is_array and not text.startswith("]", position):
                raise json.JSONDecodeError("Expecting ',' or ']'", text, position)
        if is_array and (position := skip_space(position + 1)) < len(text):
            raise json.JSONDecodeError("More follows the array", text, position)
    except (RecursionError, ValueError) as error:
        raise _invalid_json(f"{path}, line {getattr(error, 'lineno', line)}", error) from None


def _document_text(path: Path, encoding: str) -> str:
    """Returns a file's text. Its length is checked first, so an oversized file is never held in memory."""
    with _opened(path) as (_, raw):
        text, size = _decoded(raw, encoding), 0
        while part := text.read(2**18):
            if (size := size + len(part)) > MAX_DOCUMENT:
                raise UserError(
                    f"{path} exceeds the limit of {MAX_DOCUMENT:,} characters. Save it as JSON Lines."
                )
    buffer = io.StringIO()
    buffer.writelines(lines(path, encoding, MAX_DOCUMENT))
    return buffer.getvalue()


def _invalid_json(where: str, error: Exception) -> UserError:
    if isinstance(error, json.JSONDecodeError):
        return UserError(f"{where}: not valid JSON ({error.msg}, column {error.colno}).")
    return UserError(f"{where}: {TOO_DEEP if isinstance(error, RecursionError) else 'a number is too long.'}")


# Parquet and Arrow


def arrow_rows(path: Path, kind: str) -> Rows:
    """Yields the rows of a Parquet or Arrow file. `kind` is "Parquet" or "Arrow"."""
    import pyarrow
    from pyarrow import ipc, parquet

    try:
        with path.open("rb") as file:
            if kind == "Parquet":
                table = parquet.ParquetFile(file)
                size = sum(table.metadata.row_group(i).total_byte_size for i in range(table.num_row_groups))
                check_expansion(path, path.stat().st_size, size)
                batches = table.iter_batches(_ARROW_BATCH)
            elif file.peek().startswith(b"ARROW1"):
                table = ipc.open_file(file)
                batches = map(table.get_batch, range(table.num_record_batches))
            else:
                batches = ipc.open_stream(file)
            yield from arrow_table_rows(batches, lambda i: f"{path}, row {i + 1}")
    except (pyarrow.ArrowException, OSError, OverflowError, UnicodeError) as error:
        raise UserError(f"{path} cannot be read as {kind}: {error}") from None


def arrow_table_rows(tables: Iterable["pyarrow.Table"], locate: Callable[[int], str]) -> Rows:
    """Yields the rows of Arrow tables or record batches. `locate` maps a row's index to its location."""
    index = 0
    for table in tables:
        json_fields = [field for field in table.schema if "arrow.json" in str(field.type)]
        for start in range(0, len(table), _ARROW_BATCH):
            for row in table.slice(start, _ARROW_BATCH).to_pylist():
                try:
                    row = {name: without_padding(name, value) for name, value in row.items()}
                    row |= {x.name: _with_json_parsed(row[x.name], x.type) for x in json_fields}
                except (RecursionError, ValueError) as error:
                    raise _invalid_json(locate(index), error) from None
                yield row, locate(index)
                index += 1


def without_padding(name: str, value: object) -> object:
    """Removes the null fields that Arrow adds to messages, tools and template arguments in column `name`.

    Arrow gives all objects in a column the same fields, and fills the missing ones with nulls. A chat
    template would render those nulls. Other data keeps its nulls, so that reward functions find every field.
    """
    if isinstance(value, list) and value and _is_message_or_tool(value[0]):
        # A null `content` is kept, because it is valid in a message that only calls a tool.
        return [item and _without_nulls(item, keep="content") for item in value]
    is_request = isinstance(value, dict) and "messages" in value  # as in OpenAI's preference format
    if is_request or _is_message_or_tool(value) or name in ("tools", "chat_template_kwargs"):
        return _without_nulls(value)
    return value


def _is_message_or_tool(value: object) -> bool:
    return isinstance(value, dict) and any(keys <= value.keys() for keys in _CHAT_KEYS)


def _without_nulls(value: object, keep: str | None = None) -> object:
    value = to_python(value)  # pandas holds Arrow's lists as arrays
    if isinstance(value, dict):
        return {name: _without_nulls(x) for name, x in value.items() if x is not None or name == keep}
    return [_without_nulls(x) for x in value] if isinstance(value, list) else value


def _with_json_parsed(value: Any, kind: "pyarrow.DataType") -> Any:
    """Parses the parts of `value` that have Arrow's JSON extension type."""
    if getattr(kind, "extension_name", None) == "arrow.json":
        return value if value is None else json.loads(value)
    if isinstance(value, dict):
        return {name: _with_json_parsed(x, kind.field(name).type) for name, x in value.items()}
    if isinstance(value, list) and hasattr(kind, "value_type"):
        return [_with_json_parsed(x, kind.value_type) for x in value]
    return value
