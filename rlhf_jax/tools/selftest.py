"""`--mode=selftest` checks and times this machine, with no config, download or network.

Each check and each timing takes a scratch folder, and returns a dict with a `message`. A check also returns
`passed`, which is None if it does not apply to this machine.
"""

import contextlib
import functools
import json
import platform
import re
import statistics
import tempfile
import time
import timeit
import traceback
from collections.abc import Callable
from importlib import metadata
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np

from rlhf_jax.arrays.batch import Metrics
from rlhf_jax.config import base_config
from rlhf_jax.config.fields import override
from rlhf_jax.core.algorithm import Term
from rlhf_jax.errors import UserError
from rlhf_jax.hf.export import export
from rlhf_jax.hf.pretrained import Pretrained
from rlhf_jax.policy import Policy
from rlhf_jax.run.train import train
from rlhf_jax.tools import model_checks
from rlhf_jax.tools.model_checks import CAUSAL, Result, fastest_dtype, random_model, relative_error, within

# The packages whose versions are reported: JAX, its plugins and device libraries, and the main dependencies.
PACKAGES = r"rlhf.jax|jax(lib|.*plugin)?|libtpu|nvidia.cudnn.cu\d+|flax|optax|orbax.checkpoint|transformers"
VERDICTS = {True: "passed", False: "FAILED", None: "does not apply"}


def run(folder: Path) -> bool:
    """Runs the self-test, writes `selftest.json` in `folder`, prints a summary, and returns the verdict."""
    if jax.process_count() > 1:
        raise UserError("The self-test checks one host, but JAX is connected to several. Run it on one host.")
    file = folder / "selftest.json"
    try:
        folder.mkdir(parents=True, exist_ok=True)
        file.write_text("{}\n")  # clear any earlier results, in case this self-test is interrupted
    except OSError as error:
        raise UserError(f"{file} cannot be written ({error}). Choose another --workdir.") from None
    with tempfile.TemporaryDirectory() as scratch:
        checked = {x.__name__: _attempt(x, Path(scratch)) for x in CHECKS}
        timed = {x.__name__: _attempt(x, Path(scratch)) for x in TIMINGS}
    machine, results = _machine(), checked | timed
    failed = [name for name, result in results.items() if result.get("passed") is False]
    report = {"passed": not failed, "machine": machine, "checks": checked, "timings": timed}
    file.write_text(json.dumps(report, indent=2) + "\n")

    print(f"\nResults are in {file}. For a bug report, paste this block:\n\n```")
    print(f"rlhf_jax self-test: {'FAILED ' + ', '.join(failed) if failed else 'passed'}")
    for name, value in machine.items():
        print(f"{name}: {value}")
    for name, result in results.items():
        verdict = VERDICTS[result["passed"]] if "passed" in result else "timed"
        print(f"{name}: {verdict} ({result['seconds']:.0f} s). {result['message']}")
    print("```")
    return not failed


def _attempt(part: Callable[[Path], Result], scratch: Path) -> Result:
    print(f"Running {part.__name__}", flush=True)
    started = time.perf_counter()
    try:
        result = part(scratch)
    except Exception as error:
        traceback.print_exc()
        result = {"passed": False, "message": f"{type(error).__name__}: {error}"}
    # File paths would reveal user and project names. The home folder is removed first, because the pattern
    # for paths would stop at a space in its name.
    message = result["message"].replace(f"{Path.home()}/", "/")
    message = " ".join(re.sub(r"(?<![\w)\]])(?:/|[A-Z]:\\)[^\s'\"]+", "<path>", message).split())
    return result | {"message": message[:500], "seconds": round(time.perf_counter() - started, 1)}


def _machine() -> dict[str, str]:
    device = jax.devices()[0]
    packages = (x for x in metadata.distributions() if re.fullmatch(PACKAGES, x.name or ""))
    limit = (device.memory_stats() or {}).get("bytes_limit")
    return {
        "system": f"{platform.platform()}, Python {platform.python_version()}",
        "packages": ", ".join(sorted({f"{x.name} {x.version}" for x in packages})),
        "devices": f"{jax.device_count()} x {device.device_kind}"
        + (f", {limit / 1e9:.1f} GB usable per device" if limit else ""),
        "runtime": " ".join(device.client.platform_version.split()),
    }


# Checks that train

QUIET = {"log": {"quiet": True, "tensorboard": False}, "evaluation.before": False}


class _Interrupted(Exception):
    pass


def metrics_of(
    workdir: Path, fields: dict, rows: list[dict], reward: Callable | None = None, until: int | None = None
) -> list[Metrics]:
    """Trains or resumes a run, and returns the metrics of the steps that ran.

    To save time, the run is aborted after step `until`, before its final validation, save and export.
    """
    steps = []

    def on_step(metrics: Metrics, _: list[dict]) -> None:
        steps.append(metrics)
        if metrics["step"] == until:
            raise _Interrupted

    config = override(base_config(), QUIET | fields)
    with contextlib.suppress(_Interrupted):
        run = train(config, workdir, train_data=rows, validation_data=rows, rewards=reward, on_step=on_step)
        if run.stopped:
            raise KeyboardInterrupt
    return steps


# A toy task for PPO. For the prompt ":a", a response is rewarded if its first token id is in the lower half
# of the vocabulary. For "::b", the id must be in the upper half.
CUES = [{"prompt": ":a", "high": False}, {"prompt": "::b", "high": True}] * 32
PPO = {
    "model.name": "tiny-random:llama",
    "generation": {"min_new_tokens": 2, "max_new_tokens": 2},
    "kl.coef": 0.001,
    "ppo.epochs": 2,
    "optimizer": {"learning_rate": 3e-3, "schedule": "constant"},
    "train": {"steps": 40, "batch_size": 64, "deterministic": True},
    "mesh.data": 1,
}


def sampler_against_trainer(scratch: Path) -> Result:
    """Checks that the sampler's log-probs match the trainer's, using all devices.

    Two steps are run, so that the check also fails if the sampler does not get the updated weights.
    """
    export(Pretrained(CAUSAL), jax.device_put(random_model(CAUSAL)[1]), scratch / "model")
    fields = {
        "algorithm": "grpo",
        "model": {"name": str(scratch / "model"), "dtype": "auto"},
        "generation": {"max_new_tokens": 16, "responses_per_prompt": 4},
        "kl.coef": 0.0,
        "optimizer.learning_rate": 3e-3,
        "mesh.fsdp": None,
    }
    rows = [{"prompt": "Pack my box with five dozen jugs."[: 1 + 4 * i], "high": True} for i in range(8)]
    gap = np.max([x["sampler_gap"] for x in metrics_of(scratch / "sampler", fields, rows, _cued, until=2)])
    return within(gap, 0.05, "In 16 bits, sampler and trainer log-probs differ, in nats per token,")


def float16_training(scratch: Path) -> Result:
    """Compares LoRA on a 4-bit model in float16 and float32. The first gradient overflows the loss scale."""
    rows, steps = [{"prompt": "Pack my box", "completion": " with jugs."}] * 8, []
    for dtype in ("float16", "float32"):
        fields = {
            "algorithm": "sft",
            "model": {"name": CAUSAL, "dtype": dtype, "quantize": "nf4", "lora_rank": 4},
            "train": {"steps": 4, "loss_terms": {"sft": Term(lambda now, _: -now.logprobs, 1000.0)}},
            "optimizer.learning_rate": 3e-3,
        }
        steps.append(metrics_of(scratch / dtype, fields, rows, until=3))
    if not steps[0][0]["overflows"]:
        return {"passed": False, "message": "A gradient beyond float16's range was not noticed."}
    half, full = (np.array([[x["loss"], x["grad_norm"]] for x in run]) for run in steps)
    error = abs(half / full - 1).max()
    return within(error, 0.02, "In float16, the loss and gradient differ from float32's")


def ppo_learns(scratch: Path) -> Result:
    """Checks that PPO learns a task whose answer depends on the prompt. Ignoring the prompt scores 0.5."""
    rewards = [step["reward"] for step in _uninterrupted_ppo(scratch)]
    last = float(np.mean(rewards[-5:]))
    message = f"In {len(rewards)} steps, reward went from {rewards[0]:.2f} to {last:.2f} (must exceed 0.7)."
    return {"passed": last > 0.7, "message": message}


def all_devices_against_one(scratch: Path) -> Result:
    if (count := jax.device_count()) == 1:
        return {"passed": None, "message": "There is only one device."}
    mesh = {"mesh.fsdp": None, "mesh.tensor": 2 if count % 4 == 0 else 1}
    steps = metrics_of(scratch / "sharded", PPO | mesh, CUES, _cued, until=2)
    return _like_uninterrupted(steps, scratch, 0.01, f"PPO's metrics on {count} devices and on 1 differ")


def save_and_resume(scratch: Path) -> Result:
    """Interrupts a run one step after its checkpoint, resumes it, and compares it with an unbroken run.

    With `train.deterministic`, the two must agree to the last bit.
    """
    fields = PPO | {"train.checkpoint_every": 2}
    metrics_of(scratch / "resumed", fields, CUES, _cued, until=3)
    steps = metrics_of(scratch / "resumed", fields, CUES, _cued, until=4)
    if steps[0]["step"] != 3:
        return {"passed": False, "message": f"The run resumed at step {steps[0]['step']}, not at step 3."}
    return _like_uninterrupted(steps, scratch, 0, "Metrics of resumed and uninterrupted runs differ")


CHECKS = (
    model_checks.plain_attention,
    model_checks.float32_products,
    model_checks.fused_attention,
    sampler_against_trainer,
    model_checks.quantized_weights,
    float16_training,
    ppo_learns,
    all_devices_against_one,
    save_and_resume,
)


def _cued(completion_ids: list[list[int]], high: list[bool], **_: object) -> list[float]:
    return [float((ids[0] >= 132) == wanted) for ids, wanted in zip(completion_ids, high, strict=True)]


@functools.cache
def _uninterrupted_ppo(scratch: Path) -> list[Metrics]:
    """Runs PPO to the end on one device, including the export, and returns each step's metrics."""
    return metrics_of(scratch / "uninterrupted", PPO, CUES, _cued)


def _like_uninterrupted(steps: list[Metrics], scratch: Path, limit: float, what: str) -> Result:
    """Passes if the relative difference of these metrics from an uninterrupted run's is within `limit`."""
    expected = [_uninterrupted_ppo(scratch)[step["step"] - 1] for step in steps]
    errors = [
        relative_error(np.array([x[name] for x in steps]), np.array([x[name] for x in expected]))
        for name in ("reward", "entropy", "approx_kl", "grad_norm")
    ]
    return within(np.max(errors), limit, what)


# Timings on one device, reported as a share of its measured memory bandwidth or FLOP/s

# The timed models are wide enough to saturate a device and exceed its caches, but shallow, to compile fast.
_LLAMA = "tiny-random:llama,head_dim=128,num_attention_heads={},hidden_size={},intermediate_size={}"
SMALL = _LLAMA.format(8, 1024, 3072) + ",num_hidden_layers=2,vocab_size=8192"
LARGE = _LLAMA.format(16, 2048, 8192) + ",num_hidden_layers=4,vocab_size=32768"


def decoding(_: Path) -> Result:
    name, tokens = (SMALL, 32) if _on_cpu() else (LARGE, 256)
    dtype, rows = fastest_dtype(), 8
    policy = Policy.from_pretrained(name, dtype=dtype, min_new_tokens=tokens, max_new_tokens=tokens)
    generate = functools.partial(policy.generate, ["Once"], responses_per_prompt=rows)
    seconds = min(timeit.repeat(generate, number=1, repeat=4)) / tokens
    weights, bandwidth = _multiplied_weights(name), memory_bandwidth()
    share = weights * jnp.dtype(dtype).itemsize / seconds / bandwidth
    return {
        "seconds_per_token": seconds,
        "bytes_per_second": bandwidth,
        "share_of_bandwidth": share,
        "message": f"{1e3 * seconds:.2f} ms per token for {rows} rows and {weights / 1e6:.0f}M weights in "
        f"{dtype}: {share:.0%} of the measured {bandwidth / 1e9:.0f} GB/s.",
    }


def update(scratch: Path) -> Result:
    name, rows, length = (SMALL, 4, 128) if _on_cpu() else (LARGE, 32, 512)
    dtype = fastest_dtype()
    fields = {
        "algorithm": "sft",
        "model": {"name": name, "dtype": dtype},
        "data.max_completion_length": length,
        "train": {"batch_size": rows, "steps": 5},
        "mesh.data": 1,
    }
    # The tokenizer makes one token per byte and appends EOS, so each completion has `length` tokens.
    data = [{"prompt": "Once", "completion": "x" * (length - 1)}] * rows
    steps = metrics_of(scratch / "update", fields, data, until=4)
    seconds = statistics.median(step["time/update"] for step in steps[1:])
    weights, flops = _multiplied_weights(name), product_flops(dtype)
    share = 6 * weights * rows * length / seconds / flops
    return {
        "seconds_per_update": seconds,
        "flops_per_second": flops,
        "share_of_product": share,
        "message": f"{seconds:.3f} s for SFT on {rows * length} tokens and {weights / 1e6:.0f}M weights in "
        f"{dtype}: {share:.0%} of a matrix product's measured {flops / 1e12:.3g} TFLOP/s.",
    }


TIMINGS = (decoding, update)


def memory_bandwidth() -> float:
    """Measures memory bandwidth in bytes per second, by updating an array far larger than the caches."""
    x, add = jnp.zeros(2**26 if _on_cpu() else 2**28), jax.jit(lambda x: x + 1, donate_argnums=0)

    # Queue many array additions before waiting for a result, so that launch overhead is not measured.
    def eight_passes() -> None:
        nonlocal x
        for _ in range(8):
            x = add(x)
        x.block_until_ready()

    return 8 * 2 * x.nbytes / min(timeit.repeat(eight_passes, number=1, repeat=4))


def product_flops(dtype: str) -> float:
    """Returns the floating-point operations per second of a large matmul."""
    size = 2048 if _on_cpu() else 8192
    x = jnp.ones((size, size), dtype)
    product = jax.jit(functools.partial(jnp.matmul, precision="highest" if dtype == "float32" else None))
    return 2 * size**3 / min(timeit.repeat(lambda: product(x, x).block_until_ready(), number=1, repeat=12))


def _on_cpu() -> bool:
    return jax.devices()[0].platform == "cpu"


def _multiplied_weights(name: str) -> int:
    """Counts the weights that take part in matmuls, which excludes the embedding table."""
    return sum(x.size for x in jax.tree.leaves(Pretrained(name).shapes() | {"embed": None}))
