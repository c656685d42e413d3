"""Reads a PEFT LoRA adapter, and merges it into its base model's tensors unless those are quantised."""

import contextlib
import functools
import json
import math
import re
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from rlhf_jax.errors import UserError
from rlhf_jax.hf import multimodal, prequantized, storage, tiny, weights
from rlhf_jax.hf.family import Config, Family, labels
from rlhf_jax.hf.storage import Files, Lazy
from rlhf_jax.hf.vision import short_name

CONFIG, WEIGHTS, PREFIX = "adapter_config.json", "adapter_model.safetensors", "base_model.model."
# To keep its path private, an exported adapter names a local base model by this prefix and the model's hash.
LOCAL_BASE = "local:"
# If the base model was quantised as it loaded, this file of an exported adapter has the `BitsAndBytesConfig`.
BASE_QUANTIZATION = "base_quantization.json"

# The PEFT options that are implemented here, or that affect only which tensors are saved. Any other option
# must be unset, so that a new variant of LoRA is rejected instead of being merged as plain LoRA.
_UNDERSTOOD = {
    *("peft_type", "base_model_name_or_path", "revision", "r", "lora_alpha", "use_rslora", "rank_pattern"),
    *("alpha_pattern", "fan_in_fan_out", "modules_to_save", "bias", "init_lora_weights", "target_modules"),
    *("exclude_modules", "layers_to_transform", "layers_pattern", "task_type", "auto_mapping"),
    *("peft_version", "inference_mode", "lora_dropout", "megatron_core", "qalora_group_size"),
    *("eva_config", "runtime_config", "unsloth_training_method", "unsloth_load_in_4bit", "target_parameters"),
}
# The supported values of `init_lora_weights`. Other initialisations also modify the base model's weights.
_PLAIN_INITS = (True, False, "gaussian", "eva", "orthogonal")
_FACTOR = re.compile(r"(.+)\.lora_(embedding_)?[AB](\.weight)?$")
# The supported entries of `target_parameters`: the experts' fused matrices, and the router's.
_PARAMETER = re.compile(r"(.*\.)?(gate_up_proj|down_proj|(gate|router)\.weight)")


class Adapter:
    """A saved PEFT adapter. Anything but plain LoRA is refused."""

    def __init__(self, files: Files) -> None:
        self.files, self.config = files, files.json(CONFIG)
        refused = {key: value for key, value in self.config.items() if value and key not in _UNDERSTOOD}
        self.parameters: list[str] = self.config.get("target_parameters") or []
        if not all(map(_PARAMETER.fullmatch, self.parameters)):
            refused["target_parameters"] = self.parameters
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
        revision = self.config.get("revision")
        try:
            name = self._base_of_run(name) if name.startswith(LOCAL_BASE) else name
            # Ignore `revision` for a local folder, as PEFT does, and ignore Unsloth's dummy value "unsloth".
            is_ignored = revision == "unsloth" or Path(name).expanduser().is_dir()
            base = Files(name, None if is_ignored else revision)
            if base.path(CONFIG):
                raise UserError(f"{base} is an adapter too. Merge that one first.")
            if not (tiny.is_tiny(name) or base.path("config.json")):
                raise base.lacks("config.json", "It must be a Transformers checkpoint.")
            return base
        except UserError as error:
            raise UserError(
                f"The base of the adapter {self.files} cannot be used. {error} To keep the adapter, set "
                f"base_model_name_or_path in its {CONFIG} to the folder or hub name of the model "
                "that it was trained on, and check `revision` there."
            ) from None

    @property
    def base_quantization(self) -> Config | None:
        """The `BitsAndBytesConfig` with which the base model was loaded for training, if that is recorded."""
        if self.config.get("unsloth_load_in_4bit"):
            return prequantized.settings_of("nf4")
        return self.files.json(BASE_QUANTIZATION)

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
        """The tensors for the text model."""
        return multimodal.split(self._all_tensors)[0]

    @functools.cached_property
    def _all_tensors(self) -> dict[str, Lazy]:
        stored = storage.open_weights(self.files, WEIGHTS, "adapter_model.bin")
        return {self._renamed(name.removeprefix(PREFIX)): x for name, x in stored.items()}

    def _renamed(self, name: str) -> str:
        """Removes PEFT's wrappers from a tensor's name, and names the parameter that experts' factors adapt.

        PEFT wraps the experts' module once for each adapted parameter, with `gate_up_proj` innermost.
        """
        if not (match := re.fullmatch(r"(.+\.experts)(\.base_layer)?(\.lora_[AB]\.weight)", name)):
            return name.replace(".base_layer.", ".")
        is_down = not match[2] and any(f".{match[1]}.down_proj".endswith(f".{x}") for x in self.parameters)
        return f"{match[1]}.{'down_proj' if is_down else 'gate_up_proj'}{match[3]}"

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
        self,
        base: Mapping[str, Lazy],
        family: Family,
        table: Mapping[str, weights.Tensor],
        unmerged: Collection[str] = (),
    ) -> dict[str, Lazy]:
        """Returns the `base` tensors with the adapter merged in, and with the experts stacked.

        LoRA updates are added to their matrices, except for those named in `unmerged`. A tensor that the
        adapter saved in full replaces the original.
        """
        whole = self.whole_tensors(family)
        merged = {**(weights.stack_experts(base) if any(map(_is_stack, whole)) else base), **whole}
        # Older adapters change single experts, which must be done before those are stacked.
        for target, module in sorted(self.lora_modules(family).items(), key=lambda x: _is_stack(x[1])):
            if _is_stack(module) and target not in merged:
                merged = weights.stack_experts(merged)
            if target not in merged:
                raise UserError(f"the adapter changes {module}, which its base {self.base} lacks.")
            # The layer's type decides whether a weight is stored transposed. The adapter's
            # `fan_in_fan_out` setting is not used, because PEFT also overrides it by the layer's type.
            is_embedding = f"{module}.lora_embedding_A" in self.tensors
            transposed = is_embedding or (target in table and table[target].transposed)
            if target not in unmerged:
                merged[target] = self._add(merged[target], module, transposed)
        return weights.stack_experts(merged)

    def apply_to_tower(self, base: Mapping[str, Lazy]) -> dict[str, Lazy]:
        """Merges the adapter into the tensors of a multimodal model that are not its text model's."""
        merged, stored_names = dict(base), {short_name(name): name for name in base}
        for name, tensor in multimodal.split(self._all_tensors)[1].items():
            module = match[1] if (match := _FACTOR.match(name)) else None
            if not (target := stored_names.get(short_name(f"{module}.weight" if module else name))):
                raise UserError(f"the adapter changes {name}, which its base {self.base} lacks.")
            merged[target] = self._add(base[target], module, transposed=False) if module else tensor
        return merged

    def whole_tensors(self, family: Family) -> dict[str, Lazy]:
        """Returns the tensors that the adapter saved in full, by their standard names."""
        return {
            weights.full_name(name, family): x for name, x in self.tensors.items() if not _FACTOR.match(name)
        }

    def lora_modules(self, family: Family) -> dict[str, str]:
        """Maps the standard name of each matrix with LoRA factors to the adapter's name for its module."""
        modules = (match[1] for name in self.tensors if (match := _FACTOR.match(name)))
        return {weights.full_name(x if _is_stack(x) else f"{x}.weight", family): x for x in modules}

    def factors(self, module: str, shape: tuple[int, ...]) -> tuple[Lazy, Lazy, float]:
        """Returns A, B and the scale of the update, scale x B A, to a matrix of `shape` [..., out, in]."""
        rank = int(self._setting(module, "r", "rank_pattern"))
        alpha = self._setting(module, "lora_alpha", "alpha_pattern")
        form = "lora_embedding_{}" if f"{module}.lora_embedding_A" in self.tensors else "lora_{}.weight"
        *experts, outputs, inputs = shape
        width = rank * math.prod(experts)
        shapes = {
            f"{module}.{form.format('A')}": (width, inputs),
            f"{module}.{form.format('B')}": (outputs, width),
        }
        for name, expected in shapes.items():
            if name not in self._all_tensors or self._all_tensors[name].shape != expected:
                raise UserError(
                    f"the adapter has no {name} of shape {expected}, which {CONFIG} and the base "
                    f"{self.base} imply. Check base_model_name_or_path."
                )
        a, b = (self._all_tensors[name] for name in shapes)
        scale = alpha / (rank**0.5 if self.config.get("use_rslora") else rank)
        if not experts:
            return a, b, scale
        # A's rows are ordered by expert and then by rank, but B's columns by rank and then by expert.
        stacked_a = Lazy((*experts, rank, inputs), lambda: a.read().reshape(-1, rank, inputs))
        stacked_b = Lazy(
            (*experts, outputs, rank), lambda: b.read().reshape(outputs, rank, -1).transpose(2, 0, 1)
        )
        return stacked_a, stacked_b, scale

    def _add(self, weight: Lazy, module: str, transposed: bool) -> Lazy:
        a, b, scale = self.factors(module, (weight.transposed() if transposed else weight).shape)

        def read() -> np.ndarray:
            change = scale * b.read().astype(np.float64) @ a.read().astype(np.float64)
            return (weight.read() + (change.swapaxes(-1, -2) if transposed else change)).astype(np.float32)

        return Lazy(weight.shape, read)

    def _setting(self, module: str, default: str, patterns: str) -> float:
        """Returns a module's rank or alpha: its entry under the key `patterns`, or else the key `default`."""
        if any(f".{module}.weight".endswith(f".{x}") for x in self.parameters):
            module += ".weight"  # PEFT knows an adapted router by its parameter's name
        for pattern, value in (self.config.get(patterns) or {}).items():
            if re.fullmatch(rf"(.*\.)?({pattern})", module):
                return value
        return self.config.get(default, 8)


def _is_stack(module: str) -> bool:
    """Whether the adapter's `module` is a tensor that holds a matrix of every expert."""
    return module.endswith(tuple(f".experts.{name}" for name in weights.FUSED_EXPERTS))
