"""The training, validation and test prompts of a run."""

import dataclasses
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ml_collections import ConfigDict

from rlhf_jax.data import read
from rlhf_jax.data.prompts import Prompts, tokenize
from rlhf_jax.errors import UserError
from rlhf_jax.models.pretrained import Pretrained
from rlhf_jax.rewards.scoring import RESERVED
from rlhf_jax.rewards.text import ROUGE_KINDS
from rlhf_jax.tasks import BUILTIN, TASKS


def datasets(
    config: ConfigDict, model: Pretrained, given: Mapping[str, Any], *, scored: bool = True
) -> dict[str, Prompts]:
    """Each split in `given` that has rows there or a source in the config. All share one prompt width."""
    c, splits = config.data, {}
    for split, rows in given.items():
        source = c[split] if rows is None else rows
        if not source and rows is None:
            if split != "test":
                raise UserError(f"data.{split} is not set. Give a file or one of: {', '.join(BUILTIN)}.")
            continue
        records = _records(source, split)
        prompts = tokenize(
            records, model, TASKS[config.task].prepare, limit=c.max_prompt_length, side=c.truncation_side
        )
        if taken := [name for name in prompts.columns if name in RESERVED]:
            raise UserError(
                f"data.{split} has a column `{taken[0]}`, a name that rewards are called with. Rename it."
            )
        for field, column in _reward_columns(config).items() if scored else ():
            if all(record.row.get(column) is None for record in prompts.records):
                raise UserError(f"{field} is {column!r}, but data.{split} has no values in such a column.")
        splits[split] = prompts
    width = max(prompts.width for prompts in splits.values())
    return {split: dataclasses.replace(prompts, width=width) for split, prompts in splits.items()}


def _reward_columns(config: ConfigDict) -> dict[str, str]:
    """The columns that the built-in rewards in use will read, by the field that names them."""
    kinds = {
        "rouge" if spec in ROUGE_KINDS else spec for spec in config.reward.functions if isinstance(spec, str)
    }
    return {f"reward.{kind}.column": config.reward[kind].column for kind in kinds & {"embedding", "rouge"}}


def _records(source: Any, split: str) -> list[read.Record]:
    if not isinstance(source, str | os.PathLike):
        return read.from_rows(source, f"data.{split}")
    path = BUILTIN.get(str(source)) or Path(source).expanduser()
    if path.exists():
        return read.from_file(path)
    if str(source).startswith("hub:"):
        return read.from_hub(str(source).removeprefix("hub:"), split)
    raise UserError(
        f"data.{split}: there is no file {source}. A hub data set is `hub:OWNER/NAME[:SPLIT]`. "
        f"Built-in sets: {', '.join(BUILTIN)}."
    )


def describe(split: str, prompts: Prompts, limit: int) -> str:
    line = f"data.{split}: {len(prompts):,} prompts, {prompts.cut:,} cut to {limit} tokens"
    if prompts.dropped:
        first = next(iter(prompts.dropped.values()))
        line += f", {len(prompts.dropped):,} dropped as too long even when cut (the first: {first})"
    return line
