"""Exports a checkpoint with its model card."""

import contextlib
import dataclasses
import json
import logging
import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import jax
from flax.traverse_util import flatten_dict
from ml_collections import ConfigDict

from rlhf_jax import credentials
from rlhf_jax.algorithms import ALGORITHMS
from rlhf_jax.arrays.estimates import figures
from rlhf_jax.config import record
from rlhf_jax.config.fields import algorithm_of, flatten, settings_for
from rlhf_jax.config.user_code import FUNCTION_LISTS, UserCode
from rlhf_jax.core.algorithm import Evaluator
from rlhf_jax.errors import UserError
from rlhf_jax.evaluation.evaluate import run_evaluators
from rlhf_jax.hf import tiny
from rlhf_jax.hf.model_card import Provenance, Results
from rlhf_jax.models.architecture import Params
from rlhf_jax.networks import Networks
from rlhf_jax.parallel import hosts
from rlhf_jax.run.prepare import Run, set_up
from rlhf_jax.sampling.rules import Sampling
from rlhf_jax.sampling.settings import caveats, for_transformers, sampling_for
from rlhf_jax.settings import Range, Setting, declared
from rlhf_jax.workdir.logs import Display, figure, metric_names, read_lines

NOT_SHOWN = "(not shown)"
_TEXT_FIELDS = (
    *("model.added_tokens", "model.type_markers", "model.lora_targets", "generation.stop_tokens"),
    *("generation.stop_strings", "evaluation.best_metric", "rewriting.references"),
)
# A built-in name, `FILE.py:name`, `module:name`, or the `<name ...>` that is recorded for a Python object.
_FUNCTION = re.compile(r"(?:.+\.py:|[\w.]+:)?([\w.]+)$|<((?:[-\d.e]+ x )?\w+)")
_HUB_NAME = r"\w[\w.-]*/\w[\w.-]*"


def public_config(changed: Mapping[str, object], settings: Mapping[str, Setting]) -> dict[str, object]:
    """Takes recorded values by dotted name. The `user` section is left out, names included."""
    return {
        name: _public(name, value, settings[name])
        for name, value in changed.items()
        if name in settings and not name.startswith("user.") and not credentials.names_credential(name)
    }


def _public(name: str, value: object, setting: Setting) -> object:
    if isinstance(value, list):
        return [_public(name, item, setting) for item in value]
    if isinstance(value, dict):
        return {key: _public(name, x, setting) for key, x in value.items() if name == "train.loss_terms"}
    if not isinstance(value, str) or not isinstance(
        setting.allowed, Range
    ):  # a number, or one of some choices
        return value
    if name in _TEXT_FIELDS or (name, value) == ("model.chat_template", "tools"):
        return value
    if setting.location:
        return value if _is_published(value) else NOT_SHOWN
    is_code = name in FUNCTION_LISTS or (setting.kind is object and re.match(r"<|.+\.py:", value))
    function = _FUNCTION.match(value) if is_code else None
    return function[1] or function[2] if function else NOT_SHOWN


def _is_published(location: str) -> bool:
    """Whether a model or a data set is built in or on the Hub. `org/name` may also be a relative path."""
    from huggingface_hub import try_to_load_from_cache

    if not location or location.startswith(("builtin:", tiny.PREFIX)):
        return True
    if data := re.fullmatch(rf"hub:({_HUB_NAME})[\w#:@.%\[\]-]*", location):
        return not os.path.exists(data[1])
    model = re.fullmatch(rf"({_HUB_NAME})(?:@([\w.-]+))?", location)
    return bool(model and try_to_load_from_cache(model[1], "config.json", revision=model[2]))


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


def provenance_of(
    networks: Networks, config: ConfigDict, files: Path, step: int, rounded: Figures | None = None
) -> Provenance | None:
    """Describes checkpoint `step` of the run in `files`. Step 0 was never trained, so it has no provenance.

    `rounded` holds the figures of the weights in a 16-bit `export.dtype`, if they were measured.
    """
    if not step:
        return None
    provenance = hosts.on_main(lambda: _provenance(networks, config, files, step))
    if (dtype := config.export.dtype) != "float32":
        results = None if rounded is None else _columns(rounded, step)
        provenance = dataclasses.replace(provenance, rounded_to=dtype, rounded_results=results)
    return provenance


def _provenance(networks: Networks, config: ConfigDict, files: Path, step: int) -> Provenance:
    """From the recorded config, as `--mode=export` may be given other settings than the run had."""
    ran = record.read(files)
    name = ran["config"]["algorithm"] if ran["config"]["algorithm"] in ALGORITHMS else config.algorithm
    algorithm, usual, settings = algorithm_of(name), record.defaults(name), settings_for(name)
    values = flatten_dict(ran["config"], sep=".")
    changed = {
        field: value
        for field, value in values.items()
        if field in settings
        and field != "algorithm"
        and not settings[field].free
        and value != usual.get(field)
    }
    figures = _figures(files, step)
    if step <= max(ran.get("code_changes", ()), default=0):  # `before` was measured again, with later code
        figures.pop("before", None)
    provenance = Provenance(
        algorithm.name,
        step,
        ran["versions"]["rlhf-jax"],
        {"algorithm": algorithm.name} | public_config(changed, settings),
        _columns(figures, step),
        "critic" if algorithm.generates else algorithm.name.replace("_", " "),
        base_fingerprint=ran["fingerprints"]["model.name"],
    )
    fields = {name: f"generation.{name}" for name in declared(Sampling)}
    chosen = {name for name, field in fields.items() if field in changed} - {
        "max_new_tokens",
        "learned_stops",
    }
    if not (algorithm.online or chosen):  # defaults that nobody chose do not replace the base's settings
        return provenance
    sampling = sampling_for(networks.source, **{name: (usual | values)[x] for name, x in fields.items()})
    notices = list(caveats(sampling))
    if networks.processor_shapes and networks.processor_shapes.masks_tokens:
        notices.append("Transformers samples without the token mask that training used.")
    return dataclasses.replace(provenance, generation=for_transformers(sampling), notices=notices)


def _figures(files: Path, step: int) -> Figures:
    """The final evaluation if it is of this step, or else the validation that was logged at this step."""
    summary: dict[str, Any] = {}
    with contextlib.suppress(OSError, ValueError):
        summary = json.loads((files / "summary.json").read_bytes())
    if summary.get("result", {}).get("step") == step:
        return summary
    rows = [row for row in read_lines(files / "metrics.jsonl") if row.get("step") == step]
    logged = {name: x for row in rows for name, x in row.items() if name.startswith("validation/")}
    after = {name.removeprefix("validation/"): x for name, x in logged.items()}
    return {"before": summary.get("before", {}), "after": after} if after else {}


def _columns(figures: Figures, step: int) -> Results:
    titles = {"before": "Validation, before training", "after": f"Validation, step {step}", "test": "Test"}
    columns = {title: figures[part] for part, title in titles.items() if figures.get(part)}
    return {title: {name: figure(x, name) for name in metric_names([x])} for title, x in columns.items()}
