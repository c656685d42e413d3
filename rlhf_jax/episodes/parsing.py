"""Reads the tool calls in a turn of the model. Each parser raises ValueError at a malformed call."""

import contextlib
import functools
import json
import re
from collections.abc import Callable
from typing import Any

from rlhf_jax.data.conversations import Message

# (the turn's text with its special tokens, the prompt's text, the tools' schemas) -> the assistant's message
Parser = Callable[[str, str, list], Message]
_TAGGED = re.compile(r"\n?<tool_call>(.*?)(</tool_call>\s*|\Z)", re.DOTALL)


def parser_for(tokenizer: Any, example: str) -> Parser | None:
    """`example` is a chat with tools and a call, as the template writes it."""
    if getattr(tokenizer, "response_template", None):
        return functools.partial(_by_transformers, tokenizer)
    if re.search(r'<tool_call>\s*\{"name".*"arguments"', example):
        return _tagged
    if re.search(r"<tool_call>\s*<function=", example):
        return functools.partial(_tagged, read=_function_tags)
    return _bare if re.search(r'\{"name": "\w+", "parameters"', example) else None


def _by_transformers(tokenizer: Any, text: str, prompt: str, schemas: list) -> Message:
    message = tokenizer.parse_response(text, prefix=prompt, tools=schemas) or {}
    calls = [
        _call(x.get("function") if isinstance(x, dict) else x) for x in message.pop("tool_calls", None) or ()
    ]
    return message | _message(message.get("content") or "", calls)


def _tagged(
    text: str, prompt: str, schemas: list, read: Callable = lambda call, _: json.loads(call)
) -> Message:
    """Qwen and SmolLM3: each call is between tags, after any reasoning."""
    thought = {}
    if text.lstrip().startswith("<think>") or prompt.rstrip().endswith("<think>"):
        reasoning, _, text = text.partition("</think>")
        thought, text = {"reasoning_content": reasoning.replace("<think>", "", 1).strip()}, text.lstrip()
    found = _TAGGED.findall(text)
    if not all(end for _, end in found):
        raise ValueError("a call has no closing tag")
    return _message(_TAGGED.sub("", text), [_call(read(call, schemas)) for call, _ in found]) | thought


def _function_tags(text: str, schemas: list) -> dict[str, Any]:
    """Qwen3.5: a tag for each argument. A value is JSON, unless the schema says that it is a string."""
    if not (call := re.fullmatch(r"\s*<function=([^>\n]+)>(.*)</function>\s*", text, re.DOTALL)):
        raise ValueError("a call names no function")
    tool: dict = next((x["function"] for x in schemas if x["function"]["name"] == call[1]), {})
    known, arguments = tool.get("parameters", {}).get("properties", {}), {}
    for name, value in re.findall(r"<parameter=([^>\n]+)>\n?(.*?)\n?</parameter>", call[2], re.DOTALL):
        arguments[name] = value
        if known.get(name, {}).get("type") != "string":
            with contextlib.suppress(ValueError):  # the tool then gets the text
                arguments[name] = json.loads(value.lower() if value in ("True", "False") else value)
    return {"name": call[1], "arguments": arguments}


def _bare(text: str, prompt: str, schemas: list) -> Message:
    """Llama 3: the turn ends in one JSON object."""
    if not (start := re.search(r'\{\s*("type":\s*"function",\s*)?"name":\s*"[^"]+",\s*"parameters"', text)):
        return _message(text, [])
    call, _ = json.JSONDecoder().raw_decode(text, start.start())
    return _message(text[: start.start()], [_call(call, "parameters")])


def _call(call: Any, arguments: str = "arguments") -> dict[str, Any]:
    if not (
        isinstance(call, dict)
        and isinstance(call.get("name"), str)
        and isinstance(call.get(arguments, {}), dict)
    ):
        raise ValueError("a call needs a name, and an object as its arguments")
    return {"type": "function", "function": {"name": call["name"], "arguments": call.get(arguments, {})}}


def _message(content: str, calls: list) -> Message:
    return {"role": "assistant", "content": content} | ({"tool_calls": calls} if calls else {})
