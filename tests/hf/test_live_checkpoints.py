"""Our outputs against Transformers' on published checkpoints."""

import numpy as np
import pytest
from model_cases import assert_close, our_outputs

from rlhf_jax.hf.pretrained import Pretrained
from rlhf_jax.models.architecture import Relative
from rlhf_jax.models.stack import relative_bucket

pytestmark = pytest.mark.hub

# The first is longer than the 128 tokens over which T5 tells distances apart.
TEXTS = ["My cat sleeps on the keyboard whenever I try to work, and nothing moves her. " * 9, "Hello there"]
REPLIES = [[" Buy her a second keyboard and leave it in the sun.", " No"], [", friend!", " and welcome back"]]


@pytest.mark.parametrize(
    ("name", "use"),
    [
        ("distilbert/distilgpt2", "lm"),
        ("EleutherAI/pythia-70m", "lm"),
        ("HuggingFaceTB/SmolLM2-135M-Instruct", "lm"),
        ("google-t5/t5-small", "lm"),
        ("google/flan-t5-small", "lm"),
        ("deepset/roberta-base-squad2", "qa"),
        ("distilbert/distilbert-base-uncased-finetuned-sst-2-english", "classifier"),
        ("cross-encoder/ms-marco-MiniLM-L6-v2", "classifier"),
        ("sentence-transformers/all-MiniLM-L6-v2", "trunk"),
    ],
)
def test_outputs_equal_transformers(name, use):
    from transformers_oracle import their_model, their_outputs

    pretrained = Pretrained(name, use)
    encode = pretrained.tokenizer.encode
    inputs = {
        "prompts": [encode(text) for text in TEXTS],
        "responses": [[encode(reply, add_special_tokens=False) for reply in group] for group in REPLIES],
    }
    assert [pretrained.encode_prompt(text) for text in TEXTS] == inputs["prompts"]
    theirs = their_outputs(their_model(name, use, exact=False), use, **inputs)
    assert_close(our_outputs(pretrained.arch, pretrained.load(), use, **inputs), theirs)


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("relative", [Relative(32, 128), Relative(64, 256), Relative(32, 512)])
def test_distances_fall_in_the_buckets_of_transformers(relative, causal):
    import torch
    from transformers.models.t5.modeling_t5 import T5Attention

    offsets = np.arange(-600, 1 if causal else 600)
    theirs = T5Attention._relative_position_bucket(
        torch.tensor(offsets), not causal, relative.buckets, relative.max_distance
    )
    np.testing.assert_array_equal(relative_bucket(offsets, relative, causal=causal), theirs)
