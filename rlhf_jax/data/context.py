"""The longest rows that a run's models can read, and the refusal of longer ones."""

from collections.abc import Iterable
from dataclasses import dataclass

from rlhf_jax.errors import UserError
from rlhf_jax.models.architecture import Architecture

# T5 has relative positions and so no limit of its own. Its attention takes memory in proportion to the square
# of the length, so no device could train on this many tokens.
WITHOUT_POSITION_LIMIT = 2**16


@dataclass(frozen=True)
class Context:
    """The most tokens in a prompt, in a response, and in both together."""

    prompt: int = WITHOUT_POSITION_LIMIT
    response: int = WITHOUT_POSITION_LIMIT
    total: int = 2 * WITHOUT_POSITION_LIMIT
    new_tokens: int = 0  # how many may be generated after each prompt
    response_field: str = "data.max_completion_length"  # the setting that would cut a response

    @classmethod
    def of(cls, architectures: Iterable[Architecture]) -> "Context":
        """The limits that hold for all the models of a run, such as a policy and its critic."""
        prompt, response, total = map(min, zip(*map(_limits, architectures), strict=True))
        return cls(prompt, response, total)

    def check(self, prompt: int, response: int) -> None:
        """Refuses an example with these numbers of tokens, unless it fits."""
        longer = max(response, self.new_tokens)
        if prompt <= self.prompt and longer <= self.response and prompt + longer <= self.total:
            return
        field, answer = self.response_field, f"a completion of {response:,}"
        if self.new_tokens > response:
            field, answer = "generation.max_new_tokens", f"generation.max_new_tokens = {self.new_tokens:,}"
        if self.total < self.prompt + self.response:
            room = f"{self.total:,} positions"
        else:
            room = f"{self.prompt:,} positions for a prompt and {self.response:,} for a response"
        raise UserError(
            f"a prompt of {prompt:,} tokens and {answer} do not fit the model's {room}. Shorten or remove "
            "the row, or choose a model with a longer context. To have long rows cut, set "
            f"data.max_prompt_length and {field} to lengths that fit."
        )


def _limits(arch: Architecture) -> tuple[int, int, int]:
    positions = arch.max_positions or WITHOUT_POSITION_LIMIT
    if arch.encoder is None:
        return positions, positions, positions
    prompt = arch.encoder.max_positions or WITHOUT_POSITION_LIMIT
    return prompt, positions - 1, prompt + positions - 1  # the decoder's start token takes one position
