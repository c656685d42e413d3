"""KTO's data and validation, and distillation by hand. `test_live_losses.py` compares both with TRL."""

import jax
import numpy as np
import pytest
from scipy.special import log_softmax
from support import PAIRS, PROMPTS, assert_close, grads_of, nudged, parts, small_config, train

from rlhf_jax import UserError, losses
from rlhf_jax.hf.export import export
from rlhf_jax.hf.pretrained import Pretrained
from rlhf_jax.run.prepare import prepare, set_up
from rlhf_jax.run.session import session
from rlhf_jax.sampling.rules import FORBIDDEN


def labelled(rows):
    return set_up(small_config("kto"), {"train": rows}, "train").data.splits["train"]


def test_kto_reads_labels_pairs_and_the_last_reply_of_a_chat():
    chat = [
        {"role": role, "content": text} for role, text in zip(["user", "assistant"] * 2, "qrst", strict=True)
    ]
    for rows, labels in [
        ([{"prompt": "a", "completion": "b", "label": x} for x in (0, True, 1.0, False)], [0, 1, 1, 0]),
        (PAIRS[:1], [1, 0]),
        ([{"messages": chat, "kto_tag": False}], [0]),
    ]:
        data = labelled(rows)
        assert data.batch(range(len(data))).numbers["label"].tolist() == labels
    assert data[0].row["prompt"] == chat[:3] and data[0].row["completion"] is None


@pytest.mark.parametrize(
    ("label", "message"), [(None, "no `label`"), ("false", "`label` is 'false'"), (-1, "is -1")]
)
def test_kto_refuses_an_unclear_label(tmp_path, label, message):
    with pytest.raises(UserError, match=message):
        train(tmp_path, {"train_data": [{"prompt": "a", "completion": "b", "label": label}]}, algorithm="kto")


def test_ktos_gap_has_the_standard_error_of_two_independent_means():
    ratios, labels = np.array([[3.0], [5], [7], [-1], [-2], [0]]), np.array([[1.0]] * 3 + [[0]] * 3)
    [evaluator] = set_up(small_config("kto", kto={"beta": 0.5}), {}, "evaluate").evaluators
    summarize = evaluator.summarize
    gap = summarize({"log_ratio": ratios, "label": labels})["score_gap"]
    assert (gap.value, gap.stderr) == pytest.approx((3, 0.5 * np.sqrt((8 + 2) / 9 * 6 / 5)))
    assert "score_gap" not in summarize({"log_ratio": ratios[:3], "label": labels[:3]})


@pytest.mark.parametrize("beta", [0.0, 0.5, 1.0])
def test_a_token_that_both_models_rule_out_changes_no_divergence(beta):
    student, teacher = np.random.default_rng(0).normal(size=(2, 5)).astype(np.float32)
    fn = jax.value_and_grad(lambda *x: losses.distillation_loss(*x, beta=beta))
    for out in (FORBIDDEN, -np.inf):
        loss, gradient = fn(*(np.append(x, np.float32(out)) for x in (student, teacher)))
        assert_close((loss, gradient[:5]), fn(student, teacher))


@pytest.mark.slow
def test_distillation_by_hand_with_a_wider_teacher_and_a_padded_output():
    teacher = {"teacher.name": "tiny-random:llama,hidden_size=64,vocab_size=272", "train.logits_chunk": 16}
    with parts(algorithm="distillation", **teacher, **{"generation.temperature": 0.5}) as p:
        trained = nudged(p.state.trained, 0.1)
        p.trainer.recompute_logprobs = True  # as in validation, which reports `teacher_kl`
        batch, _, metrics, _ = p.collect(p.state.replace(trained=trained))
        now = p.trainer.forward(p.frozen, trained, batch)
        student, teacher = (
            log_softmax(np.asarray(now.raw_logits(now.hidden(role), role), float)[..., :264] / 0.5, -1)
            for role in ("policy", "teacher")
        )
        expected = (np.exp(student) * (student - teacher)).sum(-1)
        assert grads_of(p, trained, batch, 2)[1]["loss"] == pytest.approx(
            expected[batch.mask].mean(), rel=1e-4
        )
        assert_close(metrics["teacher_kl"], np.mean(expected, -1, where=np.asarray(batch.mask)))
        assert batch.ref_logprobs is None and batch.mask.any(-1).all()


def test_a_teacher_with_another_vocabulary_is_refused_by_name(tmp_path):
    with pytest.raises(UserError, match="The teacher tiny-random:llama,vocab_size=21 has another vocabulary"):
        train(tmp_path, algorithm="distillation", teacher={"name": "tiny-random:llama,vocab_size=21"})


@pytest.mark.parametrize(
    ("algorithm", "fields", "message"),
    [
        ("kto", {"train.batch_size": 1}, "another row's completion"),
        ("distillation", {"teacher.name": None}, "teacher.name is empty"),
        ("distillation", {"kl.coef": 0.1}, "does not read it"),
        ("ppo", {"kl.importance_weighted": True}, "KL term in the loss"),
        ("ppo", {"rollout.dynamic_batches": 2, "generation.responses_per_prompt": 1}, "above 1"),
        ("grpo", {"grpo.cispo_cap": 5.0, "grpo.sequence_ratio": True}, "its own ratio"),
    ],
)
def test_conflicts(algorithm, fields, message):
    config = small_config(algorithm, **fields)
    with pytest.raises(UserError, match=message), session(config):
        set_up(config, {}, "train")


def test_the_best_student_is_the_one_closest_to_its_teacher():
    config = small_config("distillation", evaluation={"every": 1, "best_metric": "teacher_kl"})
    assert prepare(config, {"train": PROMPTS, "validation": PROMPTS}).loop.selection.lower_is_better


def test_a_student_without_a_chat_template_takes_the_teachers(tmp_path):
    teacher = Pretrained("tiny-random:llama")
    teacher.tokenizer.chat_template = "{% for x in messages %}<{{ x.content }}>{% endfor %}"
    export(teacher, teacher.load(), tmp_path / "teacher")
    rows = [{"prompt": [{"role": "user", "content": "q"}]}]
    config = small_config("distillation", teacher={"name": str(tmp_path / "teacher")})
    [example] = set_up(config, {"train": rows}, "train").data.splits["train"].items
    assert teacher.tokenizer.decode(example.prompt) == "<q>"
