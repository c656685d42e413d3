"""Reads and writes the side file, which holds the exported weights that Transformers cannot load.

Its keys are our parameter paths: `head/...` for a bias or a head that the family lacks, `value_head/...` for
a head on a language model, `reader/...` for a QA reader's extra heads, and `.../adapter/...` for bottleneck
adapters.
"""

from collections.abc import Mapping
from dataclasses import replace

from rlhf_jax.hf.files import Files
from rlhf_jax.hf.storage import Lazy, Writer, open_safetensors
from rlhf_jax.models.architecture import Head

NAME = "rlhf_jax.safetensors"


def read(files: Files) -> dict[str, Lazy]:
    path = files.path(NAME)
    return open_safetensors(path) if path else {}


def under(leaves: Mapping[str, Lazy], name: str) -> dict[str, Lazy]:
    return {path: leaf for path, leaf in leaves.items() if name in path.split("/")}


def as_value_head(leaves: Mapping[str, Lazy]) -> dict[str, Lazy]:
    return {f"value_{path}" if path.startswith("head/") else path: leaf for path, leaf in leaves.items()}


def head(leaves: Mapping[str, Lazy], hf_head: Head | None) -> Head | None:
    """Returns the model's head: `hf_head`, which Transformers would build, amended by the side file."""
    if "head/score/weight" in leaves:
        return Head(leaves["head/score/weight"].shape[0], bias="head/score/bias" in leaves)
    return replace(hf_head, bias=True) if hf_head and "head/score/bias" in leaves else hf_head


def write(writer: Writer, leaves: Mapping[str, Lazy]) -> list[str]:
    """Writes the side file unless `leaves` is empty, and returns a notice for each kind of weight in it."""
    if leaves:
        writer.tensors(NAME, leaves)
    guide = "ILQL's heads, so it samples without guidance"
    whole_head = "the head, so it loads only the trunk"
    head_bias = "the head's bias, so its scores differ from ours by that constant"
    kinds = {
        "adapter": "the bottleneck adapters, so it computes the model without them",
        "value_head": guide if under(leaves, "guide") else "the value head",
        "reader": "the reader's own heads",
        "head": whole_head if "head/score/weight" in leaves else head_bias,
    }
    return [f"Transformers ignores {NAME}, which holds {kinds[k]}." for k in kinds if under(leaves, k)]
