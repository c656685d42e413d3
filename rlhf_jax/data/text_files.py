"""Reads the lines of a text file, with any line ending, compressed or not.

A byte-order mark determines the encoding. A file without one has the encoding that the caller gives.
"""

import bz2
import codecs
import contextlib
import functools
import gzip
import io
import lzma
import re
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from rlhf_jax.errors import UserError

MAX_LINE = 2**24  # characters
# A file may expand to `MAX_EXPANSION` times its compressed size, or to `SMALL_EXPANSION` bytes if larger.
MAX_EXPANSION, SMALL_EXPANSION = 200, 2**26
SURROGATE = re.compile("[\ud800-\udfff]")
NOT_UNICODE = "the text is not valid Unicode. Save the file as UTF-8."
_BYTE_ORDER_MARKS = {
    codecs.BOM_UTF8: "utf-8",
    codecs.BOM_UTF32_LE: "utf-32",  # it starts with the mark of UTF-16, so it must come first
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}


def _zstd(file: io.BufferedReader) -> io.BufferedReader:
    import pyarrow

    return io.BufferedReader(pyarrow.CompressedInputStream(file, "zstd"))


_DECOMPRESSORS: dict[bytes, Callable[[Any], Any]] = {  # by the file's first bytes
    b"\x1f\x8b": gzip.open,
    b"BZh[1-9](1AY&SY|\x17rE8P)": bz2.open,
    b"\xfd7zXZ": lzma.open,
    b"\\(\xb5/\xfd|P\\*M\x18": _zstd,
}


def check_encoding(encoding: str) -> None:
    try:
        "".encode(encoding)
    except (LookupError, ValueError):
        raise UserError(
            f"data.encoding is {encoding!r}, which is not a text encoding that Python knows. Examples are "
            "utf-8, cp1252, cp1251, gbk and shift_jis."
        ) from None


def lines(path: Path, encoding: str, limit: int = MAX_LINE) -> Iterator[str]:
    """Yields every line, with its ending normalised to a line feed."""
    with _opened(path) as (_, raw):
        text = _decoded(raw, encoding)
        for number, line in enumerate(iter(functools.partial(text.readline, limit + 1), ""), 1):
            if len(line) > limit:
                raise UserError(f"{path}, line {number}: longer than the limit of {limit:,} characters.")
            # UTF-16 can pass as valid UTF-8, but then it has a zero byte beside its first line break.
            has_zero = (number == 1 and "\0" in line) or (number == 2 and line.startswith("\0"))
            if has_zero or (not line.isascii() and SURROGATE.search(line)):
                raise UserError(
                    f"{path}, line {number}: the text is not valid {text.encoding}. Save the file as UTF-8, "
                    "or set data.encoding to the encoding that it has, such as cp1252 (Excel's in Western "
                    "languages), cp1251, gbk, shift_jis or utf-16-le. A byte-order mark overrides that field."
                )
            yield line.lstrip("\ufeff")  # concatenated files each have a byte-order mark


def filled_lines(path: Path, encoding: str) -> Iterator[tuple[int, str]]:
    """Yields the lines that are not blank, stripped, with their numbers."""
    return ((i, text) for i, line in enumerate(lines(path, encoding), 1) if (text := line.strip()))


def is_longer(path: Path, encoding: str, characters: int) -> bool:
    """Returns True if the file has more than `characters` characters, without keeping it in memory."""
    with _opened(path) as (_, raw):
        text = _decoded(raw, encoding)
        while characters >= 0 and (part := text.read(2**18)):
            characters -= len(part)
    return characters < 0


def check_archive(path: Path) -> None:
    """Refuses a compressed file that is damaged or expands too much, before any line is parsed."""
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
    start = raw.peek(4)
    encoding = next((name for mark, name in _BYTE_ORDER_MARKS.items() if start.startswith(mark)), encoding)
    # Undecodable bytes pass as surrogates, so that they can be reported with their line.
    return io.TextIOWrapper(raw, encoding, "surrogateescape")
