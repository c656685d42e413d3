"""An environment in which a tiny random model has episodes of several turns."""

import itertools

from support import letters

from rlhf_jax import Feedback

SETTINGS = {"environment": {"factory": "talk:Talk", "max_turns": 3}, "generation.max_new_tokens": 72}
SETTINGS |= {"reward.functions": (), "data.max_prompt_length": 64}


class Talk:
    """Its answer, and how long it goes on, depend on what the model says."""

    def reset(self, level):
        self.texts = []
        return "!" * (level % 3)

    def __call__(self, message):
        self.texts.append(text := message["content"])
        return Feedback(str(len(text)), reward=len(text) / 8, done=len(text) % 4 == 3)

    def get_reward(self):
        return sum(letters(self.texts))


class Uneven(Talk):
    """Its prompts differ within a group."""

    counter = itertools.count()

    def reset(self, level):
        return super().reset(next(self.counter))
