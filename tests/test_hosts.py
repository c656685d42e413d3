"""Two real processes on loopback, with two CPU devices each, against one process with four."""

import json
import os
import shutil
import signal
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import jax
import pytest
from safetensors.numpy import load_file
from support import PAIRS, PROMPTS, assert_close, assert_equal, letters, lines, small_config, timeless_metrics

from rlhf_jax import UserError, hosts
from rlhf_jax.main import main

EPISODES = [{"prompt": x["prompt"], "completion": x["chosen"]} for x in PAIRS]
DATA = {"ppo": PROMPTS, "dpo": PAIRS, "ilql": EPISODES}
# Runs the command once for each line of flags, and prints each status.
WORKER = """
import sys
from rlhf_jax.main import main
for line in sys.argv[1].splitlines():
    print("status", main([*line.split(), *sys.argv[2:]]), flush=True)
"""


def reward(prompts, completions, trainer_state):
    """Says what it scores. `TROUBLE=KIND:STEP` makes the second host fail there."""
    kind, _, step = os.environ.get("TROUBLE", ":0").partition(":")
    print("scored", trainer_state.global_step, len(completions), sorted(set(prompts)))
    if jax.process_index() == 1 and trainer_state.global_step + 1 == int(step):
        if kind == "error":
            raise ValueError("only here")
        os.kill(os.getpid(), signal.Signals[kind])
    return letters(completions)


def get_config(algorithm):
    settings = {"mesh": {"data": 2, "fsdp": 2}, "train": {"steps": 6, "checkpoint_every": 2}}
    settings["log"] = {"quiet": False, "samples_every": 1}
    if algorithm != "dpo":
        settings["reward.functions"] = "test_hosts:reward"
    if algorithm == "ppo":
        settings |= {
            "reward.functions": ("test_hosts:reward", "embedding"),
            "reward.embedding.column": "prompt",
        }
        settings |= {"score.scale": "running", "evaluation.distinct": True}
    return small_config(algorithm, **settings)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("hosts")
    (folder / "config.py").write_text("from test_hosts import get_config")
    for name, rows in DATA.items():
        for split, part in (("train", rows), ("validation", rows[:5])):
            (folder / f"{name}-{split}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in part))
    return folder


def flags(folder, algorithm, workdir, *more):
    data = [f"--config.data.{split}={folder}/{algorithm}-{split}.jsonl" for split in ("train", "validation")]
    return [f"--config={folder}/config.py:{algorithm}", f"--workdir={folder / workdir}", *data, *more]


def on_two_hosts(*commands, trouble=":0"):
    """Each host's output."""
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        place = f"--coordinator=127.0.0.1:{free.getsockname()[1]}"
    command = [sys.executable, "-c", WORKER, "\n".join(map(" ".join, commands)), place, "--processes=2"]
    env = os.environ | {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "2", "TROUBLE": trouble}
    options = {
        "cwd": Path(__file__).parent,
        "env": env,
        "stdout": subprocess.PIPE,
        "stderr": subprocess.STDOUT,
    }
    processes = [subprocess.Popen([*command, f"--process_id={i}"], text=True, **options) for i in (0, 1)]

    with ThreadPoolExecutor(2) as pool:
        try:
            return list(pool.map(lambda process: process.communicate(timeout=600)[0], processes))
        finally:
            for process in processes:
                process.kill()


def statuses(output):
    return [int(line.split()[1]) for line in output.splitlines() if line.startswith("status ")]


def weights(workdir):
    return load_file(workdir / "export" / "model.safetensors")


@pytest.fixture(scope="module")
def outputs(folder):
    commands = [flags(folder, name, f"two-{name}") for name in DATA]
    found = on_two_hosts(*commands, flags(folder, "ppo", "two-ppo", "--mode=generate"))
    assert list(map(statuses, found)) == [[0] * 4] * 2, "\n".join(found)
    return found


def assert_alike(ours, theirs):
    assert_close(weights(ours), weights(theirs), 1e-4)
    for a, b in zip(timeless_metrics(ours), timeless_metrics(theirs), strict=True):
        assert a == pytest.approx(b, rel=1e-3, abs=1e-4)
    a, b = (json.loads((x / "summary.json").read_text()) for x in (ours, theirs))
    assert a["after"] == pytest.approx(b["after"], rel=1e-3, abs=1e-4)
    a, b = (
        [(row["prompt"], row["completion"]) for row in lines(x / "samples.jsonl")] for x in (ours, theirs)
    )
    assert a == b


@pytest.mark.slow
def test_two_hosts_match_one_and_resume(folder, outputs):
    """One test, since each worker of the suite would run the fixture again."""
    for algorithm in DATA:
        assert main(flags(folder, algorithm, f"one-{algorithm}")) == 0
        assert_alike(folder / f"two-{algorithm}", folder / f"one-{algorithm}")
    assert main(flags(folder, "ppo", "one-ppo", "--mode=generate")) == 0
    assert lines(folder / "two-ppo" / "generations.jsonl") == lines(folder / "one-ppo" / "generations.jsonl")

    assert "step 6/6" in outputs[0] and "step 6/6" not in outputs[1]
    first, second = (next(x for x in said.splitlines() if x.startswith("scored 3 ")) for said in outputs)
    assert first != second and first.split()[2] == second.split()[2] == "4"  # of the step's 8 responses

    assert statuses(on_two_hosts(flags(folder, "ppo", "killed"), trouble="SIGKILL:6")[1]) == []
    assert not (folder / "killed" / "export").exists()
    shutil.copytree(folder / "killed", folder / "alone")
    said = on_two_hosts(flags(folder, "ppo", "killed"))
    assert list(map(statuses, said)) == [[0]] * 2 and "Resuming after step" in said[0], "\n".join(said)
    assert_equal(weights(folder / "killed"), weights(folder / "two-ppo"))
    assert timeless_metrics(folder / "killed") == timeless_metrics(folder / "two-ppo")
    assert main(flags(folder, "ppo", "alone", "--config.mesh.data=1")) == 0
    assert_alike(folder / "alone", folder / "two-ppo")


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "status", "saved"), [("SIGTERM", 143, "3"), ("error", 2, "2")])
def test_trouble_on_one_host_stops_both_at_that_step(folder, kind, status, saved):
    odd = flags(folder, "ppo", "odd", "--config.train.batch_size=3", "--config.ppo.minibatches=1")
    said = on_two_hosts(odd, flags(folder, "ppo", kind), trouble=f"{kind}:3")
    assert list(map(statuses, said)) == [[2, status]] * 2, "\n".join(said)
    assert all("a multiple of the 2 hosts" in x and ("only here" in x) == (kind == "error") for x in said)
    assert max(path.name for path in (folder / kind / "checkpoints").iterdir()) == saved


@pytest.mark.parametrize(
    ("environment", "detects"),
    [
        ({}, False),
        ({"SLURM_NTASKS": "8"}, False),
        ({"SLURM_STEP_NUM_TASKS": "1", "TPU_WORKER_HOSTNAMES": "localhost"}, False),
        ({"SLURM_STEP_NUM_TASKS": "8"}, True),
        ({"TPU_WORKER_HOSTNAMES": "a,b"}, True),
        ({"MEGASCALE_NUM_SLICES": "2"}, True),
    ],
)
def test_detection_runs_only_in_a_cluster(monkeypatch, environment, detects):
    calls = []
    monkeypatch.setattr(jax.distributed, "initialize", lambda *args, **_: calls.append(args))
    monkeypatch.setattr(os, "environ", environment)
    hosts.connect("none")
    hosts.connect()
    assert calls == [()] * detects


@pytest.mark.parametrize(("tasks", "devices"), [("2", [0, 1, 2]), ("6", None)])
def test_a_task_that_has_a_node_to_itself_gets_all_its_gpus(monkeypatch, tasks, devices):
    calls = []
    monkeypatch.setattr(jax.distributed, "initialize", lambda **options: calls.append(options))
    slurm = {"SLURM_STEP_NUM_TASKS": tasks, "SLURM_STEP_NUM_NODES": "2", "CUDA_VISIBLE_DEVICES": "4,5,7"}
    monkeypatch.setattr(os, "environ", slurm)
    hosts.connect()
    assert calls[0]["local_device_ids"] == devices


@pytest.mark.parametrize("arguments", [("127.0.0.1:1", 2), (None, 2, 0), ("127.0.0.1:1", 2, 2), ("x", 2, 0)])
def test_flags_that_do_not_fit_together_are_refused(monkeypatch, arguments):
    monkeypatch.setattr(jax.distributed, "initialize", lambda *_, **__: pytest.fail("it connected"))
    with pytest.raises(UserError, match=r"--coordinator|--process_id"):
        hosts.connect(*arguments)
