"""A run that is stopped, killed or extended ends as an unbroken one does."""

import functools
import json
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path
from unittest import mock

import jax
import pytest
from support import PROMPTS, assert_close, assert_equal, letters, lines, saved_steps, timeless_metrics, train

from rlhf_jax import UserError
from rlhf_jax.hf.export import export
from rlhf_jax.hf.pretrained import Pretrained

pytestmark = pytest.mark.slow

# Everything that has a state of its own is on. 12 prompts make an epoch end exactly after step 3.
SETTINGS = {
    "critic.trunk": "separate",
    "kl": {"controller": "horizon", "target": 0.01, "horizon": 10},
    "score.scale": "running",
    "optimizer.schedule": "constant",
    "log.samples_every": 1,
    "train.steps": 6,
    "train.checkpoint_every": 2,
}


def run(workdir, at_step=None, action=None, data=PROMPTS[:12], **overrides):
    accident = mock.NonCallableMock(step=at_step, action=action)  # plain values would be part of the record

    def reward(completions, trainer_state):
        if trainer_state.global_step + 1 == accident.step:
            accident.action()
        return letters(completions)

    return train(workdir, {"rewards": reward, "train_data": data}, **SETTINGS | overrides)


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    return run(tmp_path_factory.mktemp("unbroken"))


@pytest.fixture
def finished(unbroken, tmp_path):
    return Path(shutil.copytree(unbroken.workdir, tmp_path / "copy"))


def assert_same_run(result, unbroken):
    assert_equal(result.state, unbroken.state)
    assert timeless_metrics(result.workdir) == timeless_metrics(unbroken.workdir)
    for name in ("samples.jsonl", "summary.json"):
        assert (result.workdir / name).read_text() == (unbroken.workdir / name).read_text()


def test_signals_and_the_time_limit_each_save_and_the_run_resumes(tmp_path, unbroken):
    assert run(tmp_path, **{"train.time_limit": 1e-9}).stopped == "time limit"
    assert saved_steps(tmp_path) == [1]
    for number, step in ((signal.SIGINT, 3), (signal.SIGTERM, 5)):
        handler = signal.getsignal(number)
        stopped = run(tmp_path, step, functools.partial(os.kill, os.getpid(), number))
        assert stopped.stopped == number.name and saved_steps(tmp_path)[-1] == step
        assert "after" not in stopped.summary and signal.getsignal(number) == handler
    assert_same_run(run(tmp_path), unbroken)


def test_raising_the_steps_extends_a_run(tmp_path, unbroken):
    run(tmp_path, **{"train.steps": 3})
    assert_same_run(run(tmp_path), unbroken)


KILLED = """
import os, pathlib, signal, sys, threading, time
from test_resume import run

checkpoints = pathlib.Path(sys.argv[1]) / "checkpoints"

def kill_while_saving():
    while not any(path.is_file() for path in checkpoints.glob("4.*/*/**/d/*")):  # weights are on their way
        time.sleep(0.0005)
    os.kill(os.getpid(), signal.SIGKILL)

run(sys.argv[1], 4, threading.Thread(target=kill_while_saving, daemon=True).start)
"""


def test_a_run_that_is_killed_while_saving_resumes(tmp_path, unbroken):
    command = [sys.executable, "-c", KILLED, str(tmp_path)]
    killed = subprocess.run(command, cwd=Path(__file__).parent, capture_output=True, text=True, timeout=400)
    assert killed.returncode == -signal.SIGKILL, killed.stderr
    assert saved_steps(tmp_path) == [2] and len(lines(tmp_path / "metrics.jsonl")) > 2
    assert list(tmp_path.glob("checkpoints/4.*"))
    with (tmp_path / "metrics.jsonl").open("a") as file:
        file.write('{"step": 9, "lo')
    assert_same_run(run(tmp_path), unbroken)
    assert sorted(path.name for path in (tmp_path / "checkpoints").iterdir()) == ["4", "6"]


def test_a_finished_run_is_not_run_again(finished, unbroken):
    assert_same_run(run(finished, 7, pytest.fail), unbroken)


@pytest.mark.skipif(jax.device_count() < 4, reason="needs 4 devices")
def test_mesh_microbatch_and_file_locations_may_change(finished, unbroken, tmp_path):
    shutil.rmtree(finished / "checkpoints" / "6")
    moved = tmp_path / "moved.jsonl"
    moved.write_text("".join(json.dumps(row) + "\n" for row in PROMPTS[:12]))
    changes = {"mesh": {"data": 2, "tensor": 2}, "train.microbatch_size": 1, "data.train": moved}
    result = run(finished, data=None, **changes)
    assert_close(result.state.trained, unbroken.state.trained, 1e-3)
    assert [row["reward"] for row in timeless_metrics(finished)] == [
        row["reward"] for row in timeless_metrics(unbroken.workdir)
    ]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"ppo.clip": 0.1, "seed": 5}, "ppo.clip was 0.2 and is now 0.1; seed was 0 and is now 5"),
        ({"train.steps": 5}, "train.steps was 6 and is now 5"),
        ({"data": PROMPTS[1:]}, "contents of data.train differ"),
    ],
)
def test_other_changes_are_refused_with_the_difference(finished, unbroken, changes, message):
    with pytest.raises(UserError, match=message):
        run(finished, **changes)
    for name in ("config.json", "metrics.jsonl", "summary.json"):
        assert (finished / name).read_text() == (unbroken.workdir / name).read_text()


def test_a_base_model_may_move_but_its_weights_and_architecture_may_not_change(tmp_path):
    def resume(base):
        return train(tmp_path / "run", algorithm="sft", model={"name": tmp_path / base})

    source = Pretrained("tiny-random:gpt2")
    params = source.load()
    for base in ("base", "moved", "relu"):
        export(source, params, tmp_path / base)
    path = tmp_path / "relu" / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"activation_function": "relu"}))
    norm = params["block_0"]["mlp_norm"]
    norm["weight"] = norm["weight"].at[3].add(1e-6)
    export(source, params, tmp_path / "nudged")

    assert_equal(resume("base").state, resume("moved").state)
    for base in ("relu", "nudged"):
        with pytest.raises(UserError, match=r"contents of model\.name differ"):
            resume(base)


def test_random_weights_are_known_by_their_name(finished):
    with pytest.raises(UserError, match=r"contents of model\.name differ"):
        run(finished, **{"model.name": "tiny-random:gpt2,n_head=2"})


def test_a_damaged_checkpoint_is_named(finished):
    for path in (finished / "checkpoints" / "6").rglob("d/*"):
        path.write_bytes(b"")
    with pytest.raises(UserError, match="checkpoints/6 cannot be read"):
        run(finished)
