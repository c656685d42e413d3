"""Generates responses by sampling or beam search, and decodes them to text."""

import dataclasses
import functools
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np

from rlhf_jax.arrays.microbatches import map_groups, map_rows
from rlhf_jax.arrays.packing import by_device
from rlhf_jax.arrays.sequences import Sequences
from rlhf_jax.errors import UserError
from rlhf_jax.hf.pretrained import Pretrained
from rlhf_jax.models.architecture import Params
from rlhf_jax.models.transformer import Cache, Transformer
from rlhf_jax.sampling import beams
from rlhf_jax.sampling.decode import Decoder, Sampled, sample
from rlhf_jax.sampling.decoders import LogitsProcessor, Request, plain_decoder
from rlhf_jax.sampling.layout import Layout
from rlhf_jax.sampling.rules import Sampling
from rlhf_jax.sampling.stop_strings import StopStrings
from rlhf_jax.settings import declared

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

MAX_TURNS = 4


def sampling_for(source: Pretrained, **settings: Any) -> Sampling:
    """Validates `settings`, and builds a `Sampling` with the checkpoint's stop tokens and strings added."""
    known = declared(Sampling)
    for name, value in settings.items():
        if name not in known:
            raise UserError(f"There is no generation setting {name!r}. There are: {', '.join(known)}.")
        if known[name].kind is tuple:
            settings[name] = tuple(value) if isinstance(value, list | tuple) else (value,)
        known[name].check(f"generation.{name}", value)
    stops, strings = list(source.stop_tokens), settings.get("stop_strings", ())
    if settings.get("learned_stops", Sampling.learned_stops):
        stops += source.learned_stop_tokens
        strings = settings["stop_strings"] = tuple(dict.fromkeys([*source.stop_strings, *strings]))
    for token in settings.pop("stop_tokens", ()):
        ids = source.tokenizer.encode(token, add_special_tokens=False) if isinstance(token, str) else [token]
        if len(ids) != 1 or type(ids[0]) is not int or not 0 <= ids[0] < source.arch.vocab_size:
            raise UserError(
                f"generation.stop_tokens: {token!r} is not one token of {source.name}, but {ids}. "
                "A longer text goes in generation.stop_strings."
            )
        stops += ids
    matcher = StopStrings.build(strings, source.tokenizer, source.arch.vocab_size) if strings else None
    gaps = _runs(sorted(source.tokenless - set(stops)))
    return Sampling(stop_tokens=tuple(dict.fromkeys(stops)), stop_matcher=matcher, tokenless=gaps, **settings)


def _runs(ids: list[int]) -> tuple[range, ...]:
    """Groups sorted ids into ranges of consecutive ids."""
    runs = np.split(ids, np.flatnonzero(np.diff(ids) > 1) + 1)
    return tuple(range(run[0], run[-1] + 1) for run in runs if len(run))


def respond(
    model: Transformer,
    params: Params,
    start: Sequences,
    keys: jax.Array,
    sampling: Sampling,
    limit: int = 64,
    steering: LogitsProcessor | None = None,
    layout: Layout = Layout(),  # noqa: B008
) -> Sampled:
    """Generates responses that continue the forced prefixes in `start`. Call it under `jax.jit`.

    Each device decodes `limit` responses or beams at a time. `keys` is [B, G]. Forced tokens count towards
    both `min_new_tokens` and `max_new_tokens`. A response takes the token type, if any, of its prompt's last
    token.
    """
    convert = functools.partial(layout.convert, model)
    weights = convert(params), steering and steering.for_sampling(params, convert)
    decode = functools.partial(_decode, dataclasses.replace(model, gathered=True), sampling, limit)
    sampled = layout.run(decode, weights, (start := model.typed(start), keys))
    if start.prompt_types is None:
        return sampled
    types = jnp.broadcast_to(start.prompt_types[:, -1, None, None], sampled.logprobs.shape)
    return sampled._replace(sequences=sampled.sequences.replace(response_types=types))


def _decode(model: Transformer, sampling: Sampling, limit: int, weights: tuple, rows: tuple) -> Sampled:
    (params, steering), (start, keys) = weights, rows

    def decoder(start: Sequences, group: int, rows: int | None = None) -> Decoder:
        request = Request(start, group, sampling, rows)
        return (steering.decoder if steering else plain_decoder)(model, params, request)

    def by_sampling(part: tuple[Sequences, jax.Array]) -> Sampled:
        start, keys = part
        devices, responses = by_device(keys).shape
        rows = devices * limit if responses > limit else None
        return sample(decoder(start, keys.shape[1], rows), start, keys, sampling)[0]

    def by_search(start: Sequences) -> Sampled:
        return beams.search(decoder(start, sampling.beams), _reorder_cache, start, sampling)

    if sampling.beams > 1:  # a prompt's beams compete, so they stay together
        return map_rows(by_search, start, max(limit // sampling.beams, 1))
    queued = limit * responses_per_row(sampling, start.prompt.shape[1], min(keys.shape[1], limit))
    return map_groups(by_sampling, (start, keys), keys.shape, queued)


def responses_per_row(sampling: Sampling, prompt_length: int, group: int) -> int:
    """Returns how many responses are queued for each row of the KV cache in continuous batching.

    All queued prompts are prefilled up front. The count is limited so that the keys and values of the waiting
    prompts add at most half to the cache's size.
    """
    return (
        min(1 + group * sampling.max_new_tokens // (2 * prompt_length), MAX_TURNS) if sampling.uneven else 1
    )


def _reorder_cache(cache: Cache, order: jax.Array) -> Cache:
    return Cache(cache.prompt, beams.take(cache.responses, order), cache.metadata)


def texts_of(
    tokens: np.ndarray, mask: np.ndarray, tokenizer: "PreTrainedTokenizerBase", sampling: Sampling
) -> tuple[list[str], list[list[int]]]:
    """Returns the B x G texts, stripped of stop tokens, stop strings and special tokens, and the full ids."""
    ids = [tokens[at][mask[at]].tolist() for at in np.ndindex(tokens.shape[:2])]
    return [text_of(row, tokenizer, sampling) for row in ids], ids


def text_of(ids: list[int], tokenizer: "PreTrainedTokenizerBase", sampling: Sampling) -> str:
    text = _plain_text(ids[:-1] if ids and ids[-1] in sampling.stop_tokens else ids, tokenizer)
    return sampling.stop_matcher.cut(text) if sampling.stop_matcher else text


def _plain_text(ids: list[int], tokenizer: "PreTrainedTokenizerBase") -> str:
    return tokenizer.decode(ids, skip_special_tokens=True, clean_up_tokenization_spaces=False)


def with_tokens(sample: dict[str, Any], tokenizer: "PreTrainedTokenizerBase") -> dict[str, Any]:
    """Adds `tokens`, the text of each completion id. A character split over tokens goes to the last one."""
    ids = sample["completion_ids"]
    decode = functools.partial(tokenizer.decode, clean_up_tokenization_spaces=False)
    tokens, start, done = [], 0, 0  # each decode starts at the previous emitted token, for context
    for end in range(1, len(ids) + 1):
        before, text = (decode(ids[start:stop]) for stop in (done, end))
        if text.endswith("\ufffd") and end < len(ids) and end - done < 4:
            tokens.append("")
        else:
            tokens.append(text[len(before) :])
            start, done = done, end
    return sample | {"tokens": tokens}


def continuations(texts: list[str], ids: list[list[int]], tokenizer: "PreTrainedTokenizerBase") -> list[str]:
    """Restores the leading space that joins each text to its prompt, which SentencePiece decoding drops."""
    anchor = tokenizer.encode("a", add_special_tokens=False)

    def spaces(tokens: list[int]) -> int:
        return _plain_text(tokens, tokenizer).count(" ")

    lost = [spaces(anchor + row[:1]) - spaces(anchor) - spaces(row[:1]) for row in ids]
    return [" " * count + text if text else text for count, text in zip(lost, texts, strict=True)]
