"""Upgrades the `config.json` of an earlier format as it is read. The file itself is not changed."""

from collections.abc import Mapping
from typing import Any

from flax.traverse_util import flatten_dict, unflatten_dict

from rlhf_jax.config.sections import settings_for

FORMAT = 2
BALANCE_COEF = "model.router_aux_loss_coef"  # runs from before this field had no balance loss, so they get 0
# Marks a string's hash in a format 1 `config.json`, which hashed strings without masking credentials.
_FORMAT_1_TEXT = "<unmasked text"

# The old defaults for runs whose `config.json` has format 1. All algorithms shared them.
_FORMAT_1_DEFAULTS = {
    "data.legacy_tokens": True,
    "data.max_prompt_length": 512,
    "data.max_completion_length": 256,
    "generation.learned_stops": False,
    "generation.max_new_tokens": 53,
    "optimizer.eps": 1e-5,
    "pretraining.max_length": 128,
    "train.epochs": None,
    "train.steps": 100,
}


def format_1_defaults(algorithm: object = "ppo") -> dict[str, object]:
    """Returns every field's default for runs whose `config.json` has format 1, in JSON types."""
    declared = {name: x.default for name, x in settings_for(algorithm).items()}
    return {name: list(x) if isinstance(x, tuple) else x for name, x in declared.items()} | _FORMAT_1_DEFAULTS


def upgraded(record: Mapping[str, Any]) -> dict[str, Any]:
    """Converts the contents of a `config.json` to the current format."""

    def upgraded_run(run: Mapping[str, Any]) -> dict[str, Any]:
        current = _without_removed_fields(run if record["format"] == FORMAT else _from_format_1(run))
        if BALANCE_COEF not in flatten_dict(run["config"], sep="."):
            current["config"]["model"] = {**current["config"].get("model", {}), "router_aux_loss_coef": 0.0}
        return current

    parents = {"parents": list(map(upgraded_run, record["parents"]))} if "parents" in record else {}
    return upgraded_run(record) | parents | {"format": FORMAT}


def is_same_fingerprint(recorded: str, current: str) -> bool:
    """Whether a fingerprint saved in `config.json` matches the current one.

    Strings now have credentials and folder names masked before hashing, but format 1 hashed them unmasked. A
    format 1 hash cannot be compared with a masked string's hash, so the two are assumed to match.
    """
    if recorded.startswith(_FORMAT_1_TEXT):
        return current.startswith("<masked") or recorded.replace(_FORMAT_1_TEXT, "<text") == current
    return recorded == current


def _without_removed_fields(run: Mapping[str, Any]) -> dict[str, Any]:
    config = dict(run["config"])
    config["train"] = {name: x for name, x in config["train"].items() if name != "pack_tokens"}
    return {**run, "config": config, "set": [name for name in run["set"] if name != "train.pack_tokens"]}


def _from_format_1(record: Mapping[str, Any]) -> dict[str, Any]:
    """Upgrades a format 1 `config.json`, adding the newer fields and the list of fields that the user set."""
    defaults = format_1_defaults()
    given = flatten_dict(record["config"], sep=".")
    # When `config.json` had format 1, reward models always truncated long texts, and dynamic sampling used
    # the total reward.
    rewards = given.get("reward.functions", ())
    defaults |= {f"reward.{name}.truncate": True for name in ("classifier", "embedding") if name in rewards}
    if given.get("rollout.dynamic_batches", 1) > 1:
        defaults["rollout.dynamic_reward"] = "total"
    fields = defaults | given
    if fields["algorithm"] == "reward_model":  # runs of format 1 ignored the chat template for reward models
        fields["model.chat_template"] = None
    # Values that came from a built-in recipe are treated as defaults, not as set by the user. A resumed run
    # then keeps them even if the current recipe no longer sets them.
    defaults |= (record.get("recipe") or {}).get("values") or {}
    were_set = [name for name, value in fields.items() if value != defaults.get(name, ...)]
    if fields["train.epochs"]:  # in format 1, epochs took precedence over steps
        fields["train.steps"] = None
    kept = {name: value for name, value in record.items() if name != "recipe"}
    if "captured" in kept:
        kept["captured"] = {name: x.replace("<text", _FORMAT_1_TEXT) for name, x in kept["captured"].items()}
    return kept | {"config": unflatten_dict(fields, sep="."), "set": were_set}
