"""Encodes dataset rows as the initial prompts of episodes."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from rlhf_jax.data import conversations, tokens
from rlhf_jax.data.conversations import Message, note
from rlhf_jax.data.encoding import Dropped, Encoder, Example
from rlhf_jax.data.layouts import Row
from rlhf_jax.data.templates import ChatCutter
from rlhf_jax.data.tokens import length
from rlhf_jax.episodes.environments import Name, name_in
from rlhf_jax.errors import UserError

_TOO_LONG = "its prompt and tools exceed data.max_prompt_length"


def prompt_of(row: Mapping[str, Any], template: str = "") -> list[Message]:
    """Returns a row's prompt as messages. A missing prompt is an empty user message, for `reset` to fill."""
    prompt = row.get("prompt") or ""
    if isinstance(prompt, str):
        return [{"role": "user", "content": prompt}]
    if conversations.is_begun(prompt := conversations.chat(prompt, "prompt", template)):
        raise UserError("the prompt ends in a reply, but an episode starts with a new turn of the model.")
    return prompt


def options_of(row: Mapping[str, Any], schemas: Mapping[Name, list]) -> dict[str, Any]:
    """Returns the chat template's options for a row, including its environment's tool schemas."""
    tools = schemas[name_in(row, schemas)]
    return tokens.template_options({**row, "tools": tools})


@dataclass(frozen=True)
class EpisodeEncoder(Encoder):
    """Encodes each prompt as a chat that includes its tools' schemas."""

    schemas: Mapping[Name, list] = field(default_factory=dict)

    def __call__(self, row: Row, where: str) -> list[Example]:
        [example] = super().__call__(row, where)
        if self.legacy and example.prompt_cut:  # the task shortened it
            raise Dropped(_TOO_LONG)
        # A row without a prompt is identified by all its columns, since `reset` receives them.
        return [example if row.get("prompt") else example._replace(subject=json.dumps(row, default=str))]

    def _cut(self, row: Row, prompt: list[int], limit: int) -> tuple[Row, list[int]]:
        """Drops whole messages from the row, since episodes start from it. No message is cut in part."""
        cutter = ChatCutter(partial(self._encode, options=options_of(row, self.schemas)), limit, side=None)
        if self.legacy or (kept := cutter(row["prompt"], length(prompt))) is None:
            raise Dropped(_TOO_LONG)
        return row | {"prompt": kept.messages}, kept.ids

    def _prompts(self, row: Row) -> list:
        if row.get("tools"):
            note("the column `tools` is not used: the model sees the schemas of the environment's tools.")
        prompt = prompt_of(row, self.model.tokenizer.chat_template or "")
        return [(row | {"prompt": prompt}, self._encode(prompt, options_of(row, self.schemas)), [])]
