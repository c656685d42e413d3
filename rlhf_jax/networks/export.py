"""What a run exports, where to, and how an export in 16 bits changes the weights."""

import dataclasses
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import jax.numpy as jnp
from flax.traverse_util import flatten_dict, unflatten_dict

from rlhf_jax.hf.export import Provenance, merged_leaf
from rlhf_jax.models.architecture import Params
from rlhf_jax.parallel import sharding

if TYPE_CHECKING:
    from rlhf_jax.networks import Networks


class Destination(NamedTuple):
    """Where and how an export is written."""

    folder: Path
    dtype: str
    say: Callable[[str], None]  # shows a line to the user
    # Run details, for the exported model card and generation_config.json.
    provenance: Provenance | None = None
    adapter_only: bool = False  # True to leave out the merged model if there are PEFT files

    def beside(self, suffix: str) -> "Destination":
        return self._replace(folder=self.folder.with_name(f"{self.folder.name}_{suffix}"))


def export_policy(networks: "Networks", frozen: Params, trained: Params, to: Destination) -> None:
    """Exports the policy. Any LoRA adapter goes to `FOLDER_adapter`, a separate critic to `FOLDER_critic`."""
    critic, policy = networks.roles.get("critic"), networks.roles.params("policy", frozen, trained)
    if critic and critic.trunk:
        policy |= trained["critic"]
    if not (to.adapter_only and networks.has_peft_files):
        networks.write(networks.source, policy, to)
    networks.write_lora("policy", trained, to)
    if critic and not critic.trunk:
        arch = dataclasses.replace(critic.model.arch, lm_head=None, logit_bias=False)
        params = networks.roles.params("critic", frozen, trained)
        networks.write(networks.sources[critic.base], params, to.beside("critic"), arch=arch)


def with_moments_folded(params: Params) -> Params:
    """Folds the standardisation of a head's input into its first layer. The outputs stay the same."""
    head = dict(params.get("head", {}))
    if not (moments := head.pop("input", None)):
        return params
    first = "pool" if "pool" in head else "score"
    weight = head[first]["weight"] / moments["std"]
    layer = {"weight": weight, "bias": head[first]["bias"] - (weight * moments["mean"]).sum(-1)}
    return params | {"head": head | {first: layer}}


def rounded(params: Params, dtype: str) -> Params:
    """Rounds each leaf to `dtype` and casts it back. Skips bottleneck adapters, which export in float32.

    Do not call this under `jax.jit`, where XLA may remove the pair of conversions.
    """
    return params | {
        name: rounded(part, dtype) if isinstance(part, dict) else part.astype(dtype).astype(part.dtype)
        for name, part in params.items()
        if name != "adapter"
    }


def rounded_overlay(base: Params, trained: Params, lora_scale: float, dtype: str) -> Params:
    """Rounds the trained weights to `dtype`, after merging each pair of LoRA factors into its matrix."""
    leaves = flatten_dict(trained, sep="/")
    all_leaves = flatten_dict(base, sep="/") | leaves
    for module in [path.removesuffix("lora_a") for path in leaves if path.endswith("lora_a")]:
        del leaves[module + "lora_a"], leaves[module + "lora_b"]
        matrix = merged_leaf(all_leaves, module + "weight", lora_scale).astype(jnp.dtype(dtype))
        leaves |= sharding.place({module + "weight": matrix})
    return rounded(unflatten_dict(leaves, sep="/"), dtype)
