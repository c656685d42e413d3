"""The memory plan, and the sizes that are chosen by it."""

import json
import math
import os
import re
import subprocess
import sys

import jax
import jax.numpy as jnp
import pytest
from support import PAIRS, PROMPTS, ROOT, letters, lines, parts, small_config, train, write_lines

import rlhf_jax
from rlhf_jax import UserError, load_config, plan
from rlhf_jax.algorithms import ALGORITHMS
from rlhf_jax.hf.pretrained import Pretrained
from rlhf_jax.main import main
from rlhf_jax.parallel import sharding
from rlhf_jax.run.prepare import set_up
from rlhf_jax.run.remedies import simulated_run
from rlhf_jax.run.session import session
from rlhf_jax.sampling.sampler import Layout
from rlhf_jax.tools.gpus import FRACTION
from rlhf_jax.tools.hlo import HloProgram, collectives, kernel_count
from rlhf_jax.tools.memory import HEADROOM, Hardware
from rlhf_jax.tools.plan import compile_phases, make_plan
from rlhf_jax.tools.targets import Target
from rlhf_jax.workdir.logs import Display

GPU = jax.sharding.AbstractDevice("a GPU", None, "gpu")


def memory_of(config, capacity=1e12):
    return set_up(config, {"train": PROMPTS}, "inspect", Hardware(capacity)).memory


def assert_every_phase_compiles(config, splits):
    with session(config):
        run = set_up(config, splits, "train")
        compiled = compile_phases(run.memory, jax.devices(), Display(quiet=True))
        assert compiled.keys() == run.memory.phases().keys()
        [update] = compiled["update"]
        assert update.peak_bytes > run.memory.state
    return update.program


@pytest.mark.slow
@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_every_algorithm_compiles_without_weights_or_data(monkeypatch, algorithm):
    monkeypatch.setattr(Pretrained, "load", lambda *_: pytest.fail("weights were loaded"))
    if algorithm == "reader":
        config = load_config("configs/reader_coqa.py:tiny", mesh={"data": 1})
    else:
        config = small_config(algorithm, **{"data.max_prompt_length": 16})
    assert_every_phase_compiles(config, {})


@pytest.mark.slow
def test_the_compiled_update_has_the_terms_of_mixer_and_the_pretraining_mix(tmp_path):
    rows = [{"prompt": row["prompt"], "completion": row["chosen"]} for row in PAIRS]
    texts = write_lines(tmp_path / "texts.jsonl", [{"text": row["chosen"]} for row in PAIRS])
    config = small_config(mixer={"length": 2}, pretraining={"data": texts, "coef": 0.1})
    _, metrics = assert_every_phase_compiles(config, {"train": rows}).out_info
    assert {"loss/policy", "loss/mixer", "loss/pretraining"} <= metrics.keys()


@pytest.mark.slow
def test_a_sampler_with_its_own_devices_compiles():
    """CPU devices stand in for the virtual GPUs."""
    config = small_config("grpo", rollout={"lag": 1, "devices": 2}, **{"data.max_prompt_length": 16})
    devices = tuple(jax.devices()[:3])
    target = Target(Hardware(1e12), 3, sharding.mesh_of(devices).abstract_mesh.abstract_device, gpus=devices)
    with simulated_run(config, {}, target) as run:
        phases = make_plan(run.memory, target, Display(quiet=True))["phases"]
    assert {"send", "sampler's devices"} < phases.keys() and all(x["peak_bytes"] for x in phases.values())


@pytest.mark.slow
def test_a_long_update_holds_no_whole_logits():
    model = {
        "name": "tiny-random:llama,vocab_size=152000,max_position_embeddings=2048",
        "trained_blocks": None,
    }
    generation = {"max_new_tokens": 1024, "responses_per_prompt": 4}
    config = small_config(model=model, generation=generation, ppo={"minibatches": 1, "entropy_coef": 0.1})
    with session(config):
        setup = set_up(config, {"train": PROMPTS}, "train")
        [(program, *_)] = compile_phases(setup.memory, jax.devices(), Display(quiet=True))["update"]
    shapes = [list(map(int, x.split(","))) for x in set(re.findall(r"f32\[([\d,]+)\]", program.as_text()))]
    assert max(math.prod(shape) for shape in shapes if 152_000 in shape) <= 1024 * 152_000
    assert program.memory_analysis().temp_size_in_bytes < 16 * 1024 * 152_000 * 4 / 2


@pytest.mark.slow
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
        cached = sum(x.nbytes for x in jax.tree.leaves((cache.prompt, cache.responses))) // 8
    with sharding.abstract_mesh((2, 2, 2)):
        memory = memory_of(p.config)
        assert memory.sample(Layout(tensor=2), 64).cache == cached
        assert 0 <= held - memory.phases()["update"].state < 64  # a few counters are left out


def with_correction(name, lag=1, **model):
    model |= {"name": "tiny-random:llama,vocab_size=32768,hidden_size=256,num_hidden_layers=1"}
    model |= {"trained_blocks": None}
    return small_config("grpo", model=model, rollout={"lag": lag, "correction": name})


@pytest.mark.parametrize("lag", [0, 1])
def test_the_plan_counts_the_second_pass_of_score_centering(lag):
    def extra(**model):
        masked, centered = (memory_of(with_correction(x, lag, **model)) for x in ("masked", "centered"))
        return centered.update(2).total - masked.update(2).total

    with sharding.abstract_mesh((1, 1, 1)):
        assert extra() - extra(lora_rank=2) == 4 * 32768 * 256 and extra(lora_rank=2) > 0
        room = room_for(memory_of(with_correction("masked", lag)).update(4))
        sizes = [memory_of(with_correction(x, lag), room).sizes.update for x in ("masked", "centered")]
    assert sizes[0] >= 4 > sizes[1]


def test_the_plan_counts_a_cache_for_each_beam():
    def cache(**generation):
        with sharding.abstract_mesh((1, 1, 1)):
            return memory_of(small_config(generation=generation)).phases()["sample"].cache

    assert cache(beams=5) == cache(responses_per_prompt=5) > cache()


@pytest.mark.parametrize("name", ["ppo_tldr", "reward_tldr", "ilql_randomwalks", "reader_coqa", "grpo_gsm8k"])
def test_a_plan_needs_no_weights_data_or_devices(tmp_path, monkeypatch, capsys, name):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(Pretrained, "load", lambda *_: pytest.fail("weights were loaded"))
    flags = [f"--config=configs/{name}.py:tiny", "--mode=plan", "--config.data.train=absent.jsonl"]
    flags += ["--config.data.max_prompt_length=8", "--config.data.max_completion_length=8"] * ("ilql" in name)
    assert main([*flags, "--devices=256", "--processes=32", "--config.mesh.fsdp=None"]) == 0
    shown = capsys.readouterr().out
    assert "(1, 256, 1)" in shown and "optimizer" in shown and not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("flags", "said"),
    [
        ("--mode=plan --target=h200:8", "Give one of h100, a100, l4, t4, v4"),
        ("--mode=plan --target=h100:0", "and a count"),
        ("--mode=plan --target=h100:999999999", "count of up to 16,384"),
        ("--mode=plan --target=", "Give one of"),
        ("--mode=plan --target=h100:8 --devices=8", "in place of --devices"),
        ("--target=h100:8", "--target is for --mode=plan"),
        ("--mode=plan --target=v5e:8 --processes=3", "multiple of --processes = 3"),
        ("--mode=plan --target=0GB", "or a GPU's memory"),
    ],
)
def test_a_target_that_cannot_be_planned_for_is_explained(capsys, flags, said):
    assert main(["--config=configs/ppo_tldr.py:tiny", *flags.split()]) == 2
    assert said in capsys.readouterr().err


@pytest.mark.parametrize(
    ("target", "capacity", "said"),
    [
        ("v5e:8", 16e9, "8 x TPU v5 lite"),
        ("24GB:1", 18e9, "with cudnn attention"),
        ("t4", 11.865e9, "they need the extra `cuda12`"),
    ],
)
def test_every_kind_of_target_gets_an_estimate(monkeypatch, tmp_path, capsys, target, capacity, said):
    monkeypatch.setitem(sys.modules, "jax_cuda12_plugin", None)
    monkeypatch.setitem(sys.modules, "jax_cuda13_plugin", None)
    flags = ["--mode=plan", f"--target={target}", f"--workdir={tmp_path}", "--config.model.dtype=bfloat16"]
    flags += ["--config.model.name=tiny-random:llama", "--config=configs/ppo_tldr.py:tiny"]
    assert main(flags) == 0 and said in capsys.readouterr().out
    written = json.loads((tmp_path / "plan.json").read_text())
    assert (written["fits"], written["capacity_bytes"], written["remedies"]) == (True, capacity, [])
    assert list(written["phases"]) == ["load", "sample", "measure", "reward", "update", "export"]
    assert all(x["estimated_bytes"] > 0 and x["peak_bytes"] is None for x in written["phases"].values())


def wide_sft(**fields):
    """Trains 0.6 billion weights, which take 7 GB with their optimizer state."""
    name = "tiny-random:llama,hidden_size=4096,intermediate_size=24576,max_position_embeddings=1024"
    return load_config(algorithm="sft", **{"model.name": name, "data.max_prompt_length": 512} | fields)


@pytest.mark.slow
@pytest.mark.parametrize(("gigabytes", "combined"), [(16, False), (2, True)])
def test_a_run_that_does_not_fit_gets_settings_that_do(monkeypatch, gigabytes, combined):
    def fits(settings):
        fields, devices = dict(settings), settings.get("devices", 1)
        with monkeypatch.context() as patch:
            patch.setattr("rlhf_jax.run.modes.remedies", lambda *_: [])
            patch.setenv(FRACTION, str(fields.pop(FRACTION, 0.75)))
            fields.pop("devices", None)
            return plan(wide_sft(**fields), target=f"{gigabytes}GB:{devices}")["fits"]

    result = plan(wide_sft(), target=f"{gigabytes}GB:1")
    options = [x["settings"] for x in result["remedies"]]
    assert not result["fits"] and all(map(fits, options))
    assert {"model.remat": True} not in options  # the weights are the problem, and not the activations
    if combined:
        assert "model.lora_rank" in options[0] and len(options[0]) > 1
        assert not any(fits({k: x for k, x in options[0].items() if k != name}) for name in options[0])
    else:
        assert {"model.lora_rank": 16} in options and {"devices": 2} in options


@pytest.mark.slow
def test_the_command_fails_if_the_run_does_not_fit(tmp_path, capsys):
    flags = ["--config.algorithm=sft", f"--config.model.name={wide_sft().model.name}", "--mode=plan"]
    assert main([*flags, "--target=16GB", f"--workdir={tmp_path}"]) == 2
    shown = capsys.readouterr()
    assert "--config.model.lora_rank=16" in shown.out and "does not fit" in shown.err
    assert json.loads((tmp_path / "plan.json").read_text())["fits"] is False


@pytest.mark.parametrize(
    ("target", "fields", "mesh"),
    [("80GB:8", {}, (8, 1, 1)), ("8GB:8", {}, (1, 8, 1)), ("8GB:8", {"mesh.fsdp": 1}, (8, 1, 1))],
)
def test_the_default_mesh_shards_only_if_it_must(monkeypatch, capsys, target, fields, mesh):
    monkeypatch.setattr("rlhf_jax.run.modes.remedies", lambda *_: [])
    assert plan(wide_sft(**fields), target=target)["fits"] == (not fields)
    assert f"mesh of {mesh}" in capsys.readouterr().out


@pytest.mark.slow
def test_a_run_that_was_sharded_by_default_stays_sharded(tmp_path, monkeypatch):
    def run(steps):
        fields = {"model.name": "tiny-random:llama", "train.steps": steps, "evaluation.before": False}
        config = load_config(algorithm="sft", log={"quiet": True, "tensorboard": False}, **fields)
        return rlhf_jax.train(config, tmp_path, train_data=PAIRS, validation_data=PAIRS[:2])

    monkeypatch.setattr(jax, "device_count", lambda: 2)
    monkeypatch.setattr(Hardware, "here", lambda: Hardware(1))
    assert run(1).state.step.sharding.mesh.axis_sizes == (1, 2, 1) and jax.sharding.get_mesh().empty
    monkeypatch.setattr(Hardware, "here", lambda: Hardware(1e12))
    assert run(2).state.step.sharding.mesh.axis_sizes == (1, 2, 1)


def test_the_sampler_gets_the_fastest_layout_and_the_most_rows_that_fit():
    model = {
        "name": "tiny-random:llama,hidden_size=1024,intermediate_size=4096",
        "lora_rank": 2,
        "trained_blocks": None,
    }
    config = small_config(model=model, **{"train.batch_size": 512, "generation.max_new_tokens": 200})

    def sizes(devices, layout, rows):
        with sharding.abstract_mesh((1, devices, 1), GPU):
            return memory_of(config, room_for(memory_of(config).sample(layout, rows))).sizes[:2]

    assert sizes(8, whole := Layout(1, merge=True, join=True), 32) == (whole, 32)
    assert sizes(8, Layout(4, merge=True), 8) == (Layout(4, merge=True), 8)
    assert sizes(1, Layout(1), 16) == (Layout(1), 16)


def test_the_kernels_and_collectives_of_a_loop_are_counted():
    text = """
%gather (p: bf16[4,8]) -> bf16[32,8] {
  ROOT %inner = bf16[32,8]{1,0} all-gather(%p), dimensions={0}
}
%body (p: (s32[], f32[8])) -> (s32[], f32[8]) {
  %x = f32[8]{0} get-tuple-element(%p), index=1
  %a = (f32[8]{0}, f32[64]{0}) all-gather-start(%x), dimensions={0}
  %b = f32[64]{0} all-gather-done(%a)
  %c = ((bf16[4,8]), bf16[32,8]) async-start(%w), calls=%gather
  %d = bf16[32,8]{1,0} async-done(%c)
  ROOT %e = f32[8]{0} fusion(%b), kind=kLoop, calls=%elsewhere
}
%condition (p: (s32[], f32[8])) -> pred[] {
  ROOT %all = pred[] all-reduce(%done), to_apply=%and
}
ENTRY %main (x: f32[8]) -> f32[8] {
  %outside = f32[512]{0} all-gather(%x), dimensions={0}
  ROOT %loop = (s32[], f32[8]{0}) while(%x), condition=%condition, body=%body, metadata={op_name="jit(f)/decode/while"}
}
"""  # noqa: E501
    [step] = HloProgram(text).loops("decode")
    assert kernel_count(step) == 4 and sorted(x.bytes for x in collectives(step)) == [1, 256, 512]


def room_for(phase):
    return phase.state + (phase.total - phase.state) / HEADROOM + 1


@pytest.mark.slow
def test_the_microbatch_fits_the_device_and_is_kept(tmp_path, monkeypatch):
    with session(config := small_config()):
        room = room_for(memory_of(config).update(2))
    monkeypatch.setattr(Hardware, "here", lambda: Hardware(room))
    train(tmp_path)
    assert json.loads((tmp_path / "config.json").read_text())["microbatch_size"] == 2
    monkeypatch.setattr(Hardware, "here", lambda: Hardware(1e12))
    train(tmp_path, **{"train.steps": 4})
    assert json.loads((tmp_path / "config.json").read_text())["microbatch_size"] == 2


def test_running_out_of_memory_names_the_fields(tmp_path):
    def greedy(completions):
        jnp.ones(2**47).block_until_ready()
        return letters(completions)

    with pytest.raises(UserError, match=r"ran out of memory.*Lower train\.microbatch_size.*model\.remat"):
        train(tmp_path, {"rewards": greedy})


@pytest.mark.slow
def test_a_profile_is_written_and_only_the_first_step_compiles(tmp_path):
    train(tmp_path, **{"log.profile": True})
    [trace] = tmp_path.glob("profile/**/*.xplane.pb")
    assert b"scan_minibatches" in trace.read_bytes()
    assert [row["time/compile"] > 0 for row in lines(tmp_path / "metrics.jsonl")] == [True, False, False]


def in_a_process(*arguments, **environment):
    # Without the suite's compiler settings, under which the time to compile grows with the size squared.
    env = {name: x for name, x in os.environ.items() if not name.startswith(("JAX_", "XLA_"))}
    env |= {"JAX_PLATFORMS": "cpu"} | environment
    return subprocess.check_output([sys.executable, *arguments], env=env, text=True, cwd=ROOT / "experiments")


@pytest.mark.slow
def test_the_manual_has_todays_estimates():
    row = in_a_process("memory_plans.py", "Qwen3-0.6B", "all", "t4:1")
    assert row.count("|") == 8 and row in (ROOT / "docs" / "scaling.md").read_text()


ON_64_DEVICES = """
import json, math, re, tempfile, jax, memory_plans
from rlhf_jax.tools.plan import compile_phases
from rlhf_jax.run.prepare import set_up
from rlhf_jax.run.session import session
from rlhf_jax.workdir.logs import Display
with tempfile.TemporaryDirectory() as folder:
    config = memory_plans.config_of("ppo", "Pythia-6.9B", "all", folder, layers=2)
    with session(config):
        setup, found = set_up(config, {}, "train"), {}
        phases = compile_phases(setup.memory, jax.devices(), Display(quiet=True))
        for phase, programs in phases.items():
            text = "".join(p.program.as_text() for p in programs)
            shapes = set(re.findall(r"(?:bf16|f32)\\[([\\d,]+)\\]", text))
            largest = max(math.prod(map(int, shape.split(","))) for shape in shapes)
            found[phase] = largest, programs[0].program.memory_analysis().argument_size_in_bytes
        print(json.dumps([setup.memory.state, found]))
"""


@pytest.mark.slow
def test_ppo_at_the_width_of_seven_billion_weights_compiles_on_64_devices():
    state, phases = json.loads(in_a_process("-c", ON_64_DEVICES, JAX_NUM_CPU_DEVICES="64").splitlines()[-1])
    blocks, table = 2 * 12 * 4096**2, 50432 * 4096
    # Two networks with two moments each, and two in bfloat16. One replicated matrix would add over 10%.
    assert state == pytest.approx((2 * blocks + 3 * table) * (12 + 2) / 64, rel=0.03)
    assert phases["update"][1] < state
    # The largest is a table, gathered while it is in use. All rows' hidden states would be five times that.
    assert len(phases) == 6 and max(largest for largest, _ in phases.values()) <= 1.5 * table


@pytest.mark.slow
@pytest.mark.parametrize("name", ["bench_ppo", "bench_grpo"])
def test_tiny_benchmark_recipes_give_every_response_its_full_length(one_device, tmp_path, name):
    assert main([f"--config=configs/{name}.py:tiny", f"--workdir={tmp_path}", "--config.train.steps=2"]) == 0
    assert [row["length"] for row in lines(tmp_path / "metrics.jsonl")] == [8] * 2


@pytest.mark.parametrize(
    ("recipe", "model"),
    [
        ("reader_coqa.py:full", "tiny-random:bert,max_position_embeddings=512"),
        ("sft_rewrite.py:full", "tiny-random:gpt2,n_positions=1024"),
        ("ppo_tldr.py:rlhf_tiny", None),
    ],
)
def test_a_recipe_plans_without_its_data_or_its_earlier_stages(recipe, model, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    flags = [f"--config.model.name={model}"] if model else []
    assert main([f"--config=configs/{recipe}", "--mode=plan", "--workdir=plan", *flags]) == 0
    assert (
        json.loads((tmp_path / "plan" / "plan.json").read_text())["phases"]["update"]["estimated_bytes"] > 0
    )
    assert not (tmp_path / "runs").exists()
