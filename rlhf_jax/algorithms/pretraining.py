"""The pretraining mix (Ouyang et al. 2022): adds a language-modelling loss to any online algorithm."""

import dataclasses
from dataclasses import dataclass

from rlhf_jax.extend import Algorithm, Examples, Mix, Term
from rlhf_jax.settings import BELOW_ONE, POSITIVE, setting

_WITH_DATA = (lambda s: s.data, "without pretraining.data")


@dataclass(frozen=True)
class PretrainingSettings:
    data: str | None = setting(None, location=True, needs=(lambda s: s.coef, "while pretraining.coef is 0"))
    coef: float = setting(0.0, BELOW_ONE, needs=_WITH_DATA)
    batch_size: int = setting(1, POSITIVE, needs=_WITH_DATA)
    max_length: int | None = setting(None, POSITIVE, needs=_WITH_DATA)


def with_pretraining(algorithm: Algorithm, settings: PretrainingSettings, texts: Examples) -> Algorithm:
    """Changes the policy loss to (1 - coef) * RL loss + coef * cross-entropy on `texts`, as in Coati."""

    def scale_policy_terms(terms: dict[str, Term]) -> dict[str, Term]:
        return {
            name: term if name == "value" else dataclasses.replace(term, coef=(1 - settings.coef) * term.coef)
            for name, term in terms.items()
        }

    mix = Mix(texts, settings.batch_size, {"pretraining": Term(lambda now, _: -now.logprobs, settings.coef)})
    return dataclasses.replace(algorithm, mix=mix).with_term_edit(scale_policy_terms)
