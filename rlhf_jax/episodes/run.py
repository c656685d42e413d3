"""Runs a batch of episodes: resets the environments, and answers the sampler's turns on other threads."""

import copy
import functools
import logging
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from rlhf_jax.arrays.sequences import Sequences, pad
from rlhf_jax.credentials import redact
from rlhf_jax.data import templates
from rlhf_jax.data.conversations import shared
from rlhf_jax.episodes.chat import Chat
from rlhf_jax.episodes.encoder import options_of, prompt_of
from rlhf_jax.episodes.environments import Environments, name_in, reset
from rlhf_jax.episodes.episode import Episode
from rlhf_jax.episodes.settings import EnvironmentSettings
from rlhf_jax.errors import UserError
from rlhf_jax.hf.pretrained import Pretrained
from rlhf_jax.parallel import hosts
from rlhf_jax.rewards.scoring import Completions, Reward, Transcript
from rlhf_jax.sampling.decode import Sampled
from rlhf_jax.sampling.rules import Sampling
from rlhf_jax.sampling.turns import Sampler

BUCKET = 64  # widths that depend on `reset` are rounded up to a multiple of this, to limit recompilation

log = logging.getLogger("rlhf_jax")


@dataclass(frozen=True)
class Episodes:
    source: Pretrained
    settings: EnvironmentSettings
    environments: Environments
    chat: Chat
    max_prompt_length: int | None

    @classmethod
    def of(
        cls,
        source: Pretrained,
        settings: EnvironmentSettings,
        sampling: Sampling,
        max_prompt_length: int | None = None,
    ) -> "Episodes":
        if source.arch.encoder or source.arch.type_markers:
            raise UserError(f"Episodes need a decoder-only model without token types, unlike {source.name}.")
        if sampling.beams > 1 or sampling.min_new_tokens:
            raise UserError(
                "generation.beams and min_new_tokens are for single turns. Unset them in episodes."
            )
        environments = Environments(settings)
        chat = Chat(source, sampling.stop_tokens, with_tools=any(environments.schemas.values()))
        return cls(source, settings, environments, chat, max_prompt_length)

    def with_own(self, rewards: Sequence[Reward]) -> list[Reward]:
        """Returns `rewards`, followed by the environments' rewards and the per-turn `Feedback` reward."""
        combined = [*rewards, *self.environments.rewards]
        combined.append(Reward("turns", functools.partial(_turn_rewards, any(x.weight for x in rewards))))
        if len({x.name for x in combined}) < len(combined):
            raise UserError(f"Two of the rewards {[x.name for x in combined]} have one name. Rename one.")
        return combined

    def run(
        self,
        sampler: Sampler,
        rows: Sequence[Mapping[str, Any]],
        where: Sequence[str],
        numbers: np.ndarray,
        key: jax.Array,
        group: int,
        width: int = 0,
    ) -> tuple[Sampled, Completions]:
        """Runs `group` episodes for each of this host's rows. Prompts are padded to at least `width`."""
        rows, where = [x for x in rows for _ in range(group)], [x for x in where for _ in range(group)]
        with hosts.synchronized_errors():
            episodes, prompts = self._started(rows, where, sampler.sampling.max_new_tokens)
        by_host = hosts.all_gather((prompts, numbers))
        start = _shared([ids for host_prompts, _ in by_host for ids in host_prompts], group, width)
        partner = _Partner(episodes, where, self.settings.concurrency)
        try:
            sampled = sampler.run(start, np.concatenate([x for _, x in by_host]), key, partner)
        finally:
            if partner.threads:
                partner.threads.shutdown(wait=False, cancel_futures=True)
        for episode in episodes:
            if episode.hung:
                self.environments.discard(episode.environment)
        starts = hosts.local_slice(start.response_mask.sum(-1).ravel().tolist())
        transcripts = [x.transcript(at) for x, at in zip(episodes, starts, strict=True)]
        finished = np.concatenate(hosts.all_gather([x.finished for x in episodes])).reshape(-1, group)
        rows = [{**row, "prompt": x.prompt} for row, x in zip(rows, episodes, strict=True)]
        ids = [x.ids for x in episodes]
        completions = Completions(rows, where, list(map(self.chat.text, ids)), ids, transcripts=transcripts)
        return sampled._replace(finished=jnp.asarray(finished)), completions

    def _started(
        self, rows: Sequence[Mapping[str, Any]], where: Sequence[str], max_tokens: int
    ) -> tuple[list[Episode], list]:
        """Resets the environments in order on this thread, and returns the episodes and their prompt ids."""
        episodes, prompts, schemas = [], [], self.environments.schemas
        names = [name_in(row, schemas) for row in rows]
        for row, place, name, instance in zip(
            rows, where, names, self.environments.instances(names), strict=True
        ):
            try:
                messages, options = prompt_of(row, templates.source(self.source)), options_of(row, schemas)
                columns = {k: x for k, x in row.items() if k != "environment" or name is None}
                addition = reset(instance, copy.deepcopy(columns | {"prompt": messages}))
                text, ids = self.chat.prompt(messages, addition, options)
                prompt = [*messages[:-1], messages[-1] | {"content": messages[-1]["content"] + addition}]
                if not any(message["content"] for message in prompt):
                    raise UserError("there is no `prompt`, and no environment's `reset` returned one.")
                if self.max_prompt_length and len(ids) > self.max_prompt_length:
                    raise UserError(
                        f"`reset` makes a prompt of {len(ids)} tokens. Raise data.max_prompt_length."
                    )
            except UserError as error:
                raise UserError(redact(f"{place}: {error}")) from error.__cause__
            tools = self.environments.tools(instance)
            episodes.append(
                Episode(self.chat, self.settings, max_tokens, instance, tools, options, prompt, text)
            )
            prompts.append(ids)
        return episodes, prompts


class _Partner:
    """Answers the turns of this host's episodes, and exchanges the answers with the other hosts."""

    def __init__(self, episodes: list[Episode], where: Sequence[str], concurrency: int) -> None:
        first = len(episodes) * jax.process_index()
        self._own = dict(enumerate(zip(episodes, where, strict=True), first))
        self._pending: dict[int, Callable[[], list[int] | None]] = {}
        self.threads = ThreadPoolExecutor(concurrency, "episode") if concurrency else None

    def submit(self, number: int, ids: list[int], stopped: bool) -> None:
        if number in self._own:
            answer = functools.partial(self._own[number][0].answer, ids, stopped)
            self._pending[number] = self.threads.submit(answer).result if self.threads else answer

    def answers(self) -> dict[int, list[int] | None]:
        local_answers = {}
        with hosts.synchronized_errors():
            for number in sorted(self._pending):
                try:
                    local_answers[number] = self._pending.pop(number)()
                except UserError as error:
                    raise UserError(f"{self._own[number][1]}: {error}") from error.__cause__
        return {number: ids for part in hosts.all_gather(local_answers) for number, ids in part.items()}


def _shared(prompts: list[list[int]], group: int, width: int) -> Sequences:
    """Splits a group's prompts into a common prefix, computed once, and suffixes that open the responses."""
    groups = [prompts[i : i + group] for i in range(0, len(prompts), group)]
    common = [x[0][: min(shared(x[0], other) for other in x)] for x in groups]
    suffixes = [ids[len(start) :] for members, start in zip(groups, common, strict=True) for ids in members]
    if not all(common):
        raise UserError("The prompts of a group must start with the same token. Use another chat template.")

    def rounded(rows: list[list[int]], least: int) -> int:
        return least if (longest := max(map(len, rows))) <= least else longest + -longest % BUCKET

    tokens, mask = (x.reshape(len(groups), group, x.shape[1]) for x in pad(suffixes, rounded(suffixes, 0)))
    return Sequences(*pad(common, rounded(common, width), left=True), tokens, mask, mask)  # type: ignore[arg-type]


def _turn_rewards(has_functions: bool, completions: list, _transcripts: Sequence[Transcript] = ()) -> list:
    """Returns each episode's per-token `Feedback` rewards.

    An episode without `Feedback` gets zeros if nothing else could score it, and otherwise None.
    """
    no_other_reward = [not (has_functions or hasattr(x.environment, "get_reward")) for x in _transcripts]
    if no_other_reward and all(no_other_reward) and not any(x.got_feedback for x in _transcripts):
        log.warning(
            "No episode of this batch got a reward: there is no reward function, the environment has no "
            "`get_reward`, and it returned no `Feedback`."
        )
    rewards = [
        x.rewards if x.got_feedback or is_only_reward else None
        for x, is_only_reward in zip(_transcripts, no_other_reward, strict=True)
    ]
    return rewards or [None] * len(completions)


def counts(transcripts: Sequence[Transcript], shape: tuple[int, ...]) -> dict[str, np.ndarray]:
    """Returns per-episode metrics. `length` counts only the model's tokens."""
    metrics = {
        name: [getattr(x, name) for x in transcripts] for name in ("turns", "tool_calls", "tool_failures")
    }
    metrics["length"] = [sum(x.trained) for x in transcripts]
    return {name: np.reshape(x, shape).astype(np.int32) for name, x in metrics.items()}
