"""`tiny-random:FAMILY`: a small random model with a byte tokenizer, which needs no download."""

from typing import Any

from rlhf_jax.errors import UserError
from rlhf_jax.models.families import FAMILIES
from rlhf_jax.models.family import Config

PREFIX = "tiny-random:"
EOS = 256  # after the 256 bytes


def is_tiny(name: str) -> bool:
    return name.startswith(PREFIX)


def config(name: str) -> Config:
    kind = name.removeprefix(PREFIX)
    if kind not in FAMILIES:
        raise UserError(f"There is no {name}. After {PREFIX} comes one of: {', '.join(sorted(FAMILIES))}.")
    common = {
        "model_type": kind,
        "vocab_size": 264,
        "bos_token_id": EOS,
        "eos_token_id": EOS,
        "num_labels": 1,
    }
    return common | dict(FAMILIES[kind].tiny)


def tokenizer() -> Any:
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    backend = Tokenizer(models.BPE({letter: i for i, letter in enumerate(alphabet)}, []))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend.decoder = decoders.ByteLevel()
    return PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="<eos>", pad_token="<eos>")
