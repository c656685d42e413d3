"""The network that ILQL tunes: a language model with a V head, Q heads and their targets on its trunk."""

import dataclasses
import functools
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np

from rlhf_jax.algorithms import moments
from rlhf_jax.arrays.packing import TokenChunks
from rlhf_jax.errors import UserError
from rlhf_jax.models.architecture import Head, Params
from rlhf_jax.models.layers import Dense, HeadLayer, standardized
from rlhf_jax.models.matmul import einsum
from rlhf_jax.models.transformer import Transformer
from rlhf_jax.rl.networks import Networks, Say
from rlhf_jax.rl.roles import TARGET, Forward
from rlhf_jax.sampling.decode import Decoder
from rlhf_jax.sampling.decoders import LogitsProcessor, Request, plain_decoder
from rlhf_jax.sampling.rules import FORBIDDEN


def head_spec(outputs: int, width: int) -> Head:
    """Linear, ReLU, Linear, in float32. A Q head has an output for each token of the vocabulary."""
    return Head(outputs, activation="relu", width=width)


def spec_of(head: Params) -> Head:
    return head_spec(*head["score"]["weight"].shape)


def q_heads_in(heads: Params) -> Params:
    """The Q heads, which are stored beside the V head's own layers as `q_0` and `q_1`."""
    return {name: head for name, head in heads.items() if name.startswith("q_")}


def features(head: Params, hidden: jax.Array) -> jax.Array:
    """A head's hidden layer."""
    return jax.nn.relu(_linear(head["pool"], standardized(hidden, head)))


def _linear(layer: Params, x: jax.Array) -> jax.Array:
    return jnp.asarray(Dense(len(layer["weight"])).apply({"params": layer}, x))


def expanded(heads: Params, model: Transformer, params: Params) -> Params:
    """Q heads with a row for each token. A tied head's rows are a linear map of the output embeddings.

    Its own `score` is then one value of the state, which all tokens share (Wang et al. 2016).
    """
    if "tied" not in heads["q_0"]:
        return heads
    table = jax.lax.stop_gradient(model.vocabulary(params)["lm_head"]["weight"]).astype(jnp.float32)
    table -= table.mean(0)
    table *= jax.lax.rsqrt((table**2).sum(-1, keepdims=True) + 1e-12)

    def rows(head: Params) -> Params:
        return jax.tree.map(functools.partial(einsum, "vd,d...->v...", table), head["tied"])

    return {name: head | {"score": rows(head), "shared": head["score"]} for name, head in heads.items()}


def _shared(head: Params, x: jax.Array) -> jax.Array | float:
    return _linear(head["shared"], x) if "shared" in head else 0.0


def apply_head(head: Params, hidden: jax.Array) -> jax.Array:
    """[..., D] -> [..., outputs]."""
    x = features(head, hidden)
    return _linear(head["score"], x) + _shared(head, x)


def every_action(heads: Params, hidden: jax.Array) -> jax.Array:
    """[..., D] -> [H, ..., V]."""
    return jnp.stack([apply_head(heads[name], hidden) for name in sorted(heads)])


def one_action(heads: Params, hidden: jax.Array, actions: jax.Array) -> jax.Array:
    """[..., D], [...] -> [..., H], without projecting onto the vocabulary."""

    def one_head(head: Params) -> jax.Array:
        x, score = features(head, hidden), head["score"]
        own = (x * score["weight"][actions]).sum(-1) + score["bias"][actions]
        return own[..., None] + _shared(head, x)

    return jnp.concatenate([one_head(heads[name]) for name in sorted(heads)], -1)


def guided_logits(
    logits: jax.Array, target_q: jax.Array, values: jax.Array, beta: Any, forbidden: jax.Array | None = None
) -> jax.Array:
    """log softmax(logits) + beta (the least head's Q - V). [..., V], [H, ..., V], [...] -> [..., V]."""
    allowed = True if forbidden is None else ~forbidden
    logprobs = jax.nn.log_softmax(jnp.where(allowed, logits, FORBIDDEN))
    return jnp.where(allowed, logprobs + beta * (target_q.min(0) - values[..., None]), FORBIDDEN)


class Guidance(LogitsProcessor):
    """ILQL's sampling. All of it is arrays, so another beta compiles nothing."""

    beta: jax.Array
    value_head: Params
    target_heads: Params
    forbidden: jax.Array | None = None  # [V, V], true where a token (column) may not follow another (row)

    @property
    def replaces_policy(self) -> bool:
        return True

    def decoder(self, model: Transformer, params: Params, request: Request) -> Decoder:
        heads = expanded(self.target_heads, model, params)

        def read(hidden: jax.Array, previous: jax.Array) -> jax.Array:
            return guided_logits(
                model.logits(params, hidden),
                every_action(heads, hidden),
                apply_head(self.value_head, hidden)[..., 0],
                self.beta,
                None if self.forbidden is None else self.forbidden[previous],
            )

        return plain_decoder(model, params, request, read)


class QForward(Forward):
    """Adds the Q heads' outputs. Each is [B, G, R, H], for H heads."""

    @functools.cached_property
    def values(self) -> jax.Array:
        """[B, G, R]."""
        return apply_head(self._params["critic"]["head"], self.hidden())[..., 0]

    @functools.cached_property
    def q(self) -> jax.Array:
        """At the response's tokens."""
        return one_action(self._heads, self.hidden(), self._batch.sequences.response)

    @functools.cached_property
    def target_q(self) -> jax.Array:
        """The same of the target heads, without a gradient."""
        heads, tokens = self._expanded(self._trained[TARGET]), self._batch.sequences.response
        return jax.lax.stop_gradient(one_action(heads, self.hidden(), tokens))

    @functools.cached_property
    def q_logsumexp(self) -> jax.Array:
        """Over the vocabulary."""
        chunks = TokenChunks(self._batch.sequences, self._chunk)
        project = chunks.bind(lambda *x: jnp.moveaxis(every_action(*x), 0, -2), self._heads)
        return chunks.map(lambda hidden: jax.nn.logsumexp(project(hidden), -1), self.hidden())

    @functools.cached_property
    def _heads(self) -> Params:
        return self._expanded(q_heads_in(self._params["critic"]["head"]))

    def _expanded(self, heads: Params) -> Params:
        return expanded(heads, self._roles["policy"].model, self._params["policy"])


@dataclass(frozen=True)
class GuidedNetworks(Networks):
    """The critic's head is V's layers, with `q_0` and `q_1` beside them. `trained[TARGET]` has the targets.

    An export holds that head with the targets in place of the Q heads, and with `beta` and `forbidden`.
    """

    heads: int
    beta: float
    forbidden: np.ndarray | None
    standardize: bool = False
    tied: bool = False
    forward = QForward

    @classmethod
    def of(cls, plain: Networks, width: int, heads: int, beta: Any = None, forbidden: Any = None) -> Self:
        """A `beta` or `forbidden` of None is the model's own, if ILQL exported it."""
        critic = dataclasses.replace(plain.roles["policy"].with_head(head_spec(1, width)), trunk="policy")
        guide = plain.source.side("value_head").get("guide", {})
        if beta is None:
            beta = float(guide["beta"][0]) if guide else 1.0
        if forbidden is None and "forbidden" in guide:
            forbidden = guide["forbidden"] > 0
        roles = {**plain.roles, "critic": critic}
        return cls(roles, plain.sources, plain.settings, plain.zero_head, heads, beta, forbidden)

    @classmethod
    def opened(cls, plain: Networks, head: Params) -> tuple["GuidedNetworks", Params]:
        """The networks and the overlays of an export with this value head."""
        targets = q_heads_in(head)
        networks = cls.of(plain, width=spec_of(head).width or 0, heads=len(targets))
        return networks, {"critic": {"head": head}, TARGET: targets}

    @property
    def vocabulary_heads(self) -> int:
        return 1 + self.heads

    def has_stored_heads(self, bases: Params) -> bool:
        return "heads" in bases

    def steering(self, trained: Params, beta: float | None = None) -> Guidance:
        beta = self.beta if beta is None else beta
        head = trained["critic"]["head"]
        value_head = {name: x for name, x in head.items() if name not in q_heads_in(head)}
        return Guidance(jnp.float32(beta), value_head, trained[TARGET], self.forbidden)  # type: ignore[arg-type]

    def bases(self) -> Params:
        """A model that ILQL exported continues from its heads."""
        head = self.source.value_head() or {}
        if not q_heads_in(head):
            return super().bases()
        expected = jax.eval_shape(self.new_head, jax.random.key(0))
        if jax.tree.map(jnp.shape, head) != jax.tree.map(jnp.shape, expected):
            raise UserError(
                f"{self.sources['base'].name} has {len(q_heads_in(head))} Q head(s) of width "
                f"{spec_of(head).width}. Set ilql.q_heads and ilql.head_width to those, "
                f"ilql.standardize to {'input' in head} and ilql.tied to {'tied' in head['q_0']}."
            )
        return super().bases() | {"heads": head}

    def new_head(self, key: jax.Array) -> Params:
        arch, value = self.source.arch, self.roles["critic"].model.arch.head
        assert value is not None

        def new(outputs: int, number: int) -> Params:
            layer = HeadLayer(dataclasses.replace(value, outputs=outputs))
            head = layer.init(jax.random.fold_in(key, number), jnp.zeros(arch.width))["params"]
            # Untrained heads then steer nowhere. The Q heads still differ, by their first layers.
            head |= {"score": jax.tree.map(jnp.zeros_like, head["score"])}
            return head | (moments.unit(arch.width) if self.standardize else {})

        def new_q(number: int) -> Params:
            if not self.tied:
                return new(arch.vocab_size, number)
            return new(1, number) | {"tied": new(arch.width, number)["score"]}

        return new(1, 0) | {f"q_{i}": new_q(i + 1) for i in range(self.heads)}

    def initial(self, bases: Params, key: jax.Array) -> Params:
        trained = super().initial(bases, key)
        head = bases.get("heads") or trained["critic"]["head"]
        return trained | jax.tree.map(jnp.copy, {"critic": {"head": head}, TARGET: q_heads_in(head)})

    def frozen(self, bases: Params, trained: Params) -> Params:
        return super().frozen({name: bases[name] for name in self.sources}, trained)

    def export(self, frozen: Params, trained: Params, folder: Path, say: Say, dtype: Any) -> None:
        guide = {"beta": np.array([self.beta], np.float32)}
        if self.forbidden is not None:
            guide["forbidden"] = self.forbidden.astype(np.float32)
        head = trained["critic"]["head"] | trained[TARGET] | {"guide": guide}
        super().export(frozen, trained | {"critic": {"head": head}}, folder, say, dtype)
