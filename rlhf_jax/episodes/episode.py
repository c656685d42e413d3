"""The host side of one episode: parses each model turn, runs its tool calls, and builds the reply."""

import concurrent.futures
import copy
import functools
import inspect
import json
import logging
import threading
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from rlhf_jax.credentials import redact
from rlhf_jax.data.conversations import Message
from rlhf_jax.episodes.chat import Chat
from rlhf_jax.episodes.environments import as_text
from rlhf_jax.episodes.feedback import ContractError, Feedback
from rlhf_jax.episodes.settings import EnvironmentSettings
from rlhf_jax.errors import UserError
from rlhf_jax.hooks import describe
from rlhf_jax.rewards.calls import resolved
from rlhf_jax.rewards.scoring import Transcript

log = logging.getLogger("rlhf_jax")


@dataclass
class Episode:
    chat: Chat
    settings: EnvironmentSettings
    max_tokens: int
    environment: Any
    tools: Mapping[str, Callable]
    options: Mapping[str, Any]  # for the chat template
    prompt: list[Message]
    context: str  # the text before the model's next turn

    messages: list[Message] = field(default_factory=list)
    ids: list[int] = field(default_factory=list)
    trained: list[bool] = field(default_factory=list)
    rewards: list[float] = field(default_factory=list)
    finished: bool = False
    turns: int = 0
    tool_calls: int = 0
    tool_failures: int = 0
    got_feedback: bool = False
    hung: bool = False  # a call that timed out may still be changing the environment

    def answer(self, ids: list[int], stopped: bool) -> list[int] | None:
        """Processes a turn of the model, and returns the ids that follow it, or None if the episode ends."""
        if not ids:  # the previous answer used up the token budget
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
            self.messages += replies  # only the rewards see these, as the model has no further turn
            return None
        following = self.chat.after_turn(replies, self.options, ids[-1])
        if len(self.ids) + len(following) > self.max_tokens:
            return None
        self._add(replies, following, trained=False)
        self.context = self.chat.decoded(following)
        return following

    def transcript(self, start: int) -> Transcript:
        return Transcript(**{name: getattr(self, name) for name in Transcript._fields[:-1]}, start=start)

    def _add(self, messages: list[Message], ids: list[int], *, trained: bool) -> None:
        self.messages += messages
        self.ids += ids
        self.trained += [trained] * len(ids)
        self.rewards += [0.0] * len(ids)

    def _results(self, calls: list[dict[str, Any]]) -> list[Message]:
        """Runs a turn's tool calls in order, and returns their results as tool messages."""
        results = []
        for name, arguments in ((x["function"]["name"], x["function"]["arguments"]) for x in calls):
            self.tool_calls += 1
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
            # A copy, so that a tool which changes its arguments does not change the transcript.
            content = self._content(
                self._run(functools.partial(self.tools[name], **copy.deepcopy(arguments)))
            )
            if (size := len(str(content))) > (limit := self.settings.max_result_length):
                raise ValueError(f"The result has {size:,} characters, but the limit is {limit:,}.")
        except ContractError as error:
            raise UserError(redact(f"The tool `{name}` broke its contract. {error}")) from error
        except (Exception, SystemExit) as error:
            self.tool_failures += 1
            known = name if name in self.tools else "an unknown tool"
            log.warning(
                f"A call of {known} failed ({redact(describe(error)):.300}). The model gets the error, and "
                "`tool_failures` counts such calls.",
                extra={"kind": f"tool {known} {type(error).__name__}"},
            )
            return str({"error": redact(str(error))[: self.settings.max_result_length]})
        return content

    def _content(self, result: object) -> str | list:
        """Converts a result to text. As in TRL, a list stays a list, unless the template would drop it."""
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
        """Returns a callable environment's user message. Unlike a tool error, an error here ends the run."""
        can_reply = callable(self.environment) and not self.hung
        try:
            reply = (
                self._run(functools.partial(self.environment, copy.deepcopy(message))) if can_reply else None
            )
        except (Exception, SystemExit) as error:
            problem = f"environment.factory: answering as the user raised {describe(error)}"
            raise UserError(redact(problem)) from error
        text = as_text(reply, "__call__")
        self.finished |= text is None
        return [] if text is None else [{"role": "user", "content": text}]

    def _run(self, fn: Callable[[], Any]) -> Any:
        """Calls `fn`, and applies any `Feedback`."""
        if self.hung and self.environment is not None:
            raise TimeoutError("An earlier call has not returned.")
        result = self._in_time(fn) if self.settings.concurrency else resolved(fn())
        if not isinstance(result, Feedback):
            return result
        self.got_feedback = True
        self.rewards[-1] += float(result.reward)
        self.finished |= bool(result.done)
        return result.content

    def _in_time(self, fn: Callable[[], Any]) -> Any:
        """Calls `fn` on a new thread, with a timeout. A thread that hangs is abandoned."""
        future: concurrent.futures.Future = concurrent.futures.Future()
        timeout = self.settings.timeout

        def work() -> None:
            try:
                future.set_result(resolved(fn(), timeout + 1))
            except BaseException as error:
                future.set_exception(error)

        threading.Thread(target=work, name="tool", daemon=True).start()
        if not concurrent.futures.wait([future], timeout).done:
            self.hung = True
            raise TimeoutError(f"There was no result after {timeout:g} seconds.")
        return future.result()
