"""The rewriting task's settings, encoder, reward and evaluator."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp

from rlhf_jax.data.encoding import Encoder
from rlhf_jax.data.layouts import Row
from rlhf_jax.errors import UserError
from rlhf_jax.evaluation.samples import SampleEvaluator
from rlhf_jax.rl.algorithm import Setup
from rlhf_jax.rl.method import Evaluator
from rlhf_jax.settings import POSITIVE, declared, from_config, setting
from rlhf_jax.tasks.rewriting import rewriter, validation
from rlhf_jax.tasks.rewriting.reader import ReaderReward
from rlhf_jax.tasks.rewriting.turns import turns
from rlhf_jax.tasks.rewriting.windows import ReaderSettings
from rlhf_jax.tasks.task import Task


def _uses_reader(config: Any) -> bool:
    return "reader" in config.reward.functions


@dataclass(frozen=True)
class RewritingSettings:
    history_length: int = setting(3, POSITIVE)
    references: str | None = None
    subtract_original: bool = False


def _encoder(plain: Encoder, config: Any, scored: bool) -> Encoder:
    if any(len(plain.model.tokenizer.encode(x, add_special_tokens=False)) > 1 for x in rewriter.TOKENS):
        raise UserError(
            f"{plain.model.name} lacks the rewriter's tokens. Name an export of sft_rewrite.py, or "
            f"set model.added_tokens to {rewriter.TOKENS}."
        )
    length, needs_passage = config.rewriting.history_length, scored and _uses_reader(config)
    return rewriter.RewriterEncoder(**vars(plain), history_length=length, needs_passage=needs_passage)


def _reward(config: Any) -> ReaderReward:
    settings, dtype = from_config(ReaderSettings, config.reader), jnp.dtype(config.model.dtype)
    return ReaderReward(config.reader.name, settings, dtype, config.rewriting.subtract_original)


def _evaluator(samples: SampleEvaluator, setup: Setup) -> Evaluator:
    readers = [reward.fn for reward in setup.rollouts.rewards if isinstance(reward.fn, ReaderReward)]
    if not readers:
        return samples.evaluator
    if samples.responses > 1:
        raise UserError("The scorers take one answer per turn. Set evaluation.responses_per_prompt to 1.")
    rewrites = validation.known_rewrites(_reference_turns(setup))
    held_out = (data[i].row for data in setup.data.held_out.values() for i in range(len(data)))
    if setup.config.rewriting.references and not any(validation.place(turn) in rewrites for turn in held_out):
        raise UserError("rewriting.references has no rewrite of a validation or test turn, by their ids.")
    return validation.of_rewriter(samples, readers[0], rewrites)


def _reference_turns(setup: Setup) -> Iterator[Row]:
    if source := setup.config.rewriting.references:
        for row, where in setup.data.open(source, "rewriting.references").records():
            try:
                yield from turns(row)
            except UserError as error:
                raise UserError(f"{where}: {error}") from None


TASK = Task(
    rewriter.prepare,
    reads_plain_text=False,
    encoder=_encoder,
    rewards={"reader": _reward},
    evaluator=_evaluator,
    reads=lambda config: tuple(f"reader.{x}" for x in declared(ReaderSettings) if _uses_reader(config)),
)
