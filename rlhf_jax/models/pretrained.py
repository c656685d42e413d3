"""Opens a Hugging Face checkpoint by name or folder. The config and tokenizer are cheap; weights come last."""

import functools
import json
import zlib
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jax

from rlhf_jax import sharding
from rlhf_jax.errors import UserError
from rlhf_jax.models import tiny, weights
from rlhf_jax.models.architecture import Architecture, Params
from rlhf_jax.models.families import FAMILIES
from rlhf_jax.models.family import Config, Family, Use
from rlhf_jax.models.layers import ACTIVATIONS
from rlhf_jax.models.transformer import Transformer


@dataclass
class Pretrained:
    """A hub name, a folder, or `tiny-random:FAMILY` for small random weights with a byte tokenizer."""

    name: str
    use: Use = "lm"

    @functools.cached_property
    def config(self) -> Config:
        """The raw `config.json`, which Transformers' config classes would alter."""
        config = tiny.config(self.name) if tiny.is_tiny(self.name) else self.json("config.json")
        if config is None:
            raise UserError(f"{self.name} has no config.json, so it is not a Transformers checkpoint.")
        return config

    @property
    def family(self) -> Family:
        kind = self.config.get("model_type")
        if kind not in FAMILIES:
            raise UserError(f"{self.name} has model_type {kind!r}. Supported: {', '.join(sorted(FAMILIES))}.")
        if self.use != "trunk" and self.use not in FAMILIES[kind].heads:
            need = "generate text" if self.use == "lm" else f"be a {self.use}"
            able = ", ".join(sorted(name for name, family in FAMILIES.items() if self.use in family.heads))
            raise UserError(f"{self.name} is a {kind} model, which cannot {need} here. These can: {able}.")
        return FAMILIES[kind]

    @functools.cached_property
    def arch(self) -> Architecture:
        family = self.family
        try:
            arch = family.architecture(self.config, self.use)
        except KeyError as error:
            raise UserError(f"{self.name}: config.json lacks {error}.") from None
        except UserError as error:
            raise UserError(f"{self.name}: {error}") from None
        if arch.activation not in ACTIVATIONS:
            raise UserError(
                f"{self.name} uses the activation {arch.activation!r}. Supported: {list(ACTIVATIONS)}."
            )
        return arch

    @functools.cached_property
    def tokenizer(self) -> Any:
        if tiny.is_tiny(self.name):
            return tiny.tokenizer()
        from transformers import AutoTokenizer

        if not any(
            map(self.file, ("tokenizer.json", "vocab.json", "vocab.txt", "spiece.model", "tokenizer.model"))
        ):
            raise UserError(f"{self.name} has no tokenizer files. Add them with `tokenizer.save_pretrained`.")
        try:
            return AutoTokenizer.from_pretrained(str(Path(self.name).expanduser()))
        except (OSError, ValueError) as error:
            raise UserError(f"The tokenizer of {self.name} cannot be loaded: {error}") from None

    @property
    def stop_tokens(self) -> tuple[int, ...]:
        """Every id that the checkpoint calls EOS. Nothing else in `generation_config.json` is used."""
        found = [self.tokenizer.eos_token_id]
        for config in (self.json("generation_config.json") or {}, self.config):
            ids = config.get("eos_token_id")
            found += ids if isinstance(ids, list) else [ids]
        return tuple(dict.fromkeys(i for i in found if i is not None and 0 <= i < self.arch.vocab_size))

    def load(self) -> Params:
        """The weights in float32, each on its shards of the current mesh."""
        init = Transformer(self.arch).init
        key = jax.random.key(zlib.crc32(self.name.encode()))
        if tiny.is_tiny(self.name):
            return sharding.create(init, key)
        index = self.json("model.safetensors.index.json")
        names = sorted(set(index["weight_map"].values())) if index else ["model.safetensors"]
        files = {name: self.file(name) for name in names}
        if missing := [name for name, path in files.items() if path is None]:
            raise UserError(f"{self.name} has no {missing[0]}. Save it again with `save_pretrained`.")
        try:
            table = weights.table(self.family, self.use, jax.eval_shape(init, key))
            return weights.read([path for path in files.values() if path], table, self.family)
        except UserError as error:
            raise UserError(f"{self.name}: {error}") from None

    def json(self, name: str) -> Any:
        """One of the checkpoint's JSON files, or None if it has no such file."""
        path = self.file(name)
        try:
            return json.loads(path.read_bytes()) if path else None
        except ValueError as error:
            raise UserError(f"{path} is not valid JSON: {error}") from None

    def file(self, name: str) -> Path | None:
        """The local path of one of the checkpoint's files, downloaded if need be; None if there is none."""
        if tiny.is_tiny(self.name):
            return None
        folder = Path(self.name).expanduser()
        if folder.is_dir():
            return folder / name if (folder / name).is_file() else None
        from huggingface_hub import errors, hf_hub_download

        try:
            return Path(hf_hub_download(self.name, name))
        except errors.EntryNotFoundError as error:
            if name != "config.json":
                return None
            reason: Exception = error
        except (errors.HfHubHTTPError, errors.HFValidationError) as error:
            reason = error
        raise UserError(
            f"{self.name!r} is neither a folder nor a model that the Hugging Face hub serves "
            f"({str(reason).splitlines()[0]}). Check the name, the network and, for a gated model, HF_TOKEN."
        )
