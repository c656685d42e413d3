"""A step is short, and passes through exactly the files that `docs/architecture.md` lists."""

import contextlib
import inspect
import re
import sys
import traceback
from pathlib import Path

import jax
import pytest
from support import PAIRS, PROMPTS, ROOT, parts

import rlhf_jax
from rlhf_jax.core.offline import offline_step
from rlhf_jax.core.online import online_step
from rlhf_jax.status import reporting_to

PACKAGE = f"{Path(rlhf_jax.__file__).parent}/"
MODEL_FOLDERS = ("models/", "arrays/", "parallel/", "status.py")


def listed_files(heading):
    section = (ROOT / "docs" / "architecture.md").read_text().partition(f"## {heading}\n")[2]
    return [line.split()[0] for line in re.search(r"```\n(.*?)```", section, re.DOTALL)[1].splitlines()]


def trace(step, algorithm, rows):
    """Runs a first step. Returns the files that it enters, and the library's frames when it draws a token."""
    files, stacks = set(), []

    def on_event(frame, event, _):
        if event == "call" and frame.f_code.co_filename.startswith(PACKAGE):
            files.add(frame.f_code.co_filename.removeprefix(PACKAGE))
            if frame.f_code.co_name == "_draw":
                frames = (x for x in traceback.extract_stack(frame) if x.filename.startswith(PACKAGE))
                stacks.append([x.name for x in frames if not x.filename.startswith(f"{PACKAGE}parallel/")])

    with parts(rows, algorithm=algorithm) as p, reporting_to(contextlib.nullcontext):
        batch, _ = p.data.batch(range(4)), p.trainer.microbatchers  # a run builds these when it is set up
        jax.clear_caches()  # a function that an earlier test traced would not be entered again
        sys.setprofile(on_event)
        try:
            step(p.trainer, p.frozen, p.state, batch, jax.random.key(0))
        finally:
            sys.setprofile(None)
    return sorted(file for file in files if not file.startswith(MODEL_FOLDERS)), stacks


def test_the_online_step_is_short():
    assert len(inspect.getsourcelines(online_step)[0]) <= 25


@pytest.mark.slow
def test_a_grpo_step_enters_the_listed_files_and_soon_draws_a_token():
    files, stacks = trace(online_step, "grpo", PROMPTS)
    assert files == sorted(listed_files("A GRPO step")) and len(files) <= 12
    assert stacks and all(stack[0] == "online_step" and len(stack[1:-1]) <= 8 for stack in stacks)


@pytest.mark.slow
def test_an_sft_step_enters_the_listed_files():
    files, _ = trace(offline_step, "sft", PAIRS)
    assert files == sorted(listed_files("An SFT step")) and len(files) <= 8
