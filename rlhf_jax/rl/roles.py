"""Policy, reference and critic as overlays on frozen bases, and what they compute on a batch."""

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp

from rlhf_jax import functional
from rlhf_jax.arrays.sequences import Sequences, pad
from rlhf_jax.errors import UserError
from rlhf_jax.models.architecture import Head, Params
from rlhf_jax.models.overlays import overlay
from rlhf_jax.models.transformer import FrozenActivations, Transformer
from rlhf_jax.parallel import sharding
from rlhf_jax.rl.experience import Experience
from rlhf_jax.sampling.rules import Sampling


@dataclass(frozen=True)
class Role:
    """The role called `name` has the weights `overlay(frozen[base], trained[name])`."""

    model: Transformer
    base: str = "base"
    depth: int | None = None  # no role changes the embeddings and this many of the base's lowest blocks
    trunk: str | None = None  # the role whose hidden states this one reads, if it is only a head

    def with_head(self, head: Head) -> "Role":
        return replace(self, model=replace(self.model, arch=replace(self.model.arch, head=head)))


Roles = Mapping[str, Role]
TARGET = "target"  # beside the roles' overlays: weights that follow others, and get no gradient


def params_of(roles: Roles, name: str, frozen: Params, trained: Params) -> Params:
    return overlay(frozen[roles[name].base], trained.get(name, {}))


def padded_prompts(roles: Roles, rows: Sequence[Sequence[int]], length: int) -> tuple[Any, Any]:
    """Ids and mask. The width is a multiple of 16, so that few shapes compile, if `length` more still fit."""
    limit = min(role.model.arch.max_positions or 2**31 for role in roles.values())
    longest = max(map(len, rows))
    width = longest + -longest % 16
    return pad(rows, width if width + length <= limit else longest, left=True)


def stems(roles: Roles, frozen: Params, sequences: Sequences) -> dict[str, FrozenActivations]:
    """Runs each base's frozen lower blocks, once for all the roles on it."""
    by_base = {role.base: role for role in roles.values()}
    return {
        base: role.model.frozen_activations(frozen[base], sequences, role.depth)
        for base, role in by_base.items()
        if role.depth is not None
    }


class Forward:
    """The current weights' view of a batch. Each array is computed when first read, and then shared.

    A loss term is differentiated through these. They are [B, G, R] and 0 in the padding.
    """

    def __init__(
        self, roles: Roles, frozen: Params, trained: Params, batch: Experience, sampling: Sampling, chunk: int
    ) -> None:
        self._roles, self._batch, self._sampling, self._chunk = roles, batch, sampling, chunk
        self._params = {name: params_of(roles, name, frozen, trained) for name in roles}
        self._trained = trained
        self._hidden: dict[str, jax.Array] = {}
        self._routed: dict[str, tuple[jax.Array, ...]] = {}
        self._statistics: dict[str, list[jax.Array]] = {}

    @property
    def logprobs(self) -> jax.Array:
        """Of each response token under the policy, at the sampling temperature and within any token mask."""
        return self._token_statistics("policy")[0]

    @property
    def entropy(self) -> jax.Array:
        return self._token_statistics("policy")[1]

    @property
    def raw_logprobs(self) -> jax.Array:
        """`logprobs` over the whole vocabulary, whatever `sequences.allowed` says."""
        return self.logprobs_of("policy")

    @property
    def ref_logprobs(self) -> jax.Array:
        return self.logprobs_of("reference")

    def logprobs_of(self, role: str) -> jax.Array:
        """`raw_logprobs` under any role, such as a frozen teacher."""
        return self._token_statistics(role)[2]

    @functools.cached_property
    def values(self) -> jax.Array:
        """Of the state before each token. Not zeroed, since the slot after the last token may be live."""
        return self._role("critic").model.head(self._params["critic"], self.hidden("critic"))[..., 0]

    def final_output(self, role: str) -> jax.Array:
        """A role's scalar head, once it has read the whole response. [B, G]."""
        return self._role(role).model.head(self._params[role], self.final_hidden(role))[..., 0]

    def final_hidden(self, role: str) -> jax.Array:
        """What `final_output` reads. [B, G, D]."""
        params = self._params[self._role(role).trunk or role]
        return self._roles[role].model.last_state(params, self._batch.sequences)

    @functools.cached_property
    def final_values(self) -> jax.Array:
        return self.final_output("critic")

    def hidden(self, role: str = "policy") -> jax.Array:
        """A role's final hidden states, [B, G, R, D]."""
        name = self._role(role).trunk or role
        if name not in self._hidden:
            owner, batch = self._roles[name], self._batch
            inputs = sharding.after(self._hidden, (batch.sequences, batch.stems.get(owner.base)))
            self._hidden[name], self._routed[name] = owner.model.hidden_and_routed(
                self._params[name], *inputs
            )
        return self._hidden[name]

    @property
    def router_load(self) -> jax.Array:
        """The busiest expert's response tokens over the average, as a mean of layers. [B, G], all equal."""
        shape = self.hidden().shape[:2]
        counts = jnp.stack(self._routed["policy"]).sum((1, 2))
        return jnp.full(shape, (counts.max(-1) / jnp.maximum(counts.mean(-1), 1e-9)).mean())

    def raw_logits(self, hidden: jax.Array, role: str = "policy") -> jax.Array:
        """[B, ..., D] -> [B, ..., V], whole and before the temperature."""
        return self._role(role).model.logits(self._params[role], hidden)

    def map_logits(self, fn: Callable[..., Any], roles: Sequence[str] = ("policy",), *arrays: Any) -> Any:
        """Reduces logits without ever holding them all: `fn(*logits of each role, *arrays)`, chunk by chunk.

        `fn` gets [B, C, V] logits, after the temperature and the minimum length, and the matching [B, C]
        slices of the [B, G, R] `arrays`. It returns [B, C] arrays, which come back as [B, G, R].
        """
        networks, s = list(map(self._network, roles)), self._batch.sequences
        return functional.map_logits(fn, networks, s, self._sampling, *arrays, chunk=self._chunk)

    def _token_statistics(self, role: str) -> list[jax.Array]:
        if role not in self._statistics:
            self._statistics[role] = functional.token_statistics(
                *self._network(role), self._batch.sequences, self._sampling, self._chunk
            )
        return self._statistics[role]

    def _network(self, role: str) -> tuple[Transformer, Params, jax.Array]:
        return self._role(role).model, self._params[role], self.hidden(role)

    def _role(self, name: str) -> Role:
        if name not in self._roles:
            raise UserError(f"This method has no {name} to compute. Its roles are: {', '.join(self._roles)}.")
        return self._roles[name]
