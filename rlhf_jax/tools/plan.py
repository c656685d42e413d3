"""`--mode=plan` shows the memory that a run needs on each device, without the weights or those devices.

XLA can compile for a GPU that is not present, so a plan for a GPU also compiles every phase from shapes,
and reports the compiler's own memory figures. For other devices, the plan is the estimate from `memory.py`.
"""

import contextlib
import dataclasses
import functools
import importlib.util
import math
import os
import time
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple
from unittest import mock

import jax
import numpy as np
from jax.experimental import topologies
from jax.sharding import AbstractDevice, Mesh, NamedSharding

from rlhf_jax.arrays.batch import Batch, Sequences
from rlhf_jax.core.trainer import Trainer
from rlhf_jax.core.update import initial_state, update
from rlhf_jax.errors import UserError
from rlhf_jax.evaluation.forward import forward_evaluator
from rlhf_jax.parallel import sharding
from rlhf_jax.parallel.compiler import PyTree
from rlhf_jax.sampling.decode import DECODE
from rlhf_jax.tools.dry_run import batch_shapes, state_shapes
from rlhf_jax.tools.hlo import HloProgram, collectives, kernel_count
from rlhf_jax.tools.memory import Hardware, Memory
from rlhf_jax.workdir.logs import Display

MeshAxes = Mapping[str, Any]  # the `mesh` section of a config
Plan = dict[str, Any]  # the contents of `plan.json`
CUDNN = (9, 10)  # the cuDNN version to compile for
MAX_DEVICES = 16_384
FRACTION = "XLA_PYTHON_CLIENT_MEM_FRACTION"


class Card(NamedTuple):
    """A kind of GPU, with the properties that XLA's compiler reads."""

    name: str
    capability: tuple[int, int]
    memory: int  # bytes, as the driver reports them
    bandwidth: int  # GB/s
    cores: int
    fpus_per_core: int
    threads_per_core: int
    shared_kib: int  # shared memory per core
    l2_mib: int
    gigahertz: float

    @property
    def capacity(self) -> float:
        """The bytes that JAX allocates: 75% of the memory, unless the environment sets another fraction."""
        fraction = os.environ.get("XLA_CLIENT_MEM_FRACTION") or os.environ.get(FRACTION) or 0.75
        return self.memory * float(fraction)

    def devices(self, count: int) -> list[jax.Device]:
        """Returns `count` virtual GPUs of this kind, which XLA can compile for but not run on.

        Call this before JAX first lists its devices, as its CUDA plugin would fail to load without a GPU.
        """
        if not any(importlib.util.find_spec(f"jax_cuda{version}_plugin") for version in (12, 13)):
            raise UserError(
                "--target needs XLA's GPU compiler, but no GPU. On Linux, install the extra `cuda12`, as in "
                "`pip install '.[cuda12]'`, or add `jax[cuda12]` in the version of your JAX."
            )
        jax.config.update("jax_platforms", "cpu")
        jax.devices()
        return topologies.get_topology_desc(
            platform="cuda", target_config=self._target_config(), topology=f"1x1x{count}"
        ).devices

    def mock_driver(self) -> contextlib.AbstractContextManager:
        """Returns a context in which JAX's cuDNN attention sees this GPU's version and capability."""

        def cudnn_version() -> int:
            if self.capability < (8, 0):
                raise RuntimeError("it needs compute capability 8.0")
            return CUDNN[0] * 10_000 + CUDNN[1] * 100

        def parse(capability: str) -> tuple[int, ...]:
            return tuple(map(int, capability.split(".")))

        return mock.patch.multiple(
            "jax._src.cudnn.fused_attention_stablehlo",
            check_cudnn_version=cudnn_version,
            check_compute_capability=lambda wanted: self.capability >= parse(wanted),
            is_cuda_compute_capability_equal=lambda wanted: self.capability == parse(wanted),
        )

    def _target_config(self) -> str:
        """Returns XLA's `GpuTargetConfigProto` as text."""
        major, minor = self.capability
        fields = {
            "threads_per_block_limit": 1024,
            "threads_per_warp": 32,
            "shared_memory_per_block": 48 * 2**10,
            "shared_memory_per_block_optin": (self.shared_kib - (major >= 8)) * 2**10,
            "shared_memory_per_core": self.shared_kib * 2**10,
            "threads_per_core_limit": self.threads_per_core,
            "core_count": self.cores,
            "fpus_per_core": self.fpus_per_core,
            "block_dim_limit_x": 2**31 - 1,
            "block_dim_limit_y": 2**16 - 1,
            "block_dim_limit_z": 2**16 - 1,
            "memory_bandwidth": self.bandwidth * 10**9,
            "l2_cache_size": self.l2_mib * 2**20,
            "clock_rate_ghz": self.gigahertz,
            "device_memory_size": self.memory,
            "registers_per_core_limit": 2**16,
            "registers_per_block_limit": 2**16,
            "cuda_compute_capability": f"{{ major: {major} minor: {minor} }}",
        }
        return (
            f"gpu_device_info {{ {' '.join(f'{name}: {x}' for name, x in fields.items())} }} "
            f'platform_name: "CUDA" dnn_version_info {{ major: {CUDNN[0]} minor: {CUDNN[1]} }} '
            f'device_description_str: "{self.name}"'
        )


CARDS = {
    "h100": Card("NVIDIA H100 80GB HBM3", (9, 0), 84_942_979_072, 3352, 132, 128, 2048, 228, 50, 1.98),
    "a100": Card("NVIDIA A100-SXM4-80GB", (8, 0), 84_980_000_000, 2039, 108, 64, 2048, 164, 40, 1.41),
    "l4": Card("NVIDIA L4", (8, 9), 23_580_000_000, 300, 58, 128, 1536, 100, 48, 2.04),
    "t4": Card("Tesla T4", (7, 5), 15_820_000_000, 320, 40, 64, 1024, 64, 4, 1.59),
}
TPUS = {  # each chip's `device_kind` and bytes of memory
    "v4": ("TPU v4", 32e9),
    "v5e": ("TPU v5 lite", 16e9),
    "v5p": ("TPU v5", 95e9),
    "v6e": ("TPU v6 lite", 32e9),
}


class Target(NamedTuple):
    """The devices that a plan is made for."""

    hardware: Hardware
    mesh_shape: tuple[int, ...]
    device: AbstractDevice | None = None  # None means the same kind of device as this machine has
    card: Card | None = None  # `card` and `mesh` are set only when planning for a GPU
    mesh: Mesh | None = None

    @classmethod
    def of(
        cls, target: str | None, devices: int | None, hosts: int | None, axes: MeshAxes, fused: bool
    ) -> "Target":
        """Describes the devices to plan for, from the `--target`, `--devices` and `--processes` flags.

        `axes` is the config's `mesh` section. Without a `target`, the devices are of this machine's kind. If
        `devices` is given on a CPU machine, they are taken to be accelerators with unlimited memory, and with
        fused attention if `fused` is true.
        """
        name, devices = ("", devices) if target is None else _parse_target(target)
        if card := CARDS.get(name):
            count, hosts = devices or 1, hosts or 1
            shape = _mesh_shape(count, hosts, axes)
            mesh = Mesh(np.array(card.devices(count)).reshape(shape), sharding.AXES, sharding.AUTO)
            return cls(Hardware(card.capacity, hosts), shape, mesh.abstract_mesh.abstract_device, card, mesh)
        hosts = jax.process_count() if hosts is None else hosts
        shape = _mesh_shape(jax.device_count() if devices is None else devices, hosts, axes)
        if name in TPUS:
            kind, capacity = TPUS[name]
            return cls(Hardware(capacity, hosts), shape, AbstractDevice(kind, None, "tpu"))
        if devices is not None and sharding.platform() == "cpu":
            return cls(Hardware(np.inf, hosts, fused), shape)
        return cls(Hardware.here()._replace(hosts=hosts), shape)

    @contextlib.contextmanager
    def simulated(self) -> Iterator[None]:
        """Within this context, JAX traces functions as if it ran on the devices being planned for."""
        driver = self.card.mock_driver() if self.card else contextlib.nullcontext()
        with driver, sharding.abstract_mesh(self.mesh_shape, self.device):
            yield


def _parse_target(target: str) -> tuple[str, int]:
    name, colon, count = target.lower().partition(":")
    if name not in CARDS | TPUS or (colon and not (count.isdecimal() and 0 < int(count) <= MAX_DEVICES)):
        raise UserError(
            f"--target is {target!r}. Give one of {', '.join(CARDS | TPUS)} and a count of up to "
            f"{MAX_DEVICES:,}, as in h100:8."
        )
    return name, int(count or 1)


def _mesh_shape(count: int, hosts: int, axes: MeshAxes) -> tuple[int, ...]:
    if min(count, hosts) < 1 or count % hosts:
        raise UserError(f"The device count ({count}) must be a positive multiple of --processes = {hosts}.")
    return sharding.mesh_shape(count, **axes)


# Making and showing a plan


def estimated_plan(memory: Memory, display: Display) -> Plan:
    """Prints the memory estimate, and returns the contents of `plan.json`."""
    show_estimate(memory, display)
    memory.warn_if_too_large()
    phases = {
        name: {"peak_bytes": None, "compile_seconds": None, "estimated_bytes": phase.total}
        for name, phase in memory.phases().items()
    }
    return {"phases": phases, "decode": None}


def compiled_plan(trainer: Trainer, memory: Memory, target: Target, display: Display) -> Plan:
    """Compiles every phase for a GPU target, shows the results, and returns the contents of `plan.json`."""
    assert target.card and target.mesh is not None
    display.say(f"For {target.mesh.size} x {target.card.name}, with {memory.networks.describe_attention()}")
    show_estimate(memory, display)
    programs = compile_phases(
        trainer, memory, target.mesh, lambda phase: display.say(f"Compiled a program for: {phase}")
    )
    phases, rows = {}, []
    for name, phase in memory.phases().items():
        peak = max(x.peak_bytes for x in programs[name])
        seconds = round(sum(x.seconds for x in programs[name]), 1)
        phases[name] = {"peak_bytes": peak, "estimated_bytes": phase.total, "compile_seconds": seconds}
        rows.append([name, _gb(peak), _gb(phase.total), f"{seconds:.0f}"])
    display.table("Compiled, per device", ["phase", "peak GB", "estimated GB", "seconds to compile"], rows)
    decode = _decoding_cost(memory, programs["sample"][0], display) if "sample" in programs else None
    _show_verdict(max(phase["peak_bytes"] for phase in phases.values()), target.card, display)
    return {"phases": phases, "decode": decode}


def show_estimate(memory: Memory, display: Display) -> None:
    sizes, phases = memory.sizes, memory.phases()
    mesh = tuple(map(sharding.axis_size, sharding.AXES))
    lengths = f"prompts of {memory.shape.prompt} tokens and responses of {memory.shape.response}"
    display.say(f"On a (data, fsdp, tensor) mesh of {mesh}, with {lengths}")
    roles = [[name, _gb(size)] for name, size in memory.roles.items() if size]
    display.table("State per device, in GB (exact)", ["role", "size"], roles)
    max_rows = sizes._asdict() | {"reward": max(sizes.reward, default="")}
    display.table(
        "Estimated memory per device, in GB",
        ["phase", "max rows", "state", "weights", "cache", "activations", "total"],
        [[name, str(max_rows.get(name, "")), *map(_gb, (*x, x.total))] for name, x in phases.items()],
    )
    if "sample" in phases:
        tensor, lora = sizes.layout.mesh_shape[-1], memory.networks.settings.lora_rank
        where = "replicated on each device" if tensor == 1 else f"sharded over {tensor} devices"
        merged = ", with LoRA merged" if sizes.layout.merge else ". Merged LoRA does not fit"
        display.say(f"The sampler's weights are {where}{merged if lora else ''}.")


def _decoding_cost(memory: Memory, sampler: "Compiled", display: Display) -> dict[str, int]:
    """Reports one decoding step's cost per device: batch size, kernel launches and bytes communicated."""
    # Data with a few very long prompts has a second decode loop, for those prompts.
    step = max(HloProgram(sampler.program.as_text() or "").loops(DECODE), key=kernel_count)
    _, rows = memory.decoded_together(memory.sizes.layout, memory.sizes.sample)
    kernels, exchanged = kernel_count(step), sum(x.bytes for x in collectives(step))
    display.say(
        f"Per decoded token, each device runs {kernels:,} kernels on {rows:,} rows, "
        f"and exchanges {exchanged / 1e6:.2f} MB with the others."
    )
    return {"rows": rows, "kernels": kernels, "collective_bytes": exchanged}


def _show_verdict(peak: float, card: Card, display: Display) -> None:
    if peak <= card.capacity:
        verdict = f"fits the {_gb(card.capacity)} GB that JAX allocates on this card."
    elif peak <= 0.95 * card.memory:
        verdict = f"fits this card's {_gb(card.memory)} GB only with {FRACTION}=0.95."
    else:
        verdict = f"does not fit this card's {_gb(card.memory)} GB."
    display.say(f"The peak of {_gb(peak)} GB {verdict}", "bold")


def _gb(size: float) -> str:
    return f"{size / 1e9:.2f}"


# Compiling for GPUs that this machine does not have, from array shapes alone


class Compiled(NamedTuple):
    program: jax.stages.Compiled
    peak_bytes: int  # per device: the weights, optimizer state, other arguments, temporaries and outputs
    seconds: float


def compile_phases(
    trainer: Trainer, memory: Memory, mesh: Mesh, on_compiled: Callable[[str], None]
) -> dict[str, list[Compiled]]:
    """Compiles the jitted functions of each phase of a run (sampling, update, ...) at full sequence length.

    `mesh.abstract_mesh` must be the current mesh.
    """
    networks, hosts = memory.networks, memory.hardware.hosts
    shapes = state_shapes(trainer, memory.trained), memory.frozen, networks.loaded_shapes(), memory.trained
    with jax.set_mesh(mesh):
        state, frozen, loaded, trained = sharding.abstract(shapes)
    host_mesh = mesh if hosts == 1 else sharding.mesh_of(list(mesh.devices.flat)[: mesh.size // hosts])
    with jax.set_mesh(host_mesh):
        reward_weights = [sharding.abstract(model.shapes) for model in memory.reward_models]
    phases: dict[str, list[Compiled]] = {}

    def compile_(
        phase: str,
        jitted: jax.stages.Wrapped,
        *args: PyTree,
        resident: PyTree = (state, frozen, reward_weights),
        on: Mesh = mesh,
        **coefficients: PyTree,
    ) -> PyTree:
        """Compiles one program, records its peak memory, and returns the shapes of its outputs.

        `resident` are the arrays other than its arguments that stay on the devices while it runs.
        """
        started = time.perf_counter()
        args = jax.tree.map(functools.partial(_replicated_if_on_host, mesh=on), args)
        with sharding.abstract_mesh(on.axis_sizes):
            program = jitted.lower(*args, **coefficients).compile()
        stats = program.memory_analysis()
        assert stats is not None
        new_outputs = stats.output_size_in_bytes - stats.alias_size_in_bytes
        peak = _device_bytes((resident, args)) + stats.temp_size_in_bytes + new_outputs
        phases.setdefault(phase, []).append(Compiled(program, peak, time.perf_counter() - started))
        on_compiled(phase)
        return program.out_info

    def jit_like(fn: Callable, outputs: PyTree) -> jax.stages.Wrapped:
        return jax.jit(fn, out_shardings=jax.tree.map(lambda x: x.sharding, outputs))

    key = jax.eval_shape(jax.random.key, 0)
    compile_("load", jit_like(networks.initial, trained), loaded, key, resident=reward_weights)
    make_state = functools.partial(initial_state, trainer)
    compile_("load", jit_like(make_state, state), trained, resident=(frozen, reward_weights))

    # Episodes need the host between turns, so compile for single turns.
    trainer = dataclasses.replace(trainer, episodes=None)
    rows = blank_rows(memory)
    with trainer.compiler.dry_run(compile_):
        if not trainer.algorithm.online:
            forward_evaluator(trainer).measure(frozen, state.trained, rows, 0)
        batch = batch_shapes(trainer, frozen, state, rows, key)
        update(trainer, frozen, state, batch, key, step=0)
    resident = state, frozen, reward_weights, batch.frozen_activations
    compile_reward = functools.partial(compile_, resident=resident, on=host_mesh)
    for model, params in zip(memory.reward_models, reward_weights, strict=True):
        with memory.on_one_host():
            model.plan(compile_reward, params)

    largest = next(x for x in jax.tree.leaves((state, frozen)) if x.shape == memory.largest_tensor.shape)
    compile_("export", jax.jit(sharding.replicate, out_shardings=NamedSharding(mesh, jax.P())), largest)
    return phases


def blank_rows(memory: Memory) -> Batch:
    """Returns a dummy batch with the shapes of one training step, and zeros in the numeric data columns."""
    prompts, group, prompt, response = memory.shape
    numbers = dict.fromkeys(memory.columns, np.zeros(prompts, np.float32))
    sequences = Sequences.blank(prompts, prompt, group, response)
    # Skip the context length check, as the longest prompt and the longest response may be in different rows.
    sequences = sequences.replace(rows_fit=True)
    return Batch([{}] * prompts, [""] * prompts, np.arange(prompts, dtype=np.int32), sequences, numbers)


def _replicated_if_on_host(x: PyTree, mesh: Mesh) -> PyTree:
    if hasattr(x, "shape") and getattr(x, "sharding", None) is None:
        return jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=NamedSharding(mesh, jax.P()))
    return x


def _device_bytes(tree: PyTree) -> int:
    """Returns the bytes on one device. An array that appears twice in the tree counts once."""
    arrays = {id(x): x for x in jax.tree.leaves(tree) if isinstance(x, jax.ShapeDtypeStruct)}
    return sum(math.prod(x.sharding.shard_shape(x.shape)) * x.dtype.itemsize for x in arrays.values())
