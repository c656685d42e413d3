"""Arithmetic word problems in the layout of GSM8K (Cobbe et al. 2021), with answers checked by rule."""

import re
import statistics
from collections.abc import Callable, Sequence
from decimal import Decimal

from rlhf_jax.data.conversations import parsed
from rlhf_jax.data.layouts import Row
from rlhf_jax.errors import UserError
from rlhf_jax.rewards.text import said
from rlhf_jax.tasks.task import Task

INSTRUCTION = 'End your reply with "The answer is" and the number.'
_NUMBER = (  # ASCII mode, `(?a:`: in scripts without spaces, a minus sign may directly follow a letter
    r"(?a:(?:(?<![\w)])[-\u2212])?\$?"
    r"(?:[0-9]{1,3}(?:,[0-9]{3})+(?![0-9])|[0-9]+|(?<![\w.])(?=\.[0-9]))(?:\.[0-9]+)?)"
)
_FINAL = re.compile(rf"(?:[Tt]he answer is:?|####)[\s*]*({_NUMBER})")


def prepare(row: Row, count_tokens: Callable[[str], int], limit: int) -> tuple[Row, bool]:
    """Builds a chat from any `worked_examples` and the question, and adds the final number as `solution`."""
    prompt = row["prompt"] if isinstance(row.get("prompt"), list) and row.get("system") else []
    messages = [message for message in prompt if message["role"] == "system"]
    examples = parsed(row.get("worked_examples") or [], "`worked_examples`")
    if not (isinstance(examples, list) and all(isinstance(x, dict) for x in examples)):
        raise UserError("`worked_examples` must be a list of objects with `question` and `answer`.")
    for problem in [*examples, row]:
        question, reply, solution = _problem(problem)
        messages += [{"role": "user", "content": question}, {"role": "assistant", "content": reply}]
    return row | {"prompt": messages[:-1], "completion": messages[-1:], "solution": solution}, False


def _problem(row: Row) -> tuple[str, str, str]:
    if row.get("question") is None or row.get("answer") is None:
        raise UserError(f"a GSM8K row needs `question` and `answer`; its columns are {list(row)}.")
    if not isinstance(row["question"], str):
        raise UserError(f"`question` is {row['question']!r:.40}, not a text.")
    work, _, solution = (part.strip() for part in str(row["answer"]).rpartition("####"))
    if not re.fullmatch(_NUMBER, solution):
        raise UserError(f"`answer` must be a number or end in `#### number`, but ends in {solution[-40:]!r}.")
    reply = f"{re.sub(r'<<[^<>]*>>', '', work)}\nThe answer is {solution}.".strip()
    return f"{row['question']}\n{INSTRUCTION}", reply, solution


def correct(completions: list, solution: list) -> list[float]:
    """Scores 1 if the last stated answer equals the solution. If none is stated, uses the last number."""
    scores = []
    for text, expected in zip(map(said, completions), solution, strict=True):
        answers = _FINAL.findall(text) or re.findall(_NUMBER, text)
        scores.append(float(bool(answers) and _value(answers[-1]) == _value(expected)))
    return scores


def lenient(completions: list, solution: list) -> list[float]:
    """Scores 1 if any number in the reply equals the solution: an upper bound for any answer parser."""
    numbers = (map(_value, re.findall(_NUMBER, text)) for text in map(said, completions))
    return [float(_value(expected) in stated) for stated, expected in zip(numbers, solution, strict=True)]


def formatted(completions: list) -> list[float]:
    """Scores 0.5 for an answer in the requested format, or 1 if it appears once and ends the reply."""
    scores = []
    for text in map(said, completions):
        match = _FINAL.search(text)
        scores.append(0.0 if not match else 0.5 if text[match.end() :].strip(" .*\n") else 1.0)
    return scores


def _value(number: str) -> Decimal:
    return Decimal(re.sub(r"[$,]", "", number).replace("\N{MINUS SIGN}", "-"))


def _commonest(rows: Sequence[Row]) -> list[str]:
    """Answers every row with the most common solution among `rows`, which is the best constant guess."""
    return [f"The answer is {statistics.mode(row['solution'] for row in rows)}."] * len(rows)


TASK = Task(prepare, {"lenient": lenient}, baselines={"commonest answer": _commonest})
