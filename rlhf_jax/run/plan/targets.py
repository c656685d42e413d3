"""The accelerators that a plan can be made for. XLA can compile for the GPUs without one present."""

import contextlib
import importlib.util
import os
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple
from unittest import mock

import jax
from jax.experimental import topologies

from rlhf_jax.errors import UserError


class Card(NamedTuple):
    name: str
    capability: tuple[int, int]
    memory: int  # bytes, as the driver reports them
    bandwidth: int  # GB/s
    cores: int
    fpus_per_core: int
    threads_per_core: int
    shared_kib: int  # per core
    l2_mib: int
    gigahertz: float


CARDS = {
    "h100": Card("NVIDIA H100 80GB HBM3", (9, 0), 84_942_979_072, 3352, 132, 128, 2048, 228, 50, 1.98),
    "a100": Card("NVIDIA A100-SXM4-80GB", (8, 0), 84_980_000_000, 2039, 108, 64, 2048, 164, 40, 1.41),
    "l4": Card("NVIDIA L4", (8, 9), 23_580_000_000, 300, 58, 128, 1536, 100, 48, 2.04),
    "t4": Card("Tesla T4", (7, 5), 15_820_000_000, 320, 40, 64, 1024, 64, 4, 1.59),
}
# Each chip's `device_kind` and memory. Plans for these are estimated, and not compiled.
TPUS = {
    "v4": ("TPU v4", 32e9),
    "v5e": ("TPU v5 lite", 16e9),
    "v5p": ("TPU v5", 95e9),
    "v6e": ("TPU v6 lite", 32e9),
}
CUDNN = (9, 10)  # the version that is compiled for
MOST = 16_384  # devices
FRACTION = "XLA_PYTHON_CLIENT_MEM_FRACTION"


def parse(target: str) -> tuple[str, int]:
    name, colon, count = target.lower().partition(":")
    if name not in CARDS | TPUS or (colon and not (count.isdecimal() and 0 < int(count) <= MOST)):
        raise UserError(
            f"--target is {target!r}. Give one of {', '.join(CARDS | TPUS)} and a count of up to {MOST:,}, "
            "as in h100:8."
        )
    return name, int(count or 1)


@dataclass(frozen=True)
class Target:
    card: Card
    count: int

    @property
    def capacity(self) -> float:
        """JAX allocates 75% of a card's memory, unless the environment sets another fraction."""
        share = os.environ.get("XLA_CLIENT_MEM_FRACTION") or os.environ.get(FRACTION) or 0.75
        return self.card.memory * float(share)

    def devices(self) -> list[Any]:
        """Call this before JAX first looks at its devices: without a GPU, its CUDA plugin would not load."""
        if not any(importlib.util.find_spec(f"jax_cuda{version}_plugin") for version in (12, 13)):
            raise UserError(
                "--target needs XLA's GPU compiler, but no GPU. On Linux, install the extra `cuda12`, as in "
                "`pip install '.[cuda12]'`, or add `jax[cuda12]` in the version of your JAX."
            )
        jax.config.update("jax_platforms", "cpu")
        jax.devices()
        return topologies.get_topology_desc(
            platform="cuda", target_config=self._description(), topology=f"1x1x{self.count}"
        ).devices

    @contextlib.contextmanager
    def as_driver(self) -> Iterator[None]:
        """Fakes the driver queries of JAX's cuDNN attention, answering for the target card."""

        def version() -> int:
            if self.card.capability < (8, 0):
                raise RuntimeError("it needs compute capability 8.0")
            return CUDNN[0] * 10_000 + CUDNN[1] * 100

        def numbers(capability: str) -> tuple[int, ...]:
            return tuple(map(int, capability.split(".")))

        with mock.patch.multiple(
            "jax._src.cudnn.fused_attention_stablehlo",
            check_cudnn_version=version,
            check_compute_capability=lambda wanted: self.card.capability >= numbers(wanted),
            is_cuda_compute_capability_equal=lambda wanted: self.card.capability == numbers(wanted),
        ):
            yield

    def _description(self) -> str:
        """XLA's `GpuTargetConfigProto`, as text."""
        card, (major, minor) = self.card, self.card.capability
        figures = {
            "threads_per_block_limit": 1024,
            "threads_per_warp": 32,
            "shared_memory_per_block": 48 * 2**10,
            "shared_memory_per_block_optin": (card.shared_kib - (major >= 8)) * 2**10,
            "shared_memory_per_core": card.shared_kib * 2**10,
            "threads_per_core_limit": card.threads_per_core,
            "core_count": card.cores,
            "fpus_per_core": card.fpus_per_core,
            "block_dim_limit_x": 2**31 - 1,
            "block_dim_limit_y": 2**16 - 1,
            "block_dim_limit_z": 2**16 - 1,
            "memory_bandwidth": card.bandwidth * 10**9,
            "l2_cache_size": card.l2_mib * 2**20,
            "clock_rate_ghz": card.gigahertz,
            "device_memory_size": card.memory,
            "registers_per_core_limit": 2**16,
            "registers_per_block_limit": 2**16,
            "cuda_compute_capability": f"{{ major: {major} minor: {minor} }}",
        }
        return (
            f"gpu_device_info {{ {' '.join(f'{name}: {x}' for name, x in figures.items())} }} "
            f'platform_name: "CUDA" dnn_version_info {{ major: {CUDNN[0]} minor: {CUDNN[1]} }} '
            f'device_description_str: "{card.name}"'
        )
