"""Any batch is packed into microbatches of shapes that do not depend on it, with little waste."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from rlhf_jax.arrays.batch import Sequences
from rlhf_jax.arrays.bins import Costs
from rlhf_jax.arrays.microbatches import Microbatcher, TypicalLengths, map_microbatches, sum_microbatches
from rlhf_jax.parallel import sharding

COSTS = Costs(padding_time=0.02, padding_memory=0.05, overhead=16, unshared=0.25)


def batch_of(prompts, responses, prompt_width, response_width):
    prompt_mask = np.arange(prompt_width)[::-1] < np.asarray(prompts)[:, None]
    mask = np.arange(response_width) < np.asarray(responses)[..., None]
    ids = (1 + np.arange(x.size, dtype=np.int32).reshape(x.shape) for x in (prompt_mask, mask))
    return Sequences(next(ids) * prompt_mask, prompt_mask, next(ids) * mask, mask, mask)


def tokens_computed(schedule):
    sizes = (shape.capacity.total for shape in schedule.shapes)
    return sum(size * count for size, count in zip(sizes, schedule.counts, strict=True))


@pytest.mark.parametrize("seed", range(24))
def test_every_needed_response_is_packed_once_and_fits(seed):
    random = np.random.default_rng(seed)
    prompts, group, devices = random.integers(1, 12), random.choice([1, 2, 3, 8]), random.choice([1, 3, 4])
    widths, whole = random.choice([1, 40, 300, 2000], 2), bool(seed % 2)

    def lengths(width, shape, shortest):
        return np.clip(random.lognormal(3, 1.5, shape), shortest, width).astype(int)

    typical = TypicalLengths(lengths(widths[0], 50, 1), lengths(widths[1], (50, group), 0))
    batcher, layouts = Microbatcher(int(random.integers(1, 20)), COSTS, typical), set()
    for attempt in range(8):
        prompt, response = lengths(widths[0], prompts, 1), lengths(widths[1], (prompts, group), 0)
        if attempt == 0:
            prompt[:], response[:] = widths
        needed = np.broadcast_to(
            random.random((prompts, 1 if whole else group)) < 1 - attempt / 7, response.shape
        )
        with sharding.abstract_mesh((devices, 1, 1)):
            schedule = batcher.schedule(batch_of(prompt, response, *widths), whole, needed)
        layouts.add((jax.tree.structure(schedule), *map(np.shape, jax.tree.leaves(schedule))))
        packed = []
        for shape, table, count in zip(schedule.shapes, schedule.tables, schedule.counts, strict=True):
            assert (table[count:] == -1).all()
            for rows in table[:count].reshape(-1, shape.rows, shape.group):
                packed += rows[rows >= 0].tolist()
                assert all(len(set(row[row >= 0] // group)) == (row[0] >= 0) for row in rows)
                assert not whole or all(row[0] < 0 or (row % group == np.arange(group)).all() for row in rows)
                of_prompts = np.where(rows[:, 0] >= 0, prompt[rows[:, 0] // group], 1)
                slots = np.minimum(np.where(rows >= 0, response.ravel()[rows], 0) + 1, widths[1])
                used = (
                    of_prompts.sum(),
                    slots.sum(),
                    of_prompts.max(),
                    slots.max(),
                    of_prompts.sum() + slots.sum(),
                )
                assert (np.array(used) <= shape.capacity).all()
        assert sorted(packed) == np.flatnonzero(needed).tolist()
    assert len(layouts) == 1


def test_rows_of_equal_length_waste_nothing_and_respect_the_limit():
    schedule = Microbatcher(16, COSTS).schedule(batch_of([192] * 6, [[32] * 8] * 6, 192, 32))
    assert tokens_computed(schedule) == 6 * (192 + 8 * 32) and schedule.counts == (3,)


@pytest.mark.parametrize("costs", [COSTS, Costs(0.25, 1, 64), Costs(1, 1, 64)])
@pytest.mark.parametrize("long_side", [0, 1])
def test_one_long_row_in_the_data_does_not_slow_the_other_batches(costs, long_side):
    lengths = np.random.default_rng(0).integers(25, 36, (2, 241))

    def cost():
        batcher = Microbatcher(8, costs, TypicalLengths(lengths[0], lengths[1, :, None]))
        schedule = batcher.schedule(batch_of(lengths[0, 1:9], lengths[1, 1:9, None], *lengths.max(1)))
        return np.dot([x.time(costs) for x in schedule.shapes], schedule.counts)

    without = cost()
    lengths[long_side, 0] = 4000
    assert cost() < 1.3 * without


@pytest.mark.parametrize("whole", [False, True])
def test_the_loops_visit_each_response_once_and_compile_once(whole):
    typical = TypicalLengths(np.array([20] * 99 + [600]), np.array([[9, 30, 4]] * 99 + [[500] * 3]))
    batcher, traces = Microbatcher(4, COSTS, typical), []

    @jax.jit
    def run(s, schedule):
        def sums(microbatch):
            inputs = microbatch.inputs(microbatch.take(s)).narrowed()
            prompt = (inputs.prompt * inputs.prompt_mask).sum(-1, keepdims=True)
            return jnp.where(microbatch.present, prompt + (inputs.response * inputs.response_mask).sum(-1), 0)

        traces.append(len(schedule.shapes))
        return map_microbatches(sums, schedule), sum_microbatches(lambda x: sums(x).sum(), schedule)

    for prompts, responses in (
        ([600, 3, 20], [[1, 0, 5], [500, 2, 499], [7] * 3]),
        ([1] * 3, [[0, 1, 2]] * 3),
    ):
        s = batch_of(prompts, responses, 600, 500)
        expected = s.prompt.sum(-1, keepdims=True) + s.response.sum(-1)
        each, total = run(s, batcher.schedule(s, whole))
        assert each.tolist() == expected.tolist() and total == expected.sum()
    assert traces == [2]
