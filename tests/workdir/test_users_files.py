"""Whatever is done with a run, the user's files stay as they are and no credential is written."""

import functools
import json
import random
import shutil
import string
import sys
from pathlib import Path

import pytest
from support import PROMPTS, letters, small_config, train

import rlhf_jax
from rlhf_jax import UserError
from rlhf_jax.main import main
from rlhf_jax.workdir import artifacts

RUN_NAMES = ["config.json", "metrics.jsonl", "samples.jsonl", "summary.json", "report.html", "before.npz"]
RUN_NAMES += ["written.json", "export/model.safetensors", "export_adapter/notes", "export_critic/notes"]
RUN_NAMES += ["checkpoints/3/notes", "predictions/validation-0/rows.jsonl", "predictions"]
BEFORE_THE_RUN = ["notes.md", "data/rows.jsonl", "predictions/mine.csv", "checkpoints/mine/weights.bin"]
BEFORE_THE_RUN += ["evaluations/notes.md", "tensorboard/notes", "export-old/config.json", "../run.txt"]
AFTER_THE_RUN = ["export/.git/HEAD", "export/LICENSE", "export/onnx/model.onnx", "export/README.md"]
AFTER_THE_RUN += ["export/generation_config.json", "export_adapter/notes.md", "checkpoints/1/notes.md"]
AFTER_THE_RUN += ["evaluation.json", "generations.jsonl", "predictions/evaluate-validation/rows.jsonl"]
AFTER_THE_RUN += ["export-step-3/README.md", "../branch/notes.md"]


def snapshot(folder):
    return {x: (x.read_bytes(), x.stat().st_mtime_ns) for x in Path(folder).rglob("*") if x.is_file()}


def judge(password, completions, api_key, url, headers):
    return letters(completions)


class Client:
    def __init__(self, token):
        self.token, self.fails = token, False

    def __call__(self, completions):
        if self.fails:
            raise ConnectionError(
                f"{self.token} was refused by https://judge.invalid/v1?k={self.token[::-1]}"
            )
        return [0.0] * len(completions)


@pytest.mark.slow
def test_files_stay_and_keys_stay_out(tmp_path, monkeypatch, capfd, caplog):
    rng, keys, users_files = random.Random(0), [], {}

    def key(prefix=""):
        keys.append("".join(rng.choices(string.ascii_letters, k=rng.randint(8, 14))) + "A7")
        return prefix + keys[-1]

    def put(names):
        for name in names:
            (path := Path("run", name)).parent.mkdir(parents=True, exist_ok=True)
            path.write_text(json.dumps({"mine": rng.random()}) + "\n")
            users_files[path] = path.read_bytes()

    def with_new_keys(**settings):
        """The config and the hooks. Each call has other keys, which must not make it another run."""
        monkeypatch.setenv("JUDGE_TOKEN", exported := key())
        user = {"api_key": key(), "judge": {"accessToken": key(), "url": f"https://me:{key()}@judge.invalid"}}
        user |= {"spares": [key("sk-"), key("sk-")], "header": f"Bearer {key()}", "copy": exported}
        settings |= {"user": user, "note": f"Billed to {key('sk-')}", "log.tensorboard": True}
        config = small_config(**settings, **{"data.train": "rows.json", "data.validation": "run/held.json"})
        secret, headers = key(), {"X-Api-Key": key()}
        rewards = [
            functools.partial(
                judge, key(), api_key=key(), url=f"https://a.invalid?key={key()}", headers=headers
            ),
            lambda completions: [float(bool(secret))] * len(completions),
            Client(key()),
        ]
        return config, rewards

    def run(workdir="run", start_from=None, **settings):
        config, rewards = with_new_keys(**settings)
        return rlhf_jax.train(config, workdir, rewards=rewards, start_from=start_from)

    monkeypatch.chdir(tmp_path)
    Path("run").mkdir()
    for path, rows in {Path("rows.json"): PROMPTS, Path("run/held.json"): PROMPTS[:5]}.items():
        path.write_text(json.dumps(rows))
        users_files[path] = path.read_bytes()
    put(BEFORE_THE_RUN)
    first = run(**{"train.checkpoint_every": 1, "train.keep_checkpoints": 3, "log.quiet": False})
    weights = Path("run/export/model.safetensors").read_bytes()
    put(AFTER_THE_RUN)

    finished = snapshot("run")
    assert json.dumps(run().summary["after"]) == json.dumps(first.summary["after"])
    assert snapshot("run") == finished

    run(**{"train.steps": 4})  # which does not repeat how many checkpoints to keep
    assert {"2", "3", "4"} <= {x.name for x in Path("run/checkpoints").iterdir()}
    extended = Path("run/export/model.safetensors").read_bytes()
    assert extended != weights

    monkeypatch.setattr(sys, "argv", ["rlhf-jax", f"--config.user.api_key={key()}"])
    for name, value in {"MODE": "offline", "ERROR_REPORTING": "false", "SILENT": "true"}.items():
        monkeypatch.setenv(f"WANDB_{name}", value)
    for name in ("CACHE", "CONFIG", "DATA"):
        monkeypatch.setenv(f"WANDB_{name}_DIR", str(tmp_path / "wandb"))
    run("branch", "run@3", **{"train.steps": 4, "log.wandb_project": "test"})
    sys.modules["wandb"].teardown()

    config, rewards = with_new_keys()
    assert rlhf_jax.evaluate(config, "run", rewards=rewards)["step"] == 4
    rewards[-1].fails = True
    keys.append(rewards[-1].token[::-1])
    with pytest.raises(UserError, match="was refused by") as failure:
        rlhf_jax.evaluate(config, "run", rewards=rewards)
    with pytest.raises(UserError, match=r"user\.api_key holds a credential.*Give it again"):
        rlhf_jax.evaluate("run", rewards=rewards)

    assert main(["--workdir=run", "--mode=export", "--step=3", f"--config.user.api_key={key()}"]) == 0
    assert Path("run/export-step-3/model.safetensors").read_bytes() == weights
    assert Path("run/export/model.safetensors").read_bytes() == extended
    assert main(["--workdir=run", "--mode=export"]) == 0
    rlhf_jax.report.write(["run", "branch"], "both.html")

    assert {path: path.read_bytes() for path in users_files} == users_files
    outputs = {path: contents for path, (contents, _) in snapshot(".").items()}
    outputs["messages"] = "".join([*capfd.readouterr(), caplog.text, str(failure.value)]).encode()
    assert not [(path, x) for path, contents in outputs.items() for x in keys if x.encode() in contents]


def plant(folder, name):
    (path := folder / name).parent.mkdir(parents=True, exist_ok=True)
    path.write_text('{"format": 1, "config": {}}')
    return path


@pytest.mark.parametrize("name", ["config.json", "export/model.safetensors"])
def test_a_run_does_not_begin_over_the_users_file(tmp_path, name):
    path = plant(tmp_path, name)
    with pytest.raises(UserError, match="another --workdir"):
        train(tmp_path)
    assert [x for x in snapshot(tmp_path) if x.name != ".lock"] == [path]
    assert path.read_text() == '{"format": 1, "config": {}}'


@pytest.mark.parametrize("name", RUN_NAMES)
def test_that_holds_for_every_name_that_a_run_writes(tmp_path, name):
    plant(tmp_path, name)
    with pytest.raises(UserError, match="another --workdir"):
        artifacts.refuse_users_files(tmp_path)
        artifacts.refuse_users_export(tmp_path)


@pytest.mark.parametrize("mode", ["plan", "selftest"])
def test_another_mode_does_not_replace_the_users_file(tmp_path, capsys, mode):
    (tmp_path / f"{mode}.json").write_text('{"monday": "train"}')
    recipe = ["--config=configs/sft_tldr.py:tiny"] * (mode == "plan")
    assert main([*recipe, f"--mode={mode}", f"--workdir={tmp_path}"]) == 2
    assert f"already holds {mode}.json" in capsys.readouterr().err


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    return train(tmp_path_factory.mktemp("finished"), **{"train.checkpoint_every": 1}).workdir


def test_the_model_that_a_run_starts_from_is_not_replaced(one_device, finished, tmp_path):
    shutil.copytree(finished / "export", tmp_path / "copied/export")
    (tmp_path / "converted").mkdir()
    assert (
        main(["--config=configs/ppo_tldr.py:tiny", "--mode=export", f"--workdir={tmp_path}/converted"]) == 0
    )
    for workdir in (tmp_path / "copied", tmp_path / "converted"):
        files = snapshot(workdir / "export")
        with pytest.raises(UserError, match=r"would (be )?replace"):
            train(workdir, **{"model.name": workdir / "export"})
        assert snapshot(workdir / "export") == files


def test_edited_weights_are_set_aside_whole(finished, tmp_path):
    workdir = shutil.copytree(finished, tmp_path / "run")
    for name in ("model.safetensors", "config.json"):
        (workdir / "export" / name).write_text("quantised")
    assert main([f"--workdir={workdir}", "--mode=export"]) == 0
    for name in ("model.safetensors", "config.json"):
        assert (workdir / "replaced-1/export" / name).read_text() == "quantised"
        assert (workdir / "export" / name).read_bytes() == (finished / "export" / name).read_bytes()


@pytest.mark.slow
def test_only_a_flag_lowers_the_number_of_checkpoints_below_an_earlier_flag(one_device, tmp_path):
    (tmp_path / "rows.json").write_text(json.dumps(PROMPTS))
    fields = {"data.train": f"{tmp_path}/rows.json", "data.validation": f"{tmp_path}/rows.json"}
    fields |= {"evaluation.max_rows": 5, "train.checkpoint_every": 1, "train.keep_checkpoints": 1}
    (tmp_path / "task.py").write_text(
        f"import support\ndef get_config(): return support.small_config(**{fields})"
    )

    def kept(*flags):
        assert main([f"--config={tmp_path}/task.py", f"--workdir={tmp_path}/run", *flags]) == 0
        return sorted(int(x.name) for x in (tmp_path / "run/checkpoints").iterdir())

    assert kept("--config.train.keep_checkpoints=9") == [1, 2, 3]
    assert kept("--config.train.steps=4") == [1, 2, 3, 4]
    assert kept("--config.train.steps=5", "--config.train.keep_checkpoints=2") == [4, 5]
