"""Writes `summary.json`: validation metrics before and after training, their change, and data counts."""

import io
import json
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from rlhf_jax.arrays.estimates import Estimate, Estimates, figures
from rlhf_jax.data.datasets import DataCounts
from rlhf_jax.workdir.logs import write_json


class Summary:
    """A run's summary. `before.npz` keeps per-prompt data, so a resumed run can report paired changes."""

    def __init__(
        self, workdir: Path, keep: Collection[str], data: Mapping[str, DataCounts] | None = None
    ) -> None:
        """Loads the `keep` sections of an earlier summary. Missing or damaged ones are measured again."""
        self._path, self._rows = workdir / "summary.json", workdir / "before.npz"
        try:
            earlier = json.loads(self._path.read_bytes())
            self.parts: dict[str, Any] = {k: v for k, v in earlier.items() if k in (*keep, "data")}
            shares = np.load(io.BytesIO(self._rows.read_bytes())) if "before" in self.parts else {}
            self._before = {name: Estimate(self.parts["before"][name], shares[name]) for name in shares}
        except Exception:  # JSON, NumPy and zip files raise different exception types
            self.parts, self._before = {}, {}
        if "after" not in self.parts:  # a finished run's summary stays as it is
            self.parts.pop("data", None)
            self.parts = ({"data": data} if data else {}) | self.parts
        write_json(self._path, self.parts)

    def add(self, name: str, estimates: Estimates, **notes: object) -> None:
        self.parts |= {name: figures(estimates)} | notes
        if name == "before":
            self._before = estimates
            np.savez(self._rows, **{name: estimate.shares for name, estimate in estimates.items()})  # type: ignore[arg-type]
        if name == "after" and "before" in self.parts:
            both = [name for name in estimates if name in self._before]
            self.parts["change"] = figures({name: estimates[name].minus(self._before[name]) for name in both})
        write_json(self._path, self.parts)


def data_notes(summary: Mapping[str, Any]) -> Iterator[str]:
    """Yields notes for a run's results about rows that were truncated, dropped or also used in training."""
    data: Mapping[str, DataCounts] = summary.get("data", {})
    for field, counts in data.items():
        for part, count in ("prompts", counts["prompts_cut"]), ("completions", counts["completions_cut"]):
            if count:
                yield f"{field}: {count:,} of {counts['examples']:,} {part} cut to the length limit."
        for reason, count in counts["rows_dropped"].items():
            yield f"{field}: {count:,} row{'s' * (count > 1)} dropped as {reason}."
        if count := counts["rows_also_in_train"]:
            rows = "row is also a training row" if count == 1 else "rows are also training rows"
            yield f"{field}: {count:,} {rows}, so its results are not those of held-out data."
