"""A transformer's passes over whole responses, its heads, and its parameter tree.

The parameter tree has the keys "encoder", "embed", "block_0", ..., "final_norm", "lm_head" and "head", minus
those that a model lacks. "encoder" is a tree of the same form, which shares the decoder's token embeddings.
"""

import dataclasses
import functools
import math
from collections.abc import Iterable
from typing import Self

import jax
import jax.numpy as jnp

from rlhf_jax.arrays.batch import FrozenActivations, Sequences
from rlhf_jax.arrays.masking import masked_mean, select
from rlhf_jax.arrays.packing import Packing, live_slots
from rlhf_jax.arrays.routing import Choices, Routing
from rlhf_jax.models import attention, stream
from rlhf_jax.models.architecture import Architecture, Head, Params, Relative
from rlhf_jax.models.attention.plain import AttentionMetadata, KeyValues, capped
from rlhf_jax.models.cache import CachedStack
from rlhf_jax.models.layers import (
    NORMAL,
    Block,
    Embedder,
    EncoderKeyValues,
    HeadLayer,
    apply,
    norm_of,
)
from rlhf_jax.models.matmul import float32_linear
from rlhf_jax.parallel.sharding import ROWS, axis_size, constrain


class Transformer(CachedStack):
    """Implements `Model`, whose methods are documented there, for every family of checkpoints."""

    def fused(self, wanted: str) -> Self:
        """Returns a copy that uses the attention kernel `wanted`; "auto" picks the best for the devices."""
        return dataclasses.replace(self, attention=attention.choose(wanted, self.arch, self.dtype)[0])

    def with_head(self, head: Head) -> Self:
        return dataclasses.replace(self, arch=dataclasses.replace(self.arch, head=head))

    def typed(self, s: Sequences) -> Sequences:
        """Adds token type ids, which change at the marker tokens listed in `arch.type_markers`.

        A response has the type of its prompt's last token.
        """
        if not self.arch.type_markers:
            return s
        marked = jnp.full(s.prompt.shape, -1)
        for token, kind in self.arch.type_markers:
            marked = jnp.where(s.prompt_mask & (s.prompt == token), kind, marked)
        last = jax.lax.cummax(select(marked >= 0, jnp.arange(marked.shape[1])), axis=1)
        types = jnp.maximum(jnp.take_along_axis(marked, last, axis=1), 0)
        response_types = jnp.broadcast_to(types[:, -1, None, None], s.response.shape)
        return s.replace(prompt_types=types, response_types=response_types)

    def frozen_activations(
        self,
        params: Params,
        sequences: Sequences,
        depth: int = 0,
        start: FrozenActivations | None = None,
        *,
        final_slot: bool = False,
    ) -> FrozenActivations:
        """Runs any encoder, the embeddings and the lowest `depth` blocks, or resumes from `start`."""
        if start:
            return self._advance(params, start, sequences, depth)
        s, length = self.typed(sequences), sequences.response.shape[-1]
        if not s.rows_fit:
            self.check_length(s.prompt.shape[-1], length)
        slots = length + final_slot

        def shifted(first: jax.Array, response: jax.Array) -> jax.Array:
            first = jnp.broadcast_to(first[:, None], (*response.shape[:2], 1))
            return jnp.concatenate([first, select(s.response_mask, response)], -1)[..., :slots]

        types = None
        if s.prompt_types is not None and s.response_types is not None:
            types = shifted(s.prompt_types[:, -1:], s.response_types)
        metadata = self._response_metadata(s.prompt_mask, slots)
        prompt = self._prompt_inputs(params, s)
        tokens = shifted(self._first_token(s.prompt), s.response)
        response = self._embed(params, tokens, metadata.query_positions, types)
        return self._advance(params, FrozenActivations(prompt, response, 0), s, depth)

    def hidden(
        self,
        params: Params,
        sequences: Sequences,
        frozen: FrozenActivations | None = None,
        *,
        final_slot: bool = False,
    ) -> jax.Array:
        """Returns the final hidden states [B, G, R, D], resuming from the activations `frozen` if given.

        `final_slot` adds one more position, so that a reward can be read after the last token even if a
        response has all R tokens.
        """
        if final_slot:
            responses = math.ceil(math.prod(sequences.response.shape[:2]) / axis_size(ROWS))
            sequences = sequences.replace(capacity=sequences.capacity.with_more_response_tokens(responses))
        frozen = frozen or self.frozen_activations(params, sequences, final_slot=final_slot)
        return self.hidden_and_routed(params, sequences, frozen)[0]

    def hidden_and_routed(
        self, params: Params, sequences: Sequences, frozen: FrozenActivations | None = None
    ) -> tuple[jax.Array, tuple[Routing, ...]]:
        frozen = frozen or self.frozen_activations(params, sequences)
        top = self._advance(params, frozen, sequences, self.arch.layers)
        return self._final_norm(params, top.response), top.routed

    def _advance(
        self, params: Params, frozen: FrozenActivations, s: Sequences, depth: int
    ) -> FrozenActivations:
        """Resumes the forward pass from the activations `frozen`, and stops before block number `depth`."""
        if frozen.depth == depth:
            return frozen
        slots = frozen.response.shape[2]
        prompt_mask = self._cached_mask(s.prompt_mask)
        prompt_metadata = AttentionMetadata.of(prompt_mask, s.capacity.prompt, s.prompt_images)
        metadata = self._with_bias(params, self._response_metadata(s.prompt_mask, slots))
        live = live_slots(s.response_mask, slots)
        metadata = metadata.replace(lengths=live.sum(-1), packing=Packing.of(live, s.capacity.response))
        prompt = prompt_metadata.packing.pack(frozen.prompt)
        response = metadata.packing.pack(frozen.response)
        # Prompt and response tokens are concatenated, so that they share each matmul. The last block runs
        # them separately, because it needs only the prompt's keys and values, not the prompt's output.
        joint = frozen.depth if self.arch.encoder else max(min(depth, self.arch.layers - 1), frozen.depth)
        real = [prompt_metadata.packing.pack(prompt_mask[:, None]), metadata.packing.pack(live)]
        packing = Packing.of(jnp.concatenate(real, 2), s.capacity.total)
        both = metadata.replace(prompt=prompt_metadata, joint=packing)
        x, _, lower = self._layers(params, range(frozen.depth, joint), both.join(prompt, response), both)
        prompt, response = both.split(x)
        upper = range(joint, depth)
        prompt, prompt_kv, of_prompt = self._prompt_layers(params, upper, prompt, prompt_metadata)
        response, _, of_response = self._layers(params, upper, response, metadata, prompt_kv)
        response = metadata.packing.unpack(response)
        if prompt_metadata.packing.fill is not None:
            # `fill` is NaN if the prompts overflowed their packing buffer, else 0. Add it to the responses so
            # that an overflow always shows, even if a sliding window hides the prompts from the responses.
            response += prompt_metadata.packing.fill.astype(self.dtype)

        def routing(prompt: Iterable[jax.Array], response: Iterable[jax.Array]) -> Routing:
            prompt = Choices(*map(prompt_metadata.packing.unpack, prompt))
            response = Choices(*map(metadata.packing.unpack, response))
            return Routing.of(prompt, prompt_mask, response, s.response_mask.sum(-1))

        lower_routed = (routing(*zip(*map(both.split, choices), strict=True)) for choices in lower)
        routed = (*frozen.routed, *lower_routed, *map(routing, of_prompt, of_response))
        return FrozenActivations(prompt_metadata.packing.unpack(prompt), response, depth, routed)

    # Heads

    def logits(self, params: Params, hidden: jax.Array) -> jax.Array:
        """For whole responses, call this method through `map_tokens`, which limits the logits' memory."""
        logits = self.project(self.vocabulary(params), hidden)
        return constrain(logits, ROWS, *[None] * (hidden.ndim - 2), "tensor")

    def vocabulary(self, params: Params) -> Params:
        tied = params["embed"]["tokens"] if self.arch.lm_head == "tied" else {}
        return {"lm_head": params.get("lm_head", {}) | tied}

    def project(self, vocabulary: Params, hidden: jax.Array) -> jax.Array:
        head, flat = vocabulary["lm_head"], hidden.reshape(-1, hidden.shape[-1])
        logits = self.arch.logit_scale * float32_linear(flat.astype(self.dtype), head["weight"])
        logits = capped(logits + head["bias"] if self.arch.logit_bias else logits, self.arch.logit_cap)
        return logits.reshape(*hidden.shape[:-1], -1)

    def head(self, params: Params, hidden: jax.Array) -> jax.Array:
        assert self.arch.head is not None
        return apply(HeadLayer(self.arch.head), params["head"], hidden)

    def last_head(self, params: Params, sequences: Sequences) -> jax.Array:
        """Applies the head to `last_state`. Returns rewards or class logits, [B, G, outputs]."""
        return self.head(params, self.last_state(params, sequences))

    def last_state(self, params: Params, sequences: Sequences) -> jax.Array:
        if not self.arch.causal:
            return self._state_of_pairs(params, sequences)
        hidden, last = self.hidden(params, sequences, final_slot=True), sequences.response_mask.sum(-1)
        return jnp.take_along_axis(hidden, last[..., None, None], axis=2)[:, :, 0]

    def pooled(self, hidden: jax.Array, mask: jax.Array) -> jax.Array:
        """Pools an encoder's states [B, T, D] to [B, D], by their mean or by the first real token."""
        if self.arch.mean_pooling:
            return masked_mean(hidden.astype(jnp.float32), mask[..., None], axis=1)
        return jnp.take_along_axis(hidden, mask.argmax(1)[:, None, None], axis=1)[:, 0]

    def _state_of_pairs(self, params: Params, s: Sequences) -> jax.Array:
        """Returns an encoder-only model's `pooled` state of each prompt and response, read as a text pair."""
        (batch, group, length), width = s.response.shape, s.prompt.shape[1]

        def joined(prompt: jax.Array, response: jax.Array) -> jax.Array:
            return jnp.concatenate([prompt.repeat(group, axis=0), response.reshape(batch * group, length)], 1)

        tokens, mask = joined(s.prompt, s.response), joined(s.prompt_mask, s.response_mask)
        types = self.second_type * (jnp.arange(width + length) >= width)
        if not s.rows_fit:
            self.check_length(width, length)
        hidden = self._encode(params, tokens, mask, jnp.broadcast_to(types, mask.shape), None)
        return self.pooled(hidden, mask).reshape(batch, group, -1)


def random_params(arch: Architecture, key: jax.Array) -> Params:
    """Returns the parameter tree of `arch`, with random weights."""
    keys = iter(jax.random.split(key, arch.layers + 5))
    ids, x = jnp.zeros((1, 1), jnp.int32), jnp.zeros((1, 1, 1, arch.width))

    @functools.partial(jax.jit, static_argnums=0)
    def block(arch: Architecture, key: jax.Array) -> Params:
        heads = jnp.zeros((1, 1, arch.kv_heads, 1, arch.head_dim))
        metadata = AttentionMetadata(ids, ids, ids, packing=Packing.of(ids[None] == 0, None))
        prompt_kv = None if arch.recurrence else KeyValues(heads, heads)
        layer_input = jnp.zeros((1, 1, 1, arch.layer_inputs)) if arch.layer_inputs else None
        carried = stream.Carried(layer_input, jnp.zeros((1, 1, 1, 2 * heads.size)))
        parts = dict(Block(arch).init(key, x, metadata, carried, prompt_kv)["params"])
        if arch.encoder:
            parts["memory"] = EncoderKeyValues(arch).init(key, x, metadata)["params"]
        return parts

    params: Params = {"embed": Embedder(arch, jnp.float32).init(next(keys), ids[None], ids)["params"]}
    params |= {f"block_{i}": block(block_arch, next(keys)) for i, block_arch in enumerate(arch.blocks)}
    if not arch.post_norm:
        params["final_norm"] = norm_of(arch).init(next(keys), x)["params"]
    if isinstance(arch.positions, Relative):
        params["embed"]["relative"] = {"weight": NORMAL(next(keys), (arch.positions.buckets, arch.heads))}
    if arch.encoder:
        params["encoder"] = random_params(arch.encoder, next(keys))
        del params["encoder"]["embed"]["tokens"]
    key = next(keys)
    if arch.head:
        params["head"] = HeadLayer(arch.head).init(key, x)["params"]
    if arch.lm_head == "untied":
        params["lm_head"] = {"weight": NORMAL(key, (arch.vocab_size, arch.width))}
    if arch.lm_head and arch.logit_bias:
        params.setdefault("lm_head", {})["bias"] = jnp.zeros(arch.vocab_size)
    return params


def shapes_of(arch: Architecture) -> Params:
    """Returns the shapes of the parameter tree of `arch`, in a new tree that the caller may change."""
    return jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype), _traced_params(arch))


@functools.cache
def _traced_params(arch: Architecture) -> Params:
    return jax.eval_shape(lambda: random_params(arch, jax.random.key(0)))
