"""Runs the roles over a batch in pieces that fit a device."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from rlhf_jax import functional
from rlhf_jax.arrays import packing
from rlhf_jax.arrays.microbatches import map_groups
from rlhf_jax.arrays.sequences import Sequences
from rlhf_jax.models.architecture import Params
from rlhf_jax.rl.experience import Experience
from rlhf_jax.rl.networks import Networks
from rlhf_jax.rl.roles import Forward
from rlhf_jax.sampling.layout import Layout
from rlhf_jax.sampling.rules import Sampling

# (phase, jitted function, *arguments) -> the shapes of its results. A plan passes one, to see every program.
Compile = Callable[..., Any]


@dataclass(frozen=True)
class Passes:
    """The networks, and the sizes in which they run outside the backward pass. No size changes a result."""

    networks: Networks
    microbatch_size: int = 64  # responses per device
    logits_chunk: int = functional.LOGITS_CHUNK
    pack: bool = True
    batch_size: int = 1  # prompts that an offline method validates on at once
    sample_rows: int = 64  # responses that a device decodes together
    layout: Layout = Layout()  # noqa: RUF009
    whole_groups: bool = False

    def forward(
        self, frozen: Params, trained: Params, batch: Experience, sampling: Sampling = functional.PLAIN
    ) -> Forward:
        return self.networks.forward(self.networks.roles, frozen, trained, batch, sampling, self.logits_chunk)

    def packed(self, sequences: Sequences) -> Sequences:
        """With the token budget for `map`. It reads the masks, so call it outside `jax.jit`."""
        return (
            packing.for_groups(sequences, self.microbatch_size, self.whole_groups) if self.pack else sequences
        )

    def map(self, fn: Callable[[Experience], Any], batch: Experience) -> Any:
        """`fn(batch)`, a microbatch at a time."""
        return map_groups(fn, batch, batch.mask.shape[:2], self.microbatch_size, self.whole_groups)
