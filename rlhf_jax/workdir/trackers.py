"""TensorBoard and Weights & Biases. Each is a context manager that yields `write(step, metrics, samples)`."""

import contextlib
import importlib.util
import math
import uuid
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from rlhf_jax.errors import UserError
from rlhf_jax.rewards.text import plain

Write = Callable[[int, Mapping[str, float], Sequence[Mapping[str, Any]]], None]


@contextlib.contextmanager
def tensorboard(folder: Path, start: int) -> Iterator[Write]:
    from tensorboardX import SummaryWriter

    def write(step: int, metrics: Mapping[str, float], _: object) -> None:
        for name, value in metrics.items():
            if math.isfinite(value):
                writer.add_scalar(name, value, step)

    with SummaryWriter(str(folder / "tensorboard"), purge_step=start + 1, flush_secs=10) as writer:
        yield write


def require_wandb() -> None:
    spec = importlib.util.find_spec("wandb")
    if spec is None or spec.origin is None:  # a `wandb/` log folder looks like a namespace package
        raise UserError("log.wandb_project is set, but wandb is not installed. Run `pip install wandb`.")


@contextlib.contextmanager
def weights_and_biases(folder: Path, project: str, name: str, config: Mapping[str, Any]) -> Iterator[Write]:
    """Logs to one wandb run per workdir, even across resumes. wandb's settings give the account and mode."""
    import wandb

    if not (file := folder / "wandb_id").exists():
        file.write_text(uuid.uuid4().hex)
    # By default wandb also uploads the command line, the script and the terminal's text, which may hold keys.
    private = wandb.Settings(x_disable_meta=True, save_code=False, disable_git=True, console="off")
    try:
        run = wandb.init(
            project=project, name=name, id=file.read_text(), dir=folder, resume="allow", settings=private
        )
    except wandb.Error as error:
        hint = "Log in, or set WANDB_MODE=offline."
        raise UserError(f"Weights & Biases did not start: {error} {hint}") from None

    def write(step: int, metrics: Mapping[str, float], samples: Sequence[Mapping[str, Any]]) -> None:
        rows = [[step, plain(x["prompt"]), x["completion"], x.get("reward")] for x in samples]
        table = {"samples": wandb.Table(["step", "prompt", "completion", "reward"], rows)} if rows else {}
        run.log({"step": step, **metrics, **table})

    with run:
        run.config.update(dict(config), allow_val_change=True)
        run.define_metric("*", step_metric="step")  # wandb's own step cannot rewind to a checkpoint
        yield write
