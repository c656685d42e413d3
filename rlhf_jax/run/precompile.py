"""Starts compiling a run's programs before its weights are loaded."""

import contextlib
import itertools

import jax

from rlhf_jax.arrays.batch import Batch
from rlhf_jax.core.update import update
from rlhf_jax.data.datasets import Examples
from rlhf_jax.parallel import sharding
from rlhf_jax.run.prepare import Run
from rlhf_jax.tools.dry_run import batch_shapes, state_shapes


def precompile(run: Run, *, validates: bool) -> None:
    """Traces the programs of a step and, if `validates`, of validation. They compile in the background.

    Each dry run goes as far as shapes alone allow, and its errors are ignored: code that needs real values
    will work in the real step, and a mistake will be reported there.
    """
    trainer = run.trainer
    # An episode's shapes depend on the user's environment, which must be called only for real episodes.
    validates = validates and not trainer.episodes
    # A user's experience maker may give batches of any shape.
    trains = run.config.train.experience_maker is None and not (trainer.episodes and run.algorithm.online)
    if jax.config.values["jax_disable_jit"]:
        return
    state, frozen = sharding.abstract((state_shapes(trainer, run.memory.trained), run.memory.frozen))
    with trainer.compiler.dry_run():
        for evaluator in run.evaluators if validates else ():
            with contextlib.suppress(Exception):
                rows = _stand_in_rows(run.data.splits["validation"], evaluator.batch_size)
                evaluator.measure(frozen, state.trained, rows, 0)
        if trains:
            with contextlib.suppress(Exception):
                rows, key = _stand_in_rows(run.data.splits["train"], trainer.sizes.batch), jax.random.key(0)
                update(trainer, frozen, state, batch_shapes(trainer, frozen, state, rows, key), key, step=0)


def _stand_in_rows(examples: Examples, batch_size: int) -> Batch:
    """Returns a host's share of a batch. All hosts get the same rows, so a dry run fails on all or none."""
    return examples.batch(itertools.repeat(0, -(-batch_size // jax.process_count())))
