"""The keywords of `rlhf_jax.train` that stand in for fields of the config, which the other modes take too."""

from collections.abc import Mapping

from ml_collections import ConfigDict

from rlhf_jax.config.fields import algorithm_of, complete, override, without_stock_validation
from rlhf_jax.errors import UserError

SPLITS = {"train_data": "train", "validation_data": "validation", "test_data": "test"}
FIELDS = {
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


def with_arguments(
    config: ConfigDict, arguments: Mapping[str, object]
) -> tuple[ConfigDict, dict[str, object]]:
    """Returns a copy of the config with these keywords applied, and each split's rows or None."""
    if unknown := arguments.keys() - SPLITS.keys() - FIELDS.keys():
        raise TypeError(f"There is no argument {min(unknown)!r}. There are: {', '.join([*SPLITS, *FIELDS])}.")
    config = complete(config)
    algorithm, given = algorithm_of(config.algorithm), {k: x for k, x in arguments.items() if x is not None}
    if "advantage_estimator" in given and "advantage_estimator" not in config.get(algorithm.section, ()):
        raise UserError(f"The algorithm {algorithm.name!r} takes no advantage estimator.")
    override(
        config, {FIELDS[k].format(section=algorithm.section): x for k, x in given.items() if k in FIELDS}
    )
    if "train_data" in given:
        without_stock_validation(config, given["train_data"])
    return config, {split: given.get(name) for name, split in SPLITS.items()}
