"""Wraps a transformer as a `Decoder` for the sampler, optionally with an algorithm's logits processor."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from flax import struct

from rlhf_jax.arrays.packing import DecodeBatch
from rlhf_jax.arrays.sequences import Sequences
from rlhf_jax.models.architecture import Params
from rlhf_jax.models.transformer import Cache, Transformer
from rlhf_jax.sampling import ngrams
from rlhf_jax.sampling.decode import Decoder
from rlhf_jax.sampling.rules import Sampling


class Request(NamedTuple):
    """The prompts and settings that a decoder is built for."""

    start: Sequences
    group: int  # responses or beams per prompt
    sampling: Sampling
    rows: int | None = None  # total KV cache rows on all devices; None gives every response a row


def plain_decoder(
    model: Transformer,
    params: Params,
    request: Request,
    read: Callable[[jax.Array, jax.Array], jax.Array] | None = None,
) -> Decoder:
    """Prefills the prompts, and returns a decoder for their responses.

    Each step returns the model's logits, or `read(hidden states, previous tokens)` if `read` is given.
    """
    start, group, sampling, cache_rows = request
    prompt, mask = start.prompt, start.prompt_mask
    cache, first = model.prefill(
        params, prompt, mask, group, sampling.max_new_tokens, start.prompt_types, cache_rows
    )
    types = None if start.prompt_types is None else start.prompt_types[:, -1:].repeat(group, axis=1)

    def step(cache: Cache, tokens: jax.Array, rows: DecodeBatch) -> tuple[jax.Array, Cache]:
        hidden, cache = model.extend(params, cache, tokens, rows, types)
        return read(hidden, rows.computed.take(tokens)) if read else model.logits(params, hidden), cache

    context = first[:, :1] if model.arch.encoder else jnp.where(mask, prompt, ngrams.PAD)
    return Decoder(step, cache, first, model.seen_tokens(prompt, mask), context=context, rows=cache_rows)


class LogitsProcessor(struct.PyTreeNode):
    """An algorithm's custom logits processor. Its arrays are passed as arguments to the jitted sampler."""

    def for_sampling(self, params: Params, convert: Callable[[Params], Params]) -> "LogitsProcessor":
        """Returns a copy with its weights, if any, in the sampler's layout. `params` are the policy's."""
        return self

    def decoder(self, model: Transformer, params: Params, request: Request) -> Decoder:
        raise NotImplementedError

    @property
    def replaces_policy(self) -> bool:
        """True if no training pass can compute the sampled distribution, so only the sampler knows it."""
        return False
