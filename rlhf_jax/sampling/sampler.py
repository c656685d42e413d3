"""`Sampler` turns prompts into responses. Training, evaluation and inference all use it."""

import contextlib
import functools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from rlhf_jax.arrays.batch import Sequences, per_prompt
from rlhf_jax.arrays.chunks import cut_groups, join_groups, map_rows
from rlhf_jax.arrays.packing import by_device
from rlhf_jax.errors import UserError
from rlhf_jax.models.architecture import Params
from rlhf_jax.models.protocol import Model
from rlhf_jax.parallel import sharding
from rlhf_jax.sampling import beams, decode
from rlhf_jax.sampling.decode import Decoder, ForcedTokens, LogitsProcessor, Request, Sampled
from rlhf_jax.sampling.rules import Sampling

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

T = TypeVar("T")
MAX_RESPONSES_PER_ROW = 4
# A second prompt width compiles the sampler twice over, so it must be this many tokens narrower than the
# first, and make sampling this many times as fast.
MIN_NARROWING, MIN_SPEEDUP = 256, 1.25


class PolicyWeights(NamedTuple):
    """The policy's parameters, and any logits processor to sample with."""

    params: Params
    processor: LogitsProcessor | None = None


@dataclass(frozen=True)
class Layout:
    """How the weights are sharded and fused for sampling. The default needs no more memory than training.

    The weights are resharded once per rollout, so no decoding step moves them between devices.
    """

    # How many devices each weight matrix is split over. 1 replicates the weights; None splits as in training.
    tensor: int | None = None
    merge: bool = False  # merge the LoRA adapters into a copy of the base weights
    # Concatenate matrices that share an input, such as Q, K and V. Saves kernel launches but needs a copy.
    join: bool = False

    @property
    def mesh_shape(self) -> tuple[int, ...]:
        """The (data, fsdp, tensor) shape of the device mesh for decoding.

        The shape differs from the current mesh's only if decoding needs a different tensor parallelism.
        """
        data, fsdp, tensor = sharding.current_shape()
        wanted = self.tensor or fsdp * tensor
        return (data, fsdp, tensor) if wanted == tensor else (data * fsdp * tensor // wanted, 1, wanted)

    @contextlib.contextmanager
    def placed(self, weights: T) -> Iterator[T]:
        """Activates the decoding mesh and yields the weights on it, so they are not resharded per call."""
        with contextlib.ExitStack() as stack:
            if not (mesh := jax.sharding.get_mesh()).empty:
                stack.enter_context(jax.set_mesh(sharding.mesh_of(mesh.devices, self.mesh_shape)))
            yield jax.tree.map(sharding.resharded, weights, sharding.tree_shardings(weights, without="fsdp"))


@dataclass(frozen=True)
class Sampler:
    """A model with its sampling settings and sizes. It is hashable, and holds no weights."""

    model: Model
    sampling: Sampling
    max_rows: int = 64  # responses or beams that a device decodes at a time
    layout: Layout = Layout()
    # If set, prompts are cut to this width, and the few longer ones are sampled separately at full width.
    usual_width: int | None = None
    # True to return the encoder's output, which a forward pass can reuse if the encoder is frozen.
    keeps_encoding: bool = False
    likeliest: int = 0  # how many of the likeliest tokens to record at each position

    @functools.cached_property
    def generate(self) -> jax.stages.Wrapped:
        """The jitted version of `sample`."""
        return jax.jit(self.sample)

    def sample(self, policy: PolicyWeights, prompts: Sequences, rows: jax.Array, key: jax.Array) -> Sampled:
        """Samples G responses for each of B prompts. Any tokens in `prompts.response` are forced prefixes.

        A response's randomness depends only on `key`, its prompt's index in `rows` and its place in the
        group. Forced tokens count towards both `min_new_tokens` and `max_new_tokens`.
        """
        group = prompts.response.shape[1]
        if group > self.sampling.beams > 1:
            raise UserError(
                f"{self.sampling.beams} beams cannot give {group} responses per prompt. Raise `beams`."
            )
        if self.sampling.beams > 1 and policy.processor and policy.processor.masks_tokens:
            raise UserError(
                f"beams is {self.sampling.beams}, but beam search cannot apply a token mask. Use 1."
            )
        self.model.check_length(prompts.prompt.shape[1], self.sampling.max_new_tokens)
        policy, prompts = self.decoding_weights(policy), self.model.typed(prompts)
        keys = decode.row_keys(key, rows, group)
        if self.layout.mesh_shape == sharding.current_shape():
            sampled = self._sample_by_width(policy, prompts, keys)
        else:
            # Decoding uses a different mesh. The prompts and samples are small, so they cross it replicated.
            policy = sharding.to_mesh(policy, self.layout.mesh_shape)
            prompts, keys = sharding.replicate((prompts, keys))
            with sharding.abstract_mesh(self.layout.mesh_shape):
                sampled = sharding.replicate(self._sample_by_width(policy, prompts, keys))
            sampled = sharding.constrain_rows(sampled)
        if prompts.prompt_types is None:
            return sampled
        # Every response token gets the token type id of the last token of its prompt.
        types = jnp.broadcast_to(prompts.prompt_types[:, -1, None, None], sampled.logprobs.shape)
        return sampled._replace(sequences=sampled.sequences.replace(response_types=types))

    def _sample_by_width(self, policy: PolicyWeights, prompts: Sequences, keys: jax.Array) -> Sampled:
        """Samples all prompts at `usual_width`, and then samples again any that did not fit that width."""
        policy, (batch, full_width), group = _gathered(policy), prompts.prompt.shape, keys.shape[1]
        if (width := self.usual_width) is None or width >= full_width:
            return self._sample_in_chunks(policy, prompts, keys)
        narrow = jax.tree.map_with_path(lambda path, x: x[:, -width:] if per_prompt(path) else x, prompts)
        sampled = self._sample_in_chunks(policy, narrow, keys)
        whole = {name: x for name, x in vars(prompts).items() if name.startswith("prompt")}
        sampled = sampled._replace(sequences=sampled.sequences.replace(**whole))

        # A pass at full width takes as many prompts as fit in the KV cache of a chunk of the usual width.
        in_chunk = min(batch, self.max_rows * sharding.axis_size(sharding.ROWS) // group)
        responses = group * self.sampling.max_new_tokens
        count = max(in_chunk * (width + responses) // (full_width + responses), 1)
        is_long = prompts.prompt_mask[:, :-width].any(-1)
        passes = jnp.flatnonzero(is_long, size=batch + -batch % count, fill_value=batch).reshape(-1, count)

        def sample_long(number: jax.Array, sampled: Sampled) -> Sampled:
            rows = passes[number]  # an out-of-range index repeats the last prompt, and drops its result
            inputs = jax.tree.map(lambda x: x[jnp.minimum(rows, batch - 1)], (prompts, keys))
            again = self._sample_in_chunks(policy, *inputs)
            return jax.tree.map(lambda x, new: x.at[rows].set(new, mode="drop"), sampled, again)

        sampled = jax.lax.fori_loop(0, (is_long.sum() + count - 1) // count, sample_long, sampled)
        return sharding.constrain_rows(sampled)

    def _sample_in_chunks(self, policy: PolicyWeights, prompts: Sequences, keys: jax.Array) -> Sampled:
        """Samples in chunks of prompts, sized so that each chunk's keys and values fit in memory."""
        sampling = self.sampling

        def sample_chunk(chunk: tuple[Sequences, jax.Array]) -> Sampled:
            prompts, keys = chunk
            decoder = self.decoder(policy, prompts)
            forced = ForcedTokens.of(prompts, sampling.max_new_tokens)
            state = decode.initial_state(decoder, sampling, self.likeliest)
            state = decode.decode(decoder, state, forced, keys, sampling)
            sampled = decode.result(prompts, state.outputs, state.lengths, state.finished, forced.mask)
            if not self.keeps_encoding or self.usual_width:
                return sampled
            # XLA merges this call of the encoder with the identical one in the prefill.
            activations = self.model.for_decoding().frozen_activations(policy.params, sampled.sequences)
            return sampled._replace(activations=activations)

        def search_chunk(prompts: Sequences) -> Sampled:
            return beams.search(self.decoder(policy, prompts), prompts, sampling)

        # A prompt's beams are ranked against each other, so they must all be in the same chunk.
        if sampling.beams > 1:
            return map_rows(search_chunk, prompts, max(self.max_rows // sampling.beams, 1))
        limit = queue_length(sampling, self.max_rows, prompts.prompt.shape[1], keys.shape[1])
        chunks = cut_groups((prompts, keys), keys.shape, limit)
        return join_groups(jax.lax.map(sample_chunk, chunks), keys.shape, limit)

    def decoding_weights(self, policy: PolicyWeights) -> PolicyWeights:
        """Casts the weights to the compute dtype. Also merges LoRA and fuses matrices if `layout` says so."""
        layout = self.layout
        convert = functools.partial(self.model.decoding_weights, merge=layout.merge, join=layout.join)
        processor = policy.processor and policy.processor.for_decoding(policy.params, convert)
        return PolicyWeights(convert(policy.params), processor)

    def decoder(self, policy: PolicyWeights, prompts: Sequences) -> Decoder:
        """Prefills the prompts, and returns a `Decoder` for their responses.

        If a device has more than `max_rows` responses, the extra ones wait until a KV cache row is free.
        """
        group = prompts.response.shape[1]
        devices, responses = by_device(prompts.response_mask.any(-1)).shape
        if self.sampling.beams > 1:
            request = Request(prompts, self.sampling.beams, self.sampling)
        else:
            cache_rows = devices * self.max_rows if responses > self.max_rows else None
            request = Request(prompts, group, self.sampling, cache_rows)
        make_decoder = policy.processor.decoder if policy.processor else decode.model_decoder
        return make_decoder(self.model.for_decoding(), policy.params, request)


def usual_width(lengths: np.ndarray, batch: int, response_tokens: int) -> int | None:
    """Returns the best `Sampler.usual_width` for prompts of these `lengths`, or None if none is worthwhile.

    `batch` is the number of prompts in a step, and `response_tokens` is the most tokens in all of a prompt's
    responses. Costs are counted in padded tokens per prompt.
    """
    widths, counts = np.unique(lengths, return_counts=True)
    longer, cost = 1 - counts.cumsum() / len(lengths), widths + response_tokens
    # Each longer prompt pays for the full width, and a batch that has any must also decode a second time.
    expected = cost * (1 + np.minimum(batch * longer, 1)) + longer * cost[-1]
    worthwhile = (widths <= widths[-1] - MIN_NARROWING) & (MIN_SPEEDUP * expected < cost[-1])
    return int(widths[worthwhile][expected[worthwhile].argmin()]) if worthwhile.any() else None


def queue_length(sampling: Sampling, max_rows: int, prompt_length: int, group: int) -> int:
    """Returns how many responses to queue on a device at once. They take turns in `max_rows` KV cache rows.

    All queued prompts are prefilled up front, so the queue is kept short enough that the waiting prompts add
    at most 50% to the KV cache's size.
    """
    if not sampling.uneven:
        return max_rows
    waiting = min(group, max_rows) * sampling.max_new_tokens // (2 * prompt_length)
    return max_rows * min(1 + waiting, MAX_RESPONSES_PER_ROW)


def _gathered(weights: T) -> T:
    """All-gathers the weights over the fsdp axis, once, before decoding.

    The optimization barrier stops XLA from moving the gather or the dtype cast into the decode loop.
    """
    gather = functools.partial(sharding.constrain_params, without="fsdp")
    # An optimization barrier's outputs do not inherit its inputs' sharding, so constrain them again.
    return gather(jax.lax.optimization_barrier(gather(weights)))


# From sampled tokens to text


def texts_of(
    tokens: np.ndarray, mask: np.ndarray, tokenizer: "PreTrainedTokenizerBase", sampling: Sampling
) -> tuple[list[str], list[list[int]]]:
    """Returns the B x G decoded responses and their token ids.

    The texts leave out stop tokens, stop strings and special tokens. The ids are complete.
    """
    ids = [tokens[at][mask[at]].tolist() for at in np.ndindex(tokens.shape[:2])]
    return [text_of(row, tokenizer, sampling) for row in ids], ids


def text_of(ids: list[int], tokenizer: "PreTrainedTokenizerBase", sampling: Sampling) -> str:
    text = _plain_text(ids[:-1] if ids and ids[-1] in sampling.stop_tokens else ids, tokenizer)
    return sampling.stop_matcher.cut(text) if sampling.stop_matcher else text


def continuations(texts: list[str], ids: list[list[int]], tokenizer: "PreTrainedTokenizerBase") -> list[str]:
    """Restores the leading space that joins each text to its prompt, which SentencePiece decoding drops."""
    anchor = tokenizer.encode("a", add_special_tokens=False)

    def spaces(tokens: list[int]) -> int:
        return _plain_text(tokens, tokenizer).count(" ")

    lost = [spaces(anchor + row[:1]) - spaces(anchor) - spaces(row[:1]) for row in ids]
    return [" " * count + text if text else text for count, text in zip(lost, texts, strict=True)]


def with_tokens(sample: dict[str, Any], tokenizer: "PreTrainedTokenizerBase") -> dict[str, Any]:
    """Returns `sample` with an added list `tokens`, which holds the text of each completion token.

    A character whose bytes span several tokens is assigned to the last of those tokens.
    """
    ids = sample["completion_ids"]
    decode = functools.partial(tokenizer.decode, clean_up_tokenization_spaces=False)
    # Tokens are decoded together with the preceding token, since their text can depend on it.
    tokens, start, done = [], 0, 0
    for end in range(1, len(ids) + 1):
        before, text = (decode(ids[start:stop]) for stop in (done, end))
        if text.endswith("\ufffd") and end < len(ids) and end - done < 4:
            tokens.append("")
        else:
            tokens.append(text[len(before) :])
            start, done = done, end
    return sample | {"tokens": tokens}


def _plain_text(ids: list[int], tokenizer: "PreTrainedTokenizerBase") -> str:
    return tokenizer.decode(ids, skip_special_tokens=True, clean_up_tokenization_spaces=False)
