"""What a method trains on."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import struct

from rlhf_jax.arrays.sequences import Sequences
from rlhf_jax.models.transformer import FrozenActivations

UNSET: Any = None


class Flat(NamedTuple):
    """Coati's fields, with a row for each response. Those of actions end where `sequences` does."""

    sequences: jax.Array  # [N, P + R]
    attention_mask: jax.Array  # [N, P + R]
    action_log_probs: jax.Array  # [N, R]
    action_mask: jax.Array  # [N, R]
    values: jax.Array  # [N], or [N, R] from token-level PPO
    reward: jax.Array  # [N], less the KL penalty where a method puts that on the whole response
    advantages: jax.Array  # [N], or [N, R] from token-level PPO


class Experience(struct.PyTreeNode):
    """Sequences and what was measured on them before the update. A method fills the fields that it needs."""

    sequences: Sequences
    columns: dict[str, jax.Array] = struct.field(default_factory=dict)  # [B, G]: the data's numeric columns
    stems: dict[str, FrozenActivations] = struct.field(
        default_factory=dict
    )  # what each base's frozen blocks computed

    # [B, G]
    scores: jax.Array = UNSET
    finished: jax.Array = UNSET

    # [B, G, R]
    token_scores: jax.Array = UNSET
    logprobs: jax.Array = UNSET  # renormalised over `sequences.allowed`, if there is that
    unmasked_logprobs: jax.Array = UNSET  # only then
    ref_logprobs: jax.Array = UNSET
    forced: jax.Array = UNSET  # true in a prefix that the policy was given; only under MIXER
    value_mask: jax.Array = UNSET  # `mask`, with the extra slot if the score goes there

    # [B, G, R] in PPO; [B, G] where a response is judged as a whole
    values: jax.Array = UNSET
    advantages: jax.Array = UNSET
    returns: jax.Array = UNSET

    extras: dict[str, jax.Array] = struct.field(default_factory=dict)  # [B, G, ...]: an algorithm's own
    # [B, G], false where every reward returned None. `mask` is then empty, and the score is its group's mean.
    scored: jax.Array = UNSET
    sampler_logprobs: jax.Array = UNSET  # [B, G, R], only with rollout.sampler_cap

    @property
    def mask(self) -> jax.Array:
        """[B, G, R], true at the policy's own tokens."""
        return self.sequences.action_mask

    @property
    def counted(self) -> jax.Array:
        """[B, G], true for the responses that take part in statistics and losses."""
        return jnp.ones(self.mask.shape[:2], bool) if self.scored is None else self.scored

    @property
    def raw_logprobs(self) -> jax.Array:
        """Over the whole vocabulary, as the KL to the reference needs them."""
        return self.logprobs if self.unmasked_logprobs is None else self.unmasked_logprobs

    @property
    def flat(self) -> Flat:
        s, group = self.sequences, self.mask.shape[1]

        def rows(x: Any) -> Any:
            return None if x is None else x.reshape(-1, *x.shape[2:])

        def whole(prompt: jax.Array, response: jax.Array) -> jax.Array:
            return jnp.concatenate([jnp.repeat(prompt, group, axis=0), rows(response)], -1)

        reward = self.returns if self.returns is not None and self.returns.ndim == 2 else self.scores
        return Flat(
            whole(s.prompt, s.response),
            whole(s.prompt_mask, s.response_mask),
            *map(rows, (self.logprobs, self.mask, self.values, reward, self.advantages)),
        )

    def to_host(self) -> "Experience":
        """The same with NumPy arrays."""
        return jax.device_get(self)

    def to_device(self, device: Any = None) -> "Experience":
        """The same on a device or sharding; by default, JAX's."""
        return jax.device_put(self, device)
