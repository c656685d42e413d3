"""Stop strings as an automaton over tokens, so that decoding finds them without leaving the device."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from rlhf_jax.errors import UserError

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

MAX_BYTES = 256  # limit on the total length of the stop strings
MATCHED = 0  # the absorbing state, reached once a stop string has matched
START = 1


@dataclass(frozen=True, eq=False)
class StopStrings:
    strings: tuple[str, ...]
    table: np.ndarray  # [states, V]: the automaton's next state, given its state and a token

    @classmethod
    def build(
        cls, strings: Sequence[str], tokenizer: "PreTrainedTokenizerBase", vocab_size: int
    ) -> "StopStrings":
        """Builds an automaton that matches a string under any tokenisation, even inside a single token."""
        if not all(isinstance(text, str) and text for text in strings):
            raise UserError(f"generation.stop_strings is {strings!r}. Give non-empty strings, in quotes.")
        targets = tuple(text.encode() for text in strings)
        if sum(map(len, targets)) > MAX_BYTES:
            raise UserError(f"generation.stop_strings may hold {MAX_BYTES} bytes in all. Shorten them.")
        by_byte, pieces = _byte_automaton(targets), _token_bytes(tokenizer, vocab_size)
        lengths = np.array([len(piece) for piece in pieces])
        text, starts = np.frombuffer(b"".join(pieces), np.uint8), np.cumsum(lengths) - lengths
        table = np.repeat(np.arange(len(by_byte), dtype=np.int16)[:, None], vocab_size, axis=1)
        for offset in range(lengths.max()):
            longer = np.flatnonzero(lengths > offset)
            table[:, longer] = by_byte[table[:, longer], text[starts[longer] + offset]]
        return cls(tuple(strings), table)

    def cut(self, text: str) -> str:
        """Returns the text before the first stop string."""
        return re.split("|".join(map(re.escape, self.strings)), text, maxsplit=1)[0]


def _byte_automaton(targets: tuple[bytes, ...]) -> np.ndarray:
    """Returns the transition table [states, 256] of an automaton that finds the `targets` in bytes.

    Each state stands for the longest prefix of a target that the text read so far ends with.
    """
    starts = sorted({target[:n] for target in targets for n in range(len(target))}, key=len)
    states = {start: state for state, start in enumerate(starts, START)}
    table = np.full((len(states) + 1, 256), START, np.int16)
    table[MATCHED] = MATCHED
    for start, state in states.items():
        for byte in set(b"".join(targets)):
            text = start + bytes([byte])
            longest = next(text[n:] for n in range(len(text) + 1) if text[n:] in states)
            table[state, byte] = MATCHED if text.endswith(targets) else states[longest]
    return table


def _token_bytes(tokenizer: "PreTrainedTokenizerBase", vocab_size: int) -> list[bytes]:
    """Returns the bytes that each token adds to a text. A token may hold only part of a UTF-8 character."""
    names = tokenizer.convert_ids_to_tokens(list(range(min(len(tokenizer), vocab_size))))
    added = tokenizer.get_added_vocab()
    # Byte-level BPE spells a printable byte as itself, and the other bytes as code points from U+0100 up.
    printable = [*range(33, 127), *range(161, 173), *range(174, 256)]
    byte_of = {chr(byte): byte for byte in printable}
    byte_of |= {chr(256 + i): byte for i, byte in enumerate(sorted(set(range(256)) - set(printable)))}
    byte_level = all(set(name or "") <= byte_of.keys() or name in added for name in names)

    def piece(name: str) -> bytes:
        if name in added:
            return name.encode()
        if byte_level:
            return bytes(byte_of[letter] for letter in name)
        fallback = re.fullmatch(r"<0x([0-9A-F]{2})>", name)  # SentencePiece's byte fallback tokens
        return bytes.fromhex(fallback[1]) if fallback else name.replace("\u2581", " ").encode()

    return [piece(name or "") for name in names] + [b""] * (vocab_size - len(names))
