"""SFT, reward models and DPO on the one loop, and each stage's export as the next one's input."""

import json
import math
import runpy
import types

import jax
import numpy as np
import pytest
from scipy.special import log_expit
from support import PAIRS, ROOT, assert_close, grads_of, lines, nudged, parts, small_config, train

from rlhf_jax import Policy, UserError, evaluate, functional
from rlhf_jax.hf.export import export
from rlhf_jax.hf.pretrained import Pretrained
from rlhf_jax.main import main
from rlhf_jax.rewards.classifier import ClassifierReward

STAGE = "run:configs/sft_tldr.py:tiny"
PROMPTS, CHOSEN, REJECTED = ([row[name] for row in PAIRS] for name in ("prompt", "chosen", "rejected"))


def logprobs(policy, rows, name):
    """Of each row's response and EOS, under the policy and the reference, and their token counts."""
    responses = [[policy.tokenizer.encode(row[name] + "<eos>")] for row in rows]
    found = policy.eval([row["prompt"] for row in rows], responses)
    return (x.sum((1, 2)) for x in (found.logprobs, found.ref_logprobs, found.mask))


@pytest.fixture(scope="module")
def sft(tmp_path_factory):
    return train(tmp_path_factory.mktemp("sft"), algorithm="sft", **{"model.lora_rank": 2})


@pytest.mark.slow
def test_perplexity_is_that_of_the_completions(sft):
    after, before, tokens = logprobs(sft.policy, PAIRS[:5], "chosen")
    for when, total in (("before", before), ("after", after)):
        assert sft.summary[when]["perplexity"] == pytest.approx(np.exp(-total.sum() / tokens.sum()), rel=1e-4)
    assert sft.summary["change"]["loss"] == pytest.approx((before - after).sum() / tokens.sum(), abs=1e-4)


def test_the_sft_loss_covers_only_the_assistants_tokens():
    turns = [
        {"role": role, "content": text} for role, text in zip(("user", "assistant") * 2, "qrst", strict=True)
    ]
    loss = evaluate(small_config("sft"), validation_data=[{"messages": turns}] * 4)["loss"]
    policy = Policy.from_pretrained("tiny-random:gpt2")
    ids = policy.tokenizer.encode(" r<eos>\n\nUser: s\n\nAssistant: t<eos>")
    each = policy.eval([turns[:1]], [[ids]]).logprobs[0, 0]
    assert loss == pytest.approx(-each[[0, 1, 2, -3, -2, -1]].mean(), rel=1e-5)


@pytest.mark.slow
def test_plain_text_is_learned(tmp_path):
    rows = [{"text": "abcabcabc"[: 4 + i % 6]} for i in range(13)]
    settings = {"train.steps": 30, "model.trained_blocks": None, "optimizer.learning_rate": 1e-2}
    summary = train(
        tmp_path, {"train_data": rows, "validation_data": None}, algorithm="sft", **settings
    ).summary
    assert summary["before"]["perplexity"] > 100 and summary["after"]["perplexity"] < 4


@pytest.mark.slow
def test_after_lora_sft_the_reference_of_dpo_is_the_adapted_model(sft, tmp_path):
    result = train(
        tmp_path, algorithm="dpo", model={"name": str(sft.workdir / "export_adapter"), "lora_rank": 2}
    )
    assert lines(tmp_path / "metrics.jsonl")[0]["loss"] == pytest.approx(math.log(2), abs=1e-5)
    _, reference, _ = logprobs(result.policy, PAIRS[:5], "chosen")
    assert_close(reference, next(logprobs(sft.policy, PAIRS[:5], "chosen")))


@pytest.mark.parametrize("kind", ["sigmoid", "ipo"])
def test_the_dpo_loss_by_hand(tmp_path, kind):
    reference = "tiny-random:gpt2"
    model, params = functional.load(reference)
    functional.save(model, nudged(params, 0.1), tmp_path)
    names = {"model.name": str(tmp_path), "reference.name": reference}
    metrics = evaluate(
        small_config("dpo", dpo={"loss": kind, "beta": 0.5}, **names), validation_data=PAIRS[:4]
    )
    policy = Policy.from_pretrained(tmp_path, reference=reference)
    sides = [tuple(logprobs(policy, PAIRS[:4], name)) for name in ("chosen", "rejected")]
    chosen, rejected = ((now - ref) / (count if kind == "ipo" else 1) for now, ref, count in sides)
    expected = (chosen - rejected - 1) ** 2 if kind == "ipo" else -log_expit(0.5 * (chosen - rejected))
    assert metrics["loss"] == pytest.approx(expected.mean(), rel=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("algorithm", ["sft", "reward_model", "dpo"])
def test_microbatches_and_devices_change_no_gradient(algorithm):
    found, mesh = [], {"data": 2, "fsdp": 2, "tensor": 2} if jax.device_count() == 8 else {"data": None}
    for layout, size in (({"data": 1}, 64), (mesh, 1)):
        with parts(PAIRS, algorithm=algorithm, mesh=layout, **{"train.batch_size": 3}) as p:
            found.append(grads_of(p, nudged(p.state.trained), p.collect().batch, size))
    assert_close(found[1], found[0])


@pytest.mark.slow
@pytest.mark.parametrize(
    "model",
    [{}, {"name": "tiny-random:llama", "lora_rank": 2}, {"name": "tiny-random:t5", "lora_rank": 2}],
    ids=str,
)
def test_an_exported_reward_model_scores_as_it_was_validated(tmp_path, model):
    rows = [row | {"margin": row["level"] / 10} for row in PAIRS]
    settings = {"model": model, "reward_model": {"margin": 0.5, "centering": 0.1}, "train.steps": 40}
    hooks = {"train_data": rows, "validation_data": rows}
    after = train(tmp_path, hooks, algorithm="reward_model", **settings).summary["after"]
    for folder in tmp_path.glob("export*"):
        reward = ClassifierReward(str(folder))
        chosen, rejected = np.array(reward(PROMPTS, CHOSEN)), np.array(reward(PROMPTS, REJECTED))
        loss = -log_expit(chosen - rejected - 0.5 - np.arange(13) / 10) + 0.1 * (chosen + rejected) ** 2
        lengths = np.array([[len(text) for text in side] for side in (CHOSEN, REJECTED)])
        expected = {
            "score_chosen": 0,
            "score_rejected": rejected.mean(),
            "loss": loss.mean(),
            "accuracy": (chosen > rejected).mean(),
            "longer_wins": (np.sign(lengths[0] - lengths[1]).mean() + 1) / 2,
            "length_correlation": np.corrcoef([*chosen, *rejected], lengths.ravel())[0, 1],
        }
        assert {name: after[name] for name in expected} == pytest.approx(expected, abs=1e-4)
        assert abs(chosen.mean()) < 1e-4 < -rejected.mean()
    assert len(list(tmp_path.glob("export*"))) == 1 + ("lora_rank" in model)


@pytest.mark.slow
def test_the_offset_comes_from_the_references_in_every_mode(tmp_path):
    from rlhf_jax.run import modes

    for name, rows in (
        ("pairs", PAIRS),
        ("references", [{"prompt": p, "completion": "?!"} for p in PROMPTS]),
    ):
        (tmp_path / name).write_text(json.dumps(rows))
    settings = {"data.train": tmp_path / "pairs", "reward_model.references": tmp_path / "references"}
    train(tmp_path / "run", {"train_data": None}, algorithm="reward_model", **settings)
    (tmp_path / "run" / "export").rename(tmp_path / "first")
    modes.export(small_config("reward_model"), tmp_path / "run")  # whatever data it names
    for folder in (tmp_path / "first", tmp_path / "run" / "export"):
        reward = ClassifierReward(str(folder))
        assert abs(np.mean(reward(PROMPTS, ["?!"] * 13))) < 1e-4 < abs(np.mean(reward(PROMPTS, CHOSEN)))

    # Training goes on from its head, and with consent a text beyond its positions loses its start.
    more = train(tmp_path / "more", algorithm="reward_model", **{"model.name": tmp_path / "first"})
    assert more.summary["before"]["score_chosen"] == pytest.approx(
        np.mean(reward(PROMPTS[:5], CHOSEN[:5])), abs=1e-4
    )
    reward.truncate = True
    assert reward(["x" * 90 + "a" * 600], ["b"]) == pytest.approx(reward(["a" * 510], ["b"]), abs=1e-5)


def test_a_margin_in_some_rows_is_refused(tmp_path):
    with pytest.raises(UserError, match="`margin` in some rows only"):
        train(tmp_path, {"train_data": [*PAIRS, PAIRS[0] | {"margin": 1}]}, algorithm="reward_model")


@pytest.mark.slow
def test_the_rlhf_recipe_trains_its_stages_once_and_starts_from_them(
    one_device, tmp_path, monkeypatch, capsys
):
    monkeypatch.chdir(tmp_path)
    assert main(["--config=configs/dpo_tldr.py:tiny", "--mode=check", f"--config.model.name={STAGE}"]) == 0
    assert "tiny-random:gpt2 stands in for it" in capsys.readouterr().out and not (tmp_path / "runs").exists()
    assert main(["--config=configs/reward_tldr.py:tiny", "--config.train.steps=1"]) == 0  # only a trial
    (tmp_path / "x").mkdir()
    assert (
        main(
            [
                "--config=configs/dpo_tldr.py:tiny",
                "--mode=export",
                f"--config.model.name={STAGE}",
                "--workdir=x",
            ]
        )
        == 0
    )
    assert main(["--config=configs/ppo_tldr.py:rlhf_tiny"]) == 0
    ppo, reward, sft = sorted((tmp_path / "runs").iterdir())
    assert [len(lines(stage / "metrics.jsonl")) for stage in (sft, reward)] == [10, 10]
    assert json.loads((sft / "summary.json").read_text())["change"]["perplexity"] < 0
    assert abs(lines(ppo / "metrics.jsonl")[0]["kl"]) < 1e-5 and (ppo / "export_critic").exists()
    assert 0 <= json.loads((ppo / "summary.json").read_text())["after"]["win_rate"] <= 1
    sample = lines(ppo / "samples.jsonl")[0]
    score = ClassifierReward(str(reward / "export"))([sample["prompt"]], [sample["completion"]])
    assert score == pytest.approx([sample["reward"]], abs=1e-4)
    assert capsys.readouterr().out.count("trains first") == 2
    assert main(["--config=configs/ppo_tldr.py:rlhf_tiny", "--mode=export"]) == 0
    assert "of step 10" in capsys.readouterr().out


@pytest.mark.hub
@pytest.mark.parametrize("family", ["gpt2", "llama"])
def test_transformers_gives_a_reward_models_scores(tmp_path, family):
    import torch
    import transformers

    train(tmp_path, algorithm="reward_model", **{"model.name": f"tiny-random:{family}"})
    folder = str(tmp_path / "export")
    model = transformers.AutoModelForSequenceClassification.from_pretrained(folder).eval()
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    texts = [f"{prompt}{text}<eos>" for prompt, text in zip(PROMPTS, CHOSEN, strict=True)]
    theirs = np.array([model(torch.tensor([tokenizer.encode(text)])).logits.item() for text in texts])
    offset = theirs.mean() if family == "llama" else 0  # an RMS norm has no bias to carry it
    np.testing.assert_allclose(theirs - offset, ClassifierReward(folder)(PROMPTS, CHOSEN), atol=1e-4)


@pytest.mark.hub
@pytest.mark.parametrize("name", ["HuggingFaceTB/SmolLM2-135M-Instruct"])
def test_a_stock_template_without_markers(name):
    from rlhf_jax.data.tokens import Limits, replies

    model = Pretrained(name)
    turns = zip(("user", "assistant") * 2, ("Hi", "Hello there.", "2+2?", "4"), strict=True)
    messages = [{"role": role, "content": text} for role, text in turns]
    [found] = replies(model, messages, 0, Limits())
    whole = model.tokenizer.apply_chat_template(messages, return_dict=False)
    assert found.prompt + found.response == whole[:-1]  # less the line break after the last turn
    trained = np.array(found.response)[found.trained]
    assert model.tokenizer.decode(trained) == "Hello there.<|im_end|>4<|im_end|>"


@pytest.mark.slow
def test_the_pipeline_script_runs_and_resumes(one_device, tmp_path, capsys):
    pipeline = runpy.run_path(ROOT / "experiments" / "tldr_pipeline.py")["main"]
    tables = []
    for _ in range(2):
        assert pipeline(["--variant=tiny", f"--workdir={tmp_path}"]) == 0
        shown = capsys.readouterr().out
        tables.append(shown[shown.index("| Stage") :])
    assert shown.count("This run has finished") == 3 and tables[0] == tables[1] and "`win_rate`" in tables[0]


def test_cross_validation_holds_out_each_post_once_and_never_trains_on_it(tmp_path, monkeypatch, capsys):
    def write(name, sides):
        prompts = [f"TITLE: Post {i}\n\nPOST: text" for i in range(12)]
        (tmp_path / name).write_text("".join(json.dumps({"prompt": x, **sides}) + "\n" for x in prompts))
        return str(tmp_path / name)

    def trained(config, workdir, train_data, validation_data):
        """A model that is right on even posts, where length is right on all."""
        held = [row["prompt"] for row in validation_data]
        assert len(train_data) == 2 * (12 - len(held)) and not any(x["prompt"] in held for x in train_data)
        right = [int(x.split()[2]) % 2 == 0 for x in held]
        rows = [
            {"row": i, "accuracy": x, "accuracy_similar_length": x or None, "longer_wins": 1}
            for i, x in enumerate(right)
        ]
        (folder := workdir / "predictions" / "validation-1").mkdir(parents=True)
        (folder / "rows.jsonl").write_text("".join(json.dumps(x) + "\n" for x in rows))
        return types.SimpleNamespace(stopped=False, summary={"result": {"step": 1}})

    monkeypatch.setattr("rlhf_jax.train", trained)
    files = [write(name, {"chosen": " a b", "rejected": " c"}) for name in ("human.jsonl", "more.jsonl")]
    script = runpy.run_path(ROOT / "experiments" / "reward_folds.py")["main"]
    assert script([files[0], "--also", files[1], "--folds=2", f"--workdir={tmp_path}"]) == 0
    shown = capsys.readouterr().out
    assert "| All, 12 | 0.500 ± 0.151 | 1.000 ± 0.000 | -0.500" in shown and "length, 6 | 1.000" in shown


@pytest.mark.hub
@pytest.mark.parametrize("family", ["bert", "roberta"])
def test_an_encoder_trains_as_a_reward_model_that_transformers_reads_alike(tmp_path, family):
    import torch
    from transformers import AutoModelForSequenceClassification, AutoTokenizer

    real = {"bert": "sentence-transformers/all-MiniLM-L6-v2", "roberta": "FacebookAI/roberta-base"}[family]
    tokenizer = AutoTokenizer.from_pretrained(real)
    source = Pretrained(f"tiny-random:{family},vocab_size={len(tokenizer)}", "trunk")
    export(source, source.load(), tmp_path / "base")
    tokenizer.save_pretrained(tmp_path / "base")
    settings = {"model.name": tmp_path / "base", "model.trained_blocks": None, "train.steps": 40}
    result = train(tmp_path / "run", algorithm="reward_model", **settings)
    assert result.summary["after"]["loss"] < result.summary["before"]["loss"] - 0.02

    folder, prompts, texts = (
        result.workdir / "export",
        ["ab cd", "ab cd", "e", "e"],
        ["uv", "9 8 7", "x", "98"],
    )
    model = AutoModelForSequenceClassification.from_pretrained(folder).eval()
    with torch.no_grad():
        expected = model(**tokenizer(prompts, texts, padding=True, return_tensors="pt")).logits[:, 0].numpy()
    assert np.ptp(expected) > 0.01
    np.testing.assert_allclose(ClassifierReward(str(folder))(prompts, texts), expected, atol=1e-4)
    with pytest.raises(UserError, match="Chats need a causal model"):
        chat = [{"prompt": [{"role": "user", "content": "a"}], "chosen": "b", "rejected": "c"}]
        train(tmp_path / "chat", {"train_data": chat}, algorithm="reward_model", **settings)


@pytest.mark.slow
@pytest.mark.parametrize("family", ["gpt2", "llama"])
def test_a_standardized_reward_head_exports_the_same_scores(tmp_path, family):
    settings = {
        "algorithm": "reward_model",
        "reward_model.standardize": True,
        "reward_model.normalize_rows": 0,
    }
    settings |= {"model.name": f"tiny-random:{family}", "model.trained_blocks": 0}
    result = train(tmp_path / "run", {"train_data": PAIRS, "validation_data": PAIRS}, **settings)
    with parts(PAIRS, **settings) as p:
        batch = p.collect(count=len(PAIRS)).batch
        states = np.asarray(p.trainer.forward(p.frozen, p.state.trained, batch).final_hidden("reward"))
    head = jax.device_get(result.state.trained["reward"]["head"])
    scaled = (states - states.mean((0, 1))) / (states.std((0, 1)) + 1e-3)
    expected = scaled[:, 0] @ head["score"]["weight"][0] + head["score"]["bias"]
    exported = ClassifierReward(str(tmp_path / "run" / "export"))
    scores = exported([x["prompt"] for x in PAIRS], [x["chosen"] for x in PAIRS])
    np.testing.assert_allclose(scores, expected, atol=2e-3)
    assert result.summary["after"]["score_chosen"] == pytest.approx(expected.mean(), abs=2e-3)


@pytest.mark.slow
def test_a_reward_models_head_is_replaced_only_on_request(tmp_path):
    source = Pretrained("tiny-random:gpt2", "classifier")
    export(source, source.load(), tmp_path / "reward")
    settings = {"algorithm": "reward_model", "model.name": tmp_path / "reward"}
    settings |= {"reward_model.standardize": True, "reward_model.zero_head": True}
    with pytest.raises(UserError, match="is for a new head"):
        train(tmp_path / "kept", **settings)
    anew = train(tmp_path / "anew", **settings, **{"reward_model.keep_head": False})
    assert anew.summary["before"]["loss"] == pytest.approx(np.log(2))
