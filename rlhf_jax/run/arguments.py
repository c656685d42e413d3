"""Turns the keyword arguments of `train` and the other modes into config fields and data splits."""

import os
from collections.abc import Callable, Iterable, Mapping, Sequence

from ml_collections import ConfigDict

from rlhf_jax.config.fields import complete, override, without_stock_validation
from rlhf_jax.config.sections import algorithm_of
from rlhf_jax.data.mixture import Mixture
from rlhf_jax.errors import UserError
from rlhf_jax.flax_module import FlaxModule

Location = str | os.PathLike | None
Data = str | os.PathLike | Iterable | Mixture | None  # a path, or rows in any of the forms that `train` lists
Function = Callable | str | None  # a string is a built-in name, `FILE.py:name` or `module:name`
Functions = Function | Sequence[Function]
# The data splits to read, by name. Each value is the split's rows, or None to use the config's data set.
Splits = dict[str, object]
HELD_OUT: Splits = {"validation": None, "test": None}

# Maps each keyword argument of `train` to the data split or the config field that it sets.
SPLITS = {"train_data": "train", "validation_data": "validation", "test_data": "test"}
FIELDS = {
    "model": "model.module",
    "rewards": "reward.functions",
    "loss_terms": "train.loss_terms",
    "advantage_estimator": "{section}.advantage_estimator",
    "kl_estimator": "kl.estimator",
    "optimizer": "optimizer.custom",
    "metrics": "evaluation.metrics",
    "experience_maker": "train.experience_maker",
    "tools": "environment.tools",
    "environment_factory": "environment.factory",
}


def run_arguments(variables: Mapping[str, object]) -> dict[str, object]:
    """Picks the keyword arguments that override the config from the `locals()` of `train` or `evaluate`."""
    return {name: value for name, value in variables.items() if name in SPLITS | FIELDS}


def with_arguments(config: ConfigDict, arguments: Mapping[str, object]) -> tuple[ConfigDict, Splits]:
    """Applies `train`'s keyword arguments. Returns a copy of the config, and the data splits."""
    if unknown := arguments.keys() - SPLITS.keys() - FIELDS.keys():
        raise TypeError(f"There is no argument {min(unknown)!r}. There are: {', '.join([*SPLITS, *FIELDS])}.")
    config = complete(config)
    algorithm = algorithm_of(config.algorithm)
    given = {name: value for name, value in arguments.items() if value is not None}
    if "advantage_estimator" in given and "advantage_estimator" not in config.get(algorithm.section, ()):
        raise UserError(f"The algorithm {algorithm.name!r} takes no advantage estimator.")
    fields = {name: field.format(section=algorithm.section) for name, field in FIELDS.items()}
    override(config, {fields[name]: value for name, value in given.items() if name in fields})
    if isinstance(module := config.model.module, FlaxModule):
        # Show the Flax module's name in messages and the report, in place of the recipe's pretrained model.
        config.model.name = module.name
    if "train_data" in given:
        without_stock_validation(config, given["train_data"])
    if isinstance(mixture := given.get("train_data"), Mixture) and mixture.weights is not None:
        config.data.weights = mixture.config_weights()
    return config, {split: given.get(name) for name, split in SPLITS.items()}
