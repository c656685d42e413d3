"""The record that describes an algorithm, whether it is shipped or the user's own."""

import dataclasses
import functools
from collections.abc import Callable, Iterator, Mapping
from dataclasses import KW_ONLY, dataclass
from typing import TYPE_CHECKING, Any, NamedTuple, get_args

import jax
import numpy as np

from rlhf_jax.advantages import KLPenalty
from rlhf_jax.arrays.batch import Batch, Experience, Metrics, token_mean
from rlhf_jax.arrays.estimates import Estimates
from rlhf_jax.core.roles import Forward
from rlhf_jax.data.datasets import Examples
from rlhf_jax.data.encoding import Encoder, Kind
from rlhf_jax.errors import UserError
from rlhf_jax.models.architecture import Params
from rlhf_jax.settings import POSITIVE, Idle, sections_of, setting

if TYPE_CHECKING:
    from rlhf_jax.core.trainer import Trainer
    from rlhf_jax.networks import CriticSettings, ModelSettings, Networks

Settings = Any  # an instance of the algorithm's own settings class
Outputs = Any  # what `Roles.forward` returns: a `Forward`, unless the algorithm has a forward pass of its own


@dataclass(frozen=True)
class Term:
    """One part of the loss: coef * sum(weights(minibatch) * fn(now, batch)).

    `fn` sees a microbatch and returns unreduced values, or those and a dict of metrics of the same shape.
    `weights` sees the whole minibatch, so that gradient accumulation does not change the result. A term
    with `coef=0` is only logged.
    """

    fn: Callable[[Outputs, Experience], jax.Array | tuple[jax.Array, Metrics]]
    coef: float = 1.0
    weights: Callable[[Experience], jax.Array] = token_mean


Terms = dict[str, Term]


@dataclass(frozen=True)
class UpdateSettings:
    """How a rollout is trained on. The settings of an online algorithm extend these."""

    epochs: int = setting(1, POSITIVE)
    minibatches: int = setting(1, POSITIVE)
    stop_kl: float | None = setting(None, POSITIVE)  # a step's updates end once approx_kl exceeds 1.5 x this

    def idle(self) -> Idle:
        if self.epochs * self.minibatches == 1:
            yield ["stop_kl", "clip", "clip_high"], "with one update per step, whose ratio is always 1"
        if getattr(self, "advantage_estimator", None) is not None:
            yield ["lam", "scale"], "with an advantage_estimator of your own"


class Evaluator(NamedTuple):
    """A way to validate: measure each batch of held-out rows, and then summarise the results of all rows."""

    batch_size: int
    # (frozen, trained, rows, step) -> arrays with an entry per row
    measure: Callable[[Params, Params, Batch, int], Metrics]
    summarize: Callable[[Metrics], Estimates]
    files: Callable[[Metrics], dict[str, list[str]]] | None = None  # the lines of each file of predictions
    # The title, header and rows of a table that --mode=check shows for an algorithm that generates nothing.
    preview: Callable[[Metrics, Batch], tuple[str, list[str], list[list[str]]]] | None = None


class Prefix(NamedTuple):
    """Tokens that every response to a prompt is forced to start with."""

    tokens: np.ndarray  # [B, K], right-padded
    mask: np.ndarray
    metrics: Metrics  # to log with the step


class Mix(NamedTuple):
    """More loss terms, which are computed on a fresh batch of other data at every update."""

    examples: Examples
    batch_size: int
    terms: Terms


@dataclass(frozen=True)
class Algorithm:
    """The definition of a training algorithm, such as GRPO or DPO. `docs/extending.md` describes each field.

    It is online if it has `advantages`: each step samples responses to prompts, and scores them.
    Otherwise each step is one update on rows of the data.
    """

    name: str
    terms: Callable[[Settings], Mapping[str, Term]]  # settings -> the parts of the loss
    settings: type | None = None  # a frozen dataclass, which becomes a config section
    data: Kind = "prompts"
    # (batch, settings, KL penalty) -> the batch with advantages, or that and a dict of metrics
    advantages: (
        Callable[[Experience, Settings, KLPenalty], Experience | tuple[Experience, Metrics]] | None
    ) = None
    # (forward pass, batch, settings) -> the batch with more arrays, computed once before the updates
    measure: Callable[[Forward, Experience, Settings], Experience] | None = None
    critic: bool = False  # it trains the role `critic`
    frozen_roles: Callable[[Settings], Mapping[str, str]] | None = None  # settings -> each role's model name
    compares_responses: bool = False  # it compares the responses to a prompt, so it needs several
    kl_in_loss: bool = False  # the loss gets kl.coef x the KL, weighted as the term `policy` is
    splits_groups: bool = False  # `terms` and `measure` may get only some of a prompt's responses at a time
    _: KW_ONLY
    needs_reward: bool = True  # if False, any rewards are only logged
    kl_estimator: str | None = None  # the default of kl.estimator; None is k3 with `kl_in_loss`, and else k1

    # Settings
    settings_section: str | None = None  # the name of its config section, if that is not `name`
    defaults: Mapping[str, object] = dataclasses.field(default_factory=dict)  # such as {"kl.coef": 0.1}
    reads: tuple[str, ...] = ()  # config fields that it reads, although most algorithms do not
    ignores: tuple[str, ...] = ()  # prefixes of config fields that it does not read, which must stay unset
    check: Callable[["Trainer"], None] | None = None  # raises before any weight loads, if it cannot train

    # Networks
    generates: bool = True  # it has the role `policy`
    networks: Callable[["ModelSettings", "CriticSettings | None", Settings], "Networks"] | None = None
    initialize: Callable[["Trainer", Params, Params], Params] | None = None  # (frozen, trained) -> trained
    before_update: Callable[[Params, jax.Array, Settings], Params] | None = None  # (trained, step) -> trained
    after_update: Callable[[Params, jax.Array, Settings], Params] | None = None
    # (trainer, frozen, trained) -> a number to add to the head's output bias after training
    offset: Callable[["Trainer", Params, Params], float | None] | None = None

    # Batches
    encoder: Callable[[Encoder, Settings], Encoder] | None = None  # replaces the task's tokenisation of a row
    experience: Callable[["Trainer"], Callable[[Batch], Experience]] | None = None  # offline: rows to arrays
    # Offline: (trainer, frozen, trained, batch) -> the batch with what depends on all its rows at once
    prepare: Callable[["Trainer", Params, Params, Experience], Experience] | None = None
    # Online: (trainer, prompts, steps finished) -> the tokens that the responses must start with
    prefix: Callable[["Trainer", Batch, int], Prefix] | None = None

    # Loss and metrics
    term_edits: tuple[Callable[[Terms], Terms], ...] = ()  # each changes the dict of terms, in this order
    mix: Mix | None = None
    response_metrics: Callable[[Forward, Experience], Metrics] | None = None  # online: [B, G] arrays to log
    evaluator: Callable[["Trainer"], Evaluator] | None = None  # offline: by default the means of the terms

    def __post_init__(self) -> None:
        if not (isinstance(self.name, str) and self.name.isidentifier()):
            raise UserError(f"An algorithm's name is also a config section's, so it cannot be {self.name!r}.")
        if self.online and self.settings is None:
            object.__setattr__(self, "settings", UpdateSettings)
        if problem := next(self._problems(), None):
            raise UserError(f"The algorithm {self.name!r} {problem}.")

    def _problems(self) -> Iterator[str]:
        if self.data not in get_args(Kind):
            yield f"has data={self.data!r}. Choose one of: {', '.join(get_args(Kind))}"
        if self.online != (self.data == "prompts") and not self.experience:
            yield "needs either `advantages` and data='prompts', or another kind of `data`"
        is_class = isinstance(self.settings, type)
        if self.settings and not (is_class and dataclasses.is_dataclass(self.settings)):
            yield "needs a dataclass, and not an instance of one, as its settings"
        if self.online and not issubclass(self.settings or object, UpdateSettings):
            yield "is online, so its settings must extend rlhf_jax.UpdateSettings"
        if self.kl_in_loss and not self.online:
            yield "is offline, so it cannot have kl_in_loss"

    @functools.cached_property
    def online(self) -> bool:
        return self.advantages is not None

    @property
    def section(self) -> str:
        return self.settings_section or self.name

    @property
    def sections(self) -> dict[str, type]:
        """The settings class of each config section that the algorithm adds."""
        return {self.section: self.settings, **sections_of(self.settings)} if self.settings else {}

    def with_term_edit(self, edit: Callable[[Terms], Terms]) -> "Algorithm":
        """Returns the algorithm with one more function in `term_edits`."""
        return dataclasses.replace(self, term_edits=(*self.term_edits, edit))


def with_reference(now: Forward, batch: Experience, settings: Settings) -> Experience:
    """A `measure` that adds the reference's log-probs."""
    return batch.replace(ref_logprobs=now.ref_logprobs)
