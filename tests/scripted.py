"""Episodes of a model that writes what it is told to, through the real sampler."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct

from rlhf_jax.episodes.environments import EnvironmentSettings
from rlhf_jax.episodes.run import Episodes
from rlhf_jax.models.transformer import Transformer
from rlhf_jax.sampling.decode import Decoder, LogitsProcessor
from rlhf_jax.sampling.sampler import PolicyWeights, Sampler
from rlhf_jax.sampling.settings import sampling_for

JUNK = 7  # what it would write in the slots of the environment's tokens


class Script(LogitsProcessor):
    tokens: jax.Array  # [B, G, slots]
    size: int = struct.field(pytree_node=False)
    reads_chunks = True

    def decoder(self, model, params, request):
        def step(cache, previous, batch):
            wanted = jnp.take_along_axis(self.tokens, batch.slots[..., None], 2)[..., 0]
            return 1e4 * jax.nn.one_hot(batch.computed.take(wanted), self.size), cache

        def read(cache, backlog):
            return backlog.read(lambda cache, chunk: cache, cache, size=8)

        return Decoder(step, (), jnp.zeros(self.tokens.shape[:2], jnp.int32), read=read)


def run(source, scripts, *, rows=None, limit=400, generation=None, **settings):
    """`scripts[b][g]` is (ids, trained) for a whole response. Returns the samples and the completions."""
    sampling = sampling_for(source, max_new_tokens=limit, **generation or {})
    tokens = np.full((len(scripts), len(scripts[0]), 512), JUNK)
    for at in np.ndindex(tokens.shape[:2]):
        ids, trained = scripts[at[0]][at[1]]
        tokens[at][: len(ids)] = np.where(trained, ids, JUNK)
    sampler = Sampler(Transformer(dataclasses.replace(source.arch, max_positions=None)), sampling)
    policy = PolicyWeights({}, Script(tokens, len(source.tokenizer)))
    rows = rows or [{"prompt": "Go."}] * len(scripts)
    where, numbers = [f"row {i}" for i in range(len(rows))], np.arange(len(rows))
    episodes = Episodes.of(source, EnvironmentSettings(**settings), sampling)
    return episodes.run(sampler, policy, rows, where, numbers, jax.random.key(0), len(scripts[0]))


def multiply(a: int, b: int) -> int:
    """Multiplies.

    Args:
        a: One factor.
        b: The other.
    """
    return a * b


async def repeat(text: str, times: int = 1) -> str:
    """Repeats.

    Args:
        text: What to repeat.
        times: How often.
    """
    return text * times
