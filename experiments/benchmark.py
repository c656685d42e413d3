"""Times rlhf_jax and the installed peers in turn, on the same rows. `docs/results.md` has the results.

    python experiments/benchmark.py --trl_ppo=ENV1/bin/python --trl=ENV2/bin/python --tunix=ENV3/bin/python
    python experiments/benchmark.py --sizes=pythia_1b

Each peer needs an environment of its own. Without TRL, a plain loop in Transformers stands in.
`--posts`, `--pairs` and `--problems` name the files of TL;DR posts, comparisons and GSM8K problems.

All systems get the same batches in the same order. "Whole run" is the tokens of all steps, divided by the
time from the start of the process to the end of the last step. It includes imports, loading, and compiling
from an empty cache. "Steady" leaves out the first step, and any later step that compiled. A prompt's tokens
count once for each of its responses. In `grpo_long`, each system draws its own samples, so only response
tokens count. Memory is the process's peak before any save. "Of peak FLOPs" is the least arithmetic that the
steady steps need, divided by their time and by the device's matmul rate.

TRL runs without dropout, gradient checkpointing, saving or sample logging, in microbatches of 8. Its PPO
takes two optimizer steps where ours takes four, because it accumulates across minibatches.

The workload `grpo_lag` times `grpo`, and then runs it with a reward that waits for as long as that step took,
without a lag and with a lag of 1.

`--sizes` is for one accelerator: it needs no download, and ends within ten minutes. It compares with a
PyTorch loop that uses autocast and fused AdamW, without `torch.compile`, on random weights and rows of equal
length. Pythia-1B's weights, gradients and optimizer state take 16 GB, so use `--sizes=gpt2` on a small card.
Neither size has been run on a GPU or TPU.
"""

import argparse
import importlib.util
import json
import math
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jax
from workloads import RANDOM, WORKLOADS, Workload, prepare

RUNNERS = Path(__file__).parent / "runners"
PHASES = ("sample", "score", "update")
# At the sizes with random weights. The workloads with a goal come first, in case time runs out.
ACCELERATOR_WORKLOADS = ["grpo", "sft", "generate_8", "grpo_nf4", "sft_float16", "grpo_long"]
ACCELERATOR_SECONDS = 570
ONLY_WITH_TRL = ("kto", "distillation", "grpo_vision")  # and only at the CPU's sizes
WITHOUT_PEERS = ("grpo_nf4", "sft_float16", "grpo_lag")  # compare these with our own `grpo` and `sft`
SLOW_REWARD = "--config.reward.functions=rlhf_jax.tasks.filler:slow_even_length"
GOALS = {
    ("grpo", "Transformers"): "5 times ours",
    ("ppo", "Transformers"): "5 times ours",
    ("sft", "rlhf_jax"): "40% of peak FLOPs",
}
COLUMNS = [
    "Workload",
    "System",
    "Tokens/s, whole run",
    "Tokens/s, steady",
    "Seconds, whole run",
    "Start + first step",
    "Steady step",
    "Sample + score + update",
    "Of peak FLOPs",
    "Decoding, of bandwidth",
    "Peak GB",
    "Later steps that compiled",
    "Notes",
]
# Published dense bfloat16 TFLOP/s, by JAX's `device_kind`.
PEAKS = {
    "NVIDIA B200": 2250,
    "NVIDIA H200": 989,
    "NVIDIA H100 80GB HBM3": 989,
    "NVIDIA H100 NVL": 835,
    "NVIDIA H100 PCIe": 756,
    "NVIDIA A100-SXM4-40GB": 312,
    "NVIDIA A100-SXM4-80GB": 312,
    "NVIDIA A100-PCIE-40GB": 312,
    "NVIDIA A100 80GB PCIe": 312,
    "NVIDIA L40S": 362,
    "NVIDIA L4": 121,
    "TPU v4": 275,
    "TPU v5 lite": 197,
    "TPU v5": 459,
    "TPU v6 lite": 920,
}
MEASURE = """
import json, jax
from rlhf_jax.tools.model_checks import fastest_dtype
from rlhf_jax.tools.selftest import memory_bandwidth, product_flops
device, dtype = jax.devices()[0], {dtype!r} or fastest_dtype()
print(json.dumps([device.platform, device.device_kind, dtype, product_flops(dtype), memory_bandwidth()]))
"""


class NotRun(Exception):
    """Why a system has no result."""


class Device(NamedTuple):
    platform: str
    kind: str
    dtype: str
    product: float  # measured FLOP/s
    bandwidth: float  # measured bytes/s

    @classmethod
    def measured(cls, sizes: str) -> "Device":
        code = MEASURE.format(dtype="float32" if sizes == "cpu" else None)
        return cls(*json.loads(subprocess.check_output([sys.executable, "-c", code]).splitlines()[-1]))

    @property
    def published(self) -> float | None:
        return 1e12 * PEAKS[self.kind] if self.dtype == "bfloat16" and self.kind in PEAKS else None

    @property
    def peak(self) -> float:
        return self.published or self.product

    def __str__(self) -> str:
        peak = f"the published {self.peak / 1e12:.0f} TFLOP/s" if self.published else "that measured product"
        return (
            f"On {self.kind}, a large {self.dtype} matrix product runs at {self.product / 1e9:.0f} GFLOP/s, "
            f"and memory at {self.bandwidth / 1e9:.0f} GB/s. Shares of peak FLOPs are of {peak}."
        )


class Run(NamedTuple):
    steps: list[dict[str, Any]]  # as in `metrics.jsonl`
    ends: list[float]  # seconds from the start of the process to the end of each step
    memory: float  # peak bytes of the accelerator, else of the process

    @property
    def steady(self) -> list[int]:
        """The steps after the first that compiled nothing, or else all steps after the first."""
        later = range(1, len(self.steps))
        return [i for i in later if not self.steps[i].get("time/compile")] or list(later)

    def seconds(self, phase: str = "step") -> float:
        """Returns the phase's total time in the steady steps."""
        return sum(self.steps[i].get(f"time/{phase}", 0) for i in self.steady)


def watch(arguments: list[Any], folder: Path, count: int, deadline: float, **options: Any) -> Run:
    """Runs a process until it has logged `count` steps. `options` go to `subprocess.Popen`."""
    folder.mkdir(exist_ok=True)
    metrics, started = folder / "metrics.jsonl", time.perf_counter()
    if started > deadline:
        raise NotRun("the deadline passed")
    with (folder / "output.txt").open("w") as output:
        process = subprocess.Popen(arguments, stdout=output, stderr=output, **options)
    ended, usage, lines, ends = 0, None, [], []
    try:
        while not ended and len(lines) < count and time.perf_counter() < deadline:
            time.sleep(0.05)
            ended, _, usage = os.wait4(process.pid, os.WNOHANG)
            lines = metrics.read_text().split("\n")[:-1][:count] if metrics.exists() else []
            ends += [time.perf_counter() - started] * (len(lines) - len(ends))
    finally:
        if not ended:
            os.kill(process.pid, 9)
            usage = os.wait4(process.pid, 0)[2]
    if len(lines) < count:
        if not ended:
            raise NotRun(f"the deadline passed after {len(lines)} steps")
        print(f"{arguments} failed:\n{(folder / 'output.txt').read_text()[-3000:]}", file=sys.stderr)
        raise NotRun("it failed, with the output above")
    assert usage
    steps, host = list(map(json.loads, lines)), usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    return Run(steps, ends, steps[-1].get("memory/peak") or host)


def peers(name: str, kind: str, args: argparse.Namespace) -> dict[str, list[Any]]:
    trl = args.trl_ppo if kind == "ppo" else args.trl
    torch = args.trl or args.trl_ppo or (importlib.util.find_spec("torch") and sys.executable)
    found = {}
    if trl and kind != "generate":
        found["TRL"] = [trl, RUNNERS / "with_trl.py"]
    elif torch and name not in ONLY_WITH_TRL:
        found["Transformers"] = [torch, RUNNERS / "with_transformers.py"]
    if args.tunix and name in ("grpo", "grpo_long") and args.sizes == "cpu":  # it lacks the other models
        found["Tunix"] = [args.tunix, RUNNERS / "with_tunix.py"]
    return found


def show(*cells: Any) -> None:
    print("|", *(f"{cell} |" for cell in cells), flush=True)


def show_missing(name: str, system: str, reason: Any) -> None:
    show(name, system, f"not run: {reason}", *[""] * (len(COLUMNS) - 3))


def results(run: Run, work: Workload, device: Device, goal: str | None) -> list[Any]:
    """Returns a row of the table, from its third column on."""

    def total(amounts: list[Any], steps: Sequence[int]) -> float:
        shares = [x["length"] / work.job.new_tokens if work.job.stop_tokens else 1 for x in run.steps]
        return sum(shares[i] * amounts[i] for i in steps)

    def steady_rate(amounts: list[Any], phase: str = "step") -> float:
        return total(amounts, run.steady) / run.seconds(phase)

    def mean_seconds(phase: str) -> str:
        return f"{run.seconds(phase) / len(run.steady):.{2 if device.platform == 'cpu' else 3}f}"

    kind, first, last, notes = work.job.kind, run.steps[0]["time/step"], run.steps[-1], []
    decoding = "step" if kind == "generate" else "sample" if "time/sample" in last else None
    if "microbatch" in last and kind != "generate":
        notes.append(f"microbatches of up to {last['microbatch']}")
    if work.job.stop_tokens:
        notes.append(f"mean length {statistics.mean(x['length'] for x in run.steps):.0f}")
    if goal:
        notes.append(f"goal on an H100: {goal}")
    return [
        f"{total(work.tokens, range(len(run.steps))) / run.ends[-1]:.1f}",
        f"{steady_rate(work.tokens):.1f}",
        f"{run.ends[-1]:.1f}",
        f"{run.ends[0] - first:.1f} + {first:.1f}",
        mean_seconds("step"),
        " + ".join(map(mean_seconds, PHASES)) if "time/update" in last else "",
        f"{steady_rate(work.flops) / device.peak:.0%}",
        f"{steady_rate(work.traffic, decoding) / device.bandwidth:.0%}" if decoding else "",
        f"{run.memory / 1e9:.2f}",
        sum(bool(x.get("time/compile")) for x in run.steps[1:]),
        "; ".join(notes),
    ]


def compare(name: str, args: argparse.Namespace, scratch: Path, device: Device, deadline: float) -> bool:
    """Prints a row per system. Returns True if all of them ran."""
    if time.perf_counter() > deadline:
        show_missing(name, "all", "the deadline passed")
        return False
    work = prepare(name, args, scratch, args.steps, device.dtype, device.platform)
    kind, others = work.job.kind, {} if name in WITHOUT_PEERS else peers(name, work.job.kind, args)
    checkouts = {"rlhf_jax": RUNNERS.parents[1]} | ({"baseline": args.baseline} if args.baseline else {})

    def run(system: str, root: Path | None, *flags: str) -> Run:
        folder = scratch / f"{name}-{system}"
        environment = os.environ | {"JAX_COMPILATION_CACHE_DIR": f"{folder}-cache"}
        if root:
            environment["PYTHONPATH"] = os.pathsep.join([str(root.resolve()), *sys.path[1:]])
        if root and kind != "generate":
            command = [sys.executable, "-m", "rlhf_jax.main", *work.flags, *flags, f"--workdir={folder}"]
        else:
            folder.mkdir()
            (folder / "job.json").write_text(json.dumps(work.job._asdict()))
            command = [*others.get(system, [sys.executable, RUNNERS / "with_rlhf_jax.py"]), folder]
        return watch(command, folder, args.steps, deadline, env=environment, cwd=root)

    complete = True
    for system in (x for x in (*checkouts, *others) if not args.systems or x in args.systems):
        try:
            goal = None if args.sizes == "cpu" or name in WITHOUT_PEERS else GOALS.get((kind, system))
            show(name, system, *results(plain := run(system, checkouts.get(system)), work, device, goal))
            for lag in (0, 1) if (name, system) == ("grpo_lag", "rlhf_jax") else ():
                seconds, label = plain.seconds() / len(plain.steady), f"slow reward, lag {lag}"
                flags = SLOW_REWARD, f"--config.user.seconds={seconds}", f"--config.rollout.lag={lag}"
                show(name, label, *results(run(label, checkouts[system], *flags), work, device, None))
        except NotRun as reason:
            show_missing(name, system, reason)
            complete = False
    if not (others or args.systems or name in WITHOUT_PEERS):
        show_missing(
            name, "a peer", "it needs --trl" if name in ONLY_WITH_TRL else "PyTorch is not installed"
        )
    return complete


def main() -> int:
    started = time.perf_counter()
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("--sizes", choices=["cpu", *RANDOM], default="cpu", help="the others use random weights")
    add(
        "--workloads",
        nargs="+",
        choices=WORKLOADS,
        help=f"default: all, or with --sizes {ACCELERATOR_WORKLOADS}",
    )
    add("--steps", type=int, default=5, help="the steps of each run, at least 2")
    add("--systems", nargs="+", help="run only these, as the table names them (default: all)")
    add("--baseline", type=Path, help="another checkout of rlhf_jax, to time beside this one")
    add("--seconds", type=float, help=f"the deadline (default: none, or with --sizes {ACCELERATOR_SECONDS})")
    add(
        "--microbatch",
        type=int,
        help="the peers' (default: 8, or with --sizes 64). The Transformers loop halves it until it fits",
    )
    add("--trl_ppo", help="a Python with TRL 1.12, the last release with PPO")
    add("--trl", help="a Python with a recent TRL")
    add("--tunix", help="a Python with Tunix")
    add("--posts", help="TL;DR posts with summaries, for SFT (default: the built-in ones)")
    add("--pairs", help="TL;DR comparisons, for DPO (default: the built-in ones)")
    add("--problems", help="GSM8K problems, for grpo_long (default: the built-in ones)")
    if parser.parse_args().sizes == "cpu":
        parser.set_defaults(workloads=list(WORKLOADS), seconds=math.inf, microbatch=8)
    else:
        parser.set_defaults(workloads=ACCELERATOR_WORKLOADS, seconds=ACCELERATOR_SECONDS, microbatch=64)
    args = parser.parse_args()
    if args.steps < 2:
        parser.error("--steps must be at least 2, since the steady figures leave out the first step")
    if args.sizes != "cpu" and set(args.workloads) & set(ONLY_WITH_TRL):
        parser.error(f"{', '.join(ONLY_WITH_TRL)} have no sizes with random weights")
    jax.config.update("jax_platforms", "cpu")  # an accelerator belongs to one process at a time
    device = Device.measured(args.sizes)
    print(f"{device}\n")
    show(*COLUMNS)
    print(f"{'|---' * len(COLUMNS)}|")
    with tempfile.TemporaryDirectory() as scratch:
        complete = [compare(x, args, Path(scratch), device, started + args.seconds) for x in args.workloads]
    return 0 if all(complete) else 1


if __name__ == "__main__":
    sys.exit(main())
