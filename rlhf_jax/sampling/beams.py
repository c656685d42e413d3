"""Beam search. The results match those of Transformers with `early_stopping=False`."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from rlhf_jax.arrays.masking import select
from rlhf_jax.arrays.packing import DecodeBatch
from rlhf_jax.arrays.sequences import Sequences
from rlhf_jax.sampling.decode import DECODE, Decoder, Sampled, prefixes
from rlhf_jax.sampling.rules import FORBIDDEN, Sampling


class Beams(NamedTuple):
    """K hypotheses per prompt, sorted from best to worst."""

    scores: jax.Array  # [B, K]; -inf marks an unused entry
    tokens: jax.Array  # [B, K, R]
    logprobs: jax.Array  # [B, K, R]
    lengths: jax.Array  # [B, K]
    stopped: jax.Array  # [B, K]

    def best(self, count: int) -> tuple["Beams", jax.Array]:
        order = jax.lax.top_k(self.scores, count)[1]
        return take(self, order), order


def take(tree: Any, order: jax.Array) -> Any:
    """Gathers the indices `order` [B, N] along the second axis of every leaf."""
    return jax.tree.map(lambda x: jax.vmap(lambda row, chosen: row[chosen])(x, order), tree)


def search(
    decoder: Decoder, reorder: Callable[[Any, jax.Array], Any], start: Sequences, sampling: Sampling
) -> Sampled:
    """Runs beam search with `sampling.beams` beams, and returns the best G for each prompt.

    `reorder(state, order)` must reorder the decoder's state along the beam axis. All beams of a prompt begin
    with the forced prefix of its first response.
    """
    (batch, group, _), width, length = start.response.shape, sampling.beams, sampling.max_new_tokens
    if group > width:
        raise ValueError(f"{width} beams cannot give {group} responses per prompt.")
    prefix, forced = (x[:, :1] for x in prefixes(start, length))

    def step(loop: tuple) -> tuple:
        slot, searching, state, history, previous, live, ended = loop
        logits, state = decoder.step(state, previous, DecodeBatch.together(slot, previous.shape))
        vocab, logprobs = logits.shape[-1], jax.nn.log_softmax(logits)
        next_scores = sampling.ban_repeats(
            sampling.forbid(sampling.penalize(logprobs, history), slot), history
        )
        only_prefix = jnp.where(jnp.arange(vocab) == prefix[..., slot, None], 0, FORBIDDEN)
        next_scores = jnp.where(forced[..., slot, None], only_prefix, next_scores)

        # Keep enough candidates for `width` to continue even if every beam hits every stop token and string.
        endings = len(sampling.stop_tokens) + len(sampling.stop_strings)
        count = width * min(1 + max(endings, 1), vocab)
        scores, chosen = jax.lax.top_k((live.scores[..., None] + next_scores).reshape(batch, -1), count)
        scores = jnp.where(scores > FORBIDDEN / 2, scores, -jnp.inf)
        parents, token = jnp.divmod(chosen, vocab)
        history, stopped = sampling.advance(take(history, parents), token)
        candidates = Beams(
            scores,
            take(live.tokens, parents).at[..., slot].set(token),
            take(live.logprobs, parents).at[..., slot].set(take(logprobs.reshape(batch, -1), chosen)),
            jnp.full_like(token, slot + 1),
            stopped,
        )

        # A candidate may end only if it ranks among the first `width`.
        ends, normaliser = stopped | (slot + 1 == length), (slot + 1.0) ** sampling.length_penalty
        admitted = ends & (jnp.arange(count) < width) & searching[:, None]
        newly_ended = candidates._replace(scores=jnp.where(admitted, scores / normaliser, -jnp.inf))
        ended, _ = jax.tree.map(lambda *x: jnp.concatenate(x, axis=1), ended, newly_ended).best(width)
        live, order = candidates._replace(scores=jnp.where(ends, -jnp.inf, scores)).best(width)
        searching &= live.scores[:, 0] / normaliser > ended.scores[:, -1]
        state = reorder(state, take(parents, order))
        return slot + 1, searching, state, take(history, order), take(token, order), live, ended

    shape = (batch, width)
    blank, scores = jnp.zeros((*shape, length), jnp.int32), jnp.full(shape, -jnp.inf)
    ended = Beams(scores, blank, blank.astype(jnp.float32), blank[..., 0], jnp.zeros(shape, bool))
    live = ended._replace(scores=ended.scores.at[:, 0].set(0))  # beams start identical, so keep just one
    history = sampling.begin(shape, decoder.seen, decoder.context)
    loop = (jnp.int32(0), jnp.ones(batch, bool), decoder.state, history, decoder.first, live, ended)
    with jax.named_scope(DECODE):
        best, _ = jax.lax.while_loop(lambda loop: loop[1].any(), step, loop)[-1].best(group)

    mask = jnp.arange(length) < best.lengths[..., None]
    tokens = select(mask, best.tokens)
    sequences = start.replace(response=tokens, response_mask=mask, action_mask=mask & ~forced)
    return Sampled(sequences, select(mask & ~forced, best.logprobs), best.stopped)
