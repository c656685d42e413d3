"""SimPO (Meng et al. 2024) and ORPO (Hong et al. 2024), which learn from pairs without a reference model."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np

from rlhf_jax import losses
from rlhf_jax.extend import (
    Algorithm,
    Batch,
    Estimates,
    Evaluator,
    Experience,
    Forward,
    Metrics,
    Term,
    Trainer,
    UserError,
    accuracies,
    forward_evaluator,
    masked_mean,
    prompt_mean,
    wins,
)
from rlhf_jax.settings import POSITIVE, setting


@dataclass(frozen=True)
class SimPOSettings:
    beta: float = setting(0.1, POSITIVE)
    margin: float = 0.5
    sft_coef: float = 1.0


@dataclass(frozen=True)
class ORPOSettings:
    beta: float = setting(0.1, POSITIVE)


def mean_logprobs(now: Forward, batch: Experience) -> Metrics:
    return {"logprob": masked_mean(now.logprobs, batch.mask, -1), "tokens": batch.mask.sum(-1)}


def pair_terms(loss: Callable[..., jax.Array], sft_coef: float, trains_prompt: bool) -> dict[str, Term]:
    """Returns a `loss` on the two sides' mean log-probs, and the chosen side's cross-entropy."""

    def preference(now: Forward, batch: Experience) -> tuple[jax.Array, Metrics]:
        chosen, rejected = mean_logprobs(now, batch)["logprob"].T
        return loss(chosen, rejected), {"accuracy": wins(chosen, rejected)}

    def chosen_token_mean(batch: Experience) -> jax.Array:
        mask = jnp.asarray(batch.sequences.response_mask if trains_prompt else batch.mask).at[:, 1].set(False)
        return mask / jnp.maximum(mask.sum(), 1)

    sft = Term(lambda now, _: -now.logprobs, sft_coef, chosen_token_mean)
    return {"preference": Term(preference, weights=prompt_mean), "sft": sft}


def simpo_terms(settings: SimPOSettings) -> dict[str, Term]:
    loss = partial(losses.simpo_loss, beta=settings.beta, margin=settings.margin)
    return pair_terms(loss, settings.sft_coef, trains_prompt=False)


def orpo_terms(settings: ORPOSettings) -> dict[str, Term]:
    return pair_terms(partial(losses.orpo_loss, beta=settings.beta), 1.0, trains_prompt=True)


def with_prompt_in_responses(trainer: Trainer, rows: Batch) -> Experience:
    """TRL's ORPO also trains a decoder on the prompt, so all but its first token move into the responses."""
    s, padding = rows.sequences, (~rows.sequences.prompt_mask).sum(-1)
    if s.prompt_images is not None:
        raise UserError("ORPO also trains on the prompt's tokens, so it takes no images. Use DPO or SimPO.")

    def joined(prompt: jax.Array, response: jax.Array) -> np.ndarray:
        """Joins each prompt to both responses, and moves its padding to the end. [B, 2, P + R]."""
        whole = np.concatenate([prompt[:, None].repeat(2, 1), response], -1)
        return np.stack([np.roll(pair, -n, -1) for pair, n in zip(whole, padding, strict=True)])

    if not trainer.roles["policy"].model.arch.encoder:
        ids, mask = joined(s.prompt, s.response), joined(s.prompt_mask, s.response_mask)
        actions = joined(s.prompt_mask & False, s.action_mask)
        s = s.replace(prompt=ids[:, 0, :1], prompt_mask=mask[:, 0, :1])
        s = s.replace(response=ids[..., 1:], response_mask=mask[..., 1:], action_mask=actions[..., 1:])
    return Experience(s, rows.columns(2))


def evaluator(trainer: Trainer) -> Evaluator:
    def summarize(rows: Metrics) -> Estimates:
        return accuracies(rows["logprob"], rows["tokens"])

    return forward_evaluator(trainer, mean_logprobs, summarize, reports_terms=True)


_on_pairs = partial(Algorithm, data="pairs", evaluator=evaluator, defaults={"optimizer.learning_rate": 1e-6})
SIMPO = _on_pairs("simpo", simpo_terms, SimPOSettings)
ORPO = _on_pairs(
    "orpo",
    orpo_terms,
    ORPOSettings,
    experience=lambda trainer: partial(with_prompt_in_responses, trainer),
    shares_prompts=False,
)
