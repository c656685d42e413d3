"""The pretraining mix (Ouyang et al. 2022), with which any online method also keeps fitting plain text."""

import dataclasses

import jax
import numpy as np

from rlhf_jax import hosts
from rlhf_jax.data.examples import Examples, batch_indices
from rlhf_jax.experience import Experience
from rlhf_jax.method import Method, Mix, Term
from rlhf_jax.passes import Passes


def with_pretraining(
    method: Method, passes: Passes, texts: Examples, *, batch_size: int, coef: float, seed: int
) -> Method:
    """The policy's loss becomes (1 - coef) * its own + coef * the cross-entropy of fresh texts (Coati)."""
    updates = method.epochs * method.minibatches

    def draw(step: int) -> Experience:
        numbers = range(step * updates, (step + 1) * updates)
        rows = (batch_indices(len(texts), batch_size, seed, n) for n in numbers)
        batches = hosts.spread([texts.batch(hosts.share(part)).sequences for part in rows])
        return Experience(jax.tree.map(lambda *parts: np.stack(parts), *batches))

    terms = {
        name: term if name == "value" else dataclasses.replace(term, coef=(1 - coef) * term.coef)
        for name, term in method.terms.items()
    }
    mix = Mix(draw, passes.forward, {"pretraining": Term(lambda now, _: -now.logprobs, coef)})
    return dataclasses.replace(method, terms=terms, mix=mix)
