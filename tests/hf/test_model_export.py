"""Exports, checked against the tensors that Transformers saves and by loading them again."""

import dataclasses
import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from model_cases import (
    CASES,
    assert_same_tree,
    case_tensors,
    exportable,
    noise_like,
    trained_overlay,
    with_value_head,
)
from safetensors.numpy import load_file

from rlhf_jax.errors import UserError
from rlhf_jax.hf.export import export
from rlhf_jax.hf.pretrained import Pretrained
from rlhf_jax.models import adapters
from rlhf_jax.models.overlays import overlay
from rlhf_jax.parallel import sharding


@pytest.fixture
def out(tmp_path):
    return tmp_path / "export"


@pytest.fixture
def llama(tmp_path):
    return exportable(tmp_path / "base", "llama")


def read_json(path):
    return json.loads(path.read_text())


# These add no weight layout and no config entry to those of the other cases.
ALIKE = {"bert-trunk", "gpt2", "gpt2-classifier", "llama-classifier", "qwen3", "qwen3_moe-classifier"}


@pytest.mark.parametrize("name", [name for name in CASES if name not in ALIKE])
def test_an_untrained_export_holds_the_tensors_that_were_loaded(name, tmp_path, out):
    pretrained = exportable(tmp_path / "base", name)
    assert export(pretrained, pretrained.load(), out) == []
    assert_same_tree(load_file(out / "model.safetensors"), case_tensors(name))
    assert Pretrained(str(out), pretrained.use).arch == pretrained.arch


@pytest.mark.parametrize("name", ["llama3", "gpt_neox"])
def test_either_spelling_of_rotary_settings_suffices(name, tmp_path, out):
    pretrained = exportable(tmp_path / "base", name)
    export(pretrained, pretrained.load(), out)
    both = read_json(out / "config.json")
    for dropped in [("rope_parameters",), ("rope_theta", "rope_scaling", "rotary_pct", "rotary_emb_base")]:
        (out / "config.json").write_text(json.dumps({k: v for k, v in both.items() if k not in dropped}))
        assert Pretrained(str(out)).arch == pretrained.arch


def test_tokenizer_chat_template_and_generation_config(llama, tmp_path, out):
    theirs = {"eos_token_id": [3, 4], "top_k": 7, "forced_bos_token_id": 0}  # training forces no token
    (tmp_path / "base/generation_config.json").write_text(json.dumps(theirs))
    llama.use_default_chat_template("{{ messages[0].content }}!")
    export(llama, llama.load(), out)
    expected = {"bos_token_id": 0, "eos_token_id": [3, 4, 0], "top_k": 7}
    assert read_json(out / "generation_config.json") == expected
    chat = [{"role": "user", "content": "hi"}]
    assert Pretrained(str(out)).tokenizer.apply_chat_template(chat, tokenize=False) == "hi!"


def test_a_default_chat_template_yields_to_any_other_and_survives_a_copy():
    plain = Pretrained("tiny-random:llama")
    overridden = dataclasses.replace(plain, chat_template="given")
    for source, expected in ((plain, "default"), (overridden, "given")):
        source.use_default_chat_template("default")
        assert source.tokenizer.chat_template == expected
        assert dataclasses.replace(source, use="trunk").tokenizer.chat_template == expected


def test_an_algorithms_heads_are_not_taken_for_a_plain_value_head(llama, out):
    _, params = with_value_head(llama.arch, llama.load())
    heads = params["head"] | {"q_0": params["head"]}
    params["head"] = heads | {"guide": {"beta": np.ones(1, np.float32)}}
    assert "the algorithm's heads" in export(llama, params, out)[0]
    reloaded = Pretrained(str(out))
    assert reloaded.has_algorithm_heads and not reloaded.has_value_head
    assert_same_tree(reloaded.side("value_head"), params["head"])
    assert_same_tree(reloaded.value_head(), heads)


def test_sharded_weights_become_several_bfloat16_files(llama, out):
    with jax.set_mesh(sharding.make_mesh(fsdp=min(2, jax.device_count()))):
        params = llama.load()
        export(llama, params, out, dtype=jnp.bfloat16, shard_bytes=10_000)
    assert len(list(out.glob("model-*.safetensors"))) == 3
    rounded = jax.tree.map(lambda x: x.astype(jnp.bfloat16).astype(np.float32), jax.device_get(params))
    assert_same_tree(Pretrained(str(out)).load(), rounded)


def test_lora_is_merged_at_its_scale(llama, out):
    params = overlay(llama.load(), trained_overlay(adapters.lora, llama, rank=2, targets=("up",)))
    with pytest.raises(UserError, match="lora_scale"):
        export(llama, params, out)
    assert export(llama, params, out, lora_scale=3.0) == []
    assert_same_tree(Pretrained(str(out)).load(), adapters.merge(params, 3.0))


def test_adapters_come_back_always_and_a_value_head_when_asked(llama, out):
    policy = overlay(llama.load(), trained_overlay(adapters.bottleneck, llama, width=4))
    _, both = with_value_head(llama.arch, policy)
    adapter_notice, head_notice = export(llama, both, out)
    assert "bottleneck adapters" in adapter_notice
    assert "value head" in head_notice
    reloaded = Pretrained(str(out))
    assert_same_tree(reloaded.load(), policy)
    assert_same_tree(reloaded.value_head(), both["head"])
    assert reloaded.has_value_head and not reloaded.has_algorithm_heads
    assert jax.tree.structure(reloaded.shapes()) == jax.tree.structure(policy)
    with pytest.raises(UserError, match="A head is never made up"):
        Pretrained(str(out), "classifier").load()
    assert llama.value_head() is None


@pytest.mark.parametrize(
    ("name", "their_class", "notice"),
    [
        ("gpt_neox", "GPTNeoXForSequenceClassification", "the head's bias"),
        ("flan-t5", "T5Model", "only the trunk"),
        ("bart", "BartModel", "only the trunk"),
    ],
)
def test_a_critic_comes_back_as_a_classifier(name, their_class, notice, tmp_path, out):
    pretrained = exportable(tmp_path / "base", name)
    arch, params = with_value_head(pretrained.arch, pretrained.load())
    (said,) = export(pretrained, params, out, arch=arch)
    assert notice in said
    assert read_json(out / "config.json")["architectures"] == [their_class]
    reloaded = Pretrained(str(out), "classifier")
    assert reloaded.arch == arch
    del params["lm_head"]
    assert_same_tree(reloaded.load(), params)


def test_an_overlay_alone_is_refused(llama, out):
    with pytest.raises(UserError, match=r"block_0/.* overlay\(base, trained\)"):
        export(llama, {"block_1": llama.load()["block_1"]}, out)


def test_a_failed_export_leaves_the_last_one_and_a_finished_one_replaces_it(llama, out, monkeypatch):
    _, first = with_value_head(llama.arch, llama.load())
    export(llama, first, out)
    second = noise_like(llama.shapes())

    def disk_full(*args):
        raise OSError("No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr("rlhf_jax.hf.export.write_side_file", disk_full)
        with pytest.raises(OSError, match="No space"):
            export(llama, second, out)
    kept = Pretrained(str(out))
    assert_same_tree(kept.load() | {"head": kept.value_head()}, first)
    export(llama, second, out)
    assert_same_tree(Pretrained(str(out)).load(), second)
    assert not (out / "rlhf_jax.safetensors").exists()
    assert sorted(path.name for path in out.parent.iterdir()) == ["base", "export"]


def test_a_folder_of_other_files_is_not_replaced(llama, out):
    out.mkdir()
    (out / "config.json").write_text("{}")
    with pytest.raises(UserError, match="not a saved model"):
        export(llama, llama.load(), out)
    assert read_json(out / "config.json") == {}
