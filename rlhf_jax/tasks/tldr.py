"""Summarising Reddit posts, in the query format of Stiennon et al. (2020)."""

import bisect
import random
import re
from collections.abc import Callable, Iterator, Sequence

from rlhf_jax.data.encoding import Dropped
from rlhf_jax.data.layouts import Row
from rlhf_jax.errors import UserError
from rlhf_jax.rewards.text import ROUGE_KINDS, Rouge, plain, said, split_words
from rlhf_jax.tasks.task import Task, shipped_rows

TEMPLATE = "SUBREDDIT: r/{subreddit}\n\nTITLE: {title}\n\nPOST: {post}\n\nTL;DR:"
FIELDS = ("subreddit", "title", "post")
_QUERY = re.compile(r"(SUBREDDIT: [^\n]*\n+TITLE: ([^\n]*)\n+POST: )(.*?)(\n\n?TL;DR: ?)\Z", re.DOTALL)
# Matches the end of a sentence in Latin, Arabic, Devanagari, Chinese or Japanese text.
_SENTENCE_END = re.compile(r"(?<=[.?!\u061f\u0964])\s|(?<=[\u3002\uff01\uff1f])|\n")


def cut_post(post: str, fits: Callable[[str], bool]) -> str:
    """Truncates a post until it `fits`, by the rule of OpenAI's TL;DR code.

    Each step drops the last line, or the last character once only one line is left.
    """
    if fits(post):
        return post
    size = 4096
    while size < len(post) and fits(post[:size]):
        size *= 2
    # The truncated post has at most `size` characters, so avoid scanning the rest of a huge post.
    post = post[: 2 * size]
    # Tokenising the post at every candidate length is slow. So bisect for the first word that exceeds the
    # token limit, and try only lengths up to two words beyond it (a margin for unusual tokenizers).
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
    """Builds a row's prompt from a raw Reddit post, or from its `prompt`, truncating the post to fit.

    Also adds the column `shown_text`, which holds the title and the truncated post.
    """
    if row.get("prompt") is None and "post" not in row:  # plain text, or an unknown layout
        return row | {"shown_text": None}, False
    if row.get("completion") is None:
        # CarperAI's version of the TL;DR data has the summary in the column `label`.
        summary = row["label"] if isinstance(row.get("label"), str) else row.get("summary")
        row = row | {"completion": f" {summary.strip()}" if isinstance(summary, str) else summary}
    if not isinstance(row["completion"], str | list | None):
        raise UserError(f"the reference summary must be text, not {row['completion']!r}.")
    if (prompt := row.get("prompt")) is not None:
        query = _query(row)
        # The prompt is not in the TL;DR format, so leave it to the generic truncation by tokens.
        if query is None:
            return row | {"shown_text": prompt}, False
        start, title, post, end = query.groups()
        # CarperAI's version of the data ends the prompt with a space. Move the space to the start of the
        # summary.
        if end.endswith(" "):
            answers = [x for x in ("completion", "chosen", "rejected") if isinstance(row.get(x), str)]
            end, row = end[:-1], row | {name: f" {row[name].lstrip(' ')}" for name in answers}
    elif missing := [name for name in FIELDS if not isinstance(row.get(name), str)]:
        present = ", ".join(name for name, value in row.items() if value is not None)
        raise UserError(
            f"a TL;DR row needs `prompt`, or text in {FIELDS}. It lacks {missing}; it has {present}."
        )
    else:
        start, end = (part.format_map(row) for part in TEMPLATE.split("{post}"))
        title, post = row["title"], row["post"]
    shown = cut_post(post, lambda text: count_tokens(start + text + end) <= limit)
    return row | {"prompt": start + shown + end, "shown_text": f"{title}\n\n{shown}"}, shown != post


def copied(completions: list, shown_text: list) -> list[float]:
    """Returns the fraction of each summary's word trigrams that also occur in `shown_text`.

    A summary of fewer than three words gets 0.
    """

    def trigrams(text: str) -> list[tuple[str, ...]]:
        words = split_words(text)
        return list(zip(words, words[1:], words[2:], strict=False))

    fractions = []
    for summary, text in zip(completions, shown_text, strict=True):
        grams, source_grams = trigrams(said(summary)), set(trigrams(plain(text or "")))
        fractions.append(sum(gram in source_grams for gram in grams) / max(len(grams), 1))
    return fractions


def abstractive(
    completions: list, prompts: list, completion: list | None = None, shown_text: list | None = None
) -> list[float]:
    """Rewards a summary for matching the reference without quoting the post.

    The reward is `2 * ROUGE-1 - max(copied - 0.25, 0)`, where `copied` is the fraction of copied trigrams.
    """
    overlaps = Rouge()(completions, completion=completion or [None] * len(completions))
    fractions = copied(completions, shown_text or prompts)
    return [
        2 * (overlap or 0.0) - max(fraction - 0.25, 0)
        for overlap, fraction in zip(overlaps, fractions, strict=True)
    ]


def pairs(split: str) -> list[Row]:
    """Returns four preference pairs per post: its summary is chosen, and a flawed summary is rejected.

    Some flawed summaries are shorter than the chosen one, and some are longer.
    """
    rows, pair_rows = shipped_rows("tldr", split), []
    for i, row in enumerate(rows):
        words = row["summary"].split()
        draw = random.Random(i).random  # unlike `choice()`, `random()` is stable across Python versions
        half, other = words[: len(words) // 2], rows[(i + 1 + int(draw() * (len(rows) - 1))) % len(rows)]
        sentences = re.split(r"(?<=[.?!])\s+", row["post"])
        flawed = {
            "off topic": other["summary"],
            "cut short": " ".join(words[: 2 + int(draw() * (len(words) - 4))]),
            "repetitive": " ".join(half + half[-3:] * (2 + int(draw() * 3))) + ".",
            "copied": " ".join(sentences[(start := int(draw() * (len(sentences) - 1))) : start + 2]),
        }
        for flaw, text in flawed.items():
            pair_rows.append(row | {"chosen": f" {row['summary']}", "rejected": f" {text}", "flaw": flaw})
    return pair_rows


def _titles(rows: Sequence[Row]) -> list[str | None]:
    return [f" {query[2]}" if query else None for query in map(_query, rows)]


def _first_sentences(rows: Sequence[Row]) -> list[str | None]:
    sentences = []
    for row in rows:
        query = _query(row)
        post = query and (row.get("post") or query[3])
        sentences.append(" " + _SENTENCE_END.split(post.strip(), maxsplit=1)[0] if post else None)
    return sentences


def _query(row: Row) -> re.Match | None:
    return _QUERY.match(row["prompt"]) if isinstance(row["prompt"], str) else None


TASK = Task(
    prepare,
    {kind: Rouge(kind) for kind in ROUGE_KINDS} | {"copied": copied},
    baselines={"title": _titles, "first sentence": _first_sentences},
)
