"""The bytes that the parts of one model take on a device of the current mesh. `memory.py` adds them up.

The figures for weights and the KV cache are exact. Those for activations are fitted to what XLA's GPU
compiler allocates.
"""

import collections
import functools
import math

import jax
import jax.numpy as jnp

from rlhf_jax.models.architecture import Architecture, Params
from rlhf_jax.models.attention import TILED, tiled
from rlhf_jax.models.experts import runs_all_experts
from rlhf_jax.models.protocol import Model
from rlhf_jax.models.quantization import is_quantized
from rlhf_jax.parallel import sharding
from rlhf_jax.sampling.sampler import Layout


def itemsize(model: Model) -> int:
    return jnp.dtype(model.dtype).itemsize


def block_width(block: Architecture, lora: bool) -> int:
    """Estimates how many activation values one transformer block holds per token.

    A dense block holds 10 x the model width, plus 2 x the MLP width (3 x with LoRA). In a mixture of experts,
    each expert may process twice its share of tokens. A recurrent block adds float32 copies of its inputs.
    """
    mlp = (2 + lora) * block.mlp_width
    if experts := block.experts:
        mlp = 2 * experts.per_token * (block.width + experts.width) + (mlp if experts.shared else 0)
    return 10 * block.width + mlp + (8 * sum(block.recurrence.widths) if block.recurrence else 0)


def scratch(model: Model, tokens: int) -> int:
    """Returns the bytes that a block needs while it runs, but does not keep."""
    arch = model.arch
    total = tokens * arch.layers * arch.layer_inputs * itemsize(model)
    if model.attention == TILED:  # float32 sums of the outputs, and a tile's scores and weights
        tile = tiled.TILE if sharding.platform() == "cpu" else tiled.ACCELERATOR_TILE
        head_dim = max(block.head_dim for block in arch.blocks)
        total += 2 * 4 * arch.heads * (tokens * head_dim + min(tile, tokens) ** 2)
    if (experts := arch.experts) and sharding.platform() != "tpu":
        count = math.ceil(experts.count / sharding.axis_size("tensor"))
        # Either every expert has an output for every token, or two tiles per expert copy its 3 matrices.
        outputs, copies = tokens * (arch.width + 2 * experts.width), 2 * 3 * arch.width * experts.width
        total += count * (outputs if runs_all_experts(tokens) else copies) * itemsize(model)
    return total


def cache(model: Model, sequences: int, tokens: int, tensor: int) -> int:
    """Returns the bytes of the keys and values of `tokens`, and of the recurrent states of `sequences`."""

    def on_device(heads: int) -> int:
        return heads if heads % tensor else heads // tensor

    total = 0
    for block in model.arch.blocks:
        if state := block.recurrence:
            matrices = 4 * on_device(state.value_heads) * state.key_dim * state.value_dim
            total += sequences * (matrices + (state.convolution - 1) * sum(state.widths) * itemsize(model))
        else:
            total += 2 * tokens * on_device(block.kv_heads) * block.head_dim * itemsize(model)
    return total


def sampling_copy(model: Model, layout: Layout, params: Params) -> int:
    """Returns the bytes of the weights that sampling with `layout` cannot use as they are, and so copies."""
    held = {path: (x.dtype, sharding.device_bytes({path: x})) for path, x in _by_path(params).items()}
    convert = functools.partial(model.decoding_weights, merge=layout.merge, join=layout.join)
    converted = _by_path(jax.eval_shape(convert, params))
    merged = {path.replace("lora_a", "weight") for path in held.keys() - converted.keys()}
    with sharding.abstract_mesh(layout.mesh_shape):
        needed = {path: (x.dtype, sharding.device_bytes({path: x}, "fsdp")) for path, x in converted.items()}
    return sum(size for path, (_, size) in needed.items() if path in merged or held.get(path) != needed[path])


def gathered(params: Params) -> int:
    """Returns the bytes that FSDP gathers at once: the layer in use and one that is prefetched."""
    sizes = sorted(sharding.device_bytes({name: part}, without="fsdp") for name, part in params.items())
    return sum(sizes[-2:]) if sharding.axis_size("fsdp") > 1 else 0


def dequantized(model: Model, params: Params) -> int:
    """Returns the bytes of one layer's quantised matrices once they are in the compute dtype."""
    by_layer: dict[str, int] = collections.defaultdict(int)
    for path, size in quantized_sizes(params, without="fsdp").items():
        by_layer[path.rsplit("/", 3)[0]] += size  # drops `attention/query/weight`
    return max(by_layer.values(), default=0) * itemsize(model)


def quantized_sizes(tree: Params | list[Params], without: str | None = None) -> dict[str, int]:
    """Returns how many weights of each quantised matrix a device holds, by the matrix's path."""
    leaves = jax.tree.leaves_with_path(tree, is_leaf=is_quantized)
    shapes = {sharding.path_name(path): x.shape for path, x in leaves if is_quantized(x)}
    return {
        path: sharding.device_bytes({path: jax.ShapeDtypeStruct(shape, jnp.int8)}, without)
        for path, shape in shapes.items()
    }


def _by_path(params: Params) -> dict[str, jax.ShapeDtypeStruct]:
    return {sharding.path_name(path): x for path, x in jax.tree.leaves_with_path(params)}
