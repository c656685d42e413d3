"""The tokenised data sets of a run: how they are loaded, split and padded into batches."""

import bisect
import dataclasses
import functools
import hashlib
import itertools
import logging
import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypedDict

import numpy as np

from rlhf_jax.arrays.batch import Batch, PromptImages, Sequences, pad
from rlhf_jax.data import templates
from rlhf_jax.data.cache import cached
from rlhf_jax.data.encoding import Context, Encoder, Example
from rlhf_jax.data.images import images_of
from rlhf_jax.data.layouts import Columns
from rlhf_jax.data.mixture import Mixture, spelling
from rlhf_jax.data.order import Order, batch_indices, parse_weights
from rlhf_jax.data.scanning import Summary, scan
from rlhf_jax.data.shards import check_separate
from rlhf_jax.data.sources import Builtin, Source, open_source
from rlhf_jax.errors import UserError
from rlhf_jax.parallel import hosts
from rlhf_jax.settings import POSITIVE, Range, setting
from rlhf_jax.status import status

MAX_HOLDOUT = 1000  # the maximum number of training prompts that are held out for validation
log = logging.getLogger("rlhf_jax")


@dataclass(frozen=True)
class DataSettings:
    train: str | None = setting(None, location=True)
    validation: str | None = setting(None, location=True)
    test: str | None = setting(None, location=True)
    validation_fraction: float = setting(0.05, Range(lambda x: 0 < x < 1, "above 0 and below 1"))
    weights: tuple[str, ...] = ()
    shuffle: bool = True
    uninformative_weight: float = setting(1.0, Range(lambda x: 0 < x <= 1, "above 0 and at most 1"))
    columns: tuple[str, ...] = ()
    # `text_columns` and `encoding` may change when a run resumes. That is safe, because resuming also checks
    # that the loaded data is unchanged.
    text_columns: tuple[str, ...] = setting((), free=True)
    encoding: str = setting("utf-8", free=True)
    max_prompt_length: int | None = setting(None, POSITIVE)
    max_completion_length: int | None = setting(None, POSITIVE)
    truncation_side: str = setting("left", ("left", "right"))
    fetch_images: bool = setting(False, free=True)  # whether to download images that are given by address
    check_memory: bool = setting(True, free=True)
    # If true, data is tokenised as in earlier releases, so that runs started with them can resume. Chats are
    # then truncated like plain text, BART's labels have no `<s>`, and fewer rows are dropped or rejected.
    legacy_tokens: bool = False

    def __post_init__(self) -> None:
        Columns(self.columns)  # raises an error if a `new=old` column renaming is malformed
        parse_weights(self.weights)
        try:
            "".encode(self.encoding)
        except (LookupError, ValueError):
            raise UserError(
                f"data.encoding is {self.encoding!r}, which is not a text encoding that Python knows. "
                "Examples are utf-8, cp1252, cp1251, gbk and shift_jis."
            ) from None


@dataclass(frozen=True)
class Examples:
    """A tokenised data set. A subset, such as a validation split, shares `items` but has its own `index`."""

    items: Sequence[Example]  # a list, or a memory-mapped file
    summary: Summary
    width: int  # every batch's prompts are padded to this length, to avoid recompilation
    response_width: int
    context: Context  # the models' length limits; an example never exceeds them, but a padded batch may
    sources: Mapping[str, "Examples"] = dataclasses.field(default_factory=dict)  # what a mixture joins

    @property
    def sets(self) -> dict[str, "Examples"]:
        """A mixture's sources, with the columns and the padding of the whole, or else {"": self}."""
        columns = {name: getattr(self.summary, name) for name in ("filled", "numeric", "has_images")}
        return {
            name: replace(self, items=x.items, summary=replace(x.summary, **columns), sources={})
            for name, x in (self.sources or {"": self}).items()
        }

    def per_source(self, change: Callable[["Examples"], "Examples"]) -> "Examples":
        changed = {name: change(x) for name, x in self.sources.items()}
        return _joined(changed) if changed else change(self)

    @property
    def index(self) -> np.ndarray:
        return self.summary.entries

    def __len__(self) -> int:
        return len(self.index)

    def __getitem__(self, i: int) -> Example:
        return self.items[int(self.index["item"][i])]

    def evenly_spaced(self, count: int) -> np.ndarray:
        """Returns the indices of up to `count` examples, spread evenly over the data set."""
        return np.linspace(0, len(self) - 1, min(len(self), count)).astype(int)

    def training_batch(self, batch_size: int, seed: int, step: int) -> Batch:
        """Returns this host's share of the batch for a training step. Steps are counted from 0."""
        return self.batch(hosts.local_slice(batch_indices(len(self), batch_size, seed, step)))

    def batch(self, indices: Iterable[int]) -> Batch:
        index_array = np.fromiter(indices, np.int32)
        examples = [self[i] for i in index_array]
        rows = [dict.fromkeys(self.summary.filled) | example.row for example in examples]
        shape = (len(examples), len(examples[0].responses), self.response_width)
        prompt, prompt_mask = pad([x.prompt for x in examples], self.width, left=True)
        response, mask = pad([ids for x in examples for ids in x.responses], self.response_width)
        trained, _ = pad([flags for x in examples for flags in x.trained], self.response_width)
        response, mask, trained = (x.reshape(shape) for x in (response, mask, trained > 0))
        sequences = Sequences(prompt, prompt_mask, response, mask, trained)  # type: ignore[arg-type]
        if self.width + self.response_width > self.context.total:
            sequences = sequences.replace(rows_fit=True)
        if self.summary.has_images:
            sequences = sequences.replace(prompt_images=PromptImages())
            rows = [row | {"images": images_of(row["prompt"])} for row in rows]  # a list, even if it is empty
        numeric = {name: np.array([row[name] for row in rows], np.float32) for name in self.summary.numeric}
        where, rewards = [x.where for x in examples], [x.rewards for x in examples]
        return Batch(rows, where, index_array, sequences, numeric, rewards, [x.images for x in examples])

    def fingerprint(self) -> str:
        return hashlib.sha256(self.summary.digest.encode() + self.index["item"].tobytes()).hexdigest()[:16]

    def count_also_in(self, other: "Examples") -> int:
        """Counts the rows that share an example (the same prompt and token ids) with the data set `other`."""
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
        """Splits off `fraction` of the prompts, and returns (training, validation).

        The split depends only on the prompts, not on the seed, and rows with the same prompt stay together.
        A mixture holds out that fraction of each source.
        """
        held: list[int] = []
        for examples in self.sets.values():
            topics = np.unique(examples.index["topic"])
            held += list(topics[: min(math.ceil(fraction * len(topics)), len(topics) - 1, MAX_HOLDOUT) or 1])
        for name, examples in self.sets.items():
            if np.isin(examples.index["topic"], held).all():
                problem = f"too few prompts in {name}" if name else "one prompt, too few"
                raise UserError(f"data.train has {problem} for a validation split. Set data.validation.")
        training = self.per_source(lambda x: x._part(~np.isin(x.index["topic"], held), x.summary.dropped))
        return training, self.per_source(lambda x: x._part(np.isin(x.index["topic"], held), {}))

    def _part(self, which: np.ndarray | slice, dropped: dict[int, tuple[str, str]]) -> "Examples":
        summary = replace(self.summary, entries=self.index[which], dropped=dropped)
        return replace(self, summary=summary, sources={})


class _Chain(Sequence[Example]):
    """Several sequences of examples, one after another, without copying them."""

    def __init__(self, parts: Sequence[Sequence[Example]]) -> None:
        self._parts, self._starts = parts, [0, *itertools.accumulate(map(len, parts))]

    def __len__(self) -> int:
        return self._starts[-1]

    def __getitem__(self, i: Any) -> Any:
        part = bisect.bisect_right(self._starts, i) - 1
        return self._parts[part][i - self._starts[part]]


def _joined(sources: Mapping[str, Examples]) -> Examples:
    """Joins the sources of a mixture. A row gets None for the columns that only other sources have."""
    parts, entries, summary = list(sources.values()), [], Summary()
    item_count = row_count = 0
    for part in parts:
        entries.append(index := part.index.copy())
        index["item"] += item_count
        index["place"] += row_count
        summary.dropped |= {row_count + place: why for place, why in part.summary.dropped.items()}
        summary.filled.update(part.summary.filled)
        summary.chat |= part.summary.chat
        summary.has_images |= part.summary.has_images
        item_count += len(part.items)
        row_count = max([index["place"].max(), *summary.dropped]) + 1
    summary.entries = np.concatenate(entries)
    summary.numeric = [name for name in summary.filled if all(name in x.summary.numeric for x in parts)]
    summary.digest = repr([(name, x.fingerprint()) for name, x in sources.items()])
    widths = max(x.width for x in parts), max(x.response_width for x in parts)
    return Examples(_Chain([x.items for x in parts]), summary, *widths, parts[0].context, sources)


class DataCounts(TypedDict):
    """The statistics of one data set in `summary.json`."""

    examples: int  # the number of examples used; one row may give several
    prompts_cut: int
    completions_cut: int
    rows_dropped: dict[str, int]  # the number of dropped rows for each reason
    rows_also_in_train: int


class Datasets:
    """Loads and holds the data sets of a run.

    `given` maps each split to its rows, to its path, or to None to use the path in `settings`.
    `text_encoder` builds the `Encoder` for extra supervised data; its argument is true for pretraining text.
    `max_rows` caps the size of each validation set.
    """

    def __init__(
        self,
        settings: DataSettings,
        given: Mapping[str, object],
        encoder: Encoder,
        text_encoder: Callable[[bool], Encoder],
        builtin: Builtin,
        max_rows: int | None = None,
    ) -> None:
        self.encoder, self._text_encoder = encoder, text_encoder
        self._settings, self._builtin, self._max_rows = settings, builtin, max_rows
        self._encoders: dict[str, Encoder] = {}  # keyed by the data set's config field, as in "data.train"
        # For each split that was passed as a Python argument: its path, or "<rows>" for in-memory data.
        self.given = {split: spelling(rows) for split, rows in given.items() if rows is not None}
        self.splits = self._read_splits(given) if given else {}
        self.others: dict[str, Examples] = {}  # the algorithm's extra data sets, keyed by config field
        self.order: Order = None  # type: ignore[assignment]
        if train := self.splits.get("train"):
            sizes, weights = {name: len(x) for name, x in train.sets.items()}, parse_weights(settings.weights)
            self.order = Order(sizes, weights, settings.shuffle, settings.uninformative_weight)

    @property
    def held_out(self) -> dict[str, Examples]:
        return {split: examples for split, examples in self.splits.items() if split != "train"}

    @property
    def by_field(self) -> dict[str, Examples]:
        return {f"data.{split}": examples for split, examples in self.splits.items()} | self.others

    @property
    def has_images(self) -> bool:
        return any(examples.summary.has_images for examples in self.by_field.values())

    def training_rows(self) -> Examples:
        """Returns the training split. A run that only evaluates has not loaded it, so it is read now."""
        return self.splits.get("train") or self._read_splits({"train": None, "validation": None})["train"]

    def demonstrations(self, source: object, field: str, *, pretraining: bool = False) -> Examples:
        """Loads extra supervised data from `source`, which is the value of the config field `field`."""
        return self._load(source, field, self._text_encoder(pretraining))

    def describe(self) -> Iterator[str]:
        """Yields a one-line summary of each data set."""
        for field, examples in self.by_field.items():
            encoder, dropped = self._encoders.get(field, self.encoder), examples.summary.dropped.values()
            line = f"{field}: {encoder.describe(examples.index, len(examples.items))}"
            for reason, count in Counter(reason for _, reason in dropped).items():
                first = next(where for where, why in dropped if why == reason)
                line += f"; {count:,} dropped as {reason} (the first: {first})"
            if overlap := self._overlap(field):
                line += f"; {overlap:,} rows are also training rows"
            yield line
            for name, source in examples.sources.items():
                yield f"  {name}: {encoder.describe(source.index, len(source.items))}"

    def counts(self) -> dict[str, DataCounts]:
        """Returns statistics for the data sets that were truncated, lost rows or overlap `data.train`."""
        counts = {}
        for field, examples in self.by_field.items():
            entry = DataCounts(
                examples=len(examples),
                prompts_cut=int((examples.index["prompt_cut"] > 0).sum()),
                completions_cut=int((examples.index["response_cut"] > 0).sum()),
                rows_dropped=dict(Counter(reason for _, reason in examples.summary.dropped.values())),
                rows_also_in_train=self._overlap(field),
            )
            if any(count for name, count in entry.items() if name != "examples"):
                counts[field] = entry
        return counts

    def _overlap(self, field: str) -> int:
        held_out, train = self.held_out.get(field.removeprefix("data.")), self.splits.get("train")
        return held_out.count_also_in(train) if held_out and train else 0

    def open(self, source: object, field: str, columns: Columns | None = None, name: str = "") -> Source:
        """Opens the data set `source` without tokenising it. `field` is the config field that named it."""
        columns = columns or Columns((), self._settings.text_columns)
        return open_source(source, field, columns, self._settings.encoding, self._builtin, name)

    def _read_splits(self, given: Mapping[str, object]) -> dict[str, Examples]:
        """Loads the splits and pads them to the same lengths, so that JAX compiles once for all of them."""
        sources = {split: getattr(self._settings, split) or None for split in ("train", "validation", "test")}
        sources |= {split: rows for split, rows in given.items() if rows is not None}
        check_separate(sources)
        holds_out_validation = sources["validation"] is None and "validation" in given
        wanted = {*given, "train"} if holds_out_validation else {*given}
        if "train" in wanted and sources["train"] is None:
            builtin = ", ".join(self._builtin)
            raise UserError(f"data.train is not set. Give a file, a hub data set or one of: {builtin}.")
        splits = {
            split: self._load(source, f"data.{split}", self.encoder)
            for split, source in sources.items()
            if split in wanted and source is not None
        }
        if holds_out_validation:
            splits["train"], splits["validation"] = splits["train"].split(self._settings.validation_fraction)
        if (max_rows := self._max_rows) and "validation" in splits:
            splits["validation"] = splits["validation"].per_source(lambda x: x.first(max_rows))
        sizes = {name: max(getattr(x, name) for x in splits.values()) for name in ("width", "response_width")}
        return {split: replace(splits[split], **sizes) for split in given if split in splits}

    def _load(self, source: object, field: str, encoder: Encoder) -> Examples:
        model, mixture = encoder.model, Mixture.of(source)
        if mixture and mixture.weights is not None and field != "data.train":
            raise UserError(f"{field} is a Mixture with weights, but only training data is drawn by weight.")
        with status(f"Reading and tokenising {field}"):
            sources = mixture.sources if mixture else {"": source}
            parts = {name: self._read(x, field, encoder, name) for name, x in sources.items()}
        examples = _joined(parts) if mixture else parts[""]
        self._encoders[field] = encoder
        summary = examples.summary
        for old, new in Columns(self._settings.columns).renames.items():
            if mixture and field == "data.train" and new not in summary.filled:
                raise UserError(f"data.columns names `{old}`, but no source of {field} has such a column.")
        if encoder.kind == "pairs" and summary.filled.get("margin") and "margin" not in summary.numeric:
            raise UserError(f"{field} has a `margin` in some rows only. Give every row one; 0 means none.")
        if encoder.kind == "episodes" and field == "data.train" and not examples.index["response"].all():
            where = examples[int(examples.index["response"].argmin())].where
            raise UserError(f"{where}: the row has a prompt but no completion to learn from.")
        if summary.chat and not model.tokenizer.chat_template:
            log.warning(f"{model.name} has no chat template, so it gets a plain `User:` / `Assistant:` one.")
            model.use_default_chat_template(templates.PLAIN_TEMPLATE)  # the exported model gets it too
        return examples

    def _read(self, source: object, field: str, encoder: Encoder, name: str) -> Examples:
        """Tokenises one source. In a mixture it has a `name`, and may lack a column that is renamed."""
        renamed = field.startswith("data.") and not (isinstance(source, str) and source in self._builtin)
        columns = Columns(self._settings.columns if renamed else (), self._settings.text_columns, not name)
        return load(self.open(source, field, columns, name), columns, encoder, self._settings.fetch_images)


def load(source: Source, columns: Columns, encoder: Encoder, fetch_images: bool = False) -> Examples:
    """Tokenises a data set. A small one is kept in a list, and a large one is cached and memory-mapped."""
    items: Sequence[Example]
    tokenise = functools.partial(scan, source, columns, encoder, fetch_images)
    if source.key is None:
        items = []
        summary = tokenise(items.append)
    else:
        items = cached(source, columns, encoder, tokenise)
        summary = items.summary
    if summary.absent and columns.required:
        raise UserError(f"data.columns names `{min(summary.absent)}`, but {source.name} has no such column.")
    for text, where in summary.notes.items():
        log.warning(f"{where} (the first such row): {text}")
    width, response_width = (int(summary.entries[name].max()) for name in ("prompt", "response"))
    return Examples(items, summary, width, response_width, encoder.context)
