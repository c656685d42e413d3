"""A tool-use task: questions about a staff directory, which can be answered only by calling the tools.

Each directory entry is a hash of the person's name, so the model cannot guess it.
"""

import itertools
import random
import re
import zlib
from typing import Any

from rlhf_jax.data.layouts import Row

_FIRST = "Ada Ben Cleo Dev Eva Finn Gus Hana Ivo Jo Kai Lena Max Nia Omar Pia Raj Sam Tess Uma".split()  # noqa: SIM905
_LAST = "Adams Baker Chen Diaz Evans Fox Gray Hill Ito Jones Khan Lee Moss Novak Ortiz Park".split()  # noqa: SIM905
_QUESTIONS = {
    "room": ("Which room is {} in?", "In what room does {} work?", "Tell me the room of {}."),
    "phone": ("How do I phone {}?", "What is the phone extension of {}?", "Tell me the phone of {}."),
    "pay": ("What do we pay {} a day?", "What is the daily pay of {}?", "Tell me the pay of {}."),
}


def room(name: str) -> int:
    """Room number.

    Args:
        name: A person.
    """
    return _entry("room", name)


def phone(name: str) -> int:
    """Phone number.

    Args:
        name: A person.
    """
    return _entry("phone", name)


def pay(name: str) -> int:
    """Daily pay.

    Args:
        name: A person.
    """
    return _entry("pay", name)


TOOLS = (room, phone, pay)


def _entry(kind: str, name: str) -> int:
    first, _, last = str(name).partition(" ")
    if first not in _FIRST or last not in _LAST:
        raise ValueError("Nobody has that name.")
    return 100 + zlib.crc32(f"{kind} {name}".encode()) % 900


def questions(split: str) -> list[Row]:
    """Returns 768 training or 96 validation questions. The two splits ask about different people."""
    draw = random.Random(0).random  # unlike `choice()`, `random()` is stable across Python versions
    people = sorted(map(" ".join, itertools.product(_FIRST, _LAST)), key=lambda _: draw())
    rows = []
    for name, (kind, forms) in itertools.product(
        people[64:] if split == "train" else people[:32], _QUESTIONS.items()
    ):
        prompt = [{"role": "user", "content": forms[int(draw() * len(forms))].format(name)}]
        rows.append({"prompt": prompt, "name": name, "solution": _entry(kind, name)})
    return sorted(rows, key=lambda _: draw())


def demonstrations(split: str) -> list[Row]:
    """Returns SFT chats that teach only the format: each calls a random tool and reports the result."""
    from transformers.utils import get_json_schema

    draw, schemas, rows = random.Random(1).random, list(map(get_json_schema, TOOLS)), []
    for row in questions(split):
        tool = TOOLS[int(draw() * len(TOOLS))]
        call = {"type": "function", "function": {"name": tool.__name__, "arguments": {"name": row["name"]}}}
        completion: list[dict[str, Any]] = [
            {"role": "assistant", "content": "", "tool_calls": [call]},
            {"role": "tool", "name": tool.__name__, "content": str(tool(row["name"]))},
            {"role": "assistant", "content": f"It is {tool(row['name'])}."},
        ]
        rows.append({"prompt": row["prompt"], "completion": completion, "tools": schemas})
    return rows


def correct(completions: list, solution: list) -> list[float]:
    """Scores 1 if the episode ends with an assistant message whose only number is the solution."""
    finals = (messages[-1] for messages in completions)
    numbers = (re.findall(r"\d+", x["content"]) if x["role"] == "assistant" else [] for x in finals)
    return [float(stated == [str(expected)]) for stated, expected in zip(numbers, solution, strict=True)]
