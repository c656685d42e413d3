"""What a method trains on."""

from typing import Any

import jax
from flax import struct

from rlhf_jax.models.transformer import Stem
from rlhf_jax.sequences import Sequences

UNSET: Any = None


class Experience(struct.PyTreeNode):
    """Sequences and what was measured on them before the update. A method fills the fields that it needs."""

    sequences: Sequences
    columns: dict[str, jax.Array] = struct.field(default_factory=dict)  # [B, G]: the data's numeric columns
    stems: dict[str, Stem] = struct.field(default_factory=dict)  # what each base's frozen blocks computed

    # [B, G]
    scores: jax.Array = UNSET
    finished: jax.Array = UNSET

    # [B, G, R]
    token_scores: jax.Array = UNSET
    logprobs: jax.Array = UNSET
    ref_logprobs: jax.Array = UNSET
    values: jax.Array = UNSET
    value_mask: jax.Array = UNSET  # `mask`, with the extra slot if the score goes there

    # [B, G, R] in PPO; [B, G] where a response is judged as a whole
    advantages: jax.Array = UNSET
    returns: jax.Array = UNSET

    @property
    def mask(self) -> jax.Array:
        """[B, G, R], true at the policy's own tokens."""
        return self.sequences.action_mask
