"""Reads quantised checkpoints: the 4 and 8 bits of bitsandbytes, and the MXFP4 of gpt-oss's experts.

Each tensor is dequantised as it is read, so that it can be renamed, split and checked like any other.
Quantising it again, on its way to the device, gives back the checkpoint's own codes.
"""

import functools
import json
import math
import re
from collections.abc import Mapping

import numpy as np

from rlhf_jax.errors import UserError
from rlhf_jax.hf import storage
from rlhf_jax.hf.family import Config
from rlhf_jax.hf.storage import Files, Lazy
from rlhf_jax.models.quantization import BLOCK, LEVELS, MX_BLOCK

_STATE_OF_4_BITS = ("absmax", "quant_map", "nested_absmax", "nested_quant_map")


def format_of(settings: Config) -> str:
    """Returns "nf4", "fp4", "int8" or "mxfp4", given a `quantization_config`."""
    if (method := settings.get("quant_method", "bitsandbytes")) == "mxfp4":
        return "mxfp4"
    if method != "bitsandbytes":
        raise UserError(
            f"the checkpoint is quantised with {method}, but only bitsandbytes and MXFP4 are supported. "
            "Name its unquantised original, and set model.quantize."
        )
    if not settings.get("load_in_4bit"):
        return "int8"
    if (format := settings.get("bnb_4bit_quant_type", "fp4")) not in ("nf4", "fp4"):
        raise UserError(f"bnb_4bit_quant_type is {format!r}. Supported: nf4, fp4.")
    return format


def settings_of(format: str) -> Config:
    """Returns the arguments of the `BitsAndBytesConfig` that quantises a model as `format` does here."""
    if format == "int8":
        return {"load_in_8bit": True}
    return {"load_in_4bit": True, "bnb_4bit_quant_type": format}


def open_weights(files: Files, *, transposed: bool) -> tuple[dict[str, Lazy], set[str]]:
    """Returns a checkpoint's tensors, and the names of those that quantising again leaves unchanged.

    bitsandbytes stores every matrix as [out, in]. Set `transposed` if the family's layout is [in, out].
    """
    tensors, raw = storage.open_weights(files), storage.open_weights(files, raw=True)
    quantized = set()
    for name in raw:
        if match := re.fullmatch(r"(.+)\.quant_state\.bitsandbytes__\w+", name):
            weight, state = match[1], json.loads(raw[name].read().tobytes())
            matrix = Lazy(tuple(state["shape"]), functools.partial(_from_4_bits, raw, weight, state))
            parts = [f"{weight}.{part}" for part in _STATE_OF_4_BITS]
            quantized |= {weight} if state["blocksize"] == BLOCK else set()
        elif name.endswith(".SCB"):
            module = name.removesuffix(".SCB")
            weight, parts = f"{module}.weight", [f"{module}.weight_format"]
            matrix = Lazy(raw[weight].shape, functools.partial(_from_8_bits, raw, module))
            quantized.add(weight)
        elif name.endswith("_blocks"):
            weight = name.removesuffix("_blocks")
            parts, matrix = [f"{weight}_scales"], _from_mxfp4(raw, weight)
            quantized.add(weight)
        else:
            continue
        for part in (name, *parts):
            tensors.pop(part, None)
        tensors[weight] = matrix.transposed() if transposed else matrix
    return tensors, quantized


def _from_4_bits(raw: Mapping[str, Lazy], name: str, state: Config) -> np.ndarray:
    absmax = _read(raw, f"{name}.absmax")
    if "nested_blocksize" in state:  # double quantisation: the scales are themselves 8-bit codes
        levels, scales = (_read(raw, f"{name}.nested_{part}") for part in ("quant_map", "absmax"))
        absmax = _scaled(levels[absmax], scales, state["nested_blocksize"])
        absmax += np.float32(state["nested_offset"])
    levels, byte = _read(raw, f"{name}.quant_map"), np.arange(256)
    pairs = np.stack([levels[byte >> 4], levels[byte & 15]], -1)
    values = pairs.take(_read(raw, name).view(np.uint8), axis=0).ravel()[: math.prod(state["shape"])]
    return _scaled(values, absmax, state["blocksize"]).reshape(state["shape"])


def _from_8_bits(raw: Mapping[str, Lazy], module: str) -> np.ndarray:
    if (layout := raw.get(f"{module}.weight_format")) and layout.read().any():
        raise UserError(f"{module} has a GPU's own layout. Save the model again with a newer bitsandbytes.")
    return _read(raw, f"{module}.weight") * (_read(raw, f"{module}.SCB")[:, None] / np.float32(127))


def _from_mxfp4(raw: Mapping[str, Lazy], name: str) -> Lazy:
    """A byte holds two codes, the first in its low bits. A block's scale is 2 ** (its byte - 127)."""
    blocks, scales = raw[f"{name}_blocks"], raw.get(f"{name}_scales")
    if not scales or len(scales.shape) != 3 or blocks.shape != (*scales.shape, MX_BLOCK // 2):
        raise UserError(f"{name}_scales is missing, or does not fit {name}_blocks. Fetch it again.")
    shape = *scales.shape[:2], scales.shape[2] * MX_BLOCK

    def read() -> np.ndarray:
        levels, byte = LEVELS["mxfp4"], np.arange(256)
        values = np.stack([levels[byte & 15], levels[byte >> 4]], -1)[blocks.read()]
        values *= np.ldexp(np.float32(1), scales.read().astype(np.int32) - 127)[..., None, None]
        return values.reshape(shape)

    return Lazy(shape, read).transposed()


def _scaled(values: np.ndarray, scales: np.ndarray, block: int) -> np.ndarray:
    return values.astype(np.float32, copy=False) * scales.astype(np.float32).repeat(block)[: len(values)]


def _read(raw: Mapping[str, Lazy], name: str) -> np.ndarray:
    if name not in raw:
        raise UserError(f"the checkpoint lacks {name}, which is part of a quantised matrix. Fetch it again.")
    return raw[name].read()
