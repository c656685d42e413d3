"""Reads rows from tables of text cells: CSV and TSV files, sheets of .xlsx workbooks, and `.txt` files.

The header is the line with the most known column names, and the delimiter is detected from that line. The
cells are read twice: first to infer one type per column, and then to parse them.
"""

import contextlib
import csv
import functools
import itertools
import logging
import re
import zipfile
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from rlhf_jax.data import files
from rlhf_jax.data.conversations import parsed
from rlhf_jax.data.files import Rows
from rlhf_jax.data.layouts import Columns, Row, plain_name
from rlhf_jax.errors import UserError

if TYPE_CHECKING:
    from openpyxl import Workbook
    from openpyxl.cell import Cell
    from openpyxl.worksheet.worksheet import Worksheet

HEADER_WITHIN = 100  # the number of lines at the top of a file that are searched for the header
MAX_WORKBOOK = 2**28  # the maximum unpacked size of an .xlsx file in bytes, since sheets are read into memory
MAX_ROWS, MAX_COLUMNS = 2**20, 2**10
# A character that no file should contain. As the delimiter of a one-column file, it leaves commas alone.
_ONE_COLUMN = "\x1f"
_USE_JSON_LINES = "Save the data as JSON Lines."
_MESSAGES = re.compile(r"""\[\s*\{\s*['"](role|content)['"]\s*:""")
_NESTED = re.compile(r"""(\[\s*)?\{\s*['"]|\[\]$|\{\}$""")
# Matches a decimal number, but not one with leading zeros such as 007, which is kept as text.
_NUMBER = re.compile(r"[-+]?((0|[1-9][0-9]*)(\.[0-9]+)?|\.[0-9]+)([eE][-+]?[0-9]+)?")
_CODE = re.compile(r"\s*[-+]?0[0-9]+\s*")  # a number whose leading zeros matter, such as a postcode
# Matches an ambiguous number such as 1.200, which means 1.2 in English but 1200 in German.
_GROUPED = re.compile(r"[-+]?[1-9][0-9]{0,2}[.,][0-9]{3}")
# Matches non-numeric cells that are common in numeric spreadsheet columns: formatted numbers such as "$5",
# dashes, error codes, and words such as "n/a".
_PLACEHOLDER = re.compile(r"(?i)\W*([0-9][0-9,.'\s]*)?\W*|#\S+[!?]|#?n/?a|nan|null|none|-?inf")
log = logging.getLogger("rlhf_jax")

Body = Iterable[tuple[Sequence[str], str]]  # for each row below the header: its cells and its location
Parser = Callable[[str], object]  # parses a cell as one type; returns None if the cell is not of that type
Sheet = dict[int, dict[int, "Cell"]]  # the filled cells, by row number and column number


# The header, and the type of each column


class Header(NamedTuple):
    names: list[str]
    number: int  # the header's line or row number, counted from 1
    delimiter: str


def _find_header(
    start: Iterable[dict[str, list[str]]], known: Collection[str], name: str, unit: str = "line"
) -> Header:
    """Finds a table's header line among the first lines of a file.

    `start` holds the first lines, each as a dict: candidate delimiter -> the line split by that delimiter.
    """
    candidates, filled, seen = [], [], []
    for number, cells_by_delimiter in enumerate(start, 1):
        seen.append(cells_by_delimiter)
        filled.append(all("".join(cells).strip() for cells in cells_by_delimiter.values()))
        for delimiter, cells in cells_by_delimiter.items():
            names = [plain_name(cell.lstrip("#")) for cell in cells]
            if known_count := len(set(names) & set(known)):
                # On a tie, prefer a line with several cells. A single cell may be a title, like "Summary".
                rank = (known_count, sum(map(bool, names)) > 1, -number)
                candidates.append((rank, Header(names, number, delimiter)))
        if any({"prompt", "text", "messages"} & {*x.names} for _, x in candidates):
            break  # later lines are data, even if they look like a header
    header = max(candidates, key=lambda candidate: candidate[0])[1] if candidates else None
    if not header or _is_within_table(header, [x[header.delimiter] for x in seen], known):
        raise UserError(
            f"{name}: none of the first {HEADER_WITHIN} {unit}s is a header with a known column, such as "
            "`prompt`. Add one, or name your columns in data.columns, as in `prompt=query`."
        )
    if duplicates := [column for column, count in Counter(header.names).items() if column and count > 1]:
        raise UserError(
            f"{name}, {unit} {header.number}: two columns are called `{duplicates[0]}`. Rename one."
        )
    if above := sum(filled[: header.number - 1]):
        log.warning(
            f"{name}: the header is {unit} {header.number}; ignoring {above} {unit}(s) of text above it."
        )
    return header


def _is_within_table(header: Header, lines: list[list[str]], known: Collection[str]) -> bool:
    """Returns True if the candidate header is really a data row, with a cell that matches a column name."""
    above, width = lines[: header.number - 1], len(header.names)
    is_table = len(above) > 1 and width > 1 and all(len(cells) == width and all(cells) for cells in above)
    return is_table and "prompt" not in header.names and len({*header.names} & {*known}) == 1


@dataclass
class ColumnType:
    """Infers a column's type by counting how many of its cells each parser accepts."""

    name: str
    parsers: Sequence[Parser]  # empty for a column that is always text
    filled: int = 0
    texts: int = 0  # the number of cells with real text, as opposed to numbers or placeholders like "n/a"
    codes: int = 0  # the number of cells with leading zeros
    widths: set[int] = field(default_factory=set)  # the lengths of the cells
    accepted: Counter[Parser] = field(default_factory=Counter)
    # For each parser, the first cell that it could not parse, and that cell's location.
    rejected: dict[Parser, tuple[str, str]] = field(default_factory=dict)
    # Maps each number format, such as "whole" or "decimal", to its first cell and that cell's location.
    forms: dict[str, tuple[str, str]] = field(default_factory=dict)

    def add(self, cell: str, where: str) -> None:
        self.filled += 1
        if not self.parsers:
            return
        self.codes += bool(_CODE.fullmatch(cell))
        self.widths.add(len(cell.strip()))
        accepting = [parse for parse in self.parsers if parse(cell) is not None]
        self.accepted.update(accepting)
        self.rejected |= {x: (cell, where) for x in self.parsers if x not in (*accepting, *self.rejected)}
        if accepting:
            self.forms.setdefault(self._form(cell.strip()), (cell, where))
        elif len(cell) >= 40 or not _PLACEHOLDER.fullmatch(cell.strip()):
            self.texts += 1

    def _form(self, cell: str) -> str:
        if not _GROUPED.fullmatch(cell):
            return "whole" if cell.lstrip("+-").isdecimal() else "decimal"
        # In 1.200, the dot may separate thousands. Suspect so if the cell ends in a zero, or if the file may
        # write decimals with a comma.
        is_doubtful = cell.endswith("0") or ("." in cell and _decimal_comma in self.parsers)
        return "doubtful" if is_doubtful else "grouped"

    def parser(self) -> Parser:
        """Returns the column's parser. Raises if most cells are numbers or booleans, but a few are not."""
        holds_codes = self.codes and (len(self.widths) == 1 or 2 * self.codes >= self.filled)
        if not self.parsers or holds_codes:
            return str
        best = max(self.parsers, key=lambda parse: self.accepted[parse])
        if best not in self.rejected:
            if self.forms.keys() - {"grouped"} == {"whole", "doubtful"}:
                cell, where = self.forms["doubtful"]
                raise UserError(
                    f"{where}: `{self.name}` is {cell!r} among whole numbers, so it may mean thousands or a "
                    "decimal. Remove the separator, or add a fourth decimal place."
                )
            return best
        if self.accepted[best] <= self.texts:
            return str
        cell, where = self.rejected[best]
        kind = "true or false" if best is _boolean else "a plain number"
        raise UserError(
            f"{where}: `{self.name}` is {cell!r:.40}, but is {kind} in {self.accepted[best]:,} of "
            f"{self.filled:,} rows. Correct the cell or leave it empty. To read the whole column as text, "
            f"add {self.name!r} to data.text_columns."
        )


def _column_types(header: Header, body: Body, columns: Columns) -> dict[int, ColumnType]:
    """Collects type statistics for each column that has a name or a value, keyed by column position."""
    parsers = [_boolean, _number] + ([_decimal_comma] if header.delimiter == ";" else [])
    names = [name or f"column_{i}" for i, name in enumerate(header.names, 1)]
    texts = columns.texts_among(names)
    types = [ColumnType(name, () if name in texts else parsers) for name in names]
    for cells, where in _without_repeated_headers(header, body):
        for column, cell in zip(types, cells, strict=False):
            if cell.strip():
                column.add(cell, where)
    return {i: column for i, column in enumerate(types) if header.names[i] or column.filled}


def _typed_rows(header: Header, body: Body, types: dict[int, ColumnType]) -> Rows:
    """Parses each cell as the type of its column. An empty cell becomes None."""
    parsers = {i: column.parser() for i, column in types.items()}
    for cells, where in _without_repeated_headers(header, body):
        row: Row = {}
        for i, parse in parsers.items():
            name, cell = types[i].name, cells[i]
            row[name] = parse(cell) if cell.strip() else None
            if _MESSAGES.match(cell) or (name in ("messages", "conversations") and _NESTED.match(cell)):
                what = f"{where}: `{name}` starts like a list or an object. It"
                row[name] = parsed(cell, what, _USE_JSON_LINES)
        for name in ("tools", "chat_template_kwargs"):
            text = row.get(name)
            if isinstance(text, str) and _NESTED.match(text) and list in map(type, row.values()):
                row[name] = parsed(text, f"{where}: `{name}`", _USE_JSON_LINES)
        yield row, where


def _without_repeated_headers(header: Header, body: Body) -> Body:
    """Skips rows that repeat the header, as happens when several tables were concatenated."""
    for cells, where in body:
        if any(plain_name(cell) != name for cell, name in zip(cells, header.names, strict=False)):
            yield cells, where


def _boolean(cell: str) -> bool | None:
    return {"true": True, "false": False}.get(cell.strip().lower())


def _number(cell: str) -> float | None:
    if len(cell) > 400 or not _NUMBER.fullmatch(cell := cell.strip()):
        return None
    return int(cell) if cell.lstrip("+-").isdecimal() else float(cell)


def _decimal_comma(cell: str) -> float | None:
    return None if "." in cell else _number(cell.replace(",", "."))


# CSV, TSV and plain text


class _QuotingError(UserError):
    """Raised for malformed quotes. A TSV file is then read again without quoting."""


def csv_rows(path: Path, encoding: str, columns: Columns) -> Rows:
    """Yields the rows of a CSV or TSV file, detecting its header, delimiter and column types."""
    csv.field_size_limit(max(csv.field_size_limit(), files.MAX_LINE))
    first_lines = itertools.islice(files.lines(path, encoding), HEADER_WITHIN)
    header = _find_header(map(_split_by_each_delimiter, first_lines), columns.known, str(path))
    if len(header.names) == 1:
        header = header._replace(delimiter=_ONE_COLUMN)
    body = functools.partial(_csv_body, path, encoding, header)
    try:
        types = _column_types(header, _without_swallowed_rows(body(), header), columns)
    except _QuotingError as error:
        if header.delimiter != "\t":
            raise
        try:  # retry with quotes as ordinary characters, since many programs write TSV without quoting
            types = _column_types(header, body(quoted=False), columns)
            body = functools.partial(body, quoted=False)
            log.warning(f"{path} is read without quoting, so its quotes are text. With quoting: {error}")
        except UserError:
            types = _column_types(header, body(), columns)
    return _typed_rows(header, body(), types)


def _split_by_each_delimiter(line: str) -> dict[str, list[str]]:
    return {x: next(csv.reader([line], delimiter=x, skipinitialspace=True)) for x in ",;\t|"}


def _without_swallowed_rows(body: Body, header: Header) -> Body:
    """Yields the rows, but raises `_QuotingError` if stray quotes merged several TSV rows into one cell."""
    for cells, where in body:
        if header.delimiter == "\t" and any("\t" in cell and "\n" in cell for cell in cells):
            raise _QuotingError(
                f"{where}: a quoted cell holds what looks like further rows. Check its quotes."
            )
        yield cells, where


def _csv_body(path: Path, encoding: str, header: Header, quoted: bool = True) -> Body:
    """Yields the non-blank rows below the header."""
    lines = itertools.islice(files.lines(path, encoding), header.number - 1, None)
    width = len(header.names)
    # True if the header has a space after each delimiter, as in "a, b".
    spaced = next(lines).count(f"{header.delimiter} ") == width - 1 > 0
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
            raise _QuotingError(
                f"{where}: not valid CSV ({error}). Check its quotes; double inner ones."
            ) from None
        if cells is None:
            return
        if not "".join(cells).strip():
            continue
        # Trailing delimiters may give rows more cells than the header, but every row must have equally many.
        row_width = row_width or max(len(cells), width)
        if len(cells) < min_cells or "".join(cells[width:]).strip() or max(len(cells), width) != row_width:
            raise UserError(
                f"{where}: {len(cells)} cell(s), but the header has {width}. Put quotes around a cell that "
                f"holds {header.delimiter!r} or a line break, and remove notes below the table."
            )
        yield cells + [""] * (width - len(cells)), where


def txt_rows(path: Path, encoding: str, columns: Columns) -> Rows:
    """Reads a `.txt` file as one text per line, unless the file looks like JSON or a CSV or TSV table."""
    start = [line for _, line in itertools.islice(files.filled_lines(path, encoding), 20)]
    if start and re.match(r'[\[\s]*\{\s*"', start[0]):
        return files.json_rows(path, encoding)
    if start and _is_table([line[:10_000] for line in start], columns):
        log.warning(f"{path} is read as a table, as its first line looks like a header: {start[0][:60]!r}.")
        return csv_rows(path, encoding, columns)
    return (({"text": line}, f"{path}, line {i}") for i, line in files.filled_lines(path, encoding))


def _is_table(start: list[str], columns: Columns) -> bool:
    """Returns True if the lines in `start` begin with a table header that has several columns."""
    cells = re.split("[\t,;]", start[0])
    known = {plain_name(x.strip('" ')) for x in cells} & columns.known
    if len(cells) < 2 or not known or max(len(x.split()) for x in cells) > 3:
        return False
    if len(known) > 1 or not (prose := re.search("[,;] ", start[0])):
        return True
    # Prose like "Question, please" can resemble a header. Require most later lines to match its cell count.
    fits = [len(x) == len(cells) for x in csv.reader(start, delimiter=prose[0][0], skipinitialspace=True)][1:]
    has_prompts = bool(known & {"prompt", "text", "messages", "question", *columns.renames})
    return has_prompts and 2 * sum(fits) > len(fits)


# Workbooks


def sheet_titles(path: Path) -> list[str]:
    """Returns the titles of the workbook's sheets that are not empty."""
    with _workbook(path) as book:
        return [sheet.title for sheet in book.worksheets if next(_filled_rows(sheet, path), None)]


def sheet_rows(path: Path, title: str, columns: Columns) -> Rows:
    """Reads one sheet. Its cells are converted to text, and then parsed like those of a CSV file."""
    name, cells = f"{path}:{title}", _sheet_cells(path, title)
    used_columns = sorted(set().union(*cells.values()))
    grid = {}
    for number, row in cells.items():
        grid[number] = [_cell_text(row[i]) if i in row else "" for i in used_columns]
    first_rows = ({"": grid.get(number, [])} for number in range(1, HEADER_WITHIN + 1))
    header = _find_header(first_rows, columns.known, name, "row")
    text_columns = columns.texts_among(header.names)
    for i, column in zip(used_columns, header.names, strict=True):
        for number, row in cells.items():
            if column in text_columns and number > header.number and i in row and not _is_as_shown(row[i]):
                raise UserError(
                    f"{name}, row {number}: `{column}` is stored as {_cell_text(row[i])}, which is a date, "
                    "an error or a formatted number. Format the column as Text, and enter the cell again."
                )
    body = [(x, f"{name}, row {i}") for i, x in grid.items() if i > header.number and "".join(x).strip()]
    return _typed_rows(header, body, _column_types(header, body, columns))


@contextlib.contextmanager
def _workbook(path: Path, data_only: bool = False) -> Iterator["Workbook"]:
    import openpyxl

    try:
        with path.open("rb") as file:
            size = sum(part.file_size for part in zipfile.ZipFile(file).infolist())
            files.check_expansion(path, path.stat().st_size, size)
            if size > MAX_WORKBOOK:
                raise UserError(f"{path} unpacks beyond the limit of {MAX_WORKBOOK:,} bytes. Save it as CSV.")
            yield openpyxl.load_workbook(file, read_only=True, data_only=data_only)
    except UserError:
        raise
    except Exception as error:  # openpyxl raises many exception types, for the archive, XML and values
        raise UserError(f"{path} cannot be read as an .xlsx workbook: {error}") from None


def _sheet_cells(path: Path, title: str) -> Sheet:
    """Returns a sheet's filled cells, with each formula replaced by its stored result."""
    with _workbook(path) as book:
        cells = dict(_filled_rows(book[title], path))
    if formulas := [x for row in cells.values() for x in row.values() if x.data_type == "f"]:
        with _workbook(path, data_only=True) as book:
            cells = dict(_filled_rows(book[title], path))
        if lost := next((x for x in formulas if x.column not in cells.get(x.row, ())), None):
            raise UserError(
                f"{path}:{title}, cell {lost.coordinate} starts with `=`, but no result is stored. "
                "Open and save the workbook in a spreadsheet program, or store the cell as text."
            )
    return cells


def _filled_rows(sheet: "Worksheet", path: Path) -> Iterator[tuple[int, dict[int, "Cell"]]]:
    sheet.reset_dimensions()  # ignore the sheet size stated in the file; a wrong one would cut or pad rows
    for number, row in enumerate(sheet.iter_rows(), 1):
        if number > MAX_ROWS or len(row) > MAX_COLUMNS:
            raise UserError(
                f"{path}:{sheet.title}, row {number}: beyond the limit of {MAX_ROWS:,} rows and "
                f"{MAX_COLUMNS:,} columns. Copy the table to a new sheet."
            )
        # Also keep a formula whose result is "", which openpyxl reads as the value None with the type `str`.
        if filled := {x.column: x for x in row if x.value is not None or x.data_type == "str"}:
            yield number, filled


def _cell_text(cell: "Cell") -> str:
    from openpyxl.utils.escape import unescape

    if isinstance(value := cell.value, float):
        return f"{value:.15g}"  # round to Excel's 15 digits, so that 0.1 + 0.2 reads as 0.3
    if isinstance(value, bool):
        return str(value).upper()
    return "" if value is None else unescape(str(value)).replace("\r\n", "\n")


def _is_as_shown(cell: "Cell") -> bool:
    """Returns True if the cell's stored value reads the same as the text that the user typed.

    The two differ if Excel converted an entry such as `1/2`, `50%` or `$5.00` to a date or a number.
    """
    if cell.data_type != "n":
        return cell.data_type not in ("d", "e")
    is_integer = cell.number_format == "0" and cell.value % 1 == 0
    plain = is_integer or cell.number_format.lower() in ("general", "@")
    return plain and "e" not in _cell_text(cell) and abs(cell.value) < 1e15
