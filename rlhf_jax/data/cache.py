"""Keeps the tokenised examples of a large data set in a file, which later runs map into memory."""

import array
import contextlib
import dataclasses
import hashlib
import inspect
import mmap
import os
import pickle
import tempfile
import zlib
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from rlhf_jax.data.encoding import Encoder, Example
from rlhf_jax.data.images import file_stamps
from rlhf_jax.data.layouts import Columns
from rlhf_jax.data.scanning import Keep, Summary
from rlhf_jax.data.sources import Source
from rlhf_jax.errors import UserError
from rlhf_jax.hf.export import processor_files

# The CRC-32 of an undamaged cache file. Any data followed by its own CRC-32 has this same checksum.
_INTACT = 0x2144DF1C


def cache_folder() -> Path:
    """Returns the library's cache folder. Everything in it can be regenerated."""
    return Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser() / "rlhf_jax"


class CachedExamples(Sequence[Example]):
    """Tokenised examples that are read from a memory-mapped cache file.

    The file holds, in order: the pickled examples, a footer with their offsets and the `Summary`, the
    footer's position (8 bytes), and a checksum (4 bytes).
    """

    def __init__(self, path: Path) -> None:
        with path.open("rb") as file:
            self._bytes = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        self._offsets, self.summary = pickle.loads(self._bytes[int.from_bytes(self._bytes[-12:-4]) : -12])

    def __len__(self) -> int:
        return len(self._offsets) - 1

    def __getitem__(self, i: Any) -> Any:
        return pickle.loads(self._bytes[self._offsets[i] : self._offsets[i + 1]])


def cached(
    source: Source, columns: Columns, encoder: Encoder, tokenise: Callable[[Keep], Summary]
) -> CachedExamples:
    """Opens a data set's cache file. If that is missing, damaged or stale, `tokenise` first fills it."""
    path = cache_folder() / "data" / _file_name(source, columns, encoder)
    try:
        if path.exists() and _checksum(path) == _INTACT:
            examples = CachedExamples(path)
            if file_stamps(examples.summary.image_files) == examples.summary.image_files:
                return examples
        _write(path, tokenise)
        return CachedExamples(path)
    except UserError:
        raise
    except (OSError, ValueError, EOFError, pickle.UnpicklingError) as error:
        raise UserError(
            f"{source.name} cannot be cached in {path} ({error}). Delete that file, free disk space, or set "
            "XDG_CACHE_HOME to another folder."
        ) from None


def _write(path: Path, tokenise: Callable[[Keep], Summary]) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=path.parent) as scratch:
        draft, offsets = Path(scratch) / "draft", array.array("q", [0])
        with draft.open("wb") as file:

            def append(example: Example) -> None:
                offsets.append(offsets[-1] + file.write(pickle.dumps(example)))

            summary = tokenise(append)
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


def _file_name(source: Source, columns: Columns, encoder: Encoder) -> str:
    """Names a cache file after a hash of everything that affects it: data, settings, tokenizer and code."""
    model, prepare = encoder.model, encoder.prepare
    backend = getattr(model.tokenizer, "backend_tokenizer", None)
    names = [field.name for field in dataclasses.fields(encoder) if field.name not in ("model", "prepare")]
    code = [path.read_bytes() for path in sorted(Path(__file__).parents[1].rglob("*.py"))]
    # Also hash the source file of a custom `Encoder` subclass. A class defined in a notebook has no file.
    with contextlib.suppress(OSError, TypeError):
        code.append(Path(inspect.getfile(type(encoder))).read_bytes())
    parts = [
        (source.key, columns.renames, prepare.__module__, prepare.__qualname__, type(encoder).__qualname__),
        [getattr(encoder, name) for name in names],
        backend.to_str() if backend else sorted(model.tokenizer.get_vocab().items()),
        (model.tokenizer.chat_template, model.tokenizer.special_tokens_map, model.stop_tokens),
        (model.prompt_affixes, encoder.opening, model.arch.vocab_size, model.arch.encoder is None),
        model.vision and (model.image_size, model.file_config, processor_files(model), os.getcwd()),
        code,
    ]
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:32]
