"""A vision tower, which turns a square tile of an image into input embeddings for a language model."""

from dataclasses import dataclass
from typing import Literal

import jax
import jax.numpy as jnp

from rlhf_jax.models.architecture import Architecture, Params
from rlhf_jax.models.layers import Dense, Norm, apply
from rlhf_jax.models.transformer import Transformer, shapes_of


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


def embed_tiles(tower: Tower, encoder: Transformer, params: Params, pixels: jax.Array) -> jax.Array:
    """Maps normalised tiles [N, 3, height, width] to embeddings [N, tokens, the text's width]."""
    count, side, patch, width = len(pixels), tower.side, tower.patch_size, tower.encoder.width
    # The patch embedding is a convolution whose stride equals its size, which is a matmul.
    grid = pixels[..., : side * patch, : side * patch].reshape(count, 3, side, patch, side, patch)
    patches = grid.transpose(0, 2, 4, 1, 3, 5).reshape(count, side**2, -1).astype(encoder.dtype)
    convolution = params["patches"] | {"weight": params["patches"]["weight"].reshape(width, -1)}
    x = apply(Dense(width), convolution, patches) + params["positions"]["weight"]
    x = encoder.encode_embeddings(params, x.astype(encoder.dtype), jnp.ones(x.shape[:2], bool))

    pooled = tower.pooled
    squares = x.reshape(count, side // pooled, pooled, side // pooled, pooled, width).swapaxes(2, 3)
    squares = squares.reshape(count, tower.tokens, pooled**2, width)
    if tower.pooling == "shuffle":
        features = jax.lax.collapse(squares, 2)
    else:
        norm = Norm("rms", tower.encoder.norm_eps, offset=1.0)
        features = apply(norm, params["projector_norm"], squares.mean(2))
    return apply(Dense(tower.text_width, bias=False), params["projector"], features)
