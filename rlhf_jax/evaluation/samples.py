"""Evaluates a policy by sampling: mean metrics, the win rate against reference completions, and best-of-n."""

import dataclasses
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from rlhf_jax.arrays import estimates
from rlhf_jax.data.datasets import Batch, Examples
from rlhf_jax.evaluation.evaluate import TEXTS, batches
from rlhf_jax.evaluation.settings import EvaluationSettings
from rlhf_jax.logprobs import best_of_n_kl
from rlhf_jax.losses import wins
from rlhf_jax.models.architecture import Params
from rlhf_jax.parallel import hosts
from rlhf_jax.rewards.neural import can_score
from rlhf_jax.rewards.scoring import Completions, Scores, best_of, score
from rlhf_jax.rewards.text import plain
from rlhf_jax.rl.method import Evaluator, Metrics, merged
from rlhf_jax.rl.rollouts import Rollout, Rollouts
from rlhf_jax.sampling.respond import with_tokens
from rlhf_jax.workdir.logs import to_json

# Keys of the arrays that `_measure` returns beside the metrics.
_TOKENS, _SHOWN, _LOGGED = "sampled tokens", "shown samples", "logged values"
SHOWN_ROWS = 8  # the report shows the first response of this many rows


@dataclass(frozen=True)
class SampleEvaluator:
    """Samples responses to held-out prompts and scores them.

    A row's random key depends only on the seed and its index, so evaluations differ only in the weights.
    """

    rollouts: Rollouts
    batch_size: int
    seed: int
    settings: EvaluationSettings

    @classmethod
    def of(cls, training: Rollouts, settings: EvaluationSettings, seed: int) -> "SampleEvaluator":
        """Reuses the training sampler if the settings are the same, so that it compiles only once."""
        sampling, group = settings.sampling(training.sampling), settings.group(training.group)
        changed = dataclasses.replace(training, sampling=sampling, scoring=training.sampling, group=group)
        rollouts = training if (sampling, group) == (training.sampling, training.group) else changed
        return cls(rollouts, max(training.passes.batch_size * training.group // group, 1), seed, settings)

    @property
    def evaluator(self) -> Evaluator:
        return Evaluator(self.batch_size, self._measure, _summarize, _files)

    @property
    def responses(self) -> int:
        return self.rollouts.group // self.settings.best_of

    def completions(self, frozen: Params, trained: Params, batch: Batch) -> Completions:
        """Returns the samples that the evaluator would score, before any best-of-n selection."""
        guidance = self.rollouts.passes.networks.steering(trained) if trained else None
        return self.rollouts.respond(frozen, trained, batch, batch.indices, self._key, guidance)[1]()

    def generations(self, frozen: Params, trained: Params, data: Examples) -> Iterator[list[dict[str, Any]]]:
        """Yields, for each row in order, the responses that the evaluator would score."""
        ranked = self.settings.best_of > 1
        for batch, real in batches(data, self.batch_size):
            c = self.completions(frozen, trained, batch)
            with hosts.synchronized_errors():
                rewards = self._rewards(c, 0).total if ranked else np.zeros(len(c.texts))
            samples = [c.sample(i) | ({"reward": x} if ranked else {}) for i, x in enumerate(rewards)]
            groups = [[samples[i] for i in chosen] for chosen in self._best(rewards)]
            yield from [group for part in hosts.all_gather(groups) for group in part][:real]

    def _measure(self, frozen: Params, trained: Params, batch: Batch, step: int) -> Metrics:
        metrics = self._at(None, frozen, trained, batch, step)
        for beta in self.settings.betas:
            at_beta = self._at(beta, frozen, trained, batch, step)
            if "reward" in at_beta:
                at_beta["reward_gap"] = metrics["reward"] - at_beta["reward"]
            metrics |= {f"beta={beta:g}/{name}": x for name, x in at_beta.items()}
        return metrics

    def _at(self, beta: float | None, frozen: Params, trained: Params, batch: Batch, step: int) -> Metrics:
        guidance = self.rollouts.passes.networks.steering(trained, beta)
        rollout = self.rollouts(frozen, trained, batch, batch.indices, self._key, step, guidance)
        sequences, (metrics, samples) = rollout.experience.sequences, self._with_metrics(rollout, step)
        metrics[TEXTS] = np.array([x["completion"] for x in samples], object).reshape(len(batch.rows), -1)
        tokenizer = self.rollouts.tokenizer
        wanted = np.repeat(batch.indices < SHOWN_ROWS, self.rollouts.group)
        shown = [with_tokens(x, tokenizer) if on else None for x, on in zip(samples, wanted, strict=True)]
        metrics[_SHOWN] = np.array(shown).reshape(len(batch.rows), -1)
        if self.settings.distinct:
            mask, tokens = hosts.to_local((sequences.action_mask, sequences.response))
            tokens, starts = np.where(mask, tokens, -1), mask.argmax(-1)[..., None]  # varies in episodes
            positions = starts + np.arange(self.rollouts.sampling.max_new_tokens)
            metrics[_TOKENS] = np.take_along_axis(tokens, positions, -1)
        if self.settings.best_of > 1:
            # The chosen responses are not samples from the policy, so its KL estimates do not apply.
            chosen, dropped = self._best(metrics["reward"]), ("kl", "kl_k3")
            metrics = {k: x.reshape(-1, *x.shape[2:])[chosen] for k, x in metrics.items() if k not in dropped}
            metrics = merged(
                metrics, {"kl_bound": np.full(chosen.shape, best_of_n_kl(self.settings.best_of))}
            )
        if self.settings.win_rate:
            with hosts.synchronized_errors():
                reference = self._reference_rewards(batch, step)[:, None]
            win_rate = np.where(
                np.isnan(metrics["reward"] + reference), np.nan, wins(metrics["reward"], reference)
            )
            metrics = merged(metrics, {"win_rate": win_rate, "reference_reward": reference})
        return metrics

    def _with_metrics(self, rollout: Rollout, step: int) -> tuple[Metrics, list[dict]]:
        """Adds `evaluation.metrics` and all logged values to a rollout's metrics and samples."""
        assert rollout.completions is not None
        scores, shape = self.rollouts.validation_scores(rollout.completions, step), (-1, self.rollouts.group)
        logged = {name: x for name, x in rollout.metrics.items() if name.startswith("logged/")}
        logged |= {f"logged/{name}": x for name, x in scores.metrics.items()}
        # Batches may log different names, so each response carries the dict of its batch.
        columns = scores.parts | {_LOGGED: np.array([logged] * len(rollout.samples))}
        samples = [
            {name: values[i] for name, values in scores.extras.items()} | sample
            for i, sample in enumerate(rollout.samples)
        ]
        return merged(rollout.responses, {name: x.reshape(shape) for name, x in columns.items()}), samples

    def _best(self, rewards: np.ndarray) -> np.ndarray:
        """Returns the flat batch index of the best of every n responses, with shape [B, responses]."""
        return best_of(rewards, self.settings.best_of).reshape(-1, self.responses)

    def _reference_rewards(self, batch: Batch, step: int) -> np.ndarray:
        """Scores each row's `completion` as if the policy had generated it. Rows without one get NaN."""
        scorable = [
            i
            for i, row in enumerate(batch.rows)
            if row.get("completion") is not None
            and can_score(self.rollouts.rewards, row, plain(row["completion"]), batch.where[i])
        ]
        rewards = np.full(len(batch.rows), np.nan)
        if scorable:
            texts = [plain(batch.rows[i]["completion"]) for i in scorable]
            rows, where = [batch.rows[i] for i in scorable], [batch.where[i] for i in scorable]
            rewards[scorable] = self._rewards(self.rollouts.given(rows, where, texts), step).total
        return rewards

    def _rewards(self, completions: Completions, step: int) -> Scores:
        state = self.rollouts.trainer_state(step)
        return score(self.rollouts.rewards, completions, completions.width, state)

    @property
    def _key(self) -> jax.Array:
        return jax.random.fold_in(jax.random.key(self.seed), 0)  # 0 is free: training steps start at 1


def _summarize(rows: Metrics) -> estimates.Estimates:
    metrics = {
        k: estimates.mean(x) for k, x in rows.items() if not k.endswith((_TOKENS, TEXTS, _SHOWN, _LOGGED))
    }
    for name in (name for name in rows if name.endswith(_LOGGED)):
        metrics |= {name.removesuffix(_LOGGED) + k: x for k, x in _logged_means(rows[name][:, 0]).items()}
    for name in (name for name in rows if name.endswith(_TOKENS)):
        prefix = name.removesuffix(_TOKENS)
        metrics = merged(metrics, {f"{prefix}distinct_{n}": distinct(rows[name], n) for n in (1, 2, 3)})
    return metrics


def _logged_means(rows: np.ndarray) -> estimates.Estimates:
    """Averages each logged value. All rows of a batch share one value, so there is no standard error."""
    names = dict.fromkeys(name for row in rows for name in row)
    means = {name: estimates.mean([row.get(name, np.nan) for row in rows]).value for name in names}
    return {name: estimates.Estimate(mean, np.full(len(rows), np.nan)) for name, mean in means.items()}


def _files(rows: Metrics) -> dict[str, list[str]]:
    return {"samples.jsonl": [to_json(sample) + "\n" for sample in rows[_SHOWN][:SHOWN_ROWS, 0]]}


def distinct(tokens: np.ndarray, n: int) -> estimates.Estimate:
    """Returns the fraction of token n-grams that are distinct across responses [N, G, R], padded with -1."""
    grams = [
        [tuple(ids[i : i + n]) for ids in group for i in range(len(ids) - n + 1) if min(ids[i : i + n]) >= 0]
        for group in tokens.tolist()
    ]
    counts = Counter(gram for row in grams for gram in row)
    ratio = estimates.ratio([sum(1 / counts[gram] for gram in row) for row in grams], list(map(len, grams)))
    return ratio._replace(rows=None)
