"""The stages of question rewriting from end to end, on tiny models."""

import json
import shutil

import numpy as np
import pytest
from support import assert_close, assert_equal, lines, timeless_metrics

import rlhf_jax
from rlhf_jax import Policy, UserError
from rlhf_jax.main import main
from rlhf_jax.rewards.scoring import Completions, Reward, TrainerState, score
from rlhf_jax.run import modes
from rlhf_jax.tasks.rewriting import metrics
from rlhf_jax.tasks.rewriting.reader import ReaderSettings
from rlhf_jax.tasks.rewriting.rewriter import TASK, ReaderReward, RewritingSettings, TaskSettings
from rlhf_jax.tasks.rewriting.turns import as_coqa, as_quac, pronouns, turns

SHIPS = pronouns("validation")[:6]
SMALL = {
    "log": {"quiet": True, "tensorboard": False},
    "mesh.data": 1,
    "train.steps": 3,
    "train.batch_size": 4,
}


def config_of(name, **overrides):
    return rlhf_jax.load_config(f"configs/{name}.py:tiny", **SMALL | overrides)


def train(name, workdir, rows=SHIPS, **overrides):
    data = dict.fromkeys(["train_data", "validation_data", "test_data"], rows)
    return rlhf_jax.train(config_of(name, **overrides), workdir, **data)


@pytest.mark.slow
def test_ppo_reports_baselines_and_tests_the_best_checkpoint(tmp_path, monkeypatch):
    # This reader is right if it is asked about a ship by name, or hears an even number of characters.
    def answers(self, turns, questions):
        right = {row["passage"]: row["answer"] for row in SHIPS}
        return [
            right[turn["passage"]] if " the " in text or (len(text) % 2 == 0 and " it " not in text) else "no"
            for turn, text in zip(turns, questions, strict=True)
        ]

    monkeypatch.setattr(ReaderReward, "answers", answers)
    settings = {"evaluation.every_epochs": 0.5, "evaluation.every": 0, "evaluation.temperature": 1.0}
    summary = train("ppo_rewrite_coqa", tmp_path, **settings, **{"optimizer.learning_rate": 0.1}).summary
    scores = [row["validation/em_plus_f1"] for row in lines(tmp_path / "metrics.jsonl")]
    best, test = 1 + int(np.argmax(scores)), summary["test"]
    assert (summary["result"]["step"], test["em_plus_f1"]) == (best, max(scores))
    assert best < 3 and test["f1"] != test["start/f1"]  # or the wrong weights could pass
    assert abs(test["kl"]) > 1e-5 and abs(summary["before"]["kl"]) < 1e-5  # adapters start as the reference
    assert (test["original/f1"], test["reference/f1"], test["start/f1"]) == (0, 100, summary["before"]["f1"])
    assert test["reference/f1_gap"] == pytest.approx(test["f1"] - 100)
    assert test["reward"] == pytest.approx(1.1 * test["f1"] / 100 - 0.1)

    said = json.loads((tmp_path / f"predictions/test-{best}/coqa.json").read_text())
    assert [x.keys() for x in said] == [{"id", "turn_id", "answer"}] * 6
    right = [x["answer"] == row["answer"] for x, row in zip(said, SHIPS, strict=True)]
    assert 100 * np.mean(right) == pytest.approx(test["f1"])
    for sample in lines(tmp_path / "samples.jsonl")[:8]:
        assert sample["completion"].startswith(sample["question"][:3])
        assert sample["reward"] == pytest.approx(-0.1 if sample["answer"] == "no" else 1)
    assert lines(tmp_path / "metrics.jsonl")[0]["sampler_gap"] < 1e-4  # both read the token types


def test_subtracting_the_original_questions_reward_leaves_the_f1(monkeypatch):
    monkeypatch.setattr(ReaderReward, "answers", lambda self, turns, questions: questions)  # an echo
    settings = TaskSettings(RewritingSettings(subtract_original=True), ReaderSettings("tiny-random:bert"))
    rows = [
        {"prompt": "", "question": x, "passage": "", "history": [], "answers": ["rye"], "style": "coqa"}
        for x in ("rye", "oats", "rye", "oats")
    ]
    batch = Completions(rows, [""] * 4, ["rye", "rye", "oats", "rye"], [[1]] * 4)
    scores = score([Reward("reader", TASK.rewards["reader"](settings, "float32"))], batch, 1, TrainerState())
    assert scores.total == pytest.approx([0, 1.1, -1.1, 1.1]) and scores.metrics == {"f1": 75}


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "layout"), [("coqa", as_coqa), ("quac", as_quac)])
def test_a_reader_trains_and_its_export_answers_alike(tmp_path, kind, layout):
    rows, reader = layout("validation")[:1], {"window": 256, "overlap": 32}
    result = train(f"reader_{kind}", tmp_path, rows, reader=reader)
    assert result.summary["change"]["loss"] < -0.05
    asked, written = turns(rows[0]), lines(tmp_path / "predictions/test-3/turns.jsonl")
    reward = ReaderReward(str(tmp_path / "export"), ReaderSettings(**reader), "float32")
    assert len(reward.reader.windows(asked[0], "")) > 1
    assert_equal(reward.params, result.state.trained["reader"])
    answers = reward.answers(asked, [turn["question"] for turn in asked])
    assert answers == [x["answer"] for x in written]
    records = [turn | {"answer": answer} for turn, answer in zip(asked, answers, strict=True)]
    assert result.summary["test"]["f1"] == pytest.approx(metrics.score_records(records)["f1"].mean())
    if kind == "quac":
        [line] = lines(tmp_path / "predictions/test-3/quac.jsonl")
        assert (line["qid"][1], line["best_span_str"]) == ("validation_0_q#1", answers)
        assert len(line["yesno"]) == len(line["followup"]) == 5

    exported = {"model.name": tmp_path / "export", "reader": reader}
    again = train(f"reader_{kind}", tmp_path / "again", rows, **exported, **{"train.steps": 1})
    assert again.summary["before"] == pytest.approx(result.summary["after"], nan_ok=True)
    with pytest.raises(UserError, match=f"has the heads '{kind}'"):
        train(f"reader_{kind}", tmp_path / "other", rows, **exported, **{"reader.heads": "span"})


@pytest.mark.slow
def test_a_readers_validation_loss_is_its_training_loss(tmp_path):
    windows = {"window": 64, "overlap": 8}
    rows = [SHIPS[0] | {"history": [], "passage": SHIPS[0]["passage"][:70]}]
    result = train("reader_coqa", tmp_path, rows, reader=windows, **{"train.batch_size": 2})
    assert result.summary["before"]["loss"] == pytest.approx(
        lines(tmp_path / "metrics.jsonl")[0]["loss"], 1e-4
    )


@pytest.mark.slow
@pytest.mark.parametrize("name", ["ppo_rewrite_coqa", "reader_coqa"])
def test_resume_and_mesh(tmp_path, name):
    steady = {"optimizer.schedule": "constant", "evaluation.every": 1, "train.steps": 2}
    whole = train(name, tmp_path / "whole", **steady)
    sharded = train(name, tmp_path / "mesh", **steady, **{"mesh.data": 2, "mesh.fsdp": 2})
    assert_close(sharded.state.trained, whole.state.trained, 2e-3)
    train(name, tmp_path / "parts", **steady | {"train.steps": 1})
    assert_equal(train(name, tmp_path / "parts", **steady).state, whole.state)
    assert timeless_metrics(tmp_path / "parts") == timeless_metrics(tmp_path / "whole")


@pytest.mark.slow
@pytest.mark.parametrize("family", ["gpt2", "t5"])
def test_sft_hands_its_tokens_and_types_on_to_ppo_with_beams(tmp_path, family):
    model = {"name": f"tiny-random:{family}"} | ({"type_markers": ()} if family == "t5" else {})
    sft = train("sft_rewrite", tmp_path / "sft", model=model, **{"optimizer.warmup_steps": 0})
    prompt, ids = ["<speaker1>a<speaker2>b<speaker1>c<bos>"], [[[70, 71]]]
    loaded = Policy.from_pretrained(tmp_path / "sft/export")
    assert_close(loaded.eval(prompt, ids).logprobs, sft.policy.eval(prompt, ids).logprobs)
    model = {"name": tmp_path / "sft/export", "added_tokens": (), "type_markers": (), "adapter_width": None}
    ppo = train("ppo_rewrite_quac", tmp_path / "ppo", model=model, **{"generation.beams": 3})
    assert_close(ppo.policy.eval(prompt, ids).ref_logprobs, sft.policy.eval(prompt, ids).logprobs)
    assert ppo.summary["after"]["kl"] != 0


@pytest.mark.slow
@pytest.mark.parametrize("name", ["ppo_rewrite_coqa", "reader_coqa"])
def test_every_mode(tmp_path, name):
    ships = tmp_path / "ships.jsonl"
    ships.write_text("".join(json.dumps(row) + "\n" for row in SHIPS))
    # The data and sizes are those of the other tests, whose compiled programs it then reuses.
    fields = {"mesh.data": 1, "train.steps": 2, "train.batch_size": 4, "optimizer.schedule": "constant"}
    fields |= {"data.train": ships, "data.validation": shutil.copy(ships, tmp_path / "held_out.jsonl")}
    tmp_path /= "run"
    flags = [f"--config=configs/{name}.py:tiny", f"--workdir={tmp_path}"]
    flags += [f"--config.{field}={value}" for field, value in fields.items()]
    for mode in ("check", "train", "evaluate", "export", "generate"):
        assert main([*flags, f"--mode={mode}"]) == 2 * (mode == "generate" and name.startswith("reader"))
    after = json.loads((tmp_path / "summary.json").read_text())["after"]
    again = json.loads((tmp_path / "evaluation.json").read_text())
    assert {key: again[key] for key in after} == pytest.approx(after)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["sft_rewrite", "ppo_rewrite_quac", "reader_quac"])
def test_a_tiny_recipe_passes_the_check_on_its_own_data(one_device, tmp_path, name):
    assert main([f"--config=configs/{name}.py:tiny", f"--workdir={tmp_path}", "--mode=check"]) == 0


@pytest.mark.parametrize(
    "name, overrides, message",
    [
        ("ppo_rewrite_coqa", {"reader.name": None}, "reader.name must name"),
        ("ppo_rewrite_coqa", {"reader.name": "tiny-random:gpt2"}, "A reader is an encoder"),
        ("ppo_rewrite_coqa", {"task": "prompts"}, "belongs to the task 'rewriting'"),
        ("ppo_rewrite_coqa", {"evaluation.responses_per_prompt": 2}, "one answer per turn"),
        ("ppo_rewrite_coqa", {"rewriting.references": "builtin:pronouns/train"}, "has no rewrite of"),
        ("ppo_rewrite_coqa", {"model.added_tokens": ()}, "also goes in model.added_tokens"),
        ("sft_rewrite", {"model": {"added_tokens": (), "type_markers": ()}}, "lacks the rewriter's tokens"),
        ("sft_rewrite", {"model.name": "tiny-random:t5"}, "only GPT-2 reads token types"),
        ("sft_rewrite", {"reader.window": 99}, "reader.window is set, but the algorithm 'sft' does not"),
        ("sft_rewrite", {"rewriting.subtract_original": True}, "no effect without the reward 'reader'"),
        ("reader_coqa", {"reader.name": "x"}, "the reader to train is model.name"),
    ],
)
def test_mistakes(tmp_path, name, overrides, message):
    with pytest.raises(UserError, match=message):
        modes.evaluate(config_of(name, **overrides), tmp_path)
