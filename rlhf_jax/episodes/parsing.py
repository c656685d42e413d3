"""Parses the tool calls in a model's turn, as Transformers' `parse_response` does.

If the tokenizer has a `response_template`, Transformers does the parsing. Most tokenizers have none, and
Transformers 5.0 does not support it, so this module also has its own parser for the common formats. A
property test compares the two parsers. Both raise ValueError on a malformed call.
"""

import functools
import inspect
import itertools
import json
import math
import re
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING

from rlhf_jax.data.conversations import Message

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

Schema = Mapping[str, object]
# Parses a turn into a message. It takes the turn's token ids, the prompt's text and the tools' schemas.
Parser = Callable[[list[int], str, list], Message]

_TAGS = ("<think>", "</think>", "<tool_call>", "</tool_call>")
_BREAK = "\ufdd2"  # a Unicode noncharacter; inserting it into a tag stops the patterns from matching the tag
_PREFILLED_REASONING = re.compile(r"<think>\s*(</think>\s*)?\Z")
_PARAMETER = re.compile(r"<parameter=([^>\n]+)>(.*?)</parameter>", re.DOTALL)


@dataclass(frozen=True)
class CallFormat:
    """How a family of models writes its tool calls."""

    example: str  # a regex that recognises this tool call format in a chat template's output
    opening: str  # a regex for the start of a tool call; its optional group `name` captures the tool's name
    closing: str  # a regex for the end of a tool call; STOP in it stands for the turn's stop token
    is_json: bool = True  # false if each argument is written as text between tags
    has_reasoning: bool = True
    strips_content: bool = True


FORMATS = (
    CallFormat(  # Qwen 2.5, Qwen 3 and SmolLM3
        r'<tool_call>\s*\{"name".*"arguments"', r"\n?<tool_call>", r"</tool_call>\s*", strips_content=False
    ),
    CallFormat(  # Qwen 3.5
        r"<tool_call>\s*<function=",
        r"<tool_call>\s*<function=(?P<name>[^>\n]+)>",
        r"</tool_call>\s*",
        is_json=False,
    ),
    CallFormat(  # Llama 3
        r'\{"name": "\w+", "parameters"',
        r'\{"name":\s*"(?P<name>[^"]+)",\s*"parameters":\s*',
        r"\}STOP\Z",
        has_reasoning=False,
    ),
)


def parser_for(
    tokenizer: "PreTrainedTokenizerBase", example: str, stop_tokens: Collection[int]
) -> Parser | None:
    """Chooses a tool call parser for the model. `example` is a rendered chat that contains a tool call."""
    # `parse_response` has a `tools` parameter from Transformers 5.15 on.
    takes_tools = "tools" in inspect.signature(tokenizer.parse_response).parameters
    if takes_tools and getattr(tokenizer, "response_template", None):
        return functools.partial(_parse_with_transformers, tokenizer)
    call_format = next((x for x in FORMATS if re.search(x.example, example)), None)
    return FormatParser(call_format, tokenizer, stop_tokens) if call_format else None


def _parse_with_transformers(
    tokenizer: "PreTrainedTokenizerBase", ids: list[int], prompt: str, schemas: list
) -> Message:
    message = tokenizer.parse_response(ids, prefix=prompt, tools=schemas) or {}
    calls = message.pop("tool_calls", None) or ()
    functions = [call.get("function", call) if isinstance(call, dict) else call for call in calls]
    return message | _message(message.get("content") or "", list(map(_checked, functions)))


class FormatParser:
    """Parses the turns of a model that writes its calls in one of `FORMATS`."""

    def __init__(
        self, call_format: CallFormat, tokenizer: "PreTrainedTokenizerBase", stop_tokens: Collection[int]
    ) -> None:
        self._format, self._stop_tokens = call_format, stop_tokens
        self._decode = functools.partial(tokenizer.decode, clean_up_tokenization_spaces=False)
        self._tags = {i: x.content for i, x in tokenizer.added_tokens_decoder.items() if x.content in _TAGS}
        reasoning = "|(?P<reasoning><think>)" if call_format.has_reasoning else ""
        self._opening = re.compile(call_format.opening + reasoning)

    def __call__(self, ids: list[int], prompt: str, schemas: list) -> Message:
        stop = self._decode(ids[-1:]) if ids[-1] in self._stop_tokens else ""
        prefilled = _PREFILLED_REASONING.search(prompt) if self._format.has_reasoning else None
        text = (prefilled[0] if prefilled else "") + self._text(ids[:-1] if stop else ids) + stop
        content, reasoning, functions = "", "", []
        # As in Transformers, if a turn has several blocks of text or of reasoning, the last of each is kept.
        for opening, body in self._regions(text, stop):
            if opening is None:
                content = body.removesuffix(stop) or content
            elif opening.groupdict().get("reasoning"):
                reasoning = body.removesuffix(stop).strip()
            else:
                functions.append(self._function(opening.groupdict().get("name"), body, schemas))
        message = _message(content.strip() if self._format.strips_content else content, functions)
        return message | ({"reasoning_content": reasoning} if reasoning else {})

    def _text(self, ids: list[int]) -> str:
        """Decodes a turn, so that a tag such as `<tool_call>` counts only if generated as its own token.

        A tag spelled out by ordinary tokens gets a marker character inserted, so the parser ignores it.
        """
        pieces = []
        for is_tag, run in itertools.groupby(ids, self._tags.__contains__):
            piece = self._decode(list(run))
            for tag in () if is_tag else self._tags.values():
                piece = piece.replace(tag, tag[0] + _BREAK + tag[1:])
            pieces.append(piece)
        return "".join(pieces)

    def _regions(self, text: str, stop: str) -> Iterator[tuple[re.Match | None, str]]:
        """Splits a turn into tool calls, reasoning and plain text.

        Yields (match of the opening tag, body) for each part. The match is None for plain text.
        """
        call_closing, position = self._format.closing.replace("STOP", re.escape(stop)), 0
        while opening := self._opening.search(text, position):
            yield None, text[position : opening.start()].replace(_BREAK, "")
            pattern = r"</think>\s*" if opening.groupdict().get("reasoning") else call_closing
            closing = re.compile(pattern).search(text, opening.end())
            end, position = closing.span() if closing else (len(text), len(text))
            yield opening, text[opening.end() : end].replace(_BREAK, "")
        yield None, text[position:].replace(_BREAK, "")

    def _function(self, name: str | None, body: str, schemas: list) -> dict:
        """Reads one call, and gives its arguments the types that the tool's schema declares."""
        if self._format.is_json:
            value = json.loads(body)
        else:
            value = {key: text.strip() for key, text in _PARAMETER.findall(body)}
        function = _checked(value if name is None else {"name": name, "arguments": value})
        tool: dict = next((x["function"] for x in schemas if x["function"]["name"] == function["name"]), {})
        if isinstance(arguments := function["arguments"], dict):
            for key, schema in tool.get("parameters", {}).get("properties", {}).items():
                types = _declared_types(schema)
                # A quoted JSON argument such as "1" stays a string if the tool's schema allows strings.
                if key in arguments and not (self._format.is_json and "string" in types):
                    arguments[key] = _converted(arguments[key], types)
        return function


def _declared_types(schema: Schema) -> list[str]:
    """Returns the JSON types that a parameter's schema allows, in order."""
    declared = schema.get("type", [])
    types = [str(name) for name in (declared if isinstance(declared, list) else [declared])]
    for union in (schema.get("anyOf"), schema.get("oneOf")):
        for choice in union if isinstance(union, list) else ():
            types += _declared_types(choice)
    return types + ["null"] * bool(schema.get("nullable"))


def _converted(value: object, types: list[str]) -> object:
    """Converts a string argument to the first JSON type in `types` that it parses as, if there is one."""
    if isinstance(value, list) and "array" not in types:
        return [_converted(item, types) if isinstance(item, str) else item for item in value]
    for name in types if isinstance(value, str) else ():
        try:
            return _read_as(name, str(value))
        except ValueError:
            continue
    return value


def _read_as(type_name: str, text: str) -> object:
    word = text.strip()
    if type_name == "null" and word in ("null", "None"):
        return None
    if type_name == "boolean" and word.lower() in ("true", "false", "1", "0"):
        return word.lower() in ("true", "1")
    if type_name == "integer" and re.fullmatch(r"[+-]?[\d_]+", word):
        return int(word)  # parsed directly, since going through a float would round large integers
    if type_name in ("integer", "number") and math.isfinite(number := float(word)):
        if number.is_integer() and (type_name == "integer" or "." not in word):
            return int(number)
        if type_name == "number":
            return number
    container = {"array": list, "object": dict}.get(type_name)
    if container and isinstance(value := json.loads(text), container):
        return value
    raise ValueError(f"{text!r} is not of the type {type_name}")


def _checked(function: object) -> dict:
    """Raises if a tool call has no name. Bad arguments are accepted here; the model gets an error later."""
    if not (isinstance(function, dict) and isinstance(function.get("name"), str)):
        raise ValueError("a call needs a name")
    return function if function.get("arguments") is not None else function | {"arguments": {}}


def _message(content: str, functions: list[dict]) -> Message:
    calls = [{"type": "function", "function": function} for function in functions]
    return {"role": "assistant", "content": content} | ({"tool_calls": calls} if calls else {})
