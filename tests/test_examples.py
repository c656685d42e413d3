"""The examples learn, and the outside algorithm gets all that a shipped one has."""

import json
import runpy
import shutil

import numpy as np
import pytest
from support import PROMPTS, ROOT, lines, small_config, timeless_metrics

import rlhf_jax
from rlhf_jax import Experience
from rlhf_jax.advantages import KLPenalty
from rlhf_jax.arrays.batch import Sequences
from rlhf_jax.logprobs import k1
from rlhf_jax.main import main

REINFORCE = f"{ROOT}/examples/reinforce_pp.py:reinforce_pp"


@pytest.mark.parametrize("devices", [1, pytest.param(4, marks=pytest.mark.slow)])
def test_the_grpo_loop_learns(tmp_path, devices):
    train = runpy.run_path(ROOT / "examples" / "grpo_loop.py")["train"]
    rewards = train("tiny-random:gpt2", tmp_path, steps=25, learning_rate=1e-2, devices=devices)
    assert rewards[0] < 0.2 and np.mean(rewards[-3:]) > 0.6
    assert (tmp_path / "model.safetensors").exists()


def reinforce(workdir, on_step=None, **overrides):
    config = small_config("grpo", mesh={"data": 1, "fsdp": 4}, model={"trained_blocks": None})
    settings = {"reinforce_pp": {"group_baseline": True}, "optimizer.learning_rate": 1e-2, "kl.coef": 0.01}
    settings |= {"train": {"steps": 30, "batch_size": 16, "checkpoint_every": 10}, "algorithm": REINFORCE}
    config = rlhf_jax.config.fields.override(config, settings | overrides)
    return rlhf_jax.train(config, workdir, train_data=PROMPTS, validation_data=PROMPTS, on_step=on_step)


@pytest.mark.slow
def test_reinforce_learns_on_four_devices_and_is_recorded_reported_and_resumed(tmp_path):
    unbroken = reinforce(workdir := tmp_path / "unbroken")
    assert unbroken.summary["after"]["reward"] > 3 * unbroken.summary["before"]["reward"] > 0
    assert {"return", "clip_fraction", "kl"} <= lines(workdir / "metrics.jsonl")[0].keys()
    assert json.loads((workdir / "config.json").read_text())["config"]["reinforce_pp"]["clip"] == 0.2
    assert "reinforce_pp.group_baseline" in (workdir / "report.html").read_text()

    shutil.copytree(workdir, tmp_path / "resumed", ignore=shutil.ignore_patterns("30", "export*"))
    steps = []
    resumed = reinforce(tmp_path / "resumed", lambda metrics, _: steps.append(metrics["step"]))
    assert steps == list(range(21, 31))
    assert timeless_metrics(resumed.workdir) == timeless_metrics(workdir)
    assert resumed.summary == unbroken.summary

    with pytest.raises(rlhf_jax.UserError, match=r"reinforce_pp\.clip was 0\.2 and is now 0\.3"):
        reinforce(workdir, **{"reinforce_pp.clip": 0.3})


def test_reinforces_advantages_are_whitened_discounted_returns():
    example = runpy.run_path(ROOT / "examples" / "reinforce_pp.py")
    mask, zeros = np.array([[[True, True], [True, False]]]), np.zeros((1, 2, 2), np.float32)
    batch = Experience(
        Sequences(None, None, None, mask, mask),
        scores=np.array([[4.0, 1.0]]),
        token_scores=zeros,
        logprobs=zeros,
        ref_logprobs=zeros - 1,
    )
    batch, _ = example["add_advantages"](batch, example["Settings"](gamma=0.5), KLPenalty(0.5, k1))
    returns = np.array([-0.5 + 0.5 * 3.5, 3.5, 0.5])
    np.testing.assert_allclose(batch.returns[mask], returns)
    np.testing.assert_allclose(
        batch.advantages[mask], (returns - returns.mean()) / returns.std(ddof=1), rtol=1e-4
    )


@pytest.mark.parametrize(
    ("flags", "status", "shown"),
    [
        ("--config.reinforce_pp.clip=0.3", 0, "Estimated memory per device"),
        ("--config.reinforce_pp.gamma=2", 2, "reinforce_pp.gamma is 2.0, but must be from 0 to 1"),
        ("--config.reinforce_pp.clips=2", 2, "Did you mean reinforce_pp.clip?"),
        ("--config.reinforce_pp.minibatches=3", 2, "reinforce_pp.minibatches = 3 does not divide"),
        ("--config.grpo.clip=0.3", 2, "the algorithm 'reinforce_pp' does not read it"),
        (
            "--config.reinforce_pp.group_baseline --config.generation.responses_per_prompt=1",
            2,
            "needs generation.",
        ),
    ],
)
def test_reinforce_has_flags_checks_and_a_plan(capsys, flags, status, shown):
    command = ["--config=configs/grpo_gsm8k.py:tiny", "--mode=plan", *flags.split()]
    assert main([*command, f"--config.algorithm={REINFORCE}"]) == status
    assert shown in "".join(capsys.readouterr())
