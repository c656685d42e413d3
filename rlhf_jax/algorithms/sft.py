"""Supervised fine-tuning: the cross-entropy of the tokens that the data marks as trained."""

from rlhf_jax.evaluation.perplexity import CROSS_ENTROPY
from rlhf_jax.rl.algorithm import Algorithm
from rlhf_jax.rl.method import Term


def terms(_: None) -> dict[str, Term]:
    return {"sft": Term(lambda now, batch: -now.logprobs)}


SFT = Algorithm(
    "sft",
    terms,
    data="demonstrations",
    validation=lambda _: CROSS_ENTROPY,
    ignores=("evaluation.perplexity",),
    defaults={"optimizer.learning_rate": 2e-5},
)
