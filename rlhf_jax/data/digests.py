"""Hashes rows for the data fingerprint and for the validation split.

A workdir resumes only if these hashes stay the same across versions, so they use each row as the user gave it
rather than its normal form.
"""

import hashlib
import json
from typing import Any

from rlhf_jax.data import layouts
from rlhf_jax.data.conversations import Converted
from rlhf_jax.data.encoding import Example

_dumps = json.JSONEncoder(default=str, skipkeys=True).encode


class RowDigests:
    """Hashes the examples of one row. They share their messages, so each message is serialised only once."""

    def __init__(self, row: layouts.Row) -> None:
        self._row, self._texts = row, dict[int, str]()  # JSON texts, cached by `id`

    def topic(self, example: Example) -> int:
        subject = self._json(example.subject or layouts.subject(self._row))
        return int.from_bytes(hashlib.sha256(subject.encode()).digest()[:7])

    def content(self, example: Example) -> bytes:
        row, tokens = example.row, [example.prompt, example.responses, example.trained]
        if example.rewards is not None:  # `str` of a NumPy array in the row would round and elide them
            tokens = [*tokens, example.rewards]
        answer = row.get("answer") if row.get("completion") is None else None
        is_question = answer is not None and row["prompt"] == f"{row.get('question')}\n"
        if is_question and not layouts.is_written(answer):  # hash it as `completion`, like a text answer
            row = row | {"completion": str(answer)}
        if not isinstance(row["prompt"], list):
            return _dumps([sorted(row.items()), *tokens]).encode()
        columns = ", ".join(f"[{_dumps(name)}, {self._json(value)}]" for name, value in sorted(row.items()))
        return f"[[{columns}], {_dumps(tokens)[1:]}".encode()

    def _json(self, value: Any) -> str:
        if text := self._texts.get(id(value)):
            return text
        if isinstance(value, list) and value and isinstance(value[0], dict):
            text = f"[{', '.join([self._texts.get(id(x)) or self._json(x) for x in value])}]"
        else:
            text = _dumps(value.given if isinstance(value, Converted) else value)
        if isinstance(value, dict) or any(value is column for column in self._row.values()):
            self._texts[id(value)] = text
        return text
