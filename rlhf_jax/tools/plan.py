"""Plans the memory of a run."""

import contextlib
import dataclasses
import functools
import importlib.util
import math
import os
import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple
from unittest import mock

import jax
import numpy as np
from jax.experimental import topologies
from jax.sharding import AbstractDevice, AxisType, Mesh, NamedSharding
from ml_collections import ConfigDict

from rlhf_jax.arrays.batch import Batch, Experience, Sequences
from rlhf_jax.config.checks import check, is_read
from rlhf_jax.core import offline, online
from rlhf_jax.core.trainer import Trainer
from rlhf_jax.core.update import State, initial_state, update
from rlhf_jax.errors import UserError
from rlhf_jax.evaluation.forward import forward_evaluator
from rlhf_jax.models import attention, matmul
from rlhf_jax.models.architecture import Params
from rlhf_jax.parallel import sharding
from rlhf_jax.run.prepare import Run, set_up
from rlhf_jax.sampling.decode import DECODE
from rlhf_jax.tools import hlo
from rlhf_jax.tools.memory import Hardware, Memory
from rlhf_jax.workdir import folders
from rlhf_jax.workdir.logs import Display, write_json


class Card(NamedTuple):
    name: str
    capability: tuple[int, int]
    memory: int  # bytes, as the driver reports them
    bandwidth: int  # GB/s
    cores: int
    fpus_per_core: int
    threads_per_core: int
    shared_kib: int  # per core
    l2_mib: int
    gigahertz: float


CARDS = {
    "h100": Card("NVIDIA H100 80GB HBM3", (9, 0), 84_942_979_072, 3352, 132, 128, 2048, 228, 50, 1.98),
    "a100": Card("NVIDIA A100-SXM4-80GB", (8, 0), 84_980_000_000, 2039, 108, 64, 2048, 164, 40, 1.41),
    "l4": Card("NVIDIA L4", (8, 9), 23_580_000_000, 300, 58, 128, 1536, 100, 48, 2.04),
    "t4": Card("Tesla T4", (7, 5), 15_820_000_000, 320, 40, 64, 1024, 64, 4, 1.59),
}
# Each chip's `device_kind` and memory. Plans for these are estimated, and not compiled.
TPUS = {
    "v4": ("TPU v4", 32e9),
    "v5e": ("TPU v5 lite", 16e9),
    "v5p": ("TPU v5", 95e9),
    "v6e": ("TPU v6 lite", 32e9),
}
CUDNN = (9, 10)  # the version that is compiled for
MOST = 16_384  # devices
FRACTION = "XLA_PYTHON_CLIENT_MEM_FRACTION"


def parse(target: str) -> tuple[str, int]:
    name, colon, count = target.lower().partition(":")
    if name not in CARDS | TPUS or (colon and not (count.isdecimal() and 0 < int(count) <= MOST)):
        raise UserError(
            f"--target is {target!r}. Give one of {', '.join(CARDS | TPUS)} and a count of up to {MOST:,}, "
            "as in h100:8."
        )
    return name, int(count or 1)


@dataclass(frozen=True)
class Target:
    card: Card
    count: int

    @property
    def capacity(self) -> float:
        """JAX allocates 75% of a card's memory, unless the environment sets another fraction."""
        share = os.environ.get("XLA_CLIENT_MEM_FRACTION") or os.environ.get(FRACTION) or 0.75
        return self.card.memory * float(share)

    def devices(self) -> list[Any]:
        """Call this before JAX first looks at its devices: without a GPU, its CUDA plugin would not load."""
        if not any(importlib.util.find_spec(f"jax_cuda{version}_plugin") for version in (12, 13)):
            raise UserError(
                "--target needs XLA's GPU compiler, but no GPU. On Linux, install the extra `cuda12`, as in "
                "`pip install '.[cuda12]'`, or add `jax[cuda12]` in the version of your JAX."
            )
        jax.config.update("jax_platforms", "cpu")
        jax.devices()
        return topologies.get_topology_desc(
            platform="cuda", target_config=self._description(), topology=f"1x1x{self.count}"
        ).devices

    @contextlib.contextmanager
    def as_driver(self) -> Iterator[None]:
        """Fakes the driver queries of JAX's cuDNN attention, answering for the target card."""

        def version() -> int:
            if self.card.capability < (8, 0):
                raise RuntimeError("it needs compute capability 8.0")
            return CUDNN[0] * 10_000 + CUDNN[1] * 100

        def numbers(capability: str) -> tuple[int, ...]:
            return tuple(map(int, capability.split(".")))

        with mock.patch.multiple(
            "jax._src.cudnn.fused_attention_stablehlo",
            check_cudnn_version=version,
            check_compute_capability=lambda wanted: self.card.capability >= numbers(wanted),
            is_cuda_compute_capability_equal=lambda wanted: self.card.capability == numbers(wanted),
        ):
            yield

    def _description(self) -> str:
        """XLA's `GpuTargetConfigProto`, as text."""
        card, (major, minor) = self.card, self.card.capability
        figures = {
            "threads_per_block_limit": 1024,
            "threads_per_warp": 32,
            "shared_memory_per_block": 48 * 2**10,
            "shared_memory_per_block_optin": (card.shared_kib - (major >= 8)) * 2**10,
            "shared_memory_per_core": card.shared_kib * 2**10,
            "threads_per_core_limit": card.threads_per_core,
            "core_count": card.cores,
            "fpus_per_core": card.fpus_per_core,
            "block_dim_limit_x": 2**31 - 1,
            "block_dim_limit_y": 2**16 - 1,
            "block_dim_limit_z": 2**16 - 1,
            "memory_bandwidth": card.bandwidth * 10**9,
            "l2_cache_size": card.l2_mib * 2**20,
            "clock_rate_ghz": card.gigahertz,
            "device_memory_size": card.memory,
            "registers_per_core_limit": 2**16,
            "registers_per_block_limit": 2**16,
            "cuda_compute_capability": f"{{ major: {major} minor: {minor} }}",
        }
        return (
            f"gpu_device_info {{ {' '.join(f'{name}: {x}' for name, x in figures.items())} }} "
            f'platform_name: "CUDA" dnn_version_info {{ major: {CUDNN[0]} minor: {CUDNN[1]} }} '
            f'device_description_str: "{card.name}"'
        )


class Compiled(NamedTuple):
    program: Any
    peak_bytes: int  # on one device: the state, the program's other arguments, its temporaries and results
    seconds: float


@dataclasses.dataclass(eq=False, kw_only=True)
class _CompilingTrainer(Trainer):
    """A trainer whose programs are compiled and not run. Each returns the shapes of its results."""

    compile: Callable[..., Any]

    def program(self, phase: str, jitted: jax.stages.Wrapped) -> Callable:
        return functools.partial(self.compile, phase, jitted)


def compile_phases(run: Run, mesh: Mesh, done: Callable[[str], None]) -> dict[str, list[Compiled]]:
    """The programs of each phase, at the config's longest lengths. Call it under `mesh`'s abstract mesh."""
    memory, networks = run.memory, run.networks
    make_state = functools.partial(initial_state, run.trainer)
    rows, key = blank_rows(memory), jax.eval_shape(jax.random.key, 0)
    prompts, group, prompt, response = memory.shape
    state = jax.eval_shape(make_state, memory.trained)
    shapes = (state, memory.frozen, networks.loaded_shapes(), memory.trained)
    with jax.set_mesh(mesh):
        state, frozen, loaded, trained = sharding.abstract(shapes)
    hosts = memory.hardware.hosts
    host = mesh if hosts == 1 else sharding.mesh_of(list(mesh.devices.flat)[: mesh.size // hosts])
    with jax.set_mesh(host):
        reward_models = [sharding.abstract(reward_model.shapes) for reward_model in memory.reward_models]
    phases: dict[str, list[Compiled]] = {}

    def compile_(
        phase: str,
        fn: Any,
        *args: Any,
        held: Any = (state, frozen, reward_models),
        on: Mesh = mesh,
        **coefficients: Any,
    ) -> Any:
        """`held` stays on the devices throughout. Arrays from the host are sent to every device."""
        everywhere, started = NamedSharding(on, jax.P()), time.perf_counter()

        def placed(x: Any) -> Any:
            from_host = hasattr(x, "shape") and getattr(x, "sharding", None) is None
            return jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=everywhere) if from_host else x

        args = jax.tree.map(placed, args)
        with sharding.abstract_mesh(on.axis_sizes):
            program = fn.lower(*args, **coefficients).compile()
        stats = program.memory_analysis()
        new_outputs = stats.output_size_in_bytes - stats.alias_size_in_bytes
        peak = _bytes((held, args)) + stats.temp_size_in_bytes + new_outputs
        phases.setdefault(phase, []).append(Compiled(program, peak, time.perf_counter() - started))
        done(phase)
        return program.out_info

    def layout(tree: Any) -> Any:
        return jax.tree.map(lambda x: x.sharding, tree)

    initial = jax.jit(networks.initial, out_shardings=layout(trained))
    compile_("load", initial, loaded, key, held=reward_models)
    compile_("load", jax.jit(make_state, out_shardings=layout(state)), trained, held=(frozen, reward_models))
    fields = {field.name: getattr(run.trainer, field.name) for field in dataclasses.fields(Trainer)}
    # Packing and episodes depend on the tokens, so the plan compiles padded single turns.
    fields |= {"sizes": run.trainer.sizes._replace(pack=False), "episodes": None}
    trainer = _CompilingTrainer(**fields, compile=compile_)
    batch = batch_shapes(trainer, frozen, state, rows, key)
    for reward_model, params in zip(memory.reward_models, reward_models, strict=True):
        beside = functools.partial(
            compile_, held=(state, frozen, reward_models, batch.frozen_activations), on=host
        )
        with memory.on_one_host():
            reward_model.plan(beside, params, prompts // hosts, prompt, response, group)
    update(trainer, frozen, state, batch, key, step=0)
    [largest, *_] = (x for x in jax.tree.leaves((state, frozen)) if x.shape == memory.largest_tensor.shape)
    compile_("export", jax.jit(sharding.replicate, out_shardings=NamedSharding(mesh, jax.P())), largest)
    return phases


def batch_shapes(trainer: Trainer, frozen: Params, state: State, rows: Batch, key: jax.Array) -> Experience:
    """Goes through a step up to its update, with rewards of 0, and through an offline validation."""
    if not trainer.algorithm.online:
        forward_evaluator(trainer).measure(frozen, state.trained, rows, 0)
        return offline.prepare(trainer, frozen, state.trained, rows)
    rollout = online.generate(trainer, trainer.roles.policy(frozen, state.trained), rows, key, step=0)
    batch = online.forward(trainer, frozen, state.trained, rollout).batch
    zeros = np.zeros(batch.mask.shape, np.float32)
    scores = {"scores": zeros[..., 0], "scored": zeros[..., 0] == 0, "token_scores": zeros}
    batch = batch.replace(**scores, columns=rows.columns(trainer.group))
    return trainer.jit(online.compute_advantages)(batch, state.carry)[0]


def blank_rows(memory: Memory) -> Batch:
    """A step's rows, with the numeric columns of the data if that was read."""
    prompts, group, prompt, response = memory.shape
    numbers = dict.fromkeys(memory.columns, np.zeros(prompts, np.float32))
    sequences, indices = Sequences.blank(prompts, prompt, group, response), np.arange(prompts, dtype=np.int32)
    sequences = sequences.replace(rows_fit=True)  # the longest prompt and response may be of different rows
    return Batch([{}] * prompts, [""] * prompts, indices, sequences, numbers)


def _bytes(tree: Any) -> int:
    """Bytes per device. An array that appears twice in the tree counts once."""
    arrays = {id(x): x for x in jax.tree.leaves(tree) if isinstance(x, jax.ShapeDtypeStruct)}
    return sum(math.prod(x.sharding.shard_shape(x.shape)) * x.dtype.itemsize for x in arrays.values())


def plan(
    config: ConfigDict,
    devices: int | None = None,
    hosts: int | None = None,
    *,
    target: str | None = None,
    workdir: Any = None,
    splits: Mapping[str, object] | None = None,
) -> dict[str, Any]:
    """Plans for this machine's devices by default. For a GPU `target`, every phase is also compiled.

    `splits` has the rows that were given in Python, by split. Returns what `plan.json` holds.
    """
    check(config)
    display = Display()
    splits = _splits_to_measure(config, splits or {}, display)
    name, devices = (None, devices) if target is None else parse(target)
    if name in CARDS:
        figures = _compiled(config, splits, Target(CARDS[name], devices or 1), hosts or 1, display)
    else:
        figures = _estimated(config, splits, devices, hosts, name, display)
    if workdir:
        with folders.opened(path := folders.as_path(workdir), exclusive=False) as opened:
            write_json(opened.files / "plan.json", figures)
        display.say(f"Wrote {path / 'plan.json'}")
    return figures


def _splits_to_measure(
    config: ConfigDict, given: Mapping[str, object], display: Display
) -> dict[str, object]:
    """The config's data is read only if a length has no limit, and so follows the data."""
    splits = dict.fromkeys(["train", "validation", "test"]) | dict(given)
    limits = "data.max_prompt_length", "data.max_completion_length"
    unset = [name for name in limits if is_read(config, name) and config[name] is None]
    if any(rows is not None for rows in given.values()) or (unset and config.data.train):
        return splits
    if unset:
        display.say(
            f"The lengths below are a guess. To plan for yours, set data.train or {' and '.join(unset)}."
        )
    return {}


def _estimated(
    config: ConfigDict,
    splits: Mapping[str, object],
    devices: int | None,
    hosts: int | None,
    tpu: str | None,
    display: Display,
) -> dict[str, Any]:
    """Without `tpu`, assumes devices like the local ones, or on a CPU, accelerators with unlimited memory."""
    hosts = jax.process_count() if hosts is None else hosts
    shape = _mesh_shape(config, jax.device_count() if devices is None else devices, hosts)
    device, hardware = None, Hardware.here()._replace(hosts=hosts)
    if tpu:
        kind, capacity = TPUS[tpu]
        device, hardware = AbstractDevice(kind, None, "tpu"), Hardware(capacity, hosts)
    elif devices is not None and sharding.platform() == "cpu":
        hardware = Hardware(np.inf, hosts, fused=config.model.attention != attention.PLAIN)
    with sharding.abstract_mesh(shape, device), display.showing_warnings():
        memory = set_up(config, splits, "inspect", hardware).memory
        show(memory, display)
        memory.warn_if_too_large()
        unknown = dict.fromkeys(["peak_bytes", "compile_seconds"])
        phases = {name: unknown | {"estimated_bytes": x.total} for name, x in memory.phases().items()}
    return {"phases": phases, "decode": None}


def _compiled(
    config: ConfigDict, splits: Mapping[str, object], target: Target, hosts: int, display: Display
) -> dict[str, Any]:
    shape = _mesh_shape(config, target.count, hosts)
    mesh = Mesh(np.reshape(target.devices(), shape), sharding.AXES, (AxisType.Auto,) * 3)
    with (
        target.as_driver(),
        sharding.abstract_mesh(shape, mesh.abstract_mesh.abstract_device),
        matmul.precision(config.model.matmul_precision),
    ):
        # A user's loss term may read the data's columns, and the pretraining mix is made from its texts.
        if not splits and (config.train.loss_terms or config.pretraining.data):
            splits = {"train": None}
        setup = set_up(config, splits, "train", Hardware(target.capacity, hosts))
        memory, model = setup.memory, setup.networks.model
        kernel, reason = attention.choose(config.model.attention, model.arch, model.dtype)
        reason = reason and f" ({reason})"
        display.say(f"For {target.count} x {target.card.name}, with {kernel} attention{reason}")
        show(memory, display)
        programs = compile_phases(setup, mesh, lambda phase: display.say(f"Compiled a program for: {phase}"))
        phases = {
            name: {
                "peak_bytes": max(x.peak_bytes for x in programs[name]),
                "estimated_bytes": phase.total,
                "compile_seconds": round(sum(x.seconds for x in programs[name]), 1),
            }
            for name, phase in memory.phases().items()
        }
        decode = _decode(memory, programs["sample"][0]) if "sample" in programs else None
    _show_compiled(phases, decode, target, display)
    return {"phases": phases, "decode": decode}


def _mesh_shape(config: ConfigDict, count: int, hosts: int) -> tuple[int, ...]:
    if min(count, hosts) < 1 or count % hosts:
        raise UserError(f"The device count ({count}) must be a positive multiple of --processes = {hosts}.")
    return sharding.mesh_shape(count, **config.mesh)


def _decode(memory: Memory, sampler: Compiled) -> dict[str, int]:
    """The cost of decoding one token, per device."""
    [step] = hlo.Program(sampler.program.as_text()).loops(DECODE)
    _, rows = memory.decoded_together(memory.sizes.layout, memory.sizes.sample)
    moved = sum(x.bytes for x in hlo.collectives(step))
    return {"rows": rows, "kernels": hlo.kernels(step), "collective_bytes": moved}


def show(memory: Memory, display: Display) -> None:
    sizes, phases, (_, _, prompt, response) = memory.sizes, memory.phases(), memory.shape
    mesh = tuple(map(sharding.axis_size, sharding.AXES))
    lengths = f"prompts of {prompt} tokens and responses of {response}"
    display.say(f"On a (data, fsdp, tensor) mesh of {mesh}, with {lengths}")
    roles = [[name, _gb(size)] for name, size in memory.roles.items() if size]
    display.table("State per device, in GB (exact)", ["role", "size"], roles)
    limits = sizes._asdict() | {"reward": max(sizes.reward, default="")}
    display.table(
        "Estimated memory per device, in GB",
        ["phase", "max rows", "state", "weights", "cache", "activations", "total"],
        [[name, str(limits.get(name, "")), *map(_gb, (*x, x.total))] for name, x in phases.items()],
    )
    if "sample" in phases:
        tensor, lora = sizes.layout.mesh_shape[-1], memory.networks.settings.lora_rank
        where = "replicated on each device" if tensor == 1 else f"sharded over {tensor} devices"
        merged = ", with LoRA merged" if sizes.layout.merge else ". Merged LoRA does not fit"
        display.say(f"The sampler's weights are {where}{merged if lora else ''}.")


def _show_compiled(phases: dict[str, dict], decode: dict | None, target: Target, display: Display) -> None:
    rows = [
        [name, _gb(x["peak_bytes"]), _gb(x["estimated_bytes"]), f"{x['compile_seconds']:.0f}"]
        for name, x in phases.items()
    ]
    display.table("Compiled, per device", ["phase", "peak GB", "estimated GB", "seconds to compile"], rows)
    if decode:
        display.say(
            f"Per decoded token, each device runs {decode['kernels']:,} kernels on {decode['rows']:,} rows, "
            f"and exchanges {decode['collective_bytes'] / 1e6:.2f} MB with the others."
        )
    peak, card = max(x["peak_bytes"] for x in phases.values()), target.card.memory
    if peak <= target.capacity:
        verdict = f"fits the {_gb(target.capacity)} GB that JAX allocates on this card."
    elif peak <= 0.95 * card:
        verdict = f"fits this card's {_gb(card)} GB only with {FRACTION}=0.95."
    else:
        verdict = f"does not fit this card's {_gb(card)} GB."
    display.say(f"The peak of {_gb(peak)} GB {verdict}", "bold")


def _gb(size: float) -> str:
    return f"{size / 1e9:.2f}"
