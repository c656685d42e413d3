"""The record that describes an algorithm, whether it is shipped or the user's own."""

import dataclasses
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, get_args

from ml_collections import ConfigDict

from rlhf_jax.arrays.coefficients import UserValues, is_ours
from rlhf_jax.arrays.estimates import Estimates
from rlhf_jax.data.datasets import Batch, Datasets
from rlhf_jax.data.encoding import Encoder, Kind
from rlhf_jax.errors import UserError
from rlhf_jax.models.architecture import Params
from rlhf_jax.rl.experience import Experience
from rlhf_jax.rl.kl_control import KLPenalty
from rlhf_jax.rl.method import Method, Metrics, Term
from rlhf_jax.rl.networks import ModelSettings, Networks
from rlhf_jax.rl.passes import Passes
from rlhf_jax.rl.roles import Forward
from rlhf_jax.rl.rollouts import Rollouts
from rlhf_jax.settings import POSITIVE, Idle, from_config, setting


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


class Validation(NamedTuple):
    """How an offline algorithm validates."""

    measure: Callable[[Forward, Experience], Metrics]  # [B, G] arrays, on the devices
    summarize: Callable[[Metrics], Estimates]  # gets those of all rows, on the host
    weigh: Callable[[Experience, Metrics], Metrics] = lambda batch, found: found  # sees a whole batch


@dataclass(frozen=True)
class Algorithm:
    """All that the library knows of an algorithm. `docs/extending.md` shows how to write one.

    It is online if it has `advantages`: each step samples responses to prompts, and scores them.
    Otherwise each step is one update on rows of the data. `settings` below is an instance of that class.
    """

    name: str
    terms: Callable[[Any], Mapping[str, Term]]  # settings -> the parts of the loss
    settings: type | None = None  # a frozen dataclass, which becomes the config section `name`
    data: Kind = "prompts"
    # (batch, settings, KL penalty) -> the batch with advantages, or that and a dict of metrics
    advantages: Callable[[Experience, Any, KLPenalty], Any] | None = None
    # (forward pass, batch, settings) -> the batch with more arrays, computed once before the updates
    measure: Callable[[Forward, Experience, Any], Experience] | None = None
    critic: bool = False  # it trains the role `critic`, as the config's section of that name describes
    frozen_roles: Callable[[Any], Mapping[str, str]] | None = None  # settings -> each role's model name
    compares_responses: bool = False  # it compares the responses to a prompt, so it needs several
    kl_in_loss: bool = False  # the loss gets kl.coef x the KL, weighted as the term `policy` is
    splits_groups: bool = False  # `terms` and `measure` may get only some of a prompt's responses at a time
    needs_reward: bool = dataclasses.field(default=True, kw_only=True)  # else any rewards are only logged
    # Its own defaults for shared config fields, by dotted name, such as {"optimizer.learning_rate": 1e-6}.
    defaults: Mapping[str, object] = dataclasses.field(default_factory=dict, kw_only=True)

    # The rest is for the shipped algorithms, and may change.
    kl_estimator: str | None = None  # unless kl.estimator is set; by default k3 in the loss, else k1
    validation: Callable[[Any], Validation] | None = None  # offline; by default the means of the terms
    rollouts: type[Rollouts] = Rollouts  # a subclass can replace `generate`, `measure` or `score`
    build: Callable[["Setup"], Method] | None = None  # by default `online` or `offline`
    networks: Callable[[ModelSettings, Any], Networks] | None = None  # by default a policy and any critic
    amend_networks: Callable[[Networks, Any], Networks] = lambda plain, config: plain  # keeps the weights
    encoder: Callable[[Encoder, Any], Encoder] | None = None  # (plain encoder, settings), before the task's
    offset: Callable[["Setup", Params, Params], float | None] | None = None  # for `Networks.shifted`
    preview: Callable[[Metrics, Batch], tuple] | None = None  # a table for --mode=check, if nothing generates
    generates: bool = True  # it has the role `policy`
    masks_tokens: bool = False  # its sampler stores `sequences.allowed`, which takes in top-k and top-p
    policy_copies: Callable[[Any], int] = lambda config: 0  # more that it keeps, and runs while sampling
    settings_section: str | None = None  # if not `name`
    more_sections: Mapping[str, type] = dataclasses.field(default_factory=dict)
    reads: tuple[str, ...] = ()  # config fields that others of its kind do not read
    ignores: tuple[str, ...] = ()  # and those that only it does not read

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
        if self.online != (self.data == "prompts") and not self.build:
            yield "needs either `advantages` and data='prompts', or another kind of `data`"
        is_class = isinstance(self.settings, type)
        if self.settings and not (is_class and dataclasses.is_dataclass(self.settings)):
            yield "needs a dataclass, and not an instance of one, as its settings"
        if self.online and not issubclass(self.settings or object, UpdateSettings):
            yield "is online, so its settings must extend rlhf_jax.UpdateSettings"
        if self.kl_in_loss and not self.online:
            yield "is offline, so it cannot have kl_in_loss"

    @property
    def online(self) -> bool:
        return self.advantages is not None

    @property
    def section(self) -> str:
        return self.settings_section or self.name

    def traced(self, *owners: object) -> tuple[object, ...]:
        """The settings whose floats may be traced: none if a user's function would see them."""
        functions = self.terms, self.advantages, self.measure, self.validation, self.build
        return owners if all(is_ours(fn) for fn in functions if fn) else ()

    def settings_in(self, config: ConfigDict, convert: bool = False) -> Any:
        """Converting imports the user's functions, so it is left to the modes that call them."""
        name = self.section if convert else None
        return from_config(self.settings, config[self.section], name) if self.settings else None

    @property
    def sections(self) -> dict[str, type]:
        return ({self.section: self.settings} if self.settings else {}) | dict(self.more_sections)


@dataclass(frozen=True)
class Setup:
    """What a method is built from. It holds no weights."""

    config: ConfigDict
    algorithm: Algorithm
    settings: Any  # the algorithm's
    networks: Networks
    data: Datasets
    passes: Passes
    rollouts: Any  # a `Rollouts`, or None if the algorithm generates nothing
    user: UserValues  # `config.user`

    def offset(self, frozen: Params, trained: Params) -> float | None:
        return self.algorithm.offset(self, frozen, trained) if self.algorithm.offset else None


def with_reference(now: Forward, batch: Experience, settings: Any) -> Experience:
    """A `measure` that adds the reference's log-probs."""
    return batch.replace(ref_logprobs=now.ref_logprobs)
