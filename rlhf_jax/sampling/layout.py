"""Lays out the weights for sampling. This happens once per rollout, so decoding never transfers weights."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp

from rlhf_jax.models import adapters
from rlhf_jax.models.architecture import Params
from rlhf_jax.models.layers import JOINED
from rlhf_jax.models.transformer import Transformer
from rlhf_jax.parallel import sharding


@dataclass(frozen=True)
class Layout:
    """How the weights are sharded and fused for sampling. The default needs no more memory than training."""

    tensor: int | None = None  # devices that each matrix is split over; 1 replicates, None is as in training
    merge: bool = False  # merge the LoRA adapters into a copy of the base weights
    join: bool = False  # fuse matrices that share an input into one copy, which saves kernel launches

    @property
    def mesh_shape(self) -> tuple[int, ...]:
        """The shape of the decoding mesh. It equals the current mesh if only the fsdp axis is gathered."""
        data, fsdp, tensor = map(sharding.axis_size, sharding.AXES)
        wanted = self.tensor or fsdp * tensor
        return (data, fsdp, tensor) if wanted == tensor else (data * fsdp * tensor // wanted, 1, wanted)

    def convert(self, model: Transformer, params: Params) -> Params:
        """Casts `params` to the compute dtype, and applies `merge` and `join` if they are set."""
        params = model.cast(adapters.merge(params, model.lora_scale) if self.merge else params)
        return params | {name: _joined(part) for name, part in params.items() if self.join}

    def run(self, fn: Callable[[Any, Any], Any], weights: Any, rows: Any) -> Any:
        """Calls `fn(weights, rows)` on the decoding mesh, with no weight sharded along the fsdp axis."""
        if self.mesh_shape == tuple(map(sharding.axis_size, sharding.AXES)):
            return fn(_pinned(weights), rows)
        # Between two meshes, XLA can only move an array by replicating it first.
        weights, rows = sharding.replicate((weights, rows))
        with sharding.abstract_mesh(self.mesh_shape):
            results = sharding.replicate(fn(_pinned(weights), rows))
        return sharding.constrain_rows(results)

    @contextlib.contextmanager
    def placed(self, weights: Any) -> Iterator[Any]:
        """Sets the decoding mesh and yields the weights placed on it, for sampling in many jitted calls."""
        with contextlib.ExitStack() as stack:
            if not (mesh := jax.sharding.get_mesh()).empty:
                devices = mesh.devices.reshape(self.mesh_shape)
                stack.enter_context(jax.set_mesh(jax.sharding.Mesh(devices, sharding.AXES, sharding.AUTO)))
            yield jax.device_put(weights, sharding.tree_shardings(weights, without="fsdp"))


def _pinned(weights: Any) -> Any:
    """Gathers the weights behind a barrier, so XLA cannot move the cast or gather into the decode loop."""
    gather = functools.partial(sharding.constrain_params, without="fsdp")
    # A barrier's outputs do not inherit its inputs' sharding, so they are constrained again.
    return gather(jax.lax.optimization_barrier(gather(weights)))


def _joined(block: Params) -> Params:
    block = dict(block)
    for (layer, name), parts in JOINED.items():
        if all(part in block.get(layer, ()) for part in parts):
            matrices = dict(block[layer])
            joined = jax.tree.map(lambda *x: jnp.concatenate(x), *map(matrices.pop, parts))
            block[layer] = matrices | {name: joined}
    return block
