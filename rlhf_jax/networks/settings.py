"""The config's `model`, `reference` and `critic` sections."""

import functools
from dataclasses import dataclass

import jax

from rlhf_jax.core.roles import Role
from rlhf_jax.data import templates
from rlhf_jax.errors import UserError
from rlhf_jax.flax_module import FlaxModule
from rlhf_jax.flax_module.model import FlaxModel
from rlhf_jax.flax_module.source import FlaxSource
from rlhf_jax.hf.pretrained import Pretrained
from rlhf_jax.models import adapters
from rlhf_jax.models.architecture import Params
from rlhf_jax.models.attention import CHOICES
from rlhf_jax.models.overlays import frozen_depth, overlay, trainable
from rlhf_jax.models.precision import DTYPES
from rlhf_jax.models.protocol import Model
from rlhf_jax.models.quantization import FORMATS
from rlhf_jax.models.transformer import Transformer
from rlhf_jax.models.vision import TransformerWithTower
from rlhf_jax.settings import FRACTION, POSITIVE, setting

GIVE_MODULE = "Give it in Python, as `model=rlhf_jax.from_flax(module, tokenizer)`."
_WITH_LORA = (lambda s: s.lora_rank, "without model.lora_rank")


@dataclass(frozen=True)
class ModelSettings:
    """The config's `model` section: which checkpoint to load, how to run it, and which weights to train."""

    name: str = setting("", location=True)
    module: FlaxModule | None = None  # a Flax module to use as the policy; `name` is then only a label
    dtype: str = setting("float32", DTYPES)
    quantize: str | None = setting(None, FORMATS)  # the format of the frozen blocks' matrices
    matmul_precision: str | None = setting(None, ("highest", "high", "default"), free=True)
    remat: bool = setting(False, free=True)
    attention: str = setting("auto", CHOICES, free=True)
    added_tokens: tuple[str, ...] = ()  # adding tokens makes the token embeddings trainable
    type_markers: tuple[str, ...] = ()
    trained_blocks: int | None = None
    lora_rank: int | None = setting(None, POSITIVE)
    lora_alpha: float | None = setting(None, POSITIVE, needs=_WITH_LORA)  # twice the rank if unset
    lora_targets: tuple[str, ...] = setting(adapters.TARGETS, needs=_WITH_LORA)
    adapter_width: int | None = setting(None, POSITIVE)
    # The coefficient of the experts' load-balancing loss. None takes the checkpoint's, as TRL does.
    router_aux_loss_coef: float | None = None
    # Overrides the checkpoint's chat template: a Jinja file, or "tools" for the built-in template.
    chat_template: str | None = None
    image_size: int | None = setting(None, POSITIVE)  # the longer side to which images are scaled
    train_vision: bool = False  # whether the vision tower trains, as well as the language model

    def __post_init__(self) -> None:
        if self.train_vision and self.lora_rank and set(self.lora_targets) == {"gate"}:
            raise UserError(
                "A vision tower has no gate, so model.train_vision needs other model.lora_targets."
            )
        if not (self.name or self.module):
            raise UserError("model.name is empty. Give a hub name or a folder, or a Flax module as `model=`.")
        if not isinstance(self.module, FlaxModule | None):
            shown = self.module if isinstance(self.module, str) else f"a {type(self.module).__name__}"
            raise UserError(f"The model is {shown}, which is not what `from_flax` returns. {GIVE_MODULE}")
        if self.lora_rank and self.adapter_width:
            raise UserError("Set model.lora_rank or model.adapter_width, not both.")

    @property
    def lora_scale(self) -> float:
        return self.lora_alpha / self.lora_rank if self.lora_alpha and self.lora_rank else 2.0

    def require_checkpoint(self, feature: str) -> None:
        """Raises if the model is a user's Flax module, since `feature` needs a Hugging Face checkpoint."""
        if self.module:
            raise UserError(f"{feature} needs a Hugging Face checkpoint, but the model is a Flax module.")

    def source(self) -> Pretrained:
        """Opens the checkpoint as a language model. Nothing is read until it is needed."""
        template = templates.named(self.chat_template) if self.chat_template else None
        if self.module:
            return FlaxSource(self.module.name, chat_template=template, module=self.module)
        source = Pretrained(
            self.name,
            "lm",
            self.added_tokens,
            self.type_markers,
            chat_template=template,
            image_size=self.image_size,
            with_tower=self.train_vision,
        )
        if self.image_size and not (source.vision and source.vision.settings):  # `settings` checks the size
            raise UserError(f"model.image_size is set, but {self.name} cannot be given images.")
        if self.train_vision and not source.vision:
            raise UserError(f"model.train_vision is set, but {self.name} cannot be given images.")
        return source

    def role(self, source: Pretrained, base: str = "base") -> Role:
        """Returns a `Role` that describes a trainable network initialised from the checkpoint `source`."""
        if isinstance(source, FlaxSource):
            return Role(FlaxModel(source.module, source.arch), base, trains=True)
        options = source.compute_dtype(self.dtype), self.remat, self.lora_scale
        model = Transformer(source.arch, *options, second_type=source.second_type).fused(self.attention)
        trains_inputs = self.added_tokens or source.held_tower  # gradients then pass through every block
        depth = None if trains_inputs else frozen_depth(source.arch, self.trained_blocks)
        coef = source.balance_coef if self.router_aux_loss_coef is None else self.router_aux_loss_coef
        return Role(source.model_with_tower(model), base, depth, trains=True, balance_coef=coef)

    def trained_part(self, model: Model, base: Params, key: jax.Array) -> Params:
        """Returns the trainable weights: new adapters if configured, else the unfrozen model weights.

        With added tokens, the input and output embeddings are included too. A vision tower gets LoRA if the
        language model does, and otherwise trains whole.
        """
        arch, depth = model.arch, frozen_depth(model.arch, self.trained_blocks)
        lora = functools.partial(adapters.lora, rank=self.lora_rank or 0, targets=self.lora_targets)
        if self.lora_rank:
            part = lora(base, arch, key, depth=depth)
        elif self.adapter_width:
            part = adapters.bottleneck(base, arch, key, width=self.adapter_width, depth=depth)
        else:
            part = dict(trainable(base, arch, depth))
        if isinstance(model, TransformerWithTower):
            tower, tower_key = base["vision"], jax.random.fold_in(key, 1)
            part["vision"] = lora(tower, model.tower.encoder, tower_key) if self.lora_rank else tower
        if not self.added_tokens:
            return part
        lm_head = {"lm_head": base["lm_head"]} if "lm_head" in base else {}
        return overlay(part, {"embed": {"tokens": base["embed"]["tokens"]}} | lm_head)


@dataclass(frozen=True)
class ReferenceSettings:
    name: str | None = setting(None, location=True)  # None uses the policy's initial checkpoint
    sync_every: int | None = setting(None, POSITIVE)
    sync_rate: float = setting(0.6, FRACTION, needs=(lambda s: s.sync_every, "without reference.sync_every"))


@dataclass(frozen=True)
class CriticSettings:
    trunk: str = setting("shared", ("shared", "separate"))
    name: str | None = setting(None, location=True)
    from_reward: bool = False
    new_head: bool = False  # start from a new value head even if the policy's checkpoint has one
    zero_head: bool = setting(
        False,
        needs=(lambda s: not (s.name or s.from_reward), "on a critic from a reward model"),
    )
