"""Detects a row's layout, such as Alpaca's or ShareGPT's, and adds the standard columns to the row.

The standard columns are `prompt`, `completion`, `chosen` and `rejected`, each a string or a list of
messages, and `text` for plain text.
"""

import math
import re
from collections.abc import Sequence
from decimal import Decimal
from typing import Any

from rlhf_jax.data import conversations, images
from rlhf_jax.data.conversations import Message, Misreading, is_chat, note, parsed, shared, start_of
from rlhf_jax.data.images import ImageReader
from rlhf_jax.errors import UserError

Row = dict[str, Any]
TEXTS = (
    *("prompt", "completion", "chosen", "rejected", "text", "messages"),
    *("question", "answer", "subreddit", "title", "post", "summary"),
)
KNOWN = (*TEXTS, "label", "margin", "reward")
_TURN_TEXTS = ("answers", "history", "passage", "rewrite")  # the text columns of the question rewriting task
# Columns that only some data set formats use. Where unused, they pass unchanged to reward functions.
_OPTIONAL = (
    *("instruction", "input", "output", "history", "system"),  # Alpaca
    *("conversations", "tools", "kto_tag"),  # ShareGPT and LLaMA-Factory
    *("functions", "preferred_output", "non_preferred_output"),  # OpenAI
)
_PROMPTS = ("prompt", "messages", "text", "question", "post", "input_ids", "dialogue")
_UNUSED = ("image", "images", "videos", "audio", "audios", "weight", "tool_choice")
_TURN = "\n\nAssistant:"


def plain_name(name: str) -> str:
    """Normalises a column name: ` Gold Answer` becomes `gold_answer`."""
    return re.sub(r"[\s-]+", "_", name.strip().lower())


class Columns:
    """Renames columns according to `new=old` entries, and normalises the spelling of known column names.

    `text_columns` lists extra CSV or spreadsheet columns to keep as text, even if they look like numbers.
    `required` says that the data must have every column that is renamed.
    """

    def __init__(
        self, mapping: Sequence[str] = (), text_columns: Sequence[str] = (), required: bool = True
    ) -> None:
        self.required = required
        self.renames: dict[str, str] = {}
        for entry in mapping:
            new, _, old = str(entry).partition("=")
            if not new.strip() or not old.strip() or plain_name(old) in self.renames:
                raise UserError(
                    f"data.columns has {entry!r}. Each entry is `new=old`, as in `prompt=instruction`, and "
                    "names another column."
                )
            self.renames[plain_name(old)] = new.strip()
        self.known = {*KNOWN, "instruction", "conversations", "preferred_output", *self.renames}
        self.joins_input = self.renames.get("instruction") == "prompt" and "input" not in self.renames
        self.text_columns = sorted(plain_name(str(name)) for name in text_columns)

    def texts_among(self, names: Sequence[str]) -> set[str]:
        """Returns the columns among `names` that must stay text, even if their cells look like numbers."""
        renamed = {name: plain_name(self.renames.get(name, name)) for name in names}
        texts = {*TEXTS, *_TURN_TEXTS, "instruction", "system", *self.text_columns}
        if self.joins_input:
            texts.add("input")
        if "instruction" in renamed.values() and not {*renamed.values()} & {*_PROMPTS}:  # Alpaca's layout
            texts |= {"input", "output"}
        return {name for name, new in renamed.items() if new in texts or name in self.text_columns}

    def __call__(self, row: Row) -> Row:
        renamed: Row = {}
        for name, value in row.items():
            plain = plain_name(name)
            new = self.renames.get(plain, plain if plain in KNOWN else name)
            if new in renamed:
                raise UserError(f"two columns would be called `{new}`. Rename one in data.columns.")
            renamed[new] = value
        return renamed


def standard(row: Row, template: str, read_image: ImageReader | None, joins_input: bool) -> Row:
    """Adds the standard columns to a row. `template` is the chat template, which may define extra roles.

    Without `read_image`, the model reads no images, and a column of them only goes to reward functions.
    `joins_input` means that the prompt is Alpaca's `instruction` renamed, so the `input` is appended to it.
    """
    optional = _optional(row)  # each helper below pops the columns it uses, leaving the unused ones
    if joins_input and isinstance(row.get("prompt"), str):
        row = row | {"prompt": _with_input(row["prompt"], optional)}
    for name in ("prompt", "completion", "chosen", "rejected"):
        if row.get(name) is not None:
            row = row | {name: conversations.text_or_chat(row[name], name, template)}
    sides_hold_prompt = is_chat(row.get("chosen")) and row["chosen"][0]["role"] != "assistant"
    if all(row.get(name) is None for name in _PROMPTS) and not sides_hold_prompt:
        row = row | _other_layout(row, optional, template)
    if row.get("messages") is not None:
        row = row | {"messages": conversations.chat(row["messages"], "messages", template)}
    for layout in (_comparison, _steps, _question, _chat, _implicit_prompt):
        row = row | layout(row)
    for addition in (_system, _tools, _kto_tag):
        row = row | addition(row, optional)
    # Reward functions already get an argument called `completions`, so this column is renamed to `steps`.
    if "completions" in row and "labels" in row:
        row["steps"] = row.pop("completions")
    row = row | images.attached(row, read_image) if read_image else row
    rest = {name: x for name, x in row.items() if not (read_image and name in ("image", "images"))}
    _refuse_media(rest)
    _note_unused(rest, optional)
    return row


def subject(row: Row) -> object:
    """Returns a grouping key that is equal for rows with the same prompt."""
    if text := row.get("prompt") or row.get("post") or row.get("text"):
        return text
    turns, ids, prompt_length = (row.get(name) for name in ("dialogue", "input_ids", "prompt_length"))
    return turns[0] if turns else ids and ids[:prompt_length]


def prompt_form(given: Row, row: Row) -> str:
    """Describes the format of a row's prompt, for the warning about a data set that mixes formats.

    `given` is the same row before the standard columns were added.
    """
    if isinstance(row.get("prompt"), list):
        return "a chat"
    implicit = isinstance(given.get("chosen"), str) and given["chosen"] != row["chosen"]
    return "the start of both sides" if implicit else "a text without a chat template"


def has_only(row: Row, name: str) -> bool:
    """Returns True if the row has the column `name`, but no `prompt`, `text` or `post` to use instead."""
    return row.get(name) is not None and all(row.get(text) is None for text in ("prompt", "text", "post"))


def as_prompt(row: Row) -> Row:
    """Uses a row's `text` as its prompt. A `Human:` / `Assistant:` transcript is split at its last reply."""
    text = row.get("text")
    if row.get("prompt") is not None or not isinstance(text, str):
        return row
    end = _last_turn(text)
    return row | ({"prompt": text[:end], "completion": text[end:]} if end else {"prompt": text})


def as_messages(row: Row, name: str) -> list[Message]:
    """Returns the column `name` as a list of messages. A string becomes a single assistant message."""
    if isinstance(row[name], str):
        return [{"role": "assistant", "content": row[name]}]
    if not is_chat(row[name]):
        raise UserError(f"`{name}` must be a string, or a list of messages with `role` and `content`.")
    return row[name]


def is_text_or_number(answer: object) -> bool:
    return isinstance(answer, str | int | float | Decimal) and not isinstance(answer, bool)


def _optional(row: Row) -> Row:
    """Returns the row's non-null columns that only some data set formats use, such as Alpaca's `input`."""
    named = ((plain_name(name), value) for name, value in row.items() if name not in KNOWN)
    return {name: value for name, value in named if name in _OPTIONAL and value is not None}


def _other_layout(row: Row, optional: Row, template: str) -> Row:
    """Returns the standard columns of a ShareGPT or Alpaca row, or of a LLaMA-Factory or OpenAI pair."""
    if row.get("chosen_messages") is not None and row.get("chosen") is None:
        names = {side: f"{side}_messages" for side in ("chosen", "rejected")}
        return {side: conversations.chat(row.get(name), name, template) for side, name in names.items()}
    if "conversations" in optional:
        columns = {"messages": conversations.chat(optional.pop("conversations"), "conversations", template)}
        if tools := optional.pop("tools", None):
            columns["tools"] = conversations.tools(tools, "tools", bare=True)
        return columns
    if "preferred_output" in optional:
        return _openai_pair(optional, template)
    return _alpaca(row, optional) if "instruction" in optional else {}


def _openai_pair(optional: Row, template: str) -> Row:
    """Converts a row of OpenAI's preference format, whose `input` holds the messages and the tools."""
    request = parsed(optional.pop("input", None), "`input`")
    if not isinstance(request, dict):
        raise UserError(f"`input` is {request!r:.40}, but must be an object with `messages`.")
    for name, value in request.items():
        if name in ("tools", "functions"):
            optional[name] = value
        elif name != "messages" and value not in (None, True):
            note(f"`input.{name}` is not used.")
    sides = {"chosen": "preferred_output", "rejected": "non_preferred_output"}
    columns = {new: conversations.chat(optional.pop(old, None), old, template) for new, old in sides.items()}
    return columns | {"prompt": conversations.chat(request.get("messages"), "input.messages", template)}


def _alpaca(row: Row, optional: Row) -> Row:
    """Converts an Alpaca row to a chat, as LLaMA-Factory does. Replies in `history` are trained on too."""
    history = parsed(optional.pop("history", None) or [], "`history`")
    if not (isinstance(history, list) and all(isinstance(x, list | tuple) and len(x) == 2 for x in history)):
        raise UserError(f"`history` must be a list of [instruction, output] pairs, not {history!r:.40}.")
    texts = [_text(text, "history") for pair in history for text in pair]
    texts.append(_with_input(_text(optional.pop("instruction"), "instruction"), optional))
    if not texts[-1].strip():
        raise UserError("`instruction` is empty.")
    if answered := "output" in optional and row.get("chosen") is None:
        texts.append(_text(optional.pop("output"), "output"))
    if row.get("context"):
        note(
            Misreading(
                "the row has a `context` beside its `instruction`. To add it to the prompt, set data.columns "
                "= ('input=context',). To leave it out, give it another name, as in ('unused=context',)."
            )
        )
    messages = [{"role": ("user", "assistant")[i % 2], "content": text} for i, text in enumerate(texts)]
    return {"messages" if answered else "prompt": messages}


def _with_input(instruction: str, optional: Row) -> str:
    return "\n".join(filter(None, [instruction, _text(optional.pop("input", ""), "input")]))


def _text(value: object, name: str) -> str:
    if not isinstance(value, str):
        raise UserError(f"`{name}` has {value!r:.40}, which is not a text.")
    return value


def _comparison(row: Row) -> Row:
    """Converts a row of OpenAI's summarisation feedback data (two summaries and a choice) to a pair."""
    if not isinstance(info := row.get("info"), dict) or "summaries" not in row:
        return {}
    try:
        first, second = (f" {summary['text'].strip()}" for summary in row["summaries"])
        chosen, rejected = {0: (first, second), 1: (second, first)}[row["choice"]]
    except (AttributeError, KeyError, TypeError, ValueError):
        raise UserError("a comparison needs two `summaries` with `text`, and a `choice` of 0 or 1.") from None
    if info.get("post") is None and info.get("article"):
        title, article = (_text(info.get(name), f"info.{name}") for name in ("title", "article"))
        query = {"prompt": f"TITLE: {title}\n\n{article}\n\nTL;DR:"}
    else:
        query = {name: info.get(name) for name in ("subreddit", "title", "post")}  # type: ignore[misc]
    return query | {"chosen": chosen, "rejected": rejected}


def _steps(row: Row) -> Row:
    """Joins TRL's stepwise supervision into one completion, labelled good only if every step is good."""
    steps, labels = row.get("completions"), row.get("labels")
    if not (isinstance(steps, list) and isinstance(labels, list) and all(isinstance(x, str) for x in steps)):
        return {}
    if len(labels) != len(steps) or not all(label in (False, True) for label in labels):
        raise UserError(f"`labels` must have a boolean for each of the `completions`, but is {labels!r:.40}.")
    return {"completion": "".join(f"\n{step}" for step in steps), "label": all(labels)}


def _question(row: Row) -> Row:
    """Uses `question` as the prompt. Uses `answer` as the completion if it is a string or a number.

    An `answer` of another type, such as a list of aliases, is only passed to reward functions.
    """
    if row.get("prompt") is not None or not isinstance(row.get("question"), str):
        return {}
    answer = row.get("answer") if row.get("completion") is None else None
    if isinstance(answer, float) and not math.isfinite(answer):
        raise UserError(f"`answer` is {answer}. Fill it in, or remove the row.")
    completion = {"completion": f"{answer}"} if is_text_or_number(answer) else {}
    return {"prompt": f"{row['question']}\n"} | completion


def _chat(row: Row) -> Row:
    """Derives the prompt and the completion from the `messages` column.

    The last assistant message is the completion, and the earlier messages are the prompt. If the row gives
    its response in `completion` or `chosen` instead, `messages` is only the prompt.
    """
    if (messages := row.get("messages")) is None:
        return {}
    end = len(messages) - (messages[-1]["role"] == "assistant")
    if (chosen := row.get("chosen")) is not None:
        if row.get("prompt") is not None or (is_chat(chosen) and chosen[0]["role"] != "assistant"):
            return {}
        return {"prompt": messages[:end] if _repeats(chosen, messages[end:]) else messages}
    if row.get("completion") is not None and end == len(messages):
        messages = messages + as_messages(row, "completion")
        return {"messages": messages, "prompt": messages[:end], "completion": messages[end:]}
    for name in ("prompt", "completion"):
        if row.get(name) and not _repeats(row[name], messages):
            note(f"`{name}` is not used, as the row has `messages`.")
    return {"prompt": start_of(messages, end), "completion": messages[end:] or None}


def _repeats(value: object, messages: list[Message]) -> bool:
    """Returns True if `value` (a string or a chat) only repeats texts that are already in `messages`."""
    texts = [message["content"] for message in value] if is_chat(value) else [value]
    known = {message["content"].strip() for message in messages}
    return all(isinstance(text, str) and text.strip() in known for text in texts)


def _implicit_prompt(row: Row) -> Row:
    """Splits off the common prefix of `chosen` and `rejected` as the prompt of the preference pair."""
    prompt, chosen, rejected = (row.get(name) for name in ("prompt", "chosen", "rejected"))
    if is_chat(chosen) and is_chat(rejected) and (not is_chat(prompt) or chosen[: len(prompt)] == prompt):
        end = shared(chosen[:-1], rejected[:-1])
        if not end and isinstance(prompt, str):
            if not prompt.strip():
                raise UserError("the pair's `prompt` is empty. Fill it in, or remove the row.")
            return {"prompt": [{"role": "user", "content": prompt}]}
        prompt = start_of(chosen, end)
    elif prompt is None and "post" not in row and isinstance(chosen, str) and isinstance(rejected, str):
        prefix = chosen[: shared(chosen, rejected)]
        if not (end := _last_turn(prefix)) and (empty := row.keys() & {"prompt", "question", "instruction"}):
            raise UserError(f"the pair's `{min(empty)}` is empty. Fill it in, or remove the row.")
        if not end and (whole_words := re.match(r".*\S(?=\s)", prefix, re.DOTALL)):
            end = whole_words.end()
        prompt = chosen[:end]
    else:
        return {}
    if not end:
        raise UserError("`chosen` and `rejected` do not start alike, so they hold no prompt. Add a `prompt`.")
    return {"prompt": prompt, "chosen": chosen[end:], "rejected": rejected[end:]}


def _system(row: Row, optional: Row) -> Row:
    """Prepends the `system` column to the prompt as a system message, unless the prompt already has one.

    A string prompt is first converted to a user message.
    """
    system, prompt = optional.get("system"), row.get("prompt")
    if isinstance(prompt, str) and isinstance(system, str) and system.strip():
        if not prompt.strip():
            raise UserError("the prompt is empty.")
        user_text = row["question"] if prompt == f"{row.get('question')}\n" else prompt
        prompt = [{"role": "user", "content": user_text}]
    if system is None or not is_chat(prompt):
        return {}
    message = {"role": "system", "content": _text(system, "system")}
    if not system.strip() or prompt[0]["role"] in ("system", "developer"):
        if _repeats(system, prompt[:1]):
            del optional["system"]
        return {}
    del optional["system"]
    columns = {"messages": [message, *row["messages"]]} if row.get("messages") else {}
    return columns | {"prompt": type(prompt)([message, *prompt])}


def _tools(row: Row, optional: Row) -> Row:
    """Collects the row's tool definitions from `tools` and from `functions`, OpenAI's older name."""
    if not is_chat(row.get("prompt")):
        return {}
    columns: Row = {}
    for name in ("tools", "functions"):
        if value := optional.pop(name, None):
            columns.setdefault("tools", []).extend(conversations.tools(value, name, bare=name == "functions"))
    return columns


def _kto_tag(row: Row, optional: Row) -> Row:
    if "kto_tag" not in optional or row.get("label") is not None:
        return {}
    if (tag := optional.pop("kto_tag")) not in (False, True):
        raise UserError(f"`kto_tag` is {tag!r:.40}, not a boolean.")
    return {"label": bool(tag)}


def _refuse_media(row: Row) -> None:
    """Raises if the row has an image, video or audio column and its prompt has a tag such as `<image>`."""
    for kind in ("image", "video", "audio"):
        if (row.get(kind) or row.get(f"{kind}s")) and f"<{kind}>" in str(row.get("prompt")):
            raise UserError(f"the prompt refers to the row's <{kind}>, which this model cannot be given.")


def _note_unused(row: Row, optional: Row) -> None:
    # The question rewriting task reads `history`, so do not warn that it is unused if there is a `question`.
    if row.get("question") is not None:
        optional.pop("history", None)
    unused = optional | {name: row[name] for name in _UNUSED if row.get(name) is not None}
    if not isinstance(row.get("prompt"), list) and row.get("chat_template_kwargs"):
        unused["chat_template_kwargs"] = True
    if row.get("parallel_tool_calls") is False:
        unused["parallel_tool_calls"] = True
    for name, value in unused.items():
        if value not in ("", []):
            reason = "by this model, which is given only text" if "image" in name else "in this layout"
            note(f"`{name}` is not used {reason}. Only reward functions get it.")


def _last_turn(text: str) -> int:
    """Returns the index where the last reply of a `Human:` / `Assistant:` transcript starts, or else 0."""
    return text.rindex(_TURN) + len(_TURN) if text.lstrip().startswith("Human:") and _TURN in text else 0
