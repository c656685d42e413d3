"""Caches large tokenised data sets on disk and memory-maps them. Small ones are kept in a list.

A cache file holds the pickled examples, a footer with their offsets and the summary, the footer's position,
and a checksum. The file name hashes the data, the tokenizer, the settings and this code, so a change to any
of them is a cache miss.
"""

import array
import dataclasses
import hashlib
import mmap
import os
import pickle
import tempfile
import zlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from rlhf_jax.data.encoding import Encoder, Example
from rlhf_jax.data.examples import Examples, scan
from rlhf_jax.data.layouts import Columns
from rlhf_jax.data.read import Source
from rlhf_jax.errors import UserError

_INTACT = 0x2144DF1C  # the CRC-32 of any bytes that are followed by their own CRC-32


def folder() -> Path:
    """Returns the library's cache folder. Everything in it can be regenerated."""
    return Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser() / "rlhf_jax"


def load(source: Source, columns: Columns, encoder: Encoder) -> Examples:
    if source.key is None:
        items: list[Example] = []
        return Examples.of(items, scan(source, columns, encoder, items.append), encoder.context)
    path = folder() / "data" / _name(source, columns, encoder)
    try:
        if not path.exists() or _checksum(path) != _INTACT:
            _write(path, source, columns, encoder)
        mapped = Mapped(path)
    except (OSError, ValueError, EOFError, pickle.UnpicklingError) as error:
        if isinstance(error, UserError):
            raise
        raise UserError(
            f"{source.name} cannot be cached in {path} ({error}). Delete that file, free disk space, or set "
            "XDG_CACHE_HOME to another folder."
        ) from None
    return Examples.of(mapped, mapped.summary, encoder.context)


class Mapped(Sequence):
    def __init__(self, path: Path) -> None:
        with path.open("rb") as file:
            self._bytes = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        self._offsets, self.summary = pickle.loads(self._bytes[int.from_bytes(self._bytes[-12:-4]) : -12])

    def __len__(self) -> int:
        return len(self._offsets) - 1

    def __getitem__(self, i: Any) -> Any:
        return pickle.loads(self._bytes[self._offsets[i] : self._offsets[i + 1]])


def _write(path: Path, source: Source, columns: Columns, encoder: Encoder) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=path.parent) as scratch:
        draft, offsets = Path(scratch) / "draft", array.array("q", [0])
        with draft.open("wb") as file:

            def append(example: Example) -> None:
                offsets.append(offsets[-1] + file.write(pickle.dumps(example)))

            summary = scan(source, columns, encoder, append)
            pickle.dump((offsets, summary), file)
            file.write(offsets[-1].to_bytes(8))
            file.flush()
            file.write(_checksum(draft).to_bytes(4, "little"))
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)


def _checksum(path: Path) -> int:
    checksum = 0
    with path.open("rb") as file:
        while part := file.read(2**20):
            checksum = zlib.crc32(part, checksum)
    return checksum


def _name(source: Source, columns: Columns, encoder: Encoder) -> str:
    model, package = encoder.model, Path(__file__).parents[1]
    backend = getattr(model.tokenizer, "backend_tokenizer", None)
    names = [f.name for f in dataclasses.fields(encoder) if f.name not in ("model", "prepare")]
    settings = [getattr(encoder, name) for name in names]
    code = [
        sorted(package.glob(f"{part}/**/*.py")) for part in ("data", "tasks", "hf", "algorithms", "episodes")
    ]
    parts = [
        *(source.key, columns.renames, settings, encoder.prepare.__module__, encoder.prepare.__qualname__),
        backend.to_str() if backend else sorted(model.tokenizer.get_vocab().items()),
        *(model.tokenizer.chat_template, model.tokenizer.special_tokens_map, model.stop_tokens),
        *(model.prompt_affixes, encoder.opening, model.arch.vocab_size, model.arch.encoder is None),
        [path.read_bytes() for paths in code for path in paths],
    ]
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:32]
