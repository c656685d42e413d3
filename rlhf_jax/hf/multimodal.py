"""Splits a multimodal checkpoint into its text model and the rest, and joins the two again for an export."""

import re
from collections.abc import Mapping

import numpy as np

from rlhf_jax.hf.families import FAMILIES
from rlhf_jax.hf.family import Config
from rlhf_jax.hf.storage import Lazy
from rlhf_jax.hf.vision import Vision

# The `model_type` of each multimodal model, and that of its text model.
WRAPPERS = {family.wrapper: kind for kind, family in FAMILIES.items() if family.wrapper}
WRAPPERS |= {"idefics3": "llama", "smolvlm": "llama"}
PROCESSOR_FILES = ("processor_config.json", "preprocessor_config.json", "video_preprocessor_config.json")
_SHARED_KEYS = (  # entries of a multimodal config that also apply to its text model
    *("bos_token_id", "eos_token_id", "pad_token_id", "tie_word_embeddings"),
    *("id2label", "num_labels", "quantization_config"),
)
_NOT_TEXT = re.compile(
    r"(model\.)?(vision_tower|vision_model|visual|multi_modal_projector|connector|embed_vision|audio_tower"
    r"|embed_audio|vision_embedder)\."
)


def text_config(config: Config) -> Config:
    kind, shared = WRAPPERS[config["model_type"]], {key: config.get(key) for key in _SHARED_KEYS}
    defaults = {"num_attention_heads": 32} if kind == "llama" else {}  # SmolVLM2 leaves this default out
    shared = {key: value for key, value in shared.items() if value is not None}
    return {**defaults, **config["text_config"], **shared, "model_type": kind}


def split(stored: Mapping[str, Lazy]) -> tuple[dict[str, Lazy], dict[str, Lazy]]:
    """Returns the text model's tensors, and those for images and audio."""
    others = {name: x for name, x in stored.items() if _NOT_TEXT.match(name)}
    return {name: x for name, x in stored.items() if name not in others}, others


def whole_config(base: Config, text: Config) -> Config:
    """Returns the multimodal config `base` with an export's text config, and with that config's dtype."""
    dtype = {key: text[key] for key in ("dtype", "torch_dtype")}
    config = {
        key: x | dtype if key.endswith("_config") and x and "model_type" in x else x
        for key, x in base.items()
    }
    updated = {key: text[key] for key in ("vocab_size", "tie_word_embeddings") if key in base and key in text}
    text = {key: value for key, value in text.items() if key != "architectures"}
    return config | updated | dtype | {"text_config": text}


def with_stored_names(tensors: Mapping[str, Lazy], stored: Mapping[str, Lazy]) -> dict[str, Lazy]:
    """Names a text model's `tensors` in the style of those in the multimodal checkpoint, `stored`."""
    embeddings = next(name for name in stored if name.endswith(".embed_tokens.weight"))
    trunk = embeddings.removesuffix("embed_tokens.weight")
    head = "language_model." if trunk.startswith("language_model.") else ""
    return {
        trunk + name.removeprefix("model.") if name.startswith("model.") else head + name: x
        for name, x in tensors.items()
    }


def with_random_tower(text: Mapping[str, Lazy], vision: Vision) -> dict[str, Lazy]:
    """Returns the tensors of a `tiny-random` SmolVLM, given those of its text model."""
    random = np.random.RandomState(0)
    tensors = {re.sub(r"^model\.", "model.text_model.", name): x for name, x in text.items()}
    for name, tensor in vision.table().items():
        values = random.normal(len(tensor.shape) == 1 and name.endswith("weight"), 0.05, tensor.shape)
        tensors[vision.full_name(name)] = Lazy.of(values.astype(np.float32))
    return tensors
