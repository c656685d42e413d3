"""Matmuls. In float32 they use full precision on every platform, unless JAX is configured otherwise."""

import contextlib
import functools

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from rlhf_jax.parallel import sharding


def precision(name: str | None) -> contextlib.AbstractContextManager:
    """Returns a context that sets JAX's default matmul precision to `name`. None changes nothing."""
    return contextlib.nullcontext() if name is None else jax.default_matmul_precision(name)


def exact_in_float32() -> bool:
    return sharding.platform() == "cpu" or _requested() in (None, "highest", "float32")


def _requested() -> str | None:
    return jax.config.values["jax_default_matmul_precision"]


def precision_for(x: jax.Array) -> str | None:
    """Returns the matmul precision for x. By default, GPUs round float32 to TF32, and TPUs to bfloat16."""
    exact = _requested() is None and x.dtype == jnp.float32 and sharding.platform() != "cpu"
    return "highest" if exact else None


def einsum(formula: str, a: jax.Array, b: jax.Array, result_type: DTypeLike | None = None) -> jax.Array:
    return jnp.einsum(formula, a, b, precision=precision_for(a), preferred_element_type=result_type)


def product(x: jax.Array, weight: jax.Array, result_type: DTypeLike | None = None) -> jax.Array:
    """Computes x W^T in x's dtype: [N, in] and [out, in] -> [N, out]."""
    weight = weight.astype(x.dtype)
    if 1 < len(x) <= 64 and sharding.platform() == "cpu":
        # The CPU kernel repacks its right operand, so put the few rows of a decoding step on the right.
        # The barrier keeps the compiler from swapping the operands back.
        return jax.lax.optimization_barrier(einsum("oi,ni->on", weight, x, result_type)).T
    return einsum("ni,oi->no", x, weight, result_type)


def per_row(vector: jax.Array, x: jax.Array) -> jax.Array:
    """Prepares `vector` to broadcast against x. On a CPU, its gradient then sums the rows with a matmul."""
    if sharding.platform() != "cpu" or x.size < 2**16:
        return vector
    return _repeated(x.size // vector.size, vector).reshape(x.shape)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _repeated(rows: int, vector: jax.Array) -> jax.Array:
    return jnp.broadcast_to(vector, (rows, len(vector)))


@_repeated.defjvp
def _repeated_jvp(rows: int, primals: tuple, tangents: tuple) -> tuple[jax.Array, jax.Array]:
    # The barrier and the second row keep XLA from turning the matmul back into a slow reduction.
    ones = jax.lax.optimization_barrier(jnp.ones((2, rows), tangents[0].dtype))
    tangent = jnp.stack([tangents[0], jnp.zeros_like(primals[0])])
    return _repeated(rows, *primals), einsum("kn,kd->nd", ones, tangent)


def float32_product(x: jax.Array, weight: jax.Array) -> jax.Array:
    """Computes `product` with a float32 result. Both matmuls of the backward pass stay in x's dtype."""
    return product(x, weight) if x.dtype == jnp.float32 else _widening_product(x, weight.astype(x.dtype))


@jax.custom_vjp
def _widening_product(x: jax.Array, weight: jax.Array) -> jax.Array:
    return product(x, weight, jnp.float32)


def _widening_gradients(operands: tuple[jax.Array, jax.Array], gradient: jax.Array) -> tuple[jax.Array, ...]:
    (x, weight), gradient = operands, gradient.astype(operands[0].dtype)
    return einsum("no,oi->ni", gradient, weight), einsum("no,ni->oi", gradient, x)


_widening_product.defvjp(lambda *operands: (_widening_product(*operands), operands), _widening_gradients)
