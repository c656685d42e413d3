"""Converts between a checkpoint's tensors and our parameter tree, and fingerprints loaded weights."""

import collections
import functools
import hashlib
import itertools
import json
import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
from flax.traverse_util import flatten_dict

from rlhf_jax.errors import UserError
from rlhf_jax.hf.family import Config, Family, Rows, Stored, Use
from rlhf_jax.hf.storage import Lazy
from rlhf_jax.models.architecture import Architecture, Params
from rlhf_jax.models.transformer import shapes_of

# The tensors in which Transformers 5 holds a layer's experts, and the matrices of an expert that each fuses.
FUSED_EXPERTS = {"gate_up_proj": ("gate_proj", "up_proj"), "down_proj": ("down_proj",)}
_ONE_EXPERT = re.compile(r"(.*\.experts)\.\d+\.(gate_proj|up_proj|down_proj)\.weight")


@dataclass(frozen=True)
class Tensor:
    """Describes one Hugging Face tensor: which leaves of our parameter tree it holds, and in what layout."""

    leaves: Mapping[str, jax.ShapeDtypeStruct]
    transposed: bool = False
    # How many groups the rows of fused weights are interleaved in, such as the heads in q0 k0 v0 q1 ...
    groups: int = 1
    buffer: bool = False
    stacked: bool = False  # True if the first axis is over the experts, so that the rows are the second

    @property
    def untransposed_shape(self) -> tuple[int, ...]:
        shapes, axis = [leaf.shape for leaf in self.leaves.values()], self.stacked
        return *shapes[0][:axis], sum(s[axis] for s in shapes), *shapes[0][axis + 1 :]

    @property
    def shape(self) -> tuple[int, ...]:
        shape = self.untransposed_shape
        return (1, *shape) if self.buffer else shape[:-2] + shape[:-3:-1] if self.transposed else shape

    def split(self, array: np.ndarray) -> dict[str, np.ndarray]:
        array = array[0] if self.buffer else self._oriented(array)
        ends = np.cumsum([leaf.shape[self.stacked] // self.groups for leaf in self.leaves.values()])[:-1]
        parts = np.split(self._grouped(array), ends, axis=self.stacked + 1)
        named_parts = zip(self.leaves.items(), parts, strict=True)
        return {path: x.reshape(leaf.shape) for (path, leaf), x in named_parts}

    def stack(self, parts: Sequence[np.ndarray]) -> np.ndarray:
        """Fuses matrices, such as query, key and value, into one tensor in Hugging Face's row order."""
        shape, axis = parts[0].shape, self.stacked
        fused = np.concatenate([self._grouped(x) for x in parts], axis=axis + 1)
        return fused.reshape(*shape[:axis], -1, *shape[axis + 1 :])

    def join(self, leaves: Mapping[str, Lazy]) -> Lazy:
        def read() -> np.ndarray:
            array = self.stack([leaves[path].read() for path in self.leaves])
            return array[None] if self.buffer else self._oriented(array)

        return Lazy(self.shape, read)

    def _grouped(self, x: np.ndarray) -> np.ndarray:
        return x.reshape(*x.shape[: self.stacked], self.groups, -1, *x.shape[self.stacked + 1 :])

    def _oriented(self, x: np.ndarray) -> np.ndarray:
        return x.swapaxes(-1, -2) if self.transposed and x.ndim > 1 else x


def table(family: Family, use: Use, arch: Architecture) -> dict[str, Tensor]:
    """Maps each Hugging Face tensor name to the parameters of ours that the tensor holds.

    A head that Transformers does not have for this model family is left out.
    """
    rows = {family.prefix + name: row for name, row in family.trunk.items()} | dict(family.heads.get(use, {}))
    return expanded(rows, shapes_of(arch), arch)


def expanded(rows: Rows, shapes: Params, arch: Architecture) -> dict[str, Tensor]:
    """Expands a table of modules to one entry for each of their tensors that a model of `shapes` has."""
    leaves, tensors = flatten_dict(shapes, sep="/"), {}
    layers = max(arch.layers, arch.encoder.layers if arch.encoder else 0)
    for module, row in rows.items():
        row = row if isinstance(row, Stored) else Stored((row,))
        kinds = [""] if row.buffer or row.bare else [".weight", ".bias"]
        for kind, i in itertools.product(kinds, range(layers if "{i}" in module else 1)):
            paths = [ours.format(i=i) + kind.replace(".", "/") for ours in row.ours]
            if paths[0] in leaves and row.only_if(arch):
                groups = leaves[paths[0]].shape[1] if row.stacked else arch.heads
                tensors[module.format(i=i) + kind] = Tensor(
                    {path: leaves[path] for path in paths},
                    transposed=row.transposed,
                    groups=groups if row.interleaved else 1,
                    buffer=row.buffer,
                    stacked=row.stacked,
                )
    named = {path for tensor in tensors.values() for path in tensor.leaves}
    unnamed = [path for path in leaves if path not in named and not path.startswith("head/")]
    assert not unnamed, f"The family's table has no row for {unnamed}."
    return tensors


def full_name(name: str, family: Family) -> str:
    """Converts a tensor's name in a checkpoint to its standard, fully prefixed Hugging Face name."""
    name = re.sub(r"^(model\.)?(language|text)_model\.", "", name)  # within a multimodal model
    for pattern, replacement in family.renames.items():
        name = re.sub(pattern, replacement, name)
    in_trunk = name.split(".")[0] in {row.split(".")[0] for row in family.trunk}
    return family.prefix + name if in_trunk else name


def scalar_model_tensors(stored: Mapping[str, Lazy], config: Config) -> dict[str, Lazy]:
    """Renames the tensors of a reward model of Huang et al. 2024 to those of a sequence classifier.

    In that format ("The N+ Implementation Details"), the transformer's tensors are under `lm_backbone`, and
    the reward is `scalar_head(hidden) - config.bias`.
    """
    tensors = {name.removeprefix("lm_backbone."): x for name, x in stored.items()}
    tensors = {re.sub(r"^scalar_head\.", "score.", name): x for name, x in tensors.items()}
    if "score.bias" in tensors:
        tensors["score.bias"] = Lazy.of(tensors["score.bias"].read() - np.float32(config.get("bias", 0.0)))
    return tensors


def stack_experts(stored: Mapping[str, Lazy]) -> dict[str, Lazy]:
    """Fuses per-expert tensors, such as `experts.0.up_proj.weight`, into those of `FUSED_EXPERTS`."""
    tensors = {name: x for name, x in stored.items() if not _ONE_EXPERT.fullmatch(name)}
    counts = collections.Counter(stacked_name(name) for name in stored if name not in tensors)
    for name, count in counts.items():
        if name in tensors:
            raise UserError(f"the checkpoint holds {name} both fused and as a tensor for each expert.")
        per_expert = len(FUSED_EXPERTS[name.rsplit(".", 1)[1]])
        experts = -(-count // per_expert)
        parts = [stored[part] for part in _part_names(name, experts) if part in stored]
        if len(parts) != experts * per_expert or len({x.shape for x in parts}) > 1:
            raise UserError(f"an expert's part of {name} is missing, or has another shape than the rest.")
        shape = experts, per_expert * parts[0].shape[0], *parts[0].shape[1:]
        tensors[name] = Lazy(shape, functools.partial(_stacked, parts, shape))
    return tensors


def stacked_name(name: str) -> str:
    """Returns the name that a checkpoint's tensor has after `stack_experts`."""
    if not (match := _ONE_EXPERT.fullmatch(name)):
        return name
    return next(f"{match[1]}.{fused}" for fused, parts in FUSED_EXPERTS.items() if match[2] in parts)


def _part_names(name: str, experts: int) -> list[str]:
    """Returns the names of the per-expert tensors that make up the fused tensor `name`, in its order."""
    module, fused = name.rsplit(".", 1)
    return [f"{module}.{i}.{part}.weight" for i in range(experts) for part in FUSED_EXPERTS[fused]]


def _stacked(parts: Sequence[Lazy], shape: tuple[int, ...]) -> np.ndarray:
    return np.stack([x.read() for x in parts]).reshape(shape)


def unstack_experts(tensors: Mapping[str, Lazy]) -> dict[str, Lazy]:
    """Splits each fused mixture-of-experts tensor into one tensor per matrix, undoing `stack_experts`.

    A layer's two fused tensors are cached, so that they are not read again for each expert.
    """
    read_stack = functools.lru_cache(2)(lambda name: tensors[name].read())

    def read_part(name: str, index: int, shape: tuple[int, ...]) -> np.ndarray:
        return read_stack(name).reshape(-1, *shape)[index]

    unstacked = {name: x for name, x in tensors.items() if ".experts." not in name}
    for name in [name for name in tensors if name not in unstacked]:
        experts, rows, columns = tensors[name].shape
        parts = _part_names(name, experts)
        shape = experts * rows // len(parts), columns
        for i, part in enumerate(parts):
            unstacked[part] = Lazy(shape, functools.partial(read_part, name, i, shape))
    return unstacked


def token_names(family: Family) -> tuple[str, list[str]]:
    """Returns two Hugging Face tensor names: the token embeddings', and (in a list) the output matrix's.

    The list is empty if the model family has no separate output matrix.
    """
    module = next(name for name, row in family.trunk.items() if row == "embed/tokens")
    output = [f"{name}.weight" for name, row in family.heads.get("lm", {}).items() if row == "lm_head"]
    return f"{family.prefix}{module}.weight", output


def resolve_ties(
    stored: Mapping[str, Lazy], family: Family, arch: Architecture, config: Config
) -> dict[str, Lazy]:
    """Keeps one copy of the token embeddings, which a checkpoint may store under several tied names.

    If config.json ties the output matrix to the embeddings but our model (`arch`) does not, the embeddings
    also serve as the output matrix's initial value.
    """
    stored = dict(stored)
    tokens, output = token_names(family)
    group = [tokens, *family.token_copies, *(output if arch.lm_head == "tied" else [])]
    present = {name: stored.pop(name) for name in group if name in stored}
    if not present:
        return stored
    tied = False
    if arch.lm_head == "untied":
        tied = config.get("tie_word_embeddings", family.architecture(config, "lm").lm_head == "tied")
    (first, table), *copies = present.items()
    for name, copy in copies:
        if not np.array_equal(copy.read(), table.read(), equal_nan=True):
            untie = "Set tie_word_embeddings to false there (for T5, with scale_decoder_outputs true)."
            remedy = untie if name in output else "This family is supported only with one token table."
            raise UserError(f"{name} differs from {first}, though config.json ties them. {remedy}")
    return {tokens: table} | (dict.fromkeys(output, table) if tied else {}) | stored


def read(
    stored: Mapping[str, Lazy],
    tensors: Mapping[str, Tensor],
    family: Family,
    use: Use,
    given: Collection[str],
) -> dict[str, Lazy]:
    """Checks a checkpoint's tensors, and returns them as lazy arrays keyed by our parameter paths.

    The paths in `given` are loaded from elsewhere, so the checkpoint need not have them. If the arrays are
    read in order, only one checkpoint tensor is in memory at a time.
    """
    spare = {name for other, rows in family.heads.items() if use == "trunk" or other == "lm" for name in rows}
    needed = {name: tensor for name, tensor in tensors.items() if not tensor.leaves.keys() <= set(given)}
    buffers = {name: Lazy.of(np.zeros(x.shape, np.float32)) for name, x in needed.items() if x.buffer}
    stored = buffers | dict(stored)
    if missing := [name for name in needed if name not in stored]:
        paths = [path for name in missing for path in needed[name].leaves]
        is_head = all(path.startswith(("head", "lm_head")) for path in paths)
        remedy = f"A head is never made up: name a checkpoint that was trained as {use!r}."
        remedy = remedy if is_head else "It does not match its config.json."
        raise UserError(f"the checkpoint lacks {some(missing)}. {remedy}")
    unread = [name for name in stored if name not in tensors and name.rsplit(".", 1)[0] not in spare]
    if extra := [name for name in unread if not re.search(family.unused, name)]:
        raise UserError(f"the checkpoint holds {some(extra)}, which this model has no place for as {use!r}.")
    for name, tensor in needed.items():
        if stored[name].shape != tensor.shape:
            raise UserError(f"{name} has shape {stored[name].shape}, but config.json implies {tensor.shape}.")

    # The parts of a fused tensor (such as Q, K and V) are read consecutively, so cache only the last tensor.
    @functools.lru_cache(1)
    def parts(name: str) -> dict[str, np.ndarray]:
        return needed[name].split(stored[name].read())

    return {
        path: Lazy(leaf.shape, lambda name=name, path=path: parts(name)[path])  # type: ignore[misc]
        for name, tensor in needed.items()
        for path, leaf in tensor.leaves.items()
    }


def some(names: Sequence[str]) -> str:
    return ", ".join(names[:4]) + (f" and {len(names) - 4} more" if len(names) > 4 else "")


def fingerprint(params: Params, more: object = None) -> str:
    """Hashes `params` together with `more`, which is any JSON value.

    The weights' bits are summed as integers, which is exact, so sharding does not change the hash.
    """
    leaves = jax.tree.leaves(params, is_leaf=lambda x: isinstance(x, Lazy))
    # Hash one array at a time, so that a deep model compiles only a small program for each distinct shape.
    on_device = jax.jit(_checksum)
    sums = jax.device_get([_host_checksum(x.read()) if isinstance(x, Lazy) else on_device(x) for x in leaves])
    text = json.dumps(more, sort_keys=True)
    return hashlib.sha256(np.array(sums, np.uint32).tobytes() + text.encode()).hexdigest()[:16]


def _host_checksum(x: np.ndarray) -> np.uint32:
    """Computes `_checksum` for 64 rows at a time, whose temporary arrays fit in a CPU's cache."""
    starts = range(0, len(x), 64)
    return np.sum([_checksum(x[i : i + 64], first_row=i) for i in starts], dtype=np.uint32)


def _checksum(x: Any, first_row: int = 0) -> Any:
    bits = x.astype(np.float32).view(np.uint32)
    bits ^= bits >> 16
    # Multiply each element by an odd number that depends on its position, so that reordering changes the sum.
    for axis, size in enumerate(x.shape):
        positions = np.arange(size, dtype=np.uint32) + np.uint32(0 if axis else first_row)
        factors = positions * np.uint32(2 * 40503 ** (axis + 1) % 2**32) + 1
        bits *= np.expand_dims(factors, [a for a in range(x.ndim) if a != axis])
    return bits.sum(dtype=np.uint32)
