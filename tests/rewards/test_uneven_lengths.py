"""Reward models on texts of very different lengths: what compiles, what is computed, and the scores."""

import dataclasses

import jax
import numpy as np
import pytest
from support import lines, nudged, train

from rlhf_jax import ClassifierReward, EmbeddingReward
from rlhf_jax.hf.export import export
from rlhf_jax.hf.pretrained import Pretrained
from rlhf_jax.hf.tiny import weights
from rlhf_jax.models.architecture import Head
from rlhf_jax.parallel import sharding
from rlhf_jax.rewards.neural import ExpectedLengths

SLOW = pytest.mark.slow
# Most prompts are short, and one has 400 tokens.
PROMPTS = ["long" * 100] + ["abcdefghij"[i % 10 :] * (1 + i % 3) for i in range(15)]
EXPECTED = ExpectedLengths(np.array(list(map(len, PROMPTS))), np.full((16, 2), 6), 400, 20, prompts=16)


@pytest.fixture(scope="module")
def loud(tmp_path_factory):
    """A function that makes a reward whose scores vary. Only an exported T5 can be a classifier."""
    t5, source = tmp_path_factory.mktemp("reward") / "t5", Pretrained("tiny-random:t5", "trunk")

    def make(kind, family):
        if family == "t5" and not t5.exists():
            arch = dataclasses.replace(source.arch, head=Head())
            export(source, weights(source.name, arch), t5, arch=arch)
        reward = kind(str(t5) if family == "t5" else f"tiny-random:{family}")
        reward.params = nudged(reward.params, 0.3)
        return reward

    return make


def positions(batch, *masks):
    return batch.size if masks else batch.prompt.size + batch.response.size


def positions_computed(reward):
    """Returns a list that receives the number of padded positions in each batch that `reward` runs."""
    batcher, sizes = reward._batcher, []
    fn = batcher.fn

    def spy(model, params, *args):
        sizes.append(positions(*args))
        return fn(model, params, *args)

    spy.lower, batcher.fn = fn.lower, spy
    return sizes


@pytest.mark.parametrize(
    ("kind", "family"),
    [
        (ClassifierReward, "gpt2"),
        pytest.param(EmbeddingReward, "bert", marks=SLOW),
        pytest.param(ClassifierReward, "bert", marks=SLOW),
        pytest.param(ClassifierReward, "t5", marks=SLOW),
    ],
)
def test_only_the_first_step_compiles_and_texts_score_as_they_do_alone(tmp_path, loud, kind, family):
    rows = [{"prompt": prompt} for prompt in PROMPTS]
    hooks = {"rewards": loud(kind, family), "train_data": rows, "validation_data": rows[-2:]}
    settings = {"train.steps": 4, "evaluation.before": False, "log.samples_every": 1}
    train(tmp_path, hooks, algorithm="rloo", **settings, **{"data.max_prompt_length": 400})
    assert [row["time/compile"] for row in lines(tmp_path / "metrics.jsonl")[1:]] == [0, 0, 0]
    samples, alone = lines(tmp_path / "samples.jsonl"), loud(kind, family)
    assert {x["step"] > 1 for x in samples if x["prompt"] == PROMPTS[0]} == {True}
    expected = [alone(prompts=[x["prompt"]], completions=[x["completion"]])[0] for x in samples]
    np.testing.assert_allclose([x["reward"] for x in samples], expected, atol=1e-4)
    assert np.std(expected) > 0.01


@pytest.mark.parametrize("expects", [True, pytest.param(False, marks=SLOW)])
@pytest.mark.parametrize("family", ["bert", "llama"])
def test_one_long_text_does_not_widen_the_others(family, expects):
    reward = ClassifierReward(f"tiny-random:{family}", attention="plain")
    if expects:
        reward.expect(EXPECTED)
    sizes = positions_computed(reward)
    reward(np.repeat(PROMPTS, 2).tolist(), ["yes", "no"] * 16)
    assert 400 < sum(sizes) < 16 * 400 / 2


@SLOW
@pytest.mark.parametrize("family", ["gpt2", "t5"])
def test_any_grouping_or_length_scores_the_same_on_several_devices(loud, family):
    prompts = ["abc"] * 5 + ["x" * 90] + ["de"] * 2 + [""]
    completions = ["a", "ab", "", "z" * 70, "a", "b", "same", "same", "only"]
    alone, reward = loud(ClassifierReward, family), loud(ClassifierReward, family)
    expected = [alone([p], [c])[0] for p, c in zip(prompts, completions, strict=True)]
    reward.expect(EXPECTED._replace(contexts=np.array([3, 9]), longest_context=40))
    with jax.set_mesh(sharding.make_mesh(data=2, fsdp=2)):
        np.testing.assert_allclose(reward(prompts, completions), expected, atol=1e-4)


@pytest.mark.parametrize("family", ["bert", "llama"])
def test_the_plan_has_the_shapes_that_scoring_runs(family):
    reward, planned = ClassifierReward(f"tiny-random:{family}", attention="plain"), []
    reward.expect(EXPECTED)
    reward.plan(lambda phase, fn, model, params, *args: planned.append(positions(*args)), {})
    sizes = positions_computed(reward)
    reward(np.repeat(PROMPTS, 2).tolist(), ["yes", "no"] * 16)
    assert len(set(sizes)) > 1 and set(sizes) <= set(planned)
