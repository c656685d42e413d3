"""The context length of a run's models, and the check that each example fits it."""

from collections.abc import Iterable
from dataclasses import dataclass

from rlhf_jax.errors import UserError
from rlhf_jax.models.architecture import Architecture

# The limit for models such as T5, whose relative positions impose none. T5's attention memory is quadratic in
# the length, so no device could train on this many tokens.
WITHOUT_POSITION_LIMIT = 2**16


@dataclass(frozen=True)
class Context:
    """The maximum number of tokens in a prompt, in a response, and in both together."""

    prompt: int = WITHOUT_POSITION_LIMIT
    response: int = WITHOUT_POSITION_LIMIT
    total: int = 2 * WITHOUT_POSITION_LIMIT
    new_tokens: int = 0  # the maximum number of tokens generated after each prompt
    response_field: str = "data.max_completion_length"  # the setting that truncates responses

    @classmethod
    def of(cls, architectures: Iterable[Architecture]) -> "Context":
        """Returns the tightest limits among a run's models, such as a policy and its critic."""
        prompt, response, total = map(min, zip(*map(_limits, architectures), strict=True))
        return cls(prompt, response, total)

    def check(self, prompt: int, response: int) -> None:
        """Raises `UserError` if a prompt and a response with these token counts do not fit."""
        output = max(response, self.new_tokens)
        if prompt <= self.prompt and output <= self.response and prompt + output <= self.total:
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
