"""Converts between an episode's messages and its token ids. Sampled tokens are never re-tokenised."""

import contextlib
import functools
import json
import re
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from rlhf_jax.data import conversations, tokens
from rlhf_jax.data.conversations import Message, note
from rlhf_jax.data.encoding import Dropped, Encoder, Example
from rlhf_jax.data.images import images_of
from rlhf_jax.data.layouts import Row
from rlhf_jax.data.templates import DUMMY_QUESTION, DUMMY_REPLY, DUMMY_TEXT, ChatCutter, Template
from rlhf_jax.data.tokens import length
from rlhf_jax.episodes.environments import Name, environment_name
from rlhf_jax.episodes.parsing import FormatParser, Parser, parser_for
from rlhf_jax.errors import UserError
from rlhf_jax.hf.pretrained import Pretrained

_PROBE = {"name": "probe_tool", "description": "", "parameters": {"type": "object", "properties": {}}}
_MALFORMED = (ValueError, TypeError, KeyError, RecursionError)  # what a parser raises for a malformed call
_SHIPPED = "Set model.chat_template = 'tools' for one that is shipped, and teach it to the model with SFT."
# gpt-oss names the tool after the channel, although its chat template writes the name first.
_GPT_OSS_CALL = "<|channel|>commentary to=functions.probe_tool <|constrain|>json<|message|>{}<|call|>"
_TOO_LONG = "its prompt and tools exceed data.max_prompt_length"


class Chat:
    """Renders and parses an episode's turns with a model's chat template and tokenizer.

    The constructor raises if the chat template cannot render multi-turn episodes.
    """

    def __init__(self, source: Pretrained, stop_tokens: Collection[int], *, with_tools: bool) -> None:
        self._source = source
        self._tokenizer = source.tokenizer
        self._stops = stop_tokens
        added = {i: x.content for i, x in self._tokenizer.added_tokens_decoder.items() if x.content.strip()}
        self._added = _any_of(added.values())
        self._special = _any_of(self._tokenizer.all_special_tokens)
        self._end_of_turn = _any_of(added[i] for i in stop_tokens if i in added)
        self._parse = self._parser() if with_tools else None
        reply = {"role": "tool", "name": "f", "content": "?"} if with_tools else DUMMY_QUESTION
        self.after_turn([reply], {}, 0)  # fails early if the template does not end turns with a stop token

    @functools.cached_property
    def writes_lists(self) -> bool:
        """True if the chat template renders a tool result that is a list."""
        result = {"role": "tool", "name": "f", "content": ["probe_result"]}
        try:
            return "probe_result" in self.decode(self.after_turn([result], {}, 0))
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
        return "".join(pieces), ids + self._encode_pieces(rest)

    def after_turn(self, messages: list[Message], options: Mapping[str, Any], last: int) -> list[int]:
        """Tokenises what comes between two model turns: `messages`, and the template's markup around them.

        `last` is the id of the token that ended the model's turn. The messages are rendered in a short dummy
        chat, because a template may rewrite the earlier turns of the real chat.
        """
        template = Template(self._source, {name: x for name, x in options.items() if name != "tools"})
        turns: list[Message] = [DUMMY_REPLY]
        if messages[0]["role"] == "tool":  # some templates render a tool result only after a tool call
            turns.insert(0, _calling(messages[0]["name"], {"x": DUMMY_TEXT}))

        def render(messages: list[Message]) -> str:
            texts = (template.render([DUMMY_QUESTION, turn, *messages], generate=True) for turn in turns)
            rest = next((x for x in texts if DUMMY_TEXT in x), "").partition(DUMMY_TEXT)[2]
            if not (end := self._end_of_turn.search(rest)):
                raise UserError(
                    f"{template.name} does not end the model's turn with a stop token. Add the token that it "
                    "uses to generation.stop_tokens, unless the model also writes that token within a turn."
                )
            return rest[end.end() if last in self._stops else end.start() :]

        return self._encode_pieces(self._pieces(render, messages))

    def message(self, ids: list[int], prompt: str, schemas: list) -> tuple[Message, bool]:
        """Parses the model's turn. Returns the message, and whether it holds a malformed tool call.

        As in TRL, a malformed call is kept as plain text.
        """
        text = self.decode(ids[:-1] if ids[-1] in self._stops else ids)
        message, malformed = {"role": "assistant", "content": text}, False
        try:
            message = self._parse(ids, prompt, schemas) if self._parse and schemas else message
        except _MALFORMED:
            malformed = True
        return message | {"content": self._special.sub("", message["content"])}, malformed

    def decode(self, ids: list[int], *, skip_special: bool = False) -> str:
        return self._tokenizer.decode(
            ids, skip_special_tokens=skip_special, clean_up_tokenization_spaces=False
        )

    def _encode_pieces(self, pieces: list[str]) -> list[int]:
        return [token for piece in pieces for token in self._source.encode_continuation(piece)]

    def _pieces(self, render: Callable[[Any], str], untrusted: object, more: object = None) -> list[str]:
        """Renders text from a tool or an environment so that it cannot inject special tokens.

        Returns `render(untrusted)` in pieces, cut through the middle of each special token in `untrusted`.
        Tokenising the pieces separately makes those tokens ordinary text. The cuts are marked with a
        character found in neither `untrusted` nor `more`, which is the other text that `render` outputs.
        """
        taken = set(json.dumps([untrusted, more], ensure_ascii=False, default=str))
        mark = next(x for x in map(chr, range(0xF0000, 0x110000)) if x not in taken)
        inside = re.compile(f"(?={self._added.pattern})(.)", re.DOTALL)

        def marked(x: object) -> object:
            if isinstance(x, dict):
                return {marked(name): marked(value) for name, value in x.items()}
            # Lone surrogates, which JSON can hold but tokenizers reject, are replaced with "?".
            if isinstance(x, str):
                return inside.sub(rf"\1{mark}", x.encode(errors="replace").decode())
            return list(map(marked, x)) if isinstance(x, list) else x

        return render(marked(untrusted)).split(mark)

    def _parser(self) -> Parser:
        template = Template(self._source, {"tools": [{"type": "function", "function": _PROBE}]})
        result = {"role": "tool", "name": "f", "content": "probe_result"}
        try:
            example = template.render([DUMMY_QUESTION, _calling("f", {}), result], generate=True)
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
        if not isinstance(parser, FormatParser):
            self._check_response_template(parser, template)
        return parser

    def _check_response_template(self, parser: Parser, template: Template) -> None:
        """Refuses a `response_template` that would take the model's tool calls for plain text."""
        prompt = template.render([DUMMY_QUESTION], generate=True)
        chat = template.render([DUMMY_QUESTION, _calling("probe_tool", {})])
        prompt = re.sub(r"<[^<>]*\Z", "", prompt[: conversations.shared(prompt, chat)])  # ends in no half tag
        turn = _GPT_OSS_CALL if chat.endswith("<|call|>") else chat[len(prompt) :]
        if "probe_tool" not in turn:  # the template leaves it to a message's text to hold the calls
            return
        with contextlib.suppress(*_MALFORMED):
            if "tool_calls" in parser(self._source.encode_continuation(turn), prompt, []):
                return
        raise UserError(
            f"The `response_template` of {self._source.name} finds no tool call in {turn!r}, so no tool "
            "would ever run. Correct it in tokenizer_config.json."
        )


def _calling(name: str, arguments: dict[str, Any]) -> Message:
    # Without an id, Gemma 4's template would put this call's name on the results of other tools too.
    call = {"id": "123456789", "type": "function", "function": {"name": name, "arguments": arguments}}
    return {"role": "assistant", "content": "", "tool_calls": [call]}


def _any_of(texts: Iterable[str]) -> re.Pattern:
    return re.compile("|".join(map(re.escape, sorted(texts, key=len, reverse=True))) or "(?!)")


def prompt_of(row: Mapping[str, Any], template: str = "") -> list[Message]:
    """Returns a row's prompt as messages.

    A row without a prompt gets an empty user message, which the environment's `reset` method then fills in.
    """
    prompt = row.get("prompt") or ""
    if isinstance(prompt, str):
        return [{"role": "user", "content": prompt}]
    if conversations.is_begun(prompt := conversations.chat(prompt, "prompt", template)):
        raise UserError("the prompt ends in a reply, but an episode starts with a new turn of the model.")
    return prompt


def options_of(row: Mapping[str, Any], schemas: Mapping[Name, list]) -> dict[str, Any]:
    """Returns the chat template's options for a row, including its environment's tool schemas."""
    tools = schemas[environment_name(row, schemas)]
    return tokens.template_options({**row, "tools": tools})


@dataclass(frozen=True)
class EpisodeEncoder(Encoder):
    """Tokenises each prompt as a chat that includes the schemas of the available tools."""

    schemas: Mapping[Name, list] = field(default_factory=dict)

    def __call__(self, row: Row, where: str) -> list[Example]:
        if images_of(row.get("prompt")):
            raise UserError("the row has an image, but an episode can hold only text.")
        [example] = super().__call__(row, where)
        # With `data.legacy_tokens`, a row is dropped if the task's prompt formatter had to shorten it.
        if self.legacy and example.prompt_cut:
            raise Dropped(_TOO_LONG)
        # The validation split groups rows by prompt. A row without a prompt is grouped by all its columns
        # instead, since the environment's `reset` builds the prompt from them.
        return [example if row.get("prompt") else example._replace(subject=json.dumps(row, default=str))]

    def _cut(self, row: Row, prompt: list[int], limit: int) -> tuple[Row, list[int], list | None]:
        """Drops the oldest messages of a row's prompt until it fits, also in the row that it returns."""
        cutter = ChatCutter(partial(self._encode, options=options_of(row, self.schemas)), limit, side=None)
        if self.legacy or (kept := cutter(row["prompt"], length(prompt))) is None:
            raise Dropped(_TOO_LONG)
        return row | {"prompt": kept.messages}, kept.ids, kept.messages

    def _prompts(self, row: Row) -> list:
        if row.get("tools"):
            note("the column `tools` is not used: the model sees the schemas of the environment's tools.")
        prompt = prompt_of(row, self.model.tokenizer.chat_template or "")
        return [(row | {"prompt": prompt}, self._encode(prompt, options_of(row, self.schemas)), [])]
