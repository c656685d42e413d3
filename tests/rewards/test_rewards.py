import asyncio
import sys
import time

import jax
import numpy as np
import pytest
from scipy import special
from support import nudged

from rlhf_jax import UserError
from rlhf_jax.hf import tiny
from rlhf_jax.rewards.classifier import ClassifierReward
from rlhf_jax.rewards.embedding import EmbeddingReward
from rlhf_jax.rewards.scoring import Completions, Reward, TrainerState, best_of, score
from rlhf_jax.rewards.text import Rouge

CHAT = [{"role": "user", "content": "q"}]
BATCH = Completions(
    rows=[{"prompt": "p", "answer": 4}, {"prompt": "p", "answer": 4}, {"prompt": CHAT, "answer": None}],
    where=["f, line 1", "f, line 1", "f, line 7"],
    texts=["a", "bb", "ccc"],
    ids=[[1], [2, 2], [3, 3, 0]],
)


def scored(*fns, weights=None):
    rewards = [Reward(f"f{i}", fn, weights[i] if weights else 1.0) for i, fn in enumerate(fns)]
    return score(rewards, BATCH, 4, TrainerState(5, 9))


def test_functions_are_called_as_trl_calls_them():
    seen = {}

    def spy(**keywords):
        seen.update(keywords)
        keywords["log_metric"]("hits", 2)
        keywords["log_extra"]("note", ["x", "y", "z"])
        return np.arange(3)

    scores = scored(spy)
    assert set(seen) == {
        "prompts",
        "completions",
        "completion_ids",
        "answer",
        "trainer_state",
        "log_extra",
        "log_metric",
    }
    assert seen["prompts"] == ["p", "p", CHAT] and seen["answer"] == [4, 4, None]
    assert seen["completions"] == ["a", "bb", [{"role": "assistant", "content": "ccc"}]]
    assert seen["completion_ids"] == BATCH.ids and seen["trainer_state"].global_step == 5
    assert (scores.total.tolist(), scores.metrics, scores.extras) == (
        [0, 1, 2],
        {"hits": 2},
        {"note": ["x", "y", "z"]},
    )


def test_a_weighted_sum_with_none_booleans_and_token_rewards():
    scores = scored(
        lambda answer: [True, False, None], lambda completion_ids: completion_ids, lambda: jax.numpy.ones(3),
        weights=[2, 0.5, -1],
    )  # fmt: skip
    assert scores.sequence.tolist() == [1, -1, -1] and scores.total.tolist() == [1.5, 1, 2]
    assert scores.tokens.tolist() == [[0.5, 0, 0, 0], [1, 1, 0, 0], [1.5, 1.5, 0, 0]]
    np.testing.assert_equal(scores.parts, {"f0": [1, 0, np.nan], "f1": [1, 4, 6], "f2": [1, 1, 1]})


def test_a_completion_is_unscored_unless_a_reward_with_weight_applies():
    totals = scored(
        lambda: [1, None, None], lambda: [None, 2, None], lambda: [9, 9, 9], weights=[1, 1, 0]
    ).total
    np.testing.assert_equal(totals, [1, 2, np.nan])
    assert best_of(np.array([np.nan, -5, -7, np.nan, np.nan, np.nan]), 3).tolist() == [1, 3]


def test_every_call_shares_one_event_loop():
    gate = asyncio.Semaphore(1)

    async def one(text):
        async with gate:
            await asyncio.sleep(0)
            return len(text)

    async def judge(completion_ids):
        return await asyncio.gather(*map(one, completion_ids))

    async def leaves():
        sys.exit(0)

    assert scored(judge).total.tolist() == [1, 2, 3]
    with pytest.raises(UserError, match="`f0` raised SystemExit"):
        scored(leaves)
    assert scored(judge).total.tolist() == [1, 2, 3]


def test_a_reward_that_hangs_is_named(monkeypatch, caplog):
    monkeypatch.setattr("rlhf_jax.rewards.scoring.SLOW", 0.01)

    def waits():
        while not caplog.text:
            time.sleep(0.01)
        return [0, 0, 0]

    score([Reward("stuck", waits)], BATCH, 4, TrainerState())
    assert "Reward `stuck` has not returned" in caplog.text and "f, line 1" in caplog.text


def test_an_async_reward_works_inside_a_running_event_loop():
    async def reward(prompts):
        await asyncio.sleep(0)
        return [3.0] * len(prompts)

    async def notebook():
        return scored(reward)

    assert asyncio.run(notebook()).total.tolist() == scored(reward).total.tolist() == [3, 3, 3]


@pytest.mark.parametrize(
    ("fn", "message"),
    [
        (lambda: [0, 0, np.nan], r"returned nan for row 2 of the batch \(f, line 7; completion 'ccc'\)"),
        (lambda: [0, 1e300, 0], "returned 1e.300 for row 1"),
        (lambda: [0, [1, np.inf], 0], "row 1.*finite"),
        (lambda: [0, [1], 0], "row 1.*needs 2 numbers"),
        (lambda: [0, "1.5", 0], "'1.5' for row 1"),
        (lambda: [0, {"score": 1}, 0], "row 1.*Return a number"),
        (lambda: [0, 0], "returned 2 values for 3 completions.*f, line 1"),
        (lambda: 1.0, "returned a float for 3 completions"),
        (lambda answer: [x + 1 for x in answer], r"raised TypeError.*test_rewards.py, line \d+\), for row 2"),
        (lambda prompts: [1 / (len(prompts) - 3)], "raised ZeroDivisionError.*for no row alone"),
        (lambda: sys.exit(), "raised SystemExit.*test_rewards.py"),
        (lambda log_extra: log_extra("step", [1, 2, 3]), r"log_extra\('step'\) uses a name that is taken"),
        (lambda solution: solution, "missing 1 required positional argument: 'solution'"),
    ],
)
def test_a_bad_reward_names_the_function_and_the_row(fn, message):
    with pytest.raises(UserError, match=f"`f1` .*{message}"):
        scored(lambda: [0, 0, 0], fn)


def test_rouge_by_hand():
    columns = {"completions": ["The cats sat down", "", "x"], "completion": ["a cat sat", "a", None]}
    assert Rouge("rouge1")(**columns) == [pytest.approx(4 / 7), 0, None]
    assert Rouge("rouge2")(**columns)[0] == pytest.approx(2 / 5)


def loud(reward):
    reward.params = nudged(reward.params, 0.3)
    return reward


def alone(reward, text):
    """The final hidden states of one text, unpadded."""
    ids = np.array([reward.source.tokenizer(text)["input_ids"][-reward.limit :]])
    return jax.jit(reward.model.encode)(reward.params, ids, ids >= 0)[0]


def test_the_embedding_reward_is_the_cosine_of_mean_states_whatever_is_beside_a_text():
    reward = loud(EmbeddingReward("tiny-random:bert", rows=2))
    texts, prompts = ["one", "x" * 70, "two", ""], ["two"] * 4
    vectors = {text: np.mean(alone(reward, text), 0) for text in texts[:3]}
    expected = [
        v @ vectors["two"] / np.linalg.norm(v) / np.linalg.norm(vectors["two"]) for v in vectors.values()
    ]
    np.testing.assert_allclose(reward(completions=texts, prompts=prompts), [*expected, 0], atol=1e-5)
    assert expected[1] < 0.99


@pytest.mark.slow
@pytest.mark.parametrize(("family", "position"), [("bert", 0), ("gpt2", -1)])
def test_a_classifier_scores_a_text_as_it_does_alone(family, position):
    reward = loud(ClassifierReward(f"tiny-random:{family}", truncate=True))
    cuts = {}
    for prompts, completions in (
        (["ab", "ab", "wxyz", "wxyz"], ["cd", "efg", "", "z"]),
        (["ab" * 300] * 2, ["cd", "efg"]),  # beyond the 512 positions
    ):
        states = [alone(reward, p + c)[position] for p, c in zip(prompts, completions, strict=True)]
        expected = reward.model.head(reward.params, np.stack(states))[:, 0]
        np.testing.assert_allclose(
            reward(prompts, completions, log_metric=cuts.__setitem__), expected, atol=1e-4
        )
    assert cuts == {"classifier_texts_cut": 2}
    reward.output = "probability"
    np.testing.assert_allclose(reward(prompts, completions), special.expit(expected), atol=1e-4)


@pytest.mark.hub
def test_a_classifier_is_read_before_its_padding_as_in_transformers(tmp_path):
    import torch
    import transformers

    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=264, pad_token_id=256, num_labels=1, **sizes)
    model, tokenizer = transformers.LlamaForSequenceClassification(config).eval(), tiny.tokenizer()
    model.save_pretrained(tmp_path)
    tokenizer.save_pretrained(tmp_path)
    replies = ["yes<eos>", "no<eos><eos>", "a<eos>b", "plain"]
    expected = [model(**tokenizer(f"Q: {x}", return_tensors="pt")).logits.item() for x in replies]
    np.testing.assert_allclose(ClassifierReward(str(tmp_path))(["Q: "] * 4, replies), expected, atol=1e-5)


@pytest.mark.hub
def test_real_rewards_match_transformers():
    import torch
    import transformers

    prompts, completions = (
        ["The film was", "It rained all day, and the picnic"],
        [" a delight.", " was ruined"],
    )
    name = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
    texts = [p + c for p, c in zip(prompts, completions, strict=True)]
    inputs = transformers.AutoTokenizer.from_pretrained(name)(texts, padding=True, return_tensors="pt")
    logits = transformers.AutoModelForSequenceClassification.from_pretrained(name)(**inputs).logits.detach()
    np.testing.assert_allclose(
        ClassifierReward(name, label="positive")(prompts, completions), logits.softmax(-1)[:, 1], atol=1e-5
    )
    with pytest.raises(UserError, match=r"labels \['NEGATIVE', 'POSITIVE'\]"):
        ClassifierReward(name)

    name = "sentence-transformers/all-MiniLM-L6-v2"
    tokenizer, model = (
        transformers.AutoTokenizer.from_pretrained(name),
        transformers.AutoModel.from_pretrained(name),
    )
    ours, theirs = (
        torch.stack([model(**tokenizer(text, return_tensors="pt"))[0][0].mean(0).detach() for text in side])
        for side in (completions, prompts)
    )
    np.testing.assert_allclose(
        EmbeddingReward(name)(completions, prompts=prompts), torch.cosine_similarity(ours, theirs), atol=1e-5
    )
