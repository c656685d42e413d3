"""Writes a folder that Transformers loads."""

import functools
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jax.numpy as jnp
import numpy as np
from flax.traverse_util import flatten_dict
from jax.typing import DTypeLike

from rlhf_jax.errors import UserError
from rlhf_jax.hf import model_card, portable, rounding, side_file, storage, vocabulary, weights
from rlhf_jax.hf.family import Config, Use, labels
from rlhf_jax.hf.model_card import Provenance
from rlhf_jax.hf.pretrained import RUN_STOPS, Pretrained
from rlhf_jax.hf.storage import Lazy
from rlhf_jax.models.architecture import Architecture, Params
from rlhf_jax.models.initialise import shapes_of

_CLASSES = {"classifier": "ForSequenceClassification", "qa": "ForQuestionAnswering", "trunk": "Model"}
_STALE = ("auto_map", "transformers_version", "num_labels", "_num_labels")


def export(
    pretrained: Pretrained,
    params: Params,
    folder: str | Path,
    *,
    arch: Architecture | None = None,
    lora_scale: float | None = None,
    config: Config | None = None,
    files: Mapping[str, Any] | None = None,
    dtype: DTypeLike = jnp.float32,
    shard_bytes: int = 5 * 10**9,
    provenance: Provenance | None = None,
) -> list[str]:
    """Writes the whole tree `params` in the format of `pretrained`, and returns notices for the user.

    `arch` is needed if the heads differ from `pretrained`'s, as for a critic. A "head" on a language model is
    its value head. LoRA factors are merged at `lora_scale`. `config` updates `config.json`, and `files` maps
    the names of extra JSON files to their content. A `provenance` adds a model card and the run's generation
    settings. With several processes, all of them must call this.
    """
    arch, family = arch or pretrained.arch, pretrained.family
    use = export_use(pretrained, arch)
    config = {**_config(pretrained, arch, use, np.dtype(dtype).name), **(config or {})}
    leaves = _leaves(params, arch, lora_scale)
    table = weights.table(family, use, family.architecture(config, use))
    mapped = {path for tensor in table.values() for path in tensor.leaves}
    side = {path: leaf for path, leaf in leaves.items() if path not in mapped}
    prefix = family.prefix if use == "trunk" else ""
    tensors = {name.removeprefix(prefix): tensor.join(leaves) for name, tensor in table.items()}
    with storage.replacing(folder) as writer:
        for name, content in {"config.json": config, **(files or {})}.items():
            writer.json(name, content)
        if use == "lm":
            writer.json("generation_config.json", generation_config(pretrained, provenance))
        if writer.active:
            portable.save_tokenizer(pretrained.tokenizer, writer.folder)
        writer.weights(weights.unstack_experts(tensors), dtype, shard_bytes)
        notices = side_file.write(writer, side)
        if pretrained.is_wrapped:
            notices.append("This is the text model alone, without its base's weights for images.")
        if arch.type_markers:
            key = vocabulary.MARKERS
            notices.append(f"Transformers needs the token_type_ids that `{key}` in config.json implies.")
        return model_card.write(writer, pretrained, provenance, use, notices)


def export_use(pretrained: Pretrained, arch: Architecture) -> Use:
    """Chooses the kind of Transformers class that can represent the largest part of this model."""
    if arch.lm_head or not arch.head:
        return "lm" if arch.lm_head else "trunk"
    use: Use = "qa" if pretrained.use == "qa" else "classifier"
    hf_head = pretrained.family.architecture(pretrained.config, use).head
    if hf_head and hf_head.activation == arch.head.activation and hf_head.bias <= arch.head.bias:
        return use
    if arch.head.activation:
        raise UserError(f"{pretrained.name} cannot be exported with {arch.head}. Remove its activation.")
    return "trunk"


def _leaves(params: Params, arch: Architecture, lora_scale: float | None) -> dict[str, Lazy]:
    """Checks `params` against `arch` and returns the leaves to write, which are merged and fetched lazily."""
    flat = flatten_dict(params, sep="/")
    if lora_scale is None and any(path.endswith("lora_a") for path in flat):
        raise UserError("These weights hold LoRA factors. Pass lora_scale, the model's alpha / rank.")
    if "head" in params and not (arch.head or arch.lm_head):
        raise UserError("These weights hold a head that `arch` lacks. Pass the `arch` that has it.")
    expected = flatten_dict(shapes_of(arch), sep="/")
    if wrong := [path for path, x in expected.items() if path not in flat or flat[path].shape != x.shape]:
        raise UserError(
            f"{weights.some(wrong)}: missing from the weights, or of another shape than `arch` implies. "
            "Pass the whole tree, overlay(base, trained), and its `arch`."
        )

    read = functools.partial(rounding.merged_leaf, flat, lora_scale=lora_scale)
    kept = [path for path in flat if path in expected or {"head", "adapter", "reader"} & set(path.split("/"))]
    leaves = {path: Lazy(flat[path].shape, functools.partial(read, path)) for path in kept}
    return side_file.as_value_head(leaves) if arch.lm_head else leaves


def _config(pretrained: Pretrained, arch: Architecture, use: Use, dtype: str) -> Config:
    family, source = pretrained.family, pretrained.config
    config = {key: value for key, value in portable.without_private(source).items() if key not in _STALE}
    config |= family.spellings(source)
    config |= {"vocab_size": arch.vocab_size, "dtype": dtype, "torch_dtype": dtype}
    title = family.title.removesuffix("Text") if use == "lm" else family.title
    config["architectures"] = [title + _CLASSES.get(use, family.lm_class)]
    if arch.encoder:
        config["decoder_start_token_id"] = arch.start_token
    if arch.type_markers:
        config[vocabulary.MARKERS] = list(pretrained.markers)
    if arch.head and use in ("classifier", "qa"):
        config |= labels(source, arch.head.outputs)
    return config


def generation_config(pretrained: Pretrained, provenance: Provenance | None) -> Config:
    """Returns the base's special token ids with the run's generation settings, or else with the base's."""
    keys = ("bos_token_id", "pad_token_id")
    config = {key: pretrained.config[key] for key in keys if pretrained.config.get(key) is not None}
    config |= portable.without_private(pretrained.json("generation_config.json") or {})
    config.pop("_from_model_config", None)  # otherwise Transformers rebuilds the settings from config.json
    config.pop("forced_bos_token_id", None)  # this library forces no BOS token in training or sampling
    learned = list(pretrained.learned_stop_tokens)
    if provenance and provenance.generation:
        config = {key: config[key] for key in keys if key in config} | dict(provenance.generation)
        learned = [i for i in config.get("eos_token_id", ()) if i not in pretrained.stop_tokens]
    config.pop("max_new_tokens", None)  # vLLM would take it as a limit on every request
    if learned:
        config[RUN_STOPS] = learned
    if stops := [*pretrained.stop_tokens, *learned]:
        config["eos_token_id"] = stops if len(stops) > 1 else stops[0]
    if pretrained.arch.encoder:
        config["decoder_start_token_id"] = pretrained.arch.start_token
    return config
