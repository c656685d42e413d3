"""Standard errors, selection, best-of-n, the win rate and `--mode=check`."""

import json
import math
import re

import numpy as np
import pytest
from support import (
    PAIRS,
    PROMPTS,
    assert_equal,
    letters,
    lines,
    sentencepiece,
    small_config,
    timeless_metrics,
    train,
)

from rlhf_jax import Policy, UserError
from rlhf_jax.arrays import estimates
from rlhf_jax.hf.pretrained import Pretrained
from rlhf_jax.main import main
from rlhf_jax.run import modes
from rlhf_jax.run.prepare import prepare


def test_standard_errors_match_the_spread_over_repeated_samples():
    rng, found = np.random.default_rng(0), []
    for _ in range(400):
        x, counts = rng.normal(size=(200, 2)), rng.integers(1, 9, 200)
        y = x + rng.normal(size=x.shape)
        found.append(
            [
                estimates.ratio(counts * (1 + x[:, 0]), counts).exp(),
                estimates.correlation(x, y),
                estimates.mean(y).minus(estimates.mean(x)),
                estimates.mean(np.repeat(x[:, 0], 3)).clustered(np.arange(600) // 3),
            ]
        )
    for runs in zip(*found, strict=True):
        assert np.mean([x.stderr for x in runs]) == pytest.approx(np.std([x.value for x in runs]), rel=0.1)


def scripted(tmp_path, **overrides):
    """Validation gives 1, 3, 2, 3, 0, ... after steps 1, 2, 3, ..."""

    def reward(completions, held_out, trainer_state):
        script = [0, 1, 3, 2, 3, 0, 9][trainer_state.global_step]
        return [script if x else y for x, y in zip(held_out, letters(completions), strict=True)]

    train_rows, held = ([row | {"held_out": x} for row in PROMPTS] for x in (False, True))
    settings = {
        "train": {"steps": 6, "keep_checkpoints": 1, "checkpoint_every": 1},
        "optimizer.schedule": "constant",
    }
    settings |= {"evaluation": {"every": 1, "best_metric": "reward", "patience": 3}}
    hooks = {"rewards": reward, "train_data": train_rows, "validation_data": held[:4]}
    return train(tmp_path, hooks, **settings | overrides)


@pytest.mark.slow
def test_the_best_checkpoint_is_kept_and_exported_and_patience_survives_a_resume(tmp_path):
    scripted(tmp_path / "resumed", **{"train.steps": 3})
    resumed, whole = scripted(tmp_path / "resumed"), scripted(tmp_path / "whole")
    assert [row["validation/reward"] for row in lines(whole.workdir / "metrics.jsonl")] == [1, 3, 2, 3, 0]
    assert timeless_metrics(resumed.workdir) == timeless_metrics(whole.workdir)
    assert resumed.summary == whole.summary == scripted(tmp_path / "whole").summary
    assert whole.summary["result"]["step"] == 2 and whole.summary["after"]["reward"] == 3
    assert sorted(path.name for path in (resumed.workdir / "checkpoints").iterdir()) == ["2", "5"]

    short = scripted(tmp_path / "short", **{"train.steps": 2})
    modes.export(small_config(), resumed.workdir)
    for run in (resumed, whole):
        assert_equal(*(Pretrained(str(x.workdir / "export")).load() for x in (run, short)))


@pytest.mark.slow
def test_a_loss_is_selected_at_its_lowest_and_a_wrong_name_is_refused(tmp_path):
    summary = train(tmp_path / "a", algorithm="sft", evaluation={"every": 2, "best_metric": "loss"}).summary
    losses = [row.get("validation/loss") for row in lines(tmp_path / "a" / "metrics.jsonl")]
    assert losses[0] is None and losses[1] > losses[2] == summary["after"]["loss"]
    with pytest.raises(UserError, match="validation gives: loss, perplexity"):
        train(tmp_path / "b", algorithm="sft", evaluation={"every": 2, "best_metric": "reward"})


@pytest.mark.parametrize(("name", "lower"), [("loss/q", True), ("perplexity", True), ("reward/loss", False)])
def test_the_direction_of_a_metric_follows_from_its_name(name, lower):
    config = small_config(algorithm="sft", evaluation={"every": 2, "best_metric": name})
    assert prepare(config, {"train": PAIRS}).loop.selection.lower_is_better == lower


@pytest.mark.slow
def test_best_of_n_and_the_win_rate(tmp_path):
    rows = [row | {"completion": "ab"[: i % 3] if i < 6 else None} for i, row in enumerate(PROMPTS[:7])]
    (tmp_path / "rows").write_text(json.dumps(rows))

    def run(mode, **evaluation):
        mode(small_config(evaluation=evaluation, **{"data.validation": tmp_path / "rows"}), tmp_path)

    run(modes.generate, responses_per_prompt=4)
    every = np.reshape(letters([row["completion"] for row in lines(tmp_path / "generations.jsonl")]), (7, 4))
    run(modes.generate, best_of=4)
    assert letters([row["completion"] for row in lines(tmp_path / "generations.jsonl")]) == list(every.max(1))
    run(modes.evaluate, best_of=4, win_rate=True)
    found, theirs = json.loads((tmp_path / "evaluation.json").read_text()), np.arange(6) % 3 / 4
    assert found["reward"] == pytest.approx(every.max(1).mean()) and found["reward"] > every.mean()
    assert found["win_rate"] == pytest.approx((np.sign(every.max(1)[:6] - theirs).mean() + 1) / 2)
    assert found["kl_bound"] == pytest.approx(math.log(4) - 3 / 4) and "kl" not in found


@pytest.mark.slow
def test_a_reference_is_scored_with_the_ids_that_would_follow_its_prompt(tmp_path, monkeypatch):
    monkeypatch.setattr("rlhf_jax.hf.tiny.tokenizer", lambda **_: sentencepiece())
    rows = [{"prompt": "a", "completion": "b"}, {"prompt": "b", "completion": " b"}]
    scored = []

    def reward(completion_ids):
        scored.append(completion_ids)
        return [0.0] * len(completion_ids)

    hooks = {"rewards": reward, "train_data": rows * 2, "validation_data": rows}
    settings = {"model.name": "tiny-random:gpt2,vocab_size=6", "generation.stop_tokens": (), "train.steps": 1}
    train(tmp_path, hooks, evaluation={"win_rate": True}, **settings)
    assert [ids[:-1] for ids in scored[-1][:2]] == [[2], [4]]


def test_a_policy_picks_the_best_of_n():
    policy = Policy.from_pretrained("tiny-random:gpt2", max_new_tokens=6)
    every, best = (
        policy.generate(["a", "bc"], responses_per_prompt=5, key=3),
        policy.best_of_n(["a", "bc"], letters, 5, key=3),
    )
    assert best.rewards.tolist() == letters(best.texts) == [max(letters(texts)) for texts in every.texts]


@pytest.mark.slow
def test_the_kl_is_that_of_the_trained_policy_at_any_evaluation_temperature(tmp_path):
    result = train(tmp_path, evaluation={"temperature": 0.01, "responses_per_prompt": 1})
    prompts = [row["prompt"] for row in PROMPTS[:5]]
    found = result.policy.eval(prompts, result.policy.generate(prompts, temperature=0).tokens)
    assert result.summary["after"]["entropy"] == pytest.approx(found.entropy[found.mask].mean(), rel=0.05)


@pytest.mark.slow
def test_an_offline_method_is_also_judged_by_its_samples(tmp_path):
    hooks = {"rewards": letters, "validation_data": PAIRS}
    settings = {"generation.max_new_tokens": 6, "train.steps": 20, "evaluation.win_rate": True}
    summary = train(tmp_path, hooks, algorithm="sft", **settings).summary
    assert summary["after"]["reference_reward"] == pytest.approx(
        np.mean(letters([row["chosen"] for row in PAIRS]))
    )
    assert summary["after"]["kl_k3"] > 0 == pytest.approx(summary["before"]["kl"], abs=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "patterns"),
    [
        ("sft_tldr", [r"TL;DR:\[\[ He now wants children", "train response", r"differ by \S+e-0[5-9]"]),
        ("reward_tldr", [r"rejected: SUBREDDIT", "The reward so far"]),
        ("ppo_tldr", [r"TL;DR:\[\[", "Samples at step 0", r"sample +\d+ +0.00", r"differ by \S+e-0[5-9]"]),
    ],
)
def test_check_shows_the_run_and_writes_nothing(tmp_path, monkeypatch, capsys, name, patterns):
    monkeypatch.chdir(tmp_path)
    assert main([f"--config=configs/{name}.py:tiny", "--mode=check", "--config.mesh.data=1"]) == 0
    shown = capsys.readouterr().out
    for pattern in (r"Stop tokens: '<eos>' \(256\)", r"train prompt +\d+ .* 100.0%", "update", *patterns):
        assert re.search(pattern, shown), pattern
    assert not list(tmp_path.iterdir())
