"""The text model of Qwen3.5's dense sizes, in which most layers are recurrent."""

import dataclasses

from rlhf_jax.hf.families import rope
from rlhf_jax.hf.families.llama import LLAMA, llama
from rlhf_jax.hf.family import Config, Stored, Use, layer_types
from rlhf_jax.models.architecture import Architecture, Recurrence

_SIZES = ("num_key_heads", "num_value_heads", "key_head_dim", "value_head_dim", "conv_kernel_dim")


def architecture(config: Config, use: Use) -> Architecture:
    # A text token has the same position on all three axes of the multimodal rotary embedding.
    unscaled = {**config, "rope_parameters": None, "rope_scaling": None, "partial_rotary_factor": None}
    base, every = llama({"head_dim": 256, **unscaled}, use), config.get("full_attention_interval", 4)
    rotary = rope.rotary(rope.parameters(config, partial_rotary_factor=0.25), base.head_dim)
    base = dataclasses.replace(
        base,
        norm_offset=1.0,
        qk_norm=True,
        gated_attention=True,
        positions=rotary,
        max_positions=rope.max_positions(config),
    )
    recurrence = Recurrence(*(config[f"linear_{name}"] for name in _SIZES))
    linear = layer_types(config, ((i + 1) % every > 0 for i in range(base.layers)), "linear_attention")
    return base.varying(recurrence=[recurrence if x else None for x in linear])


_THEIRS, _OURS = "layers.{i}.linear_attn.", "block_{i}/recurrence/"
QWEN3_5 = dataclasses.replace(
    LLAMA,
    architecture=architecture,
    title="Qwen3_5Text",
    trunk={
        **LLAMA.trunk,
        "layers.{i}.self_attn.q_proj": Stored(
            ("block_{i}/attention/query", "block_{i}/attention/gate"), interleaved=True
        ),
        _THEIRS + "in_proj_qkv": Stored(tuple(_OURS + name for name in ("query", "key", "value"))),
        _THEIRS + "in_proj_z": _OURS + "gate",
        _THEIRS + "in_proj_a": _OURS + "step",
        _THEIRS + "in_proj_b": _OURS + "write",
        _THEIRS + "conv1d": _OURS + "convolution",
        _THEIRS + "A_log": Stored((_OURS + "log_rate",), bare=True),
        _THEIRS + "dt_bias": Stored((_OURS + "step_bias",), bare=True),
        _THEIRS + "norm": _OURS + "norm",
        _THEIRS + "out_proj": _OURS + "out",
    },
    tiny={
        **LLAMA.tiny,
        **{f"linear_{name}": size for name, size in zip(_SIZES, (2, 4, 8, 8, 4), strict=True)},
        "full_attention_interval": 2,
    },
    unused=r"^mtp\.",  # a head for speculative decoding
    spellings=lambda config: {},
    wrapper="qwen3_5",
    unwrapped_lm=True,
)
