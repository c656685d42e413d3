"""Supervised fine-tuning: cross-entropy on the tokens that the data marks as training targets."""

from rlhf_jax.extend import Algorithm, Term, forward_evaluator, summarize_token_losses, token_losses


def terms(settings: None) -> dict[str, Term]:
    return {"sft": Term(lambda now, batch: -now.logprobs)}


SFT = Algorithm(
    "sft",
    terms,
    data="demonstrations",
    evaluator=lambda trainer: forward_evaluator(trainer, token_losses, summarize_token_losses),
    ignores=("evaluation.perplexity",),
    defaults={"optimizer.learning_rate": 2e-5},
)
