"""Reads rows from Parquet and Arrow, and removes the nulls that Arrow's common schema added to chats."""

import json
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from rlhf_jax.data import json_files, text_files
from rlhf_jax.data.layouts import Row
from rlhf_jax.errors import UserError

BATCH = 256  # rows
_CHAT_KEYS = ({"role"}, {"from", "value"}, {"function"}, {"name", "parameters"})  # of a message or a tool


def rows(path: Path, kind: str) -> Iterator[tuple[Row, str]]:
    """Yields each row of a `Parquet` or `Arrow` file, with its location."""
    import pyarrow
    from pyarrow import ipc, parquet

    try:
        with path.open("rb") as file:
            if kind == "Parquet":
                table = parquet.ParquetFile(file)
                size = sum(table.metadata.row_group(i).total_byte_size for i in range(table.num_row_groups))
                text_files.check_expansion(path, path.stat().st_size, size)
                batches = table.iter_batches(BATCH)
            elif file.peek().startswith(b"ARROW1"):
                table = ipc.open_file(file)
                batches = map(table.get_batch, range(table.num_record_batches))
            else:
                batches = ipc.open_stream(file)
            yield from table_rows(batches, f"{path}, row ", 1)
    except (pyarrow.ArrowException, OSError, OverflowError, UnicodeError) as error:
        raise UserError(f"{path} cannot be read as {kind}: {error}") from None


def table_rows(tables: Iterable[Any], before: str, number: int, after: str = "") -> Iterator[tuple[Row, str]]:
    """Yields the rows of Arrow tables or record batches, with locations that count up from `number`."""
    for table in tables:
        json_fields = [field for field in table.schema if "arrow.json" in str(field.type)]
        for start in range(0, len(table), BATCH):
            for row in table.slice(start, BATCH).to_pylist():
                where = f"{before}{number}{after}"
                try:
                    row = {name: without_padding(name, value) for name, value in row.items()}
                    row |= {x.name: _with_json_parsed(row[x.name], x.type) for x in json_fields}
                except (RecursionError, ValueError) as error:
                    raise json_files.invalid(where, error) from None
                yield row, where
                number += 1


def without_padding(name: str, value: Any) -> Any:
    """Removes the null fields that Arrow adds to messages, tools and template arguments.

    Arrow gives each object the fields of all the others, as nulls, and a chat template would render them.
    Other columns keep their nulls, so that a reward function finds every field.
    """
    if isinstance(value, dict) and (
        value.keys() >= {"messages"} or any(x <= value.keys() for x in _CHAT_KEYS)
    ):
        return _without_nulls(value)  # one message, or the `input` of OpenAI's pairs
    first = value[0] if isinstance(value, list) and value else None
    is_chat = isinstance(first, dict) and any(keys <= first.keys() for keys in _CHAT_KEYS)
    if not is_chat:
        return _without_nulls(value) if name in ("tools", "chat_template_kwargs") else value
    # A message that only calls tools has null content in any format.
    return [
        x and {k: _without_nulls(v) for k, v in x.items() if v is not None or k == "content"} for x in value
    ]


def _without_nulls(value: Any) -> Any:
    value = value.tolist() if hasattr(value, "tolist") else value  # pandas holds Arrow's lists as arrays
    if isinstance(value, dict):
        return {name: _without_nulls(x) for name, x in value.items() if x is not None}
    return [_without_nulls(x) for x in value] if isinstance(value, list) else value


def _with_json_parsed(value: Any, kind: Any) -> Any:
    if getattr(kind, "extension_name", None) == "arrow.json":
        return value if value is None else json.loads(value)
    if isinstance(value, dict):
        return {name: _with_json_parsed(x, kind.field(name).type) for name, x in value.items()}
    if isinstance(value, list) and hasattr(kind, "value_type"):
        return [_with_json_parsed(x, kind.value_type) for x in value]
    return value
