"""Moves tensors between a checkpoint's names and our tree, by the family's table."""

import contextlib
import itertools
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import jax
import numpy as np
from flax.traverse_util import flatten_dict, unflatten_dict
from safetensors import SafetensorError, safe_open

from rlhf_jax import sharding
from rlhf_jax.errors import UserError
from rlhf_jax.models.architecture import Params
from rlhf_jax.models.family import Family, Stored, Use


@dataclass(frozen=True)
class Tensor:
    """One of their tensors: our leaves that it holds, with their shapes, and how it holds them."""

    leaves: Mapping[str, jax.ShapeDtypeStruct]
    transposed: bool

    @property
    def shape(self) -> tuple[int, ...]:
        shapes = [leaf.shape for leaf in self.leaves.values()]
        shape = (sum(s[0] for s in shapes), *shapes[0][1:])
        return shape[::-1] if self.transposed else shape

    def split(self, array: np.ndarray) -> dict[str, np.ndarray]:
        ends = np.cumsum([leaf.shape[0] for leaf in self.leaves.values()])[:-1]
        return dict(zip(self.leaves, np.split(array.T if self.transposed else array, ends), strict=True))


def table(family: Family, use: Use, shapes: Params) -> dict[str, Tensor]:
    """Their full tensor names -> our leaves, for a tree of these shapes."""
    leaves = flatten_dict(shapes, sep="/")
    rows = {family.prefix + name: row for name, row in family.trunk.items()} | dict(family.heads.get(use, {}))
    tensors = {}
    for theirs, row in rows.items():
        row = row if isinstance(row, Stored) else Stored((row,))
        for kind in ("weight", "bias"):
            for i in itertools.count() if "{i}" in theirs else [0]:
                paths = [f"{ours.format(i=i)}/{kind}" for ours in row.ours]
                if paths[0] not in leaves:
                    break
                tensors[f"{theirs.format(i=i)}.{kind}"] = Tensor(
                    {p: leaves[p] for p in paths}, row.transposed
                )
    unnamed = leaves.keys() - {path for tensor in tensors.values() for path in tensor.leaves}
    assert not unnamed, f"The family's table has no row for {sorted(unnamed)}."
    return tensors


def read(files: Sequence[Path], tensors: Mapping[str, Tensor], family: Family) -> Params:
    """Reads safetensors files one tensor at a time, so the host never holds the whole model."""
    with contextlib.ExitStack() as stack:
        found = {}
        for path in files:
            try:
                file = stack.enter_context(safe_open(path, framework="numpy"))
            except SafetensorError as error:
                raise UserError(f"{path} is damaged or cut short ({error}). Fetch it again.") from None
            found |= {_full_name(name, tensors, family): (file, name) for name in file.keys()}  # noqa: SIM118
        if missing := [name for name in tensors if name not in found]:
            raise UserError(f"the checkpoint lacks {_some(missing)}. A missing head is never made up.")
        if extra := [name for name in found if name not in tensors and not re.search(family.unused, name)]:
            raise UserError(f"the checkpoint holds {_some(extra)}, which this model has no place for.")

        leaves = {}
        for name, tensor in tensors.items():
            file, stored_name = found[name]
            array = file.get_tensor(stored_name)
            if array.shape != tensor.shape:
                raise UserError(f"{name} has shape {array.shape}, but config.json implies {tensor.shape}.")
            parts = {path: np.ascontiguousarray(x, np.float32) for path, x in tensor.split(array).items()}
            leaves |= jax.device_put(parts, sharding.tree_shardings(parts))
    return unflatten_dict(leaves, sep="/")


def _full_name(name: str, tensors: Mapping[str, Tensor], family: Family) -> str:
    name = name.replace("LayerNorm.gamma", "LayerNorm.weight").replace("LayerNorm.beta", "LayerNorm.bias")
    return family.prefix + name if family.prefix + name in tensors else name


def _some(names: Sequence[str]) -> str:
    return ", ".join(names[:4]) + (f" and {len(names) - 4} more" if len(names) > 4 else "")
