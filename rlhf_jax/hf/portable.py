"""Writes an export's tokenizer and JSON files so that they load elsewhere, in Transformers 4.57 and 5."""

import json
import re
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING

from rlhf_jax import credentials

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

_PRIVATE_KEY = re.compile(r"(^|_)(file|path|dir|secret)$|^(hub_)?token$")
_ABSOLUTE_PATH = re.compile(r"(~|/[\w.-]+|[A-Za-z]:)[/\\]\w")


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
    tokenizer.save_pretrained(folder)
    path = folder / "tokenizer_config.json"
    config = without_private(json.loads(path.read_bytes()))
    # Transformers 4 uses different keys for the list of extra tokens and for the named ones.
    config["additional_special_tokens"] = config.pop("extra_special_tokens", None) or []
    if named := config.pop("model_specific_special_tokens", None):
        config["extra_special_tokens"] = named
    if (backend := folder / "tokenizer.json").exists():
        # Both versions have PreTrainedTokenizerFast, which loads tokenizer.json unchanged. Transformers 4 may
        # lack the model's own tokenizer class, or rebuild its pipeline with different defaults.
        pre_tokenizer = json.loads(backend.read_bytes())["pre_tokenizer"] or {}
        config |= {
            "tokenizer_class": "PreTrainedTokenizerFast",
            "model_input_names": tokenizer.model_input_names,
            "padding_side": tokenizer.padding_side,
        }
        if "add_prefix_space" in pre_tokenizer:
            config["add_prefix_space"] = pre_tokenizer["add_prefix_space"]
    config.pop("auto_map", None)  # the code that it names is not exported
    path.write_text(json.dumps(config, indent=2, sort_keys=True) + "\n")
    vocabulary = Path(getattr(tokenizer, "vocab_file", None) or "")
    if vocabulary.suffix == ".model" and vocabulary.is_file():  # llama.cpp reads SentencePiece's own file
        shutil.copyfile(vocabulary, folder / vocabulary.name)
