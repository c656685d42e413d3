"""`--mode=plan`: the memory that a config needs on each device, without weights, data or those devices."""

import jax
from ml_collections import ConfigDict

from rlhf_jax import sharding
from rlhf_jax.build import recipe_for
from rlhf_jax.build.memory import Memory
from rlhf_jax.config.checks import check
from rlhf_jax.errors import UserError
from rlhf_jax.training.display import Display


def plan(config: ConfigDict, devices: int | None = None, hosts: int | None = None) -> None:
    """By default, for the devices that are here. Others are taken to be accelerators."""
    check(config)
    count = jax.device_count() if devices is None else devices
    hosts = jax.process_count() if hosts is None else hosts
    if min(count, hosts) < 1 or count % hosts:
        raise UserError(f"--devices is {count}, but must be a positive multiple of --processes = {hosts}.")
    shape, display = sharding.mesh_shape(count, **config.mesh), Display()
    with sharding.imagined(shape):
        fused = devices is not None and config.model.attention != "plain"
        memory = Memory(recipe_for(config, {}), hosts, fused)
        display.say(
            f"On a (data, fsdp, tensor) mesh of {shape}, with prompts of {memory.prompt} tokens and "
            f"responses of {memory.response}"
        )
        show(memory, config.train.microbatch_size or 1, display)


def show(memory: Memory, microbatch_size: int, display: Display) -> None:
    roles = [[name, f"{size / 1e9:.2f}"] for name, size in memory.roles.items() if size]
    display.table("State a device, in GB (exact)", ["role", "size"], roles)
    phases = memory.phases(microbatch_size).items()
    display.table(
        f"Estimated memory a device, in GB, with microbatches of {microbatch_size}",
        ["phase", "state", "cache", "activations", "total"],
        [[name, *(f"{size / 1e9:.2f}" for size in (*phase, phase.total))] for name, phase in phases],
    )
