"""Runs that could go wrong without a word: divergence, idle settings and signals."""

import os
import shutil
import signal

import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
from support import OFFLINE, PAIRS, PROMPTS, lines, parts, read_checkpoint, small_config, train, write_lines

from rlhf_jax import DivergenceError, Policy, Term, UserError
from rlhf_jax.config.checks import without_effect
from rlhf_jax.main import main
from rlhf_jax.report.symptoms import SymptomMonitor


@pytest.mark.slow
@pytest.mark.parametrize("algorithm", ["ppo", "sft"])
def test_a_huge_learning_rate_ends_with_status_1_and_no_export(tmp_path, capsys, algorithm):
    config = tmp_path / "small.py"
    config.write_text(f"import support\ndef get_config(): return support.small_config({algorithm!r})")
    data = write_lines(tmp_path / "rows.jsonl", PAIRS if algorithm in OFFLINE else PROMPTS)
    flags = [f"--config={config}", f"--config.data.train={data}", f"--config.data.validation={data}"]
    flags += ["--config.optimizer.learning_rate=1e30", "--noconfig.evaluation.before"]
    assert main([*flags, f"--workdir={tmp_path / 'run'}"]) == 1
    assert "diverged at step 1" in capsys.readouterr().err
    assert not list(tmp_path.glob("run/export*")) and not list(tmp_path.glob("run/checkpoints/*"))


def test_a_run_without_one_finite_update_has_diverged(tmp_path):
    with pytest.raises(DivergenceError, match="3 updates in a row"):
        train(tmp_path, {"optimizer": optax.sgd(1e30)}, algorithm="sft")


def test_weights_that_give_no_finite_loss_are_not_exported(tmp_path):
    def fails_on_question_marks(now, batch):
        question_mark = ord("?") - ord("!")  # the tiny tokenizer's first token is "!"
        return jnp.where(batch.sequences.response == question_mark, jnp.nan, -now.logprobs)

    hooks = {
        "loss_terms": {"sft": fails_on_question_marks},
        "validation_data": [{"prompt": "a", "completion": "?"}],
    }
    with pytest.raises(DivergenceError, match="`loss` on held-out data is nan"):
        train(tmp_path, hooks, algorithm="sft", evaluation={"before": False})
    assert not (tmp_path / "export").exists()


def test_a_checkpoint_with_huge_weights_is_not_exported(shared_run, tmp_path, capsys):
    workdir = shared_run("sft").copy(tmp_path / "run")
    state = read_checkpoint(workdir, 3)
    state["trained"] = jax.tree.map(lambda weight: 1e30 * weight, state["trained"])
    with ocp.PyTreeCheckpointer() as checkpointer:
        checkpointer.save(workdir / "checkpoints/3/default", state, force=True)
    shutil.rmtree(workdir / "export")
    assert main([f"--workdir={workdir}", "--mode=export"]) == 1
    assert "diverged by step 3" in capsys.readouterr().err and not (workdir / "export").exists()


def test_a_loss_that_explodes_is_warned_of():
    def warnings(**more):
        monitor = SymptomMonitor({"min_new_tokens": 0, "max_new_tokens": 1})
        return [
            x for i, loss in enumerate([5.6, 9, 3e5]) for x in monitor.see({"step": i, "loss": loss, **more})
        ]

    assert "At step 2, the loss has risen from 5.6" in warnings()[0] and not warnings(kl_coef=0.1)


@pytest.mark.parametrize("algorithm", ["ppo", pytest.param("coati", marks=pytest.mark.slow)])
def test_a_value_coefficient_of_zero_trains(tmp_path, algorithm):
    train(tmp_path, algorithm=algorithm, **{f"{algorithm}.value_coef": 0.0, "evaluation.before": False})
    first = lines(tmp_path / "metrics.jsonl")[0]
    assert first["loss"] == first["loss/policy"] and first["loss/value"] > 0 and "value" in first


def test_the_validation_loss_is_that_of_the_users_terms(tmp_path):
    term = Term(lambda now, batch: 7 + 0 * now.logprobs, 0.5)
    after = train(tmp_path, {"loss_terms": {"preference": term}}, algorithm="dpo").summary["after"]
    assert after["loss"] == pytest.approx(3.5) and after["accuracy"] == 0.5


@pytest.mark.parametrize(
    ("settings", "said"),
    [
        ({"ppo": {"lam": 0.5, "advantage_estimator": "a.py:f"}}, "ppo.lam has no effect with an advantage_"),
        ({"algorithm": "grpo", "grpo.stop_kl": 0.1}, "grpo.stop_kl has no effect with one update"),
        ({"optimizer.custom": optax.sgd(1.0)}, "optimizer.learning_rate"),
    ],
)
def test_a_setting_without_effect_is_named(settings, said):
    [message] = without_effect(small_config(**settings))
    assert said in message and not list(without_effect(small_config()))


def test_ids_without_a_token_are_never_sampled_and_the_trainer_agrees():
    with parts(**{"model.name": "tiny-random:gpt2,vocab_size=400", "generation.top_k": 399}) as p:
        batch, _, metrics, _ = p.collect()
    assert 200 < batch.sequences.response.max() < 264 and metrics["sampler_gap"] < 1e-5
    assert metrics["entropy"].max() < np.log(264)


def test_mistakes_in_loading_a_model_are_named_at_once(tmp_path):
    with pytest.raises(UserError, match="no generation setting 'temprature'"):
        Policy.from_pretrained("tiny-random:gpt2", temprature=0.5)
    with pytest.raises(UserError, match="has not exported"):
        Policy.from_pretrained(tmp_path / "export")


def test_a_file_with_two_functions_runs_once(tmp_path, capsys):
    file = tmp_path / "two.py"
    file.write_text("print('loading')\ndef a(completions): ...\ndef b(completions): ...")
    with parts(**{"reward.functions": (f"{file}:a", f"{file}:b"), "evaluation.metrics": (f"{file}:a",)}):
        assert capsys.readouterr().out.count("loading") == 1


def test_a_signal_is_answered_at_once_and_sigterm_ends_a_sweep(tmp_path, capfd):
    def terminate(*_):
        os.kill(os.getpid(), signal.SIGTERM)
        assert "SIGTERM: stopping" in capfd.readouterr().err

    assert train(tmp_path / "a", {"on_step": terminate}).stopped == "SIGTERM"
    with pytest.raises(SystemExit, match="143"):
        train(tmp_path / "b")


def test_a_checkpoint_is_no_workdir(tmp_path, capsys):
    (tmp_path / "checkpoints" / "4").mkdir(parents=True)
    (tmp_path / "config.json").write_text("{}")
    assert (
        main(["--config=configs/sft_tldr.py:tiny", f"--workdir={tmp_path}/checkpoints/4", "--mode=evaluate"])
        == 2
    )
    assert "is a part of the run" in capsys.readouterr().err and not list(tmp_path.glob("checkpoints/4/*"))
