"""`FlaxSource` lets a user's module stand in for a checkpoint."""

import copy
import functools
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import jax
from flax.traverse_util import flatten_dict

from rlhf_jax.flax_module.module import FlaxModule
from rlhf_jax.hf import export, storage
from rlhf_jax.hf.export import Provenance
from rlhf_jax.hf.family import Config
from rlhf_jax.hf.pretrained import Pretrained
from rlhf_jax.hf.storage import Lazy
from rlhf_jax.models.architecture import Params
from rlhf_jax.models.protocol import Model
from rlhf_jax.parallel import sharding


@dataclass(kw_only=True)
class FlaxSource(Pretrained):
    """Makes a user's Flax module look like a Hugging Face checkpoint to the rest of the library."""

    module: FlaxModule

    def __post_init__(self) -> None:
        tokenizer = copy.deepcopy(self.module.tokenizer)  # copied, since a run may set its chat template
        tokenizer.chat_template = self.chat_template or tokenizer.chat_template
        self._tokenizer_and_new_ids = tokenizer, range(0)
        self.arch, self.side_tensors, self.adapter = self.module.arch, {}, None
        self.has_tower = False
        self.config: Config = {"flax_module": self.name, "vocab_size": self.arch.vocab_size}

    def json(self, name: str) -> None:
        return None

    def shapes(self) -> Params:
        return jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), self.module.params)

    def frozen_shapes(self, model: Model, quantize: str | None = None) -> Params:
        return self.shapes()

    def load(self, like: Params | None = None) -> Params:
        return sharding.place(self.module.params)

    def fingerprint(self, params: Params, more: object = None) -> str:
        """Hashes the module and its stop tokens. The argument `more` is ignored."""
        return self.module.fingerprint(params, self.stop_tokens)

    def export(self, params: Params, folder: Path, provenance: Provenance | None) -> list[str]:
        """Writes the module's weights, the tokenizer and any value head. Returns notices for the user."""

        def lazy(arrays: Mapping[str, jax.Array]) -> dict[str, Lazy]:
            return {name: Lazy(x.shape, functools.partial(storage.to_host, x)) for name, x in arrays.items()}

        with storage.replacing(folder) as writer:
            writer.json("config.json", self.config)
            writer.json("generation_config.json", export.generation_config(self, provenance))
            writer.tensors("model.safetensors", lazy(self.module.arrays(params)))
            if "head" in params:
                writer.tensors(storage.SIDE_FILE, lazy(flatten_dict({"value_head": params["head"]}, sep="/")))
            if writer.active:
                export.save_tokenizer(self.tokenizer, writer.folder)
        return [f"model.safetensors holds the parameters of {self.name} by their dotted paths."]
