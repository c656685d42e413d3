"""Writes a run's export, with the generation settings and the model card that describe the run."""

import dataclasses
import logging
import os
import re
from collections.abc import Callable, Mapping
from pathlib import Path

import jax
from flax.traverse_util import flatten_dict
from ml_collections import ConfigDict

from rlhf_jax import credentials
from rlhf_jax.algorithms import ALGORITHMS
from rlhf_jax.config import record
from rlhf_jax.config.sections import algorithm_of, settings_for
from rlhf_jax.config.trust import FUNCTION_LISTS
from rlhf_jax.config.user_code import UserCode
from rlhf_jax.errors import UserError
from rlhf_jax.hf import tiny
from rlhf_jax.hf.export import Provenance, Results
from rlhf_jax.models.architecture import Params
from rlhf_jax.models.quantization import has_quantized
from rlhf_jax.networks import Destination, Networks
from rlhf_jax.parallel import hosts
from rlhf_jax.run import workdirs
from rlhf_jax.run.arguments import HELD_OUT
from rlhf_jax.run.prepare import Figures, Run, set_up
from rlhf_jax.sampling.rules import Sampling
from rlhf_jax.sampling.settings import caveats, for_transformers, sampling_for
from rlhf_jax.settings import Range, Setting, declared
from rlhf_jax.workdir import artifacts
from rlhf_jax.workdir.folders import Workdir
from rlhf_jax.workdir.logs import Display, figure, metric_names, read_lines

NOT_SHOWN = "(not shown)"
_PUBLIC_TEXT_FIELDS = (
    *("model.added_tokens", "model.type_markers", "model.lora_targets", "generation.stop_tokens"),
    *("generation.stop_strings", "evaluation.best_metric", "rewriting.references"),
)
# Extracts a function's name from a config value: a built-in name, `FILE.py:name`, `module:name`, or the
# `<name ...>` that `config.json` holds for a Python object.
_FUNCTION = re.compile(r"(?:.+\.py:|[\w.]+:)?([\w.]+)$|<((?:[-\d.e]+ x )?\w+)")
_HUB_NAME = r"\w[\w.-]*/\w[\w.-]*"

log = logging.getLogger("rlhf_jax")


@dataclasses.dataclass
class Export:
    """Writes a run's weights in Hugging Face's format, with a model card."""

    config: ConfigDict
    networks: Networks
    workdir: Workdir
    display: Display
    run: Run | None = None  # if None, it is set up only when the export has to be evaluated

    def write(self, frozen: Params, trained: Params, step: int, name: str = "export") -> None:
        """Exports the weights of `step` to the folder `name`, with a model card unless `step` is 0."""
        config, networks, provenance = self.config, self.networks, None
        if step:
            rounded = self._evaluate_rounded(frozen, trained, step)
            provenance = hosts.on_main(
                lambda: _provenance(config, networks, self.workdir.files, step, rounded)
            )
        bases = networks.unrounded(frozen)

        def write(folder: Path, say: Callable[[str], None]) -> None:
            target = Destination(folder, config.export.dtype, say, provenance, config.export.adapter_only)
            if step or networks.keeps_head:
                networks.export(networks, bases, trained, target)
            else:  # nothing has been trained, so export the pretrained model without a new head or adapter
                networks.write(networks.source, bases["base"], target)

        artifacts.write_export(self.workdir, name, write, self.display.say)

    def _evaluate_rounded(self, frozen: Params, trained: Params, step: int) -> Figures | None:
        """Evaluates a 16-bit export for its card, since rounding can undo much of a small update.

        It is left out for a quantised base model, whose merged weights need several times the memory that the
        run had. A failure is only a warning.
        """
        dtype, roles = self.config.export.dtype, self.networks.roles
        exported = [roles.params(name, frozen, trained) for name in trained if name in roles]
        if dtype == "float32" or has_quantized(exported):
            return None
        try:
            run = self.run or _set_up_as_trained(self.config, self.workdir)
            self.display.say(f"Evaluating the weights as they are exported, in {dtype}")
            results = run.evaluate(*run.networks.as_exported(frozen, trained, dtype), step)
        except UserError as error:
            log.warning(f"The card has no figures, as the rounded weights cannot be evaluated: {error}")
            return None
        except jax.errors.JaxRuntimeError as error:
            if "RESOURCE_EXHAUSTED" not in str(error):
                raise
            log.warning(
                f"A copy of the weights in {dtype} does not fit in memory, so the card has no figures."
            )
            return None
        self.display.results({f"{split}, exported in {dtype}": x for split, x in results.items()})
        return {"after" if split == "validation" else split: x for split, x in results.items()}


def _set_up_as_trained(config: ConfigDict, workdir: Workdir) -> Run:
    """Sets up a trained run for evaluation. Raises if its settings, data or code changed after training."""
    with hosts.synchronized_errors():
        record.require_credentials(config)
    run, earlier = set_up(config, HELD_OUT, "evaluate"), hosts.on_main(lambda: record.read(workdir.files))
    changes = record.differences(earlier, config, run.held_out_fingerprints(), earlier["steps"])
    changes += UserCode(config).changes_since(earlier)
    if changes := next(filter(None, hosts.all_gather(changes)), []):
        raise UserError(f"{'; '.join(changes)}.")
    return run


# The model card


def _provenance(
    config: ConfigDict, networks: Networks, folder: Path, step: int, rounded: Figures | None
) -> Provenance:
    """Collects the facts for the model card.

    They come from the run's saved `config.json`, because `--mode=export` may be given settings that differ
    from those of training.
    """
    run = record.read(folder)
    values = flatten_dict(run["config"], sep=".")
    name = values["algorithm"] if values["algorithm"] in ALGORITHMS else config.algorithm
    algorithm, defaults, settings = algorithm_of(name), record.defaults(name), settings_for(name)
    fixed = [field for field in values if field in settings and not settings[field].free]
    changed = {field: values[field] for field in fixed if values[field] != defaults.get(field)}
    changed.pop("algorithm", None)

    results = _stored_results(folder, step)
    # Editing the user's code makes a resumed run repeat its "before training" evaluation with the new code.
    # That result is not comparable with a checkpoint trained before the edit.
    if step <= workdirs.last_code_change(run):
        results.pop("before", None)
    if rounded is not None:
        rounded = rounded | {"before": results.get("before", {})}
    provenance = Provenance(
        method=algorithm.name,
        step=step,
        version=run["versions"]["rlhf-jax"],
        config={"algorithm": algorithm.name} | public_config(changed, settings),
        results=_columns(results, step),
        other_model="critic" if algorithm.generates else algorithm.name.replace("_", " "),
        base_fingerprint=run["fingerprints"]["model.name"],
        rounded_to=None if config.export.dtype == "float32" else config.export.dtype,
        rounded_results=None if rounded is None else _columns(rounded, step),
    )

    # After offline training, the export keeps the base model's generation config, unless the user changed a
    # sampling setting.
    choices = declared(Sampling).keys() - {"max_new_tokens", "learned_stops"}
    if not (algorithm.online or any(f"generation.{name}" in changed for name in choices)):
        return provenance
    values = defaults | values
    sampling = sampling_for(networks.source, **{x: values[f"generation.{x}"] for x in declared(Sampling)})
    notices = list(caveats(sampling))
    if networks.processor_shapes and networks.processor_shapes.masks_tokens:
        notices.append("Transformers samples without the token mask that training used.")
    return dataclasses.replace(provenance, generation=for_transformers(sampling), notices=notices)


def _stored_results(folder: Path, step: int) -> Figures:
    """Returns the metrics at `step`, from `summary.json` if it covers that step, or else from the logs."""
    summary = workdirs.read_summary(folder)
    if summary.get("result", {}).get("step") == step:
        return summary
    logged: dict[str, float] = {}
    for row in read_lines(folder / "metrics.jsonl"):
        if row.get("step") == step:
            logged |= row
    prefix = "validation/"
    after = {name.removeprefix(prefix): x for name, x in logged.items() if name.startswith(prefix)}
    return {"before": summary.get("before", {}), "after": after} if after else {}


def _columns(results: Figures, step: int) -> Results:
    titles = {"before": "Validation, before training", "after": f"Validation, step {step}", "test": "Test"}
    columns = {}
    for section, title in titles.items():
        if metrics := results.get(section):
            columns[title] = {name: figure(metrics, name) for name in metric_names([metrics])}
    return columns


def public_config(values: Mapping[str, object], settings: Mapping[str, Setting]) -> dict[str, object]:
    """Returns the config values that a model card may publish.

    The `user` section is left out entirely. A string is shown only if its field is known to be safe, so new
    and user-defined fields stay private.
    """
    return {
        name: _public_value(name, value, settings[name])
        for name, value in values.items()
        if name in settings and not name.startswith("user.") and not credentials.names_credential(name)
    }


def _public_value(name: str, value: object, setting: Setting) -> object:
    if isinstance(value, list):
        return [_public_value(name, item, setting) for item in value]
    if isinstance(value, dict):
        return {
            key: _public_value(name, x, setting) for key, x in value.items() if name == "train.loss_terms"
        }
    has_fixed_choices = not isinstance(setting.allowed, Range)
    if not isinstance(value, str) or has_fixed_choices:
        return value
    if name in _PUBLIC_TEXT_FIELDS or (name, value) == ("model.chat_template", "tools"):
        return value
    if setting.location:
        return value if _is_published(value) else NOT_SHOWN
    is_code = name in FUNCTION_LISTS or (setting.kind is object and re.match(r"<|.+\.py:", value))
    function = _FUNCTION.match(value) if is_code else None
    return function[1] or function[2] if function else NOT_SHOWN


def _is_published(location: str) -> bool:
    """Returns True if a model or data set is built in or on the Hub. `org/name` may also be a local path."""
    from huggingface_hub import try_to_load_from_cache

    if not location or location.startswith(("builtin:", tiny.PREFIX)):
        return True
    if data := re.fullmatch(rf"hub:({_HUB_NAME})[\w#:@.%\[\]-]*", location):
        return not os.path.exists(data[1])
    model = re.fullmatch(rf"({_HUB_NAME})(?:@([\w.-]+))?", location)
    return bool(model and try_to_load_from_cache(model[1], "config.json", revision=model[2]))
