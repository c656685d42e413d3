"""The accelerator path, as far as a CPU can show it; and the memory plan."""

import functools
import json
import math
import os
import re
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import PROMPTS, assert_close, grads_of, letters, lines, nudged, parts, small_config, train

from rlhf_jax import UserError, sharding
from rlhf_jax.build import memory
from rlhf_jax.build.recipe import Recipe
from rlhf_jax.experience import Experience
from rlhf_jax.main import main
from rlhf_jax.models import kernels
from rlhf_jax.models.attention import KeyValues, Span, attend
from rlhf_jax.models.positions import positions_of
from rlhf_jax.models.pretrained import Pretrained
from rlhf_jax.sequences import Sequences
from rlhf_jax.session import session
from rlhf_jax.training.update import make_update

KEY = jax.random.key(0)
ON_CPU = {
    "splash": functools.partial(kernels.splash, interpret=True),
    "cudnn": functools.partial(kernels.cudnn, implementation="xla"),  # its padding, layout and mask
}
on_gpu = pytest.mark.skipif(jax.default_backend() != "gpu", reason="needs a GPU")


@pytest.mark.parametrize(
    ("group", "prompt", "window"), [(1, 150, None), (4, 150, None), (3, 20, 7), (1, 0, 60)]
)
@pytest.mark.parametrize("name", ["splash", "cudnn", pytest.param("real cudnn", marks=on_gpu)])
def test_a_kernel_matches_plain_attention(name, group, prompt, window):
    random, length = np.random.default_rng(0), 40 if prompt else 140
    dtype, tolerance = (np.float32, 1e-5) if name in ON_CPU else (jnp.bfloat16, 0.03)
    shapes = [(2, group, 4, length, 16), *[(2, group, 2, length, 16)] * 2, *[(2, 1, 2, prompt, 16)] * 2]
    arrays = [random.normal(0, 0.5, shape).astype(dtype) for shape in shapes[: 5 if prompt else 3]]
    padded = positions_of(np.arange(prompt or length) >= np.array([[0], [(prompt or length) - 5]]))
    slots = padded[:, -1:] + 1 + np.arange(length)
    span = Span(slots, slots, padded) if prompt else Span(padded, padded)
    real = (span.queries >= 0)[:, None, None, :, None]

    def with_gradients(fn):
        def run(q, k, v, *memory):
            return fn(q, KeyValues(k, v), KeyValues(*memory) if memory else None, span, window=window) * real

        y, back = jax.vjp(jax.jit(run), *arrays)
        return [np.asarray(x, np.float32) for x in (y, *back(arrays[0]))]

    expected = with_gradients(functools.partial(attend, causal=True))
    for ours, theirs in zip(with_gradients(ON_CPU.get(name, kernels.cudnn)), expected, strict=True):
        assert_close(ours, theirs, tolerance)


@pytest.mark.slow
@pytest.mark.parametrize("name", ON_CPU)
def test_a_sharded_update_is_the_same_through_a_kernel(name, monkeypatch):
    monkeypatch.setitem(kernels.KERNELS, "splash", ON_CPU[name])
    monkeypatch.setattr(kernels, "_trial", lambda *_: None)
    model = {"name": f"tiny-random:llama,intermediate_size={40 + len(name)}", "trained_blocks": None}
    settings = {"model": model, "mesh": {"data": 1, "fsdp": 2, "tensor": 2}}
    with parts(**settings) as p:
        trained, batch = nudged(p.state.trained), p.collect().batch
        expected = grads_of(p, trained, batch)[0]
    with parts(**settings, **{"model.attention": "splash"}) as p:
        assert p.networks.roles["policy"].model.attention == "splash"
        assert_close(grads_of(p, trained, batch)[0], expected)


def test_a_kernel_that_fails_or_is_wrong_falls_back(monkeypatch):
    arch, t5 = (Pretrained(f"tiny-random:{name}").arch for name in ("llama", "t5"))
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    monkeypatch.setattr(kernels, "_trial", kernels._trial.__wrapped__)
    assert "bfloat16" in kernels.choose("auto", arch, jnp.float32)[1]
    assert "decoder-only" in kernels.choose("auto", t5, jnp.bfloat16)[1]

    def chosen(kernel, wanted="auto"):
        monkeypatch.setitem(kernels.KERNELS, "cudnn", kernel)
        return kernels.choose(wanted, arch, jnp.bfloat16)

    assert chosen(ON_CPU["cudnn"]) == ("cudnn", "")
    assert chosen(functools.partial(attend, causal=False)) == (
        "plain",
        "cudnn disagrees with plain attention here",
    )
    assert "does not run here (division by zero" in chosen(lambda *_, **__: 1 / 0)[1]
    with pytest.raises(UserError, match=r"model\.attention is 'cudnn', but cudnn does not run here"):
        chosen(lambda *_, **__: 1 / 0, "cudnn")


def abstract_step(recipe, response):
    """The state, the frozen weights and a batch with all that PPO reads, as shapes."""
    plan, c = memory.Memory(recipe), recipe.config
    shape = (c.train.batch_size, c.generation.responses_per_prompt, response)
    prompt = [jax.ShapeDtypeStruct((shape[0], plan.prompt), dtype) for dtype in (jnp.int32, bool)]
    ids, mask, number = (jax.ShapeDtypeStruct(shape, dtype) for dtype in (jnp.int32, bool, jnp.float32))
    numbers = dict.fromkeys(["logprobs", "ref_logprobs", "values", "advantages", "returns"], number)
    batch = Experience(Sequences(*prompt, ids, mask, mask), value_mask=mask, **numbers)
    return *sharding.abstract((plan.state, plan.frozen)), batch


@pytest.mark.parametrize(("platform", "group", "devices"), [("cuda", 4, 1), ("tpu", 1, 1), ("tpu", 4, 4)])
def test_sampling_and_the_update_lower(monkeypatch, platform, group, devices):
    monkeypatch.setattr(kernels, "_trial", lambda *_: None)
    monkeypatch.setattr(jax, "default_backend", lambda: {"cuda": "gpu"}.get(platform, platform))
    model = {
        "name": "tiny-random:llama,head_dim=64",
        "dtype": "bfloat16",
        "trained_blocks": None,
        "remat": True,
    }
    model["attention"] = "auto" if platform == "tpu" else "plain"  # cuDNN lowers only where it is installed
    mesh = {"data": 1, "fsdp": math.isqrt(devices), "tensor": math.isqrt(devices)}
    config = small_config(model=model, mesh=mesh, **{"generation.responses_per_prompt": group})
    with session(config):
        recipe = Recipe(config, {"train": PROMPTS})
        state, frozen, batch = abstract_step(recipe, 6)
        s, rows = batch.sequences, np.arange(4)
        start = Sequences.unanswered(s.prompt, s.prompt_mask, group)
        sample = recipe.rollouts.sample.trace(frozen, state.trained, start, rows, KEY)
        update = recipe.loop.compiled_update(state, 16).trace(state, frozen, batch, KEY)
        sample, update = (x.lower(lowering_platforms=(platform,)).as_text() for x in (sample, update))
    assert "stablehlo.while" in sample and "xbf16>" in sample and "xbf16>" in update
    assert all(x.dtype == jnp.float32 for x in jax.tree.leaves(state.trained))
    fused = set(re.findall(r'kernel_name = "splash_mha_(fwd|dq|dkv)', update))
    assert fused == ({"fwd", "dq", "dkv"} if platform == "tpu" else set())


def test_a_long_update_holds_no_whole_logits():
    model = {
        "name": "tiny-random:llama,vocab_size=152000,max_position_embeddings=2048",
        "trained_blocks": None,
    }
    generation = {"max_new_tokens": 1024, "responses_per_prompt": 4}
    config = small_config(model=model, generation=generation, ppo={"minibatches": 1, "entropy_coef": 0.1})
    with session(config):
        recipe = Recipe(config, {"train": PROMPTS})
        update = jax.jit(make_update(recipe.method, recipe.optimizer, 16))
        program = update.lower(*abstract_step(recipe, 1024), KEY).compile()
    shapes = [list(map(int, x.split(","))) for x in set(re.findall(r"f32\[([\d,]+)\]", program.as_text()))]
    assert max(math.prod(shape) for shape in shapes if 152_000 in shape) == 1024 * 152_000
    assert program.memory_analysis().temp_size_in_bytes < 16 * 1024 * 152_000 * 4 / 2


def test_the_plan_counts_the_bytes_that_a_device_holds():
    settings = {
        "mesh": {"data": 2, "fsdp": 2, "tensor": 2},
        "critic.trunk": "separate",
        "model.dtype": "bfloat16",
    }
    with parts(**settings) as p:
        held = sum(x.addressable_shards[0].data.nbytes for x in jax.tree.leaves((p.state, p.frozen)))
        model, s = p.networks.roles["policy"].model, p.data.batch(range(4)).sequences
        cache = jax.jit(lambda base: model.prefill(base, s.prompt, s.prompt_mask, 2, 6)[0])(p.frozen["base"])
        cached = sum(x.nbytes for x in jax.tree.leaves((cache.memory, cache.own))) // 8
    with sharding.imagined((2, 2, 2)):
        phases = memory.Memory(Recipe(p.config, {"train": PROMPTS})).phases(4)
    assert (phases["update"].state, phases["sample"].cache) == (held, cached)


def test_the_plan_counts_a_cache_for_each_beam():
    def cache(**generation):
        with sharding.imagined((1, 1, 1)):
            recipe = Recipe(small_config(generation=generation), {"train": PROMPTS})
            return memory.Memory(recipe).phases(4)["sample"].cache

    assert cache(beams=5) == cache(responses_per_prompt=5) > cache()


@pytest.mark.parametrize("name", ["ppo_tldr", "reward_tldr", "ilql_randomwalks", "reader_coqa", "grpo_gsm8k"])
def test_a_plan_needs_no_weights_data_or_devices(tmp_path, monkeypatch, capsys, name):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(Pretrained, "load", lambda self: pytest.fail("weights were loaded"))
    flags = [f"--config=configs/{name}.py:tiny", "--mode=plan", "--config.data.train=absent.jsonl"]
    flags += ["--config.data.max_prompt_length=8", "--config.data.max_completion_length=8"] * ("ilql" in name)
    assert main([*flags, "--devices=256", "--processes=32", "--config.mesh.fsdp=None"]) == 0
    shown = capsys.readouterr().out
    assert "(1, 256, 1)" in shown and "optimizer" in shown and not list(tmp_path.iterdir())


def test_the_microbatch_fits_the_device_and_is_kept(tmp_path, monkeypatch):
    config = small_config()
    with session(config):
        needs = memory.Memory(Recipe(config, {"train": PROMPTS})).update

        def with_room_for(size):
            room = needs(size).total / memory.HEADROOM + 1
            monkeypatch.setattr(memory, "capacity", lambda: room)

        with_room_for(2)
    train(tmp_path)
    assert json.loads((tmp_path / "config.json").read_text())["microbatch_size"] == 2
    monkeypatch.setattr(memory, "capacity", lambda: 1e12)
    train(tmp_path, **{"train.steps": 4})
    assert json.loads((tmp_path / "config.json").read_text())["microbatch_size"] == 2


def test_running_out_of_memory_names_the_fields(tmp_path):
    def greedy(completions):
        jnp.ones(2**47).block_until_ready()
        return letters(completions)

    with pytest.raises(UserError, match=r"ran out of memory.*Lower train\.microbatch_size.*model\.remat"):
        train(tmp_path, {"rewards": greedy})


def test_a_profile_is_written_and_only_the_first_step_compiles(tmp_path):
    train(tmp_path, **{"log.profile": True})
    [trace] = tmp_path.glob("profile/**/*.xplane.pb")
    assert b"jit_update" in trace.read_bytes()
    assert [row["time/compile"] > 0 for row in lines(tmp_path / "metrics.jsonl")] == [True, False, False]


def experiment(script, *flags):
    # Without the suite's compiler settings, under which the time to compile grows with the size squared.
    env = {name: x for name, x in os.environ.items() if not name.startswith(("JAX_", "XLA_"))}
    command = [sys.executable, Path(__file__).parents[1] / "experiments" / script, *flags]
    return subprocess.check_output(command, env=env | {"JAX_PLATFORMS": "cpu"}, text=True)


@pytest.mark.slow
def test_the_manual_has_the_plans():
    assert experiment("memory_plans.py") in (Path(__file__).parents[1] / "docs" / "scaling.md").read_text()


@pytest.mark.slow
def test_ppo_at_seven_billion_weights_compiles_on_64_devices():
    shown = experiment("memory_plans.py", "--compile", "6.9B", "64")
    phases = {row.pop("phase"): row for row in map(json.loads, shown.splitlines())}
    state = sum(phases.pop("plan").values())
    # Two networks with two moments each, and two in bfloat16. One replicated matrix would add 7%.
    assert state == pytest.approx((6.86e9 + 6.65e9) * (12 + 2) / 64, rel=0.03)
    assert phases["update"]["argument_bytes"] < state
    # The largest is a table, gathered while it is in use. All rows' hidden states would be five times that.
    assert len(phases) == 5 and max(row["largest_array"] for row in phases.values()) <= 50432 * 4096 * 1.5


@pytest.mark.hub
def test_the_benchmark_runs_beside_a_plain_transformers_loop():
    shown = experiment("benchmark.py", "--sizes=tiny", "--steps=1", "--workloads", "ppo", "generate_8")
    rows = [[cell.strip() for cell in line.split("|")[1:-1]] for line in shown.splitlines()[4:]]
    assert [row[:2] for row in rows] == [
        [x, y] for x in ("ppo", "generate_8") for y in ("rlhf_jax", "Transformers")
    ]
    assert all(float(row[5]) > 0 and float(row[7]) > 0.1 for row in rows)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["bench_ppo", "bench_grpo"])
def test_tiny_benchmark_recipes_give_every_response_its_full_length(tmp_path, name):
    assert main([f"--config=configs/{name}.py:tiny", f"--workdir={tmp_path}"]) == 0
    assert [row["length"] for row in lines(tmp_path / "metrics.jsonl")] == [8] * 10
