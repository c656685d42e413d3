"""Reads a PEFT LoRA adapter and merges it into the base model's tensors, under Hugging Face's names."""

import contextlib
import functools
import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from rlhf_jax.errors import UserError
from rlhf_jax.hf import storage, tiny, weights
from rlhf_jax.hf.family import Config, Family, labels
from rlhf_jax.hf.storage import Files, Lazy

CONFIG, WEIGHTS, PREFIX = "adapter_config.json", "adapter_model.safetensors", "base_model.model."
# An exported adapter refers to a local base model by this prefix plus the model's hash, to keep its path
# private.
LOCAL_BASE = "local:"

# The PEFT options that are implemented here, or that affect only which tensors are saved. Any other option
# must be unset, so that a new variant of LoRA is rejected instead of being merged as plain LoRA.
_UNDERSTOOD = {
    *("peft_type", "base_model_name_or_path", "revision", "r", "lora_alpha", "use_rslora", "rank_pattern"),
    *("alpha_pattern", "fan_in_fan_out", "modules_to_save", "bias", "init_lora_weights", "target_modules"),
    *("exclude_modules", "layers_to_transform", "layers_pattern", "task_type", "auto_mapping"),
    *("peft_version", "inference_mode", "lora_dropout", "megatron_core", "qalora_group_size"),
    *("eva_config", "runtime_config"),
}
# The supported values of `init_lora_weights`. Other initialisations also modify the base model's weights.
_PLAIN_INITS = (True, False, "gaussian", "eva", "orthogonal")


class Adapter:
    """A saved PEFT adapter. Anything but plain LoRA is refused."""

    def __init__(self, files: Files) -> None:
        self.files, self.config = files, files.json(CONFIG)
        refused = {key: value for key, value in self.config.items() if value and key not in _UNDERSTOOD}
        if self.config.get("peft_type") != "LORA":
            refused = {"peft_type": self.config.get("peft_type")}
        elif self.config.get("init_lora_weights", True) not in _PLAIN_INITS:
            refused["init_lora_weights"] = self.config["init_lora_weights"]
        if refused:
            options = ", ".join(f"{key} = {value!r}" for key, value in refused.items())
            raise UserError(
                f"{files}: {CONFIG} sets {options}, but only plain LoRA is supported. Merge the adapter with "
                "PEFT's `merge_and_unload` and name the saved model."
            )

    @functools.cached_property
    def base(self) -> Files:
        """The base model's files. As in Transformers, they come from the adapter's folder if it has them."""
        if self.files.path("config.json") and storage.has_weights(self.files):
            return self.files
        if not (name := self.config.get("base_model_name_or_path")):
            raise UserError(f"{self.files}: {CONFIG} names no base. Set base_model_name_or_path there.")
        try:
            return self._checked_base(self._base_of_run(name) if name.startswith(LOCAL_BASE) else name)
        except UserError as error:
            raise UserError(
                f"The base of the adapter {self.files} cannot be used. {error} To keep the adapter, set "
                f"base_model_name_or_path in its {CONFIG} to the folder or hub name of the unquantised model "
                "that it was trained on, and check `revision` there."
            ) from None

    def _checked_base(self, name: str) -> Files:
        # Ignore `revision` for a local folder, as PEFT does, and ignore Unsloth's dummy value "unsloth".
        revision = self.config.get("revision")
        base = Files(name, None if revision == "unsloth" or Path(name).expanduser().is_dir() else revision)
        if base.path(CONFIG):
            raise UserError(f"{base} is an adapter too. Merge that one first.")
        if not (tiny.is_tiny(name) or base.path("config.json")):
            raise base.lacks("config.json", "It must be a Transformers checkpoint.")
        if (base.json("config.json") or {}).get("quantization_config"):
            raise UserError(f"{base} is quantised.")
        return base

    def _base_of_run(self, name: str) -> str:
        """Returns the path of a local base model that the adapter names only by its hash, in `name`.

        The path is read from the `config.json` of the training run whose folder contains the adapter.
        """
        for workdir in self.files.folder.resolve().parents if self.files.folder else ():
            # Skip a folder whose config.json is missing or was not written by a training run.
            with contextlib.suppress(OSError, ValueError, LookupError, TypeError):
                run = json.loads((workdir / "config.json").read_bytes())
                if LOCAL_BASE + run["fingerprints"]["model.name"] == name:
                    model = Path(run["config"]["model"]["name"]).expanduser()
                    as_recorded = Path(run.get("directory", "")) / model
                    return str(as_recorded if as_recorded.is_dir() else model.absolute())
        raise UserError("It is a local model, whose path is recorded only in the workdir of the run.")

    @functools.cached_property
    def tensors(self) -> dict[str, Lazy]:
        stored = storage.open_weights(self.files, WEIGHTS, "adapter_model.bin")
        renamed = {name.removeprefix(PREFIX).replace(".base_layer.", "."): x for name, x in stored.items()}
        return weights.text_tensors(renamed)

    def amend(self, config: Config, family: Family) -> Config:
        """Updates the base model's config with the adapter's labels, vocabulary size and embedding tying."""
        tensors = {weights.full_name(name, family): x for name, x in self.tensors.items()}
        changes: dict[str, Any] = {}
        for module, row in family.heads.get("classifier", {}).items():
            if row == "head/score" and (score := tensors.get(f"{module}.weight")):
                changes |= labels(config, score.shape[0])
        tokens, output = weights.token_names(family)
        if tokens in tensors:
            changes["vocab_size"] = tensors[tokens].shape[0]
        tables = tuple(name.removesuffix("weight") for name in (tokens, *output, *family.token_copies))
        touched = [name for name in tensors if name.startswith(tables)]
        if touched and family.token_copies:
            raise UserError(
                f"{self.files} changes {touched[0]}, but this family shares one token table. Leave the "
                "embeddings and lm_head out of target_modules and modules_to_save."
            )
        if touched and output:
            changes["tie_word_embeddings"] = False
        return {**config, **changes}

    def apply(
        self, base: Mapping[str, Lazy], family: Family, table: Mapping[str, weights.Tensor]
    ) -> dict[str, Lazy]:
        """Returns the `base` tensors with the adapter merged in.

        LoRA updates are added to their matrices. A tensor that the adapter saved in full replaces the
        original.
        """
        merged, pairs = dict(base), {}
        for name, tensor in self.tensors.items():
            if match := re.fullmatch(r"(.+)\.lora_(embedding_)?[AB](\.weight)?", name):
                pairs[match[1]] = [f"{match[1]}.lora_{match[2] or ''}{side}{match[3] or ''}" for side in "AB"]
            else:
                merged[weights.full_name(name, family)] = tensor
        for module, names in pairs.items():
            target = weights.full_name(f"{module}.weight", family)
            if target not in merged:
                raise UserError(f"the adapter changes {module}, which its base {self.base} lacks.")
            # The layer's type decides whether a weight is stored transposed. The adapter's
            # `fan_in_fan_out` setting is not used, because PEFT also overrides it by the layer's type.
            transposed = "embedding_A" in names[0] or (target in table and table[target].transposed)
            merged[target] = self._add(merged[target], module, names, transposed)
        return merged

    def _add(self, weight: Lazy, module: str, names: list[str], transposed: bool) -> Lazy:
        rank = self._setting(module, "r", "rank_pattern")
        alpha = self._setting(module, "lora_alpha", "alpha_pattern")
        outputs, inputs = weight.shape[::-1] if transposed else weight.shape
        for name, shape in zip(names, [(rank, inputs), (outputs, rank)], strict=True):
            if name not in self.tensors or self.tensors[name].shape != shape:
                raise UserError(
                    f"the adapter has no {name} of shape {shape}, which {CONFIG} and the base "
                    f"{self.base} imply. Check base_model_name_or_path."
                )
        scale = alpha / (rank**0.5 if self.config.get("use_rslora") else rank)

        def read() -> np.ndarray:
            a, b = (self.tensors[name].read().astype(np.float64) for name in names)
            change = scale * b @ a
            return (weight.read() + (change.T if transposed else change)).astype(np.float32)

        return Lazy(weight.shape, read)

    def _setting(self, module: str, default: str, patterns: str) -> float:
        """Returns a module's LoRA rank or alpha.

        `patterns` is the config key of the per-module overrides, and `default` is the key of the general
        value.
        """
        for pattern, value in (self.config.get(patterns) or {}).items():
            if re.fullmatch(rf"(.*\.)?({pattern})", module):
                return value
        return self.config.get(default, 8)
