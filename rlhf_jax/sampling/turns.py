"""Multi-turn sampling. Between turns, the KV cache stays on the devices while the host appends tokens.

Each turn goes to the host as soon as it ends, but the next turns start together, once all answers are in. The
device computation therefore never depends on how long an answer takes, and runs are exactly reproducible.
"""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import jax
import jax.numpy as jnp
import numpy as np

from rlhf_jax.arrays.microbatches import cut_groups
from rlhf_jax.arrays.packing import by_device
from rlhf_jax.arrays.sequences import Sequences
from rlhf_jax.models.architecture import Params
from rlhf_jax.models.transformer import Transformer
from rlhf_jax.parallel import hosts, sharding
from rlhf_jax.sampling import decode
from rlhf_jax.sampling.decode import Decoder, Given, Loop, Sampled
from rlhf_jax.sampling.decoders import LogitsProcessor, Request, plain_decoder
from rlhf_jax.sampling.layout import Layout
from rlhf_jax.sampling.respond import responses_per_row
from rlhf_jax.sampling.rules import Sampling

STEPS = 16  # decoding steps between checks for finished turns


class Partner(Protocol):
    """Answers the model's turns. Responses are numbered from 0 to B x G - 1, across all hosts."""

    def submit(self, number: int, ids: list[int], stopped: bool) -> None:
        """Accepts a turn's ids without blocking. `stopped` is false if the turn hit the token limit."""

    def answers(self) -> Mapping[int, Sequence[int] | None]:
        """Returns the ids that follow each turn submitted since the last call; None ends the response."""


@dataclass(frozen=True)
class Sampler:
    """Samples episodes, with the arguments of `respond`. `max_new_tokens` covers all turns and answers."""

    model: Transformer
    params: Params
    sampling: Sampling
    limit: int
    steering: LogitsProcessor | None = None
    layout: Layout = Layout()  # noqa: RUF009

    def run(self, start: Sequences, rows: np.ndarray, key: jax.Array, partner: Partner) -> Sampled:
        """Samples every episode to its end. `start` holds NumPy arrays.

        `start.response` holds the part of each prompt that its group does not share. Those tokens do not
        count towards `max_new_tokens`.
        """
        (batch, group, opening), length = start.response.shape, self.sampling.max_new_tokens
        sampling = dataclasses.replace(self.sampling, max_new_tokens=opening + length)
        given = [np.pad(x, ((0, 0), (0, 0), (0, length))) for x in (start.response, start.response_mask)]
        tokens, forced = (x.reshape(batch * group, -1) for x in given)
        keys = hosts.fetch(jax.random.key_data(decode.row_keys(key, jnp.asarray(rows), group)))
        keys, limits = keys.reshape(batch * group, -1), forced.sum(-1, dtype=np.int32) + length

        convert = functools.partial(self.layout.convert, self.model)
        weights = convert(self.params), self.steering and self.steering.for_sampling(self.params, convert)
        static, parts = (dataclasses.replace(self.model, gathered=True), sampling, self.limit), []
        with self.layout.placed(jax.tree.map(jnp.asarray, weights)) as weights:
            queued = self.limit * responses_per_row(
                self.sampling, start.prompt.shape[1], min(group, self.limit)
            )
            numbers = jnp.arange(batch * group).reshape(batch, group)
            chunks = hosts.fetch(cut_groups(numbers, numbers.shape, queued))
            for chunk in chunks:
                real = np.zeros(chunk.size, bool)  # false for the duplicates that pad the last chunk
                real[np.unique(chunk, return_index=True)[1]] = True
                prompt_rows = chunk[:, 0] // group
                prompts = Sequences.unanswered(
                    start.prompt[prompt_rows], start.prompt_mask[prompt_rows], chunk.shape[1]
                )
                chunk_given = Given(tokens[chunk], forced[chunk], limits[chunk] * real.reshape(chunk.shape))
                advance = functools.partial(
                    _advance, *static, jax.random.key_impl(key), weights, prompts, keys[chunk]
                )
                loop = _converse(advance, _begin(*static, weights, prompts), chunk_given, chunk, partner)
                outputs = hosts.fetch((loop.written, loop.slots, loop.finished, chunk_given.forced))
                parts.append(jax.tree.map(lambda x, real=real: x.reshape(-1, *x.shape[2:])[real], outputs))
                del loop  # before the next cache is made
        joined = jax.tree.map(lambda *x: np.concatenate(x).reshape(batch, group, *x[0].shape[1:]), *parts)
        return decode.result(start, *joined)


def _converse(advance: Callable, loop: Loop, given: Any, numbers: np.ndarray, partner: Partner) -> Loop:
    """Runs a chunk of episodes to completion, writing the answers into `given`'s NumPy arrays in place."""
    starts = given.forced.sum(-1)  # where each response's current turn begins
    waiting = resumed = np.zeros(numbers.shape, bool)
    while given.limits.any():
        loop, busy = advance(loop, given, resumed)
        busy, tokens, slots, stopped = hosts.fetch((busy, loop.written.token, loop.slots, loop.finished))
        ended = (given.limits > 0) & (stopped | (slots >= given.limits))
        for at in map(tuple, np.argwhere(ended & ~waiting)):
            partner.submit(int(numbers[at]), tokens[at][starts[at] : slots[at]].tolist(), bool(stopped[at]))
        waiting, resumed = ended, np.zeros_like(ended)
        if busy:
            continue
        answers = partner.answers()
        for at in map(tuple, np.argwhere(waiting)):
            if (ids := answers[int(numbers[at])]) is None:
                given.limits[at] = 0
            else:
                starts[at], resumed[at] = slots[at] + len(ids), True
                given.tokens[at][slots[at] : starts[at]], given.forced[at][slots[at] : starts[at]] = ids, True
        waiting = np.zeros_like(ended)
    return loop


def _decoder(
    model: Transformer, sampling: Sampling, limit: int, weights: tuple, prompts: Sequences
) -> Decoder:
    (params, steering), (batch, group, _) = weights, prompts.response.shape
    devices, responses = by_device(jnp.zeros((batch, group))).shape
    request = Request(prompts, group, sampling, devices * limit if responses > limit else None)
    return (steering.decoder if steering else plain_decoder)(model, params, request)


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def _begin(model: Transformer, sampling: Sampling, limit: int, weights: tuple, prompts: Sequences) -> Loop:
    return _pinned(decode.begin(_decoder(model, sampling, limit, weights, prompts), sampling))


@functools.partial(jax.jit, static_argnums=(0, 1, 2, 3), donate_argnames="loop")
def _advance(
    model: Transformer,
    sampling: Sampling,
    limit: int,
    key_impl: Any,
    weights: tuple,
    prompts: Sequences,
    keys: jax.Array,
    loop: Loop,
    given: Given,
    resumed: jax.Array,
) -> tuple[Loop, jax.Array]:
    """Decodes up to `STEPS` steps. Returns the new carry, and whether any turn is still in progress."""
    # The new decoder's state is unused, so XLA drops its prefill.
    decoder = _decoder(model, sampling, limit, weights, prompts)
    loop, keys = (
        loop._replace(finished=loop.finished & ~resumed),
        jax.random.wrap_key_data(keys, impl=key_impl),
    )
    loop = decode.decode(decoder, loop, given, keys, sampling, STEPS)
    return _pinned(loop), decode.live(loop, given).any()


def _pinned(loop: Loop) -> Loop:
    """Gives the carry the same sharding in every call, so that no call recompiles or copies the cache."""
    axes = {5: (sharding.ROWS, None, "tensor")}  # keys and values
    return jax.tree.map(lambda x: sharding.constrain(x, *axes.get(x.ndim, [sharding.ROWS])), loop)
