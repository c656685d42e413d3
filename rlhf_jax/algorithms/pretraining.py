"""The pretraining mix (Ouyang et al. 2022), with which any online method also keeps fitting plain text."""

import dataclasses
from dataclasses import dataclass

import jax
import numpy as np

from rlhf_jax.data.datasets import batch_indices
from rlhf_jax.parallel import hosts
from rlhf_jax.rl.algorithm import Setup
from rlhf_jax.rl.experience import Experience
from rlhf_jax.rl.method import Method, Mix, Term
from rlhf_jax.settings import BELOW_ONE, POSITIVE, setting

_WITH_DATA = (lambda s: s.data, "without pretraining.data")


@dataclass(frozen=True)
class PretrainingSettings:
    data: str | None = setting(None, location=True, needs=(lambda s: s.coef, "while pretraining.coef is 0"))
    coef: float = setting(0.0, BELOW_ONE, needs=_WITH_DATA)
    batch_size: int = setting(1, POSITIVE, needs=_WITH_DATA)
    max_length: int | None = setting(None, POSITIVE, needs=_WITH_DATA)


def with_pretraining(method: Method, setup: Setup) -> Method:
    """The policy's loss becomes (1 - coef) * its own + coef * the cross-entropy of fresh texts (Coati)."""
    settings, updates = setup.config.pretraining, method.epochs * method.minibatches
    texts = setup.data.demonstrations(settings.data, "pretraining.data", pretraining=True)
    coef = settings.coef
    setup.data.others["pretraining.data"] = texts

    def draw(step: int) -> Experience:
        numbers = range(step * updates, (step + 1) * updates)
        rows = (batch_indices(len(texts), settings.batch_size, setup.config.seed, n) for n in numbers)
        batches = hosts.to_global([texts.batch(hosts.local_slice(part)).sequences for part in rows])
        return Experience(jax.tree.map(lambda *parts: np.stack(parts), *batches))

    terms = {
        name: term if name == "value" else dataclasses.replace(term, coef=(1 - coef) * term.coef)
        for name, term in method.terms.items()
    }
    mix = Mix(draw, setup.passes.forward, {"pretraining": Term(lambda now, _: -now.logprobs, coef)})
    return dataclasses.replace(method, terms=terms, mix=mix)
