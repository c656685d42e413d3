"""`--mode=plan` shows the memory that a run needs on each device, without the weights or those devices.

Every plan has the estimate from `memory.py`. XLA can compile for a GPU that is not present, so a plan for a
GPU also compiles every phase from shapes, and reports the compiler's own memory figures.
"""

import dataclasses
import functools
import math
import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding

from rlhf_jax.arrays.batch import Batch, Sequences
from rlhf_jax.core.online import generate
from rlhf_jax.core.pipeline import outgoing
from rlhf_jax.core.update import initial_state, update
from rlhf_jax.evaluation.forward import forward_evaluator
from rlhf_jax.models.quantization import Quantized, is_quantized, quantize
from rlhf_jax.parallel import sharding
from rlhf_jax.parallel.compiler import Handler, PyTree
from rlhf_jax.sampling.decode import DECODE
from rlhf_jax.tools.dry_run import batch_shapes, state_shapes
from rlhf_jax.tools.gpus import CannotCompile, cudnn_without_a_gpu
from rlhf_jax.tools.hlo import HloProgram, collectives, kernel_count
from rlhf_jax.tools.memory import Memory
from rlhf_jax.tools.pipeline_memory import ON_SAMPLER, PipelineMemory
from rlhf_jax.tools.targets import Target
from rlhf_jax.workdir.logs import Display

Plan = dict[str, Any]  # the contents of `plan.json`


def make_plan(memory: Memory, target: Target, display: Display) -> Plan:
    """Shows the estimate, any figures of the compiler, and whether the run fits. Returns the same."""
    networks = memory.networks
    if target.device:
        devices = f"{sharding.axis_size(sharding.AXES)} x {target.device.device_kind}"
        precision = np.dtype(networks.model.dtype).name + networks.describe_quantization()
        display.say(f"For {devices}, in {precision}, with {networks.describe_attention()}")
    show_estimate(memory, display)
    try:
        programs = _compiled(memory, target, display)
    except CannotCompile as error:
        display.say(f"The compiler's figures are left out, as {error}.", "yellow")
        programs = {}
    phases: dict[str, dict] = {}
    rows = []
    for name, phase in memory.phases().items():
        phases[name] = {"peak_bytes": None, "estimated_bytes": phase.total, "compile_seconds": None}
        if programs:
            peak, seconds = max(x.peak_bytes for x in programs[name]), sum(x.seconds for x in programs[name])
            phases[name].update(peak_bytes=peak, compile_seconds=round(seconds, 1))
            rows.append([name, gb(peak), gb(phase.total), f"{seconds:.0f}"])
    if rows:
        header = ["phase", "peak GB", "estimated GB", "seconds to compile"]
        display.table("Compiled, per device", header, rows)
    decodes = "sample" in programs and ON_SAMPLER not in programs
    decode = _decoding_cost(memory, programs["sample"][0], display) if decodes else None

    peak = max(x["peak_bytes"] or x["estimated_bytes"] for x in phases.values())
    capacity = int(target.hardware.capacity) if math.isfinite(target.hardware.capacity) else None
    fits = capacity is None or peak <= capacity
    if capacity:
        source, verdict = "compiled" if programs else "estimated", "fits" if fits else "does not fit"
        room = f"the {gb(capacity)} GB that JAX may use on each device"
        display.say(f"The {source} peak of {gb(peak)} GB {verdict} {room}.", "bold")
    return {"fits": fits, "capacity_bytes": capacity, "phases": phases, "decode": decode}


def _compiled(memory: Memory, target: Target, display: Display) -> dict[str, list["Compiled"]]:
    """Returns the programs of each phase, or {} if the target is not one to compile for."""
    if target.obstacle:
        raise CannotCompile(target.obstacle)
    if not target.gpus:
        return {}
    if memory.state > target.hardware.capacity:
        raise CannotCompile("the weights and the optimizer's state alone do not fit")
    try:
        return compile_phases(memory, target.gpus, display)
    except jax.errors.JaxRuntimeError as error:
        reason = str(error).strip().partition("\n")[0][:300]
        raise CannotCompile(f"JAX {jax.__version__} failed to compile for this GPU ({reason})") from error


def show_estimate(memory: Memory, display: Display) -> None:
    sizes, phases = memory.sizes, memory.phases()
    lengths = f"prompts of {memory.shape.prompt} tokens and responses of {memory.shape.response}"
    display.say(f"On a (data, fsdp, tensor) mesh of {sharding.current_shape()}, with {lengths}")
    roles = [[name, gb(size)] for name, size in memory.roles.items() if size]
    display.table("State per device, in GB (exact)", ["role", "size"], roles)
    max_rows, layout = sizes._asdict() | {"reward": max(sizes.reward, default="")}, sizes.layout
    if isinstance(memory, PipelineMemory) and (count := memory.options.devices):
        layout, max_rows[ON_SAMPLER] = memory.own_sampler.layout, memory.own_sampler.max_rows
        display.say(f"The sampler has {count} more device(s). Only validation samples on those that train.")
    display.table(
        "Estimated memory per device, in GB",
        ["phase", "max rows", "state", "weights", "cache", "activations", "total"],
        [[name, str(max_rows.get(name, "")), *map(gb, (*x, x.total))] for name, x in phases.items()],
    )
    if "sample" in phases:
        tensor, lora = layout.tensor or layout.mesh_shape[-1], memory.networks.settings.lora_rank
        where = "replicated on each device" if tensor == 1 else f"sharded over {tensor} devices"
        obstacle = "the base is quantised" if memory.is_quantized else "a merged copy does not fit"
        merged = ", with LoRA merged" if layout.merge else f". LoRA is not merged, as {obstacle}"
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


def gb(size: float) -> str:
    return f"{size / 1e9:.2f}"


# Compiling for GPUs that this machine does not have, from array shapes alone


class Compiled(NamedTuple):
    program: jax.stages.Compiled
    peak_bytes: int  # per device: the weights, optimizer state, other arguments, temporaries and outputs
    seconds: float


def compile_phases(
    memory: Memory, devices: Sequence[jax.Device], display: Display
) -> dict[str, list[Compiled]]:
    """Compiles the jitted functions of each phase of a run (sampling, update, ...) at full sequence length.

    The first `devices` train, in the shape of the current mesh. A sampler with its own devices gets the last.
    """
    networks, hosts = memory.networks, memory.hardware.hosts
    # Episodes need the host between turns, so compile for single turns.
    trainer = dataclasses.replace(memory.trainer, episodes=None)
    mesh = sharding.mesh_of(devices[: sharding.axis_size(sharding.AXES)], sharding.current_shape())
    shapes = state_shapes(trainer, memory.trained), memory.frozen, networks.loaded_shapes(), memory.trained
    with jax.set_mesh(mesh):
        state, frozen, loaded, trained = sharding.abstract(shapes)
        in_flight = sharding.abstract(memory.in_flight if isinstance(memory, PipelineMemory) else ())
    host_mesh = mesh if hosts == 1 else sharding.mesh_of(devices[: mesh.size // hosts])
    with jax.set_mesh(host_mesh):
        reward_weights = [sharding.abstract(model.shapes) for model in memory.reward_models]
        host_weights = reward_weights, sharding.abstract(memory.images and memory.images.shapes)
    phases: dict[str, list[Compiled]] = {}

    def compile_(
        phase: str,
        jitted: jax.stages.Wrapped,
        *args: PyTree,
        resident: PyTree = (state, frozen, host_weights, in_flight),
        on: Mesh = mesh,
        **coefficients: PyTree,
    ) -> PyTree:
        """Compiles one program, records its peak memory, and returns the shapes of its outputs.

        `resident` are the arrays other than its arguments that stay on the devices while it runs.
        """
        started = time.perf_counter()
        args = jax.tree.map(functools.partial(_replicated_if_on_host, mesh=on), args)
        with sharding.abstract_mesh(on.axis_sizes), cudnn_without_a_gpu() as options:
            program = jitted.lower(*args, **coefficients).compile(options)
        stats = program.memory_analysis()
        assert stats is not None
        new_outputs = stats.output_size_in_bytes - stats.alias_size_in_bytes
        peak = _device_bytes((resident, args)) + stats.temp_size_in_bytes + new_outputs
        phases.setdefault(phase, []).append(Compiled(program, peak, time.perf_counter() - started))
        display.say(f"Compiled a program for: {phase}")
        return program.out_info

    def jit_like(fn: Callable, outputs: PyTree) -> jax.stages.Wrapped:
        return jax.jit(fn, out_shardings=jax.tree.map(lambda x: x.sharding, outputs))

    key = jax.eval_shape(jax.random.key, 0)
    if matrices := [x for x in jax.tree.leaves(frozen, is_leaf=is_quantized) if is_quantized(x)]:
        largest = max(matrices, key=lambda x: x.codes.size)
        in_float32 = jax.ShapeDtypeStruct(largest.shape, np.float32, sharding=largest.codes.sharding)
        compile_("load", jax.jit(lambda x: quantize(x, largest.format)), in_float32, resident=loaded)
    compile_("load", jit_like(networks.initial, trained), loaded, key, resident=host_weights)
    make_state = functools.partial(initial_state, trainer)
    compile_("load", jit_like(make_state, state), trained, resident=(frozen, host_weights))

    rows = blank_rows(memory)
    with trainer.compiler.dry_run(compile_):
        if not trainer.algorithm.online:
            forward_evaluator(trainer).measure(frozen, state.trained, rows, 0)
        batch = batch_shapes(trainer, frozen, state, rows, key)
    during_update = functools.partial(compile_, resident=(frozen, host_weights, in_flight[1:]))
    with trainer.compiler.dry_run(during_update):
        update(trainer, frozen, state, batch, key, step=0)

    if isinstance(memory, PipelineMemory) and (count := memory.options.devices):
        sampler_mesh = sharding.mesh_of(devices[-count:], memory.sampler_shape)
        base, _ = trainer.roles.for_sampling(frozen, state.trained)
        with trainer.compiler.dry_run(compile_):
            for weights in filter(jax.tree.leaves, (base, in_flight[-1])):
                outgoing(trainer, weights, mesh, sampler_mesh)
        _compile_own_sampler(memory, sampler_mesh, rows, compile_)

    resident = state, frozen, host_weights, in_flight, batch.frozen_activations
    compile_reward = functools.partial(compile_, resident=resident, on=host_mesh)
    for model, params in zip(memory.reward_models, reward_weights, strict=True):
        with memory.on_one_host():
            model.plan(compile_reward, params)

    def exported(x: jax.Array | Quantized) -> jax.Array:
        return sharding.replicate(x.dequantized(np.float32) if isinstance(x, Quantized) else x)

    like, leaves = memory.largest_tensor, jax.tree.leaves((state, frozen), is_leaf=is_quantized)
    tensor = next(x for x in leaves if type(x) is type(like) and x.shape == like.shape)
    compile_("export", jax.jit(exported, out_shardings=NamedSharding(mesh, jax.P())), tensor)
    return phases


def _compile_own_sampler(memory: PipelineMemory, mesh: Mesh, rows: Batch, compile_: Handler) -> None:
    """Compiles sampling for the sampler's own devices, which hold weights for each batch in flight."""
    trainer = dataclasses.replace(memory.trainer, episodes=None, sampler=memory.own_sampler)
    key = jax.eval_shape(jax.random.key, 0)
    with sharding.abstract_mesh(mesh.axis_sizes), jax.set_mesh(mesh):
        frozen, *waiting = sharding.abstract([memory.sent[0], *[memory.sent[1]] * len(memory.in_flight)])
    on_sampler = functools.partial(compile_, ON_SAMPLER, resident=waiting, on=mesh)
    with trainer.compiler.dry_run(lambda _, *args: on_sampler(*args)):
        generate(trainer, trainer.roles.policy(frozen, waiting[0]), rows, key, 0)


def blank_rows(memory: Memory) -> Batch:
    """Returns a dummy batch with the shapes of one training step, and zeros in the numeric data columns."""
    prompts, group, prompt, response = memory.shape
    numbers = dict.fromkeys(memory.columns, np.zeros(prompts, np.float32))
    sequences = Sequences.blank(prompts, prompt, group, response)
    # Skip the context length check, as the longest prompt and the longest response may be in different rows.
    sequences = sequences.replace(rows_fit=True)
    if memory.images:
        sequences = memory.images(sequences, [()] * prompts, [""] * prompts)
    return Batch([{}] * prompts, [""] * prompts, np.arange(prompts, dtype=np.int32), sequences, numbers)


def _replicated_if_on_host(x: PyTree, mesh: Mesh) -> PyTree:
    if hasattr(x, "shape") and getattr(x, "sharding", None) is None:
        return jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=NamedSharding(mesh, jax.P()))
    return x


def _device_bytes(tree: PyTree) -> int:
    """Returns the bytes on one device. An array that appears twice in the tree counts once."""
    arrays = {id(x): x for x in jax.tree.leaves(tree) if isinstance(x, jax.ShapeDtypeStruct)}
    return sum(math.prod(x.sharding.shard_shape(x.shape)) * x.dtype.itemsize for x in arrays.values())
