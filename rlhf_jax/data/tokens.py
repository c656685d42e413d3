"""Tokenises prompts and completions.

A prompt is tokenised alone, exactly as it is for generation. Its completion is tokenised separately, as a
continuation, so no token spans the boundary.

Many functions take `keep`, the maximum number of tokens that the caller will keep after truncation. If a text
is far longer than that, they return only the ids at its two ends, as an `Abridged` list.
"""

import contextlib
import itertools
import sys
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np

from rlhf_jax.arrays.batch import pad
from rlhf_jax.data import conversations, templates
from rlhf_jax.data.conversations import Message, note, shared, to_python
from rlhf_jax.data.images import ImageReader, images_of, with_images
from rlhf_jax.data.templates import ChatCutter, Template
from rlhf_jax.errors import UserError
from rlhf_jax.hf.pretrained import Pretrained

Options = Mapping[str, Any] | None  # the arguments of a chat template
Tokenise = Callable[[str], list[int]]

PAD = -1  # marks padding in the token ids that the Python API takes and returns
# The limit on a chat's reply count times its length in characters. Tokenising can cost that much, because
# each reply may need its own copy of the chat.
MAX_CHAT = 10**9
MAX_WHOLE_TEXT = 2**16  # a text of up to this many characters is always tokenised whole
# When tokenising skips a text's middle, ids near the gap may be wrong, so each end keeps this many extra.
_MARGIN = 1024
# The skipped middle of a long text is a multiple of this many characters. Tokenizers split long runs of
# digits or of one letter into fixed-size chunks, and this keeps the chunks after the gap aligned.
_PERIOD = 3 * 1024
# Text appended to a tokenised text is tokenised together with the last `_CONTEXT` old characters. The old
# and new token ids are joined only if they agree on `_OVERLAP` consecutive tokens.
_CONTEXT, _OVERLAP = 128, 8


class Tokens(NamedTuple):
    prompt: list[int]
    response: list[int]
    trained: list[bool]  # the response's loss mask; false for user and tool messages between replies
    turn: int = 0  # in a chat, the number of messages in the prompt
    reply_lengths: tuple[int, ...] = ()  # in a chat or dialogue, the number of tokens in each trained reply

    def opened_with(self, opening: list[int]) -> "Tokens":
        """Prepends the ids `opening` to the response as trained tokens, unless it starts with them."""
        if self.response[: len(opening)] == opening:
            return self
        lengths = self.reply_lengths and (len(opening) + self.reply_lengths[0], *self.reply_lengths[1:])
        response = _with_skipped(opening + self.response, skipped(self.response))
        return self._replace(
            response=response, trained=[True] * len(opening) + self.trained, reply_lengths=lengths
        )


class Limits(NamedTuple):
    """The token limits for packing several replies of a chat into one training sequence."""

    prompt: int = sys.maxsize  # the maximum length of the chat before a reply, in tokens
    response: int = sys.maxsize  # the maximum tokens from a sequence's first reply to the end of its last


def template_options(row: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the chat template's arguments from the row's `chat_template_kwargs` and `tools`, as in TRL."""
    options = conversations.parsed(row.get("chat_template_kwargs") or {}, "`chat_template_kwargs`")
    if not isinstance(options, dict):
        raise UserError("`chat_template_kwargs` must be an object.")
    return options | ({"tools": row["tools"]} if row.get("tools") else {})


def encode(model: Pretrained, prompt: object, options: Options = None, keep: int | None = None) -> list[int]:
    """Tokenises a prompt: a string as it is, or messages through the chat template. BOS is never doubled."""
    text = prompt if isinstance(prompt, str) else chat_text(model, prompt, generate=True, options=options)
    if not (ids := _prompt(model, text, templated=not isinstance(prompt, str), keep=keep)):
        raise UserError("the prompt is empty.")
    return ids


def chat_text(model: Pretrained, messages: object, *, generate: bool, options: Options = None) -> str:
    if not isinstance(messages, list | tuple):
        raise UserError("`prompt` must be a string, or a list of messages with `role` and `content`.")
    template, messages = Template(model, options), _chat(model, messages, "prompt")
    return template.prompt(messages) if generate else template.render(messages)


def check_image_tokens(model: Pretrained, ids: list[int], chat: object) -> None:
    """Raises unless the image tokens in a prompt's `ids` are exactly those of the images in its `chat`."""
    if (vision := model.vision) and not skipped(ids):
        expected = sum(vision.tile_count(*x.size) * vision.tower.tokens for x in images_of(chat))
        if ids.count(vision.token_id) != expected:
            token = model.tokenizer.decode([vision.token_id])
            raise UserError(
                f"the prompt has {token} where there is no image. Give the images in a column `image` or "
                "`images`, or as parts of a message."
            )


def truncate(model: Pretrained, ids: list[int], limit: int, side: str) -> list[int]:
    """Truncates `ids` to `limit` tokens on `side`, keeping outer special tokens such as BOS and EOS."""
    if len(ids) <= limit:
        return ids
    prefix, suffix = model.prompt_affixes
    start = len(prefix) if ids[: len(prefix)] == prefix else 0
    end = len(ids) - len(suffix) if ids[len(ids) - len(suffix) :] == suffix else len(ids)
    excess = len(ids) - limit
    if excess >= end - start:
        raise UserError(f"A prompt length of {limit} leaves no room beside the special tokens. Raise it.")
    return ids[:start] + ids[start + excess :] if side == "left" else ids[: end - excess] + ids[end:]


def continuation(model: Pretrained, text: str, keep: int | None = None) -> list[int]:
    return _in_vocabulary(model, _tokenise_ends(model.encode_continuation, text, keep))


def completion(model: Pretrained, text: str, keep: int | None = None) -> list[int]:
    """Tokenises a completion and appends EOS.

    For an encoder like BERT, the completion instead gets the special tokens of a sentence pair's second text.
    """
    ids = continuation(model, text, keep)
    if model.arch.causal:
        return _with_stop(model, ids)
    return _with_skipped(model.second_affixes[0] + ids + model.second_affixes[1], skipped(ids))


def response(
    model: Pretrained, prompt: Any, reply: Any, options: Options, keep: int | None = None
) -> list[int]:
    """Tokenises `reply` as a response to `prompt`, as training does. Both may be strings or message lists."""
    if not isinstance(prompt, list):
        return completion(model, reply, keep)
    reply = [{"role": "assistant", "content": reply}] if isinstance(reply, str) else reply
    prompt, reply = _chat(model, prompt, "prompt"), _chat(model, reply, "completion")
    begun = conversations.is_begun(prompt)
    sequences = replies(model, prompt + reply, len(prompt), Limits(), options, keep, begun)
    return sequences[0].response if sequences else []


def plain_text(model: Pretrained, text: str, keep: int | None = None) -> Tokens:
    """Tokenises `text` as a response, so that every token is trained on.

    The prompt is just BOS. A model without BOS gets EOS instead, the usual separator between documents.
    """
    if model.arch.encoder:
        raise UserError(f"{model.name} is an encoder-decoder, so it needs a `prompt` and a `completion`.")
    start, ids = model.prompt_affixes[0], encode(model, text, keep=keep)
    ids = _with_stop(model, _with_skipped(ids[len(start) :], skipped(ids)))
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
    needs no `{% generation %}` markers. Replies are packed into one sequence as long as they fit `limits`. If
    the template rewrites earlier turns, as reasoning templates do, each reply gets its own sequence. `begun`
    means that message `start` continues an assistant prefill.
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
    template = Template(model, options)
    first, rest = [], turns
    if begun and messages[start]["role"] == "assistant":
        if start in turns:
            first = [template.continuation(messages[:start], messages[start])]
        messages = conversations.joined(messages[:start], messages[start:])
        rest = [turn - 1 for turn in turns if turn > start]

    def sequences(local: bool) -> list[Tokens]:
        texts = itertools.chain(first, template.turns(messages, rest, local))
        return _sequences(model, turns, texts, limits, keep)

    with contextlib.suppress(templates.NotLocal):
        return sequences(local=True)
    return sequences(local=False)


def _sequences(
    model: Pretrained, turns: list[int], texts: Iterable[tuple[str, str]], limits: Limits, keep: int | None
) -> list[Tokens]:
    """Tokenises the (prompt, reply) text of each turn, and packs consecutive replies into one sequence.

    A reply is packed only if its prompt begins with the sequence so far, and `limits` leaves room for it.
    A reply to a new image starts a new sequence, since only a prompt can hold images.
    """
    sequences: list[Tokens] = []
    prompt = _GrowingText(lambda text: _prompt(model, text, True, keep))
    reply: list[int] = []
    for turn, (text, reply_text) in zip(turns, texts, strict=True):
        if text[-20:].rstrip().endswith("<think>") and "</think>" not in reply_text:
            note("the generation prompt ends in <think>, which a reply does not close with </think>.")
        # The previous reply should reappear in this turn's prompt at `start:end`.
        start, end = len(prompt.ids), len(prompt.ids) + len(reply)
        old_skipped = prompt.skipped
        follows = prompt.update(text) and prompt.ids[start:end] == reply and not model.arch.encoder
        reply = _reply(model, reply_text, keep)
        added = len(prompt.ids) - end + prompt.skipped - old_skipped + length(reply)
        follows = follows and len(prompt.ids) + prompt.skipped <= limits.prompt
        follows = follows and not (model.vision and model.vision.token_id in prompt.ids[end:])
        if sequences and follows and len(sequences[-1].response) + added <= limits.response:
            gap = prompt.ids[end:]
            sequences[-1].response.extend(gap + reply)
            sequences[-1].trained.extend([False] * len(gap) + [True] * len(reply))
            sequences[-1] = sequences[-1]._replace(reply_lengths=(*sequences[-1].reply_lengths, len(reply)))
        else:
            ids = _abridged(prompt.ids, keep, prompt.skipped)
            reply_ids = _with_skipped(reply[:], skipped(reply))
            sequences.append(Tokens(ids, reply_ids, [True] * len(reply), turn, (len(reply),)))
    return sequences


def _chat(model: Pretrained, messages: object, name: str) -> list[Message]:
    return conversations.chat(messages, name, templates.source(model))


def _prompt(model: Pretrained, text: str, templated: bool, keep: int | None) -> list[int]:
    return _in_vocabulary(model, _tokenise_ends(lambda x: model.encode_prompt(x, templated), text, keep))


def _reply(model: Pretrained, text: str, keep: int | None) -> list[int]:
    """Tokenises a rendered reply up to and including its stop token, dropping any whitespace after that."""
    ids = continuation(model, text.rstrip(), keep)
    return ids if ids and ids[-1] in model.stop_tokens else completion(model, text, keep)


def _with_stop(model: Pretrained, ids: list[int]) -> list[int]:
    return ids if ids and ids[-1] in model.stop_tokens else _with_skipped(ids + _eos(model), skipped(ids))


def _in_vocabulary(model: Pretrained, ids: list[int]) -> list[int]:
    if max(ids, default=0) >= model.arch.vocab_size:
        raise UserError(f"token {max(ids)} is beyond the {model.arch.vocab_size} embeddings of {model.name}.")
    return ids


def _eos(model: Pretrained) -> list[int]:
    if not model.stop_tokens:
        raise UserError(f"{model.name} has no EOS token to end a completion with.")
    return [model.stop_tokens[0]]


# Queries and responses passed to the Python API, as strings, chats or token ids


class Query(NamedTuple):
    """A query of the Python API."""

    ids: list[int]
    chat: list[Message] | None = None  # its messages, if it has any, with their images read

    def cut(self, model: Pretrained, limit: int, side: str) -> "Query":
        """Truncates the query to `limit` tokens. A chat loses its oldest turns first."""
        if len(self.ids) <= limit or not self.chat:
            return self._replace(ids=truncate(model, self.ids, limit, side))
        if kept := ChatCutter(lambda x: encode(model, x), limit, side)(self.chat, len(self.ids)):
            return Query(kept.ids, kept.messages)
        raise UserError(
            f"A chat's system message, images and template alone exceed {limit} tokens. Raise that limit."
        )


def query_ids(model: Pretrained, queries: Any) -> list[list[int]]:
    """Returns each query's token ids, without padding. A chat with images is refused."""
    return [query.ids for query in _queries(model, queries, reads_images=False)]


def read_queries(model: Pretrained, queries: Any) -> list[Query]:
    """Tokenises queries, which may be chats with images. Its own result passes through unchanged."""
    if isinstance(queries, list) and queries and isinstance(queries[0], Query):
        return queries
    rows = _queries(model, queries, reads_images=bool(model.vision))
    for row in rows:
        check_image_tokens(model, *row)
    return rows


def _queries(model: Pretrained, queries: Any, reads_images: bool) -> list[Query]:
    if isinstance(queries, str) or not len(queries):
        raise UserError("Give a list of one or more queries.")
    queries = to_python(queries)
    if isinstance(queries, dict) or any(isinstance(query, dict) for query in queries):
        raise UserError("A message is not a query. Wrap the chat in a list, as in [[system, user]].")
    rows = []
    for number, query in enumerate(queries):
        if isinstance(query, str):
            rows.append(Query(encode(model, query)))
        elif isinstance(query, list | tuple) and query and isinstance(query[0], dict):
            chat = _chat(model, query, "prompt")
            chat = with_images(chat, ImageReader()) if reads_images and images_of(chat) else chat
            rows.append(Query(_prompt(model, Template(model).prompt(chat), templated=True, keep=None), chat))
        else:
            rows.append(Query([i for i in _checked_ids(model, query) if i != PAD]))
        if not rows[-1].ids:
            raise UserError(f"Query {number} has no tokens.")
    return rows


def response_ids(
    model: Pretrained, responses: Any, queries: int, group: int | None
) -> tuple[np.ndarray, np.ndarray]:
    """Returns padded response ids and their mask, both [B, G, R]. If `responses` is None, R is 0."""
    if responses is None:
        responses = [[[]] * (1 if group is None else group)] * queries
    groups = [[_checked_ids(model, response) for response in each] for each in to_python(responses)]
    sizes = {len(each) for each in groups} | ({group} if group else set())
    if len(groups) != queries or len(sizes) != 1 or 0 in sizes:
        raise UserError(
            f"{queries} queries need as many groups of responses, of one size above 0, but there are "
            f"{len(groups)} of sizes {sorted(sizes)}."
        )
    tokens, mask = pad([response for each in groups for response in each])
    mask &= tokens != PAD
    if (mask[:, 1:] > mask[:, :-1]).any():
        raise UserError("Padding (-1) may only come at the end of a response.")
    shape = (queries, len(groups[0]), mask.shape[-1])
    return (tokens * mask).reshape(shape), mask.reshape(shape)


def _checked_ids(model: Pretrained, row: object) -> list[int]:
    size = model.arch.vocab_size
    try:
        ids = np.asarray(row)
    except ValueError:  # nested lists of unequal lengths
        ids = np.asarray(row, object)
    if ids.ndim != 1 or (ids.size and (ids.dtype.kind not in "iu" or ids.min() < PAD or ids.max() >= size)):
        raise UserError(
            f"Expected a row of token ids below {size}, with -1 for padding, but found {row!r:.60}. "
            "Queries are [batch, length] and responses [batch, responses, length]."
        )
    return ids.tolist()


# Fast tokenisation of very long texts


class Abridged(list):
    """The token ids at both ends of a long text. `skipped` is the (estimated) number of ids left out."""

    skipped: int


def _with_skipped(ids: list[int], count: int) -> list[int]:
    if count:
        ids = Abridged(ids)
        ids.skipped = count
    return ids


def skipped(ids: list[int]) -> int:
    return ids.skipped if isinstance(ids, Abridged) else 0


def length(ids: list[int]) -> int:
    """Returns a text's token count, including the middle tokens that an `Abridged` list leaves out."""
    return len(ids) + skipped(ids)


def _abridged(ids: list[int], keep: int | None, missing: int) -> list[int]:
    """Drops the middle of a long list of ids, keeping `keep + _MARGIN` ids at each end.

    `missing` is the number of ids that were dropped earlier. It is included in the result's `skipped` count.
    """
    if keep is None or len(ids) <= 2 * (end := keep + _MARGIN):
        return _with_skipped(ids[:], missing)
    return _with_skipped(ids[:end] + ids[-end:], missing + len(ids) - 2 * end)


def _tokenise_ends(tokenise: Tokenise, text: str, keep: int | None) -> list[int]:
    """Tokenises `text`. If it is very long, skips the middle and returns only the ids of both ends."""
    size = 8 * ((keep or 0) + _MARGIN)
    while keep is not None and len(text) > max(MAX_WHOLE_TEXT, 4 * size):
        removed = (len(text) - 2 * size) // _PERIOD * _PERIOD
        first, ids = len(tokenise(text[:size])), tokenise(text[:size] + text[size + removed :])
        if min(first, len(ids) - first) > keep + 2 * _MARGIN:
            return _abridged(ids, keep, round(removed * len(ids) / (len(text) - removed)))
        size *= 4
    return tokenise(text)


class _GrowingText:
    """Incrementally tokenises a text that changes only near its end, as a chat does from turn to turn."""

    def __init__(self, tokenise: Tokenise) -> None:
        self._tokenise, self._text = tokenise, ""
        self.ids: list[int] = []
        self.skipped = 0

    def update(self, text: str) -> bool:
        """Tokenises the new `text`. Returns True if the previous ids are a prefix of the new ones."""
        previous, self._text = self._text, text
        if (start := shared(previous, text) - _CONTEXT) > 0:
            old, new = self._tokenise(previous[start:]), self._tokenise(text[start:])
            common = shared(old, new)
            tail = old[common - _OVERLAP :]
            if common >= _OVERLAP and not skipped(old) and self.ids[-len(tail) :] == tail:
                self.ids[-len(tail) :] = new[common - _OVERLAP :]
                self.skipped += skipped(new)
                return common == len(old)
        old, new = self.ids, self._tokenise(text)
        self.ids, self.skipped = list(new), skipped(new)
        return new[: len(old)] == old
