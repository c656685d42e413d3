"""Writes an export's `README.md`: a model card with Hub metadata and a summary of the training run."""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from rlhf_jax.hf import tiny
from rlhf_jax.hf.family import Use
from rlhf_jax.hf.pretrained import Pretrained
from rlhf_jax.hf.storage import CARD, TAG, Writer, exported_card

Results = Mapping[str, Mapping[str, str]]  # column -> metric -> formatted value


@dataclass(frozen=True)
class Provenance:
    """The details of a training run that are recorded in its export."""

    method: str
    step: int
    version: str | None  # of this library
    config: Mapping[str, Any]  # settings by dotted name, with private values removed
    results: Results  # measured with the checkpoint's float32 weights
    other_model: str = "critic"  # the card's name for an exported model that is not a language model
    generation: Mapping[str, Any] | None = None  # for `generation_config.json`; None keeps the base's
    notices: Sequence[str] = ()  # warnings about how sampling in Transformers differs from the run's
    base_fingerprint: str = ""  # of the model that the run started from
    rounded_to: str | None = None  # the dtype of the exported weights; None for float32
    rounded_results: Results | None = None  # measured with the rounded weights; None if not evaluated


def write(
    writer: Writer,
    source: Pretrained,
    run: Provenance | None,
    use: Use,
    notices: list[str],
    adapter: bool = False,
) -> list[str]:
    """Writes the card if `run` is given. Returns `notices`, plus the run's notices for a language model."""
    if run is None:
        return notices
    kind = "policy" if use == "lm" else run.other_model
    notices = [*notices, *run.notices] if use == "lm" else notices
    if writer.active:
        text = _text(source, run, kind, notices, adapter)
        (writer.folder / CARD).write_text(text, encoding="utf-8", errors="backslashreplace")
    return notices


def _text(source: Pretrained, run: Provenance, kind: str, notices: list[str], adapter: bool) -> str:
    from huggingface_hub import ModelCardData

    files = source.files
    start = "a local model" if files.folder else _escaped(str(files))
    metadata = ModelCardData(
        base_model=None if adapter and files.folder else _hub_ancestor(source),
        library_name="peft" if adapter else "transformers",
        pipeline_tag="text-generation" if kind == "policy" and not source.arch.encoder else None,
        tags=[TAG, run.method, "lora"] if adapter else [TAG, run.method],
    )
    # No line of this JSON starts with a backtick, so no value can end the code block.
    fields = ",\n".join(f"  {_json(name)}: {_json(value)}" for name, value in run.config.items())
    library = f"{TAG} {run.version}" if run.version else TAG
    parts = [
        f"---\n{metadata.to_yaml()}\n---",
        f"# {kind.capitalize()}{' (LoRA adapter)' if adapter else ''} trained with {_escaped(run.method)}",
        f"This is step {run.step} of a run of {library} that started from {start}.",
        *map(_escaped, notices),
        "## Results",
        _results(run, adapter),
        "## Config",
        "The settings that affect the result and differ from the algorithm's defaults:",
        f"```json\n{{\n{fields}\n}}\n```",
    ]
    return "\n\n".join(parts) + "\n"


def _hub_ancestor(source: Pretrained) -> str | None:
    """Returns a Hub name for `base_model`, which cannot be a path. A local export supplies its card's."""
    if source.files.folder:
        return exported_card(source.files.folder).get("base_model")
    return None if tiny.is_tiny(source.name) else source.files.name


def _results(run: Provenance, adapter: bool) -> str:
    """Formats only the results that apply to the exported weights. An adapter is never rounded."""
    if adapter or not run.rounded_to:
        return _table(run.results, "as the run measured them")
    if run.rounded_results is None:
        return (
            f"These weights were rounded to {run.rounded_to} for this export, and were not evaluated after "
            "that. Rounding can undo a small update, so the run's own figures do not apply to them."
        )
    return _table(run.rounded_results, f"measured after the weights were rounded to {run.rounded_to}")


def _table(columns: Results, how: str) -> str:
    if not (names := dict.fromkeys(name for column in columns.values() for name in column)):
        return "This step was not evaluated."
    rows = [["Metric", *columns], ["---"] * (1 + len(columns))]
    rows += [[_escaped(name), *(column.get(name, "-") for column in columns.values())] for name in names]
    return f"Mean +/- standard error, {how}:\n\n" + "\n".join(f"| {' | '.join(row)} |" for row in rows)


def _escaped(words: str) -> str:
    """Escapes Markdown syntax. An underscore after a letter or digit is kept, as it starts no emphasis."""
    return re.sub(r"[^\w /.,:'=@-]|(?<![^\W_])_", lambda match: f"&#{ord(match[0])};", words)


def _json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)
