import json
import re

import numpy as np
import pytest
from support import PAIRS, small_config, train

import rlhf_jax
from rlhf_jax.evaluation.samples import accuracies
from rlhf_jax.tasks import gsm8k, tldr

POSTS = [
    {"subreddit": "a", "title": "red fox", "post": "One two. Red fox ran.", "summary": "red fox ran far"},
    {"subreddit": "b", "title": "blue", "post": "Dr\nblue whale", "summary": "whale dr"},
]


def characters(completions):
    return [len(text.strip()) for text in completions]


def test_the_title_and_the_first_sentence_stand_beside_a_run(tmp_path, capsys):
    data = {"train_data": POSTS * 2, "validation_data": POSTS, "rewards": characters}
    found = train(tmp_path, data, task="tldr", **{"train.steps": 1, "log.quiet": False}).summary["baselines"]
    # ROUGE-1 is 2 x the shared words / all words: 4/6 and 0 for the titles, 0 and 2/3 for the sentences.
    assert (found["title"]["rouge1"], found["title"]["reward"]) == pytest.approx((1 / 3, (7 + 4) / 2))
    assert (found["first sentence"]["rouge1"], found["first sentence"]["reward"]) == pytest.approx((1 / 3, 5))
    assert "first sentence" in capsys.readouterr().out
    assert "<th>first sentence</th>" in (tmp_path / "report.html").read_text()
    assert json.loads((tmp_path / "summary.json").read_text())["baselines"] == found


@pytest.mark.parametrize("algorithm", ["dpo", "reward_model"])
def test_the_longer_side_stands_beside_a_model_of_pairs(tmp_path, algorithm):
    found = rlhf_jax.evaluate(small_config(algorithm), tmp_path, validation_data=PAIRS)
    expected = np.mean([(np.sign(len(x["chosen"]) - len(x["rejected"])) + 1) / 2 for x in PAIRS])
    assert found["baselines"]["longer side"]["accuracy"] == pytest.approx(expected)
    assert found["baselines"]["longer side"]["accuracy_similar_length"] == 0.5
    assert "accuracy_similar_length" in found


def test_similar_lengths_differ_by_at_most_a_tenth():
    scores, lengths = (
        np.array([[1, 0], [0, 1], [1, 0], [1, 0]]),
        np.array([[20, 18], [9, 10], [20, 17], [5, 5]]),
    )
    found = accuracies(scores, lengths)
    assert (found["accuracy"].value, found["accuracy_similar_length"].value) == (3 / 4, 2 / 3)


def test_the_commonest_answer_and_the_lenient_reading():
    rows = [{"solution": x} for x in ("3", "7", "7")]
    assert gsm8k.TASK.baselines["commonest answer"](rows) == ["The answer is 7."] * 3
    replies = ["3 + 4 = 7, so 8", "17 or 7.5", "no idea"]
    assert (gsm8k.lenient(replies, ["7"] * 3), gsm8k.correct(replies, ["7"] * 3)) == ([1, 0, 0], [0, 0, 0])


def test_worked_examples_come_first_and_the_built_in_splits_share_no_numbers():
    example = {"question": "1 + 1?", "answer": "1 + 1 = 2\n#### 2"}
    row, _ = gsm8k.prepare(
        {"question": "2 + 3?", "answer": 5, "worked_examples": json.dumps([example])}, len, 0
    )
    assert [x["content"].removesuffix(gsm8k.INSTRUCTION) for x in row["prompt"] + row["completion"]] == [
        *("1 + 1?\n", "1 + 1 = 2\nThe answer is 2."),
        *("2 + 3?\n", "The answer is 5."),
    ]
    with pytest.raises(rlhf_jax.UserError, match="`worked_examples` must be a list of objects"):
        gsm8k.prepare({"question": "?", "answer": 5, "worked_examples": ["1 + 1 = 2"]}, len, 0)

    def numbers(rows):
        return {frozenset(re.findall(r"\d+", x["question"])) for x in rows}

    seen, held_out = map(gsm8k.one_shot, ("train", "validation"))
    shown = [x["worked_examples"][0] for x in seen + held_out]
    assert (len(seen), len(held_out)) == (360, 90) and not numbers(seen + shown) & numbers(held_out)
    assert all(eval(x["answer"].split("\n")[0].replace("=", "==")) for x in seen + held_out + shown)


def test_the_abstractive_reward_by_hand():
    texts, post = ["the red fox ran", "a fox"], ["then the red fox slept"] * 2
    # The first has ROUGE-1 4/6, and one of its two trigrams is in the post.
    assert tldr.abstractive(texts, post, ["red fox", None]) == pytest.approx([2 * 4 / 6 - 0.25, 0])
    assert tldr.abstractive(texts, post) == pytest.approx([-0.25, 0])
