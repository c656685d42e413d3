"""Converts between an episode's messages and its token ids. Sampled tokens are never re-tokenised."""

import functools
import itertools
import re
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any

from rlhf_jax.data.conversations import Message
from rlhf_jax.data.templates import Template
from rlhf_jax.episodes.parsing import Parser, parser_for
from rlhf_jax.errors import UserError
from rlhf_jax.hf.pretrained import Pretrained

_QUESTION, _MARK = {"role": "user", "content": "?"}, "\ue000"
_PROBE = {"name": "probe_tool", "description": "", "parameters": {"type": "object", "properties": {}}}
_SHIPPED = "Set model.chat_template = 'tools' for one that is shipped, and teach it to the model with SFT."


class Chat:
    def __init__(self, source: Pretrained, stop_tokens: Collection[int], *, with_tools: bool) -> None:
        self._source, self._tokenizer, self._stops = source, source.tokenizer, stop_tokens
        added = {i: x.content for i, x in self._tokenizer.added_tokens_decoder.items() if x.content.strip()}
        self._added, self._special = _any_of(added.values()), _any_of(self._tokenizer.all_special_tokens)
        self._end_of_turn = _any_of(added[i] for i in stop_tokens if i in added)
        self._parse = self._parser() if with_tools else None
        self.after_turn([{"role": "tool", "name": "f", "content": "?"} if with_tools else _QUESTION], {}, 0)

    @functools.cached_property
    def writes_lists(self) -> bool:
        """True if the chat template renders a tool result that is a list."""
        result = {"role": "tool", "name": "f", "content": ["probe_result"]}
        try:
            return "probe_result" in self.decoded(self.after_turn([result], {}, 0))
        except UserError:
            return False

    def prompt(
        self, messages: list[Message], addition: str, options: Mapping[str, Any]
    ) -> tuple[str, list[int]]:
        """Returns the text and ids of a prompt, with `addition` appended to its last message."""

        def render(addition: str) -> str:
            last = messages[-1] | {"content": messages[-1]["content"] + addition}
            return Template(self._source, options).render([*messages[:-1], last], generate=True)

        first, *rest = pieces = self._pieces(render, addition, messages)
        ids = self._source.encode_prompt(first, templated=True)
        return "".join(pieces), ids + [i for piece in rest for i in self._source.encode_continuation(piece)]

    def after_turn(self, messages: list[Message], options: Mapping[str, Any], last: int) -> list[int]:
        """Returns the ids between two turns of the model: `messages`, and the template's tokens around them.

        `last` is the token that ended the first turn. The ids are cut from a short dummy chat, since a
        template may rewrite the earlier turns of a real one.
        """
        template = Template(self._source, {name: x for name, x in options.items() if name != "tools"})
        turns: list[Message] = [{"role": "assistant", "content": _MARK}]
        if messages[0]["role"] == "tool":  # some templates need the call, and others do not render it
            turns.insert(0, _calling(messages[0]["name"], {"x": _MARK}))

        def render(messages: list[Message]) -> str:
            texts = (template.render([_QUESTION, turn, *messages], generate=True) for turn in turns)
            rest = next((x for x in texts if _MARK in x), "").partition(_MARK)[2]
            if not (end := self._end_of_turn.search(rest)):
                raise UserError(
                    f"{template.name} does not end the model's turn with a stop token. Add the token that it "
                    "uses to generation.stop_tokens."
                )
            return rest[end.end() if last in self._stops else end.start() :]

        return [
            i for piece in self._pieces(render, messages) for i in self._source.encode_continuation(piece)
        ]

    def message(self, ids: list[int], prompt: str, schemas: list) -> tuple[Message, bool]:
        """Returns the turn as a message, and whether a call is malformed. As in TRL, it then stays text."""
        text = self.decoded(ids[:-1] if ids[-1] in self._stops else ids)
        message, malformed = {"role": "assistant", "content": text}, False
        try:
            message = self._parse(ids, prompt, schemas) if self._parse and schemas else message
        except (ValueError, TypeError, KeyError, RecursionError):
            malformed = True
        return message | {"content": self._special.sub("", message["content"])}, malformed

    def decoded(self, ids: list[int]) -> str:
        return self._tokenizer.decode(ids, clean_up_tokenization_spaces=False)

    def text(self, ids: list[int]) -> str:
        return self._tokenizer.decode(ids, skip_special_tokens=True, clean_up_tokenization_spaces=False)

    def _pieces(self, render: Callable[[Any], str], untrusted: object, more: object = None) -> list[str]:
        """Returns `render(untrusted)`, split inside every special token that `untrusted` spells out.

        Encoding the pieces separately keeps the text but avoids those tokens, so no output can forge a turn.
        """
        taken = set(itertools.chain(*_texts([untrusted, more])))
        mark = next(x for x in map(chr, range(0xF0000, 0x110000)) if x not in taken)
        inside = re.compile(f"(?={self._added.pattern})(.)", re.DOTALL)

        def marked(x: Any) -> Any:
            if isinstance(x, dict):
                return {marked(name): marked(value) for name, value in x.items()}
            if isinstance(x, str):  # JSON can encode lone surrogates, which tokenizers reject
                return inside.sub(rf"\1{mark}", x.encode(errors="replace").decode())
            return list(map(marked, x)) if isinstance(x, list) else x

        return render(marked(untrusted)).split(mark)

    def _parser(self) -> Parser:
        template = Template(self._source, {"tools": [{"type": "function", "function": _PROBE}]})
        result = {"role": "tool", "name": "f", "content": "probe_result"}
        try:
            example = template.render([_QUESTION, _calling("f", {}), result], generate=True)
        except UserError:
            example = ""
        if "probe_tool" not in example or "probe_result" not in example:
            raise UserError(f"{template.name} does not write tools and their results. {_SHIPPED}")
        if not (parser := parser_for(self._tokenizer, example, self._stops)):
            raise UserError(
                f"{template.name} writes tool calls in another format than Qwen, Llama 3 and SmolLM3. "
                "Reading them needs a tokenizer with a `response_template`, and Transformers 5.15 or later. "
                + _SHIPPED
            )
        return parser


def _calling(name: str, arguments: dict[str, Any]) -> Message:
    call = {"type": "function", "function": {"name": name, "arguments": arguments}}
    return {"role": "assistant", "content": "", "tool_calls": [call]}


def _any_of(texts: Iterable[str]) -> re.Pattern:
    return re.compile("|".join(map(re.escape, sorted(texts, key=len, reverse=True))) or "(?!)")


def _texts(value: object) -> list[str]:
    items = [*value, *value.values()] if isinstance(value, dict) else value
    if isinstance(items, list):
        return [text for item in items for text in _texts(item)]
    return [value] if isinstance(value, str) else []
