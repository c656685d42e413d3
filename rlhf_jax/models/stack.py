"""A transformer's embeddings, blocks and final norm, which training and decoding both run.

The positions of a response are called slots. The input at slot t is the token before `response[t]`, so the
output at slot t predicts `response[t]`, or gives the value of the state before that token. The input at slot
0 is the prompt's last token. The rest of the prompt is computed once for all G responses, which attend to its
KV cache. In an encoder-decoder model, the input at slot 0 is the start token, and the prompt's keys and
values come from the encoder's output.
"""

import dataclasses
import functools
import math
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import linen as nn

from rlhf_jax.arrays.batch import Sequences
from rlhf_jax.arrays.masking import select
from rlhf_jax.arrays.routing import Choices
from rlhf_jax.errors import UserError
from rlhf_jax.models import stream
from rlhf_jax.models.architecture import Architecture, Params, Relative
from rlhf_jax.models.attention import PLAIN
from rlhf_jax.models.attention.plain import AttentionMetadata, positions_of
from rlhf_jax.models.layers import Block, Embedder, EncoderKeyValues, apply, norm_of
from rlhf_jax.models.overlays import overlay
from rlhf_jax.models.quantization import is_quantized
from rlhf_jax.parallel.sharding import ROWS, constrain, gradients_together

Types = jax.Array | None  # token type ids, in the shape of the tokens, if the model has them


@functools.partial(jax.jit, static_argnames=("layer", "remat"))
def _run(layer: nn.Module, remat: bool, params: Params, *args: Any) -> Any:
    # `_run` is jitted so that a deep model traces its block only once. XLA still inlines every call.
    run: Any = jax.checkpoint(layer.apply) if remat else layer.apply
    return run({"params": params}, *args)


@dataclass(frozen=True)
class Stack:
    """A transformer's options and layers. It holds no weights, so jit can treat it as static."""

    arch: Architecture
    dtype: Any = jnp.float32
    remat: bool = False
    lora_scale: float = 1.0  # alpha / rank; applies if the parameter tree has LoRA factors
    attention: str = PLAIN  # the attention kernel, as returned by `attention.choose`
    gathered: bool = False  # True if no weight is sharded over the fsdp axis, as in the sampler
    second_type: int = 0  # an encoder's token type for the second text of a pair
    padded_prompts: bool = field(default=False, kw_only=True)  # True to skip their padding while sampling

    def cast(self, params: Params) -> Params:
        """Casts the matrices as the layers would, except for quantised ones and the scalar head's."""

        def cast(x: jax.Array) -> jax.Array:
            return x if is_quantized(x) or x.ndim < 2 else x.astype(self.dtype)

        body = jax.tree.map(cast, {k: x for k, x in params.items() if k != "head"}, is_leaf=is_quantized)
        return params | body

    def check_length(self, prompt: int, response: int = 0) -> None:
        arch, encoder = self.arch, self.arch.encoder
        needs = [(encoder, prompt), (arch, 1 + response)] if encoder else [(arch, prompt + response)]
        for stack, length in needs:
            if stack.max_positions is not None and length > stack.max_positions:
                raise UserError(
                    f"A prompt of {prompt} tokens and a response of {response} exceed the model's "
                    f"{stack.max_positions} positions. Lower data.max_prompt_length, "
                    "generation.max_new_tokens or data.max_completion_length."
                )

    def encode(
        self,
        params: Params,
        tokens: jax.Array,
        mask: jax.Array,
        types: Types = None,
        capacity: int | None = None,
    ) -> jax.Array:
        """Returns the final hidden states [B, T, D] of [B, T] tokens, which may be padded on either side.

        An encoder-decoder model returns its encoder's states.
        """
        if not self.arch.encoder:
            self.check_length(tokens.shape[-1])
        elif self.arch.head:
            raise UserError(
                "The head of an encoder-decoder model reads a response to a prompt, so it cannot score one "
                "plain text. Use it as a critic, or through `hidden`."
            )
        return self._encode(params, tokens, mask, types, capacity)

    def _encode(
        self, params: Params, tokens: jax.Array, mask: jax.Array, types: Types, capacity: int | None
    ) -> jax.Array:
        if encoder := self.arch.encoder:
            params = overlay(params["encoder"], {"embed": {"tokens": params["embed"]["tokens"]}})
            return dataclasses.replace(self, arch=encoder).encode(params, tokens, mask, None, capacity)
        positions, tokens = positions_of(mask), select(mask, tokens)
        x = self._embed(params, tokens[:, None], positions, None if types is None else types[:, None])
        return self.encode_embeddings(params, x[:, 0], mask, capacity)

    def encode_embeddings(
        self, params: Params, x: jax.Array, mask: jax.Array, capacity: int | None = None
    ) -> jax.Array:
        """Runs the blocks and the final norm on input embeddings [B, T, D]."""
        metadata = self._with_bias(params, AttentionMetadata.of(mask, capacity))
        x, *_ = self._layers(params, range(self.arch.layers), metadata.packing.pack(x[:, None]), metadata)
        return metadata.packing.unpack(self._final_norm(params, x))[:, 0]

    def _embed(self, params: Params, tokens: jax.Array, positions: jax.Array, types: Types) -> jax.Array:
        embedder = Embedder(self.arch, self.dtype, self.gathered)
        return apply(embedder, params["embed"], tokens, jnp.maximum(positions, 0), types)

    def _prompt_inputs(self, params: Params, s: Sequences) -> jax.Array:
        """Embeds all but the prompt's last token. An encoder-decoder model instead encodes the prompt."""
        if self.arch.encoder:
            return self._encode(params, s.prompt, s.prompt_mask, None, s.capacity.prompt)[:, None]
        tokens = select(s.prompt_mask, s.prompt)[:, None, :-1]
        types = None if s.prompt_types is None else s.prompt_types[:, None, :-1]
        x = self._embed(params, tokens, positions_of(s.prompt_mask[:, :-1]), types)
        if (images := s.prompt_images) is None:
            return x
        if images.mask is None or images.features is None:
            raise ValueError(
                "These prompts have images. Pass their rows through `Trainer.with_images` first."
            )
        mask = images.mask & s.prompt_mask
        embeddings = self._image_embeddings(params, jnp.asarray(images.features, x.dtype), mask)
        # No prompt ends in an image token.
        return constrain(jnp.where(mask[:, None, :-1, None], embeddings[:, None, :-1], x), ROWS)

    def _image_embeddings(self, params: Params, features: jax.Array, mask: jax.Array) -> jax.Array:
        """Returns [B, P, D]. A frozen vision tower has already run, so the features are the embeddings."""
        return features

    def _first_token(self, prompt: jax.Array) -> jax.Array:
        """Returns the decoder's first input, [B, 1]: the start token if any, else the prompt's last token."""
        start = self.arch.start_token
        return prompt[:, -1:] if start is None else jnp.full_like(prompt[:, -1:], start)

    def _cached_mask(self, prompt_mask: jax.Array) -> jax.Array:
        """Returns the mask of the prompt tokens that go into the prompt's KV cache.

        A decoder-only model leaves out the prompt's last token, which is the first input of each response.
        """
        return prompt_mask if self.arch.encoder else prompt_mask[:, :-1]

    def _response_metadata(self, prompt_mask: jax.Array, slots: int) -> AttentionMetadata:
        """Returns the responses' attention metadata.

        Their right padding needs no mask of its own, because the causal mask hides it from every real token.
        """
        cached_mask = self._cached_mask(prompt_mask)
        prompt_lengths = cached_mask.sum(-1, keepdims=True)
        start = jnp.zeros_like(prompt_lengths) if self.arch.encoder else prompt_lengths
        positions = start + jnp.arange(slots)
        return AttentionMetadata(positions, positions, positions_of(cached_mask))

    def _with_bias(
        self, params: Params, metadata: AttentionMetadata, slots: jax.Array | None = None
    ) -> AttentionMetadata:
        """Adds the relative position bias to `metadata`, if the model has one.

        In a decoding step, `slots` is each query token's index within its response.
        """
        if not isinstance(self.arch.positions, Relative):
            return metadata
        keys = jnp.arange(metadata.key_positions.shape[1])
        offsets = keys - (keys if slots is None else slots)[..., None]
        buckets = relative_bucket(offsets, self.arch.positions, causal=self.arch.causal)
        table = jnp.asarray(params["embed"]["relative"]["weight"], self.dtype)
        by_head, limit = table.astype(jnp.float32).T, self.arch.positions.max_distance
        nearby = relative_bucket(jnp.arange(-limit, limit + 1), self.arch.positions, causal=self.arch.causal)
        bias = jnp.moveaxis(by_head[:, buckets], 0, -3)
        return metadata.replace(bias=bias, bias_by_offset=by_head[:, nearby])

    def _layers(
        self, params: Params, layers: range, x: jax.Array, metadata: AttentionMetadata, *states: list
    ) -> tuple[jax.Array, list, list[Choices]]:
        """Runs the blocks in `layers`. Returns their output, keys and values, and their routers' choices.

        The optional `states` are the prompt's KV cache and then the responses', each a list over the layers.
        """
        keys_values, choices = [], []
        x, carried = stream.split(self.arch, layers.start, x)
        for layer, *state in zip(layers, *states, strict=True):
            block = Block(self.arch.blocks[layer], self.lora_scale, self.attention)
            weights, x = gradients_together((params[f"block_{layer}"], x))
            shared = ("kv", block.arch.window)
            shared_kv = carried[shared] if block.arch.shared_kv == "read" else None
            inputs = stream.Carried(carried.get(("input", layer)), shared_kv)
            x, layer_kv, chosen, written = _run(block, self.remat, weights, x, metadata, inputs, *state)
            if written is not None:
                carried[shared] = written
            keys_values.append(layer_kv)
            choices += [chosen] if chosen else []
        return stream.join(self.arch, layers.stop, x, carried), keys_values, choices

    def _prompt_layers(
        self, params: Params, layers: range, prompt: jax.Array, metadata: AttentionMetadata
    ) -> tuple[jax.Array, list, list[Choices]]:
        """Runs the blocks in `layers` on the prompt, and returns what `_layers` does.

        In an encoder-decoder model, `prompt` is the encoder's output. It is returned unchanged, with each
        block's cross-attention keys and values.
        """
        if not self.arch.encoder:
            return self._layers(params, layers, prompt, metadata)
        project = EncoderKeyValues(self.arch, self.lora_scale)
        weights = (params[f"block_{i}"]["memory"] for i in layers)
        return prompt, [_run(project, False, x, prompt, metadata) for x in weights], []

    def _final_norm(self, params: Params, x: jax.Array) -> jax.Array:
        return x if self.arch.post_norm else apply(norm_of(self.arch), params["final_norm"], x)


def relative_bucket(offsets: jax.Array, relative: Relative, *, causal: bool) -> jax.Array:
    """Maps offsets (key position - query position) to rows of the relative position bias table.

    In each direction, half of the buckets hold one distance each, and the rest hold ever wider ranges, up to
    `max_distance`. Buckets are assigned in NumPy, because an accelerator's less exact logarithm could put a
    distance that lies on a bucket edge, such as 16, into the lower bucket.
    """
    count = relative.buckets if causal else relative.buckets // 2
    exact, limit = count // 2, relative.max_distance
    far = np.log(np.arange(exact, limit + 1) / exact) / math.log(limit / exact) * (count - exact)
    of_distance = np.concatenate([np.arange(exact), np.minimum(exact + (far + 1e-9).astype(int), count - 1)])
    buckets = jnp.asarray(of_distance)[jnp.minimum(jnp.abs(offsets), limit)]
    return buckets if causal else buckets + count * (offsets > 0)
