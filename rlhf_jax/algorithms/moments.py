"""The mean and the std of each feature that a new head reads, by which the head then standardises its input.

A few features of a pretrained model are often far larger than the rest, and would drown them in a short run.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from rlhf_jax.models.architecture import Params
from rlhf_jax.parallel import hosts, sharding
from rlhf_jax.rl.algorithm import Setup
from rlhf_jax.rl.experience import Experience
from rlhf_jax.rl.roles import Forward

ROWS = 64


def unit(width: int) -> Params:
    """The part of a head that holds its moments, before they are measured."""
    return {"input": {"mean": jnp.zeros(width), "std": jnp.ones(width)}}


def measured(
    setup: Setup,
    frozen: Params,
    trained: Params,
    read: Callable[[Forward, Experience], tuple[jax.Array, jax.Array]],
    store: Callable[[Params, Params], Params],
) -> Params:
    """`store(trained, moments)`, over the first rows. `read` gives features [..., D] and a mask [...]."""
    rows, passes = setup.data.training_rows(), setup.passes
    count = min(len(rows), ROWS)
    indices = np.resize(np.arange(count), count + -count % jax.process_count()).tolist()

    def measure(frozen: Params, trained: Params, batch: Experience) -> Params:
        x, mask = passes.map(lambda part: read(passes.forward(frozen, trained, part), part), batch)
        over: dict[str, Any] = {"axis": range(mask.ndim), "dtype": jnp.float32, "where": mask[..., None]}
        return store(trained, {"input": {"mean": x.mean(**over), "std": x.std(**over) + 1e-3}})

    batch = hosts.to_global(Experience(rows.batch(hosts.local_slice(indices)).sequences))
    return sharding.create(measure, frozen, trained, batch)


def folded(head: Params) -> Params:
    """The same function without moments: its first layer absorbs them."""
    if "input" not in head:
        return head
    first = "pool" if "pool" in head else "score"
    weight = head[first]["weight"] / head["input"]["std"]
    layer = {"weight": weight, "bias": head[first]["bias"] - (weight * head["input"]["mean"]).sum(-1)}
    return {name: x for name, x in head.items() if name != "input"} | {first: layer}
