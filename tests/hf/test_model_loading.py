"""Checkpoint layouts that must load, and those that must be refused by name."""

import json
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from model_cases import (
    CASES,
    assert_close,
    assert_same_tree,
    case_checkpoint,
    case_tensors,
    our_outputs,
    recording,
    scalar_model_files,
    write_checkpoint,
)
from safetensors.numpy import save_file

from rlhf_jax.errors import UserError
from rlhf_jax.hf.families import FAMILIES
from rlhf_jax.hf.pretrained import Pretrained
from rlhf_jax.models.transformer import Transformer


@pytest.fixture
def load(tmp_path):
    """Loads a case with some tensors replaced (None removes one) and some config entries changed."""

    def load(name, tensors=None, use=None, **config):
        tensors = {key: x for key, x in (case_tensors(name) | (tensors or {})).items() if x is not None}
        folder = write_checkpoint(tmp_path / "case", CASES[name].config | config, tensors)
        return jax.device_get(Pretrained(folder, use or CASES[name].use).load())

    return load


@pytest.mark.parametrize("dtype", [np.float32, np.float16, jnp.bfloat16])
def test_shards_of_any_float_type(dtype, load, tmp_path):
    tensors = {name: x.astype(dtype) for name, x in case_tensors("llama").items()}
    homes = {name: f"part-{i % 2}.safetensors" for i, name in enumerate(tensors)}
    for file in set(homes.values()):
        save_file({name: x for name, x in tensors.items() if homes[name] == file}, tmp_path / file)
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": homes}))
    (tmp_path / "config.json").write_text(json.dumps(CASES["llama"].config))
    params = Pretrained(str(tmp_path)).load()
    assert {leaf.dtype.name for leaf in jax.tree.leaves(params)} == {"float32"}
    assert_same_tree(params, jax.tree.map(lambda x: x.astype(dtype).astype(np.float32), load("llama")))

    (tmp_path / "part-1.safetensors").unlink()
    with pytest.raises(UserError, match=r"no part-1\.safetensors"):
        Pretrained(str(tmp_path)).load()


def test_a_bare_trunk_with_buffers(load, tmp_path):
    tensors = {name.removeprefix("transformer."): x for name, x in case_tensors("gpt2").items()}
    folder = write_checkpoint(
        tmp_path, CASES["gpt2"].config, tensors | {"h.0.attn.bias": np.ones(3, np.uint8)}
    )
    assert_same_tree(Pretrained(folder).load(), load("gpt2"))


def test_any_of_the_tied_tensors_may_be_the_stored_one(load):
    table = case_tensors("bart")["model.shared.weight"]
    moved = {"model.shared.weight": None, "model.decoder.embed_tokens.weight": table, "lm_head.weight": table}
    assert_same_tree(load("bart", moved), load("bart"))


def test_a_missing_logit_bias_is_zero(load):
    assert not load("bart", {"final_logits_bias": None})["lm_head"]["bias"].any()


def test_flan_t5_as_transformers_5_saves_it(load, tmp_path):
    resaved = {"tie_word_embeddings": True, "scale_decoder_outputs": False}
    assert_same_tree(load("flan-t5", **resaved), load("flan-t5"))
    assert Pretrained(case_checkpoint(tmp_path, "flan-t5", **resaved)).arch.logit_scale == 1
    params = load("flan-t5", {"lm_head.weight": None}, **resaved)
    assert_same_tree(params["lm_head"], params["embed"]["tokens"])


@pytest.mark.parametrize(
    ("name", "older", "newer"),
    [
        ("llama", {"rope_theta": 7.0}, {"rope_theta": 7.0}),
        (
            "gpt_neox",
            {"rotary_emb_base": 7, "rotary_pct": 1.0},
            {"rope_theta": 7, "partial_rotary_factor": 1.0},
        ),
    ],
)
def test_both_spellings_of_rotary_settings(name, older, newer, tmp_path):
    for config in (older, {"rope_parameters": newer}):
        rotary = Pretrained(case_checkpoint(tmp_path, name, **config)).arch.positions
        np.testing.assert_allclose(rotary.frequencies, 7.0 ** (-np.arange(4) / 4), rtol=1e-6)


def test_a_scalar_model_adds_its_bias_and_subtracts_the_configs(tmp_path):
    pretrained = Pretrained(write_checkpoint(tmp_path, *scalar_model_files(0.75, 2.0)), "classifier")
    expected = np.array(recording()["gpt_neox-classifier"]["outputs"]) + 0.75 - 2.0
    assert_close(our_outputs(pretrained.arch, pretrained.load(), "classifier"), expected)


def test_experts_load_fused_as_they_do_one_by_one(load):
    stored, module = case_tensors("qwen3_5_moe"), "model.layers.0.mlp.experts"
    gate, up, down = (
        np.stack([stored[f"{module}.{i}.{name}_proj.weight"] for i in range(4)])
        for name in ("gate", "up", "down")
    )
    fused = {f"{module}.gate_up_proj": np.concatenate([gate, up], 1), f"{module}.down_proj": down}
    without_parts = dict.fromkeys(name for name in stored if name.startswith(module))
    assert_same_tree(load("qwen3_5_moe", without_parts | fused), load("qwen3_5_moe"))
    with pytest.raises(UserError, match="both fused and as a tensor for each expert"):
        load("qwen3_5_moe", fused)


def test_a_trunk_leaves_any_head_behind(load):
    expected = load("gpt2-classifier")
    del expected["head"]
    assert_same_tree(load("gpt2-classifier", use="trunk"), expected)


@pytest.mark.parametrize("name", ["gpt_neox", "bart", "roberta-qa"])
def test_shapes_need_only_the_config(name, load, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(CASES[name].config))
    pretrained = Pretrained(str(tmp_path), CASES[name].use)
    assert pretrained.shapes() == jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), load(name))
    with pytest.raises(UserError, match=r"no model\.safetensors or pytorch_model\.bin"):
        pretrained.load()


@pytest.mark.parametrize("kind", FAMILIES)
def test_every_family_has_a_tiny_model(kind):
    pretrained = Pretrained(f"tiny-random:{kind}", "lm" if "lm" in FAMILIES[kind].heads else "classifier")
    tokens = np.array([pretrained.encode_prompt("hi")])
    hidden = jax.eval_shape(Transformer(pretrained.arch).encode, pretrained.shapes(), tokens, tokens >= 0)
    assert hidden.shape == (1, 3 if pretrained.arch.encoder else 2, 32)


_TABLE = np.ones((16, 32), np.float32)


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        ("gpt2", {"model_type": "mamba"}, "'mamba'. Supported: bart"),
        ("gpt2", {"scale_attn_by_inverse_layer_idx": True}, "scale_attn_by_inverse_layer_idx"),
        ("gpt2", {"activation_function": "mish"}, "'mish'"),
        ("llama", {"rope_scaling": {"rope_type": "dynamic", "factor": 4.0}}, "'dynamic'"),
        ("llama", {"rope_scaling": {"type": "dynamic", "factor": 4.0}}, "'dynamic'"),
        ("llama", {"rope_parameters": {"rope_type": "llama3"}}, "lacks 'original_max_position_embeddings'"),
        ("llama", {"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ("llama", {"quantization_config": {"quant_method": "gptq"}}, "quantised"),
        ("qwen2", {"use_sliding_window": True}, "use_sliding_window"),
        ("llama", {"intermediate_size": 48}, r"gate_proj.weight has shape \(24, 32\).* \(48, 32\)"),
        ("llama", {"num_hidden_layers": 1}, "holds model.layers.1"),
        ("llama", {"num_hidden_layers": 3}, "lacks model.layers.2"),
        ("llama", {"use": "classifier"}, "lacks score.weight. A head is never made up"),
        ("llama", {"tie_word_embeddings": False}, "lacks lm_head.weight"),
        ("flan-t5", {"tensors": {"lm_head.weight": None}}, "lacks lm_head.weight"),
        ("llama", {"tensors": {"lm_head.weight": _TABLE}}, "lm_head.weight differs .* tie_word_embeddings"),
        ("t5", {"tensors": {"encoder.embed_tokens.weight": _TABLE}}, "embed_tokens.weight differs"),
        ("llama", {"tensors": {"model.embed_tokens.weight": _TABLE.astype(np.int8)}}, "I8. Quantised"),
        ("gemma4", {"use_bidirectional_attention": "all"}, "use_bidirectional_attention"),
        ("gemma4", {"vocab_size_per_layer_input": 8}, "vocab_size_per_layer_input = 8"),
        ("gemma4", {"num_kv_shared_layers": 3}, "no keys to share"),
        ("gemma4", {"per_layer_config": {"1": {"intermediate_size": 8}}}, "intermediate_size in per_layer"),
        ("gemma4", {"enable_moe_block": True}, "but not num_experts"),
        ("qwen3_moe", {"tensors": {"model.layers.1.mlp.experts.2.up_proj.weight": None}}, "expert's part"),
        ("bert-trunk", {"use": "lm"}, "cannot generate text"),
        ("t5", {"use": "classifier"}, "cannot be a classifier"),
    ],
)
def test_what_would_be_another_model_is_refused(name, changes, message, load):
    with pytest.raises(UserError, match=message):
        load(name, **changes)


def test_a_truncated_file_is_named(tmp_path):
    folder, file = case_checkpoint(tmp_path, "gpt2"), tmp_path / "model.safetensors"
    file.write_bytes(file.read_bytes()[:-100])
    with pytest.raises(UserError, match=r"model\.safetensors is damaged or cut short"):
        Pretrained(folder).load()


def test_a_bin_file_without_pytorch_gives_the_way_out(tmp_path, monkeypatch):
    folder = case_checkpoint(tmp_path, "gpt2")
    (tmp_path / "model.safetensors").rename(tmp_path / "pytorch_model.bin")
    monkeypatch.setitem(sys.modules, "torch", None)
    with pytest.raises(UserError, match="pip install torch"):
        Pretrained(folder).load()


def test_yarn_lengthens_the_context(tmp_path):
    assert (
        Pretrained(case_checkpoint(tmp_path, "qwen3-yarn", max_position_embeddings=8)).arch.max_positions
        == 32
    )


def test_an_unknown_use_is_refused_with_the_choices():
    with pytest.raises(UserError, match=r"There is no use 'reward'\. Choose 'lm'"):
        Pretrained("tiny-random:llama", use="reward").load()
