"""Eight methods on one task and model, as curves of reward against KL. The same command resumes it.

    python experiments/compare_methods.py [--data TRAIN VALIDATION] [--seeds 1 2 3] [--methods ppo ilql]
        [--points=3] [--workdir=DIR] [--variant=tiny]

The task is that of `configs/ppo_sentiment.py`. Every method that trains gets as many scored responses as PPO
does there: the online ones sample their own, and DPO and ILQL share pairs from the untrained model.
"""

import argparse
import itertools
import json
import sys
from pathlib import Path
from typing import Any

import jax
import numpy as np
from matplotlib.figure import Figure
from ml_collections import ConfigDict

import rlhf_jax
from rlhf_jax import report
from rlhf_jax.config import base_config
from rlhf_jax.config.fields import override
from rlhf_jax.core.online import collect
from rlhf_jax.data.datasets import batch_indices
from rlhf_jax.run.prepare import set_up
from rlhf_jax.run.session import session
from rlhf_jax.workdir.logs import write_json

METHODS: dict[
    str, tuple[str, str, tuple]
] = {  # the title, the field that trades reward for KL, and its values
    "ppo": ("PPO", "kl.coef", (0.04, 0.16, 0.01)),
    "nlpo": ("NLPO", "kl.coef", (0.04, 0.16, 0.01)),
    "coati": ("Sequence-level PPO", "kl.coef", (0.4, 1.6, 0.1)),
    "grpo": ("GRPO", "kl.coef", (0.16, 0.64, 0.04)),
    "rloo": ("RLOO", "kl.coef", (0.04, 0.16, 0.01)),
    "dpo": ("DPO", "dpo.beta", (0.1, 0.8, 0.02)),
    "ilql": ("ILQL", "ilql.beta", (8.0, 4.0, 12.0)),
    "best_of": ("Best-of-n", "evaluation.best_of", (4, 2, 8)),
}
GROUP = 4
SHOWN = ("reward", "kl", "kl_bound", "perplexity", "distinct_2")
Curves = dict[str, dict[Any, list[Path]]]  # by method and by value, a workdir for each seed


def config_of(method: str, args: argparse.Namespace, seed: int) -> ConfigDict:
    own = method if method in ("nlpo", "coati", "ilql") else "ppo"
    files = {"data.train": args.data[0], "data.validation": args.data[1]} if args.data else {}
    c = rlhf_jax.load_config(f"configs/{own}_sentiment.py:{args.variant}", seed=seed, **files)
    defaults, c.evaluation.before = base_config(), False
    if method in ("grpo", "rloo"):
        c[method].minibatches, c.train.batch_size = c.ppo.minibatches, c.train.batch_size // GROUP
        c.generation.responses_per_prompt, c.evaluation.responses_per_prompt = GROUP, 1
        c.kl.importance_weighted = False
    if method == "dpo":  # one pass over the pairs, in as many updates as PPO makes
        c.data.max_completion_length = c.generation.max_new_tokens
        c.train.steps *= c.ppo.minibatches
        c.train.batch_size //= 2 * c.ppo.minibatches
        c.kl, c.reward, c.evaluation = defaults.kl, defaults.reward, defaults.evaluation
        c.data.validation = None  # reviews are no pairs
    if method in ("grpo", "rloo", "dpo"):
        c.algorithm, c.ppo, c.critic = method, defaults.ppo, defaults.critic
    if method == "ilql":  # unfiltered, like the others; its perplexity would be the unguided one
        c.generation.top_k, c.train.steps = 0, 3 * config_of("ppo", args, seed).train.steps  # three passes
        c.evaluation.update(
            perplexity=False, betas=(), max_rows=config_of("ppo", args, seed).evaluation.max_rows
        )
    if method == "best_of":
        c.evaluation.perplexity = False  # no model has its distribution
    return c


def scored_pairs(config: ConfigDict, path: Path) -> list[list[dict[str, Any]]]:
    """Two responses of the untrained model to each prompt, the better one first."""
    if not path.exists():
        config.generation.responses_per_prompt, size, pairs = 2, config.train.batch_size // 2, []
        with session(config):
            setup = set_up(config, {"train": None}, "train")
            data, (frozen, trained, _) = setup.data.splits["train"], setup.networks.load(config.seed)
            for step in range(config.train.steps):
                batch = data.batch(batch_indices(len(data), size, config.seed, step))
                key = jax.random.fold_in(jax.random.key(config.seed), step + 1)
                said = collect(setup.trainer, frozen, trained, batch, key, 0, training=True).samples
                pairs += [sorted(said[i : i + 2], key=lambda x: -x["reward"]) for i in range(0, len(said), 2)]
        path.parent.mkdir(parents=True, exist_ok=True)
        write_json(path, {"pairs": pairs})
    return json.loads(path.read_bytes())["pairs"]


def run(method: str, value: Any, args: argparse.Namespace, seed: int) -> Path | None:
    """A workdir with the method's results on the validation prompts; None if it was stopped."""
    config, workdir = config_of(method, args, seed), args.workdir / f"seed{seed}" / f"{method}_{value}"
    override(config, {METHODS[method][1]: value})
    data: dict[str, Any] = {}
    if method in ("dpo", "ilql"):
        pairs = scored_pairs(config_of("ppo", args, seed), workdir.with_name("pairs.json"))
        rows = [{x: side[x] for x in ("prompt", "completion", "reward")} for pair in pairs for side in pair]
        data = {"train_data": rows, "validation_data": config.data.validation}
    if method == "dpo":
        rows = [
            {"prompt": a["prompt"], "chosen": a["completion"], "rejected": b["completion"]} for a, b in pairs
        ]
        data = {"train_data": rows}
    if method != "best_of" and rlhf_jax.train(config, workdir, **data).stopped:
        return None
    if method in ("dpo", "best_of") and not (workdir / "evaluation.json").exists():
        workdir.mkdir(parents=True, exist_ok=True)  # best-of-n trains nothing, and only writes results there
        # DPO's own validation needs pairs. GRPO has the same networks, and validates on the prompts.
        rlhf_jax.evaluate(config_of("grpo", args, seed) if method == "dpo" else config, workdir)
    return workdir


def draw(curves: Curves, path: Path) -> None:
    """Draws the figure in `docs/results.md`."""

    def point(workdirs: list[Path]) -> np.ndarray:
        """The KL, the reward and its standard error over prompts, each as a mean over seeds."""
        seeds = [{x["metric"]: x for x in report.table(folder, part="evaluation")} for folder in workdirs]
        kl, rewards = [x.get("kl") or x["kl_bound"] for x in seeds], [x["reward"] for x in seeds]
        return np.mean(
            [[a["mean"], b["mean"], b["prompt_stderr"]] for a, b in zip(kl, rewards, strict=True)], 0
        )

    axes = (figure := Figure(figsize=(7, 4), layout="constrained")).subplots()
    for marker, (method, runs) in zip("osD^vP*X", curves.items(), strict=False):
        kl, reward, error = np.transpose([point(runs[value]) for value in sorted(runs)])
        axes.errorbar(kl, reward, error, marker=marker, label=METHODS[method][0], linewidth=1, elinewidth=0.4)
    axes.set_xscale("symlog", linthresh=1)  # an estimate of the KL may be negative
    axes.set_xticks(ticks := [0, 1, 2, 5, 10, 20], map(str, ticks))
    axes.set(xlabel="KL from the untrained model (nats per response)", ylabel="Validation P(positive)")
    axes.set_title("A point for each setting, with its standard error", fontsize="medium")
    figure.legend(loc="outside right center")
    figure.savefig(path, dpi=110, metadata={"Software": None})


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--workdir", type=Path, default=Path("runs/compare_methods"))
    parser.add_argument("--variant", default="", choices=["", "tiny"])
    parser.add_argument("--data", nargs=2, metavar=("TRAIN", "VALIDATION"), help="reviews, such as IMDB's")
    parser.add_argument("--seeds", nargs="+", type=int, default=[1])
    parser.add_argument("--methods", nargs="+", choices=METHODS, default=list(METHODS))
    parser.add_argument("--points", type=int, choices=[1, 2, 3], default=3, help="on each curve")
    args = parser.parse_args(argv)

    curves: Curves = {x: {value: [] for value in METHODS[x][2][: args.points]} for x in args.methods}
    runs = {}
    for method, points in curves.items():
        title, field, _ = METHODS[method]
        for value, seed in itertools.product(sorted(points), args.seeds):
            try:
                if (workdir := run(method, value, args, seed)) is None:
                    return 130
            except rlhf_jax.UserError as error:
                print(f"Error in {title}: {error}", file=sys.stderr)
                return 2
            points[value].append(workdir)
            runs[f"{title}, {field}={value}"] = points[value]
    draw(curves, args.workdir / "reward_against_kl.png")
    print(report.markdown([x for x in report.table(runs, part="evaluation") if x["metric"] in SHOWN]))
    print(f"Wrote {report.write(runs, args.workdir / 'report.html', part='evaluation')}")
    return 0


if __name__ == "__main__":
    sys.exit(main())
