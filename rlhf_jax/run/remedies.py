"""Finds settings under which a run fits its devices, by estimating its memory again with each of them."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping

from ml_collections import ConfigDict

from rlhf_jax.config import checks
from rlhf_jax.config.fields import complete, override
from rlhf_jax.errors import UserError
from rlhf_jax.models import matmul
from rlhf_jax.parallel.determinism import deterministic_ops
from rlhf_jax.run.arguments import Splits
from rlhf_jax.run.prepare import Run, set_up
from rlhf_jax.tools.gpus import FRACTION, memory_fraction
from rlhf_jax.tools.plan import Plan
from rlhf_jax.tools.targets import Target

Settings = Mapping[str, object]  # config fields by dotted name, and perhaps `DEVICES` and `FRACTION`
Options = list[Settings]  # ever stronger versions of one change
DEVICES = "devices"
LARGEST_FRACTION = 0.95  # CUDA and its libraries need the rest of a GPU's memory


@contextlib.contextmanager
def simulated_run(config: ConfigDict, splits: Splits, target: Target) -> Iterator[Run]:
    """Sets up a run as it would be on `target`, and yields it within the mesh that it would have there."""
    with contextlib.ExitStack() as stack:

        def use_mesh(config: ConfigDict) -> None:
            stack.enter_context(target.simulated(config.mesh, config.rollout.devices))

        use_mesh(config)
        stack.enter_context(matmul.precision(config.model.matmul_precision))
        run = set_up(config, splits, "train" if target.gpus else "inspect", target.hardware, use_mesh)
        with deterministic_ops(config.train.deterministic and bool(target.gpus)):
            yield run


def remedies(run: Run, target: Target, plan: Plan) -> Iterator[tuple[Settings, int]]:
    """Yields alternative changes that make a run fit, each with the peak that is estimated under it."""
    config, shape = complete(run.config), run.memory.shape
    if run.data.splits:  # the data's lengths stand in for the data, which is then not read again
        lengths = {"data.max_prompt_length": shape.prompt, "data.max_completion_length": shape.response}
        override(config, {name: x for name, x in lengths.items() if x and checks.is_read(config, name)})
    # Where the compiler needs more than the estimate, assume that the difference remains.
    excess = {
        name: max((x["peak_bytes"] or 0) - x["estimated_bytes"], 0) for name, x in plan["phases"].items()
    }

    @functools.cache
    def estimate(*items: tuple[str, object]) -> tuple[int, bool] | None:
        """Returns the peak under these settings and whether it fits, or None if the run refuses them."""
        changed, machine = _applied(dict(items), config, target)
        try:
            checks.check(changed)
            with simulated_run(changed, {}, machine) as trial:
                peak = max(x.total + excess.get(name, 0) for name, x in trial.memory.phases().items())
        except UserError:
            return None
        return peak, peak <= machine.hardware.capacity

    def fits(settings: Settings) -> bool | None:
        result = estimate(*sorted(settings.items()))
        return result and result[1]

    for settings in _search(_changes(run, target), fits):
        yield settings, (estimate(*sorted(settings.items())) or (0,))[0]


def as_flags(settings: Settings) -> str:
    """Writes settings as the user would give them on the command line."""
    forms = {DEVICES: "{} devices", FRACTION: f"{FRACTION}={{}}"}
    return " ".join(forms.get(name, f"--config.{name}={{}}").format(x) for name, x in settings.items())


def _changes(run: Run, target: Target) -> list[Options]:
    """Returns the changes that may save memory. Those that affect the result least come first."""
    config, model, sizes, shape = run.config, run.config.model, run.memory.sizes, run.memory.shape
    response = "generation.max_new_tokens" if run.algorithm.online else "data.max_completion_length"
    lengths = {"data.max_prompt_length": shape.prompt, response: shape.response}
    rollout = max(sizes.sample, sizes.measure)

    def halved(name: str, size: int) -> Options:
        return [{name: size >> n} for n in range(1, size.bit_length())]

    def if_(is_untried: object, *options: Settings) -> Options:
        return list(options) if is_untried else []

    changes: list[Options] = [
        if_(target.platform == "gpu" and memory_fraction() < LARGEST_FRACTION, {FRACTION: LARGEST_FRACTION}),
        if_(target.size > 1 and config.mesh.fsdp, {"mesh.data": None, "mesh.fsdp": None}),
        halved("train.microbatch_size", sizes.update),
        halved("train.rollout_microbatch_size", rollout),
        halved("train.logits_chunk", config.train.logits_chunk)[:2],
        if_(not model.remat, {"model.remat": True}),
        if_(model.dtype == "float32", {"model.dtype": "auto"}),
        if_(not (model.lora_rank or model.adapter_width), {"model.lora_rank": 16}),
        [{"model.quantize": x} for x in ("int8", "nf4") if model.quantize not in (x, "nf4")],
        [{name: max(x // n, 1) for name, x in lengths.items()} for n in (2, 4)],
        if_(target.platform != "cpu", *({DEVICES: target.size * 2**n} for n in range(1, 7))),
    ]
    return [options for options in changes if options]


def _applied(settings: dict, config: ConfigDict, target: Target) -> tuple[ConfigDict, Target]:
    capacity = target.hardware.capacity * settings.pop(FRACTION, memory_fraction()) / memory_fraction()
    hardware = target.hardware._replace(capacity=capacity)
    target = target._replace(hardware=hardware, size=settings.pop(DEVICES, target.size), gpus=())
    return override(complete(config), settings), target


def _search(changes: list[Options], fits: Callable[[Settings], bool | None]) -> Iterator[Settings]:
    """Yields the mildest version of each change that is enough by itself.

    Unless one of those keeps the number of devices, also yields a combination that needs all of its parts.
    `fits` returns None for settings that the run refuses.
    """
    alone = [next(filter(fits, options)) for options in changes if fits(options[-1])]
    if all(DEVICES in settings for settings in alone):
        combined = _combination(changes, fits)
        if combined and combined not in alone:
            yield combined
    yield from alone


def _combination(changes: list[Options], fits: Callable[[Settings], bool | None]) -> Settings | None:
    """Makes one change after another until the run fits, and then weakens or drops each, the last first."""
    chosen: dict[int, Settings] = {}

    def joined(index: int, option: Settings) -> Settings:
        return {name: x for part in (chosen | {index: option}).values() for name, x in part.items()}

    for index, options in enumerate(changes):
        if (enough := fits(joined(index, options[-1]))) is not None:
            chosen[index] = options[-1]
        if enough:
            break
    else:
        return None
    for index in reversed(list(chosen)):
        chosen[index] = next(x for x in [{}, *changes[index]] if fits(joined(index, x)))
    return joined(-1, {})
