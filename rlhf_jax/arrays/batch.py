"""The batch layout used throughout the library: rows of data, token sequences, and experience.

Axis letters, here and everywhere: B prompts, G responses per prompt, P prompt length, R response length,
D width, V vocabulary. Masks are true at real tokens and come from lengths, never from token ids.
"""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct

from rlhf_jax.arrays.routing import Routing
from rlhf_jax.errors import UserError

if TYPE_CHECKING:
    from rlhf_jax.data.images import StoredImage

Metrics = dict[str, Any]  # numbers or arrays, by name


class Capacity(NamedTuple):
    """Limits that a microbatch is known to obey, so that a model can skip padding. None means no limit."""

    prompt: int | None = None  # the prompt tokens on a device
    response: int | None = None  # the response tokens on a device, with one more for each that is not full
    prompt_width: int | None = None  # the longest prompt
    response_width: int | None = None  # more than the longest response, unless it is the arrays' full width
    total: int | None = None  # the prompt and response tokens together

    def with_more_response_tokens(self, count: int) -> "Capacity":
        return self._replace(
            response=self.response and self.response + count, total=self.total and self.total + count
        )


class PromptImages(NamedTuple):
    """The prompts' images, token by token. All fields are None until `Trainer.with_images` has read them."""

    mask: jax.Array | None = None  # [B, P], true at the tokens whose embedding comes from an image
    # [B, P, F], each such token's embedding, or its share of a tile's pixels if the model runs the tower.
    features: jax.Array | None = None
    # [B, P], how many later tokens each token also attends to. None if attention is causal within images.
    lookahead: jax.Array | None = None


class Sequences(struct.PyTreeNode):
    """B prompts, each with G responses. The prompt is stored and computed once."""

    prompt: jax.Array  # [B, P], left-padded, at least one real token per row
    prompt_mask: jax.Array  # [B, P]
    response: jax.Array  # [B, G, R], right-padded
    response_mask: jax.Array  # [B, G, R]
    action_mask: jax.Array  # [B, G, R], true at the response tokens that the policy generated
    prompt_types: jax.Array | None = None  # [B, P], token type ids
    response_types: jax.Array | None = None  # [B, G, R], token type ids
    # [B, G, R, V / 8], the tokens that could be sampled at each position, as a mask packed into bits.
    allowed: jax.Array | None = None
    capacity: Capacity = struct.field(pytree_node=False, default=Capacity())
    # True if each prompt with its response is known to fit the context window, even if P + R does not.
    rows_fit: bool = struct.field(pytree_node=False, default=False)
    # Set for episodes, whose R may also include room for the part of a prompt that differs within a group.
    max_new_tokens: int | None = struct.field(pytree_node=False, default=None)
    prompt_images: PromptImages | None = None

    @classmethod
    def from_lists(
        cls,
        prompts: Sequence[Sequence[int]],
        responses: Sequence[Sequence[Sequence[int]]],
        *,
        prompt_length: int | None = None,
        response_length: int | None = None,
    ) -> "Sequences":
        """Pads lists of token ids; `responses[b]` holds the G responses to `prompts[b]`."""
        prompt, prompt_mask = pad(prompts, prompt_length, left=True)
        flat = pad([response for group in responses for response in group], response_length)
        response, mask = (x.reshape(len(prompts), len(responses[0]), x.shape[-1]) for x in flat)
        return cls(*jax.device_put((prompt, prompt_mask, response, mask, mask)))

    @classmethod
    def unanswered(
        cls, prompt: Any, prompt_mask: Any, group: int, prefix: tuple | None = None
    ) -> "Sequences":
        """Builds the sampler's input: prompts, each with `group` responses that are yet to be generated.

        `prefix`, if given, is (tokens, mask), each [B, K]. A prompt's responses all start with its tokens.
        """
        given = prefix or (np.zeros((len(prompt), 0), np.int32), np.zeros((len(prompt), 0), bool))
        tokens, mask = (np.repeat(x[:, None], group, axis=1) for x in given)
        return cls(prompt, prompt_mask, tokens, mask, mask)  # type: ignore[arg-type]

    @classmethod
    def blank(cls, prompts: int, prompt_length: int, group: int, response_length: int) -> "Sequences":
        """Builds a batch of zeros on the host, for when only the shapes matter."""
        prompt = np.zeros((prompts, prompt_length), np.int32)
        response = np.zeros((prompts, group, response_length), np.int32)
        return cls(prompt, prompt == 0, response, response == 0, response == 0)  # type: ignore[arg-type]

    def narrowed(self) -> "Sequences":
        """Cuts off the padding beyond the widths in `capacity`."""
        prompt, response = self.capacity.prompt_width or 0, self.capacity.response_width
        return jax.tree.map_with_path(
            lambda path, x: x[:, -prompt:] if per_prompt(path) else x[:, :, :response], self
        )

    def first_response(self) -> "Sequences":
        return jax.tree.map_with_path(lambda path, x: x if per_prompt(path) else x[:, :1], self)


def pad(
    rows: Sequence[Sequence[int]], length: int | None = None, *, left: bool = False
) -> tuple[np.ndarray, np.ndarray]:
    """Pads ragged token ids with id 0. Returns the ids and the mask, each [N, length]."""
    longest = max(map(len, rows), default=0)
    length = longest if length is None else length
    if longest > length:
        raise ValueError(f"A row of {longest} tokens does not fit a width of {length}.")
    ids, mask = np.zeros((len(rows), length), np.int32), np.zeros((len(rows), length), bool)
    for i, row in enumerate(rows):
        span = slice(length - len(row), length) if left else slice(len(row))
        ids[i, span], mask[i, span] = row, True
    return ids, mask


def widened(x: jax.Array, width: int) -> jax.Array:
    """Pads a per-token array [B, G, T, ...] with zeros on the right, to T = `width`."""
    return jnp.pad(x, [(0, (width - x.shape[2]) * (axis == 2)) for axis in range(x.ndim)])


def per_prompt(path: Sequence[Any]) -> bool:
    """Returns True if the leaf at `path` has no G axis: it is in a field whose name starts with `prompt`."""
    return any(getattr(key, "name", "").startswith("prompt") for key in path)


class Batch(NamedTuple):
    """This host's share of the data set rows for one training or evaluation step."""

    rows: list[dict[str, Any]]  # all rows have the same keys; a missing value is None
    where: list[str]  # each row's location in the data, for error messages
    indices: np.ndarray  # [B], each row's index in the data set
    # The tokenized rows, as NumPy arrays. G and R are 0 if the data has only prompts.
    sequences: Sequences
    numbers: dict[str, np.ndarray]  # the data set's numeric columns, each [B]
    rewards: Sequence[list[float] | None] = ()  # each row's per-token rewards, if the data has them
    images: Sequence[Sequence["StoredImage"]] = ()  # each prompt's images

    def columns(self, group: int) -> dict[str, Any]:
        """Returns the numeric columns, each repeated for every response: [B, G]."""
        return {name: np.repeat(x[:, None], group, 1) for name, x in self.numbers.items()}


@struct.dataclass
class FrozenActivations:
    """The activations after the lowest `depth` blocks. Models that share those blocks can reuse them."""

    prompt: jax.Array  # [B, 1, P - 1, D], or the encoder's output [B, 1, P, D]
    response: jax.Array  # [B, G, R, D], or [B, G, R + 1, D] to read a reward after the last token
    depth: int = struct.field(pytree_node=False)
    routed: tuple[Routing, ...] = ()  # for each MoE block already run


UNSET: Any = None


class Flat(NamedTuple):
    """`Experience` with one row per response, and with the field names of ColossalChat (Coati).

    The actions are the last R tokens of each sequence.
    """

    sequences: jax.Array  # [N, P + R]
    attention_mask: jax.Array  # [N, P + R]
    action_log_probs: jax.Array  # [N, R]
    action_mask: jax.Array  # [N, R]
    values: jax.Array  # [N], or [N, R] from token-level PPO
    reward: jax.Array  # [N]; includes the KL penalty if the algorithm applies one per response
    advantages: jax.Array  # [N], or [N, R] from token-level PPO


class Experience(struct.PyTreeNode):
    """A batch of sequences with their rewards, log-probs and other values from before the update.

    Each algorithm fills only the fields that it needs.
    """

    sequences: Sequences
    columns: dict[str, jax.Array] = struct.field(default_factory=dict)  # [B, G]: the data's numeric columns
    # The output of each model's frozen lower blocks, keyed by the name of that set of frozen weights.
    frozen_activations: dict[str, FrozenActivations] = struct.field(default_factory=dict)

    # One value per response, [B, G]
    scores: jax.Array = UNSET
    finished: jax.Array = UNSET

    # One value per token, [B, G, R]
    token_scores: jax.Array = UNSET
    # The policy's log-probs before the update, renormalised over `sequences.allowed` if that mask is set.
    logprobs: jax.Array = UNSET
    # The old log-probs over the whole vocabulary. Set only if `sequences.allowed` restricts the tokens.
    unmasked_logprobs: jax.Array = UNSET
    ref_logprobs: jax.Array = UNSET
    # True at the first tokens of a response if they were supplied, not sampled. None if all were sampled.
    forced: jax.Array = UNSET
    # True where the value loss applies: at generated tokens and, with ppo.extra_slot, right after the last.
    value_mask: jax.Array = UNSET

    # Values, advantages and returns are [B, G, R] if computed per token, as in PPO, and otherwise [B, G].
    values: jax.Array = UNSET
    advantages: jax.Array = UNSET
    returns: jax.Array = UNSET

    # Any other arrays that an algorithm needs, each [B, G, ...].
    extras: dict[str, jax.Array] = struct.field(default_factory=dict)
    # [B, G], false for a response to which every reward function returned None. Such a response has an
    # all-false `mask`, and gets its group's mean score.
    scored: jax.Array = UNSET
    sampler_logprobs: jax.Array = UNSET  # [B, G, R], the log-probs with which the tokens were sampled
    # True if `logprobs` were taken from the sampler, instead of recomputed by the training forward pass.
    logprobs_from_sampler: bool = struct.field(pytree_node=False, default=False)
    # [B, G], the weighted sum of the rewards after each was standardised within its group
    standardized_scores: jax.Array = UNSET

    @property
    def mask(self) -> jax.Array:
        """[B, G, R], true at the tokens that the policy generated."""
        return self.sequences.action_mask

    @property
    def counted(self) -> jax.Array:
        """[B, G], true for the responses that take part in statistics and losses."""
        return jnp.ones(self.mask.shape[:2], bool) if self.scored is None else self.scored

    @property
    def raw_logprobs(self) -> jax.Array:
        """The old policy's log-probs, normalised over the whole vocabulary. The KL penalty uses them."""
        return self.logprobs if self.unmasked_logprobs is None else self.unmasked_logprobs

    @property
    def flat(self) -> Flat:
        s, group = self.sequences, self.mask.shape[1]

        def rows(x: Any) -> Any:
            return None if x is None else x.reshape(-1, *x.shape[2:])

        def whole(prompt: jax.Array, response: jax.Array) -> jax.Array:
            return jnp.concatenate([jnp.repeat(prompt, group, axis=0), rows(response)], -1)

        reward = self.returns if self.returns is not None and self.returns.ndim == 2 else self.scores
        return Flat(
            whole(s.prompt, s.response),
            whole(s.prompt_mask, s.response_mask),
            *map(rows, (self.logprobs, self.mask, self.values, reward, self.advantages)),
        )

    def to_host(self) -> "Experience":
        return jax.device_get(self)

    def to_device(self, device: Any = None) -> "Experience":
        """Returns a copy on a device or sharding; by default, JAX's default device."""
        return jax.device_put(self, device)


# The functions below return weights for averaging a loss term. The weights sum to 1 over a minibatch.


def token_mean(batch: Experience) -> jax.Array:
    """Returns loss weights [B, G, R] that are equal for all tokens that the policy generated."""
    return batch.mask / jnp.maximum(batch.mask.sum(), 1)


def response_mean(batch: Experience) -> jax.Array:
    """Returns loss weights [B, G] that are equal for all non-empty responses."""
    live = batch.mask.any(-1)
    return live / jnp.maximum(live.sum(), 1)


def prompt_mean(batch: Experience) -> jax.Array:
    """Returns loss weights [B] that are equal for all prompts, as for a loss on preference pairs."""
    return jnp.full(len(batch.mask), 1 / len(batch.mask))


def merged(*parts: Metrics) -> Metrics:
    """Merges dicts of metrics. Raises on a duplicate name, which a user's own metric could cause."""
    metrics: Metrics = {}
    for part in parts:
        if taken := sorted(metrics.keys() & part.keys()):
            raise UserError(
                f"A metric, a loss term or `advantages` logs `{taken[0]}`, a name that is taken. Rename it."
            )
        metrics |= part
    return metrics
