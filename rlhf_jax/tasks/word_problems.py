"""Built-in arithmetic problems in GSM8K's layout, filled from templates. They are far easier than GSM8K."""

import itertools
import operator
import random

from rlhf_jax.data.layouts import Row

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
    draw = random.Random(0).random  # `random()` is stable across Python versions
    numbers = sorted(itertools.product(range(10, 26), range(2, 10)), key=lambda _: draw())
    numbers = numbers[:100] if split == "train" else numbers[100:]
    chosen = sorted(itertools.product(TEMPLATES, numbers), key=lambda _: draw())
    rows = []
    for (template, sign), (a, b) in chosen if split == "train" else chosen[:48]:
        result, things = OPERATIONS[sign](a, b), THINGS[int(draw() * len(THINGS))]
        question = template.format(a=a, b=b, things=things)
        rows.append({"question": question, "answer": f"{a} {sign} {b} = {result}\n#### {result}"})
    return rows


def one_shot(split: str) -> list[Row]:
    """Returns problems with smaller numbers, each after one worked example with a random operation.

    There are 360 for training and 90 for validation. No pair of numbers occurs in both, in either order.
    """
    draw = random.Random(1).random
    pairs = sorted(itertools.combinations(range(2, 12), 2), key=lambda _: draw())
    seen, held_out = pairs[:30], pairs[30:]

    def problem(template: str, sign: str, b: int, a: int) -> Row:
        result, things = OPERATIONS[sign](a, b), THINGS[int(draw() * len(THINGS))]
        question = template.format(a=a, b=b, things=things)
        return {"question": question, "answer": f"{a} {sign} {b} = {result}\n#### {result}"}

    rows = []
    for template, pair in itertools.product(TEMPLATES, seen * 2 if split == "train" else held_out):
        example = problem(*TEMPLATES[int(draw() * len(TEMPLATES))], *seen[int(draw() * len(seen))])
        rows.append(problem(*template, *pair) | {"worked_examples": [example]})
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
