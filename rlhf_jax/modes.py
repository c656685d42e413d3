"""The modes besides training. Each uses the workdir's checkpoint if it has one, else `model.name`."""

from collections.abc import Iterator, Mapping
from pathlib import Path

import jax
from ml_collections import ConfigDict

from rlhf_jax import sharding
from rlhf_jax.build import datasets, recipe
from rlhf_jax.config import record
from rlhf_jax.data.prompts import Prompts
from rlhf_jax.errors import UserError
from rlhf_jax.models.architecture import Params
from rlhf_jax.models.export import export as export_model
from rlhf_jax.networks import Networks, fingerprints_of
from rlhf_jax.run import make_workdir, session
from rlhf_jax.training import checkpoints
from rlhf_jax.training.display import Display
from rlhf_jax.training.evaluation import Evaluator
from rlhf_jax.training.logs import to_json, write_atomically, write_json


def evaluate(config: ConfigDict, workdir: Path) -> None:
    """Writes `evaluation.json`: the validation metrics, and under "test" those of `data.test` if given."""
    with session(config, training=False) as display:
        networks = recipe.networks(config)
        data, evaluator = _prepare(config, networks, ["validation", "test"], display, scored=True)
        bases, trained, step = _weights(config, networks, workdir, display)
        frozen = networks.frozen(bases, trained)
        del bases
        results = {
            split: evaluator.metrics(frozen, trained, rows, step) or {} for split, rows in data.items()
        }
        display.results("Mean +/- standard error", results)
        write_json(workdir / "evaluation.json", {"step": step} | results.pop("validation") | results)
        display.say(f"Wrote {workdir / 'evaluation.json'}")


def generate(config: ConfigDict, workdir: Path) -> None:
    """Writes `generations.jsonl` for `data.test` if given, else for `data.validation`."""
    with session(config, training=False) as display:
        networks, split = recipe.networks(config), "test" if config.data.test else "validation"
        data, evaluator = _prepare(config, networks, [split], display, scored=False)
        bases, trained, _ = _weights(config, networks, workdir, display)
        frozen, prompts = networks.frozen(bases, trained), data[split]
        del bases

        def lines() -> Iterator[str]:
            groups = evaluator.generations(frozen, trained, prompts)
            # A dropped row keeps its place, so that the output lines up with the input.
            blank = [dict.fromkeys(["prompt", "completion", "completion_ids"])] * evaluator.rollouts.group
            for place in range(len(prompts) + len(prompts.dropped)):
                for response in blank if place in prompts.dropped else next(groups):
                    yield to_json({"row": place} | response) + "\n"

        write_atomically(workdir / "generations.jsonl", lines())
        display.say(f"Wrote {workdir / 'generations.jsonl'}")


def export(config: ConfigDict, workdir: Path) -> None:
    with session(config, training=False) as display:
        networks, folder = recipe.networks(config), workdir / "export"
        bases, trained, step = _weights(config, networks, workdir, display)
        if step:
            networks.export(bases, trained, folder, display.say, dtype=config.export.dtype)
        else:  # an untrained head or adapter is not worth a file
            notices = export_model(networks.sources["base"], bases["base"], folder, dtype=config.export.dtype)
            display.say(" ".join([f"Exported {folder}.", *notices]))


def _prepare(
    config: ConfigDict, networks: Networks, splits: list[str], display: Display, *, scored: bool
) -> tuple[dict[str, Prompts], Evaluator]:
    data = datasets.datasets(config, networks.sources["base"], dict.fromkeys(splits), scored=scored)
    rollouts = recipe.rollouts(config, networks, data[splits[0]].width, config.train.steps, scored=scored)
    for split, prompts in data.items():
        display.say(datasets.describe(split, prompts, config.data.max_prompt_length))
    return data, recipe.evaluator(config, rollouts)


def _weights(
    config: ConfigDict, networks: Networks, workdir: Path, display: Display
) -> tuple[Params, Params, int]:
    """The float32 bases, the overlays, and the step that those are from."""
    step = checkpoints.latest_step(workdir / "checkpoints")
    make_workdir(workdir)
    if step is None:
        display.say(f"{workdir} holds no checkpoint, so this is {config.model.name} untrained.")
        bases = networks.bases()
        return bases, sharding.create(networks.initial, bases, jax.random.key(config.seed)), 0
    earlier = record.read(workdir)

    def refuse_changes(fingerprints: Mapping[str, str]) -> None:
        if found := record.network_differences(earlier, config, fingerprints):
            raise UserError(
                f"The checkpoint in {workdir} belongs to other networks: {'; '.join(found)}. Give the "
                f"model and critic fields that it was trained with, as {workdir / 'config.json'} has them."
            )

    refuse_changes({})
    display.say(f"Using the checkpoint of step {step} in {workdir}")
    bases = networks.bases()
    refuse_changes(fingerprints_of(bases))
    shapes = jax.eval_shape(networks.initial, bases, jax.random.key(0))
    return bases, checkpoints.restore(workdir / "checkpoints", step, {"trained": shapes})["trained"], step
