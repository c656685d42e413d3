"""The reward `embedding`: how similar a completion's sentence embedding is to that of a data column."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from rlhf_jax.arrays.masking import masked_mean
from rlhf_jax.data import conversations
from rlhf_jax.data.layouts import Row
from rlhf_jax.errors import UserError
from rlhf_jax.hf.pretrained import Pretrained
from rlhf_jax.models.architecture import Params
from rlhf_jax.models.transformer import Transformer
from rlhf_jax.rewards.batching import Text, TextBatcher, best_widths
from rlhf_jax.rewards.neural import ModelReward
from rlhf_jax.rewards.text import column, plain, said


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
        quantize: str | None = None,
    ) -> None:
        super().__init__(Pretrained(name, "trunk"), dtype, rows, attention, quantize)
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
        ids = dict(zip(texts, self._tokenize(texts), strict=True))
        cut = [text for text in texts if len(ids[text]) > self.limit]
        for text in cut:
            check = self._response_too_long if text in completions else self._column_too_long
            if problem := check(len(ids[text])):
                raise UserError(problem)
            ids[text] = self._tokenize_truncated(text, "right")
        vectors = self._batcher(self.model, self.params, [Text(ids[text]) for text in texts])
        unit = {text: x / max(np.linalg.norm(x), 1e-12) for text, x in zip(texts, vectors, strict=True)}
        if log_metric:
            log_metric("embedding_texts_cut", len(cut))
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

    def widths(self) -> tuple[int, int]:
        assert self._expected is not None
        return 0, self._width(max(self._expected.longest_context, self._expected.longest_response))

    def _new_batcher(self) -> TextBatcher:
        widths = []
        if expected := self._expected:
            responses = expected.responses.ravel() + len(self._tokenize([""])[0])
            widths = best_widths(np.concatenate([expected.contexts, responses]), self.widths()[1])
        return TextBatcher(self.pool, widths, self.rows, self.limit)

    def _column_too_long(self, length: int) -> str | None:
        advice = "To cut its end, set reward.embedding.truncate, or pass truncate=True."
        return None if self.truncate else self._too_long(f"`{self.column}`", length, advice)


@jax.jit(static_argnums=0)
def _mean_state(
    model: Transformer, params: Params, tokens: jax.Array, mask: jax.Array, types: jax.Array
) -> jax.Array:
    return masked_mean(model.encode(params, tokens, mask).astype(jnp.float32), mask[..., None], axis=1)


@jax.jit(static_argnums=0)
def _first_state(
    model: Transformer, params: Params, tokens: jax.Array, mask: jax.Array, types: jax.Array
) -> jax.Array:
    return model.encode(params, tokens, mask)[:, 0].astype(jnp.float32)
