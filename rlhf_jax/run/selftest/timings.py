"""Times decoding and the update on one device, relative to its measured bandwidth and FLOP/s."""

import functools
import statistics
import timeit
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp

from rlhf_jax.hf.pretrained import Pretrained
from rlhf_jax.policy import Policy
from rlhf_jax.run.selftest.runs import fastest_dtype, metrics_of

# Wide enough to fill the device and overflow its caches, with few layers so that they compile quickly.
_LLAMA = "tiny-random:llama,head_dim=128,num_attention_heads={},hidden_size={},intermediate_size={}"
SMALL = _LLAMA.format(8, 1024, 3072) + ",num_hidden_layers=2,vocab_size=8192"
LARGE = _LLAMA.format(16, 2048, 8192) + ",num_hidden_layers=4,vocab_size=32768"


def decoding(_: Path) -> dict[str, Any]:
    name, tokens = (SMALL, 32) if _on_cpu() else (LARGE, 256)
    dtype, rows = fastest_dtype(), 8
    policy = Policy.from_pretrained(name, dtype=dtype, min_new_tokens=tokens, max_new_tokens=tokens)
    generate = functools.partial(policy.generate, ["Once"], responses_per_prompt=rows)
    seconds = min(timeit.repeat(generate, number=1, repeat=4)) / tokens
    weights, bandwidth = _multiplied_weights(name), memory_bandwidth()
    share = weights * jnp.dtype(dtype).itemsize / seconds / bandwidth
    return {
        "seconds_per_token": seconds,
        "bytes_per_second": bandwidth,
        "share_of_bandwidth": share,
        "message": f"{1e3 * seconds:.2f} ms per token for {rows} rows and {weights / 1e6:.0f}M weights in "
        f"{dtype}: {share:.0%} of the measured {bandwidth / 1e9:.0f} GB/s.",
    }


def update(scratch: Path) -> dict[str, Any]:
    name, rows, length = (SMALL, 4, 128) if _on_cpu() else (LARGE, 32, 512)
    dtype = fastest_dtype()
    fields = {
        "algorithm": "sft",
        "model": {"name": name, "dtype": dtype},
        "data.max_completion_length": length,
        "train.batch_size": rows,
        "mesh.data": 1,
    }
    data = [{"prompt": "Once", "completion": "x" * (length - 1)}] * rows  # a token per byte, and then EOS
    steps = metrics_of(scratch / "update", fields | {"train.steps": 5}, data, until=4)
    seconds = statistics.median(step["time/update"] for step in steps[1:])
    weights, flops = _multiplied_weights(name), product_flops(dtype)
    share = 6 * weights * rows * length / seconds / flops
    return {
        "seconds_per_update": seconds,
        "flops_per_second": flops,
        "share_of_product": share,
        "message": f"{seconds:.3f} s for SFT on {rows * length} tokens and {weights / 1e6:.0f}M weights in "
        f"{dtype}: {share:.0%} of a matrix product's measured {flops / 1e12:.3g} TFLOP/s.",
    }


TIMINGS = (decoding, update)


def memory_bandwidth() -> float:
    """Bytes read and written per second, when an array far larger than the caches is changed in place."""
    x, add = jnp.zeros(2**26 if _on_cpu() else 2**28), jax.jit(lambda x: x + 1, donate_argnums=0)

    def eight_passes() -> None:  # queued together, so that the time to launch them does not count
        nonlocal x
        for _ in range(8):
            x = add(x)
        x.block_until_ready()

    return 8 * 2 * x.nbytes / min(timeit.repeat(eight_passes, number=1, repeat=4))


def product_flops(dtype: str) -> float:
    """Floating-point operations per second in a large matrix product."""
    size = 2048 if _on_cpu() else 8192
    x = jnp.ones((size, size), dtype)
    product = jax.jit(functools.partial(jnp.matmul, precision="highest" if dtype == "float32" else None))
    return 2 * size**3 / min(timeit.repeat(lambda: product(x, x).block_until_ready(), number=1, repeat=12))


def _on_cpu() -> bool:
    return jax.devices()[0].platform == "cpu"


def _multiplied_weights(name: str) -> int:
    """All but the embedding table, which is only looked up."""
    return sum(x.size for x in jax.tree.leaves(Pretrained(name).shapes() | {"embed": None}))
