"""The modes other than training."""

import contextlib
import dataclasses
import itertools
import logging
import numbers
import os
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from ml_collections import ConfigDict

from rlhf_jax.arrays.batch import Batch
from rlhf_jax.arrays.estimates import figures
from rlhf_jax.config import record
from rlhf_jax.config.fields import algorithm_of, flatten
from rlhf_jax.config.recipes import recorded
from rlhf_jax.config.user_code import UserCode
from rlhf_jax.core import online
from rlhf_jax.core.loop import MAX_WEIGHT
from rlhf_jax.data.encoding import Example
from rlhf_jax.errors import DivergenceError, UserError
from rlhf_jax.evaluation.evaluate import run_evaluators
from rlhf_jax.models.architecture import Params
from rlhf_jax.networks import Destination
from rlhf_jax.parallel import hosts
from rlhf_jax.run import workdirs
from rlhf_jax.run.export import evaluate_rounded_later, provenance_of
from rlhf_jax.run.prepare import Run, make_networks, prepare, set_up, with_arguments
from rlhf_jax.run.session import session
from rlhf_jax.run.start import Parent
from rlhf_jax.tools.plan import plan as plan_memory
from rlhf_jax.tools.plan import show
from rlhf_jax.workdir import artifacts, checkpoints, folders
from rlhf_jax.workdir.artifacts import refuse_users_file
from rlhf_jax.workdir.folders import AnyPath, as_path, holds_run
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
    return evaluate_in(
        workdirs.resolve_stages(workdirs.continued(config, path)), path, step and int(step), splits
    )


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


Location = str | os.PathLike | None


def check(
    config: ConfigDict,
    workdir: Location = None,
    step: int | None = None,
    *,
    start_from: Location = None,
    **arguments: object,
) -> None:
    """Prints what the model would see, what the run needs, and a few scored samples. It writes nothing.

    It takes the arguments of `train`. It uses the weights of checkpoint `step`, or of the best or newest one,
    in `workdir`. Without a checkpoint it uses those that the run would start from.
    """
    path, parent = _locations(workdir, start_from)
    config, splits = _as_in_training(config, arguments, path, parent)
    if parent and not (path and holds_run(path)):
        path, step = parent.workdir, parent.kept().step
    _show_run(config, path, step, splits)


def plan(
    config: ConfigDict,
    workdir: Location = None,
    *,
    target: str | None = None,
    devices: int | None = None,
    processes: int | None = None,
    start_from: Location = None,
    **arguments: object,
) -> dict[str, Any]:
    """Prints the memory that each phase needs per device, and returns what `plan.json` holds.

    It takes the arguments of `train`, and writes that file only if it is given a `workdir`.

    Args:
        target: The accelerators to plan for, such as "h100:8". By default it is this machine's devices.
        devices, processes: How many devices and hosts to plan for.
    """
    path, parent = _locations(workdir, start_from)
    if path:
        refuse_users_file(path / "plan.json")
    config, splits = _as_in_training(config, arguments, path, parent)
    return plan_memory(config, devices, processes, target=target, workdir=path, splits=splits)


def _locations(workdir: Location, start_from: Location) -> tuple[Any, Parent | None]:
    return workdir and as_path(workdir), None if start_from is None else Parent.parse(start_from)


def _as_in_training(
    config: ConfigDict, arguments: Mapping[str, object], workdir: AnyPath | None, parent: Parent | None
) -> tuple[ConfigDict, dict[str, object]]:
    """No step runs, so `on_step` is accepted and never called."""
    config, splits = with_arguments(config, {k: x for k, x in arguments.items() if k != "on_step"})
    config = workdirs.continued(config, workdir, parent and parent.workdir)
    return workdirs.with_stand_ins(config, tell=True), splits


ROWS = 3  # that are sampled and scored
OPEN, CLOSE = "[[", "]]"


def _show_run(
    config: ConfigDict,
    workdir: Path | None,
    step: int | None = None,
    splits: Mapping[str, object] | None = None,
) -> None:
    """`splits` has the rows that were given in Python, by split. The others come from the config."""
    with session(config) as display:
        setup = prepare(config, dict.fromkeys(["train", "validation", "test"]) | dict(splits or {}))
        for line in setup.data.describe():
            display.say(line)
        display.say(f"{setup.loop.steps:,} steps of {config.train.batch_size} rows")
        _lengths(setup, display)
        _cut_examples(setup, display)
        stops = [f"{setup.networks.source.tokenizer.decode([i])!r} ({i})" for i in _stop_tokens(setup)]
        display.say(f"Stop tokens: {', '.join(stops) or 'none'}")
        if config.generation.stop_strings:
            display.say(f"Stop strings: {', '.join(map(repr, config.generation.stop_strings))}")
        show(setup.memory, display)

        bases, trained, step = workdirs.weights(config, setup.networks, workdir, display, step)
        frozen = setup.networks.frozen(bases, trained)
        del bases
        if not setup.algorithm.online:
            _example(setup, display, setup.data.splits["train"][0])
        if setup.algorithm.generates:
            _samples(setup, display, frozen, trained, step)
        elif preview := setup.evaluators[0].preview:
            rows = _first_rows(setup)
            display.table(*preview(setup.evaluators[0].measure(frozen, trained, rows, step), rows))


def _stop_tokens(setup: Run) -> tuple[int, ...]:
    return (
        setup.trainer.sampler.sampling.stop_tokens
        if setup.algorithm.online
        else setup.networks.source.stop_tokens
    )


def _lengths(setup: Run, display: Display) -> None:
    rows = []
    for split, examples in setup.data.splits.items():
        for part in ["prompt"] if setup.algorithm.data == "prompts" else ["prompt", "response"]:
            cut = examples.index[f"{part}_cut"]
            whole = examples.index[part] + cut
            sizes = np.percentile(whole, [50, 90, 99, 100], method="higher")
            shares = (cut > 0).mean(), cut.sum() / max(whole.sum(), 1)
            rows.append([f"{split} {part}", *map(str, sizes), *(f"{x:.1%}" for x in shares)])
    display.table("Tokens before cutting", ["", "50%", "90%", "99%", "max", "rows cut", "tokens cut"], rows)


def _cut_examples(setup: Run, display: Display) -> None:
    """Shows the first example that lost part of its prompt, and the first that lost part of a completion."""
    for part, column in ("prompt", "prompt_cut"), ("completion", "response_cut"):
        for examples in setup.data.by_field.values():
            if (cuts := examples.index[column]).any():
                first = int(cuts.nonzero()[0][0])
                _example(setup, display, examples[first], f", after its {part} lost {cuts[first]:,} tokens")
                break


def _example(setup: Run, display: Display, example: Example, remark: str = "") -> None:
    def text(ids: Any) -> str:
        return setup.networks.source.tokenizer.decode(list(ids), clean_up_tokenization_spaces=False)

    title = f"{example.where} as the model sees it{remark}, with trained tokens in {OPEN} {CLOSE}:"
    display.say(f"\n{title}", "bold")
    prompt, responses, trained = text(example.prompt), example.responses or [[]], example.trained or [[]]
    for label, ids, flags in zip(("chosen: ", "rejected: "), responses, trained, strict=False):
        runs = itertools.groupby(zip(ids, flags, strict=True), key=lambda pair: pair[1])
        parts = [(on, text(token for token, _ in run)) for on, run in runs]
        marked = "".join(f"{OPEN}{part}{CLOSE}" if on else part for on, part in parts)
        display.say(f"{label if len(responses) > 1 else ''}{prompt}{marked}\n")


def _samples(setup: Run, display: Display, frozen: Params, trained: Params, step: int) -> None:
    batch = _first_rows(setup)
    trainer = setup.trainer
    trainer = dataclasses.replace(trainer, group=min(trainer.group, 2), sampling=trainer.sampler.sampling)
    rollout = online.collect(trainer, frozen, trained, batch, jax.random.key(setup.config.seed), step)
    if setup.algorithm.online:
        s = hosts.to_local(rollout.batch.sequences)
        response, trained_tokens = (
            x[0, 0][s.response_mask[0, 0]].tolist() for x in (s.response, s.action_mask)
        )
        first = setup.data.splits["train"][0]._replace(prompt=s.prompt[0][s.prompt_mask[0]].tolist())
        _example(setup, display, first._replace(responses=[response], trained=[trained_tokens]))
    display.samples(step, rollout.samples)
    if not trainer.rewards.functions:
        display.say("There is no reward to try, as reward.functions is empty.")
    display.say(f"{rollout.statistics['finished'].mean():.0%} of these samples stopped by themselves.")
    if rollout.batch.logprobs_from_sampler:  # no training pass can score guided samples
        return
    expected = "Rounding explains up to 1e-3, or 0.1 in bfloat16."
    expected = "The sampler's filters explain any size." if trainer.sampler.sampling.filtered else expected
    gap = rollout.metrics["sampler_gap"]
    display.say(f"Sampler and trainer log-probs differ by {gap:.1e} nats per token. {expected}")


def _first_rows(setup: Run) -> Batch:
    data = setup.data.splits["train"]
    return data.batch(range(min(ROWS, len(data))))
