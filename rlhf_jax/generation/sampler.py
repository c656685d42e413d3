"""The one decoding loop. It is pure, so call it under `jax.jit`."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from rlhf_jax.generation.rules import Sampling
from rlhf_jax.logprobs import token_logprobs
from rlhf_jax.models.architecture import Params
from rlhf_jax.models.transformer import Cache, Transformer
from rlhf_jax.sequences import Sequences, select

# (state, the tokens just chosen [B, G]) -> (the next logits [B, G, V], state). Guidance goes here.
NextLogits = Callable[[Any, jax.Array], tuple[jax.Array, Any]]


class Sampled(NamedTuple):
    sequences: Sequences  # each response ends with its stop token, if it reached one
    logprobs: jax.Array  # [B, G, R], under the filtered distribution; 0 at forced tokens and padding
    finished: jax.Array  # [B, G], whether the response reached a stop token


def row_keys(key: jax.Array, rows: jax.Array, group: int) -> jax.Array:
    """A key for each response to the prompts numbered `rows`, whatever batch they come in. [B] -> [B, G]."""
    fold = jax.vmap(jax.random.fold_in, (None, 0))
    return jax.vmap(fold, (0, None))(fold(key, rows), jnp.arange(group))


def sample(
    model: Transformer, params: Params, start: Sequences, keys: jax.Array, sampling: Sampling
) -> Sampled:
    """Completes `start`, whose responses are forced prefixes and may be empty. `keys` is [B, G].

    Forced tokens count towards both length limits. With token types, a response has its prompt's last type.
    """
    params = model.cast(params)  # once, not at every step
    length = sampling.max_new_tokens
    cache, first = model.prefill(
        params, start.prompt, start.prompt_mask, keys.shape[1], length, start.prompt_types
    )
    types = None if start.prompt_types is None else jnp.broadcast_to(start.prompt_types[:, -1:], keys.shape)

    def next_logits(cache: Cache, tokens: jax.Array) -> tuple[jax.Array, Cache]:
        hidden, cache = model.extend(params, cache, tokens, types)
        return model.logits(params, hidden), cache

    sampled, _ = decode(next_logits, cache, first, start, keys, sampling)
    if types is None:
        return sampled
    return sampled._replace(
        sequences=sampled.sequences.replace(response_types=types[..., None].repeat(length, -1))
    )


def decode(
    next_logits: NextLogits,
    state: Any,
    first: jax.Array,
    start: Sequences,
    keys: jax.Array,
    sampling: Sampling,
) -> tuple[Sampled, Any]:
    """Draws tokens from `next_logits` until every response has stopped. Returns them and the last state."""
    length = sampling.max_new_tokens
    if start.response.shape[-1] > length:
        raise ValueError(f"Prefixes of {start.response.shape[-1]} tokens exceed max_new_tokens = {length}.")
    padding = ((0, 0), (0, 0), (0, length - start.response.shape[-1]))
    prefix, forced = jnp.pad(start.response, padding), jnp.pad(start.response_mask, padding)

    def unfinished(loop: tuple) -> jax.Array:
        slot, _, _, finished, _ = loop
        return (slot < length) & ~finished.all()

    def step(loop: tuple) -> tuple:
        slot, state, previous, finished, written = loop
        logits, state = next_logits(state, previous)
        logits = sampling.filter(sampling.policy_logits(logits, slot))
        if sampling.temperature == 0:
            token = logits.argmax(-1)
            logprob = token_logprobs(logits, token)
        else:
            token, logprob = jax.vmap(jax.vmap(lambda key, x: _draw(jax.random.fold_in(key, slot), x)))(
                keys, logits
            )
        token = select(~finished, jnp.where(forced[..., slot], prefix[..., slot], token))
        written = tuple(
            x.at[..., slot].set(new) for x, new in zip(written, (token, ~finished, logprob), strict=True)
        )
        return slot + 1, state, token, finished | sampling.is_stop(token), written

    empty = tuple(jnp.zeros(forced.shape, dtype) for dtype in (jnp.int32, bool, jnp.float32))
    loop = (jnp.int32(0), state, first, jnp.zeros(keys.shape, bool), empty)
    _, state, _, finished, (tokens, mask, logprobs) = jax.lax.while_loop(unfinished, step, loop)
    actions = mask & ~forced
    sequences = start.replace(response=tokens, response_mask=mask, action_mask=actions)
    return Sampled(sequences, select(actions, logprobs), finished), state


def _draw(key: jax.Array, logits: jax.Array) -> tuple[jax.Array, jax.Array]:
    """A token from softmax(logits [V]), and its log-prob.

    It draws a block of the vocabulary and then a token in it: 2 sqrt(V) random numbers rather than V.
    """
    width = math.isqrt(logits.size - 1) + 1
    blocks = jnp.pad(logits, (0, -logits.size % width), constant_values=-jnp.inf).reshape(-1, width)
    masses = jax.nn.logsumexp(blocks, axis=-1)
    block_key, token_key = jax.random.split(key)
    block = jax.random.categorical(block_key, masses)
    offset = jax.random.categorical(token_key, blocks[block])
    return block * width + offset, blocks[block, offset] - jax.nn.logsumexp(masses)
