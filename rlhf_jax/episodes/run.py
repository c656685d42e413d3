"""Runs a batch of multi-turn episodes: resets the environments, and replies to the model from threads."""

import copy
import functools
import inspect
import itertools
import json
import logging
import sys
import threading
from collections.abc import Callable, Mapping, Sequence
from concurrent import futures
from dataclasses import dataclass, fields, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from rlhf_jax.arrays.batch import Sequences, pad
from rlhf_jax.arrays.buckets import power_of_two
from rlhf_jax.credentials import redact
from rlhf_jax.data import templates
from rlhf_jax.data.conversations import Message, shared
from rlhf_jax.episodes.chat import Chat, options_of, prompt_of
from rlhf_jax.episodes.environments import (
    ContractError,
    Environments,
    EnvironmentSettings,
    Feedback,
    as_text,
    environment_name,
    reset,
)
from rlhf_jax.errors import UserError
from rlhf_jax.hf.pretrained import Pretrained
from rlhf_jax.hooks import describe
from rlhf_jax.parallel import hosts
from rlhf_jax.rewards.scoring import Completions, Reward, Transcript, await_result
from rlhf_jax.sampling.decode import Sampled
from rlhf_jax.sampling.rules import Sampling
from rlhf_jax.sampling.sampler import PolicyWeights, Sampler
from rlhf_jax.sampling.turns import sample_episodes

# The least room, in tokens, for the text that an environment's `reset` adds to a prompt.
RESET_ROOM = 512

log = logging.getLogger("rlhf_jax")


@dataclass
class Episode(Transcript):
    """One running episode. It parses each turn of the model, runs its tool calls, and replies."""

    chat: Chat
    settings: EnvironmentSettings
    max_tokens: int
    tools: Mapping[str, Callable]
    options: Mapping[str, Any]  # the chat template's arguments
    context: str  # the text that was added just before the model's next turn
    hung: bool = False  # true once a call has timed out; that call may still be changing the environment

    def answer(self, ids: list[int], stopped: bool) -> list[int] | None:
        """Handles one model turn. Returns the ids to feed the model next, or None if the episode ends."""
        if not ids:  # the last tool result or user message left no token budget for the model's turn
            return None
        message, malformed = self.chat.message(ids, self.context, self.options.get("tools", []))
        self._add([message], ids, trained=True)
        self.turns += 1
        self.tool_calls += malformed
        self.tool_failures += malformed
        calls, is_last = message.get("tool_calls"), self.turns == self.settings.max_turns
        if not stopped or (calls and is_last):
            return None
        replies = self._results(calls) if calls else self._reply(message)
        self.finished |= is_last
        if self.finished:
            self.messages += replies  # the episode is over, so only reward functions see these replies
            return None
        following = self.chat.after_turn(replies, self.options, ids[-1])
        if len(self.ids) + len(following) > self.max_tokens:
            return None
        self._add(replies, following, trained=False)
        self.context = self.chat.decode(following)
        return following

    def transcript(self, start: int) -> Transcript:
        logged = {x.name: getattr(self, x.name) for x in fields(Transcript)}
        return replace(Transcript(**logged), start=start)

    def _add(self, messages: list[Message], ids: list[int], *, trained: bool) -> None:
        self.messages += messages
        self.ids += ids
        self.trained += [trained] * len(ids)
        self.rewards += [0.0] * len(ids)

    def _results(self, calls: list[dict[str, Any]]) -> list[Message]:
        """Runs a turn's tool calls in order, and returns their results as tool messages."""
        results = []
        for call in calls:
            self.tool_calls += 1
            name, arguments = call["function"]["name"], call["function"]["arguments"]
            results.append({"role": "tool", "name": name, "content": self._call(name, arguments)})
            if self.finished:
                break
        return results

    def _call(self, name: str, arguments: object) -> str | list:
        """Returns the tool's result or, if the call fails, an error message for the model."""
        try:
            if name not in self.tools:
                raise ValueError(f"Tool {name} not found.")
            if not isinstance(arguments, dict):
                raise TypeError("The arguments must be an object.")
            # The tool gets a copy of the arguments, so that it cannot modify the transcript.
            result = self._run(functools.partial(self.tools[name], **copy.deepcopy(arguments)))
            content = self._content(result)
            if (size := len(str(content))) > (limit := self.settings.max_result_length):
                raise ValueError(f"The result has {size:,} characters, but the limit is {limit:,}.")
        except ContractError as error:
            raise UserError(redact(f"The tool `{name}` broke its contract. {error}")) from error
        except (Exception, SystemExit) as error:
            self.tool_failures += 1
            known = name if name in self.tools else "an unknown tool"
            log.warning(
                f"A call of {known} failed ({describe(error):.300}). The model gets the error, and "
                "`tool_failures` counts such calls.",
                extra={"kind": f"tool {known} {type(error).__name__}"},
            )
            return str({"error": redact(str(error))[: self.settings.max_result_length]})
        return content

    def _content(self, result: object) -> str | list:
        """Converts a tool's result to a string. As in TRL, a list is kept if the template can render it."""
        if inspect.isgenerator(result) or inspect.isasyncgen(result) or inspect.isawaitable(result):
            raise ContractError(f"It returned a {type(result).__name__}. Return the finished result.")
        if isinstance(result, list | tuple) and any(isinstance(item, Feedback) for item in result):
            raise ContractError("It returned a Feedback among other values. Return one Feedback alone.")
        is_list = isinstance(result, list) and self.chat.writes_lists
        try:
            return json.loads(json.dumps(result, default=str)) if is_list else str(result)
        except Exception as error:
            raise ContractError(f"Its result cannot be written as text: {describe(error)}") from error

    def _reply(self, message: Message) -> list[Message]:
        """Asks the environment for the next user message. An exception in the environment stops the run."""
        reply = None
        try:
            if callable(self.environment) and not self.hung:
                reply = self._run(functools.partial(self.environment, copy.deepcopy(message)))
        except (Exception, SystemExit) as error:
            raise UserError(f"environment.factory: answering as the user raised {describe(error)}") from error
        text = as_text(reply, "__call__")
        self.finished |= text is None
        return [] if text is None else [{"role": "user", "content": text}]

    def _run(self, fn: Callable[[], object]) -> object:
        """Calls a tool or the environment. If the result is a `Feedback`, applies its `reward` and `done`."""
        if self.hung and self.environment is not None:
            raise TimeoutError("An earlier call has not returned.")
        result = self._in_time(fn) if self.settings.concurrency else await_result(fn())
        if not isinstance(result, Feedback):
            return result
        self.got_feedback = True
        self.rewards[-1] += float(result.reward)
        self.finished |= bool(result.done)
        return result.content

    def _in_time(self, fn: Callable[[], object]) -> object:
        """Calls `fn` on a new thread, with a timeout. A thread that hangs is abandoned."""
        future: futures.Future = futures.Future()
        timeout = self.settings.timeout

        def work() -> None:
            try:
                future.set_result(await_result(fn(), timeout + 1))
            except BaseException as error:
                future.set_exception(error)

        threading.Thread(target=work, name="tool", daemon=True).start()
        if not futures.wait([future], timeout).done:
            self.hung = True
            raise TimeoutError(f"There was no result after {timeout:g} seconds.")
        return future.result()


@dataclass(frozen=True)
class Episodes:
    """Runs episodes of one model with one set of tools and environments."""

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
        policy: PolicyWeights,
        rows: Sequence[Mapping[str, Any]],
        where: Sequence[str],
        numbers: np.ndarray,
        key: jax.Array,
        group: int,
        width: int = 0,
    ) -> tuple[Sampled, Completions]:
        """Runs the episodes of this host's rows, `group` per row, on prompts padded to `width` or more."""
        rows = [row for row in rows for _ in range(group)]
        where = [place for place in where for _ in range(group)]
        with hosts.synchronized_errors():
            episodes, prompts, extended = self._start(rows, where, sampler.sampling.max_new_tokens)
        all_prompts, all_numbers, any_extended = zip(
            *hosts.all_gather((prompts, numbers, extended)), strict=True
        )
        prompts, length = list(itertools.chain(*all_prompts)), sampler.sampling.max_new_tokens
        sampler.model.check_length(max(map(len, prompts)), length)
        start = self._padded(prompts, group, width, any(any_extended))
        start = start.replace(rows_fit=True, max_new_tokens=length)
        if any(any_extended) or sampler.usual_width:
            sampler = replace(sampler, model=sampler.model.for_padded_prompts())
        responder = _Responder(episodes, where, self.settings.concurrency)
        try:
            sampled = sample_episodes(sampler, policy, start, np.concatenate(all_numbers), key, responder)
        finally:
            if responder.threads:
                responder.threads.shutdown(wait=False, cancel_futures=True)
        for episode in episodes:
            if episode.hung:
                self.environments.discard(episode.environment)
        starts = hosts.local_slice(start.response_mask.sum(-1).ravel().tolist())
        transcripts = [x.transcript(at) for x, at in zip(episodes, starts, strict=True)]
        finished = np.concatenate(hosts.all_gather([x.finished for x in episodes])).reshape(-1, group)
        rows = [{**row, "prompt": x.prompt} for row, x in zip(rows, episodes, strict=True)]
        ids = [x.ids for x in episodes]
        texts = [self.chat.decode(x.ids, skip_special=True) for x in episodes]
        completions = Completions(rows, where, texts, ids, transcripts=transcripts)
        return sampled._replace(finished=jnp.asarray(finished)), completions

    def _start(
        self, rows: Sequence[Mapping[str, Any]], where: Sequence[str], max_tokens: int
    ) -> tuple[list[Episode], list[list[int]], bool]:
        """Resets the environments in order on this thread.

        Returns the episodes, their prompts' ids, and whether any `reset` returned text for its prompt.
        """
        episodes, prompts, extended, schemas = [], [], False, self.environments.schemas
        names = [environment_name(row, schemas) for row in rows]
        instances = self.environments.instances(names)
        new_episode = functools.partial(Episode, self.chat, self.settings, max_tokens)
        for row, place, name, instance in zip(rows, where, names, instances, strict=True):
            try:
                messages, options = prompt_of(row, templates.source(self.source)), options_of(row, schemas)
                columns = {k: x for k, x in row.items() if k != "environment" or name is None}
                addition = reset(instance, copy.deepcopy(columns | {"prompt": messages}))
                extended, addition = extended or addition is not None, addition or ""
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
            episodes.append(new_episode(tools, options, text, prompt=prompt, environment=instance))
            prompts.append(ids)
        return episodes, prompts, extended

    def _padded(self, prompts: list[list[int]], group: int, width: int, extended: bool) -> Sequences:
        """Splits the prompts of each group of episodes into their common prefix and their own suffixes.

        The prefix is stored as the group's prompt, so the model processes it only once. Each suffix is stored
        as the first tokens of its episode's response. If `reset` has `extended` the prompts, both are padded
        generously, because a later batch that needed more room would recompile every program.
        """
        groups = [prompts[i : i + group] for i in range(0, len(prompts), group)]
        common = [members[0][: shared(min(members), max(members))] for members in groups]
        suffixes = [ids[len(common[i // group]) :] for i, ids in enumerate(prompts)]
        if not all(common):
            raise UserError(
                "The prompts of a group must start with the same token. Use another chat template."
            )

        def room_for(length: int) -> int:
            return max(RESET_ROOM, power_of_two(length))

        limit = self.max_prompt_length or self.source.arch.max_positions or sys.maxsize
        if (longest := max(map(len, common))) > width or extended:
            width = self.max_prompt_length or min(width + room_for(longest - width), limit)
        padded = pad(suffixes, min(room_for(max(map(len, suffixes))), limit) if any(suffixes) else 0)
        tokens, mask = (x.reshape(len(groups), group, x.shape[1]) for x in padded)
        return Sequences(*pad(common, width, left=True), tokens, mask, mask)  # type: ignore[arg-type]


class _Responder:
    """Computes the replies to the model's turns in this host's episodes, and shares them with all hosts."""

    def __init__(self, episodes: list[Episode], where: Sequence[str], concurrency: int) -> None:
        first = len(episodes) * jax.process_index()
        self._episodes = dict(enumerate(episodes, first))  # keyed by global episode index, across all hosts
        self._where = dict(enumerate(where, first))
        self._pending: dict[int, Callable[[], list[int] | None]] = {}
        self.threads = futures.ThreadPoolExecutor(concurrency, "episode") if concurrency else None

    def submit(self, number: int, ids: list[int], stopped: bool) -> None:
        if number in self._episodes:
            answer = functools.partial(self._episodes[number].answer, ids, stopped)
            self._pending[number] = self.threads.submit(answer).result if self.threads else answer

    def answers(self) -> dict[int, list[int] | None]:
        local_answers = {}
        with hosts.synchronized_errors():
            for number in sorted(self._pending):
                try:
                    local_answers[number] = self._pending.pop(number)()
                except UserError as error:
                    raise UserError(f"{self._where[number]}: {error}") from error.__cause__
        return {number: ids for part in hosts.all_gather(local_answers) for number, ids in part.items()}


def _turn_rewards(has_functions: bool, completions: list, _transcripts: Sequence[Transcript] = ()) -> list:
    """Returns each episode's per-token rewards from the `Feedback` objects that it received.

    An episode without `Feedback` gets None if another reward function scores it, and otherwise zeros.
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
