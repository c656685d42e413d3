"""Turns a row into the examples that a method needs: prompts, demonstrations, pairs and so on."""

import math
import sys
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Literal, NamedTuple

import numpy as np

from rlhf_jax.data import action_rewards, layouts, tokens
from rlhf_jax.data.context import Context
from rlhf_jax.data.conversations import is_begun, is_chat
from rlhf_jax.data.layouts import Row
from rlhf_jax.data.long_texts import length
from rlhf_jax.data.notes import Misreading, note
from rlhf_jax.data.tokens import Tokens
from rlhf_jax.data.truncation import ChatCutter
from rlhf_jax.errors import UserError
from rlhf_jax.hf.pretrained import Pretrained

Kind = Literal["prompts", "demonstrations", "pairs", "episodes", "labelled"]
# (row, token counter, prompt limit) -> (the row with its `prompt`, whether the prompt was shortened to fit)
Prepare = Callable[[Row, Callable[[str], int], int], tuple[Row, bool]]
_Untruncated = tuple[Row, list[int], list[Tokens]]  # an example's row, prompt ids and responses
ASSUMED_LENGTHS = 512, 256  # (prompt, response) lengths to plan for when there are no data or limits
_BAD_LABELS = ("no", "bad", "rejected", "undesirable", "incorrect", "wrong")


class Dropped(UserError):
    """Raised to skip a row, with the reason as its message. The row is counted, and the run continues."""


class Example(NamedTuple):
    row: Row
    where: str
    prompt: list[int]
    responses: list[list[int]]  # empty, one demonstration, or the chosen and the rejected response
    trained: list[list[bool]]
    prompt_cut: int  # tokens lost to truncation
    response_cut: int  # the same, for the longest response
    subject: str | None = None  # groups examples that must stay in one split; None means the row's prompt
    rewards: list[float] | None = None  # per response token, if an episode's `reward` is a list


@dataclass(frozen=True)
class Encoder:
    model: Pretrained
    kind: Kind
    prepare: Prepare
    prompt_limit: int | None = None  # None disables truncation
    response_limit: int | None = None
    side: str = "left"
    context: Context = field(default_factory=Context)
    legacy: bool = False  # see `data.legacy_tokens`
    abridges: bool = True  # whether tokenisation may skip the middle of a very long text

    @property
    def longest(self) -> tuple[int, int]:
        """The lengths of a prompt and a response to plan for when there is no data to measure."""
        prompt, response = ASSUMED_LENGTHS
        return self.prompt_limit or prompt, 0 if self.kind == "prompts" else self.response_limit or response

    @property
    def opening(self) -> list[int]:
        """The token ids that every response starts with, such as BART's `<s>`."""
        return [] if self.legacy else tokens.opening(self.model)

    def describe(self, index: np.ndarray, read: int) -> str:
        """Returns a one-line summary of the examples in `index` (an `Examples.index`), of `read` in all."""
        kind = "labelled completions" if self.kind == "labelled" else self.kind
        line = f"{len(index):,} {kind}" + (f" of the {read:,} read" if read > len(index) else "")
        if self.prompt_limit:
            line += f", {(index['prompt_cut'] > 0).sum():,} prompts cut to {self.prompt_limit} tokens"
        if self.response_limit and self.kind != "prompts":
            line += f", {(index['response_cut'] > 0).sum():,} completions cut to {self.response_limit} tokens"
        return f"{line}; the longest has {(index['prompt'] + index['response']).max():,} tokens"

    def __call__(self, row: Row, where: str) -> list[Example]:
        """Tokenises a row with the standard columns. `prepare` formats the prompt; excess is truncated."""
        row = layouts.as_prompt(row) if self.kind == "prompts" else row
        prepared, shortened = self.prepare(row, self._count, self.prompt_limit or sys.maxsize)
        examples, limit = [], self.response_limit
        for (columns, prompt, sides), rewards in self._with_rewards(prepared):
            full_length = length(prompt)
            if shortened:
                full_length = self._count(self.prepare(row, len, sys.maxsize)[0]["prompt"])
            if self.prompt_limit and len(prompt) > self.prompt_limit:
                columns, prompt = self._cut(columns, prompt, self.prompt_limit)
            responses = [x.response[:limit] if limit else x.response for x in sides]
            excess = max([0, *(length(x.response) - limit for x in sides if limit)])
            cuts, trained = (full_length - length(prompt), excess), [x.trained[:limit] for x in sides]
            examples.append(Example(columns, where, prompt, responses, trained, *cuts, rewards=rewards))
        return examples

    def _cut(self, row: Row, prompt: list[int], limit: int) -> tuple[Row, list[int]]:
        """Truncates a prompt's token ids. The row keeps the full prompt, which reward functions see."""
        if self.legacy or not is_chat(row["prompt"]):
            return row, tokens.truncate(self.model, prompt, limit, self.side)
        cutter = ChatCutter(partial(self._encode, options=tokens.template_options(row)), limit, self.side)
        if (kept := cutter(row["prompt"], length(prompt))) is None:
            raise Dropped("its system message, tools and template alone exceed data.max_prompt_length")
        return row, kept.ids

    def _with_rewards(self, row: Row) -> list[tuple[_Untruncated, list[float] | None]]:
        """Returns the row's examples, each with its per-token rewards, or None if the row lists none."""
        if self.kind != "episodes" or (rewards := action_rewards.listed(row)) is None:
            return [(x, None) for x in getattr(self, f"_{self.kind}")(row)]
        episodes = replace(self, abridges=False)._episodes(row)  # so that token counts are exact
        sides = [side for _, _, (side,) in episodes]
        if row.get("chosen") is not None and row.get("rejected") is not None:
            note("`reward` is not used, as the sides of a pair have the returns 1 and -1.")
        elif any(side.response for side in sides):  # a bare prompt has no actions
            return list(
                zip(episodes, action_rewards.aligned(rewards, sides, self.response_limit), strict=True)
            )
        return [(x, None) for x in episodes]

    @property
    def _keep(self) -> int | None:
        """The token count above which a text is always truncated or refused; None if `abridges` is off."""
        response = 0 if self.kind == "prompts" else self.response_limit or self.context.response
        return max(self.prompt_limit or self.context.prompt, response) if self.abridges else None

    def _encode(self, prompt: str | list, options: tokens.Options = None) -> list[int]:
        return tokens.encode(self.model, prompt, options, self._keep)

    def _count(self, prompt: str) -> int:
        return length(self._encode(prompt))

    def _prompts(self, row: Row) -> list[_Untruncated]:
        if layouts.has_only(row, "input_ids") or layouts.has_only(row, "dialogue"):
            return [(columns, prompt, []) for columns, prompt, _ in self._episodes(row)[:1]]
        _require(row, "prompt")
        prompt = self._encode(row["prompt"], tokens.template_options(row))
        return [(_with_reference(row), prompt, [])]

    def _demonstrations(self, row: Row) -> list[_Untruncated]:
        if row.get("prompt") is None and row.get("completion") is None and isinstance(row.get("text"), str):
            if not row["text"].strip():
                raise Dropped("its text is empty")
            text = tokens.plain_text(self.model, row["text"], self._keep)
            return [(row | {"prompt": "", "completion": row["text"]}, text.prompt, [text])]
        row = _with_reference(row)
        whole_chat = is_chat(row.get("messages")) and row.get("chosen") is None
        _require(row, "prompt", *([] if whole_chat else ["completion"]))
        if self.kind == "demonstrations":  # an episode keeps a bad completion, with reward 0
            _check_label(row)
        if not is_chat(row["prompt"]) and not whole_chat:
            return [(row, (side := self._side(row, "completion")).prompt, [side])]
        prompt = [] if whole_chat else row["prompt"]
        rest = layouts.as_messages(row, "messages" if whole_chat else "completion")
        if not (replies := self._replies(row, prompt, rest, self._shared_limits)):
            if any(message["role"] == "assistant" and message.get("weight") == 0 for message in rest):
                raise Dropped("its replies have a `weight` of 0")
            raise UserError("the chat has no assistant's reply, so none of its tokens would be trained.")
        messages = prompt + rest
        starts = [prompt if x.turn == len(prompt) else layouts.start_of(messages, x.turn) for x in replies]
        return [
            (row | {"prompt": start, "completion": [messages[x.turn]]}, x.prompt, [x])
            for start, x in zip(starts, replies, strict=True)
        ]

    @property
    def _shared_limits(self) -> tokens.Limits:
        """The token limits within which a chat's replies share one sequence.

        The later turns of a sequence count as its completion. If only the prompt has a limit, that limit must
        also apply to those turns, or it would never truncate a chat.
        """
        if self.response_limit:
            return tokens.Limits(response=self.response_limit)
        return tokens.Limits(self.prompt_limit or sys.maxsize, self.context.response)

    def _replies(self, row: Row, prompt: list, rest: list, limits: tokens.Limits) -> list[Tokens]:
        options, begun = tokens.template_options(row), bool(prompt) and is_begun(prompt)
        replies = tokens.replies(self.model, prompt + rest, len(prompt), limits, options, self._keep, begun)
        return [x.opened_with(self.opening) for x in replies]

    def _pairs(self, row: Row) -> list[_Untruncated]:
        _require(row, "prompt", "chosen", "rejected")
        margin = row.get("margin")
        if margin is not None and not (type(margin) in (int, float) and math.isfinite(margin)):
            raise UserError(f"`margin` is {margin!r:.40}, not a number.")
        chosen, rejected = self._side(row, "chosen"), self._side(row, "rejected")
        if chosen.prompt != rejected.prompt:
            raise Dropped("its sides differ before the assistant replies")
        if chosen.response[: self.response_limit] == rejected.response[: self.response_limit]:
            within = " within data.max_completion_length" if self.response_limit else ""
            raise Dropped(f"its sides are the same{within}")
        return [(_with_reference(row), chosen.prompt, [chosen, rejected])]

    def _labelled(self, row: Row) -> list[_Untruncated]:
        """Returns completions labelled good or bad. A pair gives one of each, and a chat its last reply."""
        if row.get("chosen") is not None and row.get("rejected") is not None:
            [(row, prompt, (chosen, rejected))] = self._pairs(row)
            return [(row | {"label": True}, prompt, [chosen]), (row | {"label": False}, prompt, [rejected])]
        _require(row, "prompt", "completion", "label")
        if (label := row["label"]) not in (False, True):
            raise UserError(f"`label` is {label!r:.40}. Give true or 1 if it is good, and else false or 0.")
        columns = row | ({"label": True} if label else {"label": False, "completion": None})  # no reference
        return [(columns, (side := self._side(row, "completion")).prompt, [side])]

    def _episodes(self, row: Row) -> list[_Untruncated]:
        """Returns demonstrations of any quality. A bare prompt has no response, and is only for sampling."""
        if layouts.has_only(row, "input_ids"):
            return [self._token_ids(row)]
        if layouts.has_only(row, "dialogue"):
            return self._dialogue(row)
        if row.get("chosen") is not None and row.get("rejected") is not None:
            [(row, prompt, (chosen, rejected))] = self._pairs(row)
            return [(row | {"reward": 1.0}, prompt, [chosen]), (row | {"reward": -1.0}, prompt, [rejected])]
        if all(row.get(name) is None for name in ("completion", "text", "messages")):
            [(row, prompt, _)] = self._prompts(row)
            return [(row, prompt, [Tokens(prompt, [], [])])]
        return self._demonstrations(row)

    def _token_ids(self, row: Row) -> _Untruncated:
        """Splits a pre-tokenised row. The first `prompt_length` ids (by default one) are the prompt."""
        ids, cut = row["input_ids"], 1 if row.get("prompt_length") is None else row["prompt_length"]
        vocab_size = self.model.arch.vocab_size
        if not (isinstance(ids, list) and ids and all(type(i) is int and 0 <= i < vocab_size for i in ids)):
            raise UserError(f"`input_ids` must be a list of token ids below {vocab_size}, not {ids!r:.40}.")
        if self.kind == "prompts" and row.get("prompt_length") is None and len(ids) > 1:
            raise UserError("the row has `input_ids`, but no `prompt_length` to say how many are its prompt.")
        if type(cut) is not int or not 0 < cut <= len(ids):
            raise UserError(f"`prompt_length` is {cut!r:.40}, but must be from 1 to {len(ids)}.")
        side = Tokens(ids[:cut], ids[cut:], [True] * len(ids[cut:]))
        return row | {"prompt": self.model.tokenizer.decode(side.prompt)}, side.prompt, [side]

    def _dialogue(self, row: Row) -> list[_Untruncated]:
        """Tokenises alternating prompts and replies, as in trlX. Seq2seq gets one example per reply."""
        turns = row["dialogue"]
        is_texts = isinstance(turns, list) and all(isinstance(x, str) for x in turns)
        if not is_texts or not turns or len(turns) % 2:
            raise UserError("`dialogue` must be a list of alternating texts, from a prompt to a last reply.")
        examples = []
        for start in range(1, len(turns), 2) if self.model.arch.encoder else [1]:
            rest = turns[start : start + 1] if self.model.arch.encoder else turns[start:]
            parts = [tokens.continuation(self.model, text, self._keep) for text in rest[:-1]]
            parts.append(tokens.completion(self.model, rest[-1], self._keep))
            text, response = "".join(turns[:start]), [token for part in parts for token in part]
            trained = [i % 2 == 0 for i, part in enumerate(parts) for _ in part]
            side = Tokens(self._encode(text), response, trained, reply_lengths=tuple(map(len, parts[::2])))
            side = side.opened_with(self.opening)
            examples.append((row | {"prompt": text, "completion": rest[0]}, side.prompt, [side]))
        return examples

    def _side(self, row: Row, name: str) -> Tokens:
        if is_chat(row["prompt"]):
            replies = self._replies(row, row["prompt"], layouts.as_messages(row, name), tokens.Limits())
            if len(replies) != 1:
                raise Dropped(f"`{name}` is not one sequence of replies under the chat template")
            return replies[0]
        prompt = self._encode(row["prompt"])
        if not isinstance(row[name], str):
            raise UserError(f"`prompt` is a text, so `{name}` must be one too, not {row[name]!r:.40}.")
        ids = tokens.completion(self.model, row[name], self._keep)
        return Tokens(prompt, ids, [True] * len(ids)).opened_with(self.opening)


def _with_reference(row: Row) -> Row:
    """Returns the row with `chosen` as its `completion` (the reference answer), unless it already has one."""
    unchanged = row.get("completion") is not None or row.get("chosen") is None
    return row if unchanged else row | {"completion": row["chosen"]}


def _check_label(row: Row) -> None:
    """Drops a row whose `label` is false. Other labels may be classes, or CarperAI's TL;DR summaries."""
    if (label := row.get("label")) is False:
        raise Dropped("its `label` is false")
    if isinstance(label, str) and label.strip().lower() in ("true", "false"):
        raise UserError(f"`label` is the text {label!r}. Give a boolean, without quotes.")
    if label in (None, 1) or row.get("text") is not None or "shown_text" in row:
        return
    if label in (0, -1) or str(label).strip().lower() in _BAD_LABELS:
        note(
            Misreading(
                f"`label` is {label!r}, which may be a class or may mark a bad completion. Write false for a "
                "bad one. To train every row, rename the column, as in data.columns = ('class=label',)."
            )
        )
    else:
        note("`label` is not a boolean, so the row is trained whatever it says.")


def _require(row: Row, *names: str) -> None:
    if missing := [name for name in names if row.get(name) is None]:
        if missing[0] == "completion" and row.get("question") and row.get("answer") is not None:
            raise UserError(
                f"`answer` is {row['answer']!r:.40}, but must be a text or a number to be trained."
            )
        filled = [name for name, value in row.items() if value is not None]
        raise UserError(
            f"the row has no `{missing[0]}`; its columns are {filled}. Fill it in, or name the column to "
            f"use, as in data.columns = ('{missing[0]}=other',)."
        )
