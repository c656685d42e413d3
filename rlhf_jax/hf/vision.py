"""The part of a multimodal checkpoint that reads images: its tower, its processor and its image tokens."""

import functools
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, ClassVar

import numpy as np

from rlhf_jax.errors import UserError
from rlhf_jax.hf import weights
from rlhf_jax.hf.family import Config, Rows, Stored, base_architecture, require
from rlhf_jax.hf.storage import Lazy
from rlhf_jax.models.architecture import Architecture
from rlhf_jax.models.vision import Tower

if TYPE_CHECKING:
    from PIL.Image import Image
    from transformers import BaseImageProcessor

NEEDS_EXTRA = "Images need Pillow and Transformers 5.27 or later: pip install 'rlhf-jax[images]'."
# Transformers' module names in SigLIP, and ours.
_SIGLIP = {
    "embeddings.patch_embedding": "patches",
    "embeddings.position_embedding": "positions",
    "encoder.layers.{i}.layer_norm1": "block_{i}/attention_norm",
    "encoder.layers.{i}.self_attn.q_proj": "block_{i}/attention/query",
    "encoder.layers.{i}.self_attn.k_proj": "block_{i}/attention/key",
    "encoder.layers.{i}.self_attn.v_proj": "block_{i}/attention/value",
    "encoder.layers.{i}.self_attn.out_proj": "block_{i}/attention/out",
    "encoder.layers.{i}.layer_norm2": "block_{i}/mlp_norm",
    "encoder.layers.{i}.mlp.fc1": "block_{i}/mlp/up",
    "encoder.layers.{i}.mlp.fc2": "block_{i}/mlp/down",
    "post_layernorm": "final_norm",
}


@dataclass(eq=False)
class Vision:
    """What the families with images share. Nothing is imported or read until an image needs it."""

    config: Config  # the multimodal model's whole `config.json`
    stored_settings: Callable[[], Config]  # reads the image processor's settings
    image_size: int | None = None  # if set, the longer side to which images are scaled

    placeholder: ClassVar[str]  # what the chat template writes for an image
    processor_class: ClassVar[str]
    defaults: ClassVar[Config]  # Transformers' defaults, which a published `vision_config` may omit
    projector: ClassVar[Rows]  # Transformers' names of the projector's modules, and ours
    encoder_module: ClassVar[str]  # the encoder's name in Transformers' model

    @property
    def tower(self) -> Tower:
        raise NotImplementedError

    @property
    def token_id(self) -> int:
        """The id of the token whose embedding is replaced by a part of an image."""
        raise NotImplementedError

    def text_for(self, width: int, height: int) -> str:
        """Returns the text that replaces `placeholder` for an image of this size."""
        raise NotImplementedError

    def tile_count(self, width: int, height: int) -> int:
        return 1

    @property
    def settings(self) -> Config:
        """The image processor's settings, as an export records them."""
        if self.image_size:
            raise UserError("model.image_size is set, but this model scales every image to one fixed size.")
        return self.stored_settings()

    @functools.cached_property
    def processor(self) -> "BaseImageProcessor":
        """The checkpoint's image processor, always on Pillow, so that torchvision changes no result."""
        import transformers

        try:
            return getattr(transformers, self.processor_class).from_dict(dict(self.settings))
        except (AttributeError, ImportError):
            raise UserError(NEEDS_EXTRA) from None

    @property
    def input_format(self) -> tuple[object, ...]:
        """What another tower must share with this one to read the same pixels for the same tokens."""
        tower, processor = self.tower, self.processor
        scaling = [getattr(processor, name) for name in ("rescale_factor", "image_mean", "image_std")]
        by_channel = [np.broadcast_to(x, 3).tolist() for x in scaling]
        return type(self), tower.tile_size, tower.patch_size, tower.tokens, by_channel

    def tiles(self, image: "Image") -> np.ndarray:
        """Returns an image's normalised tiles, [tiles, 3, height, width]."""
        # Gemma 3's published settings leave the conversion off, which fails on grey or transparent images.
        pixels = self.processor([image], do_convert_rgb=True, return_tensors="np")["pixel_values"]
        pixels = np.asarray(pixels, np.float32)
        pixels, size = pixels.reshape(-1, *pixels.shape[-3:]), self.tower.tile_size
        if pixels.shape != (expected := (self.tile_count(*image.size), 3, size, size)):
            raise UserError(f"the image processor gave tiles of shape {pixels.shape}, and not {expected}.")
        return pixels

    def table(self) -> dict[str, weights.Tensor]:
        """Maps each tensor's name, as `short_name` gives it, to the tower's parameter that it holds."""
        rows = {**self.projector, **{name: f"vision/{ours}" for name, ours in _SIGLIP.items()}}
        return weights.expanded(rows, {"vision": self.tower.shapes()}, self.tower.encoder)

    def full_name(self, name: str) -> str:
        """Undoes `short_name`, and returns a tensor's name in Transformers' model."""
        return f"model.{name}" if name.startswith(tuple(self.projector)) else f"{self.encoder_module}.{name}"

    def _sizes(self) -> tuple[Architecture, int, int]:
        """Returns the encoder's architecture, the tile size and the patch size."""
        config = {**self.defaults, **(self.config.get("vision_config") or {})}
        config |= {"vocab_size": 1, "max_position_embeddings": None}  # the tower has neither
        require(config, num_channels=3)
        options = {"activation": config["hidden_act"], "norm_eps": config["layer_norm_eps"], "causal": False}
        encoder = replace(base_architecture(config), **options)
        return encoder, config["image_size"], config["patch_size"]


def short_name(name: str) -> str:
    """Drops the prefixes of a tower's tensor, which differ between families and versions of Transformers."""
    return re.sub(r"^(model\.)?(vision_tower\.)?(vision_model\.)?", "", name)


def tower_tensors(stored: Mapping[str, Lazy]) -> dict[str, Lazy]:
    """Renames the tensors with `short_name`, and drops those of SigLIP's pooling head, which nothing uses."""
    return {short_name(name): x for name, x in stored.items() if not short_name(name).startswith("head.")}


_SIGLIP_DEFAULTS = {
    "hidden_size": 768,
    "intermediate_size": 3072,
    "num_hidden_layers": 12,
    "num_attention_heads": 12,
    "image_size": 224,
    "patch_size": 16,
    "hidden_act": "gelu_pytorch_tanh",
    "layer_norm_eps": 1e-6,
}


class SmolVLM(Vision):
    """SmolVLM and Idefics 3, which read an image as a grid of tiles and then once more as a single tile."""

    placeholder = "<image>"
    processor_class = "Idefics3ImageProcessorPil"
    defaults: ClassVar = _SIGLIP_DEFAULTS | {"hidden_size": 1152, "num_attention_heads": 16, "patch_size": 32}
    projector: ClassVar = {"connector.modality_projection.proj": "vision/projector"}
    encoder_module = "model.vision_model"

    @functools.cached_property
    def tower(self) -> Tower:
        text_width = self.config["text_config"]["hidden_size"]
        return Tower(*self._sizes(), self.config.get("scale_factor", 2), "shuffle", text_width)

    @property
    def token_id(self) -> int:
        return self.config.get("image_token_id", 128257)

    @functools.cached_property
    def settings(self) -> Config:
        settings, tile = dict(self.stored_settings()), self.tower.tile_size
        if self.image_size:
            settings |= {"size": {"longest_edge": self.image_size}, "do_resize": True}
        # Otherwise the processor's count of tiles, which needs no pixels, can differ from what it makes.
        if not settings.get("do_resize", True) or settings.get("size", {}).get("longest_edge", 1) % tile:
            raise UserError(
                f"Images must be scaled to whole tiles. Set model.image_size to a multiple of {tile}."
            )
        return settings

    def tile_count(self, width: int, height: int) -> int:
        rows, columns = self._grid(width, height)
        return rows * columns + 1

    def text_for(self, width: int, height: int) -> str:
        rows, columns = self._grid(width, height)
        edge, tile = "<fake_token_around_image>", self.placeholder * self.tower.tokens
        lines = [
            "".join(f"{edge}<row_{i + 1}_col_{j + 1}>{tile}" for j in range(columns)) + "\n"
            for i in range(rows)
        ]
        return "".join(lines) + "\n" * bool(rows) + f"{edge}<global-img>{tile}{edge}"

    def _grid(self, width: int, height: int) -> tuple[int, int]:
        return self.processor.get_number_of_image_patches(height, width, {})[1:]


class Gemma3(Vision):
    placeholder = "<start_of_image>"
    processor_class = "Gemma3ImageProcessorPil"
    defaults: ClassVar = _SIGLIP_DEFAULTS
    projector: ClassVar = {
        "multi_modal_projector.mm_input_projection_weight": Stored(
            ("vision/projector/weight",), transposed=True, bare=True
        ),
        "multi_modal_projector.mm_soft_emb_norm": "vision/projector_norm",
    }
    encoder_module = "model.vision_tower"

    @functools.cached_property
    def tower(self) -> Tower:
        encoder, tile, patch = self._sizes()
        pooled = tile // patch // int(self.config.get("mm_tokens_per_image", 256) ** 0.5)
        text_width = self.config["text_config"]["hidden_size"]
        return Tower(encoder, tile, patch, pooled, "mean", text_width, bidirectional=True)

    @property
    def token_id(self) -> int:
        return self.config.get("image_token_id") or self.config.get("image_token_index", 262144)

    def text_for(self, width: int, height: int) -> str:
        return f"\n\n{self.placeholder}{'<image_soft_token>' * self.tower.tokens}<end_of_image>\n\n"


VISION: dict[str, type[Vision]] = {"idefics3": SmolVLM, "smolvlm": SmolVLM, "gemma3": Gemma3}
