"""The reader's output heads: the standard span head, and the variants for QuAC and CoQA.

The parameters identify the kind: a span head has `score`, QuAC's adds `unanswerable`, CoQA's has neither.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp

from rlhf_jax.models.architecture import Params
from rlhf_jax.models.layers import Dense
from rlhf_jax.models.products import einsum
from rlhf_jax.models.transformer import Transformer
from rlhf_jax.sampling.rules import FORBIDDEN

KINDS = ("span", "quac", "coqa")
WORDS = ("yes", "no", "unknown")


class Logits(NamedTuple):
    start: jax.Array  # [N, T]
    end: jax.Array  # [N, T]
    unanswerable: jax.Array | None = None  # [N], QuAC only
    words: jax.Array | None = None  # [N, 3], for WORDS; CoQA only
    rationale: jax.Array | None = None  # [N, T], CoQA only


def kind_of(head: Params) -> str:
    return "coqa" if "gate" in head else "quac" if "unanswerable" in head else "span"


def new(kind: str, width: int, key: jax.Array) -> Params:
    keys = iter(jax.random.split(key, 16))

    def linear(inputs: int, outputs: int) -> Params:
        return dict(Dense(outputs).init(next(keys), jnp.zeros(inputs))["params"])

    def mlp(inputs: int, outputs: int) -> Params:
        return {"pool": linear(inputs, width), "score": linear(width, outputs)}

    if kind == "coqa":
        by_token = {name: mlp(width, 1) for name in ("start", "end", "gate", "attend")}
        pooled = {"pooler": linear(width, width), "yes_no": mlp(2 * width, 2), "unknown": mlp(2 * width, 1)}
        return by_token | pooled
    return {"score": linear(width, 2)} | ({"unanswerable": mlp(width, 1)} if kind == "quac" else {})


def read(
    model: Transformer,
    params: Params,
    tokens: jax.Array,
    mask: jax.Array,
    types: jax.Array,
    budget: int | None = None,
) -> Logits:
    """Runs the encoder and the head on right-padded windows [N, T]."""
    return apply(params["head"], model.encode(params, tokens, mask, types, budget).astype(jnp.float32), mask)


def apply(head: Params, hidden: jax.Array, mask: jax.Array) -> Logits:
    def linear(layer: Params, x: jax.Array) -> jax.Array:
        return einsum("...i,oi->...o", x, layer["weight"]) + layer["bias"]

    def mlp(name: str, x: jax.Array, activation: Callable = jax.nn.relu) -> jax.Array:
        return linear(head[name]["score"], activation(linear(head[name]["pool"], x)))

    def unpadded(logits: jax.Array) -> jax.Array:
        return jnp.where(mask, logits, FORBIDDEN)

    if "score" in head:
        start, end = map(unpadded, jnp.moveaxis(linear(head["score"], hidden), -1, 0))
        if "unanswerable" not in head:
            return Logits(start, end)
        return Logits(start, end, mlp("unanswerable", hidden[:, 0], jnp.tanh)[:, 0])

    start, end, rationale = (mlp(name, hidden)[..., 0] for name in ("start", "end", "gate"))
    gated = jax.nn.sigmoid(rationale)[..., None] * hidden
    attention = jax.nn.softmax(unpadded(mlp("attend", gated)[..., 0]))
    first = jnp.tanh(linear(head["pooler"], hidden[:, 0]))
    pooled = jnp.concatenate([einsum("nt,ntd->nd", attention, gated), first], -1)
    words = jnp.concatenate([mlp("yes_no", pooled), mlp("unknown", pooled)], -1)
    return Logits(unpadded(start), unpadded(end), words=words, rationale=rationale)
