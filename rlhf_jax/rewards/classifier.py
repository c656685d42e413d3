"""The reward `classifier`: the score of a sequence classifier or reward model for a prompt and completion."""

import itertools
import json
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from rlhf_jax.arrays.batch import Sequences
from rlhf_jax.arrays.bins import Shape
from rlhf_jax.arrays.microbatches import Microbatcher, TypicalLengths
from rlhf_jax.data import conversations
from rlhf_jax.data import tokens as encoding
from rlhf_jax.data.conversations import Message, shared
from rlhf_jax.data.images import images_of
from rlhf_jax.data.layouts import Row
from rlhf_jax.data.templates import ChatCutter
from rlhf_jax.errors import UserError
from rlhf_jax.hf.pretrained import Pretrained
from rlhf_jax.models.architecture import Params
from rlhf_jax.models.protocol import costs_of
from rlhf_jax.models.transformer import Transformer
from rlhf_jax.parallel import sharding
from rlhf_jax.rewards.batching import Batcher, Group, GroupBatcher, Text, TextBatcher, best_widths
from rlhf_jax.rewards.neural import REWARD_FILE, ModelReward
from rlhf_jax.rewards.text import plain, said

# A one-token dummy prompt or response, used to count the other tokens in a reward model's input.
_STAND_IN = "."

Prompt = str | list[Message]
# A classifier's input: (prompt ids, response ids), or (all ids, []) if both were tokenised as one text.
Input = tuple[list[int], list[int]]


class _Sample(NamedTuple):
    # `prompt` and `completion` are either both strings or both lists of messages.
    prompt: Any
    completion: Any
    options: dict  # the chat template's arguments


class ClassifierReward(ModelReward):
    """Scores prompt + completion with a sequence classifier.

    A text longer than the model's limit raises an error. With `truncate`, the prompt is cut instead: plain
    text loses its start, and a chat loses its oldest turns. The completion is never cut.

    If the classifier has one label, the reward is its logit. If it has several, the reward is the probability
    of `label` (a name or an index). Set `output` to "logit" or "probability" to override this default.

    As in Transformers, a decoder's score is taken at the last token that is not padding. `add_eos` appends
    EOS and takes the score there, for reward models that were trained that way. For a reward model that
    rlhf_jax trained, the input is tokenised as in training, including EOS.
    """

    def __init__(
        self,
        name: str,
        *,
        label: str | int | None = None,
        output: str | None = None,
        with_prompt: bool = True,
        add_eos: bool = False,
        truncate: bool = False,
        dtype: DTypeLike = jnp.float32,
        rows: int | None = None,
        attention: str = "auto",
        quantize: str | None = None,
    ) -> None:
        super().__init__(Pretrained(name, "classifier"), dtype, rows, attention, quantize)
        self.truncate = truncate
        self.as_trained = bool(self.source.json(REWARD_FILE) or self.source.arch.encoder)
        # rlhf_jax does not apply the tokenizer's `model_max_length` when it trains a reward model, so ignore
        # it here.
        if self.as_trained:
            self.limit = self.source.arch.max_positions or 2**31
        if self.as_trained and not with_prompt:
            raise UserError(f"{name} needs the prompt as input. Set reward.classifier.with_prompt.")
        assert self.source.arch.head is not None
        count, names = self.source.arch.head.outputs, self.source.config.get("id2label") or {}
        labels = {str(i): i for i in range(count)} | {text.lower(): int(i) for i, text in names.items()}
        label = str(0 if label is None and count == 1 else label).lower()
        if label not in labels:
            choices = list(names.values()) or list(range(count))
            raise UserError(f"{name} has the labels {choices}. Set reward.classifier.label to one of them.")
        if add_eos and self.source.tokenizer.eos_token is None:
            raise UserError(f"reward.classifier.add_eos is set, but {name} has no EOS token.")
        self.label, self.output = labels[label], output or ("logit" if count == 1 else "probability")
        self.with_prompt, self.end = with_prompt, self.source.tokenizer.eos_token if add_eos else ""

    def __call__(
        self,
        prompts: list,
        completions: list,
        log_metric: Callable[[str, float], None] | None = None,
        continuations: Sequence[str] | None = None,
        **columns: object,
    ) -> list[float]:
        samples = []
        for i, (prompt, completion) in enumerate(zip(prompts, completions, strict=True)):
            if not isinstance(completion, str):
                completion = list(map(_with_valid_calls, completion))
            elif continuations and self.with_prompt:
                completion = continuations[i]
            row = {name: values[i] for name, values in columns.items() if isinstance(values, list)}
            samples.append(_Sample(prompt, completion, encoding.template_options(row)))
        inputs = self._encode(*samples)
        cut = [i for i, parts in enumerate(inputs) if self._length(parts) > self.limit]
        for i in cut:
            if problem := self._problem(samples[i]):
                raise UserError(problem)
            inputs[i] = self._encode_truncated(samples[i])
        batch: list = [*self._groups(samples, inputs)] if self.model.arch.causal else self._texts(inputs)
        logits = np.array(self._batcher(self.model, self.params, batch))
        if log_metric:
            log_metric("classifier_texts_cut", len(cut))
        if self.output == "probability":
            others = logits if logits.shape[1] > 1 else np.pad(logits, ((0, 0), (0, 1)))
            logits = np.exp(logits - np.logaddexp.reduce(others, axis=1, keepdims=True))
        return logits[:, self.label].tolist()

    def context(self, row: Row) -> str:
        return plain(row["prompt"]) + str(row.get("tools") or "") if self.with_prompt else ""

    def context_length(self, row: Row) -> int:
        return self._context_length(row["prompt"], encoding.template_options(row))

    def length_problem(self, row: Row, response_length: int) -> str | None:
        return self._problem(_unanswered(row["prompt"], encoding.template_options(row)), response_length - 1)

    def widths(self) -> tuple[int, int]:
        assert self._expected is not None
        context, response = self._expected.longest_context, self._expected.longest_response
        # A bidirectional model cannot share a prefix, as the prefix's hidden states depend on the response.
        if not self.model.arch.causal:
            return 0, self._width(context + response)
        return self._width(context), self._width(response + 1)

    def _new_batcher(self) -> Batcher:
        expected, widths = self._expected, []
        if not self.model.arch.causal:
            if expected:
                widths = best_widths((expected.contexts + expected.responses.T).ravel(), self.widths()[1])
            return TextBatcher(_pooled_logits, widths, self.rows, self.limit)
        shapes: tuple[Shape, ...] = ()
        if expected:
            prompts, group = expected.prompts, expected.responses.shape[1]
            if not self.with_prompt:  # the responses then have no prefix to share
                prompts, group = prompts * group, 1
            lengths = TypicalLengths(np.maximum(expected.contexts, 1), expected.responses)
            microbatcher = Microbatcher(self.rows, costs_of(self.model), lengths)
            shapes = microbatcher.shapes(Shape.padded(prompts, group, *self.widths()), whole=False)
        return GroupBatcher(_last_logits, shapes, self.rows, self.limit)

    def _context_length(self, prompt: Prompt, options: dict) -> int:
        [(prompt_ids, response_ids)] = self._encode(_unanswered(prompt, options))
        return len(prompt_ids) + len(response_ids) - 1

    def _encode(self, *samples: _Sample) -> list[Input]:
        """Tokenises the samples without truncation."""
        if self.with_prompt and any(images_of(x.prompt) for x in samples):
            raise UserError(
                f"the prompt has an image, but the classifier {self.source.name} reads only text."
            )
        if self.as_trained:
            inputs = []
            for key, same_prompt in itertools.groupby(samples, operator.attrgetter("prompt", "options")):
                prompt = encoding.encode(self.source, *key)
                inputs += [(prompt, encoding.response(self.source, *x)) for x in same_prompt]
            return inputs
        is_chat = not isinstance(samples[0].prompt, str)
        templated = is_chat and self.with_prompt and bool(self.source.tokenizer.chat_template)
        texts = [self._text(sample, templated=templated) for sample in samples]
        return [(ids, []) for ids in self._tokenize(texts, special=not templated)]

    def _text(self, sample: _Sample, *, templated: bool = False) -> str:
        prompt, completion, options = sample
        if templated:
            return encoding.chat_text(self.source, prompt + completion, generate=False, options=options)
        return (plain(prompt + completion) if self.with_prompt else said(completion)) + self.end

    def _length(self, parts: Input, more_response: int = 0) -> int:
        """Returns an input's length in tokens. For an encoder-decoder, the longer of prompt and response."""
        prompt, response = len(parts[0]), len(parts[1]) + more_response
        return max(prompt, response + 1) if self.source.arch.encoder else prompt + response

    def _problem(self, sample: _Sample, more_response: int = 0) -> str | None:
        """Returns an error message if the sample is too long for the model, or else None.

        `more_response` tokens are added to the response's length before the check.
        """
        [shortest] = self._encode(sample._replace(prompt=_shortest(sample.prompt)))
        problem = self._response_too_long(self._length(shortest, more_response))
        if problem or self.truncate:
            return problem
        [whole] = self._encode(sample)
        advice = "To cut the prompt, set reward.classifier.truncate, or pass truncate=True."
        return self._too_long("the prompt and the response", self._length(whole, more_response), advice)

    def _encode_truncated(self, sample: _Sample) -> Input:
        """Tokenises a sample, truncating its prompt to fit the model. The response alone must already fit."""

        def limited_ids(chat: list[Message]) -> list[int]:
            [(prompt, response)] = self._encode(sample._replace(prompt=chat))
            return prompt if self.source.arch.encoder else prompt + response

        if not isinstance(chat := sample.prompt, str):
            kept = ChatCutter(limited_ids, self.limit, "left")(chat, len(limited_ids(chat)))
            return self._encode(sample._replace(prompt=kept.messages if kept else _shortest(chat)))[0]
        if not self.as_trained:
            return self._tokenize_truncated(self._text(sample), "left"), []
        [(prompt, response)] = self._encode(sample)
        room = self.limit if self.source.arch.encoder else self.limit - len(response)
        return encoding.truncate(self.source, prompt, room, "left"), response

    def _without_padding(self, ids: list[int]) -> list[int]:
        """Drops trailing pad tokens, as Transformers takes a decoder's score at the last non-pad token."""
        padding = None if self.end else self.source.config.get("pad_token_id")
        while len(ids) > 1 and ids[-1] == padding:
            ids.pop()
        return ids

    def _texts(self, inputs: list[Input]) -> list[Text]:
        """Joins each prompt and response for an encoder, which reads them as a pair of texts."""
        return [Text(a + b, [0] * len(a) + [self.model.second_type] * len(b)) for a, b in inputs]

    def _groups(self, samples: list[_Sample], inputs: list[Input]) -> Iterator[Group]:
        """Groups the consecutive responses to each prompt, so that a decoder computes the prompt once."""
        if self.as_trained:
            for prompt, run in itertools.groupby(inputs, operator.itemgetter(0)):
                yield Group(prompt, [response for _, response in run])
            return
        texts = (self._without_padding(ids) or [self.source.tokenizer.eos_token_id] for ids, _ in inputs)
        suffix_width = self.widths()[1] if self._expected else self.limit
        for key, same_prompt in itertools.groupby((x.prompt, x.options) for x in samples):
            group = [next(texts) for _ in same_prompt]
            context = max(self._context_length(*key), 1)
            common = min(shared(min(group), max(group)), context)
            if common and max(map(len, group)) - common < suffix_width:
                yield Group(group[0][:common], [ids[common:] for ids in group])
            else:  # the texts differ early, as they do if the prompt was truncated to fit each response
                yield from (Group(ids[:context], [ids[context:]]) for ids in group)


def _unanswered(prompt: Prompt, options: dict) -> _Sample:
    """Returns a sample with a response of one token."""
    response = _STAND_IN if isinstance(prompt, str) else [{"role": "assistant", "content": _STAND_IN}]
    return _Sample(prompt, response, options)


def _shortest(prompt: Prompt) -> Prompt:
    """Returns the shortest prompt that truncation can leave: any system message, and one token of text."""
    if isinstance(prompt, str):
        return _STAND_IN
    return [*(x for x in prompt if x["role"] == "system"), {"role": "user", "content": _STAND_IN}]


def _with_valid_calls(message: Message) -> Message:
    """Returns `message`, with its tool calls turned into plain text if any of them is malformed.

    Chat templates reject a call that has no name, or whose arguments are not a JSON object.
    """
    try:
        if "tool_calls" in message:
            conversations.chat([message], "completion")
    except UserError:
        text = (message.get("content") or "") + json.dumps(message["tool_calls"])
        return {"role": "assistant", "content": text}
    return message


@jax.jit(static_argnums=0)
def _pooled_logits(
    model: Transformer, params: Params, tokens: jax.Array, mask: jax.Array, types: jax.Array
) -> jax.Array:
    return model.head(params, model.pooled(model.encode(params, tokens, mask, types), mask))


@jax.jit(static_argnums=0)
def _last_logits(model: Transformer, params: Params, sequences: Sequences) -> jax.Array:
    """Returns the class logits at each response's last token, as [B x G, labels]."""
    return jax.lax.collapse(model.last_head(params, sharding.constrain_rows(sequences)), 0, 2)
