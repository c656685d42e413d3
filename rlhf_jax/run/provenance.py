"""Reads from a workdir what its exports say about the run: the generation settings and the model card."""

import contextlib
import dataclasses
import json
from pathlib import Path
from typing import Any

from flax.traverse_util import flatten_dict
from ml_collections import ConfigDict

from rlhf_jax.algorithms import ALGORITHMS
from rlhf_jax.config import record
from rlhf_jax.config.fields import algorithm_of, settings_for
from rlhf_jax.hf.model_card import Provenance, Results
from rlhf_jax.networks import Networks
from rlhf_jax.parallel import hosts
from rlhf_jax.run.public_config import public_config
from rlhf_jax.run.rounded_exports import Figures
from rlhf_jax.sampling.rules import Sampling
from rlhf_jax.sampling.settings import caveats, for_transformers, sampling_for
from rlhf_jax.settings import declared
from rlhf_jax.workdir.logs import figure, metric_names, read_lines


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
