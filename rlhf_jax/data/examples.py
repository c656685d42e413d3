"""A tokenised data set, its batches, and the order in which training visits it."""

import array
import dataclasses
import functools
import hashlib
import logging
import math
import numbers
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from rlhf_jax.arrays.sequences import Sequences, pad
from rlhf_jax.data import layouts, notes, templates
from rlhf_jax.data.context import Context
from rlhf_jax.data.digests import RowDigests
from rlhf_jax.data.encoding import Dropped, Encoder, Example
from rlhf_jax.data.layouts import Columns, Row
from rlhf_jax.data.long_texts import length
from rlhf_jax.data.read import Source
from rlhf_jax.errors import UserError

MAX_HOLDOUT = 1000  # prompts
MAX_NOTES = 20
log = logging.getLogger("rlhf_jax")

# The in-memory index entry of each example. `item` is its position in `Examples.items`, `place` its row
# number, `topic` a hash of its subject (usually the prompt) and `tokens` a hash of its token ids.
_FIELDS = ("item", "place", "topic", "tokens", "prompt", "response", "prompt_cut", "response_cut")
INDEX = np.dtype([(name, np.int64) for name in _FIELDS])


class Batch(NamedTuple):
    rows: list[Row]  # every row has every column, None where the file had none
    where: list[str]
    indices: np.ndarray  # [B], into the data set
    sequences: Sequences  # on the host; for bare prompts, G and R are 0
    numbers: dict[str, np.ndarray]  # [B] each: the columns that hold a number in every row
    prefix: tuple[np.ndarray, np.ndarray] | None = None  # [B, K] forced first tokens, and their mask
    rewards: Sequence[list[float] | None] = ()  # each example's `rewards`

    def columns(self, group: int) -> dict[str, Any]:
        """Returns the numeric columns, each repeated for every response: [B, G]."""
        return {name: np.repeat(x[:, None], group, 1) for name, x in self.numbers.items()}


class Summary(NamedTuple):
    """The index and statistics collected in one pass over the rows."""

    entries: np.ndarray  # one per example, with dtype INDEX
    filled: dict[str, int]  # how many examples have a value in each column
    numeric: list[str]
    dropped: dict[int, tuple[str, str]]  # row number -> (location, reason)
    chat: bool
    digest: str
    notes: dict[str, str]  # warning about unused data -> location of the first row that it applies to


@dataclass(frozen=True)
class Examples:
    items: Sequence[Example]  # a list, or a memory-mapped file
    summary: Summary
    width: int  # the padded prompt length of every batch, so that a run compiles one shape
    response_width: int
    context: Context  # every example fits these limits, but `width + response_width` may exceed them

    @classmethod
    def of(cls, items: Sequence[Example], summary: Summary, context: Context) -> "Examples":
        for text, where in summary.notes.items():
            log.warning(f"{where} (the first such row): {text}")
        width, response_width = (int(summary.entries[name].max()) for name in ("prompt", "response"))
        return cls(items, summary, width, response_width, context)

    @property
    def index(self) -> np.ndarray:
        return self.summary.entries

    def __len__(self) -> int:
        return len(self.index)

    def __getitem__(self, i: int) -> Example:
        return self.items[int(self.index["item"][i])]

    def batch(self, indices: Iterable[int]) -> Batch:
        index_array = np.fromiter(indices, np.int32)
        examples = [self[i] for i in index_array]
        rows = [dict.fromkeys(self.summary.filled) | example.row for example in examples]
        shape = (len(examples), len(examples[0].responses), self.response_width)
        prompt = pad([example.prompt for example in examples], self.width, left=True)
        response = pad([ids for example in examples for ids in example.responses], self.response_width)
        trained, _ = pad([flags for example in examples for flags in example.trained], self.response_width)
        sequences = Sequences(*prompt, *(x.reshape(shape) for x in (*response, trained > 0)))  # type: ignore[arg-type]
        if self.width + self.response_width > self.context.total:
            sequences = sequences.replace(rows_fit=True)
        numeric = {name: np.array([row[name] for row in rows], np.float32) for name in self.summary.numeric}
        where, rewards = [x.where for x in examples], [x.rewards for x in examples]
        return Batch(rows, where, index_array, sequences, numeric, rewards=rewards)

    def fingerprint(self) -> str:
        return hashlib.sha256(self.summary.digest.encode() + self.index["item"].tobytes()).hexdigest()[:16]

    def count_also_in(self, other: "Examples") -> int:
        """Counts the rows that have an example which is also in `other`, with the same prompt and tokens."""
        ours, theirs = (x.index["topic"] ^ x.index["tokens"] for x in (self, other))
        return len(np.unique(self.index["place"][np.isin(ours, theirs)]))

    def first(self, count: int) -> "Examples":
        last = self.index["place"][:count][-1] if count < len(self) else math.inf
        dropped = {place: why for place, why in self.summary.dropped.items() if place < last}
        return self._part(slice(count), dropped)

    def distinct(self) -> "Examples":
        """Returns the data set with only the first example of each prompt."""
        return self._part(np.sort(np.unique(self.index["topic"], return_index=True)[1]), {})

    def split(self, fraction: float) -> tuple["Examples", "Examples"]:
        """Returns (training, validation), whatever the seed or method. A prompt's rows stay together."""
        topics = np.unique(self.index["topic"])
        if len(topics) < 2:
            raise UserError("data.train has one prompt, too few for a validation split. Set data.validation.")
        count = min(math.ceil(fraction * len(topics)), len(topics) - 1, MAX_HOLDOUT)
        held = self.index["topic"] < topics[count]
        return self._part(~held, self.summary.dropped), self._part(held, {})

    def _part(self, which: np.ndarray | slice, dropped: dict[int, tuple[str, str]]) -> "Examples":
        summary = self.summary._replace(entries=self.index[which], dropped=dropped)
        return dataclasses.replace(self, summary=summary)


def scan(source: Source, columns: Columns, encoder: Encoder, keep: Callable[[Example], None]) -> Summary:
    """Tokenises every row, passes each example to `keep`, and returns the summary."""
    entries, dropped, digest, chat = array.array("q"), {}, hashlib.sha256(), False
    filled: Counter[str] = Counter()
    numeric: Counter[str] = Counter()
    unseen, count, template = set(columns.renames), 0, templates.source(encoder.model)
    warnings: dict[str, str] = {}
    labels: list[tuple[bool, str]] = []  # (label, location) of each labelled completion
    forms: dict[str, str] = {}  # prompt format -> location of the first row that has it
    for place, (row, where) in enumerate(source.records()):
        unseen = unseen and unseen - set(map(layouts.plain_name, row))
        row_notes: list[str] = []
        try:
            with notes.sent_to(row_notes.append):
                row = layouts.standard(raw_row := columns(row), template)
                examples = encoder(row, where)
            if not encoder.legacy and (errors := [x for x in row_notes if isinstance(x, notes.Misreading)]):
                raise UserError(errors[0])
            for x in examples:
                encoder.context.check(length(x.prompt), max(map(length, x.responses), default=0))
        except Dropped as error:
            dropped[place] = where, str(error)
            continue
        except UserError as error:
            raise UserError(f"{where}: {error}") from None
        except RecursionError:
            raise UserError(f"{where}: the row is nested too deeply.") from None
        if (form := layouts.prompt_form(raw_row, row)) not in forms:
            row_notes += [f"its prompt is {form}, but that of {x} is {other}." for other, x in forms.items()]
            forms[form] = where
        warnings |= {text: where for text in row_notes if text not in warnings and len(warnings) < MAX_NOTES}
        digests = RowDigests(row)
        for x in examples:
            topic = digests.topic(x)
            keep(x)
            longest = max(map(len, x.responses), default=0)
            ids = hash((tuple(x.prompt), *map(tuple, x.responses)))
            entries.extend((count, place, topic, ids, len(x.prompt), longest, x.prompt_cut, x.response_cut))
            if encoder.kind == "labelled" and not encoder.legacy:
                labels.append((x.row["label"], where))
            count, chat = count + 1, chat or layouts.is_chat(x.row["prompt"])
            for name, value in x.row.items():
                filled[name] += value is not None
                numeric[name] += isinstance(value, numbers.Real)
            digest.update(digests.content(x))
    index = np.frombuffer(entries, INDEX)
    if labels:
        reason = "a limit gives it the same tokens as a row with the opposite label"
        clashing = _cut_to_opposite_labels(index, np.array([label for label, _ in labels]))
        dropped |= {int(index["place"][i]): (labels[i][1], reason) for i in clashing}
        index = index[~np.isin(index["place"], index["place"][clashing])]
    if not len(index):
        where, why = dropped[0]
        raise UserError(f"Every row of {source.name} was dropped. The first is {where}: {why}.")
    if unseen:
        raise UserError(f"data.columns names `{min(unseen)}`, but {source.name} has no such column.")
    numeric_columns = [name for name, n in numeric.items() if n == count]
    return Summary(index, dict(filled), numeric_columns, dropped, chat, digest.hexdigest(), warnings)


def _cut_to_opposite_labels(index: np.ndarray, good: np.ndarray) -> np.ndarray:
    """Returns the indices of examples that truncation made identical to one with the opposite label.

    Untruncated examples with conflicting labels are kept.
    """
    ids, cut = index["tokens"], (index["prompt_cut"] > 0) | (index["response_cut"] > 0)
    return np.flatnonzero(np.isin(ids, ids[good]) & np.isin(ids, ids[~good]) & np.isin(ids, ids[cut]))


def batch_indices(count: int, batch_size: int, seed: int, step: int) -> list[int]:
    """Returns the row indices of a step (counted from 0). Epochs are reshuffled; a batch may span two."""
    places = range(step * batch_size, (step + 1) * batch_size)
    return [int(_shuffle(count, seed, place // count)[place % count]) for place in places]


@functools.lru_cache(maxsize=2)
def _shuffle(count: int, seed: int, epoch: int) -> np.ndarray:
    return np.random.RandomState([seed, epoch]).permutation(count)  # this generator's stream never changes
