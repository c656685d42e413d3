"""Which rewards are called when, and what of them reaches the advantages."""

import jax
import numpy as np
import pytest
from support import PROMPTS, letters, lines, train

from rlhf_jax import UserError
from rlhf_jax.advantages import Moments, Shaping
from rlhf_jax.hf.export import export
from rlhf_jax.hf.pretrained import Pretrained
from rlhf_jax.losses import wins
from rlhf_jax.report.symptoms import SymptomMonitor

ONE_STEP = {"train.steps": 1, "evaluation.before": False, "kl.coef": 0.0}


@pytest.mark.slow
def test_score_steps_bound_token_rewards_and_metrics_are_called_only_in_validation(tmp_path):
    judged = []

    def per_token(completion_ids, log_metric):
        log_metric("size", 1)
        log_metric("size", 3)
        return [[(-1) ** i * 100.0] * len(ids) for i, ids in enumerate(completion_ids)]

    def judge(completions, level, log_metric):
        judged.extend(level)
        if 100 in level:  # only the first batch logs it
            log_metric("cost", 7)
        return level

    held_out = [row | {"level": 100 + i} for i, row in enumerate(PROMPTS[:8])]
    arguments = {"rewards": per_token, "metrics": judge, "validation_data": held_out}
    after = train(tmp_path, arguments, algorithm="rloo", **ONE_STEP, **{"score.clip": 1.0}).summary["after"]
    # The totals are clipped to 1 and -1, and each is the other's baseline.
    advantages = [sample["token_advantage"][0] for sample in lines(tmp_path / "samples.jsonl")]
    assert advantages == pytest.approx([2, -2] * 4)
    assert sorted(judged) == sorted([*range(100, 108)] * 2)
    assert (after["judge"], after["logged/cost"], after["logged/size"]) == (103.5, 7, 2)


def test_each_tokens_reward_shrinks_with_its_total():
    shaping = Shaping(missing_eos_score=-1.0, clip=2.0, scale="fixed", std=4.0)
    totals, finished = np.float32([[8, 1, 8]]), np.array([[True, True, False]])
    assert shaping.token_factor(totals, finished, Moments.empty()).tolist() == [[1 / 16, 1 / 4, 0]]


def correct(completions):
    return [0.0] * len(completions)


def distinct(completions):
    return [float(i) for i in range(len(completions))]


@pytest.mark.slow
def test_dynamic_sampling_looks_at_the_named_reward_and_trains_on_no_tied_group(tmp_path):
    settings = ONE_STEP | {"rollout": {"dynamic_batches": 3, "dynamic_reward": "correct"}}
    train(tmp_path, {"rewards": [distinct, correct]}, algorithm="rloo", **settings)
    [step] = lines(tmp_path / "metrics.jsonl")
    assert (step["sampled_batches"], step["tied_groups"], step["grad_norm"]) == (3, 1, 0)


@pytest.mark.parametrize("name", [None, "corect"])
def test_dynamic_sampling_does_not_guess_among_several_rewards(tmp_path, name):
    settings = {"rollout": {"dynamic_batches": 3, "dynamic_reward": name}}
    with pytest.raises(UserError, match=r"rollout\.dynamic_reward .*\['letters', 'correct'\].*'total'"):
        train(tmp_path, {"rewards": [letters, correct]}, algorithm="grpo", **settings)


def test_a_tie_up_to_rounding_is_no_win():
    first, second = np.float32([3.0000002, 3.001, 2e-9, 1, 0]), np.float32([3, 3, 1e-9, 2, 0])
    assert wins(first, second).tolist() == [0.5, 1, 1, 0, 0.5]


@pytest.mark.slow
def test_dpo_counts_ties_where_the_policy_is_its_reference_up_to_rounding(tmp_path):
    source = Pretrained("tiny-random:gpt2")
    weights = jax.tree.map(lambda x: np.nextafter(x, np.float32(9)), source.load())
    export(source, weights, tmp_path / "rounded")
    settings = {"reference.name": str(tmp_path / "rounded"), "train.steps": 1}
    before = train(tmp_path / "run", algorithm="dpo", **settings).summary["before"]
    [step] = lines(tmp_path / "run" / "metrics.jsonl")
    assert 0 < before["score_chosen_stderr"] < 1e-5
    assert (step["accuracy"], before["accuracy"], before["accuracy_stderr"]) == (0.5, 0.5, 0)


@pytest.mark.parametrize(
    ("generation", "metrics", "advice", "no_advice"),
    [
        ({}, {"entropy": 0.01}, "lower the learning rate", "kl."),  # as distillation logs
        ({}, {"entropy": 0.01, "kl_coef": 0.1}, "raise kl.coef", "top_k"),
        ({"top_k": 0, "no_repeat_ngram_size": 2}, {"sampler_gap": 1}, "no_repeat_ngram_size = 0", "top_k"),
        ({"top_k": 0}, {"sampler_gap": 1}, "float32", "top_k"),
        ({"top_k": 0}, {"kl": -2}, "kl.estimator = 'k3'", "top_k"),
        ({}, {"finished": 0, "turns": 2}, "environment.max_turns", "kl."),
    ],
)
def test_a_warning_names_only_fields_that_can_help(generation, metrics, advice, no_advice):
    monitor = SymptomMonitor({"min_new_tokens": 0, "max_new_tokens": 9} | generation)
    rows = [{"entropy": 2.0}, *[metrics] * 6]
    [warning] = [text for step, row in enumerate(rows) for text in monitor.see({"step": step} | row)]
    assert advice in warning and no_advice not in warning
