"""Reads a batch's images, and runs a frozen vision tower on them once for all responses, networks and epochs.

A tower that trains is part of each network instead, and the batch then carries the images' pixels.
"""

import functools
import itertools
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np
from flax.traverse_util import unflatten_dict
from jax.sharding import Mesh

from rlhf_jax.arrays.batch import PromptImages, Sequences
from rlhf_jax.data.images import StoredImage
from rlhf_jax.errors import UserError
from rlhf_jax.hf.pretrained import Pretrained
from rlhf_jax.models.architecture import Params
from rlhf_jax.models.transformer import Transformer
from rlhf_jax.models.vision import embed_tiles
from rlhf_jax.parallel import hosts, sharding
from rlhf_jax.status import status

# The features of the latest images are kept up to this size, which spares a small validation set.
CACHE_BYTES = 2**26
ACCELERATOR_PATCHES = 8192  # how many patches keep an accelerator busy; a CPU takes one tile at a time
PREPARED_TOGETHER = 8  # how many images are decoded and scaled at once, on threads


class ImageEmbedder:
    """Turns images into their tokens' features. Like a reward model, it runs on each host for its rows."""

    def __init__(self, source: Pretrained, dtype: np.dtype) -> None:
        assert source.vision
        self._source, self._vision, self.tower = source, source.vision, source.vision.tower
        self.is_frozen = not source.held_tower
        self.width = self.tower.text_width if self.is_frozen else self.tower.token_pixels  # of the features
        self.encoder = Transformer(self.tower.encoder, dtype).fused("auto")
        self._embed = jax.jit(functools.partial(embed_tiles, self.tower, self.encoder))
        self._weights: tuple[Mesh, Params] | None = None
        self._cache: dict[StoredImage, np.ndarray] = {}  # the least recently used comes first

    @property
    def shapes(self) -> Params:
        """The weights that this object holds."""
        return jax.eval_shape(self.encoder.cast, self.tower.shapes()) if self.is_frozen else {}

    @property
    def tiles_per_device(self) -> int:
        """How many tiles a device encodes at once. `TransformerWithTower` takes them one by one."""
        if sharding.platform() == "cpu" or not self.is_frozen:
            return 1
        return max(ACCELERATOR_PATCHES // self.tower.side**2, 1)

    def __call__(
        self, s: Sequences, images: Sequence[Sequence[StoredImage]], where: Sequence[str]
    ) -> Sequences:
        """Adds the features of each prompt's `images` to sequences on the host."""
        has_images = np.array(list(map(bool, images)))[:, None]
        mask = np.asarray(s.prompt_mask & (s.prompt == self._vision.token_id)) & has_images
        features = np.zeros((*mask.shape, self.width), self.encoder.dtype)
        if places := {image: place for row, place in zip(images, where, strict=True) for image in row}:
            by_image = self._features(places)
            features[mask] = np.concatenate([by_image[image] for row in images for image in row])
        # A tile's first token is followed by `tokens - 1` more of them, and its last token by none.
        lookahead = (
            (-mask.cumsum(-1, np.int32) % self.tower.tokens) * mask if self.tower.bidirectional else None
        )
        return s.replace(prompt_images=PromptImages(mask, features, lookahead))  # type: ignore[arg-type]

    def _features(self, places: dict[StoredImage, str]) -> dict[StoredImage, np.ndarray]:
        """Returns the features [tokens, width] of images, each of which is given with its row's location."""
        by_image = {image: self._cache.pop(image) for image in places if image in self._cache}
        if new := {image: place for image, place in places.items() if image not in by_image}:
            tiles = self._embedded_tiles(self._tiles(new)) if self.is_frozen else self._tiles(new)
            for image in new:
                count = self._vision.tile_count(*image.size)
                by_image[image] = np.concatenate(list(itertools.islice(tiles, count)))
        self._cache |= by_image
        size = sum(x.nbytes for x in self._cache.values())
        while size > CACHE_BYTES:
            size -= self._cache.pop(next(iter(self._cache))).nbytes
        return by_image

    def _tiles(self, places: dict[StoredImage, str]) -> Iterator[np.ndarray]:
        def prepared(image: StoredImage) -> np.ndarray:
            try:
                return self.tower.patches(self._vision.tiles(image.open()))
            except UserError as error:
                raise UserError(f"{places[image]}: {error}") from None

        _ = self._vision.processor  # built here, as Transformers' lazy imports are not thread-safe
        remaining = iter(places)
        while group := list(itertools.islice(remaining, PREPARED_TOGETHER)):
            with ThreadPoolExecutor(len(group)) as threads:
                tiles = list(threads.map(prepared, group))
            yield from itertools.chain(*tiles)

    def _embedded_tiles(self, tiles: Iterator[np.ndarray]) -> Iterator[np.ndarray]:
        """Runs the tower on a fixed number of tiles at a time, so that it compiles only once."""
        with hosts.local_mesh():
            size = self.tiles_per_device * sharding.axis_size(sharding.ROWS)
        while chunk := list(itertools.islice(tiles, size)):
            with hosts.local_mesh():
                embedded = self._embed(self._loaded(), np.stack(chunk + chunk[-1:] * (size - len(chunk))))
            yield from np.asarray(embedded)[: len(chunk)]

    def _loaded(self) -> Params:
        """Returns the tower's weights on the current mesh, and loads them at the first call."""
        if not self._weights or self._weights[0] != jax.sharding.get_mesh():
            leaves: Params = {}
            with status(f"Loading the vision tower of {self._source.name}"):
                for path, leaf in self._source.tower_leaves().items():
                    dtype = self.encoder.dtype if len(leaf.shape) > 1 else np.float32
                    leaves |= sharding.place({path: np.ascontiguousarray(leaf.read(), dtype)})
            self._weights = jax.sharding.get_mesh(), unflatten_dict(leaves, sep="/")["vision"]
        return self._weights[1]
