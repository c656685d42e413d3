"""What the checks and the timings share: short training runs, and the device's fastest dtype."""

import contextlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax

from rlhf_jax.config import base_config
from rlhf_jax.config.fields import override
from rlhf_jax.run.train import train

QUIET = {"log": {"quiet": True, "tensorboard": False}, "evaluation.before": False}


class _Interrupted(Exception):
    pass


def metrics_of(
    workdir: Path, fields: dict, rows: list[dict], reward: Callable | None = None, until: int | None = None
) -> list[dict[str, Any]]:
    """Trains or resumes, and returns the metrics of the steps that ran.

    Step `until` ends the run as a crash would, which saves the time of validating, saving and exporting.
    """
    steps = []

    def on_step(metrics: dict[str, Any], _: Any) -> None:
        steps.append(metrics)
        if metrics["step"] == until:
            raise _Interrupted

    config = override(base_config(), QUIET | fields)
    with contextlib.suppress(_Interrupted):
        run = train(config, workdir, train_data=rows, validation_data=rows, rewards=reward, on_step=on_step)
        if run.stopped:
            raise KeyboardInterrupt
    return steps


def has_bfloat16(device: Any) -> bool:
    """Whether it has bfloat16 matrix units: a TPU, or a GPU from Ampere on."""
    before_ampere = getattr(device, "compute_capability", "").startswith(("5.", "6.", "7."))
    return device.platform != "cpu" and not before_ampere


def fastest_dtype() -> str:
    return "bfloat16" if has_bfloat16(jax.devices()[0]) else "float32"
