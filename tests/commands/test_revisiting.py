"""A workdir is enough to name its run, and what was measured in it stays."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from support import PROMPTS, letters, lines, small_config, timeless_metrics, train, write_lines

import rlhf_jax
from rlhf_jax import UserError
from rlhf_jax.config.fields import complete, override
from rlhf_jax.main import main
from rlhf_jax.run import modes


@pytest.fixture
def workdir(shared_run, tmp_path):
    """A copy of a PPO run of three steps, which validated after each."""
    return shared_run("ppo").copy(tmp_path / "run")


@pytest.fixture
def other_rows(tmp_path):
    return write_lines(tmp_path / "other.jsonl", PROMPTS[5:10])


def test_each_step_evaluates_as_it_did_in_training_and_every_result_stays(workdir, other_rows):
    (workdir / "evaluation.json").write_text('{"step": 1}')  # as the first release left it
    logged = {row["step"]: row["validation/reward"] for row in timeless_metrics(workdir)}
    found = [rlhf_jax.evaluate(workdir), rlhf_jax.evaluate(workdir, step=2)]
    assert [(x["step"], x["reward"]) for x in found] == [(3, logged[3]), (2, logged[2])]
    other = f"--config.data.validation={other_rows}"
    assert main([f"--workdir={workdir}", "--mode=evaluate", other]) == 0

    kept = {x.parent.name: json.loads(x.read_text()) for x in workdir.glob("evaluations/*/evaluation.json")}
    latest = json.loads((workdir / "evaluation.json").read_text())
    assert kept == {"0-earlier": {"step": 1}, "1-step-3": found[0], "2-step-2": found[1], "3-step-3": latest}
    assert latest["kl"] != found[0]["kl"]
    assert "other.jsonl" in (workdir / "evaluations/3-step-3/settings.json").read_text()
    rows = lines(workdir / "evaluations/2-step-2/predictions/evaluate-validation/rows.jsonl")
    assert [row["row"] for row in rows] == list(range(5))
    assert [row["reward"] for row in rows] == pytest.approx(
        [np.mean(letters(row["completions"])) for row in rows]
    )
    assert np.mean([row["kl"] for row in rows]) == pytest.approx(found[1]["kl"])


@pytest.mark.slow
def test_every_mode_needs_only_the_workdir(one_device, workdir, capsys):
    final = (workdir / "export/model.safetensors").read_bytes()
    generate = ["--mode=generate", "--config.evaluation.responses_per_prompt=32"]  # enough for some to differ
    for flags in (["--mode=check"], ["--mode=plan"], generate, [*generate, "--step=1"]):
        assert main([f"--workdir={workdir}", *flags]) == 0
    assert len({x.read_text() for x in workdir.glob("evaluations/*/generations.jsonl")}) == 2
    assert main([f"--workdir={workdir}", "--mode=export", "--step=2"]) == 0
    assert (workdir / "export-step-2/model.safetensors").read_bytes() != final
    assert main([f"--workdir={workdir}"]) == 0
    assert (workdir / "export/model.safetensors").read_bytes() == final
    assert main([f"--workdir={workdir}", "--config.train.steps=4"]) == 0
    assert len(timeless_metrics(workdir)) == 4


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--mode=evaluate", "--step=7"], "no checkpoint of step 7. The steps that exist are: 1, 2, 3."),
        (["--step=2"], "give --from=WORKDIR@STEP"),
        (["--mode=export", "--from=x"], "--from is for training"),
        (["--workdir=nowhere"], "nowhere holds no run"),
    ],
)
def test_a_wrong_step_or_workdir_is_named(workdir, capsys, flags, message):
    assert main([f"--workdir={workdir}", *flags]) == 2
    assert message in capsys.readouterr().err


def test_what_was_given_in_python_is_asked_for_again(tmp_path):
    result = train(tmp_path, {"rewards": letters})
    with pytest.raises(UserError, match=r"data\.validation was given in Python"):
        rlhf_jax.evaluate(tmp_path)
    with pytest.raises(UserError, match=r"reward\.functions was given in Python"):
        rlhf_jax.evaluate(tmp_path, validation_data=PROMPTS[:5])
    found = rlhf_jax.evaluate(tmp_path, validation_data=PROMPTS[:5], rewards=letters)
    assert found["reward"] == result.summary["after"]["reward"]
    assert rlhf_jax.evaluate(small_config(), tmp_path, validation_data=PROMPTS[:5])["kl"] == found["kl"]


def test_an_edited_validation_file_is_noticed(workdir, other_rows, caplog):
    record = json.loads((workdir / "config.json").read_text())
    record["config"]["data"]["validation"] = str(other_rows)
    (workdir / "config.json").write_text(json.dumps(record))
    rlhf_jax.evaluate(workdir)
    assert "data.validation has other rows" in caplog.text


def test_an_evaluation_keeps_only_its_own_files_while_another_runs(workdir, monkeypatch):
    for name in ("evaluate-validation/answers.jsonl", "evaluate-test/samples.jsonl"):  # of the first release
        (old := workdir / "predictions" / name).parent.mkdir()
        old.write_text("{}\n")
    write = modes.write_json

    def overtaken(*args):
        monkeypatch.setattr(modes, "write_json", write)
        rlhf_jax.evaluate(workdir, step=2)
        write(*args)

    monkeypatch.setattr(modes, "write_json", overtaken)
    found = rlhf_jax.evaluate(workdir)
    for folder in (workdir, workdir / "evaluations/2-step-3"):
        rows = lines(folder / "predictions/evaluate-validation/rows.jsonl")
        assert np.mean([row["kl"] for row in rows]) == pytest.approx(found["kl"])
        assert not (folder / "predictions/evaluate-validation/answers.jsonl").exists()
    assert len(list(workdir.glob("evaluations/0-earlier/predictions/*/*"))) == 2


def test_a_mistaken_call_of_evaluate_is_named(workdir, tmp_path):
    with pytest.raises(UserError, match="a whole number for any `step=`"):
        rlhf_jax.evaluate(workdir, 2)
    config = rlhf_jax.load_config(workdir)
    with pytest.raises(UserError, match="holds no checkpoint"):
        rlhf_jax.evaluate(config, tmp_path / "typo", 2)
    with pytest.raises(UserError, match="typo does not exist"):
        rlhf_jax.evaluate(config, tmp_path / "typo")
    with pytest.raises(UserError, match=r"holds no checkpoint, but .*run does"):
        rlhf_jax.evaluate(config, workdir.parent)
    for mode in ("evaluate", "generate", "export"):
        assert (
            main(["--config=configs/ppo_tldr.py:tiny", f"--mode={mode}", f"--workdir={tmp_path}/typo"]) == 2
        )
    assert not (tmp_path / "typo").exists()


def test_a_model_is_evaluated_without_a_workdir(shared_run, tmp_path, monkeypatch):
    run = shared_run("ppo")
    monkeypatch.chdir(tmp_path)
    results = rlhf_jax.evaluate(rlhf_jax.load_config(run.workdir))
    assert results == pytest.approx(run.summary["before"] | {"step": 0}, abs=1e-5)
    assert not list(tmp_path.iterdir())


def test_a_relative_path_means_the_file_that_the_run_read(tmp_path, monkeypatch):
    for name in ("project/run", "project/data/a", "project/hub", "other"):
        (tmp_path / name).mkdir(parents=True)
    for name in ("project/q.csv", "project/data/a/x.csv", "other/q.csv"):
        (tmp_path / name).touch()
    data = {"train": "q.csv", "validation": "data/*/x.csv", "test": "hub:some/set"}
    saved = {
        "format": 1,
        "directory": str(tmp_path / "project"),
        "config": {"algorithm": "sft", "data": data},
    }
    (tmp_path / "project/run/config.json").write_text(json.dumps(saved))
    monkeypatch.chdir(tmp_path / "other")
    found = rlhf_jax.load_config("../project/run").data
    assert [found[x] for x in data] == [
        f"{tmp_path}/project/q.csv",
        f"{tmp_path}/project/data/*/x.csv",
        data["test"],
    ]
    monkeypatch.chdir(shutil.copytree(tmp_path / "project", tmp_path / "copy"))
    assert rlhf_jax.load_config("run").data.train == "q.csv"


def test_a_workdir_that_cannot_be_looked_at_is_named(tmp_path, monkeypatch):
    def exists(path, real=Path.exists):
        if path.parent == tmp_path / "bucket":
            raise ImportError("no gcsfs")
        return real(path)

    with pytest.raises(UserError, match="cannot be made"):
        train(tmp_path / ("x" * 300))
    monkeypatch.setattr(Path, "exists", exists)
    for call in (train, rlhf_jax.evaluate):
        with pytest.raises(UserError, match="needs another package"):
            call(tmp_path / "bucket")


def test_a_misspelt_value_of_the_users_is_noticed(caplog):
    config = small_config(user={"length_cost": 0.1, "length_costs": 0.2})
    override(complete(config), {"user.length_cost": 0.3, "user.alpha": 1})
    assert not caplog.text
    override(config, {"user.lenght_cost": 0.3})
    assert "Did you mean user.length_cost?" in caplog.text


def test_settings_with_a_critic_that_the_checkpoint_lacks_only_generate(shared_run, tmp_path, other_rows):
    workdir = shared_run("sft").copy(tmp_path / "run")
    config = small_config("ppo", data={"train": other_rows, "validation": other_rows})
    with pytest.raises(UserError, match=r"has no critic, .* that trained it, 'sft'"):
        modes.export(config, workdir)
    with pytest.raises(UserError, match="has no critic"):
        rlhf_jax.evaluate(config, workdir, rewards=letters)
    modes.generate(config, workdir)
    assert lines(workdir / "generations.jsonl")
