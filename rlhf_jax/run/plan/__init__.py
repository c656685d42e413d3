"""`--mode=plan`: the memory that a config needs on each device, without weights or those devices."""

from collections.abc import Mapping
from typing import Any

import jax
import numpy as np
from jax.sharding import AbstractDevice, AxisType, Mesh
from ml_collections import ConfigDict

from rlhf_jax.config.checks import check, is_read
from rlhf_jax.errors import UserError
from rlhf_jax.models import attention, matmul
from rlhf_jax.parallel import sharding
from rlhf_jax.run.memory import Hardware, Memory
from rlhf_jax.run.plan import hlo, targets
from rlhf_jax.run.plan.compiling import Compiled, compile_phases
from rlhf_jax.run.plan.targets import CARDS, FRACTION, TPUS, Target
from rlhf_jax.run.prepare import set_up
from rlhf_jax.sampling.decode import DECODE
from rlhf_jax.workdir import folders
from rlhf_jax.workdir.logs import Display, write_json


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
    name, devices = (None, devices) if target is None else targets.parse(target)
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
