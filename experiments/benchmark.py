"""Times rlhf_jax and the installed peers in turn, on the same rows. `docs/performance.md` has the results.

    python experiments/benchmark.py --trl_ppo=ENV1/bin/python --trl=ENV2/bin/python --tunix=ENV3/bin/python
    python experiments/benchmark.py --sizes=pythia_1b

Each peer needs an environment of its own. Without TRL, a plain loop in Transformers stands in.
"""

import argparse
import importlib.util
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any, NamedTuple

import jax
from workloads import RANDOM, WORKLOADS, Workload, prepare

RUNNERS = Path(__file__).parent / "runners"
PHASES = ("sample", "score", "update")
SPARE_STEPS = 8  # ours may compile another token budget in some
CEILING = """
import sys, timeit, jax, jax.numpy as jnp
size = 2048 if jax.default_backend() == "cpu" else 8192
x, product = jnp.ones((size, size), sys.argv[1]), jax.jit(jnp.matmul)
print(2 * size**3 / min(timeit.repeat(lambda: product(x, x).block_until_ready(), number=1, repeat=12)))
print(jax.devices()[0].device_kind)
"""


class Run(NamedTuple):
    steps: list[dict[str, Any]]  # as in `metrics.jsonl`
    startup: float  # seconds from the start of the process to the end of its first step
    memory: float  # peak bytes of the accelerator, else of the process

    @property
    def steady(self) -> list[int]:
        """The steps after the first that compiled nothing."""
        return [i for i, row in enumerate(self.steps) if i and not row.get("time/compile")]

    def median(self, phase: str = "step") -> float:
        return statistics.median(self.steps[i].get(f"time/{phase}", 0) for i in self.steady)


def watch(arguments: list[Any], folder: Path, timed: int, environment: dict[str, str]) -> Run:
    """Runs a process until it has logged its first step and `timed` steady ones."""
    folder.mkdir(exist_ok=True)
    metrics, run, started = folder / "metrics.jsonl", Run([], 0, 0), time.perf_counter()
    with (folder / "output.txt").open("w") as output:
        process = subprocess.Popen(arguments, stdout=output, stderr=output, env=os.environ | environment)
    ended, usage = 0, None
    try:
        while not ended and not (run.steps and len(run.steady) >= timed):
            time.sleep(0.1)
            ended, _, usage = os.wait4(process.pid, os.WNOHANG)
            lines = metrics.read_text().split("\n")[:-1] if metrics.exists() else []
            startup = run.startup or bool(lines) * (time.perf_counter() - started)
            run = Run(list(map(json.loads, lines)), startup, 0)
    finally:
        if not ended:
            os.kill(process.pid, 9)
            usage = os.wait4(process.pid, 0)[2]
    if not run.steps or (timed and not run.steady):
        sys.exit(f"{arguments} failed:\n{(folder / 'output.txt').read_text()[-3000:]}")
    host = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    return run._replace(memory=run.steps[-1].get("memory/peak") or host)


def peers(kind: str, args: argparse.Namespace) -> dict[str, list[Any]]:
    trl = args.trl_ppo if kind == "ppo" else args.trl
    torch = args.trl or args.trl_ppo or (importlib.util.find_spec("torch") and sys.executable)
    found = {}
    if trl and kind != "generate":
        found["TRL"] = [trl, RUNNERS / "with_trl.py"]
    elif torch:
        found["Transformers"] = [torch, RUNNERS / "with_transformers.py"]
    if args.tunix and kind == "grpo" and args.sizes == "cpu":  # it has neither GPT-2 nor Pythia
        found["Tunix"] = [args.tunix, RUNNERS / "with_tunix.py"]
    return found


def compare(name: str, work: Workload, args: argparse.Namespace, scratch: Path, ceiling: float) -> None:
    def job(label: str, runner: list[Any], timed: int, environment: dict[str, str]) -> Run:
        (folder := scratch / f"{name}-{label}").mkdir()
        (folder / "job.json").write_text(json.dumps(work.job._asdict()))
        return watch([*runner, folder], folder, timed, environment)

    def own(label: str, timed: int) -> Run:
        cache, folder = (
            {"JAX_COMPILATION_CACHE_DIR": str(scratch / f"{name}-cache")},
            scratch / f"{name}-{label}",
        )
        if work.job.kind == "generate":
            return job(label, [sys.executable, RUNNERS / "with_rlhf_jax.py"], timed, cache)
        return watch(
            [sys.executable, "-m", "rlhf_jax.main", *work.flags, f"--workdir={folder}"], folder, timed, cache
        )

    def show(system: str, run: Run, first: str) -> None:
        tokens, flops = (
            statistics.median(amount[i] / run.steps[i]["time/step"] for i in run.steady)
            for amount in (work.tokens, work.flops)
        )
        times = [run.steps[i]["time/step"] for i in run.steady]
        phases = " + ".join(f"{run.median(x):.1f}" for x in PHASES) if "time/update" in run.steps[0] else ""
        cells = [name, system, f"{run.median():.2f} ({min(times):.2f} to {max(times):.2f})", phases]
        cells += [f"{run.median() / ours.median():.2f}", f"{tokens:.0f}", f"{flops / ceiling:.0%}"]
        cells += [f"{run.memory / 1e9:.2f}", first, len(run.steps) - 1 - len(run.steady)]
        print("|", *(f"{cell} |" for cell in cells), flush=True)

    def first_step(run: Run) -> str:
        return f"{run.steps[0]['time/step']:.1f} ({run.startup:.0f})"

    timed = args.steps * (3 if work.job.kind == "generate" else 1)
    ours = own("cold", timed)
    show("rlhf_jax", ours, f"{first_step(ours)}; warm {first_step(own('warm', 0))}")
    for system, runner in peers(work.job.kind, args).items():
        theirs = job(system, runner, timed, {})
        show(system, theirs, first_step(theirs))


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument(
        "--sizes", choices=["cpu", *RANDOM], default="cpu", help="the others use random weights"
    )
    parser.add_argument("--steps", type=int, default=3, help="how many are timed")
    parser.add_argument(
        "--microbatch", type=int, default=8, help="the peers'; on a GPU, give the most that fits"
    )
    parser.add_argument("--trl_ppo", help="a Python with TRL 1.12, the last release with PPO")
    parser.add_argument("--trl", help="a Python with a recent TRL")
    parser.add_argument("--tunix", help="a Python with Tunix 0.1.7")
    parser.add_argument("--posts", help="TL;DR posts with summaries, for SFT (default: the built-in ones)")
    parser.add_argument("--pairs", help="TL;DR comparisons, for DPO (default: the built-in ones)")
    args = parser.parse_args()
    jax.config.update("jax_platforms", "cpu")  # an accelerator belongs to one process at a time
    dtype = "float32" if args.sizes in ("cpu", "tiny") else "bfloat16"
    ceiling, device = subprocess.check_output([sys.executable, "-c", CEILING, dtype], text=True).splitlines()
    print(f"A large {dtype} matrix product runs at {float(ceiling) / 1e9:.0f} GFLOP/s on {device}.\n")
    print(
        "| Workload | System | Seconds a step | Sample + score + update | Times ours | Tokens/s | Of ceiling "
        f"| Peak GB | First step (since start) | Later steps that compiled |\n{'|---' * 10}|"
    )
    with tempfile.TemporaryDirectory() as scratch:
        for name in args.workloads:
            data, steps = {"sft": args.posts, "dpo": args.pairs}, 3 * args.steps + SPARE_STEPS
            compare(
                name,
                prepare(name, args.sizes, data, Path(scratch), steps, args.microbatch),
                args,
                Path(scratch),
                float(ceiling),
            )


if __name__ == "__main__":
    main()
