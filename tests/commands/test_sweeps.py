"""`config.user`, and many runs in one process."""

import dataclasses
import json
import subprocess
import sys

import jax
import pytest
from support import PAIRS, PROMPTS, small_config, timeless_metrics, train

import rlhf_jax
from rlhf_jax import Algorithm, Term, UserError
from rlhf_jax.config import load_config
from rlhf_jax.main import _apply_flags


def scaled(completions, user):
    return [user.scale * len(text) + user["nested"].shift for text in completions]


def constant(now, batch, user):
    return now.logprobs * 0 + user.scale


def branching(now, batch, user=None):
    return now.logprobs * 0 + (1.0 if user.scale > 2 else -1.0)


@pytest.mark.slow
def test_rewards_and_terms_read_the_users_values(tmp_path):
    hooks = {"rewards": scaled, "loss_terms": {"constant": constant, "branching": Term(branching, 0.5)}}
    user = {"scale": 3.0, "nested": {"shift": 100}, "items": ["a"]}
    result = train(tmp_path, hooks, user=user, **{"log.samples_every": 1})
    sample = json.loads((tmp_path / "samples.jsonl").read_text().splitlines()[0])
    assert sample["reward"] == 3 * len(sample["completion"]) + 100
    last = timeless_metrics(tmp_path)[-1]
    assert (last["loss/constant"], last["loss/branching"]) == pytest.approx((3, 1))
    assert load_config(result.workdir).user.nested.shift == 100
    with pytest.raises(UserError, match=r"user\.scale was 3\.0 and is now 4\.0"):
        train(tmp_path, hooks, user=user | {"scale": 4.0})
    with pytest.raises(UserError, match=r"user\.items was \['a'\] and is now not set"):
        train(tmp_path, hooks, user={k: x for k, x in user.items() if k != "items"})


@dataclasses.dataclass(frozen=True)
class Weighted:
    weight: float = 0.25


def by_type(number):
    return number if isinstance(number, float) else 0.0


@pytest.mark.slow
def test_users_code_gets_plain_numbers_under_jit(tmp_path):
    def terms(settings):
        return {"setting": Term(lambda now, _: now.logprobs * 0 + by_type(settings.weight))}

    def value(now, batch, user):
        return now.logprobs * 0 + by_type(user.weight)

    config = load_config(
        algorithm=Algorithm("weighted", terms, Weighted, data="demonstrations"),
        model={"name": "tiny-random:gpt2"},
        user={"weight": 0.5},
        **{"train.steps": 1, "mesh.data": 1},
    )
    result = rlhf_jax.train(config, tmp_path, train_data=PAIRS, loss_terms=value)
    for metrics in (timeless_metrics(tmp_path)[0], result.summary["after"]):
        assert (metrics["loss/setting"], metrics["loss/value"]) == pytest.approx((0.25, 0.5))


def test_flags_set_the_users_values_and_keep_their_kinds():
    config = small_config(user={"rate": 0.5, "word": "a"})
    _apply_flags(
        config,
        ["--config.user.rate=2", "--config.user.word=7", "--config.user.a.b=[1,2]", "--config.user.on"],
    )
    assert config.user.to_dict() == {"rate": 2.0, "word": "7", "a": {"b": (1, 2)}, "on": True}
    with pytest.raises(UserError, match=r"user\.rate takes a number, not 'fast'"):
        _apply_flags(config, ["--config.user.rate=fast"])
    with pytest.raises(UserError, match=r"user\.fn takes a finite number"):
        small_config(user={"fn": len})


def test_a_column_called_user_is_not_confused_with_them(tmp_path):
    rows = [row | {"user": "Ada"} for row in PROMPTS]
    with pytest.raises(UserError, match="has a column `user`"):
        train(tmp_path, {"train_data": rows}, user={"scale": 1.0})


COEFFICIENTS = {
    "ppo": [
        "kl.coef",
        "ppo.clip",
        "ppo.value_coef",
        "ppo.lam",
        "ppo.entropy_coef",
        "ppo.stop_kl",
        "score.clip",
    ],
    "grpo": ["kl.coef", "grpo.clip", "optimizer.weight_decay", "score.missing_eos_penalty"],
    "dpo": ["dpo.beta", "optimizer.max_grad_norm"],
    "ilql": ["ilql.tau", "ilql.cql_coef", "ilql.cloning_beta", "ilql.sync_rate", "ilql.beta"],
}


@pytest.mark.slow
@pytest.mark.parametrize("algorithm", COEFFICIENTS)
def test_another_seed_or_coefficient_gives_the_same_programs(tmp_path, monkeypatch, algorithm):
    from jax._src import compiler

    programs, compile_ = [], compiler.compile_or_get_cached

    def spy(backend, module, *args, **kwargs):
        programs[-1].add(str(module))
        return compile_(backend, module, *args, **kwargs)

    monkeypatch.setattr(compiler, "compile_or_get_cached", spy)
    hooks = {}
    if algorithm == "ilql":
        rows = [{"prompt": x["prompt"], "completion": x["chosen"], "reward": x["level"]} for x in PAIRS]
        hooks |= {"train_data": rows, "validation_data": rows[:5]}
    jax.clear_caches()
    for seed, value in enumerate([0.3, 0.2]):
        programs.append(set())
        values = dict.fromkeys(["optimizer.learning_rate", *COEFFICIENTS[algorithm]], value / 10)
        train(tmp_path / str(seed), hooks, algorithm=algorithm, seed=seed, **values)
        assert timeless_metrics(tmp_path / str(seed))[0]["learning_rate"] == pytest.approx(value / 10)
    assert programs[1]
    assert [text[:60] for text in programs[1] - programs[0]] == []


SWEEP = """
import itertools, json, os, sys
import jax, psutil
from support import train

misses = []
jax.monitoring.register_event_listener(lambda name, **_: "cache_misses" in name and misses.append(name))
for n, (coef, seed) in enumerate(itertools.product([0.01, 0.1, 1.0], range(2))):
    steps = []
    def on_step(metrics, samples):
        steps.append(metrics["step"])
        if sys.argv[2:] and (n, metrics["step"]) == (2, 2):
            os.kill(os.getpid(), 9)
    train(f"{sys.argv[1]}/{n}", {"on_step": on_step}, algorithm="grpo", seed=seed, kl={"coef": coef})
    print(json.dumps([len(steps), len(misses), psutil.Process().memory_info().rss]), flush=True)
    misses.clear()
"""


@pytest.mark.slow
def test_a_killed_sweep_repeats_no_run_compiles_nothing_and_keeps_its_memory(tmp_path, monkeypatch):
    # Otherwise whether a small program is cached depends on how long it took to compile.
    monkeypatch.setenv("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0")

    def sweep(*flags):
        done = subprocess.run([sys.executable, "-c", SWEEP, tmp_path, *flags], capture_output=True, text=True)
        assert done.returncode == (-9 if flags else 0), done.stderr
        return list(zip(*map(json.loads, done.stdout.splitlines()), strict=True))

    first, (steps, misses, memory) = sweep("kill"), sweep()
    assert (first[0], steps) == ((3,) * 2, (0,) * 2 + (3,) * 4)
    assert not any(first[1][1:] + misses[2:])
    assert max(memory[-1], first[2][-1]) < 1.1 * first[2][0]
