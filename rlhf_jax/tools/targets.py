"""The devices that `--mode=plan` plans for, as its `--target`, `--devices` and `--processes` flags say."""

import contextlib
import re
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import jax
import numpy as np
from jax.sharding import AbstractDevice

from rlhf_jax.errors import UserError
from rlhf_jax.parallel import sharding, transfer
from rlhf_jax.tools.gpus import CARDS, CannotCompile, Card, memory_fraction
from rlhf_jax.tools.memory import Hardware

MAX_DEVICES = 16_384
TPUS = {  # each chip's `device_kind` and bytes of memory
    "v4": ("TPU v4", 32e9),
    "v5e": ("TPU v5 lite", 16e9),
    "v5p": ("TPU v5", 95e9),
    "v6e": ("TPU v6 lite", 32e9),
}


class Target(NamedTuple):
    hardware: Hardware
    size: int  # the number of devices
    device: AbstractDevice | None = None  # None means the same kind of device as this machine has
    card: Card | None = None
    gpus: tuple[jax.Device, ...] = ()  # virtual GPUs to compile for
    obstacle: str = ""  # why there are none, if the user expects a compiled plan

    @classmethod
    def of(cls, target: str | None, devices: int | None, hosts: int | None, *, compiles: bool) -> "Target":
        """Describes the devices to plan for. Without a `target`, they are of this machine's kind.

        If `devices` is given on a CPU machine, they are taken to be accelerators with unlimited memory.
        If `compiles` is true, a named GPU gets virtual devices.
        """
        if target is None:
            size = jax.device_count() if devices is None else devices
            hosts = _hosts(size, jax.process_count() if hosts is None else hosts)
            if devices is not None and sharding.platform() == "cpu":
                return cls(Hardware(np.inf, hosts), size)
            return cls(Hardware.here()._replace(hosts=hosts), size)
        name, size = _parse(target)
        hosts = _hosts(size, 1 if hosts is None else hosts)
        if name in TPUS:
            kind, capacity = TPUS[name]
            return cls(Hardware(capacity, hosts), size, AbstractDevice(kind, None, "tpu"))
        if not (card := CARDS.get(name)):  # a GPU that is given by its size has Ampere's features
            gigabytes = float(name.removesuffix("gb"))
            card = CARDS["a100"]._replace(name=f"{gigabytes:g} GB GPU", memory=round(gigabytes * 1e9))
        hardware = Hardware(card.memory * memory_fraction(), hosts)
        estimated = cls(hardware, size, AbstractDevice(card.name, None, "gpu"), card)
        if not (compiles and name in CARDS):
            return estimated
        try:
            gpus = card.devices(size)
        except CannotCompile as error:
            return estimated._replace(obstacle=str(error))
        return estimated._replace(device=sharding.mesh_of(gpus).abstract_mesh.abstract_device, gpus=(*gpus,))

    @property
    def platform(self) -> str:
        return self.device.platform if self.device else sharding.platform()

    @contextlib.contextmanager
    def simulated(self, axes: Mapping[str, int], sampling: int = 0) -> Iterator[None]:
        """Within this context, JAX traces as if on these devices, less the `sampling` ones that only sample.

        `axes` is the config's `mesh` section.
        """
        driver = self.card.mock_driver() if self.card else contextlib.nullcontext()
        shape = transfer.training_shape(self.size, sampling, self.hardware.hosts, axes)
        with driver, sharding.abstract_mesh(shape, self.device):
            yield


def _parse(target: str) -> tuple[str, int]:
    name, colon, count = str(target).lower().partition(":")
    is_known = name in CARDS | TPUS or re.fullmatch(r"[1-9]\d{0,3}(\.\d+)?gb", name)
    if not is_known or (colon and not (count.isdecimal() and 0 < int(count) <= MAX_DEVICES)):
        raise UserError(
            f"--target is {target!r}. Give one of {', '.join(CARDS | TPUS)} or a GPU's memory, and a count "
            f"of up to {MAX_DEVICES:,}, as in h100:8 or 24GB:1."
        )
    return name, int(count or 1)


def _hosts(devices: int, hosts: int) -> int:
    if min(devices, hosts) < 1 or devices % hosts:
        raise UserError(f"The device count ({devices}) must be a positive multiple of --processes = {hosts}.")
    return hosts
