"""Turns prompts into scored experience. Every online method, and its evaluation, starts here."""

import functools
import math
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from rlhf_jax import functional
from rlhf_jax.arrays.masking import masked_mean, select
from rlhf_jax.arrays.sequences import Sequences
from rlhf_jax.data.datasets import Batch
from rlhf_jax.episodes.run import Episodes, counts
from rlhf_jax.logprobs import k1, k3
from rlhf_jax.models.architecture import Params
from rlhf_jax.parallel import hosts
from rlhf_jax.rewards.scoring import (
    Completions,
    Reward,
    Scores,
    TrainerState,
    episode_of,
    score,
    warn_if_unscored,
)
from rlhf_jax.rl.experience import Experience
from rlhf_jax.rl.method import merged
from rlhf_jax.rl.passes import Compile, Passes
from rlhf_jax.rl.roles import Forward, params_of, stems
from rlhf_jax.sampling.decode import Sampled
from rlhf_jax.sampling.decoders import LogitsProcessor
from rlhf_jax.sampling.respond import continuations, texts_of
from rlhf_jax.sampling.rules import Sampling
from rlhf_jax.sampling.turns import Sampler


class Rollout(NamedTuple):
    experience: Experience  # of all hosts; the rest is of this host's rows
    responses: dict[str, np.ndarray]  # [B, G] metrics of each response; NaN where one does not apply
    metrics: dict[str, float]  # of the batch as a whole
    samples: list[dict[str, Any]]  # B x G texts with their rewards
    completions: Completions | None = None  # what the rewards were called with


def annotate(samples: list[dict[str, Any]], name: str, values: np.ndarray) -> None:
    """Gives each sample a number per token, from [B, G, R] values, or from [B, G] for whole responses."""
    for sample, row in zip(samples, values.reshape(len(samples), -1), strict=True):
        row = np.roll(row.astype(float).round(4), -episode_of(sample).get("start", 0))
        sample[name] = np.resize(row, len(sample["completion_ids"])).tolist()


@dataclass(frozen=True)
class Rollouts:
    """Collects experience in three steps, each of which a subclass can replace: generate, measure, score."""

    passes: Passes
    sampling: Sampling
    group: int
    rewards: Sequence[Reward]
    metrics: Sequence[Reward] = ()  # called like rewards, but only reported
    max_steps: int = 0
    with_reference: bool = True
    measure_more: Callable[[Forward, Experience], Experience] | None = None  # the algorithm's `measure`
    scoring: Sampling | None = None  # defines the measured policy, if `sampling` is only for evaluation
    steps_per_epoch: float = math.inf
    episodes: Episodes | None = None  # if set, they take the place of `generate`
    keeps_sampler_logprobs: bool = False

    @property
    def tokenizer(self) -> Any:
        return self.passes.networks.source.tokenizer

    def forward(self, frozen: Params, trained: Params, batch: Experience) -> Forward:
        return self.passes.forward(frozen, trained, batch, self.scoring or self.sampling)

    def __call__(
        self,
        frozen: Params,
        trained: Params,
        batch: Batch,
        rows: np.ndarray,
        key: jax.Array,
        step: int,
        steering: LogitsProcessor | None = None,
        *,
        from_sampler: bool = False,
    ) -> Rollout:
        """`key` and a prompt's number in `rows` fix its responses.

        With `from_sampler`, the sampler's log-probs stand in for the policy's, which saves a pass.
        """
        started, guided = time.perf_counter(), bool(steering and steering.replaces_policy)
        sampled, decoded = self.respond(frozen, trained, batch, rows, key, steering)
        sampled_at, shape = time.perf_counter(), (len(rows), *sampled.logprobs.shape[1:])
        # Dispatched now, so that the device measures while the host decodes and scores.
        experience, responses, metrics = self.measure(frozen, trained, sampled, from_sampler or guided)
        completions = decoded()
        scores, parts = self.score(completions, shape[-1], step)

        scored = {
            "scores": scores.sequence.reshape(shape[:2]),
            "scored": scores.scored.reshape(shape[:2]),
            "token_scores": scores.tokens.reshape(shape),
            "columns": batch.columns(self.group),
        }
        forced = batch.prefix and experience.sequences.response_mask & ~experience.mask
        experience = experience.replace(**hosts.to_global(scored), forced=forced)
        if guided:  # only the sampler knows that distribution, and k3 would need its whole support
            responses = {name: x for name, x in responses.items() if name not in ("entropy", "kl_k3")}
        responses = merged(
            {name: x.reshape(shape[:2]) for name, x in parts.items()}, hosts.to_local(responses)
        )
        if completions.transcripts:
            del responses["length"]
            responses = merged(responses, counts(completions.transcripts, shape[:2]))
        samples = _samples(completions, scores, bool(self.rewards))
        if "token_kl" in responses:
            annotate(samples, "token_kl", responses.pop("token_kl"))
        metrics = jax.device_get(metrics) | {f"logged/{name}": x for name, x in scores.metrics.items()}
        metrics |= {"time/sample": sampled_at - started, "time/score": time.perf_counter() - sampled_at}
        return Rollout(experience, responses, metrics, samples, completions)

    def respond(
        self,
        frozen: Params,
        trained: Params,
        batch: Batch,
        rows: np.ndarray,
        key: jax.Array,
        steering: LogitsProcessor | None = None,
    ) -> tuple[Sampled, Callable[[], Completions]]:
        """Single responses or whole episodes, and a function that gives their texts."""
        if self.episodes:
            passes, networks = self.passes, self.passes.networks
            params = params_of(networks.roles, "policy", frozen, trained)
            sampler = Sampler(
                networks.model, params, self.sampling, passes.sample_rows, steering, passes.layout
            )
            width = batch.sequences.prompt.shape[1]
            sampled, found = self.episodes.run(sampler, batch.rows, batch.where, rows, key, self.group, width)
            return sampled, lambda: found
        sampled = self.generate(frozen, trained, batch, rows, key, steering)
        tokens, mask = hosts.to_local((sampled.sequences.response, sampled.sequences.response_mask))
        return sampled, functools.partial(self.completions, batch, tokens, mask)

    def generate(
        self,
        frozen: Params,
        trained: Params,
        batch: Batch,
        rows: np.ndarray,
        key: jax.Array,
        steering: LogitsProcessor | None = None,
    ) -> Sampled:
        s = batch.sequences
        start = Sequences.unanswered(s.prompt, s.prompt_mask, self.group, batch.prefix)
        return self._sample(frozen, trained, *hosts.to_global((start, rows)), key, steering)

    def measure(
        self, frozen: Params, trained: Params, sampled: Sampled, from_sampler: bool = False
    ) -> tuple[Experience, dict, dict]:
        """The experience, the metrics of each response, and those of the batch."""
        sampled = sampled._replace(sequences=self.passes.packed(sampled.sequences))
        return self._measure(frozen, trained, sampled, from_sampler)

    def score(self, completions: Completions, width: int, step: int) -> tuple[Scores, dict[str, np.ndarray]]:
        """The rewards, and every number to report per response. `width` is the responses' padded length."""
        with hosts.synchronized_errors():
            scores = score(self.rewards, completions, width, self.trainer_state(step))
            every_step = [metric for metric in self.metrics if not metric.validation_only]
            reported = score(every_step, completions, width, self.trainer_state(step)).parts
        if not self.rewards:
            return scores, reported
        warn_if_unscored(scores, completions)
        parts = {f"reward/{name}": x for name, x in scores.parts.items()}
        return scores, merged({"reward": scores.total}, parts, reported)

    def validation_scores(self, completions: Completions, step: int) -> Scores:
        """Calls `evaluation.metrics`, which no training step does."""
        metrics = [metric for metric in self.metrics if metric.validation_only]
        with hosts.synchronized_errors():
            return score(metrics, completions, completions.width, self.trainer_state(step))

    def trainer_state(self, step: int) -> TrainerState:
        epochs = math.ceil(self.max_steps / self.steps_per_epoch)
        return TrainerState(step, self.max_steps, step / self.steps_per_epoch, epochs)

    def plan(
        self,
        compile_: Compile,
        frozen: Params,
        trained: Params,
        batch: Batch,
        steering: LogitsProcessor | None,
    ) -> Experience:
        """Compiles what a call would run, and gives the shapes of its experience."""
        s, key = batch.sequences, jax.eval_shape(jax.random.key, 0)
        start = Sequences.unanswered(s.prompt, s.prompt_mask, self.group, batch.prefix)
        sampled = compile_("sample", self._sample, frozen, trained, start, batch.indices, key, steering)
        experience, *_ = compile_("measure", self._measure, frozen, trained, sampled, False)
        scores = np.zeros(experience.mask.shape, np.float32)
        return experience.replace(
            scores=scores[..., 0],
            scored=scores[..., 0] == 0,
            token_scores=scores,
            columns=batch.columns(self.group),
            forced=batch.prefix and experience.mask,
        )

    def completions(self, batch: Batch, tokens: np.ndarray, mask: np.ndarray) -> Completions:
        texts, ids = texts_of(tokens, mask, self.tokenizer, self.sampling)
        owners = np.arange(len(ids)) // self.group
        rows, where = [batch.rows[i] for i in owners], [batch.where[i] for i in owners]
        return Completions(rows, where, texts, ids, continuations(texts, ids, self.tokenizer))

    def given(self, rows: Sequence[Any], where: Sequence[str], texts: Sequence[str]) -> Completions:
        """Texts as if the policy had written them, and then stopped."""
        source, end = self.passes.networks.source, list(self.sampling.stop_tokens[:1])
        return Completions(rows, where, texts, [source.encode_continuation(text) + end for text in texts])

    @functools.cached_property
    def _sample(self) -> Any:
        return jax.jit(self.sample_responses)

    @functools.cached_property
    def _measure(self) -> Any:
        return jax.jit(self.measure_responses, static_argnums=3)

    def sample_responses(
        self,
        frozen: Params,
        trained: Params,
        start: Sequences,
        rows: jax.Array,
        key: jax.Array,
        steering: LogitsProcessor | None = None,
    ) -> Sampled:
        networks = self.passes.networks
        params = params_of(networks.roles, "policy", frozen, trained)
        sizes: dict[str, Any] = {"microbatch_size": self.passes.sample_rows, "layout": self.passes.layout}
        return functional.sample(
            networks.model, params, start, key, self.sampling, rows=rows, steering=steering, **sizes
        )

    def measure_responses(
        self, frozen: Params, trained: Params, sampled: Sampled, from_sampler: bool = False
    ) -> tuple[Experience, dict, dict]:
        roles = self.passes.networks.roles

        def one_pass(batch: Experience) -> tuple[Experience, jax.Array | None]:
            batch = batch.replace(stems=stems(roles, frozen, batch.sequences))
            now = self.forward(frozen, trained, batch)
            if "critic" in roles:
                batch = batch.replace(values=now.values)
            if self.with_reference:
                batch = batch.replace(ref_logprobs=now.ref_logprobs)
            if batch.sequences.allowed is not None:
                batch = batch.replace(unmasked_logprobs=now.raw_logprobs)
            # Old log-probs from the training pass, unlike the sampler's, make the first ratio exactly 1.
            batch = batch if from_sampler else batch.replace(logprobs=now.logprobs)
            batch = self.measure_more(now, batch) if self.measure_more else batch
            return batch, None if from_sampler else now.entropy

        batch = Experience(sampled.sequences, finished=sampled.finished, logprobs=sampled.logprobs)
        batch, entropy = self.passes.map(one_pass, batch)
        if self.keeps_sampler_logprobs:
            batch = batch.replace(sampler_logprobs=sampled.logprobs)
        if from_sampler:  # the update measures the gap
            return batch, _by_response(batch, sampled.entropy), {}
        gap = masked_mean(abs(sampled.logprobs - batch.logprobs), batch.mask)
        return batch, _by_response(batch, entropy), {"sampler_gap": gap}


def _samples(completions: Completions, scores: Scores, rewarded: bool) -> list[dict[str, Any]]:
    """The responses as the logs show them."""
    totals = scores.total.tolist()
    return [
        {name: values[i] for name, values in scores.extras.items()}
        | completions.sample(i)
        | ({"reward": totals[i] if scores.scored[i] else None} if rewarded else {})
        for i in range(len(totals))
    ]


def _by_response(batch: Experience, entropy: jax.Array | None) -> dict[str, jax.Array]:
    """Each is [B, G], but for `token_kl`."""
    s, mask = batch.sequences, batch.mask
    found = {"length": s.response_mask.sum(-1), "finished": batch.finished}
    if entropy is not None:
        found["entropy"] = masked_mean(entropy, mask, -1)
    if batch.ref_logprobs is not None:
        by_k1, by_k3 = (select(mask, k(batch.raw_logprobs, batch.ref_logprobs)) for k in (k1, k3))
        found |= {"token_kl": by_k1, "kl": by_k1.sum(-1), "kl_k3": by_k3.sum(-1)}
    if s.allowed is not None:
        sizes = jax.lax.population_count(s.allowed).sum(-1, dtype=jnp.int32)
        found["allowed_tokens"] = masked_mean(sizes, mask, -1)
    return found
