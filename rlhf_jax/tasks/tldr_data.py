"""Preference pairs that rules make from the built-in TL;DR posts."""

import random
import re

from rlhf_jax.data.layouts import Row
from rlhf_jax.tasks.task import shipped_rows


def pairs(split: str) -> list[Row]:
    """A post's own summary against four flawed ones, of which some are shorter and some longer."""
    rows, made = shipped_rows("tldr", split), []
    for i, row in enumerate(rows):
        words = row["summary"].split()
        draw = random.Random(i).random  # the one method that is the same in every Python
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
