"""Reads rows from a grid of text cells, as in a CSV file or a spreadsheet.

The header is the row with the most known column names. The cells are read twice, because all the cells of a
column must have one type.
"""

import ast
import json
import logging
import re
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from rlhf_jax.data.json_files import TOO_DEEP
from rlhf_jax.data.layouts import Columns, Row, plain_name
from rlhf_jax.errors import UserError

HEADER_WITHIN = 100  # lines
_MESSAGES = re.compile(r"""\[\s*\{\s*['"](role|content)['"]\s*:""")
_NESTED = re.compile(r"""(\[\s*)?\{\s*['"]|\[\]$|\{\}$""")
_NUMBER = re.compile(r"[-+]?((0|[1-9][0-9]*)(\.[0-9]+)?|\.[0-9]+)([eE][-+]?[0-9]+)?")  # 007 stays text
_CODE = re.compile(r"\s*[-+]?0[0-9]+\s*")  # such as a postcode, whose leading zeros matter
_GROUPED = re.compile(r"[-+]?[1-9][0-9]{0,2}[.,][0-9]{3}")  # 1.200 is a decimal, or 1200 in German
# What spreadsheets leave in a column of numbers: formatted numbers, dashes, errors and words for "no value".
_PLACEHOLDER = re.compile(r"(?i)\W*([0-9][0-9,.'\s]*)?\W*|#\S+[!?]|#?n/?a|nan|null|none|-?inf")
log = logging.getLogger("rlhf_jax")

Body = Iterable[tuple[Sequence[str], str]]  # the cells of each row below the header, and its location
Parser = Callable[[str], object]  # returns None for a cell of another type


class Header(NamedTuple):
    names: list[str]
    number: int  # the header's line or row number, counted from 1
    delimiter: str


@dataclass
class ColumnType:
    """Counts the cells of a column that each parser accepts, and keeps the first one that it rejects."""

    name: str
    parsers: Sequence[Parser]  # empty for a column that is always text
    filled: int = 0
    texts: int = 0  # cells that are neither parsed nor placeholders
    codes: int = 0  # numbers with leading zeros
    widths: set[int] = field(default_factory=set)  # the lengths of the cells
    accepted: Counter[Parser] = field(default_factory=Counter)
    rejected: dict[Parser, tuple[str, str]] = field(default_factory=dict)  # a cell and its location
    forms: dict[str, tuple[str, str]] = field(default_factory=dict)  # number format -> first (cell, location)

    def add(self, cell: str, where: str) -> None:
        self.filled += 1
        if not self.parsers:
            return
        self.codes += bool(_CODE.fullmatch(cell))
        self.widths.add(len(cell.strip()))
        accepting = [parse for parse in self.parsers if parse(cell) is not None]
        self.accepted.update(accepting)
        self.rejected |= {x: (cell, where) for x in self.parsers if x not in (*accepting, *self.rejected)}
        self.texts += not (accepting or (len(cell) < 40 and _PLACEHOLDER.fullmatch(cell.strip())))
        if accepting:
            self.forms.setdefault(self._form(cell.strip()), (cell, where))

    def _form(self, cell: str) -> str:
        if not _GROUPED.fullmatch(cell):
            return "whole" if cell.lstrip("+-").isdecimal() else "decimal"
        # This may be a thousands separator: among integers, a decimal would have no trailing zero, and in a
        # semicolon-delimited file it would use a comma.
        is_doubtful = cell.endswith("0") or ("." in cell and _decimal_comma in self.parsers)
        return "doubtful" if is_doubtful else "grouped"

    def parser(self) -> Parser:
        """Returns the column's parser. Raises if a few odd cells would turn numbers or booleans into text."""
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
        (cell, where), kind = self.rejected[best], "true or false" if best is _boolean else "a plain number"
        raise UserError(
            f"{where}: `{self.name}` is {cell!r:.40}, but is {kind} in {self.accepted[best]:,} of "
            f"{self.filled:,} rows. Correct the cell or leave it empty. To read the whole column as text, "
            f"add {self.name!r} to data.text_columns."
        )


def find_header(
    start: Iterable[dict[str, list[str]]], known: Collection[str], name: str, unit: str = "line"
) -> Header:
    """Finds the header. For each of the first lines, `start` maps every candidate delimiter to the cells."""
    candidates, filled, seen = [], [], []
    for number, cells_by_delimiter in enumerate(start, 1):
        seen.append(cells_by_delimiter)
        filled.append(all("".join(cells).strip() for cells in cells_by_delimiter.values()))
        for delimiter, cells in cells_by_delimiter.items():
            names = [plain_name(cell.lstrip("#")) for cell in cells]
            if known_count := len(set(names) & set(known)):
                # A title such as "Summary" has one cell, so prefer a line with more.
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
    """Returns True if the header is really a data row, in which one cell is a known name like "question"."""
    above, width = lines[: header.number - 1], len(header.names)
    is_table = len(above) > 1 and width > 1 and all(len(cells) == width and all(cells) for cells in above)
    return is_table and "prompt" not in header.names and len({*header.names} & {*known}) == 1


def column_types(header: Header, body: Body, columns: Columns) -> dict[int, ColumnType]:
    """Collects type statistics for each column that has a name or a value, keyed by column position."""
    parsers = [_boolean, _number] + ([_decimal_comma] if header.delimiter == ";" else [])
    names = [name or f"column_{i}" for i, name in enumerate(header.names, 1)]
    texts = columns.texts_among(names)
    types = [ColumnType(name, () if name in texts else parsers) for name in names]
    for cells, where in _data(header, body):
        for column, cell in zip(types, cells, strict=False):
            if cell.strip():
                column.add(cell, where)
    return {i: column for i, column in enumerate(types) if header.names[i] or column.filled}


def rows(header: Header, body: Body, types: dict[int, ColumnType]) -> Iterator[tuple[Row, str]]:
    """Yields each row, with its location."""
    parsers = {i: column.parser() for i, column in types.items()}
    for cells, where in _data(header, body):
        row: Row = {}
        for i, parse in parsers.items():
            name, cell = types[i].name, cells[i]
            row[name] = parse(cell) if cell.strip() else None
            if _MESSAGES.match(cell) or (name in ("messages", "conversations") and _NESTED.match(cell)):
                row[name] = _nested(cell, f"{where}: `{name}`")
        for name in ("tools", "chat_template_kwargs"):  # parsed only in a row that has a chat
            text = row.get(name)
            if isinstance(text, str) and _NESTED.match(text) and list in map(type, row.values()):
                row[name] = _nested(text, f"{where}: `{name}`")
        yield row, where


def _data(header: Header, body: Body) -> Body:
    """Yields the body's rows, skipping the repeated headers of concatenated tables."""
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


def _nested(cell: str, where: str) -> Any:
    """Parses a chat or its tools, as JSON or as the Python literal that pandas writes."""
    for parse in (json.loads, ast.literal_eval):
        try:
            return parse(cell)
        except RecursionError:
            raise UserError(f"{where}: {TOO_DEEP}") from None
        except (ValueError, SyntaxError, TypeError, MemoryError):
            continue
    raise UserError(f"{where} starts like a list or an object but is not valid JSON. Save it as JSON Lines.")
