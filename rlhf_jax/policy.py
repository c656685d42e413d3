"""`Policy`, the object to hold in a notebook: a shell over `functional`, with lists in and NumPy out."""

import contextlib
import logging
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from rlhf_jax import functional
from rlhf_jax.algorithms.ilql_networks import GuidedNetworks
from rlhf_jax.algorithms.nlpo import MaskedNetworks
from rlhf_jax.arrays.masking import select
from rlhf_jax.arrays.sequences import Sequences
from rlhf_jax.data.tokens import PAD, cut_query, query_ids, response_ids
from rlhf_jax.episodes.environments import LIMITS, EnvironmentSettings
from rlhf_jax.episodes.run import Episodes
from rlhf_jax.errors import UserError
from rlhf_jax.logprobs import best_of_n_kl
from rlhf_jax.models.architecture import Params
from rlhf_jax.parallel import hosts
from rlhf_jax.rewards.scoring import Completions, Reward, TrainerState, Transcript, best_of, score
from rlhf_jax.rl.experience import Experience
from rlhf_jax.rl.networks import CriticSettings, ModelSettings, Networks
from rlhf_jax.rl.passes import Passes
from rlhf_jax.rl.roles import Forward, padded_prompts, params_of
from rlhf_jax.sampling.decode import Sampled
from rlhf_jax.sampling.decoders import LogitsProcessor
from rlhf_jax.sampling.layout import Layout
from rlhf_jax.sampling.respond import continuations, sampling_for, texts_of
from rlhf_jax.sampling.rules import Sampling
from rlhf_jax.sampling.turns import Sampler
from rlhf_jax.settings import declared

log = logging.getLogger("rlhf_jax")


class Samples(NamedTuple):
    """Each [batch, responses, length]. After a stop token come -1, 0, 0 and false."""

    tokens: np.ndarray
    logprobs: np.ndarray  # under the distribution that was sampled, filters included
    values: np.ndarray  # of the state before each token
    mask: np.ndarray


class Evaluation(NamedTuple):
    """Each array is [batch, responses, length], and 0 in the padding."""

    values: np.ndarray
    logprobs: np.ndarray
    entropy: np.ndarray
    ref_logprobs: np.ndarray
    mask: np.ndarray
    eval_stats: Any = None


class Generation(NamedTuple):
    texts: list[list[str]]  # [batch][responses], without special tokens
    tokens: np.ndarray
    logprobs: np.ndarray
    mask: np.ndarray


class BestOfN(NamedTuple):
    texts: list[str]
    rewards: np.ndarray
    kl_bound: float  # in nats, from the policy that was sampled


@dataclass
class Policy:
    """A policy with its critic and reference. Get one from `from_pretrained` or as `train(...).policy`.

    A query is a text, a list of chat messages or a row of token ids. `settings` are the fields of a config's
    `generation` section, and override the policy's own for one call. A policy from ILQL samples with
    guidance, whose strength is the setting `beta`; `eval` and `next_token_logprobs` read its language model.
    """

    networks: Networks = field(repr=False)
    frozen: Params = field(repr=False)
    trained: Params = field(repr=False)
    settings: dict[str, Any] = field(default_factory=dict)
    query_length: int | None = None  # a task's fixed lengths, checked when given
    response_length: int | None = None
    seed: int = 0
    mesh: jax.sharding.Mesh | None = field(default=None, repr=False)
    layout: Layout = field(default=Layout(), repr=False)

    def __post_init__(self) -> None:
        if "critic" not in self.networks.roles:  # the method trained none, so values come from a new head
            self.networks = self.networks.with_value_head()
            self.trained = self.trained | {
                "critic": {"head": self.networks.new_head(jax.random.key(self.seed))}
            }
        self._calls = 0
        self._samplings: dict[str, Sampling] = {}
        self._respond = jax.jit(self._respond_traced, static_argnums=4)
        self._measure = jax.jit(self._measure_traced, static_argnums=(3, 4))

    @classmethod
    def from_pretrained(
        cls,
        name: Any,
        *,
        critic: Any = None,
        reference: Any = None,
        dtype: Any = "float32",
        query_length: int | None = None,
        response_length: int | None = None,
        seed: int = 0,
        nlpo: Mapping[str, Any] | None = None,
        **settings: Any,
    ) -> "Policy":
        """Loads a hub model, a folder or an export.

        Values come from `critic` (a reward model or an exported critic), else from the export's value head,
        else from a new random head. The reference is `reference`, else the model itself. With `nlpo`, the
        fields of that config section, it samples under NLPO's mask, with itself as the mask model.
        """
        networks = Networks.plan(ModelSettings(str(name), dtype), CriticSettings(name=critic and str(critic)))
        networks, source = networks.with_frozen("reference", reference).checked(), networks.source
        own = {name: x for name, x in settings.items() if not (name == "beta" and source.has_algorithm_heads)}
        sampling_for(source, **own)  # refuses a bad setting before the weights load
        if nlpo is not None and source.has_algorithm_heads:
            raise UserError(f"{name} samples with ILQL's guidance, so it cannot use NLPO's mask. Omit nlpo.")
        if nlpo is not None:
            networks = MaskedNetworks.of(networks, nlpo)
        frozen = {
            base: networks.sources[base].load(jax.eval_shape(networks.model.cast, shapes))
            for base, shapes in networks.shapes().items()
        }
        stored = source.value_head() or {}
        if source.has_algorithm_heads and critic:
            raise UserError(f"{name} is guided by its own V head, so it takes no critic.")
        if source.has_algorithm_heads:
            networks, trained = GuidedNetworks.opened(networks, stored)
        else:
            trained = {
                "critic": {} if critic else {"head": stored or networks.new_head(jax.random.key(seed))}
            }
        return cls(networks, frozen, trained, settings, query_length, response_length, seed)

    @property
    def tokenizer(self) -> Any:
        return self.networks.source.tokenizer

    def sample(
        self,
        queries: Sequence,
        partial_responses: Any = None,
        responses_per_query: int | None = None,
        sample_len: int | None = None,
        *,
        key: jax.Array | None = None,
        **settings: Any,
    ) -> Samples:
        """Continues each query, or query + partial response [batch, responses, X]. Returns the new part."""
        rows = self._queries(queries)
        partial, forced = response_ids(
            self.networks.source, partial_responses, len(rows), responses_per_query
        )
        given, task = partial.shape[-1], self.response_length
        if sample_len is None:
            sample_len = (task or self._sampling(settings).max_new_tokens) - given
        if sample_len < 1:
            raise UserError("There is nothing to sample. Give sample_len, or a longer response_length.")
        self._check_response_length(given + sample_len)
        sampling = self._sampling(settings | {"max_new_tokens": given + sample_len})
        start = self._sequences(rows, partial, forced, sampling.max_new_tokens)
        if sampling.beams > 1 and (partial != partial[:, :1]).any():
            raise UserError("The beams of a query share one partial response, but these differ.")
        sampled = self._complete(start, key, sampling, settings)
        with self._on_mesh():
            values = self._measure(self.frozen, self.trained, sampled.sequences, sampling, _values)
        s = sampled.sequences
        new = forced.sum(-1, keepdims=True) + np.arange(sample_len)
        tokens, logprobs, values, mask = (
            np.take_along_axis(x, new, -1)
            for x in hosts.fetch((s.response, sampled.logprobs, values, s.action_mask))
        )
        return Samples(np.where(mask, tokens, PAD), logprobs, np.where(mask, values, 0), mask)

    def eval(
        self,
        queries: Sequence,
        responses: Any,
        eval_fn: Callable | None = None,
        eval_inputs: Any = None,
        **settings: Any,
    ) -> Evaluation:
        """Measures given responses [batch, responses, length], at the temperature of the settings.

        `eval_fn({"value": ..., "logits": ...}, eval_inputs)` gets the model's raw logits, whole.
        """
        rows, sampling = self._queries(queries), self._sampling(settings)
        tokens, mask = response_ids(self.networks.source, responses, len(rows), None)
        self._check_response_length(mask.shape[-1])
        if not mask.size:
            raise UserError("The responses are all empty. Give [batch, responses, length] token ids.")
        sequences = self._sequences(rows, tokens, mask, mask.shape[-1])
        with self._on_mesh():
            *arrays, logits = self._measure(
                self.frozen, self.trained, sequences, sampling, _with_logits if eval_fn else _actions
            )
            values, logprobs, entropy, ref_logprobs = (np.where(mask, x, 0) for x in hosts.fetch(arrays))
            stats = (
                eval_fn({"value": jnp.asarray(values), "logits": logits}, eval_inputs) if eval_fn else None
            )
        return Evaluation(values, logprobs, entropy, ref_logprobs, mask, stats)

    def generate(
        self,
        prompts: Sequence,
        *,
        responses_per_prompt: int = 1,
        max_prompt_length: int | None = None,
        truncation_side: str = "left",
        key: jax.Array | None = None,
        **settings: Any,
    ) -> Generation:
        """Texts in, texts out. A prompt beyond `max_prompt_length` or `query_length` is cut and counted."""
        if truncation_side not in ("left", "right"):
            raise UserError(f"truncation_side is {truncation_side!r}. Choose 'left' or 'right'.")
        rows, limit = query_ids(self.networks.source, prompts), max_prompt_length or self.query_length
        if limit and (cut := sum(len(row) > limit for row in rows)):
            log.warning(f"{cut} of {len(rows)} prompts were cut to {limit} tokens on the {truncation_side}.")
            queries = zip(prompts, rows, strict=True)
            rows = [cut_query(self.networks.source, *query, limit, truncation_side) for query in queries]
        sampling = self._sampling(settings)
        empty = response_ids(self.networks.source, None, len(rows), responses_per_prompt)
        start = self._sequences(rows, *empty, sampling.max_new_tokens)
        sampled = self._complete(start, key, sampling, settings)
        s, logprobs = hosts.fetch((sampled.sequences, sampled.logprobs))
        texts, _ = texts_of(s.response, s.response_mask, self.tokenizer, sampling)
        grouped = [texts[i : i + responses_per_prompt] for i in range(0, len(texts), responses_per_prompt)]
        return Generation(grouped, np.where(s.response_mask, s.response, PAD), logprobs, s.response_mask)

    def episodes(
        self,
        prompts: Sequence,
        *,
        tools: Sequence[Callable] = (),
        environment_factory: Any = None,
        responses_per_prompt: int = 1,
        key: jax.Array | None = None,
        **settings: Any,
    ) -> list[list[Transcript]]:
        """Runs episodes, [prompts][responses]. A prompt is a text, a chat, or a row for `reset`.

        `settings` may also hold the limits of a config's `environment` section.
        """
        limits = {name: settings.pop(name) for name in LIMITS if name in settings}
        environment = EnvironmentSettings(tuple(tools), environment_factory, **limits)
        for name, value in limits.items():
            declared(EnvironmentSettings)[name].check(name, value)
        sampling, count = self._sampling(settings), responses_per_prompt
        rows = [x if isinstance(x, Mapping) else {"prompt": x} for x in prompts]
        where, episodes = (
            [f"prompts[{i}]" for i in range(len(rows))],
            Episodes.of(self.networks.source, environment, sampling),
        )
        with self._on_mesh():
            params = params_of(self.networks.roles, "policy", self.frozen, self.trained)
            guidance = self.networks.steering(self.trained, (self.settings | settings).get("beta"))
            sampler = Sampler(
                self.networks.model, params, sampling, Passes.sample_rows, guidance, self.layout
            )
            numbers = np.arange(len(rows)) + len(rows) * jax.process_index()
            found = episodes.run(sampler, rows, where, numbers, self._key(key), count)[1].transcripts or ()
        return [list(found[i : i + count]) for i in range(0, len(found), count)]

    def best_of_n(self, prompts: Sequence, reward: Callable, n: int, **options: Any) -> BestOfN:
        """The best of n samples for each prompt, by a reward with TRL's calling convention.

        `options` are those of `generate`.
        """
        generated = self.generate(prompts, responses_per_prompt=n, **options)
        texts = [text for group in generated.texts for text in group]
        owners = [i // n for i in range(len(texts))]
        ids = [row[row != PAD].tolist() for row in generated.tokens.reshape(len(texts), -1)]
        rows, where = [{"prompt": prompts[i]} for i in owners], [f"prompts[{i}]" for i in owners]
        batch = Completions(rows, where, texts, ids, continuations(texts, ids, self.tokenizer))
        with self._on_mesh():
            rewards = score(
                [Reward("reward", reward)], batch, generated.tokens.shape[-1], TrainerState()
            ).total
        best = best_of(rewards, n)
        return BestOfN([texts[i] for i in best], rewards[best], best_of_n_kl(n))

    def next_token_logprobs(
        self, queries: Sequence, partial_responses: Any = None, **settings: Any
    ) -> np.ndarray:
        """The policy's distribution after each query, or query + partial response. [batch, responses, V]."""
        rows = self._queries(queries)
        partial = response_ids(self.networks.source, partial_responses, len(rows), None)
        tokens, mask = (np.pad(x, ((0, 0), (0, 0), (0, 1))) for x in partial)  # a slot for the next token
        sequences = self._sequences(rows, tokens, mask, mask.shape[-1])
        with self._on_mesh():
            sampling = self._sampling(settings)
            return hosts.fetch(self._measure(self.frozen, self.trained, sequences, sampling, _next_token))

    # Jitted

    def _respond_traced(
        self,
        frozen: Params,
        trained: Params,
        start: Sequences,
        key: jax.Array,
        sampling: Sampling,
        guidance: LogitsProcessor | None,
    ) -> Sampled:
        params = params_of(self.networks.roles, "policy", frozen, trained)
        sizes: dict[str, Any] = {"microbatch_size": Passes.sample_rows, "layout": self.layout}
        return functional.sample(
            self.networks.model, params, start, key, sampling, steering=guidance, **sizes
        )

    def _measure_traced(
        self, frozen: Params, trained: Params, sequences: Sequences, sampling: Sampling, read: Callable
    ) -> Any:
        passes = Passes(self.networks)

        def one_pass(part: Experience) -> Any:
            return read(passes.forward(frozen, trained, part, sampling), part.sequences, sampling)

        return passes.map(one_pass, Experience(sequences))

    # From what users pass to arrays

    def _on_mesh(self) -> Any:
        return jax.set_mesh(self.mesh) if self.mesh else contextlib.nullcontext()

    def _key(self, key: jax.Array | int | None) -> jax.Array:
        if isinstance(key, int):
            return jax.random.key(key)
        self._calls += key is None
        return jax.random.fold_in(jax.random.key(self.seed), self._calls) if key is None else key

    def _complete(self, start: Sequences, key: Any, sampling: Sampling, settings: dict[str, Any]) -> Sampled:
        with self._on_mesh():
            guidance = self.networks.steering(self.trained, (self.settings | settings).get("beta"))
            return self._respond(self.frozen, self.trained, start, self._key(key), sampling, guidance)

    def _sampling(self, settings: dict[str, Any]) -> Sampling:
        merged = (
            {"max_new_tokens": self.response_length or Sampling.max_new_tokens} | self.settings | settings
        )
        if "beta" in merged and isinstance(self.networks, GuidedNetworks):
            del merged["beta"]
        if (key := repr(sorted(merged.items()))) not in self._samplings:  # stop strings take time to prepare
            self._samplings[key] = sampling_for(self.networks.source, **merged)
        return self._samplings[key]

    def _queries(self, queries: Any) -> list[list[int]]:
        """An array must have the task's width; texts and lists may be shorter."""
        rows, task = query_ids(self.networks.source, queries), self.query_length
        width = queries.shape[-1] if getattr(queries, "ndim", 0) == 2 else max(task or 0, *map(len, rows))
        if task and width != task:
            raise UserError(f"The queries are {width} tokens long, but the task's query_length is {task}.")
        return rows

    def _check_response_length(self, length: int) -> None:
        if (task := self.response_length) not in (None, length):
            raise UserError(
                f"The responses are {length} tokens long, but the task's response_length is {task}."
            )

    def _sequences(self, rows: list[list[int]], tokens: Any, mask: Any, length: int) -> Sequences:
        return Sequences(*padded_prompts(self.networks.roles, rows, length), tokens, mask, mask)


def _values(now: Forward, sequences: Sequences, sampling: Sampling) -> jax.Array:
    return now.values


def _actions(now: Forward, sequences: Sequences, sampling: Sampling) -> tuple:
    return now.values, now.logprobs, now.entropy, now.ref_logprobs, None


def _with_logits(now: Forward, sequences: Sequences, sampling: Sampling) -> tuple:
    logits = select(sequences.response_mask[..., None], now.raw_logits(now.hidden()))
    return *_actions(now, sequences, sampling)[:-1], logits


def _next_token(now: Forward, sequences: Sequences, sampling: Sampling) -> jax.Array:
    slot = sequences.response_mask.sum(-1)
    hidden = jnp.take_along_axis(now.hidden(), slot[..., None, None], axis=2)[:, :, 0]
    return jax.nn.log_softmax(sampling.policy_logits(now.raw_logits(hidden), slot))
