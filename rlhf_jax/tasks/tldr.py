"""Summarising Reddit posts, in the query format of Stiennon et al. (2020)."""

import bisect
import random
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from rlhf_jax.data.encoding import Dropped
from rlhf_jax.data.layouts import Row
from rlhf_jax.errors import UserError
from rlhf_jax.rewards.text import ROUGE_KINDS, Rouge, plain, said, split_words
from rlhf_jax.tasks.task import Task, shipped_rows

TEMPLATE = "SUBREDDIT: r/{subreddit}\n\nTITLE: {title}\n\nPOST: {post}\n\nTL;DR:"
FIELDS = ("subreddit", "title", "post")
_QUERY = re.compile(r"(SUBREDDIT: [^\n]*\n+TITLE: ([^\n]*)\n+POST: )(.*?)(\n\n?TL;DR: ?)\Z", re.DOTALL)


def cut_post(post: str, fits: Callable[[str], bool]) -> str:
    """OpenAI's rule: until the post fits, cut before its last line break, or else drop a character."""
    if fits(post):
        return post
    size = 4096
    while size < len(post) and fits(post[:size]):
        size *= 2
    post = post[: 2 * size]  # of a huge post, only the start can matter
    # Applied naively, the rule tokenises once per dropped character. More words never give fewer tokens, so
    # bisection finds a word beyond which nothing fits; two more words are a margin for unusual tokenizers.
    ends = [match.end() for match in re.finditer(r"\S{1,32}", post)]
    beyond = bisect.bisect_left(ends, True, key=lambda end: not fits(post[:end])) + 2
    longest = ends[beyond] if beyond < len(ends) else len(post)
    for length in _lengths(post):
        if length <= longest and fits(post[:length]):
            return post[:length]
    raise Dropped("its query exceeds data.max_prompt_length even without the post")


def _lengths(post: str) -> Iterator[int]:
    length = len(post)
    while (line_break := post.rfind("\n", 0, length)) >= 0:
        yield (length := line_break)
    yield from reversed(range(length))


def prepare(row: Row, count_tokens: Callable[[str], int], limit: int) -> tuple[Row, bool]:
    """Takes a raw post or a `prompt`. Adds `shown_text`: the title and the post as cut."""
    if row.get("prompt") is None and "post" not in row:  # plain text, or nothing that can be read
        return row | {"shown_text": None}, False
    if row.get("completion") is None:
        # CarperAI's copy of the data calls the summary `label`.
        summary = row["label"] if isinstance(row.get("label"), str) else row.get("summary")
        row = row | {"completion": f" {summary.strip()}" if isinstance(summary, str) else summary}
    if not isinstance(row["completion"], str | list | None):
        raise UserError(f"the reference summary must be text, not {row['completion']!r}.")
    if (prompt := row.get("prompt")) is not None:
        query = _QUERY.match(prompt) if isinstance(prompt, str) else None
        if query is None:  # another format, which is cut by tokens
            return row | {"shown_text": prompt}, False
        start, title, post, end = query.groups()
        if end.endswith(" "):  # as in CarperAI's copy. That space belongs to the summary's first token
            answers = [x for x in ("completion", "chosen", "rejected") if isinstance(row.get(x), str)]
            end, row = end[:-1], row | {name: f" {row[name].lstrip(' ')}" for name in answers}
    elif wrong := [name for name in FIELDS if not isinstance(row.get(name), str)]:
        found = ", ".join(name for name, value in row.items() if value is not None)
        raise UserError(f"a TL;DR row needs `prompt`, or text in {FIELDS}. It lacks {wrong}; it has {found}.")
    else:
        start, end = (part.format_map(row) for part in TEMPLATE.split("{post}"))
        title, post = row["title"], row["post"]
    shown = cut_post(post, lambda text: count_tokens(start + text + end) <= limit)
    return row | {"prompt": start + shown + end, "shown_text": f"{title}\n\n{shown}"}, shown != post


def copied(completions: list, shown_text: list) -> list[float]:
    """The share of a summary's word trigrams that occur in `shown_text`; 0 if it has none."""

    def trigrams(text: str) -> list[tuple[str, ...]]:
        words = split_words(text)
        return list(zip(words, words[1:], words[2:], strict=False))

    shares = []
    for summary, text in zip(completions, shown_text, strict=True):
        own, known = trigrams(said(summary)), set(trigrams(plain(text or "")))
        shares.append(sum(gram in known for gram in own) / max(len(own), 1))
    return shares


def abstractive(
    completions: list, prompts: list, completion: Any = None, shown_text: Any = None
) -> list[float]:
    """A reward for saying what the reference says without quoting the post.

    It is twice the ROUGE-1, less the share that is copied beyond a quarter.
    """
    overlaps = Rouge()(completions, completion=completion or [None] * len(completions))
    shares = copied(completions, shown_text or prompts)
    return [
        2 * (overlap or 0.0) - max(share - 0.25, 0) for overlap, share in zip(overlaps, shares, strict=True)
    ]


def pairs(split: str) -> list[Row]:
    """Built-in preference pairs: each post's summary against four flawed ones, both shorter and longer."""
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
        for flaw, text in flawed.items():
            made.append(row | {"chosen": f" {row['summary']}", "rejected": f" {text}", "flaw": flaw})
    return made


def _titles(rows: Sequence[Row]) -> list[str | None]:
    return [f" {query[2]}" if query else None for query in map(_query, rows)]


def _first_sentences(rows: Sequence[Row]) -> list[str | None]:
    posts = (
        query and (row.get("post") or query[3]) for row, query in zip(rows, map(_query, rows), strict=True)
    )
    return [
        " " + re.split(r"(?<=[.?!\u061f\u0964])\s|(?<=[\u3002\uff01\uff1f])|\n", post.strip(), maxsplit=1)[0]
        if post
        else None
        for post in posts
    ]


def _query(row: Row) -> re.Match | None:
    return _QUERY.match(row["prompt"]) if isinstance(row["prompt"], str) else None


TASK = Task(
    prepare,
    {kind: Rouge(kind) for kind in ROUGE_KINDS} | {"copied": copied},
    baselines={"title": _titles, "first sentence": _first_sentences},
)
