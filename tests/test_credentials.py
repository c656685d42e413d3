"""Keys are hidden wherever they may be, and ordinary values that only resemble them are not."""

import dataclasses

import pytest

from rlhf_jax import Algorithm, load_config
from rlhf_jax.config import record
from rlhf_jax.credentials import redact
from rlhf_jax.hf.export import without_private


@pytest.mark.parametrize(
    "message", ["Unknown key: Population", "unexpected token: 3.14159265", "cannot parse x&y=3", "why?x=1"]
)
def test_a_tools_ordinary_error_reaches_the_model_whole(message):
    assert redact(message) == message


@pytest.mark.parametrize(
    "message",
    [
        "Max retries with url: /v1/search?q=a&k=XXXX",
        "bad api_key: XXXX",
        "token=XXXX1234abcd",
        "ftp://me:XXXX@a.invalid",
    ],
)
def test_a_key_in_an_error_does_not(message):
    assert "XXXX" not in redact(message)


@dataclasses.dataclass(frozen=True)
class JudgeSettings:
    api_key: str = ""


def test_a_record_hides_keys_in_any_of_the_users_fields_and_keeps_ordinary_values():
    ordinary = {"revision": "0123456789abcdef" * 2, "answer_key": "Solution", "end_token": "ENDOFTEXT"}
    algorithm = Algorithm("mine", dict, JudgeSettings, data="pairs")
    config = load_config(
        algorithm=algorithm, mine={"api_key": "made-up"}, user=ordinary | {"password": 20240101}
    )
    recorded = record.fields(config)
    assert recorded["mine.api_key"] == recorded["user.password"] == "[hidden]"
    assert {name: recorded[f"user.{name}"] for name in ordinary} == ordinary


def test_an_export_drops_the_keys_and_paths_in_its_base_models_config():
    public = {"eos_token": "</s>", "architectures": ["GPT2LMHeadModel"], "extra_special_tokens": ["/a/b"]}
    private = {
        "access_token": "a",
        "wandb_api_key": "b",
        "x": "hf_" + "a" * 20,
        "files": ["/data/me/a.jsonl"],
    }
    assert without_private(public | private) == public
