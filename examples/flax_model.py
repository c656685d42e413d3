"""Trains a transformer of your own, written in Flax NNX: GRPO teaches it to answer in digits.

python examples/flax_model.py
"""

import jax.numpy as jnp
from flax import nnx

import rlhf_jax


class Block(nnx.Module):
    def __init__(self, width, rngs):
        self.attention_norm = nnx.LayerNorm(width, rngs=rngs)
        self.attention = nnx.MultiHeadAttention(4, width, decode=False, rngs=rngs)
        self.mlp_norm = nnx.LayerNorm(width, rngs=rngs)
        self.up = nnx.Linear(width, 4 * width, rngs=rngs)
        self.down = nnx.Linear(4 * width, width, rngs=rngs)

    def __call__(self, x, mask):
        x += self.attention(self.attention_norm(x), mask=mask)
        return x + self.down(nnx.gelu(self.up(self.mlp_norm(x))))


class Transformer(nnx.Module):
    def __init__(self, vocab_size, width, layers, max_length, rngs):
        self.tokens = nnx.Embed(vocab_size, width, rngs=rngs)
        self.positions = nnx.Embed(max_length, width, rngs=rngs)
        self.blocks = nnx.List(Block(width, rngs) for _ in range(layers))
        self.norm = nnx.LayerNorm(width, rngs=rngs)

    def __call__(self, tokens):
        x = self.tokens(tokens) + self.positions(jnp.arange(tokens.shape[1]))
        for block in self.blocks:
            x = block(x, nnx.make_causal_mask(tokens))
        return self.tokens.attend(self.norm(x))


def digits(completions):
    return [sum(letter.isdecimal() for letter in text) / 4 for text in completions]


def main(workdir=None):
    module = Transformer(vocab_size=264, width=32, layers=1, max_length=32, rngs=nnx.Rngs(0))
    # The tokenizer is a Transformers one, or a model's name. This one reads bytes, and needs no download.
    model = rlhf_jax.from_flax(module, "tiny-random:gpt2")
    config = rlhf_jax.load_config(
        algorithm="grpo",
        generation={"max_new_tokens": 4},
        optimizer={"learning_rate": 1e-2},
        train={"steps": 15, "batch_size": 8},
    )
    prompts = [f"{n} + {n} =" for n in range(100)]
    result = rlhf_jax.train(config, workdir, model=model, train_data=prompts, rewards=digits)
    nnx.update(module, result.params)  # until here, the module still had its initial weights
    return module, result


if __name__ == "__main__":
    module, result = main()
    print(result.policy.generate(["2 + 2 ="]).texts)
