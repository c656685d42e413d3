"""Arithmetic word problems in the layout of GSM8K (Cobbe et al. 2021), with answers checked by rule.

The built-in problems are filled in from templates, and are far easier than GSM8K.
"""

import itertools
import operator
import random
import re
import statistics
from collections.abc import Callable, Sequence
from decimal import Decimal
from typing import TypeVar

from rlhf_jax.data.conversations import parsed
from rlhf_jax.data.layouts import Row
from rlhf_jax.errors import UserError
from rlhf_jax.rewards.text import said
from rlhf_jax.tasks.task import Task

T = TypeVar("T")
INSTRUCTION = 'End your reply with "The answer is" and the number.'
# Matches a number. A "-" is its sign unless it follows ")" or an ASCII word character, as in "5-3".
_NUMBER = (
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
    """Scores 1 if the last "The answer is N" or "#### N" (failing that, the last number) is correct."""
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
    """Scores 1 if the reply stops after its first "The answer is N" or "#### N".

    Scores 0.5 if more text follows, and 0 if the reply has neither phrase.
    """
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


THINGS = ("apples", "pencils", "stamps", "marbles", "books", "coins", "shells", "tickets")
TEMPLATES = (
    ("A box holds {a} {things}, and {b} more are put in. How many {things} does it hold now?", "+"),
    ("One shelf has {a} {things} and another has {b}. How many {things} are there in all?", "+"),
    ("A shop had {a} {things} and sold {b}. How many {things} are left?", "-"),
    ("One class has {a} {things} and another has {b}. How many more does the first have?", "-"),
    ("There are {b} bags with {a} {things} in each. How many {things} are there?", "*"),
    ("A club gets {a} {things} a day. How many {things} does it get in {b} days?", "*"),
)
OPERATIONS = {"+": operator.add, "-": operator.sub, "*": operator.mul}


def problems(split: str) -> list[Row]:
    """Returns 600 training or 48 validation problems. No pair of numbers occurs in both splits."""
    draw = random.Random(0).random  # unlike `choice()`, `random()` is stable across Python versions
    numbers = sorted(itertools.product(range(10, 26), range(2, 10)), key=lambda _: draw())
    numbers = numbers[:100] if split == "train" else numbers[100:]
    chosen = sorted(itertools.product(TEMPLATES, numbers), key=lambda _: draw())
    chosen = chosen if split == "train" else chosen[:48]
    return [_fill(*template, a, b, draw) for template, (a, b) in chosen]


def _fill(template: str, sign: str, a: int, b: int, draw: Callable[[], float]) -> Row:
    result = OPERATIONS[sign](a, b)
    question = template.format(a=a, b=b, things=_choice(THINGS, draw))
    return {"question": question, "answer": f"{a} {sign} {b} = {result}\n#### {result}"}


def _choice(options: Sequence[T], draw: Callable[[], float]) -> T:
    return options[int(draw() * len(options))]


def one_shot(split: str) -> list[Row]:
    """Returns word problems on the numbers 2 to 11, each preceded by a randomly chosen worked example.

    There are 360 for training and 90 for validation. No pair of numbers occurs in both, in either order.
    """
    draw = random.Random(1).random
    pairs = [(a, b) for b, a in itertools.combinations(range(2, 12), 2)]
    pairs.sort(key=lambda _: draw())
    seen, held_out = pairs[:30], pairs[30:]
    rows = []
    for template, pair in itertools.product(TEMPLATES, seen * 2 if split == "train" else held_out):
        example = _fill(*_choice(TEMPLATES, draw), *_choice(seen, draw), draw)
        rows.append(_fill(*template, *pair, draw) | {"worked_examples": [example]})
    return sorted(rows, key=lambda _: draw())


def labelled_chats(split: str) -> list[Row]:
    """Returns the problems as chats. Every second reply uses a wrong operation and has a false `label`."""
    rows = []
    for i, row in enumerate(problems(split)):
        a, sign, b, *_ = row["answer"].split()
        used = [other for other in OPERATIONS if other != sign][i // 2 % 2] if i % 2 else sign
        reply = f"The answer is {a} {used} {b} = {OPERATIONS[used](int(a), int(b))}."
        messages = [{"role": "user", "content": row["question"]}, {"role": "assistant", "content": reply}]
        rows.append({"messages": messages, "label": used == sign})
    return rows
