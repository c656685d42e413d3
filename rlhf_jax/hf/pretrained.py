"""`Pretrained` loads a Hugging Face checkpoint's weights onto the devices."""

import functools
import logging
from collections.abc import Callable

import jax
import numpy as np
from flax.traverse_util import flatten_dict, unflatten_dict
from jax.typing import DTypeLike

from rlhf_jax.hf import storage, tiny, weights
from rlhf_jax.hf.quantized import QuantizedMatrices
from rlhf_jax.hf.storage import Lazy, under
from rlhf_jax.hf.vocabulary import TokenizedCheckpoint
from rlhf_jax.models.architecture import Params
from rlhf_jax.models.precision import compute_dtype
from rlhf_jax.models.protocol import Model
from rlhf_jax.models.quantization import Quantized, has_quantized, is_quantized
from rlhf_jax.models.transformer import Transformer, shapes_of
from rlhf_jax.models.vision import TransformerWithTower
from rlhf_jax.parallel import sharding
from rlhf_jax.status import status

# The paths of the parameters that have one row per vocabulary token.
_PER_TOKEN = ("embed/tokens/weight", "embed/layer_tokens/weight", "lm_head/weight", "lm_head/bias")

log = logging.getLogger("rlhf_jax")


class Pretrained(TokenizedCheckpoint):
    """A checkpoint with its tokenizer and its weights, as the rest of the library uses it."""

    def shapes(self) -> Params:
        """Returns the same tree as `load`, as `jax.ShapeDtypeStruct`s. No weight files are needed."""
        adapters = under(self.side_tensors, "adapter")
        extra = {path: jax.ShapeDtypeStruct(leaf.shape, np.float32) for path, leaf in adapters.items()}
        tower = {"vision": self.held_tower.shapes()} if self.held_tower else {}
        return unflatten_dict(flatten_dict(shapes_of(self.arch) | tower, sep="/") | extra, sep="/")

    def frozen_shapes(self, model: Model, quantize: str | None = None) -> Params:
        """Returns the shapes and types in which to `load` the weights if `model` does not train them.

        The blocks' matrices keep the checkpoint's own `quantization`, or else get the format `quantize`.
        """
        shapes = jax.eval_shape(model.cast, self.shapes())
        with self._named_errors():
            format = self.quantization or (quantize and (self.merged_format or quantize))
            matrices = QuantizedMatrices(self).shapes(format) if format else {}
        return unflatten_dict(flatten_dict(shapes, sep="/") | matrices, sep="/")

    def model_with_tower(self, model: Transformer) -> Transformer:
        """Returns `model`, extended to run the vision tower if that is among the weights."""
        return TransformerWithTower.of(model, self.held_tower) if self.held_tower else model

    def compute_dtype(self, wanted: DTypeLike) -> np.dtype:
        """Returns the type to compute in for a `model.dtype`, avoiding float16 if it would overflow."""
        dtype = compute_dtype(wanted, overflows_float16=self.family.overflows_float16)
        if wanted != "auto" and dtype != compute_dtype(wanted):
            message = f"{self.name} would overflow in float16, so it computes in {dtype}."
            log.warning(message, extra={"kind": message})
        return dtype

    def load(self, like: Params | None = None) -> Params:
        """Loads the weights, sharded over the current mesh, in the types of `like` or else in float32.

        Only the weights that `like` has are loaded. They are read, converted and placed one at a time, so no
        device holds an unconverted model.
        """
        types = flatten_dict(like or self.shapes(), sep="/")
        leaves: dict[str, jax.Array | Quantized] = {}
        with self._named_errors(), status(f"Loading the weights of {self.name}"):
            quantizers = QuantizedMatrices(self).quantizers() if has_quantized(types) else {}
            for path, leaf in self._leaves().items():
                if is_quantized(wanted := types.get(path)) and path in quantizers:
                    leaves[path] = quantizers[path](wanted.format)
                elif wanted is not None:
                    dtype = np.float32 if is_quantized(wanted) else wanted.dtype
                    leaves |= sharding.place({path: np.ascontiguousarray(leaf.read(), dtype)})
        return unflatten_dict(leaves, sep="/")

    def unrounded(self, params: Params) -> Params:
        """Undoes the cast to 16 bits: each such weight in `params` is lazily reread from the checkpoint."""
        return self._reread(params, lambda x: not is_quantized(x) and x.dtype != np.float32)

    def fingerprint(self, params: Params, more: object = None) -> str:
        """Hashes loaded weights. For a quantised matrix, it hashes the one in the checkpoint.

        A tiny random model is hashed by its name instead, as its weights vary slightly between JAX versions.
        """
        if tiny.is_tiny(self.name):
            return weights.fingerprint({}, [self.name, more])
        if self.quantization and not self.stored_quantization:  # its loaded values vary with the device
            return weights.fingerprint(self._with_new_tokens(self.stored_leaves()), [self.quantization, more])
        return weights.fingerprint(self._reread(params, is_quantized), more)

    def _reread(self, params: Params, selects: Callable[[jax.Array], bool]) -> Params:
        """Replaces the selected leaves of `params` by lazy arrays that read the checkpoint."""
        flat = flatten_dict(params, sep="/")
        if not (paths := [path for path, x in flat.items() if selects(x)]):
            return params
        with self._named_errors():
            stored = self._leaves()
        return unflatten_dict(flat | {path: stored[path] for path in paths}, sep="/")

    def _leaves(self) -> dict[str, Lazy]:
        """Returns the model's weights as lazy float32 arrays, by their paths in the parameter tree."""
        format, leaves = self.quantization, self._with_new_tokens(self.stored_leaves())
        if format and not self.stored_quantization:
            # The adapter was trained on a base that was quantised as it loaded, so its files are more exact.
            for path, quantizer in QuantizedMatrices(self).quantizers().items():
                leaves[path] = Lazy(leaves[path].shape, functools.partial(_requantized, quantizer, format))
        return leaves | (self.tower_leaves() if self.held_tower else {})

    def _with_new_tokens(self, leaves: dict[str, Lazy]) -> dict[str, Lazy]:
        """Sets the rows of new tokens to the mean of the old tokens' rows, growing the tables if necessary.

        The mean is taken on the host, so that it is the same on any mesh.
        """
        new = self.new_ids

        def grown(leaf: Lazy) -> Lazy:
            shape = self.arch.vocab_size, *leaf.shape[1:]

            def read() -> np.ndarray:
                old, table = leaf.read(), np.zeros(shape, np.float32)
                table[: len(old)] = old
                table[min(new.start, len(old)) : new.stop] = old[: new.start].mean(axis=0, dtype=np.float64)
                return table

            return Lazy(shape, read)

        return {path: grown(leaf) if new and path in _PER_TOKEN else leaf for path, leaf in leaves.items()}

    # The heads in an export's side file

    @property
    def has_value_head(self) -> bool:
        """Whether this language model's checkpoint includes a plain scalar value head, such as PPO's."""
        return bool(under(self.side_tensors, "value_head")) and not self.has_algorithm_heads

    @property
    def has_algorithm_heads(self) -> bool:
        """Whether the exported value head has algorithm-specific parts, such as ILQL's Q heads."""
        return storage.has_algorithm_heads(self.side_tensors)

    def value_head(self) -> Params | None:
        """Loads the exported value head, with any extra parts such as ILQL's Q heads, or returns None."""
        head = {name: part for name, part in self.side("value_head").items() if name != "guide"}
        return sharding.place(head) or None

    def side(self, name: str) -> Params:
        """Returns the weights saved under `name` in `SIDE_FILE`, as NumPy arrays, or {} if there are none."""
        leaves = {path: x.read() for path, x in self.side_tensors.items() if path.startswith(f"{name}/")}
        return unflatten_dict(leaves, sep="/").get(name, {})


def _requantized(quantizer: Callable[[str], Quantized], format: str) -> np.ndarray:
    return storage.to_host(quantizer(format))
