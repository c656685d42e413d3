"""The built-in TL;DR posts, which are model-written, and preference pairs that rules make from them."""

import json
import random
import re
from pathlib import Path

from rlhf_jax.data.layouts import Row


def posts(split: str) -> list[Row]:
    lines = (Path(__file__).parent / "data" / "tldr" / f"{split}.jsonl").read_bytes().splitlines()
    return [json.loads(line) for line in lines]


def pairs(split: str) -> list[Row]:
    """A post's own summary against four flawed ones, of which some are shorter and some longer."""
    rows, made = posts(split), []
    for i, row in enumerate(rows):
        words, draw = (
            row["summary"].split(),
            random.Random(i).random,
        )  # `random()` is the same in every Python
        half, other = words[: len(words) // 2], rows[(i + 1 + int(draw() * (len(rows) - 1))) % len(rows)]
        sentences = re.split(r"(?<=[.?!])\s+", row["post"])
        flawed = {
            "off topic": other["summary"],
            "cut short": " ".join(words[: 2 + int(draw() * (len(words) - 4))]),
            "repetitive": " ".join(half + half[-3:] * (2 + int(draw() * 3))) + ".",
            "copied": " ".join(sentences[(start := int(draw() * (len(sentences) - 1))) : start + 2]),
        }
        made += [
            row | {"chosen": f" {row['summary']}", "rejected": f" {text}", "flaw": flaw}
            for flaw, text in flawed.items()
        ]
    return made
