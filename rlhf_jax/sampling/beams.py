"""Beam search. The results match those of Transformers with `early_stopping=False`."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from rlhf_jax.arrays.batch import Sequences
from rlhf_jax.arrays.masking import select
from rlhf_jax.arrays.packing import DecodeBatch
from rlhf_jax.sampling.decode import DECODE, Decoder, ForcedTokens, Sampled
from rlhf_jax.sampling.rules import FORBIDDEN, Sampling


class Beams(NamedTuple):
    """Each prompt's beams, sorted from best to worst."""

    scores: jax.Array  # [B, beams]; -inf marks an unused beam
    tokens: jax.Array  # [B, beams, R]
    logprobs: jax.Array  # [B, beams, R]
    lengths: jax.Array  # [B, beams]
    stopped: jax.Array  # [B, beams], whether each beam reached a stop token or string

    def best(self, count: int) -> tuple["Beams", jax.Array]:
        order = jax.lax.top_k(self.scores, count)[1]
        return take(self, order), order


def take(tree: Any, order: jax.Array) -> Any:
    """Gathers the indices `order` [B, N] along the second axis of every leaf."""
    return jax.tree.map(lambda x: jax.vmap(lambda row, chosen: row[chosen])(x, order), tree)


def search(decoder: Decoder, prompts: Sequences, sampling: Sampling) -> Sampled:
    """Runs beam search with `sampling.beams` beams, and returns the best G for each prompt.

    `decoder.cache` must be a model's KV cache (a `Cache`), since its rows are reordered with the beams. If
    responses have forced prefixes, all beams of a prompt use the prefix of that prompt's first response.
    """
    batch, group, _ = prompts.response.shape
    width, length = sampling.beams, sampling.max_new_tokens
    prefix, forced = (x[:, :1] for x in ForcedTokens.of(prompts, length)[:2])

    def step(loop: tuple) -> tuple:
        slot, searching, cache, history, previous, live, ended = loop
        logits, cache = decoder.step(cache, previous, DecodeBatch.together(slot, previous.shape))
        vocab, logprobs = logits.shape[-1], jax.nn.log_softmax(logits)
        next_scores = sampling.forbid(sampling.penalize(logprobs, history), slot)
        next_scores = sampling.ban_repeats(next_scores, history)
        only_prefix = jnp.where(jnp.arange(vocab) == prefix[..., slot, None], 0, FORBIDDEN)
        next_scores = jnp.where(forced[..., slot, None], only_prefix, next_scores)

        # Keep enough candidates that `width` beams can continue, even if each beam's best continuations are
        # all stop tokens or stop strings.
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

        # A candidate that ends is kept as a finished beam only if it ranks among the best `width` candidates.
        ends, normaliser = stopped | (slot + 1 == length), (slot + 1.0) ** sampling.length_penalty
        admitted = ends & (jnp.arange(count) < width) & searching[:, None]
        newly_ended = candidates._replace(scores=jnp.where(admitted, scores / normaliser, -jnp.inf))
        ended, _ = jax.tree.map(lambda *x: jnp.concatenate(x, axis=1), ended, newly_ended).best(width)
        live, order = candidates._replace(scores=jnp.where(ends, -jnp.inf, scores)).best(width)
        searching &= live.scores[:, 0] / normaliser > ended.scores[:, -1]
        cache = cache.replace(responses=take(cache.responses, take(parents, order)))
        return slot + 1, searching, cache, take(history, order), take(token, order), live, ended

    shape = (batch, width)
    blank, scores = jnp.zeros((*shape, length), jnp.int32), jnp.full(shape, -jnp.inf)
    ended = Beams(scores, blank, blank.astype(jnp.float32), blank[..., 0], jnp.zeros(shape, bool))
    # All beams start out identical, so expand only the first. The others would yield duplicates.
    live = ended._replace(scores=ended.scores.at[:, 0].set(0))
    history = sampling.begin(shape, decoder.seen, decoder.context)
    loop = (jnp.int32(0), jnp.ones(batch, bool), decoder.cache, history, decoder.first, live, ended)
    with jax.named_scope(DECODE):
        best, _ = jax.lax.while_loop(lambda loop: loop[1].any(), step, loop)[-1].best(group)

    mask = jnp.arange(length) < best.lengths[..., None]
    tokens = select(mask, best.tokens)
    sequences = prompts.replace(response=tokens, response_mask=mask, action_mask=mask & ~forced)
    return Sampled(sequences, select(mask & ~forced, best.logprobs), best.stopped)
