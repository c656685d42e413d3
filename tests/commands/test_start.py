"""A run compiles its programs while it starts, each of them once, and says what it is waiting for."""

import collections
import dataclasses
import signal
import subprocess
import sys
import threading

import jax
import optax
import pytest
from support import PAIRS, ROOT, lines, small_config, train

import rlhf_jax
from rlhf_jax.algorithms.sft import SFT
from rlhf_jax.config.fields import override
from rlhf_jax.hf.pretrained import Pretrained

LOWERED = "/jax/core/compile/jaxpr_to_mlir_module_duration"
COMPILED = "/jax/core/compile/backend_compile_duration"  # also if the persistent cache has the program
PHASES = {"jit(sample)", "jit(_forward)", "jit(compute_advantages)", "jit(_scan_minibatches)"}
PHASES |= {"jit(measure_batch)", "jit(_map_with_settings)"}


@pytest.fixture
def history(monkeypatch):
    """JAX's events as (event, program, whether on the main thread), and a marker when weights load."""
    events, load = [], Pretrained.load

    def on_event(event, _, fun_name=None, **__):
        events.append((event, fun_name, threading.current_thread() is threading.main_thread()))

    def marked_load(*args):
        events.append(("load", None, True))
        return load(*args)

    jax.clear_caches()
    monkeypatch.setattr(Pretrained, "load", marked_load)
    jax.monitoring.register_event_duration_secs_listener(on_event)
    yield events
    jax.monitoring.unregister_event_duration_listener(on_event)


DYNAMIC = {"dynamic_batches": 2, "dynamic_reward": "letters"}


@pytest.mark.parametrize(
    ("algorithm", "before", "fields"),
    [
        ("grpo", False, {}),
        pytest.param("grpo", True, {"rollout": DYNAMIC, "mesh": {"data": 2}}, marks=pytest.mark.slow),
        pytest.param("ppo", False, {"mesh": {"data": 2, "fsdp": 2}}, marks=pytest.mark.slow),
        pytest.param("dpo", True, {"mesh": {"data": 2, "tensor": 2}}, marks=pytest.mark.slow),
    ],
)
def test_programs_compile_once_in_the_background_and_none_after_the_first_step(
    tmp_path, history, algorithm, before, fields
):
    metric = "loss" if algorithm == "dpo" else "reward"
    evaluation = {"before": before, "every": 2, "best_metric": metric}
    hooks = {"on_step": lambda metrics, _: history.append((metrics["step"], None, True))}
    steps = {"steps": 5, "checkpoint_every": 2}
    train(tmp_path, hooks, algorithm=algorithm, evaluation=evaluation, train=steps, **fields)

    def programs(event, events):
        return collections.Counter(name for kind, name, _ in events if kind == event and name in PHASES)

    loading, first, last = (history.index((marker, None, True)) for marker in ("load", 1, 5))
    ahead = programs(LOWERED, history[:loading])
    assert ahead["jit(_scan_minibatches)"] == 1
    assert ahead == programs(LOWERED, history) == programs(COMPILED, history)
    assert not programs(COMPILED, [event for event in history if event[2]])
    # Orbax slices the arrays that several devices replicate, to save one part from each.
    assert {name for kind, name, _ in history[first:last] if kind == LOWERED} <= {"jit(slice)"}
    assert [row["time/compile"] > 0 for row in lines(tmp_path / "metrics.jsonl")] == [True] + [False] * 4


def test_a_finished_run_compiles_no_step(shared_run, tmp_path, history):
    run = shared_run("sft")
    history.clear()
    run.train(run.copy(tmp_path / "run"))
    assert ("load", None, True) in history and not PHASES & {name for _, name, _ in history}


def test_a_hook_that_needs_real_weights_gets_them_once_per_step(tmp_path):
    norms = []

    def prepare(trainer, frozen, trained, batch):
        norms.append(float(optax.tree.norm(trained)))
        return batch

    algorithm = dataclasses.replace(SFT, prepare=prepare)
    rlhf_jax.train(
        override(small_config("sft"), {"algorithm": algorithm}),
        tmp_path,
        train_data=PAIRS,
        validation_data=PAIRS,
    )
    assert len(set(norms)) == len(norms) == 3


NEVER_COMPILES = """
import signal, sys, threading, jax
from rlhf_jax.main import main
from rlhf_jax.workdir import logs
signal.signal(signal.SIGINT, signal.default_int_handler)  # even if the tests run in the background
logs.STATUS_DELAY = 0
jax.stages.Lowered.compile = lambda _: threading.Event().wait()
sys.exit(main())
"""


@pytest.mark.slow
def test_ctrl_c_does_not_wait_for_a_compilation(tmp_path):
    flags = ["--config=configs/sft_tldr.py:tiny", f"--workdir={tmp_path}"]
    command = [sys.executable, "-u", "-c", NEVER_COMPILES, *flags]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, cwd=ROOT) as process:
        try:
            assert any(line.startswith("Compiling the initial state") for line in process.stdout)
            process.send_signal(signal.SIGINT)
            assert process.wait(60) == 130
        finally:
            process.kill()
