"""The passes of a transformer, as pure functions of a parameter tree.

A response is computed in slots. Slot t reads the token before `response[t]`, so it predicts `response[t]`
and holds the value of the state before it. Slot 0 reads the prompt's last token; the rest of the prompt
is computed once, whatever G is, and leaves keys and values for the slots to attend to.

The tree is {"embed", "block_0", ..., "final_norm", "lm_head", "head"}, less what a model lacks.
"""

import functools
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from flax import struct

from rlhf_jax.errors import UserError
from rlhf_jax.models.architecture import Architecture, Params
from rlhf_jax.models.attention import KeyValues, Span, positions_of
from rlhf_jax.models.layers import NORMAL, Block, Embedder, HeadLayer, Norm
from rlhf_jax.sequences import Sequences, select
from rlhf_jax.sharding import ROWS, constrain


@struct.dataclass
class Stem:
    """What the lowest `depth` blocks make of some sequences. Models that share those blocks share it."""

    prompt: jax.Array  # [B, 1, P - 1, D]
    response: jax.Array  # [B, G, slots, D]
    depth: int = struct.field(pytree_node=False)


@struct.dataclass
class Cache:
    """A decoding state. Only the response's part is ever written."""

    memory: list[KeyValues]  # a layer each, shared by the group
    own: list[KeyValues]  # a layer each, [B, G, heads, slots, head_dim]
    span: Span  # of all the slots; `index` is the next one


@functools.partial(jax.jit, static_argnames=("block", "remat"))
def _run_block(block: Block, remat: bool, params: Params, *args: Any) -> tuple[jax.Array, KeyValues]:
    # Jitted so that a deep model traces its block once. XLA inlines the calls: the layers stay unrolled.
    apply: Any = jax.checkpoint(block.apply) if remat else block.apply
    return apply({"params": params}, *args)


@dataclass(frozen=True)
class Transformer:
    """An architecture and how to compute it. It holds no weights, so it can be a static argument."""

    arch: Architecture
    dtype: Any = jnp.float32
    remat: bool = False

    def init(self, key: jax.Array) -> Params:
        """Random float32 weights."""
        arch, keys = self.arch, iter(jax.random.split(key, self.arch.layers + 4))
        ids, x = jnp.zeros((1, 1), jnp.int32), jnp.zeros((1, 1, 1, arch.width))
        parts = {"embed": Embedder(arch, jnp.float32).init(next(keys), ids[None], ids)}
        init_block = jax.jit(Block(arch).init)
        parts |= {f"block_{i}": init_block(next(keys), x, Span(ids, ids)) for i in range(arch.layers)}
        if not arch.post_norm:
            parts["final_norm"] = Norm(arch).init(next(keys), x)
        if arch.head:
            parts["head"] = HeadLayer(arch.head).init(next(keys), x)
        params = {name: part["params"] for name, part in parts.items()}
        if arch.lm_head == "untied":
            params["lm_head"] = {"weight": NORMAL(next(keys), (arch.vocab_size, arch.width))}
        return params

    def cast(self, params: Params) -> Params:
        """Matrices in the compute type, which changes no result. Vectors and heads stay float32."""
        return {
            name: jax.tree.map(lambda x: x.astype(self.dtype) if x.ndim > 1 else x, part)
            if name != "head"
            else part
            for name, part in params.items()
        }

    def check_length(self, prompt: int, response: int = 0) -> None:
        limit = self.arch.max_positions
        if limit is not None and prompt + response > limit:
            raise UserError(
                f"A prompt of {prompt} tokens and a response of {response} exceed the model's {limit} "
                "positions. Lower data.max_prompt_length or generation.max_new_tokens."
            )

    # Whole sequences

    def stem(self, params: Params, sequences: Sequences, depth: int = 0, *, final_slot: bool = False) -> Stem:
        """Runs the embeddings and the lowest `depth` blocks."""
        s, length = sequences, sequences.response.shape[-1]
        self.check_length(s.prompt.shape[-1], length)
        slots = length + final_slot

        def read(prompt: jax.Array, response: jax.Array) -> jax.Array:
            first = jnp.broadcast_to(prompt[:, None, -1:], (*response.shape[:2], 1))
            return jnp.concatenate([first, select(s.response_mask, response)], -1)[..., :slots]

        types = None
        if s.prompt_types is not None and s.response_types is not None:
            types = read(s.prompt_types, s.response_types)
        span = _slot_span(s.prompt_mask, slots)
        prompt = self._embed_prompt(params, s.prompt, s.prompt_mask, s.prompt_types)
        response = self._embed(params, read(s.prompt, s.response), span.queries, types)
        return self._climb(params, Stem(prompt, response, 0), s.prompt_mask, depth)

    def hidden(
        self, params: Params, sequences: Sequences, stem: Stem | None = None, *, final_slot: bool = False
    ) -> jax.Array:
        """Final hidden states [B, G, R, D], resumed from `stem` if given.

        `final_slot` adds slot R, which has read every token: a reward is read at the slot after the last.
        """
        stem = stem or self.stem(params, sequences, final_slot=final_slot)
        return self._finish(
            params, self._climb(params, stem, sequences.prompt_mask, self.arch.layers).response
        )

    def encode(
        self, params: Params, tokens: jax.Array, mask: jax.Array, types: jax.Array | None = None
    ) -> jax.Array:
        """Final hidden states of plain rows, padded on either side. [B, T] -> [B, T, D]."""
        self.check_length(tokens.shape[-1])
        positions = positions_of(mask)
        x = self._embed(
            params, select(mask, tokens)[:, None], positions, None if types is None else types[:, None]
        )
        for layer in range(self.arch.layers):
            x, _ = self._block(params, layer, x, Span(positions, positions))
        return self._finish(params, x)[:, 0]

    # Decoding

    def prefill(
        self,
        params: Params,
        prompt: jax.Array,
        mask: jax.Array,
        group: int,
        slots: int,
        types: jax.Array | None = None,
    ) -> tuple[Cache, jax.Array]:
        """Reads [B, P] prompts. Returns a cache with room for `slots`, and the token [B, G] of slot 0."""
        self.check_length(prompt.shape[-1], slots)
        arch, batch = self.arch, prompt.shape[0]
        x, memory = self._embed_prompt(params, prompt, mask, types), []
        for layer in range(arch.layers):
            x, keys_values = self._remember(params, layer, x, mask)
            memory.append(keys_values)
        empty = jnp.zeros((batch, group, arch.kv_heads, slots, arch.head_dim), self.dtype)
        empty = constrain(empty, ROWS, None, "tensor")
        cache = Cache(memory, [KeyValues(empty, empty)] * arch.layers, _slot_span(mask, slots))
        return cache, jnp.broadcast_to(prompt[:, -1:], (batch, group))

    def extend(
        self, params: Params, cache: Cache, tokens: jax.Array, types: jax.Array | None = None
    ) -> tuple[jax.Array, Cache]:
        """Fills the next slot. [B, G] tokens -> its final hidden state [B, G, D]."""
        index = cache.span.index
        span = cache.span._replace(queries=jax.lax.dynamic_slice_in_dim(cache.span.queries, index, 1, axis=1))
        x = self._embed(params, tokens[..., None], span.queries, None if types is None else types[..., None])
        own = []
        for layer in range(self.arch.layers):
            x, keys_values = self._block(params, layer, x, span, cache.memory[layer], cache.own[layer])
            own.append(keys_values)
        return self._finish(params, x)[:, :, 0], Cache(
            cache.memory, own, cache.span._replace(index=index + 1)
        )

    # Heads

    def logits(self, params: Params, hidden: jax.Array) -> jax.Array:
        """[B, ..., D] -> [B, ..., V] in float32. For whole responses, call it under `map_tokens`."""
        table = params["embed"]["tokens"] if self.arch.lm_head == "tied" else params["lm_head"]
        flat = hidden.reshape(-1, hidden.shape[-1])
        logits = jnp.einsum(
            "nd,vd->nv", flat, table["weight"].astype(self.dtype), preferred_element_type=jnp.float32
        )
        return constrain(logits.reshape(*hidden.shape[:-1], -1), ROWS, *[None] * (hidden.ndim - 2), "tensor")

    def head(self, params: Params, hidden: jax.Array) -> jax.Array:
        """[..., D] -> [..., outputs] in float32."""
        assert self.arch.head is not None
        return jnp.asarray(HeadLayer(self.arch.head).apply({"params": params["head"]}, hidden))

    # Parts

    def _embed(
        self, params: Params, tokens: jax.Array, positions: jax.Array, types: jax.Array | None
    ) -> jax.Array:
        embedder = Embedder(self.arch, self.dtype)
        return jnp.asarray(
            embedder.apply({"params": params["embed"]}, tokens, jnp.maximum(positions, 0), types)
        )

    def _embed_prompt(
        self, params: Params, prompt: jax.Array, mask: jax.Array, types: jax.Array | None
    ) -> jax.Array:
        tokens, types = select(mask, prompt)[:, None, :-1], None if types is None else types[:, None, :-1]
        return self._embed(params, tokens, positions_of(mask[:, :-1]), types)

    def _block(self, params: Params, layer: int, *args: Any) -> tuple[jax.Array, KeyValues]:
        return _run_block(Block(self.arch), self.remat, params[f"block_{layer}"], *args)

    def _remember(
        self, params: Params, layer: int, prompt: jax.Array, mask: jax.Array
    ) -> tuple[jax.Array, KeyValues]:
        """One layer of the prompt. After the last, its states go unread, so XLA keeps only keys and values."""
        positions = positions_of(mask[:, :-1])
        return self._block(params, layer, prompt, Span(positions, positions))

    def _climb(self, params: Params, stem: Stem, mask: jax.Array, depth: int) -> Stem:
        prompt, response, span = stem.prompt, stem.response, _slot_span(mask, stem.response.shape[2])
        for layer in range(stem.depth, depth):
            prompt, memory = self._remember(params, layer, prompt, mask)
            response, _ = self._block(params, layer, response, span, memory)
        return Stem(prompt, response, depth)

    def _finish(self, params: Params, x: jax.Array) -> jax.Array:
        return (
            x
            if self.arch.post_norm
            else jnp.asarray(Norm(self.arch).apply({"params": params["final_norm"]}, x))
        )


def _slot_span(prompt_mask: jax.Array, slots: int) -> Span:
    """Responses are right-padded, so causality alone hides their padding."""
    positions = prompt_mask[:, :-1].sum(-1, keepdims=True) + jnp.arange(slots)
    return Span(positions, positions, positions_of(prompt_mask[:, :-1]), jnp.zeros((), jnp.int32))
