"""What a checkpoint's files hold: its config, architecture and tensors. Each is read on first use."""

import contextlib
import dataclasses
import functools
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from typing import Any

import jax
import numpy as np
from flax.traverse_util import flatten_dict

from rlhf_jax.errors import UserError
from rlhf_jax.hf import multimodal, peft_import, prequantized, storage, tiny, weights
from rlhf_jax.hf.families import FAMILIES
from rlhf_jax.hf.family import Config, Family, Use, labels
from rlhf_jax.hf.storage import SIDE_FILE, Files, Lazy, under
from rlhf_jax.hf.vision import VISION, Vision, tower_tensors
from rlhf_jax.models.architecture import Architecture, Head
from rlhf_jax.models.layers import ACTIVATIONS
from rlhf_jax.models.vision import Tower

_ABILITIES = {"lm": "generate text", "classifier": "be a classifier", "qa": "answer questions"}


@dataclass
class Checkpoint:
    """A checkpoint, named by a hub name, a folder, or `tiny-random:FAMILY` for a small random model.

    A hub name may end in `@revision`. A PEFT adapter is loaded as its base model plus the adapter's update.
    """

    name: str
    use: Use = "lm"
    # Overrides the size to which the checkpoint's processor scales images.
    image_size: int | None = field(default=None, kw_only=True)
    # If True, the model's weights include those of any vision tower, under the key "vision".
    with_tower: bool = field(default=False, kw_only=True)

    @functools.cached_property
    def files(self) -> Files:
        return Files(self.name)

    @functools.cached_property
    def adapter(self) -> peft_import.Adapter | None:
        return peft_import.Adapter(self.files) if self.files.path(peft_import.CONFIG) else None

    @property
    def base(self) -> Files:
        """The files with the config and the full weights. For a PEFT adapter, its base model's files."""
        return self.adapter.base if self.adapter else self.files

    def json(self, name: str) -> Any:
        """Reads a JSON file from the checkpoint or, for a PEFT adapter, its base model. None if absent."""
        return (self.files if self.files.path(name) else self.base).json(name)

    @functools.cached_property
    def side_tensors(self) -> dict[str, Lazy]:
        """The tensors that Transformers cannot load, which an export saves in `SIDE_FILE`.

        If both a PEFT adapter and its base model have a tensor, the adapter's is used.
        """
        paths = [files.path(SIDE_FILE) for files in (self.base, self.files)]
        base, top = (storage.open_safetensors(path) if path else {} for path in paths)
        return base | top

    # The config

    @functools.cached_property
    def file_config(self) -> Config:
        base = self.base
        config = tiny.config(base.name) if tiny.is_tiny(base.name) else base.json("config.json")
        if not isinstance(config, dict):
            raise base.lacks("config.json", "Check the name: it must be a Transformers checkpoint.")
        return config

    @property
    def is_wrapped(self) -> bool:
        """Whether the checkpoint is multimodal. `config`, `arch` and `load` are then its text model's."""
        config = self.file_config
        return config.get("model_type") in multimodal.WRAPPERS and isinstance(config.get("text_config"), dict)

    @property
    def _is_scalar_model(self) -> bool:
        """Whether this is a `ScalarModel`, the reward model format of Huang et al. 2024."""
        return isinstance(self.file_config.get("base_config"), dict)

    @property
    def base_config(self) -> Config:
        config = self.file_config
        if self.is_wrapped:
            return multimodal.text_config(config)
        return {**config["base_config"], **labels({}, 1)} if self._is_scalar_model else config

    @functools.cached_property
    def config(self) -> Config:
        """The raw `config.json`, read directly because Transformers' config classes would alter it.

        It leaves out `quantization_config`, since exports are never quantised.
        """
        config = {key: value for key, value in self.base_config.items() if key != "quantization_config"}
        if config.get("model_type") not in FAMILIES:
            kinds = ", ".join(sorted([*FAMILIES, *multimodal.WRAPPERS]))
            raise UserError(f"{self.name} has model_type {config.get('model_type')!r}. Supported: {kinds}.")
        return self.adapter.amend(config, FAMILIES[config["model_type"]]) if self.adapter else config

    @property
    def family(self) -> Family:
        kind = self.config["model_type"]
        if self.use not in (*_ABILITIES, "trunk"):
            raise UserError(f"There is no use {self.use!r}. Choose 'lm', 'classifier', 'qa' or 'trunk'.")
        has_side_head = self.use == "classifier" and "head/score/weight" in self.side_tensors
        if self.use != "trunk" and self.use not in FAMILIES[kind].heads and not has_side_head:
            able = ", ".join(sorted(name for name, family in FAMILIES.items() if self.use in family.heads))
            raise UserError(
                f"{self.name} is a {kind} model, which cannot {_ABILITIES[self.use]} here. These can: {able}."
            )
        return FAMILIES[kind]

    @functools.cached_property
    def stored_arch(self) -> Architecture:
        """The checkpoint's own architecture, before `added_tokens` enlarge the vocabulary."""
        family = self.family
        with self._named_errors():
            try:
                arch = family.architecture(self.config, self.use)
            except KeyError as error:
                raise UserError(f"config.json lacks {error}.") from None
        if (activation := arch.activation) not in ACTIVATIONS:
            raise UserError(f"{self.name} uses the activation {activation!r}. Supported: {[*ACTIVATIONS]}.")
        if self.use != "classifier":
            return arch
        head = Head(1) if self._is_scalar_model else arch.head
        has_bias = "head/score/bias" in self.side_tensors
        # If Transformers has no classifier for this model family, the head was exported to `SIDE_FILE`.
        if weight := self.side_tensors.get("head/score/weight"):
            head = Head(weight.shape[0], bias=has_bias)
        elif head and has_bias:
            head = dataclasses.replace(head, bias=True)
        return dataclasses.replace(arch, head=head)

    @property
    def balance_coef(self) -> float:
        """The coefficient that config.json gives the experts' load-balancing loss."""
        coef = self.config.get("router_aux_loss_coef", self.family.balance_coef) or 0
        if not (isinstance(coef, int | float) and 0 <= coef < np.inf):
            raise UserError(f"{self.name}: config.json sets router_aux_loss_coef = {coef!r}. Give 0 or more.")
        return float(coef)

    @property
    def has_class_head(self) -> bool:
        classes = self.file_config.get("architectures") or []
        declared = any(name.endswith("ForSequenceClassification") for name in classes)
        by_peft = self.adapter is not None and self.adapter.config.get("task_type") == "SEQ_CLS"
        return declared or by_peft or self._is_scalar_model or "head/score/weight" in self.side_tensors

    @property
    def stored_quantization(self) -> Config:
        return self.base_config.get("quantization_config") or {}

    @functools.cached_property
    def quantization(self) -> str | None:
        """The format that the checkpoint is quantised in, or that an adapter's base had in training."""
        settings = self.stored_quantization or (self.adapter and self.adapter.base_quantization)
        return prequantized.format_of(settings) if settings else None

    @functools.cached_property
    def merged_format(self) -> str | None:
        """If this is a merged export of a quantised model, the only format that holds it without loss."""
        return next((path.split("/")[1] for path in self.side_tensors if path.startswith("quantized/")), None)

    # The tensors

    @functools.cached_property
    def table(self) -> dict[str, weights.Tensor]:
        return weights.table(self.family, self.use, self.stored_arch)

    def all_tensors(self) -> tuple[dict[str, Lazy], Collection[str]]:
        """Returns every tensor in the base model's files, and the names of those that are quantised there."""
        if tiny.is_tiny(self.base.name):
            arch = self.family.architecture(self.base_config, self.use)
            leaves = flatten_dict(jax.tree.map(Lazy.of, tiny.weights(self.base.name, arch)), sep="/")
            stored = {name: x.join(leaves) for name, x in weights.table(self.family, self.use, arch).items()}
            return multimodal.with_random_tower(stored, self.vision) if self.vision else stored, ()
        if self.stored_quantization:
            transposed = any(x.transposed and not x.stacked for x in self.table.values())
            return prequantized.open_weights(self.base, transposed=transposed)
        return storage.open_weights(self.base), ()

    def stored_leaves(self, unmerged: Collection[str] = ()) -> dict[str, Lazy]:
        """Returns the text model's weights as lazy float32 arrays, by their paths in the parameter tree.

        A PEFT adapter is merged into all tensors but those named in `unmerged`.
        """
        family, table, adapter, stored = self.family, self.table, self.adapter, self.all_tensors()[0]
        stored = multimodal.split(stored)[0] if self.is_wrapped else stored
        stored = weights.scalar_model_tensors(stored, self.file_config) if self._is_scalar_model else stored
        stored = {weights.full_name(name, family): tensor for name, tensor in stored.items()}
        stored = weights.resolve_ties(stored, family, self.stored_arch, self.base_config)
        stored = adapter.apply(stored, family, table, unmerged) if adapter else weights.stack_experts(stored)
        head = under(self.side_tensors, "head") if self.stored_arch.head else {}
        side = under(self.side_tensors, "adapter") | head
        return weights.read(stored, table, family, self.use, side) | side

    # Images

    @functools.cached_property
    def has_tower(self) -> bool:
        """Whether the checkpoint has a vision tower that this library can run."""
        return self.is_wrapped and self.file_config["model_type"] in VISION

    @functools.cached_property
    def vision(self) -> Vision | None:
        """The part that reads images. Only a language model is given them."""
        if not (self.use == "lm" and self.has_tower):
            return None
        return VISION[self.file_config["model_type"]](self.file_config, self._image_settings, self.image_size)

    @property
    def held_tower(self) -> Tower | None:
        """The vision tower, if it is among the model's weights."""
        return self.vision.tower if self.with_tower and self.vision else None

    def _image_settings(self) -> Config:
        nested = (self.json("processor_config.json") or {}).get("image_processor")
        built_in = tiny.IMAGE_SETTINGS if tiny.is_tiny(self.base.name) else None
        if not (settings := nested or self.json("preprocessor_config.json") or built_in):
            raise self.files.lacks("preprocessor_config.json", "Add it with `processor.save_pretrained`.")
        return settings

    def parts(self) -> tuple[dict[str, Lazy], dict[str, Lazy]]:
        """Returns a multimodal checkpoint's text tensors, and its others with any adapter merged in."""
        text, others = multimodal.split(self.all_tensors()[0])
        return text, self.adapter.apply_to_tower(others) if self.adapter else others

    def tower_leaves(self) -> dict[str, Lazy]:
        """Returns the vision tower's weights as lazy float32 arrays, by their paths in the parameter tree."""
        assert self.vision
        with self._named_errors():
            return weights.read(tower_tensors(self.parts()[1]), self.vision.table(), self.family, "lm", ())

    @functools.cached_property
    def tower_fingerprint(self) -> str | None:
        return weights.fingerprint(self.tower_leaves()) if self.vision and self.parts()[1] else None

    def has_other_tower_than(self, other: "Checkpoint") -> bool:
        """True if both checkpoints have vision towers, and their weights differ."""
        ours, theirs = self.tower_fingerprint, other.tower_fingerprint
        return bool(ours and theirs) and ours != theirs

    @contextlib.contextmanager
    def _named_errors(self) -> Iterator[None]:
        try:
            yield
        except UserError as error:
            raise UserError(f"{self.name}: {error}") from None
