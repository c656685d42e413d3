"""Greedy and beam search against Transformers', token for token."""

import pytest

from rlhf_jax import Policy
from rlhf_jax.hf.pretrained import Pretrained

pytestmark = pytest.mark.hub

PROMPTS = [
    "summarize: My cat sleeps on the keyboard whenever I try to work, and nothing moves her.",
    "The sea is",
]
NAMES = {"beams": "num_beams", "stop_tokens": "eos_token_id"}


def compare(name, prompts, *all_settings):
    import torch
    import transformers

    seq2seq = transformers.AutoConfig.from_pretrained(name).is_encoder_decoder
    auto = transformers.AutoModelForSeq2SeqLM if seq2seq else transformers.AutoModelForCausalLM
    model, policy = (
        auto.from_pretrained(name, dtype=torch.float32).eval(),
        Policy.from_pretrained(name, temperature=0),
    )
    lengths = set()
    for settings in all_settings:
        ours = policy.generate(prompts, **settings)
        theirs = {NAMES.get(key, key): value for key, value in settings.items()}
        theirs["eos_token_id"] = [
            *Pretrained(name).stop_tokens,
            *settings.get("stop_tokens", []),
        ]
        theirs |= {"do_sample": False, "forced_eos_token_id": None}
        for prompt, tokens, mask in zip(prompts, ours.tokens[:, 0], ours.mask[:, 0], strict=True):
            ids = torch.tensor([policy.tokenizer.encode(prompt)])
            expected = model.generate(ids, attention_mask=torch.ones_like(ids), **theirs)[0]
            assert tokens[mask].tolist() == expected[1 if seq2seq else ids.shape[1] :].tolist(), settings
            lengths.add(int(mask.sum()))
    return lengths


# The test of n-grams, below, also compares DistilGPT2 and T5.
@pytest.mark.parametrize("name", ["EleutherAI/pythia-70m", "google/flan-t5-small"])
def test_published_models(name):
    greedy = {"max_new_tokens": 32, "min_new_tokens": 32}
    assert 32 in compare(name, PROMPTS, greedy, {"max_new_tokens": 32, "beams": 4})


@pytest.mark.parametrize("family", ["gpt2", "mistral", "qwen3", "t5", "bart"])
def test_tiny_models_with_every_rule(tmp_path, family):
    from support import nudged

    from rlhf_jax.hf.export import export

    source = Pretrained(f"tiny-random:{family}")
    export(source, nudged(source.load(), 0.3), tmp_path / "model")
    rules = {
        "max_new_tokens": 32,
        "min_new_tokens": 3,
        "repetition_penalty": 1.4,
        "stop_tokens": list(range(12)),
    }
    beams = rules | {"beams": 5, "length_penalty": 0.5}
    prompts = [*PROMPTS, "abc", "1234 5"]
    assert len(compare(str(tmp_path / "model"), prompts, rules, beams)) > 1


@pytest.mark.parametrize("name", ["distilbert/distilgpt2", "google-t5/t5-small"])
def test_no_repeated_ngrams(name):
    prompts = ["summarize: the cat sat on the mat, the cat sat on the mat, the cat sat on", "The sea is"]
    rules = {"max_new_tokens": 20, "min_new_tokens": 12}
    cases = [{"no_repeat_ngram_size": n, "beams": beams} for n, beams in ((1, 1), (2, 4), (3, 4))]
    compare(name, prompts, *(rules | case for case in cases))
