"""A run's evaluations before, during and after training."""

import io
import json
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from rlhf_jax.arrays.estimates import Estimate, Estimates, figures
from rlhf_jax.core.update import State
from rlhf_jax.data.datasets import DataCounts
from rlhf_jax.evaluation.evaluate import run_evaluators
from rlhf_jax.models.architecture import Params
from rlhf_jax.run import workdirs
from rlhf_jax.run.prepare import Run
from rlhf_jax.run.session import Stop
from rlhf_jax.workdir import checkpoints
from rlhf_jax.workdir.folders import Workdir
from rlhf_jax.workdir.logs import Display, write_json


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


def weights_at(step: int, run: Run, workdir: Workdir, state: State) -> Params:
    """The weights of the current step, or of an earlier one's checkpoint."""
    if step == int(state.step):
        return state.trained
    return checkpoints.weights(workdir.checkpoints, step, state.trained)


class Assessment:
    """`state` is the one that this run starts or resumes from."""

    def __init__(
        self, run: Run, workdir: Workdir, display: Display, stop: Stop, frozen: Params, state: State
    ) -> None:
        self._run, self._workdir, self._display = run, workdir, display
        self._stop, self._frozen = stop, frozen
        keep = ["before"] if int(state.step) else []
        result = workdirs.result(workdir.files)
        if run.loop.finished(state) and result.get("step") == int(state.best.step or state.step):
            keep += ["after", "change", "result", "test", "baselines"]
        self._summary = Summary(workdir.files, keep, run.data.counts())
        self._validated: dict[int, Estimates] = {}

    @property
    def parts(self) -> dict[str, Any]:
        return self._summary.parts

    @property
    def complete(self) -> bool:
        return "after" in self.parts and ("test" in self.parts or "test" not in self._run.data.splits)

    def before(self, untrained: Params) -> None:
        if self._run.config.evaluation.before:
            self._summarize("before", "validation", untrained, 0)
        if "before" in self.parts:
            self._run.loop.selection.check(self.parts["before"])

    def during(self, state: State) -> dict[str, float]:
        """No signal cuts this short, as the choice of the best checkpoint rests on it."""
        step, trained = int(state.step), state.trained
        self._validated[step] = self._measure("validation", trained, step, lambda: False) or {}
        self._run.loop.selection.check(self._validated[step])
        return figures(self._validated[step])

    def after(self, state: State) -> Params:
        """Returns the run's result: the best weights or else the last, with a reward model's offset."""
        step = int(state.best.step or state.step)
        trained = weights_at(step, self._run, self._workdir, state)
        result = self.parts.get("result") or {"step": step, "offset": self._run.offset(self._frozen, trained)}
        trained = self._run.networks.shifted(trained, result["offset"])
        known = self._validated.get(step) if result["offset"] is None else None
        trivial = None if "after" in self.parts else self._run.baselines()
        notes = {"result": result} | ({"baselines": trivial} if trivial else {})
        self._summarize("after", "validation", trained, step, known, **notes)
        self._summarize("test", "test", trained, step)
        return trained

    def _summarize(
        self, name: str, split: str, trained: Params, step: int, known: Estimates | None = None, **notes: Any
    ) -> None:
        if name in self.parts or split not in self._run.data.splits or self._stop.signal:
            return
        self._display.say(f"Evaluating on data.{split}" + ("" if name == "test" else f" {name} training"))
        if (found := known or self._measure(split, trained, step, lambda: self._stop.signal)) is not None:
            self._summary.add(name, found, **notes)

    def _measure(self, split: str, trained: Params, step: int, interrupted: Any) -> Estimates | None:
        run, folder = self._run, self._workdir.files / "predictions" / f"{split}-{step}"
        return run_evaluators(
            run.evaluators, self._frozen, trained, run.data.splits[split], step, interrupted, folder
        )
