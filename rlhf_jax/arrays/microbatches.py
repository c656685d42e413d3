"""Runs a function over a batch in microbatches of fixed shape, whose number varies with the batch's tokens.

The host packs the responses into a `Schedule`, whose arrays have the same shapes for any lengths. The loops
below read it under `jit`, so one compiled program serves every batch.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct

from rlhf_jax.arrays.batch import Sequences, per_prompt
from rlhf_jax.arrays.bins import Costs, Lengths, Shape, Simulation, pack
from rlhf_jax.parallel import hosts
from rlhf_jax.parallel.sharding import ROWS, axis_size, constrain_rows

T = TypeVar("T")
EMPTY = -1
# Limits on the simulation that chooses the shapes, which keep it under a second or so.
SIMULATED_BATCHES, SIMULATED_RESPONSES, SIMULATED_DEVICES = 64, 512, 4


class TypicalLengths(NamedTuple):
    """The lengths to expect. They decide the shapes of the microbatches, which can hold any other lengths."""

    prompts: np.ndarray | None = None  # [N], a sample of the data; None if prompts fill the batch's width
    responses: np.ndarray | None = None  # [N, G], the same rows' responses; None if they fill the width
    shortest: int | None = None  # set if responses are sampled, and may have any length from this one up
    skips: bool = False  # True if many groups may be left out of a batch

    def batch(self, random: np.random.RandomState, batch: Shape) -> Lengths:
        """Draws the lengths of one batch."""
        count, width = batch.rows, batch.response_width
        if self.skips and random.rand() < 0.5:
            count = random.randint(count) + 1
        prompts, responses = np.full(count, batch.prompt_width), np.full((count, batch.group), width)
        if self.prompts is not None:
            rows = random.randint(len(self.prompts), size=count)
            prompts = np.minimum(self.prompts[rows], batch.prompt_width)
            if self.responses is not None:
                responses = self.responses[rows][:, np.arange(batch.group) % self.responses.shape[1]]
        if self.shortest is not None:
            # A model's usual length is unknown, and changes with training, so each batch has another.
            usual = np.exp(random.uniform(np.log(min(width / 6, 256)), np.log(width)))
            responses = np.maximum(usual * random.lognormal(0, 0.5, responses.shape), self.shortest)
        return Lengths(prompts, np.minimum(responses, width).astype(int))


class Schedule(struct.PyTreeNode):
    """Assigns the responses of a batch to microbatches. Each tuple has one entry per microbatch shape."""

    # [the most microbatches, rows of all devices, group]: indices into the B x G responses, or `EMPTY`
    tables: tuple[jax.Array, ...]
    counts: tuple[jax.Array, ...]  # how many of the table's microbatches are in use
    shapes: tuple[Shape, ...] = struct.field(pytree_node=False)
    batch: tuple[int, int] = struct.field(pytree_node=False)  # (B, G)
    whole: bool = struct.field(pytree_node=False)  # True if each row holds a prompt's whole group, in order


@dataclass(frozen=True, eq=False)
class Microbatcher:
    """Packs batches into microbatches, which need at most the memory of `limit` responses of full length."""

    limit: int  # per device
    costs: Costs
    lengths: TypicalLengths = field(default_factory=TypicalLengths)
    _shapes: dict[tuple[Shape, int, bool], tuple[Shape, ...]] = field(default_factory=dict, init=False)

    def schedule(
        self, sequences: Sequences, whole: bool = False, needed: np.ndarray | None = None
    ) -> Schedule:
        """Packs a batch, on the host. Only the responses that `needed` [B, G] selects are computed.

        With `whole`, a prompt's responses stay together, and `needed` must select whole groups.
        """
        prompt_mask, mask = map(on_host, (sequences.prompt_mask, sequences.response_mask))
        (prompts, group, width), devices = mask.shape, axis_size(ROWS)
        lengths = Lengths(prompt_mask.sum(-1), np.where(True if needed is None else needed, mask.sum(-1), -1))
        whole = whole or group == 1
        shapes = self.shapes(Shape.padded(prompts, group, prompt_mask.shape[1], width), whole)
        tables, counts = [], []
        for shape, bins in zip(shapes, pack(lengths, shapes, devices, whole), strict=True):
            # A shape that packs may have room for only one long response, or one group, on each device.
            most = prompts * (1 if whole else group)
            if not shape.packs:
                most = math.ceil(prompts * math.ceil(group / shape.group) / shape.rows)
            table = np.full((most + -most % devices, shape.rows, shape.group), EMPTY, np.int32)
            for index, rows in enumerate(bins):
                for row, responses in enumerate(rows):
                    table[index, row, : len(responses)] = responses
            tables.append(table.reshape(-1, devices * shape.rows, shape.group))
            counts.append(np.int32(len(bins) // devices))
        return Schedule(tuple(tables), tuple(counts), shapes, (prompts, group), whole)  # type: ignore[arg-type]

    def shapes(self, batch: Shape, whole: bool) -> tuple[Shape, ...]:
        """Returns the microbatch shapes for batches of the padded shape `batch`, widest first."""
        key = batch, axis_size(ROWS), whole or batch.group == 1
        if key not in self._shapes:
            self._shapes[key] = self._choose(*key)
        return self._shapes[key]

    def _choose(self, batch: Shape, devices: int, whole: bool) -> tuple[Shape, ...]:
        group = batch.group if whole else min(batch.group, self.limit)
        largest = Shape.padded(max(self.limit // group, 1), group, *batch.widths)
        share = Shape.padded(math.ceil(batch.rows / devices), batch.group, *batch.widths)
        if share.memory(self.costs) <= min(4 * self.costs.overhead, largest.memory(self.costs)):
            return (share,)  # the batch is too small to gain from packing
        simulated = min(devices, SIMULATED_DEVICES)
        prompts = math.ceil(min(batch.rows * simulated / devices, SIMULATED_RESPONSES / batch.group))
        count = min(max(2 * SIMULATED_RESPONSES // (prompts * batch.group), 8), SIMULATED_BATCHES)
        # `RandomState` draws the same numbers in every NumPy version, so a resumed run gets the same shapes.
        random = np.random.RandomState(0)
        batches = [self.lengths.batch(random, batch._replace(rows=prompts)) for _ in range(count)]
        return Simulation(batches, simulated, whole, self.costs, largest).best_shapes()


def on_host(x: jax.Array) -> np.ndarray:
    """Copies an array to the host. A step that is only being compiled has no values, and gets zeros."""
    return np.zeros(x.shape, x.dtype) if isinstance(x, jax.ShapeDtypeStruct) else np.asarray(hosts.fetch(x))


class Microbatch(struct.PyTreeNode):
    """The responses of one microbatch, as a [rows, group] part of the batch's [B, G]."""

    responses: jax.Array  # [rows, group], from a table of the `Schedule`
    shape: Shape = struct.field(pytree_node=False)
    batch: tuple[int, int] = struct.field(pytree_node=False)
    whole: bool = struct.field(pytree_node=False)

    @property
    def present(self) -> jax.Array:
        """[rows, group], false at the empty slots."""
        return self.responses != EMPTY

    def take(self, tree: T) -> T:
        """Gathers the microbatch from the batch's arrays.

        Empty slots repeat real responses, so that a loss never divides by an empty mask there.
        """
        prompts, columns = divmod(jnp.maximum(self.responses, 0), self.batch[1])

        def gather(path: Sequence[object], x: jax.Array) -> jax.Array:
            x = jnp.asarray(x)
            return x[prompts[:, 0]] if self._by_prompt(path, x, self.batch) else x[prompts[:, :1], columns]

        return constrain_rows(jax.tree.map_with_path(gather, tree))

    def inputs(self, s: Sequences) -> Sequences:
        """Prepares sequences from `take` for a model: empties the empty slots, and sets the capacity."""
        present, is_last = self.present[..., None], jnp.arange(-s.prompt.shape[1], 0) == -1
        return s.replace(
            prompt_mask=s.prompt_mask & (present[:, 0] | is_last),
            response_mask=s.response_mask & present,
            action_mask=s.action_mask & present,
            capacity=self.shape.capacity,
        )

    def put(self, outputs: T, tree: T) -> T:
        """Writes the microbatch's arrays `tree` to their places in the whole batch's `outputs`."""
        count, group = self.batch
        prompts, columns = divmod(jnp.where(self.present, self.responses, count * group), group)

        def scatter(path: Sequence[object], output: jax.Array, x: jax.Array) -> jax.Array:
            index = prompts[:, 0] if self._by_prompt(path, x, prompts.shape) else (prompts, columns)
            return output.at[index].set(x, mode="drop")

        return constrain_rows(jax.tree.map_with_path(scatter, outputs, tree))

    def zeros(self, tree: T) -> T:
        """Returns zeros for the whole batch, given the arrays of one microbatch."""

        def whole_batch(path: Sequence[object], x: jax.Array) -> jax.Array:
            axes = 1 if self._by_prompt(path, x, self.responses.shape) else 2
            return jnp.zeros((*self.batch[:axes], *x.shape[axes:]), x.dtype)

        return jax.tree.map_with_path(whole_batch, tree)

    def _by_prompt(self, path: Sequence[object], x: jax.Array, leading: tuple[int, ...]) -> bool:
        """Returns True if `x` is indexed by prompt alone. Raises if it does not have the `leading` axes."""
        axes = 1 if self.whole or per_prompt(path) else 2
        if x.shape[:axes] != leading[:axes]:  # JAX would silently clamp an out-of-range index
            name = jax.tree_util.keystr(tuple(path))
            raise ValueError(f"The array {name} has shape {x.shape}, but must start with {leading[:axes]}.")
        return axes == 1


def sum_microbatches(fn: Callable[[Microbatch], T], schedule: Schedule) -> T:
    """Returns the sum of `fn` over the microbatches. Any gradient must be taken inside `fn`."""
    if [len(table) for table in schedule.tables] == [1]:
        return fn(_microbatch(schedule, 0, 0))  # this needs no loop, and no second array for the sum
    fn = jax.jit(fn)  # jit caches the trace, so `eval_shape` and the loop trace the first shape only once
    zeros = jax.tree.map(jnp.zeros_like, jax.eval_shape(fn, _microbatch(schedule, 0, 0)))
    return _fold(lambda total, part: jax.tree.map(jnp.add, total, fn(part)), zeros, schedule)


def map_microbatches(fn: Callable[[Microbatch], T], schedule: Schedule) -> T:
    """Calls `fn` on each microbatch, and joins its [rows, group, ...] results into [B, G, ...].

    If groups are whole, a result may be any [rows, ...] array.
    """
    fn, first = jax.jit(fn), _microbatch(schedule, 0, 0)
    zeros = first.zeros(jax.eval_shape(fn, first))
    return _fold(lambda outputs, part: part.put(outputs, fn(part)), zeros, schedule)


def _fold(add: Callable[[T, Microbatch], T], total: T, schedule: Schedule) -> T:
    for shape, count in enumerate(schedule.counts):

        def body(index: jax.Array, total: T, shape: int = shape) -> T:
            return add(total, _microbatch(schedule, shape, index))

        total = jax.lax.fori_loop(0, count, body, total)
    return total


def _microbatch(schedule: Schedule, shape: int, index: jax.Array | int) -> Microbatch:
    responses = jnp.asarray(schedule.tables[shape])[index]
    return Microbatch(responses, schedule.shapes[shape], schedule.batch, schedule.whole)
