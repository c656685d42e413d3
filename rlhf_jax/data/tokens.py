"""Tokenises prompts and completions.

The boundary rule: a prompt is tokenised alone, exactly as generation will see it, and its completion
separately, as a continuation. No token ever spans the two.

`keep` is the maximum number of tokens that the caller keeps of a text. For a far longer text, only the ids of
both ends are returned, as a `long_texts.Abridged`.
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
# The limit on a chat's replies times its characters: each reply may become an example holding the whole chat.
MAX_CHAT = 10**9


class Tokens(NamedTuple):
    prompt: list[int]
    response: list[int]
    trained: list[bool]  # per response token; false for the other roles' messages between two replies
    turn: int = 0  # in a chat, the number of messages in the prompt
    reply_lengths: tuple[int, ...] = ()  # in a chat or dialogue, the number of tokens in each trained reply

    def opened_with(self, opening: list[int]) -> "Tokens":
        """Prepends the ids `opening` to the response as trained tokens, unless it already starts so."""
        if self.response[: len(opening)] == opening:
            return self
        lengths = self.reply_lengths and (len(opening) + self.reply_lengths[0], *self.reply_lengths[1:])
        response = with_skipped(opening + self.response, skipped(self.response))
        return self._replace(
            response=response, trained=[True] * len(opening) + self.trained, reply_lengths=lengths
        )


class Limits(NamedTuple):
    """The token limits within which a reply shares a sequence with the previous reply."""

    prompt: int = sys.maxsize  # tokens in everything before the reply
    response: int = sys.maxsize  # tokens from the sequence's first reply to the end of this one


def template_options(row: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the chat template's arguments from the row's `chat_template_kwargs` and `tools`, as in TRL."""
    options = conversations.parsed(row.get("chat_template_kwargs") or {}, "`chat_template_kwargs`")
    if not isinstance(options, dict):
        raise UserError("`chat_template_kwargs` must be an object.")
    return options | ({"tools": row["tools"]} if row.get("tools") else {})


def encode(model: Pretrained, prompt: Any, options: Options = None, keep: int | None = None) -> list[int]:
    """Tokenises a string as it is, or messages through the chat template. Either gets at most one BOS."""
    templated = not isinstance(prompt, str)
    text = chat_text(model, prompt, generate=True, options=options) if templated else prompt
    if not (ids := _prompt(model, text, templated, keep)):
        raise UserError("the prompt is empty.")
    return ids


def chat_text(model: Pretrained, messages: object, *, generate: bool, options: Options = None) -> str:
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
    """Returns the ids that an encoder-decoder generates before any text: BART's `<s>`, and none for T5.

    Transformers' labels start with these ids, because its tokenizers add them to target texts too. A reward
    model generates nothing, so it has none.
    """
    return model.prompt_affixes[0] if model.arch.encoder and model.arch.lm_head else []


def continuation(model: Pretrained, text: str, keep: int | None = None) -> list[int]:
    return _in_vocabulary(model, long_texts.ends(model.encode_continuation, text, keep))


def completion(model: Pretrained, text: str, keep: int | None = None) -> list[int]:
    """Tokenises a completion, ending in one stop token, or for an encoder as the second text of a pair."""
    ids = continuation(model, text, keep)
    if model.arch.causal:
        return _with_stop(model, ids)
    return with_skipped(model.second_affixes[0] + ids + model.second_affixes[1], skipped(ids))


def response(
    model: Pretrained, prompt: Any, reply: Any, options: Options, keep: int | None = None
) -> list[int]:
    """Tokenises `reply` to `prompt` as in training. Each is a string or a list of messages."""
    if not isinstance(prompt, list):
        return completion(model, reply, keep)
    reply = [{"role": "assistant", "content": reply}] if isinstance(reply, str) else reply
    prompt, reply = _chat(model, prompt, "prompt"), _chat(model, reply, "completion")
    begun = conversations.is_begun(prompt)
    sequences = replies(model, prompt + reply, len(prompt), Limits(), options, keep, begun)
    return sequences[0].response if sequences else []


def plain_text(model: Pretrained, text: str, keep: int | None = None) -> Tokens:
    """Tokenises `text` to train on every token. The prompt is BOS, or else EOS, which separates documents."""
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
    """Tokenises the assistant's replies from message `start` on, except those with a `weight` of 0.

    A reply is what the template writes after the generation prompt, up to its stop token, so the template
    needs no `{% generation %}` markers. Replies share a sequence while each one's prompt begins with the
    tokens so far and they fit `limits`. Where a template rewrites earlier turns, as reasoning templates do,
    each reply gets a sequence of its own. If `begun`, message `start` continues the reply before it.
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
    sequences: list[Tokens] = []
    prompt = long_texts.Growing(lambda text: _prompt(model, text, True, keep))
    reply: list[int] = []
    for turn, (text, reply_text) in zip(turns, texts, strict=True):
        if text[-20:].rstrip().endswith("<think>") and "</think>" not in reply_text:
            note("the generation prompt ends in <think>, which a reply does not close with </think>.")
        start, end, old_skipped = len(prompt.ids), len(prompt.ids) + len(reply), prompt.skipped
        follows = prompt.update(text) and prompt.ids[start:end] == reply and not model.arch.encoder
        reply = _reply(model, reply_text, keep)
        added = len(prompt.ids) - end + prompt.skipped - old_skipped + length(reply)
        follows = follows and len(prompt.ids) + prompt.skipped <= limits.prompt
        if sequences and follows and len(sequences[-1].response) + added <= limits.response:
            gap = prompt.ids[end:]
            sequences[-1].response.extend(gap + reply)
            sequences[-1].trained.extend([False] * len(gap) + [True] * len(reply))
            sequences[-1] = sequences[-1]._replace(reply_lengths=(*sequences[-1].reply_lengths, len(reply)))
        else:
            ids = long_texts.abridged(prompt.ids, keep, prompt.skipped)
            reply_ids = with_skipped(reply[:], skipped(reply))
            sequences.append(Tokens(ids, reply_ids, [True] * len(reply), turn, (len(reply),)))
    return sequences


def _chat(model: Pretrained, messages: object, name: str) -> list[Message]:
    return conversations.chat(messages, name, templates.source(model))


def _prompt(model: Pretrained, text: str, templated: bool, keep: int | None) -> list[int]:
    return _in_vocabulary(model, long_texts.ends(lambda x: model.encode_prompt(x, templated), text, keep))


def _reply(model: Pretrained, text: str, keep: int | None) -> list[int]:
    """Tokenises a reply through the template's stop token, without the whitespace that follows it."""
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
