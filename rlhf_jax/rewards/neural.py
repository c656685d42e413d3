"""Model-based rewards. Each model uses its own tokenizer, so its vocabulary may differ from the policy's."""

import functools
import itertools
import json
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from rlhf_jax.arrays import packing
from rlhf_jax.arrays.masking import masked_mean
from rlhf_jax.arrays.microbatches import map_groups
from rlhf_jax.arrays.sequences import Sequences, pad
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
from rlhf_jax.rewards.text import column, plain, said

# Marks a reward model that rlhf_jax trained, whose input must be tokenised as it was in training.
REWARD_FILE = "rlhf_jax_reward.json"
ROWS = 8  # default batch size per device, used outside a run and on a CPU
_SHORTER_RESPONSES = (
    "A response is never cut. Lower generation.max_new_tokens, or use a model that reads more."
)
_STAND_IN = "."  # placeholder for a prompt or response, used to count the remaining tokens

Text = str | list[Message]
# A classifier's input: (prompt ids, response ids), or (the whole text's ids, []).
Input = tuple[list[int], list[int]]


class ModelReward:
    """A frozen model whose config is checked on construction and whose weights load on first use.

    It scores `rows` texts per device at a time. If `rows` is None, a run sets it to as many as fit.
    """

    pool: Callable[..., jax.Array]  # (model, params, tokens, mask) -> an array with one row per text

    def __init__(
        self, source: Pretrained, dtype: DTypeLike, rows: int | None, attention: str = "auto"
    ) -> None:
        self.source = source
        self.model = Transformer(source.arch, dtype, second_type=source.second_type).fused(attention)
        self.rows, self.has_fixed_rows = rows or ROWS, rows is not None
        self.limit = min(source.arch.max_positions or 2**31, source.tokenizer.model_max_length)

    @functools.cached_property
    def shapes(self) -> Params:
        return jax.eval_shape(self.model.cast, self.source.shapes())

    @functools.cached_property
    def params(self) -> Params:
        return self.source.load(self.shapes)

    def lengths(self, prompt: int, response: int, group: int) -> tuple[int, int]:
        """Returns the padded lengths of a group's shared prefix and of each suffix, for memory planning."""
        return 0, min(bucket(prompt + response), self.limit)

    def plan(self, compile_: Callable[..., Any], params: Params, prompts: int, *sizes: int) -> None:
        """Compiles the largest program that would score these prompts. `sizes` are as in `lengths`."""
        shape = self._batch_size(prompts * sizes[-1]), self.lengths(*sizes)[1]
        compile_("reward", self.pool, self.model, params, np.zeros(shape, np.int32), np.zeros(shape, bool))

    def fingerprint(self) -> str:
        with hosts.local_mesh():
            return self.source.fingerprint(self.params)

    def tokenize(self, texts: list[str], side: str, *, special: bool = True) -> tuple[list[list[int]], int]:
        """Returns token ids truncated on `side`, keeping special tokens, and how many texts were cut."""
        tokenizer, ids = self.source.tokenizer, self._whole_ids(texts, special=special)
        if cut := sum(len(row) > self.limit for row in ids):
            tokenizer.truncation_side = side
            ids = tokenizer(
                texts, add_special_tokens=special, truncation=True, max_length=self.limit
            ).input_ids
        return ids, cut

    def _whole_ids(self, texts: list[str], *, special: bool = True) -> list[list[int]]:
        return self.source.tokenizer(texts, add_special_tokens=special, verbose=False)["input_ids"]

    def _too_long(self, what: str, length: int, advice: str) -> str | None:
        if length <= self.limit:
            return None
        return f"{self.source.name} reads {self.limit:,} tokens, but needs {length:,} for {what}. {advice}"

    def _batch_size(self, texts: int) -> int:
        """Returns the batch size, capped at the next power of two so that a few texts get little padding."""
        devices = sharding.axis_size(sharding.ROWS)
        return devices * min(self.rows, max(1 << ((texts - 1) // devices).bit_length(), ROWS))

    def run(
        self, fn: Callable[..., jax.Array], ids: Sequence[list[int]], *more: list[list[int]]
    ) -> np.ndarray:
        """Applies `fn` to batches sorted by length, padded to a few shapes to limit recompilation.

        Each entry of `more` holds one number per token, and is passed to `fn` as an extra argument.
        """
        size = self._batch_size(len(ids))
        order = sorted(range(len(ids)), key=lambda i: len(ids[i]))
        results = []
        for start in range(0, len(order), size):
            chosen = order[start : start + size]
            width = min(bucket(len(ids[chosen[-1]])), self.limit)
            filler: list[list[int]] = [[]] * (size - len(chosen))
            (tokens, mask), *others = (
                pad([rows[i] for i in chosen] + filler, width) for rows in (ids, *more)
            )
            results.append(fn(self.model, self.params, tokens, mask, *(values for values, _ in others)))
        return np.concatenate(jax.device_get(results))[np.argsort(order)]


class EmbeddingReward(ModelReward):
    """The cosine similarity between embeddings of the completion and of a column, by default the prompt.

    A text beyond the model's limit is refused. With `truncate`, the column's text is cut at its end instead.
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
        self, completions: list, log_metric: Callable[[str, float], None] | None = None, **columns: Any
    ) -> list[float | None]:
        completions, targets = list(map(said, completions)), column(columns, self.column)
        texts = list(dict.fromkeys(plain(text) for text in [*completions, *targets] if text is not None))
        ids, responses = self._whole_ids(texts), set(completions)
        cut = [i for i, row in enumerate(ids) if len(row) > self.limit]
        for i in cut:
            if problem := self._problem(len(ids[i]), is_response=texts[i] in responses):
                raise UserError(problem)
            [ids[i]], _ = self.tokenize([texts[i]], "right")
        vectors = self.run(self.pool, ids)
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
        special_tokens, target = map(len, self._whole_ids(["", self.context(row)]))
        problem = self._problem(special_tokens + response_length, is_response=True)
        return problem or self._problem(target, is_response=False)

    def _problem(self, length: int, *, is_response: bool) -> str | None:
        if is_response:
            return self._too_long("the response", length, _SHORTER_RESPONSES)
        advice = "To cut its end, set reward.embedding.truncate, or pass truncate=True."
        return None if self.truncate else self._too_long(f"`{self.column}`", length, advice)


class ClassifierReward(ModelReward):
    """Scores prompt + completion with a sequence classifier.

    A text beyond the model's limit is refused. With `truncate`, the prompt is cut instead: a text loses its
    start, and a chat its oldest turns. The completion is never cut.
    With one label the reward is the logit; with several, the probability of `label` (a name or an index).
    `output` overrides that. A decoder is read at the last token that is not padding, as in Transformers.
    `add_eos` appends EOS and reads the score there, for reward models that were trained that way.
    A reward model that rlhf_jax trained has its input tokenised as in training, EOS included.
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
        pack: bool = True,
    ) -> None:
        super().__init__(Pretrained(name, "classifier"), dtype, rows, attention)
        self.pool, self.pack, self.truncate = _pooled_logits, pack, truncate
        self.as_trained = bool(self.source.json(REWARD_FILE) or self.source.arch.encoder)
        if self.as_trained:  # training was not bound by the tokenizer's `model_max_length`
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
        **columns: Any,
    ) -> list[float]:
        if continuations and self.with_prompt:
            pairs = zip(completions, continuations, strict=True)
            completions = [joined if isinstance(text, str) else text for text, joined in pairs]
        lists = {name: values for name, values in columns.items() if isinstance(values, list)}
        rows = ({name: values[i] for name, values in lists.items()} for i in range(len(prompts)))
        options = [encoding.template_options(row) for row in rows]
        completions = [x if isinstance(x, str) else list(map(_with_valid_calls, x)) for x in completions]
        inputs = self._encode(prompts, completions, options)
        cut = [i for i, parts in enumerate(inputs) if self._length(parts) > self.limit]
        for i in cut:
            if problem := self._problem(prompts[i], completions[i], options[i]):
                raise UserError(problem)
            inputs[i] = self._shortened(prompts[i], completions[i], options[i])
        logits = self._by_parts(inputs) if self.as_trained else self._by_text(prompts, inputs)
        if log_metric:
            log_metric("classifier_texts_cut", len(cut))
        if self.output == "probability":
            others = logits if logits.shape[1] > 1 else np.pad(logits, ((0, 0), (0, 1)))
            logits = np.exp(logits - np.logaddexp.reduce(others, axis=1, keepdims=True))
        return logits[:, self.label].tolist()

    def context(self, row: Row) -> str:
        return plain(row["prompt"]) + str(row.get("tools") or "") if self.with_prompt else ""

    def length_problem(self, row: Row, response_length: int) -> str | None:
        prompt, options = row["prompt"], encoding.template_options(row)
        response = _STAND_IN if isinstance(prompt, str) else [{"role": "assistant", "content": _STAND_IN}]
        return self._problem(prompt, response, options, response_length - 1)

    def lengths(self, prompt: int, response: int, group: int) -> tuple[int, int]:
        if not self.model.arch.causal or not self.with_prompt:
            return super().lengths(prompt * self.with_prompt, response, group)
        if group == 1 and not self.as_trained:  # a group of one shares its whole text
            return super().lengths(prompt, response, group)[::-1]
        rest = min(bucket(response), self.limit // 2)
        return min(bucket(prompt), self.limit - rest), rest

    def plan(self, compile_: Callable[..., Any], params: Params, prompts: int, *sizes: int) -> None:
        if not self.model.arch.causal:
            return super().plan(compile_, params, prompts, *sizes)
        (shared, suffix), group = self.lengths(*sizes), sizes[-1]
        if not shared:  # with no shared prefix, each text is treated as a separate prompt
            prompts, group, shared, suffix = prompts * group, 1, suffix, 0
        sequences = Sequences.blank(prompts, shared, group, suffix)
        compile_("reward", last_logits, self.model, params, sequences, self.rows)

    def _encode(self, prompts: list, completions: list, options: list) -> list[Input]:
        """Tokenises the texts without truncation."""
        source, rows = self.source, list(zip(prompts, completions, options, strict=True))
        if self.as_trained:
            group = _group_size(list(zip(prompts, options, strict=True)))
            starts = [encoding.encode(source, prompts[i], options[i]) for i in range(0, len(prompts), group)]
            return [(starts[i // group], encoding.response(source, *row)) for i, row in enumerate(rows)]
        templated = (
            self.with_prompt and bool(source.tokenizer.chat_template) and not isinstance(prompts[0], str)
        )
        texts = [self._text(*row, templated) for row in rows]
        return [(ids, []) for ids in self._whole_ids(texts, special=not templated)]

    def _length(self, parts: Input, more_response: int = 0) -> int:
        """Returns the positions that an input needs. For an encoder-decoder, only the longer part counts."""
        start, rest = len(parts[0]), len(parts[1]) + more_response
        return max(start, rest + 1) if self.source.arch.encoder else start + rest

    def _problem(self, prompt: Text, completion: Text, options: dict, more_response: int = 0) -> str | None:
        def length(prompt: Text) -> int:
            return self._length(self._encode([prompt], [completion], [options])[0], more_response)

        if problem := self._too_long("the response", length(_shortest(prompt)), _SHORTER_RESPONSES):
            return problem
        advice = "To cut the prompt, set reward.classifier.truncate, or pass truncate=True."
        return (
            None if self.truncate else self._too_long("the prompt and the response", length(prompt), advice)
        )

    def _shortened(self, prompt: Text, completion: Text, options: dict) -> Input:
        """Truncates the prompt of an input whose response is known to fit."""

        def encode(prompt: Text) -> Input:
            return self._encode([prompt], [completion], [options])[0]

        def limited_ids(chat: list[Message]) -> list[int]:
            start, rest = encode(chat)
            return start if self.source.arch.encoder else start + rest

        if not isinstance(prompt, str):
            kept = ChatCutter(limited_ids, self.limit, "left")(prompt, len(limited_ids(prompt)))
            return encode(kept.messages if kept else _shortest(prompt))
        if not self.as_trained:
            [ids], _ = self.tokenize([self._text(prompt, completion, options, templated=False)], "left")
            return ids, []
        start, rest = encode(prompt)
        room = self.limit if self.source.arch.encoder else self.limit - len(rest)
        return encoding.truncate(self.source, start, room, "left"), rest

    def _by_parts(self, inputs: list[Input]) -> np.ndarray:
        starts, rests = [start for start, _ in inputs], [rest for _, rest in inputs]
        width, rest_width = (bucket(max(map(len, rows))) for rows in (starts, rests))
        if self.source.arch.encoder:
            width, rest_width = min(width, self.limit), min(rest_width, self.limit - 1)
        elif width + rest_width > self.limit:  # there is no room to pad the two parts separately
            joined = [start + rest for start, rest in inputs]
            if self.model.arch.causal:
                return self._causal(starts, joined)
            types = [[0] * len(start) + [self.model.second_type] * len(rest) for start, rest in inputs]
            return self.run(self.pool, joined, types)
        group = _group_size(starts)
        responses = [rests[i : i + group] for i in range(0, len(rests), group)]
        return self._last_logits(
            Sequences.from_lists(starts[::group], responses, prompt_length=width, response_length=rest_width)
        )

    def _by_text(self, prompts: list, inputs: list[Input]) -> np.ndarray:
        ids = [row for row, _ in inputs]
        if not self.model.arch.causal:
            return self.run(self.pool, ids)
        padding = None if self.end else self.source.config.get("pad_token_id")
        for row in ids:  # Transformers reads the last token that is not padding
            while len(row) > 1 and row[-1] == padding:
                row.pop()
        return self._causal(prompts, ids)

    def _text(self, prompt: Any, completion: Any, options: dict, templated: bool) -> str:
        if templated:
            return encoding.chat_text(self.source, prompt + completion, generate=False, options=options)
        if not self.with_prompt:
            return said(completion) + self.end
        return (prompt + completion if isinstance(prompt, str) else plain(prompt + completion)) + self.end

    def _causal(self, prompts: list, ids: list[list[int]]) -> np.ndarray:
        """Returns a decoder's class logits, computing each group's longest common prefix only once."""
        ids = [row or [self.source.tokenizer.eos_token_id] for row in ids]
        group = _group_size(prompts)
        groups = [ids[start : start + group] for start in range(0, len(ids), group)]
        shared = [_common_prefix(rows) for rows in groups]
        rests = [[row[len(start) :] for row in rows] for start, rows in zip(shared, groups, strict=True)]
        longest, rest = max(map(len, shared)), max(len(row) for rows in rests for row in rows)
        rest_width = bucket(rest) if rest else 0
        width = min(bucket(longest), self.limit - rest_width)
        if not all(shared) or width < longest:  # nothing in common, or no room for the padding
            return self._causal(list(range(len(ids))), ids)
        sequences = Sequences.from_lists(shared, rests, prompt_length=width, response_length=rest_width)
        return self._last_logits(sequences)

    def _last_logits(self, sequences: Sequences) -> np.ndarray:
        sequences = (
            packing.for_groups(sequences, self.rows) if self.pack and self.model.arch.causal else sequences
        )
        logits = np.asarray(last_logits(self.model, self.params, sequences, self.rows))
        return logits.reshape(-1, logits.shape[-1])


def _shortest(prompt: Text) -> Text:
    """Returns the least that truncation leaves of a prompt: any system message, and one token of text."""
    if isinstance(prompt, str):
        return _STAND_IN
    return [*(x for x in prompt if x["role"] == "system"), {"role": "user", "content": _STAND_IN}]


def _with_valid_calls(message: Message) -> Message:
    """Turns tool calls that lack a name or object arguments into text, as chat templates reject them."""
    try:
        if "tool_calls" in message:
            conversations.chat([message], "completion")
    except UserError:
        return {
            "role": "assistant",
            "content": (message.get("content") or "") + json.dumps(message["tool_calls"]),
        }
    return message


def _group_size(prompts: list) -> int:
    return int(np.gcd.reduce([len(list(run)) for _, run in itertools.groupby(prompts)]))


def _common_prefix(rows: list[list[int]]) -> list[int]:
    agreeing = itertools.takewhile(lambda tokens: len(set(tokens)) == 1, zip(*rows, strict=False))
    return [tokens[0] for tokens in agreeing]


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
def last_logits(model: Transformer, params: Params, sequences: Sequences, limit: int) -> jax.Array:
    """Returns a decoder's class logits after each response's last token, [B, G, labels]."""
    head = functools.partial(model.last_head, params)
    return map_groups(head, sequences, sequences.response.shape[:2], limit)
