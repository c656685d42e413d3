"""The modes besides training. Each uses the workdir's checkpoint if it has one, else `model.name`."""

import contextlib
import logging
import numbers
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
from ml_collections import ConfigDict

from rlhf_jax.arrays.estimates import figures
from rlhf_jax.config import record
from rlhf_jax.config.fields import algorithm_of, flatten
from rlhf_jax.config.recipes import recorded
from rlhf_jax.config.user_code import UserCode
from rlhf_jax.core.loop import MAX_WEIGHT
from rlhf_jax.errors import DivergenceError, UserError
from rlhf_jax.evaluation.evaluate import run_evaluators
from rlhf_jax.models.architecture import Params
from rlhf_jax.networks import Destination
from rlhf_jax.run import stages, workdirs
from rlhf_jax.run.arguments import with_arguments
from rlhf_jax.run.prepare import Run, make_networks, set_up
from rlhf_jax.run.provenance import provenance_of
from rlhf_jax.run.rounded_exports import evaluate_rounded_later
from rlhf_jax.run.session import session
from rlhf_jax.workdir import artifacts, checkpoints, folders
from rlhf_jax.workdir.logs import Display, to_json, write_atomically, write_json

log = logging.getLogger("rlhf_jax")


def evaluate(
    config: ConfigDict | str | os.PathLike | None = None,
    workdir: str | os.PathLike | None = None,
    step: int | None = None,
    *,
    train_data: Any = None,
    validation_data: Any = None,
    test_data: Any = None,
    rewards: Any = None,
    loss_terms: Any = None,
    metrics: Any = None,
    tools: Any = None,
    environment_factory: Any = None,
    trust_code: bool = False,
) -> dict[str, Any]:
    """Evaluates a run's checkpoint, and returns what `evaluation.json` holds.

    That is `step`, the validation metrics, and under "test" those of `data.test` if there is one.

    Args:
        config: By default the one that the run recorded, so `evaluate(workdir)` is enough.
        workdir: Without one, the config's `model.name` is evaluated as it is, and nothing is written.
        step: By default the best checkpoint, or else the newest.
        train_data, validation_data, test_data, rewards, loss_terms, metrics, tools, environment_factory: As
            in `train`. Those that the run got as Python objects have to be given again.
        trust_code: Lets a workdir that this user did not begin import the code that it names.
    """
    if workdir is None and isinstance(config, str | os.PathLike):
        config, workdir = None, config
    has_run = isinstance(workdir, str | os.PathLike) and isinstance(step, numbers.Integral | None)
    if not (has_run or (workdir is None and step is None and config is not None)):
        raise UserError(
            "evaluate needs a config or the workdir of a run, and a whole number for any `step=`."
        )
    path = None if workdir is None else folders.as_path(workdir)
    config = recorded(path, trust_code=trust_code) if config is None else config
    if path is not None:
        workdirs.refuse_mistyped(path)
    data = {"train_data": train_data, "validation_data": validation_data, "test_data": test_data}
    functions = {"rewards": rewards, "loss_terms": loss_terms, "metrics": metrics}
    episodes = {"tools": tools, "environment_factory": environment_factory}
    config, splits = with_arguments(config, data | functions | episodes)
    if train_data is None:  # the config's is read only if the validation set is split from it
        del splits["train"]
    return evaluate_in(stages.resolved(workdirs.continued(config, path)), path, step and int(step), splits)


def evaluate_in(
    config: ConfigDict, workdir: Path | None, step: int | None, splits: dict[str, Any] | None = None
) -> dict[str, Any]:
    """`evaluate` for a finished config, in a workdir that need not exist yet."""
    with session(config, training=False) as display, contextlib.ExitStack() as stack:
        setup = set_up(config, splits or {"validation": None, "test": None}, "evaluate")
        evaluators = setup.evaluators
        results: dict[str, Any] = {}
        predictions = {split: f"predictions/evaluate-{split}" for split in ("validation", "test")}
        opened, draft = stack.enter_context(_drafting(workdir, step)) if workdir else (None, None)
        settings = _settings(setup)
        frozen, trained, step = _start(setup, workdir, display, step)
        if workdir and step:
            trained = setup.networks.shifted(trained, _offset(config, workdir, frozen, trained, step, setup))
            earlier = record.read(workdir)
            _warn_of_other_rows(settings, earlier, config)
            if changed := UserCode(flatten(config)).changes_since(earlier):
                log.warning(f"These figures are not comparable with the run's own, as {changed[0]}.")
        for split, rows in setup.data.held_out.items():
            folder = draft / predictions[split] if draft else None
            results[split] = figures(
                run_evaluators(evaluators, frozen, trained, rows, step, folder=folder) or {}
            )
        if trivial := setup.baselines():
            results["baselines"] = trivial
        display.results(results)
        results = {"step": step} | results.pop("validation") | results
        if opened and draft:
            write_json(draft / "evaluation.json", results)
            kept = artifacts.add_evaluation(
                opened, draft, ["evaluation.json", *predictions.values()], step, settings
            )
            display.say(f"Wrote {kept / 'evaluation.json'}, beside the scores of each row.")
    return results


def generate(config: ConfigDict, workdir: Path, step: int | None = None) -> None:
    """Writes `generations.jsonl` for `data.test` if given, else for the validation set."""
    if not (algorithm := algorithm_of(config.algorithm)).generates:
        what = algorithm.name.replace("_", " ")
        raise UserError(f"A {what} generates nothing. Use --mode=evaluate, or a policy's config.")
    with session(config, training=False) as display:
        split = "test" if config.data.test else "validation"
        setup = set_up(config, {split: None}, "generate")
        evaluator, prompts = setup.sample_evaluator, setup.data.splits[split]

        def lines(frozen: Params, trained: Params) -> Iterator[str]:
            groups, dropped = evaluator.generations(frozen, trained, prompts), prompts.summary.dropped
            # A dropped row keeps its place, so that the output lines up with the input.
            blank = [dict.fromkeys(["prompt", "completion", "completion_ids"])] * evaluator.responses
            for place in sorted([*prompts.index["place"].tolist(), *dropped]):
                for response in blank if place in dropped else next(groups):
                    yield to_json({"row": place} | response) + "\n"

        with _drafting(workdir, step) as (opened, draft):
            settings = _settings(setup)
            frozen, trained, step = _start(setup, workdir, display, step)
            write_atomically(draft / "generations.jsonl", lines(frozen, trained))
            kept = artifacts.add_evaluation(opened, draft, ["generations.jsonl"], step, settings)
        display.say(f"Wrote {kept / 'generations.jsonl'}.")


def export(config: ConfigDict, workdir: Path, step: int | None = None) -> None:
    """Writes `export/`, or for a chosen step `export-step-N/`."""
    with session(config, training=False, runs_code=False) as display:
        networks, name = make_networks(config), "export" if step is None else f"export-step-{step}"
        if step is not None:
            checkpoints.kept_step(workdir, step)  # before a mistyped workdir is made
        workdirs.protect_export(workdir, config)
        with folders.opened(workdir) as opened:
            bases, trained, step = workdirs.weights(config, networks, workdir, display, step)
            _refuse_diverged(trained, step)
            trained = networks.shifted(trained, _offset(config, workdir, bases, trained, step))
            rounded = evaluate_rounded_later(config, opened.files, bases, trained, step, display)
            bases = networks.unrounded(bases)
            provenance = provenance_of(networks, config, opened.files, step, rounded)

            def write(folder: Path, say: Callable[[str], None]) -> None:
                to = Destination(folder, config.export.dtype, say, provenance)
                if step or networks.keeps_head:
                    networks.export(networks, bases, trained, to)
                else:  # an untrained head or adapter is not worth a file
                    networks.write(networks.source, bases["base"], to)

            artifacts.write_export(opened, name, write, display.say)


@contextlib.contextmanager
def _drafting(workdir: Path, step: int | None) -> Iterator[tuple[folders.Workdir, Path]]:
    if step is not None:
        checkpoints.kept_step(workdir, step)  # before a mistyped workdir is made
    with folders.opened(workdir, exclusive=False) as opened, artifacts.evaluation_draft(opened) as draft:
        yield opened, draft


def _refuse_diverged(trained: Params, step: int) -> None:
    if not all(jnp.abs(x).max() < MAX_WEIGHT for x in jax.tree.leaves(trained)):
        raise DivergenceError(f"The run had diverged by step {step}: it has weights beyond {MAX_WEIGHT:g}.")


def _offset(
    config: ConfigDict, workdir: Path, frozen: Params, trained: Params, step: int, setup: Run | None = None
) -> float | None:
    """The one that the run ended with. Only that of another checkpoint is measured here."""
    if not (step and algorithm_of(config.algorithm).offset):
        return None
    if (result := workdirs.result(workdir)).get("step") == step:
        return result["offset"]
    return (setup or set_up(config, {}, "inspect")).offset(frozen, trained)


def _start(
    setup: Run, workdir: Path | None, display: Display, step: int | None
) -> tuple[Params, Params, int]:
    for line in setup.data.describe():
        display.say(line)
    bases, trained, step = workdirs.weights(setup.config, setup.networks, workdir, display, step)
    return setup.networks.frozen(bases, trained), trained, step


def _settings(setup: Run) -> dict[str, Any]:
    fingerprints = {f"data.{split}": rows.fingerprint() for split, rows in setup.data.held_out.items()}
    code = {"captured": UserCode(flatten(setup.config)).fingerprints()}  # first, as it learns credentials
    return record.make(setup.config, setup.config.train.steps, fingerprints, setup.data.given) | code


def _warn_of_other_rows(now: dict[str, Any], earlier: dict[str, Any], config: ConfigDict) -> None:
    """A file may have been edited, and version 0.1.0 did not record data that was given in Python."""
    deciding = ("data.", "task", "evaluation.max_rows", "rewriting.", "algorithm")
    if not any(name.startswith(deciding) for name in record.changes(earlier, now, config)):
        for name, fingerprint in now["fingerprints"].items():
            if earlier["fingerprints"].get(name, fingerprint) != fingerprint:
                log.warning(f"{name} has other rows than it had when this run was trained.")
