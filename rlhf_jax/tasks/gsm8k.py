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
_NUMBER = (  # `(?a:` is for scripts without spaces, where a letter before a minus sign is not a variable
    r"(?a:(?:(?<![\w)])[-\u2212])?\$?"
    r"(?:[0-9]{1,3}(?:,[0-9]{3})+(?![0-9])|[0-9]+|(?<![\w.])(?=\.[0-9]))(?:\.[0-9]+)?)"
)
_FINAL = re.compile(rf"(?:[Tt]he answer is:?|####)[\s*]*({_NUMBER})")


def prepare(row: Row, count_tokens: Callable[[str], int], limit: int) -> tuple[Row, bool]:
    """Asks the question in a chat, after any `worked_examples`, and adds `solution`, the answer's number."""
    given = row["prompt"] if isinstance(row.get("prompt"), list) and row.get("system") else []
    messages = [message for message in given if message["role"] == "system"]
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
    """1 if the last stated answer is the solution; if none is stated, the last number is used instead."""
    scores = []
    for text, expected in zip(map(said, completions), solution, strict=True):
        found = _FINAL.findall(text) or re.findall(_NUMBER, text)
        scores.append(float(bool(found) and _value(found[-1]) == _value(expected)))
    return scores


def lenient(completions: list, solution: list) -> list[float]:
    """1 if the solution is any number in the reply. No reading of the reply could find more right answers."""
    numbers = (map(_value, re.findall(_NUMBER, text)) for text in map(said, completions))
    return [float(_value(expected) in found) for found, expected in zip(numbers, solution, strict=True)]


def formatted(completions: list) -> list[float]:
    """0.5 for stating an answer as asked, and 1 for doing so once, at the end."""
    scores = []
    for text in map(said, completions):
        found = _FINAL.search(text)
        scores.append(0.0 if not found else 0.5 if text[found.end() :].strip(" .*\n") else 1.0)
    return scores


def _value(number: str) -> Decimal:
    return Decimal(re.sub(r"[$,]", "", number).replace("\N{MINUS SIGN}", "-"))


def _commonest(rows: Sequence[Row]) -> list[str]:
    """The best constant guess for these very rows."""
    return [f"The answer is {statistics.mode(row['solution'] for row in rows)}."] * len(rows)


TASK = Task(prepare, {"lenient": lenient}, baselines={"commonest answer": _commonest})
