"""`--mode=check`: shows what a run would train on and need, without a training step. It writes nothing."""

import dataclasses
import itertools
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np
from ml_collections import ConfigDict

from rlhf_jax.arrays.batch import Batch
from rlhf_jax.core import online
from rlhf_jax.data.encoding import Example
from rlhf_jax.models.architecture import Params
from rlhf_jax.parallel import hosts
from rlhf_jax.run import plan, workdirs
from rlhf_jax.run.prepare import Run, prepare
from rlhf_jax.run.session import session
from rlhf_jax.workdir.logs import Display

ROWS = 3  # that are sampled and scored
OPEN, CLOSE = "[[", "]]"


def check(
    config: ConfigDict,
    workdir: Path | None,
    step: int | None = None,
    splits: Mapping[str, object] | None = None,
) -> None:
    """`splits` has the rows that were given in Python, by split. The others come from the config."""
    with session(config) as display:
        setup = prepare(config, dict.fromkeys(["train", "validation", "test"]) | dict(splits or {}))
        for line in setup.data.describe():
            display.say(line)
        display.say(f"{setup.loop.steps:,} steps of {config.train.batch_size} rows")
        _lengths(setup, display)
        _cut_examples(setup, display)
        stops = [f"{setup.networks.source.tokenizer.decode([i])!r} ({i})" for i in _stop_tokens(setup)]
        display.say(f"Stop tokens: {', '.join(stops) or 'none'}")
        if config.generation.stop_strings:
            display.say(f"Stop strings: {', '.join(map(repr, config.generation.stop_strings))}")
        plan.show(setup.memory, display)

        bases, trained, step = workdirs.weights(config, setup.networks, workdir, display, step)
        frozen = setup.networks.frozen(bases, trained)
        del bases
        if not setup.algorithm.online:
            _example(setup, display, setup.data.splits["train"][0])
        if setup.algorithm.generates:
            _samples(setup, display, frozen, trained, step)
        elif preview := setup.evaluators[0].preview:
            rows = _first_rows(setup)
            display.table(*preview(setup.evaluators[0].measure(frozen, trained, rows, step), rows))


def _stop_tokens(setup: Run) -> tuple[int, ...]:
    return (
        setup.trainer.sampler.sampling.stop_tokens
        if setup.algorithm.online
        else setup.networks.source.stop_tokens
    )


def _lengths(setup: Run, display: Display) -> None:
    rows = []
    for split, examples in setup.data.splits.items():
        for part in ["prompt"] if setup.algorithm.data == "prompts" else ["prompt", "response"]:
            cut = examples.index[f"{part}_cut"]
            whole = examples.index[part] + cut
            sizes = np.percentile(whole, [50, 90, 99, 100], method="higher")
            shares = (cut > 0).mean(), cut.sum() / max(whole.sum(), 1)
            rows.append([f"{split} {part}", *map(str, sizes), *(f"{x:.1%}" for x in shares)])
    display.table("Tokens before cutting", ["", "50%", "90%", "99%", "max", "rows cut", "tokens cut"], rows)


def _cut_examples(setup: Run, display: Display) -> None:
    """Shows the first example that lost part of its prompt, and the first that lost part of a completion."""
    for part, column in ("prompt", "prompt_cut"), ("completion", "response_cut"):
        for examples in setup.data.by_field.values():
            if (cuts := examples.index[column]).any():
                first = int(cuts.nonzero()[0][0])
                _example(setup, display, examples[first], f", after its {part} lost {cuts[first]:,} tokens")
                break


def _example(setup: Run, display: Display, example: Example, remark: str = "") -> None:
    def text(ids: Any) -> str:
        return setup.networks.source.tokenizer.decode(list(ids), clean_up_tokenization_spaces=False)

    title = f"{example.where} as the model sees it{remark}, with trained tokens in {OPEN} {CLOSE}:"
    display.say(f"\n{title}", "bold")
    prompt, responses, trained = text(example.prompt), example.responses or [[]], example.trained or [[]]
    for label, ids, flags in zip(("chosen: ", "rejected: "), responses, trained, strict=False):
        runs = itertools.groupby(zip(ids, flags, strict=True), key=lambda pair: pair[1])
        parts = [(on, text(token for token, _ in run)) for on, run in runs]
        marked = "".join(f"{OPEN}{part}{CLOSE}" if on else part for on, part in parts)
        display.say(f"{label if len(responses) > 1 else ''}{prompt}{marked}\n")


def _samples(setup: Run, display: Display, frozen: Params, trained: Params, step: int) -> None:
    batch = _first_rows(setup)
    trainer = setup.trainer
    trainer = dataclasses.replace(trainer, group=min(trainer.group, 2), sampling=trainer.sampler.sampling)
    rollout = online.collect(trainer, frozen, trained, batch, jax.random.key(setup.config.seed), step)
    if setup.algorithm.online:
        s = hosts.to_local(rollout.batch.sequences)
        response, trained_tokens = (
            x[0, 0][s.response_mask[0, 0]].tolist() for x in (s.response, s.action_mask)
        )
        first = setup.data.splits["train"][0]._replace(prompt=s.prompt[0][s.prompt_mask[0]].tolist())
        _example(setup, display, first._replace(responses=[response], trained=[trained_tokens]))
    display.samples(step, rollout.samples)
    if not trainer.rewards.functions:
        display.say("There is no reward to try, as reward.functions is empty.")
    display.say(f"{rollout.statistics['finished'].mean():.0%} of these samples stopped by themselves.")
    if rollout.batch.logprobs_from_sampler:  # no training pass can score guided samples
        return
    expected = "Rounding explains up to 1e-3, or 0.1 in bfloat16."
    expected = "The sampler's filters explain any size." if trainer.sampler.sampling.filtered else expected
    gap = rollout.metrics["sampler_gap"]
    display.say(f"Sampler and trainer log-probs differ by {gap:.1e} nats per token. {expected}")


def _first_rows(setup: Run) -> Batch:
    data = setup.data.splits["train"]
    return data.batch(range(min(ROWS, len(data))))
