"""Tokenises every row of a data set, and collects its index, its statistics and its hash on the way."""

import array
import hashlib
import json
import numbers
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from rlhf_jax.data import layouts, templates
from rlhf_jax.data.conversations import Converted, Misreading, collected_notes, is_chat
from rlhf_jax.data.encoding import Dropped, Encoder, Example
from rlhf_jax.data.images import ImageReader, file_stamps, images_of, stable_text
from rlhf_jax.data.layouts import Columns, Row
from rlhf_jax.data.sources import Source
from rlhf_jax.data.tokens import length
from rlhf_jax.errors import UserError

MAX_NOTES = 20  # the maximum number of warnings about unused data that are logged per data set
# The fields of the in-memory index, which has one entry per example. `item` is the example's position in
# `Examples.items`, `place` is its row number, `topic` is a hash of its prompt, and `tokens` is a hash of its
# token ids. The last four fields are token counts.
_FIELDS = ("item", "place", "topic", "tokens", "prompt", "response", "prompt_cut", "response_cut")
INDEX = np.dtype([(name, np.int64) for name in _FIELDS])
Keep = Callable[[Example], None]  # receives each example of a data set in turn
_dumps = json.JSONEncoder(default=stable_text, skipkeys=True).encode


@dataclass
class Summary:
    """A data set's index of examples and its statistics."""

    entries: np.ndarray = field(default_factory=lambda: np.zeros(0, INDEX))  # one per example
    filled: Counter[str] = field(default_factory=Counter)  # how many examples have a value in each column
    numeric: list[str] = field(default_factory=list)  # the columns that hold a number in every example
    absent: set[str] = field(default_factory=set)  # the columns that are to be renamed, but are in no row
    dropped: dict[int, tuple[str, str]] = field(default_factory=dict)  # row number -> (location, reason)
    notes: dict[str, str] = field(default_factory=dict)  # warning -> location of the first such row
    digest: str = ""  # a hash of all the examples
    chat: bool = False  # whether any prompt is a list of messages
    has_images: bool = False
    image_files: dict[Path, tuple[int, int] | None] = field(default_factory=dict)  # see `file_stamps`


def scan(source: Source, columns: Columns, encoder: Encoder, fetch_images: bool, keep: Keep) -> Summary:
    """Tokenises every row, calls `keep` on each resulting example, and returns the data set's `Summary`."""
    summary = Summary(absent=set(columns.renames))
    entries, digest, numbers_in = array.array("q"), hashlib.sha256(), Counter[str]()
    labels: list[tuple[bool, str]] = []  # the label and location of each labelled completion
    for place, row, examples in _encoded_rows(source, columns, encoder, fetch_images, summary):
        digests = _RowDigests(row)
        for example in examples:
            keep(example)
            entries.extend((len(entries) // len(_FIELDS), place, digests.topic(example), *_measures(example)))
            digest.update(digests.content(example))
            summary.chat |= is_chat(example.row["prompt"])
            if images := images_of(example.row["prompt"]):
                summary.has_images = True
                summary.image_files |= file_stamps(x.source for x in images if isinstance(x.source, Path))
            for name, value in example.row.items():
                summary.filled[name] += value is not None
                numbers_in[name] += isinstance(value, numbers.Real)
            if encoder.kind == "labelled" and not encoder.legacy:
                labels.append((example.row["label"], example.where))
    summary.entries, summary.digest = np.frombuffer(entries, INDEX), digest.hexdigest()
    summary.numeric = [name for name, count in numbers_in.items() if count == len(summary.entries)]
    if labels:
        _drop_opposite_labels(summary, labels)
    if not len(summary.entries):
        where, reason = summary.dropped[0]
        raise UserError(f"Every row of {source.name} was dropped. The first is {where}: {reason}.")
    return summary


def _encoded_rows(
    source: Source, columns: Columns, encoder: Encoder, fetch_images: bool, summary: Summary
) -> Iterator[tuple[int, Row, list[Example]]]:
    """Yields each row's number, columns and examples. Dropped rows and warnings go into `summary`."""
    template = templates.source(encoder.model)
    reads_images = encoder.model.has_tower and not encoder.legacy  # a reward model then refuses them
    forms: dict[str, str] = {}  # prompt format -> location of the first row that has it
    for place, (given, where) in enumerate(source.records()):
        if summary.absent:
            summary.absent -= set(map(layouts.plain_name, given))
        reader = ImageReader(source.folder_of(where), fetch_images) if reads_images else None
        try:
            with collected_notes() as notes:
                renamed = columns(given)
                row = layouts.standard(renamed, template, reader, columns.joins_input)
                examples = encoder(row, where)
            if not encoder.legacy and (errors := [x for x in notes if isinstance(x, Misreading)]):
                raise UserError(errors[0])
            for example in examples:
                encoder.context.check(length(example.prompt), max(map(length, example.responses), default=0))
        except Dropped as error:
            summary.dropped[place] = where, str(error)
            continue
        except UserError as error:
            raise UserError(f"{where}: {error}") from None
        except RecursionError:
            raise UserError(f"{where}: the row is nested too deeply.") from None
        if (form := layouts.prompt_form(renamed, row)) not in forms:
            notes += [f"its prompt is {form}, but that of {at} is {other}." for other, at in forms.items()]
            forms[form] = where
        if len(summary.notes) < MAX_NOTES:
            summary.notes |= {text: where for text in notes if text not in summary.notes}
        yield place, row, examples


def _measures(example: Example) -> tuple[int, ...]:
    """Returns an example's fields in the index, from `tokens` on."""
    inputs = tuple(example.prompt), *map(tuple, example.responses), *(x.digest for x in example.images)
    response_length = max(map(len, example.responses), default=0)
    return hash(inputs), len(example.prompt), response_length, example.prompt_cut, example.response_cut


def _drop_opposite_labels(summary: Summary, labels: list[tuple[bool, str]]) -> None:
    """Drops rows that truncation has made identical to a row with the opposite label."""
    index, good = summary.entries, np.array([label for label, _ in labels])
    ids, cut = index["tokens"], (index["prompt_cut"] > 0) | (index["response_cut"] > 0)
    clashing = np.isin(ids, ids[good]) & np.isin(ids, ids[~good]) & np.isin(ids, ids[cut])
    reason = "a limit gives it the same tokens as a row with the opposite label"
    summary.dropped |= {int(index["place"][i]): (labels[i][1], reason) for i in np.flatnonzero(clashing)}
    summary.entries = index[~np.isin(index["place"], index["place"][clashing])]


class _RowDigests:
    """Hashes the examples of one row, to detect changed data on resume and to choose the validation split.

    The hashes must not change between library versions, or old runs could not resume. So each message is
    hashed as the user gave it, before any conversion. Messages that several examples share are serialised
    only once.
    """

    def __init__(self, row: Row) -> None:
        self._row = row
        self._texts: dict[int, str] = {}  # caches each message's or value's JSON, keyed by Python's `id()`

    def topic(self, example: Example) -> int:
        subject = self._json(example.subject or layouts.subject(self._row))
        return int.from_bytes(hashlib.sha256(subject.encode()).digest()[:7])

    def content(self, example: Example) -> bytes:
        row, tokens = example.row, [example.prompt, example.responses, example.trained]
        # Hash the rewards as a list. `row["reward"]` may be a NumPy array, whose `str` loses digits.
        if example.rewards is not None:
            tokens = [*tokens, example.rewards]
        answer = row.get("answer") if row.get("completion") is None else None
        is_question = answer is not None and row["prompt"] == f"{row.get('question')}\n"
        if is_question and not layouts.is_text_or_number(answer):
            # To let old runs resume, a non-text `answer` is hashed as if it were also the row's `completion`.
            row = row | {"completion": str(answer)}
        if not isinstance(row["prompt"], list):
            return _dumps([sorted(row.items()), *tokens]).encode()
        columns = ", ".join(f"[{_dumps(name)}, {self._json(value)}]" for name, value in sorted(row.items()))
        return f"[[{columns}], {_dumps(tokens)[1:]}".encode()

    def _json(self, value: object) -> str:
        if text := self._texts.get(id(value)):
            return text
        if isinstance(value, list) and value and isinstance(value[0], dict):
            text = f"[{', '.join([self._texts.get(id(x)) or self._json(x) for x in value])}]"
        else:
            text = _dumps(value.given if isinstance(value, Converted) else value)
        if isinstance(value, dict) or any(value is column for column in self._row.values()):
            self._texts[id(value)] = text
        return text
