"""Rewards, loss terms, estimators and the optimizer: the built-in ones and the user's own."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

import jax.numpy as jnp
import optax
from ml_collections import ConfigDict

from rlhf_jax import logprobs
from rlhf_jax.config.imports import name_of, resolve
from rlhf_jax.errors import UserError
from rlhf_jax.method import Term
from rlhf_jax.rewards.neural import ClassifierReward, EmbeddingReward
from rlhf_jax.rewards.scoring import Reward
from rlhf_jax.rewards.text import ROUGE_KINDS, Rouge


def function(spec: Any, field: str, builtin: Mapping[str, Callable[[], Any]] | None = None) -> Any:
    """A callable, given as itself, as `place:name`, or by the name of a built-in one."""
    if builtin and isinstance(spec, str) and ":" not in spec:
        if spec not in builtin:
            raise UserError(
                f"{field} has {spec!r}. Choose from {', '.join(builtin)}, or name your own as "
                "`module:function` or `file.py:function`."
            )
        return builtin[spec]()
    found = resolve(spec, field)
    if not callable(found):
        raise UserError(f"{field} needs a function, but {spec!r} is a {type(found).__name__}.")
    return found


def rewards(config: ConfigDict) -> list[Reward]:
    c, dtype = config.reward, jnp.dtype(config.model.dtype)
    if not c.functions:
        raise UserError("reward.functions is empty. Name at least one reward, such as `my_rewards.py:score`.")
    builtin: dict[str, Callable[[], Any]] = {
        "embedding": lambda: EmbeddingReward(**c.embedding, dtype=dtype),
        "classifier": lambda: ClassifierReward(**c.classifier, dtype=dtype),
    }
    builtin |= {kind: lambda kind=kind: Rouge(kind, c.rouge.column) for kind in ROUGE_KINDS}  # type: ignore[misc]
    names = [name_of(spec) for spec in c.functions]
    return [
        Reward(
            name if names.count(name) == 1 else f"{name}_{i}",
            function(spec, "reward.functions", builtin),
            weight,
        )
        for i, (name, spec, weight) in enumerate(
            zip(names, c.functions, c.weights or [1.0] * len(names), strict=True)
        )
    ]


def kl_estimator(config: ConfigDict, default: str) -> Callable:
    return function(
        config.kl.estimator or default, "kl.estimator", {"k1": lambda: logprobs.k1, "k3": lambda: logprobs.k3}
    )


def loss_terms(ours: Mapping[str, Term], specs: Any) -> dict[str, Term]:
    """Adds the user's terms. One with a name of ours replaces it, and None removes it.

    A bare function that replaces a term keeps that term's coefficient and weights.
    """
    terms = dict(ours)
    for spec in specs if isinstance(specs, tuple | list) else [specs] * (specs is not None):
        found = resolve(spec, "train.loss_terms")
        named = {name_of(spec.fn if isinstance(spec, Term) else spec): found}
        for name, term in (found if isinstance(found, Mapping) else named).items():
            term = resolve(term, "train.loss_terms")
            if term is None:
                if terms.pop(name, None) is None:
                    raise UserError(f"train.loss_terms removes `{name}`, but the terms are {list(terms)}.")
            elif isinstance(term, Term):
                terms[name] = term
            else:
                fn = function(term, "train.loss_terms")
                terms[name] = dataclasses.replace(terms[name], fn=fn) if name in terms else Term(fn)
    return terms


def custom_optimizer(spec: Any) -> optax.GradientTransformation:
    """An Optax optimizer, or a function without arguments that makes one."""
    found = resolve(spec, "optimizer.custom")
    try:
        found = found() if callable(found) else found
    except TypeError as error:
        raise UserError(f"optimizer.custom is called without arguments, which raised: {error}") from error
    if not isinstance(found, optax.GradientTransformation):
        raise UserError(f"optimizer.custom needs an Optax optimizer, not a {type(found).__name__}.")
    return found
