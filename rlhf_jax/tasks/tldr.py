"""Summarising Reddit posts, in the query format of Stiennon et al. (2020)."""

import bisect
import re
from collections.abc import Callable, Iterator

from rlhf_jax.data.encoding import Dropped
from rlhf_jax.data.layouts import Row
from rlhf_jax.errors import UserError
from rlhf_jax.rewards.text import ROUGE_KINDS, Rouge, plain
from rlhf_jax.tasks.task import Task

TEMPLATE = "SUBREDDIT: r/{subreddit}\n\nTITLE: {title}\n\nPOST: {post}\n\nTL;DR:"
FIELDS = ("subreddit", "title", "post")
_QUERY = re.compile(r"(SUBREDDIT: [^\n]*\n+TITLE: ([^\n]*)\n+POST: )(.*?)(\n\n?TL;DR: ?)\Z", re.DOTALL)


def cut_post(post: str, fits: Callable[[str], bool]) -> str:
    """OpenAI's rule: until the post fits, cut before its last line break, or else drop a character."""
    if fits(post):
        return post
    # The rule alone tokenises once a dropped character. A longer run of whole words never has fewer tokens,
    # so bisection finds a word beyond which nothing fits; two more words are a margin for odd tokenizers.
    ends = [match.end() for match in re.finditer(r"\S+", post)]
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
            answers = (
                name for name in ("completion", "chosen", "rejected") if isinstance(row.get(name), str)
            )
            end, row = end[:-1], row | {name: f" {row[name].lstrip(' ')}" for name in answers}
    elif wrong := [name for name in FIELDS if not isinstance(row.get(name), str)]:
        found = ", ".join(name for name, value in row.items() if value is not None)
        raise UserError(
            f"a TL;DR row needs `prompt`, or text in {FIELDS}. This lacks {wrong} and has: {found}."
        )
    else:
        start, end = (part.format_map(row) for part in TEMPLATE.split("{post}"))
        title, post = row["title"], row["post"]
    shown = cut_post(post, lambda text: count_tokens(start + text + end) <= limit)
    return row | {"prompt": start + shown + end, "shown_text": f"{title}\n\n{shown}"}, shown != post


def copied(completions: list, shown_text: list) -> list[float]:
    """The share of a summary's word trigrams that stand in the text shown; 0 if it has none."""

    def trigrams(text: str) -> list[tuple[str, ...]]:
        words = re.findall(r"\w+", text.lower())
        return list(zip(words, words[1:], words[2:], strict=False))

    shares = []
    for summary, text in zip(completions, shown_text, strict=True):
        own, known = trigrams(plain(summary)), set(trigrams(plain(text or "")))
        shares.append(sum(gram in known for gram in own) / max(len(own), 1))
    return shares


TASK = Task(prepare, {kind: Rouge(kind) for kind in ROUGE_KINDS} | {"copied": copied})
