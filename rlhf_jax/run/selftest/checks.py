"""Each check takes a scratch folder, and returns `passed` (None if it does not apply) and a `message`."""

import functools
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from rlhf_jax.arrays.batch import Sequences
from rlhf_jax.hf.export import export
from rlhf_jax.hf.pretrained import Pretrained
from rlhf_jax.models import attention
from rlhf_jax.models.architecture import Params
from rlhf_jax.models.transformer import Transformer
from rlhf_jax.run.selftest import reference
from rlhf_jax.run.selftest.runs import has_bfloat16, metrics_of

Result = dict[str, Any]

# Four query heads on two key heads, of a size that the fused kernels accept.
CAUSAL = "tiny-random:llama,hidden_size=128,head_dim=64"
WINDOWED = "tiny-random:mistral,hidden_size=128,head_dim=64,sliding_window=12"
# Two responses share each prompt. The lengths straddle the kernels' blocks of 128.
_random = np.random.default_rng(0)
PROMPTS = [_random.integers(256, size=n).tolist() for n in (270, 100, 1)]
_LENGTHS = ((140, 9), (1, 60), (30, 129))
RESPONSES = [[_random.integers(256, size=n).tolist() for n in pair] for pair in _LENGTHS]

# The prompt's last letter says which half of the vocabulary is rewarded.
CUES = [{"prompt": ":a", "high": False}, {"prompt": "::b", "high": True}] * 32
PPO = {
    "model.name": "tiny-random:llama",
    "generation": {"min_new_tokens": 2, "max_new_tokens": 2},
    "kl.coef": 0.001,
    "ppo.epochs": 2,
    "optimizer": {"learning_rate": 3e-3, "schedule": "constant"},
    "train": {"steps": 40, "batch_size": 64},
    "mesh.data": 1,
}


def plain_attention(_: Path) -> Result:
    with jax.default_matmul_precision("highest"):
        error = np.max([_error_from_numpy(name) for name in (CAUSAL, WINDOWED)])
    return _within(error, 1e-4, "Logits differ from NumPy's")


def float32_products(_: Path) -> Result:
    """TF32 and bfloat16 products both exceed the limit."""
    return _within(_error_from_numpy(CAUSAL), 1e-4, "At the default precision, logits differ from float64")


def fused_attention(_: Path) -> Result:
    """Both attentions run in bfloat16, so the limit allows for the rounding of the whole model."""
    errors = []
    for name in (CAUSAL, WINDOWED):
        arch, params = _model(name)
        kernel, reason = attention.choose("auto", arch, jnp.bfloat16)
        if kernel == "plain":  # a failure on a device that should have a kernel
            passed = False if has_bfloat16(jax.devices()[0]) else None
            return {"passed": passed, "message": f"Training uses plain attention: {reason}."}
        fused, plain = (
            _logits_and_gradients(Transformer(arch, jnp.bfloat16, attention=x), params)
            for x in (kernel, "plain")
        )
        errors += jax.tree.leaves(jax.tree.map(_relative_error, fused, plain))
    return _within(np.max(errors), 0.08, f"Logits and gradients with {kernel} differ from plain attention's")


def sampler_against_trainer(scratch: Path) -> Result:
    """On all devices. The second step also shows whether the sampler got the updated weights."""
    export(Pretrained(CAUSAL), jax.device_put(_model(CAUSAL)[1]), scratch / "model")
    fields = {
        "algorithm": "grpo",
        "model": {"name": str(scratch / "model"), "dtype": "bfloat16"},
        "generation": {"max_new_tokens": 16, "responses_per_prompt": 4},
        "kl.coef": 0.0,
        "optimizer.learning_rate": 3e-3,
        "train.pack_tokens": False,
        "mesh.fsdp": None,
    }
    rows = [{"prompt": "Pack my box with five dozen jugs."[: 1 + 4 * i], "high": True} for i in range(8)]
    gap = np.max([x["sampler_gap"] for x in metrics_of(scratch / "sampler", fields, rows, _cued, until=2)])
    return _within(gap, 0.05, "In bfloat16, sampler and trainer log-probs differ, in nats per token,")


def ppo_learns(scratch: Path) -> Result:
    """A policy that ignores the prompt gets 0.5."""
    rewards = [step["reward"] for step in _uninterrupted_ppo(scratch)]
    last = float(np.mean(rewards[-5:]))
    message = f"In {len(rewards)} steps, reward went from {rewards[0]:.2f} to {last:.2f} (must exceed 0.7)."
    return {"passed": last > 0.7, "message": message}


def all_devices_against_one(scratch: Path) -> Result:
    if (count := jax.device_count()) == 1:
        return {"passed": None, "message": "There is only one device."}
    mesh = {"mesh.fsdp": None, "mesh.tensor": 2 if count % 4 == 0 else 1}
    steps = metrics_of(scratch / "sharded", PPO | mesh, CUES, _cued, until=2)
    return _within(_departure(steps, scratch), 0.01, f"PPO's metrics on {count} devices and on 1 differ")


def save_and_resume(scratch: Path) -> Result:
    """The run is interrupted one step after its checkpoint."""
    fields = PPO | {"train.checkpoint_every": 2}
    metrics_of(scratch / "resumed", fields, CUES, _cued, until=3)
    steps = metrics_of(scratch / "resumed", fields, CUES, _cued, until=4)
    if steps[0]["step"] != 3:
        return {"passed": False, "message": f"The run resumed at step {steps[0]['step']}, not at step 3."}
    return _within(_departure(steps, scratch), 0.01, "Metrics of resumed and uninterrupted runs differ")


CHECKS = (
    plain_attention,
    float32_products,
    fused_attention,
    sampler_against_trainer,
    ppo_learns,
    all_devices_against_one,
    save_and_resume,
)


def _within(error: Any, limit: float, what: str) -> Result:
    """A NaN fails."""
    return {"passed": bool(error <= limit), "message": f"{what} by {error:.1e} (limit {limit:g})."}


def _relative_error(found: Any, expected: Any) -> float:
    return float(np.linalg.norm(found - expected) / np.linalg.norm(expected))


def _model(name: str) -> tuple[Any, Params]:
    """An architecture, and weights large enough that the logits depend on what each token attends to."""
    source, random = Pretrained(name), np.random.default_rng(0)

    def draw(x: jax.ShapeDtypeStruct) -> np.ndarray:
        return random.normal(float(x.ndim == 1), x.shape[-1] ** -0.5, x.shape).astype(np.float32)

    return source.arch, jax.tree.map(draw, source.shapes())


def _logits(model: Transformer, params: Params, sequences: Sequences) -> jax.Array:
    """[B, G, R, V], and 0 in the padding."""
    logits = model.logits(params, model.hidden(params, sequences))
    return jnp.where(sequences.response_mask[..., None], logits, 0)


def _error_from_numpy(name: str) -> float:
    """The relative error of the worst response."""
    arch, params = _model(name)
    sequences, errors = Sequences.from_lists(PROMPTS, RESPONSES), []
    found = jax.jit(_logits, static_argnums=0)(Transformer(arch), params, sequences)
    for prompt, responses, rows in zip(PROMPTS, RESPONSES, np.asarray(found), strict=True):
        for response, row in zip(responses, rows, strict=True):
            expected = reference.logits(arch, params, prompt + response)[len(prompt) - 1 : -1]
            errors.append(_relative_error(row[: len(response)], expected))
    return np.max(errors)


def _logits_and_gradients(model: Transformer, params: Params) -> tuple[Params, np.ndarray]:
    def loss(params: Params, s: Sequences) -> tuple[jax.Array, jax.Array]:
        logits = _logits(model, params, s)
        return jnp.take_along_axis(logits, s.response[..., None], -1).sum(), logits

    sequences = Sequences.from_lists(PROMPTS, RESPONSES)
    return jax.device_get(jax.jit(jax.grad(loss, has_aux=True))(params, sequences))


def _cued(completion_ids: list[list[int]], high: list[bool], **_: Any) -> list[float]:
    return [float((ids[0] >= 132) == wanted) for ids, wanted in zip(completion_ids, high, strict=True)]


@functools.cache
def _uninterrupted_ppo(scratch: Path) -> list[dict[str, Any]]:
    """An uninterrupted run on one device, including its export."""
    return metrics_of(scratch / "uninterrupted", PPO, CUES, _cued)


def _departure(steps: list[dict[str, Any]], scratch: Path) -> float:
    """The largest relative difference from the same steps of the uninterrupted run."""
    expected = [_uninterrupted_ppo(scratch)[step["step"] - 1] for step in steps]
    errors = [
        _relative_error(*(np.array([step[name] for step in run]) for run in (steps, expected)))
        for name in ("reward", "entropy", "approx_kl", "grad_norm")
    ]
    return np.max(errors)
