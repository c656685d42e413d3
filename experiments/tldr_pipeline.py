"""SFT, a reward model and PPO on TL;DR, in one command. The same command resumes it.

    python experiments/tldr_pipeline.py [--workdir=DIR] [--variant=full|tiny]
        [--posts TRAIN VALIDATION --comparisons TRAIN VALIDATION] [--seed=N]

Without files, each stage uses its recipe's data. With them, the laptop size takes the settings `ON_FILES`.
"""

import argparse
import sys
from pathlib import Path
from typing import Any

import rlhf_jax

# For some 2,000 real posts and 1,500 comparisons on two CPU cores.
ON_FILES: dict[str, dict[str, Any]] = {
    "sft": {"train.steps": 60, "data.max_completion_length": 48},
    "reward": {"data.max_completion_length": 48},
}
SHOWN = {
    "sft": ("perplexity",),
    "reward": ("accuracy", "accuracy_similar_length", "longer_wins", "length_correlation"),
    "ppo": ("reward", "win_rate", "kl", "rouge1", "rouge2", "rougeL", "copied", "length", "finished"),
}


def stages(args: argparse.Namespace) -> dict[str, tuple[str, dict[str, Any]]]:
    """Each stage's recipe and overrides."""
    sft, reward = (args.workdir / name / "export" for name in ("sft", "reward"))

    def settings(name: str, files: list[str] | None) -> dict[str, Any]:
        if not files:
            return {}
        scaled = {} if args.variant else ON_FILES.get(name, {})
        return {"data.train": files[0], "data.validation": files[1]} | scaled

    references = {"reward_model.references": args.posts[0]} if args.posts else {}
    start = {"model.name": sft} if args.variant else {}  # at laptop size, an encoder does better
    return {
        "sft": (f"sft_tldr.py:{args.variant or 't5'}", settings("sft", args.posts)),
        "reward": (
            f"reward_tldr.py:{args.variant or 'encoder'}",
            settings("reward", args.comparisons) | references | start,
        ),
        "ppo": (
            f"ppo_tldr.py:rlhf_{args.variant}".rstrip("_"),
            settings("ppo", args.posts) | {"model.name": sft, "reward.classifier.name": reward},
        ),
    }


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--workdir", type=Path, default=Path("runs/tldr_pipeline"))
    parser.add_argument("--variant", default="", choices=["", "full", "tiny"])
    parser.add_argument("--posts", nargs=2, metavar=("TRAIN", "VALIDATION"), help="posts with summaries")
    parser.add_argument("--comparisons", nargs=2, metavar=("TRAIN", "VALIDATION"), help="preference pairs")
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args(argv)

    table = ["| Stage | Metric | Before | After | Paired change |", "|---|---|---|---|---|"]
    for name, (recipe, overrides) in stages(args).items():
        try:
            config = rlhf_jax.load_config(f"configs/{recipe}", seed=args.seed, **overrides)
            result = rlhf_jax.train(config, args.workdir / name)
        except rlhf_jax.UserError as error:
            print(f"Error in the stage {name}: {error}", file=sys.stderr)
            return 2
        if result.stopped:
            return 130
        for metric in SHOWN[name]:
            parts = (result.summary.get(when) or {} for when in ("before", "after", "change"))
            cells = (f"{x[metric]:.3f} ± {x[f'{metric}_stderr']:.3f}" if metric in x else "" for x in parts)
            table.append(f"| {name} | `{metric}` | {' | '.join(cells)} |")
        del result  # and its weights
    print("\n".join(table))
    return 0


if __name__ == "__main__":
    sys.exit(main())
