"""The reward `math`, and what it shares with `reasoning_gym`: the child process that checks answers."""

import atexit
import dataclasses
import functools
import logging
import os
import re
import signal
import threading
import time
from collections.abc import Callable
from concurrent.futures import BrokenExecutor
from decimal import Decimal
from typing import TYPE_CHECKING, TypeVar

import regex

from rlhf_jax.errors import require_extra
from rlhf_jax.rewards.text import said

if TYPE_CHECKING:
    from loky import ProcessPoolExecutor

CPU_SECONDS = 5  # for checking one answer; the process then dies of SIGPROF
ANSWER_TAG = r"(?s)<answer>((?:(?!<answer>).)*?)</answer>"
BOX = r"\\boxed\{((?:[^{}]|\{(?1)\})*+)\}"  # recursive, so it needs the package `regex`
# Matches a number, and then text that offers another value. A digit in `cm^2` or `CO_2` is not a value.
_SECOND_VALUE = regex.compile(
    r"(?si)\d.*\\(?:text|mbox|math)[a-z]*\s*\{(?!\s*(?:or|and)\s*\}).*(?:\bor\b|(?<![\^_]\{?-?)\d)"
)
# GSM8K's `####` announces an answer, but not where it starts a Markdown heading.
_ANNOUNCEMENT = re.compile(r"(?i:answer\**(?: is\b:?|:))|####(?! \**[A-Z][a-z].*\n)")
_PROSE = r"(?:[^\W\d]|[\s.,:;!'*])*"
_ONE_VALUE = re.compile(rf"{_PROSE}?(?:\$([^$]+)\$|\\\((.+?)\\\)|\$?(-?\.?\d[\d,]*(?:[./]\d+)?%?)){_PROSE}")

T = TypeVar("T")


def math_reward(completions: list, answer: list) -> list[float | None]:
    """1 if the completion's final answer equals `answer`, else 0. None if there is no readable `answer`."""
    require_extra("math", "math_verify")
    pairs = zip(answer, completions, strict=True)
    return [None if gold is None else checked(_is_equal, gold, said(text)) for gold, text in pairs]


def _is_equal(gold: object, text: str) -> float | None:
    from math_verify import LatexExtractionConfig, parse, verify

    # LaTeX reads the e of 1e-05 as Euler's number.
    reference = _boxed(tagged(f"{Decimal(str(gold)):f}" if isinstance(gold, float) else str(gold)))
    config = LatexExtractionConfig(boxed_match_priority=0)
    read = functools.partial(parse, extraction_mode="first_match", parsing_timeout=None)

    def is_right() -> bool:
        answer, normalization = _boxed(tagged(text)), config.normalization_config
        # math-verify drops everything from a `\text` on as a unit, even the guess in `18 \text{ or 19}`.
        if any(map(_SECOND_VALUE.search, regex.findall(BOX, answer))):
            normalization = dataclasses.replace(normalization, units=False)
        configs = [dataclasses.replace(config, normalization_config=normalization)]
        return verify(read(reference, configs), read(answer, configs), timeout_seconds=None)

    return limited(is_right) if read(reference, [config]) else None


def _boxed(text: str) -> str:
    """Returns the text's final answer in a LaTeX box, or math-verify would pick one number of many."""
    if "\\boxed" in text:
        return text[text.rfind("\n", 0, text.rfind("\\boxed")) + 1 :]
    text = re.sub(r"\\\[|\\\]", "$", text).replace("\N{MINUS SIGN}", "-")
    *before, after = _ANNOUNCEMENT.split(text)
    line = ([x.strip() for x in after.splitlines() if x.strip(" \t*$")] or [""])[0 if before else -1]
    # A line with a word in it is a sentence, which must hold a single value. Any other line is a formula.
    value = _ONE_VALUE.fullmatch(line) if re.search(r"[^\W\d]{2}\s|\s[^\W\d]{2}|\\\(", line) else None
    return f"\\boxed{{{value[value.lastindex or 0] if value else line.rstrip('.').strip(' *$')}}}"


def tagged(text: str) -> str:
    """Returns the contents of the last `<answer>` tag, or the whole text if it has none."""
    return [text, *re.findall(ANSWER_TAG, text)][-1].strip()


def checked(check: Callable[..., T], *arguments: object) -> T | float:
    """Runs `check` in the child process. An answer such as `9**9**9`, which gets it killed, scores 0."""
    try:
        return in_child(check, *arguments)
    except BrokenExecutor as error:
        if "SIGPROF" not in str(error):
            raise
        return 0.0


def in_child(function: Callable[..., T], *arguments: object) -> T:
    try:
        return _process().submit(function, *arguments).result()
    except (BrokenExecutor, KeyboardInterrupt):
        _process().shutdown(kill_workers=True)  # or Python would wait for the child's work before it exits
        _process.cache_clear()
        raise


def limited(is_right: Callable[[], bool]) -> float:
    """Scores an answer within `CPU_SECONDS`. Some scorers raise for an answer that they cannot read."""
    signal.setitimer(signal.ITIMER_PROF, CPU_SECONDS)
    try:
        return float(is_right())
    except Exception:
        return 0.0
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)


@functools.cache
def _process() -> "ProcessPoolExecutor":
    from loky import ProcessPoolExecutor  # unlike `multiprocessing`, it does not run the user's script again

    atexit.register(_process.cache_clear)
    # Some of reasoning-gym's tasks iterate over sets, so their problems depend on the hash seed.
    return ProcessPoolExecutor(1, initializer=_set_up, initargs=[os.getpid()], env={"PYTHONHASHSEED": "0"})


def _set_up(parent: int) -> None:
    def exit_with_parent() -> None:
        while os.getppid() == parent:
            time.sleep(1)
        os._exit(0)

    threading.Thread(target=exit_with_parent, daemon=True).start()
    logging.disable()
    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)  # some scorers print
    for number in (signal.SIGINT, signal.SIGTERM):  # the run finishes its step before it stops
        signal.signal(number, signal.SIG_IGN)
