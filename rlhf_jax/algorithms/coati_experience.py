"""Coati's experience maker and replay buffer, for a training loop of your own."""

import collections
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import numpy as np

from rlhf_jax.advantages import KLPenalty
from rlhf_jax.algorithms import coati
from rlhf_jax.algorithms.coati import CoatiSettings
from rlhf_jax.arrays.batch import Batch, Experience, per_prompt
from rlhf_jax.arrays.chunks import split_groups
from rlhf_jax.core.customize import ExperienceMaker
from rlhf_jax.core.online import collect
from rlhf_jax.core.roles import padded_prompts
from rlhf_jax.core.trainer import Trainer
from rlhf_jax.data.conversations import is_chat
from rlhf_jax.data.tokens import query_ids
from rlhf_jax.errors import UserError
from rlhf_jax.logprobs import k3
from rlhf_jax.models.architecture import Params
from rlhf_jax.networks import CriticSettings, ModelSettings, Networks
from rlhf_jax.rewards.classifier import ClassifierReward
from rlhf_jax.rewards.scoring import Reward, Rewards
from rlhf_jax.sampling.sampler import Sampler
from rlhf_jax.sampling.settings import sampling_for


class DefaultExperienceMaker(ExperienceMaker):
    """Samples and scores responses, and computes Coati's advantages.

    reward = score - kl_coef * the mean KL per token, and advantage = reward - the critic's value of the
    prompt.

    `actor`, `critic` and `initial_model` are hub names or folders. By default, the critic is a new value head
    on the actor, and the initial (reference) model is the actor. `reward_model` is a one-label classifier's
    name, or a TRL-style reward function. `settings` are fields of a config's `generation` section.

    The attribute `frozen` holds the weights that never change, and `trained` the initial trainable weights.
    """

    def __init__(
        self,
        actor: Any,
        reward_model: Any,
        *,
        critic: Any = None,
        initial_model: Any = None,
        kl_coef: float = 0.1,
        trained_blocks: int | None = None,
        lora_rank: int | None = None,
        dtype: Any = "float32",
        seed: int = 0,
        responses_per_prompt: int = 1,
        max_new_tokens: int = 32,
        **settings: Any,
    ) -> None:
        model = ModelSettings(str(actor), dtype=dtype, trained_blocks=trained_blocks, lora_rank=lora_rank)
        networks = Networks.of_policy(model, CriticSettings(name=critic and str(critic), zero_head=True))
        networks = networks.with_frozen("reference", initial_model)
        self._source = source = networks.source
        reward = reward_model if callable(reward_model) else ClassifierReward(str(reward_model))
        sampling = sampling_for(source, max_new_tokens=max_new_tokens, **settings)
        self._trainer = Trainer(
            algorithm=coati.COATI,
            settings=CoatiSettings(),
            roles=networks.roles,
            sampler=Sampler(networks.model, sampling),
            sampling=sampling,
            group=responses_per_prompt,
            rewards=Rewards([Reward("reward_model", reward)], source.tokenizer),
            kl=KLPenalty(estimator=k3),
            recompute_logprobs=True,
        )
        self.frozen, self.trained, _ = networks.load(seed)
        self.kl_coef = kl_coef
        self.forward = self._trainer.forward

    def make_experience(self, trained: Params, prompts: Any, key: jax.Array) -> Experience:
        """Samples and scores responses to `prompts`, which are texts, chats or rows of token ids."""
        trainer, ids = self._trainer, query_ids(self._source, prompts)
        rows = []
        for prompt, prompt_ids in zip(prompts, ids, strict=True):
            is_text = isinstance(prompt, str) or is_chat(prompt)
            rows.append({"prompt": prompt if is_text else self._source.tokenizer.decode(prompt_ids)})
        sequences = padded_prompts(trainer.roles, ids, trainer.sampler.sampling.max_new_tokens)
        batch = Batch(rows, [f"prompts[{i}]" for i in range(len(rows))], np.arange(len(rows)), sequences, {})
        scored = collect(trainer, self.frozen, trained, batch, key, step=0).batch
        return coati.add_advantages(scored, trainer.settings, KLPenalty(max(self.kl_coef, 0), k3))[0]


class ReplayBuffer:
    """Stores responses on the host, one per row. Beyond `limit` rows (0 is no limit), the oldest are dropped.

    Batches are [rows, 1, R]. They are padded to the longest prompt and response in the buffer, so all have
    the same width and reuse compiled code. Prompts are padded on the left, and response arrays on the right.
    """

    def __init__(self, limit: int = 0, seed: int = 0) -> None:
        if limit < 0:
            raise UserError(f"limit is {limit}, but must be at least 0.")
        self._rows: collections.deque[Experience] = collections.deque(maxlen=limit or None)
        self._random = np.random.RandomState(seed)

    def __len__(self) -> int:
        return len(self._rows)

    def append(self, experience: Experience) -> None:
        # Drop the cached activations of frozen layers: they are large, and can be recomputed.
        experience = experience.replace(frozen_activations={})
        rows = jax.device_get(split_groups(experience, pieces=experience.mask.shape[1]))
        if self._rows and len({jax.tree.structure(x) for x in (rows, self._rows[0])}) > 1:
            raise UserError("This experience has other fields than those in the buffer. Clear it first.")
        self._rows.extend(jax.tree.map(lambda x, i=i: x[i : i + 1], rows) for i in range(len(rows.mask)))

    def clear(self) -> None:
        self._rows.clear()

    def sample(self, size: int) -> Experience:
        """Draws `size` rows uniformly, without replacement."""
        return next(self.batches(size))

    def batches(self, size: int) -> Iterator[Experience]:
        """Yields every row once, in random order. The last batch may have fewer than `size` rows."""
        if not 0 < size <= len(self):
            raise UserError(f"A batch of {size} rows cannot be drawn from the {len(self)} in the buffer.")
        rows = [self._rows[i] for i in self._random.permutation(len(self))]
        prompt = max(row.sequences.prompt.shape[1] for row in rows)
        response = max(row.mask.shape[2] for row in rows)

        def join(path: Sequence[Any], *parts: np.ndarray) -> np.ndarray:
            def widened(x: np.ndarray) -> np.ndarray:
                padding = [(0, 0)] * x.ndim
                if per_prompt(path):
                    padding[1] = (prompt - x.shape[1], 0)
                elif x.ndim > 2:
                    padding[2] = (0, response - x.shape[2])
                return np.pad(x, padding)

            return np.concatenate([widened(x) for x in parts])

        parts = (rows[start : start + size] for start in range(0, len(rows), size))
        return (jax.tree.map_with_path(join, *part).to_device() for part in parts)
