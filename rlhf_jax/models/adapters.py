"""Creates the weights of LoRA and bottleneck adapters, which change no output until they are trained."""

import functools
import zlib
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from flax.traverse_util import flatten_dict, unflatten_dict

from rlhf_jax.errors import UserError
from rlhf_jax.models.architecture import Architecture, Params
from rlhf_jax.models.layers import Bottleneck

Path = tuple[str, ...]
TARGETS = ("query", "key", "value", "out", "gate", "up", "down")
# The target for all three matrices of every expert. It is not a default, since experts hold most weights.
EXPERTS = "experts"


def lora(
    params: Params,
    arch: Architecture,
    key: jax.Array,
    *,
    rank: int,
    targets: Sequence[str] = TARGETS,
    depth: int | None = None,
) -> Params:
    """Creates LoRA factors `lora_a` [rank, in] and `lora_b` [out, rank] for `targets` (Hu et al. 2021).

    `lora_a` is uniform in +-1 / sqrt(in), as in PEFT, and `lora_b` is zero. With `depth`, only the blocks
    from that index up are adapted. Without it, all blocks are, including an encoder's. Only the shapes of
    `params` are read. Each expert gets factors of its own, which are stacked like its matrices.
    """
    if rank < 1:
        raise UserError(f"The LoRA rank is {rank}. Choose 1 or more.")
    if isinstance(targets, str) or not set(targets) <= {*TARGETS, EXPERTS}:
        raise UserError(f"The LoRA targets are {targets!r}. Give a tuple of some of {(*TARGETS, EXPERTS)}.")
    if EXPERTS in targets and not any(block.experts for block in arch.blocks[depth or 0 :]):
        raise UserError(f"The LoRA targets include {EXPERTS!r}, but no block that trains has experts.")
    by_shape: dict[tuple[int, ...], list[Path]] = {}
    for block, tree in _blocks(params, arch, depth).items():
        for (*module, name), leaf in flatten_dict(tree).items():
            is_matrix = name == "weight" and module[-1] in TARGETS
            if is_matrix and (EXPERTS if module[0] == EXPERTS else module[-1]) in targets:
                by_shape.setdefault(leaf.shape, []).append((*block, *module))
    factors = {}
    # Initialise all matrices of one shape together. A random call per matrix would take minutes to compile.
    for (*experts, outputs, inputs), paths in by_shape.items():
        draw = functools.partial(jax.random.uniform, shape=(*experts, rank, inputs), minval=-1, maxval=1)
        keys = jax.vmap(jax.random.fold_in, (None, 0))(key, np.stack([_hash(path) for path in paths]))
        for path, a in zip(paths, jax.vmap(draw)(keys) * inputs**-0.5, strict=True):
            factors[path] = {"lora_a": a, "lora_b": jnp.zeros((*experts, outputs, rank))}
    if not factors:
        raise UserError(f"This model has no matrix among the LoRA targets {targets!r}. Add others to them.")
    return unflatten_dict(factors)


def bottleneck(
    params: Params, arch: Architecture, key: jax.Array, *, width: int, depth: int | None = None
) -> Params:
    """Creates a bottleneck adapter after each block from index `depth` up, with a zero output matrix.

    If a block already has an adapter, as in an earlier run's export, that adapter's weights are kept.
    """
    if width < 1:
        raise UserError(f"The adapter width is {width}. Choose 1 or more.")
    adapters, x = {}, jnp.zeros((1, arch.width))
    for path, block in _blocks(params, arch, depth).items():
        block_key = jax.random.fold_in(key, _hash(path))
        adapter = block.get("adapter") or Bottleneck(arch, width).init(block_key, x)["params"]
        if (existing := adapter["narrow"]["weight"].shape[0]) != width:
            raise UserError(
                f"The model has adapters of width {existing} already. Choose {existing}, not {width}."
            )
        adapters[(*path, "adapter")] = jax.tree.map(lambda leaf: jnp.array(leaf, jnp.float32), adapter)
    return unflatten_dict(adapters)


def merge(params: Params, scale: float) -> Params:
    """Folds a tree's LoRA factors into their matrices: W becomes W + scale B A, in float32."""
    if "lora_a" not in params:
        return {name: merge(part, scale) if isinstance(part, dict) else part for name, part in params.items()}
    rest = dict(params)
    a, b = (rest.pop(name).astype(jnp.float32) for name in ("lora_a", "lora_b"))
    return rest | {"weight": rest["weight"] + scale * jnp.matmul(b, a, precision="highest")}


def _blocks(params: Params, arch: Architecture, depth: int | None) -> dict[Path, Params]:
    if not 0 <= (depth or 0) < arch.layers:
        raise UserError(
            f"Adapters above {depth} frozen blocks would adapt none of {arch.layers}. Train more blocks."
        )
    names = [f"block_{i}" for i in range(depth or 0, arch.layers)]
    blocks: dict[Path, Params] = {(name,): params[name] for name in names}
    if arch.encoder and depth is None:
        encoder = _blocks(params["encoder"], arch.encoder, None)
        blocks |= {("encoder", *path): block for path, block in encoder.items()}
    return blocks


def _hash(path: Path) -> np.uint32:
    return np.uint32(zlib.crc32("/".join(path).encode()))
