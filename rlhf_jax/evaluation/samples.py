"""Evaluates a policy by sampling (means, pass@k, win rate, best-of-n), and scores trivial baselines."""

import collections
import dataclasses
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
from jax.typing import ArrayLike

from rlhf_jax.arrays import estimates
from rlhf_jax.arrays.batch import Batch, Metrics, merged
from rlhf_jax.arrays.estimates import Estimates, reportable
from rlhf_jax.core import online
from rlhf_jax.core.algorithm import Evaluator
from rlhf_jax.core.online import Rollout
from rlhf_jax.core.trainer import Trainer
from rlhf_jax.data.datasets import Examples
from rlhf_jax.data.images import with_thumbnails
from rlhf_jax.data.layouts import Row
from rlhf_jax.data.shards import sorted_naturally
from rlhf_jax.evaluation.evaluate import TEXTS, EvaluationSettings, batches
from rlhf_jax.evaluation.pass_at_k import answer_of, pass_and_vote
from rlhf_jax.logprobs import best_of_n_kl
from rlhf_jax.losses import wins
from rlhf_jax.models.architecture import Params
from rlhf_jax.parallel import hosts
from rlhf_jax.rewards.neural import can_score
from rlhf_jax.rewards.scoring import Completions, Reward, best_of
from rlhf_jax.rewards.solved import Solved
from rlhf_jax.rewards.text import plain
from rlhf_jax.sampling.sampler import PolicyWeights, with_tokens
from rlhf_jax.workdir.logs import to_json

# Keys of the arrays that `_measure` returns beside the metrics.
_TOKENS, _SHOWN, _LOGGED = "sampled tokens", "shown samples", "logged values"
SHOWN_ROWS = 8  # how many prompts of a validation set the report shows, each with its first response


@dataclass(frozen=True)
class SampleEvaluator:
    """Samples responses to held-out prompts and scores them.

    A row's random key depends only on the seed and the row's index, so every evaluation uses the same
    randomness, and results change only when the weights do.
    """

    trainer: Trainer  # configured with evaluation's sampling settings and responses per prompt
    batch_size: int
    settings: EvaluationSettings
    solved: Solved | None = None  # set if pass@k is reported

    @classmethod
    def of(cls, trainer: Trainer, settings: EvaluationSettings) -> "SampleEvaluator":
        """Builds the evaluator. It reuses the trainer's compiled functions if the settings are the same."""
        sampler, group = trainer.sampler, settings.group(trainer.group)
        batch_size = max(trainer.sizes.batch * trainer.group // group, 1)
        if (sampling := settings.sampling(sampler.sampling)) != sampler.sampling:
            sampler = dataclasses.replace(sampler, sampling=sampling)
        if sampler is not trainer.sampler or group != trainer.group or not trainer.algorithm.online:
            trainer = dataclasses.replace(
                trainer,
                sampler=sampler,
                group=group,
                sampling=trainer.sampler.sampling,  # log-probs and KL use the training temperature
                whole_groups=trainer.whole_groups and trainer.algorithm.online,
            )
        return cls(trainer, batch_size, settings)

    @property
    def evaluator(self) -> Evaluator:
        return Evaluator(self.batch_size, self._measure, _summarize, _files)

    @property
    def responses(self) -> int:
        return self.trainer.group // self.settings.best_of

    def completions(self, frozen: Params, trained: Params, batch: Batch) -> Completions:
        """Samples responses as the evaluator does, but without best-of-n selection.

        If `trained` is empty, the responses come from the untrained checkpoint.
        """
        roles = self.trainer.roles
        policy = roles.policy(frozen, trained, training=False) if trained else PolicyWeights(frozen["base"])
        rollout = online.generate(self.trainer, policy, batch, self._key, step=0, training=False)
        return online.completions_of(self.trainer, rollout)

    def generations(self, frozen: Params, trained: Params, data: Examples) -> Iterator[list[dict[str, Any]]]:
        """Yields, for each row in order, the responses that the evaluator would score."""
        for batch, real in batches(data, self.batch_size):
            completions = self.completions(frozen, trained, batch)
            samples = [completions.sample(i) for i in range(len(completions.texts))]
            rewards = np.zeros(len(samples))
            if self.settings.best_of > 1:
                with hosts.synchronized_errors():
                    rewards = self.trainer.rewards.totals(completions, step=0)
                samples = [sample | {"reward": x} for sample, x in zip(samples, rewards, strict=True)]
            groups = [[samples[i] for i in chosen] for chosen in self._best(rewards)]
            yield from [group for part in hosts.all_gather(groups) for group in part][:real]

    def _measure(self, frozen: Params, trained: Params, batch: Batch, step: int) -> Metrics:
        metrics = self._sample(frozen, trained, batch, step)
        for beta in self.settings.betas:
            at_beta = self._sample(frozen, trained, batch, step, beta=beta)
            if "reward" in at_beta:
                at_beta["reward_gap"] = metrics["reward"] - at_beta["reward"]
            metrics |= {f"beta={beta:g}/{name}": x for name, x in at_beta.items()}
        return metrics

    def _sample(self, frozen: Params, trained: Params, batch: Batch, step: int, **options: float) -> Metrics:
        rollout = online.collect(self.trainer, frozen, trained, batch, self._key, step, False, **options)
        metrics, samples = self._with_metrics(rollout, step)
        metrics[TEXTS] = np.array([x["completion"] for x in samples], object).reshape(len(batch.rows), -1)
        tokenizer = self.trainer.rewards.tokenizer
        wanted = np.repeat(batch.indices < SHOWN_ROWS, self.trainer.group)
        shown = [
            with_thumbnails(with_tokens(x, tokenizer)) if on else None
            for x, on in zip(samples, wanted, strict=True)
        ]
        metrics[_SHOWN] = np.array(shown).reshape(len(batch.rows), -1)
        if self.solved:
            answers = np.array(list(map(answer_of, samples)), object).reshape(len(batch.rows), -1)
            metrics = merged(metrics, pass_and_vote(self.solved(metrics), answers, self.settings.pass_at))
        if self.settings.distinct:
            mask, tokens = hosts.to_local((rollout.batch.mask, rollout.batch.sequences.response))
            tokens = np.where(mask, tokens, -1)
            # In a multi-turn episode, the first sampled token may come after position 0.
            starts = mask.argmax(-1)[..., None]
            positions = starts + np.arange(self.trainer.sampler.sampling.max_new_tokens)
            metrics[_TOKENS] = np.take_along_axis(tokens, positions, -1)
        if self.settings.best_of > 1:
            # Best-of-n responses do not follow the policy's distribution, so the KL estimates are dropped.
            chosen, dropped = self._best(metrics["reward"]), ("kl", "kl_k3")
            metrics = {k: x.reshape(-1, *x.shape[2:])[chosen] for k, x in metrics.items() if k not in dropped}
            kl_bound = np.full(chosen.shape, best_of_n_kl(self.settings.best_of))
            metrics = merged(metrics, {"kl_bound": kl_bound})
        if self.settings.win_rate:
            with hosts.synchronized_errors():
                reference = self._reference_rewards(batch, step)[:, None]
            unscored = np.isnan(metrics["reward"] + reference)
            win_rate = np.where(unscored, np.nan, wins(metrics["reward"], reference))
            metrics = merged(metrics, {"win_rate": win_rate, "reference_reward": reference})
        return metrics

    def _with_metrics(self, rollout: Rollout, step: int) -> tuple[Metrics, list[dict]]:
        """Returns a rollout's metrics and samples, extended with the results of `evaluation.metrics`.

        The metrics also include the values that reward and metric functions logged.
        """
        assert rollout.completions is not None
        scores = self.trainer.rewards.validation_scores(rollout.completions, step)
        logged = {name: x for name, x in rollout.metrics.items() if name.startswith("logged/")}
        logged |= {f"logged/{name}": x for name, x in scores.metrics.items()}
        # Reward functions may log different names in different batches, so per-name arrays would not line up.
        # Instead, the dict of all values logged for this batch is repeated once per response.
        columns = scores.parts | {_LOGGED: np.array([logged] * len(rollout.samples))}
        samples = [
            {name: values[i] for name, values in scores.extras.items()} | sample
            for i, sample in enumerate(rollout.samples)
        ]
        columns = {name: x.reshape(-1, self.trainer.group) for name, x in columns.items()}
        return merged(rollout.statistics, columns), samples

    def _best(self, rewards: np.ndarray) -> np.ndarray:
        """Returns the flat index in `rewards` of the best sample in each group of n. [B, responses]."""
        return best_of(rewards, self.settings.best_of).reshape(-1, self.responses)

    def _reference_rewards(self, batch: Batch, step: int) -> np.ndarray:
        """Scores each row's `completion` as if the policy had generated it. Rows without one get NaN."""
        texts = [None if row.get("completion") is None else plain(row["completion"]) for row in batch.rows]
        scores, rewards = np.full(len(texts), np.nan), self.trainer.rewards
        chunks = _scorable(self.trainer, rewards.functions, batch.rows, batch.where, texts, len(texts))
        for indices, completions in chunks:
            scores[indices] = rewards.totals(completions, step)
        return scores

    @property
    def _key(self) -> jax.Array:
        """The random key that all evaluations share. No training step uses this key."""
        return jax.random.fold_in(jax.random.key(self.trainer.seed), 0)


def _scorable(
    trainer: Trainer,
    rewards: Sequence[Reward],
    rows: Sequence[Row],
    where: Sequence[str],
    texts: Sequence[str | None],
    size: int,
) -> Iterator[tuple[list[int], Completions]]:
    """Yields the texts that `rewards` can score, `size` at a time, with their indices.

    Each text becomes a completion, as if the policy had generated it followed by a stop token.
    """
    encode, stop = trainer.data.encoder.model.encode_continuation, trainer.sampler.sampling.stop_tokens[:1]
    kept = {i: x for i, x in enumerate(texts) if x is not None and can_score(rewards, rows[i], x, where[i])}
    for start in range(0, len(kept), size):
        indices = list(kept)[start : start + size]
        chunk = [kept[i] for i in indices]
        ids = [[*encode(text), *stop] for text in chunk]
        yield indices, Completions([rows[i] for i in indices], [where[i] for i in indices], chunk, ids)


def _summarize(rows: Metrics) -> estimates.Estimates:
    not_metrics = _TOKENS, TEXTS, _SHOWN, _LOGGED
    names = sorted_naturally(name for name in rows if not name.endswith(not_metrics))  # pass@4, then pass@16
    metrics = {name: estimates.mean(rows[name]) for name in names}
    for name in (name for name in rows if name.endswith(_LOGGED)):
        prefix = name.removesuffix(_LOGGED)
        metrics |= {prefix + key: x for key, x in _logged_means(rows[name][:, 0]).items()}
    for name in (name for name in rows if name.endswith(_TOKENS)):
        prefix = name.removesuffix(_TOKENS)
        metrics = merged(metrics, {f"{prefix}distinct_{n}": distinct(rows[name], n) for n in (1, 2, 3)})
    return metrics


def _logged_means(rows: np.ndarray) -> estimates.Estimates:
    """Averages the values that reward functions logged once per batch. No standard error is computed."""
    names = dict.fromkeys(name for row in rows for name in row)
    means = {name: estimates.mean([row.get(name, np.nan) for row in rows]).value for name in names}
    return {name: estimates.Estimate(mean, np.full(len(rows), np.nan)) for name, mean in means.items()}


def _files(rows: Metrics) -> dict[str, list[str]]:
    return {"samples.jsonl": [to_json(sample) + "\n" for sample in rows[_SHOWN][:, 0] if sample]}


def distinct(tokens: np.ndarray, n: int) -> estimates.Estimate:
    """Returns distinct-n: unique n-grams divided by all n-grams in `tokens` [N, G, R]. -1 is padding."""
    grams = [
        [tuple(ids[i : i + n]) for ids in group for i in range(len(ids) - n + 1) if min(ids[i : i + n]) >= 0]
        for group in tokens.tolist()
    ]
    counts = Counter(gram for row in grams for gram in row)
    ratio = estimates.ratio([sum(1 / counts[gram] for gram in row) for row in grams], list(map(len, grams)))
    return ratio._replace(rows=None)


# A baseline that maps data rows to one completion each, or to None where it has no answer.
Answers = Callable[[Sequence[Row]], Sequence[str | None]]
SIMILAR = 0.1  # two responses have similar lengths if they differ by at most this fraction of the longer
ROWS_PER_CALL = 64


def accuracies(scores: np.ndarray, lengths: np.ndarray, scale: ArrayLike = 0.0) -> Estimates:
    """Returns how often the chosen response scores higher, over all pairs and over pairs of similar length.

    `scores` and `lengths` are [N, 2]. `scale` widens the tolerance for ties; see `losses.wins`.
    """
    correct, lengths = np.asarray(wins(*scores.T, scale=scale)), np.asarray(lengths)
    similar = np.ptp(lengths, axis=1) <= SIMILAR * lengths.max(1)
    return {
        "accuracy": estimates.mean(correct),
        "accuracy_similar_length": estimates.ratio(correct * similar, similar),
    }


def longer_side(pairs: Examples) -> dict[str, Estimates]:
    """Returns the accuracy of the baseline that always prefers the longer response."""
    lengths = np.array([list(map(len, pairs[i].responses)) for i in range(len(pairs))])
    return {"longer side": reportable(accuracies(lengths, lengths), pairs.index["topic"])}


def fixed_answers(rules: Mapping[str, Answers], trainer: Trainer, data: Examples) -> dict[str, Estimates]:
    """Scores the answers of each rule-based baseline in `rules` as if the policy had generated them."""
    if not rules:
        return {}
    rows = [dict.fromkeys(data.summary.filled) | data[i].row for i in range(len(data))]
    where = [data[i].where for i in range(len(data))]
    models, by_rule = [*trainer.rewards.functions, *trainer.rewards.metrics], {}
    for name, rule in rules.items():
        columns: dict[str, np.ndarray] = collections.defaultdict(lambda: np.full(len(rows), np.nan))
        for chunk, batch in _scorable(trainer, models, rows, where, rule(rows), ROWS_PER_CALL):
            with hosts.synchronized_errors():
                _, scores = trainer.rewards(batch, batch.width, 0)
            scores |= trainer.rewards.validation_scores(batch, 0).parts
            for metric, values in scores.items():
                columns[metric][chunk] = values
        means = {metric: estimates.mean(x) for metric, x in columns.items()}
        by_rule[name] = reportable(means, data.index["topic"])
    return {name: x for name, x in by_rule.items() if x}
