"""The base of all reward models. Each has its own tokenizer, which may differ from the policy's."""

import abc
import functools
import logging
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax.traverse_util import flatten_dict, unflatten_dict
from jax.typing import DTypeLike

from rlhf_jax.data.layouts import Row
from rlhf_jax.errors import UserError
from rlhf_jax.hf.pretrained import Pretrained
from rlhf_jax.hf.storage import Lazy, to_host
from rlhf_jax.models.architecture import Params
from rlhf_jax.models.quantization import FORMATS, Quantized
from rlhf_jax.models.transformer import Transformer
from rlhf_jax.parallel import hosts
from rlhf_jax.rewards.batching import Batcher, rounded_up
from rlhf_jax.rewards.scoring import Reward

# This file marks a reward model that rlhf_jax trained. Its input must be tokenised as in training.
REWARD_FILE = "rlhf_jax_reward.json"
# A reward model's default batch size per device. On an accelerator, a run uses more if memory allows.
ROWS = 8

log = logging.getLogger("rlhf_jax")


class ExpectedLengths(NamedTuple):
    """The lengths of the texts that a run will score, in a reward model's tokens."""

    contexts: np.ndarray  # [N], `context_length` of a sample of the data
    responses: np.ndarray  # [N, G], a guess at the lengths of those rows' responses
    longest_context: int
    longest_response: int
    prompts: int  # how many prompts this host scores in a step


class ModelReward(abc.ABC):
    """A frozen reward model. Its config is checked on construction, and its weights load on first use.

    `rows` limits a device's batch to the memory of that many texts of full length. If it is None, a training
    run picks the largest number that fits. `dtype` and `quantize` are as in a config's `model` section.
    """

    def __init__(
        self,
        source: Pretrained,
        dtype: DTypeLike,
        rows: int | None,
        attention: str = "auto",
        quantize: str | None = None,
    ) -> None:
        self.source, self.quantize, self._dtype_follows_card = source, quantize, dtype == "auto"
        if quantize not in (None, *FORMATS):
            raise UserError(f"quantize is {quantize!r}. Choose one of: {', '.join(FORMATS)}.")
        dtype = source.compute_dtype(dtype)
        self.model = Transformer(source.arch, dtype, second_type=source.second_type).fused(attention)
        self.rows, self.has_fixed_rows = rows or ROWS, rows is not None
        self.limit = min(source.arch.max_positions or 2**31, source.tokenizer.model_max_length)
        self._expected: ExpectedLengths | None = None

    @abc.abstractmethod
    def context(self, row: Row) -> str:
        """Returns the text in a data row, such as the prompt, that the model reads with the response."""

    def context_length(self, row: Row) -> int:
        """Returns how many tokens the model reads for `row`, other than the response's."""
        return len(self._tokenize([self.context(row)])[0])

    @abc.abstractmethod
    def length_problem(self, row: Row, response_length: int) -> str | None:
        """Returns an error message if a response to `row` would be too long for the model, or else None.

        `response_length` is counted in the reward model's tokens.
        """

    @abc.abstractmethod
    def widths(self) -> tuple[int, int]:
        """Returns the padded (prefix, suffix) lengths of the longest input that the run expects.

        The prefix is computed once for all responses to a prompt. Its length may be 0.
        """

    @abc.abstractmethod
    def _new_batcher(self) -> Batcher: ...

    @functools.cached_property
    def _batcher(self) -> Batcher:
        return self._new_batcher()

    def expect(self, lengths: ExpectedLengths) -> None:
        """Fixes the shapes of the model's batches for a run, so that its first call can compile them all.

        Without this, or for a longer text than expected, a shape compiles when it is first needed.
        """
        self._expected = lengths
        vars(self).pop("_batcher", None)

    @functools.cached_property
    def shapes(self) -> Params:
        return self.source.frozen_shapes(self.model, self.quantize)

    @functools.cached_property
    def params(self) -> Params:
        return self.source.load(self.shapes)

    def fingerprint(self) -> str:
        """Hashes the weights. With dtype="auto" it hashes them in bfloat16, which is the same on any card."""

        def in_bfloat16(x: jax.Array | Lazy | Quantized) -> Lazy | Quantized:
            return x if isinstance(x, Quantized) else Lazy(x.shape, lambda: to_host(x).astype(jnp.bfloat16))

        with hosts.local_mesh():
            params = self.params
            if self._dtype_follows_card and self.model.dtype != jnp.bfloat16:
                flat = flatten_dict(self.source.unrounded(params))
                matrices = {
                    at: in_bfloat16(x) for at, x in flat.items() if len(x.shape) > 1 and at[0] != "head"
                }
                params = unflatten_dict(flat | matrices)
            return self.source.fingerprint(params)

    def plan(self, compile_: Callable[..., object], params: Params) -> None:
        """Compiles the forward passes that the run expects, to measure their memory."""
        for args in self._batcher.empty_batches():
            compile_("reward", self._batcher.fn, self.model, params, *args)

    def _width(self, length: int) -> int:
        return min(int(rounded_up(length)), self.limit)

    def _tokenize(self, texts: list[str], *, special: bool = True) -> list[list[int]]:
        return self.source.tokenizer(texts, add_special_tokens=special, verbose=False)["input_ids"]

    def _tokenize_truncated(self, text: str, side: str) -> list[int]:
        """Tokenises `text`, cutting its `side` ("left" or "right") to the limit. Special tokens are kept."""
        self.source.tokenizer.truncation_side = side
        return self.source.tokenizer(text, truncation=True, max_length=self.limit)["input_ids"]

    def _too_long(self, what: str, length: int, advice: str) -> str | None:
        if length <= self.limit:
            return None
        return f"{self.source.name} reads {self.limit:,} tokens, but needs {length:,} for {what}. {advice}"

    def _response_too_long(self, length: int) -> str | None:
        advice = "A response is never cut. Lower generation.max_new_tokens, or use a model that reads more."
        return self._too_long("the response", length, advice)


def can_score(rewards: Sequence[Reward], row: Row, text: str, where: str) -> bool:
    """Whether `text`, such as a reference answer, is short enough for every reward model. Warns if not."""
    for reward in rewards:
        model = reward.fn
        if isinstance(model, ModelReward) and model.length_problem(row, count_tokens(model.source, [text])):
            log.warning(
                f"{where} (the first such row): its reference or baseline text is too long for "
                f"`{reward.name}`, so it is left out of that comparison.",
                extra={"kind": f"too long for {reward.name}"},
            )
            return False
    return True


def count_tokens(source: Pretrained, texts: list[str]) -> int:
    return sum(len(source.encode_continuation(text)) for text in texts)
