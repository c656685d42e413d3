"""Whole runs: their files, hooks and failures."""

import json
import logging
import re
import struct
from collections import Counter

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from support import (
    PROMPTS,
    assert_equal,
    letters,
    lines,
    parts,
    saved_steps,
    small_config,
    timeless_metrics,
    train,
)

import rlhf_jax
from rlhf_jax import DivergenceError, Term, UserError
from rlhf_jax.main import main


@pytest.mark.parametrize("devices", [1, pytest.param(8, marks=pytest.mark.slow)])
def test_the_tiny_recipe_runs_from_the_command_line(tmp_path, monkeypatch, capsys, devices):
    if jax.device_count() < devices:
        pytest.skip("needs 8 devices")
    monkeypatch.chdir(tmp_path)
    assert main(["--config=configs/ppo_tldr.py:tiny", *["--config.mesh.data=1"] * (devices == 1)]) == 0
    [workdir] = (tmp_path / "runs").iterdir()

    metrics = lines(workdir / "metrics.jsonl")
    assert [row["step"] for row in metrics] == list(range(1, 11))
    assert all(
        np.isfinite([row[name] for name in ("loss", "time/step", "reward", "kl")]).all() for row in metrics
    )
    summary = json.loads((workdir / "summary.json").read_text())
    for name in ("reward", "kl", "rouge1", "length", "copied"):
        assert all(
            np.isfinite([summary[when][name], summary[when][f"{name}_stderr"]]).all()
            for when in ("before", "after")
        )
    samples = lines(workdir / "samples.jsonl")
    assert Counter(row["step"] for row in samples) == {1: 32, 10: 32}
    assert np.mean([row["reward"] for row in samples[:32]]) == pytest.approx(metrics[0]["reward"])
    record = json.loads((workdir / "config.json").read_text())
    assert (
        record["format"] == 2
        and len(record["devices"]) == devices
        and record["versions"]["jax"] == jax.__version__
    )
    assert scalars(workdir, "reward") == pytest.approx([row["reward"] for row in metrics])

    shown = capsys.readouterr().out
    assert re.search(r"step 10/10  reward \S+  kl \S+ .* left", shown) and re.search(r"before +after", shown)
    assert "240 prompts, 240 prompts cut" in shown and not re.search("[\x00-\x09\x0b-\x1f]", shown)


def scalars(workdir, tag):
    from tensorboardX.proto.event_pb2 import Event

    [file] = (workdir / "tensorboard").iterdir()
    data, values = file.read_bytes(), []
    while data:
        size = struct.unpack("<Q", data[:8])[0]
        values += [
            v.simple_value for v in Event.FromString(data[12 : 12 + size]).summary.value if v.tag == tag
        ]
        data = data[16 + size :]
    return values


@pytest.mark.slow
def test_no_shape_compiles_twice(tmp_path, caplog):
    """Prompt lengths and the KL coefficient change at every step, and evaluation ends on a short batch."""
    if jax.device_count() < 4:
        pytest.skip("needs 4 devices")
    seen = {}

    def watching(completions, trainer_state):
        seen.setdefault(trainer_state.global_step, len(caplog.records))
        return letters(completions)

    settings = {
        "train.steps": 10,
        "train.checkpoint_every": 1,
        "kl": {"controller": "fixed_gain", "target": 1e-6},
        "mesh": {"data": 2, "fsdp": 2},
    }
    with jax.log_compiles(), caplog.at_level(logging.WARNING, "jax"):
        train(tmp_path, {"rewards": watching}, **settings)

    def compiled(records):
        return Counter(m[1] for r in records if (m := re.match(r"Compiling jit\((\w+)\)", r.getMessage())))

    names = compiled(caplog.records)
    assert [names[name] for name in ("sample", "compute_advantages", "_scan_minibatches")] == [1] * 3
    assert 1 <= names["_forward"] <= 2  # validation never takes the sampler's log-probs
    assert not compiled(caplog.records[seen[1] :])
    assert len({row["kl_coef"] for row in lines(tmp_path / "metrics.jsonl")}) == 10


@pytest.mark.slow
def test_every_validation_row_counts_once_and_errors_are_over_prompts(tmp_path):
    hooks = {"validation_data": PROMPTS * 2, "test_data": PROMPTS[:1], "rewards": lambda level: level}
    config = small_config()
    summary = rlhf_jax.train(config, tmp_path, train_data=PROMPTS, **hooks).summary
    assert config == small_config()  # the arguments are not written into the caller's config
    assert summary["after"]["reward"] == 6
    assert summary["after"]["reward_stderr"] == pytest.approx(np.std(range(13), ddof=1) / np.sqrt(13))
    assert summary["test"]["reward"] == 0 and np.isnan(summary["test"]["reward_stderr"])


@pytest.mark.slow
def test_estimators_and_the_optimizer_can_be_replaced(tmp_path):
    def total_reward(rewards, values, mask):
        return jnp.zeros_like(rewards), jnp.broadcast_to(rewards.sum(-1, keepdims=True), rewards.shape)

    hooks = {
        "rewards": lambda prompts: [1.0] * len(prompts),
        "advantage_estimator": total_reward,
        "kl_estimator": lambda logprobs, ref_logprobs: jnp.zeros_like(logprobs).at[..., 0].set(10),
        "loss_terms": {"returns": Term(lambda now, batch: batch.returns, coef=0)},
        "optimizer": optax.set_to_zero(),
    }
    result = train(tmp_path, hooks, **{"kl.coef": 0.02})
    for row in lines(tmp_path / "metrics.jsonl"):
        assert row["returns"] == pytest.approx(1 - 0.02 * 10) and row["loss/policy"] == 0
        assert row["grad_norm"] > 0 and "learning_rate" not in row
    with parts() as p:
        assert_equal(result.state.trained, p.state.trained)


ABLATION = """
import optax
from rlhf_jax import Term, advantages, logprobs

exact_kl = Term(lambda now, batch: now.map_logits(logprobs.exact_kl, ["policy", "reference"]), coef=100.0)
def policy(now, batch): return -now.logprobs * batch.advantages
def monte_carlo(rewards, values, mask): return advantages.gae(rewards, values, mask, lam=1.0)
def squared(logprobs, ref_logprobs): return (logprobs - ref_logprobs) ** 2 / 2
def optimizer(): return optax.adam(3e-3)
"""


@pytest.mark.slow
def test_an_exact_kl_term_named_in_the_config_holds_the_policy_back(tmp_path):
    file = tmp_path / "ablation.py"
    file.write_text(ABLATION)
    settings = {
        "train.steps": 12,
        "evaluation.before": False,
        "ppo.advantage_estimator": f"{file}:monte_carlo",
        "kl.estimator": f"{file}:squared",
        "optimizer.custom": f"{file}:optimizer",
    }
    free = train(tmp_path / "free", **settings, **{"train.loss_terms": f"{file}:policy"})
    held = train(
        tmp_path / "held", **settings, **{"train.loss_terms": (f"{file}:policy", f"{file}:exact_kl")}
    )
    assert held.summary["after"]["kl_k3"] < free.summary["after"]["kl_k3"] / 3
    last = lines(held.workdir / "metrics.jsonl")[-1]
    assert last["loss/exact_kl"] > 0 and "clip_fraction" not in last


@pytest.mark.slow
@pytest.mark.parametrize(
    ("hooks", "message"),
    [
        (
            {"loss_terms": {"mine": lambda now, _: now.logprobs.mean()}},
            r"`mine` gave loss/mine of shape \(\)",
        ),
        ({"loss_terms": {"mine": lambda now, _: now.nothing}}, r"raised AttributeError.*test_runs.py, line"),
        (
            {"loss_terms": {"ratio": Term(lambda now, _: now.logprobs, coef=0)}},
            "logs `ratio`, a name that is",
        ),
        (
            {"loss_terms": [lambda now, _: now.logprobs, lambda now, _: now.values]},
            "two terms called `lambda`",
        ),
        ({"kl_estimator": lambda ours, theirs: ours.sum(-1)}, r"kl.estimator must return 1 array"),
        ({"advantage_estimator": lambda rewards, values, mask: rewards}, "must return 2 array"),
        ({"optimizer": lambda: 1 / 0}, "optimizer.custom: `lambda` raised ZeroDivisionError"),
    ],
)
def test_a_hook_that_does_not_fit_is_refused(tmp_path, hooks, message):
    with pytest.raises(UserError, match=message):
        train(tmp_path, hooks, evaluation={"before": False})


@pytest.mark.slow
def test_epochs_k3_beams_and_stop_strings_in_training(tmp_path):
    generation = {"beams": 2, "stop_strings": ("e",)}
    train(tmp_path, generation=generation, **{"train.epochs": 0.5, "kl.estimator": "k3"})
    assert [row["updates"] for row in lines(tmp_path / "metrics.jsonl")] == [4, 4]  # 13 x 0.5 / 4 steps
    first, second, *_ = samples = lines(tmp_path / "samples.jsonl")
    assert first["prompt"] == second["prompt"] and not any("e" in row["completion"] for row in samples)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("hooks", "diagnosis"),
    [
        ({"loss_terms": {"mine": lambda now, batch: jnp.log(now.logprobs)}}, "but not loss/mine"),
        ({"loss_terms": {"mine": lambda now, batch: jnp.sqrt(now.logprobs * 0)}}, "but not its gradient"),
        ({"kl_estimator": lambda ours, theirs: ours * jnp.nan}, "non-finite advantages, returns"),
        ({"optimizer": optax.scale(jnp.inf)}, "but not the optimizer's update"),
    ],
)
def test_a_run_of_non_finite_updates_stops_with_a_diagnosis(tmp_path, hooks, diagnosis):
    with pytest.raises(DivergenceError, match=f"step 2: 8 updates in a row.*{diagnosis}"):
        train(tmp_path, hooks, evaluation={"before": False}, train={"checkpoint_every": 1})
    assert saved_steps(tmp_path) == [1]
    assert [(row["updates"], row["loss"]) for row in lines(tmp_path / "metrics.jsonl")] == [(0, None)] * 2


@pytest.mark.slow
def test_a_failing_reward_leaves_a_checkpoint_that_the_mended_one_resumes(tmp_path):
    def reward(completions, trainer_state):
        return [np.nan if broken and trainer_state.global_step == 2 else x for x in letters(completions)]

    broken = True
    with pytest.raises(UserError, match=r"`reward` returned nan for row 0 of the batch \(data.train\[\d+\]"):
        train(tmp_path / "mended", {"rewards": reward}, **{"train.checkpoint_every": 1})
    assert saved_steps(tmp_path / "mended")[-1] == 2
    broken = False
    mended, clean = (train(tmp_path / name, {"rewards": reward}) for name in ("mended", "clean"))
    assert_equal(mended.state, clean.state)
    assert timeless_metrics(mended.workdir) == timeless_metrics(clean.workdir)


def test_a_filtered_sampler_is_warned_of_and_shows_in_the_gap(caplog):
    with parts(**{"generation.top_k": 5}) as p:
        assert p.collect().metrics["sampler_gap"] > 1
    assert "biased" in caplog.text


def test_the_count_of_trained_weights_leaves_out_target_networks(tmp_path, capsys, monkeypatch):
    """NLPO trains the same weights as PPO, and also keeps a lagged copy of the policy."""
    monkeypatch.setattr("rlhf_jax.core.loop.Loop.run", lambda self, frozen, state, callbacks: state)
    for algorithm in ("ppo", "nlpo"):
        train(tmp_path / algorithm, algorithm=algorithm, **{"log.quiet": False, "evaluation.before": False})
    ppo, nlpo = re.findall(r"Training ([\d,]+) weights", capsys.readouterr().out)
    assert ppo == nlpo
