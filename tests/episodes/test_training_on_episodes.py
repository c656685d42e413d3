"""Real, tiny models on episodes: the sampler against the trainer, losses by hand, and whole runs."""

import dataclasses
import json
import shutil

import jax
import numpy as np
import pytest
from scripted import multiply
from support import (
    PROMPTS,
    ROOT,
    assert_close,
    assert_equal,
    grads_of,
    lines,
    nudged,
    parts,
    small_config,
    timeless_metrics,
    train,
)
from talk import SETTINGS, Talk, Uneven

import rlhf_jax
from rlhf_jax import Feedback, Policy, UserError
from rlhf_jax.core import online
from rlhf_jax.main import main
from rlhf_jax.run import modes
from rlhf_jax.run.modes import check
from rlhf_jax.tasks import directory


@pytest.mark.slow
def test_sampler_and_trainer_agree_and_ppo_matches_a_calculation_by_hand():
    ppo = {
        "gamma": 0.9,
        "lam": 0.8,
        "whiten_advantages": False,
        "value_clip": None,
        "value_coef": 0.5,
        "extra_slot": False,
    }
    with parts(**SETTINGS | {"environment.factory": Uneven, "ppo": ppo, "kl.coef": 0.1}) as p:
        state = p.state.replace(trained=nudged(p.state.trained))
        rows, key = p.data.batch(range(4)), jax.random.key(1)
        recomputing = dataclasses.replace(p.trainer, recompute_logprobs=True)
        rollout = online.collect(recomputing, p.frozen, state.trained, rows, key, step=0)
        measured, transcripts = rollout.batch, rollout.completions.transcripts
        assert not measured.logprobs_from_sampler
        assert_close(measured.sampler_logprobs, measured.logprobs * measured.mask, 1e-5)
        assert {x.turns for x in transcripts} >= {2, 3} and all(x.start for x in transcripts)

        collected, trained = p.collect(state), nudged(state.trained, 0.005, seed=1)
        now = jax.jit(lambda w, b: (lambda x: (x.logprobs, x.values))(p.trainer.forward(p.frozen, w, b)))
        (logprobs, values), b = jax.device_get((now(trained, collected.batch), collected.batch))
        loss = grads_of(p, trained, collected.batch)[1]["loss"]
    losses = []
    for at, sample in zip(np.ndindex(b.scores.shape), collected.samples, strict=True):
        own = sample["episode"]["start"] + np.flatnonzero(sample["episode"]["trained"])
        assert np.flatnonzero(b.mask[at]).tolist() == own.tolist()
        rewards = b.token_scores[at][own] - 0.1 * (b.logprobs - b.ref_logprobs)[at][own]
        rewards[-1] += b.scores[at]
        assert b.token_scores[at][own].sum() == pytest.approx(sample["reward"] - b.scores[at], abs=1e-5)
        old = np.append(b.values[at][own], 0)
        deltas = rewards + 0.9 * old[1:] - old[:-1]
        gains = np.array([deltas[t:] @ 0.72 ** np.arange(len(own) - t) for t in range(len(own))])
        np.testing.assert_allclose(b.advantages[at][own], gains, atol=1e-4)
        ratio = np.exp(logprobs - b.logprobs)[at][own]
        policy = np.maximum(-gains * ratio, -gains * ratio.clip(0.8, 1.2))
        losses += list(policy + 0.5 * 0.5 * (values[at][own] - gains - old[:-1]) ** 2)
    assert loss == pytest.approx(np.mean(losses), abs=1e-5)
    assert collected.metrics["length"].sum() == len(losses)


@pytest.mark.slow
@pytest.mark.parametrize("limit", [400, None])
def test_no_later_step_compiles_whatever_the_environment_writes(tmp_path, limit):
    lengths = (n for longest in (3, 300, 90) for n in np.linspace(0, longest, 8, dtype=int))

    class Growing(Talk):
        def reset(self, level):
            self.length = next(lengths, 0)
            return super().reset(0) + "?" * self.length

        def __call__(self, message):  # the first step's episodes have one turn
            return Feedback("!" * (self.length % 30), reward=len(message["content"]), done=self.length <= 3)

    settings = SETTINGS | {"data.max_prompt_length": limit, "environment.factory": Growing}
    settings |= {"model.name": "tiny-random:llama,max_position_embeddings=600", "evaluation.before": False}
    train(tmp_path, algorithm="grpo", **settings)
    steps = [x for x in lines(tmp_path / "metrics.jsonl") if "time/compile" in x]
    assert [x["time/compile"] > 0 for x in steps] == [True, False, False]
    assert steps[0]["turns"] == 1 < steps[1]["turns"]


@pytest.mark.slow
def test_dr_grpo_divides_by_the_token_limit_however_the_prompts_differ():
    settings = SETTINGS | {"environment.factory": Uneven, "grpo.reduction": "dr_grpo"}
    with parts(algorithm="grpo", **settings) as p:
        policy = p.trainer.roles.policy(p.frozen, p.state.trained)
        batch = online.generate(p.trainer, policy, p.data.batch(range(4)), jax.random.key(1), step=0).batch
        assert batch.mask.shape[-1] > 72
        assert_close(p.trainer.terms["policy"].weights(batch), batch.mask / (8 * 72))


def test_the_extra_slot_follows_only_the_last_turn():
    found = rlhf_jax.advantages.with_extra_slot(np.array([[0, 1, 0, 1, 0, 0], [0] * 6, [1] * 6]))
    assert found.tolist() == [[0, 1, 0, 1, 1, 0], [0] * 6, [1] * 6]


@pytest.mark.slow
def test_rows_devices_and_layouts_change_no_episode():
    def episodes(**settings):
        with parts(**SETTINGS, **{"generation.responses_per_prompt": 6}, **settings) as p:
            policy, rows = p.trainer.roles.policy(p.frozen, p.state.trained), p.data.batch(range(5))
            return jax.device_get(online.generate(p.trainer, policy, rows, jax.random.key(1), step=0).batch)

    expected = episodes()
    for settings in ({"train.rollout_microbatch_size": 2}, {"mesh": {"data": 1, "fsdp": 2, "tensor": 2}}):
        found = episodes(**settings)
        assert_equal((found.sequences, found.finished), (expected.sequences, expected.finished))
        assert_close(found.logprobs, expected.logprobs)


@pytest.mark.slow
def test_a_run_on_four_devices_resumes_exactly(tmp_path):
    settings = SETTINGS | {
        "algorithm": "grpo",
        "mesh": {"data": 2, "fsdp": 2},
        "train": {"steps": 4, "checkpoint_every": 2},
    }
    unbroken = train(tmp_path / "unbroken", **settings)
    shutil.copytree(unbroken.workdir, tmp_path / "resumed", ignore=shutil.ignore_patterns("4", "export*"))
    resumed = train(tmp_path / "resumed", **settings)
    assert_equal(resumed.state, unbroken.state)
    metrics = timeless_metrics(resumed.workdir)
    assert metrics == timeless_metrics(unbroken.workdir) and all(x["update_norm"] > 0 for x in metrics)


@pytest.mark.slow
@pytest.mark.parametrize("algorithm", ["nlpo", f"{ROOT}/examples/reinforce_pp.py:reinforce_pp"])
def test_other_methods_train_on_the_models_tokens(algorithm):
    with parts(**SETTINGS, algorithm=algorithm) as p:
        batch = p.collect().batch
        assert (batch.sequences.response_mask & ~batch.mask).any()
        expected, metrics = grads_of(p, p.state.trained, batch)
        assert metrics["ratio"] == pytest.approx(1, abs=1e-4)
        noise = np.where(batch.mask, 0, 3.0)
        assert_equal(
            grads_of(p, p.state.trained, batch.replace(logprobs=batch.logprobs - noise))[0], expected
        )


@pytest.mark.slow
def test_every_mode_runs_episodes_and_an_environment_needs_no_data(tmp_path, capsys):
    class Alone(Talk):
        def reset(self, seed):
            return f"<b>{seed % 10}" + super().reset(0)

    settings = SETTINGS | {
        "data": {"train": None, "validation": None},
        "evaluation.max_rows": 4,
        "train.steps": 1,
    }
    config = small_config("grpo", **settings | {"environment.factory": Alone, "evaluation.distinct": True})
    result = rlhf_jax.train(config, tmp_path, environment_factory=Alone)
    after = result.summary["after"]
    assert after["turns"] > 1 and after["reward"] == pytest.approx(
        after["reward/Alone"] + after["reward/turns"]
    )
    assert rlhf_jax.evaluate(tmp_path, environment_factory=Alone)["reward"] == pytest.approx(after["reward"])
    page = (tmp_path / "report.html").read_text()
    assert 'class="given"' in page and "Tool failures" in page and "&lt;b&gt;" in page
    modes.generate(config, tmp_path)
    generated = lines(tmp_path / "generations.jsonl")
    assert (
        np.mean([sum(m["role"] == "assistant" for m in x["episode"]["messages"]) for x in generated])
        == after["turns"]
    )
    config.log.quiet = False
    check(config, tmp_path)
    assert "]]\n\nUser: " in capsys.readouterr().out
    policy = Policy.from_pretrained(tmp_path / "export", stop_tokens=tuple(range(40)))
    [[first, second]] = policy.episodes(
        [{"seed": 3}], environment_factory=Alone, responses_per_prompt=2, max_turns=2
    )
    assert first.prompt == [{"role": "user", "content": "<b>3"}] and first.ids != second.ids
    assert first.environment.texts == [x["content"] for x in first.messages if x["role"] == "assistant"]


@pytest.mark.slow
def test_the_tiny_recipe_runs(one_device, tmp_path):
    assert (
        main(["--config=configs/grpo_tools.py:tiny", f"--workdir={tmp_path}", "--config.train.steps=1"]) == 0
    )
    assert json.loads((tmp_path / "summary.json").read_text())["after"]["turns"] == 1
    assert "<tool_call>" in Policy.from_pretrained(tmp_path / "export").tokenizer.chat_template


def test_the_directory_holds_out_people_and_rewards_only_the_final_answer():
    train, validation = ({x["name"] for x in directory.questions(split)} for split in ("train", "validation"))
    assert (len(train), len(validation)) == (256, 32) and not train & validation
    endings = [
        ("assistant", "It is 123."),
        ("assistant", "123 or 124"),
        ("tool", "123"),
        ("assistant", "1234"),
    ]
    assert directory.correct([[{"role": r, "content": x}] for r, x in endings], [123] * 4) == [1, 0, 0, 0]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"environment.max_turns": 2}, "no effect without environment.tools"),
        ({"environment.tools": multiply, "algorithm": "dpo"}, "does not read it"),
        (SETTINGS | {"evaluation.win_rate": True}, "evaluation.win_rate is for single turns"),
        ({"environment.tools": multiply, "model.chat_template": "tools"}, "its prompt and tools exceed"),
        ({"model.chat_template": "none.jinja"}, "must be 'tools' or a Jinja file"),
    ],
)
def test_a_config_that_cannot_run_is_refused(tmp_path, settings, message):
    with pytest.raises(UserError, match=message):
        rlhf_jax.train(small_config(**settings), tmp_path, train_data=PROMPTS)
