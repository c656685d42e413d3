"""Writes a model folder that Transformers 4.57 and 5 load, with a model card that describes the run."""

import functools
import json
import re
import shutil
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

import jax.numpy as jnp
import numpy as np
from flax.traverse_util import flatten_dict
from jax.typing import DTypeLike

from rlhf_jax import credentials
from rlhf_jax.errors import UserError
from rlhf_jax.hf import multimodal, storage, tiny, vocabulary, weights
from rlhf_jax.hf.family import Config, Use, labels
from rlhf_jax.hf.pretrained import Pretrained
from rlhf_jax.hf.quantized import merged_updates
from rlhf_jax.hf.storage import CARD, SIDE_FILE, TAG, Lazy, Writer, exported_card, under
from rlhf_jax.hf.vision import Vision, short_name
from rlhf_jax.models.architecture import Architecture, Params
from rlhf_jax.models.transformer import shapes_of

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

_CLASSES = {"classifier": "ForSequenceClassification", "qa": "ForQuestionAnswering", "trunk": "Model"}
_STALE = ("auto_map", "transformers_version", "num_labels", "_num_labels", "quantization_config")
_PRIVATE_KEY = re.compile(r"(^|_)(file|path|dir|secret)$|^(hub_)?token$")
_ABSOLUTE_PATH = re.compile(r"(~|/[\w.-]+|[A-Za-z]:)[/\\]\w")


# A table of results: column heading -> metric name -> formatted value.
Results = Mapping[str, Mapping[str, str]]


@dataclass(frozen=True)
class Provenance:
    """The details of a training run that are recorded in its export."""

    method: str
    step: int
    version: str | None  # the version of rlhf_jax
    config: Mapping[str, object]  # settings by dotted name, with private values removed
    results: Results  # the evaluation results of the float32 weights
    # The model card's term for an exported model that is not a language model, such as "critic".
    other_model: str = "critic"
    # The sampling settings for `generation_config.json`. None keeps the base model's settings.
    generation: Config | None = None
    # Warnings for the user about how Transformers will sample differently from the training run.
    notices: Sequence[str] = ()
    base_fingerprint: str = ""  # a hash of the model that the run started from
    rounded_to: str | None = None  # the dtype of the exported weights; None for float32
    # The evaluation results after the weights were rounded to `rounded_to`; None if not evaluated.
    rounded_results: Results | None = None


def export(
    pretrained: Pretrained,
    params: Params,
    folder: str | Path,
    *,
    arch: Architecture | None = None,
    lora_scale: float | None = None,
    config: Config | None = None,
    files: Mapping[str, Config] | None = None,
    dtype: DTypeLike = jnp.float32,
    shard_bytes: int = 5 * 10**9,
    provenance: Provenance | None = None,
) -> list[str]:
    """Writes all of a model's weights as a Hugging Face checkpoint, and returns notices for the user.

    The checkpoint has the format of `pretrained`. Pass `arch` if the model's heads differ from those of
    `pretrained`, as a critic's do. For a language model, `params["head"]` is the value head. LoRA updates are
    multiplied by `lora_scale` and merged. `config` overrides entries of `config.json`, and `files` maps the
    names of extra JSON files to their content. A `provenance` adds a model card and the run's generation
    settings. With several processes, all of them must call this.
    """
    arch, family = arch or pretrained.arch, pretrained.family
    use = export_use(pretrained, arch)
    config = {**_config(pretrained, arch, use, np.dtype(dtype).name), **(config or {})}
    leaves = _leaves(params, arch, lora_scale)
    table = weights.table(family, use, family.architecture(config, use))
    mapped = {path for tensor in table.values() for path in tensor.leaves}
    side = {path: leaf for path, leaf in leaves.items() if path not in mapped}
    side |= merged_updates(params, lora_scale or 0.0)
    prefix = family.prefix if use == "trunk" else ""
    tensors = {name.removeprefix(prefix): tensor.join(leaves) for name, tensor in table.items()}
    tensors = weights.unstack_experts(tensors) if family.separate_experts else tensors
    if pretrained.is_wrapped and use == "lm":
        text, others = pretrained.parts()
        tensors = multimodal.with_stored_names(tensors, text) | others
        if pretrained.vision and "vision" in params:
            tensors |= _tower_tensors(pretrained.vision, others, params, lora_scale)
        config = multimodal.whole_config(_exportable(pretrained.file_config), config)
        files = {**processor_files(pretrained), **(files or {})}
    with storage.replacing(folder) as writer:
        for name, content in {"config.json": config, **(files or {})}.items():
            writer.json(name, content)
        if use == "lm":
            writer.json("generation_config.json", generation_config(pretrained, provenance))
        if writer.active:
            save_tokenizer(pretrained.tokenizer, writer.folder)
        writer.weights(tensors, dtype, shard_bytes)
        notices = write_side_file(writer, side, arch)
        if pretrained.is_wrapped and use != "lm":
            notices.append("This is the text model alone, without its base's weights for images.")
        elif pretrained.is_wrapped and not processor_files(pretrained):
            notices.append("It has no image processor, as none was found with its base.")
        if arch.type_markers:
            key = vocabulary.MARKERS
            notices.append(f"Transformers needs the token_type_ids that `{key}` in config.json implies.")
        return write_card(writer, pretrained, provenance, use, notices)


def processor_files(pretrained: Pretrained) -> dict[str, Config]:
    """Returns the JSON files of a multimodal checkpoint's processor, with any change to the images' size."""
    files = {name: x for name in multimodal.PROCESSOR_FILES if (x := pretrained.json(name))}
    if (vision := pretrained.vision) and (pretrained.image_size or tiny.is_tiny(pretrained.name)):
        files["preprocessor_config.json"] = vision.settings
        if "image_processor" in files.get("processor_config.json", ()):
            files["processor_config.json"]["image_processor"] = vision.settings
    return {name: without_private(content) for name, content in files.items()}


def export_use(pretrained: Pretrained, arch: Architecture) -> Use:
    """Chooses which kind of Transformers model to export: "lm", "classifier", "qa" or "trunk".

    "trunk" means no head. It is chosen if `arch` has no head, or has one that Transformers cannot load.
    """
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
    """Checks `params` against `arch`, and returns a lazy array for each parameter path.

    Reading an array adds its LoRA update, if it has one.
    """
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

    read = functools.partial(merged_leaf, flat, lora_scale=lora_scale)
    kept = [path for path in flat if path in expected or {"head", "adapter", "reader"} & set(path.split("/"))]
    return {path: Lazy(flat[path].shape, functools.partial(read, path)) for path in kept}


def _tower_tensors(
    vision: Vision, stored: Iterable[str], params: Params, lora_scale: float | None
) -> dict[str, Lazy]:
    """Returns the vision tower in `params` as tensors, with the names that they have among `stored`."""
    flat, table = flatten_dict(params, sep="/"), vision.table()
    read = functools.partial(merged_leaf, flat, lora_scale=lora_scale)
    leaves = {path: Lazy(leaf.shape, functools.partial(read, path)) for path, leaf in flat.items()}
    return {name: table[short_name(name)].join(leaves) for name in stored if short_name(name) in table}


def write_side_file(writer: Writer, leaves: Mapping[str, Lazy], arch: Architecture) -> list[str]:
    """Saves any weights that Transformers cannot load in an extra file, and returns warnings about them."""
    if arch.lm_head:  # a head on a language model is its value head
        leaves = {re.sub("^head/", "value_head/", path): leaf for path, leaf in leaves.items()}
    if leaves:
        writer.tensors(SIDE_FILE, leaves)
    contents = {
        "adapter": "the bottleneck adapters, so it computes the model without them",
        "value_head": "the value head",
        "reader": "the reader's own heads",
        "head": "the head's bias, so its scores differ from ours by that constant",
    }
    if storage.has_algorithm_heads(leaves):
        contents["value_head"] = "the algorithm's heads, so it samples without guidance"
    if "head/score/weight" in leaves:
        contents["head"] = "the head, so it loads only the trunk"
    held = [text for kind, text in contents.items() if under(leaves, kind)]
    return [f"Transformers ignores {SIDE_FILE}, which holds {text}." for text in held]


def _exportable(config: Config) -> dict[str, object]:
    return {key: value for key, value in without_private(config).items() if key not in _STALE}


def _config(pretrained: Pretrained, arch: Architecture, use: Use, dtype: str) -> Config:
    family, source = pretrained.family, pretrained.config
    config = _exportable(source) | dict(family.spellings({**source, "vocab_size": arch.vocab_size}))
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
    """Returns `generation_config.json`, with the run's sampling settings or else the base model's."""
    keys = ("bos_token_id", "pad_token_id")
    config = {key: pretrained.config[key] for key in keys if pretrained.config.get(key) is not None}
    config |= without_private(pretrained.generation_config)
    # With `_from_model_config` set, Transformers would rebuild the generation settings from config.json.
    config.pop("_from_model_config", None)
    config.pop("forced_bos_token_id", None)  # this library forces no BOS token in training or sampling
    learned = list(pretrained.learned_stop_tokens)
    if provenance and provenance.generation:
        config = {key: config[key] for key in keys if key in config} | dict(provenance.generation)
        learned = [i for i in config.get("eos_token_id", ()) if i not in pretrained.stop_tokens]
    # Leave out `max_new_tokens`, because vLLM would apply it as a hard limit to every request.
    config.pop("max_new_tokens", None)
    if learned:
        config[vocabulary.RUN_STOPS] = learned
    if stops := [*pretrained.stop_tokens, *learned]:
        config["eos_token_id"] = stops if len(stops) > 1 else stops[0]
    if pretrained.arch.encoder:
        config["decoder_start_token_id"] = pretrained.arch.start_token
    return config


def without_private(config: Mapping[str, object]) -> dict[str, object]:
    """Drops the local paths and credentials that other tools leave in a checkpoint's JSON files."""

    def is_private(key: str, value: object) -> bool:
        if isinstance(value, list):
            return not key.endswith("tokens") and any(is_private(key, item) for item in value)
        if not isinstance(value, str):
            return False
        is_credential = credentials.names_credential(key) or credentials.has_known_form(value)
        return is_credential or bool(_PRIVATE_KEY.search(key) or _ABSOLUTE_PATH.match(value))

    return {
        key: without_private(value) if isinstance(value, dict) and key != "id2label" else value
        for key, value in config.items()
        if not is_private(key, value)
    }


def save_tokenizer(tokenizer: "PreTrainedTokenizerBase", folder: Path) -> None:
    """Saves the tokenizer without private paths, in a form that both Transformers 4 and 5 load."""
    tokenizer.save_pretrained(folder)
    path = folder / "tokenizer_config.json"
    config = without_private(json.loads(path.read_bytes()))
    # Transformers 4 reads the list of extra tokens from `additional_special_tokens`, and the named ones from
    # `extra_special_tokens`.
    config["additional_special_tokens"] = config.pop("extra_special_tokens", None) or []
    if named := config.pop("model_specific_special_tokens", None):
        config["extra_special_tokens"] = named
    if (backend := folder / "tokenizer.json").exists():
        # The generic PreTrainedTokenizerFast loads tokenizer.json unchanged in both Transformers 4 and 5.
        # Transformers 4 may lack the model's own tokenizer class, or build it with different defaults.
        pre_tokenizer = json.loads(backend.read_bytes())["pre_tokenizer"] or {}
        config |= {
            "tokenizer_class": "PreTrainedTokenizerFast",
            "model_input_names": tokenizer.model_input_names,
            "padding_side": tokenizer.padding_side,
        }
        if "add_prefix_space" in pre_tokenizer:
            config["add_prefix_space"] = pre_tokenizer["add_prefix_space"]
    config.pop("auto_map", None)  # it points to custom code, which is not exported
    path.write_text(json.dumps(config, indent=2, sort_keys=True) + "\n")
    vocab_file = Path(getattr(tokenizer, "vocab_file", None) or "")
    # llama.cpp needs the original SentencePiece `.model` file.
    if vocab_file.suffix == ".model" and vocab_file.is_file():
        shutil.copyfile(vocab_file, folder / vocab_file.name)


def merged_leaf(flat: Params, path: str, lora_scale: float | None) -> np.ndarray:
    """Returns the parameter at `path` with any LoRA update added, computed on the host to save memory."""
    module, name = path.rsplit("/", 1)
    if name == "weight" and f"{module}/lora_a" in flat and lora_scale is not None:
        weight, a, b = (storage.to_host(flat[f"{module}/{x}"]) for x in ("weight", "lora_a", "lora_b"))
        return weight + np.float32(lora_scale) * (b @ a)
    return storage.to_host(flat[path])


# The model card, `README.md`


def write_card(
    writer: Writer,
    source: Pretrained,
    run: Provenance | None,
    use: Use,
    notices: list[str],
    adapter: bool = False,
) -> list[str]:
    """Writes the model card of `run`, if any. Returns `notices`, plus a policy's notices about sampling."""
    if run is None:
        return notices
    from huggingface_hub import ModelCardData

    kind, files = "policy" if use == "lm" else run.other_model, source.files
    notices = [*notices, *run.notices] if use == "lm" else notices
    start = "a local model" if files.folder else _escaped(str(files))
    metadata = ModelCardData(
        base_model=None if adapter and files.folder else _hub_ancestor(source),
        library_name="peft" if adapter else "transformers",
        pipeline_tag="text-generation" if kind == "policy" and not source.arch.encoder else None,
        tags=[TAG, run.method, "lora"] if adapter else [TAG, run.method],
    )
    # No line of this JSON starts with a backtick, so a config value cannot close the Markdown code block.
    as_json = functools.partial(json.dumps, ensure_ascii=False)
    fields = ",\n".join(f"  {as_json(name)}: {as_json(value)}" for name, value in run.config.items())
    library = f"{TAG} {run.version}" if run.version else TAG
    parts = [
        f"---\n{metadata.to_yaml()}\n---",
        f"# {kind.capitalize()}{' (LoRA adapter)' if adapter else ''} trained with {_escaped(run.method)}",
        f"This is step {run.step} of a run of {library} that started from {start}.",
        *map(_escaped, notices),
        "## Results",
        _card_results(run, adapter),
        "## Config",
        "The settings that affect the result and differ from the algorithm's defaults:",
        f"```json\n{{\n{fields}\n}}\n```",
    ]
    writer.text(CARD, "\n\n".join(parts))
    return notices


def _hub_ancestor(source: Pretrained) -> str | None:
    """Returns the Hub name for the card's `base_model`. A local export passes on that of its own card."""
    if source.files.folder:
        return exported_card(source.files.folder).get("base_model")
    return None if tiny.is_tiny(source.name) else source.files.name


def _card_results(run: Provenance, adapter: bool) -> str:
    """Formats the model card's evaluation results. Only results measured in the export's dtype are shown.

    A LoRA adapter is always exported in float32.
    """
    if adapter or not run.rounded_to:
        return _markdown_table(run.results, "as the run measured them")
    if run.rounded_results is None:
        return (
            f"These weights were rounded to {run.rounded_to} for this export, and were not evaluated after "
            "that. Rounding can undo a small update, so the run's own figures do not apply to them."
        )
    how = f"measured after the weights were rounded to {run.rounded_to}"
    return _markdown_table(run.rounded_results, how)


def _markdown_table(columns: Results, how: str) -> str:
    if not (names := dict.fromkeys(name for column in columns.values() for name in column)):
        return "This step was not evaluated."
    rows = [["Metric", *columns], ["---"] * (1 + len(columns))]
    rows += [[_escaped(name), *(column.get(name, "-") for column in columns.values())] for name in names]
    return f"Mean +/- standard error, {how}:\n\n" + "\n".join(f"| {' | '.join(row)} |" for row in rows)


def _escaped(words: str) -> str:
    """Escapes Markdown syntax. An underscore after a letter or digit is kept, as it starts no emphasis."""
    return re.sub(r"[^\w /.,:'=@-]|(?<![^\W_])_", lambda match: f"&#{ord(match[0])};", words)
