"""Dense matmuls, and the grouped matmuls of a mixture of experts.

In float32 they use full precision on every platform, unless JAX is configured otherwise.
"""

import contextlib
import functools
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from rlhf_jax.parallel import sharding

# On CPUs and GPUs, `ragged_dot` multiplies every row by every expert. For up to `FEW_ROWS` rows, that waste
# costs less than reading the weights. Larger inputs are instead cut into tiles of one expert's rows each.
FEW_ROWS = 256


def precision(name: str | None) -> contextlib.AbstractContextManager:
    """Returns a context that sets JAX's default matmul precision to `name`. None changes nothing."""
    return contextlib.nullcontext() if name is None else jax.default_matmul_precision(name)


def exact_in_float32() -> bool:
    return sharding.platform() == "cpu" or _requested() in (None, "highest", "float32")


def _requested() -> str | None:
    return jax.config.values["jax_default_matmul_precision"]


def precision_for(x: jax.Array) -> str | None:
    """Returns the matmul precision that keeps a float32 x exact, or None to use JAX's current setting.

    By default, GPUs round float32 to TF32, and TPUs round it to bfloat16.
    """
    exact = _requested() is None and x.dtype == jnp.float32 and sharding.platform() != "cpu"
    return "highest" if exact else None


def einsum(formula: str, a: jax.Array, b: jax.Array, result_type: DTypeLike | None = None) -> jax.Array:
    return jnp.einsum(formula, a, b, precision=precision_for(a), preferred_element_type=result_type)


def linear(x: jax.Array, weight: jax.Array, result_type: DTypeLike | None = None) -> jax.Array:
    """Computes x W^T in x's dtype: [N, in] and [out, in] -> [N, out]."""
    weight = weight.astype(x.dtype)
    if 1 < len(x) <= 64 and sharding.platform() == "cpu":
        # XLA's CPU matmul copies its right operand, so the few rows of a decoding step go on the right, and
        # the large weights on the left. The barrier keeps XLA from swapping the operands back.
        return jax.lax.optimization_barrier(einsum("oi,ni->on", weight, x, result_type)).T
    return einsum("ni,oi->no", x, weight, result_type)


def per_row(vector: jax.Array, x: jax.Array) -> jax.Array:
    """Returns a bias or scale `vector` in a form that broadcasts over the rows of x.

    On a CPU, the vector's gradient is computed as a matmul, which is faster than a sum over the rows.
    """
    if sharding.platform() != "cpu" or x.size < 2**16:
        return vector
    return _repeated(x.size // vector.size, vector).reshape(x.shape)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _repeated(rows: int, vector: jax.Array) -> jax.Array:
    return jnp.broadcast_to(vector, (rows, len(vector)))


@_repeated.defjvp
def _repeated_jvp(rows: int, primals: tuple, tangents: tuple) -> tuple[jax.Array, jax.Array]:
    # Sum the gradient over the rows by a matmul with ones, which is faster on a CPU than a reduction. The
    # barrier and a dummy second row of ones keep XLA from turning the matmul back into a reduction.
    ones = jax.lax.optimization_barrier(jnp.ones((2, rows), tangents[0].dtype))
    tangent = jnp.stack([tangents[0], jnp.zeros_like(primals[0])])
    return _repeated(rows, *primals), einsum("kn,kd->nd", ones, tangent)


def float32_linear(x: jax.Array, weight: jax.Array) -> jax.Array:
    """Computes x W^T with a float32 result. The backward pass still runs in x's dtype."""
    return linear(x, weight) if x.dtype == jnp.float32 else _widening_linear(x, weight.astype(x.dtype))


@jax.custom_vjp
def _widening_linear(x: jax.Array, weight: jax.Array) -> jax.Array:
    return linear(x, weight, jnp.float32)


def _widening_gradients(operands: tuple[jax.Array, jax.Array], gradient: jax.Array) -> tuple[jax.Array, ...]:
    (x, weight), gradient = operands, gradient.astype(operands[0].dtype)
    return einsum("no,oi->ni", gradient, weight), einsum("no,ni->oi", gradient, x)


_widening_linear.defvjp(lambda *operands: (_widening_linear(*operands), operands), _widening_gradients)


def apply_experts(
    activation: Callable, x: jax.Array, chosen: jax.Array, weights: jax.Array, matrices: list[jax.Array]
) -> jax.Array:
    """Returns the sum of the `chosen` experts' outputs, weighted by `weights`.

    x is [devices, 1, T, D]. `chosen` and `weights` are [devices, 1, T, experts per token]. `matrices` holds
    the up, gate and down projections. No token is dropped, however uneven the routing. Experts are sharded
    over the tensor axis, whose devices hold the same tokens and sum their outputs.
    """
    matrices = [w.astype(x.dtype) for w in matrices]

    # The expert ids are sharded like the experts' weights, and so tell each device which experts it holds.
    # `jax.lax.axis_index` cannot do that, because it is wrong on the mesh that is used for generation.
    numbered = jnp.arange(len(matrices[0])), matrices

    # Without `jax.checkpoint`, the backward pass would keep one copy of an expert's weights per token tile.
    @jax.checkpoint
    def on_device(x: jax.Array, chosen: jax.Array, weights: jax.Array, numbered: tuple) -> jax.Array:
        expert_ids, matrices = numbered
        count, local_ids = len(expert_ids), chosen.ravel() - expert_ids[0]
        local_ids = jnp.where((local_ids >= 0) & (local_ids < count), local_ids, count)
        rows = x.reshape(-1, x.shape[-1]).repeat(chosen.shape[-1], 0)
        y = _run_experts(activation, rows, local_ids, matrices).reshape(*chosen.shape, x.shape[-1])
        return (y * weights[..., None]).sum(-2).astype(x.dtype)[None]

    if not x.size:
        return x
    if jax.sharding.get_abstract_mesh().size <= 1:
        return on_device(x, chosen, weights, numbered)[0]
    rows = sharding.fit(x.shape, [sharding.ROWS])
    experts = sharding.fit(matrices[0].shape, ["tensor"])
    in_specs = (rows, rows, rows, experts)
    out_specs = jax.P(*experts or [None], *rows)
    sharded = jax.shard_map(on_device, in_specs=in_specs, out_specs=out_specs, check_vma=False)
    return sharded(x, chosen, weights, numbered).sum(0)


def _run_experts(
    activation: Callable, rows: jax.Array, experts: jax.Array, matrices: list[jax.Array]
) -> jax.Array:
    """Runs each of the rows [N, D] through the expert whose id is in `experts` [N].

    A row whose id equals the number of experts is skipped, and its output is 0.
    """
    count = len(matrices[0])
    sizes, places = jnp.bincount(experts, length=count), jnp.argsort(jnp.argsort(experts))
    matmul: Callable = functools.partial(_ragged, sizes)
    shape: tuple[int, ...] = rows.shape[:1]
    if sharding.platform() != "tpu" and len(rows) > FEW_ROWS:
        # Group the rows into tiles of one expert each. The tile size is the mean number of rows per expert,
        # so padding the tiles at most doubles the rows.
        tile = -(-len(rows) // count)
        tiles, shape = -(-sizes // tile), (2 * count, tile)
        places += ((tiles.cumsum() - tiles) * tile - (sizes.cumsum() - sizes))[experts]
        owners = jnp.minimum((jnp.arange(2 * count)[:, None] >= tiles.cumsum()).sum(1), count - 1)
        matmul = functools.partial(_in_tiles, owners)
    capacity = math.prod(shape)
    places = jnp.where(experts < count, places, capacity)
    sources = jnp.full(capacity, len(rows)).at[places].set(jnp.arange(len(rows)), mode="drop")
    x, (up, gate, down) = _permute(rows, sources, places).reshape(*shape, -1), matrices
    y = matmul(matmul(x, up) * activation(matmul(x, gate)), down)
    return _permute(y.reshape(capacity, -1), places, sources)


@jax.custom_vjp
def _permute(x: jax.Array, index: jax.Array, inverse: jax.Array) -> jax.Array:
    """Returns x[index], where `inverse` is the inverse permutation of `index`.

    The backward pass gathers with `inverse`, because XLA's default, a scatter, needs far more memory.
    """
    return x.at[index].get(mode="fill", fill_value=0)


_permute.defvjp(lambda x, *at: (_permute(x, *at), at[::-1]), lambda at, g: (_permute(g, *at), None, None))


def _ragged(sizes: jax.Array, x: jax.Array, weight: jax.Array) -> jax.Array:
    return jax.lax.ragged_dot(x, weight.swapaxes(1, 2), sizes, precision=precision_for(x))


def _in_tiles(owners: jax.Array, x: jax.Array, weight: jax.Array) -> jax.Array:
    return einsum("tni,toi->tno", x, weight[owners])
