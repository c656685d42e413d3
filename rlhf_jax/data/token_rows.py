"""Converts the Python API's queries and responses: texts, messages, or token ids with -1 for padding."""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from rlhf_jax.arrays.sequences import pad
from rlhf_jax.data import conversations, templates
from rlhf_jax.data.tokens import encode, truncate
from rlhf_jax.data.truncation import ChatCutter
from rlhf_jax.errors import UserError
from rlhf_jax.hf.pretrained import Pretrained

PAD = -1


def query_ids(model: Pretrained, queries: Any) -> list[list[int]]:
    """Returns each query's token ids, without padding."""
    if isinstance(queries, str) or not len(queries):
        raise UserError("Give a list of one or more queries.")
    queries, rows = _listed(queries), []
    if isinstance(queries, dict) or any(isinstance(query, dict) for query in queries):
        raise UserError("A message is not a query. Wrap the chat in a list, as in [[system, user]].")
    for query in queries:
        ids = encode(model, query) if _is_chat(query) or isinstance(query, str) else _checked(model, query)
        rows.append([i for i in ids if i != PAD])
    if not all(rows):
        raise UserError(f"Query {rows.index([])} has no tokens.")
    return rows


def cut_query(model: Pretrained, query: object, ids: list[int], limit: int, side: str) -> list[int]:
    """Truncates a query's full `ids` to `limit` tokens. A chat is truncated as in training."""
    if len(ids) <= limit or not _is_chat(query):
        return truncate(model, ids, limit, side)
    messages = conversations.chat(query, "prompt", templates.source(model))
    if kept := ChatCutter(lambda x: encode(model, x), limit, side)(messages, len(ids)):
        return kept.ids
    raise UserError(
        f"A chat's system message and template alone exceed the limit of {limit} tokens. Raise it."
    )


def response_ids(
    model: Pretrained, responses: Any, queries: int, group: int | None
) -> tuple[np.ndarray, np.ndarray]:
    """Returns ids and a mask, each [queries, group, length]. If `responses` is None, the length is 0."""
    if responses is None:
        responses = [[[]] * (1 if group is None else group)] * queries
    groups = [[_checked(model, response) for response in each] for each in _listed(responses)]
    sizes = {len(each) for each in groups} | ({group} if group else set())
    if len(groups) != queries or len(sizes) != 1 or 0 in sizes:
        raise UserError(
            f"{queries} queries need as many groups of responses, of one size above 0, but there are "
            f"{len(groups)} of sizes {sorted(sizes)}."
        )
    tokens, mask = pad([response for each in groups for response in each])
    mask &= tokens != PAD
    if (mask[:, 1:] > mask[:, :-1]).any():
        raise UserError("Padding (-1) may only come at the end of a response.")
    shape = (queries, len(groups[0]), mask.shape[-1])
    return (tokens * mask).reshape(shape), mask.reshape(shape)


def _is_chat(query: object) -> bool:
    return isinstance(query, list | tuple) and bool(query) and isinstance(query[0], dict)


def _listed(rows: Any) -> Any:
    return rows.tolist() if hasattr(rows, "tolist") else rows


def _checked(model: Pretrained, row: ArrayLike) -> list[int]:
    ids, size = np.asarray(row), model.arch.vocab_size
    if ids.ndim != 1 or (ids.size and (ids.dtype.kind not in "iu" or ids.min() < PAD or ids.max() >= size)):
        raise UserError(
            f"Expected a row of token ids below {size}, with -1 for padding, but found {row!r:.60}. "
            "Queries are [batch, length] and responses [batch, responses, length]."
        )
    return ids.tolist()
