"""The part of a run's config that its model card may publish.

Only what is known to be public is shown, so a new or user-defined field that holds text is private.
"""

import os
import re
from collections.abc import Mapping

from rlhf_jax import credentials
from rlhf_jax.config.user_code import FUNCTION_LISTS
from rlhf_jax.hf import tiny
from rlhf_jax.settings import Range, Setting

NOT_SHOWN = "(not shown)"
_TEXT_FIELDS = (
    *("model.added_tokens", "model.type_markers", "model.lora_targets", "generation.stop_tokens"),
    *("generation.stop_strings", "evaluation.best_metric", "rewriting.references"),
)
# A built-in name, `FILE.py:name`, `module:name`, or the `<name ...>` that is recorded for a Python object.
_FUNCTION = re.compile(r"(?:.+\.py:|[\w.]+:)?([\w.]+)$|<((?:[-\d.e]+ x )?\w+)")
_HUB_NAME = r"\w[\w.-]*/\w[\w.-]*"


def public_config(changed: Mapping[str, object], settings: Mapping[str, Setting]) -> dict[str, object]:
    """Takes recorded values by dotted name. The `user` section is left out, names included."""
    return {
        name: _public(name, value, settings[name])
        for name, value in changed.items()
        if name in settings and not name.startswith("user.") and not credentials.names_credential(name)
    }


def _public(name: str, value: object, setting: Setting) -> object:
    if isinstance(value, list):
        return [_public(name, item, setting) for item in value]
    if isinstance(value, dict):
        return {key: _public(name, x, setting) for key, x in value.items() if name == "train.loss_terms"}
    if not isinstance(value, str) or not isinstance(
        setting.allowed, Range
    ):  # a number, or one of some choices
        return value
    if name in _TEXT_FIELDS or (name, value) == ("model.chat_template", "tools"):
        return value
    if setting.location:
        return value if _is_published(value) else NOT_SHOWN
    is_code = name in FUNCTION_LISTS or (setting.kind is object and re.match(r"<|.+\.py:", value))
    function = _FUNCTION.match(value) if is_code else None
    return function[1] or function[2] if function else NOT_SHOWN


def _is_published(location: str) -> bool:
    """Whether a model or a data set is built in or on the Hub. `org/name` may also be a relative path."""
    from huggingface_hub import try_to_load_from_cache

    if not location or location.startswith(("builtin:", tiny.PREFIX)):
        return True
    if data := re.fullmatch(rf"hub:({_HUB_NAME})[\w#:@.%\[\]-]*", location):
        return not os.path.exists(data[1])
    model = re.fullmatch(rf"({_HUB_NAME})(?:@([\w.-]+))?", location)
    return bool(model and try_to_load_from_cache(model[1], "config.json", revision=model[2]))
