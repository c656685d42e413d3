"""Converts chats to one standard message format, which chat templates and reward functions see.

A message has a `role` and a string `content`. It may have `name`, `tool_call_id`, `reasoning_content`,
`weight`, and `tool_calls` as in Transformers: `{"type": "function", "function": {"name", "arguments"}}`, with
the arguments as a dict. A message with `images` has one `<image>` in its `content` for each of them. Messages
in the OpenAI, ShareGPT and LLaMA-Factory formats are converted, whether given as objects or as JSON text.
Data that is read but not used is reported with `note`.
"""

import ast
import bisect
import contextlib
import difflib
import functools
import json
import logging
import re
from collections.abc import Iterator, Sequence
from contextvars import ContextVar
from typing import Any, TypeGuard

from rlhf_jax.errors import UserError

Message = dict[str, Any]
MAX_DEPTH = 100  # the maximum nesting depth of lists and objects in a row, in any file format
_SPEAKERS = ("system", "user", "assistant")  # a message with any other role is a tool's result
ROLES = (*_SPEAKERS, "tool")
IMAGE = "<image>"
_SHAREGPT_ROLES = {role: role for role in ROLES} | {
    "human": "user",
    "gpt": "assistant",
    "function_call": "assistant",
    "observation": "tool",
}
REASONING = ("reasoning_content", "thinking", "reasoning")  # Transformers accepts all three keys
_TEXT_KEYS = ("name", "tool_call_id", "refusal", *REASONING)
_KEYS = ("role", "content", "tool_calls", "function_call", "weight", "images", *_TEXT_KEYS)
# Maps the `type` of a part in a message's `content` list to what the part is, and the key that holds its
# text. LLaMA-Factory always uses the key `value` instead.
_PARTS = dict.fromkeys(("text", "input_text", "output_text"), ("text", "text")) | {
    "refusal": ("text", "refusal"),
    "reasoning": ("reasoning", "text"),
    "thinking": ("reasoning", "thinking"),
    "tool_call": ("call", "value"),
}
_IMAGE_PARTS = ("image", "image_url", "input_image")
_ROLE_KEY = re.compile(
    r"""["'](role|from)["']\s*:\s*["'](system|user|assistant|human|gpt|function_call)["']"""
)
_CONTENT_KEY = re.compile(r"""["'](content|value|tool_calls|function_call)["']\s*:""")
_notes: ContextVar[list[str] | None] = ContextVar("notes", default=None)
warn_once = functools.cache(logging.getLogger("rlhf_jax").warning)


class Misreading(str):
    """A warning that a row is probably misinterpreted. It becomes an error when a data set is loaded."""


def note(text: str) -> None:
    """Warns that part of a row is ignored or used unexpectedly. Each distinct `text` is logged once."""
    if (notes := _notes.get()) is None:
        warn_once(f"In a prompt: {text}")
    else:
        notes.append(text)


@contextlib.contextmanager
def collected_notes() -> Iterator[list[str]]:
    """Collects the warnings from `note` instead of logging them, so the caller can add the row's location."""
    notes: list[str] = []
    token = _notes.set(notes)
    try:
        yield notes
    finally:
        _notes.reset(token)


class Converted(dict):
    """A message in the standard format. `given` keeps the user's original, for hashing the data set."""

    given: Message


class Finished(list):
    """A chat prefix whose last assistant message is complete, rather than a prefill to be continued."""


def is_chat(value: object) -> TypeGuard[list]:
    if not isinstance(value, list) or not value:
        return False
    return all(isinstance(m, dict) and "role" in m and ("content" in m or "tool_calls" in m) for m in value)


def is_begun(prompt: list[Message]) -> bool:
    """Returns True if the prompt ends in a partial reply (an assistant prefill) for the model to continue."""
    last = prompt[-1]
    return last["role"] == "assistant" and "tool_calls" not in last and not isinstance(prompt, Finished)


def joined(prompt: list[Message], reply: list[Message]) -> list[Message]:
    """Concatenates a prompt and a reply. An assistant prefill and its continuation become one message."""
    if not (is_begun(prompt) and reply[0]["role"] == "assistant"):
        return prompt + reply
    content = prompt[-1]["content"] + reply[0]["content"]
    return [*prompt[:-1], prompt[-1] | reply[0] | {"content": content}, *reply[1:]]


def start_of(messages: list[Message], end: int) -> list[Message]:
    """Returns the first `end` messages of a chat, as the prompt for the next message."""
    return Finished(messages[:end]) if end and messages[end - 1]["role"] == "assistant" else messages[:end]


def shared(a: Sequence, b: Sequence) -> int:
    """Returns the length of the common prefix of two strings or lists."""
    if b[: len(a)] == a:
        return len(a)
    return bisect.bisect_left(range(1, min(len(a), len(b)) + 1), True, key=lambda n: a[:n] != b[:n])


def chat(value: object, name: str, template: str = "") -> list[Message]:
    """Converts the messages in column `name` to the standard message format.

    Non-standard roles and keys are allowed if the chat template `template` uses them.
    """
    value = parsed(value, f"`{name}`")
    items = [value] if isinstance(value, dict) else value
    if not isinstance(items, list | tuple) or not items:
        raise UserError(f"`{name}` must be a list of messages with `role` and `content`, not {value!r:.40}.")
    messages = Finished() if isinstance(value, Finished) else []
    for number, item in enumerate(items, 1):
        try:
            messages.append(_message(item, template))
        except UserError as error:
            raise UserError(f"message {number} of `{name}` {error}") from None
    return messages


def text_or_chat(value: object, name: str, template: str = "") -> object:
    """Converts `value` to a chat if it holds messages, even as JSON text, and otherwise returns it as is."""
    if not isinstance(value, str):
        items = value if isinstance(value, list | tuple) else [value]
        holds_messages = any(isinstance(x, dict) and x.keys() & {"role", "from"} for x in items)
        return chat(value, name, template) if holds_messages else value
    if not (
        re.match(r"""\s*(\[\s*)?\{\s*["']""", value)
        and _ROLE_KEY.search(value)
        and _CONTENT_KEY.search(value)
    ):
        return value
    try:
        decoded = parsed(value, f"`{name}` starts like a list of messages. It")
    except UserError:
        if re.match(r"""\s*\[\s*\{\s*["'](role|content|from)["']""", value):
            raise
        return value
    return value if (messages := text_or_chat(decoded, name, template)) is decoded else messages


def tools(value: object, name: str, *, bare: bool = False) -> list:
    """Validates and returns a list of tools. As in Transformers, each is a JSON schema or a Python function.

    If `bare` is true, a schema that lacks OpenAI's `{"type": "function", "function": ...}` wrapper gets one.
    """
    if not isinstance(value := parsed(value, f"`{name}`"), list):
        raise UserError(f"`{name}` must be a list of tool definitions, not {value!r:.40}.")
    definitions = [parsed(tool, f"a tool in `{name}`") for tool in value]
    if invalid := [tool for tool in definitions if not (callable(tool) or tool_name(tool))]:
        raise UserError(f"`{name}` has {invalid[0]!r:.60}, which is not a tool definition with a `name`.")
    return [{"type": "function", "function": x} if bare and "function" not in x else x for x in definitions]


def tool_name(tool: object) -> str | None:
    function = tool.get("function", tool) if isinstance(tool, dict) else None
    name = function.get("name") if isinstance(function, dict) else None
    return name if isinstance(name, str) else None


def parsed(value: object, what: str, advice: str = "") -> Any:
    """Parses a string as JSON or as a Python literal, which pandas writes. Non-strings pass through."""
    if not isinstance(value, str):
        return value
    for parse in (json.loads, ast.literal_eval):
        try:
            return parse(value)
        except RecursionError:
            raise UserError(f"{what} is nested too deeply: the limit is {MAX_DEPTH} levels.") from None
        except (ValueError, SyntaxError, TypeError, MemoryError):
            continue
    raise UserError(f"{what} is {value!r:.40}, which is not valid JSON. {advice}".strip())


def to_python(value: Any) -> Any:
    """Converts a NumPy or pandas value to a Python list or number. Other values pass through."""
    return value.tolist() if hasattr(value, "tolist") else value


# The error messages below start mid-sentence, because `chat` prepends e.g. "message 2 of `prompt`".


def _message(given: object, template: str) -> Message:
    if not isinstance(given, dict):
        raise UserError(f"is {given!r:.40}, not an object with `role` and `content`.")
    if any(hasattr(value, "tolist") for value in given.values()):  # pandas holds lists as arrays
        given = {key: to_python(value) for key, value in given.items()}
    message = {key: value for key, value in given.items() if value is not None}
    if "from" in message and "role" not in message:
        message = _from_sharegpt(message)
    if "loss_weight" in message:  # LLaMA-Factory's name for `weight`
        message.setdefault("weight", message.pop("loss_weight"))
    _check_keys(message, template)
    role = message["role"] = _role(message.get("role"), template)
    if reasoning := next(filter(None, map(message.get, REASONING)), None):
        message["reasoning_content"] = reasoning
    calls = parsed(message.pop("tool_calls", None) or [], "has `tool_calls` as a text. It")
    if not isinstance(calls, list):
        raise UserError(f"has `tool_calls` of {calls!r:.40}, not a list.")
    if not isinstance(images := message.pop("images", None) or [], list):
        raise UserError(f"has `images` of {images!r:.40}, not a list.")
    content = message.get("content")
    if isinstance(content, list) and (role in _SPEAKERS or any(map(_is_part, content))):
        parts = _read_parts(content, role)
        message["content"], reasoning = "".join(parts["text"]), "".join(parts["reasoning"])
        if reasoning and message.setdefault("reasoning_content", reasoning) != reasoning:
            raise UserError("has one reasoning in its `content` and another beside it. Keep one.")
        calls, images = calls + parts["call"], images + parts["image"]
    if "function_call" in message:
        calls = [*calls, message.pop("function_call")]
    if calls and role != "assistant":
        raise UserError(f"has `tool_calls`, but its role is {role!r}. Only the assistant calls tools.")
    if "content" not in message and not (calls or {"refusal", "reasoning_content"} & message.keys()):
        raise UserError("has no `content`.")
    message["content"] = _text(message.get("content", ""), role) + message.pop("refusal", "")
    if images:
        message |= _with_image_tags(message["content"], images, role)
    if calls:
        message["tool_calls"] = [_call(call) for call in calls]
    if message.get("weight", 1) not in (0, 1):
        raise UserError(f"has a `weight` of {message['weight']!r:.40}. Give 0 or 1.")
    if message.get("weight") and role != "assistant":
        note("only replies are trained, so the `weight` of other messages is not used.")
    if message == given:
        return given
    converted = Converted(message)
    converted.given = given
    return converted


def _from_sharegpt(message: Message) -> Message:
    speaker = message.pop("from")
    if not isinstance(speaker, str) or speaker not in _SHAREGPT_ROLES:
        raise UserError(f"is `from` {speaker!r:.40}. Use one of: {', '.join(_SHAREGPT_ROLES)}.")
    if "value" not in message:
        raise UserError("has `from`, but no `value`.")
    value, message["role"] = message.pop("value"), _SHAREGPT_ROLES[speaker]
    if speaker != "function_call":
        return message | {"content": value}
    calls = parsed(value, "is a function call. Its `value`")
    return message | {"tool_calls": calls if isinstance(calls, list) else [calls]}


def _check_keys(message: Message, template: str) -> None:
    for key, value in message.items():
        if key in _TEXT_KEYS and not isinstance(value, str):
            raise UserError(f"has a `{key}` of {value!r:.40}, not a text.")
        if key in _KEYS or _template_reads(template, key):
            continue
        if (suggestion := _closest_key(key)) and suggestion not in message:
            raise UserError(f"has the key `{key}`. Did you mean `{suggestion}`?")
        if value in ("", []):
            continue
        if key in ("audio", "image"):
            raise UserError(f"has `{key}`, but only text and a list of `images` can be trained.")
        if key in ("train", "training") and value is False:  # Axolotl marks untrained messages this way
            note(Misreading(f"a message has `{key}` set to false. To leave a reply out, give it `weight` 0."))
        else:
            note(f"the key `{key}` of a message is not used.")


@functools.lru_cache(maxsize=256)
def _template_reads(template: str, key: object) -> bool:
    return bool(re.search(rf"""\b(m|msg|message)(\.get\(|\.|\[)["']?{re.escape(f"{key}")}\b""", template))


@functools.lru_cache(maxsize=256)
def _closest_key(key: object) -> str | None:
    return next(iter(difflib.get_close_matches(f"{key}".lower(), _KEYS, 1, 0.8)), None)


def _role(role: object, template: str) -> str:
    if role is None:
        raise UserError("has no `role`.")
    if isinstance(role, str) and (role in ROLES or role in _template_roles(template)):
        return role
    if role in ("developer", "function"):
        return "system" if role == "developer" else "tool"
    raise UserError(f"has the role {role!r:.40}. Use 'system', 'user', 'assistant' or 'tool'.")


@functools.cache
def _template_roles(template: str) -> set[str]:
    """Returns the roles that a chat template checks for, except aliases of "assistant" such as "model"."""
    tests = re.findall(r"""role["'\]\s]*(?:==|!=|(?:not )?in)\s*(\[.*?\]|\(.*?\)|\S+)""", template)
    return set(re.findall(r"""["'](\w+)["']""", " ".join(tests))) - {"model", "gpt", "bot", "ai"}


def _text(content: object, role: str) -> str:
    if isinstance(content, str):
        return content
    if role not in _SPEAKERS:  # a tool may return any JSON
        with contextlib.suppress(TypeError, ValueError):
            return json.dumps(content, ensure_ascii=False, allow_nan=False)
    raise UserError(f"has a `content` of {content!r:.40}, not a text or a list of text parts.")


def _is_part(value: object) -> bool:
    kind = value.get("type") if isinstance(value, dict) else None
    return isinstance(kind, str) and bool(re.search("text|image|audio|^file$", kind))


def _read_parts(content: list, role: str) -> dict[str, list]:
    """Sorts a message's parts by kind. An image leaves a tag in the text, and is None if empty."""
    parts: dict[str, list] = {"text": [], "reasoning": [], "call": [], "image": []}
    order = []
    for part in content:
        if not isinstance(part, dict) or "type" not in part:
            raise UserError(f"has {part!r:.40} in its `content`, which is not a part with a `type`.")
        if (kind := part["type"]) in _IMAGE_PARTS:
            forms = [part[key] for key in ("image", "image_url", "url", "path", "value") if key in part]
            forms += [f"data:;base64,{part['base64']}"] if part.get("base64") else []
            parts["image"].append(next((x for x in forms if not isinstance(x, str | dict | None) or x), None))
            parts["text"].append(IMAGE)
            order += [part["index"]] if isinstance(part.get("index"), int) else []
            continue
        if str(kind) not in _PARTS:
            raise UserError(f"has a part of the type {kind!r:.40}, but only text and images can be trained.")
        use, key = _PARTS[kind]
        if use != "text" and role != "assistant":
            raise UserError(f"has a part of the type {kind!r}, which only the assistant's messages may have.")
        key = "value" if part.get(key) is None and "value" in part else key
        if not isinstance(text := part.get(key), str):
            raise UserError(f"has a part whose `{key}` is {text!r:.40}, not a text.")
        parts[use].append(text)
    if order != sorted(order):
        raise UserError(f"has image parts whose `index` is {order}, but images are used in the order given.")
    return parts


def _with_image_tags(content: str, images: list[object], role: str) -> Message:
    if role == "assistant":
        raise UserError("has an image, but images belong in the prompt.")
    if (tags := content.count(IMAGE)) not in (0, len(images)):
        raise UserError(f"has {len(images)} image(s), but {tags} image parts and {IMAGE} tags.")
    return {"content": content if tags else IMAGE * len(images) + content, "images": images}


def _call(call: Any) -> dict[str, Any]:
    call = parsed(call, "has a tool call that")
    if not (name := tool_name(call)) or call.get("type") not in (None, "function"):
        raise UserError(f"has the tool call {call!r:.80}. It needs a `name`, and the `type` 'function'.")
    raw_arguments = call.get("function", call).get("arguments")
    arguments = (
        {} if raw_arguments == "" else parsed(raw_arguments, f"calls `{name}`. The text of its `arguments`")
    )
    if not isinstance(arguments, dict):
        raise UserError(f"calls `{name}` with `arguments` of {arguments!r:.40}, not an object.")
    other_fields = {k: v for k, v in call.items() if k not in ("name", "arguments") and v is not None}
    return other_fields | {"type": "function", "function": {"name": name, "arguments": arguments}}
