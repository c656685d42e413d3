"""A branch goes on from a checkpoint of another run, which it leaves untouched."""

import hashlib
import json
import shutil
from pathlib import Path

import optax
import pytest
from shared_runs import ADAPTIVE
from support import (
    PROMPTS,
    ROOT,
    assert_close,
    assert_equal,
    by_name,
    read_checkpoint,
    saved_steps,
    small_config,
    timeless_metrics,
    train,
)

from rlhf_jax import UserError
from rlhf_jax.main import _config_and_workdir, _parser, main
from rlhf_jax.run.branches import Parent, pending
from rlhf_jax.workdir import checkpoints


def contents(folder):
    return {
        x: (hashlib.sha256(x.read_bytes()).digest(), x.stat().st_mtime_ns)
        for x in folder.rglob("*")
        if x.is_file()
    }


@pytest.fixture
def parent(shared_run):
    return shared_run("ppo")


def branch_from(parent, step, workdir, **changes):
    return parent.train(workdir, {"start_from": f"{parent.workdir}@{step}"}, **changes)


@pytest.mark.slow
@pytest.mark.parametrize(("algorithm", "measured_before_the_update"), [("ppo", "kl"), ("sft", "loss")])
def test_a_branch_is_its_parent_until_a_setting_changes(
    shared_run, tmp_path, algorithm, measured_before_the_update
):
    parent = shared_run(algorithm)
    files, expected = contents(parent.workdir), timeless_metrics(parent.workdir)
    same = branch_from(parent, 1, tmp_path / "same")
    assert_equal(by_name(same.state), by_name(read_checkpoint(parent.workdir, 3)))
    assert timeless_metrics(same.workdir) == expected
    assert json.loads((same.workdir / "summary.json").read_text()) == parent.summary

    branch_from(parent, 1, tmp_path / "slower", **{"optimizer.learning_rate": 1e-6})
    first, second, third = timeless_metrics(tmp_path / "slower")
    assert first == expected[0]
    assert second[measured_before_the_update] == expected[1][measured_before_the_update]
    assert second["update_norm"] < expected[1]["update_norm"] / 5
    assert third[measured_before_the_update] != expected[2][measured_before_the_update]
    assert contents(parent.workdir) == files


@pytest.mark.slow
def test_a_branch_may_use_another_mesh(shared_run, tmp_path):
    parent = shared_run("dpo")  # which trained on four devices
    branch = branch_from(parent, 4, tmp_path, mesh={"data": 1})
    assert_close(branch.state.trained, read_checkpoint(parent.workdir, 5)["trained"])
    assert timeless_metrics(tmp_path)[-1] == pytest.approx(timeless_metrics(parent.workdir)[-1], abs=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("archive", ["release_1_nlpo", "release_2_ppo"])
def test_a_branch_of_a_stored_workdir_equals_resuming_it(one_device, tmp_path, monkeypatch, archive):
    shutil.unpack_archive(ROOT / "tests" / "stored" / f"{archive}.zip", tmp_path)
    monkeypatch.chdir(tmp_path)
    files = contents(Path("run"))
    assert main(["--from=run", "--trust_code", "--workdir=branch", "--config.train.steps=3"]) == 0
    assert contents(Path("run")) == files
    assert main(["--workdir=run", "--trust_code", "--config.train.steps=3"]) == 0
    assert timeless_metrics(Path("branch")) == timeless_metrics(Path("run"))
    weights = [Path(name, "export/model.safetensors").read_bytes() for name in ("run", "branch")]
    assert weights[0] == weights[1]


@pytest.mark.parametrize(
    ("step", "changes", "message"),
    [
        ("@7", {}, "no checkpoint of step 7"),
        ("@1", {"model.name": "tiny-random:llama"}, "the contents of model.name differ"),
        ("@1", {"model.lora_rank": 2}, "model.lora_rank was None and is now 2"),
        ("@1", {"optimizer.custom": optax.sgd(0.1)}, "optimizer.custom was None and is now '<Optax"),
        ("@1", {"algorithm": "rloo"}, "algorithm was 'ppo' and is now 'rloo'"),
        ("", {}, "only 3 steps in all, so raise train.steps"),
    ],
)
def test_an_incompatible_branch_is_refused_with_the_steps_that_exist(
    parent, tmp_path, step, changes, message
):
    with pytest.raises(UserError, match=f"{message}.*The steps that exist are: 1, 2, 3"):
        parent.train(tmp_path, {"start_from": f"{parent.workdir}{step}"}, **changes)
    assert not (tmp_path / "config.json").exists()


@pytest.mark.slow
def test_an_optimizer_with_another_state_is_refused(shared_run, tmp_path):
    sft = shared_run("sft")
    sft.train(tmp_path / "adam", {"optimizer": optax.adam(0.01)})
    with pytest.raises(UserError, match="the optimizer keeps another state"):
        sft.train(tmp_path / "sgd", {"optimizer": optax.sgd(0.01), "start_from": f"{tmp_path / 'adam'}@1"})


def test_a_branch_never_lands_on_another_run(parent, tmp_path):
    other = parent.copy(tmp_path / "other")
    with pytest.raises(UserError, match="needs a --workdir of its own"):
        parent.train(other, {"start_from": f"{other}@1"})
    with pytest.raises(UserError, match="holds another run than that branch"):
        branch_from(parent, 1, other)
    with pytest.raises(UserError, match="'best' is no step"):
        branch_from(parent, "best", tmp_path)
    with pytest.raises(UserError, match=f"seed was 0 and is now 1.*give --from={other}"):
        parent.train(other, seed=1)


@pytest.mark.slow
def test_a_branch_resumes_without_its_parent_and_uses_its_own_kl_weight(parent, tmp_path):
    copy = parent.copy(tmp_path / "parent")
    hooks, changes = {"start_from": f"{copy}@2"}, {"kl": ADAPTIVE["kl"] | {"coef": 0.5}}
    parent.train(tmp_path / "branch", hooks, **changes)
    assert timeless_metrics(tmp_path / "branch")[2]["kl_coef"] == 0.5
    shutil.rmtree(copy)
    assert parent.train(tmp_path / "branch", hooks, **changes, **{"train.steps": 4}).state.step == 4
    [origin] = json.loads((tmp_path / "branch/config.json").read_text())["parents"]
    assert (origin["workdir"], origin["step"]) == (str(copy), 2)


@pytest.mark.slow
def test_a_branch_keeps_the_best_checkpoint_so_far_even_if_killed_while_copying(
    shared_run, tmp_path, monkeypatch
):
    sft = shared_run("sft")
    worst = {"evaluation": {"every": 1, "best_metric": "loss", "lower_is_better": False}}
    whole = sft.train(tmp_path / "whole", **worst)
    assert whole.summary["result"]["step"] == 1
    save = checkpoints.Checkpoints.save
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(
            checkpoints.Checkpoints, "save", lambda self, x: save(self, x) if x.step == 1 else 1 / 0
        )
        sft.train(tmp_path / "branch", {"start_from": f"{whole.workdir}@2"}, **worst)
    assert saved_steps(tmp_path / "branch") == [1]
    branch = sft.train(tmp_path / "branch", **worst)
    assert branch.summary == whole.summary
    assert timeless_metrics(branch.workdir) == timeless_metrics(whole.workdir)


@pytest.mark.slow
def test_a_run_from_an_export_keeps_its_value_head_and_may_keep_its_reference(parent, tmp_path):
    name, still = str(parent.workdir / "export"), {"optimizer.learning_rate": 0.0}
    start = small_config().model.name
    kept = train(tmp_path / "kept", **still, **{"model.name": name, "reference.name": start})
    assert_equal(
        kept.state.trained["critic"]["head"], read_checkpoint(parent.workdir, 3)["trained"]["critic"]["head"]
    )
    assert kept.summary["before"]["kl"] == pytest.approx(parent.summary["after"]["kl"], abs=1e-4)
    assert abs(kept.summary["before"]["kl"]) > 0.01
    new = train(tmp_path / "new", **still, **{"model.name": name, "critic.new_head": True})
    assert new.summary["before"]["kl"] == pytest.approx(0, abs=1e-5)
    assert (
        new.policy.eval([PROMPTS[0]["prompt"]], [[[70]]]).values
        != kept.policy.eval([PROMPTS[0]["prompt"]], [[[70]]]).values
    )


def test_the_same_command_finds_its_branch_whatever_became_of_the_parent(tmp_path, monkeypatch):
    def write(folder, steps, **more):
        Path(folder, "checkpoints", str(steps)).mkdir(parents=True)
        saved = {"format": 1, "config": {"algorithm": "sft", "train": {"steps": steps}}} | more
        Path(folder, "config.json").write_text(json.dumps(saved))
        return saved

    def command(*flags):
        config, workdir = _config_and_workdir(*_parser().parse_known_args(["--config.seed=1", *flags]))
        return config.train.steps, config.seed, workdir

    monkeypatch.chdir(tmp_path)
    origin = write("a/run", 4) | {"workdir": str(tmp_path / "a/run"), "step": 4}
    Path("latest").symlink_to("a/run")
    first = command("--from=latest")
    saved = write(first[2], 4, parents=[origin])
    write("a/run", 9)
    assert command("--from=latest") == first
    assert pending(Parent.parse("latest"), first[2], saved, 4) is None
    write("b/run", 4)
    with pytest.raises(UserError, match="holds another run"):
        pending(Parent.parse("b/run"), first[2], saved, 4)
    shutil.rmtree("a")
    assert command("--from=a/run", f"--workdir={first[2]}") == first


def test_a_branch_takes_no_results_from_an_earlier_attempt_in_its_folder(parent, tmp_path, capsys):
    for name in ("config.json", "before.npz"):
        shutil.copy(parent.workdir / name, tmp_path)
    (tmp_path / "summary.json").write_text(json.dumps({"before": parent.summary["before"] | {"reward": 99}}))
    branch = branch_from(parent, 2, tmp_path, **{"log.quiet": False})
    assert branch.summary["before"] == parent.summary["before"]
    assert "no setting has changed" in " ".join("".join(capsys.readouterr()).split())
