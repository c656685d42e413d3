"""Tiny checkpoints rebuilt from a seed, ragged inputs for them, and our outputs in a comparable form."""

import functools
import json
import zlib
from pathlib import Path
from typing import NamedTuple

import jax
import numpy as np
from safetensors.numpy import save_file

from rlhf_jax.models.transformer import Transformer
from rlhf_jax.sequences import Sequences, pad

RECORDING = Path(__file__).with_name("recorded_outputs.json")


class Case(NamedTuple):
    config: dict
    use: str = "lm"
    typed: bool = False  # whether token types are passed


def _config(kind, **fields):
    return {"model_type": kind, "vocab_size": 16, "bos_token_id": 0, "eos_token_id": 0} | fields


_SIZES = {
    "hidden_size": 32,
    "num_attention_heads": 4,
    "num_hidden_layers": 2,
    "intermediate_size": 24,
    "max_position_embeddings": 32,
}
_GPT2 = _config("gpt2", n_embd=32, n_head=4, n_layer=2, n_positions=32)
_BERT = _config("bert", **_SIZES)
_ROBERTA = _config("roberta", **_SIZES, type_vocab_size=1, pad_token_id=1, layer_norm_eps=1e-5)
_DISTILBERT = _config("distilbert", dim=32, n_heads=4, n_layers=2, hidden_dim=24, max_position_embeddings=32)

CASES = {
    "gpt2": Case(_GPT2),
    "gpt2-untied-typed": Case(_GPT2 | {"tie_word_embeddings": False, "n_inner": 24}, typed=True),
    "gpt2-classifier": Case(_GPT2 | {"num_labels": 1}, "classifier"),
    "bert-trunk": Case(_BERT, "trunk", typed=True),
    "bert-classifier": Case(_BERT | {"num_labels": 3}, "classifier"),
    "roberta-classifier": Case(_ROBERTA, "classifier"),
    "distilbert-classifier": Case(_DISTILBERT, "classifier"),
}

# Ids 0 and 1 are left out: Transformers would take them for padding.
PROMPTS = [[3, 9, 4, 11, 5, 7, 2, 14, 6, 13, 8], [6, 8]]
RESPONSES = [[[5, 12, 3, 15, 10, 4], [7, 2]], [[9], [13, 4, 4, 11]]]


def types_of(ids):
    return ids % 2


@functools.cache
def recording():
    return json.loads(RECORDING.read_text())


def seeded_tensors(shapes):
    """Weights large enough for every part to matter. Norm scales are near 1, and no bias is 0."""

    def draw(name, shape):
        noise = np.random.RandomState(zlib.crc32(name.encode())).standard_normal(shape)
        is_scale = len(shape) == 1 and name.endswith("weight")
        return (is_scale + 0.25 * noise).astype(np.float32)

    return {name: draw(name, shape) for name, shape in shapes.items()}


def write_checkpoint(folder, config, tensors):
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return str(folder)


def case_tensors(name):
    return seeded_tensors(recording()[name]["tensors"])


def case_checkpoint(folder, name):
    return write_checkpoint(folder, CASES[name].config, case_tensors(name))


@functools.partial(jax.jit, static_argnums=0)
def response_logits(model, params, sequences):
    return model.logits(params, model.hidden(params, sequences))


@functools.partial(jax.jit, static_argnums=0)
def row_outputs(model, params, *rows):
    hidden = model.encode(params, *rows)
    return model.head(params, hidden) if model.arch.head else hidden


def our_outputs(arch, params, use="lm", *, typed=False, prompts=PROMPTS, responses=RESPONSES, **options):
    """From one padded batch: a row for each response token, each prompt (classifier) or each prompt token."""
    model = Transformer(arch, **options)
    if use == "lm":
        batch = Sequences.from_lists(prompts, responses)
        if typed:
            batch = batch.replace(
                prompt_types=types_of(batch.prompt), response_types=types_of(batch.response)
            )
        return np.asarray(response_logits(model, params, batch))[np.asarray(batch.response_mask)]
    tokens, mask = pad(prompts, left=arch.causal)
    outputs = np.asarray(row_outputs(model, params, tokens, mask, types_of(tokens) if typed else None))
    return outputs[:, -1 if arch.causal else 0] if use == "classifier" else outputs[mask]


def assert_close(ours, theirs, tolerance=1e-4):
    """Within a share of the largest expected value."""
    theirs = np.asarray(theirs)
    assert np.shape(ours) == theirs.shape
    assert np.isfinite(theirs).all()
    np.testing.assert_allclose(ours, theirs, rtol=0, atol=tolerance * np.abs(theirs).max())
