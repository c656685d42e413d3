"""Evaluates the weights of an export in a 16-bit type, since rounding can undo much of a small update."""

import logging
from collections.abc import Sequence
from pathlib import Path

import jax
from ml_collections import ConfigDict

from rlhf_jax.arrays.estimates import figures
from rlhf_jax.config import record
from rlhf_jax.config.fields import flatten
from rlhf_jax.config.user_code import UserCode
from rlhf_jax.core.algorithm import Evaluator
from rlhf_jax.errors import UserError
from rlhf_jax.evaluation.evaluate import run_evaluators
from rlhf_jax.models.architecture import Params
from rlhf_jax.parallel import hosts
from rlhf_jax.run.prepare import Run, set_up
from rlhf_jax.workdir.logs import Display

Figures = dict[str, dict[str, float]]  # "before", "after" or "test", as in a summary -> metric -> value

log = logging.getLogger("rlhf_jax")


def evaluate_rounded(
    setup: Run,
    evaluators: Sequence[Evaluator],
    frozen: Params,
    trained: Params,
    step: int,
    display: Display,
) -> Figures | None:
    """The figures of the weights in `export.dtype`; None if that is float32, or they do not fit in memory."""
    if (dtype := setup.config.export.dtype) == "float32":
        return None
    display.say(f"Evaluating the weights as they are exported, in {dtype}")
    try:
        weights = setup.networks.as_exported(frozen, trained, dtype)
        results = {
            split: figures(run_evaluators(evaluators, *weights, rows, step) or {})
            for split, rows in setup.data.held_out.items()
        }
    except jax.errors.JaxRuntimeError as error:
        if "RESOURCE_EXHAUSTED" not in str(error):
            raise
        log.warning(f"A copy of the weights in {dtype} does not fit in memory, so the card has no figures.")
        return None
    display.results({f"{split}, exported in {dtype}": x for split, x in results.items()})
    return {"after" if split == "validation" else split: x for split, x in results.items()}


def evaluate_rounded_later(
    config: ConfigDict, workdir: Path, bases: Params, trained: Params, step: int, display: Display
) -> Figures | None:
    """The same for `--mode=export`, which works even if the run's data or functions are not at hand."""
    if config.export.dtype == "float32" or not step:
        return None
    try:
        record.require_credentials(config)
        setup = set_up(config, {"validation": None, "test": None}, "evaluate")
        _require_same_evaluation(setup, hosts.on_main(lambda: record.read(workdir)))
        evaluators = setup.evaluators
        frozen = setup.networks.frozen(bases, trained)
        return evaluate_rounded(setup, evaluators, frozen, trained, step, display)
    except UserError as error:
        log.warning(f"The card has no figures, as the rounded weights cannot be evaluated: {error}")
        return None


def _require_same_evaluation(setup: Run, ran: dict) -> None:
    """The card gives the run's settings, so its figures must be measured under those."""
    config = setup.config
    fingerprints = {f"data.{split}": rows.fingerprint() for split, rows in setup.data.held_out.items()}
    current = record.make(config, ran["steps"], fingerprints, setup.data.given)
    changes = record.differences(ran, current, config, complete=False)
    if changes := changes + UserCode(flatten(config)).changes_since(ran):
        raise UserError(f"{'; '.join(changes)}.")
