"""Decides which of a checkpoint's matrices are held quantised, and loads them in that form.

A merged export of a quantised model needs care. Its matrices are representable values plus a small LoRA
update, which quantising again would round away. So the export also keeps each update's factors, and the
update is taken out before the matrix is quantised.
"""

import functools
from collections.abc import Callable, Sequence

import jax
import numpy as np
from flax.traverse_util import flatten_dict

from rlhf_jax.hf import weights
from rlhf_jax.hf.checkpoint import Checkpoint
from rlhf_jax.hf.storage import Lazy, to_host
from rlhf_jax.models.architecture import Params
from rlhf_jax.models.quantization import Quantized, can_quantize, quantize
from rlhf_jax.parallel import sharding

Factors = tuple[Lazy, Lazy]  # A [..., rank, in] and B [..., out, rank] of the update B A to a matrix


def merged_updates(params: Params, lora_scale: float) -> dict[str, Lazy]:
    """Returns the side file's record of the quantised matrices in `params`, and of their LoRA updates."""
    flat = flatten_dict(params, sep="/")
    record: dict[str, Lazy] = {}
    for path, matrix in flat.items():
        if isinstance(matrix, Quantized):
            *experts, outputs, inputs = matrix.shape
            updates = [(np.zeros((*experts, 0, inputs)), np.zeros((*experts, outputs, 0)))]
            if matrix.lora:
                updates.append((to_host(matrix.lora[0]), to_host(matrix.lora[1])))
            module = path.removesuffix("weight")
            if module + "lora_a" in flat:
                down, up = to_host(flat[module + "lora_a"]), to_host(flat[module + "lora_b"])
                updates.append((down, lora_scale * up))
            a, b = _joined([(Lazy.of(a), Lazy.of(b)) for a, b in updates])
            record |= {f"quantized/{matrix.format}/{path}/a": a, f"quantized/{matrix.format}/{path}/b": b}
    return record


def _joined(updates: Sequence[Factors]) -> Factors:
    """Returns the factors of the sum of `updates`."""

    def concatenated(factors: Sequence[Lazy], axis: int) -> Lazy:
        shape = list(factors[0].shape)
        shape[axis] = sum(x.shape[axis] for x in factors)
        return Lazy(tuple(shape), lambda: np.concatenate([x.read() for x in factors], axis, dtype=np.float32))

    a, b = zip(*updates, strict=True)
    return concatenated(a, -2), concatenated(b, -1)


class QuantizedMatrices:
    """The matrices of a checkpoint, with any PEFT adapter, that may be quantised."""

    def __init__(self, source: Checkpoint) -> None:
        self.source, adapter, family = source, source.adapter, source.family
        self._lora_modules = adapter.lora_modules(family) if adapter else {}
        # What the adapter saved in full was never quantised. LoRA factors of single experts get merged.
        whole = adapter.whole_tensors(family) if adapter else {}
        changed = set(map(weights.stacked_name, self._lora_modules.keys() - source.table.keys() | set(whole)))
        skipped = source.stored_quantization.get("llm_int8_skip_modules") or ()
        prefixes = tuple(weights.full_name(module, family) + "." for module in skipped)
        suffixes = tuple(f".{module}.weight" for module in skipped)
        self.tensors = {
            name: tensor
            for name, tensor in source.table.items()
            if all(can_quantize(path, leaf.shape) for path, leaf in tensor.leaves.items())
            and (tensor.stacked or source.quantization != "mxfp4")
            and (not source.merged_format or all(map(self._merged_update, tensor.leaves)))
            and not (name.startswith(prefixes) or name.endswith(suffixes) or name in changed)
        }

    def shapes(self, format: str) -> dict[str, Quantized]:
        """Returns each matrix in `format`, as shapes, by its path in the parameter tree."""
        shapes = {}
        for name, tensor in self.tensors.items():
            for path, leaf in tensor.leaves.items():
                factors = self._factors(name, path)
                lora = factors and tuple(jax.ShapeDtypeStruct(x.shape, np.float32) for x in factors)
                shapes[path] = quantize.eval_shape(leaf, format).replace(lora=lora)
        return shapes

    def quantizers(self) -> dict[str, Callable[[str], Quantized]]:
        """Returns a function for each matrix, by its path, which loads it in a given format."""
        source, names = self.source, set(self.tensors)
        leaves = source.stored_leaves(unmerged=names)
        if source.stored_quantization:  # what such a checkpoint holds unquantised must stay exact
            stored = source.all_tensors()[1]
            names &= {weights.stacked_name(weights.full_name(name, source.family)) for name in stored}
        return {
            path: functools.partial(self._load, name, path, leaves[path])
            for name in sorted(names)
            for path in self.tensors[name].leaves
        }

    def _load(self, name: str, path: str, unadapted: Lazy, format: str) -> Quantized:
        """Quantises the matrix at `path`, which is part of the tensor `name`, on the devices."""
        values = unadapted.read()
        if merged := self._merged_update(path):
            values = values - merged[1].read() @ merged[0].read()
        [matrix] = sharding.place({path: np.ascontiguousarray(values)}).values()
        factors = self._factors(name, path)
        lora = factors and sharding.place(tuple(x.read() for x in factors))
        quantized = sharding.constrain_params({path: quantize(matrix, format).replace(lora=lora)})[path]
        return jax.block_until_ready(quantized)  # or the float32 matrices could pile up on the device

    def _factors(self, name: str, path: str) -> Factors | None:
        """Returns all that is added to the quantised matrix at `path`, or None if nothing is."""
        merged = self._merged_update(path)
        updates = [merged] if merged and merged[0].shape[-2] else []
        if self.source.adapter and name in self._lora_modules:
            tensor = self.tensors[name]
            a, b, scale = self.source.adapter.factors(self._lora_modules[name], tensor.untransposed_shape)
            # A fused tensor, such as Q, K and V in one, divides the rows of B as it does its own.
            parts = {at: x.update(shape=(*x.shape[:-1], b.shape[-1])) for at, x in tensor.leaves.items()}
            rows = weights.Tensor(parts, groups=tensor.groups, stacked=tensor.stacked)
            own_b = Lazy(parts[path].shape, lambda: np.float32(scale) * rows.split(b.read())[path])
            updates.append((a, own_b))
        return _joined(updates) if updates else None

    def _merged_update(self, path: str) -> Factors | None:
        key, side = f"quantized/{self.source.merged_format}/{path}", self.source.side_tensors
        return (side[f"{key}/a"], side[f"{key}/b"]) if f"{key}/a" in side else None
