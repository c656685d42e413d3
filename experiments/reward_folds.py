"""Cross-validates a TL;DR reward model by post, beside "the longer side wins". The same command resumes it.

    python experiments/reward_folds.py COMPARISONS... [--also FILE...] [--folds=4] [--workdir=DIR]
        [--config=configs/reward_tldr.py:encoder] [--max_prompt_length=N] [--first=N]

Fold k trains with seed k. The pairs in `--also` are only trained on, and never in a fold that holds out their
post.
"""

import argparse
import json
import re
import sys
import zlib
from pathlib import Path
from typing import Any

import numpy as np

import rlhf_jax
from rlhf_jax.arrays import estimates
from rlhf_jax.data.sources import open_source

Row = dict[str, Any]


def title(row: Row) -> str:
    """Identifies a post in OpenAI's layout and in TRL's."""
    found = row["info"]["title"] if "info" in row else re.findall(r"TITLE: (.*)", row["prompt"])[0]
    return found.strip()


def rows_in(files: list[Path]) -> list[Row]:
    return [row for path in files for row, _ in open_source(path).records()]


def validated(args: argparse.Namespace, fold: int) -> list[Row] | None:
    """The scores of each pair that the fold holds out, with its `title`; None if training was stopped."""

    def held_out(row: Row) -> bool:
        return zlib.crc32(title(row).encode()) % args.folds + 1 == fold

    pairs, workdir = rows_in(args.comparisons), args.workdir / f"fold{fold}"
    train = [row for row in pairs + rows_in(args.also) if not held_out(row)]
    validation = list(filter(held_out, pairs))
    config = rlhf_jax.load_config(args.config, seed=fold)
    config.evaluation.update(before=False, max_rows=None)
    config.reward_model.normalize_rows = 0
    config.data.max_prompt_length = args.max_prompt_length or config.data.max_prompt_length
    config.data.max_completion_length = 48
    result = rlhf_jax.train(config, workdir, train_data=train, validation_data=validation)
    if result.stopped:
        return None
    scores = workdir / "predictions" / f"validation-{result.summary['result']['step']}" / "rows.jsonl"
    return [
        x | {"title": title(validation[x["row"]])} for x in map(json.loads, scores.read_bytes().splitlines())
    ]


def table(pairs: list[Row]) -> str:
    def column(name: str) -> np.ndarray:
        return np.array([x[name] for x in pairs], float)

    def cell(values: np.ndarray) -> str:
        found = estimates.mean(values).clustered(np.array([x["title"] for x in pairs]))
        return f"{found.value:.3f} ± {found.stderr:.3f}"

    lines = ["| Pairs | Reward model | The longer side | Paired difference |", "|---|---|---|---|"]
    for name, metric in (("All", "accuracy"), ("Of similar length", "accuracy_similar_length")):
        counted = ~np.isnan(model := column(metric))
        longer = np.where(counted, column("longer_wins"), np.nan)
        lines.append(
            f"| {name}, {counted.sum():,} | {cell(model)} | {cell(longer)} | {cell(model - longer)} |"
        )
    return "\n".join(lines)


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("comparisons", type=Path, nargs="+")
    parser.add_argument("--also", type=Path, nargs="+", default=[], help="more pairs to train on")
    parser.add_argument("--folds", type=int, default=4)
    parser.add_argument("--first", type=int, help="run only this many of the folds")
    parser.add_argument("--workdir", type=Path, default=Path("runs/reward_folds"))
    parser.add_argument("--config", default="configs/reward_tldr.py:encoder")
    parser.add_argument("--max_prompt_length", type=int)
    args = parser.parse_args(argv)

    pairs: list[Row] = []
    for fold in range(1, args.folds + 1)[: args.first]:
        try:
            if (found := validated(args, fold)) is None:
                return 130
        except rlhf_jax.UserError as error:
            print(f"Error in fold {fold}: {error}", file=sys.stderr)
            return 2
        pairs += found
    print(table(pairs))
    return 0


if __name__ == "__main__":
    sys.exit(main())
