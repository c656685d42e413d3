"""Detects what a chat template omits, allowing for trimmed text, moved reasoning and quoted values."""

import json
import re
from collections.abc import Iterator, Mapping
from typing import Any

from rlhf_jax.data.conversations import Message, tool_name
from rlhf_jax.data.notes import note


def in_reply(template: str, message: Message, reply: str) -> str | None:
    """Describes the text or tool call of `message` that the rendered `reply` lacks, or returns None."""
    calls = message.get("tool_calls", [])
    if calls and "tool_calls" not in template:
        return "writes no tool calls"
    for call in calls:
        if not all(_written(value, reply) for value in _values([*call["function"].values()])):
            return f"leaves out the call of `{tool_name(call)}`, or some of its arguments"
    for part in re.split("</?think>", message["content"]):
        if part.strip() not in reply:
            return f"leaves out its text {part.strip()!r:.40}" + (" beside a tool call" if calls else "")
    for key in ("reasoning_content", "name"):
        if message.get(key, "").strip() not in reply:
            note(f"the chat template does not write the `{key}` of a reply, so it is not trained.")
    return None


def note_in_prompt(template: str, messages: list[Message], options: Mapping[str, Any], prompt: str) -> None:
    for name in options:
        if name not in template:
            note(f"the chat template does not use `{name}`.")
    names = filter(None, map(tool_name, options.get("tools") or []))
    if "tools" in template and not all(_written(name, prompt) for name in names):
        note("the chat template leaves out some of the `tools`.")
    for message in messages:
        role, text = message["role"], message["content"]
        if not _written(text.rpartition("</think>")[2] if role == "assistant" else text, prompt):
            note(f"the chat template leaves the text of a message with the role {role!r} out of the prompt.")
        if role == "user" and not _written(message.get("name", ""), prompt):
            note("the chat template does not write the `name` of a user.")
        for call in message.get("tool_calls", []):
            if "tool_calls" not in template or not _written(call["function"]["name"], prompt):
                note("the chat template leaves tool calls out of the prompt.")


def _written(value: str, text: str) -> bool:
    if (value := value.strip()) in text:
        return True
    quoted = json.dumps(value, ensure_ascii=False), json.dumps(value), repr(value)
    return any(form[1:-1] in text for form in quoted)


def _values(value: object) -> Iterator[str]:
    """Yields the keys, strings and numbers in a JSON value, as strings."""
    if isinstance(value, dict | list):
        for item in [*value, *value.values()] if isinstance(value, dict) else value:
            yield from _values(item)
    elif type(value) in (str, int, float):
        yield str(value)
