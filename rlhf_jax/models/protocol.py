"""The interface that training and sampling need from a model.

`Transformer` implements it, and so does the wrapper around a user's Flax module.
"""

from typing import Protocol, Self

import jax
import jax.numpy as jnp

from rlhf_jax.arrays.backlog import Backlog
from rlhf_jax.arrays.batch import FrozenActivations, PromptImages, Sequences
from rlhf_jax.arrays.bins import Costs
from rlhf_jax.arrays.packing import DecodeBatch
from rlhf_jax.arrays.routing import Routing
from rlhf_jax.models.architecture import Architecture, Head, Params
from rlhf_jax.models.cache import Cache
from rlhf_jax.models.transformer import Transformer
from rlhf_jax.parallel import sharding


def costs_of(*models: "Model") -> Costs:
    """Returns rough costs of running `models`, from which the shapes of their microbatches are chosen."""
    overhead = 64 if sharding.platform() == "cpu" else 1024

    def costs(model: Model) -> Costs:
        if not isinstance(model, Transformer):  # a user's module computes its padding like any other token
            return Costs(1, 1, overhead)
        unshared = 0.25 if model.arch.causal and not model.arch.encoder else 1
        if model.attention == "plain" or any(block.recurrence for block in model.arch.blocks):
            return Costs(0.25, 1, overhead, unshared)
        # The tiled kernel reads packed tokens. The others skip the padding, but every layer has to store it.
        padding = (0.005, 0.05) if model.attention == "tiled" else (0.1, 0.25)
        return Costs(*padding, overhead, unshared)

    return max(map(costs, models), default=Costs(0, 0, overhead))


class Model(Protocol):
    """The interface of a model: a frozen dataclass whose methods are pure and take the weights as input.

    Shapes use B prompts, G responses per prompt, P prompt tokens, R response tokens and width D. The hidden
    state at position t of a response is the one that predicts `response[t]`.
    """

    @property
    def arch(self) -> Architecture:
        """The model's sizes and limits, and its scalar head if it has one."""

    @property
    def dtype(self) -> jnp.dtype:
        """The type that the model computes in."""

    @property
    def remat(self) -> bool:
        """Whether the backward pass recomputes each block's activations."""

    @property
    def attention(self) -> str:
        """The name of the attention kernel."""

    def with_head(self, head: Head) -> Self:
        """Returns a copy with a value, reward or classification head, whose weights are `params["head"]`."""

    def cast(self, params: Params) -> Params:
        """Casts the weights to the compute dtype ahead of time. The model's outputs do not change."""

    def check_length(self, prompt: int, response: int = 0) -> None:
        """Raises if sequences of these lengths exceed the model's context."""

    def typed(self, s: Sequences) -> Sequences:
        """Adds token type ids to the sequences, if the model uses them."""

    def frozen_activations(
        self, params: Params, sequences: Sequences, depth: int = 0, start: FrozenActivations | None = None
    ) -> FrozenActivations:
        """Returns the activations after the lowest `depth` blocks, resuming from `start` if it is given."""

    def hidden_and_routed(
        self, params: Params, sequences: Sequences, frozen: FrozenActivations | None = None, /
    ) -> tuple[jax.Array, tuple[Routing, ...]]:
        """Returns the final hidden states [B, G, R, D], and how each MoE block routed the tokens."""

    def last_state(self, params: Params, sequences: Sequences) -> jax.Array:
        """Returns the hidden state after each response's last token, [B, G, D]."""

    def vocabulary(self, params: Params) -> Params:
        """Returns the LM head's weights, in the form that `project` takes."""

    def project(self, vocabulary: Params, hidden: jax.Array) -> jax.Array:
        """Maps hidden states [..., D] to float32 logits [..., V]."""

    def logits(self, params: Params, hidden: jax.Array) -> jax.Array:
        """Maps hidden states to logits as `project` does, and shards the result over the mesh."""

    def head(self, params: Params, hidden: jax.Array) -> jax.Array:
        """Applies the value, reward or classification head: [..., D] -> [..., outputs]."""

    def for_decoding(self) -> Self:
        """Returns the model that the sampler runs, whose weights are not sharded over the fsdp axis."""

    def for_padded_prompts(self) -> Self:
        """Returns a decoder-only model that expects prompts to be much shorter than their padded width."""

    def decoding_weights(self, params: Params, *, merge: bool, join: bool) -> Params:
        """Casts the weights for sampling. `merge` folds in LoRA, and `join` fuses matrices such as QKV."""

    def prefill(
        self,
        params: Params,
        prompt: jax.Array,
        mask: jax.Array,
        group: int,
        slots: int,
        types: jax.Array | None = None,
        rows: int | None = None,
        images: PromptImages | None = None,
        /,
    ) -> tuple[Cache, jax.Array]:
        """Runs the prefill on [B, P] prompts.

        Returns a KV cache with room for `slots` tokens per response, and the first input tokens [B, G]. The
        cache has one row per response, or only `rows` rows if that is given (continuous batching).
        """

    def read(self, params: Params, cache: Cache, backlog: Backlog, /) -> tuple[Cache, jax.Array]:
        """Adds known tokens to a decoder-only model's KV cache, where that is cheaper than decoding steps.

        Returns the updated cache, and the first slot [B, G] of each response that is still unread.
        """

    def extend(
        self, params: Params, cache: Cache, tokens: jax.Array, batch: DecodeBatch, types: jax.Array | None, /
    ) -> tuple[jax.Array, Cache]:
        """Runs one decoding step on [B, G] tokens.

        Returns the hidden states of the responses that `batch.computed` selects, and the updated KV cache.
        """
