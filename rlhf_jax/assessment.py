"""A run's evaluations before, during and after training. What `summary.json` has is not measured again."""

from typing import Any

from rlhf_jax.build.recipe import Recipe
from rlhf_jax.estimates import Estimates, figures
from rlhf_jax.method import State
from rlhf_jax.models.architecture import Params
from rlhf_jax.reward_networks import shifted
from rlhf_jax.training import checkpoints
from rlhf_jax.training.display import Display
from rlhf_jax.training.evaluation import evaluate
from rlhf_jax.training.folders import Workdir
from rlhf_jax.training.stopping import Stop
from rlhf_jax.training.summary import Summary


class Assessment:
    """`state` is the one that this run starts or resumes from."""

    def __init__(
        self, recipe: Recipe, workdir: Workdir, display: Display, stop: Stop, frozen: Params, state: State
    ) -> None:
        self._recipe, self._workdir, self._display = recipe, workdir, display
        self._stop, self._frozen = stop, frozen
        keep = ["before"] if int(state.step) else []
        if recipe.loop.finished(state):
            keep += ["after", "change", "result", "test"]
        self._summary = Summary(workdir.files, keep)
        self._validated: dict[int, Estimates] = {}

    @property
    def parts(self) -> dict[str, Any]:
        return self._summary.parts

    @property
    def complete(self) -> bool:
        return "after" in self.parts and ("test" in self.parts or "test" not in self._recipe.data)

    def before(self, untrained: Params) -> None:
        if self._recipe.config.evaluation.before:
            self._summarize("before", "validation", untrained, 0)
        if "before" in self.parts:
            self._recipe.loop.selection.check(self.parts["before"])

    def during(self, state: State) -> dict[str, float]:
        """No signal cuts this short, as the choice of the best checkpoint rests on it."""
        step = int(state.step)
        self._validated[step] = self._measure("validation", state.trained, step, lambda: False) or {}
        self._recipe.loop.selection.check(self._validated[step])
        return figures(self._validated[step])

    def after(self, state: State) -> Params:
        """Returns the run's result: the best weights or else the last, with a reward model's offset."""
        step, trained = int(state.best.step or state.step), state.trained
        if step != int(state.step):
            trained = checkpoints.restore(self._workdir.checkpoints, step, {"trained": trained})["trained"]
        result = self.parts.get("result") or {
            "step": step,
            "offset": self._recipe.offset(self._frozen, trained),
        }
        trained = shifted(trained, result["offset"])
        known = self._validated.get(step) if result["offset"] is None else None
        self._summarize("after", "validation", trained, step, known, result=result)
        self._summarize("test", "test", trained, step)
        return trained

    def _summarize(
        self, name: str, split: str, trained: Params, step: int, known: Estimates | None = None, **notes: Any
    ) -> None:
        if name in self.parts or split not in self._recipe.data or self._stop.signal:
            return
        self._display.say(f"Evaluating on data.{split}" + ("" if name == "test" else f" {name} training"))
        if found := known or self._measure(split, trained, step, lambda: self._stop.signal):
            self._summary.add(name, found, **notes)

    def _measure(self, split: str, trained: Params, step: int, interrupted: Any) -> Estimates | None:
        recipe, folder = self._recipe, self._workdir.files / "predictions" / f"{split}-{step}"
        return evaluate(recipe.probes, self._frozen, trained, recipe.data[split], step, interrupted, folder)
