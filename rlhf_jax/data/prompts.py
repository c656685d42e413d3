"""Tokenised prompts, and the order in which training visits them."""

import functools
import hashlib
import json
import numbers
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from rlhf_jax.data.read import Record
from rlhf_jax.errors import UserError
from rlhf_jax.models.pretrained import Pretrained
from rlhf_jax.sequences import pad

Row = dict[str, Any]
# (row, a text's token count, the limit) -> (the row with its `prompt`, whether that was cut to fit)
Prepare = Callable[[Row, Callable[[str], int], int], tuple[Row, bool]]


class TooLong(UserError):
    """No cut makes this prompt fit. Its row is dropped and counted."""


class Batch(NamedTuple):
    rows: list[Row]  # every row has every column, None where the file had none
    where: list[str]
    indices: np.ndarray  # [B], into the data set
    tokens: np.ndarray  # [B, P], left-padded
    mask: np.ndarray
    numbers: dict[str, np.ndarray]  # [B] each: the columns that hold a number in every row


@dataclass(frozen=True)
class Prompts:
    records: list[Record]
    tokens: list[list[int]]
    width: int  # of every batch, so that a run compiles one shape
    cut: int
    dropped: dict[int, str]  # where each dropped row was, by its place in the input

    def __len__(self) -> int:
        return len(self.records)

    @functools.cached_property
    def columns(self) -> list[str]:
        return list(dict.fromkeys(name for record in self.records for name in record.row))

    @functools.cached_property
    def numeric_columns(self) -> list[str]:
        return [c for c in self.columns if all(isinstance(r.row.get(c), numbers.Real) for r in self.records)]

    def batch(self, indices: Iterable[int]) -> Batch:
        chosen = np.fromiter(indices, np.int32)
        rows = [dict.fromkeys(self.columns) | self.records[i].row for i in chosen]
        tokens, mask = pad([self.tokens[i] for i in chosen], self.width, left=True)
        numeric = {name: np.array([row[name] for row in rows], np.float32) for name in self.numeric_columns}
        return Batch(rows, [self.records[i].where for i in chosen], chosen, tokens, mask, numeric)

    def fingerprint(self) -> str:
        digest = hashlib.sha256()
        for record, tokens in zip(self.records, self.tokens, strict=True):
            digest.update(json.dumps([sorted(record.row.items()), tokens], default=str).encode())
        return digest.hexdigest()[:16]


def tokenize(
    records: Sequence[Record], model: Pretrained, prepare: Prepare, *, limit: int, side: str
) -> Prompts:
    """Lets the task format and cut each prompt. What is still too long loses tokens on `side`."""
    kept, tokens, dropped, cut = [], [], {}, 0
    for place, (row, where) in enumerate(records):
        try:
            row, shortened = prepare(row, lambda text: len(encode(model, text)), limit)
            ids = encode(model, row["prompt"])
        except TooLong:
            dropped[place] = where
            continue
        except UserError as error:
            raise UserError(f"{where}: {error}") from None
        kept.append(Record(row, where))
        tokens.append(truncate(model, ids, limit, side))
        cut += shortened or len(ids) > limit
    if not kept:
        raise UserError(
            f"No prompt fits data.max_prompt_length = {limit}, not even cut ({dropped[0]}). Raise it."
        )
    return Prompts(kept, tokens, max(map(len, tokens)), cut, dropped)


def encode(model: Pretrained, prompt: Any) -> list[int]:
    """A string as it is, or a list of messages through the chat template. Either gets at most one BOS."""
    templated = not isinstance(prompt, str)
    ids = model.encode_prompt(chat_text(model, prompt, generate=True) if templated else prompt, templated)
    if not ids:
        raise UserError("the prompt is empty.")
    if max(ids) >= model.arch.vocab_size:
        raise UserError(
            f"token {max(ids)} lies beyond the {model.arch.vocab_size} embeddings of {model.name}."
        )
    return ids


def chat_text(model: Pretrained, messages: Any, *, generate: bool) -> str:
    if not (messages and isinstance(messages, list)) or not all(
        isinstance(message, dict) and {"role", "content"} <= message.keys() for message in messages
    ):
        raise UserError("`prompt` must be a string, or a list of messages with `role` and `content`.")
    if not model.tokenizer.chat_template:
        raise UserError(f"the prompt is a list of messages, but {model.name} has no chat template.")
    import jinja2

    try:
        return model.tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=generate)
    except jinja2.TemplateError as error:
        raise UserError(f"the chat template of {model.name} refuses these messages: {error}") from None


def truncate(model: Pretrained, ids: list[int], limit: int, side: str) -> list[int]:
    """Cuts the text on `side`, and keeps the special tokens around it, such as BOS or an encoder's EOS."""
    if len(ids) <= limit:
        return ids
    prefix, suffix = model.prompt_affixes
    start = len(prefix) if ids[: len(prefix)] == prefix else 0
    end = len(ids) - len(suffix) if ids[len(ids) - len(suffix) :] == suffix else len(ids)
    excess = len(ids) - limit
    if excess >= end - start:
        raise UserError(f"A prompt length of {limit} leaves no room beside the special tokens. Raise it.")
    return ids[:start] + ids[start + excess :] if side == "left" else ids[: end - excess] + ids[end:]


def batch_indices(count: int, batch_size: int, seed: int, step: int) -> list[int]:
    """The rows of a step, counted from 0: each epoch is a fresh shuffle, and a batch may span two."""
    places = range(step * batch_size, (step + 1) * batch_size)
    return [int(_shuffle(count, seed, place // count)[place % count]) for place in places]


@functools.lru_cache(maxsize=2)
def _shuffle(count: int, seed: int, epoch: int) -> np.ndarray:
    return np.random.RandomState([seed, epoch]).permutation(count)  # this generator's stream never changes
