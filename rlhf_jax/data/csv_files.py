"""Reads rows from CSV and TSV files as spreadsheets save them. The delimiter is detected from the header."""

import csv
import functools
import itertools
import logging
from collections.abc import Iterator
from pathlib import Path

from rlhf_jax.data import tables, text_files
from rlhf_jax.data.layouts import Columns, Row
from rlhf_jax.errors import UserError

_ONE_COLUMN = "\x1f"  # a delimiter that never occurs: commas in a one-column file are often unquoted
log = logging.getLogger("rlhf_jax")


class _Quoting(UserError):
    """Raised for malformed quotes. A TSV file is then read again without quoting."""


def rows(path: Path, encoding: str, columns: Columns) -> Iterator[tuple[Row, str]]:
    """Yields each row, with its location."""
    csv.field_size_limit(max(csv.field_size_limit(), text_files.MAX_LINE))
    first_lines = itertools.islice(text_files.lines(path, encoding), tables.HEADER_WITHIN)
    cells_by_delimiter = (
        {x: next(csv.reader([line], delimiter=x, skipinitialspace=True)) for x in ",;\t|"}
        for line in first_lines
    )
    header = tables.find_header(cells_by_delimiter, columns.known, str(path))
    if len(header.names) == 1:
        header = header._replace(delimiter=_ONE_COLUMN)
    body = functools.partial(_body, path, encoding, header)
    try:
        types = tables.column_types(header, _without_swallowed_rows(body(), header), columns)
    except _Quoting as error:
        if header.delimiter != "\t":
            raise
        try:  # many programs write TSV without quoting
            types = tables.column_types(header, body(quoted=False), columns)
            body = functools.partial(body, quoted=False)
            log.warning(f"{path} is read without quoting, so its quotes are text. With quoting: {error}")
        except UserError:
            types = tables.column_types(header, body(), columns)
    return tables.rows(header, body(), types)


def _without_swallowed_rows(body: tables.Body, header: tables.Header) -> tables.Body:
    """Yields the rows, but raises `_Quoting` if two stray quotes have merged TSV rows into one cell."""
    for cells, where in body:
        if header.delimiter == "\t" and any("\t" in cell and "\n" in cell for cell in cells):
            raise _Quoting(f"{where}: a quoted cell holds what looks like further rows. Check its quotes.")
        yield cells, where


def _body(path: Path, encoding: str, header: tables.Header, quoted: bool = True) -> tables.Body:
    """Yields the non-blank rows below the header."""
    lines, width = (
        itertools.islice(text_files.lines(path, encoding), header.number - 1, None),
        len(header.names),
    )
    spaced = next(lines).count(f"{header.delimiter} ") == width - 1 > 0  # header is written as "a, b"
    reader = csv.reader(
        lines,
        strict=True,
        delimiter=header.delimiter,
        skipinitialspace=spaced,
        quoting=csv.QUOTE_MINIMAL if quoted else csv.QUOTE_NONE,
    )
    min_cells = max(i for i, name in enumerate(header.names, 1) if name)
    row_width = 0
    while True:
        where = f"{path}, line {header.number + reader.line_num + 1}"
        try:
            cells = next(reader, None)
        except csv.Error as error:
            raise _Quoting(
                f"{where}: not valid CSV ({error}). Check its quotes; double inner ones."
            ) from None
        if cells is None:
            return
        if not "".join(cells).strip():
            continue
        row_width = row_width or max(len(cells), width)  # extra empty cells must be in every row
        if len(cells) < min_cells or "".join(cells[width:]).strip() or max(len(cells), width) != row_width:
            raise UserError(
                f"{where}: {len(cells)} cell(s), but the header has {width}. Put quotes around a cell that "
                f"holds {header.delimiter!r} or a line break, and remove notes below the table."
            )
        yield cells + [""] * (width - len(cells)), where
