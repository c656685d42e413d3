import hashlib
import json
import shutil
from pathlib import Path

import optax
import pytest
from support import PAIRS, PROMPTS, ROOT, assert_close, assert_equal, small_config, timeless_metrics, train

import rlhf_jax
from rlhf_jax import UserError
from rlhf_jax.commands.branches import Parent, pending
from rlhf_jax.main import _config_and_workdir, _parser, main
from rlhf_jax.tasks import BUILTIN
from rlhf_jax.workdir import checkpoints

KEPT = {"train.checkpoint_every": 1, "train.keep_checkpoints": 9}
EVERY_METHOD = {
    "ppo": {"kl": {"controller": "horizon", "target": 0.01, "horizon": 10}, "score.scale": "running"},
    "nlpo": {"nlpo": {"top_mask": 20, "refresh_every": 2}},
    "coati": {},
    "grpo": {"model.lora_rank": 2},
    "rloo": {},
    "sft": {},
    "dpo": {},
    "reward_model": {},
    "ilql": {},
    "reader": {},
}


def contents(folder):
    return {
        x: (hashlib.sha256(x.read_bytes()).digest(), x.stat().st_mtime_ns)
        for x in folder.rglob("*")
        if x.is_file()
    }


def run(workdir, algorithm, start_from=None, **changes):
    hooks, settings = {"start_from": start_from}, KEPT | EVERY_METHOD[algorithm] | changes
    if algorithm == "reader":
        rows = list(BUILTIN["builtin:conversations/train"]())[:2]
        small = {"mesh.data": 1, "log.tensorboard": False, "train.steps": 3, "train.epochs": None}
        config = rlhf_jax.load_config("configs/reader_coqa.py:tiny", **small | settings)
        return rlhf_jax.train(config, workdir, train_data=rows, validation_data=rows, **hooks)
    if algorithm == "ilql":
        rows = [{"prompt": x["prompt"], "completion": x["chosen"], "reward": x["level"]} for x in PAIRS]
        hooks |= {"train_data": rows, "validation_data": rows[:5]}
    return train(workdir, hooks, algorithm=algorithm, **settings)


@pytest.fixture(scope="module")
def parent(tmp_path_factory):
    return run(tmp_path_factory.mktemp("parent"), "ppo")


@pytest.mark.slow
@pytest.mark.parametrize("algorithm", EVERY_METHOD)
def test_a_branch_is_its_parent_until_a_setting_changes(tmp_path, algorithm):
    whole = run(tmp_path / "whole", algorithm)
    files, expected = contents(whole.workdir), timeless_metrics(whole.workdir)
    same = run(tmp_path / "same", algorithm, f"{whole.workdir}@1")
    assert_equal(same.state, whole.state)
    assert timeless_metrics(same.workdir) == expected
    assert json.dumps(same.summary) == json.dumps(whole.summary)

    run(tmp_path / "slower", algorithm, f"{whole.workdir}@1", **{"optimizer.learning_rate": 1e-6})
    first, second, third = timeless_metrics(tmp_path / "slower")
    assert first == expected[0]
    measured_before_the_update = "kl" if "kl" in second else "loss"  # RLOO's loss is 0 on its own samples
    assert second[measured_before_the_update] == expected[1][measured_before_the_update]
    assert second["update_norm"] < expected[1]["update_norm"] / 5
    assert third[measured_before_the_update] != expected[2][measured_before_the_update]
    assert contents(whole.workdir) == files


@pytest.mark.slow
def test_a_branch_may_use_another_mesh(parent, tmp_path):
    branch = run(tmp_path, "ppo", f"{parent.workdir}@2", mesh={"data": 2, "fsdp": 2})
    assert_close(branch.state.trained, parent.state.trained)
    assert timeless_metrics(tmp_path)[2]["kl"] == pytest.approx(
        timeless_metrics(parent.workdir)[2]["kl"], abs=1e-4
    )


@pytest.mark.slow
@pytest.mark.parametrize("archive", sorted((ROOT / "tests" / "stored").glob("*.zip")), ids=lambda x: x.stem)
def test_a_branch_of_a_stored_workdir_equals_resuming_it(one_device, tmp_path, monkeypatch, archive):
    shutil.unpack_archive(archive, tmp_path)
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
        run(tmp_path, **{"algorithm": "ppo"} | changes, start_from=f"{parent.workdir}{step}")
    assert not (tmp_path / "config.json").exists()


@pytest.mark.slow
def test_an_optimizer_with_another_state_is_refused(tmp_path):
    run(tmp_path / "adam", "sft", **{"optimizer.custom": optax.adam(0.01)})
    with pytest.raises(UserError, match="the optimizer keeps another state"):
        run(tmp_path / "sgd", "sft", f"{tmp_path / 'adam'}@1", **{"optimizer.custom": optax.sgd(0.01)})


def test_a_branch_never_lands_on_another_run(parent, tmp_path):
    with pytest.raises(UserError, match="needs a --workdir of its own"):
        run(parent.workdir, "ppo", f"{parent.workdir}@1")
    shutil.copytree(parent.workdir, tmp_path / "other")
    with pytest.raises(UserError, match="holds another run than that branch"):
        run(tmp_path / "other", "ppo", f"{parent.workdir}@1")
    with pytest.raises(UserError, match="'best' is no step"):
        run(tmp_path, "ppo", f"{parent.workdir}@best")
    with pytest.raises(UserError, match=f"seed was 0 and is now 1.*give --from={parent.workdir}"):
        run(parent.workdir, "ppo", seed=1)


@pytest.mark.slow
def test_a_branch_resumes_without_its_parent_and_uses_its_own_kl_weight(parent, tmp_path):
    shutil.copytree(parent.workdir, copy := tmp_path / "parent")
    changes = {"kl": EVERY_METHOD["ppo"]["kl"] | {"coef": 0.5}}
    run(tmp_path / "branch", "ppo", f"{copy}@2", **changes)
    assert timeless_metrics(tmp_path / "branch")[2]["kl_coef"] == 0.5
    shutil.rmtree(copy)
    assert run(tmp_path / "branch", "ppo", f"{copy}@2", **changes, **{"train.steps": 4}).state.step == 4
    [origin] = json.loads((tmp_path / "branch/config.json").read_text())["parents"]
    assert (origin["workdir"], origin["step"]) == (str(copy), 2)


@pytest.mark.slow
def test_a_branch_keeps_the_best_checkpoint_so_far_even_if_killed_while_copying(tmp_path, monkeypatch):
    worst = {"evaluation": {"every": 1, "best_metric": "loss", "lower_is_better": False}}
    whole = run(tmp_path / "whole", "sft", **worst)
    assert whole.summary["result"]["step"] == 1
    save = checkpoints.Checkpoints.save
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(
            checkpoints.Checkpoints, "save", lambda self, x: save(self, x) if x.step == 1 else 1 / 0
        )
        run(tmp_path / "branch", "sft", f"{whole.workdir}@2", **worst)
    assert checkpoints.steps(tmp_path / "branch/checkpoints") == [1]
    branch = run(tmp_path / "branch", "sft", **worst)
    assert branch.summary == whole.summary
    assert timeless_metrics(branch.workdir) == timeless_metrics(whole.workdir)


def test_a_run_from_an_export_keeps_its_value_head_and_may_keep_its_reference(parent, tmp_path):
    name, still = str(parent.workdir / "export"), {"optimizer.learning_rate": 0.0, "train.steps": 1}
    start = small_config().model.name
    kept = train(tmp_path / "kept", **still, **{"model.name": name, "reference.name": start})
    assert_equal(kept.state.trained["critic"]["head"], parent.state.trained["critic"]["head"])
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
    branch = run(tmp_path, "ppo", f"{parent.workdir}@2", **{"log.quiet": False})
    assert branch.summary["before"] == parent.summary["before"]
    assert "no setting has changed" in " ".join("".join(capsys.readouterr()).split())
