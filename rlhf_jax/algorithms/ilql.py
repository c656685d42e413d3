"""ILQL (Snell et al. 2023): offline Q-learning on tokens, with Q and V heads that then guide sampling.

The language model itself trains by behaviour cloning. `trained["critic"]["head"]` holds the V head's layers
and the Q heads `q_0` and `q_1`. `trained[TARGET]` holds the target Q heads. An exported model stores the
target Q heads in place of the Q heads, and stores the settings `beta` and `forbidden` under the key `guide`.
"""

import dataclasses
import functools
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from rlhf_jax import advantages, losses
from rlhf_jax.extend import (
    FORBIDDEN,
    TARGET,
    Algorithm,
    Architecture,
    Batch,
    CriticSettings,
    Decoder,
    Dense,
    Destination,
    Experience,
    Forward,
    Head,
    LogitsProcessor,
    Metrics,
    Model,
    ModelSettings,
    Networks,
    Params,
    Request,
    Roles,
    Term,
    Trainer,
    UserError,
    einsum,
    export_policy,
    feature_moments,
    hosts,
    model_decoder,
    new_head,
    overlay,
    resolve_value,
    standardized,
    tree_where,
)
from rlhf_jax.settings import FINITE, FRACTION, POSITIVE, Range, setting

ROWS_PER_CALL = 256  # rows per call of a reward function, when computing the data's returns
ROUNDING = 1e-6  # the relative error of a sum of rewards that were stored in float32


@dataclass(frozen=True)
class ILQLSettings:
    tau: float = setting(0.7, FRACTION)
    gamma: float = setting(0.99, FRACTION)
    lam: float = setting(0.0, FRACTION)
    cql_coef: float = 0.1
    cloning_coef: float = 1.0
    # If above 0, the behaviour-cloning loss weights each token by exp(cloning_beta * advantage).
    cloning_beta: float = 0.0
    q_heads: int = setting(2, Range(lambda x: x in (1, 2), "1 or 2"), shapes_weights=True)
    head_width: int | None = setting(None, POSITIVE, shapes_weights=True)
    standardize: bool = setting(False, shapes_weights=True)
    tied: bool = setting(False, shapes_weights=True)
    sync_rate: float = setting(0.005, FRACTION)
    sync_every: int = setting(1, POSITIVE)
    beta: float | None = setting(None, FINITE)
    # A [V, V] boolean mask of banned (previous token, next token) pairs, or a function that returns one.
    forbidden: Any = None


# The V and Q heads. Each is Linear, ReLU, Linear, in float32. A Q head has one output per token id.


def q_heads_in(head: Params) -> Params:
    return {name: part for name, part in head.items() if name.startswith("q_")}


def _linear(layer: Params, x: jax.Array) -> jax.Array:
    return jnp.asarray(Dense(len(layer["weight"])).apply({"params": layer}, x))


def apply_head(head: Params, hidden: jax.Array, tokens: jax.Array | None = None) -> jax.Array:
    """Maps hidden states [..., D] to [..., outputs], or to [..., 1] for only the outputs at `tokens`."""
    features, score = jax.nn.relu(_linear(head["pool"], standardized(hidden, head))), head["score"]
    if tokens is None:
        outputs = _linear(score, features)
    else:
        outputs = ((features * score["weight"][tokens]).sum(-1) + score["bias"][tokens])[..., None]
    return outputs + _linear(head["shared"], features) if "shared" in head else outputs


def expanded(heads: Params, model: Model, params: Params) -> Params:
    """Converts tied Q heads to ordinary ones, whose output layer has one row of weights per token id.

    A tied head computes its output weights as a linear map of the language model's output embeddings. Its
    `score` layer adds one state value to every token's Q value, as in dueling networks (Wang et al. 2016).
    """
    if "tied" not in heads["q_0"]:
        return heads
    table = jax.lax.stop_gradient(model.vocabulary(params)["lm_head"]["weight"]).astype(jnp.float32)
    table -= table.mean(0)
    table *= jax.lax.rsqrt((table**2).sum(-1, keepdims=True) + 1e-12)

    def rows(head: Params) -> Params:
        return jax.tree.map(functools.partial(einsum, "vd,d...->v...", table), head["tied"])

    return {name: head | {"score": rows(head), "shared": head["score"]} for name, head in heads.items()}


def q_of_all_tokens(heads: Params, hidden: jax.Array) -> jax.Array:
    """Maps hidden states [..., D] to [H, ..., V], for H heads."""
    return jnp.stack([apply_head(heads[name], hidden) for name in sorted(heads)])


class QForward(Forward):
    """A `Forward` that also gives the outputs of ILQL's Q heads, as [B, G, R, H] arrays for H heads."""

    @functools.cached_property
    def q(self) -> jax.Array:
        """Q(state, token) for each response token."""
        return self._q_of_response(self._q_heads)

    @functools.cached_property
    def target_q(self) -> jax.Array:
        """Q(state, token) for each response token, from the target Q heads and without a gradient."""
        return jax.lax.stop_gradient(self._q_of_response(self._expanded(self.trained[TARGET])))

    @functools.cached_property
    def q_logsumexp(self) -> jax.Array:
        """The logsumexp of the Q values over the vocabulary."""
        chunks = self.token_chunks()
        project = chunks.bind(lambda *x: jnp.moveaxis(q_of_all_tokens(*x), 0, -2), self._q_heads)
        return chunks.map(lambda hidden: jax.nn.logsumexp(project(hidden), -1), self.hidden())

    @functools.cached_property
    def _q_heads(self) -> Params:
        return self._expanded(q_heads_in(self.params["critic"]["head"]))

    def _q_of_response(self, heads: Params) -> jax.Array:
        def of_tokens(hidden: jax.Array, tokens: jax.Array) -> jax.Array:
            return jnp.concatenate([apply_head(heads[name], hidden, tokens) for name in sorted(heads)], -1)

        return self.map_hidden(of_tokens, "policy", self.batch.sequences.response)

    def _expanded(self, heads: Params) -> Params:
        return expanded(heads, self.roles["policy"].model, self.params["policy"])


# Training


def terms(settings: ILQLSettings) -> dict[str, Term]:
    """loss = q + value + cql_coef * cql + cloning_coef * cloning.

    A row's scalar reward is credited to its last action token.
    """

    def q(now: QForward, batch: Experience) -> tuple[jax.Array, Metrics]:
        rewards = advantages.token_rewards(batch.scores, jnp.zeros(batch.mask.shape), batch.mask, kl_coef=0)
        if batch.token_scores is not None:
            rewards += batch.token_scores
        loss = losses.ilql_q_loss(
            now.q, now.values, rewards, batch.mask, gamma=settings.gamma, lam=settings.lam
        )
        return loss, {"q": now.q.mean(-1)}

    def value(now: QForward, batch: Experience) -> tuple[jax.Array, Metrics]:
        loss = losses.ilql_value_loss(now.values, now.target_q, batch.mask, tau=settings.tau)
        return loss, {"value": now.values}

    def cql(now: QForward, batch: Experience) -> jax.Array:
        return losses.ilql_cql_loss(now.q, now.q_logsumexp, batch.mask)

    def cloning(now: QForward, batch: Experience) -> jax.Array:
        token_advantages = now.target_q.min(-1) - now.values
        return losses.cloning_loss(now.logprobs, batch.mask, token_advantages, beta=settings.cloning_beta)

    return {
        "q": Term(q),
        "value": Term(value),
        "cql": Term(cql, settings.cql_coef),
        "cloning": Term(cloning, settings.cloning_coef),
    }


def sync_targets(trained: Params, step: jax.Array, settings: ILQLSettings) -> Params:
    """After every `sync_every` updates, target = sync_rate * Q + (1 - sync_rate) * target."""
    heads, targets = q_heads_in(trained["critic"]["head"]), trained[TARGET]
    blend = optax.incremental_update(heads, targets, settings.sync_rate)
    return trained | {TARGET: tree_where((step + 1) % settings.sync_every == 0, blend, targets)}


def initialize(trainer: Trainer, frozen: Params, trained: Params) -> Params:
    """With `standardize`, makes untrained V and Q heads standardise the hidden states that they read."""
    if not trainer.settings.standardize or trainer.data.encoder.model.has_algorithm_heads:
        return trained
    moments = feature_moments(trainer, frozen, trained, lambda now, batch: (now.hidden(), batch.mask))
    q_heads = dict.fromkeys(trained[TARGET], moments)
    return overlay(trained, {"critic": {"head": moments | q_heads}, TARGET: q_heads})


# Computing each row's return


def return_moments(returns: np.ndarray, error: float = 0.0) -> tuple[float, float]:
    """Returns the mean and sample std of `returns`. If they differ by at most `error`, the std is 1."""
    return returns.mean(), returns.std(ddof=1) if np.ptp(returns) > error else 1.0


def listed_rewards(rows: Batch) -> np.ndarray:
    """Returns the per-token rewards [B, R]. They are 0 in a row whose `reward` is not a list."""
    rewards = np.zeros(rows.sequences.response[:, 0].shape)
    for i, listed in enumerate(rows.rewards):
        if listed:
            rewards[i, : len(listed)] = listed
    return rewards


@dataclass
class Returns:
    """Turns data rows into an `Experience` with standardised rewards.

    A row's return is its `reward` column, summed if that is a list of per-token rewards. Without a `reward`,
    the reward functions score the row. Without reward functions, the row's `label` is used.

    Every reward is divided by the std of the returns. The mean return is subtracted only at the last action
    token, since subtracting it at every token would reward or penalise length.
    """

    trainer: Trainer
    # Cached reward-function scores, keyed by the row's location in the data and a hash of its tokens.
    _scored: dict[tuple[str, int], float] = field(default_factory=dict)

    def __call__(self, rows: Batch) -> Experience:
        token_scores = listed_rewards(rows)
        scores = np.zeros(len(token_scores))
        if any(rows.rows):  # memory estimation calls this method with empty placeholder rows
            mean, std = self._moments
            with hosts.synchronized_errors():
                scores, token_scores = (self.raw(rows) - mean) / std, token_scores / std
        arrays: Any = {"scores": scores[:, None], "token_scores": token_scores[:, None]}
        return Experience(rows.sequences, rows.columns(1), **jax.tree.map(np.float32, arrays))

    @functools.cached_property
    def _moments(self) -> tuple[float, float]:
        train = self.trainer.data.training_rows()
        local = np.array_split(np.arange(len(train)), jax.process_count())[jax.process_index()]
        totals = []
        with hosts.synchronized_errors():
            for start in range(0, len(local), ROWS_PER_CALL):
                rows = train.batch(local[start : start + ROWS_PER_CALL])
                listed = listed_rewards(rows)
                # If the rows' returns differ only by float32 rounding error, they are treated as equal.
                rounding_errors = ROUNDING * np.abs(listed).sum(-1)
                totals.append(np.stack([self.raw(rows) + listed.sum(-1), rounding_errors]))
        returns, errors = np.hstack([part for of_host in hosts.all_gather(totals) for part in of_host])
        return return_moments(returns, errors.max())

    def raw(self, rows: Batch) -> np.ndarray:
        """Returns each row's scalar reward, unscaled. Rows with per-token rewards or no response get 0."""
        s = jax.device_get(rows.sequences)
        ids = [s.response[i, 0][s.response_mask[i, 0]].tolist() for i in range(len(rows.rows))]
        given = zip(rows.rows, ids, rows.rewards, strict=True)
        returns = [row.get("reward") if tokens and listed is None else 0.0 for row, tokens, listed in given]
        missing = [i for i, x in enumerate(returns) if x is None]
        for i, score in zip(missing, self._scores(rows, ids, missing), strict=True):
            returns[i] = score
        for where, x in zip(rows.where, returns, strict=True):
            if not isinstance(x, int | float | np.number | np.bool_) or not np.isfinite(x):
                raise UserError(
                    f"{where}: ILQL needs a return, but the row's is {x!r:.40}. Give a finite number as "
                    "`reward` or `label`, or set reward.functions to one that does not return None for it."
                )
        return np.array(returns, np.float64)

    def _scores(self, rows: Batch, ids: list[list[int]], chosen: list[int]) -> list:
        """Scores the rows at the indices `chosen` with the reward functions, or else by their `label`."""
        rewards = self.trainer.rewards
        if not rewards.functions:
            return [rows.rows[i].get("label") for i in chosen]
        keys = {i: (rows.where[i], hash(tuple(ids[i]))) for i in chosen}
        if new := [i for i in chosen if keys[i] not in self._scored]:
            completions = rewards.completions(rows, new, [ids[i] for i in new], self.trainer.sampler.sampling)
            totals = rewards.totals(completions, step=0)
            self._scored |= {keys[i]: float(total) for i, total in zip(new, totals, strict=True)}
        return [self._scored[keys[i]] for i in chosen]


def check(trainer: Trainer) -> None:
    """Raises, before any weights load, if one of the first data rows lacks a reward or a label."""
    if trainer.rewards.functions:
        return
    for examples in trainer.data.splits.values():
        Returns(trainer).raw(examples.batch(range(min(len(examples), ROWS_PER_CALL))))


# Guided sampling


def guided_logits(
    logits: jax.Array,
    target_q: jax.Array,
    values: jax.Array,
    beta: jax.Array,
    forbidden: jax.Array | None = None,
) -> jax.Array:
    """Returns log_softmax(logits) + beta * (target_q - values), with target_q minimised over its H heads.

    `logits` and the result are [..., V], `target_q` is [H, ..., V], and `values` is [...].
    """
    allowed = True if forbidden is None else ~forbidden
    logprobs = jax.nn.log_softmax(jnp.where(allowed, logits, FORBIDDEN))
    return jnp.where(allowed, logprobs + beta * (target_q.min(0) - values[..., None]), FORBIDDEN)


class Guidance(LogitsProcessor):
    """Samples from `guided_logits`. `beta` is a traced array, so changing it causes no recompilation."""

    beta: jax.Array
    value_head: Params
    target_heads: Params
    forbidden: Any = None  # [V, V], true where a token (column) may not follow another (row)
    replaces_policy = True
    reads_chunks = True
    options = ("beta",)

    def decoder(self, model: Model, params: Params, request: Request) -> Decoder:
        heads = expanded(self.target_heads, model, params)

        def output(hidden: jax.Array, previous: jax.Array) -> jax.Array:
            return guided_logits(
                model.logits(params, hidden),
                q_of_all_tokens(heads, hidden),
                apply_head(self.value_head, hidden)[..., 0],
                self.beta,
                None if self.forbidden is None else self.forbidden[previous],
            )

        return model_decoder(model, params, request, output)


def transition_mask(spec: object, size: int) -> np.ndarray | None:
    """Returns the [V, V] mask from the setting `ilql.forbidden`: an array, or a function that returns one."""
    if spec is None:
        return None
    mask = np.asarray(resolve_value(spec, "ilql.forbidden"))
    if mask.shape != (size, size) or mask.dtype != bool:
        raise UserError(
            f"ilql.forbidden needs booleans of shape {(size, size)}, not {mask.dtype} {mask.shape}."
        )
    if mask.all(-1).any():
        raise UserError(f"ilql.forbidden lets nothing follow token {mask.all(-1).argmax()}.")
    return mask


# The networks


def head_shape(arch: Architecture, settings: ILQLSettings, outputs: int) -> Head:
    return Head(outputs, activation="relu", width=settings.head_width or 2 * arch.width)


def new_heads(arch: Architecture, settings: ILQLSettings, key: jax.Array) -> Params:
    """Returns new V and Q heads in one dict. All their outputs start at 0, so sampling starts unguided."""

    def new(outputs: int, number: int) -> Params:
        head, head_key = head_shape(arch, settings, outputs), jax.random.fold_in(key, number)
        return new_head(head, arch.width, head_key, zero=True, standardize=settings.standardize)

    def new_q(number: int) -> Params:
        if settings.tied:
            return new(1, number) | {"tied": new(arch.width, number)["score"]}
        return new(arch.vocab_size, number)

    return new(1, 0) | {f"q_{i}": new_q(i + 1) for i in range(settings.q_heads)}


def settings_of(head: Params) -> ILQLSettings:
    """Returns the ILQL settings, such as `head_width`, that match the saved V and Q weights in `head`."""
    width, standardize, tied = len(head["pool"]["weight"]), "input" in head, "tied" in head["q_0"]
    return ILQLSettings(q_heads=len(q_heads_in(head)), head_width=width, standardize=standardize, tied=tied)


def networks(model: ModelSettings, critic: CriticSettings | None, settings: ILQLSettings) -> Networks:
    """Builds the policy with ILQL's V and Q heads.

    A checkpoint that ILQL exported supplies the heads' weights, and the defaults of `beta` and `forbidden`.
    """
    model.require_checkpoint("ILQL")
    plain = Networks.of_policy(model)
    source, policy = plain.source, plain.roles["policy"]
    stored = source.side("value_head") if source.has_algorithm_heads else {}
    guide = stored.pop("guide", {})
    make_heads = functools.partial(new_heads, source.arch, settings)
    expected = jax.eval_shape(make_heads, jax.random.key(0))
    if stored and jax.tree.map(jnp.shape, stored) != jax.tree.map(jnp.shape, expected):
        needed = settings_of(stored)
        raise UserError(
            f"{source.name} has {needed.q_heads} Q head(s) of width {needed.head_width}. Set ilql.q_heads "
            f"and ilql.head_width to those, ilql.standardize to {needed.standardize} and ilql.tied to "
            f"{needed.tied}."
        )
    beta = float(guide.get("beta", [1.0])[0]) if settings.beta is None else settings.beta
    forbidden = transition_mask(settings.forbidden, source.arch.vocab_size)
    if forbidden is None and "forbidden" in guide:
        forbidden = guide["forbidden"] > 0

    def guidance(trained: Params, training: bool) -> Guidance:
        head = trained["critic"]["head"]
        value_head = {name: part for name, part in head.items() if name not in q_heads_in(head)}
        return Guidance(jnp.float32(beta), value_head, trained[TARGET], forbidden)

    def export(networks: Networks, frozen: Params, trained: Params, to: Destination) -> None:
        guide = {"beta": np.array([beta], np.float32)}
        if forbidden is not None:
            guide["forbidden"] = forbidden.astype(np.float32)
        head = trained["critic"]["head"] | trained[TARGET] | {"guide": guide}
        export_policy(networks, frozen, trained | {"critic": {"head": head}}, to)

    value_model = policy.model.with_head(head_shape(source.arch, settings, 1))
    critic_role = dataclasses.replace(policy, model=value_model, trunk="policy", new_head=make_heads)
    return dataclasses.replace(
        plain,
        roles=Roles({**plain.roles, "critic": critic_role}, QForward, guidance),
        keeps_head=bool(stored),
        initial_target=lambda trained: q_heads_in(trained["critic"]["head"]),
        export=export,
        vocabulary_heads=1 + settings.q_heads,
    )


ILQL = Algorithm(
    "ilql",
    terms,
    ILQLSettings,
    data="episodes",
    networks=networks,
    initialize=initialize,
    after_update=sync_targets,
    experience=Returns,
    check=check,
    reads=("evaluation.betas", "optimizer.critic_learning_rate"),
    ignores=("evaluation.generate",),  # ILQL's validation always generates responses
    defaults={"optimizer.learning_rate": 1e-4, "optimizer.b2": 0.95},
)
