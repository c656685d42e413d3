"""Our outputs against Transformers' on published checkpoints."""

import pytest
from model_cases import assert_close, our_outputs

from rlhf_jax.models.pretrained import Pretrained

pytestmark = pytest.mark.hub

# The first is longer than the 128 tokens over which T5 tells distances apart.
TEXTS = ["My cat sleeps on the keyboard whenever I try to work, and nothing moves her. " * 9, "Hello there"]
REPLIES = [[" Buy her a second keyboard and leave it in the sun.", " No"], [", friend!", " and welcome back"]]


@pytest.mark.parametrize(
    ("name", "use"),
    [
        ("distilbert/distilgpt2", "lm"),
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
    theirs = their_outputs(their_model(name, use, exact=False), use, **inputs)
    assert_close(our_outputs(pretrained.arch, pretrained.load(), use, **inputs), theirs)
