"""A vision tower, which turns a square tile of an image into input embeddings for a language model."""

from dataclasses import dataclass
from typing import Literal, Self, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from rlhf_jax.arrays.packing import by_device
from rlhf_jax.models.architecture import Architecture, Params
from rlhf_jax.models.layers import Dense, Norm, apply
from rlhf_jax.models.transformer import Transformer, shapes_of
from rlhf_jax.parallel.sharding import ROWS, constrain

Array = TypeVar("Array", jax.Array, np.ndarray)


@dataclass(frozen=True)
class Tower:
    """A SigLIP encoder (Zhai et al. 2023), and the projector that maps its output to the text's width."""

    encoder: Architecture
    tile_size: int  # the side of a tile, in pixels
    patch_size: int
    pooled: int  # each square of `pooled` x `pooled` patches becomes one token
    # A square's patches are concatenated (a pixel shuffle), or else averaged and then normalised.
    pooling: Literal["shuffle", "mean"]
    text_width: int
    bidirectional: bool = False  # True if, in the language model, a tile's tokens all attend to each other

    @property
    def side(self) -> int:
        """The number of patches along the side of a tile."""
        return self.tile_size // self.patch_size

    @property
    def tokens(self) -> int:
        """The number of tokens that a tile becomes."""
        return (self.side // self.pooled) ** 2

    @property
    def token_pixels(self) -> int:
        """The number of values in each token's share of a tile."""
        return 3 * (self.pooled * self.patch_size) ** 2

    def patches(self, tiles: Array) -> Array:
        """Rearranges tiles [N, 3, height, width] into [N, tokens, token_pixels], patch by patch."""
        count, side, patch = len(tiles), self.side, self.patch_size
        grid = tiles[..., : side * patch, : side * patch].reshape(count, 3, side, patch, side, patch)
        return grid.transpose(0, 2, 4, 1, 3, 5).reshape(count, self.tokens, self.token_pixels)

    def shapes(self) -> Params:
        def layer(**shapes: tuple[int, ...]) -> Params:
            return {name: jax.ShapeDtypeStruct(shape, jnp.float32) for name, shape in shapes.items()}

        width, patch = self.encoder.width, self.patch_size
        params = {name: part for name, part in shapes_of(self.encoder).items() if name != "embed"}
        params["patches"] = layer(weight=(width, 3, patch, patch), bias=(width,))
        params["positions"] = layer(weight=(self.side**2, width))
        if self.pooling == "shuffle":
            return params | {"projector": layer(weight=(self.text_width, self.pooled**2 * width))}
        params["projector_norm"] = layer(weight=(width,))
        return params | {"projector": layer(weight=(self.text_width, width))}


def embed_tiles(tower: Tower, encoder: Transformer, params: Params, tiles: jax.Array) -> jax.Array:
    """Maps tiles, as `Tower.patches` arranges them, to embeddings [N, tokens, the text's width]."""
    count, side, width = len(tiles), tower.side, tower.encoder.width
    # The patch embedding is a convolution whose stride equals its size, which is a matmul.
    patches = tiles.reshape(count, side**2, -1).astype(encoder.dtype)
    convolution = params["patches"] | {"weight": params["patches"]["weight"].reshape(width, -1)}
    x = apply(Dense(width), convolution, patches) + params["positions"]["weight"].astype(encoder.dtype)
    x = encoder.encode_embeddings(params, x, jnp.ones(x.shape[:2], bool))

    pooled = tower.pooled
    squares = x.reshape(count, side // pooled, pooled, side // pooled, pooled, width).swapaxes(2, 3)
    squares = squares.reshape(count, tower.tokens, pooled**2, width)
    if tower.pooling == "shuffle":
        features = jax.lax.collapse(squares, 2)
    else:
        norm = Norm("rms", tower.encoder.norm_eps, offset=1.0)
        features = apply(norm, params["projector_norm"], squares.mean(2))
    return apply(Dense(tower.text_width, bias=False), params["projector"], features)


@dataclass(frozen=True, kw_only=True)
class TransformerWithTower(Transformer):
    """A language model that runs its vision tower, `params["vision"]`, so that gradients reach the tower."""

    tower: Tower
    encoder: Transformer

    @classmethod
    def of(cls, model: Transformer, tower: Tower) -> Self:
        encoder = Transformer(tower.encoder, model.dtype, model.remat, model.lora_scale).fused("auto")
        return cls(**vars(model), tower=tower, encoder=encoder)

    def _image_embeddings(self, params: Params, features: jax.Array, mask: jax.Array) -> jax.Array:
        """Embeds one tile per device at a time. The backward pass recomputes each, which bounds memory."""
        tower, is_image = self.tower, by_device(mask)
        devices, tokens = is_image.shape
        max_tiles = tokens // tower.tokens
        if not max_tiles:  # the prompts are too short to hold an image
            return jnp.zeros((*mask.shape, tower.text_width), self.dtype)

        # Move each device's image tokens to the front, in their order, where they make up whole tiles.
        order = jnp.argsort(~is_image, stable=True)[:, : max_tiles * tower.tokens, None]
        tiles = jnp.take_along_axis(features.reshape(devices, tokens, -1), order, 1)
        tiles = tiles.reshape(devices, max_tiles, tower.tokens, -1).swapaxes(0, 1)
        in_use = jnp.arange(max_tiles) < is_image.sum(-1).max() // tower.tokens

        # Without the inner checkpoint, `cond` would return every activation, and `skip` as many zeros.
        @jax.checkpoint
        def embed(tiles: jax.Array) -> jax.Array:
            return embed_tiles(tower, self.encoder, params["vision"], constrain(tiles, ROWS))

        def skip(tiles: jax.Array) -> jax.Array:
            return jnp.zeros((devices, tower.tokens, tower.text_width), self.dtype)

        @jax.checkpoint
        def embed_if_used(inputs: tuple[jax.Array, jax.Array]) -> jax.Array:
            used, tiles = inputs
            return jax.lax.cond(used, embed, skip, tiles)

        embedded = jax.lax.map(embed_if_used, (in_use, tiles)).swapaxes(0, 1)
        embedded = embedded.reshape(devices, -1, tower.text_width)
        rank = is_image.cumsum(-1)[..., None] - 1  # each image token's index among those of its device
        return jnp.take_along_axis(embedded, rank, 1, mode="clip").reshape(*mask.shape, -1)
