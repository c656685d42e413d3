"""The sampling loop, which takes its logits from any `Decoder`. It is pure, so call it under `jax.jit`."""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from rlhf_jax.arrays.masking import select
from rlhf_jax.arrays.packing import DecodeBatch, by_device, refill
from rlhf_jax.arrays.sequences import Sequences
from rlhf_jax.logprobs import entropy, token_logprobs
from rlhf_jax.parallel import sharding
from rlhf_jax.sampling.rules import FORBIDDEN, History, Sampling

DECODE = "decode"  # the loop's name in a compiled program and in a profile
FEWEST_ROWS = 8  # fewer rows are no faster on a CPU, where reading the weights dominates


class Decoder(NamedTuple):
    """A source of next-token logits whose prompts are already prefilled."""

    # (state, tokens [B, G], rows) -> the logits of `rows.computed`, and the next state
    step: Callable[[Any, jax.Array, DecodeBatch], tuple[jax.Array, Any]]
    state: Any
    first: jax.Array  # [B, G], the tokens for the first step
    seen: jax.Array | None = None  # [B, V], the tokens before the response, for the repetition penalty
    allow: Callable[..., jax.Array] | None = None  # (state, logits, rows) -> which logits are allowed
    context: jax.Array | None = None  # [B, P], the tokens of `seen` in order, left-padded with -1
    rows: int | None = None  # total KV cache rows on all devices; None gives every response a row


class Sampled(NamedTuple):
    sequences: Sequences  # each response ends with its stop token, if it reached one
    logprobs: jax.Array  # [B, G, R], under the filtered distribution; 0 at forced tokens and padding
    finished: jax.Array  # [B, G], whether the response reached a stop token or string
    entropy: jax.Array | None = None  # [B, G, R], of that distribution; None after a beam search


class Written(NamedTuple):
    """The outputs that the loop records at each response position."""

    token: jax.Array
    logprob: jax.Array
    entropy: jax.Array
    allowed: jax.Array | None


class Loop(NamedTuple):
    """The carry of the decoding loop."""

    steps: jax.Array
    slots: jax.Array  # [B, G], how many tokens each response has
    finished: jax.Array
    history: History
    previous: jax.Array
    slot_table: (
        jax.Array | None
    )  # slot table from responses to KV cache rows; None if every response has a row
    state: Any
    written: Written


class Given(NamedTuple):
    """Forced tokens, which the loop emits instead of sampling."""

    tokens: jax.Array  # [B, G, R]
    forced: jax.Array  # [B, G, R], true where the token is forced
    # [B, G], token limit per episode; 0 once it has ended. If this is set, forced tokens never end a turn.
    limits: jax.Array | None = None


def row_keys(key: jax.Array, rows: jax.Array, group: int) -> jax.Array:
    """Derives a key per response from the prompt indices `rows`, regardless of batching. [B] -> [B, G]."""
    key = key if jnp.issubdtype(key.dtype, jax.dtypes.prng_key) else jax.random.wrap_key_data(key)
    fold = jax.vmap(jax.random.fold_in, (None, 0))
    return jax.vmap(fold, (0, None))(fold(key, rows), jnp.arange(group))


def prefixes(start: Sequences, length: int) -> tuple[jax.Array, jax.Array]:
    """Returns the forced tokens and their mask, each padded to [B, G, length]."""
    if start.response.shape[-1] > length:
        raise ValueError(f"Prefixes of {start.response.shape[-1]} tokens exceed max_new_tokens = {length}.")
    padding = ((0, 0), (0, 0), (0, length - start.response.shape[-1]))
    return jnp.pad(start.response, padding), jnp.pad(start.response_mask, padding)


def sample(decoder: Decoder, start: Sequences, keys: jax.Array, sampling: Sampling) -> tuple[Sampled, Any]:
    """Samples until every response in `start` has ended. Returns the result and the decoder's final state.

    If the decoder has an `allow` function, `sequences.allowed` records the tokens that passed every filter.
    """
    given = Given(*prefixes(start, sampling.max_new_tokens))
    loop = decode(decoder, begin(decoder, sampling), given, keys, sampling)
    return result(start, loop.written, loop.slots, loop.finished, given.forced), loop.state


def begin(decoder: Decoder, sampling: Sampling) -> Loop:
    shape, (devices, responses) = decoder.first.shape, by_device(decoder.first).shape
    slot_table = jnp.zeros((devices, responses, decoder.rows // devices), bool) if decoder.rows else None
    slots, zeros = jnp.zeros(shape, jnp.int32), jnp.zeros((*shape, sampling.max_new_tokens), jnp.float32)
    allowed_bits = None
    if decoder.allow:
        rows = DecodeBatch.of(slots, slots == 0, slot_table)
        vocabulary = jax.eval_shape(decoder.step, decoder.state, decoder.first, rows)[0].shape[-1]
        allowed_bits = jnp.zeros((*zeros.shape, math.ceil(vocabulary / 8)), jnp.uint8)
    empty = Written(zeros.astype(jnp.int32), zeros, zeros, allowed_bits)
    history = sampling.begin(shape, decoder.seen, decoder.context)
    return Loop(jnp.int32(0), slots, slots > 0, history, decoder.first, slot_table, decoder.state, empty)


def decode(
    decoder: Decoder, loop: Loop, given: Given, keys: jax.Array, sampling: Sampling, steps: int | None = None
) -> Loop:
    """Decodes until no response is `live`, or for at most `steps` steps."""
    length, impl, in_turns = sampling.max_new_tokens, jax.random.key_impl(keys), given.limits is not None
    if (
        given.limits is not None and loop.slot_table is not None
    ):  # an episode keeps its cache row across turns
        loop = loop._replace(slot_table=refill(loop.slot_table, given.limits > 0))

    def step(most: int | None, loop: Loop) -> Loop:
        slot_table = (
            loop.slot_table
            if loop.slot_table is None or in_turns
            else refill(loop.slot_table, live(loop, given))
        )
        rows = DecodeBatch.of(jnp.minimum(loop.slots, length - 1), live(loop, given), slot_table, most)
        rows = rows._replace(shared_slot=loop.steps) if slot_table is None and not in_turns else rows
        logits, state = decoder.step(loop.state, loop.previous, rows)
        allow = decoder.allow and functools.partial(decoder.allow, state, rows=rows)
        key_data, *inputs = rows.computed.take((jax.random.key_data(keys), rows.slots, loop.history))
        step_keys = jax.random.wrap_key_data(key_data, impl=impl)
        token, logprob, entropies, allowed = rows.computed.put(
            _choose(sampling, logits, allow, step_keys, *inputs)
        )
        forced_token, is_forced = (
            jnp.take_along_axis(x, rows.slots[..., None], 2)[..., 0] for x in given[:2]
        )
        token = jnp.where(is_forced, forced_token, token)
        if allowed is not None:  # a forced token is always allowed
            allowed = jnp.packbits(allowed | (jnp.arange(allowed.shape[-1]) == token[..., None]), axis=-1)
        history, stopped = sampling.advance(loop.history, token, is_forced if in_turns else None)

        def if_active(new: jax.Array, old: jax.Array) -> jax.Array:
            return jnp.where(jnp.expand_dims(rows.active, range(2, new.ndim)), new, old)

        record = jax.vmap(jax.vmap(lambda x, slot, new: x.at[slot].set(new, mode="drop")))
        at, new = jnp.where(rows.active, rows.slots, length), Written(token, logprob, entropies, allowed)
        written = jax.tree.map(lambda x, new: record(x, at, new), loop.written, new)
        before = loop.finished, loop.history, loop.previous
        stopped, history, token = jax.tree.map(if_active, (stopped, history, token), before)
        return Loop(
            loop.steps + 1, loop.slots + rows.active, stopped, history, token, slot_table, state, written
        )

    last_step = None if steps is None else loop.steps + steps
    sizes = _step_sizes(
        by_device(keys).shape[1] if loop.slot_table is None else loop.slot_table.shape[2], sampling
    )
    with jax.named_scope(DECODE):
        for most, fewer in zip(sizes, [*sizes[1:], 0], strict=True):

            def crowded(loop: Loop, fewer: Any = fewer) -> jax.Array:
                more = (by_device(live(loop, given)).sum(1) > fewer).any()
                return more if last_step is None else more & (loop.steps < last_step)

            loop = jax.lax.while_loop(crowded, functools.partial(step, most), loop)
    return loop


def live(loop: Loop, given: Given) -> jax.Array:
    """Returns a mask [B, G] of the responses that can continue. An episode also needs a KV cache row."""
    if given.limits is None:
        return (loop.slots < given.forced.shape[-1]) & ~loop.finished
    going = (loop.slots < given.limits) & ~loop.finished
    return going if loop.slot_table is None else going & loop.slot_table.any(2).reshape(going.shape)


def result(
    start: Sequences, written: Written, lengths: jax.Array, finished: jax.Array, forced: jax.Array
) -> Sampled:
    (tokens, logprobs, entropies, allowed), mask = written, jnp.arange(forced.shape[-1]) < lengths[..., None]
    actions = mask & ~forced
    sequences = start.replace(response=tokens, response_mask=mask, action_mask=actions, allowed=allowed)
    return Sampled(sequences, select(actions, logprobs), finished, select(actions, entropies))


def _step_sizes(rows: int, sampling: Sampling) -> list[int | None]:
    """Returns the rows that each successive decode loop computes, where None means all of them.

    On a CPU, matmul time grows with the rows, so the last responses finish in a second, smaller loop.
    """
    fewer = max(rows // 4, FEWEST_ROWS)
    return [None, fewer] if sharding.platform() == "cpu" and sampling.uneven and fewer < rows else [None]


def _choose(
    sampling: Sampling,
    logits: jax.Array,
    allow: Callable[[jax.Array], jax.Array] | None,
    keys: jax.Array,
    slots: jax.Array,
    history: History,
) -> tuple[jax.Array, jax.Array, jax.Array, jax.Array | None]:
    """Returns the next tokens, their log-probs, the entropies and, with `allow`, the allowed-token mask."""
    logits = sampling.policy_logits(sampling.penalize(_whole_rows(logits), history), slots)
    if allow:
        logits = jnp.where(allow(logits), logits, FORBIDDEN)
    logits = sampling.filter(sampling.ban_repeats(logits, history))
    allowed = logits > FORBIDDEN / 2 if allow else None
    if sampling.temperature == 0:
        return (token := logits.argmax(-1)), token_logprobs(logits, token), entropy(logits), allowed
    return *jax.vmap(jax.vmap(_draw))(keys, slots, logits), allowed


def _whole_rows(logits: jax.Array) -> jax.Array:
    """Reshards logits from vocabulary shards to row shards, which is cheaper than gathering them."""
    if len(logits) % sharding.axis_size(sharding.AXES) == 0:
        return sharding.constrain(logits, sharding.AXES)
    return sharding.constrain(logits, sharding.ROWS, "tensor")


def _draw(key: jax.Array, slot: jax.Array, logits: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Samples from softmax(logits [V]) in two passes, and returns the token, its log-prob and the entropy.

    It draws a block of the vocabulary and then a token in it, using 2 sqrt(V) random numbers instead of V.
    """
    width = math.isqrt(logits.size - 1) + 1
    floor = 4 * FORBIDDEN  # finite, and below any token's logit
    padded = jnp.pad(jnp.maximum(logits, floor), (0, -logits.size % width), constant_values=floor)
    blocks = padded.reshape(-1, width)
    peaks = blocks.max(-1)
    gaps = blocks - peaks[:, None]
    sums, weighted_gaps = jnp.exp(gaps).sum(-1), (jnp.exp(gaps) * gaps).sum(-1)
    masses = peaks + jnp.log(sums)
    total = jax.nn.logsumexp(masses)
    block_key, token_key = jax.random.split(jax.random.fold_in(key, slot))
    block = jax.random.categorical(block_key, masses)
    offset = jax.random.categorical(token_key, blocks[block])
    nats = -jnp.sum(jnp.exp(peaks - total) * (weighted_gaps + sums * (peaks - total)))
    return block * width + offset, blocks[block, offset] - total, nats
