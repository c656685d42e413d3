"""Turns prompts into scored experience. Every online method, and its evaluation, starts here."""

import functools
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from rlhf_jax import hosts, packing
from rlhf_jax.data.examples import Batch
from rlhf_jax.experience import Experience
from rlhf_jax.generation.decoders import Guidance, Steering
from rlhf_jax.generation.respond import continuations, respond, texts_of
from rlhf_jax.generation.rules import Sampling
from rlhf_jax.generation.sampler import Sampled, row_keys
from rlhf_jax.logprobs import k1, k3
from rlhf_jax.masking import masked_mean, select
from rlhf_jax.models.architecture import Params
from rlhf_jax.rewards.scoring import Completions, Reward, TrainerState, score
from rlhf_jax.roles import Forward, Roles, params_of, stems
from rlhf_jax.sequences import Budget, Sequences, map_groups


class Rollout(NamedTuple):
    experience: Experience  # of all hosts; the rest is of this host's rows
    responses: dict[str, np.ndarray]  # [B, G] metrics of each response; NaN where one does not apply
    metrics: dict[str, float]  # of the batch as a whole
    samples: list[dict[str, Any]]  # B x G texts with their rewards


def annotate(samples: list[dict[str, Any]], name: str, values: np.ndarray) -> None:
    """Gives each sample a number a token, from [B, G, R] values, or from [B, G] for whole responses."""
    for sample, row in zip(samples, values.reshape(len(samples), -1), strict=True):
        sample[name] = np.resize(row.astype(float).round(4), len(sample["completion_ids"])).tolist()


@dataclass(frozen=True)
class Rollouts:
    roles: Roles
    tokenizer: Any
    sampling: Sampling
    group: int
    rewards: Sequence[Reward]
    metrics: Sequence[Reward] = ()  # called like rewards, but only reported
    max_steps: int = 0
    microbatch_size: int = 64  # responses a device
    logits_chunk: int = 1024
    with_reference: bool = True
    scoring: Sampling | None = None  # defines the measured policy, if `sampling` is only for evaluation
    final_values: bool = False  # the critic gives one value, after the response
    pack: bool = True
    trust_sampler: bool = False  # in training, its log-probs stand in for the policy's, which spares a pass

    def forward(self, frozen: Params, trained: Params, batch: Experience) -> Forward:
        return Forward(self.roles, frozen, trained, batch, self.scoring or self.sampling, self.logits_chunk)

    def __call__(
        self,
        frozen: Params,
        trained: Params,
        batch: Batch,
        rows: np.ndarray,
        key: jax.Array,
        step: int,
        steering: Steering | None = None,
        *,
        trusting: bool = False,
    ) -> Rollout:
        """Samples, measures and scores. `key` and a prompt's number in `rows` fix its responses."""
        started = time.perf_counter()
        sampled = self.draw(frozen, trained, batch, rows, key, steering)
        tokens, mask = hosts.own((sampled.sequences.response, sampled.sequences.response_mask))
        sampled_at = time.perf_counter()
        if self.pack:
            sampled = sampled._replace(sequences=packing.for_groups(sampled.sequences, self.microbatch_size))
        # Dispatched now, so that the device measures while the host decodes and scores.
        experience, responses, metrics = self.measure(
            frozen, trained, sampled, isinstance(steering, Guidance), trusting
        )

        completions, shape, width = self.completions(batch, tokens, mask), mask.shape[:2], mask.shape[2]
        state = TrainerState(step, self.max_steps)
        with hosts.together():
            scores = score(self.rewards, completions, width, state)
            reported = score(self.metrics, completions, width, state).parts
        parts = {"reward": scores.total} if self.rewards else {}
        parts |= {f"reward/{name}": part for name, part in scores.parts.items()}
        parts |= reported
        responses, metrics = hosts.own(responses), jax.device_get(metrics)
        scored = {
            "scores": scores.sequence.reshape(shape),
            "token_scores": scores.tokens.reshape(*shape, width),
            "columns": batch.columns(self.group),
        }
        forced = batch.prefix and experience.sequences.response_mask & ~experience.mask
        experience = experience.replace(**hosts.spread(scored), forced=forced)
        samples = [
            {name: values[i] for name, values in scores.extras.items()}
            | {"prompt": row["prompt"], "completion": text, "completion_ids": completions.ids[i]}
            | ({"reward": float(scores.total[i])} if self.rewards else {})
            for i, (row, text) in enumerate(zip(completions.rows, completions.texts, strict=True))
        ]
        if self.with_reference:
            annotate(samples, "token_kl", responses.pop("token_kl"))
        metrics |= {f"logged/{name}": value for name, value in scores.metrics.items()}
        metrics |= {"time/sample": sampled_at - started, "time/score": time.perf_counter() - sampled_at}
        return Rollout(
            experience, {name: x.reshape(shape) for name, x in parts.items()} | responses, metrics, samples
        )

    def draw(
        self,
        frozen: Params,
        trained: Params,
        batch: Batch,
        rows: np.ndarray,
        key: jax.Array,
        steering: Steering | None = None,
    ) -> Sampled:
        s = batch.sequences
        tokens, mask, rows, prefix = hosts.spread((s.prompt, s.prompt_mask, rows, batch.prefix))
        budget = None
        if self.pack and self.sampling.beams == 1:
            nothing: Any = np.zeros((len(tokens), self.group, 0), bool)
            start = Sequences(tokens, mask, nothing, nothing, nothing)
            budget = packing.for_groups(start, self.microbatch_size).budget.prompt
        return self.sample(frozen, trained, tokens, mask, rows, key, steering, prefix, budget)

    def completions(self, batch: Batch, tokens: np.ndarray, mask: np.ndarray) -> Completions:
        texts, ids = texts_of(tokens, mask, self.tokenizer, self.sampling)
        owners = np.arange(len(ids)) // self.group
        rows, where = [batch.rows[i] for i in owners], [batch.where[i] for i in owners]
        return Completions(rows, where, texts, ids, continuations(texts, ids, self.tokenizer))

    @functools.cached_property
    def sample(self) -> Any:
        def sample_responses(
            frozen: Params,
            trained: Params,
            tokens: jax.Array,
            mask: jax.Array,
            rows: jax.Array,
            key: jax.Array,
            steering: Steering | None = None,
            prefix: tuple[Any, Any] | None = None,
            budget: int | None = None,
        ) -> Sampled:
            model, params = self.roles["policy"].model, params_of(self.roles, "policy", frozen, trained)
            keys = row_keys(key, rows, self.group)
            prefix = prefix or (tokens[:, :0], mask[:, :0])
            given, forced = (jnp.repeat(x[:, None], self.group, axis=1) for x in prefix)
            start = Sequences(tokens, mask, given, forced, forced, budget=Budget(budget))
            return respond(model, params, start, keys, self.sampling, self.microbatch_size, steering)

        return jax.jit(sample_responses, static_argnums=8)

    @functools.cached_property
    def measure(self) -> Any:
        def measure_responses(
            frozen: Params, trained: Params, sampled: Sampled, guided: bool = False, trusting: bool = False
        ) -> tuple[Experience, Mapping, Mapping]:
            # Old log-probs from the training pass, unlike the sampler's, make the first ratio exactly 1.
            def one_pass(sequences: Sequences) -> tuple[Experience, jax.Array | None]:
                batch = Experience(sequences, stems=stems(self.roles, frozen, sequences))
                now = self.forward(frozen, trained, batch)
                found = {} if trusting else {"logprobs": now.logprobs}
                if "critic" in self.roles:
                    found["values"] = now.final_values if self.final_values else now.values
                if self.with_reference:
                    found["ref_logprobs"] = now.ref_logprobs
                if sequences.allowed is not None:
                    found["unmasked_logprobs"] = now.raw_logprobs
                return batch.replace(**found), None if trusting else now.entropy

            batch, entropy = map_groups(
                one_pass, sampled.sequences, sampled.finished.shape, self.microbatch_size
            )
            mask = batch.mask
            if trusting:
                batch, entropy = batch.replace(logprobs=sampled.logprobs), sampled.entropy
            responses = {"length": batch.sequences.response_mask.sum(-1), "finished": sampled.finished}
            if guided:  # only the sampler knows that distribution, and k3 would need its whole support
                batch, estimators = batch.replace(logprobs=sampled.logprobs), {"kl": k1}
            else:
                responses["entropy"], estimators = masked_mean(entropy, mask, -1), {"kl": k1, "kl_k3": k3}
            for name, estimator in estimators.items() if self.with_reference else ():
                responses[name] = select(mask, estimator(batch.raw_logprobs, batch.ref_logprobs)).sum(-1)
            if self.with_reference:
                responses["token_kl"] = select(mask, k1(batch.raw_logprobs, batch.ref_logprobs))
            if (sets := batch.sequences.allowed) is not None:
                sizes = jax.lax.population_count(sets).sum(-1, dtype=jnp.int32)
                responses["allowed_tokens"] = masked_mean(sizes, mask, -1)
            gap = masked_mean(abs(sampled.logprobs - batch.logprobs), mask)
            metrics = {} if trusting else {"sampler_gap": gap}  # else the update measures it
            return batch.replace(finished=sampled.finished), responses, metrics

        return jax.jit(measure_responses, static_argnums=(3, 4))
