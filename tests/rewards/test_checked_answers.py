"""The rewards `math` and `reasoning_gym`, and reasoning-gym's data."""

import importlib.util
import os
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from fractions import Fraction
from pathlib import Path

import pytest
from support import lines, small_config

import rlhf_jax
from rlhf_jax import UserError
from rlhf_jax.main import main
from rlhf_jax.rewards import answers, gym
from rlhf_jax.rewards.answers import math_reward

RIGHT = [
    ("0.5", r"So we get $\boxed{\frac{1}{2}}$."),
    (r"\frac12", "The answer is 1/2."),
    (18, "She has 9 * 2 of them.\nSo she has 18 apples."),
    (18, "The answer is **18**.\nI hope that 2 steps were enough."),
    (18, "It costs $18."),
    (-3, "<answer>4</answer> No: <answer> -3 </answer>"),
    ("2 + 3 = 5 thousand\n#### 5,000", "5000"),
    (r"Expanding gives \boxed{x^2+2x+1}.", r"The result is \((x+1)^2\)."),
    (r"\{1, 2\}", r"\boxed{2, 1}"),
    (18, "**Final Answer:**\n18"),
    (18, "**Answer**: 18"),
    (18, "The answer is:\n\\[\n18\n\\]"),
    (18, "#### Step 1\nAdd 9 and 9.\n#### Step 2\nSo she has 18."),
    (-5, "It is \N{MINUS SIGN}5."),
    (1e-5, "0.00001"),
    (7, "First \\boxed{6}, which is wrong.\nSo \\boxed{7}."),
    (18, r"\boxed{18 \text{ dollars}} in 2 days"),
    (18, r"\boxed{18 \text{ m s^{-1}}}"),
    (r"18 \text{ cm}^2", r"\boxed{\text{18}}"),
    ("1, 2", r"\boxed{1 \text{ or } 2 \text{ eggs}}"),
    (r"2 \text{ hours } 30 \text{ minutes}", r"\boxed{2 \text{ hours } 30 \text{ minutes}}"),
]
NOT_18 = [
    *("", "180", "-18", "18x", "x + 18", r"\sqrt{18}", "The answer is 18 or 19.", "17, 18", "It is 19 or 18"),
    *(r"\boxed{18} or \boxed{19}", r"\boxed{19} or \boxed{18}", "18\nThe answer is 19."),
    *(r"**Answer:** \[18\] or \[19\]", "It is \N{MINUS SIGN}18."),
    *(r"\boxed{18 \text{ or 19}}", r"\boxed{18\mathrm{~or~19}}", r"\boxed{18 \mbox{ (or more)}}"),
    *(r"\boxed{18 \text{ to } 19 \text{ eggs}}", r"\boxed{18 \text{ or } 19}", r"So $18 \textbf{ or 19}$"),
]
WRONG = [(18, x) for x in NOT_18]


def test_only_a_final_answer_that_equals_the_reference_is_right():
    references, texts = zip(*RIGHT, *WRONG, (None, "1"), ("", "1"), strict=True)
    with ThreadPoolExecutor() as thread:  # math-verify's own time limits work only on the main thread
        scores = thread.submit(math_reward, texts, references).result()
    expected = [1] * len(RIGHT) + [0] * len(WRONG) + [None, None]
    assert list(zip(texts, scores, strict=True)) == list(zip(texts, expected, strict=True))


@pytest.mark.hub
def test_boxed_answers_get_the_scores_of_trl():
    from trl.rewards import accuracy_reward

    values = ["2", "-2", "0.5", r"\dfrac{1}{2}", r"2\pi i", r"\sqrt{8}", r"2\sqrt{2}", r"\infty", "(0, 1]"]
    solutions = [f"${x}$" for x in values for _ in values]
    replies = [
        [{"role": "assistant", "content": f"So\n\\[\n\\boxed{{{x}}}\n\\]"}] for x in values * len(values)
    ]
    scores = math_reward(replies, solutions)
    assert scores == accuracy_reward(replies, solutions) and sum(scores) == len(values) + 4


def rows_of(task, split="train", size=3):
    return gym.gym_rows(f"reasoning_gym:{task}:size={size}", split)


def scores_of(row, *texts):
    return gym.gym_reward(texts, [row["gym_task"]] * len(texts), [row["gym_index"]] * len(texts))


def test_a_sum_is_right_if_it_is_the_whole_answer():
    for row in rows_of("chain_sum"):
        total = eval(re.search(r": ([-+\d ]+) =", row["prompt"][0]["content"])[1])
        assert scores_of(row, f"So <answer>{total}</answer>", f" {total}.0\n", row["completion"]) == [1] * 3
        assert scores_of(row, f"<answer>{total} or 0</answer>", f"{total}1", f"Is it {total}?", "") == [0] * 4
    assert gym.gym_reward(["1"], [None], [None]) == [None]


@pytest.mark.parametrize(
    "task", ["game_of_life_halting", "gsm_symbolic", "puzzle24", "fraction_simplification"]
)
def test_lenient_scorers_do_not_pass_wrong_answers(task):
    [row] = rows_of(task, size=1)
    right = answers.tagged(row["completion"])
    assert scores_of(row, right, f"{right} or 5", "6*4*1*1") == [1, 0, 0]


@pytest.mark.parametrize(
    ("task", "also_right", "wrong"),
    [
        ("coin_flip", lambda x: str(Fraction(x)), lambda x: x[0]),
        ("complex_arithmetic", lambda x: x.replace(" ", ""), lambda _: "nan"),
        ("number_sorting", lambda x: x.replace("'", ""), lambda x: re.sub(r"'.*?'", "NaN", x)),
        ("number_sorting", lambda x: x.replace("'", '"'), lambda x: re.sub(r"\.\d+", "", x)),
        ("knights_knaves", str.lower, lambda x: f"{x.lower()} Or perhaps not."),
        ("time_intervals:task_types=['date']", lambda x: x.split()[0], lambda x: x.replace("days", "or 7")),
        ("fraction_simplification", lambda x: x.strip("$"), lambda x: x.strip("$") + " or 1"),
        ("puzzle24", lambda x: f"({x})", lambda x: f"({x.replace('*', '+')}) * (x - x)" + " + x/x" * 24),
    ],
)
def test_a_scorer_keeps_its_other_right_forms_but_not_its_loopholes(task, also_right, wrong):
    rows = rows_of(task, size=4)
    row, right = max(((x, answers.tagged(x["completion"])) for x in rows), key=lambda pair: len(pair[1]))
    assert scores_of(row, also_right(right), wrong(right)) == [1, 0]


@pytest.mark.parametrize("task", ["countdown", "puzzle24", "polynomial_multiplication", "simple_integration"])
def test_another_form_of_a_formula_is_right(task):
    [row] = rows_of(task, size=1)
    assert scores_of(row, f"({answers.tagged(row['completion'])})") == [1]


def test_no_scorer_runs_an_answer(tmp_path):
    library = Path(importlib.util.find_spec("reasoning_gym").origin).parent
    calls = re.compile(r"\b(eval|exec|parse_expr|sympify)\(answer")
    tasks = {file.stem for file in library.rglob("*.py") if calls.search(file.read_text())}
    assert len(tasks) == 9
    for task in tasks:
        assert scores_of(rows_of(task, size=1)[0], f"open({str(tmp_path / task)!r}, 'w')") == [0]
    assert not os.listdir(tmp_path)


def test_splits_share_no_question_even_in_a_task_with_few():
    task = "chain_sum:max_terms=2:max_digits=1"  # 200 different sums
    splits = [rows_of(task, split, 500) for split in ("train", "validation", "test")]
    questions = [row["prompt"][0]["content"] for rows in splits for row in rows]
    assert all(splits) and len(questions) == len(set(questions)) == 200


@pytest.mark.parametrize(
    "task",
    [
        *("chain_sums", "chain_sum:terms=2", "chain_sum:min_terms=0", "chain_sum:2", "chain_sum:seed=None"),
        *("chain_sum:size=0", "basic_arithmetic:operators=['/']", "composite:datasets=[1]", "codeio"),
    ],
)
def test_a_wrong_task_or_option_is_refused(task):
    with pytest.raises(UserError, match=re.escape(f"reasoning_gym:{task}")):
        gym.gym_rows(f"reasoning_gym:{task}", "train")


def test_a_source_without_a_task_is_refused():
    with pytest.raises(UserError, match="Check the task's name"):
        gym.gym_rows("reasoning_gym", "train")


def test_no_problem_has_an_empty_answer():
    rows = [row for split in ("train", "validation", "test") for row in rows_of("ab", split, 30)]
    assert all(answers.tagged(row["completion"]) for row in rows)


@pytest.mark.slow
def test_an_endless_answer_scores_0_and_a_new_process_has_the_same_problems():
    [row] = before = rows_of("countdown", size=1)
    assert scores_of(row, "9**9**9**9", row["completion"]) == [0, 1]
    assert rows_of("countdown", size=1) == before


@pytest.mark.slow
def test_an_interrupt_ends_a_script_whose_problems_are_slow_to_generate():
    script = """
import signal
from rlhf_jax.rewards.gym import gym_rows

signal.signal(signal.SIGALRM, signal.default_int_handler)
signal.alarm(2)
gym_rows("reasoning_gym:knight_swap", "train")
"""
    child = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, timeout=60)
    assert "KeyboardInterrupt" in child.stderr


@pytest.mark.slow
def test_a_task_trains_from_the_command_line_without_a_recipe(one_device, tmp_path):
    flags = {"algorithm": "grpo", "model.name": "tiny-random:llama", "reward.functions": "reasoning_gym"}
    flags |= dict.fromkeys(["data.train", "data.validation"], "reasoning_gym:chain_sum:size=8")
    flags |= {"train.steps": 1, "generation.max_new_tokens": 2}
    assert main([f"--workdir={tmp_path}", *(f"--config.{name}={x}" for name, x in flags.items())]) == 0
    assert lines(tmp_path / "metrics.jsonl")[0]["unscored"] == 0
    assert main([f"--workdir={tmp_path}", "--mode=evaluate"]) == 0


@pytest.mark.slow
def test_rows_of_several_tasks_are_each_scored_by_their_own_checker():
    rows = [*rows_of("chain_sum", size=2), *rows_of("count_bits", size=1)]
    rows.append({"prompt": [{"role": "user", "content": "1 + 1?"}], "answer": 2, "completion": "It is 2."})
    config = small_config("grpo", evaluation={"win_rate": True})
    results = rlhf_jax.evaluate(config, validation_data=rows, rewards=["reasoning_gym", "math"])
    assert results["reference_reward"] == 1 and results["reward/math"] == 0
