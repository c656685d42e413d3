"""The sampler's layout of the weights. It is made once per rollout, so that decoding transfers no weights."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp

from rlhf_jax.arrays import sharding
from rlhf_jax.models import adapters
from rlhf_jax.models.architecture import Params
from rlhf_jax.models.layers import JOINED
from rlhf_jax.models.transformer import Transformer


@dataclass(frozen=True)
class Layout:
    """The default needs no more memory than the training layout does."""

    tensor: int | None = None  # devices that share each matrix: 1 replicates it; None is as in training
    merge: bool = False  # add LoRA's factors to a copy of their matrices
    join: bool = False  # copy the matrices that read the same input into one, which saves kernel launches

    @property
    def mesh_shape(self) -> tuple[int, ...]:
        """The decoding mesh's shape. It is the current one if only the fsdp axis must be gathered."""
        data, fsdp, tensor = map(sharding.axis_size, sharding.AXES)
        wanted = self.tensor or fsdp * tensor
        return (data, fsdp, tensor) if wanted == tensor else (data * fsdp * tensor // wanted, 1, wanted)

    def convert(self, model: Transformer, params: Params) -> Params:
        """The same model in the compute type, with its matrices merged and joined."""
        params = model.cast(adapters.merge(params, model.lora_scale) if self.merge else params)
        return params | {name: _joined(part) for name, part in params.items() if self.join}

    def run(self, fn: Callable[[Any, Any], Any], weights: Any, rows: Any) -> Any:
        """`fn(weights, rows)` on the mesh to decode on, where the fsdp axis splits no weight."""
        if self.mesh_shape == tuple(map(sharding.axis_size, sharding.AXES)):
            return fn(_pinned(weights), rows)
        # Between two meshes, XLA can only move an array by replicating it first.
        weights, rows = sharding.replicate((weights, rows))
        with sharding.abstract_mesh(self.mesh_shape):
            results = sharding.replicate(fn(_pinned(weights), rows))
        return sharding.constrain_rows(results)

    @contextlib.contextmanager
    def placed(self, weights: Any) -> Iterator[Any]:
        """For a sampler of many jitted calls: sets the mesh to decode on, and yields the weights on it."""
        with contextlib.ExitStack() as stack:
            if not (mesh := jax.sharding.get_mesh()).empty:
                devices = mesh.devices.reshape(self.mesh_shape)
                stack.enter_context(jax.set_mesh(jax.sharding.Mesh(devices, sharding.AXES, sharding.AUTO)))
            yield jax.device_put(weights, sharding.tree_shardings(weights, without="fsdp"))


def _pinned(weights: Any) -> Any:
    """The barrier keeps XLA from sinking the conversion or the gather into the decode loop."""
    whole = functools.partial(sharding.constrain_params, without="fsdp")
    # A barrier's results have layouts of their own, so they are constrained again.
    return whole(jax.lax.optimization_barrier(whole(weights)))


def _joined(block: Params) -> Params:
    block = dict(block)
    for (layer, name), parts in JOINED.items():
        if all(part in block.get(layer, ()) for part in parts):
            matrices = dict(block[layer])
            joined = jax.tree.map(lambda *x: jnp.concatenate(x), *map(matrices.pop, parts))
            block[layer] = matrices | {name: joined}
    return block
