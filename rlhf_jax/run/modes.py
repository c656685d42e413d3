"""The modes other than training: evaluate, generate, export, check and plan.

A mode that needs weights loads the workdir's checkpoint if there is one, and otherwise `model.name`.
"""

import contextlib
import logging
import numbers
import os
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
from ml_collections import ConfigDict

from rlhf_jax import hooks
from rlhf_jax.arrays.estimates import figures
from rlhf_jax.config import checks, record
from rlhf_jax.config.recipes import recorded
from rlhf_jax.config.record import Record
from rlhf_jax.config.sections import algorithm_of
from rlhf_jax.config.user_code import UserCode
from rlhf_jax.core.algorithm import Term
from rlhf_jax.core.loop import MAX_WEIGHT
from rlhf_jax.errors import DivergenceError, UserError
from rlhf_jax.flax_module import FlaxModule
from rlhf_jax.models.architecture import Params
from rlhf_jax.run import inputs, preview, workdirs
from rlhf_jax.run.arguments import (
    HELD_OUT,
    Data,
    Function,
    Functions,
    Location,
    Splits,
    run_arguments,
    with_arguments,
)
from rlhf_jax.run.benchmarks import Benchmarks
from rlhf_jax.run.branches import Parent
from rlhf_jax.run.export import Export
from rlhf_jax.run.prepare import Run, prepare, set_up
from rlhf_jax.run.remedies import as_flags, remedies, simulated_run
from rlhf_jax.run.session import session, use_mesh
from rlhf_jax.tools.plan import Plan, gb, make_plan
from rlhf_jax.tools.targets import Target
from rlhf_jax.workdir import artifacts, checkpoints, folders
from rlhf_jax.workdir.logs import Display, to_json, write_atomically, write_json

GENERATIONS = "generations.jsonl"

log = logging.getLogger("rlhf_jax")


def evaluate(
    config: ConfigDict | Location = None,
    workdir: Location = None,
    step: int | None = None,
    *,
    model: FlaxModule | None = None,
    train_data: Data = None,
    validation_data: Data = None,
    test_data: Data = None,
    rewards: Functions = None,
    loss_terms: Mapping[str, Term | Function] | None = None,
    metrics: Functions = None,
    tools: Functions = None,
    environment_factory: Function | Mapping[str, Callable] = None,
    trust_code: bool = False,
) -> dict[str, Any]:
    """Evaluates a run's checkpoint, and returns the contents of `evaluation.json`.

    The result has `step`, the validation metrics and, if `data.test` is set, its metrics under "test".

    Args:
        config: By default the config saved in `workdir`, so `evaluate(workdir)` is enough.
        workdir: Without one, the config's `model.name` is evaluated as it is, and nothing is written.
        step: By default the best checkpoint, or else the newest.
        model: The Flax module that the run started from, if it trained one.
        train_data, validation_data, test_data, rewards, loss_terms, metrics, tools, environment_factory: As
            in `train`. Those that the run was given as Python objects have to be given again.
        trust_code: Allows importing the code named in the config of a workdir that someone else created.
    """
    if workdir is None and isinstance(config, str | os.PathLike):
        config, workdir = None, config
    has_run = isinstance(workdir, str | os.PathLike) and isinstance(step, numbers.Integral | None)
    if not (has_run or (workdir is None and step is None and config is not None)):
        raise UserError(
            "evaluate needs a config or the workdir of a run, and a whole number for any `step=`."
        )
    path = None if workdir is None else folders.as_path(workdir)
    config = recorded(path, None, trust_code) if config is None else config
    if path is not None:
        workdirs.refuse_mistyped(path)
    config, splits = with_arguments(config, run_arguments(locals()))
    # Evaluation reads `data.train` only if the validation set has to be split off from it.
    if train_data is None:
        del splits["train"]
    workdirs.restore_defaults(config, path)
    return evaluate_in(workdirs.resolve_stages(config), path, step and int(step), splits)


def evaluate_in(
    config: ConfigDict, workdir: Path | None, step: int | None, splits: Splits = HELD_OUT
) -> dict[str, Any]:
    """Runs `evaluate` on a config whose `run:RECIPE` model names are resolved. `workdir` need not exist."""
    with session(config, training=False) as display, contextlib.ExitStack() as stack:
        run = set_up(config, splits, "evaluate", use_mesh=use_mesh)
        opened, draft = stack.enter_context(_results_draft(workdir, step)) if workdir else (None, None)
        settings = _evaluation_record(run)
        display.say("\n".join(run.data.describe()))
        frozen, trained, step = workdirs.load_weights(config, run.networks, workdir, display, step)
        if workdir and step:
            trained = run.networks.shifted(trained, _offset(config, workdir, frozen, trained, step, run))
            _warn_if_not_comparable(run, record.read(workdir))

        by_split: dict[str, Any] = run.evaluate(frozen, trained, step, draft)
        by_split["validation"] |= figures(Benchmarks(run, frozen)(trained))
        if baselines := run.baselines():
            by_split["baselines"] = baselines
        display.results(by_split)
        results = {"step": step, **by_split.pop("validation"), **by_split}

        if opened and draft:
            write_json(draft / "evaluation.json", results)
            files = ["evaluation.json", *(f"predictions/evaluate-{split}" for split in HELD_OUT)]
            saved = artifacts.add_evaluation(opened, draft, files, step, settings)
            display.say(f"Wrote {saved / 'evaluation.json'}, beside the scores of each row.")
    return results


def generate(config: ConfigDict, workdir: Path, step: int | None = None) -> None:
    """Writes `generations.jsonl` for `data.test` if it is set, and otherwise for the validation set."""
    if not (algorithm := algorithm_of(config.algorithm)).generates:
        kind = algorithm.name.replace("_", " ")
        raise UserError(f"A {kind} generates nothing. Use --mode=evaluate, or a policy's config.")
    with session(config, training=False) as display:
        split = "test" if config.data.test else "validation"
        run = set_up(config, {split: None}, "generate", use_mesh=use_mesh)
        evaluator, prompts = run.sample_evaluator, run.data.splits[split]

        def lines(frozen: Params, trained: Params) -> Iterator[str]:
            # Dropped input rows get output lines with null fields, to keep the output aligned with the input.
            blank = [dict.fromkeys(["prompt", "completion", "completion_ids"])] * evaluator.responses
            for name, examples in prompts.sets.items():
                groups, dropped = evaluator.generations(frozen, trained, examples), examples.summary.dropped
                for row in sorted([*examples.index["place"].tolist(), *dropped]):
                    for response in blank if row in dropped else next(groups):
                        yield to_json(({"set": name} if name else {}) | {"row": row} | response) + "\n"

        with _results_draft(workdir, step) as (opened, draft):
            settings = _evaluation_record(run)
            display.say("\n".join(run.data.describe()))
            frozen, trained, step = workdirs.load_weights(
                config, run.networks, workdir, display, step, needs_critic=False
            )
            write_atomically(draft / GENERATIONS, lines(frozen, trained))
            saved = artifacts.add_evaluation(opened, draft, [GENERATIONS], step, settings)
        display.say(f"Wrote {saved / GENERATIONS}.")


@contextlib.contextmanager
def _results_draft(workdir: Path, step: int | None) -> Iterator[tuple[folders.Workdir, Path]]:
    """Opens the workdir without locking it, and yields it with a temporary folder for results."""
    _require_step(workdir, step)
    with folders.opened(workdir, exclusive=False) as opened, artifacts.evaluation_draft(opened) as draft:
        yield opened, draft


def _evaluation_record(run: Run) -> Record:
    """Returns the settings and fingerprints that are saved beside the results of an evaluation."""
    # Fingerprint the user's code first: this finds its credentials, which the saved settings must hide.
    code = UserCode(run.config).fingerprints()
    settings = record.make(run.config, run.config.train.steps, run.held_out_fingerprints(), run.data.given)
    return settings | {"captured": code}


def export(config: ConfigDict, workdir: Path, step: int | None = None) -> None:
    """Writes `export/`, or `export-step-N/` if a step is given."""
    with session(config, training=False, runs_code=False) as display:
        networks = inputs.make_networks(config)
        name = "export" if step is None else f"export-step-{step}"
        _require_step(workdir, step)
        workdirs.protect_export(workdir, config)
        with folders.opened(workdir) as opened:
            frozen, trained, step = workdirs.load_weights(config, networks, workdir, display, step)
            if not all(jnp.abs(x).max() < MAX_WEIGHT for x in jax.tree.leaves(trained)):
                raise DivergenceError(
                    f"The run had diverged by step {step}: it has weights beyond {MAX_WEIGHT:g}."
                )
            trained = networks.shifted(trained, _offset(config, workdir, frozen, trained, step))
            Export(config, networks, opened, display).write(frozen, trained, step, name)


def _require_step(workdir: Path, step: int | None) -> None:
    """Raises if `step` has no checkpoint. Call this first, as opening a workdir creates its folder."""
    if step is not None:
        checkpoints.kept_step(workdir, step)


def _offset(
    config: ConfigDict, workdir: Path, frozen: Params, trained: Params, step: int, run: Run | None = None
) -> float | None:
    """Returns the bias that centres a reward model's scores. Computes it if `summary.json` lacks it."""
    if not (step and algorithm_of(config.algorithm).offset):
        return None
    if (result := workdirs.read_result(workdir)).get("step") == step:
        return result["offset"]
    return (run or set_up(config, {}, "inspect")).offset(frozen, trained)


def _warn_if_not_comparable(run: Run, earlier: Record) -> None:
    """Warns if the held-out data or the user's code has changed since training, which makes scores differ.

    There is no warning about the data if the user changed a data setting on purpose.
    """
    chooses_rows = ("data.", "task", "evaluation.max_rows", "rewriting.", "algorithm")
    if not any(x.startswith(chooses_rows) for x in record.changes(earlier, run.config, run.data.given)):
        for name, fingerprint in run.held_out_fingerprints().items():
            if earlier["fingerprints"].get(name, fingerprint) != fingerprint:
                log.warning(f"{name} has other rows than it had when this run was trained.")
    if edits := UserCode(run.config).changes_since(earlier):
        log.warning(f"These figures are not comparable with the run's own, as {edits[0]}.")


# Inspecting a run without training it


def check(
    config: ConfigDict,
    workdir: Location = None,
    step: int | None = None,
    *,
    start_from: Location = None,
    **arguments: object,
) -> None:
    """Prints the model's inputs, the run's memory needs and a few scored samples, without writing any file.

    The keyword arguments are those of `train`. The weights come from checkpoint `step` in `workdir`, by
    default the best or else the newest. If there is no checkpoint, the run's initial weights are used.
    """
    path = folders.as_path(workdir) if workdir else None
    parent = None if start_from is None else Parent.parse(start_from)
    config, splits = _as_in_training(config, arguments, path, parent)
    if parent and not (path and folders.holds_run(path)):
        path, step = parent.workdir, parent.resolved().step
    with session(config) as display:
        run = prepare(config, splits)
        preview.show_settings(run, display)
        preview.show_rows(run, display, *workdirs.load_weights(config, run.networks, path, display, step))


def plan(
    config: ConfigDict,
    workdir: Location = None,
    *,
    target: str | None = None,
    devices: int | None = None,
    processes: int | None = None,
    compile: bool = True,
    start_from: Location = None,
    **arguments: object,
) -> Plan:
    """Prints the memory that each phase needs per device, and returns the contents of `plan.json`.

    The keyword arguments are those of `train`. No weights are loaded. `plan.json` is written only if a
    `workdir` is given. If the run does not fit, the result's `fits` is false, and its `remedies` lists
    settings under which it would.

    Args:
        target: The accelerators to plan for, such as "h100:8" or "24GB:1". By default it is this machine's
            devices.
        devices, processes: How many devices and hosts to plan for.
        compile: If false, the plan for a named GPU is only estimated, which takes seconds and not minutes.
    """
    if target is not None and devices is not None:
        raise UserError("--target gives the number of devices in place of --devices. Give only one of them.")
    # This comes first, because JAX must not have started before it loads XLA's GPU compiler.
    machine = Target.of(target, devices, processes, compiles=compile)
    path = folders.as_path(workdir) if workdir else None
    parent = None if start_from is None else Parent.parse(start_from)
    if path:
        artifacts.refuse_users_file(path / "plan.json")
    config, splits = _as_in_training(config, arguments, path, parent)
    checks.check(config)
    display = Display()
    splits = _splits_to_plan_with(config, splits, display)
    # Compiling needs the training data if a user's loss term may read its columns, or if pretraining texts
    # are mixed into the batches.
    if machine.gpus and not splits and (config.train.loss_terms or config.pretraining.data):
        splits = {"train": None}

    with display.showing_warnings(), hooks.importing_once():
        with simulated_run(config, splits, machine) as run:
            results = make_plan(run.memory, machine, display)
        results["remedies"] = [] if results["fits"] else _show_remedies(run, machine, results, display)
    if path:
        with folders.opened(path, exclusive=False) as opened:
            write_json(opened.files / "plan.json", results)
        display.say(f"Wrote {path / 'plan.json'}")
    return results


def _show_remedies(run: Run, target: Target, plan: Plan, display: Display) -> list[dict[str, object]]:
    display.say("Estimating again with other settings...", "dim")
    options = list(remedies(run, target, plan))
    display.say("It fits with any one of these lines:" if options else "None of them makes it fit.", "bold")
    for settings, peak in options:
        display.say(f"  {as_flags(settings)}   (estimated peak: {gb(peak)} GB)")
    return [{"settings": settings, "estimated_bytes": peak} for settings, peak in options]


def _as_in_training(
    config: ConfigDict, arguments: Mapping[str, object], workdir: Path | None, parent: Parent | None
) -> tuple[ConfigDict, Splits]:
    """Returns the config and data splits that `train` would use. An `on_step` argument is ignored."""
    config, splits = with_arguments(config, {name: x for name, x in arguments.items() if name != "on_step"})
    workdirs.restore_defaults(config, workdir, parent and parent.workdir)
    return workdirs.with_stand_ins(config, announce=True), splits


def _splits_to_plan_with(config: ConfigDict, splits: Splits, display: Display) -> Splits:
    """Returns the data splits that `--mode=plan` reads to measure lengths that the config leaves open."""
    limits = "data.max_prompt_length", "data.max_completion_length"
    unset = [name for name in limits if checks.is_read(config, name) and config[name] is None]
    if any(rows is not None for rows in splits.values()) or (unset and config.data.train):
        return splits
    if unset:
        display.say(
            f"The lengths below are a guess. To plan for yours, set data.train or {' and '.join(unset)}."
        )
    return {}
