"""Rewards and metrics that need only text."""

import functools
import unicodedata
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import regex

from rlhf_jax.errors import UserError

ROUGE_KINDS = ("rouge1", "rouge2", "rougeL")
# Matches a letter of a script without spaces between words, such as Chinese, Japanese or Thai, by its Unicode
# line-breaking class. Finding real words there would need a dictionary, so each letter counts as a word.
_UNSPACED = r"[[\p{lb=ID}\p{lb=CJ}\p{lb=SA}]&&[\p{L}\p{N}]]"
_SPACED = rf"[[\p{{L}}\p{{N}}_]--{_UNSPACED}]"
_WORD = regex.compile(rf"{_UNSPACED}\p{{M}}*|{_SPACED}[{_SPACED}\p{{M}}]*", regex.V1)
# Matches each whitespace-separated word. In scripts without spaces, such as Chinese, matches each letter.
SEGMENT = regex.compile(rf"{_UNSPACED}\p{{M}}*|[^\s\x1c-\x1f{_UNSPACED}]+", regex.V1)


def split_words(text: str) -> list[str]:
    """Splits a text in any script into case-folded words. Accents and other combining marks are kept."""
    return _WORD.findall(unicodedata.normalize("NFKC", text).casefold())


def plain(text: str | Sequence[Mapping[str, str]]) -> str:
    """Returns a string unchanged, or the joined contents of a list of messages."""
    return text if isinstance(text, str) else "\n".join(str(message.get("content") or "") for message in text)


def said(completion: str | Sequence[Mapping[str, str]]) -> str:
    """Returns only the text that the model wrote, so that tool results and user messages earn no reward."""
    if isinstance(completion, str):
        return completion
    return plain([message for message in completion if message.get("role") not in ("tool", "user")])


def column(columns: Mapping[str, Any], name: str) -> list:
    """Returns a dataset column from a reward function's keyword arguments."""
    key = "prompts" if name == "prompt" else name
    if key not in columns:
        raise UserError(f"the data has no column {name!r}")
    return columns[key]


@dataclass(frozen=True)
class Rouge:
    """The ROUGE F-measure, in any script, against the reference in `column`, or None if there is none."""

    kind: str = "rouge1"
    column: str = "completion"

    def __call__(self, completions: list, **columns: object) -> list[float | None]:
        scorer = _scorer(self.kind)
        if self.column == "completion":  # a data set without reference answers gets None, not an error
            columns.setdefault(self.column, [None] * len(completions))
        return [
            None if reference is None else scorer.score(plain(reference), said(text))[self.kind].fmeasure
            for text, reference in zip(completions, column(columns, self.column), strict=True)
        ]


@functools.cache
def _scorer(kind: str) -> Any:
    from rouge_score import rouge_scorer, tokenizers

    stem = functools.lru_cache(2**16)(tokenizers.DefaultTokenizer(use_stemmer=True).tokenize)

    def tokenize(text: str) -> list[str]:
        """Stems ASCII words as `rouge-score` does, and keeps the others, which that package would drop."""
        words = split_words(text.replace("_", " "))
        return [token for word in words for token in (stem(word) if word.isascii() else [word])]

    return rouge_scorer.RougeScorer([kind], tokenizer=SimpleNamespace(tokenize=tokenize))
