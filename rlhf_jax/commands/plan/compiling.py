"""Compiles every phase of a run from shapes, and reads each one's memory from the compiler."""

import functools
import math
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding

from rlhf_jax.arrays.sequences import Sequences
from rlhf_jax.commands.memory import Memory
from rlhf_jax.commands.prepare import SizedSetup, make_method
from rlhf_jax.data.datasets import Batch
from rlhf_jax.parallel import sharding
from rlhf_jax.training.update import init_state, jit_update


class Compiled(NamedTuple):
    program: Any
    peak_bytes: int  # on one device: the state, the program's other arguments, its temporaries and results
    seconds: float


def compile_phases(setup: SizedSetup, mesh: Mesh, done: Callable[[str], None]) -> dict[str, list[Compiled]]:
    """The programs of each phase, at the config's longest lengths. Call it under `mesh`'s abstract mesh."""
    memory, method, networks = setup.memory, make_method(setup), setup.networks
    make_state = functools.partial(init_state, method, setup.optimizer.transformation())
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
        phase: str, fn: Any, *args: Any, held: Any = (state, frozen, reward_models), on: Mesh = mesh
    ) -> Any:
        """`held` stays on the devices throughout. Arrays from the host are sent to every device."""
        everywhere, started = NamedSharding(on, jax.P()), time.perf_counter()

        def placed(x: Any) -> Any:
            from_host = hasattr(x, "shape") and getattr(x, "sharding", None) is None
            return jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=everywhere) if from_host else x

        args = jax.tree.map(placed, args)
        with sharding.abstract_mesh(on.axis_sizes):
            program = fn.lower(*args).compile()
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
    batch = method.plan(compile_, frozen, state, rows)
    for reward_model, params in zip(memory.reward_models, reward_models, strict=True):
        beside = functools.partial(compile_, held=(state, frozen, reward_models, batch.stems), on=host)
        with memory.on_one_host():
            reward_model.plan(beside, params, prompts // hosts, prompt, response, group)
    with jax.set_mesh(mesh):
        update = jit_update(method, setup.optimizer, state, memory.sizes.update)
    compile_("update", update, state, frozen, batch, key, method.mix and method.mix.draw(0))
    [largest, *_] = (x for x in jax.tree.leaves((state, frozen)) if x.shape == memory.largest_tensor.shape)
    compile_("export", jax.jit(sharding.replicate, out_shardings=NamedSharding(mesh, jax.P())), largest)
    return phases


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
