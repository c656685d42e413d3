"""The network that reward-model training tunes: a language model's trunk with a scalar head."""

import dataclasses
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp

from rlhf_jax.errors import UserError
from rlhf_jax.models.architecture import Head, Params
from rlhf_jax.models.export import export
from rlhf_jax.models.overlays import overlay
from rlhf_jax.models.pretrained import Pretrained
from rlhf_jax.networks import Networks, Tuning, announce
from rlhf_jax.rewards.neural import REWARD_FILE
from rlhf_jax.roles import params_of


class RewardNetworks(Networks):
    """Its one role is `reward`."""

    @classmethod
    def plan_reward(
        cls, source: Pretrained, tuning: Tuning, *, dtype: Any, remat: bool, zero_head: bool
    ) -> "Networks":
        """A reward model goes on from its own head; any other checkpoint gets a new one."""
        source = dataclasses.replace(source, use="classifier" if source.has_class_head else "trunk")
        if not source.arch.causal:
            raise UserError(
                f"model.name: {source.name} is an encoder. A reward model is trained from a causal or a "
                "seq2seq language model, which reads the prompt once a pair and can start a critic."
            )
        if source.arch.head and source.arch.head.outputs != 1:
            raise UserError(
                f"model.name: {source.name} has {source.arch.head.outputs} labels, not one reward."
            )
        role = tuning.role(source, "base", dtype, remat).with_head(Head())
        return cls({"reward": role}, {"base": source}, tuning, zero_head).checked()

    def initial(self, bases: Params, key: jax.Array) -> Params:
        trunk_key, head_key = jax.random.split(key)
        head = overlay(self.new_head(head_key), bases["base"].get("head", {}))  # theirs may lack the bias
        own = self.tuning.overlay(self.roles["reward"], bases["base"], trunk_key)
        return jax.tree.map(jnp.copy, {"reward": own | {"head": head}})

    def export(
        self, frozen: Params, trained: Params, folder: Path, say: Callable[[str], None], **options: Any
    ) -> None:
        source, arch = self.sources["base"], self.roles["reward"].model.arch
        config: dict[str, Any] = {}
        files = {REWARD_FILE: {"input": "prompt, completion, EOS"}}
        if source.config.get("pad_token_id") in source.stop_tokens:
            config["pad_token_id"] = None  # or Transformers would score the token before EOS
        params = params_of(self.roles, "reward", frozen, trained)
        if arch.norm == "layer" and not arch.post_norm and not arch.encoder:
            params, arch = _bias_into_norm(params), dataclasses.replace(arch, head=Head(bias=False))
        notices = export(
            source,
            params,
            folder,
            arch=arch,
            lora_scale=self.tuning.lora_scale,
            config=config,
            files=files,
            **options,
        )
        announce(say, folder, notices)
        self.export_lora("reward", trained, folder, say, files=files)


def shifted(trained: Params, offset: float | None) -> Params:
    """The same reward model, with `offset` added to every score."""
    if offset is None:
        return trained
    bias = trained["reward"]["head"]["score"]["bias"] + offset
    return overlay(trained, {"reward": {"head": {"score": {"bias": bias}}}})


def _bias_into_norm(params: Params) -> Params:
    """Transformers' heads have no bias b, but adding b w / |w|^2 to the final norm's has the same effect."""
    weight, bias = (params["head"]["score"][name] for name in ("weight", "bias"))
    shift = bias * weight[0] / jnp.maximum(jnp.sum(weight**2), 1e-30)
    moved = overlay(params, {"final_norm": {"bias": params["final_norm"]["bias"] + shift}})
    return moved | {"head": {"score": {"weight": weight}}}
