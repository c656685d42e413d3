"""Calls reward functions as TRL does, checks what they return, and sums them."""

import asyncio
import contextlib
import functools
import inspect
import logging
import math
import threading
import time
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from rlhf_jax.arrays.batch import Batch, merged
from rlhf_jax.credentials import redact
from rlhf_jax.data.conversations import Message
from rlhf_jax.data.images import opened_images
from rlhf_jax.errors import UserError
from rlhf_jax.hooks import describe
from rlhf_jax.parallel import hosts
from rlhf_jax.sampling.rules import Sampling
from rlhf_jax.sampling.sampler import continuations, text_of

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

MAIN_KEYWORDS = ("prompts", "completions", "completion_ids")
RESERVED = (*MAIN_KEYWORDS, "trainer_state", "log_extra", "log_metric", "continuations")
# The fields of a logged sample, which `log_extra` may not overwrite.
SAMPLE_FIELDS = (
    *("step", "prompt", "completion", "completion_ids", "reward"),
    *("tokens", "token_kl", "token_advantage", "thumbnails"),
)
# A reward function receives these arguments only if it names them, never through `**kwargs`.
NOT_IN_TRL = ("continuations", "_transcripts")
SLOW = 30.0  # a reward function that runs longer than this many seconds may trigger a warning

_longest_call: dict[str, float] = {}  # each reward's longest call so far, in seconds
log = logging.getLogger("rlhf_jax")


class RewardUnavailable(UserError):
    """A reward failed for a reason that lies in no row, so it is not rerun row by row."""


class TrainerState(NamedTuple):
    global_step: int = 0  # steps finished so far
    max_steps: int = 0
    epoch: float = 0.0  # passes over the training data so far
    num_train_epochs: int = 0  # the total number of epochs in the run, rounded up


@dataclass(kw_only=True)
class Transcript:
    """The log of a multi-turn episode. `ids`, `trained` and `rewards` have one entry per token."""

    prompt: list[Message]  # includes any text from the environment's `reset`
    messages: list[Message] = field(default_factory=list)  # the messages after the prompt
    ids: list[int] = field(default_factory=list)
    trained: list[bool] = field(default_factory=list)  # true where the model wrote the token
    rewards: list[float] = field(default_factory=list)  # a turn's reward is stored at the turn's last token
    finished: bool = False  # false if a token or turn limit ended the episode
    turns: int = 0
    tool_calls: int = 0
    tool_failures: int = 0
    environment: Any
    got_feedback: bool = False  # whether the environment gave a reward, even of 0, for any turn
    # The offset of `ids` in the batch's response array. It is nonzero if a group's episodes have different
    # prompts, because the prompt tokens that they do not share are stored in the response array.
    start: int = 0


@dataclass(frozen=True)
class Completions:
    """N completions and their data rows. Completions of the same prompt are adjacent."""

    rows: Sequence[Mapping[str, Any]]
    where: Sequence[str]  # each row's location in the data, for error messages
    texts: Sequence[str]
    ids: Sequence[list[int]]  # each completion's token ids, including its stop token
    # Each completion's text with its leading space, which some tokenizers drop when decoding.
    continuations: Sequence[str] | None = None
    transcripts: Sequence[Transcript] | None = None  # set only for multi-turn episodes

    def keywords(self, part: slice = slice(None)) -> dict[str, list]:
        """Returns the arguments of a reward function, each a list with one entry per completion."""
        rows = self.rows[part]
        columns = {name: [row[name] for row in rows] for name in rows[0]}
        prompts = columns.pop("prompt")
        if "images" in columns:
            columns |= opened_images(columns)
        completions = [
            text if isinstance(prompt, str) else [{"role": "assistant", "content": text}]
            for prompt, text in zip(prompts, self.texts[part], strict=True)
        ]
        columns["prompts"], columns["completions"] = prompts, completions
        columns["completion_ids"] = [list(ids) for ids in self.ids[part]]
        columns["continuations"] = list((self.continuations or self.texts)[part])
        if transcripts := self.transcripts and self.transcripts[part]:
            columns["completions"] = [list(x.messages) for x in transcripts]
            columns["_transcripts"] = list(transcripts)
            if transcripts[0].environment is not None:
                columns["environments"] = [x.environment for x in transcripts]
        return columns

    @property
    def width(self) -> int:
        """The response length R that is needed to hold the longest completion."""
        if self.transcripts:
            return max(x.start + len(x.ids) for x in self.transcripts)
        return max(map(len, self.ids))

    def sample(self, i: int) -> dict[str, Any]:
        """Returns completion `i` as the record that the logs and `generations.jsonl` store."""
        record = {
            "prompt": self.rows[i]["prompt"],
            "completion": self.texts[i],
            "completion_ids": self.ids[i],
        }
        if self.transcripts:
            episode = self.transcripts[i]
            record["episode"] = {name: getattr(episode, name) for name in ("messages", "trained", "start")}
        return record

    def episode_counts(self) -> dict[str, np.ndarray]:
        """Returns each episode's counts of turns, tool calls, tool failures and generated tokens."""
        episodes, names = self.transcripts or (), ("turns", "tool_calls", "tool_failures")
        counts = {name: np.array([getattr(x, name) for x in episodes], np.int32) for name in names}
        return counts | {"length": np.array([sum(x.trained) for x in episodes], np.int32)}

    def token_slots(self, i: int) -> np.ndarray:
        """Maps each token of completion `i` to the response position where the token's reward is placed.

        The reward for a token of tool output goes to the last preceding token that the model generated.
        """
        positions = np.arange(len(self.ids[i]))
        if not self.transcripts:
            return positions
        return self.transcripts[i].start + np.maximum.accumulate(positions * self.transcripts[i].trained)


def episode_of(sample: Mapping[str, Any]) -> Mapping[str, Any]:
    """Returns the `episode` entry of a logged sample, or {} if the sample is not a multi-turn episode."""
    episode = sample.get("episode")
    return episode if isinstance(episode, dict) and "trained" in episode else {}


@dataclass
class Scores:
    sequence: np.ndarray  # [N], the weighted sum of the sequence-level rewards
    tokens: np.ndarray  # [N, R], the weighted sum of the per-token rewards
    scored: np.ndarray  # [N], whether any reward function scored each completion
    # Each reward function's [N] scores by name, with NaN where it returned None.
    parts: dict[str, np.ndarray] = field(default_factory=dict)
    metrics: dict[str, float] = field(default_factory=dict)  # the means of the values given to `log_metric`
    # The lists passed to `log_extra`, by name; each has N values.
    extras: dict[str, list] = field(default_factory=dict)

    @property
    def total(self) -> np.ndarray:
        """Each completion's total reward, or NaN if it is unscored."""
        return np.where(self.scored, self.sequence + self.tokens.sum(-1), np.nan)


def best_of(rewards: np.ndarray, n: int) -> np.ndarray:
    """Returns the index of the best in each group of n rewards. NaN (unscored) wins only if all n are NaN."""
    groups = np.nan_to_num(rewards, nan=-np.inf).reshape(-1, n)
    return groups.argmax(-1) + n * np.arange(len(groups))


class Reward(NamedTuple):
    name: str
    fn: Callable[..., Any]
    weight: float = 1.0
    # The user's custom settings. If there are any, `fn` receives them as its `user` argument.
    user: Mapping[str, Any] | None = None
    # True for the functions in `evaluation.metrics`, which run only in validation.
    validation_only: bool = False


@dataclass(frozen=True)
class Rewards:
    """A run's reward functions, and the metrics that are called in the same way but only reported."""

    functions: Sequence[Reward]
    tokenizer: "PreTrainedTokenizerBase"
    metrics: Sequence[Reward] = ()
    # `max_steps` and `steps_per_epoch` are used to fill the `trainer_state` that reward functions receive.
    max_steps: int = 0
    steps_per_epoch: float = math.inf

    def completions(
        self, prompts: Batch, owners: Sequence[int], ids: list[list[int]], sampling: Sampling
    ) -> Completions:
        """Decodes responses to text. `owners[i]` is the index of response i's prompt in `prompts`."""
        texts = [text_of(row, self.tokenizer, sampling) for row in ids]
        rows, where = [prompts.rows[i] for i in owners], [prompts.where[i] for i in owners]
        return Completions(rows, where, texts, ids, continuations(texts, ids, self.tokenizer))

    def __call__(
        self, completions: Completions, width: int, step: int
    ) -> tuple[Scores, dict[str, np.ndarray]]:
        """Scores the completions. Returns the `Scores`, and each reward and metric by name for logging.

        `width` is the padded response length.
        """
        scores = score(self.functions, completions, width, self._state(step))
        every_step = [metric for metric in self.metrics if not metric.validation_only]
        reported = score(every_step, completions, width, self._state(step)).parts
        if not self.functions:
            return scores, reported
        if (unscored := np.flatnonzero(~scores.scored)).size:
            log.warning(
                f"Every reward returned None for {unscored.size} completion(s), which are left out of the "
                f"loss and the mean reward (the first answers {completions.where[unscored[0]]})."
            )
        parts = {f"reward/{name}": x for name, x in scores.parts.items()}
        return scores, merged({"reward": scores.total}, parts, reported)

    def totals(self, completions: Completions, step: int) -> np.ndarray:
        """Returns only each completion's total reward, or NaN if it has none."""
        return score(self.functions, completions, completions.width, self._state(step)).total

    def validation_scores(self, completions: Completions, step: int) -> Scores:
        """Calls the functions in `evaluation.metrics`, which run only during validation."""
        metrics = [metric for metric in self.metrics if metric.validation_only]
        with hosts.synchronized_errors():
            return score(metrics, completions, completions.width, self._state(step))

    def samples(self, completions: Completions, scores: Scores) -> list[dict[str, Any]]:
        """Returns a dict to log for each completion: its prompt, text, reward and `log_extra` values."""
        samples = []
        for i, total in enumerate(scores.total.tolist()):
            extras = {name: values[i] for name, values in scores.extras.items()}
            samples.append(extras | completions.sample(i))
            if self.functions:
                samples[i]["reward"] = total if scores.scored[i] else None
        return samples

    def _state(self, step: int) -> TrainerState:
        epochs = math.ceil(self.max_steps / self.steps_per_epoch)
        return TrainerState(step, self.max_steps, step / self.steps_per_epoch, epochs)


def score(rewards: Sequence[Reward], batch: Completions, width: int, state: TrainerState) -> Scores:
    """Calls each reward function on the completions, and returns the scores and their weighted sums."""
    count, weighted = len(batch.texts), any(reward.weight for reward in rewards)
    scores = Scores(np.zeros(count, np.float32), np.zeros((count, width), np.float32), np.zeros(count, bool))
    logged: dict[str, list[float]] = {}

    def log_extra(name: str, values: Sequence) -> None:
        if name in SAMPLE_FIELDS or (name == "episode" and batch.transcripts):
            raise ValueError(f"log_extra({name!r}) uses a name that is taken")
        if len(values) != count:
            raise ValueError(f"log_extra({name!r}) got {len(values)} values for {count} completions")
        scores.extras[name] = list(values)

    def log_metric(name: str, value: float) -> None:
        logged.setdefault(name, []).append(float(value))

    services: dict[str, object] = {"trainer_state": state, "log_extra": log_extra, "log_metric": log_metric}
    for reward in rewards:
        values = _call(reward, batch, services | ({"user": reward.user} if reward.user else {}))
        part = scores.parts[reward.name] = np.full(count, np.nan, np.float32)
        for i, value in enumerate(values):
            if value is None:
                continue
            value = _checked(value, reward, batch, i)
            part[i] = value.sum()
            # A reward of weight 0 is only logged, so it does not mark a completion as scored, unless all
            # weights are 0.
            scores.scored[i] |= bool(reward.weight) or not weighted
            if value.ndim:
                np.add.at(scores.tokens[i], batch.token_slots(i), reward.weight * value)
            else:
                scores.sequence[i] += reward.weight * value
    scores.metrics = {name: sum(values) / len(values) for name, values in logged.items()}
    return scores


def _call(reward: Reward, batch: Completions, services: dict[str, object]) -> Sequence:
    """Returns the reward's value for each completion, and turns any failure into a UserError."""
    try:
        with _warn_if_slow(reward, batch.where[0]):
            values = _invoke(reward.fn, batch.keywords() | services)
    except RewardUnavailable:
        raise
    except (Exception, SystemExit) as error:
        row = _find_failing_row(reward, batch, services)
        raise UserError(f"Reward `{reward.name}` raised {describe(error)}, {row}.") from error
    # Convert a NumPy, JAX, PyTorch or pandas array to a list.
    if hasattr(values, "tolist"):
        values = values.tolist()
    is_list = isinstance(values, list | tuple)
    if not is_list or len(values) != len(batch.texts):
        returned = f"{len(values)} values" if is_list else f"a {type(values).__name__}"
        raise UserError(
            f"Reward `{reward.name}` returned {returned} for {len(batch.texts)} completions (the batch that "
            f"starts at {batch.where[0]}). Return a list with one entry for each completion."
        )
    return values


def _invoke(fn: Callable[..., Any], keywords: dict[str, Any]) -> Any:
    # Each host scores its own rows, so each host loads its own copy of a reward model.
    with hosts.local_mesh():
        result = fn(**accepted_keywords(fn, keywords, by_name_only=NOT_IN_TRL))
    return await_result(result)


def _find_failing_row(reward: Reward, batch: Completions, services: dict[str, object]) -> str:
    """Reruns a reward function that raised, one row at a time, and describes the first row that fails."""
    quiet = services | {"log_extra": lambda *_, **__: None}
    for i in range(len(batch.texts)):
        try:
            _invoke(reward.fn, batch.keywords(slice(i, i + 1)) | quiet)
        except (Exception, SystemExit):
            return f"for {_row(batch, i)}"
    return f"for the batch that starts at {batch.where[0]}, though for no row alone"


def _checked(value: object, reward: Reward, batch: Completions, i: int) -> np.ndarray:
    """Returns the reward of completion `i` as a finite scalar, or as a vector with one entry per token."""

    def refusal(advice: str) -> UserError:
        return UserError(
            f"Reward `{reward.name}` returned {redact(repr(value)):.80} for {_row(batch, i)}. {advice}"
        )

    try:
        with np.errstate(over="ignore"):
            array = np.asarray(value).astype(np.float32, casting="same_kind")
    except (TypeError, ValueError):
        raise refusal("Return a number, a list with one number per token, or None.") from None
    if array.shape not in ((), (len(batch.ids[i]),)):
        raise refusal(f"A reward for each token needs {len(batch.ids[i])} numbers here.")
    if not np.isfinite(array).all():
        raise refusal("Return finite numbers, or None where the reward does not apply.")
    return array


def _row(batch: Completions, i: int) -> str:
    return f"row {i} of the batch ({batch.where[i]}; completion {batch.texts[i][:80]!r})"


@contextlib.contextmanager
def _warn_if_slow(reward: Reward, where: str) -> Iterator[None]:
    """Logs a warning if a reward call exceeds both `SLOW` seconds and three times its longest time so far."""
    name, started = reward.name, time.monotonic()
    seconds = max(SLOW, 3 * _longest_call.get(name, 0))
    message = f"Reward `{name}` has not returned after {seconds:.0f} s, on the batch that starts at {where}."
    timer = threading.Timer(seconds, log.warning, [message], {"extra": {"kind": message}})
    # Time only the user's reward functions, since the built-in ones never hang.
    if not str(getattr(reward.fn, "__module__", "")).startswith("rlhf_jax."):
        timer.start()
    try:
        yield
    finally:
        timer.cancel()
    _longest_call[name] = max(time.monotonic() - started, _longest_call.get(name, 0))


def accepted_keywords(
    fn: Callable[..., Any], keywords: Mapping[str, object], by_name_only: Collection[str] = ()
) -> dict[str, object]:
    """Filters `keywords` to those `fn` accepts. Keys in `by_name_only` need an explicit parameter in `fn`."""
    parameters = inspect.signature(fn).parameters
    accepted = set(parameters)
    if any(parameter.kind == parameter.VAR_KEYWORD for parameter in parameters.values()):
        accepted |= keywords.keys() - by_name_only
    return {name: value for name, value in keywords.items() if name in accepted}


def await_result(result: object, timeout: float | None = None) -> object:
    """Returns `result`, awaiting it first if it is a coroutine."""
    if not inspect.iscoroutine(result):
        return result
    future = asyncio.run_coroutine_threadsafe(result, _event_loop())
    try:
        return future.result(timeout)
    finally:
        future.cancel()  # stops the coroutine after Ctrl-C or a timeout


@functools.cache
def _event_loop() -> asyncio.AbstractEventLoop:
    """Returns the one event loop on which all async functions run.

    There is only one, because semaphores and HTTP clients are tied to the first loop that uses them. It runs
    on its own thread, because a notebook's main thread already runs a loop.
    """
    loop = asyncio.new_event_loop()

    def serve() -> None:
        while True:
            # If a coroutine raises SystemExit or KeyboardInterrupt, restart the event loop. The coroutine's
            # caller still receives the exception.
            with contextlib.suppress(SystemExit, KeyboardInterrupt):
                loop.run_forever()

    threading.Thread(target=serve, name="rewards", daemon=True).start()
    return loop
