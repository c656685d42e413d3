"""The training, validation and test sets of a run."""

import dataclasses
import logging
import os
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, TypedDict

from ml_collections import ConfigDict

from rlhf_jax.data import cache, read, shards, text_files
from rlhf_jax.data.encoding import Encoder
from rlhf_jax.data.examples import Examples
from rlhf_jax.data.layouts import Columns, Row
from rlhf_jax.data.splits import check_separate
from rlhf_jax.data.templates import PLAIN_TEMPLATE
from rlhf_jax.errors import UserError
from rlhf_jax.hooks import refuse_placeholder
from rlhf_jax.settings import POSITIVE, Range, setting

log = logging.getLogger("rlhf_jax")


@dataclass(frozen=True)
class DataSettings:
    train: str | None = setting(None, location=True)
    validation: str | None = setting(None, location=True)
    test: str | None = setting(None, location=True)
    validation_fraction: float = setting(0.05, Range(lambda x: 0 < x < 1, "above 0 and below 1"))
    columns: tuple[str, ...] = ()
    # These two may change on resume, because the data fingerprint already covers the resulting rows.
    text_columns: tuple[str, ...] = setting((), free=True)
    encoding: str = setting("utf-8", free=True)
    max_prompt_length: int | None = setting(None, POSITIVE)
    max_completion_length: int | None = setting(None, POSITIVE)
    truncation_side: str = setting("left", ("left", "right"))
    check_memory: bool = setting(True, free=True)
    # Tokenises as earlier releases did, which their workdirs need to resume: chats are truncated like plain
    # text, BART's labels have no `<s>`, and some rows are kept that would otherwise be dropped or refused.
    legacy_tokens: bool = False

    def __post_init__(self) -> None:
        Columns(self.columns)  # refuses malformed entries
        text_files.check_encoding(self.encoding)


class DataCounts(TypedDict):
    """The statistics of one data set in `summary.json`."""

    examples: int  # the number of examples used; one row may give several
    prompts_cut: int
    completions_cut: int
    rows_dropped: dict[str, int]  # by reason
    rows_also_in_train: int


class Datasets:
    """Loads the splits named in `given`. A split whose value is None is loaded as the config says."""

    def __init__(
        self,
        config: ConfigDict,
        given: Mapping[str, Any],
        encoder: Encoder,
        text_encoder: Callable[[bool], Encoder],
        builtin: Mapping[str, Callable[[], Iterable[Row]]],
    ) -> None:
        self._config, self.encoder, self._text_encoder, self._builtin = config, encoder, text_encoder, builtin
        self._encoders: dict[str, Encoder] = {}  # by the field that names the data
        # The name recorded for each split that was passed in Python: its path, or "<rows>".
        self.given = {split: _name_of(rows) for split, rows in given.items() if rows is not None}
        self.splits = self._read_splits(given) if given else {}
        self.others: dict[str, Examples] = {}  # the method's other data sets, by config field

    @property
    def held_out(self) -> dict[str, Examples]:
        return {split: examples for split, examples in self.splits.items() if split != "train"}

    @property
    def by_field(self) -> dict[str, Examples]:
        return {f"data.{split}": examples for split, examples in self.splits.items()} | self.others

    def training_rows(self) -> Examples:
        """Returns the training split, loading it on demand in a mode that does not train."""
        return self.splits.get("train") or self._read_splits({"train": None, "validation": None})["train"]

    def demonstrations(self, field: str, *, pretraining: bool = False) -> Examples:
        """Loads the demonstrations that a config field names. Pretraining data has its own length limit."""
        return self._load(self._config[field], field, self._text_encoder(pretraining))

    def describe(self) -> Iterator[str]:
        for field, examples in self.by_field.items():
            encoder, dropped = self._encoders.get(field, self.encoder), examples.summary.dropped.values()
            line = f"{field}: {encoder.describe(examples.index, len(examples.items))}"
            for reason, count in Counter(reason for _, reason in dropped).items():
                first = next(where for where, why in dropped if why == reason)
                line += f"; {count:,} dropped as {reason} (the first: {first})"
            if overlap := self._overlap(field):
                line += f"; {overlap:,} rows are also training rows"
            yield line

    def counts(self) -> dict[str, DataCounts]:
        """Returns counts for each data set that had rows truncated or dropped, or overlaps `data.train`."""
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

    def open(self, source: Any, field: str, columns: Columns | None = None) -> read.Source:
        refuse_placeholder(source, field)
        split = field.removeprefix("data.") if field.startswith("data.") else "train"
        columns = columns or Columns((), self._config.data.text_columns)
        encoding = self._config.data.encoding
        if shards.are_paths(source):
            files = []
            for name in sorted(map(str, source)) if isinstance(source, set) else map(str, source):
                if not (matches := shards.find(name, split)):
                    raise UserError(f"{field}: there is no file {name}. If these are prompts, give dicts.")
                files += matches
            return read.from_files(files, field, columns, split, encoding)
        if not isinstance(source, str | os.PathLike):
            return read.from_rows(source, field)
        if (name := str(source)) in self._builtin:
            return read.from_rows(self._builtin[name](), name)
        if not name.startswith("hub:") and (files := shards.find(name, split)):
            return read.from_files(files, name, columns, split, encoding)
        like_a_file = name.lower().endswith(shards.SUFFIXES) or os.path.exists(name.split("/")[0])
        if name.startswith("hub:") or (re.match(r"[\w-]+/[\w.-]+($|[#@:])", name) and not like_a_file):
            return read.from_hub(name.removeprefix("hub:"), split)
        raise UserError(
            f"{field}: there is no file {source}. A hub data set is `hub:OWNER/NAME[:SPLIT]`. "
            f"Built-in sets: {', '.join(self._builtin)}."
        )

    def _read_splits(self, given: Mapping[str, Any]) -> dict[str, Examples]:
        """Loads the splits and pads them all to the same widths, so that they share compiled programs."""
        data_config, max_rows = self._config.data, self._config.evaluation.max_rows
        sources = {split: data_config[split] or None for split in ("train", "validation", "test")}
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
            splits["train"], splits["validation"] = splits["train"].split(data_config.validation_fraction)
        if max_rows and "validation" in splits:
            splits["validation"] = splits["validation"].first(max_rows)
        sizes = {name: max(getattr(x, name) for x in splits.values()) for name in ("width", "response_width")}
        return {split: dataclasses.replace(splits[split], **sizes) for split in given if split in splits}

    def _load(self, source: Any, field: str, encoder: Encoder) -> Examples:
        renamed = field.startswith("data.") and not (isinstance(source, str) and source in self._builtin)
        columns = Columns(self._config.data.columns if renamed else (), self._config.data.text_columns)
        model = encoder.model
        examples = cache.load(self.open(source, field, columns), columns, encoder)
        self._encoders[field], summary = encoder, examples.summary
        if encoder.kind == "pairs" and summary.filled.get("margin") and "margin" not in summary.numeric:
            raise UserError(f"{field} has a `margin` in some rows only. Give every row one; 0 means none.")
        if encoder.kind == "episodes" and field == "data.train" and not examples.index["response"].all():
            where = examples[int(examples.index["response"].argmin())].where
            raise UserError(f"{where}: the row has a prompt but no completion to learn from.")
        if summary.chat and not model.tokenizer.chat_template:
            log.warning(f"{model.name} has no chat template, so it gets a plain `User:` / `Assistant:` one.")
            model.tokenizer.chat_template = PLAIN_TEMPLATE  # so that the export includes it
        return examples


def _name_of(source: object) -> str:
    return os.fspath(source) if isinstance(source, str | os.PathLike) else "<rows>"
