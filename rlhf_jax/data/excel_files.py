"""Reads rows from a sheet of an .xlsx workbook. Cells are converted to text, then parsed like CSV cells."""

import contextlib
import logging
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any, BinaryIO

from rlhf_jax.data import shards, tables, text_files
from rlhf_jax.data.layouts import Columns, Row
from rlhf_jax.errors import UserError

if TYPE_CHECKING:
    from openpyxl import Workbook

MAX_WORKBOOK = 2**28  # bytes, unpacked; a sheet is read into memory
MAX_ROWS, MAX_COLUMNS = 2**20, 2**10
log = logging.getLogger("rlhf_jax")

Sheet = dict[int, dict[int, Any]]  # the filled cells, by row number and column number


def rows(path: Path, columns: Columns, sheet: str | None, split: str) -> Iterator[tuple[Row, str]]:
    """Yields the rows of `sheet`, which defaults to the only sheet or the one named after the split."""
    sheet, cells = _load(path, sheet, split)
    if not cells:
        return iter(())
    name, used_columns = f"{path}:{sheet}", sorted({i for row in cells.values() for i in row})
    grid = {
        number: [_text(row[i]) if i in row else "" for i in used_columns] for number, row in cells.items()
    }
    first_rows = ({"": grid.get(number, [])} for number in range(1, tables.HEADER_WITHIN + 1))
    header = tables.find_header(first_rows, columns.known, name, "row")
    text_columns = columns.texts_among(header.names)
    for i, column in zip(used_columns, header.names, strict=True):
        for number, row in cells.items():
            if column in text_columns and number > header.number and i in row and not _is_as_shown(row[i]):
                raise UserError(
                    f"{name}, row {number}: `{column}` is stored as {_text(row[i])}, which is a date, an "
                    "error or a formatted number. Format the column as Text, and enter the cell again."
                )
    body = [(x, f"{name}, row {i}") for i, x in grid.items() if i > header.number and "".join(x).strip()]
    return tables.rows(header, body, tables.column_types(header, body, columns))


def sheet_title(path: Path, sheet: str | None, split: str) -> str:
    """Returns the title of the sheet that `rows` reads."""
    with _opened(path) as (_, book):
        return _choose(_filled_sheets(book, path), path, sheet, split)


def _choose(titles: list[str], path: Path, sheet: str | None, split: str) -> str:
    if sheet:
        chosen = [title for title in titles if title.lower() == sheet.lower()]
    elif len(titles) > 1:  # `train (2)` beside `train` is ambiguous, since one of them would go unread
        chosen = [title for title in titles if shards.split_of(title) == split]
        chosen = chosen if split in map(str.lower, chosen) else []
    else:
        chosen = [title for title in titles if split == "train" or shards.split_of(title) != "train"]
    if titles and len(chosen) != 1:
        problem = f"no sheet {sheet!r}" if sheet else f"no single sheet for the split {split!r}"
        raise UserError(
            f"{path} has the sheets {titles}, and {problem}. Choose one, as in `{path}:{titles[0]}`."
        )
    return "".join(chosen)


def _filled_sheets(book: "Workbook", path: Path) -> list[str]:
    return [sheet.title for sheet in book.worksheets if next(_filled_rows(sheet, path), None)]


@contextlib.contextmanager
def _opened(path: Path) -> Iterator[tuple[BinaryIO, "Workbook"]]:
    import openpyxl

    try:
        with path.open("rb") as file:
            size = sum(part.file_size for part in zipfile.ZipFile(file).infolist())
            text_files.check_expansion(path, path.stat().st_size, size)
            if size > MAX_WORKBOOK:
                raise UserError(f"{path} unpacks beyond the limit of {MAX_WORKBOOK:,} bytes. Save it as CSV.")
            yield file, openpyxl.load_workbook(file, read_only=True)
    except UserError:
        raise
    except Exception as error:  # openpyxl raises many exception types, for the archive, XML and values
        raise UserError(f"{path} cannot be read as an .xlsx workbook: {error}") from None


def _load(path: Path, sheet: str | None, split: str) -> tuple[str, Sheet]:
    import openpyxl

    with _opened(path) as (file, book):
        titles = _filled_sheets(book, path)
        title = _choose(titles, path, sheet, split)
        if titles[1:] and not sheet:
            log.warning(f"{path}: of the sheets {titles}, only {title!r} is read.")
        if not titles:
            return "", {}
        cells = dict(_filled_rows(book[title], path))
        if formulas := [x for row in cells.values() for x in row.values() if x.data_type == "f"]:
            results = openpyxl.load_workbook(file, read_only=True, data_only=True)[title]
            cells = dict(_filled_rows(results, path))
            if lost := next((x for x in formulas if x.column not in cells.get(x.row, ())), None):
                raise UserError(
                    f"{path}:{title}, cell {lost.coordinate} starts with `=`, but no result is stored. "
                    "Open and save the workbook in a spreadsheet program, or store the cell as text."
                )
        return title, cells


def _filled_rows(sheet: Any, path: Path) -> Iterator[tuple[int, dict[int, Any]]]:
    sheet.reset_dimensions()  # the stated size may be wrong, and would cut or pad every row
    for number, row in enumerate(sheet.iter_rows(), 1):
        if number > MAX_ROWS or len(row) > MAX_COLUMNS:
            raise UserError(
                f"{path}:{sheet.title}, row {number}: beyond the limit of {MAX_ROWS:,} rows and "
                f"{MAX_COLUMNS:,} columns. Copy the table to a new sheet."
            )
        # A formula whose result is an empty string has the value None and the data type `str`.
        if filled := {x.column: x for x in row if x.value is not None or x.data_type == "str"}:
            yield number, filled


def _text(cell: Any) -> str:
    from openpyxl.utils.escape import unescape

    if isinstance(value := cell.value, float):
        return f"{value:.15g}"  # Excel's precision: it shows 0.1 + 0.2 as 0.3
    if isinstance(value, bool):
        return str(value).upper()
    return "" if value is None else unescape(str(value)).replace("\r\n", "\n")


def _is_as_shown(cell: Any) -> bool:
    """Returns False if the typed text is lost, as when `1/2`, `50%` or `$5.00` becomes a date or number."""
    if cell.data_type != "n":
        return cell.data_type not in ("d", "e")
    plain = cell.number_format.lower() in ("general", "@") or (
        cell.number_format == "0" and cell.value % 1 == 0
    )
    return plain and "e" not in _text(cell) and abs(cell.value) < 1e15
