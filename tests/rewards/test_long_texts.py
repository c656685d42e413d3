"""A reward model scores the whole response, or says that it cannot."""

import json

import numpy as np
import pytest
from support import PROMPTS, nudged, small_config

import rlhf_jax
from rlhf_jax import ClassifierReward, EmbeddingReward, UserError
from rlhf_jax.hf.export import export
from rlhf_jax.hf.pretrained import Pretrained
from rlhf_jax.rewards.neural import REWARD_FILE

BERT = "tiny-random:bert,max_position_embeddings=64"  # a token per byte
LONG = [*PROMPTS, {"prompt": "x" * 65, "level": 0}]


def loud(reward):
    reward.params = nudged(reward.params, 0.3)
    return reward


def message(role, content):
    return {"role": role, "content": content}


def test_a_direct_call_refuses_a_long_prompt_without_consent_and_a_long_response_always():
    with pytest.raises(UserError, match=r"reads 64 tokens, but needs 70 .*reward\.classifier\.truncate"):
        ClassifierReward(BERT)(["p" * 40], ["c" * 30])
    with pytest.raises(UserError, match=r"needs 70 for `prompt`.*reward\.embedding\.truncate"):
        EmbeddingReward(BERT)(prompts=["p" * 70], completions=["c"])
    for kind in (ClassifierReward, EmbeddingReward):
        with pytest.raises(UserError, match="A response is never cut"):
            kind(BERT, truncate=True)(prompts=["p"], completions=["c" * 70])


def test_with_consent_the_embedded_column_loses_its_end():
    reward, post = loud(EmbeddingReward(BERT, truncate=True)), "a" * 30 + "b" * 34
    cut, whole, other = reward(prompts=[post + "c" * 9, post, post[9:] + "c" * 9], completions=["ab"] * 3)
    assert cut == pytest.approx(whole, abs=1e-6) and abs(whole - other) > 1e-4


@pytest.mark.slow
@pytest.mark.parametrize("name", [BERT, "tiny-random:gpt2,n_positions=64"])
def test_a_trained_reward_model_cuts_each_prompt_only_as_far_as_its_own_response_needs(tmp_path, name):
    source = Pretrained(name, "classifier")
    export(source, source.load(), tmp_path / "model")
    (tmp_path / "model" / REWARD_FILE).write_text(json.dumps({"input": "as trained"}))
    reward = loud(ClassifierReward(str(tmp_path / "model"), truncate=True))
    prompt, response, end = "abcdefghij" * 5, "uvwxyz" * 9, int(source.arch.causal)  # a decoder adds EOS
    scores = reward(["ab", prompt, prompt], ["c", "no", response])
    expected = reward(["ab", prompt, prompt[-(64 - 54 - end) :]], ["c", "no", response])
    np.testing.assert_allclose(scores, expected, atol=1e-5)
    assert scores[0] == pytest.approx(
        reward(["ab"], ["c"])[0], abs=1e-4
    )  # padded in two parts, as in training
    assert abs(scores[2] - reward([prompt], ["U" + response[1:]])[0]) > 1e-5


def test_a_chat_keeps_its_system_message_and_loses_its_oldest_turns_first():
    reward, reply = loud(ClassifierReward(BERT, truncate=True)), [message("assistant", "r" * 20)]
    reward.source.tokenizer.chat_template = "{% for m in messages %}<{{ m.content }}>{% endfor %}"
    system, last = message("system", "Be kind."), message("user", "Why?")
    old, recent = ([message("user", x * 8), message("assistant", x * 8)] for x in "ab")
    question = "0123456789" * 5
    too_long = [[system, *old, *recent, last], [system, *old, message("user", question)]]
    fitting = [[system, *recent, last], [system, message("user", question[-30:])]]
    np.testing.assert_allclose(reward(too_long, [reply] * 2), reward(fitting, [reply] * 2), atol=1e-5)


def test_a_call_that_the_model_got_wrong_is_still_scored():
    reward = ClassifierReward("tiny-random:bert")
    reward.source.tokenizer.chat_template = "{% for m in messages %}<{{ m.content }}>{% endfor %}"
    call = {"type": "function", "function": {"name": "f", "arguments": 3}}
    scores = reward([[message("user", "?")]], [[message("assistant", "") | {"tool_calls": [call]}]])
    assert np.isfinite(scores).all()


CLASSIFIER = {"reward.functions": ("classifier",), "reward.classifier.name": BERT}
EMBEDDING = {"reward.functions": ("embedding",), "reward.embedding": {"name": BERT, "column": "prompt"}}
CRITIC = {"trunk": "separate", "name": "tiny-random:gpt2,n_positions=64", "zero_head": False}


@pytest.mark.parametrize(
    ("settings", "rows", "problem"),
    [
        (CLASSIFIER, LONG, r"validation\[13\].*needs 71 .*classifier\.truncate"),
        (
            CLASSIFIER | {"generation.max_new_tokens": 60},
            PROMPTS,
            r"max_new_tokens = 60.*classifier\.truncate",
        ),
        (
            CLASSIFIER | {"generation.max_new_tokens": 65, "reward.classifier.truncate": True},
            PROMPTS,
            "never cut",
        ),
        (EMBEDDING | {"reward.embedding.truncate": False}, LONG, r"validation\[13\].*embedding\.truncate"),
        ({"evaluation.metrics": (ClassifierReward(BERT),)}, LONG, r"validation\[13\].*`ClassifierReward`"),
        ({"critic": CRITIC}, LONG, "64 positions"),
    ],
)
def test_a_run_whose_limits_allow_too_long_a_text_is_refused_at_the_start(tmp_path, settings, rows, problem):
    with pytest.raises(UserError, match=problem):
        rlhf_jax.train(small_config(**settings), tmp_path, train_data=PROMPTS, validation_data=rows)
    assert not (tmp_path / "metrics.jsonl").exists()


def test_the_response_is_counted_in_the_tokens_of_the_reward_model(tmp_path):
    """The policy has a token per number, and the classifier one per byte."""
    settings = {"model.name": "tiny-random:gpt2,vocab_size=100", "generation.max_new_tokens": 30}
    rows = [{"prompt": f"10 11 {n}"} for n in range(20, 28)]
    with pytest.raises(UserError, match="needs 81 for the response"):  # 30 x 8 / 3, and a prompt of one
        rlhf_jax.train(
            small_config(**CLASSIFIER, **settings), tmp_path, train_data=rows, validation_data=rows
        )


@pytest.mark.slow
def test_a_reference_that_is_too_long_is_left_out_of_the_win_rate(tmp_path, caplog):
    rows = [PROMPTS[0] | {"completion": "fine"}, PROMPTS[1] | {"completion": "long " * 20}]
    config = small_config(**CLASSIFIER, **{"evaluation.win_rate": True, "train.steps": 1})
    metrics = rlhf_jax.train(config, tmp_path, train_data=PROMPTS, validation_data=rows).summary["after"]
    [expected] = ClassifierReward(BERT)([rows[0]["prompt"]], ["fine"])
    assert metrics["reference_reward"] == pytest.approx(expected, abs=1e-5)
    assert "too long for `classifier`" in caplog.text
