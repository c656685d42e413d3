"""Compiles every phase of a run from shapes, and reads each one's memory from the compiler."""

import dataclasses
import functools
import math
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding

from rlhf_jax.arrays.batch import Batch, Experience, Sequences
from rlhf_jax.core import offline, online
from rlhf_jax.core.trainer import Trainer
from rlhf_jax.core.update import State, initial_state, update
from rlhf_jax.evaluation.forward import forward_evaluator
from rlhf_jax.models.architecture import Params
from rlhf_jax.parallel import sharding
from rlhf_jax.run.memory import Memory
from rlhf_jax.run.prepare import Run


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
    batch = _batch_shapes(trainer, frozen, state, rows, key)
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


def _batch_shapes(trainer: Trainer, frozen: Params, state: State, rows: Batch, key: jax.Array) -> Experience:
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
