"""Model-based rewards. Each model uses its own tokenizer, so its vocabulary may differ from the policy's."""

import abc
import functools
import itertools
import json
import logging
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from rlhf_jax.arrays.batch import Sequences, pad
from rlhf_jax.arrays.chunks import map_groups
from rlhf_jax.arrays.masking import masked_mean
from rlhf_jax.data import conversations
from rlhf_jax.data import tokens as encoding
from rlhf_jax.data.conversations import Message
from rlhf_jax.data.layouts import Row
from rlhf_jax.data.templates import ChatCutter
from rlhf_jax.errors import UserError
from rlhf_jax.hf.pretrained import Pretrained
from rlhf_jax.models.architecture import Params
from rlhf_jax.models.transformer import Transformer
from rlhf_jax.parallel import hosts, sharding
from rlhf_jax.rewards.scoring import Reward
from rlhf_jax.rewards.text import column, plain, said

# A checkpoint with this file is a reward model trained by rlhf_jax. Its input must be tokenised as in
# training.
REWARD_FILE = "rlhf_jax_reward.json"
# A reward model's default batch size per device. On an accelerator, a run uses more if memory allows.
ROWS = 8
# A one-token dummy prompt or response, used to count the other tokens in a reward model's input.
_STAND_IN = "."

Text = str | list[Message]
# A classifier's input: (prompt ids, response ids), or (all ids, []) if both were tokenised as one text.
Input = tuple[list[int], list[int]]

log = logging.getLogger("rlhf_jax")


class ForwardPass(NamedTuple):
    """A deferred call `fn(model, params, *args)`. It can be run, or only compiled to estimate its memory."""

    fn: Callable[..., Any]
    args: tuple
    indices: Sequence[int]  # which input each output row belongs to; any further rows are padding


def padded_passes(
    fn: Callable[..., Any], ids: Sequence[list[int]], types: Sequence[list[int]] | None, size: int, limit: int
) -> list[ForwardPass]:
    """Sorts texts by length, and returns one forward pass for each batch of `size` texts.

    Batches are padded to one of a few standard widths, to limit recompilation.
    """
    order = sorted(range(len(ids)), key=lambda i: len(ids[i]))
    passes = []
    for start in range(0, len(order), size):
        indices = order[start : start + size]
        rows = indices + indices[-1:] * (size - len(indices))
        width = min(bucket(len(ids[indices[-1]])), limit)
        args: tuple = pad([ids[i] for i in rows], width)  # the tokens and their mask
        if types:
            args += (pad([types[i] for i in rows], width)[0],)
        passes.append(ForwardPass(fn, args, indices))
    return passes


def run_passes(model: Transformer, params: Params, passes: Sequence[ForwardPass]) -> list:
    """Runs the forward passes, and returns one output per input text, on the host and in input order."""
    batches = jax.device_get([x.fn(model, params, *x.args) for x in passes])
    outputs = {}
    for forward_pass, batch in zip(passes, batches, strict=True):
        for row, index in enumerate(forward_pass.indices):
            outputs[index] = jax.tree.map(operator.itemgetter(row), batch)
    return [outputs[index] for index in sorted(outputs)]


class ModelReward(abc.ABC):
    """A frozen reward model. Its config is checked on construction, and its weights load on first use.

    `rows` is the batch size per device. If it is None, a training run picks the largest that fits in memory.
    """

    def __init__(
        self, source: Pretrained, dtype: DTypeLike, rows: int | None, attention: str = "auto"
    ) -> None:
        self.source = source
        self.model = Transformer(source.arch, dtype, second_type=source.second_type).fused(attention)
        self.rows, self.has_fixed_rows = rows or ROWS, rows is not None
        self.limit = min(source.arch.max_positions or 2**31, source.tokenizer.model_max_length)

    @abc.abstractmethod
    def context(self, row: Row) -> str:
        """Returns the text in a data row, such as the prompt, that the model reads with the response."""

    @abc.abstractmethod
    def length_problem(self, row: Row, response_length: int) -> str | None:
        """Returns an error message if a response to `row` would be too long for the model, or else None.

        `response_length` is counted in the reward model's tokens.
        """

    @abc.abstractmethod
    def largest_pass(self, prompts: int, prompt: int, response: int, group: int) -> ForwardPass:
        """Returns the largest forward pass that scoring needs, on dummy texts, for estimating memory.

        There are `prompts` prompts of `prompt` tokens, each with `group` responses of `response` tokens.
        """

    @functools.cached_property
    def shapes(self) -> Params:
        return jax.eval_shape(self.model.cast, self.source.shapes())

    @functools.cached_property
    def params(self) -> Params:
        return self.source.load(self.shapes)

    def fingerprint(self) -> str:
        with hosts.local_mesh():
            return self.source.fingerprint(self.params)

    def plan(self, compile_: Callable[..., object], params: Params, prompts: int, *sizes: int) -> None:
        """Compiles the reward model's largest forward pass, to estimate its memory.

        `sizes` are the prompt length, the response length and the number of responses per prompt.
        """
        fn, args, _ = self.largest_pass(prompts, *sizes)
        compile_("reward", fn, self.model, params, *args)

    def lengths(self, prompt: int, response: int, group: int) -> tuple[int, int]:
        """Returns the padded (prefix, suffix) lengths of the model's input, for estimating memory.

        The prefix is computed once for all `group` responses to a prompt. Its length may be 0.
        """
        batch = self.largest_pass(1, prompt, response, group).args[0]
        if not isinstance(batch, Sequences):
            return 0, batch.shape[1]
        prefix, (_, sharing, suffix) = batch.prompt.shape[1], batch.response.shape
        # A bidirectional model cannot share a prefix, as the prefix's hidden states depend on the response.
        is_shared = sharing == group and self.model.arch.causal
        return (prefix, suffix) if is_shared else (0, prefix + suffix)

    def _padded_passes(
        self, fn: Callable[..., jax.Array], ids: list[list[int]], types: list[list[int]] | None = None
    ) -> list[ForwardPass]:
        """Batches the texts into forward passes.

        If there are few texts, the batch size per device is lowered to a power of two, to reduce padding.
        """
        devices = sharding.axis_size(sharding.ROWS)
        enough = max(1 << ((len(ids) - 1) // devices).bit_length(), ROWS)
        return padded_passes(fn, ids, types, devices * min(self.rows, enough), self.limit)

    def _tokenize(self, texts: list[str], *, special: bool = True) -> list[list[int]]:
        return self.source.tokenizer(texts, add_special_tokens=special, verbose=False)["input_ids"]

    def _tokenize_truncated(self, text: str, side: str) -> list[int]:
        """Tokenises `text`, truncating its `side` ("left" or "right") to the model's length limit.

        Special tokens are kept.
        """
        self.source.tokenizer.truncation_side = side
        return self.source.tokenizer(text, truncation=True, max_length=self.limit)["input_ids"]

    def _too_long(self, what: str, length: int, advice: str) -> str | None:
        if length <= self.limit:
            return None
        return f"{self.source.name} reads {self.limit:,} tokens, but needs {length:,} for {what}. {advice}"

    def _response_too_long(self, length: int) -> str | None:
        advice = "A response is never cut. Lower generation.max_new_tokens, or use a model that reads more."
        return self._too_long("the response", length, advice)


class EmbeddingReward(ModelReward):
    """The cosine similarity between the embeddings of the completion and of `column` (default: the prompt).

    A text longer than the model's limit raises an error. With `truncate`, the end of the column's text is cut
    off instead. The completion is never cut.
    """

    def __init__(
        self,
        name: str,
        *,
        column: str = "prompt",
        truncate: bool = False,
        dtype: DTypeLike = jnp.float32,
        rows: int | None = None,
        attention: str = "auto",
    ) -> None:
        super().__init__(Pretrained(name, "trunk"), dtype, rows, attention)
        self.column, self.truncate = column, truncate
        settings = self.source.json("sentence_bert_config.json") or {}
        self.limit = min(self.limit, settings.get("max_seq_length") or self.limit)
        pooling = self.source.json("1_Pooling/config.json") or {"pooling_mode_mean_tokens": True}
        modes = [pooling["pooling_mode"]] if "pooling_mode" in pooling else []
        prefix = "pooling_mode_"
        modes += [key.removeprefix(prefix) for key, on in pooling.items() if on and key.startswith(prefix)]
        stages = {module["type"].rsplit(".", 1)[-1] for module in self.source.json("modules.json") or []}
        if extra := sorted(stages - {"Transformer", "Pooling", "Normalize"}):
            raise UserError(f"{name} has the unsupported sentence-transformers module {extra[0]}.")
        if modes not in (["mean_tokens"], ["mean"], ["cls_token"], ["cls"]):
            raise UserError(f"{name} pools by {modes}; only the mean and the first token are supported.")
        self.pool = _mean_state if modes[0].startswith("mean") else _first_state

    def __call__(
        self, completions: list, log_metric: Callable[[str, float], None] | None = None, **columns: object
    ) -> list[float | None]:
        completions, targets = list(map(said, completions)), column(columns, self.column)
        texts = list(dict.fromkeys(plain(text) for text in [*completions, *targets] if text is not None))
        ids = self._tokenize(texts)
        cut = [i for i, row in enumerate(ids) if len(row) > self.limit]
        for i in cut:
            check = self._response_too_long if texts[i] in completions else self._column_too_long
            if problem := check(len(ids[i])):
                raise UserError(problem)
            ids[i] = self._tokenize_truncated(texts[i], "right")
        vectors = np.array(run_passes(self.model, self.params, self._padded_passes(self.pool, ids)))
        vectors /= np.maximum(np.linalg.norm(vectors, axis=-1, keepdims=True), 1e-12)
        if log_metric:
            log_metric("embedding_texts_cut", len(cut))
        unit = dict(zip(texts, vectors, strict=True))
        return [
            None if target is None else float(unit[text] @ unit[plain(target)])
            for text, target in zip(completions, targets, strict=True)
        ]

    def context(self, row: Row) -> str:
        target = row.get(self.column)
        return plain(target) if isinstance(target, str) or conversations.is_chat(target) else ""

    def length_problem(self, row: Row, response_length: int) -> str | None:
        special_tokens, target = map(len, self._tokenize(["", self.context(row)]))
        return self._response_too_long(special_tokens + response_length) or self._column_too_long(target)

    def largest_pass(self, prompts: int, prompt: int, response: int, group: int) -> ForwardPass:
        ids = [0] * min(prompt + response, self.limit)
        return self._padded_passes(self.pool, [ids] * (prompts * group))[0]

    def _column_too_long(self, length: int) -> str | None:
        advice = "To cut its end, set reward.embedding.truncate, or pass truncate=True."
        return None if self.truncate else self._too_long(f"`{self.column}`", length, advice)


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
    ) -> None:
        super().__init__(Pretrained(name, "classifier"), dtype, rows, attention)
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
        if self.model.arch.causal and not self.as_trained:
            inputs = [(self._without_padding(ids), []) for ids, _ in inputs]
        group = _group_size([start for start, _ in inputs] if self.as_trained else prompts)
        passes = self._passes(inputs, group)
        logits = np.array(run_passes(self.model, self.params, passes))
        if log_metric:
            log_metric("classifier_texts_cut", len(cut))
        if self.output == "probability":
            others = logits if logits.shape[1] > 1 else np.pad(logits, ((0, 0), (0, 1)))
            logits = np.exp(logits - np.logaddexp.reduce(others, axis=1, keepdims=True))
        return logits[:, self.label].tolist()

    def context(self, row: Row) -> str:
        return plain(row["prompt"]) + str(row.get("tools") or "") if self.with_prompt else ""

    def length_problem(self, row: Row, response_length: int) -> str | None:
        prompt = row["prompt"]
        response = _STAND_IN if isinstance(prompt, str) else [{"role": "assistant", "content": _STAND_IN}]
        return self._problem(_Sample(prompt, response, encoding.template_options(row)), response_length - 1)

    def largest_pass(self, prompts: int, prompt: int, response: int, group: int) -> ForwardPass:
        response = min(response, self.limit - 1)
        prompt = min(prompt, self._room_for_prompt(response)) if self.with_prompt else 0
        # Each response repeats a different token, so that the responses have no common prefix.
        inputs = [([0] * prompt, [i] * response) for i in range(group)]
        return self._passes(inputs * prompts, group)[0]

    def _encode(self, *samples: _Sample) -> list[Input]:
        """Tokenises the samples without truncation."""
        if self.as_trained:
            group = _group_size([(x.prompt, x.options) for x in samples])
            prompts = [encoding.encode(self.source, x.prompt, x.options) for x in samples[::group]]
            return [(prompts[i // group], encoding.response(self.source, *x)) for i, x in enumerate(samples)]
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

    def _room_for_prompt(self, response_length: int) -> int:
        return self.limit if self.source.arch.encoder else self.limit - response_length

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
        return encoding.truncate(self.source, prompt, self._room_for_prompt(len(response)), "left"), response

    def _without_padding(self, ids: list[int]) -> list[int]:
        """Drops trailing pad tokens, as Transformers takes a decoder's score at the last non-pad token."""
        padding = None if self.end else self.source.config.get("pad_token_id")
        while len(ids) > 1 and ids[-1] == padding:
            ids.pop()
        return ids

    def _passes(self, inputs: list[Input], group: int) -> list[ForwardPass]:
        """Batches the inputs into forward passes. Every `group` consecutive inputs share a prompt."""
        # For an encoder-decoder, or a reward model that rlhf_jax trained, pad prompts and responses
        # separately, as in training. Fall back to joining them if that would exceed the length limit.
        if self.as_trained:
            prompts, responses = [start for start, _ in inputs[::group]], [rest for _, rest in inputs]
            widths = _padded_width(prompts), _padded_width(responses)
            if self.source.arch.encoder:
                widths = min(widths[0], self.limit), min(widths[1], self.limit - 1)
            if self.source.arch.encoder or sum(widths) <= self.limit:
                return [self._shared_prefix_pass(prompts, responses, *widths)]
        ids = [start + rest for start, rest in inputs]
        if self.model.arch.causal:
            return [self._decoder_pass([row or [self.source.tokenizer.eos_token_id] for row in ids], group)]
        types = [[0] * len(start) + [self.model.second_type] * len(rest) for start, rest in inputs]
        return self._padded_passes(_pooled_logits, ids, types if self.as_trained else None)

    def _decoder_pass(self, ids: list[list[int]], group: int) -> ForwardPass:
        """Returns a forward pass that computes the common prefix of each `group` consecutive texts once."""
        prefixes = [common_prefix(ids[start : start + group]) for start in range(0, len(ids), group)]
        suffixes = [row[len(prefixes[i // group]) :] for i, row in enumerate(ids)]
        suffix_width = _padded_width(suffixes) if any(suffixes) else 0
        width = min(_padded_width(prefixes), self.limit - suffix_width)
        # Run each text separately if a group has no common prefix, or if a prefix plus the padded suffixes
        # would exceed the model's length limit.
        if not all(prefixes) or width < max(map(len, prefixes)):
            return self._decoder_pass(ids, 1)
        return self._shared_prefix_pass(prefixes, suffixes, width, suffix_width)

    def _shared_prefix_pass(
        self, prefixes: list[list[int]], suffixes: list[list[int]], width: int, suffix_width: int
    ) -> ForwardPass:
        shape = len(prefixes), len(suffixes) // len(prefixes), suffix_width
        tokens, mask = (x.reshape(shape) for x in pad(suffixes, suffix_width))
        sequences = Sequences(*pad(prefixes, width, left=True), tokens, mask, mask)  # type: ignore[arg-type]
        return ForwardPass(_last_logits, (sequences, self.rows), range(len(suffixes)))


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


def _shortest(prompt: Text) -> Text:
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


def _group_size(prompts: list) -> int:
    """Infers the number of responses per prompt, from how often each prompt repeats consecutively."""
    return int(np.gcd.reduce([len(list(run)) for _, run in itertools.groupby(prompts)]))


def common_prefix(rows: list[list[int]]) -> list[int]:
    agreeing = itertools.takewhile(lambda tokens: len(set(tokens)) == 1, zip(*rows, strict=False))
    return [tokens[0] for tokens in agreeing]


def _padded_width(rows: list[list[int]]) -> int:
    return bucket(max(map(len, rows)))


def bucket(length: int) -> int:
    """Rounds a length up to one of 32, 64, 96, 128, 192, 256, 384, ..."""
    power = 1 << max(length - 1, 31).bit_length()
    return power * 3 // 4 if 64 < length <= power * 3 // 4 else power


@functools.partial(jax.jit, static_argnums=0)
def _mean_state(model: Transformer, params: Params, tokens: jax.Array, mask: jax.Array) -> jax.Array:
    return masked_mean(model.encode(params, tokens, mask).astype(jnp.float32), mask[..., None], axis=1)


@functools.partial(jax.jit, static_argnums=0)
def _first_state(model: Transformer, params: Params, tokens: jax.Array, mask: jax.Array) -> jax.Array:
    return model.encode(params, tokens, mask)[:, 0].astype(jnp.float32)


@functools.partial(jax.jit, static_argnums=0)
def _pooled_logits(
    model: Transformer, params: Params, tokens: jax.Array, mask: jax.Array, types: jax.Array | None = None
) -> jax.Array:
    return model.head(params, model.pooled(model.encode(params, tokens, mask, types), mask))


@functools.partial(jax.jit, static_argnums=(0, 3))
def _last_logits(model: Transformer, params: Params, sequences: Sequences, rows: int) -> jax.Array:
    """Returns the class logits at each response's last token, as [B x G, labels].

    The model runs on `rows` responses at a time.
    """
    head = functools.partial(model.last_head, params)
    logits = map_groups(head, sequences, sequences.response.shape[:2], rows)
    return logits.reshape(-1, logits.shape[-1])
