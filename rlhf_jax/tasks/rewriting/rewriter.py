"""The rewriter's prompt: the last few utterances, each after its speaker's token, and then `<bos>`."""

import bisect
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from rlhf_jax.data.encoding import Encoder, Example
from rlhf_jax.data.layouts import Row
from rlhf_jax.errors import UserError
from rlhf_jax.tasks.rewriting.turns import subject, turns

ASKER, ANSWERER, START = TOKENS = ("<speaker1>", "<speaker2>", "<bos>")
TYPE_MARKERS = (f"{ASKER}=0", f"{ANSWERER}=1", f"{START}=1")


def prompt_of(utterances: Sequence[str]) -> str:
    """Prefixes each utterance with its speaker's token. Speakers alternate, and the asker comes last."""
    count = len(utterances)
    return "".join((ANSWERER, ASKER)[(count - i) % 2] + text for i, text in enumerate(utterances)) + START


def prepare(turn: Row, count_tokens: Callable[[str], int], limit: int) -> tuple[Row, bool]:
    """Builds the prompt. If it is too long, drops the oldest words, to keep the question at the end."""
    utterances = turn["utterances"]
    starts = [(0, 0)]  # (utterance, character) of each word
    for i, text in enumerate(utterances):
        starts += [(i, at) for at in range(len(text)) if (text[at - 1] == " " if at else i > 0)]

    def from_word(start: tuple[int, int]) -> str:
        return prompt_of([utterances[start[0]][start[1] :], *utterances[start[0] + 1 :]])

    def fits(start: tuple[int, int]) -> bool:
        return count_tokens(from_word(start)) <= limit

    dropped = 0 if fits(starts[0]) else bisect.bisect_left(starts, True, hi=len(starts) - 1, key=fits)
    return turn | {"prompt": from_word(starts[dropped]), "completion": turn["rewrite"]}, dropped > 0


@dataclass(frozen=True)
class RewriterEncoder(Encoder):
    """Encodes each turn of a conversation as a separate example."""

    history_length: int = 3  # in utterances, including the question
    needs_passage: bool = False

    def __call__(self, row: Row, where: str) -> list[Example]:
        examples = []
        for turn in with_passages(row) if self.needs_passage else turns(row):
            if self.kind == "demonstrations" and turn["rewrite"] is None:
                raise UserError(f"turn {turn['turn_id']} has no `rewrite` to train on. Try CANARD or QReCC.")
            utterances = [*turn["heading"], *turn["history"], turn["question"]]
            encoded = super().__call__(turn | {"utterances": utterances[-self.history_length :]}, where)
            examples += [example._replace(subject=subject(turn)) for example in encoded]
        return examples


def with_passages(row: Row) -> list[Row]:
    parsed = turns(row)
    if any(turn["passage"] is None for turn in parsed):
        raise UserError("the row has no `passage` for the reader to answer from. Try CoQA or QuAC.")
    return parsed
