"""What a run leaves behind: its export, and the modes that read its checkpoint."""

import json
import shutil

import jax
import numpy as np
import pytest
from support import PROMPTS, assert_close, assert_equal, lines, parts, small_config, train

from rlhf_jax import Policy, UserError, evaluate
from rlhf_jax.hf.pretrained import Pretrained
from rlhf_jax.main import main
from rlhf_jax.rewards.classifier import ClassifierReward
from rlhf_jax.run import modes, workdirs

pytestmark = pytest.mark.slow

QUERIES, RESPONSES = ["ab", "cdefg"], [[[70, 80, 90]], [[100, 110]]]
RUNS = {
    "top block": {},
    "LoRA, added tokens": {
        "model.lora_rank": 2,
        "model.added_tokens": ("<sep>",),
        "critic.trunk": "separate",
    },
    "LoRA, seq2seq": {
        "model": {"name": "tiny-random:t5", "lora_rank": 2, "lora_alpha": 3.0, "trained_blocks": None}
    },
    "adapters": {"model": {"name": "tiny-random:gpt_neox", "adapter_width": 4}},
    "all weights, seq2seq": {
        "model": {"name": "tiny-random:bart,encoder_layers=1,decoder_layers=1", "trained_blocks": None},
        "critic.trunk": "separate",
    },
}


def measured(policy):
    return policy.eval(QUERIES, RESPONSES, temperature=1.0)


@pytest.mark.parametrize("name", RUNS)
def test_an_export_gives_the_trained_policy_and_critic(tmp_path, name):
    result = train(tmp_path, evaluation={"before": False}, **RUNS[name])
    base, folders = result.policy.networks.sources["base"], {path.name for path in tmp_path.glob("export*")}
    assert ("export_adapter" in folders) == (name == "LoRA, seq2seq")
    assert ("export_critic" in folders) == ("critic.trunk" in RUNS[name])
    critic = tmp_path / "export_critic" if "export_critic" in folders else None
    trained, exported = (
        measured(result.policy),
        measured(Policy.from_pretrained(tmp_path / "export", critic=critic)),
    )
    assert np.abs(trained.logprobs - trained.ref_logprobs).max() > 0.01
    assert_close((exported.logprobs, exported.values), (trained.logprobs, trained.values), 1e-5)
    assert set(base.added_tokens) <= set(Pretrained(str(tmp_path / "export")).tokenizer.get_vocab())
    if base.added_tokens:  # which are useless unless their embeddings train
        tables = (x.load()["embed"]["tokens"]["weight"] for x in (base, Pretrained(str(tmp_path / "export"))))
        assert np.abs(np.subtract(*tables)[base.new_ids[0]]).max() > 1e-3
    if "export_adapter" in folders:
        adapted = measured(Policy.from_pretrained(tmp_path / "export_adapter", reference=base.name))
        assert_close((adapted.logprobs, adapted.ref_logprobs), (trained.logprobs, trained.ref_logprobs), 1e-5)


def test_lora_holds_no_second_copy_of_the_base():
    with parts(**{"model.lora_rank": 2, "model.trained_blocks": None, "critic.trunk": "separate"}) as p:
        paths = [jax.tree_util.keystr(path) for path, _ in jax.tree.leaves_with_path(p.state.trained)]
    assert list(p.frozen) == ["base"] and all("lora_" in path or "'head'" in path for path in paths)


def test_frozen_weights_are_exported_unrounded_after_bfloat16_training(tmp_path):
    train(tmp_path, **{"model.dtype": "bfloat16"})
    assert_equal(
        *(Pretrained(name).load()["block_0"] for name in (str(tmp_path / "export"), "tiny-random:gpt2"))
    )


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("run")
    (folder / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in PROMPTS[:5]))
    return train(folder / "run", **{"model.lora_rank": 2})


def config_for(run, **overrides):
    fields = {
        "model.lora_rank": 2,
        "data.validation": run.workdir.parent / "rows.jsonl",
        "data.train": "not read",
    }
    return small_config(**fields | overrides)


def test_evaluate_repeats_the_runs_own_figures(run, tmp_path):
    for workdir, when, step in ((run.workdir, "after", 3), (tmp_path, "before", 0)):
        evaluate(config_for(run), workdir)
        assert json.loads((workdir / "evaluation.json").read_text()) == pytest.approx(
            run.summary[when] | {"step": step}, abs=1e-5
        )


def test_generate_uses_the_checkpoint_with_other_settings(run):
    settings = {
        "generation": {"temperature": 0.0, "responses_per_prompt": 1, "max_new_tokens": 9},
        "score.center_groups": True,
    }
    modes.generate(config_for(run, **settings, **{"reward.functions": ()}), run.workdir)
    rows, prompts = lines(run.workdir / "generations.jsonl"), [row["prompt"] for row in PROMPTS[:5]]
    expected = run.policy.generate(prompts, temperature=0, max_new_tokens=9)
    assert [row["prompt"] for row in rows] == prompts and [
        [row["completion"]] for row in rows
    ] == expected.texts
    assert [row["completion_ids"] for row in rows] == [t[t >= 0].tolist() for t in expected.tokens[:, 0]]


def test_a_dropped_row_keeps_its_place_in_the_generations(tmp_path, capsys):
    posts = [{"subreddit": "a", "title": title, "post": "b"} for title in ("one", "x" * 200, "three")]
    (tmp_path / "posts").write_text("".join(json.dumps(post) + "\n" for post in posts))
    flags = [
        f"--config.data.test={tmp_path}/posts",
        "--config.generation.responses_per_prompt=1",
        "--config.mesh.data=1",
    ]
    assert (
        main(["--config=configs/ppo_tldr.py:tiny", "--mode=generate", f"--workdir={tmp_path}", *flags]) == 0
    )
    rows = lines(tmp_path / "generations.jsonl")
    assert (
        [row["row"] for row in rows] == [0, 1, 2]
        and rows[1]["completion"] is None
        and "three" in rows[2]["prompt"]
    )
    assert "1 dropped" in capsys.readouterr().out


def test_the_export_mode_writes_the_checkpoint_or_the_plain_model(run, tmp_path):
    written = (run.workdir / "export" / "model.safetensors").read_bytes()
    (run.workdir / "export").rename(tmp_path / "moved")
    modes.export(config_for(run), run.workdir)
    assert (run.workdir / "export" / "model.safetensors").read_bytes() == written
    modes.export(config_for(run), tmp_path)
    assert_equal(Pretrained(str(tmp_path / "export")).load(), Pretrained("tiny-random:gpt2").load())


def test_an_export_without_checkpoints_is_never_replaced(run, tmp_path):
    workdir = shutil.copytree(run.workdir, tmp_path / "run", ignore=shutil.ignore_patterns("checkpoints"))
    for again in (lambda: modes.export(config_for(run), workdir), lambda: train(workdir)):
        with pytest.raises(UserError, match="holds an export but no checkpoint"):
            again()


def test_other_modes_find_the_run_whatever_their_settings(run, tmp_path):
    own = tmp_path / "recipe-000000"
    shutil.copytree(run.workdir, tmp_path / "recipe-aaaaaa")
    assert workdirs.trained_like(own, config_for(run, seed=3)).name == "recipe-aaaaaa"
    assert workdirs.trained_like(own, config_for(run, **{"model.lora_rank": 4})) == own
    shutil.copytree(run.workdir, tmp_path / "recipe-bbbbbb")
    with pytest.raises(UserError, match="Several runs fit"):
        workdirs.trained_like(own, config_for(run))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model.lora_rank": 4}, "lora_rank was 2 and is now 4"),
        ({"model.name": "tiny-random:llama"}, "model.name differ"),
    ],
)
def test_a_checkpoint_of_other_networks_is_refused(run, changes, message):
    with pytest.raises(UserError, match=message):
        modes.export(config_for(run, **changes), run.workdir)


@pytest.mark.parametrize("folder", ["export", "export_adapter"])
def test_after_lora_the_next_runs_reference_is_the_adapted_model(run, tmp_path, folder):
    model = {"name": str(run.workdir / folder), "lora_rank": 2}
    follower = train(tmp_path, model=model, evaluation={"before": False})
    assert abs(lines(tmp_path / "metrics.jsonl")[0]["kl"]) < 1e-5
    assert_close(measured(follower.policy).ref_logprobs, measured(run.policy).logprobs, 1e-5)


def test_a_checkpoints_generation_config_adds_stop_tokens_and_nothing_else(tmp_path):
    modes.export(small_config(), tmp_path)
    for name, fields in (
        ("generation_config", {"top_k": 1, "eos_token_id": [256, 255]}),
        ("config", {"attn_pdrop": 0.5, "resid_pdrop": 0.5}),
    ):
        path = tmp_path / "export" / f"{name}.json"
        path.write_text(json.dumps(json.loads(path.read_text()) | fields))
    result = train(tmp_path / "run", model={"name": str(tmp_path / "export")}, evaluation={"before": False})
    exported = json.loads((result.workdir / "export" / "generation_config.json").read_text())
    assert exported["eos_token_id"][:2] == [256, 255] and exported["top_k"] == 0
    first = lines(result.workdir / "metrics.jsonl")[0]
    assert abs(first["kl"]) < 1e-5 and first["sampler_gap"] < 1e-5  # which dropout or a filter would raise


def test_a_reward_model_with_another_vocabulary_scores_but_cannot_start_a_critic(tmp_path):
    from rlhf_jax.hf.export import export

    source = Pretrained("tiny-random:gpt2", "classifier")
    export(source, source.load(), tmp_path / "reward")
    path = tmp_path / "reward" / "tokenizer.json"
    tokenizer = json.loads(path.read_text())
    vocab = tokenizer["model"]["vocab"]
    vocab["a"], vocab["b"] = vocab["b"], vocab["a"]
    path.write_text(json.dumps(tokenizer))
    assert ClassifierReward(str(path.parent))(["ab"], ["ca"]) == ClassifierReward(source.name)(["ba"], ["cb"])
    with pytest.raises(UserError, match="another vocabulary"):
        train(tmp_path / "run", critic={"name": str(path.parent), "trunk": "separate"})


@pytest.mark.hub
@pytest.mark.parametrize(
    ("family", "algorithm"),
    [("gpt2", "ppo"), ("gpt_neox", "sft"), ("qwen2", "sft"), ("t5", "sft"), ("bart", "sft")],
)
def test_a_runs_exports_load_in_transformers_and_peft(tmp_path, family, algorithm):
    """The families have different layouts of adapted matrices. PPO's export also holds a value head."""
    import peft
    from transformers_oracle import their_model, their_outputs

    modes.export(small_config(**{"model.name": f"tiny-random:{family}"}), tmp_path)
    base = str(tmp_path / "export")
    model = {"name": base, "lora_rank": 2, "trained_blocks": None}
    policy = train(
        tmp_path / "run", algorithm=algorithm, model=model, optimizer={"learning_rate": 1e-2}
    ).policy
    ours = policy.eval(QUERIES, RESPONSES, lambda outputs, _: np.asarray(outputs["logits"]))
    inputs = {"prompts": [policy.tokenizer.encode(query) for query in QUERIES], "responses": RESPONSES}
    adapted = peft.PeftModel.from_pretrained(their_model(base), tmp_path / "run" / "export_adapter")
    for model in (their_model(tmp_path / "run" / "export"), adapted.eval()):
        assert_close(ours.eval_stats[ours.mask], their_outputs(model, **inputs))
    assert np.abs(ours.eval_stats[ours.mask] - their_outputs(their_model(base), **inputs)).max() > 0.01
