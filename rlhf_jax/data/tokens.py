"""Prompts and completions as token ids.

The boundary rule: a prompt is tokenised alone, exactly as generation will see it, and its completion
separately, as a continuation. No token ever spans the two.

`keep` is the most tokens that the caller keeps of a text. A far longer text then comes back abridged.
"""

import contextlib
import itertools
import sys
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from rlhf_jax.data import conversations, long_texts, templates
from rlhf_jax.data.conversations import Message
from rlhf_jax.data.long_texts import length, skipped, with_skipped
from rlhf_jax.data.notes import note
from rlhf_jax.data.templates import PLAIN_TEMPLATE as PLAIN_TEMPLATE
from rlhf_jax.data.templates import Template
from rlhf_jax.errors import UserError
from rlhf_jax.hf.pretrained import Pretrained

Options = Mapping[str, Any] | None
# A chat's replies times its characters. Each reply may become an example, whose row holds the whole chat.
MAX_CHAT = 10**9


class Tokens(NamedTuple):
    prompt: list[int]
    response: list[int]
    trained: list[bool]  # per response token; false for the other roles' messages between two replies
    turn: int = 0  # in a chat, the number of messages in the prompt
    reply_lengths: tuple[int, ...] = ()  # in a chat or dialogue, the number of tokens in each trained reply

    def opened_with(self, opening: list[int]) -> "Tokens":
        """Puts the trained ids `opening` before the response, unless its text already starts with them."""
        if self.response[: len(opening)] == opening:
            return self
        lengths = self.reply_lengths and (len(opening) + self.reply_lengths[0], *self.reply_lengths[1:])
        response = with_skipped(opening + self.response, skipped(self.response))
        return self._replace(
            response=response, trained=[True] * len(opening) + self.trained, reply_lengths=lengths
        )


class Limits(NamedTuple):
    """A reply shares the sequence of the one before it only within these numbers of tokens."""

    prompt: int = sys.maxsize  # in all that comes before the reply
    response: int = sys.maxsize  # from the sequence's first reply to the end of this one


def template_options(row: Mapping[str, Any]) -> dict[str, Any]:
    """TRL's columns for the chat template."""
    options = conversations.parsed(row.get("chat_template_kwargs") or {}, "`chat_template_kwargs`")
    if not isinstance(options, dict):
        raise UserError("`chat_template_kwargs` must be an object.")
    return options | ({"tools": row["tools"]} if row.get("tools") else {})


def encode(model: Pretrained, prompt: Any, options: Options = None, keep: int | None = None) -> list[int]:
    """A string as it is, or a list of messages through the chat template. Either gets at most one BOS."""
    templated = not isinstance(prompt, str)
    text = chat_text(model, prompt, generate=True, options=options) if templated else prompt
    if not (ids := _prompt(model, text, templated, keep)):
        raise UserError("the prompt is empty.")
    return ids


def chat_text(model: Pretrained, messages: Any, *, generate: bool, options: Options = None) -> str:
    if not isinstance(messages, list | tuple):
        raise UserError("`prompt` must be a string, or a list of messages with `role` and `content`.")
    template, messages = Template(model, options), _chat(model, messages, "prompt")
    return template.prompt(messages) if generate else template.render(messages)


def truncate(model: Pretrained, ids: list[int], limit: int, side: str) -> list[int]:
    """Cuts the text on `side`, and keeps the special tokens around it, such as BOS or an encoder's EOS."""
    if len(ids) <= limit:
        return ids
    prefix, suffix = model.prompt_affixes
    start = len(prefix) if ids[: len(prefix)] == prefix else 0
    end = len(ids) - len(suffix) if ids[len(ids) - len(suffix) :] == suffix else len(ids)
    excess = len(ids) - limit
    if excess >= end - start:
        raise UserError(f"A prompt length of {limit} leaves no room beside the special tokens. Raise it.")
    return ids[:start] + ids[start + excess :] if side == "left" else ids[: end - excess] + ids[end:]


def opening(model: Pretrained) -> list[int]:
    """The ids that an encoder-decoder writes before any text: BART's `<s>`, and none for T5.

    Transformers' labels start with them, as its tokenizers add them to a target text too. A reward model
    writes nothing, so it has none.
    """
    return model.prompt_affixes[0] if model.arch.encoder and model.arch.lm_head else []


def continuation(model: Pretrained, text: str, keep: int | None = None) -> list[int]:
    return _in_vocabulary(model, long_texts.ends(model.encode_continuation, text, keep))


def completion(model: Pretrained, text: str, keep: int | None = None) -> list[int]:
    """The ids of a completion, ending in one stop token. To an encoder, it is the second text of a pair."""
    ids = continuation(model, text, keep)
    if model.arch.causal:
        return _with_stop(model, ids)
    return with_skipped(model.second_affixes[0] + ids + model.second_affixes[1], skipped(ids))


def response(
    model: Pretrained, prompt: Any, reply: Any, options: Options, keep: int | None = None
) -> list[int]:
    """The ids of `reply` to `prompt`, tokenised as in training. Each is a text or a list of messages."""
    if not isinstance(prompt, list):
        return completion(model, reply, keep)
    reply = [{"role": "assistant", "content": reply}] if isinstance(reply, str) else reply
    prompt, reply = _chat(model, prompt, "prompt"), _chat(model, reply, "completion")
    begun = conversations.is_begun(prompt)
    sequences = replies(model, prompt + reply, len(prompt), Limits(), options, keep, begun)
    return sequences[0].response if sequences else []


def plain_text(model: Pretrained, text: str, keep: int | None = None) -> Tokens:
    """Trains on every token of `text`. The prompt is BOS, or else EOS, which separates documents."""
    if model.arch.encoder:
        raise UserError(f"{model.name} is an encoder-decoder, so it needs a `prompt` and a `completion`.")
    start, ids = model.prompt_affixes[0], encode(model, text, keep=keep)
    ids = _with_stop(model, with_skipped(ids[len(start) :], skipped(ids)))
    return Tokens(start or _eos(model), ids, [True] * len(ids))


def replies(
    model: Pretrained,
    messages: list[Message],
    start: int,
    limits: Limits,
    options: Options = None,
    keep: int | None = None,
    begun: bool = False,
) -> list[Tokens]:
    """The assistant's replies from message `start` on, each with its stop token, unless its `weight` is 0.

    A reply is what the template writes after the generation prompt, so the template needs no markers. Replies
    share a sequence while each one's prompt begins with the tokens so far and they fit `limits`. Where a
    template rewrites earlier turns, as reasoning templates do, each reply gets a sequence of its own.
    If `begun`, message `start` continues the one before it.
    """
    if not model.arch.causal:
        raise UserError(
            f"{model.name} is an encoder, which reads a pair of texts. Chats need a causal model."
        )
    turns = [
        i for i, m in enumerate(messages) if i >= start and m["role"] == "assistant" and m.get("weight", 1)
    ]
    if turns[:1] == [0]:
        note("a reply that opens a chat has no prompt, so it is not trained.")
        del turns[0]
    if len(turns) > 1 and len(turns) * (size := len(repr(messages))) > MAX_CHAT:
        raise UserError(
            f"the chat has {len(turns):,} replies and {size:,} characters. Their product may be at most "
            f"{MAX_CHAT:,}, so split the chat."
        )
    template, first, rest = Template(model, options), [], turns
    if begun and messages[start]["role"] == "assistant":
        if start in turns:
            first = [template.continuation(messages[:start], messages[start])]
        messages = conversations.joined(messages[:start], messages[start:])
        rest = [turn - 1 for turn in turns if turn > start]

    def sequences(local: bool) -> list[Tokens]:
        return _sequences(
            model, turns, itertools.chain(first, template.turns(messages, rest, local)), limits, keep
        )

    with contextlib.suppress(templates.NotLocal):
        return sequences(local=True)
    return sequences(local=False)


def _sequences(
    model: Pretrained, turns: list[int], texts: Iterable[tuple[str, str]], limits: Limits, keep: int | None
) -> list[Tokens]:
    found: list[Tokens] = []
    prompt = long_texts.Growing(lambda text: _prompt(model, text, True, keep))
    reply: list[int] = []
    for turn, (text, reply_text) in zip(turns, texts, strict=True):
        if text[-20:].rstrip().endswith("<think>") and "</think>" not in reply_text:
            note("the generation prompt ends in <think>, which a reply does not close with </think>.")
        start, end, unread = len(prompt.ids), len(prompt.ids) + len(reply), prompt.skipped
        follows = prompt.update(text) and prompt.ids[start:end] == reply and not model.arch.encoder
        reply = _reply(model, reply_text, keep)
        added = len(prompt.ids) - end + prompt.skipped - unread + length(reply)
        follows = follows and len(prompt.ids) + prompt.skipped <= limits.prompt
        if found and follows and len(found[-1].response) + added <= limits.response:
            gap = prompt.ids[end:]
            found[-1].response.extend(gap + reply)
            found[-1].trained.extend([False] * len(gap) + [True] * len(reply))
            found[-1] = found[-1]._replace(reply_lengths=(*found[-1].reply_lengths, len(reply)))
        else:
            ids = long_texts.abridged(prompt.ids, keep, prompt.skipped)
            own = with_skipped(reply[:], skipped(reply))
            found.append(Tokens(ids, own, [True] * len(reply), turn, (len(reply),)))
    return found


def _chat(model: Pretrained, messages: Any, name: str) -> list[Message]:
    return conversations.chat(messages, name, templates.source(model))


def _prompt(model: Pretrained, text: str, templated: bool, keep: int | None) -> list[int]:
    return _in_vocabulary(model, long_texts.ends(lambda x: model.encode_prompt(x, templated), text, keep))


def _reply(model: Pretrained, text: str, keep: int | None) -> list[int]:
    """A reply's ids up to the template's stop token, without the white space that follows it."""
    ids = continuation(model, text.rstrip(), keep)
    return ids if ids and ids[-1] in model.stop_tokens else completion(model, text, keep)


def _with_stop(model: Pretrained, ids: list[int]) -> list[int]:
    return ids if ids and ids[-1] in model.stop_tokens else with_skipped(ids + _eos(model), skipped(ids))


def _eos(model: Pretrained) -> list[int]:
    if not model.stop_tokens:
        raise UserError(f"{model.name} has no EOS token to end a completion with.")
    return [model.stop_tokens[0]]


def _in_vocabulary(model: Pretrained, ids: list[int]) -> list[int]:
    if max(ids, default=0) >= model.arch.vocab_size:
        raise UserError(f"token {max(ids)} is beyond the {model.arch.vocab_size} embeddings of {model.name}.")
    return ids
