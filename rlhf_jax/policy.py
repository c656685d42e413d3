"""`Policy` samples and scores responses interactively. Its methods take lists and return NumPy arrays."""

import contextlib
import dataclasses
import logging
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from rlhf_jax.algorithms import ilql, nlpo
from rlhf_jax.arrays.batch import Experience, Sequences
from rlhf_jax.arrays.buckets import bucket, power_of_two, split_by_length
from rlhf_jax.arrays.masking import select
from rlhf_jax.arrays.microbatches import Microbatch, Microbatcher, Schedule, TypicalLengths, map_microbatches
from rlhf_jax.core.roles import TARGET, Forward, padded_prompts
from rlhf_jax.data.images import images_of
from rlhf_jax.data.tokens import PAD, Query, read_queries, response_ids
from rlhf_jax.episodes.environments import LIMITS, EnvironmentSettings
from rlhf_jax.episodes.run import Episodes
from rlhf_jax.errors import UserError
from rlhf_jax.hf.pretrained import Pretrained
from rlhf_jax.logprobs import best_of_n_kl, token_logprobs
from rlhf_jax.models.architecture import Params
from rlhf_jax.models.protocol import costs_of
from rlhf_jax.networks import CriticSettings, ModelSettings, Networks
from rlhf_jax.parallel import hosts
from rlhf_jax.rewards.scoring import Completions, Reward, TrainerState, Transcript, best_of, score
from rlhf_jax.sampling.rules import Sampling
from rlhf_jax.sampling.sampler import Layout, PolicyWeights, Sampler, continuations, texts_of
from rlhf_jax.sampling.settings import sampling_for
from rlhf_jax.settings import declared, from_dict

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

MICROBATCH_SIZE = 64  # a forward pass may need the memory of this many responses of full length per device

T = TypeVar("T")
Read = Callable[[Forward, Sequences, Sampling], T]  # takes arrays from the outputs of a forward pass

log = logging.getLogger("rlhf_jax")


class Samples(NamedTuple):
    """Each array is [batch, responses, length]. After a stop token, `tokens` is -1 and other arrays are 0."""

    tokens: np.ndarray
    logprobs: np.ndarray  # under the sampling distribution, after filters such as top-k and top-p
    values: np.ndarray  # the critic's value of the state before each token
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
    kl_bound: float  # an upper bound on KL(best-of-n || policy), in nats


@dataclass
class Policy:
    """A policy with its critic and reference model. Get one from `from_pretrained` or `train(...).policy`.

    A query is a text, a list of chat messages with any image parts, or a row of token ids. Methods accept the
    fields of a config's `generation` section as keyword `settings`, which override the policy's defaults.

    An ILQL policy samples with guidance from its Q heads, whose strength is the setting `beta`. `eval` and
    `next_token_logprobs` use its language model without that guidance.
    """

    networks: Networks = field(repr=False)
    frozen: Params = field(repr=False)
    trained: Params = field(repr=False)
    settings: dict[str, Any] = field(default_factory=dict)
    # Optional fixed lengths in tokens, which the given queries and responses are checked against.
    query_length: int | None = None
    response_length: int | None = None
    seed: int = 0
    mesh: jax.sharding.Mesh | None = field(default=None, repr=False)
    layout: Layout = field(default=Layout(), repr=False)
    # If training held no reference model, the hash of the checkpoint from which `eval` loads it.
    unloaded_reference: str | None = field(default=None, repr=False)

    def __post_init__(self) -> None:
        if "critic" not in self.networks.roles:  # the algorithm trained no critic, so add a new value head
            self.networks = self.networks.with_value_head()
            self.trained = self.trained | {"critic": _value_head(self.networks, self.seed)}
        self._calls = 0
        self._samplers: dict[str, Sampler] = {}
        self._microbatchers: dict[tuple[int, ...], Microbatcher] = {}
        self._forward = jax.jit(self._forward_traced, static_argnums=(4, 5))
        processor = self.networks.processor_shapes
        self._processor_options = processor.options if processor else ()

    @classmethod
    def from_pretrained(
        cls,
        name: str | os.PathLike,
        *,
        critic: str | os.PathLike | None = None,
        reference: str | os.PathLike | None = None,
        dtype: Any = "float32",
        quantize: str | None = None,
        query_length: int | None = None,
        response_length: int | None = None,
        seed: int = 0,
        nlpo: Mapping[str, Any] | None = None,
        **settings: Any,
    ) -> "Policy":
        """Loads a hub model, a local folder or a model exported by this library.

        Values come from `critic` (a reward model or an exported critic), else from the exported value head,
        else from a new random head. The reference model is `reference`, or by default the loaded model
        itself. `dtype` and `quantize` are as in a config's `model` section.

        `nlpo` takes the fields of a config's `nlpo` section. If it is given, the policy samples under NLPO's
        token mask, computed from the policy's own logits.
        """
        declared(ModelSettings)["quantize"].check("quantize", quantize)
        # As in a run that trains the vision tower, each network runs its own if they differ.
        towers_differ = reference and Pretrained(str(name)).has_other_tower_than(Pretrained(str(reference)))
        model = ModelSettings(str(name), dtype=dtype, quantize=quantize, train_vision=bool(towers_differ))
        networks = Networks.of_policy(model, CriticSettings(name=str(critic) if critic else None))
        if networks.source.has_algorithm_heads:
            networks = _guided(networks, has_critic=bool(critic), has_mask=nlpo is not None)
        elif nlpo is not None:
            networks = _masked(networks, nlpo)
        networks = networks.with_frozen("reference", reference)
        policy = cls(networks, {}, {}, settings, query_length, response_length, seed)
        policy._sampler({})  # refuses a bad setting before the weights load
        for base, shapes in networks.untrained_shapes.items():
            policy.frozen[base] = networks.sources[base].load(shapes)
        if not critic:
            policy.trained["critic"] = _value_head(networks, seed)
        if networks.initial_target:
            policy.trained[TARGET] = networks.initial_target(policy.trained)
        return policy

    @property
    def tokenizer(self) -> "PreTrainedTokenizerBase":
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
        """Samples a continuation of each query, and returns only the new tokens.

        `partial_responses` [batch, responses, length] optionally gives the start of each response.
        """
        rows = self._queries(queries)
        source = self.networks.source
        partial, forced = response_ids(source, partial_responses, len(rows), responses_per_query)
        given, task = partial.shape[-1], self.response_length
        if sample_len is None:
            sample_len = (task or self._sampler(settings).sampling.max_new_tokens) - given
        if sample_len < 1:
            raise UserError("There is nothing to sample. Give sample_len, or a longer response_length.")
        self._check_response_length(given + sample_len)
        settings |= {"max_new_tokens": given + sample_len}
        sampling = self._sampler(settings).sampling
        if sampling.beams > 1 and (partial != partial[:, :1]).any():
            raise UserError("The beams of a query share one partial response, but these differ.")
        tokens, logprobs, mask = self._complete(rows, partial, forced, key, settings)
        values = hosts.fetch(self._measure(_values, rows, tokens, mask, sampling))
        new = forced.sum(-1, keepdims=True) + np.arange(sample_len)
        tokens, logprobs, values, mask = (
            np.take_along_axis(x, new, -1) for x in (tokens, logprobs, values, mask)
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
        """Returns values, log-probs and entropies of given responses [batch, responses, length].

        Log-probs and entropies use the sampling temperature. If `eval_fn` is given, it is called as
        `eval_fn({"value": ..., "logits": ...}, eval_inputs)`, with the raw logits over the whole vocabulary.
        """
        rows, sampling = self._queries(queries), self._sampler(settings).sampling
        tokens, mask = response_ids(self.networks.source, responses, len(rows), None)
        self._check_response_length(mask.shape[-1])
        if not mask.size:
            raise UserError("The responses are all empty. Give [batch, responses, length] token ids.")
        if self.unloaded_reference:
            with self._on_mesh():
                self.frozen = self.networks.with_initial_weights(self.frozen, self.unloaded_reference)
            self.unloaded_reference = None
        read = _with_logits if eval_fn else _token_outputs
        *arrays, logits = self._measure(read, rows, tokens, mask, sampling)
        values, logprobs, entropy, ref_logprobs = (
            np.where(mask, x[..., : mask.shape[-1]], 0) for x in hosts.fetch(arrays)
        )
        with self._on_mesh():
            stats = eval_fn and eval_fn({"value": jnp.asarray(values), "logits": logits}, eval_inputs)
        return Evaluation(values, logprobs, entropy, ref_logprobs, mask, stats)

    def likelihood(self, queries: Sequence, responses: Sequence) -> tuple[np.ndarray, np.ndarray]:
        """Returns the raw log-prob of one response (a list of ids) per query, and whether it is greedy."""
        rows = self._queries(queries)
        tokens, mask = response_ids(self.networks.source, [[ids] for ids in responses], len(rows), 1)
        logprobs, misses = hosts.fetch(self._measure(_likelihood, rows, tokens, mask, Sampling()))
        return logprobs[:, 0], misses[:, 0] == 0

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
        """Generates texts. A prompt longer than `max_prompt_length` or `query_length` is truncated."""
        if truncation_side not in ("left", "right"):
            raise UserError(f"truncation_side is {truncation_side!r}. Choose 'left' or 'right'.")
        rows, limit = read_queries(self.networks.source, prompts), max_prompt_length or self.query_length
        if limit and (cut := sum(len(row.ids) > limit for row in rows)):
            log.warning(f"{cut} of {len(rows)} prompts were cut to {limit} tokens on the {truncation_side}.")
            rows = [row.cut(self.networks.source, limit, truncation_side) for row in rows]
        sampling = self._sampler(settings).sampling
        empty = response_ids(self.networks.source, None, len(rows), responses_per_prompt)
        tokens, logprobs, mask = self._complete(rows, *empty, key, settings)
        texts, _ = texts_of(tokens, mask, self.tokenizer, sampling)
        grouped = [texts[i : i + responses_per_prompt] for i in range(0, len(texts), responses_per_prompt)]
        return Generation(grouped, np.where(mask, tokens, PAD), logprobs, mask)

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
        """Runs multi-turn episodes, and returns their transcripts, indexed [prompt][response].

        A prompt is a text, a chat, or a data row for the environment's `reset`. `settings` may also hold the
        limits from a config's `environment` section.
        """
        limits = {name: settings.pop(name) for name in LIMITS if name in settings}
        environment = EnvironmentSettings(tuple(tools), environment_factory, **limits)
        for name, value in limits.items():
            declared(EnvironmentSettings)[name].check(name, value)
        sampler, count = self._sampler(settings), responses_per_prompt
        episodes = Episodes.of(self.networks.source, environment, sampler.sampling)
        rows = [x if isinstance(x, Mapping) else {"prompt": x} for x in prompts]
        where = [f"prompts[{i}]" for i in range(len(rows))]
        numbers = np.arange(len(rows)) + len(rows) * jax.process_index()
        with self._on_mesh():
            _, completions = episodes.run(
                sampler, self._weights(settings), rows, where, numbers, self._key(key), count
            )
        transcripts = list(completions.transcripts or ())
        return [transcripts[i : i + count] for i in range(0, len(transcripts), count)]

    def best_of_n(self, prompts: Sequence, reward: Callable, n: int, **options: Any) -> BestOfN:
        """Returns the best of n samples for each prompt, ranked by a TRL-style reward function.

        `options` are passed to `generate`.
        """
        queries = read_queries(self.networks.source, prompts)
        generated = self.generate(queries, responses_per_prompt=n, **options)
        texts = [text for group in generated.texts for text in group]
        owners = [i // n for i in range(len(texts))]
        ids = [row[row != PAD].tolist() for row in generated.tokens.reshape(len(texts), -1)]
        rows, where = [{"prompt": prompts[i]} for i in owners], [f"prompts[{i}]" for i in owners]
        if any(images := [images_of(x.chat) for x in queries]):
            rows = [row | {"images": images[i]} for row, i in zip(rows, owners, strict=True)]
        batch = Completions(rows, where, texts, ids, continuations(texts, ids, self.tokenizer))
        width = generated.tokens.shape[-1]
        with self._on_mesh():
            rewards = score([Reward("reward", reward)], batch, width, TrainerState()).total
        best = best_of(rewards, n)
        return BestOfN([texts[i] for i in best], rewards[best], best_of_n_kl(n))

    def next_token_logprobs(
        self, queries: Sequence, partial_responses: Any = None, **settings: Any
    ) -> np.ndarray:
        """Returns next-token log-probs [batch, responses, V] after each query and any partial response."""
        rows = self._queries(queries)
        partial = response_ids(self.networks.source, partial_responses, len(rows), None)
        tokens, mask = (np.pad(x, ((0, 0), (0, 0), (0, 1))) for x in partial)  # room for the next token
        return hosts.fetch(self._measure(_next_token, rows, tokens, mask, self._sampler(settings).sampling))

    # Running the models

    def _complete(
        self,
        queries: list[Query],
        partial: np.ndarray,
        forced: np.ndarray,
        key: jax.Array | None,
        settings: dict[str, Any],
    ) -> tuple[np.ndarray, ...]:
        """Completes the `partial` responses. Returns the whole responses' tokens, log-probs and mask.

        Queries of very different lengths are sampled separately. A response's randomness depends on its
        query's index, so that does not change the samples.
        """
        sampler, key, outputs = self._sampler(settings), self._key(key), []
        length, lengths = sampler.sampling.max_new_tokens, np.array([len(x.ids) for x in queries])
        with self._on_mesh():
            parts = split_by_length(lengths, call_cost=length * costs_of(sampler.model).overhead)
            for part in parts:
                rows = np.resize(part, min(power_of_two(len(part)), len(queries)))
                start = self._sequences([queries[i] for i in rows], partial[rows], forced[rows], length)
                s, logprobs, *_ = sampler.generate(self._weights(settings), start, rows, key)
                outputs.append([x[: len(part)] for x in hosts.fetch((s.response, logprobs, s.response_mask))])
        order = np.argsort(np.concatenate(parts))
        return tuple(np.concatenate(x)[order] for x in zip(*outputs, strict=True))

    def _measure(
        self,
        read: Read[T],
        queries: list[Query],
        tokens: np.ndarray,
        mask: np.ndarray,
        sampling: Sampling,
    ) -> T:
        """Returns what `read` takes from a forward pass. Its responses may be padded beyond `tokens`."""
        length, rounded = mask.shape[-1], bucket(mask.shape[-1])
        # Logits are too large to pad, and padding must not exceed the context.
        longest = max(len(x.ids) for x in queries)
        if read is not _with_logits and longest + rounded <= self.networks.roles.max_positions:
            tokens, mask = (np.pad(x, ((0, 0), (0, 0), (0, rounded - length))) for x in (tokens, mask))
        with self._on_mesh():
            sequences = self._sequences(queries, tokens, mask, mask.shape[-1])
            schedule = self._microbatcher(sequences).schedule(sequences)
            return self._forward(self.frozen, self.trained, sequences, schedule, sampling, read)

    def _microbatcher(self, s: Sequences) -> Microbatcher:
        """Returns a microbatcher for rows of about the mean lengths in `s`. Similar batches get the same."""
        means = tuple(power_of_two(int(x.sum(-1).mean())) for x in (s.prompt_mask, s.response_mask))
        if means not in self._microbatchers:
            prompts, responses = np.outer(means, [0.5, 0.75, 1]).astype(int)
            lengths = TypicalLengths(np.maximum(prompts, 1), responses[:, None])
            costs = costs_of(*(role.model for role in self.networks.roles.values()))
            self._microbatchers[means] = Microbatcher(MICROBATCH_SIZE, costs, lengths)
        return self._microbatchers[means]

    def _forward_traced(
        self,
        frozen: Params,
        trained: Params,
        sequences: Sequences,
        schedule: Schedule,
        sampling: Sampling,
        read: Read[T],
    ) -> T:
        roles = self.networks.roles

        def one_pass(microbatch: Microbatch) -> T:
            part = microbatch.inputs(microbatch.take(sequences))
            return read(roles.forward(roles, frozen, trained, Experience(part), sampling), part, sampling)

        return map_microbatches(one_pass, schedule)

    # Helpers that turn the user's arguments into arrays and samplers

    def _on_mesh(self) -> contextlib.AbstractContextManager:
        return jax.set_mesh(self.mesh) if self.mesh else contextlib.nullcontext()

    def _key(self, key: jax.Array | int | None) -> jax.Array:
        if isinstance(key, int):
            return jax.random.key(key)
        self._calls += key is None
        return jax.random.fold_in(jax.random.key(self.seed), self._calls) if key is None else key

    def _weights(self, settings: dict[str, Any]) -> PolicyWeights:
        settings = self.settings | settings
        options = {name: settings[name] for name in self._processor_options if settings.get(name) is not None}
        return self.networks.roles.policy(self.frozen, self.trained, training=False, **options)

    def _sampler(self, settings: dict[str, Any]) -> Sampler:
        """Returns the sampler for one call's settings. It is cached, so that it compiles only once."""
        defaults = {"max_new_tokens": self.response_length or Sampling.max_new_tokens}
        settings = defaults | self.settings | settings
        settings = {name: x for name, x in settings.items() if name not in self._processor_options}
        if (key := repr(sorted(settings.items()))) not in self._samplers:
            sampling = sampling_for(self.networks.source, **settings)
            self._samplers[key] = Sampler(self.networks.model, sampling, layout=self.layout)
        return self._samplers[key]

    def _queries(self, queries: Any) -> list[Query]:
        """Tokenizes the queries. Raises if one exceeds `query_length`, or if an array has another width."""
        rows, task = read_queries(self.networks.source, queries), self.query_length
        lengths = [len(x.ids) for x in rows]
        width = queries.shape[-1] if getattr(queries, "ndim", 0) == 2 else max(task or 0, *lengths)
        if task and width != task:
            raise UserError(f"The queries are {width} tokens long, but the task's query_length is {task}.")
        return rows

    def _check_response_length(self, length: int) -> None:
        if (task := self.response_length) not in (None, length):
            raise UserError(
                f"The responses are {length} tokens long, but the task's response_length is {task}."
            )

    def _sequences(self, rows: list[Query], tokens: np.ndarray, mask: np.ndarray, length: int) -> Sequences:
        prompts = padded_prompts(self.networks.roles, [x.ids for x in rows], length)
        if any(images := [images_of(x.chat) for x in rows]):
            prompts = self.networks.images(prompts, images, ["A query"] * len(rows))
        return prompts.replace(response=tokens, response_mask=mask, action_mask=mask)


def _value_head(networks: Networks, seed: int) -> Params:
    """Returns the critic's weights: the head that was exported with the model, or else a new one."""
    new_head = networks.roles["critic"].new_head
    assert new_head is not None
    return {"head": networks.source.value_head() if networks.keeps_head else new_head(jax.random.key(seed))}


def _guided(plain: Networks, *, has_critic: bool, has_mask: bool) -> Networks:
    """Returns networks that sample with ILQL's guidance, for a checkpoint trained with ILQL."""
    if has_mask:
        raise UserError(
            f"{plain.source.name} samples with ILQL's guidance, so it cannot use NLPO's mask. Omit nlpo."
        )
    if has_critic:
        raise UserError(f"{plain.source.name} is guided by its own V head, so it takes no critic.")
    return ilql.networks(plain.settings, None, ilql.settings_of(plain.source.side("value_head")))


def _masked(plain: Networks, fields: Mapping[str, Any]) -> Networks:
    """Returns networks that sample under NLPO's token mask, computed from the policy's own logits."""
    settings = from_dict(nlpo.MaskSettings, fields, "nlpo")
    return nlpo.with_mask(plain, dataclasses.replace(settings, mask_evaluation=True))


def _values(now: Forward, sequences: Sequences, sampling: Sampling) -> jax.Array:
    return now.values


def _token_outputs(now: Forward, sequences: Sequences, sampling: Sampling) -> tuple:
    return now.values, now.logprobs, now.entropy, now.ref_logprobs, None


def _with_logits(now: Forward, sequences: Sequences, sampling: Sampling) -> tuple:
    logits = select(sequences.response_mask[..., None], now.raw_logits(now.hidden()))
    return *_token_outputs(now, sequences, sampling)[:-1], logits


def _likelihood(now: Forward, sequences: Sequences, sampling: Sampling) -> tuple[jax.Array, ...]:
    def per_token(logits: jax.Array, tokens: jax.Array) -> tuple[jax.Array, jax.Array]:
        return token_logprobs(logits, tokens), (logits.argmax(-1) != tokens).astype(jnp.float32)

    outputs = now.map_logits(per_token, ["policy"], sequences.response)
    return tuple(select(sequences.response_mask, x).sum(-1) for x in outputs)


def _next_token(now: Forward, sequences: Sequences, sampling: Sampling) -> jax.Array:
    slot = sequences.response_mask.sum(-1)
    hidden = jnp.take_along_axis(now.hidden(), slot[..., None, None], axis=2)[:, :, 0]
    return jax.nn.log_softmax(sampling.policy_logits(now.raw_logits(hidden), slot))
